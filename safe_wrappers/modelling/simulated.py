"""`simulated_system`: a private copy of a simulator as the model."""

import copy
from collections.abc import Callable
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from .._arrays import Floats, to_floats
from ..systems import System
from ..systems.model import StateFunction
from ..systems.simulator import LocalModel, Simulate
from ..wrappers.below import default_state
from ..wrappers.state import StateReader, time_step
from .probe import Probe

RESETS, STEPS = 6, 8


def simulated_system(
    env: gym.Env[Any, Any],
    h0: StateFunction,
    *,
    state: StateReader | None = None,
    restore: Callable[[Any, Floats], None] | None = None,
    dt: float | None = None,
    **options: Any,
) -> System:
    """The `System` of an environment whose state can be saved and restored. Between steps, it is taken to go straight.

    The guard steps a copy of the simulator, with an LQR about an equilibrium as the backup, and the rows
    come from local Jacobians. MuJoCo's state is its positions and then its velocities.

    Args:
        env: It is reset and stepped a few times.
        h0: The margins, as for `System`.
        state: Reads the state from an environment. By default, `env.unwrapped.state`.
        restore: (env, state) puts it back. By default it sets `env.unwrapped.state`.
        dt: By default, `env.unwrapped.dt`.
        options: `equilibrium`, `backup` or `horizon`, as for `System`.
    """
    if (state is None) != (restore is None):
        raise ValueError("state= and restore= go together: one reads the simulator's state, and one puts it back.")
    if unknown := options.keys() - {"equilibrium", "backup", "horizon"}:
        raise TypeError(f"A simulator is its own model, so simulated_system takes no {', '.join(sorted(unknown))}.")
    probe, base = Probe(env, state, seed=0), env.unwrapped
    if probe.count:
        raise TypeError("Finite differences need a Box of actions. For discrete ones, use learn_model or sw.System.")
    simulate = _Mujoco(base) if state is None and hasattr(base, "state_vector") else _Twin(probe, state, restore)
    resting, visited = [], []
    for _ in range(RESETS):
        resting.append(before := probe.reset())
        for inputs in islice(probe.held_inputs(STEPS), STEPS):
            after, ended = probe.step(inputs)
            _check_replay(simulate, before, inputs, after)
            visited.append(before := after)
            if ended:
                break
    local = LocalModel(simulate, time_step(env, dt), np.array(visited), np.array(resting), probe.low, probe.high)
    limits: dict[str, Any] = {"low": probe.low, "high": probe.high}
    return System(local, local.g, h0, step=local.step, state_dim=len(before), dt=local.dt, **limits, **options)


def _check_replay(simulate: Simulate, before: Floats, inputs: Floats, after: Floats) -> None:
    if not np.allclose(replayed := simulate(before, inputs), after, rtol=1e-5, atol=1e-7):
        raise ValueError(
            f"Restoring the state and repeating a step gave an answer {np.abs(replayed - after).max():.2g} away. The "
            "simulator is random, or has more state than was saved: pass state= and restore= that cover all of it."
        )


class _Twin:
    def __init__(self, probe: Probe, state: StateReader | None, restore: Callable[[Any, Floats], None] | None) -> None:
        self._env: Any = copy.deepcopy(probe.env.unwrapped)
        self._env.render_mode = None
        self._env.reset(seed=0)
        self._state, self._restore, self._shape = state or default_state, restore, probe.env.action_space.shape

    def __call__(self, state: Floats, inputs: Floats) -> Floats:
        if self._restore:
            self._restore(self._env, state.copy())
        else:
            self._env.state = state.copy()
        self._env.step(inputs.reshape(self._shape or ()).copy())  # in float64, or differences would drown in rounding
        return to_floats(self._state(self._env))


class _Mujoco:
    """Steps the environment's own model, with data of its own, and skips the reward and the observation."""

    def __init__(self, env: Any) -> None:
        import mujoco

        self._model, self._data, self._frames = env.model, mujoco.MjData(env.model), env.frame_skip

    def __call__(self, state: Floats, inputs: Floats) -> Floats:
        import mujoco

        data, positions = self._data, self._model.nq
        data.qpos, data.qvel, data.ctrl = state[:positions], state[positions:], inputs
        mujoco.mj_step(self._model, data, self._frames)
        return np.concatenate([data.qpos, data.qvel])
