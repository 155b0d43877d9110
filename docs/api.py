"""Builds docs/api.md from the docstrings: `python docs/api.py`."""

import inspect
import re
from functools import cached_property
from pathlib import Path

import safe_wrappers
import safe_wrappers.export
import safe_wrappers.sb3

MODULES = (safe_wrappers, safe_wrappers.vector, safe_wrappers.sb3, safe_wrappers.export)
INTERNAL = {"agility", "backend", "backends", "contact", "latest_backend", "program", "twin", "with_actions", "within"}
INTERNAL |= {"is_by_row"}
INTERNAL |= {"act", "check", "env_method", "example", "forward", "get_extra_state", "mean_action", "origin", "recheck"}


def prose(thing):
    """A docstring as Markdown: each `Args:` or `Attributes:` section becomes a list."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(thing.__doc__))
    text = re.sub(r"^ {4}([\w, ]+): ", lambda found: f"- `{found[1]}`: ", text, flags=re.MULTILINE)
    return re.sub(r"^(Attributes|Raises):$", r"\1:\n", text.replace("Args:\n", ""), flags=re.MULTILINE)


def call(name, function):
    given = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in given if each.name != "self" and each.name[0] != "_"]
    return name + re.sub(r"DYS\(.*?\)", "DYS()", str(inspect.Signature(plain)))


def entry(name, thing):
    made_by_users = not inspect.isclass(thing) or not issubclass(thing, Exception | int)
    made_by_users &= name not in ("Explanation", "FilterResult", "LearnedModel", "Projection", "SwarmPPO")
    parts = [f"### {name}", *([f"`{call(name, thing)}`"] if made_by_users else []), prose(thing)]
    for key in vars(thing) if inspect.isclass(thing) else ():
        member = getattr(thing, key, None)
        if (key[0] == "_" and key != "__call__") or key in INTERNAL or not getattr(member, "__doc__", None):
            continue
        if inspect.isfunction(member):
            parts.append(f"**`{call(f'.{key}', member)}`** {prose(member)}")
        elif isinstance(member, property | cached_property):
            parts.append(f"**`.{key}`** {prose(member)}")
    return "\n\n".join(parts)


def page():
    parts = [
        "# API reference",
        "Built from the docstrings by `python docs/api.py`. Names that no page mentions may change.",
    ]
    for module in MODULES:
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        parts += [f"## {module.__name__}", *(entry(name, getattr(module, name)) for name in names)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
