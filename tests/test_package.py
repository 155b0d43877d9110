"""What the project says about installing it."""

import re
import shlex
from pathlib import Path

from lowest import PROJECT, pins
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
EXTRAS = PROJECT["optional-dependencies"]
FOR_USERS = PROJECT["dependencies"] + [each for name in EXTRAS.keys() - {"test", "bench"} for each in EXTRAS[name]]


def test_every_install_command_names_the_checkout_or_a_package_that_we_use():
    """The project is not on PyPI, where its name finds nothing, or a stranger's package."""
    known = {".", "git+URL", *(f".[{name}]" for name in EXTRAS)}
    known |= {Requirement(each).name for group in EXTRAS.values() for each in group}
    folders = "benchmarks", "docs", "envs", "examples", "experiments", "safe_wrappers"
    paths = [*ROOT.glob("*"), *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    commands = [
        (path.name, target)
        for path in paths
        if path.suffix in (".py", ".md")
        for arguments in re.findall(r"pip3? install\s+([^`'\n]+)", path.read_text())
        for target in shlex.split(arguments)
        if not target.startswith("-")
    ]
    assert {".", ".[onnx]", ".[ray]"} <= {target for _, target in commands}
    assert not [(name, target) for name, target in commands if target not in known]


def test_every_requirement_has_a_lower_bound_to_test_and_admits_the_version_that_make_installs():
    bounds = dict(pin.split("==") for pin in pins())
    installed = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
    for requirement in map(Requirement, FOR_USERS):
        assert bounds[requirement.name] in requirement.specifier
        assert installed[requirement.name] in requirement.specifier
