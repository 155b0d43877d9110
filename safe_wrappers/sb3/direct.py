"""Trainers that descend a loss through the filter directly, with SB3's saving, callbacks and `predict`."""

from abc import abstractmethod
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from .._arrays import like, with_gradient_of
from ..status import Status
from .demonstrations import Demonstrations
from .policy import SafePolicy
from .shared import SharedPolicy

EXTRA_PER_STEP = 0.1  # weight of the policy's extra losses beside one step's reward


class _Direct(OnPolicyAlgorithm):
    """The policy is a `SafePolicy` or a `SharedPolicy`. Other keyword arguments are those of SB3's algorithms."""

    policy: SharedPolicy

    def __init__(
        self,
        policy: type[SharedPolicy],
        env: Any,
        learning_rate: float | Schedule,
        gamma: float,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        unused: dict[str, Any] = {
            "gae_lambda": 1.0,
            "ent_coef": 0.0,
            "vf_coef": 0.0,
            "use_sde": False,
            "sde_sample_freq": -1,
        }
        options: dict[str, Any] = {
            "n_steps": 1,
            "gamma": gamma,
            "max_grad_norm": 1.0,
            "supported_action_spaces": (spaces.Box,),
        }
        super().__init__(policy, env, learning_rate, _init_setup_model=False, **unused, **options | kwargs)
        if not issubclass(self.policy_class, SharedPolicy):
            raise TypeError(
                f"{type(self).__name__} needs SafePolicy or SharedPolicy, not {self.policy_class.__name__}."
            )
        if _init_setup_model:
            self._setup_model()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Raises `FloatingPointError`, with the weights as they were, if the loss or its gradient is not finite."""
        total, callback = self._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total:
            callback.on_rollout_start()
            if (loss := self._loss(callback)) is None:
                break
            self.policy.optimizer.zero_grad()
            loss.backward()
            size = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            if not (loss + size).isfinite():
                raise FloatingPointError(f"The loss is {loss.item():g} and its gradient's norm {size.item():g}.")
            self._update_current_progress_remaining(self.num_timesteps, total)
            self._update_learning_rate(self.policy.optimizer)
            self.policy.optimizer.step()
            self._n_updates += 1
            self.logger.record_mean("train/loss", loss.item())
            callback.on_rollout_end()
            if log_interval and self._n_updates % log_interval == 0:
                self.dump_logs()
        callback.on_training_end()
        return self

    @abstractmethod
    def _loss(self, callback: BaseCallback) -> Tensor | None:
        """For one update, or None if the callback has asked to stop."""

    def _goes_on(self, callback: BaseCallback, steps: int, infos: list[dict[str, Any]]) -> bool:
        self.num_timesteps += steps
        callback.update_locals({"infos": infos})
        return callback.on_step()


class BehaviourCloning(_Direct):
    """Fits the policy's mean, after its projection, to demonstrated actions. A timestep is one sample seen.

    Args:
        env: Gives the spaces, and is not stepped.
        demonstrations: Not saved with the model: assign them again to go on after `load`.
    """

    def __init__(
        self,
        policy: type[SharedPolicy],
        env: Any,
        demonstrations: Demonstrations | None = None,
        *,
        learning_rate: float | Schedule = 3e-3,
        batch_size: int = 256,
        **kwargs: Any,
    ) -> None:
        self.demonstrations, self.batch_size = demonstrations, batch_size
        super().__init__(policy, env, learning_rate, gamma=1.0, **kwargs)
        if demonstrations:
            demonstrations.check(self.observation_space, self.action_space)

    def _loss(self, callback: BaseCallback) -> Tensor | None:
        if (shown := self.demonstrations) is None:
            raise ValueError("There is nothing to clone. Pass demonstrations=, or assign model.demonstrations.")
        picks = np.random.randint(len(shown.actions), size=self.batch_size)  # SB3 seeds NumPy's global generator
        obs: Any = shown.obs[picks]
        if isinstance(self.observation_space, spaces.Dict) and shown.state is not None:
            obs = {"obs": obs, "state": shown.state[picks]}
        _, action, extra = self.policy.act(obs_as_tensor(obs, self.device), explores=False)
        errors = action - torch.as_tensor(shown.actions[picks]).to(action)
        return errors.square().sum(dim=-1).mean() + extra if self._goes_on(callback, self.batch_size, []) else None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "demonstrations"]


class RolloutTraining(_Direct):
    """Raises the discounted reward of short rollouts by backpropagation through the policy, filter and model.

    The environments really take each step, behind their wrapper, and the model supplies only the derivatives.

    Args:
        env: A `NativeVecEnv`, possibly wrapped, with a `state` attribute and a method `differentiate(states,
            actions)`. That returns tensors of the next states, of the rewards, and of as many of the leading
            entries of the next observations as have a derivative.
        horizon: Steps in each rollout.
    """

    def __init__(
        self,
        policy: type[SharedPolicy],
        env: Any,
        *,
        learning_rate: float | Schedule = 3e-3,
        horizon: int = 24,
        gamma: float = 0.98,
        **kwargs: Any,
    ) -> None:
        self.horizon = horizon
        super().__init__(policy, env, learning_rate, gamma, **kwargs)
        if self.env and not self.env.has_attr("differentiate"):
            raise TypeError("RolloutTraining needs a NativeVecEnv whose environment has differentiate(). Use PPO.")

    def _loss(self, callback: BaseCallback) -> Tensor | None:
        assert self.env is not None
        if isinstance(self.policy, SafePolicy):
            self.policy.require_filter(self.env)
        differentiate, loss = self.env.get_attr("differentiate")[0], torch.zeros(()).to(self.device)
        obs: Any = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
        state = self._state()
        for step in range(self.horizon):
            proposal, action, extra = self.policy.act(obs, explores=True)
            self._last_obs, _, dones, infos = self.env.step(proposal.numpy(force=True))  # type: ignore[assignment]
            self._update_info_buffer(infos, dones)
            if not self._goes_on(callback, self.n_envs, infos):
                return None
            if "executed_action" in infos[0]:  # where the guard has chosen it, the policy had little say
                executed, status = (
                    np.array([info[key] for info in infos]) for key in ("executed_action", "filter_status")
                )
                action = with_gradient_of(
                    like(executed, action), action * like(status[..., None] < Status.BACKUP, action)
                )
            predicted, rewards, seen = differentiate(state, action)
            loss = loss + self.gamma**step * (EXTRA_PER_STEP * extra - rewards.mean())

            going_on = like(~dones, state).view(-1, *[1] * (state.ndim - 1))
            state = with_gradient_of(self._state(), going_on * predicted)
            obs = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
            plain = obs["obs"] if isinstance(obs, dict) else obs
            plain = with_gradient_of(
                plain, torch.nn.functional.pad(going_on * seen, (0, plain.shape[-1] - seen.shape[-1]))
            )
            obs = {"obs": plain, "state": state} if isinstance(obs, dict) else plain
        return loss

    def _state(self) -> Tensor:
        assert self.env is not None
        return torch.tensor(self.env.get_attr("state")[0]).to(self.device)
