import copy
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toys import Line, integrator, wall_filter

import safe_wrappers as sw
from safe_wrappers.sb3 import SafePolicy


def agent(env=None, algorithm=PPO, mean=None, options=None, **policy):
    env = env or sw.SafeAction(Line([0.75], length=4), wall_filter(), observe_state=True)
    policy = {"filter": getattr(env, "filter", wall_filter())} | policy
    model = algorithm(
        SafePolicy, env, policy_kwargs=policy, **{"n_steps": 64, "seed": 0, "device": "cpu"} | (options or {})
    )
    if mean is not None:
        torch.nn.init.zeros_(model.policy.action_net.weight)
        torch.nn.init.constant_(model.policy.action_net.bias, mean)
    return model


def seen(*positions):
    return {"obs": torch.zeros(len(positions), 1), "state": torch.tensor(positions, dtype=torch.float64)[:, None]}


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize("use_sde", [False, True])
def test_stored_actions_and_log_probabilities_belong_together(algorithm, use_sde):
    model = agent(
        algorithm=algorithm, mean=0.9, options={"learning_rate": 0.0, "use_sde": use_sde, "sde_sample_freq": 1}
    ).learn(64)
    batch = next(model.rollout_buffer.get())
    _, log_prob, _ = model.policy.evaluate_actions(batch.observations, batch.actions)
    torch.testing.assert_close(log_prob, batch.old_log_prob, atol=1e-5, rtol=0)
    assert batch.actions.max() > 0.5 > max(model.env.get_attr("received")[0])


def test_every_route_uses_the_projected_mean():
    policy, obs = agent(mean=0.9).policy, seen(0.75, -5)
    for mean in (policy(obs, deterministic=True)[0], policy.get_distribution(obs).mode(), policy._predict(obs, True)):
        assert mean.ravel().tolist() == pytest.approx([0.25, 0.9])
    assert policy.propose({key: value.numpy() for key, value in obs.items()}).ravel() == pytest.approx([0.9, 0.9])


@pytest.mark.parametrize("weight", [0.0, 0.3])
def test_gradients_pass_through_the_projection_and_the_extra_loss(weight):
    policy = agent(mean=0.9, correction_weight=weight).policy
    policy.evaluate_actions(seen(0.75, -5), torch.full((2, 1), 0.5))[1].sum().backward()
    free, pulled = 0.5 - 0.9, weight * 2 * (0.9 - 0.25) / 2  # unit variance; the corrected sample adds nothing else
    assert policy.action_net.bias.grad.item() == pytest.approx(free + pulled, abs=1e-6)
    assert policy.correction_loss == pytest.approx(0.65**2 / 2)


def test_learning_escapes_a_state_dependent_cap():
    class Capped(Line):
        def step(self, action):
            self.received.append(float(action[0]))
            self.state = self.state + 0.1 * float(action[0])
            return np.zeros(1, np.float32), -((float(action[0]) - 0.1) ** 2), True, False, self.info()

    flt = sw.DYSFilter(integrator(lambda x: 100 - x, low=0, high=lambda x: x))
    env = sw.SafeAction(Capped([0.3], limit=10), flt, observe_state=True)
    model = agent(env, mean=5, options={"learning_rate": 3e-3}, log_std_init=np.log(0.1)).learn(3000)
    assert 0 <= min(env.unwrapped.received) <= max(env.unwrapped.received) <= 0.3
    assert model.predict(env.reset()[0], deterministic=True)[0] == pytest.approx([0.1], abs=0.04)


def test_the_networks_never_see_the_state_and_the_model_is_not_trained():
    wall = torch.nn.Parameter(torch.ones(1))
    env = sw.SafeAction(Line([0.9]), sw.DYSFilter(integrator(lambda x: wall - x)), observe_state=True)
    policy = agent(env, share_features_extractor=False).learn(64).policy
    assert torch.allclose(*policy.predict_values(seen(-5, -50)))
    assert torch.allclose(*policy.get_distribution(seen(-5, -50)).mode())
    assert (wall.item(), wall.grad) == (1, None)


def test_every_kind_of_copy_keeps_the_filter(tmp_path):
    model = agent(mean=0.9, share_features_extractor=False).learn(64)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = PPO.load(tmp_path / "model", model.env)
    copies = copy.deepcopy(model.policy), pickle.loads(pickle.dumps(model.policy)), SafePolicy.load(tmp_path / "policy")
    for policy in (*copies, loaded.policy):
        assert policy._predict(seen(0.75), deterministic=True).item() == 0.25
    assert loaded.learn(64).policy.action_net.bias != model.policy.action_net.bias

    with pytest.raises(TypeError, match="filter"):
        PPO.load(tmp_path / "model", custom_objects={"policy_kwargs": {}})
    other = {"filter": sw.ScaledFilter(wall_filter().system), "share_features_extractor": False}
    with pytest.warns(UserWarning, match="trained with the filter"):
        PPO.load(tmp_path / "model", custom_objects={"policy_kwargs": other})


REPLAY = """
import sys, gymnasium as gym, safe_wrappers as sw, stable_baselines3 as sb3
model, env = sb3.PPO.load(sys.argv[1]), sw.ObserveState(gym.make("SafeWrappers/Unicycle-v0", dt=0.5))
for seed in range(20):
    observation, _ = env.reset(seed=seed)
    for _ in range(30):
        observation, *_, info = env.step(model.predict(observation, deterministic=seed % 2)[0])
        print(info["cost"], info["h0"].min())
"""


def test_a_reckless_model_loaded_in_a_new_process_is_safe_with_no_wrapper(tmp_path):
    env = sw.SafeAction(gym.make("SafeWrappers/Unicycle-v0", dt=0.5), "scaled", observe_state=True)
    model = agent(env, mean=0.0)
    model.policy.action_net.bias.data[0] = 5
    model.save(tmp_path / "model")
    done = subprocess.run(
        [sys.executable, "-c", REPLAY, tmp_path / "model"], capture_output=True, text=True, check=True
    )
    costs, margins = np.loadtxt(done.stdout.splitlines()).T
    assert not costs.any()
    assert 0 <= margins.min() < 0.05


def test_set_ups_that_would_break_the_filter_are_refused():
    def envs():
        return DummyVecEnv([lambda: sw.SafeAction(Line(), wall_filter(), observe_state=True)])

    with pytest.raises(ValueError, match="observe_state=True"):
        agent(Line())
    with pytest.raises(ValueError, match="squash_output"):
        agent(options={"use_sde": True}, squash_output=True)
    with pytest.raises(ValueError, match="VecFrameStack"):
        agent(VecFrameStack(envs(), 2))
    with pytest.raises(ValueError, match="norm_obs_keys"):
        agent(VecNormalize(envs())).learn(64)
    assert agent(VecNormalize(envs(), norm_obs_keys=["obs"])).learn(64).num_timesteps == 64


def test_it_cannot_learn_on_an_environment_with_no_filter_but_can_run_on_one(tmp_path):
    bare, swapped = sw.ObserveState(Line([0.9])), agent()
    swapped.save(tmp_path / "agent")
    swapped.set_env(bare)
    for model in (agent(bare), swapped, loaded := PPO.load(tmp_path / "agent", env=bare)):
        with pytest.raises(ValueError, match="no filter"):
            model.learn(64)
    assert bare.unwrapped.received == []
    assert loaded.predict(bare.reset()[0])[0] <= 0.1 + 1e-6
    with pytest.warns(sw.UnsafeStateWarning, match="no filter"):  # the barrier as a loss alone
        agent(bare, project=False, barrier_weight=1.0).learn(64)
