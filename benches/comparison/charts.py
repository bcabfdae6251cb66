"""The chart of docs/performance.md."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from .results import SYSTEMS, Run, select

AHEAD, BEHIND, GRID = "#0072b2", "#d55e00", "#e1e4e8"
IMAGE = "images/latency.svg"
PERCENTILES = {"p50": "50%", "p90": "90%", "p99": "99%", "p999": "99.9%"}


def save(figure: Figure, path: Path) -> None:
    """Text stays text, and the same figures give the same file."""
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "corelane"}):
        figure.savefig(path, metadata={"Date": None})


def plain(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)


def draw(runs: list[Run], docs: Path) -> str:
    """Returns the Markdown that shows it."""
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    for place, nodes in enumerate((1, 3), start=1):
        axes = figure.add_subplot(1, 2, place)
        for system in SYSTEMS:
            sound = [run for run in select(runs, "paced", nodes, system.name) if not run.is_void]
            if found := [run.report["end_to_end_latency"]["ms"] for run in sound]:
                axes.plot(
                    list(PERCENTILES.values()),
                    [median(ms[key] for ms in found) for key in PERCENTILES],
                    ".:" if system.flags else "o-",
                    color=BEHIND if system.is_kafka else AHEAD,
                    label=system.title,
                )
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="percentile", ylabel="ms, end to end")
        axes.set_title(f"paced, {nodes} node{'s' * (nodes > 1)}", loc="left")
        axes.grid(color=GRID)
        if axes.lines:
            axes.legend(frameon=False, fontsize="small")
        plain(axes)
    if not any(axes.lines for axes in figure.axes):
        return ""
    save(figure, docs / IMAGE)
    return f"![The percentiles of `paced`, end to end]({IMAGE})"
