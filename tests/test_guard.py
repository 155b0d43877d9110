"""The promise, judged by plain geometry on trajectories from an independent integrator."""

import warnings

import numpy as np
import pytest
import torch
import zoo
from toys import double_integrator, integrator

import safe_wrappers as sw
from safe_wrappers import Status

both_methods = pytest.mark.parametrize("method", [sw.DYSFilter, sw.ScaledFilter])


@both_methods
@pytest.mark.parametrize("name", zoo.CASES)
def test_no_policy_leaves_the_safe_set_even_in_float32(name, method):
    recoverable, violations, statuses = zoo.drive(zoo.CASES[name], method(zoo.system(name)), count=24)
    assert recoverable > 0.5
    assert violations == 0
    assert statuses.max() < Status.UNSAFE


@pytest.mark.parametrize("name", ["train", "lander", "pendulum", "runaway", "patrol", "bollard", "jerk"])
def test_the_rows_alone_would_crash_with_the_guards_gains(name):
    system = zoo.system(name)
    _, violations, _ = zoo.drive(zoo.CASES[name], sw.DYSFilter(system, guard=False, cap_gains=False), count=24)
    assert violations > 0


@pytest.mark.parametrize("dt", [0.02, 0.1, 0.5])
def test_it_certifies_nearly_all_of_the_viable_set_and_nothing_else(dt):
    states = np.random.default_rng(0).uniform([-4, -3], [1.5, 3], (20_000, 2))
    viable = states[:, 0] + np.maximum(states[:, 1], 0) ** 2 / 2 <= 1
    certified = sw.DYSFilter(double_integrator(lambda x: 1 - x[0], dt=dt)).certifies(states)
    assert not (certified & ~viable).any()
    assert certified[viable].mean() > 0.99


def test_a_slow_runaway_is_followed_past_the_horizon():
    assert sw.DYSFilter(zoo.system("runaway")).certifies([[9.9], [10.001], [40]]).tolist() == [True, False, False]


def test_a_drift_that_the_backup_cannot_stop_is_not_certified_however_late_it_arrives():
    # Past the stop, a pull that no action can cancel carries the state back through where it began.
    system = sw.System(
        lambda x: torch.stack([x[1], -0.01 + 0 * x[1]]),
        lambda x: torch.tensor([[0.0], [1.0]]),
        lambda x: torch.stack([100 - x[0], 100 + x[0]]),
        **{"state_dim": 2, "low": -1, "high": 0, "dt": 0.1},
    )
    assert not sw.DYSFilter(system).certifies([0.0, 5.0])


def run(flt, state, policy, steps):
    """A double integrator in any dimension, stepped exactly. Returns the states and the statuses."""
    states, statuses, dt, n = [np.array(state, float)], [], flt.system.dt, len(state) // 2
    for _ in range(steps):
        result = flt(states[-1], np.array(policy(states[-1]), float))
        states.append(states[-1] + np.r_[dt * states[-1][n:] + dt**2 / 2 * result.action, dt * result.action])
        statuses.append(result.status)
    return np.array(states), statuses


@both_methods
def test_it_brakes_in_time_and_still_gets_close(method):
    states, _ = run(method(double_integrator(lambda x: 3 - x[0])), [0, 2], lambda x: [1], 200)
    assert 2.999 < states[-1, 0] <= states[:, 0].max() < 3
    assert abs(states[-50:, 1]).max() < 1e-6  # at rest, not chattering


@both_methods
def test_past_recovery_it_brakes_fully_says_so_and_warns_once(method):
    flt = method(double_integrator(lambda x: 1 - x[0]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = flt([0.0, 2.0], [1.0])
        states, statuses = run(flt, [0, 2], lambda x: [1], 100)
    assert [warning.category for warning in caught] == [sw.UnsafeStateWarning]
    assert (result.action, result.status, result.certified, result.feasible) == ([-1], Status.UNSAFE, False, False)
    assert states[:, 0].max() == pytest.approx(2)
    assert states[-1, 0] < 1
    assert statuses[-1] < Status.UNSAFE


def test_past_recovery_it_swerves_where_braking_cannot_help():
    flt = sw.DYSFilter(double_integrator(lambda x: x[:2].norm() - 0.3, n=2))
    with pytest.warns(sw.UnsafeStateWarning):
        states, _ = run(flt, [-3, 0, 3, 0], lambda x: [1, 0], 60)
    assert np.hypot(*states.T[:2]).min() >= 0.3


def test_a_step_that_jumps_a_thin_wall_is_not_certified():
    flt = sw.DYSFilter(double_integrator(lambda x: x[0] ** 2 - 0.01**2, dt=0.5))
    assert flt.certifies([[-0.2, 0.5], [-0.2, 2.0], [0.2, 2.0]]).tolist() == [True, False, True]


@both_methods
@pytest.mark.parametrize("dt", [0.02, 0.1])
def test_it_slides_round_a_disc_to_the_goal(method, dt):
    flt = method(double_integrator(lambda x: x[:2].norm() - 1, n=2, dt=dt))
    states, _ = run(flt, [-2, -1.3, 0, 0], lambda x: np.clip([2, 1] - x[:2] - 1.5 * x[2:], -1, 1), round(15 / dt))
    assert 1 <= np.hypot(*states.T[:2]).min() < 1.1
    assert states[-1, :2] == pytest.approx([2, 1], abs=0.05)


def test_square_in_front_of_a_disc_it_stalls_without_contact():
    flt, x = sw.DYSFilter(integrator(lambda x: x.norm() - 0.5, n=2, dt=0.05)), np.array([-2.0, 0])
    for _ in range(400):
        x = x + 0.05 * flt(x, np.array([1.0, 0])).action
        assert x[0] < -0.5
    assert x == pytest.approx([-0.5, 0], abs=1e-3)


@both_methods
@pytest.mark.parametrize("gap", [0, 1e-12, 1e-7])
def test_a_state_inside_the_room_for_rounding_is_neither_flagged_nor_frozen(method, gap):
    states, statuses = run(method(double_integrator(lambda x: 1 - x[0], n=2)), [1 - gap, 0, 0, 0], lambda x: [1, 1], 30)
    assert Status.UNSAFE not in statuses
    assert states[:, 0].max() <= 1
    assert states[-1, 1] > 2


@both_methods
def test_it_lifts_off_from_exactly_on_the_boundary(method):
    result = method(zoo.system("lander"))([0.0, 0.0], [10.5])
    assert result.certified
    assert result.action == pytest.approx([10.5])


def test_a_margin_that_rest_lies_on_does_not_hold_the_system_back():
    states, _ = run(sw.DYSFilter(zoo.system("no reverse")), [0, 0], lambda x: [1], 20)
    assert states[-1, 1] == pytest.approx(2)


def test_a_moving_obstacle_is_watched_over_the_horizon():
    def parked_ahead(seconds, **options):
        system = sw.System(
            lambda x: torch.tensor([0.0, 0, 1]),
            lambda x: torch.eye(3)[:, :2],
            lambda x: torch.hypot(x[0] - x[2], x[1]) - 0.5,
            **{"state_dim": 3, "low": -1, "high": 1, "dt": 0.1, **options},
        )
        return sw.DYSFilter(system).certifies([seconds + 0.5, 0, 0])

    assert (parked_ahead(9.5), parked_ahead(11)) == (False, True)
    assert (parked_ahead(1.5, horizon=2), parked_ahead(3, horizon=2)) == (False, True)


@both_methods
def test_safety_is_judged_at_the_samples_of_a_given_step(method):
    def euler(x, u):  # moves with the old speed, so it stops later than the flow does
        return torch.stack([x[0] + 0.5 * x[1], (x[1] + 0.5 * u[0]).clamp(-2, 2)])

    flt, x = method(double_integrator(lambda x: 1 - x[0], dt=0.5, step=euler)), torch.tensor([-9.0, 0]).double()
    assert not flt.certifies([-1.3, 2.0])
    for _ in range(100):
        x = euler(x, flt(x, torch.ones(1).double()).action)
        assert x[0] <= 1
    assert x[0] > 0.99


@both_methods
def test_bounds_may_depend_on_the_state_or_be_infinite(method):
    fading_brakes = double_integrator(lambda x: 1 - x[0], low=lambda x: -1 / (1 + x[1] ** 2), high=torch.inf)
    states, _ = run(method(fading_brakes), [-20, 0], lambda x: [50], 300)
    assert 0.99 < states[:, 0].max() <= 1
    assert (np.diff(states[:, 1]) / 0.1 >= -1 / (1 + states[:-1, 1] ** 2) - 1e-9).all()


def test_a_margin_that_turns_nan_is_not_certified():
    flt = sw.DYSFilter(double_integrator(lambda x: torch.minimum((2 - x[0]).sqrt(), torch.tensor(0.5))))
    assert flt.certifies([[0.0, 1.0], [0.0, 3.0]]).tolist() == [True, False]
