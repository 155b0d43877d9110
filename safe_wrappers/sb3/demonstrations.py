"""What behaviour cloning learns from."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .._arrays import reject

_REMEDY = "Write it with np.savez(path, obs=..., actions=..., state=...), with a row per step in each array."


@dataclass(frozen=True)
class Demonstrations:
    """Each array has a row per step. `state` is needed for a policy that holds a filter."""

    obs: NDArray[Any]
    actions: NDArray[Any]
    state: NDArray[np.float64] | None = None

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            if values is not None:
                if (array := np.asarray(values)).dtype.kind not in "biuf" or not array.ndim or not len(array):
                    raise ValueError(f"The demonstrations' {name} holds no rows of numbers. {_REMEDY}")
                reject(
                    ~np.isfinite(array), array.ndim - 1, f"The demonstrations' {name} is NaN or infinite", "Remove it."
                )
                object.__setattr__(self, name, array.astype(np.float64) if name == "state" else array)
        lengths = {name: len(values) for name, values in vars(self).items() if values is not None}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The demonstrations' arrays differ in length: {lengths}. Pair each obs with its action.")

    @staticmethod
    def load(path: str | Path) -> "Demonstrations":
        """From an .npz file. Other arrays in it are ignored."""
        try:
            with Path(path).open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                names, arrays = list(file), {name: file[name] for name in ("obs", "actions", "state") if name in file}
        except (zipfile.BadZipFile, ValueError) as error:
            raise ValueError(f"{path} is not an .npz file of plain arrays ({error}). {_REMEDY}") from error
        if missing := [name for name in ("obs", "actions") if name not in arrays]:
            raise ValueError(f"{path} lacks {' and '.join(missing)}; it has {', '.join(names) or 'nothing'}. {_REMEDY}")
        return Demonstrations(**arrays)

    def check(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
        wanted = dict(observation_space) if isinstance(observation_space, spaces.Dict) else {"obs": observation_space}
        for name, space in {**wanted, "actions": action_space}.items():
            if (values := getattr(self, name, None)) is None:
                raise ValueError(f"The demonstrations lack {name}, which this policy observes. {_REMEDY}")
            if values.shape[1:] != space.shape:
                raise ValueError(
                    f"The demonstrations' {name} has shape {values.shape}, but the environment needs "
                    f"{(len(values), *(space.shape or ()))}. Record them in the same environment."
                )
