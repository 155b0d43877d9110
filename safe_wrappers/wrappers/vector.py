"""The wrapper for Gymnasium's vector environments."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorActionWrapper, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, iterate
from gymnasium.wrappers import vector as wrappers
from numpy.typing import NDArray

from ..filters import SafetyFilter
from .below import Info, VectorBelow, autoreset_mode
from .shield import FilterChoice, Shield
from .state import StateReader, space_behind_filter

Mask = NDArray[np.bool_]

_STATELESS = (
    *(wrappers.TransformObservation, wrappers.VectorizeTransformObservation),
    *(wrappers.TransformReward, wrappers.VectorizeTransformReward),
)


class SafeAction(VectorActionWrapper):
    """Filters a vector environment's actions in one batched call per step, under any auto-reset mode.

    Each environment is filtered with its own `system`. Takes the arguments of `sw.SafeAction`. Here `state` gets
    the vector environment, and returns a row for each of its environments.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        filter: FilterChoice = "dys",
        *,
        guard: bool | None = None,
        state: StateReader | None = None,
        observe_state: bool = False,
        penalty: float = 0.0,
        recoverable_starts: bool = False,
    ) -> None:
        super().__init__(env)
        below = VectorBelow(env)
        self._shield = Shield(below, filter, guard, state, penalty)
        self.single_observation_space = space_behind_filter(
            env.single_observation_space, self._shield.shape, observe_state
        )
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._states, self._observe_state, self._recoverable_starts = (
            self._shield.states,
            observe_state,
            recoverable_starts,
        )
        self._mode = autoreset_mode(env)
        self._resetting = np.zeros(self.num_envs, bool)  # next-step mode ignores these rows' next actions
        if recoverable_starts:
            self._check_redraws(below)

    @property
    def filter(self) -> SafetyFilter:
        """The first environment's, which also keeps to the action space."""
        return self._shield.fleet.filter

    def set_penalty(self, penalty: float) -> None:
        """Takes effect from the next step."""
        self._shield.set_penalty(penalty)

    def actions(self, actions: Any) -> Any:
        """What `step` would execute in the present states."""
        return self._shield.many(self._states.read(), actions, ~self._resetting)[0]

    def action_masks(self) -> Any:
        """For each environment, which discrete actions would pass unchanged."""
        return self._shield.masks()

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        fresh = np.array((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))  # reset removes it
        others = {key: value for key, value in (options or {}).items() if key != "reset_mask"}
        observations, info = self.env.reset(seed=seed, options=options)
        self._shield.note(info, fresh)
        if getattr(self.env.unwrapped, "shared_memory", True):  # without it, a worker's pending reset still follows
            self._resetting &= ~fresh
        return self._observe(self._redraw(observations, info, fresh, others)), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        before, fresh, live = self._states.read(), self._resetting, ~self._resetting
        executed, inputs, entries = self._shield.many(before, actions, live)
        observations, rewards, terminated, truncated, info = self.env.step(executed)
        done, known = terminated | truncated, live
        if "final_obs" in info:  # whatever the metadata says
            self._mode = AutoresetMode.SAME_STEP
        if self._mode == AutoresetMode.SAME_STEP:
            fresh, self._resetting = done, np.zeros_like(done)
        elif self._mode != AutoresetMode.DISABLED:
            self._resetting = done
        if self._mode is None:  # either step may be the one that resets
            fresh, known, live = fresh | done, live & ~done, np.ones_like(live)
        self._shield.note(info, reset=fresh.nonzero()[0].tolist())

        arrived = self._states.read()
        if restarted := self._mode == AutoresetMode.SAME_STEP and done.any():
            final, live = info.setdefault("final_info", {}), ~done
            if "state" in final and self._states.may_be_in_info:
                arrived = np.where(done, final["state"].T, arrived.T).T
            else:  # the reset has overwritten the states that these steps led to
                arrived, known = np.where(done, before.T, arrived.T).T, known & live
        surprises = self._shield.monitor(before, inputs, arrived, known)
        if restarted:
            _add(final, entries, done)
            _add(final, surprises, done & known)
            self._shield.charge_agents(final)
            for i in np.flatnonzero(done) if self._observe_state and "final_obs" in info else ():
                info["final_obs"][i] = {"obs": info["final_obs"][i], "state": arrived[i].copy()}
        _add(info, entries | surprises, live)
        if self._shield.penalty:
            rewards = self._shield.penalised(rewards, entries)
            self._shield.charge_agents(info)
        return self._observe(self._redraw(observations, info, fresh, {})), rewards, terminated, truncated, info

    def _check_redraws(self, below: VectorBelow) -> None:
        if self._mode is None:
            raise ValueError(
                'recoverable_starts=True needs to know when episodes begin. Set metadata["autoreset_mode"].'
            )
        for layer in below.layers[:-1]:
            if not isinstance(layer, _STATELESS):
                name = type(layer).__name__
                raise ValueError(f"A redrawn reset would upset {name}. Apply the filter first, and {name} outside it.")
        if not isinstance(below.layers[-1], SyncVectorEnv | AsyncVectorEnv) and self.num_envs > 1:
            self._shield.note(self.env.reset()[1])
            self._reset_some(np.arange(self.num_envs) == 0, {})

    def _reset_some(self, rows: Mask, options: Info) -> tuple[Any, Info]:
        before = self._states.read()
        observations, info = self.env.reset(options=options | {"reset_mask": rows.copy()})
        self._shield.note(info, rows, rows.nonzero()[0].tolist())
        if not np.array_equal(self._states.read()[~rows], before[~rows], equal_nan=True):
            raise ValueError(
                f"{type(self.env.unwrapped).__name__} ignores reset_mask, so one start cannot be redrawn alone. Make "
                'it with vectorization_mode="sync", or leave out recoverable_starts.'
            )
        return observations, info

    def _redraw(self, observations: Any, info: Info, fresh: Mask, options: Info) -> Any:
        def reset_again(rows: Mask) -> None:
            nonlocal observations
            space, earlier = self.env.observation_space, deepcopy(observations)  # a reset may reuse their memory
            redrawn, reported = self._reset_some(rows, options)
            _merge(info, reported, rows)
            pairs = zip(rows, iterate(space, redrawn), iterate(space, earlier), strict=True)
            single: Any = self.env.single_observation_space
            observations = concatenate(single, [new if row else old for row, new, old in pairs], deepcopy(earlier))

        if self._recoverable_starts:
            self._shield.redraw(fresh, reset_again)
        return observations

    def _observe(self, observations: Any) -> Any:
        return {"obs": observations, "state": self._states.read().copy()} if self._observe_state else observations


def _add(info: Info, entries: Info, rows: Mask) -> None:
    """Report entries for some rows, as Gymnasium does: zeros elsewhere, and a mask under `_key`."""
    everywhere = np.count_nonzero(rows) == len(rows)
    for key, values in entries.items():
        info[key], info[f"_{key}"] = (
            values if everywhere else np.where(rows, values.T, values.dtype.type(0)).T,
            rows.copy(),
        )


def _merge(info: Info, reported: Info, rows: Mask) -> None:
    for key, values in reported.items():
        if isinstance(values, dict):
            _merge(info.setdefault(key, {}), values, rows)
        else:
            info[key] = info.get(key, values)
            info[key][rows] = values[rows]
