"""A run's environment and the model behind its filter, from the names in its settings."""

import pkgutil
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from ..filters import SafetyFilter, make_filter
from ..modelling import LearnedModel, check_system, learn_model, simulated_system
from ..solver import DYS
from ..systems import AnySystem, System
from ..wrappers import SafeAction
from ..wrappers.below import Below, attribute_of
from ..wrappers.shield import FilterChoice
from ..wrappers.state import StateReader, States
from .settings import RunError, Settings, flag

LEARNED_MODEL = "dynamics.json"
LONGEST_EPISODE = 1000  # for an environment that is registered with no limit


class Task:
    """Args:
    folder: The run's, if it exists already and may hold a learned model.
    """

    def __init__(self, settings: Settings, folder: Path | None = None) -> None:
        self.settings = settings
        self.learned: LearnedModel | None = None
        _import_from(Path.cwd())  # for an id of the form module:Name-v0
        self.state: StateReader | None = _load(settings, "state")
        system, margin = _load(settings, "system"), _load(settings, "margin")
        with as_run_error(), self._bare(None) as env:
            self.films = "rgb_array" in env.metadata["render_modes"] and not hasattr(env.unwrapped, "state_vector")
            self._is_envs_own = system is None and settings.model == "known"  # and so may differ from copy to copy
            system = system or attribute_of(env, "system")
            if settings.model != "known":
                if not (margin := margin or getattr(system, "h0", None)):
                    raise RunError(
                        f"--model {settings.model} needs --margin module:function, a torch function of the state."
                    )
                system = self._modelled(env, margin, folder)
            if not isinstance(system, AnySystem):
                cause = f"--system names a {type(system).__name__}" if system else f"{settings.env} has no model"
                raise RunError(
                    f"{cause}. Pass --system module:name, which names a sw.System, or --model learned with "
                    "--margin module:function."
                )
            self.system: AnySystem = system
        if settings.is_foreign and not folder and isinstance(system, System):
            self.check()  # now, not a long way into the run

    def check(self, fixed: SafetyFilter | None = None) -> None:
        """The run's model; or a filter that has to hold as it is, whatever becomes of the environment's own."""
        with as_run_error(), self._bare(None) as env:
            model: Any = fixed or (attribute_of(env, "system") if self._is_envs_own else self.system)
            if fixed:
                env = gym.Wrapper(env)
                env.system = None  # type: ignore[attr-defined]
            check_system(env, model, state=self.state, steps=500)

    def filter(self, method: str, system: AnySystem | None = None) -> SafetyFilter:
        solver = DYS(gradient=self.settings.gradient)  # type: ignore[arg-type]
        return make_filter(method, system or self.system, guard=self.settings.guard, solver=solver)

    def env(self, method: str, render_mode: str | None = None, **options: Any) -> gym.Env[Any, Any]:
        """One environment behind a method's filter. Its `info` has `cost` and `is_success`."""
        with as_run_error():
            env = self._bare(render_mode)
            if self.settings.is_foreign:
                env = _Judged(env, "dys" if self._is_envs_own else make_filter("dys", self.system), self.state)
            if method == "none":
                return env
            choice = partial(self.filter, method) if self._is_envs_own else self.filter(method)
            return SafeAction(env, choice, state=self.state, **options)

    def _bare(self, render_mode: str | None) -> gym.Env[Any, Any]:
        rendering: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
        env = gym.make(self.settings.env_id, **rendering, **self.settings.env_arguments)
        if env.spec and not env.spec.max_episode_steps:
            env = gym.wrappers.TimeLimit(env, LONGEST_EPISODE)
        space = env.observation_space
        parts = space.values() if isinstance(space, spaces.Dict) else [space]
        nested = any(isinstance(part, spaces.Dict | spaces.Tuple) for part in parts)  # which SB3 refuses
        return gym.wrappers.FlattenObservation(env) if nested else env

    def _modelled(self, env: gym.Env[Any, Any], margin: Any, folder: Path | None) -> System:
        settings = self.settings
        if settings.model == "simulator":
            return simulated_system(env, margin, dt=settings.dt)
        if folder:
            return LearnedModel.load(folder / LEARNED_MODEL, margin).system
        self.learned = learn_model(env, margin, state=self.state, dt=settings.dt, seed=settings.seed)
        if not self.learned.report.good:
            raise RunError(str(self.learned.report))
        print(self.learned.report, file=sys.stderr)
        return self.learned.system


class _Judged(gym.Wrapper[Any, Any, Any, Any]):
    """Starts where the filter could keep it safe, whether or not one runs, and counts a negative margin as a cost.

    Unless the environment says otherwise, an episode with no cost is a success.
    """

    def __init__(self, env: gym.Env[Any, Any], filter: FilterChoice, state: StateReader | None) -> None:
        super().__init__(env)
        self._starter = SafeAction(env, filter, state=state, recoverable_starts=True)
        self._state, self._clean = States(Below(env), state, None), True
        self._system = filter.system if isinstance(filter, SafetyFilter) else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._clean = True
        return self._starter.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._state.note(info)
        system = self._system or self.env.get_wrapper_attr("system")
        outside = isinstance(system, System) and not system.margins(self._state.read()).min() >= 0
        cost = max(float(info.get("cost", 0.0)), float(outside))
        self._clean &= cost == 0
        return observation, reward, terminated, truncated, {"is_success": self._clean, **info, "cost": cost}


@contextmanager
def as_run_error() -> Iterator[None]:
    """For a refusal of the settings by an environment, a wrapper or a model, each of which names its remedy."""
    try:
        yield
    except (ValueError, TypeError, ImportError, gym.error.Error) as error:
        raise RunError(str(error)) from error


def _import_from(folder: Path) -> None:
    sys.path += [] if str(folder) in sys.path else [str(folder)]


def _load(settings: Settings, setting: str) -> Any:
    """What `module:name` or `file.py:name` names, if the setting is given."""
    if not (reference := getattr(settings, setting)):
        return None
    source, _, name = reference.rpartition(":")
    if not source:
        raise RunError(f"{flag(setting)} takes module:name or file.py:name, not {reference!r}.")
    if source.endswith(".py"):
        _import_from(Path(source).parent)
    try:
        return runpy.run_path(source)[name] if source.endswith(".py") else pkgutil.resolve_name(reference)
    except Exception as error:  # whatever the user's module raises
        remedy = ". Run from the folder that holds it, or add that to PYTHONPATH" * isinstance(
            error, ModuleNotFoundError
        )
        raise RunError(
            f"{flag(setting)} {reference} cannot be loaded: {type(error).__name__}: {error}{remedy}"
        ) from error
