"""Everything that defines a run. Each field is a flag of `train.py`."""

import math
from argparse import BooleanOptionalAction
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from ..filters.methods import METHODS
from ..solver.options import Gradient

ENV_IDS = {
    "point-mass": "SafeWrappers/PointMass-v0",
    "unicycle": "SafeWrappers/Unicycle-v0",
    "multi-agent": "SafeWrappers/MultiAgent-v0",
    "quadrotor": "SafeWrappers/Quadrotor-v0",
}
FILTERS = (*METHODS, "none")
ON_POLICY, DIRECT = ("ppo", "a2c"), ("bc", "rollout")

_DEFAULTS = {  # steps, num_envs
    "ppo": (1_000_000, 64),
    "a2c": (1_000_000, 64),
    "bc": (1_000_000, 64),
    "rollout": (500_000, 16),
    "sac": (200_000, 8),
    "td3": (200_000, 8),
}
_RANGES = {
    "steps": (1, 10**10),
    "seed": (0, 2**32 - 10**5),
    "num_envs": (1, 16_384),
    "num_obstacles": (0, 100),
    "num_agents": (1, 16_384),
    "density": (0.001, 100),
    "dt": (0.001, 10),
    "penalty": (0, 10**6),
    "barrier_loss": (0, 10**6),
    "checkpoint_every": (1, math.inf),
    "eval_episodes": (1, 10**6),
}


class RunError(Exception):
    """A problem with a run or its settings, told in one line."""


def _option(default: Any, help: str, **argparse_options: Any) -> Any:
    return field(default=default, metadata={"help": help, **argparse_options})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass
class Settings:
    """Fields whose default is None are filled in from the task and the algorithm."""

    env: str = _option("point-mass", f"the task: {', '.join(ENV_IDS)}, or any registered Gymnasium id", metavar="ID")
    system: str = _option(None, "the sw.System to filter with (default: the environment's own)", metavar="MODULE:NAME")
    model: str = _option("known", "where f and g come from", choices=("known", "learned", "simulator"))
    margin: str = _option(None, "h0, for a learned model or a simulator", metavar="MODULE:FUNCTION")
    state: str = _option(None, "reads the state from the environment, if it is not found", metavar="MODULE:FUNCTION")
    filter: str = _option("dys", "the method", choices=FILTERS)
    filter_in: str = _option(
        None,
        "policy: in the policy and the wrapper (default on our tasks, but for sac and td3); wrapper: only there; "
        "loss: only as --barrier-loss, so that training is NOT safe",
        choices=("policy", "wrapper", "loss"),
    )
    guard: bool = _option(True, "certify every action; without it, nothing is promised", action=BooleanOptionalAction)
    algo: str = _option("ppo", "the algorithm", choices=tuple(_DEFAULTS))
    steps: int = _option(
        None,
        "steps in all (default: 1M; 500k for rollout; 200k for sac, td3 and other ids; 8M / agents for a swarm)",
        type=int,
    )
    seed: int = _option(0, "the same seed gives the same run", type=int)
    num_envs: int = _option(
        None,
        "environments at once (default: 64; 16 for rollout; 8 for sac, td3, other ids; 320 / agents for a swarm)",
        type=int,
    )
    dt: float = _option(None, "seconds per step (default: 0.1; 0.05 for quadrotor)", type=float)
    num_obstacles: int = _option(None, "discs in the arena (default: 4; none for a swarm)", type=int)
    num_agents: int = _option(None, "for multi-agent (default: 20) and quadrotor (default: 1)", type=int)
    layout: str = _option("random", "a swarm's starts and goals", choices=("random", "circle", "bottleneck"))
    density: float = _option(0.5, "a swarm's agents per square metre", type=float)
    penalty: float = _option(0.0, "subtract this times the filter's correction from the reward", type=float)
    barrier_loss: float = _option(0.0, "add this times the squared violation of the rows to the loss", type=float)
    gradient: str = _option("implicit", "how the projection is differentiated", choices=get_args(Gradient))
    demonstrations: str = _option(
        None, "for bc: obs, actions and state (default: the task's controller)", metavar="FILE.npz"
    )
    checkpoint_every: int = _option(500_000, "steps between checkpoints", type=int)
    eval_episodes: int = _option(None, "episodes in the final evaluation (default: 500; fewer for a swarm)", type=int)

    def __post_init__(self) -> None:
        self.env = {id: name for name, id in ENV_IDS.items()}.get(self.env, self.env)
        derived = self._derived()
        for each in fields(self):
            name, choices = each.name, each.metadata.get("choices")
            if getattr(self, name) is None:
                setattr(self, name, derived.get(name))
            if (value := getattr(self, name)) is None and each.default is None:
                continue
            if type(value) is not each.type and (type(value), each.type) != (int, float):
                raise RunError(f"{flag(name)} must be of type {getattr(each.type, '__name__', '')}, not {value!r}.")
            if choices and value not in choices:
                raise RunError(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}.")
            if name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]:
                raise RunError("{} must be from {:,} to {:,}, not {}.".format(flag(name), *_RANGES[name], value))
        if self.holds_filter and (self.algo not in ON_POLICY + DIRECT or self.filter == "none"):
            raise RunError(
                "--filter-in policy or loss, and --barrier-loss, need a filter; and sac and td3 act outside their "
                "policy while they explore. Use --filter-in wrapper."
            )
        self._check_sources()
        if self.is_swarm and self.algo not in ("ppo", *DIRECT):
            raise RunError("A swarm's shared network is trained with --algo ppo, bc or rollout.")
        if self.filter_in == "loss" and (not self.barrier_loss or self.penalty or self.is_foreign):
            raise RunError("--filter-in loss is for our own tasks, with a --barrier-loss above zero and no --penalty.")
        if self.demonstrations and self.algo != "bc":
            raise RunError("--demonstrations goes with --algo bc.")
        if self.is_foreign and self.algo in DIRECT and not self.demonstrations:
            raise RunError(
                f"{self.env} has no controller and no differentiable reward. Use ppo, or bc with --demonstrations."
            )
        self.demonstrations = self.demonstrations and str(Path(self.demonstrations).resolve())
        if self.num_agents > 1 and not self.is_swarm:
            raise RunError(f"{self.env} has one agent. For more, use --env multi-agent or --env quadrotor.")
        if not self.is_swarm and (self.layout, self.density) != (Settings.layout, Settings.density):
            raise RunError("--layout and --density are for swarms: --env multi-agent, or quadrotor with --num-agents.")

    def _check_sources(self) -> None:
        if self.system and self.model != "known":
            raise RunError(f"--model {self.model} makes the system. Pass --margin in place of --system.")
        if self.margin and self.model == "known":
            raise RunError("--margin goes with --model learned or --model simulator. A --system has its own.")
        if self.is_swarm and self.model != "known":
            raise RunError("A swarm needs a known model. Leave out --model.")
        if self.state and (self.model == "simulator" or not self.is_foreign):
            raise RunError("--state is for other people's environments, with --system or --model learned.")
        if self.is_foreign and (self.num_obstacles is not None or (self.dt and self.model == "known")):
            raise RunError(f"{self.env} is made as it is registered, so --num-obstacles and --dt do not apply.")
        for name in ("system", "margin", "state"):
            source, _, attribute = (getattr(self, name) or "").rpartition(":")
            if source.endswith(".py"):  # so that the run opens from any folder
                setattr(self, name, f"{Path(source).resolve()}:{attribute}")

    def _derived(self) -> dict[str, Any]:
        if self.num_agents is None:
            self.num_agents = 20 if self.env == "multi-agent" else 1
        steps, num_envs = _DEFAULTS.get(self.algo, (1, 1))
        derived = {"steps": steps, "num_envs": num_envs, "num_obstacles": 4, "eval_episodes": 500}
        if type(self.num_agents) is int and self.num_agents > 0 and self.is_swarm:
            per_agent = {"steps": 8_000_000, "num_envs": 320, "eval_episodes": 2000}
            derived = {name: math.ceil(total / self.num_agents) for name, total in per_agent.items()}
            derived["num_obstacles"] = 0
        if self.is_foreign:
            return {"steps": 200_000, "num_envs": 8, "eval_episodes": 100, "filter_in": "wrapper"}
        can_hold_filter = self.algo in ON_POLICY + DIRECT and self.filter != "none"
        dt = 0.05 if self.env == "quadrotor" else 0.1
        return {**derived, "dt": dt, "filter_in": "policy" if can_hold_filter else "wrapper"}

    @property
    def holds_filter(self) -> bool:
        """Whether the policy is a `SafePolicy`."""
        return self.filter_in != "wrapper" or self.barrier_loss > 0

    @property
    def is_foreign(self) -> bool:
        """Whether the environment is someone else's."""
        return self.env not in ENV_IDS

    @property
    def env_id(self) -> str:
        return ENV_IDS.get(self.env, self.env)

    @property
    def is_swarm(self) -> bool:
        return self.env == "multi-agent" or (self.env == "quadrotor" and self.num_agents > 1)

    @property
    def env_arguments(self) -> dict[str, Any]:
        """For `gym.make` and `gym.make_vec`. Episodes get 20 s, and longer in a larger arena."""
        if self.is_foreign:
            return {}
        seconds, swarm = 10 * math.sqrt(max(self.num_obstacles, 4)), {}
        if self.is_swarm:
            swarm = {"num_agents": self.num_agents, "layout": self.layout, "density": self.density}
            across = math.sqrt(self.num_agents / self.density + 4 * self.num_obstacles)
            across = {"circle": max(across, self.num_agents / 5), "bottleneck": 3 * across}.get(self.layout, across)
            seconds = max(10 + 3 * across, 20)
        steps = round(seconds / self.dt)
        return {"dt": self.dt, "num_obstacles": self.num_obstacles, "max_episode_steps": steps, **swarm}
