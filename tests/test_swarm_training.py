import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from swarms import CONTACT, coast

import safe_wrappers as sw
from safe_wrappers.cli import main
from safe_wrappers.sb3 import SafePolicy, SharedPolicy, SwarmPPO, VecSafeAction


def collected(algorithm, policy=SafePolicy):
    options = {"num_agents": 5, "density": 2.0, "max_episode_steps": 10}
    envs = VecSafeAction(
        make_vec_env("SafeWrappers/MultiAgent-v0", 2, env_kwargs=options), observe_state=policy is SafePolicy
    )
    policy_kwargs = {"filter": envs.filter} if policy is SafePolicy else {}
    model = algorithm(policy, envs, policy_kwargs=policy_kwargs, n_steps=16, batch_size=8, learning_rate=0.0, seed=0)
    return model.learn(32)


@pytest.mark.parametrize("algorithm", [PPO, SwarmPPO])
@pytest.mark.parametrize("policy", [SafePolicy, SharedPolicy])
def test_stored_actions_log_probabilities_and_values_belong_together(algorithm, policy):
    model = collected(algorithm, policy)
    batch = next(model.rollout_buffer.get(7))
    values, log_prob, _ = model.policy.evaluate_actions(batch.observations, batch.actions)
    assert log_prob.shape == (35 if algorithm is SwarmPPO else 7,)
    torch.testing.assert_close(log_prob, batch.old_log_prob, atol=1e-4, rtol=0)
    torch.testing.assert_close(values.flatten(), batch.old_values, atol=1e-5, rtol=0)


def test_each_agents_return_comes_from_its_own_rewards():
    class OnlyAgentTwoEarns(gym.Wrapper):
        def step(self, action):
            *step, info = self.env.step(action)
            return *step[:2], True, False, info | {"agent_rewards": np.array([0.0, 0.0, 3.0])}

    env = OnlyAgentTwoEarns(gym.make("SafeWrappers/MultiAgent-v0", num_agents=3))
    model = SwarmPPO(SharedPolicy, env, n_steps=8, batch_size=8).learn(8)
    np.testing.assert_allclose(next(model.rollout_buffer.get()).returns.view(8, 3), [[0, 0, 3]] * 8, atol=1e-5)


def test_a_saved_policy_keeps_any_number_of_agents_apart_with_no_wrapper(tmp_path):
    model = collected(SwarmPPO)
    model.policy.action_net.weight.data.normal_()
    model.save(tmp_path / "swarm")
    loaded, env = PPO.load(tmp_path / "swarm"), sw.ObserveState(gym.make("SafeWrappers/MultiAgent-v0", num_agents=40))
    (observation, _), least = env.reset(seed=0), np.inf
    for _ in range(100):
        action, _ = loaded.predict(observation, deterministic=True)
        least = min(least, coast(observation["state"], action)[1].min())
        observation, *_ = env.step(action)
    assert CONTACT <= least < 1.5 * CONTACT
    np.testing.assert_array_equal(*(each.predict(observation, deterministic=True)[0] for each in (model, loaded)))


def test_the_command_trains_a_swarm_that_arrives_in_a_larger_one(tmp_path, capsys):
    run = str(tmp_path / "run")
    assert (
        main(
            [
                "train",
                "--env",
                "multi-agent",
                "--num-agents",
                "8",
                "--steps",
                "50000",
                "--eval-episodes",
                "10",
                "--out",
                run,
            ]
        )
        == 0
    )
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["training_violations"] == 0
    capsys.readouterr()
    assert main(["eval", run, "--num-agents", "64", "--episodes", "2", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["agents"], results["violations"]) == (64, 0)
    assert results["success_rate"] > 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env multi-agent --algo sac", "--algo ppo"),
        ("--env unicycle --num-agents 3", "has one agent"),
        ("--env multi-agent --num-agents 400 --density 16", "do not fit"),
        ("--env multi-agent --num-agents 0", "from 1 to 16,384"),
        ("--layout circle", "for swarms"),
    ],
)
def test_bad_flags_get_one_line_and_leave_nothing(flags, message, tmp_path, capsys):
    assert main(["train", *flags.split(), "--out", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
