"""The wrapper for SB3's vector environments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from .. import vector
from ..filters import SafetyFilter
from ..wrappers import SafeAction
from ..wrappers.layers import layers_of
from ..wrappers.shield import FilterChoice, Shield
from ..wrappers.state import StateReader, States, space_behind_filter, space_with_state
from .below import VecBelow


class VecSafeAction(VecEnvWrapper):
    """Filters a `VecEnv`'s actions in one batched call per step, each with its own environment's `system`.

    Takes the arguments of `sw.SafeAction`. Here `state` gets the `VecEnv`, and returns a row for each of
    its environments.
    """

    def __init__(
        self,
        venv: VecEnv,
        filter: FilterChoice = "dys",
        *,
        guard: bool | None = None,
        state: StateReader | None = None,
        observe_state: bool = False,
        penalty: float = 0.0,
        recoverable_starts: bool = False,
    ) -> None:
        self._below = VecBelow(venv)
        if recoverable_starts and (venv is not venv.unwrapped or self._below.native):
            raise ValueError(
                f"A start cannot be redrawn through {type(venv).__name__}. With recoverable_starts=True, apply "
                "VecSafeAction before any other VecEnvWrapper, or sw.vector.SafeAction before NativeVecEnv."
            )
        self._shield = Shield(self._below, filter, guard, state, penalty)
        super().__init__(venv, space_behind_filter(venv.observation_space, self._shield.shape, observe_state))
        self._states, self._observe_state, self._recoverable_starts = (
            self._shield.states,
            observe_state,
            recoverable_starts,
        )

    @property
    def filter(self) -> SafetyFilter:
        """The first environment's, which also keeps to the action space."""
        return self._shield.fleet.filter

    def set_penalty(self, penalty: float) -> None:
        """Takes effect from the next step."""
        self._shield.set_penalty(penalty)

    def action_masks(self) -> Any:
        """For each environment, which discrete actions would pass unchanged."""
        return self._shield.masks()

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in ("action_masks", "set_penalty") or self.venv.has_attr(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self.venv.set_attr(attr_name, value, indices)
        self._shield.fleet.recheck(None)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        """Also answers for `action_masks`, `set_penalty` and `compute_reward`, as `sw.SafeAction` does."""
        rows = list(self._get_indices(indices))
        if method_name == "action_masks":
            return list(self.action_masks()[rows])
        if method_name == "set_penalty":
            if len(set(rows)) < self.num_envs:
                raise ValueError("VecSafeAction has one penalty for all its environments. Leave indices out.")
            self.set_penalty(*args, **kwargs)
            return [None] * self.num_envs
        results = self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        if method_name == "compute_reward":
            return [self._shield.relabelled(reward, kwargs.get("info", args[-1] if args else {})) for reward in results]
        self._shield.fleet.recheck(None)
        return results

    def reset(self) -> Any:
        options = list(self.venv._options)  # which a reset clears
        observations, fresh = self.venv.reset(), np.ones(self.num_envs, bool)
        self._shield.note(infos := self._below.latest([{}] * self.num_envs, fresh))
        return self._begin(observations, infos, fresh, options)

    def step_async(self, actions: NDArray[Any]) -> None:
        self._before = self._states.read()
        executed, self._inputs, self._entries = self._shield.many(self._before, actions)
        self.venv.step_async(executed)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        self._shield.note(self._below.latest(infos, dones), reset=(ended := np.flatnonzero(dones).tolist()))
        arrived, known = self._states.read().copy(), ~dones
        for i in ended:  # the reset has overwritten these states, unless info holds them
            known[i] = "state" in infos[i] and self._states.may_be_in_info
            arrived[i] = infos[i]["state"] if known[i] else self._before[i]
            if self._observe_state:
                infos[i]["terminal_observation"] = {"obs": infos[i]["terminal_observation"], "state": arrived[i].copy()}
        _spread(self._entries, infos, np.ones_like(dones))
        _spread(self._shield.monitor(self._before, self._inputs, arrived, known), infos, known)
        if self._shield.penalty:
            rewards = self._shield.penalised(rewards, self._entries).astype(rewards.dtype)
            for info in infos:
                self._shield.charge_agents(info)
        return self._begin(observations, infos, dones, [{}] * self.num_envs), rewards, dones, infos

    def _begin(self, observations: Any, infos: list[Any], fresh: NDArray[np.bool_], options: list[Any]) -> Any:
        """The observations, once each episode that has just begun is recoverable."""

        def reset_again(rows: NDArray[np.bool_]) -> None:
            resets = self.venv.reset_infos = list(self.venv.reset_infos)
            for i in (chosen := np.flatnonzero(rows).tolist()):
                given = {"options": options[i]} if options[i] else {}
                ((observation, resets[i]),) = self.venv.env_method("reset", indices=i, **given)
                for key in observations if isinstance(observations, dict) else ():
                    observations[key][i] = observation[key]
                if not isinstance(observations, dict):
                    observations[i] = observation
            self._shield.note(self._below.latest(infos, fresh), reset=chosen)

        if self._recoverable_starts:
            self._shield.redraw(fresh, reset_again)
        return {"obs": observations, "state": self._states.read().copy()} if self._observe_state else observations


class VecObserveState(VecEnvWrapper):
    """`ObserveState` for a `VecEnv` whose environments have a `system`."""

    def __init__(self, venv: VecEnv) -> None:
        self._below = VecBelow(venv)
        shape = self._below.attributes("system")[0].state_shape
        super().__init__(venv, space_with_state(venv.observation_space, shape))
        self._states = States(self._below, None, shape)

    def reset(self) -> Any:
        return self._observe(self.venv.reset(), [{}] * self.num_envs, np.ones(self.num_envs, bool))

    def step_wait(self) -> Any:
        before, (observations, rewards, dones, infos) = self._states.read(), self.venv.step_wait()
        for i in np.flatnonzero(dones).tolist():
            last = infos[i].get("state", before[i])
            infos[i]["terminal_observation"] = {"obs": infos[i]["terminal_observation"], "state": last}
        return self._observe(observations, infos, dones), rewards, dones, infos

    def _observe(self, observations: Any, infos: list[Any], fresh: NDArray[np.bool_]) -> Any:
        self._states.note(self._below.latest(infos, fresh))
        return {"obs": observations, "state": self._states.read().copy()}


def is_filtered(venv: VecEnv) -> bool:
    """Whether every action passes a filter on its way to each environment."""
    below = VecBelow(venv)
    batched = *below.layers, *(below.native.layers if below.native else ())
    if any(isinstance(layer, VecSafeAction | vector.SafeAction) for layer in batched):
        return True
    return all(below.each(_has_filter) or [False]) if below.native else all(venv.env_is_wrapped(SafeAction))


def _has_filter(env: Any) -> bool:
    return any(isinstance(layer, SafeAction) for layer in layers_of(env))


def _spread(entries: dict[str, Any], infos: list[dict[str, Any]], rows: NDArray[np.bool_]) -> None:
    chosen = np.flatnonzero(rows).tolist()
    for key, column in entries.items():
        values = column.tolist() if column.ndim == 1 else column
        for i in chosen:
            infos[i][key] = values[i]
