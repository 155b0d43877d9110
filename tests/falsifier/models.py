"""Dynamics, in metres about the middle of a room that is ten across."""

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from falsifier.formulas import short

ROOM = 5


@dataclass(frozen=True)
class Model:
    dt: float
    drift: dict  # entry -> its rate with no input
    gains: dict  # input -> {entry: the factor by which the input adds to its rate}
    bounds: dict  # input -> (low, high)
    starts: dict  # entry -> (low, high)
    axes: tuple  # for each position, its name and those of its derivatives
    steering: tuple  # for each input, a feedback that tracks the wanted velocity (wx, wy, wz)
    speed: float  # a brisk one
    actions: tuple | None = None
    step: dict | None = None  # entry -> its next value
    has_path: bool = True  # whether anything lies between the samples
    wrap: str | None = None  # brings x back into one turn
    disturbance: dict = field(default_factory=dict)
    angular: tuple = ()  # entries and inputs that a change of the unit of length leaves alone
    doomed: str | None = None  # true where no action can keep the state safe for ever
    coasts: bool = False  # whether a doomed state may still be certified for the horizon

    @property
    def entries(self):
        return list(self.drift)

    @property
    def inputs(self):
        return list(self.gains)

    @property
    def positions(self):
        return [axis[0] for axis in self.axes]

    @property
    def rates(self):
        def rate(entry):
            pushes = [f"{column[entry]}*{name}" for name, column in self.gains.items() if entry in column]
            return " + ".join(term.removeprefix("1*") for term in [self.drift[entry], *pushes] if term != "0") or "0"

        return {entry: rate(entry) for entry in self.drift}

    @property
    def box(self):
        return np.array([self.starts[entry] for entry in self.drift], float).T

    @property
    def span(self):
        return np.ptp(self.box, axis=0)

    @property
    def limits(self):
        return np.array([self.bounds[name] for name in self.gains], float).T

    @property
    def push_bounds(self):
        return np.array([self.disturbance.get(entry, 0.0) for entry in self.drift])

    def index(self, entries):
        return [self.entries.index(entry) for entry in entries]


def chain(dice, order, dimensions, dt=None, stride=2.0, damping=0.0):
    """Integrators in series on each axis. One step of full input moves it by about `stride` at most."""
    dt = dt or dice.magnitude(0.02, 0.5)
    authority = short(min(dice.magnitude(1, 8), stride / dt**order))
    speed = short([authority, math.sqrt(2 * ROOM * authority), (ROOM**2 * authority) ** (1 / 3)][order - 1])
    axes = tuple((p, f"v{p}", f"a{p}")[:order] for p in "xyz"[:dimensions])
    gain, drift, starts = short(min(4, 0.5 / dt)), {}, {}
    for axis in axes:
        drift |= dict(zip(axis, [*axis[1:], f"{-damping}*{axis[-1]}" if damping else "0"], strict=True))
        starts |= {entry: (-size, size) for entry, size in zip(axis, (ROOM, speed, authority), strict=False)}
    law = ["w{0}", "{1}*(w{0} - v{0})", "{1}*({1}/3*(w{0} - v{0}) - a{0})"][order - 1]
    return Model(
        dt,
        drift,
        gains={f"u{axis[0]}": {axis[-1]: "1"} for axis in axes},
        bounds={f"u{axis[0]}": (-authority, short(authority * dice.pick(1, 1, 1, 1.5, 3))) for axis in axes},
        starts=starts,
        axes=axes,
        steering=tuple(law.format(axis[0], gain) for axis in axes),
        speed=speed,
    )


def with_drag(dice):
    model = chain(dice, 2, dice.pick(1, 2), dice.magnitude(0.02, 0.2))
    drag = dice.magnitude(0.02, 0.3)
    return replace(model, drift=model.drift | {v: f"{-drag}*{v}*abs({v})" for _, v in model.axes})


def pendulum(dice):
    """Upright or hanging at x = 0, with a motor that may be too weak to hold it level."""
    model = chain(dice, 2, 1, dice.magnitude(0.02, 0.15))
    gravity = short(-model.bounds["ux"][0] * dice.between(0.5, 2) * dice.pick(1, 1, -1))
    return replace(
        model,
        drift={"x": "vx", "vx": f"{gravity}*sin(x) - {dice.pick(0, 0.1)}*vx"},
        starts={"x": (-1.2, 1.2), "vx": (-2, 2)},
        steering=(f"{model.steering[0]} - {gravity}*sin(x)",),
        speed=2,
    )


def unicycle(dice):
    """Driven by its speed or by its acceleration."""
    push, turn = dice.magnitude(1, 4), dice.magnitude(1, 3)
    bearing = "(atan2(wy, wx) - heading)"
    ahead = f"norm(wx, wy)*cos{bearing}"
    model = Model(
        dice.magnitude(0.02, 0.25),
        drift={"x": "0", "y": "0", "heading": "0"},
        gains={"push": {"x": "cos(heading)", "y": "sin(heading)"}, "turn": {"heading": "1"}},
        bounds={"push": (-push, push), "turn": (-turn, turn)},
        starts={"x": (-ROOM, ROOM), "y": (-ROOM, ROOM), "heading": (-3.14, 3.14), "v": (-4, 4)},
        axes=(("x",), ("y",)),
        steering=(ahead, f"3*sin{bearing}"),
        speed=4,
        angular=("heading", "turn"),
    )
    if dice.chance(0.3):
        return model
    return replace(
        model,
        drift={"x": "v*cos(heading)", "y": "v*sin(heading)", "heading": "0", "v": "0"},
        gains=model.gains | {"push": {"v": "1"}},
        steering=(f"2*({ahead} - v)", model.steering[1]),
    )


def runaway(dice, slowest=0.001):
    """Its unstable mode z obeys ż = az + u, so it is lost beyond |z| = |u|/a, however far off the walls are."""
    order, a, authority = dice.pick(1, 1, 2), dice.magnitude(slowest, 1), dice.magnitude(0.5, 2)
    model = chain(dice, order, 1)
    edge = authority / a**order
    drift, mode = ({"x": f"{a}*x"}, "x") if order == 1 else ({"x": "vx", "vx": f"{a}**2*x"}, f"vx + {a}*x")
    return replace(
        model,
        drift=drift,
        bounds={"ux": (-authority, authority)},
        starts={"x": (-short(2 * edge), short(2 * edge)), "vx": (-short(a * edge), short(a * edge))},
        steering=(f"{model.steering[0]} - {a}**{order}*x",),
        doomed=f"abs({mode}) > 1.000001*{authority}/{a}",
    )


def coaster(dice):
    """It can only push towards the wall at x = ROOM. Quadratic drag slows it for ever, and never stops it."""
    model, drag = chain(dice, 2, 1, dice.magnitude(0.02, 0.25)), dice.magnitude(0.3, 2)
    linear = dice.chance(0.3)
    return replace(
        model,
        drift={"x": "vx", "vx": f"{-drag}*vx" if linear else f"{-drag}*vx*abs(vx)"},
        bounds={"ux": (0, model.bounds["ux"][1])},
        starts={"x": (-2 * ROOM, ROOM), "vx": (0, 2)},
        doomed=f"x + vx/{drag} > {ROOM} + 1e-6" if linear else "vx > 1e-6",
        coasts=not linear,
    )


def tanks(dice, tolerance):
    """Leaking tanks that share one supply. Each step sets `excess` to what the shares add up to, less one."""
    levels, dt, leak = "xyz"[: dice.pick(2, 3, 3)], dice.magnitude(0.05, 0.3), dice.between(0.2, 0.8)
    mean = f"({' + '.join(f'w{p}' for p in levels)})/{len(levels)}"
    model = Model(
        dt,
        drift={p: f"{-leak}*{p}" for p in levels} | {"excess": f"(-1 - excess)/{dt}"},
        gains={f"u{p}": {p: "1", "excess": f"1/{dt}"} for p in levels},
        bounds={f"u{p}": (0, 1) for p in levels},
        starts=dict.fromkeys(levels, (0, short(0.6 / leak))) | {"excess": (-tolerance, tolerance)},
        axes=tuple((p,) for p in levels),
        steering=tuple(f"1/{len(levels)} + w{p} - {mean}" for p in levels),
        speed=0.5,
    )
    return by_euler(model)


def by_euler(model):
    step = {entry: f"{entry} + {model.dt}*({rate})" for entry, rate in model.rates.items()}
    return replace(model, step=step, has_path=False)


def by_exact_flow(model):
    """For a chain with no damping, whose Taylor series ends."""
    step = {}
    for axis in model.axes:
        for i, entry in enumerate(axis):
            higher = enumerate([*axis[i + 1 :], f"u{axis[0]}"], 1)
            step[entry] = " + ".join([entry, *(f"{model.dt}**{k}/{math.factorial(k)}*{d}" for k, d in higher)])
    return replace(model, step=step)


def rotor(dice):
    model = by_exact_flow(chain(dice, dice.pick(1, 2, 2), 1))
    wrap = dice.pick("(({0}) + pi) % (2*pi) - pi", "atan2(sin({0}), cos({0}))")
    step = model.step | {"x": wrap.format(model.step["x"])}
    return replace(model, step=step, wrap=wrap.format("x"), starts=model.starts | {"x": (-3.14, 3.14)})


def with_actions(dice, model):
    shares = dice.pick((-1, 0, 1), (-1, -0.5, 0, 0.5, 1)) if len(model.inputs) == 1 else (-1, 0, 1)
    bounds = {name: (low, -low) for name, (low, _) in model.bounds.items()}
    actions = itertools.product(*([share * high for share in shares] for _, high in bounds.values()))
    return replace(model, bounds=bounds, actions=tuple(actions))


def with_disturbance(dice, model):
    """For a chain. The pushes on an axis take at most half of its authority between them."""
    disturbance = {}
    for axis in model.axes:
        share = dice.pick(0.5, dice.between(0.05, 0.5))
        lower = dice.pick(0, 0.3, 1) if len(axis) > 1 else 0
        budget = -model.bounds[f"u{axis[0]}"][0] * share
        disturbance[axis[0]] = short(0.995 * budget * lower * model.dt ** len(axis))
        disturbance[axis[-1]] = short(0.995 * budget * (1 - lower) * model.dt)
    return replace(model, disturbance=disturbance)


def with_constant(model):
    """Adds an entry that nothing changes."""
    step = model.step and model.step | {"fixed": "fixed"}
    return replace(model, drift=model.drift | {"fixed": "0"}, starts=model.starts | {"fixed": (0.5, 1)}, step=step)
