"""The wrapper for Gymnasium's vector environments."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorActionWrapper, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, iterate
from numpy.typing import NDArray

from .._arrays import Floats
from ..filters import SafetyFilter
from ..systems.reports import KEYS
from .gate import Gate, check_inner_wrappers
from .state import StateReader, checked_state, not_reset, space_behind_filter

Mask = NDArray[np.bool_]
Info = dict[str, Any]


class SafeAction(VectorActionWrapper):
    """Filters a vector environment's actions in one batched call per step, under any auto-reset mode.

    Takes the arguments of `sw.SafeAction`. Here `state` gets the vector environment, and returns a row for
    each of its environments.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        filter: str | SafetyFilter = "dys",
        *,
        guard: bool | None = None,
        state: StateReader | None = None,
        observe_state: bool = False,
        penalty: float = 0.0,
        recoverable_starts: bool = False,
    ) -> None:
        super().__init__(env)
        for each in (env, *_inner_envs(env.unwrapped)):
            check_inner_wrappers(each)
        base = env.unwrapped
        sources = (
            lambda: _attribute(base, "system"),
            lambda: _row(env.reset()[1], 0),
            lambda: [*_attribute(base, "dt"), None][0],
        )
        self._gate = Gate(filter, guard, env.single_action_space, *sources, penalty)
        self._shape = (self.num_envs, *self.filter.system.state_shape)
        self.single_observation_space = space_behind_filter(
            env.single_observation_space, self._shape[1:], observe_state
        )
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._reader, self._observe_state, self._recoverable_starts = state, observe_state, recoverable_starts
        self._states: Floats | None = None
        self._resetting = np.zeros(self.num_envs, bool)  # next-step mode ignores these rows' next actions

    @property
    def filter(self) -> SafetyFilter:
        """The one that runs, which also keeps to the action space."""
        return self._gate.filter

    def set_penalty(self, penalty: float) -> None:
        """Takes effect from the next step."""
        self._gate.set_penalty(penalty)

    def actions(self, actions: Any) -> Any:
        """What `step` would execute in the present states."""
        return self._gate.many(self._current(), actions, ~self._resetting)[0]

    def action_masks(self) -> Any:
        """For each environment, which discrete actions would pass unchanged."""
        return self._gate.masks(self._current())

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        fresh = np.array((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))  # reset removes it
        others = {key: value for key, value in (options or {}).items() if key != "reset_mask"}
        observations, info = self.env.reset(seed=seed, options=options)
        self._note(info, fresh)
        self._resetting &= ~fresh
        return self._observe(self._redraw(observations, info, fresh, others)), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        before, live = self._current(), ~self._resetting
        executed, inputs, entries = self._gate.many(before, actions, live)
        observations, rewards, terminated, truncated, info = self.env.step(executed)
        self._note(info, np.ones_like(live))
        done, fresh = terminated | truncated, ~live
        restarted = done & (self._mode == AutoresetMode.SAME_STEP)
        arrived, known = self._arrivals(info, restarted)
        surprises = self._gate.watch_many(before, inputs, arrived, live & known)

        if self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
        elif restarted.any():
            fresh, live = done, ~done
            final = info.setdefault("final_info", {})
            _add(final, entries, done)
            _add(final, surprises, done & known)
            self._gate.charge_agents(final)
            for i in np.flatnonzero(done) if self._observe_state else ():
                info["final_obs"][i] = {
                    "obs": info["final_obs"][i],
                    "state": (arrived if known[i] else before)[i].copy(),
                }
        _add(info, entries | surprises, live)
        if self._gate.penalty:
            rewards = self._gate.penalised(rewards, entries)
            self._gate.charge_agents(info)
        return self._observe(self._redraw(observations, info, fresh, {})), rewards, terminated, truncated, info

    def _current(self) -> Floats:
        if self._states is None:
            raise not_reset()
        return checked_state(self._reader(self.env), self._shape) if self._reader else self._states

    def _arrivals(self, info: Info, restarted: Mask) -> tuple[Floats, Mask]:
        """The states that the step led to, and where they are known: a reset may have overwritten them."""
        arrived, final = self._current(), info.get("final_info", {})
        if restarted.any() and "state" in final and not (self._reader or self._gate.reports):
            return np.where(restarted, final["state"].T, arrived.T).T, np.ones_like(restarted)
        return arrived, ~restarted

    def _note(self, info: Info, rows: Mask) -> None:
        """Take in the states of the environments that have just moved."""
        if reports := self._gate.reports:
            states: Any = np.full(self._shape, np.nan) if self._states is None else self._states.copy()
            states[rows] = [reports.state(_row(info, i)) for i in np.flatnonzero(rows).tolist()]
        elif self._reader:
            states = self._reader(self.env)
        elif "state" in info and info.get("_state", rows)[rows].all():  # rows that report nothing hold zeros
            states = checked_state(info["state"], self._shape)
            states = np.where(rows, states.T, np.nan if self._states is None else self._states.T).T
        else:
            base = self.env.unwrapped
            states = (
                (_attribute(base, "state") or _attribute(base, "state_vector") or None)
                if hasattr(base, "call")
                else None
            )
        self._states = checked_state(states, self._shape)

    def _redraw(self, observations: Any, info: Info, fresh: Mask, options: Info) -> Any:
        def reset_again(rows: Mask) -> None:
            nonlocal observations
            space = self.env.observation_space
            redrawn, reported = self.env.reset(options=options | {"reset_mask": rows.copy()})
            self._note(reported, rows)
            _merge(info, reported, rows)
            pairs = zip(rows, iterate(space, redrawn), iterate(space, observations), strict=True)
            single: Any = self.env.single_observation_space
            picked = [new if row else old for row, new, old in pairs]
            observations = concatenate(single, picked, deepcopy(observations))

        if self._recoverable_starts:
            self._gate.redraw(self._current, fresh, reset_again)
        return observations

    def _observe(self, observations: Any) -> Any:
        return {"obs": observations, "state": self._current().copy()} if self._observe_state else observations


def _add(info: Info, entries: Info, rows: Mask) -> None:
    """Report entries for some rows, as Gymnasium does: zeros elsewhere, and a mask under `_key`."""
    everywhere = np.count_nonzero(rows) == len(rows)
    for key, values in entries.items():
        info[key], info[f"_{key}"] = (
            values if everywhere else np.where(rows, values.T, values.dtype.type(0)).T,
            rows.copy(),
        )


def _row(info: Info, i: int) -> Info:
    return {key: info[key][i] for key in KEYS if key in info and info[f"_{key}"][i]}


def _merge(info: Info, reported: Info, rows: Mask) -> None:
    for key, values in reported.items():
        if isinstance(values, dict):
            _merge(info.setdefault(key, {}), values, rows)
        else:
            info[key] = info.get(key, values)
            info[key][rows] = values[rows]


def _inner_envs(base: Any) -> list[Any]:
    if isinstance(base, AsyncVectorEnv):  # its environments live in other processes, so look at a twin
        twin = base.env_fns[0]()
        twin.close()
        return [twin]
    return base.envs if isinstance(base, SyncVectorEnv) else []


def _attribute(base: Any, name: str) -> list[Any]:
    """An attribute of each environment, or nothing if one lacks it."""
    if not hasattr(base, "call"):
        return [getattr(base, name)] if hasattr(base, name) else []
    return list(base.get_attr(name)) if all(base.call("has_wrapper_attr", name)) else []
