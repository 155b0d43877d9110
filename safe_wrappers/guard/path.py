"""The path through one step under a held action, a piece at a time, with a box that surely contains each piece.

The box comes from Picard's iteration: if the velocities over a box cannot carry the state out of it in the time, the
path stays inside. A model with a `step` follows its flow too, shifted evenly so that it ends where the step does.
Where the step jumps, as an angle does when it wraps, the moment is not known, so the flow is followed on both sides.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..systems import Model
from ..systems.integrator import SMALLEST_PIECE, Piece, flow, next_piece
from ..systems.interval import Interval
from ..systems.model import Record, constant
from ..systems.structure import Structure

SMALLEST_ENCLOSED_PIECE = 2.0**-16  # a stiff system needs shorter pieces to be enclosed than to be integrated
SMALLEST_BOUNDED_PIECE = 2.0**-3  # for a tube, which shorter pieces help little
LEEWAY = 1e-5  # of its magnitude, that an entry is tried with in a step, so that a short enough piece always passes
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
    def shapes(model: Model) -> list[tuple[int, ...]]:
        return [(), *[(model.n,)] * 4] if model.step else [(0,)] * 5


@dataclass(frozen=True)
class Progress:
    """How far a step has come. `elapsed` and `piece` are shares of it, and `state` is that of the flow."""

    elapsed: Tensor
    piece: Tensor
    state: Tensor
    course: Course


@dataclass(frozen=True)
class Arc:
    """One piece of the path.

    Attributes:
        usable: Whether it is to be judged. Otherwise it is to be halved, or it only scouts.
        enclosed: Whether `box` and `velocities` hold.
        error: The integrator's estimate for `end`.
        shift: The step's jump, if this piece lies beyond it.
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
    _piece: Piece
    _from: Progress
    _jumps: Tensor

    def needing(self, bounded: Tensor) -> "Arc":
        """With one more bound to be proved, which a shorter piece may help with."""
        may_halve = self._from.piece > SMALLEST_BOUNDED_PIECE
        return replace(self, usable=self.usable & (bounded | ~may_halve), enclosed=self.enclosed & bounded)

    def point(self, share: float) -> Tensor:
        """On the cubic through its ends."""
        piece, travel = self._piece, self._piece.end - self._from.state
        first, last = (self.duration * velocity - travel for velocity in (piece.start_velocity, piece.end_velocity))
        return self.start + share * (self.end - self.start + (1 - share) * ((1 - share) * first - share * last))

    def next(self, model: Model, halve: Tensor) -> tuple[Progress, Tensor]:
        """Where the next piece starts, and whether that is in the next step."""
        now, course = self._from, self._from.course
        scouting = course.lap == SCOUTING if model.step else torch.tensor(False)
        halve = torch.where(scouting, ~self._piece.accurate & (now.piece > SMALLEST_PIECE), halve | ~self.usable)
        elapsed, piece = next_piece(now.elapsed, now.piece, halve)
        state, ends = torch.where(halve, now.state, self._piece.end), elapsed == 1
        again = scouting
        if model.step:
            again = scouting | (self._jumps & (course.lap == 0))
            state = torch.where(ends, torch.where(again, course.origin, course.target), state)
            piece = torch.where(ends & again, 0.5, piece)  # which tells it from a step's first try
            course = course.changed(lap=torch.where(ends, torch.where(again & ~scouting, SHIFTED, 0.0), course.lap))
        return Progress(torch.where(ends, 0.0, elapsed), piece, state, course), ends & ~again


def next_arc(model: Model, structure: Structure, now: Progress, u: Tensor, magnitudes: Tensor) -> Arc:
    x, duration = now.state, now.piece * model.dt
    if _is_simulator(model, structure):  # it has no flow, so its path is the chord
        piece = Piece(x, 0 * x, 0 * x, 0 * x, torch.tensor(True))
    else:
        piece = flow(model, x, u, duration, magnitudes)
    box, velocities, enclosed = _enclose(model, structure, x, u, duration, piece, magnitudes)
    error = 0 * piece.error if model.step else piece.error
    start, end, usable = x, piece.end, enclosed | (now.piece <= SMALLEST_ENCLOSED_PIECE)
    shift, jumps = torch.zeros(model.n), torch.tensor(False)
    if model.step:
        course, piece = _course(model, structure, now, u, piece, magnitudes)
        now = replace(now, course=course)
        seen = torch.where(constant(structure.jumps & structure.reads.max(axis=0)), course.jump, 0.0)
        shift, jumps = torch.where(course.lap == SHIFTED, seen, 0.0), (seen != 0).any()
        start, end = x + shift + now.elapsed * course.gap, end + shift + (now.elapsed + now.piece) * course.gap
        velocities, usable = velocities + course.gap / model.dt, usable & (course.lap != SCOUTING)
        box = _between(start, end, velocities, duration)
    usable = usable & (piece.accurate | (now.piece <= SMALLEST_PIECE))
    return Arc(start, end, duration, box, velocities, usable, enclosed, error, shift, piece, now, jumps)


def _is_simulator(model: Model, structure: Structure) -> bool:
    return model.calculus.proves and not structure.known


def _enclose(
    model: Model, structure: Structure, x: Tensor, u: Tensor, duration: Tensor, piece: Piece, magnitudes: Tensor
) -> tuple[Interval, Interval, Tensor]:
    """A box round the flow, bounds on its velocity, and whether they are proved."""
    if not structure.known:
        velocities = Interval.spanning(piece.start_velocity, piece.end_velocity, (piece.end - x) / duration)
        return _between(x, piece.end, velocities, duration), velocities, torch.tensor(True)

    def velocities_over(box: Interval) -> Interval:
        return model.calculus.bounds(model.velocity_at, box.beside(Interval(u, u)))

    # An entry whose velocity reads nothing that moves is exact at once, and an inert one needs no bound beforehand.
    coupled = constant((structure.feeds & structure.moving).any(axis=1) & structure.relevant & ~structure.inert)
    guess = Interval.spanning(x, piece.end, *(x + duration * v for v in (piece.start_velocity, piece.end_velocity)))
    tried = velocities_over(guess)
    tried = tried.widened(torch.where(coupled, tried.width + 0.1 * tried.size + LEEWAY / model.dt * magnitudes, 0.0))
    velocities = velocities_over(tried.swept(duration) + x)
    enclosed = (tried.contains(velocities) | ~coupled).all()
    box = _between(x, piece.end, velocities, duration)
    return box, velocities_over(box) if coupled.any() else velocities, enclosed


def _between(start: Tensor, end: Tensor, velocities: Interval, duration: Tensor) -> Interval:
    """What can be reached from the start, and can reach the end."""
    swept = velocities.swept(duration)
    low = torch.minimum(torch.maximum(start + swept.low, end - swept.high), torch.minimum(start, end))
    return Interval(low, torch.maximum(torch.minimum(start + swept.high, end - swept.low), torch.maximum(start, end)))


def _course(
    model: Model, structure: Structure, now: Progress, u: Tensor, piece: Piece, magnitudes: Tensor
) -> tuple[Course, Piece]:
    """Also the piece, which need not be exact where the step departs from the flow by far more."""
    assert model.step is not None
    x, first_try = now.state, (now.elapsed == 0) & (now.piece == 1)
    course = Course(torch.tensor(0.0), x, model.step(x, u), x, x).where(first_try, now.course)
    travel, last = piece.end - course.origin, model.dt * piece.end_velocity
    if _is_simulator(model, structure):
        travel = last = 2 * model.dt * (model.velocity(x, u).abs() + model.velocity(course.target, u).abs())
    # A gap is part of the path unless the step can jump there, and the flow never moves the entry as fast.
    gap, fastest = course.target - piece.end, torch.stack([travel, last, 2 * travel - last]).abs().amax(dim=0)
    jump = torch.where(constant(structure.jumps) & (gap.abs() > 1.01 * fastest), gap, 0.0)
    course = course.changed(gap=gap - jump, jump=jump).where(first_try | (course.lap == SCOUTING), course)
    error, departure = (
        (each.abs() / magnitudes)[structure.relevant.nonzero()[0].tolist()].max() for each in (piece.error, course.gap)
    )
    piece = replace(piece, accurate=piece.accurate | ((course.lap != SCOUTING) & (error <= 1e-3 * departure)))
    return course.changed(lap=torch.where(first_try, SCOUTING * ~piece.accurate, course.lap)), piece
