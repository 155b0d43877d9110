"""Plain controllers for the swarm environments, and a judge of contact that uses neither them nor the filter."""

import numpy as np
from scipy.spatial import cKDTree


def seek(states, goals, speed=1.0):
    """The acceleration that heads for the goal, whatever is in the way."""
    offset = goals - states[..., :2]
    return 2 * (speed * offset / np.maximum(np.linalg.norm(offset, axis=-1, keepdims=True), speed) - states[..., 2:4])


def as_action(env, states, acceleration):
    if env == "MultiAgent":
        return np.clip(acceleration, -1, 1)
    push, tilt = np.clip(acceleration, -4, 4) + np.array([0, 9.81]), states[..., 4]
    thrust = (push[..., 1] * np.cos(tilt) - push[..., 0] * np.sin(tilt)) / 9.81 - 1
    spin = (64 * (np.arctan2(-push[..., 0], push[..., 1]) - tilt) - 14 * states[..., 5]) / 30
    return np.clip(np.stack([thrust - spin, thrust + spin], axis=-1), -1, 1)


def path(env, states, actions, times):
    """(times, agents, 2) positions under held actions. A quadrotor's come by quadrature over its known tilt."""
    t = np.asarray(times)[:, None]
    coasting = states[:, :2] + t[..., None] * states[:, 2:4]
    if env == "MultiAgent":
        return coasting + t[..., None] ** 2 / 2 * actions
    nodes, weights = np.polynomial.legendre.leggauss(12)
    s = t * (nodes[:, None, None] + 1) / 2
    tilt = states[:, 4] + states[:, 5] * s + 7.5 * (actions[:, 1] - actions[:, 0]) * s**2
    acceleration = 9.81j * ((1 + actions.sum(axis=1) / 2) * np.exp(1j * tilt) - 1)
    moved = t / 2 * np.tensordot(weights, (t - s) * acceleration, 1)
    return coasting + np.stack([moved.real, moved.imag], axis=-1)


def nearest(positions):
    """Each agent's least distance to another, over (times, agents, axes) positions."""
    return np.min([cKDTree(points).query(points, 2)[0][:, 1] for points in positions], axis=0)
