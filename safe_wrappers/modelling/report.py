"""Whether a learned model is good enough to filter with, judged on steps that it was not fitted to."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from ..filters import DYSFilter
from ..guard.terminal import TerminalSets
from ..systems import Model, System
from .data import Transitions

MAX_RATE_ERROR, MAX_EFFORT, MIN_RECOVERABLE = 0.1, 0.25, 0.1


@dataclass(frozen=True)
class ModelReport:
    """Print it for the verdict in words.

    Attributes:
        violations: Times that collecting the data left the safe set.
        disturbance: The bound on the error in one step, for each state entry.
        rate_error: Between the margins' rates in the model and their finite differences in the data, as a share.
        effort: The share of full action that it takes to cancel the error bound.
        recoverable: The share of the held-out states that the guard certifies.
    """

    steps: int
    held_out: int
    violations: int
    terms: int
    disturbance: list[float]
    rate_error: float
    effort: float
    recoverable: float

    @property
    def faults(self) -> list[str]:
        checks = {
            "its margins change at the wrong rate": self.rate_error <= MAX_RATE_ERROR,
            "its error would use up too much of the action": self.effort <= MAX_EFFORT,
            "the guard can certify too few states with it": self.recoverable >= MIN_RECOVERABLE,
        }
        return [fault for fault, passed in checks.items() if not passed]

    @property
    def good(self) -> bool:
        return not self.faults

    def __str__(self) -> str:
        verdict = "The model is good enough to filter with."
        if self.faults:
            verdict = (
                f"The model is NOT good enough to filter with: {', and '.join(self.faults)}. Check that the state is "
                "complete and has no entry that wraps or jumps, as at an impact. Or use sw.System or simulated_system."
            )
        return (
            f"{verdict}\n"
            f"Collecting {self.steps:,} steps cost {self.violations:,} violations. The fit has {self.terms} terms.\n"
            f"On {self.held_out:,} steps held out:\n"
            f"  the error in one step is bounded by {max(self.disturbance):.2g}, which takes {self.effort:.1%} of full "
            f"action to cancel (at most {MAX_EFFORT:.0%});\n"
            f"  the margins' rates are {self.rate_error:.1%} off their finite differences "
            f"(at most {MAX_RATE_ERROR:.0%});\n"
            f"  {self.recoverable:.0%} of the states are recoverable (at least {MIN_RECOVERABLE:.0%}).\n"
            "The bound is measured, not proved, and holds for states like those collected."
        )


def assess(system: System, tests: Transitions, steps: int, violations: int, weights: Floats) -> ModelReport:
    routine = system.backend().routine(_margins_and_rates, system.state_dim + system.action_dim)
    (before, first), (after, last) = (
        np.split(routine(np.hstack([states, tests.actions])), 2, axis=1) for states in (tests.states, tests.next_states)
    )
    differences = (after - before) / system.dt
    misses = np.nanmean(np.abs((first + last) / 2 - differences), axis=0) / (np.abs(differences).mean(axis=0) + 1e-300)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The inputs cannot resist")  # the report says so
        recoverable = DYSFilter(system).certifies(tests.states[:: len(tests.states) // 200 + 1]).mean()
    feedback = TerminalSets.of(system, system.structure).tracking
    return ModelReport(
        steps=steps,
        held_out=len(tests.states),
        violations=violations,
        terms=int(np.count_nonzero(weights)),
        disturbance=system.disturbance.tolist(),
        rate_error=float(misses.max()),
        effort=feedback.reserve if feedback else 0.0,
        recoverable=float(recoverable),
    )


def _margins_and_rates(model: Model, row: Tensor) -> Tensor:
    x, u = row[: model.n], row[model.n :]
    return torch.cat([model.h0(x), model.derivative(model.h0, x, model.velocity(x, u)[:, None])[:, 0]])
