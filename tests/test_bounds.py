"""What is read from a model's graph, against torch evaluated at many points."""

import math

import numpy as np
import pytest
import torch
from test_compiler import FUNCTIONS
from toys import double_integrator, integrator

import safe_wrappers as sw
from safe_wrappers._runtime.interval import Interval
from safe_wrappers._runtime.precision import in_double

PERIOD = torch.tensor([0.7, 1.0, 2.0, 3.0])
ROUGH = {
    "wrapped": lambda x: torch.cat([x % 0.7, x % -2, x % PERIOD, torch.fmod(x, 0.9), x - x.floor(), x - x.round()]),
    "whole numbers": lambda x: torch.cat([x.floor(), x.ceil(), (3 * x).round(), x.trunc(), x.sign()]),
    "angles": lambda x: torch.cat([torch.atan2(x, x.roll(1)), torch.atan2(x.sin(), x.cos()).abs(), (2 * x).tan()]),
    "poles": lambda x: torch.cat([1 / x, x**-2, x / x.roll(1), x.abs().log(), x.abs() ** x.roll(1), x**3, x**4]),
    "domains": lambda x: torch.cat([x.sqrt(), x**1.5, x.asin(), x.acos(), x.atanh(), x.acosh(), x.log1p()]),
    "compact bump": lambda x: torch.where(x.abs() < 1, torch.exp(-1 / (1 - x.abs() ** 2)), 0.0),
    "steps": lambda x: torch.where((x > 0.3) | (x.roll(1) <= -0.5), x + 1, x * x.flip(0)) + (x == 0) + (x != 1),
}


@pytest.mark.parametrize("name", FUNCTIONS | ROUGH)
def test_bounds_contain_every_value_and_every_difference_quotient(name):
    function = in_double(lambda x: (FUNCTIONS | ROUGH)[name](x).flatten())
    random = np.random.default_rng(0)
    centres, radii = 1.5 * random.normal(size=(40, 4)), 10 ** random.uniform(-6, 0.3, (40, 1)) * random.random((40, 4))
    centres[::5] = centres[::5].round()
    directions = radii * random.choice([-1, 1], radii.shape)
    backend = integrator(lambda x: x.sum(), n=4).backend()

    def formula(model, row):
        box, along = Interval(row[:4], row[4:8]), Interval(row[8:, None], row[8:, None])
        values, slopes = model.calculus.bounds(function, box), model.calculus.slopes(function, box, along)
        return torch.cat([values.low, values.high, slopes.low[:, 0], slopes.high[:, 0]])

    results = backend.routine(formula, 12)(np.hstack([centres - radii, centres + radii, directions]))
    low, high, least, most = np.split(results[:, None], 4, axis=2)
    line = centres[:, None] + np.linspace(-1, 1, 9)[:, None] * directions[:, None]
    points = np.hstack([line, centres[:, None] + radii[:, None] * random.uniform(-1, 1, (40, 4, 4))])
    with torch.no_grad():
        values = np.array([[function(torch.tensor(x)).numpy() for x in box] for box in points])
    with np.errstate(invalid="ignore"):
        rounding, quotients = 1e-12 * (1 + abs(values)), 4 * np.diff(values[:, :9], axis=1)
        assert not ((values < low - rounding) | (values > high + rounding)).any()
        assert not ((quotients < least - 8 * rounding[:, :8]) | (quotients > most + 8 * rounding[:, :8])).any()
        small = (radii.max(axis=1) < 1e-4) & (np.arange(40) % 5 > 0)
        widths = ((high - low) / (1 + abs(high)))[small, 0][np.isfinite(values[small]).all(axis=1)]
    assert np.mean(widths < 0.1) > (0.4 if "NaN" in name else 0.95)  # or infinite bounds would pass


def lower_bound(h0, low, high):
    backend = integrator(h0, n=len(low)).backend()
    routine = backend.routine(
        lambda model, row: model.calculus.bounds(model.h0, Interval(*row.chunk(2))).low, 2 * len(low)
    )
    return routine(np.array([[*low, *high]], float)).item()


@pytest.mark.parametrize(
    ("h0", "low", "high", "least"),
    [
        (lambda x: 1 - x.norm(), [0, -0.3], [0.4, 0], 0.5),
        (lambda x: ((x + math.pi) % math.tau - math.pi).abs(), [3.0], [3.2], 3.0),
        (lambda x: (x % PERIOD[2] - 1).norm(), [1.9, -0.2], [2.3, 0.1], math.hypot(0.7, 0.8)),
        (lambda x: x - 0.5 * x, [1], [2], 0.5),
        (lambda x: torch.where(x > 0, x.sqrt(), 0.0), [-1], [1], 0),
    ],
)
def test_bounds_are_exact_where_a_careless_one_would_freeze_a_robot(h0, low, high, least):
    assert lower_bound(h0, low, high) == pytest.approx(least)


@pytest.mark.parametrize(
    "function",
    [
        lambda v: v * v.norm(),
        lambda v: PERIOD[:2] * (0.3 - v).relu() * v,
        lambda v: v * v.abs(),
        torch.nn.functional.elu,
    ],
)
def test_a_kink_is_not_taken_for_a_jump(function):
    def steepest(model, row):
        return model.calculus.slopes(function, Interval(-row, row), Interval(torch.eye(2), torch.eye(2))).size.flatten()

    assert integrator(lambda x: x).backend().routine(steepest, 2)(np.full((1, 2), 0.5)).max() < 2


def test_what_is_read_does_not_depend_on_where_it_shows():
    def h0(x):
        return torch.stack([(x[0] - 1e6).abs().clamp(max=1), torch.where(x[1] > 1e9, -1.0, 1.0), x[2] + x[0] - x[2]])

    structure = double_integrator(h0, n=3).structure
    assert np.argwhere(structure.reads).tolist() == [[0, 0], [1, 1], [2, 0]]
    assert structure.relevant.tolist() == [True, True, False] * 2


def test_a_step_and_the_action_bounds_count_as_links():
    def step(x, u):
        return x + torch.stack([0.1 * u[0] + x[1], 0 * x[0], 0 * x[0], 0 * x[0]])

    system = integrator(lambda x: 1 - x[0], n=4, step=step, low=lambda x: -x[2].abs())
    assert system.structure.relevant.tolist() == [True, True, True, False]


def test_with_no_graph_everything_matters_and_nothing_is_certified_for_all_time():
    with pytest.warns(sw.SlowModelWarning, match="lgamma.*samples its path"):
        system = integrator(lambda x: 1 - x[0] + 0 * x[0].exp().lgamma(), n=2)
    assert system.structure.relevant.all()
    assert sw.DYSFilter(system)([0.0, 0.0], [1.0, 1.0]).safe_for == pytest.approx(10)


def test_with_no_graph_a_thin_obstacle_is_still_found():
    with pytest.warns(sw.SlowModelWarning):
        system = double_integrator(lambda x: (x[0].abs() - 0.05).clamp(max=0.05) if x[0] < 1e9 else x[0], dt=0.5)
    assert sw.DYSFilter(system).certifies([[-0.4, 0.5], [-0.4, 1.9]]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("h0", "count"),
    [
        (lambda x: x.min(), 3),
        (lambda x: 2 * (x.min() - 0.1), 3),
        (lambda x: (1 - x.max()) / 3, 3),
        (lambda x: -x.min(), 1),
        (lambda x: x.max(), 1),
        (lambda x: torch.stack([x[0], torch.minimum(x[1], x[2]) + x[0]]), 3),
    ],
)
def test_a_margin_is_the_least_of_its_branches(h0, count):
    system, states = integrator(h0, n=3), np.random.default_rng(0).normal(size=(50, 3))
    branches = system.backend().sample(lambda model, x: model.branches(x), states)
    assert branches.shape[1] == count
    np.testing.assert_allclose(branches.min(axis=1), system.margins(states).min(axis=1))


@pytest.mark.parametrize("rows", [1, 203])
def test_work_that_is_skipped_changes_no_answer(rows):
    def formula(model, row):
        when, x = model.calculus.when, row[1:5]
        shared, inner = x.sum().sin(), when(x[0] > 0, x.cumsum(0).exp())
        work = sum((x * power + shared).tanh() for power in range(6)) + inner
        return torch.cat([torch.ones(1), when(x > x.roll(1), work) + shared, when(x[1] > 0, inner)])

    table = np.hstack([np.zeros((rows, 1)), np.random.default_rng(0).normal(size=(rows, 8))])
    x = table[:, 1:5].copy()
    shared, inner = np.sin(x.sum(axis=1, keepdims=True)), (x[:, :1] > 0) * np.exp(x.cumsum(axis=1))
    work = sum(np.tanh(x * power + shared) for power in range(6)) + inner
    result = integrator(lambda x: x).backend().routine(formula, 9, repeats=True)(table)
    np.testing.assert_allclose(result[:, 1:5], (x > np.roll(x, 1, axis=1)) * work + shared, atol=1e-12)
    np.testing.assert_allclose(result[:, 5:], (x[:, 1:2] > 0) * inner, atol=1e-12)
