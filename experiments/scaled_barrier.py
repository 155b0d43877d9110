"""The scaled reciprocal barrier against 1/h, no barrier and a Lagrangian penalty; its authority; and a wrong model."""

import itertools

import numpy as np
import torch
from harness import arenas, first_episodes, in_parallel, judge, options, panels_of, proposals, spread, write_table
from stable_baselines3.common.vec_env import VecEnvWrapper

import safe_wrappers as sw
from safe_wrappers.sb3 import SafetyLogger
from safe_wrappers.training.agents import make_envs, make_model
from safe_wrappers.training.settings import Settings
from safe_wrappers.training.task import Task

GAMMA, DELTA, KAPPA = 1.0, -0.5, 1.0  # fixed, so that the row is the method's own at every dt
STEPS, EPISODES, TIME_STEPS = 300_000, 1000, (0.05, 0.1, 0.5)
ERRORS = (0.0, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
BARRIERS = {
    "no barrier": {"filter": "none"},
    "Lagrangian": {"filter": "none"},
    "1/h": {"filter": "reciprocal", "guard": False},
    "scaled": {"filter": "scaled", "guard": False},
    "scaled, guard on": {"filter": "scaled"},
}
COLOURS = dict(zip(BARRIERS, ("#52607a", "#9333ea", "#dc2626", "#e08a00", "#2563eb"), strict=True))
BIASED = {"velocity": slice(0, 2), "acceleration": slice(2, 4)}


class FixedGains(Task):
    def filter(self, method):
        delta = DELTA if method == "scaled" else 0.0
        return sw.ScaledFilter(self.system, gamma=GAMMA, delta=delta, kappa=KAPPA, guard=self.settings.guard)


class Lagrangian(VecEnvWrapper):
    """Charges λ for each contact, and moves λ by dual ascent towards one contact in a hundred episodes."""

    multiplier, rate, limit = 0.0, 0.02, 0.01

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        costs = np.array([info["cost"] for info in infos], np.float32)
        self.multiplier = max(self.multiplier + self.rate * float(costs.sum() - self.limit * dones.sum()), 0.0)
        return obs, rewards - self.multiplier * costs, dones, infos


def train(env, algo, barrier, dt, seed, steps, episodes):
    settings = Settings(env=env, algo=algo, dt=dt, seed=seed, **BARRIERS[barrier])
    task, safety, feasible = FixedGains(settings), SafetyLogger(), []
    envs = make_envs(task)
    model = make_model(task, Lagrangian(envs) if barrier == "Lagrangian" else envs).learn(steps, safety)
    flt = task.filter(settings.filter) if settings.filter != "none" else None

    def act(obs, state):
        if not flt:
            return proposals(model, obs, state)
        result = flt(state, proposals(model, obs, state))
        feasible.append(result.feasible[flt.system.margins(state).min(axis=1) >= 0])
        return result.action

    scores = judge(arenas(settings, episodes), act)
    return scores | {"training": safety.violations, "feasible": 100 * np.concatenate(feasible or [[np.nan]]).mean()}


def with_a_wrong_model(entries, seed, episodes):
    """A robot heads for its goal at 1 m/s, blind to the discs, behind a filter whose f is off by a steady vector.

    For each error, the percentage of episodes that cross a margin; that meet an error in Ḃ larger than the
    slack γB − Ḃ; and that cross without having met one.
    """
    envs = arenas(Settings(dt=TIME_STEPS[0]), episodes)
    arena, bias, rows = envs.arena, torch.zeros(envs.arena.state_dim, dtype=torch.float64), []
    system = envs.system.replace(f=lambda x: arena.f(x) + bias)
    flt = sw.ScaledFilter(system, gamma=GAMMA, delta=DELTA, kappa=KAPPA, guard=False)

    def rate_of(function, states, along):
        return (function(states + 1e-4 * along) - function(states - 1e-4 * along)) / 2e-4

    def scale(states):
        drift = np.pad(states[:, 2:4], ((0, 0), (0, arena.state_dim - 2))) + bias.numpy()
        return 1 + DELTA * np.tanh(KAPPA * rate_of(system.margins, states, drift))

    def act(_, states):
        wanted = states[:, arena.goal] - states[:, :2]
        actions = flt(states, arena.robot.steer(states, wanted / np.linalg.norm(wanted, axis=1)[:, None])).action
        (A, b), missed = flt.rows(states), -bias.numpy()
        # Both sides are multiplied by h², as the rows are.
        error = system.margins(states) * rate_of(scale, states, missed)
        error -= scale(states) * rate_of(system.margins, states, missed)
        exceeds[:] = (error > b - np.einsum("skm,sm->sk", A, actions) + 1e-9).any(axis=1)
        return actions

    direction, exceeds = np.exp(2j * np.pi * np.random.default_rng(seed).random(1)), np.zeros(episodes, bool)
    for error in ERRORS:
        bias[BIASED[entries]], crossed, exceeded = torch.from_numpy(error * direction.view(float)), False, False
        for _, info, playing in first_episodes(envs, act, seed):
            crossed, exceeded = crossed | (playing & (info["cost"] > 0)), exceeded | (playing & exceeds)
        rows.append([100 * np.mean(each) for each in (crossed, exceeded, crossed & ~exceeded)])
    return rows


def plot_authority(axes, gap=0.5):
    """A point mass on the x axis, with a disc at the origin. Lg B is the row divided by h²."""
    robot, speeds = arenas(Settings(), 1).arena.robot, np.linspace(-3, 3, 121)
    system = sw.System(robot.drift, robot.gain, lambda x: x[:2].norm() - 1, state_dim=4, low=-1, high=1, dt=0.1)
    for name, delta in (("1/h", 0.0), ("scaled", DELTA)):
        flt = sw.ScaledFilter(system, gamma=GAMMA, delta=delta, kappa=KAPPA, guard=False)
        A, _ = flt.rows([[1 + gap, 0, speed, 0] for speed in speeds])
        axes.plot(speeds, A[:, 0, 0] / gap**2, color=COLOURS[name], label=name)
    axes.plot(0, DELTA * KAPPA / gap, "ko", label="δκ·Lg q/h")
    axes.set(title=f"Authority at h = {gap}", xlabel="Radial speed q, m/s", ylabel="Lg B")
    axes.legend(frameon=False, loc="lower right")


if __name__ == "__main__":
    given = options(__doc__)
    steps, episodes, time_steps = (2000, 10, TIME_STEPS[:1]) if given.quick else (STEPS, EPISODES, TIME_STEPS)
    robots, seeds = ("point-mass", "unicycle")[: 2 - given.quick], range(given.seeds)
    methods = [pair for pair in itertools.product(("ppo", "bc"), BARRIERS) if pair != ("bc", "Lagrangian")]
    cases = [(env, *method, dt) for env in robots for method in methods for dt in time_steps]
    results = iter(in_parallel(train, [(*case, seed, steps, episodes) for case in cases for seed in seeds]))
    runs = {case: [next(results) for _ in seeds] for case in cases}
    wrong = in_parallel(with_a_wrong_model, [(entries, seed, episodes) for entries in BIASED for seed in seeds])
    wrong = np.reshape(wrong, (len(BIASED), len(seeds), len(ERRORS), 3))

    rows, styles = [], {"training": ",.0f", "contact": ".1f", "success": ".1f", "feasible": ".1f"}
    for case, each in runs.items():
        cells = {name: spread([run[name] for run in each], style) for name, style in styles.items()}
        absent = ["training"] * (case[1] == "bc") + ["feasible"] * bool(np.isnan(each[0]["feasible"]))
        rows.append([*case, *(cells | dict.fromkeys(absent, "")).values()])
    header = ["Robot", "Trainer", "Barrier", "dt", "Contacts in training", "Contact %", "Success %", "Feasible %"]
    write_table(given.out / "scaled_barrier.md", header, rows)
    rows = [
        [entries, error, *map(spread, table[:, index].T)]
        for entries, table in zip(BIASED, wrong, strict=True)
        for index, error in enumerate(ERRORS)
    ]
    header = ["Error in", "Size", "Cross %", "Error exceeds slack %", "Cross without that %"]
    write_table(given.out / "scaled_barrier_errors.md", header, rows)

    figure, (left, middle, right) = panels_of(3)
    plot_authority(left)
    for barrier, colour in COLOURS.items():
        each = [[run["contact"] for env in robots for run in runs[env, "ppo", barrier, dt]] for dt in time_steps]
        middle.plot(list(map(str, time_steps)), np.mean(each, axis=1), "o-", color=colour, label=barrier)
        middle.fill_between(range(len(each)), np.min(each, axis=1), np.max(each, axis=1), color=colour, alpha=0.12)
    middle.set(title="PPO, both robots", xlabel="dt, s", ylabel="Episodes with a contact, %")
    for entries, table, colour in zip(BIASED, wrong, ("#dc2626", "#2563eb"), strict=True):
        right.plot(list(map(str, ERRORS)), table[..., 0].mean(axis=0), "o-", color=colour, label=f"{entries}: cross")
        right.plot(table[..., 1].mean(axis=0), ":", color=colour, label="error exceeds slack")
    right.set(title="A wrong model, guard off", xlabel="Error in f, m/s or m/s²", ylabel="Episodes, %")
    for axes, top in ((middle, 1.45 * middle.get_ylim()[1]), (right, 115)):
        axes.set_ylim(top=top)
        axes.legend(frameon=False, loc="upper center", ncols=2, fontsize="small")
    figure.savefig(given.out / "scaled_barrier.png", dpi=100)
