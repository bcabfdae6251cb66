"""The charts of docs/performance.md."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from .results import SYSTEMS, TARGETS, Run, ratio, select

AHEAD, BEHIND, GRID = "#0072b2", "#d55e00", "#e1e4e8"
PERCENTILES = {"p50": "50%", "p90": "90%", "p99": "99%", "p999": "99.9%"}


def save(figure: Figure, path: Path) -> None:
    """Text stays text, and the same figures give the same file."""
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "corelane"}):
        figure.savefig(path, metadata={"Date": None})


def plain(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)


def draw_ratios(runs: list[Run], path: Path) -> None:
    bars = [
        (f"{workload}, {nodes} node{'s' * (nodes > 1)}: {wanted.title}", times, target)
        for workload, nodes, wanted, target in TARGETS
        if (times := ratio(runs, workload, nodes, wanted))
    ]
    figure = Figure(figsize=(8.5, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for row, (_, times, target) in enumerate(bars):
        axes.barh(row, times, 0.65, color=AHEAD if times >= 1 else BEHIND)
        axes.plot(target, row, "|", color="black", markersize=13, markeredgewidth=2)
        place = (max(times, target), row)
        label = f"{times:.1f} (target {target:g})"
        axes.annotate(label, place, (6, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="#59636e", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(bars)), [label for label, *_ in bars])
    axes.invert_yaxis()
    axes.margins(x=0.25, y=0.02)
    axes.set_xlabel("Times better than Kafka. Dashed: level with it. Black: the target.")
    axes.set_title("Corelane, syncing, against Kafka 4.4, not syncing", loc="left")
    plain(axes)
    save(figure, path)


def draw_latency(runs: list[Run], path: Path) -> None:
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    for place, nodes in enumerate((1, 3), start=1):
        axes = figure.add_subplot(1, 2, place)
        for system in SYSTEMS.values():
            sound = [run for run in select(runs, "paced", nodes, system.name) if not run.void]
            if found := [run.report["end_to_end_latency"]["ms"] for run in sound]:
                axes.plot(
                    list(PERCENTILES.values()),
                    [median(ms[key] for ms in found) for key in PERCENTILES],
                    "o-" if system.at_defaults else ".:",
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
    save(figure, path)
