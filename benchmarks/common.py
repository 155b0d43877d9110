"""What the benchmarks share: simple policies, the peer, and tables."""

import os
import platform
import time

import numpy as np

# cbfpy's recommended settings for one CPU. JAX reads them when it is imported.
os.environ |= {
    "JAX_ENABLE_X64": "1",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
    "OPENBLAS_NUM_THREADS": "1",
}

ENV_IDS = {"point-mass": "SafeWrappers/PointMass-v0", "unicycle": "SafeWrappers/Unicycle-v0"}
ROBOT_RADIUS = 0.15


def head_for(env, states, targets, damping):
    """Accelerate at the targets, ignoring whatever is in the way."""
    offset = targets - states[:, :2]
    direction = offset / np.linalg.norm(offset, axis=1, keepdims=True)
    if env == "point-mass":
        return np.clip(direction - damping * states[:, 2:4], -1, 1)
    turn = np.angle(direction.copy().view(complex)[:, 0] * np.exp(-1j * states[:, 2]))
    return np.clip(np.column_stack([np.cos(turn) - damping * states[:, 3], 2 * turn]), -1, 1)


def cbfpy_filter(f, g, h, state_dim, inputs=2):
    """cbfpy with its fastest back end and default gains, for second-order margins and actions in [-1, 1]."""
    from cbfpy import CBF, CBFConfig

    methods = {"f": staticmethod(f), "g": staticmethod(g), "h_2": staticmethod(h)}
    config = type("Config", (CBFConfig,), methods)
    limits = {"u_min": -np.ones(inputs), "u_max": np.ones(inputs)}
    return CBF.from_config(config(n=state_dim, m=inputs, backend="elastiqp", solver_tol=1e-5, **limits)).safety_filter


def cbfpy_for_arena(env, arena):
    import jax.numpy as jnp

    n = arena.state_dim
    gain = jnp.zeros((n, 2)).at[2:4].set(jnp.eye(2) if env == "point-mass" else jnp.eye(2)[::-1])

    def f(x):
        velocity = x[2:4] if env == "point-mass" else x[3] * jnp.array([jnp.cos(x[2]), jnp.sin(x[2])])
        return jnp.concatenate([velocity, jnp.zeros(n - 2)])

    def h(x):
        discs = x[6:].reshape(-1, 3)
        to_discs = jnp.linalg.norm(discs[:, :2] - x[:2], axis=1) - discs[:, 2]
        return jnp.concatenate([to_discs, arena.half_width - x[:2], arena.half_width + x[:2]]) - ROBOT_RADIUS

    return cbfpy_filter(f, lambda x: gain, h, n)


def median_times(jobs, rounds=9):
    """Seconds for each job. They take turns, so that the machine's noise falls on all alike."""
    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: float(np.median(values[1:])) for name, values in times.items()}


def print_header(*columns):
    print(f"\n{platform.platform()}, {os.cpu_count()} cores\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
