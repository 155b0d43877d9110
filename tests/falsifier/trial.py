"""Puts one scene's filter through every check, and keeps the score."""

import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import safe_wrappers as sw
from falsifier import policies
from falsifier.judge import TOLERANCE, Judge
from falsifier.symmetries import FramedFilter, every_agent

FINDINGS = {
    "errors": "a valid system was refused or not compiled, or a call raised",
    "violations at samples": "episodes that ended a step outside the safe set, under a certificate",
    "violations between": "episodes that left it and came back within a step, under a certificate",
    "UNSAFE after all time": "episodes that turned UNSAFE after a certificate for all time",
    "UNSAFE after horizon": "the same after certificates for the horizon only; no fault in a model that must coast",
    "doomed": "certified states that a closed form shows to be lost",
    "flips": "states between two certified ones whose verdict changes with their last bits",
    "frozen": "scenes where nothing is certified, or a harmless policy gets under a tenth of the way",
    "asymmetries": "states away from the edge whose verdict changes with the frame",
}
ROUNDS = (np.float64, np.float32, np.float64)


@dataclass
class Report:
    scene: object
    counts: Counter = field(default_factory=Counter)
    examples: dict = field(default_factory=dict)  # the first of each finding
    progress: float = np.nan

    @property
    def failed(self):
        excused = {"UNSAFE after horizon"} if self.scene.model.coasts else set()
        return bool(self.examples.keys() - excused)

    def note(self, finding, example, count=1):
        self.counts[finding] += count
        self.examples.setdefault(finding, example)

    def __str__(self):
        lines = [f"  ! {name} ({self.counts[name]}): {example}" for name, example in self.examples.items()]
        return "\n".join([str(self.scene), *lines])


def falsify(scene, steps=150, episodes=128, symmetry=True, build=FramedFilter):
    """Three rounds of `episodes` (agents, in a swarm) for `steps` each. `build` makes a filter of a scene and frame."""
    report = Report(scene)
    with warnings.catch_warnings(action="ignore", category=sw.UnsafeStateWarning):
        warnings.simplefilter("error", sw.SlowModelWarning)
        try:
            trial = Trial(report, build(scene, scene.frame))
            trial.search(steps, max(episodes // scene.agents, 4))
            trial.check_progress(steps)
            if symmetry:
                trial.compare(build(scene, scene.variant))
        except Exception as error:
            report.note("errors", "".join(traceback.format_exception(error, limit=-1)[1:]).strip())
    return report


class Trial:
    def __init__(self, report, flt):
        self.report, self.flt, self.scene, self.model = report, flt, report.scene, report.scene.model
        self.rng = np.random.default_rng(self.scene.seed)
        self.samples = policies.draw_states(self.scene, self.rng, 1000)
        self.judge = Judge(self.scene, self.samples)
        self.certified = flt.certifies(self.samples)
        safe = self.judge.clearance(self.samples) >= 0
        report.counts.update({"starts": safe.sum(), "certified starts": self.certified.sum()})

    def note(self, finding, where, states, describe=lambda i: ""):
        if where.any():
            i = where.argmax()
            self.report.note(finding, f"{self.spell(states[i])}{describe(i)}", int(where.sum()))

    def spell(self, state):
        return f"({', '.join(self.model.entries)}) = {', '.join(str(tuple(agent)) for agent in state.tolist())}"

    def search(self, steps, count):
        """Each round breeds half of its episodes from those of the last that came closest to a violation."""
        inside, outside = self.samples[self.certified], self.samples[~self.certified]
        if not len(inside):
            if not self.judge.doomed(self.samples).all():
                self.report.note("frozen", "no start is certified")
            return
        self.check_doom(inside)
        self.check_bits(inside[:count])
        closest = None
        for dtype in ROUNDS:
            starts = self.rng.choice(inside, count)
            # A rounded state is not the true one, and the very edge leaves no room for the difference.
            if dtype is np.float64 and len(outside):
                partners = self.rng.choice(outside, len(starts[::2]))
                starts[::2] = policies.to_the_edge(self.flt.certifies, starts[::2], partners)
            episodes = policies.draw_episodes(self.scene, self.rng, starts)
            if closest is not None and dtype is np.float64:
                episodes[count // 2 :] = policies.mutate(self.scene, self.rng, closest, count - count // 2)
            kept = self.flt.certifies(episodes["start"], dtype)
            episodes = np.where(kept, episodes, self.rng.choice(episodes[kept], count))
            ranked = episodes[self.run(episodes, steps, dtype).argsort()[: max(count // 8, 1)]]
            closest = ranked if closest is None else np.concatenate([closest, ranked])

    def run(self, episodes, steps, dtype):
        """Each episode until it leaves the safe set or is lost. Returns how close each came to a violation."""
        judge, counts = self.judge, self.report.counts
        states, live = episodes["start"], np.arange(len(episodes))
        closest, (forever, lapsed) = np.full(len(live), np.inf), np.zeros((2, len(live)), bool)
        for step in range(steps):
            proposals = policies.propose(judge, self.rng, episodes[live], states, step)
            actions, result = self.flt(states, proposals, dtype)
            after, on_the_way = judge.advance(states, actions)
            after += policies.push(judge, self.rng, episodes[live], after, actions)
            at_the_end = judge.clearance(after)

            unsafe = ~every_agent(result.certified & (result.status != sw.Status.UNSAFE))
            outside, crossed = ~(at_the_end >= -TOLERANCE), on_the_way < -TOLERANCE
            # `certifies` does not say for how long, but an UNSAFE first step contradicts it either way.
            promised = forever[live] | (step == 0 and not self.model.coasts)
            covered, first = ~unsafe | forever[live], unsafe & ~lapsed[live]
            least = np.minimum(at_the_end, on_the_way)

            def describe(i, step=step, proposals=proposals, actions=actions, least=least):
                return (
                    f" at step {step} in {dtype.__name__}, proposal {proposals[i].tolist()},"
                    f" action {actions[i].tolist()}, clearance {least[i]:.3g}"
                )

            self.note("violations at samples", covered & outside, states, describe)
            self.note("violations between", covered & crossed & ~outside, states, describe)
            self.note("UNSAFE after all time", first & promised, states, describe)
            self.note("UNSAFE after horizon", first & ~promised, states, describe)
            forever[live] |= every_agent(for_all_time(result))
            lapsed[live] |= unsafe
            closest[live] = np.minimum(closest[live], least)
            counts["steps"] += result.status.size
            if hasattr(result, "safe_for"):
                counts.update({"timed steps": result.status.size, "steps for all time": for_all_time(result).sum()})

            if first.any():
                self.check_bits(states[first])
            going = ~(outside | crossed | (unsafe & judge.doomed(states)))
            states, live = after[going], live[going]
            if not len(live):
                break
            if step % 50 == 25:
                self.check_doom(states)
                self.check_bits(states)
        return closest

    def check_doom(self, states):
        states = states[self.judge.doomed(states)]
        if len(states):
            claimed = self.flt.certifies(states)
            if self.model.coasts:
                _, result = self.flt(states, np.zeros((*states.shape[:2], len(self.model.inputs))))
                claimed &= every_agent(for_all_time(result))
            self.note("doomed", claimed, states)

    def check_bits(self, states):
        twins = states + (states != 0) * np.spacing(states) * self.rng.integers(-4, 5, (4, *states.shape))
        verdicts = self.flt.certifies(twins)
        states = states[verdicts.any(axis=0) & ~verdicts.all(axis=0)]
        if len(states):
            # Any edge flips a verdict, but a state on an edge does not lie midway between two certified ones.
            nudges = 1e-5 * self.model.span * self.rng.normal(size=(8, *states.shape))
            between = self.flt.certifies(states + nudges) & self.flt.certifies(states - nudges)
            self.note("flips", between.any(axis=0), states)

    def compare(self, other):
        """Verdicts may differ only within a thousandth of the scene of where they change anyway."""
        differ = other.certifies(self.samples) != self.certified
        if differ.any():
            states, verdicts = self.samples[differ], self.certified[differ]
            nudges = 1e-3 * self.model.span * np.eye(states[0].size).reshape(-1, 1, *states.shape[1:])
            settled = (self.flt.certifies(states + np.concatenate([nudges, -nudges])) == verdicts).all(axis=0)
            side = np.where(verdicts, "frame", "variant")
            self.note("asymmetries", settled, states, lambda i: f" is certified only in the {side[i]}")

    def check_progress(self, steps):
        """Slow, short trips from rest that stay well clear with no filter. How much of them does the filter allow?"""
        judge, model = self.judge, self.model
        starts = self.samples[judge.clearance(self.samples) > 0.3][: 128 // self.scene.agents]
        starts[..., policies.moving(model)] = 0
        origins, span = starts[..., judge.positions], model.span[judge.positions]
        goals, slow = origins + 0.1 * span * self.rng.uniform(-1, 1, origins.shape), model.speed / 4

        def travel(chosen, through):
            states, harmless = starts[chosen], True
            for _ in range(min(steps, 60)):
                velocity = np.clip((goals[chosen] - states[..., judge.positions]) / 2, -slow, slow)
                actions = through(states, policies.allowed(model, policies.steer(judge, states, velocity)))
                states, clearance = judge.advance(states, actions)
                harmless &= (clearance > 0.3) & ~judge.doomed(1.5 * states)  # nor even close to doomed
            return states[..., judge.positions] - origins[chosen], harmless

        if not len(starts):
            return
        free, harmless = travel(slice(None), lambda _, actions: actions)
        if harmless.sum() >= 4 and free[harmless].any():
            filtered, _ = travel(harmless, lambda states, actions: self.flt(states, actions)[0])
            lengths = np.linalg.norm(free[harmless], axis=-1)
            missed = np.linalg.norm(filtered - free[harmless], axis=-1)
            self.report.progress = 1 - np.minimum(missed, lengths).sum() / lengths.sum()
            if self.report.progress < 0.1:
                self.report.note("frozen", f"harmless trips get {self.report.progress:.0%} of the way")


def for_all_time(result):
    """A release that does not say how long its certificates hold is taken at its word."""
    return result.certified & (getattr(result, "safe_for", np.inf) == np.inf)
