"""A sample of what benchmarks/falsify.py runs at length, and proof that the falsifier can find something."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from falsifier import FAMILIES, falsify, generate, models, seeds
from falsifier.formulas import Dice, in_torch, named
from falsifier.judge import Judge
from falsifier.policies import draw_states
from falsifier.scenes import Scene
from falsifier.symmetries import Frame, FramedFilter
from torch import tensor

briefly = partial(falsify, steps=40, episodes=64)

CART = models.chain(Dice(0), order=2, dimensions=1, dt=0.25)
FRAME = Frame(("x", "vx"))
WALL = Scene(CART, ["5 - abs(x)"], frame=FRAME, variant=replace(FRAME, shift=1000))


@pytest.mark.parametrize("seed", seeds(len(FAMILIES)), ids=FAMILIES)
def test_a_scene_of_each_family_keeps_the_promise(seed):
    report = briefly(generate(seed), symmetry=seed % 3 == 1)  # each variant costs a compile
    assert not report.failed, str(report)
    assert report.counts["steps"] > 0 or report.scene.model.coasts  # then every start may be lost


@pytest.fixture(scope="module")
def wall_filter():
    return FramedFilter(WALL, FRAME)


@pytest.mark.parametrize(
    ("truth", "finding"),
    [
        (replace(WALL, model=replace(CART, disturbance={"x": 0.2})), "violations at samples"),
        (replace(WALL, model=replace(CART, disturbance={"vx": 0.3})), "UNSAFE after all time"),
        (replace(WALL, margins=["5 - abs(x)", "abs(x) - 0.01"], grain=0.01), "violations between"),
        (replace(WALL, model=replace(CART, doomed="x > 4")), "doomed"),
    ],
    ids=["a shove", "a push", "a thin post", "a lost state"],
)
def test_what_the_filter_was_not_told_is_found(wall_filter, truth, finding):
    report = briefly(truth, symmetry=False, build=lambda *_: wall_filter)
    assert report.failed
    assert finding in report.examples
    assert finding in str(report)


class Faulty:
    """A sound filter, with a fault in its verdicts or its actions."""

    def __init__(self, flt, admits=lambda states: True, share=1):
        self.flt, self.admits, self.share = flt, admits, share

    def certifies(self, states, dtype=float):
        return self.flt.certifies(states, dtype) & self.admits(states[..., 0, 0])

    def __call__(self, states, proposals, dtype=float):
        return self.flt(states, self.share * proposals, dtype)


@pytest.mark.parametrize(
    ("fault", "findings"),
    [
        ({}, set()),
        ({"share": 0}, {"frozen"}),
        ({"admits": lambda x: x > 9}, {"frozen", "asymmetries"}),
        ({"admits": lambda x: x > 0}, {"asymmetries"}),
        ({"admits": lambda x: x.view(np.int64) % 16 > 0}, {"flips"}),
    ],
    ids=["none", "ignores the policy", "certifies nothing", "lopsided", "reads the last bits"],
)
def test_a_planted_fault_is_found_and_nothing_else(wall_filter, fault, findings):
    report = briefly(WALL, build=lambda _, frame: Faulty(wall_filter, **fault) if frame == FRAME else wall_filter)
    assert set(report.examples) == findings


def test_a_refusal_is_a_finding():
    assert "errors" in briefly(replace(WALL, model=replace(CART, dt=-1))).examples


def test_the_judge_and_the_filter_read_every_scene_alike():
    for scene in map(generate, seeds(20 * len(FAMILIES))):
        model, states = scene.model, draw_states(scene, np.random.default_rng(0), 20)
        judge, inputs = Judge(scene, states), named(model.inputs, model.limits[1])
        values = named(model.entries, tensor(states[0, 0])) | named(model.inputs, tensor(model.limits[1]))
        formulas = [*scene.margins, *judge.rates]
        np.testing.assert_allclose(in_torch(formulas, values), judge.evaluate(formulas, states, **inputs)[0, 0])
        if model.step:
            after, _ = judge.advance(states[:1], model.limits[1])
            step = [model.step[entry] for entry in model.entries]
            np.testing.assert_allclose(in_torch(step, values), after[0, 0], atol=1e-10)
