"""Run by `test_devices`, in a process of its own: on a GPU if there is one, and otherwise on a stand-in."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from problems import random_rows
from stable_baselines3 import PPO
from swarms import apart, point_mass
from toys import double_integrator

import safe_wrappers as sw
from safe_wrappers.sb3 import NativeVecEnv, RolloutTraining, SafePolicy, VecSafeAction
from safe_wrappers.solver.device import LEAST_BATCH

if torch.cuda.is_available():
    DEVICE = torch.device("cuda:0")
else:
    from accelerator import DEVICE


def assert_same_on_both(function, *arrays):
    """Results stay on the device, and they and their gradients are the CPU's."""
    found = []
    for device in (torch.device("cpu"), DEVICE):
        inputs = [torch.tensor(array).to(device).requires_grad_() for array in arrays]
        results = function(*inputs)
        results = *results, *torch.autograd.grad(results[0].sin().sum(), inputs, materialize_grads=True)
        assert {result.device for result in results} == {device}
        found.append([result.detach().cpu() for result in results])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("batch", [3, LEAST_BATCH])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": [1, 3]},
        {"solver": sw.DYS(exact_finish=False, max_iterations=5)},
        *({"solver": sw.DYS(gradient=mode, max_iterations=5)} for mode in ("jacobian_free", "unrolled")),
        {"solver": sw.DYS(gradient="straight_through")},
    ],
    ids=str,
)
@pytest.mark.parametrize("sparse", [False, True])
def test_project(batch, options, sparse):
    def layer(action, A, b):
        rows = sw.SparseRows(A, torch.tensor([1, 0]).to(A.device)) if sparse else A
        result = sw.project(action, rows, b, low=-1, high=np.ones(2), **options)
        return result.action, result.status, result.feasible, result.residual

    assert_same_on_both(layer, *random_rows(batch, 2, 4))


def test_a_large_batch_stays_on_the_device_and_bad_values_are_still_named():
    action, A, b = (torch.tensor(array).float().to(DEVICE) for array in random_rows(LEAST_BATCH, 2, 4))
    result = sw.project(action, A, b)
    assert (result.solution.actions.device, result.action.dtype) == (DEVICE, torch.float32)
    with pytest.raises(ValueError, match="b is NaN in sample 0"):
        sw.project(action, A, b * np.nan)


@pytest.mark.parametrize("swarm", [False, True])
def test_filters(swarm):
    system = double_integrator(lambda x: 1 - x[:2], n=2)
    flt = sw.DYSFilter(sw.MultiAgentSystem(point_mass(), apart, 2) if swarm else system, learnable=True)

    def everything(state, action):
        result, extra = flt(state, action), flt.barrier_loss(state, action).sum() + flt.project(state, action).sum()
        return result.action + extra, result.status, result.certified, flt.certifies(state), flt.rows(state)[1]

    assert_same_on_both(everything, np.array([[0.1, 0, 0.6, 0], [0.8, 0.1, 0, 0]]), np.array([[1.0, 0], [0.9, 0]]))


def test_tensors_on_mixed_devices_get_one_message():
    flt, here, there = sw.DYSFilter(double_integrator(lambda x: 1 - x[0])), torch.zeros(2), torch.zeros(1).to(DEVICE)
    for call in (flt, flt.project, flt.barrier_loss, lambda b, u: sw.project(u, [[1], [1]], b)):
        with pytest.raises(ValueError, match=r"on different devices, .* Move them"):
            call(here, there)
    assert sw.project(there, [[1]], [1], low=torch.tensor(0.5)).action.device == DEVICE


@pytest.mark.parametrize("trainer", [PPO, RolloutTraining])
@pytest.mark.parametrize("name", ["PointMass", "MultiAgent"])
def test_training(trainer, name):
    native = gym.make_vec(f"SafeWrappers/{name}-v0", 2, autoreset_mode="SameStep", max_episode_steps=5)
    envs = VecSafeAction(NativeVecEnv(native), observe_state=True)
    sizes = {"n_steps": 8, "batch_size": 16, "n_epochs": 1} if trainer is PPO else {"horizon": 8}
    model = trainer(
        SafePolicy, envs, policy_kwargs={"filter": envs.filter, "barrier_weight": 1}, device=DEVICE, **sizes
    )
    before = model.policy.action_net.weight.detach().cpu().clone()
    model.learn(16)
    assert model.policy.action_net.weight.device == DEVICE
    assert not torch.equal(model.policy.action_net.weight.detach().cpu(), before)
    assert model.predict(envs.reset(), deterministic=True)[0].shape == native.action_space.shape
