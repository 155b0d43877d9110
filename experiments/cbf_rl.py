"""CBF-RL's navigation task (arXiv 2510.14959, Table I): success with the filter on at test, and with it off."""

import time

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from harness import in_parallel, options, panels_of, spread, write_table
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.utils import LinearSchedule

import safe_wrappers as sw
from safe_wrappers.sb3 import NativeVecEnv, SafePolicy, SafetyLogger

SIDE, DISC, ROBOT, ARRIVAL, DT, LIMIT = 10.0, 0.5, 0.2, 0.5, 0.05, 1000
STEPS, TESTS, CHECKS = 8_000_000, 1000, 5
OBSERVATIONS = {"absolute": "#e08a00", "relative": "#2563eb"}
PENALTY, BARRIER_WEIGHT = 0.4, 15.0


def margins(x):
    """The state is the robot's position, then the three discs'."""
    to_discs = (x[2:].reshape(3, 2) - x[:2]).norm(dim=1) - DISC
    return torch.cat([to_discs, x[:2], SIDE - x[:2]]) - ROBOT


def layouts(random, count):
    """Rows of complex points: the start, three discs and the goal. Each has a disc nearly in the way."""
    found = np.zeros((0, 5), complex)
    while len(found) < count:
        inset = np.array([1.2, 0.5, 0.5, 0.5, 0.3])[:, None]
        points = random.uniform(inset, SIDE - inset, (4096, 5, 2)).view(complex)[..., 0]
        start, discs, goal = points[:, :1], points[:, 1:4], points[:, 4:]
        apart = (
            (abs(discs - np.roll(discs, 1, axis=1)) >= 1.5) & (abs(goal - discs) >= 0.8) & (abs(start - discs) > 1.7)
        )
        blocked = (abs(start - discs) + abs(goal - discs) - abs(start - goal) < 1).any(axis=1)
        found = np.vstack([found, points[apart.all(axis=1) & blocked & (abs(start - goal)[:, 0] >= SIDE / 3)]])
    return found


class Navigation(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs, observation):
        self.num_envs, self.relative = num_envs, observation == "relative"
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (9,))
        self.single_action_space = spaces.Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.spare, self.points = np.zeros((0, 5), complex), np.zeros((self.num_envs, 5), complex)
        self.velocity, self.steps = np.zeros(self.num_envs, complex), np.zeros(self.num_envs, int)
        self.restart(np.ones(self.num_envs, bool))
        return self.observe(), self.report(np.ones(self.num_envs, bool))

    def step(self, actions):
        before = abs(self.points[:, 4] - self.points[:, 0])
        self.velocity = np.clip(actions, -1, 1).astype(float).view(complex)[:, 0]
        self.points[:, 0] += DT * self.velocity
        self.steps += 1
        here, distance = self.points[:, :1], abs(self.points[:, 4] - self.points[:, 0])
        hit = abs(self.points[:, 1:4] - here).min(axis=1) < DISC + ROBOT
        hit |= abs(here.copy().view(float) - SIDE / 2).max(axis=1) > SIDE / 2 - ROBOT
        arrived, late = (distance < ARRIVAL) & ~hit, self.steps >= LIMIT
        rewards, done = before - distance - 0.02 + arrived - hit, hit | arrived | late
        final = {"final_obs": list(self.observe()), "final_info": self.report(done, cost=hit * 1.0, is_success=arrived)}
        self.restart(done)
        return self.observe(), rewards, hit | arrived, late, self.report(np.ones_like(done)) | final

    def restart(self, rows):
        if len(self.spare) < (count := rows.sum()):
            self.spare = layouts(self.np_random, count)
        self.points[rows], self.spare = self.spare[:count], self.spare[count:]
        self.velocity[rows] = self.steps[rows] = 0

    def observe(self):
        """The goal, the last velocity, the nearest disc, the position and that disc's radius, centred and scaled."""
        here, discs, centre = self.points[:, 0], self.points[:, 1:4], SIDE / 2 * (1 + 1j)
        nearest = discs[np.arange(len(discs)), abs(discs - here[:, None]).argmin(axis=1)]
        origin, scale = (here, 1.5) if self.relative else (centre, 3.0)
        parts = (self.points[:, 4] - origin) / 3, self.velocity, (nearest - origin) / scale, (here - centre) / 3
        return np.column_stack([np.column_stack(parts).view(float), np.full(len(here), DISC)]).astype(np.float32)

    def report(self, rows, **more):
        info = {"state": self.points[:, :4].copy().view(float), **more}
        return info | {f"_{key}": rows.copy() for key in info}


def success(model, observation, flt, count):
    """The share of new layouts on which the deterministic action arrives, behind a filter or with none."""
    envs, outcomes = Navigation(count, observation), np.full(count, np.nan)
    obs, info = envs.reset(seed=2**33)
    while np.isnan(outcomes).any():
        actions = model.policy.propose({"obs": obs, "state": info["state"]})
        obs, _, terminated, truncated, info = envs.step(flt(info["state"], actions).action if flt else actions)
        first = (terminated | truncated) & np.isnan(outcomes)
        outcomes[first] = info["final_info"]["is_success"][first]
    return 100 * outcomes.mean()


def train(observation, seed, steps, tests):
    system = sw.System(torch.zeros_like, lambda x: torch.eye(8, 2), margins, state_dim=8, low=-1, high=1, dt=DT)
    flt, begun = sw.DYSFilter(system, alpha=1.0), time.perf_counter()
    envs = sw.vector.SafeAction(Navigation(256, observation), flt, observe_state=True, penalty=PENALTY)
    model = PPO(
        SafePolicy,
        NativeVecEnv(envs, info_keys=("cost",)),
        policy_kwargs={
            "filter": flt,
            "project": False,
            "barrier_weight": BARRIER_WEIGHT,
            "log_std_init": -0.7,
        },
        n_steps=48,
        batch_size=1536,
        n_epochs=5,
        learning_rate=LinearSchedule(2e-3, 2e-5, 1.0),
        seed=seed,
        device="cpu",
    )
    safety, curve = SafetyLogger(), []

    def check(*_):
        if model.num_timesteps >= (len(curve) + 0.5) * steps / CHECKS:
            curve.append(
                [model.num_timesteps, *(success(model, observation, each, tests // 5) for each in (flt, None))]
            )
        return True

    model.learn(steps, [safety, ConvertCallback(check)])
    curve.append([model.num_timesteps, *(success(model, observation, each, tests) for each in (flt, None))])
    return np.array(curve), safety.violations, (time.perf_counter() - begun) / 60


if __name__ == "__main__":
    given = options(__doc__)
    sizes = (24_000, 20) if given.quick else (STEPS, TESTS)
    jobs = [(observation, seed, *sizes) for seed in range(given.seeds) for observation in OBSERVATIONS]
    results, rows, (figure, panels) = in_parallel(train, jobs), [], panels_of(2)
    for index, (observation, colour) in enumerate(OBSERVATIONS.items()):
        curves, collisions, minutes = map(np.array, zip(*results[index::2], strict=True))
        rows.append(
            [observation, spread(curves[:, -1, 1]), spread(curves[:, -1, 2]), collisions.sum(), spread(minutes)]
        )
        for axes, values in zip(panels, curves.transpose(2, 0, 1)[1:], strict=True):
            axes.plot(curves[0, :, 0] / 1e6, values.mean(axis=0), "o-", color=colour, label=observation)
            axes.fill_between(curves[0, :, 0] / 1e6, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.2)
    header = ["Observation", "Success %, filter on", "Filter off", "Collisions in training", "Minutes on one core"]
    write_table(given.out / "cbf_rl.md", header, rows)
    for axes, title, published in zip(panels, ("Filter on at test", "Filter off"), (99.0, 92.7), strict=True):
        axes.axhline(published, color="#52607a", linestyle=":", label="CBF-RL, after 295M")
        axes.set(title=title, xlabel="Million steps", ylabel="Success, %")
    panels[1].legend(frameon=False, loc="lower right")
    figure.savefig(given.out / "cbf_rl.png", dpi=110)
