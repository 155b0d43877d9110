"""What `train.py`'s defaults are worth to PPO: the method, where the filter sits, the gradient and the penalties."""

import time

import numpy as np
from harness import arenas, in_parallel, judge, options, panels_of, proposals, spread, write_table

from safe_wrappers.sb3 import SafetyLogger
from safe_wrappers.training.agents import make_envs, make_model
from safe_wrappers.training.settings import Settings
from safe_wrappers.training.task import Task

TASKS = {"point-mass": (250_000, 1000), "unicycle": (250_000, 1000), "multi-agent": (50_000, 50)}  # steps, episodes
PLAIN = {"filter": "dys", "filter_in": "policy", "gradient": "implicit", "penalty": 0.0, "barrier_loss": 0.0}
VARIANTS = {
    "in the policy": {},
    "Jacobian-free": {"gradient": "jacobian_free"},
    "straight-through": {"gradient": "straight_through"},
    "penalty 0.1": {"penalty": 0.1},
    "scaled": {"filter": "scaled"},
    "wrapper only": {"filter_in": "wrapper"},
    "wrapper, penalty 0.1": {"filter_in": "wrapper", "penalty": 0.1},
    "wrapper, penalty 0.5": {"filter_in": "wrapper", "penalty": 0.5},
    "wrapper, barrier loss 0.1": {"filter_in": "wrapper", "barrier_loss": 0.1},
}


def train(env, variant, seed, steps, episodes):
    settings = Settings(env=env, seed=seed, **PLAIN | VARIANTS[variant])
    task, safety = Task(settings), SafetyLogger()
    model, flt, begun = make_model(task, make_envs(task)), task.filter(settings.filter), time.process_time()
    model.learn(steps, safety)
    seconds, envs = time.process_time() - begun, arenas(settings, episodes)
    scores = judge(envs, lambda obs, state: flt(state, proposals(model, obs, state)).action)
    alone = judge(envs, lambda obs, state: proposals(model, obs, state))["success"]
    return scores | {"contact": scores["contact"] + safety.violations, "alone": alone, "seconds": seconds}


if __name__ == "__main__":
    given = options(__doc__)
    tasks, seeds = {"point-mass": (2000, 10)} if given.quick else TASKS, range(given.seeds)
    cases = [(env, variant) for env in tasks for variant in VARIANTS]
    results = iter(in_parallel(train, [(*case, seed, *tasks[case[0]]) for case in cases for seed in seeds]))
    runs = {case: [next(results) for _ in seeds] for case in cases}

    styles = {"return": ".2f", "success": ".1f", "alone": ".0f", "seconds": ".0f"}
    rows = [
        [*case, f"{sum(run['contact'] for run in each):g}"]
        + [spread([run[key] for run in each], style) for key, style in styles.items()]
        for case, each in runs.items()
    ]
    header = ["Task", "Filter", "Contacts", "Return", "Success %", "With the filter off", "Seconds"]
    write_table(given.out / "defaults.md", header, rows)
    figure, panels = panels_of(len(TASKS))
    for axes, env in zip(panels, tasks, strict=False):
        returns = np.array([[run["return"] for run in runs[env, variant]] for variant in VARIANTS])
        axes.plot(returns, range(len(VARIANTS)), "o", color="#2563eb", alpha=0.6)
        axes.set(title=env, xlabel="Return of each seed", yticks=range(len(VARIANTS)), ylim=(len(VARIANTS) - 0.5, -0.5))
        axes.set_yticklabels(VARIANTS if axes is panels[0] else [])
    figure.savefig(given.out / "defaults.png", dpi=100)
