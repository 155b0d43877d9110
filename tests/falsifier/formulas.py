"""Formulas are text, so that one spelling runs in torch for the filter, runs in NumPy for the judge, and prints."""

import math
import random
from functools import cache

import numpy as np
import torch


class Dice(random.Random):
    """Draws numbers of three digits, which print as they are."""

    def between(self, low, high):
        return short(self.uniform(low, high))

    def magnitude(self, low, high):
        return short(low * (high / low) ** self.random())

    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability


def short(number):
    return float(f"{number:.3g}")


def stack(lib, values):
    if lib is np:
        return np.stack(np.broadcast_arrays(*values))
    return torch.stack([v if torch.is_tensor(v) else torch.tensor(v, dtype=torch.float64) for v in values])


@cache
def vocabulary(lib):
    return {name: getattr(lib, name) for name in ("atan2", "clip", "cos", "exp", "sin", "tanh", "where")} | {
        "min": lambda *values: lib.amin(stack(lib, values), 0),
        "max": lambda *values: lib.amax(stack(lib, values), 0),
        "norm": lambda *values: lib.linalg.norm(stack(lib, values), axis=0),
        "pi": math.pi,
    }


@cache
def compiled(formula):
    return compile(formula, formula, "eval")


def in_torch(formulas, values):
    return stack(torch, [eval(compiled(formula), vocabulary(torch), values) for formula in formulas])


def in_numpy(formulas, values):
    """The formulas along a new last axis."""
    like = next(iter(values.values()))
    results = [eval(compiled(formula), vocabulary(np), values) for formula in formulas]
    return np.moveaxis(stack(np, [like, *results])[1:], 0, -1)


def named(names, array):
    return {name: array[..., i] for i, name in enumerate(names)}
