"""What every wrapper does to an action on its way to the environment, and checks before it will."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .._arrays import Floats
from ..filters import SafetyFilter, make_filter
from ..systems import AnySystem, System, reported_system
from .actions import BoxActions, DiscreteActions, fit
from .watch import Watch

MAX_REDRAWS = 1000

Info = dict[str, Any]
Passage = tuple[Any, NDArray[Any], Info]
"""The action to execute, the same as the system's inputs, and the entries that the wrapper adds to `info`."""

ALTERS_ACTIONS: tuple[type, ...] = (
    gym.ActionWrapper,
    gym.vector.VectorActionWrapper,
    gym.wrappers.MaxAndSkipObservation,
    gym.wrappers.RepeatAction,
)


class Gate:
    """A filter fitted to an action space, and a watch on its model.

    Args:
        systems: Finds the system of each environment; used only when `filter` is a method's name.
        first_info: Resets one and returns its `info`; used only when they have no system and the guard is off.
        dt: Their time step, if they state it.
    """

    def __init__(
        self,
        filter: str | SafetyFilter,
        guard: bool | None,
        space: gym.Space[Any],
        systems: Callable[[], Sequence[Any]],
        first_info: Callable[[], Info],
        dt: Callable[[], Any],
        penalty: float,
    ) -> None:
        if isinstance(filter, str):
            found = systems()
            described = bool(found) and all(isinstance(system, AnySystem) for system in found)
            system = _only(found) if described else _reported(guard, first_info, dt)
            filter = make_filter(filter, system, guard=guard is None or guard)
        if not isinstance(filter, SafetyFilter):
            raise TypeError(
                f"filter must be a method's name or a SafetyFilter, not a {type(filter).__name__}. "
                "For a System, pass sw.DYSFilter(system)."
            )
        if guard is not None and guard != filter.guard:
            raise ValueError(f"This filter was built with guard={filter.guard}. Set guard= there, not on the wrapper.")
        self.filter = fit(filter, space)
        system, self._inputs = self.filter.system, self.filter.system.action_shape
        self._actions: BoxActions | DiscreteActions = BoxActions(space, self._inputs)
        if isinstance(space, spaces.Discrete) and isinstance(system, System) and system.actions is not None:
            self._actions = DiscreteActions(space, system.actions)
        self.reports = system.reports if isinstance(system, System) else None
        self._watch = None if self.reports else Watch(system)
        self.set_penalty(penalty)

    def set_penalty(self, penalty: float) -> None:
        if not 0 <= penalty < math.inf:
            raise ValueError(f"penalty must be finite and at least zero, but is {penalty}. It is subtracted.")
        self.penalty = float(penalty)

    def one(self, state: Floats, action: Any) -> Passage:
        nominal = self._actions.as_inputs(action, ())
        result = self.filter(state, nominal)
        safe, as_action = result.action, self._actions.as_action
        correction = math.dist(safe.tolist(), nominal.tolist()) if nominal.ndim == 1 else _distances(safe, nominal)
        return as_action(safe, ()), safe, _entries(as_action(safe, ()), result.status, correction, result.stalled)

    def many(self, states: Floats, actions: Any, live: NDArray[np.bool_] | None = None) -> Passage:
        """In one call. Rows that are not live pass as they are."""
        batch, as_action = (len(states),), self._actions.as_action
        nominal = self._actions.as_inputs(actions, batch)
        if live is None or np.count_nonzero(live) == len(live):
            result = self.filter(states, nominal)
            safe, status, stalled = result.action, result.status, result.stalled
            correction = _distances(safe, nominal)
        else:
            result = self.filter(states[live], nominal[live])
            safe, status, stalled = (
                nominal.copy(),
                np.zeros(nominal.shape[:-1], int),
                np.zeros(nominal.shape[:-1], bool),
            )
            safe[live], status[live], stalled[live] = result.action, result.status, result.stalled
            correction = np.zeros(status.shape)
            correction[live] = _distances(result.action, nominal[live])
        return as_action(safe, batch), safe, _entries(as_action(safe, batch), status, correction, stalled)

    def masks(self, states: Floats) -> NDArray[np.bool_]:
        """For each state and discrete action, whether the filter would let it through."""
        if not isinstance(self._actions, DiscreteActions):
            raise TypeError("action_masks() is for Discrete action spaces. For a Box, see filter.rows(state).")
        choices = self._actions.choices
        executed = self.filter(states[..., None, :], choices).action
        return (executed[..., None, :] == choices).all(axis=-1).any(axis=-2)  # type: ignore[no-any-return]

    def watch_one(self, state: Floats, inputs: NDArray[Any], arrived: Floats) -> Info:
        """The entries of `info` that say how well the model predicted a step."""
        return self._watch(state, inputs, arrived) if self._watch else {}

    def watch_many(self, states: Floats, inputs: NDArray[Any], arrived: Floats, known: NDArray[np.bool_]) -> Info:
        """The same for the rows whose arrival is known, with zeros in the others."""
        if (count := np.count_nonzero(known)) in (0, len(known)):
            return self.watch_one(states, inputs, arrived) if count else {}
        entries = self.watch_one(states[known], inputs[known], arrived[known])
        for key, values in entries.items():
            entries[key] = np.zeros(states.shape[:-1], values.dtype)
            entries[key][known] = values
        return entries

    def penalised(self, reward: Any, entries: dict[str, Any]) -> Any:
        """One reward or a batch, less the penalty. A swarm pays the mean of its agents'."""
        cost = self.penalty * entries["filter_correction"]
        return reward - (cost.mean(axis=-1) if len(self._inputs) > 1 else cost)

    def charge_agents(self, info: dict[str, Any]) -> None:
        """Take the penalty off each agent's own reward, in an `info` that has the wrapper's entries."""
        if self.penalty and "agent_rewards" in info:
            info["agent_rewards"] = info["agent_rewards"] - self.penalty * info["filter_correction"]

    def redraw(self, states: Callable[[], Floats], fresh: Any, reset: Callable[[Any], None]) -> None:
        """Reset the environments marked `fresh` again until each of their states is recoverable."""
        for _ in range(MAX_REDRAWS):
            fresh = np.array(fresh)
            fresh[fresh] = ~self.filter.certifies(states()[fresh]).all(axis=tuple(range(1, len(self._inputs))))
            if not fresh.any():
                return
            reset(fresh)
        raise RuntimeError(
            f"None of {MAX_REDRAWS:,} resets gave a recoverable state. Narrow the environment's initial states, "
            "or check the margin and the action bounds with filter.certifies(state)."
        )


def _entries(action: Any, status: Any, correction: Any, stalled: Any) -> dict[str, Any]:
    return {
        "executed_action": action,
        "filter_status": status,
        "filter_correction": correction,
        "filter_stalled": stalled,
    }


def _distances(executed: NDArray[Any], nominal: NDArray[Any]) -> Any:
    changes = executed - nominal.astype(np.float64)
    return np.sqrt(np.einsum("...i,...i", changes, changes))


def refuse_inner_wrapper(name: str) -> ValueError:
    return ValueError(
        f"{name} changes or repeats actions below the filter, so what runs would not be what was certified. "
        f"Apply the filter first, and {name} outside it."
    )


def check_inner_wrappers(env: Any) -> None:
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        # SB3's frame skip goes by name, since this module must not import SB3.
        alters = isinstance(env, ALTERS_ACTIONS) or type(env).__name__ == "MaxAndSkipEnv"
        if alters or env.action_space != env.env.action_space:
            raise refuse_inner_wrapper(type(env).__name__)
        env = env.env


def _only(systems: Sequence[AnySystem]) -> AnySystem:
    if len({repr(system) for system in systems}) > 1:
        raise ValueError("The environments have different systems. Wrap each in sw.SafeAction instead.")
    return systems[0]


def _reported(guard: bool | None, first_info: Callable[[], Info], dt: Callable[[], Any]) -> System:
    if guard is None or guard:
        raise ValueError(
            "The environment has no `system` to build a filter from. Describe it with sw.System(f, g, h0, ...), "
            "sw.learn_model or sw.simulated_system, and pass sw.DYSFilter(system) in place of a method's name. If it "
            "reports its model in info, pass guard=False: that cannot be rolled ahead, so nothing is promised."
        )
    if (seconds := dt()) is None:
        raise ValueError(
            "The environment has no `dt`. Add it, or build the filter on sw.reported_system(info, dt=...)."
        )
    return reported_system(first_info(), dt=seconds)
