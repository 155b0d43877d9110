import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from crowds import nearest, seek
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from swarms import CONTACT, apart, coast, on_a_grid, point_mass, point_masses
from test_project import by_daqp

import safe_wrappers as sw
from safe_wrappers import Status
from safe_wrappers._runtime.jit import kernel
from safe_wrappers._runtime.pointer_kernels import matrix, vector
from safe_wrappers.systems.neighbour_kernels import overlapping, search_size

seeds = st.integers(0, 2**32)
both_methods = pytest.mark.parametrize("method", [sw.DYSFilter, sw.ScaledFilter])


@kernel
def search(balls, memory, pairs):
    return overlapping(matrix(balls, 0, len(balls), 4), vector(memory, 0, len(memory)), vector(pairs, 0, len(pairs)))


@settings(max_examples=150)
@given(seeds, st.integers(1, 300), st.integers(1, 3), st.booleans())
def test_the_search_finds_each_overlap_once(seed, count, axes, outliers):
    random = np.random.default_rng(seed)
    balls = np.zeros((count, 4))
    balls[:, :axes] = random.normal(size=(count, axes)) * 10 ** random.uniform(-1, 2, axes) + random.normal() * 100
    balls[:, 3] = random.choice([0.5, 0.5, 0.1, random.exponential()], count)
    if outliers:
        balls[0, 0], balls[-1, 3] = 1e9, random.choice([50, np.inf])
    pairs = np.zeros(count * count + 2, int)
    found = search(balls, np.empty(search_size(count)), pairs)
    overlaps = np.linalg.norm(balls[:, None, :3] - balls[:, :3], axis=2) <= balls[:, None, 3] + balls[:, 3]
    assert sorted(np.sort(pairs[: 2 * found].reshape(-1, 2)).tolist()) == np.argwhere(np.triu(overlaps, 1)).tolist()


@pytest.mark.parametrize("squared", [False, True])
def test_the_answer_is_daqps_on_rows_for_all_pairs(squared):
    margin = (lambda a, b: ((a[:2] - b[:2]) ** 2).sum() - CONTACT**2) if squared else apart
    flt = sw.DYSFilter(sw.MultiAgentSystem(point_mass(), margin, 30), alpha=2.0, guard=False)
    i, j = np.triu_indices(30, 1)
    for seed in range(20):
        states, action = on_a_grid(30, 1.5, seed, 0.25), np.random.default_rng(seed).uniform(-1.5, 1.5, (30, 2))
        offset, velocity = np.split(states[i] - states[j], 2, axis=1)
        distance, closing, speed = np.linalg.norm(offset, axis=1), (offset * velocity).sum(1), (velocity**2).sum(1)
        if squared:
            normal, b = 2 * offset, 2 * speed + 8 * closing + 4 * (distance**2 - CONTACT**2)
        else:
            rate, normal = closing / distance, offset / distance[:, None]
            b = (speed - rate**2) / distance + 4 * rate + 4 * (distance - CONTACT)
        A = np.zeros((len(b), 30, 2))
        A[np.arange(len(b)), i], A[np.arange(len(b)), j] = -normal, normal
        result = flt(states, action)
        assert result.feasible.all()
        expected = by_daqp(action.ravel(), A.reshape(len(b), -1), b).reshape(30, 2)
        np.testing.assert_allclose(result.action, expected, atol=1e-7)
        np.testing.assert_array_equal(result.status == Status.UNCHANGED, np.isclose(expected, action).all(axis=1))


@both_methods
@pytest.mark.parametrize("guard", [False, True])
def test_no_row_that_can_bind_is_dropped_at_any_speed(method, guard):
    everyone = sw.MultiAgentSystem(point_mass(), apart, 60, position=[0, 1], reach=1e3)
    gains = {"alpha": 2.0} if method is sw.DYSFilter else {"gamma": 1.0}
    for speed in (0.0, 1.0, 5.0):
        states = on_a_grid(60, 2.0, 1, speed)
        rows, b = method(point_masses(60), guard=guard, **gains).rows(states)
        all_rows, _ = method(everyone, guard=False, **gains).rows(states)
        pairs, all_pairs = ({frozenset(row) for row in each.columns.tolist()} for each in (rows, all_rows))
        assert pairs >= all_pairs != set()
        assert guard or pairs == all_pairs
        assert b.shape == rows.values.shape[:1]


@both_methods
def test_a_fast_agent_minds_a_far_one_that_is_not_among_its_nearest(method):
    escort = [[-0.5 * (1 + k // 2), 0.5 * (-1) ** k, 6, 0] for k in range(10)]
    states, flt, least = np.array([[0, 0, 6, 0], [25, 0, 0, 0], *escort], float), method(point_masses(12)), np.inf
    for _ in range(120):
        wishes = np.where(np.arange(12)[:, None] == 1, 0.0, np.clip(seek(states, states[1, :2], 20.0), -1, 1))
        states, distances = coast(states, flt(states, wishes).action)
        least = min(least, distances.min())
    assert CONTACT <= least < 1.5 * CONTACT


def unicycle_gain(x):
    return torch.tensor([[0.0, 0], [0, 0], [0, 1], [1, 0]])


KINDS = {  # f, g, the same in NumPy, state entries, position entries, dt
    "first order at a large step": (
        lambda x: torch.zeros(2), lambda x: torch.eye(2), lambda x, u: u, 2, 2, 0.7),
    "unicycle": (
        lambda x: torch.stack([x[3] * x[2].cos(), x[3] * x[2].sin(), 0 * x[0], 0 * x[0]]), unicycle_gain,
        lambda x, u: np.column_stack([x[:, 3] * np.cos(x[:, 2]), x[:, 3] * np.sin(x[:, 2]), u[:, ::-1]]), 4, 2, 0.1),
    "three axes, with gravity and drag": (
        lambda x: torch.cat([x[3:], torch.tensor([0, 0, -0.5]) - 0.1 * x[3:]]),
        lambda x: torch.cat([torch.zeros(3, 3), torch.eye(3)]),
        lambda x, u: np.hstack([x[:, 3:], u - [0, 0, 0.5] - 0.1 * x[:, 3:]]), 6, 3, 0.2),
    "third order on a line": (
        lambda x: torch.cat([x[1:], torch.zeros(1)]), lambda x: torch.tensor([[0.0], [0], [1]]),
        lambda x, u: np.hstack([x[:, 1:], u]), 3, 1, 0.1),
}  # fmt: skip


@both_methods
@pytest.mark.parametrize("kind", KINDS)
def test_a_users_agents_never_touch(method, kind):
    f, g, ode, n, axes, dt = KINDS[kind]
    agent = sw.System(f, g, lambda x: 4 - x[:axes].abs(), state_dim=n, low=-1, high=1, dt=dt)
    flt = method(sw.MultiAgentSystem(agent, lambda a, b: ((a[:axes] - b[:axes]) ** 2).sum() - CONTACT**2, 12))
    random, states, least, travelled = np.random.default_rng(0), np.zeros((12, n)), np.inf, 0.0
    states[:, :axes] = 0.5 * random.normal(size=(12, axes))
    states[:, 0] = np.linspace(-3, 3, 12)
    assert flt.certifies(states).all()
    for step in range(200):
        if step % 25 == 0:
            held = random.choice([-1.0, 1.0], flt.system.action_shape).astype(np.float32)
        u = flt(states, held).action.astype(float)
        times = np.linspace(0, dt, 12)
        solved = solve_ivp(
            lambda _, x, u=u: ode(x.reshape(12, n), u).ravel(),
            (0, dt),
            states.ravel(),
            t_eval=times,
            rtol=1e-10,
            atol=1e-12,
        )
        path = solved.y.T.reshape(-1, 12, n)
        least, travelled = (
            min(least, nearest(path[..., :axes]).min()),
            travelled + abs(path[-1] - states)[:, :axes].mean(),
        )
        states = path[-1].astype(np.float32)
        assert abs(path[..., :axes]).max() <= 4
    assert CONTACT <= least < 3 * CONTACT
    assert travelled > 1


@pytest.mark.parametrize("options", [{}, {"position": [0, 1], "reach": 1.0}])
def test_each_agent_may_have_its_own_radius(options):
    system = sw.MultiAgentSystem(point_mass(extra=1), lambda a, b: (a[:2] - b[:2]).norm() - a[4] - b[4], 9, **options)
    flt, radii, least = sw.DYSFilter(system), np.linspace(0.1, 0.5, 9), np.inf
    states = np.column_stack([on_a_grid(9, 0.4) * 4, radii])
    for _ in range(100):
        states, _ = coast(states, flt(states, seek(states, 0.0)).action)
        gaps = np.linalg.norm(states[:, None, :2] - states[:, :2], axis=2) - radii[:, None] - radii
        least = min(least, gaps[np.triu_indices(9, 1)].min())
    assert 0 <= least < 0.2


def test_a_margin_that_depends_on_the_order_holds_both_ways():
    shifted = sw.MultiAgentSystem(point_mass(), lambda a, b: (a[:2] - b[:2] - torch.tensor([1.0, 0])).norm() - 0.3, 2)
    flt, states = sw.DYSFilter(shifted), np.array([[1.1, 0, 0, 0], [0, 0, 0, 0]])
    assert not flt.certifies(states).any()
    assert not flt.certifies(states[::-1]).any()
    assert flt.certifies(2 * states).all()


def test_the_reach_follows_a_tensor_in_the_margin():
    size = torch.tensor(0.3)
    flt = sw.DYSFilter(sw.MultiAgentSystem(point_mass(), lambda a, b: (a[:2] - b[:2]).norm() - size, 2))
    states = np.array([[0, 0, 1.0, 0], [3.2, 0, 0, 0]])
    assert flt.certifies(states).all()
    size.fill_(3.0)
    assert not flt.certifies(states).any()


def test_a_margin_that_cannot_be_compiled_gives_the_same_answers():
    def branching(a, b):
        return apart(a, b) if a[0] > -1e300 else apart(b, a)

    with pytest.warns(sw.SlowModelWarning):
        slow = sw.DYSFilter(sw.MultiAgentSystem(point_mass(), branching, 3, position=[0, 1], reach=0.32))
    fast = sw.DYSFilter(sw.MultiAgentSystem(point_mass(), apart, 3, position=[0, 1], reach=0.32))
    states, action = np.array([[0, 0, 0.3, 0], [0.42, 0.02, -0.1, 0], [5, 5, 0, 0]]), np.ones((3, 2))
    np.testing.assert_allclose(slow(states, action).action, fast(states, action).action, atol=1e-9)


@both_methods
@pytest.mark.parametrize("count", [2, 3, 4, 8, 20])
def test_symmetric_swaps_finish_where_the_bare_projection_may_stall(method, count):
    ring = 2.5 * np.exp(2j * np.pi * np.arange(count) / count).round(12)
    start = np.column_stack([ring.real, ring.imag, np.zeros((count, 2))])

    def play(flt):
        states = start
        for _ in range(250):
            result = flt(states, np.clip(seek(states, -start[:, :2]), -1, 1))
            states, distances = coast(states, result.action)
            assert distances.min() >= CONTACT
        return np.linalg.norm(states + start, axis=1) < 0.1, result.stalled

    arrived, stalled = play(method(point_masses(count)))
    assert arrived.all()
    assert not stalled.any()
    if count == 2:
        arrived, stalled = play(method(point_masses(count), sidestep=0))
        assert not arrived.any()
        assert stalled.all()


@both_methods
@pytest.mark.parametrize("swarm", [False, True])
def test_a_robot_square_in_front_of_a_disc_gets_round_it_or_is_reported(method, swarm):
    agent = point_mass(h0=lambda x: x[:2].norm() - 0.5)
    system = sw.MultiAgentSystem(agent, apart, 1) if swarm else agent
    for sidestep, arrives in ((None if swarm else 1.5, True), (0 if swarm else None, False)):
        flt, states = method(system, sidestep=sidestep), np.array([[-2.0, 0, 0, 0]])
        for _ in range(200):
            result = flt(states, seek(states, np.array([2.0, 0])))
            states = np.hstack(
                [states[:, :2] + 0.1 * states[:, 2:] + 0.005 * result.action, states[:, 2:] + 0.1 * result.action]
            )
            assert np.linalg.norm(states[0, :2]) >= 0.5
        assert (states[0, 0] > 1.9, result.stalled[0]) == (arrives, not arrives)


@both_methods
@pytest.mark.parametrize("offset", [0.0, 0.1])
def test_agents_that_start_in_contact_part_while_the_rest_stay_clear(method, offset):
    states = on_a_grid(25, 0.8)
    states[[11, 13], :2] = states[12, :2] + [[offset, 0], [0, offset]]
    flt, piled = method(point_masses(25)), np.isin(np.arange(25), [11, 12, 13])
    np.testing.assert_array_equal(flt.certifies(states), ~piled)
    with pytest.warns(sw.UnsafeStateWarning):
        np.testing.assert_array_equal(flt(states, np.zeros((25, 2))).status == Status.UNSAFE, piled)
    for _ in range(60):
        result = flt(states, seek(states, states[12, :2], 0.3))
        states, distances = coast(states, result.action)
        assert result.certified[~piled].all()
        assert distances[~piled].min() >= CONTACT
    assert result.certified.all()
    assert distances.min() >= CONTACT


def test_a_doomed_pair_brakes_and_an_agent_past_a_wall_comes_back():
    flt = sw.DYSFilter(sw.MultiAgentSystem(point_mass(h0=lambda x: 5 - x[1]), apart, 5))
    states = np.array([[0, 0, 3, 0], [2, 0, -3, 0], [9, 5.5, 0, 0], [20, 4, 0, 4], [-9, 0, 0, 0]], float)
    with pytest.warns(sw.UnsafeStateWarning):
        result = flt(states, np.full((5, 2), 0.5))
    assert result.status.tolist() == [Status.UNSAFE] * 4 + [Status.UNCHANGED]
    np.testing.assert_allclose(result.action[:4], [[-1, 0], [1, 0], [0, -1], [0, -1]], atol=0.16)


@both_methods
def test_gradients_match_finite_differences_and_the_compiled_answer(method):
    system = sw.MultiAgentSystem(point_mass(h0=lambda x: x[:2] + 0.9), apart, 9)
    gain = torch.tensor(2.0 if method is sw.DYSFilter else 0.8, dtype=torch.float64, requires_grad=True)
    flt = method(system, **{"alpha" if method is sw.DYSFilter else "gamma": gain})
    states = torch.tensor(np.array([on_a_grid(9, 0.45, seed, 0.03) for seed in (1, 2)]), requires_grad=True)
    actions = torch.tensor(np.random.default_rng(0).uniform(-0.8, 0.8, (2, 9, 2)), requires_grad=True)
    result = flt(states, actions)
    assert result.status.max() == Status.CORRECTED
    torch.testing.assert_close(flt.project(states, actions), result.action)
    assert torch.autograd.gradcheck(lambda x, u, _: flt(x, u).action, (states, actions, gain), atol=1e-5)


def test_the_projection_is_the_same_with_and_without_a_gradient():
    flt, random = sw.DYSFilter(sw.MultiAgentSystem(point_mass(), apart, 3)), np.random.default_rng(0)
    states, actions = (
        np.array([[0, 0, 0.5, 0], [0.6, 0, -0.5, 0], [0, 2, 0, 0]]),
        torch.tensor(random.uniform(-1, 1, (3, 2))),
    )
    plain = flt.project(states, actions)
    assert torch.equal(plain, flt.project(states, actions.clone().requires_grad_()))
    assert torch.equal(plain[2], actions[2])
    assert plain[0, 0] < 0 < plain[1, 0]


def test_an_agent_in_contact_has_no_say_in_its_neighbours_actions():
    flt = sw.DYSFilter(sw.MultiAgentSystem(point_mass(), lambda a, b: (a[:2] - b[:2]).norm() - 0.3, 3))
    states = np.array([[0, 0, 0, 0], [0.29, 0, 0, 0], [0.75, 0.05, -0.2, 0]])
    actions = torch.tensor([[0.1, 0.2], [0.1, 0.1], [-0.6, 0.1]], dtype=torch.float64, requires_grad=True)
    with pytest.warns(sw.UnsafeStateWarning, match="For agent 0"):
        assert flt(states, actions).status.tolist() == [Status.UNSAFE, Status.UNSAFE, Status.CORRECTED]
    assert torch.autograd.gradcheck(lambda u: flt(states, u).action[2], actions)


def test_a_batch_a_copy_and_the_plain_iteration_give_the_same_answers():
    flt = sw.DYSFilter(point_masses(16))
    states = np.array([on_a_grid(16, spacing, 3, 0.05) for spacing in (0.6, 9.0, 0.9, 0.7)]).reshape(2, 2, 16, 4)
    actions = np.random.default_rng(0).uniform(-1, 1, (2, 2, 16, 2))
    together = flt(states, actions)
    assert together.status.shape == together.stalled.shape == (2, 2, 16)
    others = pickle.loads(pickle.dumps(flt)), copy.deepcopy(flt), flt.with_agents(3).with_agents(16)
    for index, other in zip(itertools.product((0, 1), repeat=2), (flt, *others), strict=True):
        np.testing.assert_allclose(other(states[index], actions[index]).action, together.action[index], atol=1e-9)
    plain = sw.DYSFilter(flt.system, solver=sw.DYS(exact_finish=False, max_iterations=5000))(states, actions)
    np.testing.assert_allclose(plain.action, together.action, atol=1e-6)
    assert flt(states[:0], actions[:0]).action.shape == (0, 2, 16, 2)


def test_bad_input_is_refused():
    agent, flt = point_mass(extra=1), sw.DYSFilter(point_masses(3))

    def sized(a, b):
        return (a[:2] - b[:2]).norm() - a[4] - b[4]

    for arguments, options, message in [
        ((apart, 10**6), {}, "from 1 to 65,536"),
        ((apart, 2.5), {}, "whole number"),
        ((lambda a: a[0], 2), {}, "two agents' states"),
        ((sized, 200), {}, "19,900 pairs"),
        ((apart, 2), {"reach": 1.0}, "go together"),
        ((apart, 2), {"position": [0, 9], "reach": 1.0}, "indices from 0 to 4"),
        ((apart, 2), {"position": [0, 1], "reach": 0.1}, "negative at 0.29"),
    ]:
        with pytest.raises(ValueError, match=message):
            sw.MultiAgentSystem(agent, *arguments, **options)
    short = sw.DYSFilter(sw.MultiAgentSystem(agent, sized, 2, position=[0, 1], reach=0.3))
    with pytest.raises(ValueError, match="larger reach"):
        short([[0, 0, 0, 0, 0.3], [0.35, 0, 0, 0, 0.3]], np.zeros((2, 2)))
    with pytest.raises(ValueError, match="no margin"):
        sw.DYSFilter(agent)
    with pytest.raises(ValueError, match="for each of 3 agents"):
        flt(np.zeros((4, 4)), np.zeros((4, 2)))
    with pytest.raises(ValueError, match="state is NaN"):
        flt(np.full((3, 4), np.nan), np.zeros((3, 2)))
    with pytest.raises(ValueError, match="action is NaN"):
        flt(on_a_grid(3, 1.0), np.full((3, 2), np.nan))


@both_methods
def test_agents_with_no_action_bounds_rush_at_each_other_in_vain(method):
    flt, states, least = method(sw.MultiAgentSystem(point_mass(low=None, high=None), apart, 30)), on_a_grid(30, 2.0), 9
    for _ in range(100):
        states, distances = coast(states, flt(states, 4 * seek(states, 0.0, speed=30.0)).action)
        least = min(least, distances.min())
    assert CONTACT <= least < 1.2 * CONTACT


@pytest.mark.parametrize("options", [{}, {"position": [0, 1], "reach": 1.0}])
def test_the_answer_does_not_depend_on_what_its_scratch_memory_held(options, monkeypatch):
    system = sw.MultiAgentSystem(point_mass(extra=1), lambda a, b: (a[:2] - b[:2]).norm() - a[4] - b[4], 9, **options)
    flt, states = sw.DYSFilter(system), np.column_stack([on_a_grid(9, 0.5, speed=0.1), np.full(9, 0.12)])
    expected = flt(states, -states[:, :2])
    monkeypatch.setattr(np, "empty", lambda shape, dtype=float: np.full(shape, np.nan if dtype is float else -1, dtype))
    result = flt(states, -states[:, :2])
    np.testing.assert_array_equal(result.action, expected.action)
    np.testing.assert_array_equal(result.status, expected.status)
