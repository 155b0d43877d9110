"""Two systems that are in no test or example, each written once for torch and for JAX, and an environment for them."""

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

DT = 0.05


class Boat:
    """Two propellers against quadratic drag, in a round harbour with three buoys."""

    n, m, start = 5, 2, [0.0, 0.0, 0.3, 0.0, 0.0]

    def __init__(self, lib):
        self.lib, self.buoys = lib, lib.asarray([[2.0, 1.0], [-1.5, 2.0], [0.5, -2.5]])

    def f(self, x):
        lib, (_, _, heading, speed, turn) = self.lib, x
        return lib.stack([speed * lib.cos(heading), speed * lib.sin(heading), turn, -0.3 * speed * abs(speed), -turn])

    def g(self, x):
        return self.lib.asarray([[0.0, 0.0]] * 3 + [[0.8, 0.8], [-1.5, 1.5]])

    def h(self, x):
        to_buoys = self.lib.sqrt(((x[:2] - self.buoys) ** 2).sum(1)) - 0.6
        return self.lib.concatenate([to_buoys, (25 - x[0] ** 2 - x[1] ** 2)[None]])


class Arm:
    """Six accelerated joints in a plane, with their limits. Each link's end keeps clear of three posts."""

    n, m, start = 12, 6, [0.2] * 6 + [0.0] * 6

    def __init__(self, lib):
        self.lib, self.posts = lib, lib.asarray([[0.4, 1.5], [1.4, -0.6], [-1.0, 0.5]])

    def f(self, x):
        return self.lib.concatenate([x[6:], -0.2 * x[6:]])

    def g(self, x):
        return 2 * self.lib.eye(12)[:, 6:]

    def h(self, x):
        lib, angles = self.lib, self.lib.cumsum(x[:6], 0)
        ends = lib.cumsum(0.3 * lib.stack([lib.cos(angles), lib.sin(angles)], 1), 0)
        to_posts = ((ends[:, None] - self.posts) ** 2).sum(2).reshape(-1) - 0.25**2
        return lib.concatenate([to_posts, 2 - x[:6], 2 + x[:6]])


def system_of(machine):
    import torch

    import safe_wrappers as sw

    own = machine(torch)
    return sw.System(own.f, own.g, own.h, state_dim=own.n, low=-1, high=1, dt=DT)


def peer_of(machine):
    import jax.numpy as jnp
    from common import cbfpy_filter

    own = machine(jnp)
    return cbfpy_filter(own.f, own.g, own.h, own.n, own.m)


class Machines(VectorEnv):
    """Steps the model itself, and never ends an episode."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, system, start, count):
        self.system, self.start, self.num_envs = system, np.array(start), count
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, system.state_shape)
        self.single_action_space = gym.spaces.Box(-1, 1, system.action_shape)
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)

    def reset(self, *, seed=None, options=None):
        self.state = np.tile(self.start, (self.num_envs, 1))
        return self.state.astype(np.float32), {"state": self.state, "_state": np.ones(self.num_envs, bool)}

    def step(self, actions):
        self.state, no = self.system.backend().next_states(self.state, actions), np.zeros(self.num_envs, bool)
        return self.state.astype(np.float32), 0.0 * no, no, no, {"state": self.state, "_state": ~no}


class Machine(gym.Env):
    def __init__(self, system, start):
        self.system, self.all = system, Machines(system, start, 1)
        self.observation_space, self.action_space = self.all.single_observation_space, self.all.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.all.reset()[0][0], {"state": self.all.state[0]}

    def step(self, action):
        return self.all.step(action[None])[0][0], 0.0, False, False, {"state": self.all.state[0]}
