"""Everything that defines a run. Each field is a flag of `train.py`."""

import math
from argparse import BooleanOptionalAction
from dataclasses import dataclass, field, fields
from typing import Any

from ..filters.methods import METHODS

ENV_IDS = {"point-mass": "SafeWrappers/PointMass-v0", "unicycle": "SafeWrappers/Unicycle-v0"}
FILTERS = (*METHODS, "none")
ON_POLICY = ("ppo", "a2c")

_DEFAULTS = {  # steps, num_envs
    "ppo": (1_000_000, 64),
    "a2c": (1_000_000, 64),
    "sac": (200_000, 8),
    "td3": (200_000, 8),
}
_RANGES = {
    "steps": (1, 10**10),
    "seed": (0, 2**32 - 10**5),
    "num_envs": (1, 16_384),
    "num_obstacles": (0, 100),
    "dt": (0.001, 10),
    "penalty": (0, 10**6),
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
    """Fields whose default is None are filled in from the algorithm."""

    env: str = _option("point-mass", "the task", choices=tuple(ENV_IDS))
    filter: str = _option("dys", "the method", choices=FILTERS)
    filter_in: str = _option(
        None,
        "policy: inside the policy as well as in the wrapper (default for ppo and a2c); wrapper: only there",
        choices=("policy", "wrapper"),
    )
    guard: bool = _option(True, "certify every action; without it, nothing is promised", action=BooleanOptionalAction)
    algo: str = _option("ppo", "the algorithm", choices=tuple(_DEFAULTS))
    steps: int = _option(None, "environment steps in all (default: 1,000,000; 200,000 for sac and td3)", type=int)
    seed: int = _option(0, "the same seed gives the same run", type=int)
    num_envs: int = _option(None, "environments stepped together (default: 64; 8 for sac and td3)", type=int)
    dt: float = _option(0.1, "seconds per step", type=float)
    num_obstacles: int = _option(4, "discs in the arena", type=int)
    penalty: float = _option(0.0, "subtract this times the filter's correction from the reward", type=float)
    checkpoint_every: int = _option(500_000, "steps between checkpoints", type=int)
    eval_episodes: int = _option(500, "episodes in the final evaluation", type=int)

    def __post_init__(self) -> None:
        steps, num_envs = _DEFAULTS.get(self.algo, (1, 1))
        can_hold_filter = self.algo in ON_POLICY and self.filter != "none"
        derived = {"steps": steps, "num_envs": num_envs, "filter_in": "policy" if can_hold_filter else "wrapper"}
        for each in fields(self):
            name, choices = each.name, each.metadata.get("choices")
            if getattr(self, name) is None:
                setattr(self, name, derived.get(name))
            value = getattr(self, name)
            if type(value) is not each.type and (type(value), each.type) != (int, float):
                raise RunError(f"{flag(name)} must be of type {getattr(each.type, '__name__', '')}, not {value!r}.")
            if choices and value not in choices:
                raise RunError(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}.")
            if name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]:
                raise RunError("{} must be from {:,} to {:,}, not {}.".format(flag(name), *_RANGES[name], value))
        if self.filter_in == "policy" and not can_hold_filter:
            raise RunError(
                "--filter-in policy needs a filter and ppo or a2c; sac and td3 act outside their policy while "
                "they explore. Use --filter-in wrapper."
            )

    @property
    def env_arguments(self) -> dict[str, Any]:
        """For `gym.make` and `gym.make_vec`. Episodes get 20 s, and longer in a larger arena."""
        seconds = 10 * math.sqrt(max(self.num_obstacles, 4))
        return {"dt": self.dt, "num_obstacles": self.num_obstacles, "max_episode_steps": round(seconds / self.dt)}
