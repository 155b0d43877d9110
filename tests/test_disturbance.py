import numpy as np
import pytest
import torch
import zoo
from swarms import apart, point_mass

import safe_wrappers as sw
from safe_wrappers import Status


def ram(flt, bound, push, steps=300):
    """Point masses at a unit disc and its walled room, pushed at each step. Returns the least gap and the statuses."""
    random, gap, statuses = np.random.default_rng(0), np.inf, []
    angles = random.uniform(0, 7, (24, 1))
    states = np.hstack([2.5 * np.cos(angles), 2.5 * np.sin(angles), np.zeros((24, 2))])
    aims = random.uniform(-1.1, 1.1, (24, 2)) * (np.arange(24)[:, None] % 2)
    for _ in range(steps):
        result = flt(states, np.sign(aims - states[:, :2]))
        t = np.linspace(0, 0.1, 6)[:, None, None]
        path = states[:, :2] + t * states[:, 2:] + t**2 / 2 * result.action
        inwards = np.tile(-np.sign(path[-1]), 2)
        signs = {"inwards": inwards, "outwards": -inwards, "steady": 1.0, "random": random.choice([-1, 1], (24, 4))}
        states = np.hstack([path[-1], states[:, 2:] + 0.1 * result.action]) + bound * signs[push]
        points = np.vstack([*path, states[:, :2]])
        gap = min(gap, np.linalg.norm(points, axis=1).min() - 1, 4 - abs(points).max())
        statuses.append(result.status)
    return gap, np.array(statuses)


def room(x):
    return torch.cat([x[:2].norm()[None] - 1, 4 - x[:2], 4 + x[:2]])


@pytest.mark.parametrize("method", [sw.DYSFilter, sw.ScaledFilter])
@pytest.mark.parametrize("bound", [0.01, [0, 0, 0.03, 0.03], [0.02, 0.02, 0, 0], 1e-4], ids=str)
def test_no_push_within_the_bound_leaves_the_safe_set(method, bound):
    flt = method(point_mass(h0=room, disturbance=bound))
    for push in ("inwards", "outwards", "steady", "random"):
        gap, statuses = ram(flt, np.array(bound), push)
        assert statuses.max() < Status.UNSAFE
        assert 0 <= gap < (25 * np.max(bound) if push == "inwards" else 1)


def test_the_same_push_gets_through_if_it_is_not_declared():
    with pytest.warns(sw.UnsafeStateWarning):
        assert ram(sw.DYSFilter(point_mass(h0=room)), 0.01, "inwards", steps=80)[0] < 0


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("pendulum", [0.002, 0.03]),
        ("runaway", 0.01),
        ("lander", [0.002, 0.02]),
        ("car", [0.005, 0.005, 0.002, 0.02]),
        ("patrol", [0.002, 0.002, 0.01, 0.01, 0]),
        ("heater", [0.1, 0.05]),
        ("jerk", 0.001),
        ("cruise control", [0, 0.02, 0.02]),
    ],
    ids=str,
)
def test_unlike_systems_withstand_a_steady_push_in_every_direction(name, bound):
    case, random = zoo.CASES[name], np.random.default_rng(0)
    flt = sw.DYSFilter(sw.System(**case.arguments, disturbance=bound))
    starts = random.uniform(*case.starts, (200, flt.system.state_dim))
    states = starts[flt.certifies(starts)][:32]
    assert len(states) == 32
    pushes, statuses = np.array(bound) * random.choice([-1, 1], states.shape), []
    actions = np.where(random.random((32, flt.system.action_dim)) < 0.5, case.arguments["low"], case.arguments["high"])
    for _ in range(case.steps):
        result = flt(states, actions.astype(float))
        states, safe = zoo.advance(case, states, result.action)
        states += pushes
        assert (safe & case.safe(states.T)).all()
        statuses.append(result.status)
    assert np.max(statuses) < Status.UNSAFE


def test_a_push_that_no_action_can_resist_is_named_and_certifies_nothing():
    with pytest.warns(UserWarning, match="cannot resist.*1[0-9][0-9]%"):
        flt = sw.DYSFilter(point_mass(h0=room, disturbance=[0, 0, 0.11, 0.11]))
    assert not flt.certifies([2.5, 0, 0, 0])


def test_bad_bounds_are_refused():
    for bad in (-0.1, np.nan, [0.1, 0.1], np.inf):
        with pytest.raises(ValueError, match="disturbance must be"):
            point_mass(disturbance=bad)
    with pytest.raises(ValueError, match="exact model"):
        sw.MultiAgentSystem(point_mass(disturbance=0.01), apart, 2)


def reactor(x):
    rate = 7.2e10 * torch.exp(-8750 / x[1]) * x[0]
    return torch.stack([1000 - x[0] - rate, 350 + 0.209 * rate - 3.09 * x[1]]) / 60


AT_REST = {  # f, the entries that inputs push, h0, the System's options, and a state and an action that hold still
    "boat": (
        lambda x: torch.cat([x[2:], -0.4 * x[2:] * x[2:].norm()]), torch.eye(4)[:, 2:], lambda x: 100 - x[0],
        {"disturbance": [0, 0, 0.01, 0.01]}, [0, 0, 0, 0], [0, 0]),
    "bicycle": (
        lambda x: x[3] * torch.stack([x[2].cos(), x[2].sin(), x[4].tan(), 0 * x[0], 0 * x[0]]), torch.eye(5)[:, 3:],
        lambda x: 50 - x[0], {"disturbance": [0, 0, 0, 0.02, 0.01]}, [0, 0, 0, 0, 0], [0, 0]),
    "reactor": (
        reactor, torch.tensor([[0], [2.09 / 60]]), lambda x: torch.stack([345 - x[1], x[1] - 305]),
        {"disturbance": [0, 0.01], "low": 270, "high": 320, "dt": 2.0}, [877.25, 324.475], [300]),
}  # fmt: skip


@pytest.mark.parametrize("name", AT_REST)
def test_a_nonlinear_system_may_rest_though_some_entries_are_not_pushed(name):
    f, g, h0, options, state, action = AT_REST[name]
    flt = sw.DYSFilter(
        sw.System(f, lambda x: g, h0, **{"state_dim": len(g), "low": -1, "high": 1, "dt": 0.1} | options)
    )
    result = flt(state, action)
    assert flt.certifies(state)
    assert result.status == Status.UNCHANGED
    assert result.safe_for == (10 if name == "bicycle" else np.inf)  # no feedback holds a parked one sideways


def test_drag_does_not_hide_a_push_that_the_inputs_cannot_resist():
    f, g = (lambda x: torch.stack([x[1], -0.4 * x[1]])), zoo.column(0, 1)
    with pytest.warns(UserWarning, match="cannot resist"):
        sw.DYSFilter(sw.System(f, g, lambda x: 100 - x[0], state_dim=2, low=-1, high=1, dt=0.1, disturbance=[0, 0.15]))
