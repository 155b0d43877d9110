"""Models on which a guard that trusts samples certifies a crash, each judged by its exact flow."""

import math
import warnings

import numpy as np
import pytest
import torch
from toys import double_integrator, integrator

import safe_wrappers as sw
from safe_wrappers import Status

both_methods = pytest.mark.parametrize("method", [sw.DYSFilter, sw.ScaledFilter])


def point_mass(h0, a=1.0, **options):
    return double_integrator(h0, n=2, low=-a, high=a, **options)


def least(*margins):
    return torch.stack(margins).min()


def distance(p, *centre):
    return (p[..., :2] - torch.tensor(centre)).norm(dim=-1)


def fly(flt, states, policy, steps, push=lambda states: 0.0):
    """Point masses, from those starts that are certified. Returns their positions at 40 times in each step."""
    states, dt, paths = states[flt.certifies(states)], flt.system.dt, []
    assert len(states) >= 10
    t = np.linspace(0, dt, 41)[:, None, None]
    for _ in range(steps):
        result = flt(states, policy(states))
        assert result.certified.all()
        paths.append(states[:, :2] + t * states[:, 2:] + t**2 / 2 * result.action)
        states = np.hstack([paths[-1][-1], states[:, 2:] + dt * result.action]) + push(states)
    return np.concatenate([*paths, states[None, :, :2]])


def at_rest(positions):
    return np.hstack([positions, 0 * positions])


@both_methods
@pytest.mark.parametrize("place", [0.0, 60.0, -3000.0])
def test_a_disc_in_a_lane_counts_wherever_it_is_and_after_it_moves(method, place):
    centre = torch.tensor([place, 1.8], dtype=torch.float64)
    flt = method(point_mass(lambda x: least(2 - x[1], 2 + x[1], (x[:2] - centre).norm() - 0.5), a=3))
    for _ in range(2):
        starts = np.array([[centre[0].item() - behind, 0, 14, 0] for behind in np.linspace(50, 150, 40)])
        path = fly(flt, starts, lambda x: np.column_stack([14 - x[:, 2], np.ones(len(x))]), 150)
        assert 0.5 <= np.linalg.norm(path - centre.numpy(), axis=2).min() < 0.6
        centre[0] += 500


def test_a_margin_that_is_flat_near_the_origin_builds_and_is_safe():
    flt = sw.DYSFilter(point_mass(lambda x: (distance(x, 40, 25) - 1).clamp(max=3)))
    starts = at_rest(np.random.default_rng(0).uniform(-5, 5, (20, 2)))
    path = fly(flt, starts, lambda x: ([40, 25] - x[:, :2]) / 5 - x[:, 2:] / 5, 300)
    assert 1 <= np.linalg.norm(path - [40, 25], axis=2).min() < 1.01


@both_methods
def test_margins_that_no_action_reaches_are_watched_like_the_rest(method):
    system = sw.System(
        lambda x: torch.zeros(2),
        lambda x: torch.tensor([[1.0], [0.0]]),
        lambda x: torch.stack([1 - x[0], torch.tensor(0.3), x[1]]),
        **{"state_dim": 2, "low": -1, "high": 1, "dt": 0.1},
    )
    flt = method(system)
    assert system.relative_degrees == (1, 0, 0)
    assert flt([0.0, 1.0], [0.5]).status == Status.UNCHANGED
    assert flt.certifies([[0.0, 1.0], [0.0, -1.0]]).tolist() == [True, False]


def exact_step(x, u):
    return torch.cat([x[:2] + 0.1 * x[2:] + 0.005 * u, x[2:] + 0.1 * u])


def bumps(x):
    return 0.5 - torch.exp(-(distance(x, 0, 0) ** 2) / 0.02) - torch.exp(-(distance(x, 3, 0) ** 2) / 4)


THIN = {  # the margin, how far from the origin it is unsafe, and the System's options
    "unlike scales": (lambda x: least(1 - x[:2] @ x[:2] / 100, x[:2] @ x[:2] / 0.04 - 1), 0.2, {}),
    "clamped": (lambda x: (x[:2].norm() - 0.15).clamp(max=0.1), 0.15, {}),
    "given step": (lambda x: x[:2].norm() - 0.15, 0.15, {"step": exact_step}),
    "bumps": (bumps, 0.125, {"dt": 0.25}),
    "where": (lambda x: torch.where(x[:2].norm() < 0.15, -1.0, 1.0), 0.15, {}),
    "lattice": (lambda x: ((x[:2] + 10) % 20 - 10).norm() - 0.15, 0.15, {}),
}


@both_methods
@pytest.mark.parametrize("name", THIN)
def test_full_thrust_does_not_tunnel_through_a_small_obstacle(name, method):
    h0, radius, options = THIN[name]
    starts = at_rest(np.random.default_rng(0).uniform(-7, 7, (50, 2)))
    flt = method(point_mass(h0, a=5, **options))
    path = fly(flt, starts, lambda x: -5 * x[:, :2] / abs(x[:, :2]).max(axis=1, keepdims=True), 60)
    assert radius <= np.linalg.norm(path, axis=2).min() < radius + 0.05


def test_motion_that_turns_round_within_a_step_is_followed():
    flt = sw.DYSFilter(point_mass(lambda x: least(x[1], 1 - x[0]), a=8, dt=0.5))
    with pytest.warns(sw.UnsafeStateWarning):
        result = flt([0.85, 0.05, 2, 0], [-8.0, 0])  # x peaks at 1.1
    assert (result.status, result.safe_for) == (Status.UNSAFE, 0)


def test_a_periodic_margin_is_not_jumped():
    system = double_integrator(lambda x: math.cos(0.1) - x[0].cos(), low=-20, high=20, dt=0.5)
    with warnings.catch_warnings(action="ignore", category=sw.UnsafeStateWarning):
        result = sw.DYSFilter(system)([9.65, -8.24], [-19.7])
    t = np.linspace(0, 0.5, 5000)
    assert result.certified
    assert np.cos(9.65 - 8.24 * t + result.action[0] * t**2 / 2).max() <= math.cos(0.1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: (a + math.pi) % math.tau - math.pi,
        lambda a: torch.atan2(a.sin(), a.cos()),
        lambda a: a - math.tau * (a / math.tau).round(),
        lambda a: torch.where(a > math.pi, a - math.tau, a),
    ],
)
def test_an_angle_that_wraps_passes_the_cut_and_stops_at_the_sector(wrap):
    def step(x, u):
        return torch.stack([wrap(x[0] + 0.1 * x[1] + 0.005 * u[0]), x[1] + 0.1 * u[0]])

    flt, x = sw.DYSFilter(double_integrator(lambda x: wrap(x[0]).abs() - 0.5, step=step)), torch.tensor([1.0, 0.0])
    for _ in range(100):
        x = step(x.double(), flt(x.double(), torch.ones(1).double()).action)
    assert -0.501 < x[0] <= -0.5


def test_a_step_that_wraps_is_checked_beyond_the_cut():
    def step(x, u):
        angle = x[0] + 0.4 * x[1] + 0.08 * u[0]
        return torch.stack([torch.atan2(angle.sin(), angle.cos()), x[1] + 0.4 * u[0]])

    flt = sw.DYSFilter(double_integrator(lambda x: (x[0] + 0.5).abs() - 0.1, step=step, dt=0.4, low=-20, high=20))
    # Full braking from 11 rad/s takes 3.2 rad. From 13.5 it takes 4.6, and the first step alone passes the sector.
    assert flt.certifies([[2.0, 11.0], [2.67, 13.5]]).tolist() == [True, False]


def test_the_tube_tightens_every_branch_of_a_min():
    flt = sw.DYSFilter(integrator(lambda x: least(x[1], 1 - x[0]), n=2, disturbance=[0.02, 0]))
    x = np.array([0, 0.005])
    for _ in range(50):
        x = x + 0.1 * flt(x, [1.0, 0]).action + [0.02, 0]
        assert x[0] <= 1
    assert x[0] > 0.7


@both_methods
@pytest.mark.parametrize(
    ("h0", "size", "bound"),
    [
        (lambda x: torch.cat([20 - x[:2], 20 + x[:2]]), 20, [0, 0, 0, 0.03]),
        (lambda x: torch.cat([20 - x[:2], 20 + x[:2]]), 20, [0, 0, 0.05, 0.05]),
        (lambda x: torch.cat([5 - x[:2], 5 + x[:2]]).min(), 5, [0.002, 0.02, 0.002, 0.03]),
    ],
)
def test_a_plan_beats_the_push_while_its_inputs_are_saturated(method, h0, size, bound):
    flt, actions = method(point_mass(h0, disturbance=bound)), np.column_stack([np.ones(60), np.linspace(-0.3, 1, 60)])
    random = np.random.default_rng(0)
    for sign in (lambda x: 1, lambda x: np.tile(np.sign(x[:, :2]), 2), lambda x: random.choice([-1, 1], x.shape)):
        path = fly(flt, np.zeros((60, 4)), lambda x: actions, 300, lambda x, sign=sign: sign(x) * np.array(bound))
        assert 0.9 * size < abs(path).max() <= size


def scalar(rate, h0, **options):
    return sw.DYSFilter(sw.System(lambda x: rate * x, lambda x: torch.ones(1, 1), h0, state_dim=1, dt=0.1, **options))


@pytest.mark.parametrize("most", [math.inf, 1.0])
def test_discrete_actions_that_are_losing_ground_get_no_pass(most):
    flt = scalar(0.1, lambda x: (100 - x.abs()).clamp(max=most), actions=[-1, 0, 1])
    assert flt.certifies([[9.9], [-9.9], [10.001], [-11], [42]]).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("most", [math.inf, 1.0])
def test_a_very_slow_runaway_is_not_taken_for_a_decay(most):
    flt = scalar(0.001, lambda x: (1e5 - x).clamp(max=most), low=-1, high=1)
    assert flt.certifies([-5000.0])  # it runs away from the margin
    assert flt.certifies([[999.0], [1000.001], [1100], [5000]]).tolist() == [True, False, False, False]


@pytest.mark.filterwarnings("ignore::safe_wrappers.UnsafeStateWarning")
def test_coasting_is_certified_for_all_time_only_if_it_ends():
    def coasting(drag):
        f, g = (lambda x: torch.stack([x[1], -drag(x[1])])), (lambda x: torch.tensor([[0.0], [1.0]]))
        return sw.DYSFilter(sw.System(f, g, lambda x: 10 - x[0], state_dim=2, low=0, high=1, dt=0.1))

    assert coasting(lambda v: v * v.abs())([0.0, 1.0], [0.0]).safe_for == 0  # it covers log(1 + t)
    linear = coasting(lambda v: 0.2 * v)  # it covers 5v
    assert linear([[0.0, 1.9], [0.0, 2.01]], [0.0]).safe_for.tolist() == [math.inf, 0]


@both_methods
def test_a_verdict_does_not_hang_on_the_last_bit(method):
    def f(x):
        return torch.cat([-0.4 * x[:3], -(1 + x[3:]) / 0.1])

    def g(x):
        return torch.cat([torch.eye(3), torch.ones(1, 3) / 0.1])

    def step(x, u):
        return x + 0.1 * (f(x) + g(x).to(x) @ u)

    def h0(x):
        return torch.stack([1 - x[0], 0.001 - x[3], 0.001 + x[3]])

    flt = method(sw.System(f, g, h0, step=step, state_dim=4, low=0, high=1, dt=0.1))
    x, noise = np.zeros(4), 4e-16 * np.random.default_rng(0).normal(size=(20, 4))
    for _ in range(200):
        u = flt(x, [0.9, 0.6, 0.1]).action
        x = np.r_[x[:3] + 0.1 * (u - 0.4 * x[:3]), u.sum() - 1]
        assert x[0] <= 1
        assert abs(x[3]) <= 0.001
        assert flt.certifies(x + noise).all()
    assert x[0] > 0.99


def test_safe_for_tells_all_time_from_the_horizon():
    wall = double_integrator(lambda x: 1 - x[0])
    assert sw.DYSFilter(wall)(np.zeros(2), np.ones(1)).safe_for == math.inf
    assert sw.DYSFilter(wall)(torch.zeros(3, 2), torch.ones(1)).safe_for.tolist() == [math.inf] * 3
    assert sw.DYSFilter(wall, guard=False)(np.zeros(2), np.ones(1)).safe_for == 0
    approaching = sw.System(
        lambda x: torch.tensor([0.0, 1]),
        lambda x: torch.eye(2)[:, :1],
        lambda x: x[0] - x[1],
        **{"state_dim": 2, "low": -1, "high": 1, "dt": 0.1, "horizon": 4},
    )
    assert sw.DYSFilter(approaching)(np.array([9.0, 0]), np.ones(1)).safe_for == pytest.approx(4)
