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
        self._gate = Gate(filter, venv.action_space, lambda: _attribute(venv, "system") or [], penalty)
        self._shape = (venv.num_envs, *self._gate.filter.system.state_shape)
        super().__init__(venv, space_behind_filter(venv.observation_space, self._shape[1:], observe_state))
        self._reader, self._observe_state, self._recoverable_starts = state, observe_state, recoverable_starts
        self._states: Floats | None = None
        self._entries: dict[str, Any] = {}

    @property
    def filter(self) -> SafetyFilter:
        return self._gate.filter

    def set_penalty(self, penalty: float) -> None:
        self._gate.set_penalty(penalty)

    def reset(self) -> Any:
        observations = self.venv.reset()
        return self._arrive(observations, [{}] * self.num_envs, np.ones(self.num_envs, bool))

    def step_async(self, actions: NDArray[Any]) -> None:
        self._entries = self._gate.many(self._current(), actions)
        self.venv.step_async(self._entries["executed_action"].copy())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for key, values in self._entries.items():
            for info, value in zip(infos, values.tolist() if values.ndim == 1 else values, strict=True):
                info[key] = value
        for i in np.flatnonzero(dones) if self._observe_state and self._states is not None else ():
            state = infos[i]["state"] if "state" in infos[i] and self._reader is None else self._current()[i]
            infos[i]["terminal_observation"] = {
                "obs": infos[i]["terminal_observation"],
                "state": np.array(state, float),
            }
        if self._gate.penalty:
            rewards = self._gate.penalised(rewards, self._entries).astype(rewards.dtype)
            for info in infos:
                self._gate.charge_agents(info)
        return self._arrive(observations, infos, dones), rewards, dones, infos

    def _current(self) -> Floats:
        if self._states is None:
            raise not_reset()
        return checked_state(self._reader(self.venv), self._shape) if self._reader else self._states

    def _arrive(self, observations: Any, infos: list[dict[str, Any]], fresh: NDArray[np.bool_]) -> Any:
        """Take in the new states. Where an episode has just begun, its step's info describes the old one."""

        def note() -> None:
            resets = self.venv.unwrapped.reset_infos  # wrappers' own lists stay empty, and this one is rebound
            latest = [reset if new else info for new, reset, info in zip(fresh.tolist(), resets, infos, strict=True)]
            if self._reader:
                states = self._reader(self.venv)
            elif all("state" in info for info in latest):
                states = [info["state"] for info in latest]
            else:
                states = _attribute(self.venv, "state")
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


def _attribute(venv: VecEnv, name: str) -> list[Any] | None:
    return venv.get_attr(name) if venv.has_attr(name) else None
