"""Added peak memory of forward plus backward, and how ours scales: `python benchmarks/layer_memory.py` (Linux)."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import common
import torch
from layers import PEERS, ours
from problems import crowd, dense, side_by_side, with_conflict

import safe_wrappers as sw


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def added_peak(job, passes=1):
    """Over a warm job, so compilation, the inputs and whatever a layer keeps between calls are not counted."""
    job()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    for _ in range(passes):
        job()
    return megabytes("VmHWM") - before


if __name__ == "__main__" and sys.argv[1:]:
    print(f"{added_peak(PEERS[sys.argv[1]](*dense(*crowd(64)))):.0f}")
elif __name__ == "__main__":
    torch.set_num_threads(1)
    problems = {agents: crowd(agents) for agents in (64, 640)}
    common.print_header("64 agents, batch 64", "added peak MB")
    common.print_row("ours, sparse rows", f"{added_peak(ours(*problems[64])):.1f}")
    common.print_row("ours, sparse rows, 1,000 passes", f"{added_peak(ours(*problems[64]), 1000):.1f}")
    common.print_row("ours, dense rows", f"{added_peak(ours(*dense(*problems[64]))):.1f}")
    for steps in (10, 300):
        plain = sw.DYS(exact_finish=False, max_iterations=steps, tolerance=0)
        common.print_row(f"ours, sparse rows, {steps} plain steps", f"{added_peak(ours(*problems[64], plain)):.1f}")
    for name in PEERS:  # each in a process of its own, since some never give memory back
        common.print_row(
            name, subprocess.run([sys.executable, __file__, name], capture_output=True, text=True).stdout.strip()
        )

    sizes = {
        "64 agents": problems[64],
        "64 agents, every sample infeasible": with_conflict(*problems[64]),
        "640 agents in ten crowds": side_by_side([crowd(64, seed=seed) for seed in range(10)]),
        "640 agents in one crowd": problems[640],
        "640 agents in one crowd, every sample infeasible": with_conflict(*problems[640]),
    }
    jobs = {label: ours(*problem) for label, problem in sizes.items()}
    common.print_header("sparse rows, batch 64", "rows", "ms", "added peak MB")
    for label, seconds in common.median_times(jobs, rounds=5).items():
        common.print_row(label, sizes[label][2].shape[1], f"{1000 * seconds:.1f}", f"{added_peak(jobs[label]):.1f}")
