"""`SafetyFilter`: what both methods share, from the caller's arrays to a result."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._arrays import DOUBLE, Floats, Values, first_tensor, like, needs_gradient, to_floats, with_gradient_of
from .._lock import locked
from ..barriers import Barrier
from ..solver import DYS, Projection, SparseRows, project
from ..solver.batch_kernels import STATUS
from ..status import Status, UnsafeStateWarning
from ..systems import AnySystem, System
from .gains import Ranges, keep_in_range
from .kernels import FEASIBLE, LASTING, STALLED
from .program import Constraints, Method, Program, SingleProgram, explain
from .result import FLAGS, FilterResult, durations
from .sidestep import sidestepped
from .swarm_program import SwarmProgram

SWARM_SIDESTEP = 1.5

_STATUSES, _UNSAFE = tuple(Status), Status.UNSAFE
_NO_REPORT = np.zeros((0, 2))

Shape = tuple[int, ...]


class SafetyFilter:
    """Projects an action onto a barrier's rows, then has the guard certify or replace the answer.

    Build one as `DYSFilter` or `ScaledFilter`.
    """

    def __init__(
        self,
        system: AnySystem,
        barrier: Barrier,
        guard: bool,
        solver: DYS,
        sidestep: float | None,
        cap_gains: bool,
        ranges: Ranges,
    ) -> None:
        if not isinstance(solver, DYS):
            raise TypeError(f"solver must be a safe_wrappers.DYS, not a {type(solver).__name__}.")
        if sidestep is None:
            sidestep = SWARM_SIDESTEP if guard and not isinstance(system, System) else 0.0
        if not -10 <= sidestep <= 10:
            raise ValueError(f"sidestep must be from -10 to 10, but is {sidestep}. Try {SWARM_SIDESTEP}.")
        self._barrier, self._guard, self._solver, self._ranges = barrier, bool(guard), solver, ranges
        self._sidestep, self._cap_gains = float(sidestep), cap_gains
        self._learnable = {name: gain for name, gain in vars(barrier).items() if isinstance(gain, Tensor)}
        self._system = system
        # A backend watches every tensor that its formulas use, so learnable gains stay out of a shared one.
        self.source = system.twin() if self._learnable else system
        self._one_state, self._one_action = system.state_shape, system.action_shape
        self._warned = False
        agent = system if isinstance(system, System) else system.agent
        self._durations = durations(self._guard, agent.horizon_steps * agent.dt)
        self._seconds = self._durations.tolist()
        self._program = self._build()
        self._discrete = isinstance(system, System) and system.actions is not None
        self._fused = isinstance(system, System) and solver.exact_finish

    def parameters(self) -> list[Tensor]:
        """The learnable gains, for an optimizer. Each is put back inside its valid range before it is used."""
        return list(self._learnable.values())

    @property
    def gains(self) -> dict[str, Any]:
        """The barrier's gains by name: numbers, or the tensors that are learnable."""
        self.program()
        return dict(vars(self._barrier))

    @property
    def system(self) -> AnySystem:
        """The model that it filters with."""
        return self._system

    @property
    def guard(self) -> bool:
        """Whether it certifies its actions."""
        return self._guard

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
            and self._fused
        ):  # one control step is all overhead, so it skips the batch handling below
            program: SingleProgram = self.program()  # type: ignore[assignment]
            safe, double = action.astype(DOUBLE), action.dtype is DOUBLE
            code = program.run(program.filtering, state.astype(DOUBLE), safe, not double, _NO_REPORT)
            if code < 0:
                explain(state, action)
            status = _STATUSES[code % FEASIBLE]
            if status is _UNSAFE:
                self._warn_unsafe()
            certified = self._guard and status is not _UNSAFE
            safe = safe if double else like(safe, action)
            return FilterResult(safe, status, certified, code & FEASIBLE > 0, code & STALLED > 0, self._seconds[code])
        return self.filter_batch(state, action)

    def project(self, state: Values, action: Tensor) -> Tensor:
        """The projection alone, as a policy's last layer, differentiable in the action, the state and learnable gains.

        It is not certified: execute only what calling the filter returns.
        """
        states, actions, batch = self._flatten(state, action)
        through_rows = needs_gradient(state, *self._learnable.values())
        if through_rows or needs_gradient(action) or not self._fused:
            projected = like(self._projection(state, states, action, batch, through_rows).action, action)
        else:
            self.program().project(states, actions)  # type: ignore[attr-defined]
            projected = like(actions, action)
        shape = (*batch, *self._one_action)
        return projected if projected.shape == shape else projected.reshape(shape)  # type: ignore[no-any-return]

    def certifies(self, state: Values) -> Any:
        """Whether each state is recoverable: the backup controller, run from it, is certified."""
        if isinstance(self._system, System) and self._system.reports:
            raise ValueError(
                "A model from info cannot be rolled ahead, so no state can be certified. Leave out "
                "recoverable_starts, or describe the dynamics with sw.System."
            )
        states, _, batch = self._flatten(state, np.zeros(self._one_action))
        certified = self.program().certifies(states).reshape((*batch, *self._one_action[:-1]))
        return like(certified, state) if certified.ndim or isinstance(state, Tensor) else bool(certified)

    def rows(self, state: Values) -> tuple[Any, Any]:
        """A (..., k, m) and b (..., k) of the rows A u ≤ b, one per margin. Differentiable for tensors.

        For a `MultiAgentSystem`, A is a `SparseRows` over all agents' inputs, end to end. It holds the rows
        that can bind within the action bounds, padded with zero rows to the longest in the batch.
        """
        states, _, batch = self._flatten(state, np.zeros(self._one_action))
        A, b, _, _ = self._constraints(state, states, batch, isinstance(state, Tensor) and self._needs_gradient(state))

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

    def _warn_unsafe(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "The state is unsafe or past recovery, so no action can be certified. The filter applies "
                "the action that best limits the harm, with status UNSAFE, and will not warn again. Start "
                "where filter.certifies(state) holds (the wrappers take recoverable_starts=True), and check "
                "the model and its dt. If it holds nowhere, give the System a backup= or a horizon=; or, if it has "
                "a disturbance=, the tube may be too wide: try a smaller one, or name an equilibrium=.",
                UnsafeStateWarning,
                stacklevel=3,
            )

    @locked
    def _build(self) -> Program:
        method = Method(self._barrier, self._guard, self._solver, self._sidestep, self._cap_gains)
        source = self.source
        return SingleProgram(source, method) if isinstance(source, System) else SwarmProgram(source, method)

    def program(self) -> Program:
        """The routines behind this filter, brought up to date with its model and its gains."""
        if self._learnable:
            keep_in_range(self._learnable, self._ranges)
        if not self._program.is_current():
            self._program = self._build()
        return self._program

    def filter_batch(self, state: Values, action: Values, heeded: Any = True) -> FilterResult:
        # Where `heeded` is false the action will not be executed, so an unsafe state is no cause for a warning.
        states, actions, batch = self._flatten(state, action)
        program, tensor = self.program(), first_tensor(action, state)
        example = action if tensor is None else tensor
        precision = getattr(example, "itemsize", 8)
        if precision == 2 and "float" in str(getattr(example, "dtype", "")):
            raise ValueError("Rounding to half precision would undo the action's certificate. Pass float32 or float64.")
        through_rows = tensor is not None and self._needs_gradient(state)
        differentiate = through_rows or (tensor is not None and needs_gradient(action))
        if differentiate or not self._solver.exact_finish:
            projection = self._projection(state, states, action, batch, through_rows)

        given = None if self._solver.exact_finish else projection.solution.actions.reshape(actions.shape)
        report = program.filter(states, actions, precision < 8, given)
        shape = (*batch, *self._one_action)
        codes = report[:, 0].astype(np.int64).reshape(shape[:-1])
        if given is not None:
            solved = projection.solution.reports[:, STATUS].astype(np.int64)
            solved = solved.reshape(batch + (1,) * (codes.ndim - len(batch)))  # a swarm's goes for all its agents
            codes = np.where(
                solved > Status.CORRECTED, np.maximum(codes % FEASIBLE, solved) | codes & (STALLED | LASTING), codes
            )
        status, flags = codes % FEASIBLE, FLAGS[self._guard].take(codes, axis=1)
        if (
            not self._warned
            and self._guard
            and np.count_nonzero(flags[0]) < codes.size
            and (~flags[0].T & heeded).any()
        ):
            self._warn_unsafe()

        safe, seconds = like(actions.reshape(shape), example), self._durations.take(codes)
        if tensor is None and not codes.ndim:
            return FilterResult(safe, *(_STATUSES[status], *flags.tolist(), float(seconds)))
        if tensor is None:
            return FilterResult(safe, *(status, *flags, seconds))
        if differentiate:
            projected = projection.action.reshape(shape)
            safe = with_gradient_of(safe, like(report[:, 1].reshape(*shape[:-1], 1), projected) * projected)
        return FilterResult(safe, like(status, example), *(*like(flags, example).unbind(), like(seconds, example)))

    def _projection(self, state: Values, states: Floats, action: Any, batch: Shape, through_rows: bool) -> Projection:
        """On a flat batch."""
        if self._discrete:
            raise ValueError("A choice among discrete actions has no gradient and no iteration. Detach the inputs.")
        A, b, low, high = constraints = self._constraints(state, states, batch, through_rows)
        action = action.cpu() if isinstance(action, Tensor) else to_floats(action)  # which is where the rows are
        if action.shape != (shape := (*batch, *self._one_action)):
            action = action.expand(shape) if isinstance(action, Tensor) else np.broadcast_to(action, shape).copy()
        if action.shape != low.shape:
            action = action.reshape(low.shape)
        if self._sidestep:
            turned = sidestepped(torch.as_tensor(action), constraints, self._one_action[-1], self._sidestep)
            action = turned.to(action.dtype) if isinstance(action, Tensor) else turned
        return project(action, A, b, low=low, high=high, solver=self._solver)

    def _constraints(self, state: Values, states: Floats, batch: Shape, differentiable: bool) -> Constraints:
        if not differentiable:
            return self.program().constraints(states)
        tensor = state.to("cpu", torch.float64) if isinstance(state, Tensor) else torch.tensor(to_floats(state))
        return self.program().constraints(states, tensor.expand(*batch, *self._one_state).reshape(states.shape))

    def _needs_gradient(self, state: Values) -> bool:
        """Whether the rows do."""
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

    def settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments."""
        options = {"guard": self._guard, "solver": self._solver, "sidestep": self._sidestep}
        return vars(self._barrier) | options | {"cap_gains": self._cap_gains}

    def __getstate__(self) -> dict[str, Any]:
        keep_in_range(self._learnable, self._ranges)  # which the constructor insists on
        return {"system": self._system, **self.settings()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({self._system!r}, {settings})"
