"""Projection problems for the layer's benchmarks. Each is (action, A, b), with the box [−1, 1]."""

import numpy as np
from scipy.spatial import cKDTree

import safe_wrappers as sw

DT, GAIN, CONTACT, AREA_PER_AGENT = 0.1, 2.0, 0.3, 1.0


def pair_rows(positions, velocities):
    """Second-order barrier rows between planar agents, for the pairs whose row can bind within the box."""
    i, j = cKDTree(positions).query_pairs(3.0, output_type="ndarray").T
    offset, closing = positions[i] - positions[j], velocities[i] - velocities[j]
    distance = np.linalg.norm(offset, axis=1)
    normal = offset / distance[:, None]
    rate = (normal * closing).sum(axis=1)
    b = ((closing**2).sum(axis=1) - rate**2) / distance + 2 * GAIN * rate + GAIN**2 * (distance - CONTACT)
    values, columns = np.hstack([-normal, normal]), np.column_stack([2 * i, 2 * i + 1, 2 * j, 2 * j + 1])
    can_bind = np.abs(values).sum(axis=1) > b
    return values[can_bind], columns[can_bind], b[can_bind]


def crowd(agents, batch=64, seed=0):
    """Feasible snapshots of agents that chase random goals behind the filter, padded with zero rows."""
    random, side = np.random.default_rng(seed), np.sqrt(agents * AREA_PER_AGENT)
    across = int(np.ceil(np.sqrt(agents)))
    positions = side / across * (np.indices((across, across)).reshape(2, -1).T[:agents] + 0.5)
    velocities, goals, snapshots, step = np.zeros((agents, 2)), random.uniform(0, side, (agents, 2)), [], 0
    while len(snapshots) < batch:
        arrived = np.linalg.norm(goals - positions, axis=1) < CONTACT
        goals[arrived] = random.uniform(0, side, (arrived.sum(), 2))
        heading = (goals - positions) / np.linalg.norm(goals - positions, axis=1, keepdims=True)
        nominal = np.clip(2 * (0.8 * heading - velocities), -1, 1).ravel() + 0.05 * random.normal(size=2 * agents)
        values, columns, b = pair_rows(positions, velocities)
        result = sw.project(nominal, sw.SparseRows(values, columns), b, low=-1, high=1)
        if (step := step + 1) > 30 and step % 5 == 0 and result.feasible:
            snapshots.append((nominal, values, columns, b))
        action = result.action.reshape(-1, 2)
        positions, velocities = positions + DT * velocities + DT**2 / 2 * action, velocities + DT * action

    rows = max(len(b) for *_, b in snapshots)
    values, columns, offsets = np.zeros((batch, rows, 4)), np.zeros((batch, rows, 4), int), np.ones((batch, rows))
    for s, (_, own_values, own_columns, b) in enumerate(snapshots):
        values[s, : len(b)], columns[s, : len(b)], offsets[s, : len(b)] = own_values, own_columns, b
    return np.array([nominal for nominal, *_ in snapshots]), sw.SparseRows(values, columns), offsets


def side_by_side(crowds):
    """Several crowds as one problem."""
    actions, rows, offsets = zip(*crowds, strict=True)
    columns = np.hstack([each.columns + index * actions[0].shape[1] for index, each in enumerate(rows)])
    return np.hstack(actions), sw.SparseRows(np.hstack([each.values for each in rows]), columns), np.hstack(offsets)


def with_conflict(action, rows, b):
    """Each sample's first row asks for more than the box can give."""
    return action, rows, np.hstack([np.full((len(b), 1), -3.0), b[:, 1:]])


def dense(action, rows, b):
    A = np.zeros((*b.shape, action.shape[-1]))
    np.put_along_axis(A, rows.columns, rows.values, axis=2)
    return action, A, b


def random_rows(batch, inputs, rows, seed=0):
    """Dense Gaussian rows around a feasible point."""
    random = np.random.default_rng(seed)
    A = random.normal(size=(batch, rows, inputs)) / np.sqrt(inputs)
    b = (A @ random.uniform(-0.5, 0.5, (batch, inputs, 1)))[..., 0] + random.uniform(0.05, 0.5, (batch, rows))
    return random.normal(size=(batch, inputs)), A, b
