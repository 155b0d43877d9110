"""Turning the user's functions into a `Model`, with a clear error for whatever is wrong with them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats, to_floats
from .._runtime.precision import default_to_double, in_double
from .eager import Estimates
from .model import Model, StateFunction
from .structure import probe_states

MAX_STATE_DIM, MAX_MARGINS, MAX_INPUTS, MAX_CHOICES = 512, 512, 64, 256


@torch.no_grad()
def build_model(given: Mapping[str, Any]) -> tuple[Model, Tensor]:
    """Returns the model, and a few states at which it is defined."""
    n, dt = given["state_dim"], given["dt"]
    if not isinstance(n, int | np.integer) or not 1 <= n <= MAX_STATE_DIM:
        raise ValueError(f"state_dim must be a whole number from 1 to {MAX_STATE_DIM}, but is {n!r}.")
    n = int(n)
    check_duration("dt", dt)
    backups = {} if given["backup"] is None else {"backup": given["backup"]}
    if isinstance(given["backup"], list | tuple):
        if not given["backup"]:
            raise ValueError("backup is an empty list. Leave it out for the backup that is derived from the model.")
        backups = {f"backup[{index}]": each for index, each in enumerate(given["backup"])}
    for name, function in ({name: given[name] for name in ("f", "g", "h0", "step")} | backups).items():
        if not callable(function) and not (function is None and name in ("h0", "step")):
            raise TypeError(f"{name} must be a function, but is a {type(function).__name__}. Wrap it in a lambda.")

    states = torch.from_numpy(probe_states(n, 18))
    f, g, margins = (
        in_double(given["f"]),
        in_double(given["g"]),
        in_double(_clear if given["h0"] is None else given["h0"]),
    )
    states = _defined_at("f", f, states, (n,))
    gain = _call("g", g, states[0])
    if gain.ndim != 2 or len(gain) != n or not 1 <= gain.shape[1] <= MAX_INPUTS:
        raise ValueError(
            f"g must return shape ({n}, m), a column for each of 1 to {MAX_INPUTS} inputs, but returned "
            f"{tuple(gain.shape)}. With one input, use shape ({n}, 1)."
        )
    margin = _call("h0", margins, states[0])
    if margin.ndim > 1 or not 1 <= margin.numel() <= MAX_MARGINS:
        raise ValueError(
            f"h0 must return shape () or (k,), with 1 to {MAX_MARGINS} margins, but returned "
            f"{tuple(margin.shape)}. Flatten the margins into one vector."
        )
    m, k = gain.shape[1], margin.numel()
    states = _defined_at("h0", margins, _defined_at("g", g, states, (n, m)), tuple(margin.shape))

    choices = _choices(given, m)
    limits = (choices.min(axis=0), choices.max(axis=0)) if len(choices) else (given["low"], given["high"])
    low, high = _bound("low", limits[0], -math.inf, m, states), _bound("high", limits[1], math.inf, m, states)
    if not any(((low(x) <= high(x)) & (low(x) < math.inf) & (high(x) > -math.inf)).all() for x in states):
        raise ValueError(
            f"No action lies between low {low(states[0]).tolist()} and high {high(states[0]).tolist()}. "
            "Pass low ≤ high, with no NaN."
        )
    step, controllers = (
        None if given["step"] is None else in_double(given["step"]),
        list(map(in_double, backups.values())),
    )
    if step is not None:
        states = _defined_at("step", lambda x: step(x, torch.zeros(m, dtype=x.dtype)), states, (n,))
    for name, controller in zip(backups, controllers, strict=True):
        states = _defined_at(name, controller, states, (m,))
    backup = (lambda x: torch.cat([controller(x) for controller in controllers])) if controllers else None

    def h0(x: Tensor) -> Tensor:
        return margins(x).reshape(k)

    extras = _disturbance(given["disturbance"], n), tuple(map(tuple, choices.tolist()))
    return Model(n, m, k, float(dt), f, g, h0, low, high, step, backup, len(backups), h0, Estimates(), *extras), states


def _disturbance(given: Any, n: int) -> tuple[float, ...]:
    bounds = to_floats(0.0 if given is None else given)
    if bounds.shape not in ((), (n,)) or not ((bounds >= 0) & (bounds < math.inf)).all():
        raise ValueError(f"disturbance must be one finite bound of at least zero, or {n} of them, but is {given}.")
    return tuple(np.broadcast_to(bounds, n).tolist()) if bounds.any() else ()


def _choices(given: Mapping[str, Any], m: int) -> Floats:
    if given["actions"] is None:
        return np.zeros((0, m))
    if given["low"] is not None or given["high"] is not None:
        raise ValueError("actions= lists every action that is allowed, so leave out low= and high=.")
    choices = to_floats(given["actions"])
    choices = choices[:, None] if choices.ndim == 1 and m == 1 else choices
    if choices.shape[1:] != (m,) or not 2 <= len(choices) <= MAX_CHOICES or not np.isfinite(choices).all():
        raise ValueError(
            f"actions must list 2 to {MAX_CHOICES} finite actions of {m} input(s) each, but has shape {choices.shape}."
        )
    return choices


def _clear(x: Tensor) -> Tensor:
    """Stands in where there are no margins, so that no formula has to handle empty tensors."""
    return torch.ones(1)


def checked_equilibrium(state: Any, n: int) -> Floats | None:
    if state is None:
        return None
    if (array := to_floats(state)).shape != (n,) or not np.isfinite(array).all():
        raise ValueError(f"equilibrium must be a state of {n} finite entries, but is {state}.")
    return array


def check_duration(name: str, seconds: object) -> None:
    if not isinstance(seconds, int | float | np.number) or not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, but is {seconds!r}.")


@torch.no_grad()
@default_to_double()
def check_derivatives(model: Model, states: Tensor) -> None:
    """A trip through `math`, `float` or NumPy drops a derivative in silence; finite differences notice."""
    remedy = "Write it in torch operations: not math or NumPy, and not float() or .item() on what it returns."
    for name, function in (("f", model.f), ("g", lambda x: model.g(x).reshape(-1)), ("h0", model.h0)):
        wrong = 0
        for x in states:
            direction = x * torch.linspace(0.5, 1.5, model.n, dtype=x.dtype)
            try:
                exact = model.derivative(function, x, direction[:, None])[:, 0]
            except (RuntimeError, TypeError) as error:
                raise ValueError(f"{name} cannot be differentiated ({error}). {remedy}") from error
            estimate = (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6
            wrong += bool(((exact - estimate).abs() > 1e-3 * exact.abs() + 1e-7 * (1 + function(x).abs())).any())
        if wrong > len(states) // 4:
            raise ValueError(f"The derivative of {name} disagrees with finite differences. {remedy}")


def _call(name: str, function: StateFunction, x: Tensor) -> Tensor:
    try:
        return function(x)
    except Exception as error:
        raise ValueError(
            f"{name} failed on one state of shape ({len(x)},): {error}. It must take a single state as a "
            "tensor; check state_dim too."
        ) from error


def _defined_at(name: str, function: StateFunction, states: Tensor, shape: tuple[int, ...]) -> Tensor:
    values = [_call(name, function, x) for x in states]
    for value in values:
        if value.shape != shape:
            raise ValueError(f"{name} must return shape {shape}, but returned {tuple(value.shape)}.")
    finite = [index for index, value in enumerate(values) if value.isfinite().all()]
    if not finite:
        raise ValueError(
            f"{name} is NaN or infinite at all {len(states)} states tried, such as {states[0].tolist()}. "
            "Look for a division by zero, or clamp what goes into roots and logarithms."
        )
    if not torch.equal(function(states[finite[0]]), values[finite[0]]):
        raise ValueError(f"{name} gave two answers for one state. Remove randomness (call eval() on networks).")
    return states[finite]


def _bound(name: str, given: Any, default: float, m: int, states: Tensor) -> StateFunction:
    def fixed(x: Tensor) -> Any:
        return given if isinstance(given, Tensor) else to_floats(default if given is None else given).tolist()

    bound = in_double(given if callable(given) else fixed)
    shape = tuple(_call(name, bound, states[0]).shape)
    if shape not in ((), (1,), (m,)):
        raise ValueError(f"{name} has shape {shape}, but g has {m} input(s). Pass one number or {m}.")
    return lambda x: bound(x).expand(m)
