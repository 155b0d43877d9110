"""Search generated scenes for a broken promise, and exit with 1 if there is one.

By default it takes over 10 million filtered steps in 260 models. To replay one scene alone, pass
`--first-seed SEED --models 1`, with the same `--steps` and `--episodes`.
"""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
from common import print_header, print_row
from falsifier import FAMILIES, FINDINGS, falsify, generate, seeds


def attempt(job):
    seed, steps, episodes = job
    return falsify(generate(seed), steps, episodes)


def attempts(jobs, workers):
    if workers == 1:
        yield from map(attempt, jobs)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(attempt, jobs)


def print_summary(name, reports):
    counts = sum((report.counts for report in reports), Counter())
    progress = [report.progress for report in reports if not np.isnan(report.progress)]

    def share(part, whole):
        return f"{part / whole:.0%}" if whole else "–"

    def found(finding):
        scenes = sum(finding in report.examples for report in reports)
        return f"{counts[finding]:,} in {scenes}" if scenes else 0

    print_row(
        name,
        len(reports),
        f"{counts['steps']:,}",
        share(counts["certified starts"], counts["starts"]),
        share(counts["steps for all time"], counts["timed steps"]),
        share(sum(progress), len(progress)),
        *map(found, FINDINGS),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=20 * len(FAMILIES))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=150, help="in each episode")
    parser.add_argument("--episodes", type=int, default=128, help="in each of a scene's three rounds")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--workers", type=int, default=1, help="processes")
    args = parser.parse_args()

    reports = []
    jobs = [(seed, args.steps, args.episodes) for seed in seeds(args.models, args.first_seed, args.families)]
    for report in attempts(jobs, args.workers):
        reports.append(report)
        if report.failed:
            print(report, end="\n\n", flush=True)

    print_header("Family", "Models", "Steps", "Starts certified", "Steps for all time", "Progress", *FINDINGS)
    for family in FAMILIES:
        if members := [report for report in reports if report.scene.family == family]:
            print_summary(family, members)
    print_summary("all", reports)
    print('\n"7 in 2" is seven findings in two scenes. Progress is the share of a harmless trip that is allowed.\n')
    for finding, meaning in FINDINGS.items():
        print(f"- {finding}: {meaning}")
    failed = [report.scene.seed for report in reports if report.failed]
    print(f"\nFailing seeds: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
