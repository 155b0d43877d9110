"""A compiled model is the user's model. The answers come from plain torch, with none of our modes active."""

import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional
from toys import integrator

import safe_wrappers as sw

NAN, HALF = torch.tensor(math.nan), torch.tensor(0.1, dtype=torch.bfloat16)


def copied(x):
    y = torch.tensor(x)
    y[0] -= 1
    return 2 - x[0]


def same(ours, theirs, rtol=1e-10):
    np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=1e-12)


CASES = {
    "a copy is written to": copied,
    "bool + bool": lambda x: x * ((x > 0) + (x > 1)),
    "any of one number": lambda x: x + x.any(),
    "as_tensor to whole numbers": lambda x: x + torch.as_tensor(x, dtype=torch.long),
    "the tail of a sigmoid": lambda x: x + torch.sigmoid(x - 48.5).log(),
    "rounding to decimals": lambda x: x + (x / 7).round(decimals=2),
    "a remainder": lambda x: (x - 1) % 0.1,
    "a floor division": lambda x: x + (x - 1) // 0.1,
    "the square of a root": lambda x: x.sqrt() ** 2,
    "zero times a logarithm": lambda x: x + 0 * x.log(),
    "a logarithm less itself": lambda x: x + ((y := x.log()) - y),
    "a ratio that cancels": lambda x: x + x * x / x,
    "a division by zero": lambda x: torch.where(x == 0.75, torch.cat([-x, 0 * x]) / (0 * x), x),
    "a zero in a matrix": lambda x: torch.eye(2, dtype=x.dtype) @ torch.cat([x, x.sqrt()]),
    "a switch times a root": lambda x: x.relu() * x.sqrt(),
    "a test of a root": lambda x: x + ((y := x.sqrt()) <= y),
    "a sort with NaN": lambda x: torch.cat([x.log(), x, x + 1]).sort().values,
    "a bound that is NaN": lambda x: x.clamp(min=x.sqrt()) + x.clamp(max=x.log()),
    "a parameter that is NaN": lambda x: (
        torch.where(x > 100, x.clamp(min=NAN.to(x)), x) + x.clamp(max=NAN.to(x)).isnan()
    ),
    "a bfloat16 tensor": lambda x: x - HALF,
    "a bfloat16 constant": lambda x: x - torch.tensor(0.1, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_corners_of_torch_compile_to_its_values(name):
    system = integrator(CASES[name])
    assert system.compiled
    for x in torch.tensor([[2.5], [-1.5], [0.0], [0.75], [300.0]], dtype=torch.float64):
        same(system.margins(x), CASES[name](x).reshape(-1))


@pytest.mark.parametrize(
    "h0",
    [
        lambda x: x + ((4 * x).long() & 5),
        lambda x: x + ~x.long(),
        lambda x: x + x.half(),
        lambda x: x + (x.abs().clamp(max=200).to(torch.uint8) + 200),
    ],
)
def test_what_real_numbers_cannot_express_is_not_compiled(h0):
    def bent(x):  # with no jump for finite differences to object to
        return x + (h0(x) - x).detach() * (x.abs() == 2.5)

    with pytest.warns(sw.SlowModelWarning):
        system = integrator(bent)
    same(system.margins([2.5]), bent(torch.tensor([2.5], dtype=torch.float64)))


def test_a_trace_that_is_wrong_at_a_few_examples_is_not_used(monkeypatch):
    from safe_wrappers._runtime.compiler.rules import RULES

    monkeypatch.setitem(RULES, "clamp", lambda x, *bounds: x)
    with pytest.warns(sw.SlowModelWarning, match="does not give its values"):
        assert integrator(lambda x: x.clamp(max=100)).margins([200.0]) == 100


def test_a_write_through_a_view_of_the_users_own_tensor_is_refused():
    gain = torch.ones(1, 1)

    def g(x):
        gain[0][0] = x[0]
        return gain

    with pytest.raises(ValueError, match="build a new tensor"):
        sw.System(lambda x: 0 * x, g, lambda x: x, state_dim=1, dt=0.1)


def test_a_state_whose_margin_is_nan_is_not_certified():
    flt = sw.DYSFilter(integrator(lambda x: 1 + x.sqrt() ** 2))
    assert flt.certifies([[1.0], [-1.0]]).tolist() == [True, False]


def test_a_bfloat16_tensor_is_followed():
    wall = torch.tensor([1.0], dtype=torch.bfloat16)
    system = integrator(lambda x: wall - x)
    wall.fill_(3.5)
    assert system.margins([1.0]) == 2.5


NAMES = """sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf exp expm1 log log1p log2 log10 sqrt rsqrt
reciprocal square neg abs floor ceil round trunc sign relu sigmoid softplus silu leaky_relu hardtanh elu"""
UNARY = [
    *(getattr(torch, name, None) or getattr(functional, name) for name in NAMES.split()),
    *(lambda a, p=p: a**p for p in (0, 2, 3, -1, -2, 0.5, 1.5)),
    *(lambda a, c=c: c * a for c in (0, 1, -1, 2)),
    *(lambda a, r=r: r(a).expand(3) for r in (torch.sum, torch.prod, torch.amin, torch.amax, torch.var, torch.norm)),
    *(lambda a: a.cumsum(0), lambda a: a.sort().values, lambda a: a.roll(1), lambda a: a.softmax(0)),
    *(lambda a: a.clamp(-0.5, 0.75), lambda a: a.isnan().to(a), lambda a: a % 0.75, lambda a: a.topk(3).values),
    lambda a: a.new_tensor([[1, 0, 0], [0, 0, 2], [0.5, 0, 1]]) @ a,
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.div) * 3,
    *(torch.minimum, torch.maximum, torch.atan2, torch.hypot, torch.pow, torch.fmod, torch.remainder),
    *(lambda a, b, t=t: t(a, b).to(a) for t in (torch.lt, torch.le, torch.eq, torch.ne, torch.logical_and)),
    *(lambda a, b: torch.where(a > 0, a, b), lambda a, b: a.clamp(min=b), lambda a, b: a.clamp(max=b)),
    *(lambda a, b: (a @ b).expand(3), lambda a, b: torch.linalg.cross(a, b), lambda a, b: a * ((a > 0) + (b > 0))),
]


def random_program(draw):
    """Each step takes earlier results, so that terms repeat and cancel."""
    steps = []
    for known in range(3, 3 + draw.randint(2, 5)):
        count = draw.choice([1, 2])
        steps.append((draw.choice([UNARY, BINARY][count - 1]), [known - 1, draw.randrange(known)][:count]))
        draw.shuffle(steps[-1][1])
    first = draw.choice([0, 2])

    def program(x):
        values = [x, x.new_tensor([0.25, -1.5, 2.0]), x if first == 0 else 1.25 * x.flip(0) - 0.125]
        for operation, operands in steps:
            values.append(operation(*(values[each] for each in operands)))
        return values

    return program


def is_regular(values):
    """Away from infinities and signed zeros, whose conventions differ, and from huge values, which lose all digits."""
    every = torch.stack(values)
    return not (every.abs() > 1e6).any() and not ((every.abs() < 1e-9) & (every != 0)).any()


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_have_torchs_values_and_derivatives(seed):
    draw = random.Random(seed)
    programs = [random_program(draw) for _ in range(40)]

    def h0(x):  # hidden at the states that a System tries, where it must be finite
        return torch.cat([x[:1], *(torch.where(x[3] == 7, program(x[:3])[-1], 0.0) for program in programs)])

    flt = sw.DYSFilter(integrator(h0, n=4), alpha=1, guard=False)
    compared = undefined = sloped = 0
    for x in 1.5 * torch.randn(6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)):
        state = np.r_[x.numpy(), 7]
        margins, slopes = flt.system.margins(state)[1:].reshape(-1, 3), -flt.rows(state)[0][1:, :3].reshape(-1, 3, 3)
        for index, (program, ours, slope) in enumerate(zip(programs, margins, slopes, strict=True)):
            if not is_regular(values := program(x)):
                continue
            np.testing.assert_allclose(ours, values[-1], rtol=1e-7, atol=1e-9, err_msg=f"program {index} at {x}")
            compared, undefined = compared + 1, undefined + bool(values[-1].isnan().any())
            theirs = torch.autograd.functional.jacobian(lambda x, program=program: program(x)[-1], x)
            if torch.stack(values).isfinite().all() and theirs.isfinite().all():
                np.testing.assert_allclose(slope, theirs, rtol=1e-6, atol=1e-8, err_msg=f"program {index} at {x}")
                sloped += 1
    assert min(compared - 150, undefined - 20, sloped - 80) > 0
