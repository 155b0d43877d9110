"""Running a trained agent on new layouts."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from tqdm import tqdm

from ..sb3 import SafePolicy, SharedPolicy
from ..status import Status
from ..wrappers import ObserveState
from .figures import write_gif
from .settings import RunError
from .task import Task

Results: TypeAlias = dict[str, Any]

FIRST_SEED = 2**32  # past every training seed
MAX_GIF_EPISODES = 20


def evaluate(
    task: Task,
    model: BaseAlgorithm,
    episodes: int,
    *,
    seed: int = 0,
    method: str | None = None,
    gif: Path | None = None,
    window: bool = False,
) -> Results:
    """Run the agent's deterministic action through the run's filter, or through `method`'s."""
    if episodes < 1 or seed < 0:
        raise RunError("--episodes must be at least 1, and --seed at least 0.")
    if gif and (gif.suffix.lower() != ".gif" or episodes > MAX_GIF_EPISODES):
        raise RunError(f"--render writes up to {MAX_GIF_EPISODES} episodes to a file that ends in .gif.")
    settings, method = task.settings, method or task.settings.filter
    env = task.env(method, "rgb_array" if gif else "human" if window else None)
    if isinstance(model.policy, SafePolicy):
        env = ObserveState(env, state=task.state)
    seconds = 1 / env.metadata.get("render_fps", 30)

    totals: Counter[str] = Counter()
    with env:
        steps = _play(env, model, episodes, FIRST_SEED + seed, totals)
        if gif:
            stride = max(round(0.05 / seconds), 1)  # viewers slow down frames much shorter than this
            frames = (env.render() for index, last in enumerate(steps) if last or index % stride == 0)
            write_gif(frames, stride * seconds, gif)
        for _ in steps:
            if window and not settings.is_foreign:
                _require_screen()
    agents = settings.num_agents
    return {
        "filter": method,
        "episodes": episodes,
        "agents": agents,
        "success_rate": totals["successes"] / (episodes * agents),
        "violations": totals["violations"],
        "mean_return": totals["return"] / episodes,
        "mean_length": totals["steps"] / episodes,
        "intervention_rate": 1 - totals[Status.UNCHANGED.name] / (totals["steps"] * agents),
        "stalled_rate": totals["stalled"] / (totals["steps"] * agents),
        "statuses": {status.name.lower(): totals[status.name] for status in Status},
    }


def _play(env: gym.Env[Any, Any], model: BaseAlgorithm, episodes: int, seed: int, totals: Any) -> Iterator[bool]:
    """Adds to `totals`, and after each step yields whether it ended an episode."""
    for episode in tqdm(range(episodes), unit="episode", leave=False, delay=1):
        observation, _ = env.reset(seed=None if episode else seed)
        done = False
        while not done:
            # The wrapper does the filtering, so that it can be counted, drawn and switched off.
            if isinstance(model.policy, SharedPolicy):
                action = model.policy.propose(observation)
            else:
                action, _ = model.predict(observation, deterministic=True)
            observation, reward, terminated, truncated, info = env.step(action)
            done = terminated or truncated
            statuses = np.ravel(info.get("filter_status", np.zeros_like(info["cost"], int))).tolist()
            totals.update(Status(status).name for status in statuses)
            totals.update({"steps": 1, "return": float(reward), "stalled": _count(info.get("filter_stalled", False))})
            totals.update(
                violations=_count(info["cost"] > 0), successes=_count(np.logical_and(done, info["is_success"]))
            )
            yield done


def _count(flags: Any) -> int:
    return int(np.count_nonzero(flags))


def _require_screen() -> None:
    import pygame

    if pygame.display.get_driver() == "offscreen":
        raise RunError("There is no screen to open a window on. Write a GIF instead: --render FILE.gif")


def as_table(results: Results) -> str:
    formats = {
        "success_rate": ".1%",
        "intervention_rate": ".1%",
        "stalled_rate": ".1%",
        "mean_return": ".2f",
        "mean_length": ".1f",
        "filter": "",
    }
    rows = {name: format(value, formats.get(name, ",")) for name, value in results.items() if name != "statuses"}
    rows |= {f"steps {name}": f"{count:,}" for name, count in results["statuses"].items() if count}
    return "\n".join(f"{name.replace('_', ' '):<22}{value:>10}" for name, value in rows.items())
