"""A run from start to finish: learn, checkpoint, evaluate, draw."""

import json
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import configure
from tqdm import tqdm

from ..sb3 import BehaviourCloning, SafetyLogger
from .agents import demonstrations, make_envs, make_model
from .evaluation import Results, evaluate
from .figures import plot_curves
from .run import Run
from .settings import RunError, Settings, flag
from .task import LEARNED_MODEL, Task, as_run_error

ADJUSTABLE = ("steps", "checkpoint_every", "eval_episodes")
CURVE_INTERVAL = 2000  # least steps between two points of a curve


def start_run(settings: Settings, folder: Path | None) -> tuple[Run, Results]:
    return _start(settings, lambda: Run.create(settings, folder))


def _start(settings: Settings, claim_folder: Callable[[], Run]) -> tuple[Run, Results]:
    torch.set_num_threads(1)  # faster for networks this small, and the same result on any number of cores
    task = Task(settings)
    model = make_model(task, make_envs(task))
    with _deferred_interrupt() as interrupted:
        run = claim_folder()  # only now, so that settings that are refused leave nothing behind
        if task.learned:
            task.learned.save(run.folder / LEARNED_MODEL)
        run.save(model)
        _learn(run, model, interrupted)
    return run, _finish(run, task, model)


def resume_run(folder: Path, changes: dict[str, Any]) -> tuple[Run, Results]:
    torch.set_num_threads(1)
    run = Run.open(folder)
    for name, value in changes.items():
        if name not in ADJUSTABLE and value != (stored := getattr(run.settings, name)):
            raise RunError(f"{folder} was started with {flag(name)} {stored}, which cannot change. Leave the flag out.")
    run = replace(run, settings=replace(run.settings, **changes))
    if run.is_unsaved:
        return _start(run.settings, run.save_settings)
    task = Task(run.settings, folder)
    model = run.load(make_envs(task))
    if isinstance(model, BehaviourCloning):
        with as_run_error():
            model.demonstrations = demonstrations(task)
    model.set_random_seed((run.settings.seed + model.num_timesteps) % 2**31)  # or it would meet the same layouts again
    with _deferred_interrupt() as interrupted:
        run.save_settings()
        _learn(run, model, interrupted)
    return run, _finish(run, task, model)


def _learn(run: Run, model: BaseAlgorithm, interrupted: threading.Event) -> None:
    total, done = run.settings.steps, model.num_timesteps
    if done < total:
        model.set_logger(configure(str(run.folder / "tensorboard"), ["tensorboard"]))
        with tqdm(total=total, initial=done, unit="step", unit_scale=True, mininterval=0.5) as bar:
            progress = _Progress(run, model, bar, interrupted)
            try:
                model.learn(total - done, progress, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
                _require_finite(model)
            except (FloatingPointError, ValueError) as error:
                if isinstance(error, ValueError) and _is_finite(model):
                    raise
                raise RunError(
                    f"The loss turned non-finite by step {model.num_timesteps:,}. {run.folder} keeps the last good "
                    "checkpoint. Look for rewards or observations that are huge or NaN, or lower the penalties."
                ) from error
            finally:
                model.logger.close()
        run.save(model)
    if interrupted.is_set():
        raise KeyboardInterrupt(f"Stopped and saved at step {model.num_timesteps:,}. Go on with --resume {run.folder}")


def _is_finite(model: BaseAlgorithm) -> bool:
    return all(weights.isfinite().all() for weights in model.policy.parameters())


def _require_finite(model: BaseAlgorithm) -> None:
    if not _is_finite(model):
        raise FloatingPointError


def _finish(run: Run, task: Task, model: BaseAlgorithm) -> Results:
    results = evaluate(task, model, run.settings.eval_episodes)
    results |= {"training_steps": model.num_timesteps, "training_violations": vars(model).get("violations", 0)}
    (run.folder / "evaluation.json").write_text(json.dumps(results, indent=2) + "\n")
    plot_curves(run.folder / "tensorboard", run.settings, run.folder / "training.png")
    if task.films:
        evaluate(
            task, model, 1 if run.settings.is_swarm or run.settings.is_foreign else 3, gif=run.folder / "rollout.gif"
        )
    return results


class _Progress(SafetyLogger):
    """Moves the bar, writes curves and checkpoints, and stops at Ctrl-C."""

    def __init__(self, run: Run, model: BaseAlgorithm, bar: Any, interrupted: threading.Event) -> None:
        super().__init__(vars(model).get("violations", 0), window=1)
        self._run, self._bar, self._interrupted = run, bar, interrupted
        self._saved = self._logged = model.num_timesteps

    def _on_step(self) -> bool:
        super()._on_step()
        vars(self.model)["violations"] = self.violations  # saved with the weights, so the two always agree
        self._bar.update(min(self.num_timesteps, self._bar.total) - self._bar.n)
        return not self._interrupted.is_set()

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps - self._saved >= self._run.settings.checkpoint_every:
            self._saved = self.model.num_timesteps
            _require_finite(self.model)
            self._run.save(self.model)

    def _on_rollout_end(self) -> None:
        if self.num_timesteps - self._logged >= CURVE_INTERVAL or self.num_timesteps >= self._run.settings.steps:
            self._logged = self.num_timesteps
            super()._on_rollout_end()
            self.model.dump_logs()
            success = np.mean(self.model.ep_success_buffer or [0])
            self._bar.set_postfix(success=f"{success:.0%}", violations=str(self.violations), refresh=False)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn Ctrl-C into a flag, so that it never lands inside an update or a save."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
