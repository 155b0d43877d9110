"""A Gymnasium vector environment as SB3 wants it."""

from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv

from ..wrappers.below import VectorBelow, attribute_of, autoreset_mode, holder_of
from ..wrappers.layers import layers_of


class NativeVecEnv(VecEnv):
    """Lets SB3 train on an environment that steps its whole batch at once, which `DummyVecEnv` cannot.

    Args:
        envs: In same-step auto-reset mode, which is SB3's.
        info_keys: The entries of `info` to pass on; by default, all. Splitting them up takes time.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any], *, info_keys: tuple[str, ...] | None = None) -> None:
        if autoreset_mode(envs) != AutoresetMode.SAME_STEP:
            raise ValueError(
                "SB3 resets in the step that ends an episode. Make the envs with autoreset_mode='SameStep'."
            )
        self.envs, self._info_keys, self._below = envs, info_keys, VectorBelow(envs)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        observations, info = self.envs.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._split(info)
        return observations

    def step_async(self, actions: NDArray[Any]) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        dones, infos = terminated | truncated, self._split(info)
        for i in np.flatnonzero(dones).tolist():
            self.reset_infos[i] = infos[i]
            infos[i] = self._split(info["final_info"], slice(i, i + 1))[0]
            infos[i]["terminal_observation"] = info["final_obs"][i]
            infos[i]["TimeLimit.truncated"] = not terminated[i]
        return observations, rewards.astype(np.float32), dones, infos

    def _split(self, info: dict[str, Any], rows: slice = slice(None)) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)[rows]]
        for key in self._info_keys or [key for key in info if f"_{key}" in info and not key.startswith("final_")]:
            if key in info:
                column = info[key]
                if isinstance(column, dict):
                    values = self._split(column, rows)
                else:
                    values = column[rows].tolist() if column.ndim == 1 else column[rows]
                for each, value, reported in zip(infos, values, info[f"_{key}"][rows].tolist(), strict=True):
                    if reported:
                        each[key] = value
        return infos

    def close(self) -> None:
        self.envs.close()

    def get_images(self) -> Any:
        return self.envs.render()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """A wrapper's or the vector's own attribute, once for each environment; or else each environment's."""
        holder, rows = holder_of(self.envs, attr_name), list(self._get_indices(indices))
        if hasattr(holder, attr_name) or not self._has_each(attr_name):
            return [getattr(holder, attr_name)] * len(rows)
        return self._below.each(partial(attribute_of, name=attr_name), rows)

    def has_attr(self, attr_name: str) -> bool:
        return hasattr(holder_of(self.envs, attr_name), attr_name) or self._has_each(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        if hasattr(holder := holder_of(self.envs, attr_name), attr_name) or not self._has_each(attr_name):
            self._refuse_some(indices)
            setattr(holder, attr_name, value)
        else:
            self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        holder, rows = holder_of(self.envs, method_name), list(self._get_indices(indices))
        if not hasattr(holder, method_name) and self._has_each(method_name):
            return self._below.each(partial(_call, method_name, args, kwargs), rows)
        if method_name == "action_masks":  # MaskablePPO stacks one for each
            return list(holder.action_masks()[rows])
        self._refuse_some(indices)
        return [getattr(holder, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [any(isinstance(layer, wrapper_class) for layer in layers_of(self.envs))] * len(
            list(self._get_indices(indices))
        )

    def _has_each(self, name: str) -> bool:
        return all(self._below.each(methodcaller("has_wrapper_attr", name)) or [False])

    def _refuse_some(self, indices: Any) -> None:
        if indices is not None:
            raise ValueError("A native vector environment has no separate environments to address. Leave indices out.")


def _call(name: str, args: Any, kwargs: Any, env: Any) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)
