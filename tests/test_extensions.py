"""A user's own barrier, several backups, weights on the correction, and splitting with no pivots."""

import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from test_project import by_daqp
from toys import Line, double_integrator, integrator

import safe_wrappers as sw
from safe_wrappers import Status
from safe_wrappers.sb3 import SafePolicy


def cubic(model, x, h):
    along_f, along_g = model.lie_derivatives(model.h0, x)
    return -along_g, along_f + 2 * h**3


class Learned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Linear(1, 1)

    def forward(self, model, x, h):
        along_f, along_g = model.lie_derivatives(model.h0, x)
        return -along_g, along_f + self.rate(h).sigmoid() * h


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.filterwarnings("ignore::safe_wrappers.SlowModelWarning")
def test_a_users_barrier_gives_the_rows_in_a_wrapper_and_a_copy(compiled):
    system = integrator(lambda x: 1 - x if compiled or x[0] < 1e9 else x, low=None, high=None)
    env = sw.SafeAction(Line([0.5]), sw.SafetyFilter(system, cubic))
    env.reset()
    assert env.step([1.0])[-1]["executed_action"] == pytest.approx(0.25, abs=1e-4)
    assert pickle.loads(cloudpickle.dumps(env.filter))([0.5], [1.0]).action == pytest.approx(0.25, abs=1e-4)


def test_the_guard_keeps_a_useless_barrier_safe():
    flt, x = (
        sw.SafetyFilter(double_integrator(lambda x: 1 - x[0]), lambda model, x, h: (torch.zeros(1, 1), 1 + 0 * h)),
        np.zeros(2),
    )
    for _ in range(60):
        u = flt(x, np.ones(1)).action[0]
        x = x + 0.1 * np.array([x[1] + 0.05 * u, u])
    assert 0.99 < x[0] < 1


def test_a_barriers_parameters_are_trained_with_the_policy():
    torch.manual_seed(0)
    env = sw.SafeAction(
        Line([0.99], length=8), sw.SafetyFilter(integrator(lambda x: 1 - x), Learned()), observe_state=True
    )
    before = [each.clone() for each in env.filter.parameters()]
    model = PPO(SafePolicy, env, policy_kwargs={"filter": env.filter}, n_steps=64, seed=0)
    model.policy.action_net.bias.data.fill_(1.0)
    model.learn(64)
    assert [torch.equal(*pair) for pair in zip(before, env.filter.parameters(), strict=True)] == [False, False]


@pytest.mark.parametrize(
    ("barrier", "message"),
    [
        (lambda model, x, h: (h, h), r"A of shape \(1, 1\) and b of shape \(1,\).*shapes \[\(1,\), \(1,\)\]"),
        (lambda model, x, h: h, "returned one Tensor"),
        (lambda model, x, h: (h[None], h if h > 0 else -h), "barrier cannot be compiled.*torch.where"),
        ("dys", "barrier must be a function"),
    ],
)
def test_a_faulty_barrier_is_named_when_the_filter_is_built(barrier, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sw.SafetyFilter(integrator(lambda x: 1 - x), barrier)


def test_a_state_is_recoverable_if_any_backup_saves_it():
    def car(*turns):
        return sw.System(
            lambda x: torch.stack([x[2].cos(), x[2].sin(), 0 * x[2]]),
            lambda x: torch.tensor([[0.0], [0.0], [1.0]]),
            lambda x: 2 - x[0],
            backup=[lambda x, turn=turn: torch.tensor([turn]) for turn in turns],
            **{"state_dim": 3, "low": -1, "high": 1, "dt": 0.1, "horizon": 7},
        )

    # A unit circle to the left reaches x + 1 − sin θ, and one to the right x + 1 + sin θ.
    states = np.array([[1.2, 0, 0.5], [1.2, 0, -0.5], [1.2, 0, 0.0]])
    both = sw.DYSFilter(car(1.0, -1.0))
    assert sw.DYSFilter(car(1.0)).certifies(states).tolist() == [True, False, False]
    assert both.certifies(states).tolist() == [True, True, False]
    assert [both.explain(state, [0.0]).backup for state in states[:2]] == ["your backup[0]", "your backup[1]"]
    with pytest.raises(ValueError, match=r"backup\[1\] must return shape \(1,\)"):
        both.system.replace(backup=[lambda x: x[:1], lambda x: x])


def planes(**options):
    normals = torch.tensor([[1.0, 2, 0], [0, 1, -1], [-1, 0.5, 2]]).double()
    return sw.DYSFilter(integrator(lambda x: 1 - normals @ x, n=3), alpha=1, **options), normals.numpy()


def test_weights_agree_with_daqp_and_finite_differences():
    weights, random = np.array([1.0, 30, 0.1]), np.random.default_rng(0)
    flt, A = planes(weights=weights, guard=False)
    states, actions = random.uniform(-0.2, 0.2, (40, 3)), random.uniform(-1.3, 1.3, (40, 3))
    result = flt(states, actions)
    np.testing.assert_allclose(
        result.action, [by_daqp(u, A, 1 - A @ x, weights) for x, u in zip(states, actions, strict=True)], atol=1e-8
    )
    harmless = (np.abs(actions) <= 1).all(axis=1) & ((actions + states) @ A.T <= 1).all(axis=1)
    assert harmless.any()
    assert ((result.status == Status.UNCHANGED) == harmless).all()
    inputs = [torch.tensor(each[:6], requires_grad=True) for each in (states, actions)]
    assert torch.autograd.gradcheck(lambda x, u: flt(x, u).action, inputs)
    with pytest.raises(ValueError, match="3 positive"):
        planes(weights=[1, 0, 1])


@pytest.mark.parametrize("iterations", [3, 2000])
def test_compiled_splitting_takes_the_steps_of_the_torch_iteration(iterations):
    solver, random = sw.DYS(exact_finish=False, max_iterations=iterations), np.random.default_rng(0)
    flt, A = planes(solver=solver, guard=False)
    states, actions = random.uniform(-0.2, 0.2, (40, 3)), random.uniform(-1.3, 1.3, (40, 3))
    ours, theirs = flt(states, actions), sw.project(actions, A, 1 - states @ A.T, low=-1, high=1, solver=solver)
    np.testing.assert_allclose(ours.action, theirs.action, atol=1e-9)
    assert ours.status.tolist() == theirs.status.tolist()
    assert (ours.status == Status.UNCONVERGED).any() == (iterations == 3)


def test_a_gradient_does_not_solve_again(monkeypatch):
    flt, A = planes()
    monkeypatch.setattr("safe_wrappers.solver.exact.solve", None)
    action = torch.tensor([0.9, 0.9, 0.5], dtype=torch.float64, requires_grad=True)
    jacobian = torch.autograd.functional.jacobian(lambda u: flt(np.zeros(3), u).action, action)
    np.testing.assert_allclose(jacobian, np.eye(3) - np.outer(A[0], A[0]) / 5, atol=1e-12)


def test_other_slips_are_named():
    system = integrator(lambda x: 1 - x)
    with pytest.raises(TypeError, match=r"\(model, x, h\)"):
        sw.SafetyFilter(system, lambda x, h: (x, h))
    with pytest.raises(ValueError, match="margin 0 is not finite at any safe state"):
        sw.SafetyFilter(system, lambda model, x, h: (torch.ones(1, 1), (-h).sqrt()))
    with pytest.raises(ValueError, match="Do not use NumPy"):
        sw.SafetyFilter(system, lambda model, x, h: (np.ones((1, 1)), h))
    with pytest.raises(TypeError, match=r"sw.SafetyFilter\(system, barrier\)"):
        sw.SafeAction(Line([0.0]), cubic)
    with pytest.raises(ValueError, match="empty list"):
        integrator(lambda x: 1 - x, backup=[])
