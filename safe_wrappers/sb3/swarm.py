"""PPO in which each agent of a swarm earns its own credit."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from torch import Tensor

from .shared import SharedPolicy

_PER_AGENT = ("rewards", "returns", "episode_starts", "values", "log_probs", "advantages")


class SwarmPPO(PPO):
    """PPO for `SafePolicy` or `SharedPolicy`, with a return, an advantage and a ratio for each agent.

    The rewards are `info["agent_rewards"]`. `n_steps` and `batch_size` count steps of a whole swarm, since
    its agents are projected together.
    """

    def _setup_model(self) -> None:
        if not issubclass(self.policy_class, SharedPolicy):
            raise TypeError(f"SwarmPPO needs SafePolicy or SharedPolicy, not {self.policy_class.__name__}.")
        if len(self.action_space.shape or ()) != 2:
            raise ValueError(f"SwarmPPO needs a row of actions per agent, but got {self.action_space}. Use PPO.")
        self.policy_kwargs = self.policy_kwargs | {"agent_credit": True}
        self.rollout_buffer_class = (
            _AgentDictBuffer if isinstance(self.observation_space, spaces.Dict) else _AgentBuffer
        )
        super()._setup_model()

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> bool:
        return super().collect_rollouts(_AgentRewards(env, self.device), *args, **kwargs)


class _AgentRewards(VecEnvWrapper):
    """The rewards are a tensor, since SB3 adds a tensor of values to a row of them at a time limit."""

    def __init__(self, venv: VecEnv, device: torch.device) -> None:
        super().__init__(venv)
        self._device = device

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        observations, _, dones, infos = self.venv.step_wait()
        if not all("agent_rewards" in info for info in infos):
            raise ValueError('SwarmPPO needs info["agent_rewards"], a reward per agent. For a team reward, use PPO.')
        rewards = np.array([info["agent_rewards"] for info in infos], np.float32)
        return observations, torch.as_tensor(rewards, device=self._device), dones, infos


class _AgentBuffer(RolloutBuffer):
    """SB3's estimate of advantages sees each agent as an environment, and its minibatches see whole swarms."""

    def reset(self) -> None:
        super().reset()
        self._agents = (self.action_space.shape or ())[0]
        for name in _PER_AGENT:
            setattr(self, name, np.zeros((self.buffer_size, self.n_envs * self._agents), np.float32))

    def add(self, obs: Any, action: Any, reward: Any, episode_start: Any, value: Tensor, log_prob: Tensor) -> None:
        super().add(obs, action, reward.numpy(force=True).ravel(), episode_start.repeat(self._agents), value, log_prob)

    def compute_returns_and_advantage(self, last_values: Tensor, dones: Any) -> None:
        super().compute_returns_and_advantage(last_values, dones.repeat(self._agents))
        for name in _PER_AGENT:
            setattr(self, name, getattr(self, name).reshape(self.buffer_size, self.n_envs, self._agents))


class _AgentDictBuffer(_AgentBuffer, DictRolloutBuffer):
    pass
