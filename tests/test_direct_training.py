import csv
import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from swarms import on_a_grid, point_masses
from toys import Line, double_integrator, wall_filter

import safe_wrappers as sw
from safe_wrappers.cli import main
from safe_wrappers.sb3 import BehaviourCloning, Demonstrations, SafePolicy
from safe_wrappers.training.run import Run


def train(folder, flags):
    assert main(["train", "--out", str(folder), "--eval-episodes", "20", *flags.split()]) == 0
    return json.loads((folder / "evaluation.json").read_text())


def test_the_barrier_loss_is_the_squared_violation_of_the_rows():
    flt = sw.DYSFilter(double_integrator(lambda x: 1 - x[0]), alpha=2, guard=False)
    actions = torch.tensor([[1.0], [-1.0]], requires_grad=True)
    losses = flt.barrier_loss([0.5, 0.6], actions)  # the row is u ≤ −0.4
    torch.testing.assert_close(losses.float(), torch.tensor([1.4**2, 0.0]))
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), actions)[0], torch.tensor([[2.8], [0.0]]))

    pair = sw.DYSFilter(point_masses(2), alpha=2, guard=False)  # ax₀ − ax₁ ≤ 4·0.1
    assert pair.barrier_loss([[0, 0, 0, 0], [0.4, 0, 0, 0]], torch.tensor([[1.0, 0], [-1.0, 0]])) == pytest.approx(
        1.6**2
    )
    states = torch.tensor(on_a_grid(9, 0.45, speed=0.1)).repeat(2, 1, 1).requires_grad_()
    actions = torch.tensor(np.random.default_rng(0).uniform(-1, 1, (2, 9, 2)), requires_grad=True)
    assert torch.autograd.gradcheck(pair.with_agents(9).barrier_loss, (states, actions))


def test_ppos_hook_delivers_the_barrier_losss_own_gradient():
    env = sw.SafeAction(Line(), wall_filter(), observe_state=True)
    policy = SafePolicy(
        env.observation_space, env.action_space, lambda _: 0.0, filter=env.filter, barrier_weight=3.0, project=False
    )
    policy.action_net.weight.data.zero_(), policy.action_net.bias.data.fill_(0.7)
    obs = {"obs": torch.zeros(2, 1), "state": torch.tensor([[0.9], [0.0]], dtype=torch.float64)}
    (0 * policy.evaluate_actions(obs, torch.zeros(2, 1))[1].sum()).backward()
    assert policy.action_net.bias.grad.item() == pytest.approx(3 * 2 * (0.7 - 0.1) / 2)


@pytest.mark.parametrize("name", ["Unicycle", "Quadrotor"])
def test_the_differentiable_step_is_the_environments_own(name):
    envs = gym.make_vec(f"SafeWrappers/{name}-v0", 3)
    envs.reset(seed=0)
    actions = torch.tensor([[0.3, 0.2], [-0.2, 0.1], [0.1, -0.1]], dtype=torch.float64, requires_grad=True)
    states = torch.tensor(envs.step(actions.detach().numpy())[-1]["state"], requires_grad=True)
    obs, rewards, _, _, info = envs.step(actions.detach().numpy())
    for ours, real in zip(
        envs.differentiate(states, actions), (info["state"], rewards + 0.2 * envs.dt, obs), strict=True
    ):
        np.testing.assert_allclose(ours.detach(), real, atol=1e-6)
    np.testing.assert_allclose(envs.system.next_state(states, actions).detach(), info["state"], atol=1e-6)
    assert torch.autograd.gradcheck(envs.differentiate, (states, actions))


@pytest.mark.parametrize(
    "flags",
    [
        "--algo bc --steps 100000",
        "--algo rollout --steps 60000",
        "--algo bc --env multi-agent --num-agents 8 --steps 6000 --barrier-loss 0.1",
        "--algo rollout --env multi-agent --num-agents 8 --num-envs 4 --steps 5000 --filter-in wrapper",
    ],
)
def test_the_direct_trainers_learn_safely_and_resume(flags, tmp_path):
    results = train(tmp_path, flags)
    assert results["success_rate"] >= 0.8
    assert results["violations"] == results["training_violations"] == 0
    assert main(["train", "--resume", str(tmp_path), "--steps", str(results["training_steps"] + 1)]) == 0
    assert Run.open(tmp_path).load().num_timesteps > results["training_steps"]


@pytest.mark.parametrize("algo", ["ppo", "rollout"])
def test_the_loss_in_place_of_the_projection_trains_unfiltered(algo, tmp_path, recwarn):
    results = train(tmp_path, f"--algo {algo} --filter-in loss --barrier-loss 1 --steps 20000")
    assert results["training_violations"] > 0 == results["violations"]
    assert any(each.category is sw.UnsafeStateWarning for each in recwarn)


def test_cloning_reaches_the_demonstrated_action_where_the_filter_allows_it(tmp_path):
    states = np.linspace(-1, 1, 200)[:, None]
    np.savez_compressed(
        tmp_path / "shown.npz", obs=states, state=np.float32(states), actions=0 * states + 0.5, notes=[1]
    )
    env = sw.SafeAction(Line(), wall_filter(), observe_state=True)
    shown, options = Demonstrations.load(tmp_path / "shown.npz"), {"filter": env.filter, "correction_weight": 0.0}
    model = BehaviourCloning(SafePolicy, env, shown, policy_kwargs=options, seed=0).learn(50_000)
    actions, _ = model.predict({"obs": states, "state": states}, deterministic=True)
    np.testing.assert_allclose(actions, np.minimum(0.5, 1 - states), atol=0.03)


GOOD = {"obs": np.zeros((9, 16)), "actions": np.zeros((9, 2)), "state": np.ones((9, 18))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": None}, "lacks actions; it has obs, state"),
        ({"state": None}, "lack state"),
        ({"obs": np.zeros((10, 16))}, "differ in length"),
        ({"actions": np.zeros((9, 3))}, "environment needs (9, 2)"),
        ({"obs": np.where(np.eye(9, 16, k=-4), np.nan, 0)}, "obs is NaN or infinite in sample 4"),
        ({"obs": np.array([{}] * 9)}, "plain arrays"),
        (None, "not an .npz file"),
    ],
)
def test_bad_demonstrations_are_refused_with_the_cause(change, message, tmp_path, capsys):
    path = tmp_path / "shown.npz"
    if change is None:
        path.write_text("obs,actions\n1,2\n")
    else:
        np.savez(path, **{name: values for name, values in (GOOD | change).items() if values is not None})
    assert main(["train", "--algo", "bc", "--demonstrations", str(path), "--out", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", ["--algo ppo", "--algo ppo --filter none", "--algo rollout"])
def test_a_loss_that_turns_non_finite_keeps_the_last_good_checkpoint(flags, tmp_path, monkeypatch, capsys):
    from safe_envs.simulation import Simulation

    step, differentiate, steps = Simulation.step, Simulation.differentiate, []

    def poisoned_step(self, actions):
        rewards, ended = step(self, actions)
        steps.append(len(rewards))
        return rewards * (np.nan if sum(steps) > 9000 else 1), ended

    def poisoned_gradient(self, *arguments):
        states, rewards, seen = differentiate(self, *arguments)
        return states, rewards * (np.nan if sum(steps) > 9000 else 1), seen

    monkeypatch.setattr(Simulation, "step", poisoned_step)
    monkeypatch.setattr(Simulation, "differentiate", poisoned_gradient)
    assert main(f"train {flags} --steps 30000 --checkpoint-every 4000 --out {tmp_path}".split()) == 1
    assert "non-finite" in capsys.readouterr().err
    model = Run.open(tmp_path).load()
    assert model.num_timesteps == (8448 if "rollout" in flags else 8192)  # two checkpoints, of whole rollouts
    assert all(weights.isfinite().all() for weights in model.policy.parameters())


SMALL = "--algo a2c --steps 512 --eval-episodes 1 --seeds 1 --filter none"


def test_a_sweep_survives_a_failed_run_and_resumes(tmp_path, capsys):
    command = f"sweep {tmp_path} --vary env=point-mass,Nowhere-v0 {SMALL}".split()
    assert main(command) == 1
    good, bad = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert 0 <= float(good["success_rate"]) <= 1
    assert "Nowhere" in bad["error"]

    model = tmp_path / good["folder"] / "model.zip"
    written, command = model.stat().st_mtime_ns, f"sweep {tmp_path} --vary env=point-mass {SMALL}".split()
    assert main(command) == 0
    assert model.stat().st_mtime_ns == written
    assert main([*command, "--steps", "1024"]) == 0
    assert sorted(path.name for path in model.parent.glob("checkpoints/*")) == ["1024.zip", "512.zip"]

    for flags in ("--vary speed=1,2", "--vary dt=fast", "--vary dt=0.1,0.1", "--vary filter=dys", "--seeds 0"):
        assert main([*command, *flags.split()]) == 1
    assert capsys.readouterr().err.count("error:") == 6


ON_RAY = """
import sys
from ray.cluster_utils import Cluster
from safe_wrappers.cli import main
cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False, "object_store_memory": 10**8})
try:
    sys.exit(main(["sweep", "--ray", cluster.address, *sys.argv[1:]]))
finally:
    cluster.shutdown()
"""


def test_a_sweep_runs_on_a_ray_cluster_given_its_address(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Once a process has used Ray, the children that it forks can crash, and later tests fork.
    subprocess.run([sys.executable, "-c", ON_RAY, tmp_path, *SMALL.split()], check=True)
    assert Run.open(tmp_path / "seed=0").load().num_timesteps == 512
