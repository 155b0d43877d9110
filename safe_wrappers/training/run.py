"""A run's folder. docs/training.md describes the format."""

import itertools
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from .._files import replacing
from .agents import algorithm
from .settings import RunError, Settings

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: Settings

    @staticmethod
    def create(settings: Settings, folder: Path | None) -> "Run":
        if folder is None:
            task = re.sub(r"[^\w.-]", "-", settings.env)
            names = (Path("runs", f"{task}-{settings.filter}-{number}") for number in itertools.count(1))
            folder = next(name for name in names if not name.exists())
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise RunError(f"{folder} is not empty, and a run is never overwritten. Pass another --out, or --resume.")
        (folder / "checkpoints").mkdir()  # fails if another process has just claimed the folder
        return Run(folder, settings).save_settings()

    @staticmethod
    def open(folder: Path) -> "Run":
        path = folder / "settings.json"
        if not path.is_file():
            raise RunError(f"{folder} is not a run: it has no settings.json. Pass the folder that training wrote.")
        with _reading(path, "Restore it, or mend it by hand"):
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise RunError(
                    f"{folder} has format {version}, and we read up to {FORMAT_VERSION}. Upgrade safe-wrappers."
                )
            if missing := vars(Settings()).keys() - stored.keys():
                raise KeyError(", ".join(sorted(missing)))
            return Run(folder, Settings(**stored))

    @property
    def is_unsaved(self) -> bool:
        """Whether it ended before its first save, as opposed to having lost its model since."""
        traces = "model.zip", "checkpoints/*", "tensorboard/*", "evaluation.json"
        return not any(path for pattern in traces for path in self.folder.glob(pattern))

    def save_settings(self) -> "Run":
        with replacing(self.folder / "settings.json") as path:
            path.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self.settings)}, indent=2) + "\n")
        return self

    def save(self, model: BaseAlgorithm) -> None:
        if isinstance(model, OffPolicyAlgorithm):
            with replacing(self.folder / "replay_buffer.pkl") as path:
                model.save_replay_buffer(path)
        with replacing(self.folder / "model.zip") as path:
            model.save(path)
        if model.num_timesteps:
            (self.folder / "checkpoints").mkdir(exist_ok=True)
            shutil.copyfile(self.folder / "model.zip", self.folder / "checkpoints" / f"{model.num_timesteps}.zip")

    def load(self, envs: VecEnv | None = None) -> BaseAlgorithm:
        """The latest model. With environments, it is ready to go on learning."""
        if self.is_unsaved:
            raise RunError(
                f"{self.folder}/model.zip is missing: nothing is saved yet. Train with --resume {self.folder}"
            )
        with (
            _reading(self.folder / "model.zip", "Copy the latest file in checkpoints/ over it") as path,
            path.open("rb") as file,
        ):
            model: BaseAlgorithm = algorithm(self.settings).load(file, envs, device="cpu")
        if envs is not None and isinstance(model, OffPolicyAlgorithm):
            with _reading(self.folder / "replay_buffer.pkl", "Restore it to resume; eval works without it") as path:
                model.load_replay_buffer(path)
        return model


@contextmanager
def _reading(path: Path, remedy: str) -> Iterator[Path]:
    try:
        yield path
    except RunError:
        raise
    except Exception as error:  # json, zip, pickle and torch each have errors of their own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise RunError(f"{path} is missing or damaged ({cause}). {remedy}.") from error
