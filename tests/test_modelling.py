import json
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from others import Judged, pendulum, reckless
from stable_baselines3.common.env_util import make_vec_env

import safe_wrappers as sw
from safe_wrappers.sb3 import VecSafeAction


class Cart(gym.Env):
    """NumPy only: drag, a hill and a motor that fades with speed, before a wall at 2. The rest is optional."""

    observation_space, action_space, dt = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Box(-1, 1, (1,)), 0.05

    def __init__(self, noise=0.0, lag=0.0):
        self.noise, self.lag = noise, lag

    @staticmethod
    def terms(x, v):
        return np.array([v, -0.3 * v * abs(v) + 0.3 * np.exp(-(x**2))]), np.array([[0.0], [2 / (1 + 0.2 * v**2)]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.motor, self.steps = self.np_random.uniform(-1, 1, 2), 0.0, 0
        return np.float32(self.state), self.report()

    def step(self, action):
        self.motor, self.steps = self.lag * self.motor + (1 - self.lag) * float(action[0]), self.steps + 1
        for _ in range(5):
            f, g = self.terms(*self.state)
            f, g = self.terms(*self.state + self.dt / 10 * (f + g[:, 0] * self.motor))
            self.state = self.state + self.dt / 5 * (f + g[:, 0] * self.motor)
        self.state[1] += self.noise * self.np_random.uniform(-1, 1)
        return np.float32(self.state), 0.0, False, self.steps >= 150, self.report()

    def report(self):
        (f, g), x = self.terms(*self.state), self.state[0]
        return {"f": f, "g": g, "h0": 4 - x**2, "grad_h0": [-2 * x, 0.0], "grad_Lf_h0": -2 * self.state[::-1]}


def walls(x):
    return 4 - x[0] ** 2


def furthest(env, steps=1500):
    env.reset(seed=0)
    places = []
    for step in range(steps):
        places.append(abs((result := env.step([(-1.0) ** (step // 110)]))[0][0]))
        if result[3]:
            env.reset()
    return max(places)


@pytest.mark.parametrize("name", ["PointMass", "Unicycle", "Quadrotor"])
@pytest.mark.parametrize("method", [sw.DYSFilter, sw.ScaledFilter])
def test_rows_from_info_are_those_of_the_torch_model(name, method):
    env = gym.make(f"SafeWrappers/{name}-v0")
    system = sw.reported_system(env.reset(seed=0)[1], dt=env.unwrapped.dt, low=-1, high=1)
    from_info, from_torch = method(system, guard=False), method(env.unwrapped.system, guard=False)
    env.action_space.seed(0)
    for _ in range(20):
        info = env.step(env.action_space.sample())[-1]
        for ours, theirs in zip(
            from_info.rows(system.reports.state(info)), from_torch.rows(info["state"]), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_a_numpy_environment_is_filtered_from_its_info_by_each_wrapper():
    plain = {"filter": lambda system: sw.DYSFilter(system, guard=False, cap_gains=False), "guard": False}
    single = sw.SafeAction(Cart(), **plain)
    vector = sw.vector.SafeAction(gym.vector.SyncVectorEnv([Cart]), **plain)
    sb3 = VecSafeAction(make_vec_env(Cart, 1, seed=0), **plain)
    single.reset(seed=0), vector.reset(seed=0), sb3.seed(0), sb3.reset()
    for _ in range(140):
        (x, v), push = single.unwrapped.state, np.ones((1, 1), np.float32)
        (f, g), alpha = Cart.terms(x, v), single.filter.gains["alpha"][0]
        limit = (alpha**2 * (4 - x**2) - 4 * alpha * x * v - 2 * v**2 - 2 * x * f[1]) / (2 * x * g[1, 0])
        expected = np.clip(limit, -1, 1) if x > 0 else 1
        executed = single.step(push[0])[-1], vector.step(push)[-1], sb3.step(push)[-1][0]
        np.testing.assert_allclose([info["executed_action"].item() for info in executed], expected, atol=1e-5)
    assert single.unwrapped.state[0] == pytest.approx(2, abs=0.01)


def test_the_info_route_is_taken_knowingly_and_names_what_is_wrong():
    info = Cart().reset(seed=0)[1]
    with pytest.raises(ValueError, match="pass guard=False"):
        sw.SafeAction(Cart())
    with pytest.raises(ValueError, match="Pass guard=False"):
        sw.DYSFilter(sw.reported_system(info, dt=0.1))
    with pytest.raises(ValueError, match="no state can be certified"):
        sw.SafeAction(Cart(), guard=False, recoverable_starts=True).reset()
    with pytest.raises(ValueError, match="info lacks f, g, h0"):
        sw.SafeAction(gym.make("Pendulum-v1"), guard=False)
    with pytest.raises(ValueError, match=r"grad_h0 \(3,\)"):
        sw.reported_system(info | {"grad_h0": np.ones(3)}, dt=0.1)
    with pytest.raises(ValueError, match="now appears"):
        sw.reported_system(info, dt=0.1).reports.state(info | {"g": np.ones((2, 1))})


@pytest.mark.parametrize("name", ["PointMass", "Unicycle"])
def test_a_learned_model_finds_the_true_physics_far_outside_its_data(name):
    env = gym.make(f"SafeWrappers/{name}-v0")
    true = env.unwrapped.system
    model = sw.learn_model(env, true.h0, steps=2000)
    assert model.report.good
    assert model.system.compiled
    for x in torch.randn(10, 18, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 10:
        torch.testing.assert_close(model.system.f(x), true.f(x), atol=1e-5, rtol=0)
        torch.testing.assert_close(model.system.g(x), true.g(x).double(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("noise", [0.0, 0.003])
def test_physics_that_the_library_lacks_is_fitted_closely_enough_to_stay_safe(noise):
    class Counted(Cart):
        crossings = 0

        def step(self, action):
            step = super().step(action)
            Counted.crossings += abs(self.state[0]) > 2
            return step

    model = sw.learn_model(Counted(noise), walls, steps=4000)
    assert model.report.violations == Counted.crossings > 0
    assert f"cost {Counted.crossings} violations" in str(model.report)
    assert noise < model.system.disturbance[1] < 3 * noise + 0.005
    assert 1.8 < furthest(sw.SafeAction(Cart(noise), sw.DYSFilter(model.system))) <= 2


def test_a_hidden_state_gives_a_model_that_says_it_is_not_good_enough():
    report = sw.learn_model(Cart(lag=0.8), walls, steps=1000).report
    assert not report.good
    assert "NOT good enough" in str(report)


def test_a_saved_model_opens_and_a_damaged_one_is_refused(tmp_path):
    model = sw.learn_model(gym.make("Pendulum-v1"), pendulum.margin, steps=1500)
    model.save(path := tmp_path / "model.json")
    loaded, states = sw.LearnedModel.load(path, pendulum.margin), np.random.default_rng(0).uniform(-0.1, 0.1, (50, 2))
    assert loaded.report == model.report
    np.testing.assert_array_equal(*(sw.DYSFilter(each.system)(states, [2.0]).action for each in (model, loaded)))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        sw.LearnedModel.load(path, pendulum.margin)
    path.write_text(path.read_text()[:100])
    with pytest.raises(ValueError, match="damaged"):
        sw.LearnedModel.load(path, pendulum.margin)


def test_a_model_stored_in_format_1_keeps_the_pendulum_up():
    flt = sw.DYSFilter(sw.LearnedModel.load(Path(__file__).parent / "stored/pendulum-1.json", pendulum.margin).system)
    judged = Judged("Pendulum-v1", flt)
    assert reckless(sw.SafeAction(judged, flt), 1000, hold=30).max() == sw.Status.BACKUP
    assert judged.violations == 0


def test_data_that_cannot_teach_is_refused():
    random = np.random.default_rng(0)
    states, actions = random.normal(size=(600, 2)), random.normal(size=(600, 2))
    after = states + 0.1 * actions
    assert sw.learn_model(None, walls, dt=0.1, data=(states, actions, after)).report.terms == 2
    for data, message in [
        ((states[:50], actions[:50], after[:50]), "too little data"),
        ((states, actions * [1, 0], after), "Action 1 never varies in"),
        ((states, -2 * states, after), "never varies on its own"),
        ((states, actions, after[:, :1]), "data has shapes"),
        ((states, actions, after * np.nan), "NaN"),
        ((states, actions, states), "never changes"),
    ]:
        with pytest.raises(ValueError, match=message):
            sw.learn_model(None, walls, dt=0.1, data=data)
    with pytest.raises(ValueError, match="margin's sign"):
        sw.learn_model(Cart(), lambda x: -walls(x))
    with pytest.raises(ValueError, match="state cannot be found"):
        sw.learn_model(gym.make("FrozenLake-v1"), walls, dt=1)


def skipping_frames(env):
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: step(action) and step(action)
    return env


@pytest.mark.parametrize(
    ("change", "wrapper", "reader"),
    [
        ({"step": None}, gym.Wrapper, None),
        ({"step": None, "dt": 0.1}, gym.Wrapper, None),
        ({}, skipping_frames, None),
        ({}, gym.Wrapper, lambda env: env.unwrapped.state / [1, 8]),
    ],
    ids=["integrator", "dt", "frame skip", "normalised"],
)
def test_a_wrong_model_is_noticed_before_training_and_once_during_it(change, wrapper, reader):
    env, system = wrapper(gym.make("Pendulum-v1")), pendulum.system.replace(**change)
    with pytest.raises(ValueError, match=r"does not match.*wrong dt.*frame skip.*integrator.*normalised"):
        sw.check_system(env, system, state=reader)
    safe = sw.SafeAction(env, sw.DYSFilter(system), state=reader, recoverable_starts=True)
    safe.reset(seed=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        infos = [safe.step([0.5])[-1] for _ in range(5)]
    assert [each.category for each in caught].count(sw.ModelMismatchWarning) == 1
    assert all(info["model_mismatch"] and info["model_error"] > 1e-5 for info in infos)


@pytest.mark.parametrize("kind", ["NextStep", "SameStep", "sb3"])
def test_vector_wrappers_take_no_reset_for_a_mismatch_and_report_a_real_one_in_its_row(kind):
    flt, options = sw.DYSFilter(pendulum.system), {"max_episode_steps": 3}
    if kind == "sb3":
        envs = VecSafeAction(make_vec_env("Pendulum-v1", 2, env_kwargs=options), flt, recoverable_starts=True)
    else:
        inner = gym.make_vec("Pendulum-v1", 2, vector_kwargs={"autoreset_mode": kind}, **options)
        envs = sw.vector.SafeAction(inner, flt, recoverable_starts=True)
    envs.reset()
    for _ in range(12):
        envs.step(np.ones((2, 1)))
    envs.unwrapped.envs[1].unwrapped.m = 1.1
    with pytest.warns(sw.ModelMismatchWarning):
        info = envs.step(np.ones((2, 1)))[-1]
    assert list([each["model_mismatch"] for each in info] if kind == "sb3" else info["model_mismatch"]) == [False, True]


def test_the_check_passes_a_right_model_and_finds_a_margin_that_misses_a_hazard():
    env = gym.make("SafeWrappers/PointMass-v0")
    result = sw.check_system(env, system := env.unwrapped.system)
    assert (result.recoverable_starts, result.uncertified_steps) == (1, 0)
    assert 0 <= result.least_margin < 0.01
    with pytest.raises(ValueError, match="leaves out something"):
        sw.check_system(env, system.replace(h0=lambda x: system.h0(x)[4:]))
    with pytest.raises(ValueError, match="A margin fell"):
        sw.check_system(gym.make("Pendulum-v1"), sw.DYSFilter(pendulum.system, alpha=20, guard=False))
