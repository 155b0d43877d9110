"""`check_system`: try a model against its environment before trusting it with a training run."""

import warnings
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from ..filters import DYSFilter, SafetyFilter
from ..status import ModelMismatchWarning, Status, UnsafeStateWarning
from ..systems import System
from ..wrappers import SafeAction
from ..wrappers.below import Below
from ..wrappers.shield import Shield
from ..wrappers.state import StateReader
from .probe import Probe

EPISODE_STEPS = 200


@dataclass(frozen=True)
class SystemCheck:
    """What a check that passed has seen."""

    steps: int
    largest_error: float
    least_margin: float
    recoverable_starts: float
    """The share of resets. Below 1, wrap with `recoverable_starts=True`."""
    uncertified_steps: int


def check_system(
    env: gym.Env[Any, Any],
    system: System | SafetyFilter,
    *,
    state: StateReader | None = None,
    steps: int = 2000,
    seed: int = 0,
) -> SystemCheck:
    """Run reckless policies behind the filter, from recoverable starts. Raises `ValueError` at the first fault.

    A fault is a step that the model did not predict, or one that ends outside the safe set, by the margins or
    by a positive `info["cost"]`.

    Args:
        env: Without a filter. It is reset and stepped.
        system: The model, or a filter built on it.
        state: As for `SafeAction`.
    """
    flt = system if isinstance(system, SafetyFilter) else DYSFilter(system)
    if not isinstance(flt.system, System) or flt.system.reports:
        raise TypeError("check_system needs the System of one agent, with its own f and g.")
    safe = SafeAction(env, flt, state=state, recoverable_starts=True)
    shield, probe = Shield(Below(env), flt, None, state, penalty=0.0), Probe(env, state, seed)
    error, margin, uncertified, left = 0.0, np.inf, 0, 0
    with warnings.catch_warnings():
        warnings.simplefilter("error", ModelMismatchWarning)
        warnings.simplefilter("ignore", UnsafeStateWarning)
        try:
            safe.reset()
            starts = float(np.mean([_starts_recoverable(env, shield) for _ in range(100)]))
            for step in range(steps):
                if not left:
                    safe.reset()
                    left, inputs = EPISODE_STEPS, probe.held_inputs(probe.random.choice([1, 20, EPISODE_STEPS]))
                _, _, terminated, truncated, info = safe.step(probe.action(next(inputs)))
                left = 0 if terminated or truncated else left - 1
                error, margin = max(error, info["model_error"]), min(margin, info["least_margin"])
                uncertified += info["filter_status"] == Status.UNSAFE
                if not info["least_margin"] >= 0 or np.any(info.get("cost", 0) > 0):
                    raise ValueError(_violation(step, info, uncertified))
        except (ModelMismatchWarning, RuntimeError) as fault:
            raise ValueError(str(fault)) from fault
    return SystemCheck(steps, error, margin, starts, uncertified)


def _starts_recoverable(env: gym.Env[Any, Any], shield: Shield) -> bool:
    """Each by the model of its own episode."""
    shield.note(env.reset()[1])
    return not shield.unrecoverable(np.ones(1, bool)).item()


def _violation(step: int, info: dict[str, Any], uncertified: int) -> str:
    if info["least_margin"] >= 0:
        return (
            f"The environment reported a cost at step {step}, where the least margin is {info['least_margin']:.3g}. "
            "h0 leaves out something that the environment counts as unsafe: add it, or allow for the robot's size."
        )
    remedy = "Give the System a backup= or a longer horizon=." if uncertified else "Keep the guard on."
    return (
        f"A margin fell to {info['least_margin']:.3g} at step {step}, after {uncertified} uncertified steps. {remedy}"
    )
