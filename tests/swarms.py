"""Swarms of point masses, as a user would write them."""

from functools import cache

import numpy as np
import torch
from crowds import nearest, path

import safe_wrappers as sw

CONTACT = 0.3


def apart(a, b):
    return (a[:2] - b[:2]).norm() - CONTACT


def point_mass(dt=0.1, extra=0, **options):
    return sw.System(
        lambda x: torch.cat([x[2:4], torch.zeros(2 + extra)]),
        lambda x: torch.cat([torch.zeros(2, 2), torch.eye(2), torch.zeros(extra, 2)]),
        **{"h0": None, "state_dim": 4 + extra, "low": -1, "high": 1, "dt": dt} | options,
    )


@cache
def _point_masses():
    return sw.MultiAgentSystem(point_mass(), apart, 2)


def point_masses(count):
    return _point_masses().with_agents(count)


def on_a_grid(count, spacing, seed=0, speed=0.0):
    random, across = np.random.default_rng(seed), int(np.ceil(np.sqrt(count)))
    cells = np.indices((across, across)).reshape(2, -1).T[:count] - across / 2
    positions = spacing * cells + (spacing - CONTACT) * random.uniform(0.05, 0.95, (count, 2))
    return np.column_stack([positions, speed * random.normal(size=(count, 2))])


def coast(states, actions, dt=0.1):
    """One step of point masses. Returns the states, and each agent's least distance on the way."""
    positions, after = path("MultiAgent", states, actions, np.linspace(0, dt, 6)), states.copy()
    after[:, :2], after[:, 2:4] = positions[-1], states[:, 2:4] + dt * actions
    return after, nearest(positions)
