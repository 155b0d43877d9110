"""Each environment is filtered with its own model. Contact is judged by the environments' own numbers."""

import json
import pickle
from functools import partial

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from scipy.integrate import solve_ivp
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import safe_wrappers as sw
from safe_wrappers._runtime.compiler.codegen import MachineCode
from safe_wrappers.cli import main
from safe_wrappers.sb3 import NativeVecEnv, VecSafeAction

DT = 0.1


def cart_system(mass, wall, dt=DT):
    return sw.System(
        lambda x: torch.stack([x[1], 0 * x[1]]),
        lambda x: torch.tensor([[0.0], [1.0]]) / mass,
        lambda x: wall - x[0],
        **{"state_dim": 2, "low": -1, "high": 1, "dt": dt},
    )


class Cart(gym.Env):
    """Pushed at a wall. Each episode takes the next (mass, wall), and the last repeats."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, *draws, held_in="numbers", length=90, dt=DT):
        self.draws, self.held_in, self.length, self.dt = list(draws), held_in, length, dt
        self.mass, self.wall = draws[0]
        self.tensors = torch.tensor(draws[0], dtype=torch.float64).unbind()
        self.system = cart_system(*(self.tensors if held_in == "tensors" else draws[0]), dt)
        if held_in == "attributes":
            self.system = self.system.replace(h0=lambda x: self.wall - x[0])

    def reset(self, *, seed=None, options=None):
        self.randomise(*(self.draws.pop(0) if len(self.draws) > 1 else self.draws[0]))
        self.state, self.steps = np.zeros(2), 0
        return self.state.astype(np.float32), {}

    def randomise(self, mass, wall):
        if (mass, wall) != (self.mass, self.wall) and self.held_in == "numbers":
            self.system = cart_system(mass, wall, self.dt)
        self.mass, self.wall = mass, wall
        self.tensors[0].fill_(mass), self.tensors[1].fill_(wall)

    def step(self, action):
        push = float(action[0]) / self.mass * self.dt
        self.state, self.steps = self.state + np.array([(self.state[1] + push / 2) * self.dt, push]), self.steps + 1
        return self.state.astype(np.float32), self.wall - self.state[0], False, self.steps == self.length, {}


class Singly:
    """`SafeAction` on each."""

    def __init__(self, makers, *filter, **options):
        self.envs = DummyVecEnv([lambda make=make: sw.SafeAction(make(), *filter, **options) for make in makers])

    def __getattr__(self, name):
        return getattr(self.envs, name)


def gymnasiums(kind, mode):
    return lambda makers, *filter, **options: sw.vector.SafeAction(
        kind(makers, autoreset_mode=mode), *filter, **options
    )


def sb3s(kind):
    return lambda makers, *filter, **options: VecSafeAction(kind(makers), *filter, **options)


WRAPPERS = {
    "single": Singly,
    "sync": gymnasiums(SyncVectorEnv, "SameStep"),
    "async": gymnasiums(AsyncVectorEnv, "NextStep"),
    "dummy": sb3s(DummyVecEnv),
    "subprocess": sb3s(partial(SubprocVecEnv, start_method="fork")),
    "native": sb3s(lambda makers: NativeVecEnv(SyncVectorEnv(makers, autoreset_mode="SameStep"))),
}


def gaps(envs, episodes=1, length=90):
    """The least distance to the wall in each episode of ramming, (episodes, envs)."""
    envs.reset()
    least = np.full((episodes + 1, envs.num_envs), np.inf)
    episode, columns = np.zeros(envs.num_envs, int), np.arange(envs.num_envs)
    while episode.min() < episodes:
        _, gap, *ends, _ = envs.step(np.ones((envs.num_envs, 1), np.float32))
        moved = ends[-1] | (gap != 0)  # a step that only resets has no reward
        least[episode, columns] = np.minimum(least[episode, columns], np.where(moved, gap, np.inf))
        episode += ends[-1]
    envs.close()
    return least[:-1]


def assert_just_clear(least):
    assert ((least > 0) & (least < 0.05)).all(), least


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("held_in", ["numbers", "tensors"])
def test_each_keeps_to_its_own_wall_as_resets_move_it(wrapper, held_in):
    draws = [[(1.0, 5.0), (2.0, 1.0), (0.5, 3.0)], [(1.0, 2.0), (1.0, 2.0), (2.5, 4.0)]]
    assert_just_clear(gaps(WRAPPERS[wrapper]([partial(Cart, *each, held_in=held_in) for each in draws]), 3))


@pytest.mark.parametrize("wrapper", ["sync", "subprocess"])
def test_alike_environments_that_come_to_differ_are_told_apart(wrapper):
    makers = [partial(Cart, (1.0, 5.0), later, held_in="tensors") for later in ((2.0, 1.0), (1.0, 5.0))]
    assert_just_clear(gaps(WRAPPERS[wrapper](makers), 2))


def test_many_masses_take_one_call_and_no_more_compiling_and_agree_with_a_filter_for_each(monkeypatch):
    masses = np.linspace(0.5, 2, 19).tolist()  # with 1 and 2, which algebra would simplify away
    carts = [Cart((mass, 3.0), (3 - mass, 3.0)) for mass in masses]
    envs = sw.vector.SafeAction(SyncVectorEnv([lambda cart=cart: cart for cart in carts]), "scaled")
    envs.reset()
    envs.step(np.zeros((19, 1)))
    states = np.column_stack([np.linspace(1, 2, 19), np.ones(19)])
    expected = [sw.ScaledFilter(cart_system(3 - masses[i], 3.0))(states[i], [1.0]).action for i in (0, 9, 18)]

    calls, original = [], sw.SafetyFilter.__call__
    monkeypatch.setattr(sw.SafetyFilter, "__call__", lambda *arguments: calls.append(1) or original(*arguments))
    monkeypatch.setattr(MachineCode, "__init__", None)
    envs.reset()
    for cart, state in zip(carts, states, strict=True):
        cart.state = state
    *_, info = envs.step(np.ones((19, 1)))
    np.testing.assert_allclose(info["executed_action"][::9], expected, atol=1e-5)
    assert (len(calls), info["model_mismatch"].any()) == (1, False)


def test_a_native_vector_lists_a_system_for_each_row():
    class Carts(gym.vector.VectorEnv):
        metadata, num_envs = {"autoreset_mode": "SameStep"}, 300
        single_observation_space, single_action_space = Cart.observation_space, Cart.action_space
        system = [cart_system(1.0, wall) for wall in (1.0, 2.0, 3.0)] * 100

        def reset(self, *, seed=None, options=None):
            return None, {"state": np.tile([0.9, 0.4], (300, 1))}

    envs = sw.vector.SafeAction(Carts())
    envs.reset()
    expected = [sw.DYSFilter(system)([0.9, 0.4], [1.0]).action for system in Carts.system[:3]]
    np.testing.assert_allclose(envs.actions(np.ones((300, 1))), expected * 100, atol=1e-5)
    assert expected[0] < 0 < expected[2]


def test_systems_of_different_forms_are_filtered_apart():
    makers = [partial(Cart, (1.0, wall), dt=dt) for wall, dt in ((5.0, 0.1), (2.0, 0.2), (3.0, 0.1))]
    assert_just_clear(gaps(WRAPPERS["dummy"](makers)))


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_filter_on_one_of_the_systems_gives_its_settings_to_all(kind):
    for choose in (
        lambda system: sw.DYSFilter(system, alpha=5),
        lambda system: sw.DYSFilter(system.replace(horizon=5), alpha=5),
        lambda _: partial(sw.DYSFilter, alpha=5),
    ):
        inner = kind([partial(Cart, (1.0, wall)) for wall in (5.0, 2.0)])
        envs = sw.vector.SafeAction(inner, choose(inner.get_attr("system")[0]))
        assert envs.filter.gains["alpha"] == (5, 5)
        assert_just_clear(gaps(envs))


def test_a_filter_on_another_system_is_used_as_it_is():
    with pytest.warns(UserWarning, match="will not follow"):
        envs = WRAPPERS["sync"](
            [partial(Cart, (1.0, wall)) for wall in (5.0, 2.0)], sw.DYSFilter(cart_system(1.0, 1.5))
        )
    assert_just_clear(gaps(envs) - [3.5, 0.5])


class RandomCart(Cart):
    def __init__(self, held_in):
        super().__init__((1.0, 5.0), held_in=held_in, length=40)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.draws = [(self.np_random.choice([0.5, 2.0]).item(), self.np_random.choice([0.2, 3.0]).item())]
        return super().reset()

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | {"cost": float(self.state[0] > self.wall)}


@pytest.mark.parametrize("held_in", ["tensors", "numbers"])
def test_the_trainer_checks_and_trains_each_environment_with_its_own_model(held_in, tmp_path):
    gym.register(name := f"RandomCart-{held_in}-v0", RandomCart, kwargs={"held_in": held_in})
    flags = ["--steps", "64", "--num-envs", "2", "--eval-episodes", "3", "--algo", "a2c"]
    assert main(["train", "--env", name, "--out", str(tmp_path), *flags]) == 0
    results = json.loads((tmp_path / "evaluation.json").read_text())
    assert results["violations"] == results["training_violations"] == 0


def test_a_simulators_backup_follows_its_masses():
    raw = gym.make("InvertedPendulum-v5")
    env = sw.SafeAction(raw, sw.DYSFilter(sw.simulated_system(raw, lambda x: 0.15 - x[1].abs())))
    for scale in (1.3, 0.5):
        raw.unwrapped.model.body_mass[1:] *= scale
        env.reset(seed=0)
        assert 0.01 < max(abs(env.step(np.float32([3]))[0][1]) for _ in range(8)) < 0.15


@pytest.mark.parametrize("wrapper", ["single", "sync", "async", "subprocess"])
def test_a_python_number_that_changes_at_a_reset_stops_the_run(wrapper):
    envs = WRAPPERS[wrapper]([partial(Cart, (1.0, 5.0), (1.0, 2.0), held_in="attributes", length=2)] * 2)
    envs.reset()
    envs.step(np.ones((2, 1)))
    with pytest.raises(sw.StaleModelError, match="wall"):
        [envs.step(np.ones((2, 1))) for _ in range(2)]
    envs.close()


@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_a_change_between_resets_is_followed_or_in_a_worker_refused():
    makers = [partial(Cart, (1.0, 5.0), held_in="tensors")] * 2
    for wrapper in ("dummy", "subprocess"):
        (envs := WRAPPERS[wrapper](makers)).reset()
        envs.env_method("randomise", 1.0, 0.01, indices=1)
        assert [info["filter_correction"] > 0 for info in envs.step(np.ones((2, 1)))[3]] == [False, True]
        envs.close()
    (envs := WRAPPERS["async"](makers)).reset()
    envs.unwrapped.call("randomise", 1.0, 0.01)
    with pytest.raises(sw.StaleModelError, match="since its last reset"):
        envs.step(np.ones((2, 1)))


def test_starts_and_masks_go_by_each_ones_own_model():
    class Switched(Cart):
        action_space = spaces.Discrete(3)

    makers = [
        partial(Switched, (1.0, -1.0), (1.0, 0.003), held_in="tensors"),
        partial(Switched, (2.0, 9.0), held_in="tensors"),
    ]
    envs = WRAPPERS["sync"](makers, recoverable_starts=True)
    envs.reset()
    assert envs.unwrapped.get_attr("wall") == (0.003, 9.0)
    assert envs.action_masks().tolist() == [[True, True, False], [True, True, True]]


def test_a_copy_of_the_wrapper_follows_its_own_environment():
    env = sw.SafeAction(Cart((1.0, 5.0), (1.0, 0.001), held_in="tensors"))
    env.reset()
    twin = pickle.loads(cloudpickle.dumps(env))
    twin.reset()
    assert twin.action([1.0]) < env.action([1.0]) == 1


def drone_system(mass):
    return sw.System(
        lambda x: torch.cat([x[3:], torch.tensor([0.0, -9.81, 0.0])]),
        lambda x: torch.cat(
            [
                torch.zeros(3, 2),
                torch.stack([-x[2].sin() / mass, x[2].cos() / mass])[:, None].expand(2, 2),
                torch.tensor([[-8.0, 8.0]]),
            ]
        ),
        lambda x: torch.cat([1.5 - x[:2].abs(), 1 - x[2:3].abs()]),
        **{"state_dim": 6, "low": 0, "high": 10, "dt": 0.05},
    )


class Drone(gym.Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (6,)), spaces.Box(0, 10, (2,))

    def __init__(self, mass):
        self.mass = torch.tensor(mass, dtype=torch.float64)
        self.system = drone_system(self.mass)

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros(6)
        return self.state.astype(np.float32), {}

    def step(self, action):
        (left, right), mass = action.tolist(), self.mass.item()

        def rates(_, x):
            lift = (left + right) / mass
            return [*x[3:], -lift * np.sin(x[2]), lift * np.cos(x[2]) - 9.81, 8 * (right - left)]

        self.state = solve_ivp(rates, (0, 0.05), self.state, rtol=1e-10, atol=1e-12).y[:, -1]
        return self.state.astype(np.float32), 0.0, False, False, {}

    def fly_to(self, goal):
        x = self.state
        push = 3 * (goal - x[:2]) - 3 * x[3:5] + [0, 9.81]
        turn = (40 * (np.clip(-push[0] / push[1], -0.5, 0.5) - x[2]) - 12 * x[5]) / 16
        return (self.mass.item() * push[1] / np.cos(x[2]) / 2 + np.array([-turn, turn])).astype(np.float32)


def test_drones_of_different_masses_each_get_their_own_backup():
    envs = sw.vector.SafeAction(SyncVectorEnv([partial(Drone, mass) for mass in (1.0, 0.6, 1.5)]))
    drones = envs.unwrapped.envs
    envs.reset()
    for goal, reached in (([1.0, -0.8], [1.0, -0.8]), ([-3.0, 0.5], [-1.0, 0.5])):
        for _ in range(120):
            envs.step(np.array([drone.fly_to(goal) for drone in drones]))
            assert max(np.abs(drone.state[:2]).max() for drone in drones) < 1.5
        np.testing.assert_allclose([drone.state[:2] for drone in drones], [reached] * 3, atol=0.25)


def test_the_backup_follows_a_mass_that_changes():
    flt = sw.DYSFilter(drone_system(mass := torch.tensor(1.0)))
    states = np.random.default_rng(0).uniform(-0.4, 0.4, (20, 6))
    for value in (1.0, 0.6, 1.4):
        mass.fill_(value)
        assert flt.certifies(states).all()
        assert flt(np.zeros(6), np.full(2, 9.81 * value / 2)).status == sw.Status.UNCHANGED
