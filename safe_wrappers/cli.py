"""`safe-wrappers train` and `safe-wrappers eval`."""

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
    commands = parser.add_subparsers(required=True, metavar="{train,eval}")

    train = commands.add_parser("train", help="train an agent", description="Train an agent behind a safety filter.")
    train.set_defaults(command=_train)
    for field in fields(Settings):
        option: dict[str, Any] = {**field.metadata, "default": argparse.SUPPRESS}
        option["help"] += "" if field.default is None else f" (default: {field.default})"
        train.add_argument(flag(field.name), **option)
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
