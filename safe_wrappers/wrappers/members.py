"""The system of each environment below a filter, and which of them have changed."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import cloudpickle

from ..status import StaleModelError
from ..systems import AnySystem
from ..systems.family import Summary, snapshot, summarise, version
from ..systems.sources import Snapshot
from .below import Below, attribute_of, holder_of
from .layers import intercept

_LAST_READ = "_system_as_the_filter_knows_it"


def members_of(below: Below) -> "Members | None":
    """None unless every environment has a `system`."""
    if below.has_workers:
        return RemoteMembers(below) if all(below.each(_has_system)) else None
    members = Members(below)
    return members if members.systems and all(isinstance(each, AnySystem) for each in members.systems) else None


class Members:
    """In this process, where they are looked at before every action. A native vector may have one, or a list."""

    def __init__(self, below: Below) -> None:
        self._below, self.count = below, (*below.batch, 1)[0]
        self._holders = [holder_of(env, "system") for env in below.holders]
        self._found, self._versions, self._parts = self._read(), dict[AnySystem, Any](), dict[AnySystem, Snapshot]()
        self._shared = len(set(map(id, self.systems))) == 1  # then its filter follows it unaided
        if all(isinstance(each, AnySystem) for each in self._found):
            self._take(self._found)

    @property
    def systems(self) -> list[Any]:
        return self._found * self.count if len(self._found) == 1 else self._found

    def changed(self) -> list[int]:
        """The rows whose system is not what it was at the last call."""
        if self._shared and len(self._holders) == 1 and getattr(self._holders[0], "system", None) is self._found[0]:
            return []  # the usual case, in a third of the time
        if (found := self._read()) == self._found:
            if self._shared or self._snapshot.unchanged():
                return []
        elif len(found) not in (1, self.count) or not all(isinstance(each, AnySystem) for each in found):
            raise TypeError("An environment's `system` must stay a safe_wrappers.System, or a list with one for each.")
        systems, versions = self.systems, self._versions
        self._take(found)
        self._shared, pairs = False, enumerate(zip(systems, self.systems, strict=True))
        return [row for row, (old, new) in pairs if old is not new or versions[old] != self._versions[new]]

    def recheck(self, rows: Sequence[int] | None) -> None:
        """After these rows have been reset, or something has been done to all."""
        if rows is None:
            self._holders = [holder_of(env, "system") for env in self._below.holders]
        found = self._read()
        for system in dict.fromkeys(found if rows is None or len(found) == 1 else [found[row] for row in rows]):
            if isinstance(system, AnySystem):
                system.recheck()

    def summaries(self, rows: Sequence[int]) -> list[Summary]:
        systems = self.systems
        known = {system: summarise(system) for system in dict.fromkeys(systems[row] for row in rows)}
        return [known[systems[row]] for row in rows]

    def system(self, row: int) -> AnySystem:
        return self.systems[row]  # type: ignore[no-any-return]

    def has(self, system: AnySystem) -> bool:
        return system in self._found

    def is_faithful(self, row: int) -> bool:
        """Whether `system(row)` has the numbers of its summary."""
        return True

    def _take(self, found: list[Any]) -> None:
        """Nothing is noted unless all of them are sound."""
        old = {system: part for system, part in self._parts.items() if part.unchanged()}
        versions = {
            system: self._versions[system] if system in old else version(system) for system in dict.fromkeys(found)
        }
        self._parts = {system: old.get(system) or snapshot(system) for system in versions}
        self._found, self._versions, self._snapshot = found, versions, Snapshot.of_all(list(self._parts.values()))

    def _read(self) -> list[Any]:
        found = list(map(getattr, self._holders, repeat("system"), repeat(None)))
        return list(found[0]) if len(found) == 1 and isinstance(found[0], list | tuple) else found


class RemoteMembers(Members):
    """In workers, where they are read after each reset. A worker refuses to step if its system has changed since."""

    def __init__(self, below: Below) -> None:
        self._below, self.count = below, below.batch[0]
        self._summaries: list[Summary] = below.each(_read_in_worker)
        self._copies, self._changed = dict[int, AnySystem](), set[int]()
        self._found, self._is_watched = [], False

    def changed(self) -> list[int]:
        if not self._is_watched:
            self._is_watched = True
            self._below.each(_watch_in_worker)
        rows, self._changed = sorted(self._changed), set()
        return rows

    def recheck(self, rows: Sequence[int] | None) -> None:
        rows = list(range(self.count) if rows is None else rows)
        for row, summary in zip(rows, self._below.each(_read_in_worker, rows), strict=True):
            if summary.whole != self._summaries[row].whole:
                self._summaries[row] = summary
                self._changed.add(row)
                self._copies.pop(row, None)

    def summaries(self, rows: Sequence[int]) -> list[Summary]:
        return [self._summaries[row] for row in rows]

    def system(self, row: int) -> AnySystem:
        if row not in self._copies:
            copy, summary = pickle.loads(self._below.each(_pickled_system, [row])[0]), self._summaries[row]
            own = summarise(copy)
            if summary.has_graph and (own.form != summary.form or (own.whole != summary.whole and not own.has_family)):
                raise ValueError(
                    "A worker's system is another model in this process, as when its functions read a global that "
                    "the worker has changed. Wrap each environment in sw.SafeAction instead."
                )
            self._copies[row] = copy
        return self._copies[row]

    def is_faithful(self, row: int) -> bool:
        return summarise(self.system(row)).whole == self._summaries[row].whole


def _has_system(env: Any) -> bool:
    return isinstance(attribute_of(env, "system"), AnySystem)


def _pickled_system(env: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(attribute_of(env, "system")))
    except (TypeError, pickle.PicklingError) as error:
        raise ValueError(
            f"A worker's system cannot be sent to the filter: {error}. Its functions take along what they refer to, "
            "such as the environment: have them refer only to its tensors, or wrap each in sw.SafeAction instead."
        ) from error


def _read_in_worker(env: Any) -> Summary:
    system = attribute_of(env, "system")
    system.recheck()
    summary = summarise(system)
    setattr(env, _LAST_READ, (system, version(system)))
    return summary if summary.has_graph else summary._replace(form=hashlib.sha256(_pickled_system(env)).digest())


def _watch_in_worker(env: Any) -> None:
    def step(original: Callable[[Any], Any], action: Any) -> Any:
        if ((system := attribute_of(env, "system")), version(system)) != getattr(env, _LAST_READ):
            raise StaleModelError(
                "This environment's system has changed since its last reset, which a filter in another process "
                "cannot see. Change it in reset() or through VecSafeAction.env_method, or wrap each environment in "
                "sw.SafeAction instead."
            )
        return original(action)

    intercept(env, "step", step)
