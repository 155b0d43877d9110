"""A run's pictures."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from .settings import Settings

_PANELS = {
    "Success": {"rollout/success_rate": ("", "#15934f")},
    "Episode return": {"rollout/ep_rew_mean": ("", "#2563eb")},
    "Violations so far": {"safety/violations": ("", "#dc2626")},
    "Steps on which the filter acts": {
        "safety/interventions": ("in all", "#e08a00"),
        "status/backup": ("guard", "#a21caf"),
        "status/unsafe": ("unsafe", "#dc2626"),
    },
}
_CLONING = {"Loss": {"train/loss": ("", "#2563eb")}}


def plot_curves(logs: Path, settings: Settings, path: Path) -> None:
    logs.mkdir(exist_ok=True)
    events = EventAccumulator(str(logs), size_guidance={"scalars": 0}).Reload()
    # Before the first time limit, only the episodes that ended early have been counted.
    settled = min(settings.num_envs * settings.env_arguments.get("max_episode_steps", 0), settings.steps // 2)
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    place = "no filter" if settings.filter == "none" else f"{settings.filter} filter in the {settings.filter_in}"
    figure.suptitle(f"{settings.algo.upper()} on {settings.env}, {place}", fontweight="bold")
    cloning = settings.algo == "bc"  # which takes no steps in the environment
    panels = figure.subplots(*(1, 1) if cloning else (2, 2), sharex=True, squeeze=False).ravel()
    for axes, (title, curves) in zip(panels, (_CLONING if cloning else _PANELS).items(), strict=True):
        for tag, (label, colour) in curves.items():
            # A resumed run may log a step twice; the later value is the one that counts.
            points = (
                {event.step: event.value for event in events.Scalars(tag)} if tag in events.Tags()["scalars"] else {}
            )
            steps = sorted(step for step in points if step >= settled or not tag.startswith("rollout/"))
            axes.plot(
                steps, [points[step] for step in steps], "." if len(steps) == 1 else "-", color=colour, label=label
            )
        axes.set_title(title, loc="left")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    if cloning:
        panels[0].set_yscale("log")
    else:
        _scale(panels[0], *panels[2:])
    figure.supxlabel("Samples seen" if cloning else "Environment steps", fontsize="medium")
    figure.savefig(path, dpi=120)


def _scale(success: Any, violations: Any, interventions: Any) -> None:
    for axes in (success, interventions):
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    top = max(violations.get_ylim()[1], 4)
    violations.set_ylim(-0.03 * top, top)
    violations.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    interventions.legend(frameon=False, ncols=3, loc="upper right")


def write_gif(frames: Iterable[Any], seconds_per_frame: float, path: Path) -> None:
    images = (Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    next(images).save(path, save_all=True, append_images=images, duration=round(1000 * seconds_per_frame), loop=0)
