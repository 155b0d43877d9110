"""A PPO and A2C policy with the filter inside."""

import copy
import math
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor
from torch.distributions import Normal

from ..filters import SafetyFilter
from ..status import UnsafeStateWarning
from ..wrappers.gate import fit
from ..wrappers.state import UnfilteredSpace


class SafePolicy(ActorCriticPolicy):
    """An actor-critic whose mean action is projected onto the filter's rows, with gradients through it.

    Samples around that mean can still be unsafe, so train behind `SafeAction(observe_state=True)`.
    `predict` runs the whole filter itself, guard included, and needs only `ObserveState`. The networks see
    `obs` alone. Other keyword arguments are those of SB3's `ActorCriticPolicy`.

    Args:
        filter: Usually `env.filter`. Its learnable gains are trained with the policy; its model is not.
        correction_weight: Weight of an extra loss, the mean squared correction, that pulls the network's
            own output towards the projected one. Without it, a corrected direction gets no gradient.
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
        **kwargs: Any,
    ) -> None:
        if not isinstance(filter, SafetyFilter):
            raise TypeError(f"filter must be a SafetyFilter, such as env.filter, not a {type(filter).__name__}.")
        _check_observations(observation_space, filter.system.state_dim)
        if kwargs.get("squash_output"):
            raise ValueError(
                "With squash_output=True the mean is not in action units, so it cannot be filtered. Leave it off."
            )
        if not 0 <= correction_weight < math.inf:
            raise ValueError(f"correction_weight must be finite and at least zero, but is {correction_weight}.")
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

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return self.features_extractor_class(self.observation_space["obs"], **self.features_extractor_kwargs)

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the raw sample with its own log-probability, as PPO needs; the wrapper filters it."""
        if isinstance(self.observation_space, UnfilteredSpace):
            warnings.warn(
                "This policy was built on an environment with no filter, where the actions that it samples "
                "in training are not certified. Train on sw.SafeAction(env, observe_state=True).",
                UnsafeStateWarning,
                stacklevel=1,
            )
        actor, critic = self._latents(obs)
        distribution = self._distribution(obs, actor)
        actions = distribution.get_actions(deterministic=deterministic)
        return actions.reshape(-1, *self._action_shape), self.value_net(critic), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        actor, critic = self._latents(obs)
        distribution = self._distribution(obs, actor, learning=True)
        return self.value_net(critic), distribution.log_prob(actions), distribution.entropy()

    def get_distribution(self, obs: Any) -> Distribution:
        return self._distribution(obs, self._actor_latent(obs))

    def predict_values(self, obs: Any) -> Tensor:
        values: Tensor = self.value_net(
            self.mlp_extractor.forward_critic(self.vf_features_extractor(self._inputs(obs)))
        )
        return values

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        if deterministic:
            proposal = self.action_net(self._actor_latent(observation))
        else:
            proposal = self.get_distribution(observation).sample()
        safe: Tensor = self.filter(_state(observation), proposal).action
        return safe

    @torch.no_grad()
    def propose(self, observation: dict[str, Any]) -> Any:
        """The network's own mean action, within the bounds but not filtered."""
        self.set_training_mode(False)
        obs, batched = self.obs_to_tensor(observation)
        means = self.action_net(self._actor_latent(obs)).cpu().numpy().reshape(-1, *self._action_shape)
        assert isinstance(self.action_space, spaces.Box)
        return np.clip(means if batched else means[0], self.action_space.low, self.action_space.high)

    @property
    def _action_shape(self) -> tuple[int, ...]:
        return self.action_space.shape or ()

    def _inputs(self, obs: Any) -> Any:
        return preprocess_obs(obs["obs"], self.observation_space["obs"], self.normalize_images)

    def _actor_latent(self, obs: Any) -> Tensor:
        return self.mlp_extractor.forward_actor(self.pi_features_extractor(self._inputs(obs)))

    def _latents(self, obs: Any) -> tuple[Tensor, Tensor]:
        inputs = self._inputs(obs)
        actor = self.pi_features_extractor(inputs)
        critic = actor if self.share_features_extractor else self.vf_features_extractor(inputs)
        return self.mlp_extractor.forward_actor(actor), self.mlp_extractor.forward_critic(critic)

    def _distribution(self, obs: Any, latent: Tensor, learning: bool = False) -> Distribution:
        raw = self.action_net(latent)
        mean = self.filter.project(_state(obs), raw)
        if learning and raw.requires_grad:
            correction = self._correction = raw.detach() - mean.detach()
            # PPO and A2C have no place for another loss, so its gradient joins theirs at the network's output.
            pull = 2 * self.correction_weight / len(raw)
            raw.register_hook(lambda gradient: gradient.add(correction, alpha=pull))
        if self.use_sde:
            return self.action_dist.proba_distribution(mean, self.log_std, latent)
        # The filter has refused NaN already, and torch's checks would cost as much as the projection.
        self.action_dist.distribution = Normal(mean, self.log_std.exp(), validate_args=False)
        return self.action_dist

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {
            "filter": self.filter,
            "correction_weight": self.correction_weight,
            "share_features_extractor": self.share_features_extractor,
        }

    def __getstate__(self) -> dict[str, Any]:
        # The latest distribution holds a graph, which torch refuses to copy.
        action_dist = copy.copy(self.action_dist)
        vars(action_dist)["distribution"] = None
        return {**super().__getstate__(), "action_dist": action_dist}

    def get_extra_state(self) -> dict[str, Any]:
        """Plain values only: SB3 loads weights with `weights_only=True`."""
        gains = {name: "learned" if isinstance(gain, Tensor) else gain for name, gain in self.filter.gains.items()}
        return {"method": type(self.filter).__name__, "dt": self.filter.system.dt, "guard": self.filter.guard, **gains}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state != self.get_extra_state():
            warnings.warn(
                f"These weights were trained with the filter {state}, but now run with {self.get_extra_state()}.",
                stacklevel=1,
            )


def _state(obs: Any) -> Tensor:
    if obs["state"].dtype != torch.float64:
        raise ValueError(
            f"The observation's state is {obs['state'].dtype}, not float64, so something has altered it. "
            'With VecNormalize, pass norm_obs_keys=["obs"].'
        )
    state: Tensor = obs["state"]
    return state


def _check_observations(space: spaces.Space[Any], state_dim: int) -> None:
    if not isinstance(space, spaces.Dict) or set(space.spaces) != {"obs", "state"}:
        raise ValueError(
            "SafePolicy needs the observation Dict(obs, state). Wrap the environment in "
            "sw.SafeAction(env, observe_state=True)."
        )
    if space["state"].shape != (state_dim,):
        raise ValueError(
            f"The observation's state has shape {space['state'].shape}, but the system needs ({state_dim},). "
            "Stack frames below the wrapper that adds the state, since VecFrameStack stacks every key."
        )
