"""Wrappers for one environment."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from .._arrays import Floats
from ..filters import SafetyFilter
from ..systems import AnySystem
from .gate import Gate, check_inner_wrappers
from .state import StateReader, checked_state, is_nested, not_reset, space_behind_filter, space_with_state

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class _StateTracker:
    """One environment's state: from `reader`, else from `info["state"]`, else from `env.unwrapped.state`."""

    def __init__(self, env: gym.Env[Any, Any], reader: StateReader | None, shape: tuple[int, ...]) -> None:
        self._env, self._reader, self._shape = env, reader, shape
        self._reported: Floats | None = None
        self._started = False
        inner = env.observation_space
        self._nested = is_nested(inner)
        self.flat_space = spaces.flatten_space(inner) if self._nested else inner  # SB3 refuses nested Dicts

    def note(self, info: dict[str, Any]) -> None:
        reports = self._reader is None and "state" in info
        self._started, self._reported = True, checked_state(info["state"], self._shape) if reports else None

    def read(self) -> Floats:
        if self._reported is not None:
            return self._reported
        if not self._started:
            raise not_reset()
        state = self._reader(self._env) if self._reader else getattr(self._env.unwrapped, "state", None)
        return checked_state(state, self._shape)

    def observe(self, observation: Any) -> dict[str, Any]:
        if self._nested:
            observation = spaces.flatten(self._env.observation_space, observation)
        return {"obs": observation, "state": self.read().copy()}


class SafeAction(gym.ActionWrapper[Any, Any, Any], RecordConstructorArgs):
    """Filters every action before the environment gets it.

    Adds `filter_status` (a `Status`), `filter_correction` (the norm of the change), `filter_stalled` and
    `executed_action` to each step's `info`, with a row per agent for a `MultiAgentSystem`.

    Args:
        env: Wrappers that change or repeat actions belong outside this one.
        filter: "dys", "scaled" or "reciprocal" for a filter on `env.unwrapped.system`, or a `SafetyFilter`.
        state: Reads the state from `env`. By default it is `info["state"]`, or `env.unwrapped.state`.
        observe_state: Observe `{"obs": ..., "state": ...}`, as `SafePolicy` needs.
        penalty: Subtract this times the correction from the reward.
        recoverable_starts: Redraw each reset until the guard certifies its state.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        filter: str | SafetyFilter = "dys",
        *,
        state: StateReader | None = None,
        observe_state: bool = False,
        penalty: float = 0.0,
        recoverable_starts: bool = False,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(
                f"SafeAction wraps one gymnasium.Env, not a {type(env).__name__}. For several, use "
                "sw.vector.SafeAction or safe_wrappers.sb3.VecSafeAction."
            )
        RecordConstructorArgs.__init__(
            self,
            filter=filter,
            state=state,
            observe_state=observe_state,
            penalty=penalty,
            recoverable_starts=recoverable_starts,
            _disable_deepcopy=True,
        )
        gym.ActionWrapper.__init__(self, env)
        check_inner_wrappers(env)
        self._gate = Gate(filter, env.action_space, lambda: [getattr(env.unwrapped, "system", None)], penalty)  # type: ignore[list-item]
        shape = self.filter.system.state_shape
        self._state = _StateTracker(env, state, shape)
        self._observe_state, self._recoverable_starts = observe_state, recoverable_starts
        inner = self._state.flat_space if observe_state else env.observation_space
        self.observation_space = space_behind_filter(inner, shape, observe_state)
        self._show = getattr(env.unwrapped, "show_filtering", None) if env.render_mode else None

    @property
    def filter(self) -> SafetyFilter:
        return self._gate.filter

    def set_penalty(self, penalty: float) -> None:
        """A method, so that SB3's `env_method` reaches it under other wrappers."""
        self._gate.set_penalty(penalty)

    def action(self, action: Any) -> Any:
        """What `step` would execute in the present state."""
        return self._gate.one(self._state.read(), action)["executed_action"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._state.note(info)

        def reset_again(_: Any) -> None:
            nonlocal observation, info
            observation, info = self.env.reset(options=options)
            self._state.note(info)

        if self._recoverable_starts:
            self._gate.redraw(lambda: self._state.read()[None], np.ones(1, bool), reset_again)
        return self._state.observe(observation) if self._observe_state else observation, info

    def step(self, action: Any) -> Step:
        entries = self._gate.one(self._state.read(), action)
        if self._show:
            self._show(action, entries["filter_status"], entries["filter_stalled"])
        observation, reward, terminated, truncated, info = _five(self.env.step(entries["executed_action"].copy()))
        self._state.note(info)
        info = info | entries
        if self._gate.penalty:
            reward = float(self._gate.penalised(float(reward), entries))
            self._gate.charge_agents(info)
        if self._observe_state:
            observation = self._state.observe(observation)
        return observation, reward, terminated, truncated, info


class ObserveState(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """The observation of `SafeAction(observe_state=True)` with no filter, for running a `SafePolicy`.

    Args:
        env: Unless it has a `system`, it is reset once to measure the state.
        state: As for `SafeAction`.
    """

    def __init__(self, env: gym.Env[Any, Any], *, state: StateReader | None = None) -> None:
        RecordConstructorArgs.__init__(self, state=state, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        if state is None and isinstance(system := getattr(env.unwrapped, "system", None), AnySystem):
            shape = system.state_shape
        else:
            _, info = env.reset()
            shape = np.shape(state(env) if state else info.get("state", getattr(env.unwrapped, "state", [0])))
        self._state = _StateTracker(env, state, shape)
        self.observation_space = space_with_state(self._state.flat_space, shape, filtered=False)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._state.note(info)
        return self._state.observe(observation), info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = _five(self.env.step(action))
        self._state.note(info)
        return self._state.observe(observation), reward, terminated, truncated, info


def _five(step: Step) -> Step:
    if len(step) != 5:
        raise ValueError(
            f"The environment's step returned {len(step)} values, not Gymnasium's five. If one is a cost, move "
            "it into info first, as safety_gymnasium.wrappers.SafetyGymnasium2Gymnasium does."
        )
    return step
