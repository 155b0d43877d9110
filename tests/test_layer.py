"""Sparse rows, weights, the plain iteration, the gradient modes and learnable gains."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import isotonic_regression
from scipy.spatial import cKDTree
from stable_baselines3 import PPO
from test_project import awkward_problem, by_daqp, double
from toys import Line, double_integrator, wall_filter

import safe_wrappers as sw
from safe_wrappers import Status
from safe_wrappers.sb3 import SafePolicy

seeds = st.integers(0, 2**32)
BOX = {"low": -1, "high": 1}
PLAIN = sw.DYS(exact_finish=False, max_iterations=5000)


def sparse_problem(seed, m=12, k=14, width=3):
    """Feasible, with zero padding and repeated columns. Returns the action, both forms of A, and b."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(k, width)) * (random.random((k, width)) < 0.9)
    columns, A = random.integers(0, m, (k, width)), np.zeros((k, m))
    np.add.at(A, (np.arange(k)[:, None], columns), values)
    b = A @ random.uniform(-0.8, 0.8, m) + random.uniform(0.01, 0.5, k)
    return random.normal(size=m), sw.SparseRows(values, columns), A, b


def gradients(action, A, b, **options):
    sparse = isinstance(A, sw.SparseRows)
    inputs = [double(value) for value in (action, A.values if sparse else A, b, -np.ones(len(action)), 1.0)]
    rows = sw.SparseRows(inputs[1], A.columns) if sparse else inputs[1]
    answer = sw.project(inputs[0], rows, inputs[2], low=inputs[3], high=inputs[4], **options).action
    incoming = torch.linspace(-1, 2, len(action)).double().sin()
    return torch.autograd.grad(answer, inputs, incoming, materialize_grads=True)


@settings(max_examples=200)
@given(seeds, st.integers(2, 60), st.integers(1, 60))
def test_sparse_rows_and_their_dense_form_agree_with_daqp(seed, m, k):
    action, rows, A, b = sparse_problem(seed, m, k)
    expected = by_daqp(action, A, b)
    for form in (rows, A):
        result = sw.project(action, form, b, **BOX)
        np.testing.assert_allclose(result.action, expected, atol=1e-8)
        assert result.feasible
        assert result.residual < 1e-10


@settings(max_examples=10)
@given(seeds)
def test_gradients_through_sparse_rows_weights_and_shared_arguments(seed):
    action, rows, _, b = sparse_problem(seed, m=6, k=5)
    weights = np.random.default_rng(seed).uniform(0.2, 5, 6)

    def layer(action, values, b, high, weights):
        A = sw.SparseRows(values, rows.columns)
        return sw.project(action, A, b, low=-np.inf, high=high, weights=weights).action

    inputs = [double(value) for value in (np.stack([action, -action]), rows.values, b, 0.9, weights)]
    assert torch.autograd.gradcheck(layer, inputs)


@given(seeds)
def test_weights_agree_with_daqp(seed):
    action, rows, A, b = sparse_problem(seed)
    weights = 10 ** np.random.default_rng(seed).uniform(-2, 2, 12)
    expected = by_daqp(action, A, b, weights)
    for form in (rows, A):
        np.testing.assert_allclose(sw.project(action, form, b, weights=weights, **BOX).action, expected, atol=1e-8)
    untouched = sw.project(action, A, b + 100, weights=weights)
    assert (untouched.status, untouched.action.tolist()) == (Status.UNCHANGED, action.tolist())


def test_a_conflict_leaves_other_groups_exact():
    rows = sw.SparseRows([[1.0], [-1.0], [1.0], [0.0]], [[0], [0], [1], [2]])
    result = sw.project([0.9, 0.9, 0.9], rows, [-0.5, -0.5, 0.25, 0.0])
    assert result.action == pytest.approx([0, 0.25, 0.9])
    assert (result.status, result.residual) == (Status.RELAXED, pytest.approx(0.5**0.5))


def test_all_pairs_of_64_robots_take_a_small_multiple_of_their_rows_and_no_more_each_pass():
    random, (i, j) = np.random.default_rng(0), np.triu_indices(64, 1)
    normal, A = random.normal(size=(8, 2016, 2)), np.zeros((8, 2016, 64, 2))
    A[:, np.arange(2016), i], A[:, np.arange(2016), j] = normal, -normal
    inputs = double(random.normal(size=(8, 128))), double(A.reshape(8, 2016, 128)), double(random.uniform(0, 50, 2016))
    torch.autograd.grad(sw.project(*inputs, **BOX).action.sum(), inputs)
    tracemalloc.start()
    for _ in range(20):
        torch.autograd.grad(sw.project(*inputs, **BOX).action.sum(), inputs)
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * A.nbytes
    assert left < 0.01 * A.nbytes


def platoon(m):
    """u[i] ≤ u[i + 1]: its projection is isotonic regression, and it ties every input to the next."""
    columns = np.arange(m - 1)[:, None] + np.arange(2)
    return sw.SparseRows(np.tile([1.0, -1.0], (m - 1, 1)), columns), np.zeros(m - 1)


@pytest.mark.parametrize("m", [100, 400, 5000])
def test_one_large_group_is_exact_without_a_dense_matrix(m):
    action = np.random.default_rng(0).normal(size=m) - 3 * np.sin(np.linspace(-4, 4, m))
    nominal, incoming = double(action), np.random.default_rng(1).normal(size=m)
    sw.project(nominal, *platoon(m)).action.sum().backward()
    tracemalloc.start()
    result = sw.project(nominal, *platoon(m), low=-0.7, high=5)
    (gradient,) = torch.autograd.grad(result.action, nominal, torch.tensor(incoming))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    pooled = isotonic_regression(action)
    np.testing.assert_allclose(result.action.detach(), pooled.x.clip(-0.7, 5), atol=1e-8)
    sizes = np.diff(pooled.blocks)  # each block's inputs share their mean gradient, unless a bound holds them
    means = np.repeat(np.add.reduceat(incoming, pooled.blocks[:-1]) / sizes, sizes)
    np.testing.assert_allclose(gradient, means * (pooled.x > -0.7), atol=1e-8)
    assert result.status == Status.CORRECTED
    assert peak < 2e6 + 5000 * m


@settings(max_examples=10)
@given(seeds)
def test_a_large_tangle_agrees_with_its_dense_form(seed):
    action, rows, A, b = sparse_problem(seed, m=250, k=400, width=4)
    result = sw.project(action, rows, b, **BOX)
    assert result.status == Status.CORRECTED
    np.testing.assert_allclose(result.action, by_daqp(action, A, b), atol=1e-8)
    sparse, dense = gradients(action, rows, b), gradients(action, A, b)
    np.testing.assert_allclose(sparse[1], dense[1].gather(1, torch.tensor(rows.columns)), atol=1e-6)
    for i in (0, 2, 3, 4):
        np.testing.assert_allclose(sparse[i], dense[i], atol=1e-6)


@settings(max_examples=10)
@given(seeds)
def test_a_jam_with_redundant_contacts_agrees_with_daqp(seed):
    random = np.random.default_rng(seed)
    positions = np.indices((12, 12)).reshape(2, -1).T + 0.1 * random.normal(size=(144, 2))
    i, j = cKDTree(positions).query_pairs(1.5, output_type="ndarray").T
    normal = positions[j] - positions[i]
    rows = sw.SparseRows(np.hstack([normal, -normal]), np.column_stack([2 * i, 2 * i + 1, 2 * j, 2 * j + 1]))
    A, b = np.zeros((len(i), 288)), random.uniform(0, 0.02, len(i))
    np.put_along_axis(A, rows.columns, rows.values, axis=1)
    action = (0.2 * (5.5 - positions)).ravel()
    result = sw.project(action, rows, b, **BOX)
    assert result.status == Status.CORRECTED
    np.testing.assert_allclose(result.action, by_daqp(action, A, b), atol=1e-8)


def test_a_large_group_that_cannot_fit_is_relaxed():
    rows, b = platoon(401)
    nominal = double(np.zeros(401))
    result = sw.project(nominal, rows, b - 0.01, **BOX)  # gaps of 4 in all, in a box of 2
    answer = result.action.detach().numpy()
    assert result.status == Status.RELAXED
    np.testing.assert_allclose(np.diff(answer), 2 / 400, atol=1e-7)  # the least worst violation spreads it evenly
    assert torch.autograd.grad(result.action.sum(), nominal)[0].isfinite().all()


def test_the_plain_iteration_takes_the_steps_that_its_formula_says():
    action, _, A, b = sparse_problem(0, m=4, k=3)
    length = np.linalg.norm(A, axis=1)
    M, offsets = np.c_[A / length[:, None], np.eye(3)], b / length - 1.2
    y = np.r_[action, np.log1p(np.exp(offsets - M[:, :4] @ action))]
    low, high = np.r_[-np.ones(4), np.zeros(3)], np.r_[np.ones(4), np.full(3, np.inf)]
    for _ in range(3):
        x = y.clip(low, high)
        v = 2 * x - y - 0.6 * np.r_[x[:4] - action, np.zeros(3)]
        y = y + v - np.linalg.pinv(M) @ (M @ v - offsets) - x
    solver = sw.DYS(zeta=0.6, max_iterations=3, exact_finish=False)
    result = sw.project(action, A, offsets * length, solver=solver, **BOX)
    np.testing.assert_allclose(result.action, y.clip(low, high)[:4], atol=1e-12)
    assert result.residual == pytest.approx(np.linalg.norm(M @ y.clip(low, high) - offsets))
    assert (result.iterations, result.status, result.feasible) == (3, Status.UNCONVERGED, False)


@settings(max_examples=40)
@given(seeds, st.booleans())
def test_the_plain_iteration_never_calls_a_wrong_answer_solved(seed, feasible):
    action, A, b, scale = awkward_problem(seed, feasible)
    result = sw.project(action, A * scale[:, None], b * scale, solver=sw.DYS(exact_finish=False), **BOX)
    if result.status != Status.UNCONVERGED:
        np.testing.assert_allclose(result.action, by_daqp(action, A, b), atol=1e-7)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("gradient", ["implicit", "unrolled"])
def test_the_plain_iteration_reaches_the_exact_answer_and_gradient(sparse, gradient):
    action, rows, A, b = sparse_problem(4)
    form, solver = rows if sparse else A, sw.DYS(exact_finish=False, max_iterations=5000, gradient=gradient)
    result = sw.project(action, form, b, solver=solver, **BOX)
    assert result.status == Status.CORRECTED
    np.testing.assert_allclose(result.action, by_daqp(action, A, b), atol=1e-8)
    for found, exact in zip(gradients(action, form, b, solver=solver), gradients(action, form, b), strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-6)


def test_a_warm_start_goes_on_where_it_left_off():
    action, _, A, b = sparse_problem(4)

    def run(steps, start=None):
        solver = sw.DYS(exact_finish=False, max_iterations=steps)
        return sw.project(action, A, b, solver=solver, warm_start=start, **BOX)

    np.testing.assert_array_equal(run(4, run(3)).action, run(7).action)
    exact = sw.project(action, A, b, **BOX)
    assert run(5000, exact).iterations == 1 < run(5000).iterations
    np.testing.assert_allclose(run(5000, exact.action).action, exact.action, atol=1e-8)


@pytest.mark.parametrize(
    ("gradient", "expected"),
    [
        ("implicit", [[0, 0], [0, 1]]),
        ("unrolled", [[0, 0], [0, 1]]),
        ("straight_through", [[1, 0], [0, 1]]),
        ("jacobian_free", [[0.4, 0], [0, 0.8]]),  # ζ·(I + AᵀA)⁻¹
    ],
)
def test_each_gradient_mode_keeps_the_exact_answer(gradient, expected):
    def layer(action):
        return sw.project(action, [[-1, 0]], [-0.5], solver=sw.DYS(gradient=gradient)).action

    assert layer(double([0, 0.3])).tolist() == [0.5, 0.3]
    np.testing.assert_allclose(torch.autograd.functional.jacobian(layer, double([0, 0.3])), expected, atol=1e-8)


@settings(max_examples=25)
@given(seeds, st.sampled_from(["implicit", "unrolled", "jacobian_free"]), st.booleans())
def test_gradients_are_finite_on_degenerate_and_infeasible_problems(seed, gradient, exact_finish):
    action, A, b, _ = awkward_problem(seed, feasible=seed % 2)
    A, b = np.vstack([A, 0 * A[0], A[0]]), np.r_[b, -1, np.inf]
    solver = sw.DYS(gradient=gradient, exact_finish=exact_finish, max_iterations=20)
    assert all(each.isfinite().all() for each in gradients(action, A, b, solver=solver))


def test_the_tolerance_follows_the_rows_precision():
    row = np.array([0.1, 0.7])
    A, b = np.stack([row, -3 * row]), np.array([0.3, -0.9 - 1e-7])  # an equality, to float32's precision
    assert sw.project([1.0, 1.0], A, b).status == Status.RELAXED
    assert sw.project([1.0, 1.0], A.astype(np.float32), b.astype(np.float32)).status == Status.CORRECTED


@pytest.mark.parametrize("solver", [sw.DYS(), PLAIN])
def test_any_batch_shape_and_no_rows(solver):
    action = torch.randn(2, 1, 3, requires_grad=True)
    result = sw.project(action, torch.zeros(5, 0, 3), torch.zeros(0), high=0.1, solver=solver)
    torch.testing.assert_close(result.action, action.clamp(max=0.1).expand(2, 5, 3))
    assert result.status.shape == result.iterations.shape == result.residual.shape == (2, 5)
    torch.testing.assert_close(torch.autograd.grad(result.action.sum(), action)[0], 5.0 * (action < 0.1))


def test_changing_the_rows_before_the_backward_pass_cannot_corrupt_it():
    action, A = double([0, 0]), np.array([[-1.0, -2.0]])
    answer = sw.project(action, A, [-1]).action
    A[:] = 1
    assert torch.autograd.grad(answer[0], action)[0].tolist() == pytest.approx([0.8, -0.4])
    rows = torch.tensor([[-1.0, -2.0]]).double()
    answer = sw.project(action, rows, [-1]).action
    rows += 1
    with pytest.raises(RuntimeError, match="inplace"):
        answer.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.DYS(zeta=1), "zeta"),
        (lambda: sw.DYS(max_iterations=0), "max_iterations"),
        (lambda: sw.DYS(gradient="exact"), "gradient must be"),
        (lambda: sw.project([0, 0], sw.SparseRows([[1.0]], [[2]]), [0]), "columns is out of range"),
        (lambda: sw.project([0, 0], sw.SparseRows([[[1.0]], [[np.nan]]], [[0]]), [0]), "A is NaN.* sample 1"),
        (lambda: sw.project([0, 0], [[1, 0]], [np.nan], solver=PLAIN), "b is NaN"),
        (lambda: sw.project([0, 0], [[1, 0]], [0], low=[[0, 0], [0, 2]], high=1), "low and high in sample 1"),
        (lambda: sw.project([0, 0], [[1, 0]], [0], weights=[1, 0]), "weights is not positive"),
        (lambda: sw.project([0, 0], [[1, 0]], [0], weights=[1, 1, 1]), "weights has shape"),
        (lambda: sw.project([0, 0], [[1, 0]], [0], solver=PLAIN, warm_start=[0]), "warm_start"),
        (lambda: sw.project(np.zeros(5643), np.broadcast_to(1.0, (64, 625, 5643)), np.zeros(625)), "SparseRows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_filter_on_the_plain_iteration_is_still_guarded():
    flt = sw.DYSFilter(zoo.system("lander"), solver=sw.DYS(exact_finish=False, max_iterations=2))
    _, violations, statuses = zoo.drive(zoo.CASES["lander"], flt, count=12)
    assert violations == 0
    assert {Status.UNCONVERGED, Status.BACKUP} <= set(statuses.ravel()) <= set(range(Status.UNSAFE))


def test_a_filter_uses_its_solvers_gradient():
    flt, action = sw.DYSFilter(wall_filter().system, solver=sw.DYS(gradient="straight_through")), double([1.0])
    result = flt([0.99], action)
    assert result.status == Status.CORRECTED
    assert torch.autograd.grad(result.action, action)[0] == 1


@pytest.mark.parametrize(
    ("method", "gains"), [(sw.DYSFilter, {"alpha": [1.0, 2.0]}), (sw.ScaledFilter, {"gamma": 1.0, "kappa": 0.7})]
)
def test_gradients_reach_learnable_gains(method, gains):
    system = double_integrator(lambda x: 1 - x[0])
    flt, state = method(system, learnable=True, **gains), torch.tensor([0.4, 0.55]).double()
    assert flt(state, [1.0]).status == Status.CORRECTED
    assert flt(state, [1.0]).action.item() == pytest.approx(method(system, **gains)(state, [1.0]).action.item())
    assert torch.autograd.gradcheck(lambda *_: flt(state, [1.0]).action, flt.parameters())
    assert all(each.abs().min() > 0 for each in torch.autograd.grad(flt(state, [1.0]).action, flt.parameters()))
    assert not method(system)(state, [1.0]).action.requires_grad


def test_learned_gains_stay_in_range():
    delta = torch.nn.Parameter(torch.tensor(-0.5))
    flt = sw.ScaledFilter(wall_filter().system, delta=delta, kappa=1, learnable=True)
    for push, expected in ((100, (10, 0)), (-1000, (1e-3, -0.999))):
        for gain in flt.parameters():
            gain.data += push
        twin = pickle.loads(pickle.dumps(flt))
        assert (twin.gains["gamma"].item(), delta.item()) == pytest.approx(expected)
        assert flt.gains["kappa"] > 0


def test_ppo_trains_the_gains_and_saves_them(tmp_path):
    flt = sw.DYSFilter(wall_filter().system, alpha=1, learnable=True)
    env = sw.SafeAction(Line([0.999], length=4), flt, observe_state=True)
    model = PPO(SafePolicy, env, policy_kwargs={"filter": env.filter}, n_steps=64, seed=0, device="cpu")
    torch.nn.init.constant_(model.policy.action_net.bias, 0.9)
    model.learn(128).save(tmp_path / "model")
    assert flt.gains["alpha"] != 1
    assert PPO.load(tmp_path / "model").policy.filter.gains["alpha"] == flt.gains["alpha"]
