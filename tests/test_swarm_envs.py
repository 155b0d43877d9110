import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from crowds import as_action, nearest, seek
from crowds import path as path_of
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test
from safe_envs.parallel import ParallelView
from stable_baselines3.common.env_util import make_vec_env
from swarms import CONTACT

import safe_wrappers as sw
from safe_wrappers.sb3 import VecSafeAction

both_envs = pytest.mark.parametrize("name", ["MultiAgent", "Quadrotor"])
both_methods = pytest.mark.parametrize("method", ["dys", "scaled"])


def make(name, **options):
    return gym.make(f"SafeWrappers/{name}-v0", **{"num_agents": 20} | options)


def clearances(env, states, path):
    """Each agent's least gap to another, a wall or a disc."""
    discs = states[0, env.unwrapped.arena.obstacles].reshape(-1, 3)
    to_discs = np.linalg.norm(path[:, :, None] - discs[:, :2], axis=3) - discs[:, 2]
    to_things = np.minimum(to_discs.min(axis=(0, 2), initial=np.inf), states[0, -1] - abs(path).max(axis=(0, 2)))
    return np.minimum(nearest(path) - CONTACT, to_things - env.unwrapped.radius)


@pytest.mark.parametrize(("name", "count"), [("MultiAgent", 1), ("MultiAgent", 5), ("Quadrotor", 1), ("Quadrotor", 5)])
def test_gymnasiums_checker_passes_without_a_warning(name, count):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(make(name, num_agents=count).unwrapped)


@both_envs
@pytest.mark.parametrize("dt", [0.1, 0.4])
def test_steps_contacts_and_observations_match_plain_geometry(name, dt):
    env, random, between = make(name, num_agents=150, density=1.0, num_obstacles=2, dt=dt), np.random.default_rng(0), 0
    for seed in range(4):
        states = env.reset(seed=seed)[1]["state"]
        states[:, 2 : env.unwrapped.arena.robot.size] = (
            random.normal(size=(150, env.unwrapped.arena.robot.size - 2)) * 2
        )
        env.reset(options={"state": states})
        actions = random.uniform(-1, 1, (150, 2))
        observation, reward, _, _, info = env.step(actions)
        path = path_of(name, states, actions, np.linspace(0, dt, 300))
        np.testing.assert_allclose(info["state"][:, :2], path[-1], atol=1e-6)
        least = clearances(env, states, path)
        np.testing.assert_array_equal(info["cost"][abs(least) > 1e-3], least[abs(least) > 1e-3] < 0)
        between += np.sum((least < 0) & (clearances(env, states, path[[0, -1]]) > 0))
        np.testing.assert_allclose(
            info["h0"].min(axis=1), np.minimum(clearances(env, states, path[-1:]), 1.7), atol=1e-6
        )
        distances = np.sort(np.linalg.norm(path[-1][:, None] - path[-1], axis=2))[:, 1:6]
        np.testing.assert_allclose(observation[:, -25:][:, 2::5], np.maximum(1 - distances / 2, 0), atol=1e-5)
        assert reward == pytest.approx(info["agent_rewards"].mean())
    assert between


@both_envs
@pytest.mark.parametrize("layout", ["random", "circle", "bottleneck"])
@pytest.mark.parametrize(("count", "discs"), [(2, 0), (20, 3), (300, 3)])
def test_layouts_are_clear_and_recoverable(name, layout, count, discs):
    env = make(name, num_agents=count, layout=layout, num_obstacles=discs)
    flt = sw.DYSFilter(env.unwrapped.system)
    for seed in range(5):
        observation, info = env.reset(seed=seed)
        assert observation in env.observation_space
        assert clearances(env, info["state"], np.array([info["state"][:, :2], info["goal"]])).min() > 0.05
        assert flt.certifies(info["state"]).all()


@both_envs
@both_methods
@pytest.mark.parametrize(("count", "steps"), [(4, 200), (20, 150), (64, 100), (256, 60)])
@pytest.mark.parametrize("policy", ["random", "rush"])
def test_no_policy_touches_anything_behind_the_filter(name, method, count, steps, policy):
    env = sw.SafeAction(make(name, num_agents=count, num_obstacles=3 * (count == 20)), method)
    (_, info), random, closest = env.reset(seed=count), np.random.default_rng(0), np.inf
    held = random.uniform(-1, 1, (count, 2))
    for _ in range(steps):
        states, held = info["state"], np.where(random.random((count, 1)) < 0.1, random.uniform(-1, 1, (count, 2)), held)
        *_, info = env.step(held if policy == "random" else as_action(name, states, seek(states, 0.0, speed=10.0)))
        path = path_of(name, states, info["executed_action"].astype(float), np.linspace(0, env.unwrapped.dt, 6))
        closest = min(closest, clearances(env, states, path).min())
        assert not info["cost"].any()
    assert 0 <= closest < 0.2


@both_envs
@pytest.mark.parametrize(("layout", "count"), [("random", 20), ("random", 64), ("circle", 20), ("bottleneck", 20)])
def test_a_plain_controller_brings_every_agent_home(name, layout, count):
    env = sw.SafeAction(make(name, num_agents=count, layout=layout))
    (_, info), terminated, truncated = env.reset(seed=0), False, False
    goals, reached = info["goal"], np.zeros(count, bool)
    while not (terminated or truncated):
        assert not reached.all()
        _, _, terminated, truncated, info = env.step(as_action(name, info["state"], seek(info["state"], goals)))
        reached |= np.linalg.norm(info["state"][:, :2] - goals, axis=1) <= 2 * env.unwrapped.radius
        np.testing.assert_array_equal(info["is_success"], reached)
    assert terminated
    assert reached.all()


@both_methods
def test_one_quadrotor_stays_up_and_clear_under_random_rotors(method):
    envs, random = sw.vector.SafeAction(gym.make_vec("SafeWrappers/Quadrotor-v0", 20), method), np.random.default_rng(0)
    (_, info), held, steepest = envs.reset(seed=0), np.zeros((20, 2)), 0.0
    for _ in range(300):
        states, held = info["state"], np.where(random.random((20, 1)) < 0.1, random.uniform(-1, 1, (20, 2)), held)
        *_, info = envs.step(held)
        path = path_of("Quadrotor", states, info["executed_action"].astype(float), np.linspace(0, 0.05, 10))
        discs = states[:, 8:].reshape(20, -1, 3)
        assert (np.linalg.norm(path[:, :, None] - discs[..., :2], axis=3) >= discs[..., 2] + 0.15).all()
        assert abs(path).max() <= 3 - 0.15
        steepest = max(steepest, abs(states[:, 4]).max())
    assert steepest > 0.5


def test_all_three_wrappers_agree_and_charge_each_agent():
    options, states = (
        {"num_agents": 6, "density": 3.0},
        make("MultiAgent", num_agents=6, density=3.0).reset(seed=0)[1]["state"],
    )
    states[:, :4] = [[x, 0, 0, 0] for x in np.linspace(-0.85, 0.85, 6)]
    states[:, -1] = 2.0
    action, start = np.sign(-states[:, :2]).astype(np.float32), {"state": states}
    bare, single = make("MultiAgent", **options), sw.SafeAction(make("MultiAgent", **options), penalty=2.0)
    native = sw.vector.SafeAction(gym.make_vec("SafeWrappers/MultiAgent-v0", 2, **options), penalty=2.0)
    sb3 = VecSafeAction(make_vec_env("SafeWrappers/MultiAgent-v0", 2, env_kwargs=options), penalty=2.0)
    for env in (bare, single, native):
        env.reset(options=start)
    sb3.set_options(start)
    sb3.reset()
    _, reward, _, _, info = single.step(action)
    assert info["filter_correction"].max() > 0
    unpenalised = bare.step(info["executed_action"])[-1]["agent_rewards"]
    np.testing.assert_allclose(
        info["agent_rewards"], unpenalised - 2 * np.linalg.norm(info["executed_action"] - action, axis=1), atol=1e-6
    )
    assert reward == pytest.approx(info["agent_rewards"].mean())
    (_, rewards, _, _, rows), (_, more_rewards, _, infos) = native.step([action] * 2), sb3.step(np.array([action] * 2))
    np.testing.assert_allclose([*rewards, *more_rewards], reward, atol=1e-6)
    for key in ("executed_action", "filter_status", "filter_stalled", "agent_rewards", "state"):
        np.testing.assert_allclose([rows[key][1], infos[1][key]], [info[key]] * 2)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_vector_form_filters_across_resets(mode):
    native = gym.make_vec("SafeWrappers/MultiAgent-v0", 3, num_agents=8, max_episode_steps=20, autoreset_mode=mode)
    envs, layouts = sw.vector.SafeAction(native, observe_state=True, recoverable_starts=True), set()
    observations, _ = envs.reset(seed=0)
    for _ in range(70):
        observations, _, _, _, info = envs.step(seek(observations["state"], 0.0, speed=5.0))
        assert observations in envs.observation_space
        assert not info["cost"].any()
        layouts.add(info["goal"][0].tobytes())
    assert len(layouts) == 4


def test_the_pettingzoo_view_passes_its_own_tests():
    def view():
        return ParallelView(sw.SafeAction(make("MultiAgent", num_agents=4, max_episode_steps=30)))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        parallel_api_test(view(), num_cycles=100)
        parallel_seed_test(view)


@both_envs
def test_the_picture_shows_each_of_many_agents(name):
    env = make(name, num_agents=256, render_mode="rgb_array")
    state = env.reset(seed=0)[1]["state"]
    x, y = (state[:, :2] * [304, -304] / state[0, -1] + [320, 348]).astype(int).T
    frame = env.render()
    assert (frame[y + 2, x, 2].astype(int) - frame[y + 2, x, 0] > 60).all()
    assert np.array_equal(pickle.loads(pickle.dumps(env.unwrapped)).render(), frame)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"400 agents .* side is 5 m, which holds 121"):
        make("MultiAgent", num_agents=400, density=16.0)
    with pytest.raises(ValueError, match="from 1 to 16,384"):
        make("Quadrotor", num_agents=10**9)
    with pytest.raises(ValueError, match="layout must be"):
        make("MultiAgent", layout="ring")
    with pytest.raises(ValueError, match="fewer environments"):
        gym.make_vec("SafeWrappers/MultiAgent-v0", 10**6)
