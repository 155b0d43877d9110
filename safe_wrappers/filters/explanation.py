"""Why a filter did what it did, found by replaying its guard's plans a step at a time."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._arrays import Floats
from .._runtime.compiler import compiled
from ..guard.backup import Backup
from ..guard.plan import PAUSED, RUNNING, BackupRollout, Failure, Plan
from ..guard.search import ACCEPTED, MEASURE, NEW
from ..guard.swarm import AgentGuard
from ..status import Status
from ..systems import MultiAgentSystem, System
from .program import Mode, SingleProgram
from .result import FilterResult
from .step import Step
from .swarm_program import SwarmProgram

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FAILURES = {
    Failure.CROSSES: "it crosses margin {margin} after {seconds:.3g} s",
    Failure.GRAZES: "it cannot be shown to clear margin {margin} between two points, after {seconds:.3g} s",
    Failure.DIVERGES: "its path cannot be bounded after {seconds:.3g} s",
    Failure.NO_RESERVE: "after {seconds:.3g} s the bounds leave nothing with which to resist the disturbance",
    Failure.NEVER_RESTS: "it never comes to rest, and is still closing on a margin after {seconds:.3g} s",
    Failure.TUBE_TOO_WIDE: "it comes to rest after {seconds:.3g} s, but could be pushed over a margin there",
}
_LAST_RESORTS = {
    True: "the action is the one found to do least harm.",
    False: "the agent brakes, or heads out of contact.",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints in plain words.

    Attributes:
        result: What calling the filter gives, for this state or this agent.
        margin: The index of the margin for which the action was changed, or None.
        backup: In words, what acts after the action in the plan that was chosen. None with no guard.
        trajectory: (steps, n), the states of that plan, from the present one.
        failure: In words, why the plan that begins with the proposal was not certified; or None.
        rejected: (steps, n), the states of that plan up to where it failed; or None.
        reasons: The sentences that it prints.
    """

    result: FilterResult
    margin: int | None
    backup: str | None
    trajectory: Floats
    failure: str | None
    rejected: Floats | None
    reasons: tuple[str, ...]
    _system: System
    _neighbour: "Neighbour | None" = None

    def plot(self, entries: tuple[int, int] | None = None) -> "Figure":
        """The plans over two state entries, by default those that the margins read, and their margins over time."""
        from .pictures import plot_plans  # matplotlib is slow to import

        return plot_plans(self, self._system, self._neighbour, entries)

    def __repr__(self) -> str:
        return " ".join(self.reasons)


class Neighbour(NamedTuple):
    """The agent for whose sake another's action was changed."""

    swarm: MultiAgentSystem
    agent: int
    trajectory: Floats

    def margins(self, states: Floats) -> Floats:
        """The pair's, along the other's plan. A plan that has ended stays where it is."""
        own = self.trajectory[np.minimum(np.arange(len(states)), len(self.trajectory) - 1)]
        return self.swarm.pair.margins(np.hstack([states, own]))


class _Replay(NamedTuple):
    states: Floats
    ended: Plan  # of arrays


class _Plans(NamedTuple):
    """Where several began alike, the one that lasted longest."""

    proposed: _Replay
    alone: _Replay | None  # the backup's, if it was tried
    chosen: _Replay


def explain(program: Any, guarded: bool, horizon: float, state: Floats, nominal: Floats, agent: int) -> Explanation:
    """The tables have a row per agent."""
    actions, single = nominal.copy(), isinstance(program, SingleProgram)
    outcome = program.run(Mode.GUARD if guarded else Mode.UNGUARDED, state, actions, keep=True)
    result, sample = FilterResult(actions[agent], int(outcome.codes[agent]), horizon), outcome.samples[agent]
    system, margin = program.system if single else program.system.agent, None if result.margin < 0 else result.margin
    neighbour = None if single else _neighbour(program, guarded, state, outcome.samples, agent, result)
    reasons = [f"{result.status.name}: {_change(system, nominal[agent], result, neighbour)}"]
    if not guarded:
        reasons.append("There is no guard, so nothing is certified.")
        return Explanation(result, margin, None, state[agent][None], None, None, tuple(reasons), system, neighbour)

    plans = _search_again(program, sample, result.action) if single else _agents_plans(program, sample)
    failure = rejected = None
    if result.status >= Status.BACKUP and system.margins(state[agent]).min() >= 0:
        failure = _failure(system, plans.proposed) or (neighbour and f"it meets the plan of agent {neighbour.agent}")
    if failure:
        rejected, proposal = plans.proposed.states, _shown(plans.proposed.ended.first_action)
        reasons.append(f"The barrier's proposal, {proposal}, then {_backup(system, plans.proposed)}, fails: {failure}.")
    if result.status is Status.UNSAFE:
        reasons.append(_why_unsafe(system, state[agent], plans.alone, neighbour))
        reasons.append("Nothing is certified, and " + _LAST_RESORTS[single])
    else:
        reasons.append(_certificate(system, plans.chosen, result.safe_for))
    if not system.structure.known:
        reasons.append("The model has no graph, so its path was sampled, not proved.")
    backup, trajectory = _backup(system, plans.chosen), plans.chosen.states
    return Explanation(result, margin, backup, trajectory, failure, rejected, tuple(reasons), system, neighbour)


def _search_again(program: SingleProgram, sample: Floats, action: Floats) -> _Plans:
    step, follow = program.step(Mode.GUARD)
    assert step.guard is not None
    assert follow is not None
    layout, routine, tried = step.guard.plan, follow.routine(program.system.backend()), []
    sample[search := program.sample.span("search")] = 0.0
    plan = compiled(Step.start, step, len(sample))(sample[None])[0]
    while sample[program.sample.span("search_stage")] < ACCEPTED:
        tried.append((plan, layout.unpack(ended := routine(plan[None].copy())[0])))
        decided = compiled(Step.decide, step, len(plan) + len(sample))(np.r_[ended, sample][None])[0]
        plan, sample[search] = np.split(decided, [layout.size])

    def longest(alike: list[tuple[Floats, Plan]]) -> Floats:
        return max(alike, key=lambda each: (each[1].verdict > 0, each[1].steps + each[1].elapsed))[0]

    proposed = longest(tried[: len(step.guard.variants)])
    alone = [(start, ended) for start, ended in tried if ended.hold == 0]
    chosen, _ = min(tried[::-1], key=lambda each: (np.abs(each[1].first_action - action).max(), each[1].verdict < 0))
    replay = partial(_replay, program.system, follow)
    return _Plans(replay(proposed), replay(longest(alone)) if alone else None, replay(chosen))


def _agents_plans(program: SwarmProgram, row: Floats) -> _Plans:
    (guard, follow), agent, plans = program.guard(), program.agent.unpack(row), []
    for stage, share in ((NEW, 1.0), (MEASURE, 0.0), (agent.search.stage.item(), agent.search.share.item())):
        agent.search.stage[...], agent.search.share[...] = stage, share
        plans.append(_replay(program.system.agent, follow, compiled(AgentGuard.start, guard, len(row))(row[None])[0]))
    return _Plans(*plans)


def _neighbour(
    program: SwarmProgram, guarded: bool, states: Floats, rows: Floats, agent: int, result: FilterResult
) -> Neighbour | None:
    """The last agent that it gave way to; or else the nearest, by the pair's margin that binds."""
    swarm, other = program.system, int(program.agent.unpack(rows[agent]).rival) - 1
    if (margin := result.margin - len(swarm.relative_degrees) + len(swarm.pair.relative_degrees)) < 0:
        return None
    if other < 0:
        gaps = swarm.pair.margins(np.hstack([np.broadcast_to(states[agent], states.shape), states]))[:, margin]
        other = int(np.where(np.arange(len(gaps)) == agent, np.inf, gaps).argmin())
    return Neighbour(swarm, other, _agents_plans(program, rows[other]).chosen.states if guarded else states[[other]])


def _replay(system: System, follow: BackupRollout, start: Floats) -> _Replay:
    routine, table = follow.routine(system.backend()), start[None].copy()
    plan = follow.layout(system.backend().model).unpack(table[0])
    states, plan.pauses[...], plan.verdict[...] = [np.array(plan.state)], 1.0, PAUSED
    while plan.verdict == PAUSED:
        plan.verdict[...] = RUNNING
        routine(table)
        states.append(np.array(plan.state))
    return _Replay(np.array(states), plan)


def _shown(action: Any) -> str:
    return f"[{', '.join(f'{entry + 0.0:.3g}' for entry in action)}]"


def _change(system: System, nominal: Floats, result: FilterResult, neighbour: Neighbour | None) -> str:
    before, after, status, cause = _shown(nominal), _shown(result.action), result.status, ""
    if result.margin >= 0:
        shared = f", which it shares with agent {neighbour.agent}" if neighbour else ""
        cause = f" for margin {result.margin}{shared}"
    elif status is Status.CORRECTED:
        cause = " to fit its bounds" if system.actions is None else ", the nearest that is allowed"
    remark = {Status.RELAXED: ", though not all rows can be met", Status.UNCONVERGED: ", where the solver stopped"}
    change = ("changes slightly" if before == after else f"becomes {after}") + cause
    change = change if (nominal != result.action).any() else "is left as it is"
    return f"the action {before} {change}{remark.get(status, '')}."


def _backup(system: System, replay: _Replay) -> str:
    return Backup.of(system, system.structure).describe(system.backend().model, replay.ended.variant)


def _failure(system: System, replay: _Replay) -> str | None:
    plan = replay.ended
    if plan.verdict > 0:
        return None
    margin, failure = system.structure.owners[int(plan.culprit) - 1], Failure(int(plan.failure))
    seconds = system.dt * float(plan.steps + (plan.elapsed + plan.substep) * (failure <= Failure.DIVERGES))
    words = _FAILURES[failure].format(margin=margin, seconds=seconds)
    if failure is Failure.CROSSES and system.margins(plan.state)[margin] >= 0:
        return words.replace(
            "crosses", "could be pushed over" if system.disturbance.any() else "comes within rounding of"
        )
    return words


def _why_unsafe(system: System, state: Floats, alone: _Replay | None, neighbour: Neighbour | None) -> str:
    margins = system.margins(state)
    if not margins[worst := int(np.nan_to_num(margins, nan=-np.inf).argmin())] >= 0:
        return f"Margin {worst} is {margins[worst]:.3g} already."
    if neighbour and (gap := neighbour.margins(state[None]).min()) < 0:
        return f"Its margin with agent {neighbour.agent} is {gap:.3g} already."
    if alone and (failure := _failure(system, alone)):
        return f"The backup alone fails too: {failure}."
    return f"Even braking, it cannot keep clear of agent {neighbour.agent}." if neighbour else "No plan passes."


def _certificate(system: System, chosen: _Replay, safe_for: float) -> str:
    backup = _backup(system, chosen)
    seconds = system.dt * (len(chosen.states) - 1)
    ending = (
        f"reaches a terminal set after {seconds:.3g} s" if safe_for == np.inf else f"is followed for {seconds:.3g} s"
    )
    lasting = "all time" if safe_for == np.inf else f"{safe_for:.3g} s"
    return f"After this action, the plan ({backup}) keeps every margin and {ending}, so it is certified for {lasting}."
