"""A PPO and A2C policy with the filter inside."""

import json
import math
import sys
import warnings
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from .._arrays import refuse_export
from ..filters import SafetyFilter
from ..status import UnsafeStateWarning
from ..wrappers.actions import fit
from .shared import SharedPolicy
from .vec_env import is_filtered


class SafePolicy(SharedPolicy):
    """An actor-critic whose mean action is projected onto the filter's rows, with gradients through it.

    Samples around that mean can still be unsafe, so it learns only behind `SafeAction(observe_state=True)`.
    `predict` runs the whole filter itself, guard included, and needs only `ObserveState`. The networks see
    `obs` alone, and all the agents of a `MultiAgentSystem` share them. Other keyword arguments are those of
    `SharedPolicy`.

    Args:
        filter: Usually `env.filter`. Its learnable gains are trained with the policy; its model is not.
        correction_weight: Weight of an extra loss, the mean squared correction, that pulls the network's
            own output towards the projected one. Without it, a corrected direction gets no gradient.
        barrier_weight: Weight of another, the mean of `filter.barrier_loss` on the network's own output.
        project: Whether the mean goes through the projection in training. `predict` filters either way.
    """

    observation_space: spaces.Dict

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        *,
        filter: SafetyFilter,
        correction_weight: float = 0.1,
        barrier_weight: float = 0.0,
        project: bool = True,
        **kwargs: Any,
    ) -> None:
        if not isinstance(filter, SafetyFilter):
            raise TypeError(f"filter must be a SafetyFilter, such as env.filter, not a {type(filter).__name__}.")
        if not isinstance(action_space, spaces.Box):
            raise TypeError(
                f"SafePolicy projects continuous actions, but the action space is {action_space}. Train any policy "
                "behind the wrapper, or MaskablePPO, which reads its action_masks()."
            )
        _check_observations(observation_space, filter.system.state_shape)
        if kwargs.get("squash_output"):
            raise ValueError(
                "With squash_output=True the mean is not in action units, so it cannot be filtered. Leave it off."
            )
        for name, weight in (("correction_weight", correction_weight), ("barrier_weight", barrier_weight)):
            if not 0 <= weight < math.inf:
                raise ValueError(f"{name} must be finite and at least zero, but is {weight}.")
        self.barrier_weight, self.project = barrier_weight, project
        self.filter, self.correction_weight = fit(filter, action_space), correction_weight
        self._correction = torch.zeros(1, 1)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    @property
    def correction_loss(self) -> float:
        """The extra loss, unweighted, on the latest minibatch."""
        return float(self._correction.square().sum(dim=1).mean())

    def _build(self, lr_schedule: Schedule) -> None:
        for name, gain in self.filter.gains.items():  # before the base class makes the optimizer
            if isinstance(gain, torch.nn.Parameter):
                self.register_parameter(f"gain_{name}", gain)
        super()._build(lr_schedule)

    def set_training_mode(self, mode: bool) -> None:
        # A policy is never shown its environment, which `set_env` and `load` may swap. But an algorithm calls this
        # as it starts each rollout.
        caller = sys._getframe(1).f_locals
        if isinstance(caller.get("self"), BaseAlgorithm) and isinstance(env := caller.get("env"), VecEnv):
            self.require_filter(env)
        super().set_training_mode(mode)

    def require_filter(self, env: VecEnv) -> None:
        # With no projection, the barrier is only a loss, which is studied with and without a filter.
        if is_filtered(env):
            return
        problem = (
            "The environment has no filter, so the actions that this policy tries in training are not certified. "
            "Train on sw.SafeAction(env, observe_state=True)."
        )
        if self.project:
            raise ValueError(problem)
        warnings.warn(problem, UnsafeStateWarning, stacklevel=1)

    def act(self, obs: Any, *, explores: bool) -> tuple[Tensor, Tensor, Tensor]:
        raw, action, extra = super().act(obs, explores=explores)
        state, inputs = _state(obs), raw.view(-1, *self.filter.system.action_shape)
        if self.project:
            action = self.filter.project(state, inputs).view_as(raw)
            extra = self.correction_weight * (inputs - action.view_as(inputs).detach()).square().sum(dim=-1).mean()
        return raw, action, extra + self._barrier_loss(state, inputs) if self.barrier_weight else extra

    def _barrier_loss(self, state: Tensor, raw: Tensor) -> Tensor:
        each = self.filter.barrier_loss(state, raw.view(-1, *self.filter.system.action_shape))
        return self.barrier_weight * each.mean().to(raw) / max(self._agents, 1)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        proposal = self.mean_action(observation) if deterministic else self.get_distribution(observation).sample()
        safe: Tensor = self.filter(_state(observation), proposal.view(-1, *self.filter.system.action_shape)).action
        return safe

    def _count_agents(self, action_space: spaces.Space[Any]) -> int:
        return super()._count_agents(action_space) if len(self.filter.system.action_shape) > 1 else 0

    def _resize(self, agents: int) -> None:
        super()._resize(agents)
        self.filter = self.filter.with_agents(agents)

    def _mean(self, obs: Any, raw: Tensor, learning: bool) -> Tensor:
        refuse_export()  # even with no projection, since that graph would be a policy with no filter
        mean = raw
        if self.project and self._agents:
            mean = self.filter.project(_state(obs), raw.view(-1, self._agents, raw.shape[1])).flatten(0, 1)
        elif self.project:
            mean = self.filter.project(_state(obs), raw)
        if learning and raw.requires_grad:
            # PPO and A2C have no place for another loss, so its gradient joins theirs at the network's output.
            self._correction = raw.detach() - mean.detach()
            pull = 2 * self.correction_weight / len(raw) * self._correction
            if self.barrier_weight:
                alone = raw.detach().requires_grad_()
                pull += torch.autograd.grad(self._barrier_loss(_state(obs), alone), alone)[0]
            raw.register_hook(lambda gradient: gradient + pull)
        return mean

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"filter": self.filter, "correction_weight": self.correction_weight}
        own |= {"barrier_weight": self.barrier_weight, "project": self.project}
        return super()._get_constructor_parameters() | own

    def get_extra_state(self) -> Tensor:
        """The filter's settings as text, in a tensor, which is all that many tools expect in a `state_dict`."""
        gains = {name: "learned" if isinstance(gain, Tensor) else gain for name, gain in self.filter.gains.items()}
        settings = {"method": type(self.filter).__name__, "dt": self.filter.system.dt, "guard": self.filter.guard}
        return torch.tensor(list(json.dumps(settings | gains).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        then, now = (bytes(each.tolist()).decode() for each in (state, self.get_extra_state()))
        if then != now:
            warnings.warn(f"These weights were trained with the filter {then}, but now run with {now}.", stacklevel=1)


def _state(obs: Any) -> Tensor:
    if obs["state"].dtype != torch.float64:
        raise ValueError(
            f"The observation's state is {obs['state'].dtype}, not float64, so something has altered it. "
            'With VecNormalize, pass norm_obs_keys=["obs"].'
        )
    state: Tensor = obs["state"]
    return state


def _check_observations(space: spaces.Space[Any], shape: tuple[int, ...]) -> None:
    if not isinstance(space, spaces.Dict) or set(space.spaces) != {"obs", "state"}:
        raise ValueError(
            "SafePolicy needs the observation Dict(obs, state). Wrap the environment in "
            "sw.SafeAction(env, observe_state=True)."
        )
    if space["state"].shape != shape:
        raise ValueError(
            f"The observation's state has shape {space['state'].shape}, but the system needs {shape}. "
            "Stack frames below the wrapper that adds the state, since VecFrameStack stacks every key."
        )
