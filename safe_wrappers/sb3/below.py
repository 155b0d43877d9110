"""SB3's vector environments, as the wrappers see what lies below them. Here an `info` is a list with one for each."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from .._arrays import Flags, Floats
from ..wrappers.below import Batch, Info, VectorBelow
from ..wrappers.layers import check_layers
from ..wrappers.workers import in_workers
from .native import NativeVecEnv


class VecBelow(Batch):
    def __init__(self, venv: VecEnv) -> None:
        self.env, self.batch, self.layers = venv, (venv.num_envs,), [venv]
        while isinstance(self.layers[-1], VecEnvWrapper):
            self.layers.append(self.layers[-1].venv)
        base = self.layers[-1]
        self.native = VectorBelow(base.envs) if isinstance(base, NativeVecEnv) else None
        self.has_workers = self.native.has_workers if self.native else isinstance(base, SubprocVecEnv)
        if isinstance(base, DummyVecEnv | SubprocVecEnv | NativeVecEnv):
            self.holders = self.native.holders if self.native else getattr(base, "envs", [])
        else:
            self.holders = [_Attributes(base, row) for row in range(venv.num_envs)]

    def each(self, function: Callable[[Any], Any], rows: list[int] | None = None) -> list[Any]:
        if self.native:
            return self.native.each(function, rows)
        if self.has_workers:
            return in_workers(lambda name: self.layers[-1].get_attr(name, rows), function)
        return list(map(function, self.holders if rows is None else [self.holders[row] for row in rows]))

    def check(self) -> None:
        check_layers(self.layers, ("step_async", "step_wait"))
        if self.native:
            self.native.check()
        else:
            super().check()

    def first_info(self) -> Info:
        self.env.reset()
        return self.layers[-1].reset_infos[0]

    def latest(self, infos: list[Info], fresh: Flags) -> list[Info]:
        """Where an episode has just begun, its step's info describes the old one."""
        resets = self.layers[-1].reset_infos  # wrappers' own lists stay empty, and this one is rebound
        return [reset if new else info for new, reset, info in zip(fresh.tolist(), resets, infos, strict=True)]

    def reported_states(self, info: Any, rows: Flags | None) -> tuple[Any, Flags | None]:
        try:
            return [each["state"] for each in info], None
        except KeyError:
            return None, None

    def derived_states(
        self, info: Any, rows: Flags | None, derive: Callable[[Info], Floats]
    ) -> tuple[Any, Flags | None]:
        return list(map(derive, info)), None


class _Attributes:
    """One environment of a `VecEnv` of some other kind, of which only the attributes can be reached."""

    def __init__(self, venv: VecEnv, row: int) -> None:
        self._venv, self._row = venv, row

    @property
    def unwrapped(self) -> "_Attributes":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self._venv.has_attr(name):
            raise AttributeError(name)
        return self._venv.get_attr(name, [self._row])[0]
