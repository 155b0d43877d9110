"""`System`: the one description of the dynamics and the safe set that everything else works from."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._arrays import Floats, to_floats
from .._runtime.compiler import Untraceable
from .._runtime.lock import locked
from ..status import SlowModelWarning
from .backend import Backend
from .checks import build_model, check_derivatives, check_duration, checked_equilibrium
from .compiled import FUNCTIONS, CompiledBackend
from .eager import TorchBackend
from .integrator import one_step
from .model import StateFunction
from .portable import Portable
from .reports import Reports
from .simulator import LocalModel, SimulatorBackend
from .sources import Sources
from .staleness import has_new_tensors, note_alarm
from .structure import find_structure

Bound: TypeAlias = ArrayLike | Tensor | StateFunction | None

MAX_HORIZON_STEPS = 1_000_000


class System(Portable):
    """ẋ = f(x) + g(x)u, safe where every entry of h0(x) is at least zero.

    The functions are plain torch code for one state; lambdas and modules both work, and run in float64.
    They are compiled if they can be. Tensors and parameters that they use are followed as they change in
    place. If a Python number, a NumPy array or a name that they read changes, the next use raises `StaleModelError`.

    Args:
        f: (n,) → (n,), the drift.
        g: (n,) → (n, m), a column per input.
        h0: (n,) → (k,) or (), the margins, positive where safe. None suits an agent whose only margin is
            the one to other agents; see `MultiAgentSystem`.
        state_dim: n.
        dt: Seconds for which each action is held.
        low: Lower action bounds: a number, (m,), or a function of the state. May be infinite. If left
            out, a wrapper takes them from its environment's action space.
        high: Upper action bounds, likewise.
        actions: (count, m), in place of the bounds: the only actions allowed, in the order of a `Discrete` space.
        step: (x, u) → next state, where the simulator is not the flow of the ODE (Euler steps,
            clipping). Between its samples, the path follows f and g.
        backup: x → u, a feedback for the guard to fall back on, where the derived one cannot stop the system;
            or a list of them, which are tried in turn.
        equilibrium: A state at which an underactuated system can be held, for its LQR backup. By default
            one is searched for, starting from zero.
        disturbance: A bound on the model's error in one step: one number, or one per state entry.
        horizon: Seconds for which motion that no action can stop is watched; by default 10 s or 100
            steps, whichever is longer.
    """

    @locked
    def __init__(
        self,
        f: StateFunction,
        g: StateFunction,
        h0: StateFunction | None,
        *,
        state_dim: int,
        dt: float,
        low: Bound = None,
        high: Bound = None,
        actions: ArrayLike | None = None,
        step: Callable[[Tensor, Tensor], Tensor] | None = None,
        backup: StateFunction | Sequence[StateFunction] | None = None,
        equilibrium: ArrayLike | None = None,
        disturbance: ArrayLike | None = None,
        horizon: float | None = None,
    ) -> None:
        self._given: dict[str, Any] = {
            **{"f": f, "g": g, "h0": h0, "state_dim": state_dim, "dt": dt, "low": low, "high": high},
            **{"step": step, "backup": backup, "equilibrium": equilibrium, "horizon": horizon},
            **{"actions": actions, "disturbance": disturbance},
        }
        self._model, self._examples = build_model(self._given)
        self.equilibrium = checked_equilibrium(equilibrium, self.state_dim)
        if horizon is not None:
            check_duration("horizon", horizon)
        if self.horizon_steps > MAX_HORIZON_STEPS:
            raise ValueError(
                f"The horizon is {self.horizon_steps:,} steps of dt={dt}, and the limit is "
                f"{MAX_HORIZON_STEPS:,}. Pass a shorter horizon=."
            )
        self._varying: set[int] = set()
        self._tightened: dict[bytes, System] = {}
        self._sources: Sources
        self._origin: System | None = None
        self._alarms, self.changes = 0, dict[str, Any]()
        self._build()

    f = property(lambda self: self._given["f"])
    g = property(lambda self: self._given["g"])
    h0 = property(lambda self: self._given["h0"])
    low = property(lambda self: self._given["low"])
    high = property(lambda self: self._given["high"])
    step = property(lambda self: self._given["step"])
    backup = property(lambda self: self._given["backup"])
    horizon = property(lambda self: self._given["horizon"])

    @property
    def dt(self) -> float:
        return self._model.dt

    @property
    def state_dim(self) -> int:
        return self._model.n

    @property
    def action_dim(self) -> int:
        return self._model.m

    @property
    def actions(self) -> Floats | None:
        """(count, m), if only these are allowed."""
        return np.array(self._model.choices) if self._model.choices else None

    @property
    def disturbance(self) -> Floats:
        """(n,), zeros if there is none."""
        return np.array(self._model.disturbance or np.zeros(self.state_dim))

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (self.state_dim,)

    @property
    def action_shape(self) -> tuple[int, ...]:
        return (self.action_dim,)

    @property
    def relative_degrees(self) -> tuple[int, ...]:
        """For each margin, how often it is differentiated before an action appears; 0 if none does."""
        return self.structure.degrees

    @property
    def compiled(self) -> bool:
        """Whether the model runs as machine code rather than in torch."""
        return isinstance(self._backend, CompiledBackend)

    @property
    def simulated(self) -> bool:
        """Whether its steps are those of a simulator; see `simulated_system`."""
        return isinstance(self.f, LocalModel)

    @property
    def reports(self) -> Reports | None:
        """How its state is made from `info`, if that is where the model comes from; see `reported_system`."""
        return self.f if isinstance(self.f, Reports) else None

    @property
    def horizon_steps(self) -> int:
        steps = (10.0 if self.horizon is None else self.horizon) / self.dt
        return max(math.ceil(steps - 1e-9), 100 if self.horizon is None else 1)

    @property
    def example(self) -> Floats:
        """A state at which the model is defined."""
        return to_floats(self._examples[0])

    @property
    def origin(self) -> "System":
        """The one that this was made from by `replace`, with the arguments in `changes`; or else itself."""
        return self._origin or self

    @property
    def latest_backend(self) -> Backend:
        """As `backend()` last left it."""
        return self._backend

    def margins(self, state: ArrayLike) -> Floats:
        """h0 at one state or a batch, in NumPy."""
        states = to_floats(state)
        if states.shape[-1:] != self.state_shape:
            raise ValueError(
                f"The system's state has {self.state_dim} entries, but the one given has shape {states.shape}."
            )
        return self.backend().margins(states.reshape(-1, self.state_dim)).reshape(*states.shape[:-1], self._model.k)

    def next_state(self, state: Tensor, action: Tensor) -> Tensor:
        """One step of the model for a batch, with first derivatives in both and in the model's parameters.

        It is `step`, or else one fifth-order Runge–Kutta step, which a stiff system is too fast for.
        """
        if (
            self.simulated
            or state.shape[-1:] != self.state_shape
            or action.shape != (*state.shape[:-1], self.action_dim)
        ):
            raise ValueError(
                f"next_state needs a model in torch, states (..., {self.state_dim}) and actions "
                f"(..., {self.action_dim}), but got {tuple(state.shape)} and {tuple(action.shape)}."
            )
        table = (
            torch.cat([state, action.to(state)], dim=-1)
            .to("cpu", torch.float64)
            .reshape(-1, self.state_dim + self.action_dim)
        )
        return self.backend().routine(one_step, table.shape[1]).differentiable(table).view_as(state).to(state)

    def backend(self) -> Backend:
        """What runs formulas on this model, brought up to date with its tensors."""
        if not (self._sources.unchanged() and self._backend.refresh()):
            self._catch_up()
        return self._backend

    def recheck(self) -> None:
        """Raise if its functions have changed, even in a way that costs too much to look for before every action."""
        if self._sources.opaque or not self._sources.unchanged():
            self._catch_up()

    def within(self, low: Floats, high: Floats) -> "System":
        """This system with its actions kept inside a box as well; itself, if they already are."""
        self.recheck()
        if not any(callable(bound) or isinstance(bound, Tensor) for bound in (self.low, self.high)):
            state = self._examples[0]
            own = [to_floats(bound(state)).astype(low.dtype) for bound in (self._model.low, self._model.high)]
            if (own[0] >= low).all() and (own[1] <= high).all():
                return self
        key = np.array([low, high], np.float64).tobytes()
        if key not in self._tightened:
            bounds: dict[str, Any] = {
                "low": partial(_tighter, torch.maximum, self.low, low.tolist()),
                "high": partial(_tighter, torch.minimum, self.high, high.tolist()),
            }
            if self._model.choices:
                raise ValueError(
                    "The System's actions= do not all lie within the action space. Remove those that do not."
                )
            tightened = self._tightened[key] = self.replace(**bounds)
            tightened._tightened[key], tightened.changes = tightened, self.changes  # each wrapper tightens its own
        return self._tightened[key]

    def with_actions(self, count: int) -> "System":
        """This system with `count` actions: its own, or its one input in equal steps from low to high."""
        self.recheck()
        if self._model.choices:
            if len(self._model.choices) != count:
                raise ValueError(
                    f"The action space has {count} actions, but the System lists {len(self._model.choices)}."
                )
            return self
        ends = [
            math.nan if bound is None or callable(bound) else to_floats(bound).flat[0]
            for bound in (self.low, self.high)
        ]
        if self.action_dim > 1 or not np.isfinite(ends).all():
            raise ValueError(
                f"The action space has {count} discrete actions, and the System does not say what they do. "
                "Pass it actions=, with the inputs that each one applies."
            )
        if (key := bytes(count)) not in self._tightened:
            self._tightened[key] = self.replace(low=None, high=None, actions=np.linspace(ends[0], ends[1], count))
        return self._tightened[key]

    def replace(self, **changes: Any) -> "System":
        """A new system with some of the constructor's arguments changed."""
        system = System(**self._given | changes)
        system._origin, system.changes = self.origin, self.changes | changes
        return system

    def twin(self) -> "System":
        """The same model, following the same tensors, with a backend of its own."""
        self.recheck()
        return self.replace()

    @locked
    def _catch_up(self) -> None:
        before, backend = self._sources, self._backend
        if (names := before.changes()) or before.opaque:
            if isinstance(backend, CompiledBackend) and has_new_tensors(backend, before, self._find_sources()):
                self._build()
            elif names:
                self._alarms += 1
                note_alarm(self._alarms, names, self.compiled)
            self._sources = self._find_sources()
        if not self._backend.refresh():
            self._build()

    def _find_sources(self) -> Sources:
        return Sources({name: self._given[name] for name in FUNCTIONS})

    def _build(self) -> None:
        self._build_backend()
        self._sources = self._find_sources()

    def _build_backend(self) -> None:
        if isinstance(self.f, LocalModel):
            self._backend: Backend = SimulatorBackend(self._model, self._examples, self._varying, self.f)
            self.structure = replace(find_structure(self._backend, self.h0 is not None), cyclic=self.f.inert)
            return
        try:
            self._backend = CompiledBackend(self._model, self._examples, self._varying)
        except Untraceable as reason:
            check_derivatives(self._model, self._examples)
            warnings.warn(
                f"This model cannot be compiled: {reason}. It runs in torch, thousands of times slower per state, "
                "and with no graph to bound, the guard samples its path instead of proving it.",
                SlowModelWarning,
                stacklevel=5,
            )
            self._backend = TorchBackend(self._model, self._examples[0])
        self.structure = find_structure(self._backend, self.h0 is not None)

    def _arguments(self) -> dict[str, Any]:
        return self._given

    def __repr__(self) -> str:
        sizes = f"state_dim={self.state_dim}, action_dim={self.action_dim}"
        return f"System({sizes}, relative_degrees={self.relative_degrees}, dt={self.dt})"


def reported_system(info: Mapping[str, Any], *, dt: float, low: Bound = None, high: Bound = None) -> System:
    """The system of an environment that reports its model in `info`, for filters with `guard=False`.

    `info` is any one of its reports. The wrappers make each state from the latest, by `system.reports.state(info)`.
    """
    reports = Reports.of(info)
    return System(reports, reports.g, reports.h0, state_dim=reports.size, dt=dt, low=low, high=high)


def _tighter(pick: Callable[[Tensor, Tensor], Tensor], bound: Bound, limit: list[float], x: Tensor) -> Tensor:
    if bound is None:
        return torch.tensor(limit)
    return pick(torch.as_tensor(bound(x) if callable(bound) else bound), torch.tensor(limit))
