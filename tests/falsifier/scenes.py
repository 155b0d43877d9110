"""A seed picks a family, and the family draws a model and its margins."""

import itertools
import math
from dataclasses import dataclass, replace

from falsifier import margins, models
from falsifier.formulas import Dice, short
from falsifier.models import ROOM, Model
from falsifier.symmetries import Frame, draw_frame, vary


@dataclass(frozen=True)
class Scene:
    model: Model
    margins: list
    targets: tuple = ()  # where the obstacles are, for policies to aim at
    grain: float = 1.0  # the radius of the thinnest
    pair: str | None = None  # the margin between two agents, over the offset between them
    agents: int = 1
    seed: int = 0
    family: str = ""
    method: str = "DYSFilter"
    frame: Frame = None
    variant: Frame = None

    def __str__(self):
        model = self.model
        facts = {
            "rates": ", ".join(f"{entry}' = {rate}" for entry, rate in model.rates.items()),
            "bounds": model.bounds,
            "actions": model.actions,
            "step": model.step,
            "disturbance": model.disturbance,
            "margins": ";  ".join(self.margins),
            f"between {self.agents} agents": self.pair,
            "frame": self.frame,
            "variant": self.variant,
        }
        lines = [f"  {name}: {fact}" for name, fact in facts.items() if fact]
        return "\n".join([f"seed {self.seed} ({self.family}): {self.method}, dt {model.dt}", *lines])


def furnished(dice, model, radii=(0.2, 1.2), shapes=(margins.obstacle,)):
    """A room with obstacles in it."""
    p = model.positions
    spreads = [dice.pick(0.3, 3), 3, 3][: dice.randint(1, min(len(p) + 1, 3))]
    centres = tuple(tuple(dice.between(-spread, spread) for _ in p) for spread in spreads)
    sizes = [dice.magnitude(*radii) for _ in centres]
    obstacles = [dice.choice(shapes)(dice, p, centre, size) for centre, size in zip(centres, sizes, strict=True)]
    return Scene(model, margins.unlike_scaled(dice, margins.walls(dice, p) + obstacles), centres, min(sizes))


def thinly_furnished(dice, model):
    shapes = (margins.obstacle,) * 4 + (margins.two_bumps, margins.lattice)
    return furnished(dice, model, (0.04, 0.25), shapes)


def chains(dice):
    order = dice.pick(1, 2, 3)
    damping = dice.pick(0, dice.magnitude(0.05, 2))
    scene = furnished(dice, models.chain(dice, order, dice.pick(1, 2, 3), damping=damping))
    limit = [f"{short(scene.model.speed / 2)} - abs(vx)"] if order > 1 and dice.chance(0.4) else []
    return replace(scene, margins=scene.margins + limit)


def corners(dice):
    model, half_width = models.chain(dice, dice.pick(1, 2, 2), 2), dice.magnitude(0.05, 0.5)
    if dice.chance(0.6):
        sides = dice.pick(margins.wedge, margins.ripple)(dice)
        return Scene(model, margins.walls(dice, "xy") + sides, ((ROOM, 0), (0, ROOM)), 0.2)
    starts = model.starts | {"y": (-half_width, half_width), "vy": (-half_width, half_width)}
    return Scene(replace(model, starts=starts), margins.walls(dice, "x") + margins.lane(half_width))


def distant(dice):
    """Margins that show little of themselves near the origin, or that never change."""
    model = models.chain(dice, 2, 2, dice.magnitude(0.05, 0.2))
    far, half_width, radius = dice.magnitude(30, 300), dice.between(1, 3), dice.between(0.3, 0.7)
    centre = (far, short(half_width * dice.between(0.7, 0.95)))
    starts = {"x": (far - 80, far), "y": (-half_width, half_width), "vx": (0, 15), "vy": (-1, 1)}
    model = replace(model, starts=starts, speed=15)
    post = margins.obstacle(dice, "xy", centre, radius)
    in_lane = margins.least([*margins.lane(half_width), post])
    terms = dice.pick([in_lane], [in_lane], [margins.spellings(dice, "xy", centre, radius)["clamp"]])
    if dice.chance(0.3):
        model, terms = models.with_constant(model), [*terms, dice.pick("fixed - 0.2", "0.3")]
    return Scene(model, terms, (centre,), radius)


def thin(dice):
    model = models.chain(dice, dice.pick(1, 2, 2, 2), dice.pick(1, 2, 2), dice.between(0.1, 0.5))
    scene = thinly_furnished(dice, model)
    # Inside a minimum, a thin obstacle is hidden until the last moment by whatever else is near.
    return replace(scene, margins=[margins.least(scene.margins)]) if dice.chance(0.5) else scene


def nonlinear(dice):
    if dice.chance(0.65):
        return furnished(dice, dice.pick(models.unicycle, models.unicycle, models.with_drag)(dice))
    limit = dice.between(0.5, 1.2)
    return Scene(
        models.pendulum(dice), dice.pick([f"cos(x) - {short(math.cos(limit))}"], margins.walls(dice, "x", limit))
    )


def far_walls(dice, model):
    """They may be clamped, so that their slope gives no warning."""
    walls = margins.walls(dice, "x", short(model.starts["x"][1] * dice.magnitude(1, 50)))
    return Scene(model, dice.pick(walls, [f"clip({wall}, None, 1)" for wall in walls]))


def unstable(dice):
    return far_walls(dice, models.runaway(dice))


def coasting(dice):
    return Scene(models.coaster(dice), [f"{ROOM} - x"], ((ROOM,),))


def discrete(dice):
    if dice.chance(0.4):
        return far_walls(dice, models.with_actions(dice, models.runaway(dice, slowest=0.03)))
    return furnished(dice, models.with_actions(dice, models.chain(dice, dice.pick(1, 2), dice.pick(1, 2), stride=0.2)))


def stepped(dice):
    model = models.chain(dice, dice.pick(1, 2, 2, 3), dice.pick(1, 2), dice.magnitude(0.05, 0.5))
    if dice.chance(0.6):
        return thinly_furnished(dice, models.by_exact_flow(model))
    return furnished(dice, models.by_euler(dice.pick(model, models.unicycle(dice))))


def wrapped(dice):
    centre, half_width = dice.between(-2, 2), dice.magnitude(0.05, 0.5)
    return Scene(models.rotor(dice), [margins.sector(dice, centre, half_width)], ((centre,),), half_width)


def disturbed(dice):
    order = dice.pick(1, 2, 2, 2, 3)
    model = models.chain(dice, order, dice.pick(1, 2, 2), stride=0.2 / 4 ** (order - 1))
    model = models.with_disturbance(dice, model)
    return furnished(dice, model) if dice.chance(0.5) else Scene(model, margins.walls(dice, model.positions))


def tanks(dice):
    tolerance = dice.magnitude(1e-3, 3e-2)
    model = models.tanks(dice, tolerance)
    return Scene(model, [f"{short(model.starts['x'][1] * 0.7)} - x", f"{tolerance} - excess", f"{tolerance} + excess"])


def swarm(dice):
    model = models.chain(dice, dice.pick(1, 2, 2, 2), dice.pick(2, 2, 3), dice.magnitude(0.04, 0.3), stride=0.6)
    p, radius = model.positions, dice.magnitude(0.1, 0.6)
    pair = margins.obstacle(dice, p, [0] * len(p), radius)
    return Scene(model, margins.walls(dice, p, ROOM + 1), grain=radius / 2, pair=pair, agents=dice.randint(2, 6))


FAMILIES = {
    family.__name__: family
    for family in (
        *(chains, corners, nonlinear, distant, thin, stepped, wrapped),
        *(disturbed, unstable, coasting, discrete, tanks, swarm),
    )
}


def family_of(seed):
    return list(FAMILIES)[seed % len(FAMILIES)]


def seeds(count, first=0, families=FAMILIES):
    return list(itertools.islice((seed for seed in itertools.count(first) if family_of(seed) in families), count))


def generate(seed):
    dice, family = Dice(seed), family_of(seed)
    scene = FAMILIES[family](dice)
    frame, method = draw_frame(dice, scene.model), dice.pick("DYSFilter", "DYSFilter", "ScaledFilter")
    return replace(scene, seed=seed, family=family, method=method, frame=frame, variant=vary(dice, scene, frame))
