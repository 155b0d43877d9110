"""The compiled path against torch itself."""

import numpy as np
import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional
from toys import double_integrator, integrator

import safe_wrappers as sw

torch.manual_seed(0)
W = torch.randn(4, 4).double()


def unpacked(x):
    a, b, c, d = x
    return torch.stack([a * b, c - d, a.new_tensor(1.5)])


def written_in_place(x):
    x, out = x.clone(), x.new_zeros(3, 2)
    out[0], out[1:, 1] = x[:2], 2.0
    view = out[1]
    view += x[2:]
    out[[2], 0] = x[3]
    x[0] = 5
    return out.mul_(x[:2])


def spd(x):
    return torch.outer(x, x) + torch.eye(4)


def network(activation):
    return nn.Sequential(nn.Linear(4, 6), activation, nn.Linear(6, 2)).double()


FUNCTIONS = {
    "unpacking": unpacked,
    "writes in place": written_in_place,
    "indexing": lambda x: torch.cat([x[[3, 0]], x[::2], x[torch.tensor([True, False, True, False])], x[..., -1:]]),
    "views": lambda x: x.view(2, 2).T.unsqueeze(0).expand(2, 2, 2).flatten()[1:].split(3)[1],
    "rearranging": lambda x: torch.cat([x.flip(0), x.roll(1), x.repeat(2), torch.diag(x).tril().sum(0)]),
    "stacking": lambda x: torch.vstack([torch.hstack([x[0], x[1]]), x.chunk(2)[1], functional.pad(x[:1], (1, 0))]),
    "products": lambda x: torch.cat([W @ x, x @ W, (x @ W @ x)[None], torch.einsum("ij,j,i->i", W, x, x)]),
    "batched products": lambda x: torch.bmm(W.view(2, 4, 2), x.view(2, 2, 1)),
    "cross and trace": lambda x: torch.linalg.cross(x[:3], x[1:]) + torch.trace(spd(x)),
    "solve": lambda x: torch.linalg.solve(W + torch.diag(x), x),
    "solve with a zero pivot": lambda x: torch.linalg.solve(torch.diag(2 + x**2).flip(0), W),
    "inverse and det": lambda x: torch.inverse(spd(x)) + torch.det(spd(x)),
    "cholesky": lambda x: torch.cholesky_solve(x[:, None], torch.linalg.cholesky(spd(x))),
    "trigonometry": lambda x: x.sin() * x.cos() + x.tan() + torch.atan2(x, x.flip(0)) + x.tanh().asin() + x.sinh(),
    "powers": lambda x: x**2 + x**3 + x.abs() ** 1.5 + 2**x + x.square().add(1).rsqrt() + 1 / (2 + x.exp()).log(),
    "angles": lambda x: (3 * x + torch.pi) % (2 * torch.pi) - torch.pi + torch.fmod(x, 0.7) + x.floor() + x.round(),
    "norms": lambda x: torch.stack([x.norm(), x.norm(1), x.norm(3), x.norm(torch.inf), torch.dist(x[:2], x[2:])]),
    "distances": lambda x: torch.cdist(x[None, :2], W[:, :2]) + torch.linalg.norm(x[:2] - W[:, :2], dim=-1),
    "clamp": lambda x: x.clamp(-0.5, 0.5) + x.clamp(min=0) + torch.clip(x, max=x[0] + 0.1) + x.relu(),
    "where": lambda x: torch.where((x > 0) & ~(x > 1), x**2, -x) + (x < 0.2) * x + x.masked_fill(x > 0, 3) + x.sign(),
    "tests for NaN": lambda x: torch.where(x.log().isfinite(), x, 2.0) + x.sqrt().isnan() + (x.log() != x.log()),
    "extremes": lambda x: torch.min(x, x.flip(0) + 0.1) + x.max() + (W * x).min(dim=1).values + (W * x).amax(0),
    "sorting": lambda x: torch.sort(x).values + torch.topk(x, 2, largest=False).values.sum(),
    "reductions": lambda x: x.cumsum(0) + x.prod() + (W * x).mean(1) + (W * x).sum(0, keepdim=True) + x.var(),
    "soft minimum": lambda x: torch.softmax(x, 0) - torch.logsumexp(-5 * x, 0),
    "conversions": lambda x: (3 * x).long() + (x > 0).to(x) + x.new_zeros(4) + torch.ones_like(x),
    "normalising": lambda x: functional.normalize(x, dim=0) + functional.layer_norm(x, (4,)),
    **{
        f"network with {kind.__name__}": network(kind())
        for kind in (nn.Tanh, nn.ReLU, nn.SiLU, nn.ELU, nn.GELU, nn.Softplus, nn.Sigmoid, nn.LeakyReLU, nn.Mish)
    },
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_ordinary_torch_code_compiles_with_torchs_values_and_derivatives(name):
    def h0(x):
        return x[0] + FUNCTIONS[name](x).flatten()

    flt = sw.DYSFilter(integrator(h0, n=4), alpha=1, guard=False)
    assert flt.system.compiled
    for x in torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1)):
        A, b = flt.rows(x.numpy())  # for ẋ = u these are −∇h and h
        np.testing.assert_allclose(b, h0(x).detach(), rtol=1e-9, atol=1e-12)
        np.testing.assert_allclose(-A, torch.autograd.functional.jacobian(h0, x), rtol=1e-7, atol=1e-9)


def test_float32_code_runs_in_float64_and_a_tensor_of_tensors_keeps_its_derivative():
    single = W.float()

    def h0(x):
        picked = torch.where(x > 0, 0.1, 0.7) + (x > 0) * 0.1 + torch.arange(4) / 10
        return (single @ x.float()).to(torch.float32) + torch.tensor([x[0] * x[1], 0.1, 0, 1]) + picked

    x = np.array([0.1, 0.2, -0.3, 0.4])
    A, b = sw.DYSFilter(integrator(h0, n=4), alpha=1, guard=False).rows(x)
    np.testing.assert_allclose(b, W.numpy() @ x + [0.02 + 0.2, 0.1 + 0.3, 0.9, 1.5], rtol=1e-14)
    np.testing.assert_allclose(-A[0], W[0].numpy() + np.array([0.2, 0.1, 0, 0]), rtol=1e-14)


def with_branch(function):
    return lambda x: function(x) if x[0] < 1e30 else -function(x)


def with_rare_operation(function):
    return lambda x: function(x) + 0 * torch.lgamma(1 + x[0] ** 2)


@pytest.mark.parametrize(
    ("name", "spoil", "method", "reason"),
    [
        ("car", with_rare_operation, sw.DYSFilter, "lgamma"),
        ("lander", with_rare_operation, sw.ScaledFilter, "lgamma"),
        ("micro-positioner", with_branch, sw.DYSFilter, "Python value"),
    ],
)
@pytest.mark.filterwarnings("ignore::safe_wrappers.UnsafeStateWarning")
def test_what_cannot_be_compiled_runs_in_torch_with_the_same_answers(name, spoil, method, reason):
    case = zoo.CASES[name]
    with pytest.warns(sw.SlowModelWarning, match=reason) as notices:
        slow = method(sw.System(**case.arguments | {"h0": spoil(case.arguments["h0"])}))
    assert len(notices.list) - sum(n.category is not sw.SlowModelWarning for n in notices) == 1
    assert not slow.system.compiled
    fast, random = method(zoo.system(name)), np.random.default_rng(0)
    states = random.uniform(*case.starts, (2000, slow.system.state_dim))
    actions = random.uniform(case.arguments["low"], case.arguments["high"], (2000, slow.system.action_dim))
    _, one_of_each_status = np.unique(fast(states, actions).status, return_index=True)
    assert len(one_of_each_status) >= 3

    answers = []
    for flt in (fast, slow):
        x = torch.tensor(states[one_of_each_status], requires_grad=True)
        result = flt(x, torch.tensor(actions[one_of_each_status]))
        answers.append((result.status, result.action.detach(), *torch.autograd.grad(result.action.sum(), x)))
    for compiled, in_torch in zip(*answers, strict=True):
        np.testing.assert_allclose(compiled, in_torch, rtol=1e-7, atol=1e-9)


def test_a_large_network_runs_in_torch():
    margin = nn.Sequential(nn.Linear(1, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1))
    with pytest.warns(sw.SlowModelWarning, match="parameters"):
        flt = sw.DYSFilter(integrator(margin), alpha=1, guard=False)
    assert flt.rows([0.3])[1] == pytest.approx(margin(torch.tensor([0.3])).item(), abs=1e-6)


def test_an_error_inside_a_torch_model_reaches_the_caller():
    def h0(x):
        if x[0] == 0.123:
            raise LookupError("off the map")
        return 1 - x[0]

    with pytest.warns(sw.SlowModelWarning):
        flt = sw.DYSFilter(double_integrator(h0))
    with pytest.raises(LookupError, match="off the map"):
        flt([0.123, 0.0], [0.0])


def test_rows_run_eight_at_a_time_give_numpys_answers():
    def count_down(model, row):
        left, x = row[1] - 1, row[2]
        waves = torch.stack([x.sin(), x.cos(), x.tanh(), x.abs().sqrt(), torch.maximum(x, left), row[8] + 1])
        return torch.cat([torch.stack([(left <= 0).double(), left, x]), waves])

    random, table = np.random.default_rng(0), np.zeros((203, 9))
    x, repeats = random.normal(size=203) * 10 ** random.uniform(-8, 6, 203), random.integers(1, 9, 203)
    table[:, 0], table[:, 1], table[:, 2] = random.random(203) < 0.2, repeats, x
    expected = np.column_stack(
        [x * 0 + 1, x * 0, x, np.sin(x), np.cos(x), np.tanh(x), abs(x) ** 0.5, x.clip(0), repeats]
    )
    expected = np.where(table[:, :1], table, expected)
    system = sw.System(lambda x: 0 * x, lambda x: torch.ones(1, 1), lambda x: x, state_dim=1, dt=0.1)
    np.testing.assert_allclose(system.backend().routine(count_down, 9, repeats=True)(table), expected, 1e-15, 1e-15)
