"""One network for all the agents of a swarm."""

import copy
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor
from torch.distributions import Normal


class SharedPolicy(ActorCriticPolicy):
    """An actor-critic that runs on each agent's row of the observation. It has no filter; `SafePolicy` adds one.

    `predict` takes any number of agents. Of a `Dict` observation, the networks see `obs` alone. Other keyword
    arguments are those of SB3's `ActorCriticPolicy`.

    Args:
        agent_credit: Give each agent its own value and log-probability, as `SwarmPPO` needs. Otherwise the
            team has the mean value and the summed log-probability.
    """

    action_space: spaces.Box
    correction_weight = 0.1  # without it, a mean past its bounds would get no gradient

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        *,
        agent_credit: bool = False,
        **kwargs: Any,
    ) -> None:
        seen = observation_space["obs"] if isinstance(observation_space, spaces.Dict) else observation_space
        self.agent_credit, self._agents = agent_credit, self._count_agents(action_space)
        if self._agents and not (isinstance(seen, spaces.Box) and seen.shape[:1] == action_space.shape[:1]):  # type: ignore[index]
            raise ValueError(
                f"A shared network needs a row of the observation and of the action per agent, but got {seen} "
                f"and {action_space}."
            )
        self._seen = _with_rows(seen) if self._agents else seen
        super().__init__(self._seen, _with_rows(action_space) if self._agents else action_space, lr_schedule, **kwargs)
        self.observation_space, self.action_space = observation_space, action_space  # type: ignore[assignment]
        self._resized: dict[int, Self] = {}

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        actor, critic = self._latents(obs)
        distribution = self._distribution(obs, actor)
        actions = distribution.get_actions(deterministic=deterministic)
        log_prob = self._credited(distribution.log_prob(actions))
        return actions.reshape(-1, *self.action_space.shape), self._values(critic), log_prob

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        actor, critic = self._latents(obs)
        distribution = self._distribution(obs, actor, learning=True)
        log_prob, entropy = distribution.log_prob(actions.reshape(len(actor), -1)), distribution.entropy()
        return self._values(critic), self._credited(log_prob), None if entropy is None else self._credited(entropy)

    def get_distribution(self, obs: Any) -> Distribution:
        return self._distribution(obs, self._actor_latent(obs))

    def predict_values(self, obs: Any) -> Tensor:
        return self._values(self.mlp_extractor.forward_critic(self.vf_features_extractor(self._inputs(obs))))

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        return ActorCriticPolicy.predict(self._sized_for(observation), observation, *args, **kwargs)

    @torch.no_grad()
    def propose(self, observation: Any) -> Any:
        """The network's own mean action, within the bounds but not filtered."""
        policy = self._sized_for(observation)
        policy.set_training_mode(False)
        (obs, batched), box = policy.obs_to_tensor(observation), policy.action_space
        means = self.mean_action(obs).cpu().numpy().reshape(-1, *box.shape)
        return np.clip(means if batched else means[0], box.low, box.high)

    def mean_action(self, obs: Any) -> Tensor:
        """The network's own output, with a row per sample and agent."""
        mean: Tensor = self.action_net(self._actor_latent(obs))
        return mean

    def act(self, obs: Any, *, explores: bool) -> tuple[Tensor, Tensor, Tensor]:
        """For trainers that differentiate it: the network's mean, the action that comes of it, and an extra loss.

        The action is not certified. `explores` says that the mean will be sent to an environment.
        """
        raw = self.mean_action(obs).view(-1, *self.action_space.shape)
        action = raw.clamp(
            *(torch.as_tensor(bound).to(raw) for bound in (self.action_space.low, self.action_space.high))
        )
        return raw, action, self.correction_weight * (raw - action.detach()).square().sum(dim=-1).mean()

    def _count_agents(self, action_space: spaces.Space[Any]) -> int:
        """Zero if the spaces have no row per agent."""
        if not isinstance(action_space, spaces.Box):
            raise ValueError(f"SharedPolicy needs a Box of actions, but got {action_space}.")
        return action_space.shape[0] if len(action_space.shape) == 2 else 0

    def _resize(self, agents: int) -> None:
        self._agents, self._resized = agents, {}
        self.observation_space = _with_rows(self.observation_space, agents)
        self.action_space = _with_rows(self.action_space, agents)

    def _sized_for(self, observation: Any) -> Self:
        """A policy with the same weights, for as many agents as the observation has."""
        rows = getattr(observation["obs"] if isinstance(observation, dict) else observation, "shape", ())
        rank = len(self._seen.shape or ())
        if not self._agents or len(rows) <= rank or (agents := rows[-1 - rank]) == self._agents:
            return self
        if agents not in self._resized:
            resized = copy.copy(self)
            resized._resize(agents)
            self._resized[agents] = resized
        return self._resized[agents]

    def _inputs(self, obs: Any) -> Any:
        seen = obs["obs"] if isinstance(self.observation_space, spaces.Dict) else obs
        return preprocess_obs(seen.flatten(0, 1) if self._agents else seen, self._seen, self.normalize_images)

    def _actor_latent(self, obs: Any) -> Tensor:
        return self.mlp_extractor.forward_actor(self.pi_features_extractor(self._inputs(obs)))

    def _latents(self, obs: Any) -> tuple[Tensor, Tensor]:
        inputs = self._inputs(obs)
        actor = self.pi_features_extractor(inputs)
        critic = actor if self.share_features_extractor else self.vf_features_extractor(inputs)
        return self.mlp_extractor.forward_actor(actor), self.mlp_extractor.forward_critic(critic)

    def _values(self, latent: Tensor) -> Tensor:
        values: Tensor = self.value_net(latent)
        if not self._agents:
            return values
        return values.view(-1, self._agents) if self.agent_credit else values.view(-1, self._agents, 1).mean(dim=1)

    def _credited(self, each: Tensor) -> Tensor:
        return each.view(-1, self._agents).sum(dim=1) if self._agents and not self.agent_credit else each

    def _mean(self, obs: Any, raw: Tensor, learning: bool) -> Tensor:
        return raw

    def _distribution(self, obs: Any, latent: Tensor, learning: bool = False) -> Distribution:
        mean = self._mean(obs, self.action_net(latent), learning)
        if self.use_sde:
            return self.action_dist.proba_distribution(mean, self.log_std, latent)
        # The filter and the environments refuse NaN, and torch's checks would cost as much as the projection.
        self.action_dist.distribution = Normal(mean, self.log_std.exp(), validate_args=False)
        return self.action_dist

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"agent_credit": self.agent_credit, "share_features_extractor": self.share_features_extractor}
        return super()._get_constructor_parameters() | own

    def __getstate__(self) -> dict[str, Any]:
        # The latest distribution holds a graph, which torch refuses to copy.
        action_dist = copy.copy(self.action_dist)
        vars(action_dist)["distribution"] = None
        return {**super().__getstate__(), "action_dist": action_dist, "_resized": {}}


def _with_rows(space: Any, *count: int) -> Any:
    """The space for this many agents; with no count, one agent's."""
    if isinstance(space, spaces.Dict):
        return type(space)({key: _with_rows(part, *count) for key, part in space.items()})
    low, high = (np.broadcast_to(bound[0], (*count, *space.shape[1:])) for bound in (space.low, space.high))
    return spaces.Box(low, high, dtype=space.dtype)
