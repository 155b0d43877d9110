"""The wrapper for SB3's vector environments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from .._arrays import Floats
from ..filters import SafetyFilter
from ..wrappers.gate import ALTERS_ACTIONS, Gate, refuse_inner_wrapper
from ..wrappers.state import StateReader, checked_state, not_reset, space_behind_filter


class VecSafeAction(VecEnvWrapper):
    """Filters a `VecEnv`'s actions in one batched call per step.

    Takes the arguments of `sw.SafeAction`. Here `state` gets the `VecEnv`, and returns a row for each of
    its environments.
    """

    def __init__(
        self,
        venv: VecEnv,
        filter: str | SafetyFilter = "dys",
        *,
        guard: bool | None = None,
        state: StateReader | None = None,
        observe_state: bool = False,
        penalty: float = 0.0,
        recoverable_starts: bool = False,
    ) -> None:
        for kind in (*ALTERS_ACTIONS, MaxAndSkipEnv):
            if any(venv.env_is_wrapped(kind)):
                raise refuse_inner_wrapper(f"A wrapper of type {kind.__name__}")
        if venv.action_space != venv.unwrapped.action_space:
            raise refuse_inner_wrapper(type(venv).__name__)
        if recoverable_starts and venv is not venv.unwrapped:
            raise ValueError(
                f"A redrawn reset would bypass {type(venv).__name__}. With recoverable_starts=True, apply "
                "VecSafeAction before any other VecEnvWrapper."
            )

        def first_info() -> dict[str, Any]:
            venv.reset()
            return venv.unwrapped.reset_infos[0]

        sources = lambda: _attribute(venv, "system") or [], first_info, lambda: (_attribute(venv, "dt") or [None])[0]
        self._gate = Gate(filter, guard, venv.action_space, *sources, penalty)
        self._shape = (venv.num_envs, *self._gate.filter.system.state_shape)
        super().__init__(venv, space_behind_filter(venv.observation_space, self._shape[1:], observe_state))
        self._reader, self._observe_state, self._recoverable_starts = state, observe_state, recoverable_starts
        self._states: Floats | None = None

    @property
    def filter(self) -> SafetyFilter:
        """The one that runs, which also keeps to the action space."""
        return self._gate.filter

    def set_penalty(self, penalty: float) -> None:
        """Takes effect from the next step."""
        self._gate.set_penalty(penalty)

    def action_masks(self) -> Any:
        """For each environment, which discrete actions would pass unchanged."""
        return self._gate.masks(self._current())

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == "action_masks" or self.venv.has_attr(attr_name)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        """MaskablePPO asks each environment for its mask, and the filter is here rather than in them."""
        if method_name == "action_masks":
            return list(self.action_masks()[list(self._get_indices(indices))])
        return self.venv.env_method(method_name, *args, indices=indices, **kwargs)

    def reset(self) -> Any:
        observations = self.venv.reset()
        return self._arrive(observations, [{}] * self.num_envs, np.ones(self.num_envs, bool))

    def step_async(self, actions: NDArray[Any]) -> None:
        self._before = self._current()
        executed, self._inputs, self._entries = self._gate.many(self._before, actions)
        self.venv.step_async(executed)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        observations = self._arrive(observations, infos, dones)
        arrived, known = self._current().copy(), ~dones
        for i in np.flatnonzero(dones).tolist():  # the reset has overwritten these states, unless info holds them
            known[i] = "state" in infos[i] and not (self._reader or self._gate.reports)
            arrived[i] = infos[i]["state"] if known[i] else self._before[i]
            if self._observe_state:
                infos[i]["terminal_observation"] = {"obs": infos[i]["terminal_observation"], "state": arrived[i].copy()}
        _spread(self._entries, infos, np.ones_like(dones))
        _spread(self._gate.watch_many(self._before, self._inputs, arrived, known), infos, known)
        if self._gate.penalty:
            rewards = self._gate.penalised(rewards, self._entries).astype(rewards.dtype)
            for info in infos:
                self._gate.charge_agents(info)
        return observations, rewards, dones, infos

    def _current(self) -> Floats:
        if self._states is None:
            raise not_reset()
        return checked_state(self._reader(self.venv), self._shape) if self._reader else self._states

    def _arrive(self, observations: Any, infos: list[dict[str, Any]], fresh: NDArray[np.bool_]) -> Any:
        """Take in the new states. Where an episode has just begun, its step's info describes the old one."""

        def note() -> None:
            resets = self.venv.unwrapped.reset_infos  # wrappers' own lists stay empty, and this one is rebound
            latest = [reset if new else info for new, reset, info in zip(fresh.tolist(), resets, infos, strict=True)]
            if self._gate.reports:
                states: Any = list(map(self._gate.reports.state, latest))
            elif self._reader:
                states = self._reader(self.venv)
            elif all("state" in info for info in latest):
                states = [info["state"] for info in latest]
            else:
                states = _attribute(self.venv, "state")
                if states is None and self.venv.has_attr("state_vector"):
                    states = self.venv.env_method("state_vector")
            self._states = checked_state(states, self._shape)

        def reset_again(rows: NDArray[np.bool_]) -> None:
            resets = self.venv.reset_infos = list(self.venv.reset_infos)
            for i in np.flatnonzero(rows).tolist():
                ((observation, resets[i]),) = self.venv.env_method("reset", indices=i)
                for key in observations if isinstance(observations, dict) else ():
                    observations[key][i] = observation[key]
                if not isinstance(observations, dict):
                    observations[i] = observation
            note()

        note()
        if self._recoverable_starts:
            self._gate.redraw(self._current, fresh, reset_again)
        return {"obs": observations, "state": self._current().copy()} if self._observe_state else observations


def _spread(entries: dict[str, Any], infos: list[dict[str, Any]], rows: NDArray[np.bool_]) -> None:
    chosen = np.flatnonzero(rows).tolist()
    for key, column in entries.items():
        values = column.tolist() if column.ndim == 1 else column
        for i in chosen:
            infos[i][key] = values[i]


def _attribute(venv: VecEnv, name: str) -> list[Any] | None:
    return venv.get_attr(name) if venv.has_attr(name) else None
