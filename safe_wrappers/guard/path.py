"""The path through one step under a held action, a substep at a time, with a box that surely contains each substep.

The box comes from Picard's iteration: if the velocities over a box cannot carry the state out of it in the time, the
path stays inside. A model with a `step` follows its flow too, shifted evenly so that it ends where the step does.
Where the step jumps, as an angle does when it wraps, the moment is not known, so the flow is followed on both sides.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._runtime.interval import Interval
from .._runtime.records import Layout, Record
from ..systems import Model
from ..systems.integrator import SMALLEST_SUBSTEP, Substep, flow, next_substep
from ..systems.model import constant
from ..systems.structure import Structure

SMALLEST_ENCLOSED_SUBSTEP = 2.0**-16  # a stiff system needs shorter substeps to be enclosed than to be integrated
SMALLEST_BOUNDED_SUBSTEP = 2.0**-3  # for a tube, which shorter substeps help little
LEEWAY = 1e-5  # of its magnitude, that an entry is tried with in a step, so that a short enough substep always passes
SCOUTING, SHIFTED = 1.0, -1.0


@dataclass(frozen=True)
class Course(Record):
    """Where a model's `step` leads. It is filled in at the first try of each step, and empty for other models."""

    lap: Tensor  # `SCOUTING` only finds the gap; then comes zero; and then, after a jump, `SHIFTED`
    origin: Tensor
    target: Tensor
    gap: Tensor  # from the end of the flow to the target, but for jumps
    jump: Tensor

    @staticmethod
    def layout(model: Model) -> Layout["Course"]:
        return Layout.of(Course, (model.n,), lap=()) if model.step else Layout.of(Course, (0,))


@dataclass(frozen=True)
class Progress:
    """How far a step has come. `elapsed` and `substep` are shares of it, and `state` is that of the flow."""

    elapsed: Tensor
    substep: Tensor
    state: Tensor
    course: Course


@dataclass(frozen=True)
class Arc:
    """One substep of the path.

    Attributes:
        usable: Whether it is to be judged. Otherwise it is to be halved, or it only scouts.
        enclosed: Whether `box` and `velocities` hold.
        error: The integrator's estimate for `end`.
        shift: The step's jump, if this substep lies beyond it.
        _jumps: Whether the step has a jump that a margin can see.
    """

    start: Tensor
    end: Tensor
    duration: Tensor
    box: Interval
    velocities: Interval
    usable: Tensor
    enclosed: Tensor
    error: Tensor
    shift: Tensor
    _substep: Substep
    _from: Progress
    _jumps: Tensor

    def needing(self, bounded: Tensor) -> "Arc":
        """With one more bound to be proved, which a shorter substep may help with."""
        may_halve = self._from.substep > SMALLEST_BOUNDED_SUBSTEP
        return replace(self, usable=self.usable & (bounded | ~may_halve), enclosed=self.enclosed & bounded)

    def point(self, share: float) -> Tensor:
        """On the cubic through its ends."""
        substep, travel = self._substep, self._substep.end - self._from.state
        first, last = (self.duration * velocity - travel for velocity in (substep.start_velocity, substep.end_velocity))
        return self.start + share * (self.end - self.start + (1 - share) * ((1 - share) * first - share * last))

    def next(self, model: Model, halve: Tensor) -> tuple[Progress, Tensor]:
        """Where the next substep starts, and whether that is in the next step."""
        now, course = self._from, self._from.course
        scouting = course.lap == SCOUTING if model.step else torch.tensor(False)
        halve = torch.where(scouting, ~self._substep.accurate & (now.substep > SMALLEST_SUBSTEP), halve | ~self.usable)
        elapsed, substep = next_substep(now.elapsed, now.substep, halve)
        state, ends = torch.where(halve, now.state, self._substep.end), elapsed == 1
        again = scouting
        if model.step:
            again = scouting | (self._jumps & (course.lap == 0))
            state = torch.where(ends, torch.where(again, course.origin, course.target), state)
            substep = torch.where(ends & again, 0.5, substep)  # which tells it from a step's first try
            course = course.changed(lap=torch.where(ends, torch.where(again & ~scouting, SHIFTED, 0.0), course.lap))
        return Progress(torch.where(ends, 0.0, elapsed), substep, state, course), ends & ~again


def next_arc(model: Model, structure: Structure, now: Progress, u: Tensor, magnitudes: Tensor) -> Arc:
    x, duration = now.state, now.substep * model.dt
    if _is_simulator(model, structure):  # it has no flow, so its path is the chord
        substep = Substep(x, 0 * x, 0 * x, 0 * x, torch.tensor(True))
    else:
        substep = flow(model, x, u, duration, magnitudes)
    box, velocities, enclosed = _enclose(model, structure, x, u, duration, substep, magnitudes)
    error = 0 * substep.error if model.step else substep.error
    start, end, usable = x, substep.end, enclosed | (now.substep <= SMALLEST_ENCLOSED_SUBSTEP)
    shift, jumps = torch.zeros(model.n), torch.tensor(False)
    if model.step:
        course, substep = _course(model, structure, now, u, substep, magnitudes)
        now = replace(now, course=course)
        seen = torch.where(constant(structure.jumps & structure.reads.max(axis=0)), course.jump, 0.0)
        shift, jumps = torch.where(course.lap == SHIFTED, seen, 0.0), (seen != 0).any()
        start, end = x + shift + now.elapsed * course.gap, end + shift + (now.elapsed + now.substep) * course.gap
        velocities, usable = velocities + course.gap / model.dt, usable & (course.lap != SCOUTING)
        box = _between(start, end, velocities, duration)
    usable = usable & (substep.accurate | (now.substep <= SMALLEST_SUBSTEP))
    return Arc(start, end, duration, box, velocities, usable, enclosed, error, shift, substep, now, jumps)


def _is_simulator(model: Model, structure: Structure) -> bool:
    return model.calculus.proves and not structure.known


def _enclose(
    model: Model, structure: Structure, x: Tensor, u: Tensor, duration: Tensor, substep: Substep, magnitudes: Tensor
) -> tuple[Interval, Interval, Tensor]:
    """A box round the flow, bounds on its velocity, and whether they are proved."""
    if not structure.known:
        velocities = Interval.spanning(substep.start_velocity, substep.end_velocity, (substep.end - x) / duration)
        return _between(x, substep.end, velocities, duration), velocities, torch.tensor(True)

    def velocities_over(box: Interval) -> Interval:
        return model.calculus.bounds(model.velocity_at, box.beside(Interval(u, u)))

    # An entry whose velocity reads nothing that moves is exact at once, and a cyclic one needs no bound beforehand.
    coupled = constant((structure.feeds & structure.moving).any(axis=1) & structure.relevant & ~structure.cyclic)
    guess = Interval.spanning(
        x, substep.end, *(x + duration * v for v in (substep.start_velocity, substep.end_velocity))
    )
    tried = velocities_over(guess)
    tried = tried.widened(torch.where(coupled, tried.width + 0.1 * tried.size + LEEWAY / model.dt * magnitudes, 0.0))
    velocities = velocities_over(tried.swept(duration) + x)
    enclosed = (tried.contains(velocities) | ~coupled).all()
    box = _between(x, substep.end, velocities, duration)
    return box, velocities_over(box) if coupled.any() else velocities, enclosed


def _between(start: Tensor, end: Tensor, velocities: Interval, duration: Tensor) -> Interval:
    """What can be reached from the start, and can reach the end."""
    swept = velocities.swept(duration)
    low = torch.minimum(torch.maximum(start + swept.low, end - swept.high), torch.minimum(start, end))
    return Interval(low, torch.maximum(torch.minimum(start + swept.high, end - swept.low), torch.maximum(start, end)))


def _course(
    model: Model, structure: Structure, now: Progress, u: Tensor, substep: Substep, magnitudes: Tensor
) -> tuple[Course, Substep]:
    """Also the substep, which need not be exact where the step departs from the flow by far more."""
    assert model.step is not None
    x, first_try = now.state, (now.elapsed == 0) & (now.substep == 1)
    course = Course(torch.tensor(0.0), x, model.step(x, u), x, x).where(first_try, now.course)
    travel, last = substep.end - course.origin, model.dt * substep.end_velocity
    if _is_simulator(model, structure):
        travel = last = 2 * model.dt * (model.velocity(x, u).abs() + model.velocity(course.target, u).abs())
    # A gap is part of the path unless the step can jump there, and the flow never moves the entry as fast.
    gap, fastest = course.target - substep.end, torch.stack([travel, last, 2 * travel - last]).abs().amax(dim=0)
    jump = torch.where(constant(structure.jumps) & (gap.abs() > 1.01 * fastest), gap, 0.0)
    course = course.changed(gap=gap - jump, jump=jump).where(first_try | (course.lap == SCOUTING), course)
    error, departure = (
        (each.abs() / magnitudes)[structure.relevant.nonzero()[0].tolist()].max()
        for each in (substep.error, course.gap)
    )
    substep = replace(substep, accurate=substep.accurate | ((course.lap != SCOUTING) & (error <= 1e-3 * departure)))
    return course.changed(lap=torch.where(first_try, SCOUTING * ~substep.accurate, course.lap)), substep
