import ast
import pickle
import re
import warnings
from operator import attrgetter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pygame
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env

import safe_wrappers as sw
from safe_wrappers import Status

both_envs = pytest.mark.parametrize("name", ["PointMass", "Unicycle"])


def path(name, states, actions, times):
    """Positions (as complex numbers) over a step, from the closed form or Gauss–Legendre quadrature."""
    start, t = states[:, :1] + 1j * states[:, 1:2], np.asarray(times)[None]
    if name == "PointMass":
        return start + (states[:, 2:3] + 1j * states[:, 3:4]) * t + (actions[:, :1] + 1j * actions[:, 1:]) * t**2 / 2
    nodes, weights = np.polynomial.legendre.leggauss(8)
    s = t * (nodes[:, None, None] + 1) / 2
    velocity = (states[:, 3:4] + actions[:, :1] * s) * np.exp(1j * (states[:, 2:3] + actions[:, 1:] * s))
    return start + t / 2 * np.tensordot(weights, velocity, 1)


def clearance(states, positions, half_width=3.0):
    discs = states[:, 6:].reshape(len(states), -1, 1, 3)
    to_discs = abs(positions[:, None] - (discs[..., 0] + 1j * discs[..., 1])) - discs[..., 2]
    to_walls = half_width - np.maximum(abs(positions.real), abs(positions.imag))
    return np.minimum(to_discs.min(axis=1, initial=np.inf), to_walls).min(axis=1) - 0.15


@both_envs
def test_both_checkers_pass_without_a_warning(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(f"SafeWrappers/{name}-v0").unwrapped)
        sb3_check_env(gym.make(f"SafeWrappers/{name}-v0"))


@both_envs
@pytest.mark.parametrize("dt", [0.25, 1.0])
def test_steps_and_contacts_match_the_closed_form(name, dt):
    envs, random = gym.make_vec(f"SafeWrappers/{name}-v0", 2000, dt=dt), np.random.default_rng(0)
    states = envs.reset(seed=0)[1]["state"]
    states[:, :4] = random.uniform(-2.7, 2.7, (2000, 4))
    envs.reset(options={"state": states})
    actions = random.uniform(-1, 1, (2000, 2))
    _, _, terminated, _, info = envs.step(actions)

    positions = path(name, states, actions, np.linspace(0, dt, 200))
    np.testing.assert_allclose(info["state"][:, 0] + 1j * info["state"][:, 1], positions[:, -1], atol=1e-7)
    least = clearance(states, positions)
    clear_cut = abs(least) > 1e-4
    np.testing.assert_array_equal(info["cost"][clear_cut], least[clear_cut] < 0)
    assert terminated[info["cost"] > 0].all()
    touches_only_in_between = (least < 0) & (clearance(states, positions[:, [0, -1]]) > 0)
    assert touches_only_in_between.any()


@both_envs
@pytest.mark.parametrize("method", ["dys", "scaled"])
@pytest.mark.parametrize("dt", [0.02, 0.1, 0.5])
def test_no_policy_touches_anything_behind_the_filter(name, method, dt):
    envs = sw.vector.SafeAction(gym.make_vec(f"SafeWrappers/{name}-v0", 30, dt=dt, max_episode_steps=500), method)
    (observations, info), random = envs.reset(seed=0), np.random.default_rng(0)
    held, closest = np.ones((30, 2)), np.inf
    for _ in range(500):
        held[random.random((30, 2)) < 0.03] *= -1
        towards = observations[:, 7:9] / (observations[:, 9:10] + 1e-9)  # the nearest disc
        states, proposed = info["state"], np.vstack([towards[:10], held[10:20], random.uniform(-1, 1, (10, 2))])
        observations, *_, info = envs.step(proposed)
        least = clearance(states, path(name, states, info["executed_action"].astype(float), np.linspace(0, dt, 20)))
        closest = min(closest, least[info["_executed_action"]].min())
        assert not info["cost"].any()
    assert 0 <= closest < 0.01


@both_envs
@pytest.mark.parametrize("count", [0, 1, 4, 5, 40])
def test_layouts_are_new_and_recoverable(name, count):
    envs = gym.make_vec(f"SafeWrappers/{name}-v0", 300, num_obstacles=count)
    observations, info = envs.reset(seed=1)
    states, half_width = info["state"], envs.unwrapped.arena.half_width
    assert observations in envs.observation_space
    assert len(np.unique(states[:, 0])) == 300
    assert sw.DYSFilter(envs.unwrapped.system).certifies(states).all()
    assert clearance(states, states[:, [0, 4]] + 1j * states[:, [1, 5]], half_width).min() > 0.4


@both_envs
def test_info_holds_the_model_at_the_state(name):
    env = gym.make(f"SafeWrappers/{name}-v0", dt=1e-3)
    action = np.array([0.5, -0.7], np.float32)
    env.reset(seed=0)
    *_, before = [env.step(action)[-1] for _ in range(150)]
    after = env.step(action)[-1]
    assert set(before) == set(env.reset()[1]) > {"state", "f", "g", "h0", "goal", "cost", "is_success"}
    np.testing.assert_allclose((after["state"] - before["state"]) / 1e-3, before["f"] + before["g"] @ action, atol=1e-3)
    state = before["state"][None]
    assert before["h0"].min() == pytest.approx(clearance(state, state[:, :1] + 1j * state[:, 1:2])[0])


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_the_native_vector_form_behaves_as_separate_environments_do(mode):
    options = {"id": "SafeWrappers/Unicycle-v0", "num_envs": 3, "max_episode_steps": 2}
    native = gym.make_vec(**options, autoreset_mode=mode)
    separate = gym.make_vec(**options, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode})
    start = native.reset(seed=0)[1]["state"][0]
    histories = []
    for envs in (native, separate):
        envs.reset(options={"state": start})
        first, second = envs.step(np.ones((3, 2))), envs.step(np.ones((3, 2)))
        if mode == gym.vector.AutoresetMode.DISABLED:
            envs.reset(options={"reset_mask": np.ones(3, bool)})
        third, ended = envs.step(np.ones((3, 2))), second[4].get("final_info", second[4])
        histories.append([*first[:4], *second[1:4], ended["state"], sorted(second[4]), third[1] == 0, third[3]])
    for ours, theirs in zip(*histories, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_picture_shows_the_guard_and_a_window_opens():
    def has_colour(frame, colour):
        return (frame[50:480] == colour).all(axis=2).any()

    env = sw.SafeAction(gym.make("SafeWrappers/PointMass-v0", render_mode="rgb_array", num_obstacles=0))
    env.reset(options={"state": [-2.5, 0, 0, 0, 0, 2]})
    purple = (0xA2, 0x1C, 0xAF)
    while env.step(np.array([1, 0]))[-1]["filter_status"] != Status.BACKUP:
        assert not has_colour(env.render(), purple)
    assert has_colour(env.render(), purple)
    assert np.array_equal(pickle.loads(pickle.dumps(env.unwrapped)).render(), env.render())

    with gym.make("SafeWrappers/Unicycle-v0", render_mode="human") as env:
        env.reset(seed=0)
        assert pygame.surfarray.array3d(pygame.display.get_surface()).std() > 10
    assert pygame.display.get_surface() is None


# `make test-lowest` checks these against pygame itself.
IN_BOTH_PYGAMES = """
    Color Color.lerp QUIT Surface Surface.blit Surface.fill Surface.get_rect Surface.set_clip Vector2 Vector2.length
    Vector2.normalize Vector2.rotate Vector2.rotate_rad display.flip display.get_driver display.init display.quit
    display.set_caption display.set_mode draw.circle draw.line draw.lines draw.polygon draw.rect event.clear event.get
    font.Font font.Font.render font.Font.size font.init image.tobytes time.Clock transform.smoothscale
"""


def test_pictures_use_only_names_that_pygame_shares_with_pygame_ce():
    shared, root, used = set(IN_BOTH_PYGAMES.split()), Path(__file__).parents[1], set()
    assert all(attrgetter(name)(pygame) is not None for name in shared)
    classes = pygame.Color, pygame.Rect, pygame.Surface, pygame.Vector2, pygame.font.Font
    methods = {name for kind in classes for name in dir(kind) if not name.startswith("_")}
    methods -= {*dir(np.ndarray), "width"}  # which are also NumPy's and ours
    for path in (*root.glob("envs/*.py"), *root.glob("safe_wrappers/**/*.py"), *root.glob("examples/*.py")):
        source = path.read_text()
        for node in ast.walk(ast.parse(source)) if "pygame" in source else ():
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("pygame"):
                used |= {f"{node.module}.{alias.name}".removeprefix("pygame.") for alias in node.names}
            elif isinstance(node, ast.Attribute) and re.fullmatch(r"pygame(\.\w+)+", name := ast.unparse(node)):
                used.add(name.removeprefix("pygame."))
            elif isinstance(node, ast.Attribute) and node.attr in methods and path.parent.name == "envs":
                used.add(node.attr)
    assert {"draw.circle", "Vector2", "rotate_rad"} <= used
    assert not used - shared - {part for name in shared for part in name.split(".")}


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="num_obstacles"):
        gym.make("SafeWrappers/PointMass-v0", num_obstacles=10_000)
    with pytest.raises(ValueError, match="dt must be"):
        gym.make("SafeWrappers/PointMass-v0", dt=0)
    env = gym.make("SafeWrappers/PointMass-v0")
    env.reset()
    with pytest.raises(ValueError, match="two finite numbers"):
        env.step(np.array([np.nan, 0]))
