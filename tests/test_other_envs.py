import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from others import IS_SAFE, Judged, cart_pole, pendulum, reckless, simulators, system_of
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toys import Line, integrator

import safe_wrappers as sw
from safe_wrappers import Status
from safe_wrappers.cli import main
from safe_wrappers.sb3 import SafePolicy, VecSafeAction


@pytest.mark.parametrize("name", IS_SAFE)
@pytest.mark.parametrize("method", [sw.DYSFilter, sw.ScaledFilter])
def test_reckless_policies_violate_only_without_the_filter(name, method):
    flt = method(system_of(name))
    bare, inner = Judged(name, flt), Judged(name, flt)
    for hold in (0, 40):
        steps = 5000 if "Car" in name else 600
        reckless(bare, steps, hold)
        assert reckless(sw.SafeAction(inner, flt), steps, hold).max() < Status.UNSAFE
    assert inner.violations == 0 < bare.violations


def test_the_simulators_rows_are_those_of_its_equations_of_motion():
    import mujoco

    env = gym.make("Reacher-v5")
    flt, base = sw.DYSFilter(system_of("Reacher-v5"), guard=False), env.unwrapped
    state = np.array([0.4, -1.0, 0.1, 0.1, 1.0, -2.0, 0, 0])
    base.set_state(state[:4], state[4:])
    accelerations = []
    for action in np.eye(3, 2):
        base.data.ctrl = action
        mujoco.mj_forward(base.model, base.data)
        accelerations.append(base.data.qacc[:2].copy())
    slope = torch.func.grad(lambda x: simulators.keep_out(x.float()))(torch.tensor(state))[:2].numpy()
    np.testing.assert_allclose(flt.rows(state)[0][0], -(accelerations[:2] - accelerations[2]) @ slope, rtol=0.01)
    again = pickle.loads(pickle.dumps(flt))
    np.testing.assert_allclose(again.rows(state)[1], flt.rows(state)[1])


def test_any_simulator_with_a_state_serves_and_a_random_one_is_refused():
    class Gusty(gym.Wrapper):
        def step(self, action):
            self.unwrapped.state[1] += self.np_random.normal() / 100
            return self.env.step(action)

    flt = sw.DYSFilter(sw.simulated_system(gym.make("Pendulum-v1"), pendulum.margin))
    assert 0 <= sw.check_system(gym.make("Pendulum-v1"), flt, steps=600).least_margin < 0.06
    with pytest.raises(ValueError, match="simulator is random"):
        sw.simulated_system(Gusty(gym.make("Pendulum-v1")), pendulum.margin)


@pytest.mark.parametrize("equilibrium", [None, [0, 0, 0, 0]])
def test_a_cart_pole_with_any_force_gets_an_lqr_backup(equilibrium):
    system = cart_pole.system.replace(actions=None, low=-10, high=10, equilibrium=equilibrium)
    flt, env, furthest = sw.DYSFilter(system), gym.make("CartPole-v1").unwrapped, 0.0
    env.reset(seed=0)
    for step in range(1500):
        x = env.state
        env.force_mag = flt(x, [10 * np.sign(20 * x[2] + 4 * x[3] + (-1) ** (step // 500) * -1.0)]).action[0]
        assert not env.step(1)[2]
        furthest = max(furthest, abs(env.state[0]))
    assert furthest > 2


def test_a_named_equilibrium_must_be_one():
    with pytest.raises(ValueError, match="Name another state"):
        sw.DYSFilter(cart_pole.system.replace(equilibrium=[0, 0, 0.1, 0]))


class Track(gym.Env):
    """Velocity or acceleration commands, numbered from 5, on a line that ends at ±1."""

    observation_space, dt = spaces.Box(-np.inf, np.inf, (2,)), 0.1

    def __init__(self, commands, order):
        self.commands, self.order, self.action_space = commands, order, spaces.Discrete(len(commands), start=5)
        self.system = sw.System(
            lambda x: torch.stack([x[1] * (order - 1), 0 * x[1]]),
            lambda x: torch.eye(2)[:, order - 1, None],
            lambda x: torch.stack([1 - x[0], 1 + x[0]]),
            **{"state_dim": 2, "low": -1, "high": 1, "dt": 0.1},
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array((options or {}).get("state", self.np_random.uniform(-0.5, 0.5, 2) * [1, self.order - 1]))
        return self.state.astype(np.float32), {}

    def step(self, action):
        u, (x, v) = self.commands[action - 5], self.state
        self.state = np.array([x + 0.1 * u, 0] if self.order == 1 else [x + 0.1 * v + 0.005 * u, v + 0.1 * u])
        return self.state.astype(np.float32), 0.0, False, False, {}


@pytest.mark.parametrize("guard", [True, False])
def test_the_nearest_allowed_discrete_action_runs(guard):
    env = sw.SafeAction(Track([-1, 0, 1], order=1), guard=guard)
    env.reset(options={"state": [0.95, 0]})
    assert env.action_masks().tolist() == [True, True, False]
    info = env.step(7)[-1]
    assert (info["executed_action"], info["filter_correction"]) == (6, 1.0)
    assert info["filter_status"] == (Status.BACKUP if guard else Status.CORRECTED)
    for bad in (8, 4, 5.5, [5]):
        with pytest.raises(ValueError, match="whole number"):
            env.step(bad)


@pytest.mark.parametrize("commands", [[-1, 1], [-1, 0, 1], [-1, -0.5, 0, 0.5, 1]], ids=len)
def test_discrete_accelerations_keep_clear_from_any_speed(commands):
    envs = sw.vector.SafeAction(gym.vector.SyncVectorEnv([lambda: Track(commands, order=2)] * 8))
    (states, _), random, furthest = envs.reset(seed=0), np.random.default_rng(0), 0.0
    for step in range(600):
        if step % 100 == 0:
            actions = 5 + random.choice([0, len(commands) - 1], 8)
        allowed = envs.action_masks()[np.arange(8), actions - 5]
        states, *_, info = envs.step(actions)
        np.testing.assert_array_equal(info["executed_action"] == actions, allowed)
        furthest = max(furthest, abs(states[:, 0]).max())
    assert 0.95 < furthest <= 1


@pytest.mark.parametrize("batched", [False, True])
def test_maskable_ppo_never_needs_a_correction(batched):
    flt, statuses = sw.DYSFilter(cart_pole.system), []
    env = VecSafeAction(make_vec_env("CartPole-v1", 2), flt) if batched else sw.SafeAction(gym.make("CartPole-v1"), flt)

    def note(local, _):
        statuses.extend(info["filter_status"] for info in local["infos"])
        return True

    model = MaskablePPO("MlpPolicy", env, n_steps=256, n_epochs=1, seed=0).learn(512, note)
    assert set(statuses) == {Status.UNCHANGED}
    assert not model.rollout_buffer.action_masks.all()


def test_actions_that_cannot_be_filtered_are_refused_with_the_remedy():
    env, flt = gym.make("CartPole-v1"), sw.DYSFilter(cart_pole.system)
    with pytest.raises(TypeError, match="MaskablePPO"):
        PPO(SafePolicy, sw.SafeAction(env, flt, observe_state=True), policy_kwargs={"filter": flt})
    with pytest.raises(ValueError, match="Pass it actions="):
        sw.SafeAction(env, sw.DYSFilter(cart_pole.system.replace(actions=None)))
    with pytest.raises(ValueError, match="has 3 actions, but the System lists 2"):
        sw.SafeAction(gym.make("Acrobot-v1"), flt)
    continuous = sw.SafeAction(gym.make("Pendulum-v1"), sw.DYSFilter(pendulum.system))
    continuous.reset()
    with pytest.raises(TypeError, match="for Discrete"):
        continuous.action_masks()
    env.unwrapped.action_space = spaces.MultiDiscrete([2, 2])
    with pytest.raises(TypeError, match=r"System\(actions="):
        sw.SafeAction(env, flt)


def test_normalised_and_stacked_observations_leave_the_filter_its_state():
    envs = VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 4)), 3)
    envs, random = VecSafeAction(envs, sw.DYSFilter(cart_pole.system)), np.random.default_rng(0)
    assert envs.reset().shape == (4, 12)
    assert not np.any([envs.step(random.integers(2, size=4))[2] for _ in range(499)])


USERS_MODULE = """
import gymnasium as gym, numpy as np, torch
import safe_wrappers as sw

class Puck(gym.Env):
    observation_space = gym.spaces.Dict({"where": gym.spaces.Box(-9, 9, (2,)), "lamp": gym.spaces.Discrete(2)})
    action_space, dt = gym.spaces.Box(-1, 1, (2, 1)), 0.1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.5, 0.5, 2)
        return {"where": np.float32(self.place), "lamp": 0}, {}

    def step(self, action):
        self.place = self.place + self.dt * action[:, 0].astype(float)
        return {"where": np.float32(self.place), "lamp": 0}, self.place[0], False, False, {}

gym.register("Puck-v0", Puck, max_episode_steps=50)
margin = lambda x: 1 - x @ x
place = lambda env: env.unwrapped.place
system = sw.System(lambda x: 0 * x, lambda x: torch.eye(2), margin, state_dim=2, dt=0.1)
"""


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    "flags",
    [
        "--system pucks:system",
        "--system pucks.py:system --filter-in policy",
        "--system pucks:system --algo td3",
        "--model learned --margin pucks:margin",
    ],
)
def test_the_commands_take_a_users_environment(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pucks.py").write_text(USERS_MODULE)
    assert (
        main(f"train --env Puck-v0 --state pucks:place --steps 2100 --eval-episodes 2 --out run {flags}".split()) == 0
    )
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["training_violations"] == 0
    assert ("good enough" in capsys.readouterr().err) == ("learned" in flags)
    assert main(["train", "--resume", "run", "--steps", "4200"]) == 0
    capsys.readouterr()
    assert main(["eval", "run", "--episodes", "3", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["success_rate"], results["violations"], results["mean_length"]) == (1, 0, 50)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env Pendulum-v1", "has no model"),
        ("--env Pendulm-v1", "Did you mean"),
        ("--env Pendulum-v1 --system nowhere:system", "No module named 'nowhere'"),
        ("--env Pendulum-v1 --system pendulum", "module:name"),
        ("--env Pendulum-v1 --system pendulum:margin", "names a function"),
        ("--env Pendulum-v1 --model learned", "needs --margin"),
        ("--env Pendulum-v1 --system cart_pole:system", "actions="),
        ("--env CartPole-v1 --system pendulum:system", "system needs (2,)"),
        ("--env CartPole-v1 --system cart_pole:system --algo sac", "discrete actions"),
        ("--env CartPole-v1 --model learned --margin cart_pole:margin", "no `dt`"),
    ],
)
def test_bad_flags_get_a_message_and_leave_nothing(flags, message, tmp_path, capsys):
    assert main(["train", *flags.split(), "--out", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_discrete_backups_certificates_follow_a_margin_that_shrinks():
    track = torch.tensor(2.4)
    margins = lambda x: torch.cat([track - x[:1].abs(), cart_pole.margin(x)[2:]])  # noqa: E731
    flt, drifting = sw.DYSFilter(cart_pole.system.replace(h0=margins)), [0.0, 0.6, 0.0, 0.0]
    assert flt.certifies(drifting)
    track.fill_(0.05)  # it covers that in five steps, and must first tilt the pole back
    assert not flt.certifies(drifting)


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_zero_among_the_listed_actions_is_found_whatever_its_sign(zero):
    env = Line([-0.9])
    env.action_space, step = gym.spaces.Discrete(2), env.step
    env.step = lambda action: step([action - 1.0])
    safe = sw.SafeAction(env, sw.DYSFilter(integrator(lambda x: x + 0.95, low=None, high=None, actions=[-1, zero])))
    safe.reset()
    assert [safe.step(action)[-1]["executed_action"] for action in (0, 1)] == [1, 1]
