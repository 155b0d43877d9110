"""What a new user meets: the docs' code, the examples, and an installed copy."""

import ast
import json
import os
import re
import runpy
import shlex
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from safe_wrappers.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```" in page.read_text()]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)
    assert {language for language, _ in blocks} <= {"python", "sh"}
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-c", "\n".join(code for language, code in blocks if language == "python"))
    brief = ["--steps", "64", "--eval-episodes", "1"]
    shortened = {"train": brief, "sweep": [*brief, "--seeds", "1"], "eval": ["--episodes", "1"], "export": []}
    for line in "".join(code for language, code in blocks if language == "sh").splitlines():
        program, command, *flags = shlex.split(line, comments=True)
        if program != "make":  # whose targets are train.py and these tests
            assert main([command := command.removesuffix(".py"), *flags, *shortened[command]]) == 0


def test_the_api_reference_is_that_of_the_docstrings():
    page = runpy.run_path(ROOT / "docs/api.py")["page"]()
    assert page == (ROOT / "docs/api.md").read_text(), "Run python docs/api.py"


def test_each_layer_imports_only_from_those_below_it():
    order = ["status", "solver", "systems", "barriers", "guard", "filters", "wrappers", "vector", "modelling", "sb3"]
    order += ["export", "training", "cli"]
    for path in ROOT.glob("safe_wrappers/**/*.py"):
        own, *inside = path.relative_to(ROOT / "safe_wrappers").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())) if own in order else ():
            if isinstance(node, ast.ImportFrom) and node.level == len(inside) + 1:
                used = (node.module or node.names[0].name).split(".")[0]
                assert used.startswith("_") or order.index(used) < order.index(own), f"{path} imports {used}"


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("pendulum", r"angle: (0\.2[4-9]|0\.3000)"),
        ("mountain_car", r"flag: True. Leftmost -1\.0\d+, fastest 0\.0(4|500)"),
        ("cart_pole", "up for 500 steps"),
        ("simulators", r"Reacher-v5: least margin 0.*\n.*least margin 0"),
        ("learned_model", "The model is good enough"),
        ("neural_ode", r"margin -0\.[23].*\n.*margin (\+|-0\.00)"),
        ("model_based", r"at 0\.3[3-9].*\n.*at 0\.2[0-9]"),
        ("differentiable_mpc", r"cost [4-9]\d\..*margin \+.*\n.*cost [1-3]\d\..*margin \+"),
        ("learn_gains", "0.50 and 2.00|2.00 and 0.50"),
        ("temperature", "Peak 24.0 A, then 11.8 A, at up to (89.9|90.0)"),
    ],
)
def test_an_example_shows_what_it_says(name, pattern):
    assert re.search(pattern, run(sys.executable, ROOT / f"examples/{name}.py"))


@pytest.mark.parametrize(
    ("name", "row", "column"),
    [
        ("hardnet", "Ours", "Violations"),
        ("cbf_rl", "absolute", "Collisions in training"),
        ("scaled_barrier", "scaled, guard on", "Contacts in training"),
        ("dys_layer", "ours", "Contacts in training"),
        ("defaults", "in the policy", "Contacts"),
    ],
)
def test_an_experiment_writes_its_table_and_its_plot(name, row, column, tmp_path):
    table = run(sys.executable, ROOT / f"experiments/{name}.py", "--quick", "--seeds", "1", "--out", tmp_path)
    assert (tmp_path / f"{name}.md").read_text() in table
    header, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    assert next(cells for cells in rows if row in cells)[header.index(column)] in ("0", "0 (0 to 0)")
    assert Image.open(tmp_path / f"{name}.png").width > 900
    assert name != "hardnet" or "| 948.3 |" in table  # the paper's own figure for its baseline


def test_the_readme_picture_can_be_made(tmp_path):
    run(sys.executable, ROOT / "examples/with_and_without.py", tmp_path / "picture.gif")
    assert Image.open(tmp_path / "picture.gif").size == Image.open(ROOT / "assets/with_and_without.gif").size


def test_a_wheel_trains_outside_the_checkout_beside_a_users_own_envs_folder(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"safe_wrappers", "safe_envs"}
    assert {str(path.relative_to(source)) for path in source.glob("safe_wrappers/**/*.py")} <= set(names)

    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel)
    (tmp_path / "work/envs").mkdir(parents=True)
    (tmp_path / "work/envs/__init__.py").write_text("raise ImportError('the user has an envs package too')")
    # -S leaves out the hook through which an editable install would supply anything that the wheel lacks.
    paths = os.pathsep.join([str(tmp_path / "site"), str(tmp_path / "work"), *site.getsitepackages()])
    command = [
        sys.executable,
        "-S",
        tmp_path / "site/bin/safe-wrappers",
        "train",
        "--steps",
        "4096",
        "--eval-episodes",
        "2",
    ]
    run(*command, cwd=tmp_path / "work", env=os.environ | {"PYTHONPATH": paths})
    assert json.loads((tmp_path / "work/runs/point-mass-dys-1/evaluation.json").read_text())["violations"] == 0
