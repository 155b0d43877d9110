import numpy as np
import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st
from toys import double_integrator, integrator, wall_filter

import safe_wrappers as sw
from safe_wrappers import Status

both_methods = pytest.mark.parametrize("method", [sw.DYSFilter, sw.ScaledFilter])


def test_a_first_order_row_stops_short_of_a_thin_disc():
    system = integrator(lambda x: x.norm() - 0.05, n=2, dt=0.5)
    assert sw.DYSFilter(system, alpha=2, guard=False)([-0.2, 0], [1, 0]).action == pytest.approx([0.3, 0])
    with pytest.raises(ValueError, match="at most 1/dt"):
        sw.DYSFilter(system, alpha=10)


@pytest.mark.parametrize(("alpha", "expected"), [(2, -0.4), ((1, 3), 3 * 0.5 - 4 * 0.6)])
def test_a_second_order_row_chains_its_gains(alpha, expected):
    result = sw.DYSFilter(double_integrator(lambda x: 1 - x[0]), alpha=alpha, guard=False)([0.5, 0.6], [1])
    assert result.action == pytest.approx([expected])
    assert (result.status, result.feasible, result.certified) == (Status.CORRECTED, True, False)


@given(st.integers(0, 2**32))
def test_the_scaled_row_is_the_reciprocal_barriers_rate_by_finite_differences(seed):
    case, random = zoo.CASES["car"], np.random.default_rng(seed)
    flt = sw.ScaledFilter(zoo.system("car"), gamma=0.7, delta=-0.4, kappa=0.02, guard=False)
    x, u = random.uniform([8, 8, -3, 0], [20, 20, 3, 10]), random.normal(size=2)

    def margins(x):
        return np.array([30 - np.hypot(*x[:2]), x[:2] @ x[:2] - 100, 12 - x[3]])

    def rate(function, x, u):
        step = 1e-4 * np.array(case.ode(x, u))
        return (function(x + step) - function(x - step)) / 2e-4

    def barrier(x):
        return (1 - 0.4 * np.tanh(0.02 * rate(margins, x, np.zeros(2)))) / margins(x)

    A, b = flt.rows(x)
    expected = (rate(barrier, x, u) - 0.7 * barrier(x)) * margins(x) ** 2
    np.testing.assert_allclose(A @ u - b, expected, rtol=1e-4, atol=1e-4)


def test_the_plain_reciprocal_has_no_authority_over_a_second_order_margin():
    system = double_integrator(lambda x: 1 - x[0])
    assert sw.ScaledFilter(system, delta=0).rows([0.5, 0.0])[0] == 0
    assert sw.ScaledFilter(system).rows([0.5, 0.0])[0] > 0


@both_methods
@pytest.mark.parametrize("unit", [0.01, 1, 1000])
def test_default_gains_do_not_depend_on_the_margins_units(method, unit):
    states = np.random.default_rng(0).uniform([-3, -1], [0, 1], (50, 2))
    plain, scaled = (method(double_integrator(lambda x, c=c: c * (1 - x[0]))) for c in (1, unit))
    np.testing.assert_allclose(scaled(states, [1.0]).action, plain(states, [1.0]).action, atol=1e-9)


@both_methods
@pytest.mark.parametrize("dt", [0.02, 0.1, 0.5])
def test_a_harmless_action_comes_back_unchanged(method, dt):
    flt = method(double_integrator(lambda x: x[:2] @ x[:2] - 1, n=2, dt=dt))
    action = np.array([-0.9, 0.3], np.float32)
    result = flt(np.array([30.0, 0, -0.5, 0]), action)
    assert (result.status, result.certified, result.feasible) == (Status.UNCHANGED, True, True)
    assert result.action.dtype == np.float32
    assert result.action.tolist() == action.tolist()


@both_methods
@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.filterwarnings("ignore::safe_wrappers.UnsafeStateWarning")
def test_rows_push_outwards_from_inside_an_obstacle(method, guard):
    flt = method(double_integrator(lambda x: 1 - x[0]), guard=guard)
    assert flt([1.2, 0.0], [1.0]).action < 0


@both_methods
@pytest.mark.parametrize("distance", [torch.linalg.vector_norm, lambda p: (p**2).sum().sqrt(), lambda p: p @ p])
def test_an_obstacles_centre_gives_a_finite_action_and_gradient(method, distance):
    flt = method(double_integrator(lambda x: distance(x[:2]) - 0.5, n=2))
    state, action = torch.zeros(4, requires_grad=True), torch.zeros(2, requires_grad=True)
    with pytest.warns(sw.UnsafeStateWarning):
        result = flt(state, action)
    assert result.status == Status.UNSAFE
    assert result.action.norm() >= 1
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(result.action.sum(), (state, action)))


@both_methods
@pytest.mark.filterwarnings("ignore::safe_wrappers.UnsafeStateWarning")
def test_one_state_a_batch_and_tensors_agree(method):
    flt, random = method(zoo.system("car")), np.random.default_rng(0)
    states, actions = random.uniform(*zoo.CASES["car"].starts, (5, 30, 4)), random.uniform(-3, 3, (5, 30, 2))
    batch, tensors = flt(states, actions), flt(torch.tensor(states, requires_grad=True), torch.tensor(actions))
    assert len(np.unique(batch.status)) >= 4
    for name in ("action", "status", "certified", "feasible"):
        singly = [
            [getattr(flt(x, u), name) for x, u in zip(*pair, strict=True)] for pair in zip(states, actions, strict=True)
        ]
        np.testing.assert_allclose(getattr(batch, name), singly, atol=1e-9)  # vector registers round differently
        np.testing.assert_array_equal(getattr(tensors, name).detach(), getattr(batch, name))
    assert flt(np.zeros((0, 4)), np.zeros((0, 2))).action.shape == (0, 2)


@both_methods
def test_gradients_reach_the_action_the_state_and_the_model(method):
    radius, push = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (0.5, [0.1, 0.0]))
    system = sw.System(
        lambda x: torch.cat([x[2:], push - 0.2 * x[2:]]),
        lambda x: zoo.PLANAR,
        lambda x: x[:2].norm() - radius,
        **{"state_dim": 4, "low": -5, "high": lambda x: 1 + 0.1 * x[:2].abs(), "dt": 0.1},
    )
    flt = method(system)
    state = torch.tensor([[-0.8, 0.1, 0.5, 0.1], [3, 3, 0, 0]], dtype=torch.float64, requires_grad=True)
    action = torch.tensor([[0.9, 0.1], [2, 0.3]], dtype=torch.float64, requires_grad=True)
    assert flt(state, action).status.tolist() == [Status.CORRECTED] * 2
    assert torch.autograd.gradcheck(lambda x, u, *_: flt(x, u).action, (state, action, radius, push))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_gradients_reach_a_networks_weights_as_they_do_in_torch(dtype):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1)).to(dtype)
    flt, x = sw.DYSFilter(integrator(network, n=2), alpha=1, guard=False), torch.tensor([0.3, -0.2], dtype=dtype)
    for _ in range(2):
        found = torch.autograd.grad(flt.rows(x)[1], list(network.parameters()))
        torch.testing.assert_close(found, torch.autograd.grad(network(x), list(network.parameters())))
        torch.nn.utils.vector_to_parameters(torch.randn(13, dtype=dtype), network.parameters())


def test_the_gradient_through_the_guard_is_scaled_by_the_blend():
    flt = sw.DYSFilter(double_integrator(lambda x: 1 - x[0]), alpha=10)
    action = torch.tensor([0.9], dtype=torch.float64, requires_grad=True)
    result = flt([-1.25, 2.0], action)
    assert result.status == Status.BACKUP
    share = (result.action.item() + 1) / (0.9 + 1)
    assert 0.1 < share < 0.9
    assert torch.autograd.grad(result.action, action)[0].item() == pytest.approx(share)


def test_float32_rounding_keeps_an_action_inside_its_bounds():
    flt = sw.DYSFilter(integrator(lambda x: 100 - x, low=-0.1, high=0.3))
    actions = flt(np.zeros(1), np.array([[5], [-5]], np.float32)).action.astype(float)
    assert 0.3 - 1e-7 < actions[0] <= 0.3
    assert -0.1 <= actions[1] < -0.1 + 1e-7


@pytest.mark.parametrize(
    ("state", "action", "message"),
    [
        (np.array([np.nan]), np.zeros(1), "state is NaN"),
        (np.zeros(1), np.array([np.inf]), "action is NaN or infinite"),
        (np.zeros((3, 1)), np.array([[0], [np.nan], [0]]), "in sample 1"),
        (torch.zeros(1), torch.tensor([torch.nan], requires_grad=True), "action is NaN"),
        (np.zeros(1), np.zeros(1, np.float16), "half precision"),
        (np.zeros(1), torch.zeros(1).bfloat16(), "half precision"),
        (np.zeros(2), np.zeros(1), "state has 1 entries"),
        (np.zeros(1), 0.5, "action has 1 entries"),
        (np.zeros((3, 1)), np.zeros((2, 1)), "one action per state"),
    ],
)
def test_bad_input_is_named(state, action, message):
    with pytest.raises(ValueError, match=message):
        wall_filter()(state, action)


def test_bounds_that_cross_are_refused():
    flt = sw.DYSFilter(integrator(lambda x: 9 - x, low=0, high=lambda x: x))
    with pytest.raises(ValueError, match=r"low\(state\) and high\(state\)"):
        flt([-1.0], [0.0])


@pytest.mark.parametrize(
    ("method", "gains", "message"),
    [
        (sw.ScaledFilter, {"delta": 0.5}, "negative on approach"),
        (sw.ScaledFilter, {"delta": -1}, "delta must be"),
        (sw.ScaledFilter, {"kappa": 0}, "kappa must be"),
        (sw.ScaledFilter, {"gamma": 11}, "gamma must be"),
        (sw.DYSFilter, {"alpha": -1}, "alpha must be"),
        (sw.DYSFilter, {"alpha": (1, 2)}, "1 link"),
    ],
)
def test_gains_out_of_range_are_refused(method, gains, message):
    with pytest.raises(ValueError, match=message):
        method(wall_filter().system, **gains)
