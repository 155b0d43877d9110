"""One wrapped step for each source of the model, beside the bare environment: `python benchmarks/routes.py`."""

import gymnasium as gym
from common import median_times, print_header, print_row
from others import KNOWN, SIMULATED, system_of

import safe_wrappers as sw
from safe_wrappers.wrappers.below import default_state

STEPS = 2000


def job(env, starts, actions):
    """Resets are left out of the count by being few, and equal on both sides."""

    def run():
        for seed in starts:
            env.reset(seed=seed)
            for action in actions:
                if env.step(action)[2]:
                    env.unwrapped.steps_beyond_terminated = None  # the bare CartPole-v1 falls, and would warn

    return run


def compare(name, route, flt):
    bare, safe = gym.make(name), sw.SafeAction(gym.make(name), flt)
    bare.action_space.seed(0)
    actions, starts, seed = [bare.action_space.sample() for _ in range(200)], [], 0
    while len(starts) < STEPS // len(actions):
        safe.reset(seed=(seed := seed + 1))
        starts += [seed] if not flt.guard or flt.certifies(default_state(safe)) else []
    times = median_times({"bare": job(bare, starts, actions), "safe": job(safe, starts, actions)}, rounds=5)
    print_row(
        name, route, *(f"{each / STEPS * 1e6:.1f}" for each in times.values()), f"{times['bare'] / times['safe']:.0%}"
    )


if __name__ == "__main__":
    print_header("environment", "model", "bare, µs per step", "wrapped", "share of the bare speed")
    for name, example in KNOWN.items():
        compare(name, "known", sw.DYSFilter(example.system))
    point_mass = gym.make("SafeWrappers/PointMass-v0")
    compare("SafeWrappers/PointMass-v0", "known", sw.DYSFilter(point_mass.unwrapped.system))
    reported = sw.DYSFilter(sw.reported_system(point_mass.reset()[1], dt=0.1), guard=False)
    compare("SafeWrappers/PointMass-v0", "info, no guard", reported)
    for env, margin in (
        (point_mass, point_mass.unwrapped.system.h0),
        (gym.make("Pendulum-v1"), KNOWN["Pendulum-v1"].margin),
    ):
        compare(env.spec.id, "learned", sw.DYSFilter(sw.learn_model(env, margin).system))
    for name in SIMULATED:
        compare(name, "simulator", sw.DYSFilter(system_of(name)))
