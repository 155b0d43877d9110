import copy
import math
import pickle

import numpy as np
import pytest
import torch
import zoo
from toys import double_integrator, integrator

import safe_wrappers as sw

GOOD = {
    "f": lambda x: torch.stack([x[1], 0 * x[0]]),
    "g": lambda x: torch.tensor([[0.0], [1.0]]),
    "h0": lambda x: 1 - x[0],
    **{"state_dim": 2, "low": -1, "high": 1, "dt": 0.1},
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"f": lambda x: x[:1]}, r"f must return shape \(2,\)"),
        ({"g": lambda x: torch.ones(2)}, r"use shape \(2, 1\)"),
        ({"h0": lambda x: torch.ones(2, 2)}, "h0 must return shape"),
        ({"h0": lambda x: x[:0]}, "h0 must return shape"),
        ({"h0": lambda x: x[5]}, "h0 failed.*state_dim"),
        ({"f": lambda x: x / 0}, "f is NaN or infinite"),
        ({"f": lambda x: x + torch.rand(2)}, "two answers"),
        ({"low": 2}, "No action lies between"),
        ({"high": math.nan}, "No action lies between"),
        ({"low": [0, 0]}, "low has shape"),
        ({"dt": 0}, "dt must be"),
        ({"dt": math.nan}, "dt must be"),
        ({"dt": 1e-7}, "shorter horizon"),
        ({"horizon": -1}, "horizon must be"),
        ({"state_dim": 10_000}, "state_dim must be"),
        ({"step": lambda x, u: u}, "step must return shape"),
        ({"backup": lambda x: x}, "backup must return shape"),
        ({"f": lambda x: 0 * x, "h0": lambda x: 1 - x[0]}, "No action can ever influence a margin"),
        ({"h0": lambda x: 1 - math.sin(x[0]) + 0 * x[0]}, "derivative of h0"),
        ({"h0": lambda x: torch.tensor(1 - np.sin(x.numpy()[0]))}, "h0 cannot be differentiated"),
    ],
)
def test_a_faulty_description_is_refused_with_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        sw.System(**GOOD | changes)


def test_a_matrix_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match="g must be a function"):
        sw.System(**GOOD | {"g": torch.ones(2, 1)})


def test_relative_degrees_are_found():
    assert zoo.system("car").relative_degrees == (2, 2, 1)
    assert zoo.system("jerk").relative_degrees == (3, 3)


def test_terms_that_cancel_do_not_lower_the_degree():
    # The input turns the state about the origin, so it reaches the radius only through the drift.
    system = sw.System(
        lambda x: torch.stack([x[0], 0 * x[1]]),
        lambda x: torch.stack([-0.3 * x[1], 0.3 * x[0]])[:, None],
        lambda x: 1 - x.norm(),
        **{"state_dim": 2, "dt": 0.1},
    )
    assert system.relative_degrees == (2,)


def test_a_margin_defined_for_positive_states_only_is_accepted():
    flt = sw.DYSFilter(integrator(lambda x: torch.log(x)), alpha=1, guard=False)
    assert flt([2.0], [-5.0]).action == pytest.approx([-1])
    assert flt([1.1], [-5.0]).action == pytest.approx([-1.1 * math.log(1.1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_changes_to_tensors_are_followed(dtype):
    wall = torch.zeros(1, dtype=dtype)
    flt = sw.DYSFilter(integrator(lambda x: wall - x), alpha=1, guard=False)

    def allowed():
        return flt(np.array([-0.125]), np.ones(1)).action[0]

    assert allowed() == pytest.approx(0.125)
    wall += 0.25
    assert allowed() == pytest.approx(0.375)
    wall.numpy()[0] = 0.5
    assert allowed() == pytest.approx(0.625)
    wall.data = torch.zeros(1, dtype=dtype)
    assert allowed() == pytest.approx(0.125)


class Wall(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("position", torch.tensor([0.5]))

    def forward(self, x):
        return self.position.reshape(1) - x


@pytest.mark.parametrize("use", [lambda wall: wall, lambda wall: wall.forward, lambda wall: lambda x: wall(x)])
def test_a_module_whose_tensors_are_replaced_is_followed(use):
    wall = Wall()
    flt = sw.DYSFilter(integrator(use(wall)), alpha=1, guard=False)
    wall.double().position.fill_(0.25)
    assert flt([0.0], [1.0]).action == [0.25]
    wall.position = torch.tensor([0.125])
    assert flt([0.0], [1.0]).action == [0.125]


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.filterwarnings("ignore::safe_wrappers.SlowModelWarning")
def test_inference_mode_changes_nothing(compiled):
    with torch.inference_mode():
        wall = Wall()
        system = double_integrator(lambda x: wall(x[0]) if compiled or x[0] < 1e9 else x[0])
        flt = sw.DYSFilter(system, alpha=2)
        assert system.compiled == compiled
        assert flt(torch.tensor([0.0, 0.6]), torch.ones(1)).action.item() == pytest.approx(-0.4, abs=1e-4)
        wall.position += 0.1
        assert flt(torch.tensor([0.0, 0.6]), torch.ones(1)).action.item() == pytest.approx(0, abs=1e-4)


def test_changes_to_index_tensors_are_followed():
    which = torch.tensor([0])
    flt = sw.DYSFilter(integrator(lambda x: 1 - x[which], n=2), alpha=1, guard=False)
    assert flt([0.5, 0.75], [1, 1]).action == pytest.approx([0.5, 1])
    which[0] = 1
    assert flt([0.5, 0.75], [1, 1]).action == pytest.approx([1, 0.25])


def test_building_leaves_torch_as_it_was():
    torch.manual_seed(0)
    before = torch.get_rng_state()
    sw.DYSFilter(sw.System(**GOOD))
    assert torch.get_default_dtype() == torch.float32
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda flt: pickle.loads(pickle.dumps(flt))])
@pytest.mark.parametrize("method", [sw.DYSFilter, sw.ScaledFilter])
def test_a_filter_of_lambdas_can_be_copied(duplicate, method):
    flt = method(double_integrator(lambda x: 1 - x[0]))
    twin = duplicate(flt)
    assert repr(twin) == repr(flt)
    assert twin([0.5, 0.9], [1.0]).action == flt([0.5, 0.9], [1.0]).action < 0
