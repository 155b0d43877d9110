"""Many runs, over seeds and settings. Each is a process of its own, so one that fails takes no other with it."""

import csv
import itertools
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .._files import replacing
from .settings import RunError, Settings, flag

MAX_RUNS = 10_000
COLUMNS = ("success_rate", "violations", "training_violations", "mean_return", "intervention_rate")


def sweep(
    folder: Path,
    varied: Mapping[str, Sequence[Any]],
    fixed: Mapping[str, Any],
    *,
    workers: int | None = None,
    ray: str | None = None,
) -> list[dict[str, Any]]:
    """Train every combination that `folder` has not finished. Returns the rows of its results.csv.

    Args:
        varied: The values to try for some fields of `Settings`.
        fixed: Values for others.
        workers: Runs at a time on this machine; by default, one per core.
        ray: The address of a Ray cluster to run on instead. Its nodes must share `folder` and have this package.
    """
    if not 1 <= math.prod(map(len, varied.values())) <= MAX_RUNS:
        raise RunError(f"A sweep has from 1 to {MAX_RUNS:,} runs. Change the values of --vary and --seeds.")
    if workers is not None and workers < 1:
        raise RunError("--workers must be at least 1.")
    choices = [dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values())]
    runs = {folder.resolve() / _name(choice): Settings(**{**fixed, **choice}) for choice in choices}
    if len(runs) < len(choices):
        raise RunError("Two runs of the sweep would share a folder. List each value once.")
    commands = {run: _command(run, settings) for run, settings in runs.items()}
    pending = [(run, command) for run, command in commands.items() if command]
    folder.mkdir(parents=True, exist_ok=True)
    for _ in tqdm(_on_ray(pending, ray) if ray else _on_cores(pending, workers), total=len(pending), unit="run"):
        pass

    rows = [{**choice, **_outcome(run)} for choice, run in zip(choices, runs, strict=True)]
    with replacing(folder / "results.csv") as path, path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*varied, *COLUMNS, "folder", "error"])
        writer.writeheader()
        writer.writerows(rows)
    return rows


def parse_values(option: str) -> tuple[str, list[Any]]:
    """`name=a,b` as a field of `Settings` and its values."""
    name, _, values = option.partition("=")
    name, kinds = name.strip().lstrip("-").replace("-", "_"), {each.name: each.type for each in fields(Settings)}
    if name not in kinds or not values:
        raise RunError(f"--vary takes SETTING=A,B,… with one of {', '.join(kinds)}; not {option!r}.")
    kind: Any = kinds[name]
    convert: Callable[[str], Any] = (
        (lambda text: {"true": True, "false": False}[text.lower()]) if kind is bool else kind
    )
    try:
        return name, [convert(value.strip()) for value in values.split(",")]
    except (ValueError, KeyError):
        raise RunError(f"--vary {name} takes values of type {kind.__name__}, not {values!r}.") from None


def _name(choice: dict[str, Any]) -> str:
    return ",".join(f"{name}={re.sub(r'[^A-Za-z0-9_.+-]', '_', str(value))}" for name, value in choice.items())


def _command(run: Path, settings: Settings) -> list[str] | None:
    """What is left to do for a run, if anything."""
    train = [sys.executable, "-m", "safe_wrappers", "train"]
    given = {name: value for name, value in asdict(settings).items() if value is not None}
    flags = [
        flag(name if value else f"no_{name}") if type(value) is bool else f"{flag(name)}={value}"
        for name, value in given.items()
    ]
    if not (run / "settings.json").exists():
        return [*train, *flags, f"--out={run}"]
    stored = json.loads((run / "settings.json").read_bytes())
    results = json.loads(path.read_bytes()) if (path := run / "evaluation.json").exists() else {}
    finished = results.get("training_steps", -1) >= settings.steps and given.items() <= stored.items()
    return None if finished else [*train, *flags, f"--resume={run}"]  # which refuses settings that cannot change


def _train(run: Path, command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TQDM_DISABLE": "1"})
    _error_file(run).unlink(missing_ok=True)
    if done.returncode:
        _error_file(run).write_text(done.stderr.strip() or f"The process ended with status {done.returncode}.")


def _error_file(run: Path) -> Path:
    return run.with_name(f"{run.name}.error.txt")


def _outcome(run: Path) -> dict[str, Any]:
    if _error_file(run).exists():
        return {"folder": run.name, "error": _error_file(run).read_text().splitlines()[-1]}
    results = json.loads((run / "evaluation.json").read_bytes())
    return {**{column: results[column] for column in COLUMNS}, "folder": run.name}


def _on_cores(pending: list[tuple[Path, list[str]]], workers: int | None) -> Iterable[None]:
    pool = ThreadPoolExecutor(workers or os.cpu_count())
    try:
        yield from pool.map(lambda job: _train(*job), pending)
    finally:  # Ctrl-C reaches the running processes too, and they save
        pool.shutdown(cancel_futures=True)


def _on_ray(pending: list[tuple[Path, list[str]]], address: str) -> Iterable[None]:
    try:
        import ray
    except ImportError:
        raise RunError('--ray needs Ray. In the safe_wrappers checkout, run: pip install ".[ray]"') from None
    with ray.init(address=address):
        remote = ray.remote(num_cpus=1)(_train)
        jobs = [(run, remote.remote(run, command)) for run, command in pending]
        for run, job in jobs:
            try:
                ray.get(job)
            except ray.exceptions.RayError as error:
                _error_file(run).write_text(str(error))
            yield None
