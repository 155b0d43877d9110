"""Prints each lower bound in pyproject.toml as an exact version, for `make test-lowest`."""

import re
import tomllib
from itertools import chain
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def pins():
    requirements = chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    bounds = (re.match(r"([\w.-]+).*?>=\s*([\w.]+)", requirement) for requirement in requirements)
    return [f"{bound[1]}=={bound[2]}" for bound in bounds if bound]


if __name__ == "__main__":
    print(*pins(), sep="\n")
