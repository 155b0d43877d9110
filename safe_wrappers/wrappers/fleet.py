"""A filter for each environment, in as few batched calls as their systems allow."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from .._arrays import Floats
from ..filters import SafetyFilter
from ..systems import AnySystem, System
from ..systems.compiled import CompiledBackend
from ..systems.family import Family, summarise
from .actions import BoxActions, DiscreteActions, actions_of, fit
from .members import Members
from .monitor import ModelMonitor


class Group(NamedTuple):
    """Environments that one call filters. `rows` is None if that is all of them."""

    filter: SafetyFilter
    actions: BoxActions | DiscreteActions
    monitor: ModelMonitor
    rows: Any = None

    @staticmethod
    def of(filter: SafetyFilter, space: gym.Space[Any]) -> "Group":
        filter = fit(filter, space)
        return Group(filter, actions_of(filter.system, space), ModelMonitor(filter.source))


class Fleet:
    """One filter for all, whatever their systems."""

    def __init__(self, group: Group) -> None:
        self._groups = [group]

    @property
    def filter(self) -> SafetyFilter:
        """The first environment's."""
        return self._groups[0].filter

    def groups(self) -> list[Group]:
        """Brought up to date with the systems."""
        return self._groups

    def recheck(self, rows: Sequence[int] | None) -> None:
        """After these rows have been reset, or something has been done to all."""
        self.filter.source.recheck()


class FollowingFleet(Fleet):
    """Alike systems share a filter. Those of one form that differ, or have ever changed, share their family's.

    Args:
        given: One of the systems or its like, for which there is a filter. It serves for those, until they change.
    """

    def __init__(self, members: Members, make: Callable[[AnySystem], Group], given: AnySystem | None) -> None:
        self._members, self._make = members, make
        self._summaries = members.summaries(range(members.count))
        self._plain, self._families = dict[AnySystem, Group](), dict[bytes, _Together]()
        self._first, self._varied = dict[bytes, Floats](), set[bytes]()  # by form
        self._pending, self._shown = set[int](), given
        self._likes: dict[int, AnySystem] = {}
        if given is not None and not members.has(given):
            whole = summarise(given).whole
            self._likes = {row: given for row, each in enumerate(self._summaries) if each.whole == whole}
        self._regroup()

    @property
    def filter(self) -> SafetyFilter:
        self.groups()
        self._shown = self._system(0)
        return self._plain_group(0).filter

    def groups(self) -> list[Group]:
        if (changed := self._members.changed()) or self._pending:
            self._pending.update(changed)  # until this has worked, or the next call would go on with the old systems
            rows = sorted(self._pending)
            for row, summary in zip(rows, self._members.summaries(rows), strict=True):
                self._summaries[row] = summary
                self._varied.update([summary.form] * summary.has_family)
                self._likes.pop(row, None)
            self._regroup()
            self._pending.clear()
        for together in self._active:
            together.load()
        return self._groups

    def recheck(self, rows: Sequence[int] | None) -> None:
        self._members.recheck(rows)

    def _regroup(self) -> None:
        alike = defaultdict[bytes, list[int]](list)
        for row, summary in enumerate(self._summaries):
            alike[summary.form if summary.has_family else summary.whole].append(row)
        groups, active = [], []
        for key, rows in alike.items():
            if self._needs_family(key, rows):
                active.append(self._together(key, rows))
            group = active[-1].group if key in self._varied else self._plain_group(rows[0])
            groups.append(group._replace(rows=np.array(rows)) if len(alike) > 1 else group)
        if len({(each.filter.system.state_shape, each.filter.system.action_shape) for each in groups}) > 1:
            raise ValueError("The environments' systems have states of different sizes. Wrap each in sw.SafeAction.")
        used = [each.filter for each in groups]
        self._plain = {key: each for key, each in self._plain.items() if key is self._shown or each.filter in used}
        self._groups, self._active = groups, active

    def _needs_family(self, form: bytes, rows: list[int]) -> bool:
        if self._summaries[rows[0]].has_family and form not in self._varied:
            first = self._first.setdefault(form, self._summaries[rows[0]].numbers).tobytes()
            differ = any(self._summaries[row].numbers.tobytes() != first for row in rows)
            if differ or not (rows[0] in self._likes or self._members.is_faithful(rows[0])):
                self._varied.add(form)
        return form in self._varied

    def _together(self, form: bytes, rows: list[int]) -> "_Together":
        numbers, together = [self._summaries[row].numbers for row in rows], self._families.get(form)
        if together is None or not together.take(numbers):
            earlier = together.family.witnesses if together else [self._first.get(form, numbers[0])]
            member = self._members.system(rows[0])
            assert isinstance(member, System)
            family = Family(member, np.array([*numbers, *earlier]), self._members.count)
            together = self._families[form] = _Together(family, self._make(family.system))
            together.take(numbers)
        return together

    def _system(self, row: int) -> AnySystem:
        return self._likes.get(row) or self._members.system(row)

    def _plain_group(self, row: int) -> Group:
        if (system := self._system(row)) not in self._plain:
            self._plain[system] = self._make(system)
        return self._plain[system]


class _Together:
    """A family's filter, and the table that gives each row of its batch one member's parameters."""

    def __init__(self, family: Family, group: Group) -> None:
        self.family, self.group = family, group
        self._numbers, self._unloaded = list[Floats](), set[int]()
        self._version = 0

    def take(self, numbers: list[Floats]) -> bool:
        """Those of each row, unless one differs in a number that is compiled in."""
        new = [i for i, each in enumerate(numbers) if i >= len(self._numbers) or each is not self._numbers[i]]
        if not all(self.family.includes(numbers[i]) for i in new):
            return False
        self._numbers, self._unloaded = numbers, {i for i in self._unloaded if i < len(numbers)}.union(new)
        return True

    def load(self) -> None:
        filter = self.group.filter
        filter.program()
        assert isinstance(filter.source, System)
        backend = filter.source.latest_backend
        assert isinstance(backend, CompiledBackend)
        parameters = backend.parameters
        if parameters.version != self._version:  # something that they share has changed, such as a learned gain
            self._unloaded = set(range(len(self._numbers)))
        for i in sorted(self._unloaded) if parameters.table is not None else ():
            self.family.load(self._numbers[i])
            filter.program()  # which also tunes the backup to them
            parameters.table[i, : parameters.count] = parameters.values[: parameters.count]  # type: ignore[index]
        self._version, self._unloaded = parameters.version, set()
