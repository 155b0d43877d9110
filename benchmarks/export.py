"""Exported runs beside `predict`, and in closed loop: `python benchmarks/export.py`."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from common import print_header, print_row

import safe_wrappers as sw
from safe_wrappers.cli import main
from safe_wrappers.sb3 import SafePolicy
from safe_wrappers.training.run import Run
from safe_wrappers.training.task import Task

EXAMPLES = Path(__file__).parents[1] / "examples"
STATES, STEPS = 10_000, 1000
RUNS = {
    "point-mass": ["--env", "point-mass"],
    "unicycle, scaled": ["--env", "unicycle", "--filter", "scaled"],
    "quadrotor": ["--env", "quadrotor"],
    "point-mass, learned": ["--env", "point-mass", "--model", "learned"],
    "Pendulum-v1, learned": [
        "--env",
        "Pendulum-v1",
        "--model",
        "learned",
        "--margin",
        f"{EXAMPLES}/pendulum.py:margin",
    ],
    "CartPole-v1": ["--env", "CartPole-v1", "--system", f"{EXAMPLES}/cart_pole.py:system"],
}


def where_the_filter_acts(env, model):
    """Observations, states and certified actions from new episodes under random actions, each held a while."""
    found, safe, random = [], isinstance(model.policy, SafePolicy), np.random.default_rng(0)
    seen, action = env.reset(seed=2**32)[0], env.action_space.sample()
    while len(found) < STATES:
        visited = []
        for _ in range(5000):
            action = env.action_space.sample() if random.random() < 0.1 else action
            seen, _, terminated, truncated, _ = env.step(action)
            visited.append(seen := env.reset()[0] if terminated or truncated else seen)
        batch = {key: np.array([each[key] for each in visited]) for key in seen}
        wish = model.policy.propose(batch) if safe else model.predict(batch["obs"], deterministic=True)[0]
        choices = env.filter.system.actions
        result = env.filter(batch["state"], wish if choices is None else choices[wish])
        actions = result.action if choices is None else (result.action[:, None] == choices).all(axis=2).argmax(axis=1)
        actions = model.predict(batch, deterministic=True)[0] if safe else actions
        acts = result.certified & (result.status != sw.Status.UNCHANGED)
        found += zip(batch["obs"][acts], batch["state"][acts], actions[acts], strict=True)
    return map(np.array, zip(*found[:STATES], strict=True))


def measure(label, folder):
    with contextlib.redirect_stdout(io.StringIO()):
        main(["train", "--out", str(folder), "--steps", "8192", "--eval-episodes", "1", *RUNS[label]])
        main(["export", str(folder)])
    run, options = Run.open(folder), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    exported, task = onnxruntime.InferenceSession(folder / "policy.onnx", options), Task(run.settings, folder)
    obs, states, expected = where_the_filter_acts(task.env(run.settings.filter, observe_state=True), run.load())
    actions, statuses = exported.run(None, {"obs": obs, "state": states})
    agree = (np.abs(actions - expected).reshape(STATES, -1).max(axis=1) <= 1e-5).mean()

    env, violations, times = sw.ObserveState(task.env("none")), 0, []
    seen = env.reset(seed=2**32)[0]
    for _ in range(STEPS):
        begun = time.perf_counter()
        action = exported.run(None, {key: value[None] for key, value in seen.items()})[0][0]
        times.append(1000 * (time.perf_counter() - begun))
        seen, _, terminated, truncated, info = env.step(action)
        violations, seen = violations + int(info["cost"]), env.reset()[0] if terminated or truncated else seen
    size, unsafe = (folder / "policy.onnx").stat().st_size // 1000, (statuses == sw.Status.UNSAFE).sum()
    print_row(label, size, f"{agree:.2%}", unsafe, violations, f"{np.median(times):.1f}", f"{max(times):.0f}")


if __name__ == "__main__":
    print_header("run", "kB", "agree to 1e-5", "UNSAFE", "violations", "ms per step", "slowest")
    for label in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            measure(label, Path(folder))
