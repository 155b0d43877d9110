"""The Python values that a model's functions may read, and a quick test of whether any has changed.

They are found without running anything: from each function through its closure, its defaults and the globals that it
names, and on through containers and through the attributes that any of that code names. This finds too much rather
than too little, so a change is only a reason to record the functions again and compare.
"""

import dis
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module

_LIBRARIES = {"torch", "numpy", "safe_wrappers", *sys.stdlib_module_names} - {"__main__"}
_PURE = {
    *("torch", "numpy", "safe_wrappers", "builtins", "math", "typing"),
    *("_operator", "operator", "functools", "collections", "itertools", "contextlib", "enum"),
}
_REFLECTION = {"getattr", "vars", "globals", "eval", "open", "__dict__", "environ", "getenv", "attrgetter"}
_IMPLICIT = {"__call__", "__getattr__", "__getitem__", "__iter__", "__array__", "__float__", "__wrapped__", "forward"}
_READS = (
    ("LOAD_GLOBAL", "LOAD_NAME"),
    ("IMPORT_NAME",),
    ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"),
    ("LOAD_CONST",),
)
_LEAVES = (int, float, complex, str, bytes, type(None), np.generic, Tensor)


class Snapshot:
    """What some functions of no arguments gave."""

    def __init__(self, readers: list[Callable[[], Any]], values: list[Any] | None = None) -> None:
        self.readers, self.values = readers, [read() for read in readers] if values is None else values

    @staticmethod
    def of_all(parts: list["Snapshot"]) -> "Snapshot":
        return Snapshot(
            [read for part in parts for read in part.readers], [each for part in parts for each in part.values]
        )

    def unchanged(self) -> bool:
        try:  # lists compare by identity first, so this costs little while nothing is rebound
            return list(map(operator.call, self.readers)) == self.values
        except Exception:  # a name is gone, or holds a new array, which has no one truth value
            return False


class Sources(Snapshot):
    """Attributes:
    opaque: Whether the functions may also read something that cannot be watched, such as a C library's state.
    modules: The `torch.nn.Module`s among the values, by id, each with its tensors.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        search = _Search(roots)
        super().__init__([read for _, read in search.watched])
        self.opaque, self.modules, self._labels = search.opaque, search.modules, [label for label, _ in search.watched]

    def changes(self) -> list[str]:
        """The names of what has changed."""

        def differs(read: Callable[[], Any], value: Any) -> bool:
            try:
                return [read()] != [value]
            except Exception:
                return True

        watches = zip(self._labels, self.readers, self.values, strict=True)
        return sorted({label for label, read, value in watches if differs(read, value)})


class _Search:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.opaque, self.modules = False, dict[int, list[Tensor]]()
        self.watched: list[tuple[str, Callable[[], Any]]] = []
        self._pending, self._seen = list(roots.items()), dict[int, Any]()
        self._names, self._strings, self._holders = set(_IMPLICIT), set[str](), list[tuple[Any, set[str]]]()
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            if self.opaque:  # `getattr` may take any string for a name, and `astuple` reads every field
                self._names.update(
                    self._strings, *(getattr(each, "__dataclass_fields__", ()) for each, _ in self._holders)
                )
            for holder, tried in self._holders:
                for name in sorted(self._names - tried):
                    tried.add(name)
                    self._look_up(holder, name)

    def _include(self, label: str, *values: Any) -> None:
        self._pending += ((label, value) for value in values)

    def _bind(self, name: str, read: Callable[[], Any], may_change: bool = True) -> None:
        with suppress(ValueError, AttributeError):  # a cell or a slot that is empty
            self._include(name, value := read())
            if may_change and not (isinstance(value, ModuleType) and _is_library(value)):
                self.watched.append((name, read))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, str):
            self._strings.add(value)
        if isinstance(value, _LEAVES) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray):
            self.watched.append((label, value.tobytes))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._include(label, value.__self__, value.__func__)
        elif isinstance(value, partial):
            self._include(label, value.func, *value.args)
            self._pending += value.keywords.items()
        elif isinstance(value, BuiltinFunctionType):
            self._include(label, value.__self__)
            self.opaque |= _package(value if value.__module__ else type(value.__self__)) not in _PURE
        elif isinstance(value, ModuleType) and _is_library(value):
            self.opaque |= _package(value) not in _PURE
        elif not (isinstance(value, type) and _is_library(value)):
            self._visit_object(label, value)

    def _visit_function(self, function: FunctionType) -> None:
        code, package = function.__code__, function.__globals__.get("__name__", "").split(".")[0]
        is_users = package not in _LIBRARIES
        self.opaque |= not is_users and package not in _PURE
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._bind(name, partial(getattr, cell, "cell_contents"), is_users)
        arguments = reversed(code.co_varnames[: code.co_argcount])
        self._pending += zip(arguments, reversed(function.__defaults__ or ()), strict=False)
        self._pending += (function.__kwdefaults__ or {}).items()
        if is_users:
            global_names, imports, attributes, strings = _names_in(code)
            self._names |= attributes
            self._strings |= strings
            self.opaque |= not _REFLECTION.isdisjoint(global_names | attributes)
            for name in sorted(global_names & function.__globals__.keys()):
                self._bind(name, partial(operator.getitem, function.__globals__, name))
            self._pending += ((name, sys.modules.get(name)) for name in sorted(imports))
            self._holders.append((function, set()))

    def _visit_object(self, label: str, value: Any) -> None:
        if isinstance(value, dict | list | deque | set):
            self.watched.append((label, value.copy))
        if isinstance(value, dict):
            self._pending += ((key if isinstance(key, str) else label, entry) for key, entry in value.items())
        elif isinstance(value, list | deque | set | tuple | frozenset):
            self._include(label, *value)
        elif isinstance(value, type):
            self._include(label, *(vars(value).get(name) for name in ("__init__", "__post_init__")))
        elif isinstance(value, Module):  # torch's own code reads all of it
            held = (*value._parameters.values(), *value._buffers.values(), *vars(value).values())
            self.modules[id(value)] = [each for each in held if isinstance(each, Tensor)]
            self._include(label, *filter(None, (value._parameters, value._buffers, value._modules)))
            for name in (name for name in vars(value) if not name.startswith("_")):
                self._bind(name, partial(getattr, value, name))
        self._holders.append((value, set()))

    def _look_up(self, holder: Any, name: str) -> None:
        is_ours = _package(type(holder)) == "safe_wrappers"
        is_fixed = is_ours or getattr(getattr(type(holder), "__dataclass_params__", None), "frozen", False)
        is_data = not isinstance(holder, type) and name in getattr(holder, "__dict__", ())
        for kind in (holder if isinstance(holder, type) else type(holder)).__mro__:
            if name not in vars(kind):
                continue
            found = vars(kind)[name]
            code = getattr(found, "fget", found.func if isinstance(found, cached_property) else found)
            if not hasattr(found, "__get__") or inspect.ismemberdescriptor(found) or (is_ours and code is not found):
                is_data = True
            elif isinstance(code := getattr(code, "__func__", code), FunctionType) or hasattr(code, "__wrapped__"):
                self._include(name, code)
            else:
                self.opaque |= _package(kind) not in _PURE and not isinstance(holder, tuple)
        if is_data:
            self._bind(name, partial(getattr, holder, name), not is_fixed)


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], ...]:
    """The globals that some code reads, the modules that it imports, the attributes that it reads, and its strings."""
    found: list[set[str]] = [set() for _ in _READS]
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        inner = _names_in(argument) if isinstance(argument, CodeType) else [frozenset[str]()] * len(_READS)
        for names, kinds, more in zip(found, _READS, inner, strict=True):
            names.update(more, [argument] if instruction.opname in kinds and isinstance(argument, str) else [])
    return tuple(map(frozenset, found))


def _package(value: Any) -> str:
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__).split(".")[0]


def _is_library(value: Any) -> bool:
    return _package(value) in _LIBRARIES
