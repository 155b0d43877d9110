import daqp
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import safe_wrappers as sw
from safe_wrappers import Status

INF = np.inf


def at_least(u0, a, b, box=1.0):
    """Rows written as a·u ≥ b."""
    return sw.project(u0, -torch.as_tensor(a).double(), -torch.as_tensor(b).double(), low=-box, high=box)


def double(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    ("u0", "a", "b", "expected", "status"),
    [
        pytest.param([-1, 0.3], [[0, 0], [1, 0]], [0, 0.5], [0.5, 0.3], Status.CORRECTED, id="zero row first"),
        pytest.param([-1, 0.3], [[1, 0], [0, 0]], [0.5, 0], [0.5, 0.3], Status.CORRECTED, id="zero row last"),
        pytest.param([0, 0], [[1, 0.1]], [1.05], [1, 0.5], Status.CORRECTED, id="bounds inside the QP"),
        pytest.param([1, -0.5], [[1, 0]], [-4], [1, -0.5], Status.UNCHANGED, id="slack row"),
        pytest.param([0, 0], [[1, 1]] * 3 + [[2, 2]], [1, 1, 1, 2], [0.5, 0.5], Status.CORRECTED, id="repeats"),
        pytest.param([0, 0], [[1, 1], [0, 0]], [1, 1], [0.5, 0.5], Status.RELAXED, id="impossible zero row"),
        pytest.param([0, 2], [[1, 0], [0, 1]], [0.5, -INF], [0.5, 1], Status.CORRECTED, id="infinite offset"),
        pytest.param([0, 2], np.zeros((0, 2)), [], [0, 1], Status.CORRECTED, id="no rows"),
        pytest.param([0.9, 0.2], [[1, 0], [-1, 0]], [0.5, 0.5], [0, 0.2], Status.RELAXED, id="opposed rows"),
        pytest.param([1, 0.2], [[-1e-30, 0]], [1e5], [-1, 0.2], Status.RELAXED, id="row far out of reach"),
    ],
)
def test_cases_worked_on_paper(u0, a, b, expected, status):
    inputs = double(u0), double(a), double(b)
    result = at_least(*inputs)
    assert result.action.tolist() == pytest.approx(expected, abs=1e-9)
    assert (result.status, result.feasible) == (status, status != Status.RELAXED)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(result.action.sum(), inputs))


@pytest.mark.parametrize(
    ("u0", "a", "b", "to_action", "to_b"),
    [
        ([0, 0.3], [[0, 0], [1, 0]], [-1, 0.5], [[0, 0], [0, 1]], [[0, 1], [0, 0]]),
        ([0, 0], [[1, 2]], [1], [[0.8, -0.4], [-0.4, 0.2]], [[0.2], [0.4]]),
        ([0, 0], [[1, 1]] * 3 + [[2, 2]], [1, 1, 1, 2], [[0.5, -0.5], [-0.5, 0.5]], None),
    ],
)
def test_jacobians_worked_on_paper(u0, a, b, to_action, to_b):
    found = torch.autograd.functional.jacobian(lambda u, b: at_least(u, a, b).action, (double(u0), double(b)))
    np.testing.assert_allclose(found[0], to_action, atol=1e-12)
    if to_b:
        np.testing.assert_allclose(found[1], to_b, atol=1e-12)


def test_an_infeasible_sample_leaves_its_neighbours_alone():
    u0, b = double(np.zeros((3, 2))), double([[0.5], [2], [-0.5]])
    result = at_least(u0, [[1, 0]], b)
    np.testing.assert_allclose(result.action.detach(), [[0.5, 0], [1, 0], [0, 0]], atol=1e-9)
    assert result.status.tolist() == [Status.CORRECTED, Status.RELAXED, Status.UNCHANGED]
    result.action.sum().backward()
    np.testing.assert_allclose(u0.grad[::2], [[0, 1], [1, 1]], atol=1e-12)
    np.testing.assert_allclose(b.grad[::2], [[1], [0]], atol=1e-12)


def awkward_problem(seed, feasible):
    """Unit rows with repeats, opposites and near twins; many pass through one point."""
    random = np.random.default_rng(seed)
    m, k = random.integers(1, 9), random.integers(1, 31)
    A = random.normal(size=(k, m))
    for i, draw in enumerate(random.random(k)):
        twin = A[random.integers(k)] * random.choice([1, -1])
        A[i] = twin if draw < 0.1 else twin + 1e-4 * A[i] if draw < 0.2 else np.eye(m)[i % m] if draw < 0.3 else A[i]
    A /= np.linalg.norm(A, axis=1, keepdims=True)
    b = A @ random.uniform(-1, 1, m) + random.exponential(size=k) * (random.random(k) < 0.7)
    b -= 0 if feasible else random.exponential(size=k)
    return random.normal(size=m) * 10.0 ** random.integers(0, 3), A, b, 10.0 ** random.integers(-9, 21, k)


def as_rows(A, sparse):
    return sw.SparseRows(A, np.arange(A.shape[1])) if sparse else A


def by_daqp(u0, A, b, weights=1.0):
    m = len(u0)
    upper, lower = np.r_[np.ones(m), b], np.r_[-np.ones(m), np.full(len(b), -1e30)]
    answer, _, flag, _ = daqp.solve(weights * np.eye(m), -weights * u0, A, upper, lower, primal_tol=1e-11)
    assume(flag == 1)  # DAQP takes a few of these for infeasible
    return answer


@settings(max_examples=800)
@given(st.integers(0, 2**32), st.booleans())
def test_agrees_with_daqp_at_any_row_scale(seed, sparse):
    u0, A, b, scale = awkward_problem(seed, feasible=True)
    result = sw.project(u0, as_rows(A * scale[:, None], sparse), b * scale, low=-1, high=1)
    assert result.feasible
    assert (A @ result.action - b).max() < 1e-9
    np.testing.assert_allclose(result.action, by_daqp(u0, A, b), atol=1e-8)


@settings(max_examples=400)
@given(st.integers(0, 2**32), st.booleans())
def test_the_worst_violation_is_the_least_that_a_linear_program_finds(seed, sparse):
    u0, A, b, scale = awkward_problem(seed, feasible=False)
    result = sw.project(u0, as_rows(A * scale[:, None], sparse), b * scale, low=-1, high=1)
    m = len(u0)
    least = linprog(np.eye(m + 1)[m], np.c_[A, -np.ones(len(b))], b, bounds=[(-1, 1)] * m + [(0, None)]).fun
    assert max((A @ result.action - b).max(), 0) == pytest.approx(least, abs=1e-6)
    assert (result.status == Status.RELAXED) == (least > 1e-9)
    assert np.abs(result.action).max() <= 1


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_gradients_match_finite_differences(seed):
    random = np.random.default_rng(seed)
    shapes = 2 * random.normal(size=(3, 4)), random.normal(size=(3, 3, 4)), random.random((3, 3))
    inputs = [double(value) for value in (*shapes, -random.random(4), random.random((3, 4)))]
    assert torch.autograd.gradcheck(lambda u, A, b, low, high: sw.project(u, A, b, low=low, high=high).action, inputs)


def test_the_answer_follows_the_input_and_leaves_it_alone():
    action = np.zeros((2, 3, 2), np.float32)
    result = sw.project(action, [[-1, -2]], [-1])
    assert (result.action.dtype, result.status.shape) == (np.float32, (2, 3))
    np.testing.assert_allclose(result.action, np.broadcast_to([0.2, 0.4], (2, 3, 2)), atol=1e-7)
    assert not action.any()
    assert sw.project(torch.zeros(2), [[-1, -2]], [-1]).action.dtype == torch.float32
    assert sw.project(np.zeros((0, 2)), [[-1, -2]], [-1]).action.shape == (0, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": np.where(np.arange(256)[:, None] == 17, np.nan, np.zeros(2))}, "action is NaN.* sample 17"),
        ({"A": [[np.nan, 0]]}, "A is NaN"),
        ({"b": [np.nan]}, "b is NaN"),
        ({"b": [1, 2]}, "shapes do not fit"),
        ({"action": [0, 0, 0]}, "shapes do not fit"),
        ({"low": 1, "high": 0}, "between low and high"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        sw.project(**{"action": [0, 0], "A": [[-1, -2]], "b": [-1]} | changes)
