"""What every wrapper does to an action on its way to the environment, and checks before it will."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .._arrays import Floats, to_floats
from ..filters import SafetyFilter, make_filter
from ..status import Status
from ..systems import AnySystem

MAX_REDRAWS = 100

ALTERS_ACTIONS: tuple[type, ...] = (
    gym.ActionWrapper,
    gym.vector.VectorActionWrapper,
    gym.wrappers.MaxAndSkipObservation,
    gym.wrappers.RepeatAction,
)


class Gate:
    """A filter fitted to an action space.

    Args:
        systems: Finds the system of each environment; used only when `filter` is a method's name.
    """

    def __init__(
        self,
        filter: str | SafetyFilter,
        space: gym.Space[Any],
        systems: Callable[[], Sequence[AnySystem]],
        penalty: float,
    ) -> None:
        if not isinstance(filter, SafetyFilter | str):
            raise TypeError(
                f"filter must be a method's name or a SafetyFilter, not a {type(filter).__name__}. "
                "For a System, pass sw.DYSFilter(system)."
            )
        self.filter = fit(make_filter(filter, _only(systems())) if isinstance(filter, str) else filter, space)
        self._shape, self._dtype = space.shape or (), space.dtype
        self._inputs = self.filter.system.action_shape
        self.set_penalty(penalty)

    def set_penalty(self, penalty: float) -> None:
        if not 0 <= penalty < math.inf:
            raise ValueError(f"penalty must be finite and at least zero, but is {penalty}. It is subtracted.")
        self.penalty = float(penalty)

    def one(self, state: Floats, action: Any) -> dict[str, Any]:
        """The entries that the wrapper adds to `info`, the action to execute among them."""
        nominal = self._checked(action, self._shape).reshape(self._inputs)
        result = self.filter(state, nominal)
        if nominal.ndim == 1:
            correction = math.dist(result.action.tolist(), nominal.tolist())
        else:
            correction = _distances(result.action, nominal)
        return _entries(result.action.reshape(self._shape), result.status, correction, result.stalled)

    def many(self, states: Floats, actions: Any, live: NDArray[np.bool_] | None = None) -> dict[str, Any]:
        """The same entries for a batch, in one call. Rows that are not live pass as they are."""
        nominal = self._checked(actions, (len(states), *self._shape)).reshape(len(states), *self._inputs)
        rows = slice(None) if live is None or live.all() else live
        result = self.filter(states[rows], nominal[rows])
        executed, status = nominal.copy(), np.full(nominal.shape[:-1], int(Status.UNCHANGED))
        correction, stalled = np.zeros(status.shape), np.zeros(status.shape, bool)
        executed[rows], status[rows], stalled[rows] = result.action, result.status, result.stalled
        correction[rows] = _distances(result.action, nominal[rows])
        return _entries(executed.reshape(-1, *self._shape), status, correction, stalled)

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
            f"None of {MAX_REDRAWS} resets gave a recoverable state. Narrow the environment's initial states, "
            "or check the margin and the action bounds with filter.certifies(state)."
        )

    def _checked(self, action: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        array = np.asarray(action if isinstance(action, np.ndarray) else to_floats(action), self._dtype)
        if array.shape != shape:
            raise ValueError(f"The action has shape {array.shape}, but the action space needs {shape}. Reshape it.")
        return array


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


def fit(filter: SafetyFilter, space: gym.Space[Any]) -> SafetyFilter:
    """The filter, with the space's bounds inside its QP: an action clipped afterwards is not certified."""
    system = filter.system
    if not isinstance(space, spaces.Box) or space.dtype not in (np.float32, np.float64):
        raise TypeError(f"A filter needs a float32 or float64 Box of actions, but the action space is {space}.")
    if space.low.size != math.prod(system.action_shape):
        raise ValueError(
            f"The system has {' × '.join(map(str, system.action_shape))} input(s), but the action space has shape "
            f"{space.shape}. Give g one column per action entry."
        )
    if (system.low is None and not space.is_bounded("below")) or (
        system.high is None and not space.is_bounded("above")
    ):
        raise ValueError(
            "The action space is unbounded and the System gives no bounds, so the guard cannot know how hard "
            "it may brake. Pass the real limits to the System as low= and high= (±inf if there are none)."
        )
    return filter.within(space.low.ravel(), space.high.ravel())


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
    if not systems or not all(isinstance(system, AnySystem) for system in systems):
        raise ValueError(
            "The environment has no `system` to build a filter from. Describe it with sw.System(f, g, h0, ...) "
            "and pass sw.DYSFilter(system) in place of a method's name."
        )
    if len({repr(system) for system in systems}) > 1:
        raise ValueError("The environments have different systems. Wrap each in sw.SafeAction instead.")
    return systems[0]
