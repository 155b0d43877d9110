"""Forward plus backward through each differentiable QP layer: `python benchmarks/layer.py [PEER ...]`."""

import os
import sys
import time

import common  # sets the peers' environment variables, so it comes first
import numpy as np
import torch
from layers import PEERS, ours
from problems import crowd, dense, random_rows

PROBLEMS = {
    "4 agents": lambda: dense(*crowd(4)),
    "20 agents": lambda: dense(*crowd(20)),
    "64 agents": lambda: dense(*crowd(64)),
    "batch 1": lambda: random_rows(1, 2, 8),
    "batch 4,096": lambda: random_rows(4096, 2, 8),
    "dense, 50 inputs": lambda: random_rows(64, 50, 100),
}


def race(jobs):
    """Milliseconds per call, and the answers. Turns last about 30 ms; jobs that take seconds are timed once."""
    once, answers = {}, {}
    for name, job in jobs.items():
        for _ in range(2):  # the first call compiles; past ten seconds that no longer matters
            start = time.perf_counter()
            answers[name] = np.asarray(job())
            once[name] = time.perf_counter() - start
            if once[name] > 10:
                break
    calls = {name: max(round(0.03 / seconds), 1) for name, seconds in once.items() if seconds < 0.5}
    turns = {name: lambda job=jobs[name], count=count: [job() for _ in range(count)] for name, count in calls.items()}
    times = once | {name: seconds / calls[name] for name, seconds in common.median_times(turns, rounds=7).items()}
    return {name: 1000 * seconds for name, seconds in times.items()}, answers


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # one thread each, whatever a library would like
    torch.set_num_threads(1)
    peers = sys.argv[1:] or list(PEERS)
    common.print_header("ms", "inputs × rows", "ours", *peers, "fastest peer / ours")
    for label, make in PROBLEMS.items():
        problem = make()
        jobs = {"ours": ours(*problem), **{name: PEERS[name](*problem) for name in peers}}
        times, answers = race(jobs)
        for name in peers:  # a peer that answered another question would not be a fair comparison
            if (error := np.median(np.abs(answers[name] - answers["ours"]).max(axis=1))) > 1e-2:
                print(f"{name} is off by {error:.1g} on {label}", file=sys.stderr)
        cells = (f"{times[name]:,.{max(2 - int(np.floor(np.log10(times[name]))), 0)}f}" for name in jobs)
        size, ratio = "{2} × {1}".format(*problem[1].shape), min(times[name] for name in peers) / times["ours"]
        common.print_row(label, size, *cells, f"{ratio:.1f}×")
