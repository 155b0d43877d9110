"""Unlike systems, each written twice: in torch for the filter, and in NumPy as the truth that judges it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

import safe_wrappers as sw


@dataclass(frozen=True)
class Case:
    arguments: dict
    ode: Callable  # state entries and inputs, each a row over the batch -> their rates
    safe: Callable  # state entries -> plain geometry
    starts: tuple  # corners of the box that starts are drawn from
    steps: int = 150
    substeps: int = 20


def column(*entries):
    return lambda x: torch.tensor([[float(entry)] for entry in entries])


PLANAR = torch.tensor([[0.0, 0], [0, 0], [1, 0], [0, 1]])


def arm_terms(q1, q2, w1, w2, lib):
    inertia = (2.5 + lib.cos(q2), 0.5 + 0.5 * lib.cos(q2), 0.5 + 0 * q2)
    swing, weight = 0.5 * lib.sin(q2), 2 * lib.cos(q1 + q2)
    bias = (-swing * w2 * (2 * w1 + w2) + 5 * lib.cos(q1) + weight, swing * w1**2 + weight)
    return inertia, bias


def arm_model(x):
    (a, b, c), bias = arm_terms(*x, torch)
    return torch.stack([torch.stack([a, b]), torch.stack([b, c])]), torch.stack(bias)


def arm_ode(x, u):
    (a, b, c), bias = arm_terms(*x, np)
    t1, t2, det = u[0] - bias[0], u[1] - bias[1], a * c - b * b
    return x[2], x[3], (c * t1 - b * t2) / det, (a * t2 - b * t1) / det


def car_gain(x):
    g = torch.zeros(4, 2)
    g[3, 0], g[2, 1] = 1.0, x[3] / 2.5
    return g


CASES = {
    "micro-positioner": Case(  # first order, margins near 0.01, and a step that could jump the disc
        {
            "f": lambda x: torch.zeros(2),
            "g": lambda x: torch.eye(2),
            "h0": lambda x: torch.cat([(x.norm() - 0.002)[None], 0.01 - x.abs()]),
            **{"state_dim": 2, "low": -0.02, "high": 0.02, "dt": 0.5},
        },
        lambda x, u: u,
        lambda x: (np.hypot(*x) >= 0.002) & (abs(x).max(axis=0) <= 0.01),
        ([-0.01, -0.01], [0.01, 0.01]),
    ),
    "train": Case(  # margins near 1,000, weak asymmetric brakes, and a stop that outlasts the horizon
        {
            "f": lambda x: torch.stack([x[1], 0 * x[1]]),
            "g": column(0, 1),
            "h0": lambda x: 1000.0**2 - x[0] ** 2,
            **{"state_dim": 2, "low": -0.4, "high": 1.5, "dt": 0.2},
        },
        lambda x, u: (x[1], u[0]),
        lambda x: abs(x[0]) <= 1000,
        ([-1000, -30], [1000, 30]),
        steps=500,
        substeps=4,
    ),
    "lander": Case(  # gravity, with the floor at zero
        {
            "f": lambda x: torch.tensor([x[1], -9.81 - 0.1 * x[1]]),
            "g": column(0, 1),
            "h0": lambda x: torch.stack([x[0], 10 - x[0]]),
            **{"state_dim": 2, "low": 0, "high": 13, "dt": 0.05},
        },
        lambda x, u: (x[1], u[0] - 9.81 - 0.1 * x[1]),
        lambda x: (x[0] >= 0) & (x[0] <= 10),
        ([0, -5], [10, 5]),
        steps=400,
        substeps=4,
    ),
    "pendulum": Case(  # the motor cannot hold it at the allowed angle
        {
            "f": lambda x: torch.stack([x[1], 10 * torch.sin(x[0])]),
            "g": column(0, 3),
            "h0": lambda x: torch.cos(x[0]) - np.cos(1.0),
            **{"state_dim": 2, "low": -2, "high": 2, "dt": 0.05},
        },
        lambda x, u: (x[1], 10 * np.sin(x[0]) + 3 * u[0]),
        lambda x: abs(x[0]) <= 1,
        ([-1, -2], [1, 2]),
        steps=300,
    ),
    "runaway": Case(  # slowly unstable, and lost long before it reaches its margin
        {
            "f": lambda x: 0.1 * x,
            "g": column(1),
            "h0": lambda x: 100 - x.abs(),
            **{"state_dim": 1, "low": -1, "high": 1, "dt": 0.1},
        },
        lambda x, u: (0.1 * x[0] + u[0],),
        lambda x: abs(x[0]) <= 100,
        ([-15], [15]),
        steps=600,
        substeps=2,
    ),
    "arm": Case(
        {
            "f": lambda x: torch.cat([x[2:], -torch.linalg.solve(*arm_model(x))]),
            "g": lambda x: torch.cat([torch.zeros(2, 2), torch.linalg.inv(arm_model(x)[0])]),
            "h0": lambda x: torch.stack([x[:2].cumsum(0).sin().sum() + 0.5, 2.5 - x[1], 2.5 + x[1]]),
            **{"state_dim": 4, "low": [-15, -6], "high": [15, 6], "dt": 0.05},
        },
        arm_ode,
        lambda x: (np.sin(x[0]) + np.sin(x[0] + x[1]) >= -0.5) & (abs(x[1]) <= 2.5),
        ([0, -2, -1, -1], [3, 2, 1, 1]),
    ),
    "car": Case(  # nonholonomic, on a ring road
        {
            "f": lambda x: torch.stack([x[3] * x[2].cos(), x[3] * x[2].sin(), 0 * x[0], 0 * x[0]]),
            "g": car_gain,
            "h0": lambda x: torch.stack([30 - (x[:2] ** 2).sum().sqrt(), (x[:2] ** 2).sum() - 100, 12 - x[3]]),
            **{"state_dim": 4, "low": [-6, -0.6], "high": [3, 0.6], "dt": 0.1},
        },
        lambda x, u: (x[3] * np.cos(x[2]), x[3] * np.sin(x[2]), x[3] * u[1] / 2.5, u[0]),
        lambda x: (abs(np.hypot(x[0], x[1]) - 20) <= 10) & (x[3] <= 12),
        ([-30, -30, -3, 0], [30, 30, 3, 10]),
    ),
    "patrol": Case(  # a disc that circles on a clock
        {
            "f": lambda x: torch.cat([x[2:4], torch.tensor([0.0, 0, 1])]),
            "g": lambda x: torch.cat([PLANAR, torch.zeros(1, 2)]),
            "h0": lambda x: torch.cat([
                (torch.hypot(x[0] - 1.5 * x[4].cos(), x[1] - 1.5 * x[4].sin()) - 0.4)[None], 3 - x[:2], 3 + x[:2]
            ]),
            **{"state_dim": 5, "low": -2, "high": 2, "dt": 0.1},
        },
        lambda x, u: (x[2], x[3], u[0], u[1], 1 + 0 * x[4]),
        lambda x: (np.hypot(x[0] - 1.5 * np.cos(x[4]), x[1] - 1.5 * np.sin(x[4])) >= 0.4) & (abs(x[:2]).max(0) <= 3),
        ([-3, -3, -1, -1, 0], [3, 3, 1, 1, 6]),
    ),
    "heater": Case(  # stiff: the element settles in a fiftieth of a step
        {
            "f": lambda x: torch.stack([50 * (x[1] - x[0]), 0.05 * (x[0] - x[1]) - 0.01 * (x[1] - 293)]),
            "g": column(4000, 0),
            "h0": lambda x: torch.stack([400 - x[1], x[1] - 320]),
            **{"state_dim": 2, "low": 0, "high": 1, "dt": 1.0},
        },
        lambda x, u: (50 * (x[1] - x[0]) + 4000 * u[0], 0.05 * (x[0] - x[1]) - 0.01 * (x[1] - 293)),
        lambda x: (x[1] <= 400) & (x[1] >= 320),
        ([330, 320], [400, 400]),
        steps=60,
        substeps=50,
    ),
    "lagged actuator": Case(  # third order
        {
            "f": lambda x: torch.stack([x[1], x[2], -x[2] / 0.4]),
            "g": column(0, 0, 1 / 0.4),
            "h0": lambda x: torch.stack([5 - x[0], 5 + x[0]]),
            **{"state_dim": 3, "low": -1, "high": 1, "dt": 0.1},
        },
        lambda x, u: (x[1], x[2], (u[0] - x[2]) / 0.4),
        lambda x: abs(x[0]) <= 5,
        ([-5, -2, -1], [5, 2, 1]),
    ),
    "jerk": Case(
        {
            "f": lambda x: torch.cat([x[1:], torch.zeros(1)]),
            "g": column(0, 0, 1),
            "h0": lambda x: torch.stack([5 - x[0], 5 + x[0]]),
            **{"state_dim": 3, "low": -1, "high": 1, "dt": 0.05},
        },
        lambda x, u: (x[1], x[2], u[0]),
        lambda x: abs(x[0]) <= 5,
        ([-5, -1, -1], [5, 1, 1]),
        steps=250,
        substeps=4,
    ),
    "cruise control": Case(  # never at rest: position grows, and stopping would break the least speed
        {
            "f": lambda x: torch.stack([x[1], -0.001 * x[1] ** 2, 14 - x[1]]),
            "g": column(0, 1, 0),
            "h0": lambda x: torch.stack([x[2] - 1.8 * x[1], x[1] - 10]),
            **{"state_dim": 3, "low": -3, "high": 2, "dt": 0.1},
        },
        lambda x, u: (x[1], u[0] - 0.001 * x[1] ** 2, 14 - x[1]),
        lambda x: (x[2] >= 1.8 * x[1]) & (x[1] >= 10),
        ([0, 10, 20], [100, 25, 120]),
    ),
    "no reverse": Case(  # rest lies exactly on a margin
        {
            "f": lambda x: torch.stack([x[1], 0 * x[1]]),
            "g": column(0, 1),
            "h0": lambda x: torch.stack([20 - x[0], x[1]]),
            **{"state_dim": 2, "low": -2, "high": 1, "dt": 0.1},
        },
        lambda x, u: (x[1], u[0]),
        lambda x: (x[0] <= 20) & (x[1] >= 0),
        ([0, 0], [20, 3]),
    ),
    "bollard": Case(  # a thin post by a wall, hidden in a min, at a step of several diameters
        {
            "f": lambda x: torch.cat([x[2:], torch.zeros(2)]),
            "g": lambda x: PLANAR,
            "h0": lambda x: torch.cat([x[1:2], 0.3 - x[1:2], 6 - x[:1].abs(), x[:2].norm()[None] - 0.15]).min(),
            **{"state_dim": 4, "low": [-2, -0.1], "high": [2, 0.1], "dt": 0.5},
        },
        lambda x, u: (x[2], x[3], u[0], u[1]),
        lambda x: (abs(x[1] - 0.15) <= 0.15) & (abs(x[0]) <= 6) & (np.hypot(x[0], x[1]) >= 0.15),
        ([-6, 0, -2, -0.01], [6, 0.3, 2, 0.01]),
        steps=60,
        substeps=100,
    ),
    "bump": Case(  # a margin that is almost flat at both ends of a step over the obstacle
        {
            "f": lambda x: torch.stack([x[1], 0 * x[1]]),
            "g": column(0, 1),
            "h0": lambda x: torch.stack([0.5 - torch.exp(-50 * x[0] ** 2), 4 - x[0] ** 2]),
            **{"state_dim": 2, "low": -4, "high": 4, "dt": 0.5},
        },
        lambda x, u: (x[1], u[0]),
        lambda x: (np.exp(-50 * x[0] ** 2) <= 0.5) & (abs(x[0]) <= 2),
        ([-2, -1], [2, 1]),
        steps=60,
        substeps=60,
    ),
    "glider": Case(  # cannot stop, so its backup circles
        {
            "f": lambda x: torch.stack([x[2].cos(), x[2].sin(), 0 * x[2]]),
            "g": column(0, 0, 1),
            "h0": lambda x: 5 - x[:2].norm(),
            "backup": lambda x: torch.ones(1),
            **{"state_dim": 3, "low": -1, "high": 1, "dt": 0.1},
        },
        lambda x, u: (np.cos(x[2]), np.sin(x[2]), u[0]),
        lambda x: np.hypot(x[0], x[1]) <= 5,
        ([-4, -4, -3], [4, 4, 3]),
    ),
}  # fmt: skip


@cache
def system(name):
    return sw.System(**CASES[name].arguments)


def advance(case, states, actions):
    """One step by many small Runge–Kutta steps. Returns the states, and whether each stayed safe."""
    x, u, h = states.T.astype(float), actions.T.astype(float), case.arguments["dt"] / case.substeps
    safe = np.ones(len(states), bool)

    def rate(x):
        return np.array(case.ode(x, u))

    for _ in range(case.substeps):
        k1 = rate(x)
        k2 = rate(x + h / 2 * k1)
        k3 = rate(x + h / 2 * k2)
        x = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + rate(x + h * k3))
        safe &= case.safe(x)
    return x.T, safe


def drive(case, flt, seed=0, count=48, dtype=np.float32):
    """Closed loop from recoverable starts: a third of the episodes each ram, bang-bang and act at random.

    Returns the share of starts that were recoverable, the episodes with a violation, and every status.
    """
    random = np.random.default_rng(seed)
    starts = random.uniform(*case.starts, (8 * count, flt.system.state_dim)).astype(dtype)
    recoverable = flt.certifies(starts)
    states = starts[recoverable][:count]
    shape = (len(states), flt.system.action_dim)
    low, high = case.arguments["low"], case.arguments["high"]
    kind = np.arange(len(states))[:, None] % 3
    held = np.where(random.random(shape) < 0.5, low, high)
    violated, statuses = np.zeros(len(states), bool), []
    for _ in range(case.steps):
        flips = (kind == 1) & (random.random(shape) < 0.05)
        held = np.where(flips, np.add(low, high) - held, held)
        result = flt(states, np.where(kind == 2, random.uniform(low, high, shape), held).astype(dtype))
        states, safe = advance(case, states, result.action)
        states = states.astype(dtype)
        violated |= ~safe
        statuses.append(result.status)
    return recoverable.mean(), int(violated.sum()), np.array(statuses)
