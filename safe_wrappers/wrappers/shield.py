"""What every wrapper does to an action on its way to the environment, and checks before it will."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._arrays import Flags, Floats
from ..filters import FilterResult, SafetyFilter, make_filter
from ..systems import AnySystem, System, reported_system
from ..systems.family import summarise
from .actions import DiscreteActions, fit_system
from .below import Below, Info
from .fleet import Fleet, FollowingFleet, Group
from .members import members_of
from .state import StateReader, States

MAX_REDRAWS = 1000

FilterChoice: TypeAlias = str | SafetyFilter | Callable[[Any], SafetyFilter]
Passage = tuple[Any, NDArray[Any], Info]
"""The action to execute, the same as the system's inputs, and the entries that the wrapper adds to `info`."""


class Shield:
    """The environments' states and filters, and a monitor on their models."""

    def __init__(
        self, below: Below, filter: FilterChoice, guard: bool | None, state: StateReader | None, penalty: float
    ) -> None:
        if not isinstance(filter, str | SafetyFilter) and (isinstance(filter, AnySystem) or not callable(filter)):
            raise TypeError(
                f"filter must be a method's name, a SafetyFilter or a function that makes one, not a "
                f"{type(filter).__name__}. For a System, pass sw.DYSFilter(system)."
            )
        below.check()
        if inspect.isfunction(filter) and filter.__code__.co_argcount - len(filter.__defaults__ or ()) > 1:
            raise TypeError("A filter function takes one System. For a barrier, pass sw.SafetyFilter(system, barrier).")
        self._below, self._choice, self._guard = below, filter, guard
        self._fleet: Fleet | None = None
        self._groups = self.fleet.groups()
        system = self._groups[0].filter.system
        self.shape, self._inputs = system.state_shape, system.action_shape
        self.states = States(below, state, self.shape, system.reports if isinstance(system, System) else None)
        self.set_penalty(penalty)

    @property
    def fleet(self) -> Fleet:
        if self._fleet is None:
            self._fleet = self._assemble()
        return self._fleet

    def set_penalty(self, penalty: float) -> None:
        if not 0 <= penalty < math.inf:
            raise ValueError(f"penalty must be finite and at least zero, but is {penalty}. It is subtracted.")
        self.penalty = float(penalty)

    def note(self, info: Any, moved: Flags | None = None, reset: Sequence[int] | None = None) -> None:
        """Take in a step or a reset. By default, every environment has moved and been reset."""
        self.states.note(info, moved)
        if reset is None or len(reset):
            self.fleet.recheck(reset)

    def one(self, state: Floats, action: Any) -> Passage:
        ((filter, actions, _, _),) = self._groups = self.fleet.groups()
        nominal = actions.as_inputs(action, ())
        result = filter(state, nominal)
        safe, as_action = result.action, actions.as_action
        correction = math.dist(safe.tolist(), nominal.tolist()) if nominal.ndim == 1 else _distances(safe, nominal)
        return as_action(safe, ()), safe, _entries(as_action(safe, ()), result, correction)

    def plan(self, state: Floats, action: Any) -> Floats | None:
        """After `one`, the states of the plan that the guard has chosen for a single agent."""
        filter, actions = self._groups[0][:2]
        if not filter.guard or len(self._inputs) > 1:
            return None
        return filter.explain(state, actions.as_inputs(action, ())).trajectory

    def many(self, states: Floats, actions: Any, live: Flags | None = None) -> Passage:
        """The actions of rows that are not live are expected to be ignored, but are filtered in case they are not."""
        groups = self._groups = self.fleet.groups()
        if live is not None and np.count_nonzero(live) == len(live):
            live = None
        if len(groups) == 1:
            return _filter(groups[0], states, actions, live)
        groups[0].actions.as_inputs(actions, (len(states),))  # for its checks
        picked = ((states[g.rows], np.asarray(actions)[g.rows], live if live is None else live[g.rows]) for g in groups)
        return self._joined([_filter(group, *own) for group, own in zip(groups, picked, strict=True)])  # type: ignore[no-any-return]

    def masks(self) -> Flags:
        """For each state and discrete action, whether the filter would let it through."""

        def allowed(group: Group, states: Floats) -> Flags:
            if not isinstance(group.actions, DiscreteActions):
                raise TypeError("action_masks() is for Discrete action spaces. For a Box, see filter.rows(state).")
            choices = group.actions.choices
            if group.filter.is_by_row:
                executed = np.stack([group.filter(states, choice).action for choice in choices], axis=-2)
            else:
                executed = group.filter(states[..., None, :], choices).action
            return (executed[..., None, :] == choices).all(axis=-1).any(axis=-2)  # type: ignore[no-any-return]

        self._groups = self.fleet.groups()
        return self._by_group(allowed, self.states.read())  # type: ignore[no-any-return]

    def monitor(self, states: Floats, inputs: NDArray[Any], arrived: Floats, known: Flags | None = None) -> Info:
        """The entries of `info` that say how well the model predicted a step, with zeros where it is not known."""
        if self.states.reports or (known is not None and not known.any()):
            return {}
        if len(self._groups) == 1:
            return self._groups[0].monitor(states, inputs, arrived, known)
        return self._by_group(lambda group, *own: group.monitor(*own), states, inputs, arrived, known)  # type: ignore[no-any-return]

    def penalised(self, reward: Any, entries: dict[str, Any]) -> Any:
        """One reward or a batch, less the penalty. A swarm pays the mean of its agents'."""
        cost = self.penalty * entries["filter_correction"]
        return reward - (cost.mean(axis=-1) if len(self._inputs) > 1 else cost)

    def relabelled(self, reward: Any, info: Any) -> Any:
        """A reward that `compute_reward` gave for one `info` or many, less the penalty."""
        if not self.penalty:
            return reward
        infos = [info] if isinstance(info, dict) else list(info)
        if not all("filter_correction" in each for each in infos):
            raise ValueError(
                "A relabelled reward needs its step's info to keep the penalty. With HER, pass "
                'replay_buffer_kwargs={"copy_info_dict": True}.'
            )
        corrections = np.array([each["filter_correction"] for each in infos])
        return self.penalised(reward, {"filter_correction": corrections[0] if isinstance(info, dict) else corrections})

    def charge_agents(self, info: dict[str, Any]) -> None:
        """Take the penalty off each agent's own reward, in an `info` that has the wrapper's entries."""
        if self.penalty and "agent_rewards" in info:
            info["agent_rewards"] = info["agent_rewards"] - self.penalty * info["filter_correction"]

    def unrecoverable(self, among: Flags) -> Flags:
        """Which of some environments are in a state that the guard does not certify."""

        def doomed(group: Group, states: Floats, fresh: Flags) -> Flags:
            rows, found = slice(None) if group.filter.is_by_row else fresh, np.zeros_like(fresh)
            if fresh.any():
                found[rows] = ~group.filter.certifies(states[rows]).all(axis=tuple(range(1, len(self._inputs))))
            return found & fresh

        self._groups = self.fleet.groups()
        return self._by_group(doomed, self.states.read().reshape(-1, *self.shape), among)  # type: ignore[no-any-return]

    def redraw(self, fresh: Flags, reset: Callable[[Flags], None]) -> None:
        """Reset the environments marked `fresh` again until each of their states is recoverable."""
        for _ in range(MAX_REDRAWS if fresh.any() else 0):
            if not (fresh := self.unrecoverable(fresh)).any():
                break
            reset(fresh)
        if fresh.any():
            raise RuntimeError(
                f"None of {MAX_REDRAWS:,} resets gave a recoverable state. Narrow the environment's initial states, "
                "or check the margin and the action bounds with filter.certifies(state)."
            )

    def _by_group(self, function: Callable[..., Any], *tables: Any) -> Any:
        if len(self._groups) == 1:
            return function(self._groups[0], *tables)
        return self._joined([function(g, *(t if t is None else t[g.rows] for t in tables)) for g in self._groups])

    def _joined(self, parts: list[Any]) -> Any:
        """Each group's arrays, or tuples or dicts of them, in the order of the environments."""
        if isinstance(parts[0], tuple):
            return tuple(self._joined(list(each)) for each in zip(*parts, strict=True))
        if isinstance(parts[0], dict):
            return {key: self._joined([part[key] for part in parts]) for key in parts[0]}
        return np.concatenate(parts)[np.concatenate([group.rows for group in self._groups]).argsort()]

    def _assemble(self) -> Fleet:
        below, choice, members = self._below, self._choice, members_of(self._below)
        if not isinstance(choice, SafetyFilter):
            return FollowingFleet(members, self._group, None) if members else Fleet(self._group(self._reported()))
        if members:
            own, theirs = summarise(choice.system.origin), members.summaries(range(members.count))
            if any(each.whole == own.whole for each in theirs):
                return FollowingFleet(members, self._group, choice.system.origin)
            if any(each.form == own.form for each in theirs):
                warnings.warn(
                    "This filter's system is like the environment's own but for its numbers, and will not follow it. "
                    "To have it do so, pass a function in its place: lambda system: sw.DYSFilter(system, ...).",
                    stacklevel=5,
                )
        return Fleet(Group.of(self._checked(choice), below.action_space))

    def _group(self, system: AnySystem) -> Group:
        choice, space = self._choice, self._below.action_space
        if isinstance(choice, str):
            choice = partial(make_filter, choice, guard=self._guard is None or self._guard)
        elif isinstance(choice, SafetyFilter):
            if system is choice.system.origin:
                return Group.of(self._checked(choice), space)
            if isinstance(choice.system, System) and isinstance(system, System) and choice.system.changes:
                system = system.replace(**choice.system.changes)
            choice = partial(type(choice), **choice.settings())
        return Group.of(self._checked(choice(fit_system(system, space))), space)

    def _checked(self, filter: Any) -> SafetyFilter:
        if not isinstance(filter, SafetyFilter):
            raise TypeError(f"filter must make a SafetyFilter of a System, but made a {type(filter).__name__}.")
        if self._guard is not None and self._guard != filter.guard:
            raise ValueError(f"This filter was built with guard={filter.guard}. Set guard= there, not on the wrapper.")
        return filter

    def _reported(self) -> System:
        if self._guard is None or self._guard:
            raise ValueError(
                "The environment has no `system` to build a filter from, before its first reset. Describe it with "
                "sw.System(f, g, h0, ...), "
                "sw.learn_model or sw.simulated_system, and pass sw.DYSFilter(system) in place of a method's name. If "
                "it reports its model in info, pass guard=False: that cannot be rolled ahead, so nothing is promised."
            )
        if len(steps := set(self._below.attributes("dt"))) > 1:
            raise ValueError("The environments report their models, but differ in dt. Wrap each in sw.SafeAction.")
        if (seconds := steps.pop()) is None:
            raise ValueError(
                "The environment has no `dt`. Add it, or build the filter on sw.reported_system(info, dt=...)."
            )
        return reported_system(self._below.first_info(), dt=seconds)

    def __getstate__(self) -> dict[str, Any]:
        """Filters that follow the environments' systems are made again from the copies'."""
        return vars(self) | {"_groups": [], "_fleet": None if isinstance(self._fleet, FollowingFleet) else self._fleet}


def _filter(group: Group, states: Floats, actions: Any, live: Flags | None) -> Passage:
    batch, as_action = (len(states),), group.actions.as_action
    nominal = group.actions.as_inputs(actions, batch)
    if live is None:
        result = group.filter(states, nominal)
    else:  # an ended episode may have left its state or its action NaN
        states, nominal = (np.where(np.isfinite(each.T) | live, each.T, 0).T for each in (states, nominal))
        result = group.filter.filter_batch(states, nominal, heeded=live)
    safe, correction = result.action, _distances(result.action, nominal)
    correction = correction if live is None else (correction.T * live).T
    return as_action(safe, batch), safe, _entries(as_action(safe, batch), result, correction)


def _entries(action: Any, result: FilterResult, correction: Any) -> dict[str, Any]:
    return {
        "executed_action": action,
        "filter_status": result.status,
        "filter_correction": correction,
        "filter_stalled": result.stalled,
        "filter_margin": result.margin,
    }


def _distances(executed: NDArray[Any], nominal: NDArray[Any]) -> Any:
    changes = executed - nominal.astype(np.float64)
    return np.sqrt(np.einsum("...i,...i", changes, changes))
