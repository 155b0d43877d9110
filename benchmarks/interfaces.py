"""Every feature through every interface, on small and large inputs: `python benchmarks/interfaces.py [PART ...]`.

Each row is timed beside what a user would otherwise run, and the ratio says how many times as fast ours is.
"""

import copy
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

import common  # sets the peers' environment variables, so it comes first
import gymnasium as gym
import jax
import layers
import numpy as np
import onnxruntime
import torch
from layer import race
from machines import Arm, Boat, Machine, Machines, peer_of, system_of
from problems import random_rows
from stable_baselines3 import PPO
from swarm_speed import daqp_job, snapshots

import safe_wrappers as sw
from safe_wrappers.export import export_onnx
from safe_wrappers.sb3 import NativeVecEnv, SafePolicy, VecSafeAction
from safe_wrappers.training.agents import make_envs, make_model
from safe_wrappers.training.settings import Settings
from safe_wrappers.training.task import Task

STEPS, MANY = 100, 1024


def report(interface, case, beside, ours, theirs, calls=1, rounds=5):
    times = common.median_times({"ours": ours, "theirs": theirs}, rounds)
    show(interface, case, beside, times["ours"] / calls, times["theirs"] / calls)


def show(interface, case, beside, ours, theirs):
    def readable(seconds):
        scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
        return f"{scale * seconds:.3g} {unit}"

    common.print_row(interface, case, readable(ours), beside, readable(theirs), f"{theirs / ours:.2g}×")


@cache
def prepared(machine):
    """The filter, cbfpy's, and the states and actions of a policy that wanders: (steps, envs, entries)."""
    flt, random = sw.DYSFilter(system_of(machine)), np.random.default_rng(0)
    actions = random.uniform(-1, 1, (STEPS // 20, MANY, machine.m)).repeat(20, axis=0)
    envs = sw.vector.SafeAction(Machines(flt.system, machine.start, MANY), flt)
    states = [envs.reset()[1]["state"], *(envs.step(action)[-1]["state"] for action in actions[:-1])]
    return flt, peer_of(machine), np.array(states), actions


def filters(machine):
    (flt, peer, states, actions), name = prepared(machine), machine.__name__.lower()
    pairs, batched = (
        list(zip(states[:, :8].reshape(-1, machine.n), actions[:, :8].reshape(-1, machine.m), strict=True)),
        jax.jit(jax.vmap(peer)),
    )

    def on(function, pairs):
        return lambda: [np.asarray(function(*pair)) for pair in pairs]

    def ours(state, action):
        return flt(state, action).action

    report("filter", f"{name}, one state", "cbfpy", on(ours, pairs), on(peer, pairs), len(pairs))
    tensors = [tuple(map(torch.tensor, pair)) for pair in pairs]
    by_peer = on(lambda x, u: torch.from_numpy(np.array(peer(x.numpy(), u.numpy()))), tensors)
    report("filter", f"{name}, one tensor", "cbfpy", on(ours, tensors), by_peer, len(pairs))
    for count, stride in ((8, 1), (MANY, 10)):
        pairs = list(zip(states[::stride, :count], actions[::stride, :count], strict=True))
        report("filter", f"{name}, {count:,} states", "cbfpy", on(ours, pairs), on(batched, pairs), len(pairs))

    def gradient(state, action):
        action = torch.tensor(action, requires_grad=True)
        return torch.autograd.grad(ours(state, action).sum(), action)[0]

    by_peer = jax.jit(jax.grad(lambda x, u: batched(x, u).sum(), argnums=1))
    report(
        "filter and gradient", f"{name}, {MANY:,} states", "cbfpy", on(gradient, pairs), on(by_peer, pairs), len(pairs)
    )


def wrappers(machine):
    (flt, peer, _, actions), name = prepared(machine), machine.__name__.lower()

    def episode(env, actions, peer=None, holder=None):
        def run():
            env.reset()
            for action in actions:
                env.step(np.asarray(peer(holder.state.squeeze(), action)) if peer else action)

        return run

    bare, own = Machine(flt.system, machine.start), actions[:, 0]
    ours = episode(sw.SafeAction(Machine(flt.system, machine.start), flt), own)
    report("`SafeAction`", name, "env and cbfpy", ours, episode(bare, own, peer, bare.all), STEPS)
    for count in (8, MANY):
        bare, own = Machines(flt.system, machine.start, count), actions[:, :count]
        for label, wrap, adapt in (
            ("`vector.SafeAction`", sw.vector.SafeAction, lambda envs: envs),
            ("`VecSafeAction`", VecSafeAction, NativeVecEnv),
        ):
            jobs = episode(wrap(adapt(bare), flt), own), episode(adapt(bare), own, jax.jit(jax.vmap(peer)), bare)
            report(label, f"{name}, {count:,} envs", "envs and cbfpy", *jobs, STEPS, rounds=3)


def randomised(machine):
    """64 masses beside 64 alike, in a native vector, whose own step costs least. Both run on the same states."""
    (flt, _, states, actions), count = prepared(machine), 64

    class Replaying(Machines):
        def reset(self, *, seed=None, options=None):
            self.ahead = iter(states[1:, :count])
            return super().reset()

        def step(self, actions):
            no = np.zeros(count, bool)
            return self.state, 0.0 * no, no, no, {"state": next(self.ahead)}

    def episode(masses):
        systems = [flt.system.replace(g=lambda x, mass=mass: flt.system.g(x) / mass) for mass in masses]
        envs = Replaying(systems[0], machine.start, count)
        envs.system = systems if len(systems) > 1 else systems[0]
        envs = sw.vector.SafeAction(envs)
        return lambda: [envs.reset(), *(envs.step(action) for action in actions[:-1, :count])]

    warnings.simplefilter("ignore", sw.ModelMismatchWarning)
    masses, shared = np.linspace(0.8, 1.0, count), episode([0.9])
    for kind, own in (("numbers", masses.tolist()), ("tensors", list(map(torch.tensor, masses)))):
        case = f"{machine.__name__.lower()}, 64 masses in {kind}"
        different, alike = episode(own), episode([copy.copy(own[32]) for _ in own])
        report("`vector.SafeAction`", case, "64 equal systems", different, alike, STEPS - 1)
        report("`vector.SafeAction`", case, "one shared system", different, shared, STEPS - 1)


def policies(machine):
    (flt, peer, states, _), name = prepared(machine), machine.__name__.lower()
    env, batched = Machine(flt.system, machine.start), jax.jit(jax.vmap(peer))
    safe = PPO(SafePolicy, sw.SafeAction(env, flt, observe_state=True), policy_kwargs={"filter": flt}, seed=0)
    plain, options = PPO("MlpPolicy", env, seed=0), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(safe, Path(folder, "policy.onnx"))
        exported = onnxruntime.InferenceSession(Path(folder, "policy.onnx"), options)
    for count, stride in ((1, 2), (MANY, 40)):
        seen = [{"obs": each.astype(np.float32), "state": each} for each in states[1::stride, :count]]
        ours, theirs, onnx = (
            lambda function=function, seen=seen: [np.asarray(function(each)) for each in seen]
            for function in (
                lambda each: safe.predict(each, deterministic=True)[0],
                lambda each: batched(each["state"], plain.predict(each["obs"], deterministic=True)[0].astype(float)),
                lambda each: exported.run(None, each)[0],
            )
        )
        report("`SafePolicy.predict`", f"{name}, batch {count:,}", "`predict` and cbfpy", ours, theirs, len(seen))
        report("exported policy", f"{name}, batch {count:,}", "`SafePolicy.predict`", onnx, ours, len(seen), rounds=2)


def layer():
    for size in ((8, 3, 12), (512, 12, 60)):
        problem, peers = random_rows(*size, seed=7), ("moreau", "elastiqp")
        times, _ = race({"ours": layers.ours(*problem), **{name: layers.PEERS[name](*problem) for name in peers}})
        best, case = min(peers, key=times.get), "{} × {} inputs × {} rows".format(*size)
        show("`project` and gradient", case, best, times["ours"] / 1000, times[best] / 1000)


def swarms():
    for count in (12, 300):
        flt, visited = snapshots("Quadrotor", count, density=0.8)
        rows = [(action, *flt.rows(state)) for state, action in visited]
        theirs = daqp_job([(action, A.values, A.columns, b) for action, A, b in rows])
        ours = lambda flt=flt, visited=visited: [flt(*pair) for pair in visited]  # noqa: E731
        report("filter", f"{count} quadrotors", "DAQP's solve alone", ours, theirs, len(visited))


def trainers():
    small, large = {"env": "quadrotor", "num_obstacles": 9}, {"env": "quadrotor", "num_agents": 48}
    for algo, steps, task in (
        *((algo, steps, small) for algo, steps in (("ppo", 8192), ("sac", 800), ("bc", 25_600), ("rollout", 3072))),
        *((algo, steps, large) for algo, steps in (("ppo", 392), ("bc", 600), ("rollout", 672))),
    ):
        tasks = [Task(Settings(algo=algo, filter=method, **task)) for method in ("dys", "none")]
        models = [make_model(each, make_envs(each)).learn(3 * steps) for each in tasks]
        jobs = [lambda model=model, steps=steps: model.learn(steps, reset_num_timesteps=False) for model in models]
        case = "a quadrotor, 9 discs" if task is small else "48 quadrotors"
        report(f"`--algo {algo}`, per step", case, "`--filter none`", *jobs, steps)


def pictures():
    for name, options in (("Unicycle", {"num_obstacles": 12}), ("MultiAgent", {"num_agents": 5000})):
        env = sw.SafeAction(gym.make(f"SafeWrappers/{name}-v0", render_mode="rgb_array", **options))
        env.reset(seed=0)
        [env.step(env.action_space.sample()) for _ in range(15)]
        seconds = common.median_times({"frame": env.render})["frame"]
        show(
            "`render`",
            "{1:,} {0}".format(*options.popitem()).replace("num_", ""),
            "real time",
            seconds,
            env.unwrapped.dt,
        )


FIRST_ACTION = {
    "ours": "import safe_wrappers as sw; ready(); sw.DYSFilter(system_of({0}))({0}.start, [0.0] * {0}.m)",
    "cbfpy": "import common, cbfpy; ready(); peer_of({0})(np.array({0}.start), np.zeros({0}.m)).block_until_ready()",
}


def start_up():
    def seconds(who, machine, cache):
        code = "from machines import *; import time; ready = lambda: print(time.time()); "
        code += FIRST_ACTION[who].format(machine.__name__) + "; ready()"
        options = {"env": os.environ | {"SAFE_WRAPPERS_CACHE": cache}, "cwd": Path(__file__).parent}
        begun, done = (
            time.time(),
            subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, **options),
        )
        return np.diff([begun, *map(float, done.stdout.split()[-2:])])

    for machine in (Boat, Arm):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm, theirs = (seconds(who, machine, cache) for who in ("ours", "ours", "cbfpy"))
        for case, ours in (("empty cache", cold), ("later process", warm)):
            show("first action", f"{machine.__name__.lower()}, {case}", "cbfpy", ours[1], theirs[1])
    show("import", "", "cbfpy", warm[0], theirs[0])


if __name__ == "__main__":
    torch.set_num_threads(1)
    common.print_header("interface", "input", "ours", "beside", "theirs", "speed")
    for part in (filters, wrappers, randomised, policies, layer, swarms, trainers, pictures, start_up):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            for arguments in [(Boat,), (Arm,)] if part in (filters, wrappers, randomised, policies) else [()]:
                part(*arguments)
