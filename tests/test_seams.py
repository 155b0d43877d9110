"""Set-ups in which an action could slip past the filter, or a start past its check."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from sb3_contrib import MaskablePPO
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper
from toys import Line, double_integrator, integrator, wall_filter

import safe_wrappers as sw
from safe_wrappers.sb3 import NativeVecEnv, VecSafeAction

PUSH = np.ones((2, 1), np.float32)
Forked = partial(SubprocVecEnv, start_method="fork")


def native(makers):
    return NativeVecEnv(SyncVectorEnv(makers, autoreset_mode="SameStep"))


class Hidden(gym.vector.VectorEnv):
    """A same-step vector that does not say so, or says otherwise."""

    def __init__(self, makers, metadata, shows_final):
        self.inner, self.metadata, self.shows_final = (
            SyncVectorEnv(makers, autoreset_mode="SameStep"),
            metadata,
            shows_final,
        )
        for name in (
            "num_envs",
            "single_observation_space",
            "single_action_space",
            "observation_space",
            "action_space",
        ):
            setattr(self, name, getattr(self.inner, name))

    def reset(self, **options):
        return self.inner.reset(**options)

    def step(self, actions):
        *rest, info = self.inner.step(actions)
        return *rest, {key: value for key, value in info.items() if self.shows_final or "final" not in key}


@pytest.mark.parametrize("metadata", [{}, {"autoreset_mode": AutoresetMode.NEXT_STEP}])
@pytest.mark.parametrize("shows_final", [True, False])
@pytest.mark.filterwarnings("ignore::safe_wrappers.ModelMismatchWarning")
def test_the_first_action_after_a_reset_is_filtered_whatever_the_metadata_says(metadata, shows_final):
    envs = sw.vector.SafeAction(Hidden([partial(Line, [0.75], length=1)] * 2, metadata, shows_final), wall_filter())
    envs.reset()
    for _ in range(3):
        envs.step(PUSH)
    assert envs.unwrapped.inner.envs[0].received == [0.25] * 3


def test_a_second_vector_does_not_change_the_firsts_mode():
    makers = [partial(Line, [0.75], length=1)] * 2
    first = SyncVectorEnv(makers, autoreset_mode="SameStep")
    first.metadata = first.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}  # as where the two share it
    envs = VecSafeAction(NativeVecEnv(first), wall_filter())
    envs.reset()
    assert [envs.step(PUSH)[3][0]["executed_action"] for _ in range(2)] == [0.25, 0.25]


def test_the_state_in_which_an_episode_ended_causes_no_warning():
    class Crashing(Line):
        def step(self, action):
            *rest, info = super().step(action)
            return *rest, info | {"state": np.array([self.wreck])}

    for wreck in (2.0, np.nan):
        Crashing.wreck = wreck
        envs = sw.vector.SafeAction(
            SyncVectorEnv([partial(Crashing, length=1)] * 2), sw.DYSFilter(wall_filter().system)
        )
        envs.reset()
        with pytest.warns(sw.ModelMismatchWarning):
            envs.step(PUSH)
        assert not envs.step(PUSH)[-1]["_filter_status"].any()


class Doubling(gym.Wrapper):
    def step(self, action):
        return self.env.step(2 * action)


class Twice(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class Rescaling(Doubling):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Box(-0.5, 0.5, (1,))


class Halving(gym.ActionWrapper):
    def action(self, action):
        return action / 2


class Converting(gym.ActionWrapper):
    def action(self, action):
        return torch.as_tensor(action)


class Shaping(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action.double().tolist())
        return observation, reward - 1, *rest


SET_UPS = {
    "single": lambda make: SyncVectorEnv([lambda: sw.SafeAction(make(), wall_filter())] * 2),
    "sync": lambda make: sw.vector.SafeAction(SyncVectorEnv([make] * 2), wall_filter()),
    "async": lambda make: sw.vector.SafeAction(AsyncVectorEnv([make] * 2), wall_filter()),
    "dummy": lambda make: VecSafeAction(DummyVecEnv([make] * 2), wall_filter()),
    "subprocess": lambda make: VecSafeAction(Forked([make] * 2), wall_filter()),
    "native": lambda make: VecSafeAction(native([make] * 2), wall_filter()),
}


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("alter", [Rescaling, partial(wrappers.RepeatAction, num_repeats=2), wrappers.Autoreset])
def test_what_shows_in_a_wrappers_type_is_refused_when_the_filter_is_built(set_up, alter):
    with pytest.raises(ValueError, match=r"below the filter.*outside it"):
        SET_UPS[set_up](lambda: wrappers.TimeLimit(alter(Line()), 5))


@pytest.mark.parametrize("set_up", ["single", "sync", "async", "dummy", "native"])
@pytest.mark.parametrize("alter", [Doubling, Halving, Twice])
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_an_action_that_a_users_wrapper_alters_never_arrives(set_up, alter):
    lines = []
    envs = SET_UPS[set_up](lambda: alter(lines.append(Line([0.75])) or lines[-1]))
    envs.reset()
    with pytest.raises(ValueError, match=f"{alter.__name__} changes or repeats"):
        envs.step(PUSH)
    assert [action for line in lines for action in line.received] in ([], [0.25])


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_users_wrapper_that_leaves_actions_alone_is_accepted(set_up):
    envs = SET_UPS[set_up](lambda: Converting(Shaping(Line([0.75], length=2))))
    envs.reset()
    assert [envs.step(PUSH)[1].tolist() for _ in range(2)] == [[0, 0]] * 2
    envs.close()


def test_batched_wrappers_are_held_to_the_same():
    class VecDoubling(VecEnvWrapper):
        reset, step_wait = (lambda self: self.venv.reset()), (lambda self: self.venv.step_wait())

        def step_async(self, actions):
            self.venv.step_async(2 * actions)

    class VectorDoubling(gym.vector.VectorWrapper):
        def step(self, actions):
            return self.env.step(2 * actions)

    for envs in (
        VecSafeAction(VecDoubling(DummyVecEnv([Line] * 2)), wall_filter()),
        sw.vector.SafeAction(VectorDoubling(SyncVectorEnv([Line] * 2)), wall_filter()),
    ):
        envs.reset()
        with pytest.raises(ValueError, match="Doubling changes"):
            envs.step(PUSH)
    with pytest.raises(ValueError, match=r"DictInfoToList.*outside it"):
        sw.vector.SafeAction(wrappers.vector.DictInfoToList(SyncVectorEnv([Line] * 2)), wall_filter())


def test_reported_models_must_share_their_time_step():
    envs = DummyVecEnv([partial(gym.make, "SafeWrappers/PointMass-v0", dt=dt) for dt in (0.01, 0.3)])
    envs.set_attr("system", None)
    with pytest.raises(ValueError, match="differ in dt"):
        VecSafeAction(envs, guard=False)


def test_starts_are_not_redrawn_where_that_would_go_wrong():
    pole = sw.System(lambda x: 0 * x, lambda x: torch.ones(4, 1), lambda x: x[0], state_dim=4, low=-1, high=1, dt=0.02)
    with pytest.raises(ValueError, match=r"ignores reset_mask.*sync"):
        sw.vector.SafeAction(
            gym.make_vec("CartPole-v1", 8), sw.DYSFilter(pole), state=lambda envs: envs.state.T, recoverable_starts=True
        )
    redrawing = partial(sw.vector.SafeAction, filter=wall_filter(), recoverable_starts=True)
    for below in (wrappers.vector.RecordEpisodeStatistics, wrappers.vector.NormalizeObservation):
        with pytest.raises(ValueError, match=f"{below.__name__} outside it"):
            redrawing(below(SyncVectorEnv([Line] * 2)))
    with pytest.raises(ValueError, match="autoreset_mode"):
        redrawing(Hidden([Line] * 2, {}, True))
    with pytest.raises(ValueError, match="before NativeVecEnv"):
        VecSafeAction(native([Line] * 2), wall_filter(), recoverable_starts=True)


def test_redrawn_starts_keep_their_own_observations_statistics_and_options():
    makers = [partial(Line, [2.0, 0.5, 3.0, 0.25], length=3), partial(Line, [-1.0], length=5)]
    inner = wrappers.vector.TransformObservation(SyncVectorEnv(makers, copy=False), lambda seen: -seen)
    envs = wrappers.vector.RecordEpisodeStatistics(sw.vector.SafeAction(inner, wall_filter(), recoverable_starts=True))
    assert envs.reset()[0].ravel().tolist() == [-0.5, 1]
    steps = [envs.step(0 * PUSH) for _ in range(5)]
    assert steps[3][0].ravel().tolist() == [-0.25, 1]
    assert (steps[2][-1]["episode"]["l"][0], steps[4][-1]["episode"]["l"][1]) == (3, 5)

    class Placed(Line):
        def reset(self, *, seed=None, options=None):
            self.options = options
            return super().reset(seed=seed)

    envs = VecSafeAction(DummyVecEnv([partial(Placed, [2.0, 0.5])]), wall_filter(), recoverable_starts=True)
    envs.set_options({"level": 3})
    assert (envs.reset().item(), envs.get_attr("options")) == (0.5, [{"level": 3}])


class Goal(Line):
    def __init__(self):
        super().__init__([0.75], length=4)
        self.observation_space = spaces.Dict(
            dict.fromkeys(("observation", "achieved_goal", "desired_goal"), self.observation_space)
        )

    def reset(self, *, seed=None, options=None):
        seen, info = super().reset(seed=seed)
        return dict.fromkeys(self.observation_space, seen), info

    def step(self, action):
        seen, *rest = super().step(action)
        return dict.fromkeys(self.observation_space, seen), *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.ones(len(achieved_goal))


@pytest.mark.parametrize("batched", [True, False])
def test_her_keeps_the_penalty(batched):
    def replayed(**options):
        inner = DummyVecEnv([Goal]) if batched else Goal()
        env = (VecSafeAction if batched else sw.SafeAction)(inner, wall_filter(), penalty=2.0)
        model = SAC(
            "MultiInputPolicy",
            env,
            replay_buffer_class=HerReplayBuffer,
            replay_buffer_kwargs=options,
            buffer_size=99,
            seed=0,
        )
        return model.learn(40).replay_buffer.sample(200)

    samples = replayed(copy_info_dict=True)
    corrections = (samples.actions - (1 - samples.observations["observation"])).relu()
    np.testing.assert_allclose(samples.rewards, 1 - 2 * corrections, atol=1e-5)
    assert corrections.max() > 0.3
    with pytest.raises(ValueError, match="copy_info_dict"):
        replayed()


@pytest.mark.parametrize("count", [3, 60])
def test_a_swarms_least_margin_includes_its_pairs(count):
    envs = sw.vector.SafeAction(gym.make_vec("safe_wrappers:SafeWrappers/MultiAgent-v0", 2, num_agents=count))
    envs.reset(seed=0)
    for _ in range(20):
        info = envs.step(envs.unwrapped.demonstrate())[-1]
    system, states = envs.filter.system, torch.tensor(info["state"])
    pairs = np.array(
        [
            [[float(system.h0(a, b)) if i != j else np.inf for j, b in enumerate(swarm)] for i, a in enumerate(swarm)]
            for swarm in states
        ]
    )
    own = system.agent.margins(states).min(axis=-1)
    near = (count == 3) | (pairs.min(axis=-1) < system.contact().reach)
    np.testing.assert_allclose(info["least_margin"][near], np.minimum(own, pairs.min(axis=-1))[near], atol=1e-6)
    assert (info["least_margin"] < own).any()


def test_env_method_sets_the_penalty_of_a_batched_filter():
    batched = sw.vector.SafeAction(SyncVectorEnv([partial(Line, [0.75])] * 2, autoreset_mode="SameStep"), wall_filter())
    for envs in (SET_UPS["dummy"](partial(Line, [0.75])), NativeVecEnv(batched)):
        envs.reset()
        envs.env_method("set_penalty", 4.0)
        assert envs.step(PUSH)[1].tolist() == [-2, -2]


class Switch(Line):
    def __init__(self):
        super().__init__([0.75], length=20)
        self.action_space = spaces.Discrete(3)

    def step(self, action):
        return super().step([action - 1])


@pytest.mark.parametrize("where", ["each", "vector", "sb3"])
def test_maskable_ppo_trains_on_a_native_vector(where):
    flt, switches = sw.DYSFilter(integrator(lambda x: 1 - x)), [Switch(), Switch()]
    makers = [partial(sw.SafeAction, env, flt) if where == "each" else lambda env=env: env for env in switches]
    envs = SyncVectorEnv(makers, autoreset_mode="SameStep")
    envs = NativeVecEnv(sw.vector.SafeAction(envs, flt) if where == "vector" else envs)
    model = MaskablePPO("MlpPolicy", VecSafeAction(envs, flt) if where == "sb3" else envs, n_steps=64, seed=0).learn(
        128
    )
    executed = np.array([env.received for env in switches]) + 1
    np.testing.assert_array_equal(model.rollout_buffer.actions.reshape(2, 64), executed)
    assert not model.rollout_buffer.action_masks.all()


@pytest.mark.parametrize("method", ["dys", "scaled"])
@pytest.mark.parametrize("dt", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("source", ["system", "info"])
def test_default_gains_with_no_guard_stop_a_ram_and_still_get_close(method, dt, source):
    env = gym.make("safe_wrappers:SafeWrappers/PointMass-v0", dt=dt, max_episode_steps=round(12 / dt))
    if source == "info":
        env.unwrapped.system = None
    env = sw.SafeAction(env, method, guard=False)
    for seed in range(4):
        (_, info), truncated, gaps = env.reset(seed=seed), False, []
        while not truncated:
            position, discs = info["state"][:2], info["state"][6:].reshape(-1, 3)
            offset = (discs[0, :2] if seed % 2 else 10 * info["state"][4:6]) - position
            *_, truncated, info = env.step(offset / np.linalg.norm(offset))
            assert info["cost"] == 0
            gaps.append(info["h0"].min())
            truncated |= info["is_success"]
        assert min(gaps) < 0.25 or info["is_success"]


@pytest.mark.parametrize("method", [sw.DYSFilter, sw.ScaledFilter])
@pytest.mark.parametrize(("brake", "distance"), [(0.01, 1.0), (1.0, 1000.0), (300.0, 5.0)])
def test_gains_with_no_guard_follow_the_brakes_in_any_units(method, brake, distance):
    flt = method(double_integrator(lambda x: distance - x[0], low=-brake, high=3 * brake, dt=0.02), guard=False)
    (x, v), furthest = np.zeros(2), 0.0
    for _ in range(int(600 * (distance / brake) ** 0.5) + 200):
        u = flt(np.array([x, v]), np.array([3 * brake])).action[0]
        x, v = x + 0.02 * (v + 0.01 * u), v + 0.02 * u
        furthest = max(furthest, x)
    assert 0.8 * distance < furthest < distance
