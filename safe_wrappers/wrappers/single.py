"""Wrappers for one environment."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from ..filters import SafetyFilter
from ..systems import AnySystem
from .below import Below
from .shield import FilterChoice, Shield
from .state import Flattening, StateReader, States, five_values, space_behind_filter, space_with_state

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class SafeAction(gym.ActionWrapper[Any, Any, Any], RecordConstructorArgs):
    """Filters every action before the environment gets it.

    Adds `filter_status` (a `Status`), `filter_correction` (the norm of the change), `filter_stalled`,
    `filter_margin` and `executed_action` to each step's `info`, and `model_error`, `model_mismatch` and
    `least_margin` for the state that arrived. Each has a row per agent for a `MultiAgentSystem`.

    Args:
        env: Wrappers that change or repeat actions belong outside this one.
        filter: "dys", "scaled" or "reciprocal" for a filter that follows the environment's `system`; a function
            that makes one from a system; or a `SafetyFilter`, which follows it too if that is what it was built on.
        guard: False gives a method's rows alone, and lets them come from `info` if `env` has no system.
        state: Reads the state from `env`. By default it is `info["state"]`, `env.unwrapped.state`, or MuJoCo's.
        observe_state: Observe `{"obs": ..., "state": ...}`, as `SafePolicy` needs.
        penalty: Subtract this times the correction from the reward.
        recoverable_starts: Redraw each reset until the guard certifies its state.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        filter: FilterChoice = "dys",
        *,
        guard: bool | None = None,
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
            guard=guard,
            state=state,
            observe_state=observe_state,
            penalty=penalty,
            recoverable_starts=recoverable_starts,
            _disable_deepcopy=True,
        )
        gym.ActionWrapper.__init__(self, env)
        self._shield, self._flat = Shield(Below(env), filter, guard, state, penalty), Flattening(env.observation_space)
        self._states, self._observe_state = self._shield.states, observe_state
        self._recoverable_starts = recoverable_starts
        inner = self._flat.space if observe_state else env.observation_space
        self.observation_space = space_behind_filter(inner, self._shield.shape, observe_state)
        self._show = getattr(env.unwrapped, "show_filtering", None) if env.render_mode else None

    @property
    def filter(self) -> SafetyFilter:
        """The one that runs, which also keeps to the action space."""
        return self._shield.fleet.filter

    def set_penalty(self, penalty: float) -> None:
        """Takes effect from the next step. SB3's `env_method` reaches it under other wrappers."""
        self._shield.set_penalty(penalty)

    def action(self, action: Any) -> Any:
        """What `step` would execute in the present state."""
        return self._shield.one(self._states.read(), action)[0]

    def action_masks(self) -> Any:
        """Which discrete actions would pass unchanged in the present state, as MaskablePPO reads it."""
        return self._shield.masks()

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """A goal environment's reward for another goal, less the penalty, as HER reads it."""
        return self._shield.relabelled(
            self.env.get_wrapper_attr("compute_reward")(achieved_goal, desired_goal, info), info
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._shield.note(info)

        def reset_again(_: Any) -> None:
            nonlocal observation, info
            observation, info = self.env.reset(options=options)
            self._shield.note(info)

        if self._recoverable_starts:
            self._shield.redraw(np.ones(1, bool), reset_again)
        return self._flat.beside(observation, self._states) if self._observe_state else observation, info

    def step(self, action: Any) -> Step:
        state = self._states.read()
        executed, inputs, entries = self._shield.one(state, action)
        if self._show:
            self._show(action, entries["filter_status"], entries["filter_stalled"], self._shield.plan(state, action))
        observation, reward, terminated, truncated, info = five_values(self.env.step(executed))
        self._states.note(info)
        info = {**info, **entries, **self._shield.monitor(state, inputs, self._states.read())}
        if self._shield.penalty:
            reward = float(self._shield.penalised(float(reward), entries))
            self._shield.charge_agents(info)
        if self._observe_state:
            observation = self._flat.beside(observation, self._states)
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
            tracker = States(Below(env), state, None)
            tracker.note(env.reset()[1])
            shape = tracker.read().shape
        self._states, self._flat = States(Below(env), state, shape), Flattening(env.observation_space)
        self.observation_space = space_with_state(self._flat.space, shape)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._states.note(info)
        return self._flat.beside(observation, self._states), info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = five_values(self.env.step(action))
        self._states.note(info)
        return self._flat.beside(observation, self._states), reward, terminated, truncated, info
