"""Each part of a certificate on its own, against SciPy's integrator or brute force."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from swarms import point_mass

import safe_wrappers as sw
from safe_wrappers.guard.path import Course, Progress, next_arc
from safe_wrappers.guard.plan import BackupRollout
from safe_wrappers.guard.response import Response
from safe_wrappers.guard.rounding import magnitudes


@pytest.mark.parametrize("name", ["pendulum", "arm", "car", "heater", "lagged actuator"])
def test_the_box_round_a_substep_contains_the_flow(name):
    case, system, random = zoo.CASES[name], zoo.system(name), np.random.default_rng(0)
    n, m = system.state_dim, system.action_dim

    def enclose(model, row):
        x, u, substep = row.split([n, m, 1])
        now = Progress(torch.tensor(0.0), substep[0], x, Course.layout(model).zeros())
        arc = next_arc(model, system.structure, now, u, magnitudes(model, system.structure, x))
        return torch.cat(
            [arc.box.low, arc.box.high, arc.velocities.low, arc.velocities.high, (arc.usable & arc.enclosed)[None]]
        )

    states, substeps = random.uniform(*case.starts, (60, n)), 0.5 ** random.integers(0, 12, (60, 1))
    actions = random.uniform(case.arguments["low"], case.arguments["high"], (60, m))
    results = system.backend().routine(enclose, n + m + 1)(np.hstack([states, actions, substeps]))
    proved = results[:, -1] > 0
    assert proved.sum() >= 10
    for x, u, (substep,), result in zip(
        states[proved], actions[proved], substeps[proved], results[proved], strict=True
    ):
        times, (low, high, slowest, fastest) = np.linspace(0, substep * system.dt, 30), result[:-1].reshape(4, n)
        path = solve_ivp(lambda _, x, u=u: case.ode(x, u), times[[0, -1]], x, t_eval=times, rtol=1e-11, atol=1e-13).y.T
        rates, rounding = (
            np.array([case.ode(x, u) for x in path]),
            1e-7 * (1 + abs(x) + 20 * system.dt * abs(np.array(case.ode(x, u + 1)))),
        )
        assert ((low - rounding <= path) & (path <= high + rounding)).all()
        assert ((slowest - 100 * rounding <= rates) & (rates <= fastest + 100 * rounding)).all()


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([0.3, 0.9, 0.995]))
def test_sums_and_envelopes_hold_beyond_the_steps_that_were_taken(seed, radius):
    random = np.random.default_rng(seed)
    closed, outputs, pushes = random.normal(size=(3, 3)), random.normal(size=(2, 3)), random.normal(size=(3, 2))
    closed *= radius / abs(np.linalg.eigvals(closed)).max()
    responses = [outputs]
    for _ in range(6000):
        responses.append(responses[-1] @ closed)
    response, responses = Response.of(outputs, closed), np.array(responses)
    (height, decay), total = response.envelope(np.ones(3), 100), abs(responses @ pushes).sum(axis=0)
    assert response.dies_out
    assert ((total <= (1 + 1e-9) * response.total(pushes)) & (response.total(pushes) < 1.2 * total)).all()
    assert (abs(responses) <= (1 + 1e-9) * response.peak()).all()
    assert (abs(responses) <= (1 + 1e-9) * height * decay[:, None] ** np.arange(6001)[:, None, None] + 1e-300).all()
    assert not Response.of(outputs, closed / radius).dies_out


@pytest.mark.parametrize(
    ("name", "bound", "start"),
    [("pendulum", [0.002, 0.03], [0.3, 0.5]), ("arm", [0, 0, 0.02, 0.05], [1.0, 0.5, 1.0, -1.5])],
)
def test_the_feedback_keeps_every_push_inside_the_tube_and_within_the_bounds(name, bound, start):
    case, random = zoo.CASES[name], np.random.default_rng(0)
    system = sw.System(**case.arguments, disturbance=bound)
    follow, backend = BackupRollout.of(system, system.structure), system.backend()
    layout, feedback, n = follow.layout(backend.model), follow.terminal.tracking, system.state_dim
    substep = backend.routine(follow, layout.size)
    plan = layout.zeros().changed(authority=1, lookahead=system.dt, substep=1, magnitudes=1)
    plan = plan.changed(state=torch.tensor(start)).pack().numpy()[None]

    states, steady = np.tile(start, (200, 1)), random.choice([-1, 1], (200, n))
    widest, before = 0.0, np.array(start)
    while not plan[0, 0]:
        plan = substep(plan)
        now = layout.unpack(torch.tensor(plan[0]))
        if now.elapsed == 0 and now.substep == 1:
            tube = now.tube
            matching = tube.matching.numpy() if len(tube.matching) else np.eye(system.action_dim)
            actions = now.action.numpy() + (states - before) @ (feedback.linear.mixing @ matching @ feedback.gain).T
            assert ((case.arguments["low"] <= actions + 1e-9) & (actions - 1e-9 <= case.arguments["high"])).all()
            steady = np.where(random.random(steady.shape) < np.linspace(0, 0.5, 200)[:, None], -steady, steady)
            states, before = zoo.advance(case, states, actions)[0] + steady * bound, now.state.numpy()
            widest = (abs(states - before) / (tube.errors[:n].numpy() + 1e-8)).max()
            assert widest <= 1
    assert plan[0, 0] > 0
    assert widest > 0.5


@pytest.mark.parametrize("name", zoo.CASES)
def test_whatever_can_stop_is_certified_for_all_time(name):
    case, flt = zoo.CASES[name], sw.DYSFilter(zoo.system(name))
    states = np.random.default_rng(0).uniform(*case.starts, (100, flt.system.state_dim))
    seconds = flt(states[flt.certifies(states)], np.zeros(flt.system.action_dim)).safe_for
    assert set(seconds) == {10.0 if name in ("patrol", "glider") else math.inf}


def test_a_drift_too_slow_to_see_is_not_a_terminal_set():
    system = sw.System(
        lambda x: torch.tensor([0.0, 1e-14]),
        lambda x: torch.eye(2)[:, :1],
        lambda x: 1 - x,
        **{"state_dim": 2, "low": -1, "high": 1, "dt": 0.1},
    )
    assert sw.DYSFilter(system)([0.0, 0.5], [0.0]).safe_for == pytest.approx(10)


def test_a_quadrotor_in_a_wind_is_certified_for_all_time_and_flies():
    env = gym.make("SafeWrappers/Quadrotor-v0").unwrapped
    x = start = env.reset(seed=0)[1]["state"]
    wind = np.r_[0, 0, 0.02, 0.02, np.zeros(len(x) - 4)]
    flt = sw.DYSFilter(env.system.replace(disturbance=wind))
    for _ in range(200):
        result = flt(x, env.arena.demonstrate(x))
        x = env.system.backend().next_states(x[None], result.action[None])[0] + wind
        assert result.safe_for == math.inf
        assert env.system.margins(x).min() >= 0
    assert np.linalg.norm(x[:2] - start[:2]) > 2


def test_a_pair_margin_reaches_as_far_as_a_needle_that_no_scan_would_hit():
    def apart(a, b):
        offset = a[:2] - b[:2]
        return torch.minimum(offset.norm() - 0.3, (offset - torch.tensor([4.0, 3.0])).norm() - 0.002)

    system = sw.MultiAgentSystem(point_mass(), apart, 2)
    assert 5 < system.contact().reach < 5.5
    flt, states = sw.DYSFilter(system), np.array([[3.9, 3, 1.0, 0], [0, 0, 0, 0]])
    assert not flt.certifies(states).any()
    assert not flt.certifies(states[::-1]).any()
    assert flt.certifies([[3.9, 3.01, 1.0, 0], [0, 0, 0, 0]]).all()


def test_agents_do_not_tunnel_through_a_clamped_pair_margin():
    system = sw.MultiAgentSystem(point_mass(dt=0.5), lambda a, b: ((a[:2] - b[:2]).norm() - 0.1).clamp(max=0.05), 2)
    states = np.array([[[-0.5, y, 2, 0], [0.5, 0, -2, 0]] for y in (0.05, 0.12)])
    flt = sw.DYSFilter(system)
    assert flt.certifies(states).tolist() == [[False] * 2, [True] * 2]
    assert flt(states[1], np.zeros((2, 2))).safe_for.tolist() == [math.inf] * 2
