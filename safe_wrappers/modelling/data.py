"""Short trajectories inside the safe set, under random held actions."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Floats, Ints
from ..filters import SafetyFilter
from ..systems import System
from .probe import Probe

LENGTH, FILTERED_LENGTH, LONGEST_HOLD = 40, 150, 12
MAX_UNSAFE_STARTS = 1000  # in a row


class Transitions(NamedTuple):
    """A row per step. `episodes` says which trajectory each belongs to."""

    states: Floats
    actions: Floats
    next_states: Floats
    episodes: Ints

    def where(self, chosen: Any) -> "Transitions":
        return Transitions._make(column[chosen] for column in self)

    def followed_by(self, others: "Transitions") -> "Transitions":
        others = others._replace(episodes=others.episodes + len(self.episodes))
        return Transitions._make(map(np.concatenate, zip(self, others, strict=True)))


def collect(probe: Probe, margins: System, steps: int, flt: SafetyFilter | None = None) -> tuple[Transitions, int]:
    """Returns the steps, and how many of them left the safe set. Each of those ends its trajectory.

    Behind a filter, trajectories are longer, and reach the states in which it will have to work.
    """
    rows: list[tuple[Floats, Floats, Floats, int]] = []
    violations = 0

    def is_safe(state: Floats) -> bool:
        return bool(margins.margins(state).min() >= 0)

    while len(rows) < steps:
        state, episode = _safe_start(probe, is_safe), len(rows)
        policy = _filtered_policy(probe) if flt else islice(probe.held_inputs(LONGEST_HOLD), LENGTH)
        for inputs in islice(policy, steps - len(rows)):
            inputs = probe.as_executed(flt(state, inputs).action) if flt else inputs
            after, ended = probe.step(inputs)
            rows.append((state, inputs, after, episode))
            state, violated = after, not is_safe(after)
            violations += violated
            if ended or violated:
                break
    return Transitions._make(map(np.array, zip(*rows, strict=True))), violations


def _filtered_policy(probe: Probe) -> Iterable[Floats]:
    """Random inputs; or one corner of their bounds and then the opposite, which reaches the top speeds allowed."""
    if (hold := probe.random.choice([0, LONGEST_HOLD, LENGTH])) > 0:
        return islice(probe.held_inputs(hold), FILTERED_LENGTH)
    corner = probe.random.random(len(probe.low)) < 0.5
    sides = (probe.as_executed(np.where(side, probe.low, probe.high)) for side in (corner, ~corner))
    return [inputs for inputs in sides for _ in range(FILTERED_LENGTH // 2)]


def _safe_start(probe: Probe, is_safe: Callable[[Floats], bool]) -> Floats:
    for _ in range(MAX_UNSAFE_STARTS):
        if is_safe(state := probe.reset()):
            return state
    raise ValueError(
        f"None of {MAX_UNSAFE_STARTS:,} resets was safe. Check the margin's sign: it is positive where safe."
    )
