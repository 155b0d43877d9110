"""What the experiments share: their flags, running seeds on all cores, and tables with a spread."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a few seconds of each part, to see that it runs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"), help="gets the table and the plot")
    parsed = parser.parse_args()
    parsed.out.mkdir(parents=True, exist_ok=True)
    return parsed


def in_parallel(function, jobs):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(function, *zip(*jobs, strict=True)))


def spread(values, style=".1f"):
    """The mean, and in brackets the least and the most."""
    return f"{np.mean(values):{style}} ({np.min(values):{style}} to {np.max(values):{style}})"


def write_table(path, header, rows):
    text = "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))
    path.write_text(text)
    print(text)


def two_panels():
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes in (panels := figure.subplots(1, 2)):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels
