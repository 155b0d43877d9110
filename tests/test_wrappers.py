import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from toys import Line, integrator, wall_filter

import safe_wrappers as sw
from safe_wrappers import Status
from safe_wrappers.sb3 import NativeVecEnv, VecSafeAction

POINT_MASS = "safe_wrappers:SafeWrappers/PointMass-v0"
PUSH = np.ones((2, 1), np.float32)


def two_lines(**options):
    """The first ends at once near the wall and restarts at 0; the second is at 0.8 after one step."""
    return [partial(Line, [0.98, 0.0], length=1, **options), partial(Line, [0.7 / 0.9], **options)]


@pytest.mark.parametrize("source", ["info", "attribute", "function"])
def test_a_step_is_filtered_reported_and_penalised(source):
    inner = Line([0.75], reports=source == "info")
    read = (lambda env: env.unwrapped.state) if source == "function" else None
    env = sw.SafeAction(inner, wall_filter(), state=read, penalty=2, observe_state=True)
    env.reset()
    action = np.ones(1, np.float32)
    assert env.action(action) == 0.25
    observation, reward, _, _, info = env.step(action)
    assert inner.received == [0.25]
    assert action == 1
    assert (info["executed_action"], info["filter_correction"], info["cost"]) == ([0.25], 0.75, 0)
    assert info["filter_status"] is Status.CORRECTED
    assert reward == 1 - 2 * 0.75
    assert observation["state"] == pytest.approx([0.775])
    assert observation in env.observation_space


@pytest.mark.filterwarnings("ignore:.*(different from the unwrapped|infinity)")
def test_the_wrapped_environment_passes_the_checker_and_pickles():
    env = sw.SafeAction(gym.make(POINT_MASS), "scaled", observe_state=True)
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    twin = pickle.loads(pickle.dumps(env))
    for _ in range(30):
        np.testing.assert_array_equal(twin.step(np.ones(2))[0]["state"], env.step(np.ones(2))[0]["state"])
    assert isinstance(gym.make(env.spec).filter, sw.ScaledFilter)


def test_a_third_party_environment_is_kept_safe():
    system = sw.System(
        lambda x: torch.stack([x[1], 15 * x[0].sin()]),
        lambda x: torch.tensor([[0.0], [3.0]]),
        lambda x: x[0].cos() - np.cos(0.3),
        step=lambda x, u: torch.stack([x[0] + 0.05 * (w := x[1] + 0.05 * (15 * x[0].sin() + 3 * u[0])), w]),
        **{"state_dim": 2, "dt": 0.05},
    )
    env = sw.SafeAction(gym.make("Pendulum-v1"), sw.DYSFilter(system), recoverable_starts=True)
    for seed in range(4):
        env.reset(seed=seed)
        heights = [env.step(np.array([2.0 * (-1) ** seed]))[0][0] for _ in range(200)]
        assert 0.29 < np.arccos(min(heights)) <= 0.3


@pytest.mark.parametrize("bounds", [{"low": None, "high": None}, {"low": -9, "high": lambda x: 9 + 0 * x}])
def test_the_action_spaces_bounds_go_inside_the_filter(bounds):
    env = sw.SafeAction(Line([-50.0], limit=0.5), sw.DYSFilter(integrator(lambda x: 1 - x, **bounds)))
    assert env.filter([-50.0], [[7.0], [-7.0]]).action.tolist() == [[0.5], [-0.5]]


@pytest.mark.parametrize("action", [[np.nan], [np.inf], [1.0, 1.0], 1.0])
def test_a_bad_action_never_reaches_the_environment(action):
    env = sw.SafeAction(Line(), wall_filter())
    env.reset()
    with pytest.raises(ValueError, match=r"NaN or infinite|has shape"):
        env.step(np.array(action))
    assert env.unwrapped.received == []


def test_other_mistakes_are_named():
    with pytest.raises(gym.error.ResetNeeded):
        sw.SafeAction(Line(), wall_filter()).step(PUSH[0])
    with pytest.raises(ValueError, match="unbounded"):
        sw.SafeAction(Line(limit=np.inf), sw.DYSFilter(integrator(lambda x: 1 - x, low=None)))
    switches = Line()
    switches.action_space = gym.spaces.MultiBinary(1)
    with pytest.raises(TypeError, match="Box"):
        sw.SafeAction(switches, wall_filter())
    with pytest.raises(ValueError, match="no `system`"):
        sw.SafeAction(Line())
    with pytest.raises(ValueError, match="Unknown filter"):
        sw.SafeAction(gym.make(POINT_MASS), "cbf")
    with pytest.raises(ValueError, match="1 input"):
        sw.SafeAction(gym.make(POINT_MASS), wall_filter())
    with pytest.raises(ValueError, match="penalty"):
        sw.SafeAction(Line(), wall_filter(), penalty=-1)
    with pytest.raises(ValueError, match=r"state has shape \(2,\)"):
        sw.SafeAction(gym.make("Pendulum-v1"), wall_filter(), observe_state=True).reset()
    with pytest.raises(TypeError, match=r"DYSFilter\(system\)"):
        sw.SafeAction(Line(), wall_filter().system)


def test_a_six_value_step_names_the_adapter():
    class WithCost(Line):
        def step(self, action):
            return (*super().step(action), 1.0)

    env = sw.SafeAction(WithCost(), wall_filter())
    env.reset()
    with pytest.raises(ValueError, match="SafetyGymnasium2Gymnasium"):
        env.step(PUSH[0])


@pytest.mark.parametrize(
    "alter",
    [
        wrappers.ClipAction,
        partial(wrappers.RescaleAction, min_action=np.float32(0), max_action=np.float32(1)),
        partial(wrappers.StickyAction, repeat_action_probability=0.1),
        partial(wrappers.RepeatAction, num_repeats=2),
        wrappers.MaxAndSkipObservation,
    ],
)
def test_wrappers_that_alter_actions_are_refused_below_the_filter(alter):
    def make():
        return wrappers.TimeLimit(alter(Line()), 5)

    for wrap, inner in (
        (sw.SafeAction, make()),
        (sw.vector.SafeAction, SyncVectorEnv([make])),
        (sw.vector.SafeAction, AsyncVectorEnv([make])),
        (sw.vector.SafeAction, wrappers.vector.ClipAction(SyncVectorEnv([Line]))),
        (VecSafeAction, DummyVecEnv([make])),
    ):
        with pytest.raises(ValueError, match="below the filter"):
            wrap(inner, wall_filter())
        inner.close()


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_sb3_trains_behind_the_wrapper(algorithm):
    envs = make_vec_env(lambda: sw.SafeAction(Line([0.9], length=50), wall_filter()), 2)
    assert envs.action_space == Line().action_space
    algorithm("MlpPolicy", envs, seed=0, **({"n_steps": 64} if algorithm is PPO else {})).learn(128)
    assert 0 < max(envs.get_attr("received")[0]) < 1
    envs.env_method("set_penalty", 10.0)
    assert (envs.step(PUSH * 50)[1] < 0).all()


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("reports", [True, False])
def test_each_auto_reset_mode_filters_from_the_new_state(kind, mode, reports):
    envs = sw.vector.SafeAction(
        kind(two_lines(reports=reports), autoreset_mode=mode), wall_filter(), observe_state=True
    )
    envs.reset()
    *_, info = envs.step(PUSH)
    second = 0.2
    if mode == AutoresetMode.NEXT_STEP:
        _, rewards, _, _, info = envs.step(np.array([[np.nan], [1]]))
        assert info["_filter_status"].tolist() == [False, True]
        assert (info["filter_status"][0], info["filter_correction"][0], rewards[0]) == (Status.UNCHANGED, 0, 0)
        second = 0.18
    elif mode == AutoresetMode.SAME_STEP:
        assert info["final_info"]["executed_action"][0] == pytest.approx([0.02])
        assert info["final_obs"][0] in envs.single_observation_space
    else:
        envs.reset(options={"reset_mask": np.array([True, False])})
    observations, *_, info = envs.step(PUSH)
    executed = info["executed_action"] + info.get("final_info", {}).get("executed_action", 0)
    assert executed.ravel() == pytest.approx([1, second])
    assert observations in envs.observation_space
    envs.close()


def native(makers):
    return NativeVecEnv(SyncVectorEnv(makers, autoreset_mode="SameStep"))


@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv, native, lambda makers: VecNormalize(DummyVecEnv(makers))])
def test_sb3s_auto_reset_filters_from_the_new_state(kind):
    envs = VecSafeAction(kind(two_lines()), wall_filter(), observe_state=True)
    envs.reset()
    observations, _, dones, infos = envs.step(PUSH)
    assert dones.tolist() == [True, False]
    assert infos[0]["terminal_observation"]["state"] == pytest.approx([0.982])
    assert observations["state"].ravel() == pytest.approx([0, 0.8])
    assert [info["executed_action"][0] for info in envs.step(PUSH)[3]] == pytest.approx([1, 0.2])
    envs.close()


def test_vector_wrappers_make_one_call_per_step(monkeypatch):
    calls, original = [], sw.SafetyFilter.__call__
    monkeypatch.setattr(sw.SafetyFilter, "__call__", lambda *arguments: calls.append(1) or original(*arguments))
    for envs in (sw.vector.SafeAction(gym.make_vec(POINT_MASS, 8)), VecSafeAction(make_vec_env(POINT_MASS, 8))):
        envs.reset()
        envs.step(np.ones((8, 2)))
    assert len(calls) == 2


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_filter_works_inside_workers(context):
    flt = wall_filter()
    envs = AsyncVectorEnv([lambda: sw.SafeAction(Line([0.75]), flt)] * 2, context=context)
    envs.reset()
    assert envs.step(PUSH)[-1]["executed_action"].ravel().tolist() == [0.25, 0.25]
    envs.close()


def test_resets_are_redrawn_until_they_are_recoverable():
    makers = [partial(Line, [2.0, 3.0, 0.5, 4.0, 0.25], length=1), partial(Line, [-1.0])]
    options = {"filter": wall_filter(), "recoverable_starts": True}
    assert sw.SafeAction(makers[0](), **options).reset()[0] == 0.5

    for mode, steps in ((AutoresetMode.SAME_STEP, 1), (AutoresetMode.NEXT_STEP, 2)):
        envs = sw.vector.SafeAction(SyncVectorEnv(makers, autoreset_mode=mode), **options)
        assert envs.reset()[0].ravel().tolist() == [0.5, -1]
        observations, *_, info = [envs.step(0 * PUSH) for _ in range(steps)][-1]
        assert observations.ravel().tolist() == info["state"].ravel().tolist() == [0.25, -1]

    envs = VecSafeAction(DummyVecEnv(makers), **options)
    assert envs.reset().ravel().tolist() == [0.5, -1]
    assert envs.step(0 * PUSH)[0].ravel().tolist() == [0.25, -1]
    assert envs.step(PUSH)[3][0]["executed_action"] == 0.75

    with pytest.raises(RuntimeError, match="None of 1,000 resets"):
        sw.SafeAction(Line([2.0]), **options).reset()


def test_a_dict_observation_is_flattened_beside_the_state():
    inner = wrappers.TimeAwareObservation(wrappers.TimeLimit(Line([0.5]), 9), flatten=False)
    for env in (sw.SafeAction(inner, wall_filter(), observe_state=True), sw.ObserveState(inner)):
        assert env.reset()[0]["obs"].tolist() == [0.5, 0]
