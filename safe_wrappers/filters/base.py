"""`SafetyFilter`: what both methods share, from the caller's arrays to a result."""

import copy
import math
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .._arrays import Floats, Ints, Values, first_tensor, like, needs_gradient, reject, to_floats
from ..barriers import Barrier
from ..solver.layer import DOUBLE_TOLERANCE, Implicit, Solution
from ..status import Status, UnsafeStateWarning
from ..systems import System
from .kernels import FEASIBLE, UNSAFE
from .program import Program

_STATUSES, _UNSAFE = tuple(Status), Status.UNSAFE
_NO_REPORT = np.zeros((0, 2))
_DOUBLE = np.dtype(np.float64)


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

    def __init__(self, system: System, barrier: Barrier, guard: bool) -> None:
        self._system, self._barrier, self._guard = system, barrier, bool(guard)
        self._one_state, self._one_action = (system.state_dim,), (system.action_dim,)
        self._warned = False
        self._program = Program(system, barrier, self._guard)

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
        ):  # one control step is all overhead, so it skips the batch handling below
            program, safe, double = self._current(), action.astype(_DOUBLE), action.dtype is _DOUBLE
            code = program.run(program.filtering, state.astype(_DOUBLE), safe, not double, _NO_REPORT)
            if code < 0:
                _explain(state, action)
            status = _STATUSES[code % FEASIBLE]
            if status is _UNSAFE:
                self._warn_unsafe()
            certified = self._guard and status is not _UNSAFE
            return FilterResult(safe if double else like(safe, action), status, certified, code >= FEASIBLE)
        return self._filter_batch(state, action)

    def project(self, state: Values, action: Tensor) -> Tensor:
        """The projection alone, as a policy's last layer, differentiable in the action only.

        It is not certified: execute only what calling the filter returns.
        """
        states, actions, batch = self._flatten(state, action)
        if needs_gradient(action):
            whole = action if action.shape[:-1] == batch else action.expand(*batch, *self._one_action)
            return self._differentiable(states, actions, [whole], action)
        self._run_batch(self._current().projecting, states, actions, rounds=False)
        projected: Tensor = like(actions.reshape(*batch, *self._one_action), action)
        return projected

    def certifies(self, state: Values) -> Any:
        """Whether each state is recoverable: the backup controller, run from it, is certified."""
        states, actions, batch = self._flatten(state, np.zeros(self._one_action))
        report = self._run_batch(self._current().certifying, states, actions, rounds=False)
        certified = (report[:, 0] % FEASIBLE != UNSAFE).reshape(batch)
        return like(certified, state) if batch or isinstance(state, Tensor) else bool(certified)

    def rows(self, state: Values) -> tuple[Any, Any]:
        """A (..., k, m) and b (..., k) of the rows A u ≤ b, one per margin. Differentiable for tensors."""
        states, actions, batch = self._flatten(state, np.zeros(self._one_action))
        _check_finite(states, actions)
        program = self._current()
        if isinstance(state, Tensor) and self._model_needs_gradient(state):
            rows = program.unpack(self._differentiable_rows(state, batch))
            return rows.A.to(state), rows.b.to(state)
        rows = program.unpack(torch.from_numpy(program.rows(states)).reshape(*batch, program.rows.width))
        return like(rows.A.numpy(), state), like(rows.b.numpy(), state)

    def within(self, low: Floats, high: Floats) -> Self:
        """This filter with its actions kept inside a box as well; itself, if they already are."""
        system = self._system.within(low, high)
        if system is self._system:
            return self
        tightened = copy.copy(self)
        SafetyFilter.__init__(tightened, system, self._barrier, self._guard)
        return tightened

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
        if self._system.backend() is not self._program.backend:
            self._program = Program(self._system, self._barrier, self._guard)
        return self._program

    def _run_batch(self, settings: Ints, states: Floats, actions: Floats, rounds: bool) -> Floats:
        report = np.empty((len(states), 2))
        if self._program.run(settings, states.ravel(), actions.ravel(), rounds, report) < 0:
            _explain(states, actions)
        return report

    def _filter_batch(self, state: Values, action: Values) -> FilterResult:
        states, nominal, batch = self._flatten(state, action)
        tensor = first_tensor(action, state)
        example, actions = action if tensor is None else tensor, nominal.copy()
        report = self._run_batch(self._current().filtering, states, actions, getattr(example, "itemsize", 8) < 8)
        feasible, status = np.divmod(report[:, 0].astype(np.int64).reshape(batch), FEASIBLE)
        if (status == UNSAFE).any():
            self._warn_unsafe()

        safe = like(actions.reshape(*batch, *self._one_action), example)
        certified = (status != UNSAFE) & self._guard
        if tensor is None and not batch:
            return FilterResult(safe, _STATUSES[status], bool(certified), bool(feasible))
        if tensor is not None:
            inputs = [torch.as_tensor(action).expand(safe.shape)]
            if self._model_needs_gradient(state):
                rows = self._program.unpack(self._differentiable_rows(torch.as_tensor(state), batch))
                inputs += [rows.A, rows.b, rows.low, rows.high]
            if needs_gradient(*inputs):
                projected = self._differentiable(states, nominal, inputs, tensor)
                safe = safe + like(report[:, 1].reshape(*batch, 1), tensor) * (projected - projected.detach())
        return FilterResult(safe, *(like(np.asarray(v), example) for v in (status, certified, feasible > 0)))

    def _differentiable(self, states: Floats, actions: Floats, inputs: list[Tensor], example: Tensor) -> Tensor:
        """The projection, tied into autograd's graph after `inputs`: the action, and perhaps the rows."""
        _check_finite(states, actions)
        program = self._current()
        table = program.rows(states)
        A, b, low, high = (table[:, columns].copy() for columns in program.columns)
        solution = Solution(actions, A, b, low, high, DOUBLE_TOLERANCE)
        projected: Tensor = Implicit.apply(solution, like(solution.action.reshape(inputs[0].shape), example), *inputs)
        return projected

    def _model_needs_gradient(self, state: Values) -> bool:
        return needs_gradient(state) or (torch.is_grad_enabled() and self._program.backend.is_trainable())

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
        """The constructor's keyword arguments, as plain values."""
        return {**vars(self._barrier), "guard": self._guard}

    def __getstate__(self) -> dict[str, Any]:
        return {"system": self._system, **self.settings()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({self._system!r}, {settings})"


def _check_finite(states: Floats, actions: Floats) -> None:
    if np.isfinite(states).all() and np.isfinite(actions).all():
        return
    reject(~np.isfinite(states), 1, "The state is NaN or infinite", "Check the environment, or reset it.")
    reject(~np.isfinite(actions), 1, "The action is NaN or infinite", "Check the policy; it may have diverged.")


def _explain(states: Floats, actions: Floats) -> NoReturn:
    _check_finite(states, actions)
    raise ValueError("No action lies between low(state) and high(state). Make the System's low ≤ high everywhere.")
