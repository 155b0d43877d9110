"""Making sure that no wrapper between the filter and the environment alters the action that was certified."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np

_ALTERING = (
    gym.ActionWrapper,
    gym.vector.VectorActionWrapper,
    gym.wrappers.MaxAndSkipObservation,
    gym.wrappers.RepeatAction,
)
_HIDING = {
    gym.wrappers.Autoreset: "starts episodes",
    gym.wrappers.vector.DictInfoToList: "rearranges info",
}
_KNOWN = ("gymnasium", "stable_baselines3", "safe_wrappers")


def layers_of(env: Any) -> list[Any]:
    """From the outermost wrapper to the environment itself."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def check_env_layers(env: Any) -> None:
    check_layers(layers_of(env))


def check_layers(layers: Sequence[Any], stepping: Sequence[str] = ("step",)) -> None:
    """Refuse the wrappers that are known to, and have the others watched.

    Args:
        stepping: The methods that make up a step. The first takes the action.
    """
    unknown = []
    for layer, inner in pairwise(layers):
        name = type(layer).__name__
        is_known = type(layer).__module__.startswith(_KNOWN)
        # SB3's frame skip goes by name, since this module must not import SB3.
        if (
            (is_known and isinstance(layer, _ALTERING))
            or name == "MaxAndSkipEnv"
            or layer.action_space != inner.action_space
        ):
            raise _refusal(name)
        for kind, habit in _HIDING.items():
            if isinstance(layer, kind):
                raise ValueError(f"{name} {habit} below the filter, which then loses track. {_remedy(name)}")
        steps_itself = any(not getattr(type(layer), method).__module__.startswith(_KNOWN) for method in stepping)
        if steps_itself or isinstance(layer, _ALTERING):
            unknown.append(name)
    if unknown:
        tap = _Tap(" or ".join(unknown))
        intercept(layers[0], stepping[0], tap.enter)
        intercept(layers[-1], stepping[0], tap.arrive)
        for method in stepping[1:]:
            intercept(layers[0], method, tap.go_on)


def intercept(target: Any, method: str, handler: Callable[..., Any]) -> None:
    """Send one object's calls of a method to a handler, whose first argument is the original."""
    original = vars(target).get(method) or partial(getattr(type(target), method), target)
    setattr(target, method, partial(handler, original))


class _Tap:
    """What a user's wrapper does cannot be read from its type, so each action is compared as it reaches the bottom."""

    def __init__(self, suspects: str) -> None:
        self._suspects, self._stepping = suspects, False
        self._due: Any = None

    def enter(self, step: Callable[..., Any], action: Any) -> Any:
        self._due = np.array(action, np.float64).ravel()
        return self.go_on(step, action)

    def go_on(self, step: Callable[..., Any], *arguments: Any) -> Any:
        self._stepping = True
        try:
            return step(*arguments)
        finally:
            self._stepping = False

    def arrive(self, step: Callable[..., Any], action: Any) -> Any:
        if self._stepping:
            due, self._due, given = self._due, None, np.ravel(action)
            if due is None or given.shape != due.shape or not _same(given, due):
                raise _refusal(self._suspects)
        return step(action)


def _same(given: Any, due: Any) -> bool:
    """Certificates leave room for rounding to float32."""
    return bool(given.tolist() == due.tolist() or (given.dtype != object and (given == due.astype(np.float32)).all()))


def _refusal(name: str) -> ValueError:
    return ValueError(
        f"{name} changes or repeats actions below the filter, so what runs would not be what was certified. "
        + _remedy(name)
    )


def _remedy(name: str) -> str:
    return f"Apply the filter first, and {name} outside it."
