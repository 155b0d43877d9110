"""The time without each search before the pivots, over the time with it: `python benchmarks/layer_parts.py`."""

from unittest import mock

import common
from layer import PROBLEMS, race
from layers import ours

import safe_wrappers as sw
from safe_wrappers.solver import layer
from safe_wrappers.solver.dense_kernels import ROUNDS, STEPS
from safe_wrappers.solver.options import tuning


def without(job, *entries):
    settings = tuning(sw.DYS()).copy()
    settings[list(entries)] = 0

    def patched():
        with mock.patch.object(layer, "tuning", new=lambda *_: settings):  # noqa: PT008 (a mock would be timed)
            return job()

    return patched


if __name__ == "__main__":
    common.print_header("problem", "without splitting", "without ascent")
    for label, make in PROBLEMS.items():
        job = ours(*make())
        times, _ = race({"all": without(job), "splitting": without(job, STEPS), "ascent": without(job, ROUNDS)})
        common.print_row(label, *(f"{times[name] / times['all']:.2f}×" for name in ("splitting", "ascent")))
