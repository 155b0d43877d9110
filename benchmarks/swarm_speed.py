"""A swarm's filter step beside DAQP and cbfpy, and how it scales: `python benchmarks/swarm_speed.py`."""

import ctypes
import tracemalloc

import daqp
import gymnasium as gym
import numpy as np
from common import cbfpy_filter, median_times, print_header, print_row
from crowds import as_action, seek

import safe_wrappers as sw


def snapshots(name, count, policy="goal", **options):
    """The filter, and (state, action) pairs from the time when most agents are under way, or in a jam."""
    env, visited = sw.SafeAction(gym.make(f"SafeWrappers/{name}-v0", num_agents=count, **options)), []
    first, last = (1.0, 5.0) if policy == "goal" else (15.0, 19.0)
    _, info = env.reset(seed=0)
    for _ in range(round(last / env.unwrapped.dt)):
        wish = seek(info["state"], info["goal"]) if policy == "goal" else seek(info["state"], 0.0, speed=10.0)
        visited.append((info["state"], as_action(name, info["state"], wish)))
        info = env.step(visited[-1][1])[-1]
    return env.filter, visited[round(first / env.unwrapped.dt) :][:: round(0.1 / env.unwrapped.dt)]


def daqp_job(problems):
    """Only the solve is timed: the dense rows are made beforehand."""
    calls = []
    for action, values, columns, b in problems:
        A, m = np.zeros((len(b), action.size)), action.size
        np.add.at(A, (np.arange(len(b))[:, None], columns), values)
        upper, lower = np.r_[np.ones(m), b], np.r_[-np.ones(m), np.full(len(b), -1e30)]
        calls.append((np.eye(m), -action.ravel(), A, upper, lower, np.zeros(len(upper), ctypes.c_int)))
    return lambda: [daqp.solve(*call) for call in calls]


def cbfpy_job(visited, count):
    import jax.numpy as jnp

    i, j = np.triu_indices(count, 1)
    gain, half = jnp.eye(4 * count, 2 * count, k=-2 * count), visited[0][0][0, -1] - 0.15

    def margins(x):
        p = x[: 2 * count].reshape(count, 2)
        return jnp.concatenate([jnp.linalg.norm(p[i] - p[j], axis=1) - 0.3, (half - p).ravel(), (half + p).ravel()])

    peer = cbfpy_filter(
        lambda x: jnp.r_[x[2 * count :], jnp.zeros(2 * count)], lambda x: gain, margins, 4 * count, 2 * count
    )
    calls = [(np.r_[state[:, :2].ravel(), state[:, 2:4].ravel()], action.ravel()) for state, action in visited]
    return lambda: [np.asarray(peer(*call)) for call in calls]


def beside_peers(label, count=64, **options):
    flt, visited = snapshots("MultiAgent", count, **options)
    rows = [flt.rows(state) for state, _ in visited]
    problems = [(action, A.values, A.columns, b) for (_, action), (A, b) in zip(visited, rows, strict=True)]
    jobs = {"ours": lambda: [flt(*pair) for pair in visited], "daqp": daqp_job(problems)}
    times = median_times(jobs | {"cbfpy": cbfpy_job(visited[::10], count)}, rounds=5)
    ours, by_daqp, by_cbfpy = (times[name] / len(visited) * 1e6 for name in ("ours", "daqp", "cbfpy"))
    cells = (f"{peer:,.0f} ({peer / ours:.1f}×)" for peer in (by_daqp, 10 * by_cbfpy))
    print_row(label, f"{np.mean([len(b) for _, b in rows]):.0f}", f"{ours:.0f}", *cells)


def scaling(name, count, **options):
    flt, visited = snapshots(name, count, **options)
    env = gym.make(f"SafeWrappers/{name}-v0", num_agents=count, render_mode=None).unwrapped
    shown = gym.make(f"SafeWrappers/{name}-v0", num_agents=count, render_mode="rgb_array")
    shown.reset(options={"state": visited[0][0]})
    [shown.step(action) for _, action in visited[:12]]
    actions = [flt(*pair).action for pair in visited]

    def steps():
        env.reset(options={"state": visited[0][0]})
        return [env.step(action) for action in actions]

    times = median_times({"filter": lambda: [flt(*pair) for pair in visited], "env": steps, "picture": shown.render})
    tracemalloc.start()
    flt(*visited[-1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    per_agent = (f"{times[part] / len(visited) / count * 1e6:.2f}" for part in ("filter", "env"))
    label = f"{name}-v0" + ", jammed" * bool(options)
    print_row(label, count, *per_agent, f"{peak / count / 1024:.1f}", f"{times['picture'] * 1e3:.0f}")


if __name__ == "__main__":
    print_header("64 point masses, µs per step", "rows", "whole filter step", "DAQP's solve alone", "cbfpy, all pairs")
    beside_peers("0.5 per m² (default)")
    beside_peers("2 per m²", density=2.0)
    beside_peers("jammed", policy="rush")
    print_header(
        "environment", "agents", "filter, µs per agent", "env step, µs per agent", "filter, kB per agent", "frame, ms"
    )
    for name, options in (("MultiAgent", {}), ("MultiAgent", {"policy": "rush"}), ("Quadrotor", {})):
        for count in (4, 64, 1024, *[10_240] * (not options)):
            scaling(name, count, **options)
