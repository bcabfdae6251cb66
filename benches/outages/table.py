"""The rows, their targets, and the Markdown table."""

from dataclasses import dataclass

Figures = dict[str, float]
# The only figure of a run that had to be given up.
UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Row:
    event: str
    # Whether the node that is struck is the active controller.
    is_controller: bool
    title: str
    target: str
    # The target holds while each of these figures is below its limit.
    limits: Figures

    @property
    def name(self) -> str:
        return self.event + ("-controller" if self.is_controller else "")


@dataclass(frozen=True)
class Result:
    system: str
    row: str
    hardware: str
    figures: Figures


def pair(
    event: str, title: str, target: str, figure: str, limits: tuple[float, float]
) -> list[Row]:
    titles = [title, f"{title}, also the controller"]
    return [
        Row(
            event,
            is_controller,
            text,
            target.format(limit),
            {figure: limit, "lost": 1, "failed": 1},
        )
        for is_controller, text, limit in zip([False, True], titles, limits, strict=True)
    ]


GAP = "gap under {} s"
PLANNED = "gap under {} s, nothing lost at `acks=1`"
STEADY: Figures = {"controller_elections": 1, "leader_elections": 1, "isr_changes": 1}
# In running order: the restarts need the data that the saturation leaves.
ROWS = [
    *pair("kill", "`kill -9` of a node", GAP, "gap_seconds", (1, 2)),
    *pair("frozen-follower", "A frozen follower", GAP, "gap_seconds", (1, 1)),
    *pair("slow-follower", "A slow follower", GAP, "gap_seconds", (1, 1)),
    *pair("frozen-leader", "A frozen leader", "new leader in {} s", "new_leader_seconds", (3, 5)),
    *pair("sigterm", "SIGTERM of a node", PLANNED, "gap_seconds", (0.5, 0.5)),
    pair("rolling", "A rolling restart", PLANNED, "gap_seconds", (0.5, 0.5))[0],
    Row("saturation", False, "Saturating load, no faults", "no election, no ISR change", STEADY),
    *pair("restart", "Restart after `kill -9`", "serving in {} s", "serving_seconds", (2, 2)),
]
EVENTS = list(dict.fromkeys(row.event for row in ROWS))


def describe(row: Row, runs: list[Figures]) -> str:
    """The worst of the runs, in bold if it misses the target."""
    if not runs:
        return "not run"
    if any(UNFINISHED in run for run in runs):
        return "**given up**"
    worst = {name: max(run[name] for run in runs) for name in runs[0]}
    if row.event == "saturation":
        text = (
            "{controller_elections:.0f} controller and {leader_elections:.0f} leader elections, "
            "{isr_changes:.0f} ISR changes in {seconds:.0f} s at {mb_per_second:.0f} MB/s"
        ).format_map(worst)
    else:
        text = f"{worst[next(iter(row.limits))]:.2f} s"
    if row.event == "restart":
        text += f" with {min(run['stored_gb'] for run in runs):.1f} GB"
    if worst.get("lost") or row.event in ("sigterm", "rolling"):
        text += f", {worst['lost']:.0f} lost"
    if worst.get("failed"):
        text += f", {worst['failed']:.0f} failed"
    return text if all(meets(row, run) for run in runs) else f"**{text}**"


def meets(row: Row, run: Figures) -> bool:
    limits = row.limits | {UNFINISHED: 1}
    return all(run.get(name, 0) < limit for name, limit in limits.items())


def corelane_meets_targets(results: list[Result]) -> bool:
    rows = {row.name: row for row in ROWS}
    return all(meets(rows[r.row], r.figures) for r in results if r.system == "Corelane")


def render(results: list[Result]) -> str:
    lines = ["| Event | Target | Corelane | Kafka |", "|---|---|---|---|"]
    counts: dict[str, int] = {}
    for row in ROWS:
        runs = {
            system: [r.figures for r in results if (r.system, r.row) == (system, row.name)]
            for system in ("Corelane", "Kafka")
        }
        if any(runs.values()):
            cells = [row.title, row.target, *(describe(row, own) for own in runs.values())]
            lines.append(f"| {' | '.join(cells)} |")
        counts |= {name: max(len(own), counts.get(name, 0)) for name, own in runs.items() if own}
    repeats = " and ".join(f"{count} for {system}" for system, count in counts.items())
    machines = "; ".join(sorted({result.hardware for result in results}))
    return "\n".join(
        [*lines, "", f"The worst run of {repeats}, on {machines}. Bold misses the target."]
    )
