"""`SafetyFilter`: what both methods share, from the caller's arrays to a result."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._arrays import (
    DOUBLE,
    Floats,
    Ints,
    Values,
    first_tensor,
    like,
    needs_gradient,
    reject,
    to_floats,
    with_gradient_of,
)
from ..barriers import Barrier
from ..solver import DYS, Projection, project
from ..solver.batch_kernels import STATUS
from ..status import Status, UnsafeStateWarning
from ..systems import System
from .gains import Ranges, keep_in_range
from .kernels import FEASIBLE, UNSAFE
from .program import Program

_STATUSES, _UNSAFE = tuple(Status), Status.UNSAFE
_NO_REPORT = np.zeros((0, 2))


@dataclass(slots=True)
class FilterResult:
    """A filter's answer: plain values for one NumPy state, otherwise arrays or tensors over the batch.

    Attributes:
        action: (..., m), the action to apply.
        status: (...), a `Status` per sample.
        certified: (...), the guard's verdict. Always false with the guard off.
        feasible: (...), the QP's verdict: whether an action within the bounds meets every row.
    """

    action: Any
    status: Any
    certified: Any
    feasible: Any


class SafetyFilter:
    """Projects an action onto a barrier's rows, then has the guard certify or replace the answer.

    Build one as `DYSFilter` or `ScaledFilter`.
    """

    def __init__(self, system: System, barrier: Barrier, guard: bool, solver: DYS, ranges: Ranges) -> None:
        if not isinstance(solver, DYS):
            raise TypeError(f"solver must be a safe_wrappers.DYS, not a {type(solver).__name__}.")
        self._barrier, self._guard, self._solver, self._ranges = barrier, bool(guard), solver, ranges
        self._learnable = {name: gain for name, gain in vars(barrier).items() if isinstance(gain, Tensor)}
        self._system = system
        # A backend watches every tensor that its formulas use, so learnable gains stay out of a shared one.
        self._source = system.twin() if self._learnable else system
        self._one_state, self._one_action = (system.state_dim,), (system.action_dim,)
        self._warned = False
        self._program = Program(self._source, barrier, self._guard, solver)

    def parameters(self) -> list[Tensor]:
        """The learnable gains, for an optimizer. Each is put back inside its valid range before it is used."""
        return list(self._learnable.values())

    @property
    def gains(self) -> dict[str, Any]:
        """The barrier's gains by name: numbers, or the tensors that are learnable."""
        self._current()
        return dict(vars(self._barrier))

    @property
    def system(self) -> System:
        return self._system

    @property
    def guard(self) -> bool:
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
            and self._solver.exact_finish
        ):  # one control step is all overhead, so it skips the batch handling below
            program, safe, double = self._current(), action.astype(DOUBLE), action.dtype is DOUBLE
            code = program.run(program.filtering, state.astype(DOUBLE), safe, not double, _NO_REPORT)
            if code < 0:
                _explain(state, action)
            status = _STATUSES[code % FEASIBLE]
            if status is _UNSAFE:
                self._warn_unsafe()
            certified = self._guard and status is not _UNSAFE
            return FilterResult(safe if double else like(safe, action), status, certified, code >= FEASIBLE)
        return self._filter_batch(state, action)

    def project(self, state: Values, action: Tensor) -> Tensor:
        """The projection alone, as a policy's last layer, differentiable in the action and in learnable gains.

        It is not certified: execute only what calling the filter returns.
        """
        states, actions, batch = self._flatten(state, action)
        through_rows = needs_gradient(*self._learnable.values())
        if through_rows or needs_gradient(action) or not self._solver.exact_finish:
            projected: Tensor = self._projection(state, states, action, batch, through_rows).action
        else:
            self._run_batch(self._current().projecting, states, actions, rounds=False)
            projected = like(actions.reshape(*batch, *self._one_action), action)
        return projected

    def certifies(self, state: Values) -> Any:
        """Whether each state is recoverable: the backup controller, run from it, is certified."""
        states, actions, batch = self._flatten(state, np.zeros(self._one_action))
        report = self._run_batch(self._current().certifying, states, actions, rounds=False)
        certified = (report[:, 0] % FEASIBLE != UNSAFE).reshape(batch)
        return like(certified, state) if batch or isinstance(state, Tensor) else bool(certified)

    def rows(self, state: Values) -> tuple[Any, Any]:
        """A (..., k, m) and b (..., k) of the rows A u ≤ b, one per margin. Differentiable for tensors."""
        states, _, batch = self._flatten(state, np.zeros(self._one_action))
        _check_finite(states)
        program = self._current()
        if isinstance(state, Tensor) and self._model_needs_gradient(state):
            rows = program.unpack(self._differentiable_rows(state, batch))
            return rows.A.to(state), rows.b.to(state)
        rows = program.unpack(torch.from_numpy(program.rows(states)).reshape(*batch, program.rows.width))
        return like(rows.A.numpy(), state), like(rows.b.numpy(), state)

    def within(self, low: Floats, high: Floats) -> Self:
        """This filter with its actions kept inside a box as well; itself, if they already are."""
        system = self._system.within(low, high)
        return self if system is self._system else type(self)(system, **self.settings())

    def _warn_unsafe(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "The state is unsafe or past recovery, so no action can be certified. The filter applies "
                "the action that best limits the harm, with status UNSAFE, and will not warn again. Start "
                "where filter.certifies(state) holds (the wrappers take recoverable_starts=True), and check "
                "the model and its dt. If it holds nowhere, give the System a backup= or a horizon=.",
                UnsafeStateWarning,
                stacklevel=3,
            )

    def _current(self) -> Program:
        if self._learnable:
            keep_in_range(self._learnable, self._ranges)
        if self._source.backend() is not self._program.backend:
            self._program = Program(self._source, self._barrier, self._guard, self._solver)
        return self._program

    def _run_batch(self, settings: Ints, states: Floats, actions: Floats, rounds: bool) -> Floats:
        report = np.empty((len(states), 2))
        if self._program.run(settings, states.ravel(), actions.ravel(), rounds, report) < 0:
            _explain(states, actions)
        return report

    def _filter_batch(self, state: Values, action: Values) -> FilterResult:
        states, actions, batch = self._flatten(state, action)
        program, tensor = self._current(), first_tensor(action, state)
        example = action if tensor is None else tensor
        precision = getattr(example, "itemsize", 8)
        if precision == 2 and "float" in str(getattr(example, "dtype", "")):
            raise ValueError("Rounding to half precision would undo the action's certificate. Pass float32 or float64.")
        through_rows = tensor is not None and self._model_needs_gradient(state)
        differentiate = through_rows or needs_gradient(action)
        if differentiate or not self._solver.exact_finish:
            projection = self._projection(state, states, action, batch, through_rows)

        rounds = precision < 8
        if self._solver.exact_finish:
            report = self._run_batch(program.filtering, states, actions, rounds)
        else:
            actions, solved = projection.solution.actions.copy(), projection.solution.reports[:, STATUS]
            report = (
                self._run_batch(program.checking, states, actions, rounds)
                if self._guard
                else np.ones((len(actions), 2)) * [0, 1]
            )
            report[:, 0] = np.maximum(report[:, 0] % FEASIBLE, solved) + FEASIBLE * (solved <= Status.CORRECTED)
        feasible, status = np.divmod(report[:, 0].astype(np.int64).reshape(batch), FEASIBLE)
        if (status == UNSAFE).any():
            self._warn_unsafe()

        safe = like(actions.reshape(*batch, *self._one_action), example)
        certified = (status != UNSAFE) & self._guard
        if tensor is None and not batch:
            return FilterResult(safe, _STATUSES[status], bool(certified), bool(feasible))
        if differentiate:
            safe = with_gradient_of(safe, like(report[:, 1].reshape(*batch, 1), projection.action) * projection.action)
        return FilterResult(safe, *(like(np.asarray(v), example) for v in (status, certified, feasible > 0)))

    def _projection(
        self, state: Values, states: Floats, action: Values, batch: tuple[int, ...], through_rows: bool
    ) -> Projection:
        _check_finite(states)
        program = self._current()
        if through_rows:
            table: Any = self._differentiable_rows(
                state if isinstance(state, Tensor) else torch.tensor(to_floats(state)), batch
            )
        else:
            table = program.rows(states).reshape(*batch, program.rows.width)
        A, b, low, high = (table[..., columns] for columns in program.columns)
        rows = A.reshape(*b.shape, *self._one_action)
        return project(action, rows, b, low=low, high=high, solver=self._solver)

    def _model_needs_gradient(self, state: Values) -> bool:
        own = needs_gradient(state, *self._learnable.values())
        return own or (torch.is_grad_enabled() and self._program.backend.is_trainable())

    def _differentiable_rows(self, state: Tensor, batch: tuple[int, ...]) -> Tensor:
        table = state.to("cpu", torch.float64).expand(*batch, *self._one_state).reshape(-1, *self._one_state)
        return self._program.rows.differentiable(table).reshape(*batch, self._program.rows.width)

    def _flatten(self, state: Values, action: Values) -> tuple[Floats, Floats, tuple[int, ...]]:
        """Copies of both, as (samples, entries), and the batch shape that they share."""
        states, actions = to_floats(state), to_floats(action)
        (n,), (m,) = self._one_state, self._one_action
        for name, values, size in (("state", states, n), ("action", actions, m)):
            if values.shape[-1:] != (size,):
                raise ValueError(
                    f"The system's {name} has {size} entries, but the {name} given has shape {values.shape}. "
                    f"Pass shape ({size},), or (..., {size}) for a batch."
                )
        batch = states.shape[:-1]
        if actions.shape[:-1] != batch:
            try:
                batch = np.broadcast_shapes(batch, actions.shape[:-1])
            except ValueError:
                raise ValueError(
                    f"The states have shape {states.shape} and the actions {actions.shape}. Pass one action per state."
                ) from None
            states, actions = (np.broadcast_to(v, (*batch, v.shape[-1])).copy() for v in (states, actions))
        return states.reshape(math.prod(batch), n), actions.reshape(math.prod(batch), m), batch

    def settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments."""
        return {**vars(self._barrier), "guard": self._guard, "solver": self._solver}

    def __getstate__(self) -> dict[str, Any]:
        self._current()  # puts learned gains back in the range that the constructor insists on
        return {"system": self._system, **self.settings()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({self._system!r}, {settings})"


def _check_finite(states: Floats) -> None:
    if not np.isfinite(states).all():
        reject(~np.isfinite(states), 1, "The state is NaN or infinite", "Check the environment, or reset it.")


def _explain(states: Floats, actions: Floats) -> NoReturn:
    _check_finite(states)
    reject(~np.isfinite(actions), 1, "The action is NaN or infinite", "Check the policy; it may have diverged.")
    raise ValueError("No action lies between low(state) and high(state). Make the System's low ≤ high everywhere.")
