"""`explain` and the pictures, against systems that can be worked out on paper."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from stable_baselines3 import PPO
from stable_baselines3.common.logger import configure
from swarms import point_mass
from toys import Line, double_integrator, integrator

import safe_wrappers as sw
from safe_wrappers import Status
from safe_wrappers.sb3 import SafetyLogger


@pytest.fixture(scope="module")
def between_walls():
    """Its gain leaves the braking to the guard."""
    yield sw.DYSFilter(double_integrator(lambda x: torch.cat([5 + x[:1], 5 - x[:1]])), alpha=10)
    pyplot.close("all")


def test_a_harmless_action_is_followed_by_braking_to_rest(between_walls):
    why = between_walls.explain([0.0, 0.9], [1.0])
    assert (why.result.status, why.margin, why.failure, why.rejected) == (Status.UNCHANGED, None, None, None)
    np.testing.assert_allclose(why.trajectory[:3], [[0, 0.9], [0.095, 1], [0.195 - 0.00495, 0.901]], atol=1e-9)
    np.testing.assert_allclose(why.trajectory[-1], [0.095 + 1 / (2 * 0.99), 0], atol=2e-3)
    assert why.backup == "braking"
    assert "certified for all time" in str(why)


def test_it_names_the_margin_and_the_time_at_which_the_proposal_would_cross(between_walls):
    why, result = between_walls.explain([2.9, 2.0], [1.0]), between_walls([2.9, 2.0], [1.0])
    assert (why.result.status, why.margin, result.margin, why.result.action) == (Status.BACKUP, 1, 1, result.action)
    crossing = 0.1 + (2.1 - math.sqrt(2.1**2 - 2 * 0.99 * (5 - 3.105))) / 0.99
    assert why.failure == f"it crosses margin 1 after {math.ceil(10 * crossing) / 10:g} s"
    assert why.rejected[-1, 0] > 5 > why.trajectory[:, 0].max() > 4.99
    assert why.trajectory[1, 1] == pytest.approx(2 + 0.1 * result.action[0])


def test_a_row_that_binds_is_named_without_the_guard_too():
    flt = sw.DYSFilter(integrator(lambda x: torch.cat([1 - x, 1 + x]), n=2), alpha=1, guard=False)
    assert flt([[0.0, 0.9], [-0.9, 0], [0, 0], [0, 0]], [[1.0, 1], [-1, 0], [0, 0], [0, 0.5]]).margin.tolist() == [
        1,
        2,
        -1,
        -1,
    ]
    assert "CORRECTED: the action [1, 1] becomes [1, 0.1] for margin 1. There is no guard" in str(
        flt.explain([0, 0.9], [1, 1])
    )


def test_a_branch_of_a_min_is_named_as_its_margin():
    flt = sw.DYSFilter(double_integrator(lambda x: torch.stack([(5 - x[0]).minimum(9 + x[0]), 5 + x[0]])), alpha=10)
    assert flt([[2.9, 2.0], [-2.9, -2.0]], [[1.0], [-1.0]]).margin.tolist() == [0, 1]


def test_an_unsafe_state_is_explained_and_the_warning_says_why(between_walls):
    assert "Margin 0 is -1 already" in str(between_walls.explain([-6.0, 0], [0.0]))
    why = between_walls.explain([3.0, 3.0], [0.0])
    assert (why.result.status, why.result.action, why.margin) == (Status.UNSAFE, -1, 1)
    for states in ([3.0, 3.0], [[0.0, 0.0], [3.0, 3.0]]):
        with pytest.warns(sw.UnsafeStateWarning, match="backup alone fails too: it crosses margin 1 after 0.8 s"):
            sw.DYSFilter(between_walls.system, alpha=10)(np.array(states), np.zeros(1))


def test_a_plan_that_never_stops_says_so():
    system = sw.System(
        lambda x: 1 + 0 * x, lambda x: torch.eye(1), lambda x: 1e6 - x, state_dim=1, low=-0.5, high=0.5, dt=0.1
    )
    assert "never comes to rest" in sw.DYSFilter(system).explain([0.0], [0.0]).failure


def test_an_agent_is_told_whom_it_gives_way_to():
    system = sw.MultiAgentSystem(point_mass(), lambda a, b: (a[:2] - b[:2]).norm() - 0.3, 3)
    flt = sw.DYSFilter(system, alpha=10, sidestep=0)
    states, actions = (
        np.array([[0, 2.0, 0, 0], [-0.7, 0, 1, 0], [0.7, 0, -1, 0]]),
        np.array([[0, 0], [1.0, 0], [-1, 0]]),
    )
    bystander, first, second = (flt.explain(states, actions, agent=i) for i in range(3))
    assert (bystander.result.status, first.failure) == (Status.UNCHANGED, "it meets the plan of agent 2")
    np.testing.assert_array_equal([first.result.action, second.result.action], flt(states, actions).action[1:])
    assert 0.3 < second.trajectory[-1, 0] - first.trajectory[-1, 0] < 0.45
    assert first.margin == len(system.relative_degrees) - 1
    states[1:, 0] = -0.3, 0.3
    assert "cannot keep clear of agent 1" in str(flt.explain(states, actions, agent=2))
    with pytest.raises(ValueError, match="agent=, from 0 to 2"):
        flt.explain(states, actions)


def test_the_recoverable_set_is_drawn_as_the_parabola_that_it_is(between_walls):
    figure = between_walls.plot_recoverable({0: (0, 6), 1: (0, 4)}, resolution=60)
    x, v = np.meshgrid(np.arange(0.05, 6, 0.1), np.arange(60) / 15 + 1 / 30)
    expected = np.where(x > 5, 0, 1 + (x + v**2 / 2 < 5))
    assert (figure.axes[0].images[0].get_array() != expected).mean() < 0.002
    for ranges, message in (
        ({0: (0, 1)}, "two different"),
        ({0: (0, 1), 2: (0, 1)}, "from 0 to 1"),
        ({0: (1, 0), 1: (0, 1)}, "low, high"),
    ):
        with pytest.raises(ValueError, match=message):
            between_walls.plot_recoverable(ranges)


def test_the_plot_shows_both_plans_and_their_margin(between_walls):
    why = between_walls.explain([2.9, 2.0], [1.0])
    plane, history = why.plot().axes
    np.testing.assert_array_equal(plane.lines[0].get_xydata(), why.trajectory)
    np.testing.assert_allclose(history.lines[1].get_ydata(), 5 - why.rejected[:, 0])
    assert sw.DYSFilter(integrator(lambda x: 1 - x)).explain([0.0], [1.0]).plot().axes[0].get_xlabel() == "seconds"


def test_the_logger_counts_interventions_by_margin():
    env = sw.SafeAction(Line([0.0], length=3), sw.DYSFilter(integrator(lambda x: torch.cat([9 + x, 0.01 - x]))))
    model = PPO("MlpPolicy", env, n_steps=256, seed=0)
    model.set_logger(configure(None, []))
    shown = model.learn(256, SafetyLogger(window=100), log_interval=None).logger.name_to_value
    assert 0.2 < shown["interventions/margin_1"] == shown["safety/interventions"]
    assert "interventions/margin_0" not in shown


def test_the_picture_rings_where_the_backup_would_stop():
    env = sw.SafeAction(gym.make("SafeWrappers/PointMass-v0", render_mode="rgb_array", num_obstacles=0))
    state = env.reset(seed=0)[1]["state"]
    env.reset(options={"state": np.r_[-1.0, 0, 1.5, 0, state[4:]]})
    env.step(np.zeros(2))
    frame, view = env.render(), env.unwrapped._view
    rows, columns = np.nonzero((frame[..., 2] > frame[..., 1] + 20.0) & (frame[..., 0] > frame[..., 1]))
    inside = (rows > 50) & (rows < 480)
    assert columns[inside].max() == pytest.approx(view._pixel(np.array([-0.85 + 1.5**2 / 1.98 + 0.15, 0])).x, abs=3)


def test_a_swarms_plot_shows_the_neighbour_and_the_gap_to_it():
    system = sw.MultiAgentSystem(point_mass(), lambda a, b: (a[:2] - b[:2]).norm() - 0.3, 3)
    states, actions = np.array([[0, 2.0, 0, 0], [-0.7, 0, 0.6, 0], [0.7, 0, -0.6, 0]]), np.zeros((3, 2))
    actions[1:, 0] = 1, -1
    flt = sw.DYSFilter(system, alpha=1, sidestep=0)
    why, other = (flt.explain(states, actions, agent=i) for i in (1, 2))
    assert why.result.status is Status.CORRECTED
    assert "which it shares with agent 2" in str(why)
    plane, history = why.plot().axes
    np.testing.assert_array_equal(plane.lines[1].get_xydata(), other.trajectory[:, :2])
    np.testing.assert_allclose(history.lines[0].get_ydata(), other.trajectory[:, 0] - why.trajectory[:, 0] - 0.3)
    states[1:, 0] = -0.1, 0.1
    assert "Its margin with agent 2 is -0.1 already" in str(flt.explain(states, actions, agent=1))


def test_of_several_backups_it_reports_the_one_that_lasts_longest():
    backups = [lambda x: -0.1 * x[1:].clamp(-1, 1), lambda x: -(10 * x[1:]).clamp(-1, 1)]
    why = sw.DYSFilter(double_integrator(lambda x: 5 - x[0], backup=backups), alpha=10).explain([2.9, 2.0], [1.0])
    assert "then your backup[1], fails" in str(why)
    assert len(why.rejected) > 15
