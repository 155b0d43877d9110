"""`SafetyFilter`: from the caller's arrays or tensors to a `step`, and back with its gradients."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._arrays import DOUBLE, Floats, Values, first_tensor, like, needs_gradient, to_floats, with_gradient_of
from .._runtime.lock import locked
from ..barriers import Barrier, CustomCBF
from ..solver import DYS, SparseRows
from ..solver.layer import project_given
from ..status import Status, UnsafeStateWarning
from ..systems import AnySystem, Model, System
from ..systems.reports import REPORTS_NEED_NO_GUARD
from .explanation import Explanation, explain
from .gains import Ranges, keep_in_range
from .program import Constraints, Method, Mode, Outcome, Program, SingleProgram, refuse
from .result import STATUSES, FilterResult
from .sidestep import sidestepped
from .swarm_program import SwarmProgram

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SWARM_SIDESTEP = 1.5
DEFAULT_SOLVER = DYS()

_UNSAFE, _NO_REPORT = int(Status.UNSAFE), np.zeros((0, 1))

Shape = tuple[int, ...]


class SafetyFilter:
    """Projects an action onto a control barrier function's rows, then has the guard certify or replace the answer.

    `DYSFilter` and `ScaledFilter` are this with our two barriers.

    Args:
        system: The model.
        barrier: (model, x, h) → A (k, m) and b (k,) of the rows A u ≤ b, in torch, for one state and its margins.
        guard: Whether to certify each action. Without the guard there is no promise of safety.
        solver: How the projection is solved and differentiated.
        sidestep: How hard a blocked action is pushed to the right, against deadlock, in units of the
            correction (a tenth of it at an obstacle). By default 1.5 for a `MultiAgentSystem` with the guard
            on, and otherwise 0.
        weights: (m,), positive. The correction is then the one with the least sum of weights·(u − action)².
    """

    _ranges: Ranges = {}  # noqa: RUF012 (of the gains, which subclasses replace)
    _cap_gains: bool | None = None  # set by a subclass that takes `cap_gains`

    def __init__(
        self,
        system: AnySystem,
        barrier: Callable[[Model, Tensor, Tensor], tuple[Tensor, Tensor]] | Barrier,
        *,
        guard: bool = True,
        solver: DYS = DEFAULT_SOLVER,
        sidestep: float | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        check_filterable(system, guard)
        if not isinstance(solver, DYS):
            raise TypeError(f"solver must be a safe_wrappers.DYS, not a {type(solver).__name__}.")
        if sidestep is None:
            sidestep = SWARM_SIDESTEP if guard and not isinstance(system, System) else 0.0
        if not -10 <= sidestep <= 10:
            raise ValueError(f"sidestep must be from -10 to 10, but is {sidestep}. Try {SWARM_SIDESTEP}.")
        barrier = barrier if isinstance(barrier, Barrier) else CustomCBF.of(barrier, system)
        capped, weights = bool(self._cap_gains), _checked(weights, system)
        self._method = Method(barrier, bool(guard), solver, float(sidestep), capped, weights)
        self._learnable = {name: gain for name, gain in barrier.gains().items() if isinstance(gain, Tensor)}
        # A backend watches every tensor that its formulas use, so a barrier's own stay out of a shared one.
        self._system = system
        self.source = system.twin() if self._learnable or isinstance(barrier, CustomCBF) else system
        self._one_state, self._one_action = system.state_shape, system.action_shape
        agent = system if isinstance(system, System) else system.agent
        self._mode, self._horizon = (Mode.GUARD, agent.horizon_steps * agent.dt) if guard else (Mode.UNGUARDED, 0.0)
        self._is_single, self._warned = agent is system, False
        self._program = self._build()

    def parameters(self) -> list[Tensor]:
        """The learnable gains, for an optimizer. Each is put back inside its valid range before it is used."""
        return list(self._learnable.values())

    @property
    def gains(self) -> dict[str, Any]:
        """The barrier's gains by name: numbers, or the tensors that are learnable."""
        keep_in_range(self._learnable, self._ranges)
        return self._method.barrier.gains()

    @property
    def system(self) -> AnySystem:
        """The model that it filters with."""
        return self._system

    @property
    def guard(self) -> bool:
        """Whether it certifies its actions."""
        return self._method.guard

    @property
    def is_by_row(self) -> bool:
        """Whether each row of a batch has a model of its own, so that a call must have them all, in order."""
        return isinstance(self.source, System) and self.source.latest_backend.stride > 0

    def __call__(self, state: Values, action: Values) -> FilterResult:
        """Filter one state (n,) and action (m,), or batches of them whose shapes broadcast.

        NumPy in gives NumPy out. Tensors give tensors, differentiable in the action, the state and the
        model's parameters; where the guard blends two actions, the gradient is scaled by the blend.
        """
        if (
            type(state) is ndarray
            and type(action) is ndarray
            and state.shape == self._one_state
            and action.shape == self._one_action
            and action.itemsize >= 4
            and self._is_single
        ):  # one control step is all overhead, so it skips the handling of batches and tensors
            program: SingleProgram = self.program()  # type: ignore[assignment]
            safe, double = action.astype(DOUBLE), action.dtype is DOUBLE
            code = program.call(program.filtering, state.astype(DOUBLE), safe, not double, _NO_REPORT)
            if code < 0:
                refuse(state, action)
            if code % STATUSES == _UNSAFE and not self._warned:
                self._warn_unsafe(state, action, 0)
            return FilterResult(safe if double else like(safe, action), code, self._horizon)
        return self.filter_batch(state, action)

    def filter_batch(self, state: Values, action: Values, heeded: Any = True) -> FilterResult:
        # Where `heeded` is false the action will not be executed, so an unsafe state is no cause for a warning.
        states, actions, batch = self._flatten(state, action)
        tensor = first_tensor(action, state)
        example = action if tensor is None else tensor
        precision = getattr(example, "itemsize", 8)
        if precision == 2 and "float" in str(getattr(example, "dtype", "")):
            raise ValueError("Rounding to half precision would undo the action's certificate. Pass float32 or float64.")
        through_rows = tensor is not None and self._rows_need_gradient(state)
        differentiate = through_rows or (tensor is not None and needs_gradient(action))
        outcome = self.program().run(self._mode, states, actions, precision < 8, keep=differentiate)

        shape = (*batch, *self._one_action)
        safe, codes = like(actions.reshape(shape), example), outcome.codes.reshape(shape[:-1])
        if outcome.is_unsafe and not self._warned and (unsafe := ((codes % STATUSES == _UNSAFE).T & heeded).T).any():
            sample, agent = divmod(int(unsafe.argmax()), math.prod(self._one_action[:-1]))
            nominals = self._flatten(state, action)[1].reshape(-1, *self._one_action)
            self._warn_unsafe(states.reshape(-1, *self._one_state)[sample], nominals[sample], agent)
        if differentiate:
            projected = self._projection(state, states, action, batch, outcome, through_rows).reshape(shape)
            safe = with_gradient_of(safe, like(outcome.shares.reshape(*shape[:-1], 1), projected) * projected)
        return FilterResult(safe, int(codes) if tensor is None and not codes.ndim else codes, self._horizon)

    def project(self, state: Values, action: Tensor) -> Tensor:
        """The projection alone, as a policy's last layer, differentiable in the action, the state and learnable gains.

        It is not certified: execute only what calling the filter returns.
        """
        states, actions, batch = self._flatten(state, action)
        through_rows = needs_gradient(state, *self._learnable.values())
        differentiate = through_rows or needs_gradient(action)
        outcome, shape = (
            self.program().run(Mode.PROJECT, states, actions, keep=differentiate),
            (*batch, *self._one_action),
        )
        projected = self._projection(state, states, action, batch, outcome, through_rows) if differentiate else actions
        return like(projected if projected.shape == shape else projected.reshape(shape), action)  # type: ignore[no-any-return]

    def certifies(self, state: Values) -> Any:
        """Whether each state is recoverable: the backup controller, run from it, is certified."""
        if isinstance(self._system, System) and self._system.reports:
            raise ValueError(
                "A model from info cannot be rolled ahead, so no state can be certified. Leave out "
                "recoverable_starts, or describe the dynamics with sw.System."
            )
        states, idle, batch = self._flatten(state, np.zeros(self._one_action))
        codes = self.program().run(Mode.CERTIFY, states, idle).codes.reshape((*batch, *self._one_action[:-1]))
        certified = np.asarray(codes % STATUSES != _UNSAFE)
        return like(certified, state) if certified.ndim or isinstance(state, Tensor) else bool(certified)

    def explain(self, state: Values, action: Values, *, agent: int | None = None) -> Explanation:
        """Why it does what it does with one state and action. For a swarm, name the agent."""
        states, actions, batch = self._flatten(state, action)
        if batch:
            raise ValueError(f"explain takes one state and one action, not a batch of shape {batch}. Index both.")
        if agent not in ((None,) if self._is_single else range(len(states))):
            remedy = "Leave it out." if self._is_single else f"Pass agent=, from 0 to {len(states) - 1}."
            raise ValueError(f"This filter has {len(states)} agent(s), and agent is {agent!r}. {remedy}")
        return explain(self.program(), self.guard, self._horizon, states, actions, int(agent or 0))

    def plot_recoverable(
        self, ranges: Mapping[int, tuple[float, float]], *, state: Values | None = None, resolution: int = 200
    ) -> "Figure":
        """A picture of where `certifies` holds, over two entries of the state.

        Args:
            ranges: For each of the two, its index and its range: `{0: (-3, 1), 1: (-2, 2)}`.
            state: Gives the other entries. By default they are zero.
            resolution: Points along each side.
        """
        from .pictures import plot_recoverable  # matplotlib is slow to import

        if not isinstance(self._system, System):
            raise TypeError("This draws one agent's set. Use a filter on the swarm's `agent`.")
        states, _, _ = self._flatten(np.zeros(self._one_state) if state is None else state, np.zeros(self._one_action))
        return plot_recoverable(self._system, self.certifies, ranges, states[0], resolution)

    def rows(self, state: Values) -> tuple[Any, Any]:
        """A (..., k, m) and b (..., k) of the rows A u ≤ b, one per margin. Differentiable for tensors.

        For a `MultiAgentSystem`, A is a `SparseRows` over all agents' inputs, end to end. It holds the rows
        that can bind within the action bounds, padded with zero rows to the longest in the batch.
        """
        states, _, batch = self._flatten(state, np.zeros(self._one_action))
        differentiable = isinstance(state, Tensor) and self._rows_need_gradient(state)
        A, b, _, _ = (
            self._differentiable_rows(state, states, batch) if differentiable else self.program().constraints(states)
        )

        def shaped(table: Any) -> Any:
            return like(table.reshape(*batch, *table.shape[1:]), state)

        return SparseRows(shaped(A.values), shaped(A.columns)) if type(A) is SparseRows else shaped(A), shaped(b)

    def barrier_loss(self, state: Values, action: Tensor) -> Tensor:
        """(...), the sum of max(0, A u − b)² over the rows: the barrier as a loss, with all the gradients of `rows`."""
        self._flatten(state, action)
        A, b = self.rows(state if isinstance(state, Tensor) else torch.tensor(to_floats(state)).to(action.device))
        if type(A) is SparseRows:
            inputs = action.flatten(-2).expand(*b.shape[:-1], -1).gather(-1, A.columns.flatten(-2))
            products = A.values * inputs.view(A.values.shape)
        else:
            products = A * action[..., None, :]
        losses: Tensor = (products.sum(dim=-1) - b).relu().square().sum(dim=-1)
        return losses

    def with_agents(self, num_agents: int) -> Self:
        """This filter for another number of agents, with the same gains."""
        if isinstance(self._system, System):
            raise TypeError("This filter is for one agent. Build it on a MultiAgentSystem instead.")
        return type(self)(self._system.with_agents(num_agents), **self.settings())

    def settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments."""
        method = self._method
        options = {
            "guard": method.guard,
            "solver": method.solver,
            "sidestep": method.sidestep,
            "weights": method.weights,
        }
        return vars(method.barrier) | options | ({} if self._cap_gains is None else {"cap_gains": self._cap_gains})

    def program(self) -> Program:
        """The machine code behind this filter, brought up to date with its model and its gains."""
        if self._learnable:
            keep_in_range(self._learnable, self._ranges)
        if not self._program.is_current():
            self._program = self._build()
        return self._program

    @locked
    def _build(self) -> Program:
        source = self.source
        return SingleProgram(source, self._method) if isinstance(source, System) else SwarmProgram(source, self._method)

    def _warn_unsafe(self, state: Floats, action: Floats, agent: int) -> None:
        self._warned, reason = True, ""
        if not self.is_by_row:  # such a row has no model alone
            why = self.explain(state, action, agent=None if self._is_single else agent)
            reason = ("" if self._is_single else f" For agent {agent}:") + f" {why}"
        warnings.warn(
            f"The state is unsafe or past recovery, and this filter will not warn of that again.{reason} Start "
            "where filter.certifies(state) holds (the wrappers take recoverable_starts=True), and check "
            "the model and its dt. If it holds nowhere, give the System a backup= or a horizon=; or, if it has "
            "a disturbance=, the tube may be too wide: try a smaller one, or name an equilibrium=.",
            UnsafeStateWarning,
            stacklevel=3,
        )

    def _projection(
        self, state: Values, states: Floats, action: Any, batch: Shape, outcome: Outcome, through_rows: bool
    ) -> Tensor:
        """The QPs' solutions, on a flat batch, with their gradients. Nothing is solved again."""
        method, (A, b, low, high) = self._method, outcome.constraints
        if isinstance(self._system, System) and self._system.actions is not None:
            raise ValueError("A choice among discrete actions has no gradient and no iteration. Detach the inputs.")
        if through_rows:  # the solutions lie exactly on the bounds that they were solved with
            A, b, *bounds = self._differentiable_rows(state, states, batch)
            low, high = map(_with_values, bounds, (low, high))
        target = action.cpu() if isinstance(action, Tensor) else torch.tensor(to_floats(action))
        if target.shape != low.shape:
            target = target.expand(*batch, *self._one_action).reshape(low.shape)
        if method.sidestep:
            tensors: Any = (torch.as_tensor(each) for each in (b, low, high))
            rows = (
                SparseRows(torch.as_tensor(A.values), torch.as_tensor(A.columns))
                if type(A) is SparseRows
                else torch.as_tensor(A)
            )
            target = sidestepped(target.double(), rows, *tensors, method.sidestep).to(target.dtype)  # type: ignore[call-arg]
        if outcome.heeded is not None:
            heeded = torch.from_numpy(outcome.heeded.repeat(self._one_action[-1])).view_as(target)
            target = torch.where(heeded, target, target.detach())
        return project_given(target, A, b, low, high, method.weights, method.solver, outcome.solution).action  # type: ignore[no-any-return]

    def _differentiable_rows(self, state: Values, states: Floats, batch: Shape) -> Constraints:
        tensor = state.to("cpu", torch.float64) if isinstance(state, Tensor) else torch.tensor(to_floats(state))
        return self.program().constraints(states, tensor.expand(*batch, *self._one_state).reshape(states.shape))

    def _rows_need_gradient(self, state: Values) -> bool:
        own = needs_gradient(state, *self._learnable.values())
        return own or (torch.is_grad_enabled() and self.program().is_trainable())

    def _flatten(self, state: Values, action: Values) -> tuple[Floats, Floats, Shape]:
        """Copies of both, with a row per sample and agent, and the batch shape that they share."""
        first_tensor(state, action)
        states, actions, rank = to_floats(state), to_floats(action), len(self._one_state)
        for name, values, shape in (("state", states, self._one_state), ("action", actions, self._one_action)):
            if values.shape[-rank:] != shape:
                size = f"{shape[-1]} entries" + (f" for each of {shape[0]} agents" if rank > 1 else "")
                raise ValueError(
                    f"The system's {name} has {size}, but the {name} given has shape {values.shape}. "
                    f"Pass shape {shape}, or (..., {', '.join(map(str, shape))}) for a batch."
                )
        batch = states.shape[:-rank]
        if actions.shape[:-rank] != batch:
            try:
                batch = np.broadcast_shapes(batch, actions.shape[:-rank])
            except ValueError:
                raise ValueError(
                    f"The states have shape {states.shape} and the actions {actions.shape}. Pass one action per state."
                ) from None
            states, actions = (np.broadcast_to(v, (*batch, *v.shape[-rank:])).copy() for v in (states, actions))
        return states.reshape(-1, states.shape[-1]), actions.reshape(-1, actions.shape[-1]), batch

    def __getstate__(self) -> dict[str, Any]:
        keep_in_range(self._learnable, self._ranges)  # which the constructor insists on
        return {"system": self._system, **self.settings()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({self._system!r}, {settings})"


def check_filterable(system: AnySystem, guard: bool) -> None:
    if not isinstance(system, AnySystem):
        raise TypeError(f"A filter needs a safe_wrappers.System, not a {type(system).__name__}.")
    if guard and isinstance(system, System) and system.reports:
        raise ValueError(REPORTS_NEED_NO_GUARD)
    if system.h0 is None:
        raise ValueError("This System has no margin to protect. Give it an h0, or put it in a MultiAgentSystem.")


def _checked(weights: Sequence[float] | None, system: AnySystem) -> tuple[float, ...] | None:
    if weights is None:
        return None
    if not isinstance(system, System) or system.actions is not None:
        raise ValueError(
            "weights are for one agent with continuous actions. Leave them out, and scale the inputs in g."
        )
    if (array := to_floats(weights)).shape != system.action_shape or not ((array > 0) & (array < math.inf)).all():
        raise ValueError(f"weights must be {system.action_dim} positive, finite numbers, one per input, not {weights}.")
    return tuple(array.tolist())


def _with_values(bounds: Tensor, values: Floats) -> Tensor:
    return torch.where(bounds.isfinite(), with_gradient_of(torch.from_numpy(values), bounds), bounds)
