"""`safe-wrappers train`, `eval`, `sweep` and `export`."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from .training.settings import FILTERS, RunError, Settings, flag

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    try:
        options.pop("command")(**options)
    except (RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        return INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="safe-wrappers", description="Reinforcement learning behind a safety filter.")
    commands = parser.add_subparsers(required=True, metavar="{train,eval,sweep,export}")

    train = commands.add_parser("train", help="train an agent", description="Train an agent behind a safety filter.")
    train.set_defaults(command=_train)
    sweep = commands.add_parser("sweep", help="train over seeds and settings", description="Run again to resume.")
    sweep.set_defaults(command=_sweep)
    sweep.add_argument("folder", type=Path, metavar="DIR", help="gets a folder per run, and results.csv")
    sweep.add_argument("--vary", action="append", default=[], metavar="SETTING=A,B", help="may be given several times")
    sweep.add_argument("--seeds", type=int, default=3, help="how many, counting from --seed (default: 3)")
    sweep.add_argument("--workers", type=int, help="runs at a time (default: one per core)")
    sweep.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster, whose nodes must share DIR")
    for field in fields(Settings):
        option: dict[str, Any] = {**field.metadata, "default": argparse.SUPPRESS}
        option["help"] += "" if field.default is None else f" (default: {field.default})"
        for command in (train, sweep):
            command.add_argument(flag(field.name), **option)
    train.add_argument("--out", type=Path, metavar="DIR", help="a new folder for the run (default: one under runs/)")
    train.add_argument(
        "--resume", type=Path, nargs="?", const=True, metavar="DIR", help="go on with the run in DIR, or in --out"
    )

    evaluate = commands.add_parser("eval", help="evaluate a run", description="Evaluate a saved run on new layouts.")
    evaluate.set_defaults(command=_evaluate)
    evaluate.add_argument("folder", type=Path, metavar="DIR", help="the run")
    evaluate.add_argument("--episodes", type=int, help="how many (default: 100, or 5 with --render; fewer for a swarm)")
    evaluate.add_argument("--seed", type=int, default=0, help="picks the layouts (default: 0)")
    evaluate.add_argument("--filter", choices=FILTERS, help="in place of the run's own; none switches it off")
    for field in fields(Settings):
        if field.name in ("num_agents", "layout", "density"):
            option = {**field.metadata, "default": argparse.SUPPRESS, "help": "for a swarm, in place of the run's own"}
            evaluate.add_argument(flag(field.name), **option)
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object, not a table")
    evaluate.add_argument(
        "--render", type=Path, nargs="?", const=True, metavar="FILE.gif", help="watch in a window, or write a GIF"
    )

    export = commands.add_parser("export", help="write an ONNX file", description="Export a run with filter and guard.")
    export.set_defaults(command=_export)
    export.add_argument("folder", type=Path, metavar="DIR", help="the run")
    export.add_argument("--out", type=Path, metavar="FILE", help="where to write it (default: DIR/policy.onnx)")
    return parser


# The commands import SB3 themselves, so that --help and mistyped flags answer at once.


def _train(out: Path | None, resume: Path | bool | None, **given: Any) -> None:
    from .training.evaluation import as_table
    from .training.trainer import resume_run, start_run

    if resume is None:
        run, results = start_run(Settings(**given), out)
    else:
        folders = {folder.resolve() for folder in (resume, out) if isinstance(folder, Path)}
        if len(folders) != 1:
            raise RunError("Name one run to go on with: --resume DIR.")
        run, results = resume_run(folders.pop(), given)
    print(f"{as_table(results)}\nThe agent and its pictures are in {run.folder}")


def _sweep(folder: Path, vary: list[str], seeds: int, workers: int | None, ray: str | None, **given: Any) -> None:
    from .training.sweep import parse_values, sweep

    first = given.pop("seed", 0)
    varied: dict[str, Any] = dict(map(parse_values, vary))
    if len(varied) < len(vary) or varied.keys() & given.keys():
        raise RunError("Give each setting once: as its own flag, or in one --vary with all its values.")
    varied.setdefault("seed", range(first, first + seeds))
    rows = sweep(folder, varied, given, workers=workers, ray=ray)
    for row in rows:
        outcome = row.get("error") or f"success {row['success_rate']:.1%}, {row['violations']:,} violations"
        print(f"{row['folder']}: {outcome}")
    if failed := sum("error" in row for row in rows):
        raise RunError(f"{failed} of {len(rows)} runs failed. The rest are in {folder}; the same command tries again.")
    print(f"The results are in {folder / 'results.csv'}")


def _evaluate(
    folder: Path,
    episodes: int | None,
    seed: int,
    filter: str | None,
    as_json: bool,
    render: Path | bool | None,
    **swarm: Any,
) -> None:
    from .training.evaluation import as_table, evaluate
    from .training.run import Run
    from .training.task import Task

    run = Run.open(folder)
    settings = replace(run.settings, **swarm)
    if settings.is_swarm != run.settings.is_swarm:
        raise RunError(
            "One quadrotor and a swarm of them observe different things. Train with the --num-agents you need."
        )
    usual = (1 if render else max(2000 // settings.num_agents, 2)) if settings.is_swarm else 5 if render else 100
    episodes = usual if episodes is None else episodes
    gif = render if isinstance(render, Path) else None
    results = evaluate(
        Task(settings, folder), run.load(), episodes, seed=seed, method=filter, gif=gif, window=render is True
    )
    print(json.dumps(results) if as_json else as_table(results))


def _export(folder: Path, out: Path | None) -> None:
    from .training.run import Run
    from .training.task import Task, as_run_error

    with as_run_error():
        from .export import export_onnx
        from .export.filter import check_exportable

    run, out = Run.open(folder), out or folder / "policy.onnx"
    if run.settings.filter == "none":
        raise RunError(f"{folder} has no filter, so the export would not be safe. Train with --filter dys or scaled.")
    task, model = Task(run.settings, folder), run.load()
    filter = getattr(model.policy, "filter", None) or task.filter(run.settings.filter)  # the one that `predict` runs
    with as_run_error():
        check_exportable(filter)
        task.check(filter)  # its source may have changed since training, and the file will have no watch on its model
        export_onnx(model, out, filter=filter, action_space=model.action_space)
    print(f"Wrote {out}, with the filter and the guard inside")
