"""Seconds from a description to the first filtered action: `python benchmarks/startup.py`."""

import os
import subprocess
import sys
import tempfile
import time

from common import ENV_IDS, print_header, print_row


def first_action(name):
    start = time.perf_counter()
    import gymnasium as gym
    import torch

    import safe_wrappers as sw

    imported = time.perf_counter()
    if name in ENV_IDS:
        system = gym.make(ENV_IDS[name]).unwrapped.system
    else:
        torch.manual_seed(0)
        width, nn = int(name.split()[-1]), torch.nn
        drift = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        system = sw.System(
            lambda x: torch.cat([x[2:], drift(x)]),
            lambda x: torch.eye(4)[:, 2:],
            lambda x: 2 - x[:2].norm(),
            **{"state_dim": 4, "low": -1, "high": 1, "dt": 0.1},
        )
    sw.DYSFilter(system)([0.5] * 2 + [0.0] * (system.state_dim - 2), [0.0, 0.0])
    print(imported - start, time.perf_counter() - imported)


def in_new_process(name, cache):
    environment = os.environ | {"SAFE_WRAPPERS_CACHE": cache}
    done = subprocess.run([sys.executable, __file__, name], env=environment, capture_output=True, text=True, check=True)
    return [f"{float(seconds):.1f}" for seconds in done.stdout.split()]


if __name__ == "__main__" and sys.argv[1:]:
    first_action(sys.argv[1])
elif __name__ == "__main__":
    print_header("seconds", "imports", "with an empty cache", "in a later process")
    for system in (*ENV_IDS, "MLP drift, 2 × 16", "MLP drift, 2 × 64"):
        with tempfile.TemporaryDirectory() as cache:
            (_, cold), (imports, warm) = in_new_process(system, cache), in_new_process(system, cache)
        print_row(system, imports, cold, warm)
