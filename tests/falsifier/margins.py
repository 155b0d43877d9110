"""Margins over the positions `p`: many spellings of an obstacle, and of what keeps a robot in."""

import math

from falsifier.formulas import short
from falsifier.models import ROOM


def offsets(p, centre):
    return [f"{name} {'-' if c > 0 else '+'} {abs(c)}" if c else name for name, c in zip(p, centre, strict=True)]


def spellings(dice, p, centre, radius):
    """Margins that are negative within about `radius` of the centre, and even about it."""
    d = offsets(p, centre)
    distance, square = f"norm({', '.join(d)})", " + ".join(f"({offset})**2" for offset in d)
    gap, skirt = f"{distance} - {radius}", short(radius * dice.magnitude(0.5, 4))
    block = f"max({', '.join(f'abs({offset}) - {short(radius * 2**i)}' for i, offset in enumerate(d))})"
    return {
        "distance": gap,
        "square": f"({square})/{radius}**2 - 1",
        "clamp": f"clip({gap}, None, {skirt})",
        "bump": f"0.5 - exp(-0.7*({square})/{radius}**2)",
        "tanh": f"tanh(({gap})/{skirt})",
        "where": f"where({gap} < {skirt}, {gap}, {dice.pick(skirt, 1.0)})",
        "block": block,
        "union": least([gap, block]),
    }


def obstacle(dice, p, centre, radius):
    return dice.choice(list(spellings(dice, p, centre, radius).values()))


def two_bumps(dice, p, centre, radius):
    """A narrow bump on the flank of a wide one, whose slope hides it."""
    wide = " + ".join(f"({offset})**2" for offset in offsets(p, [short(centre[0] + 3), *centre[1:]]))
    return f"{spellings(dice, p, centre, radius)['bump']} - exp(-({wide})/4)"


def lattice(dice, p, centre, radius):
    """The obstacle, repeated along every axis."""
    k = dice.between(1, 2.5)
    waves = " - ".join(f"cos({k}*({offset}))" for offset in offsets(p, centre))
    return f"{len(p)} - {waves} - {short(1 - math.cos(k * radius))}"


def walls(dice, p, size=ROOM):
    return dice.pick(
        [f"{size} {sign} {name}" for name in p for sign in "-+"],
        [f"{size} - abs({name})" for name in p],
        [f"{size} - max({', '.join(f'abs({name})' for name in p)})"],
        [f"1 - (norm({', '.join(p)})/{size})**2"],
    )


def wedge(dice):
    """Two walls that meet at a sharp corner, towards +x."""
    slope = dice.magnitude(0.15, 1)
    return [f"{slope}*({ROOM - 1} - x) {sign} y" for sign in "-+"]


def ripple(dice):
    return [f"{ROOM - 1} - y + {dice.between(0.1, 0.6)}*sin({dice.magnitude(1, 12)}*x)"]


def lane(half_width):
    return [f"{half_width} - y", f"{half_width} + y"]


def sector(dice, centre, half_width):
    """Angles that are barred. The last spelling jumps where the angle wraps."""
    (offset,) = offsets("x", [centre])
    return dice.pick(f"{math.cos(half_width):.6} - cos({offset})", f"abs({offset}) - {half_width}")


def least(margins):
    return f"min({', '.join(margins)})"


def unlike_scaled(dice, margins):
    return [f"{dice.magnitude(1e-3, 1e3)}*({margin})" if dice.chance(0.25) else margin for margin in margins]
