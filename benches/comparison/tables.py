"""The results as Markdown: for the terminal, for docs/performance.md and for the README."""

import textwrap
from collections.abc import Callable, Iterable
from statistics import median

from .results import (
    CPU,
    DEFAULTS,
    MEMORY,
    P99,
    REQUESTS,
    SYSTEMS,
    THROUGHPUT,
    Figure,
    Run,
    number,
    select,
    spread_of,
    table,
    values,
)
from .targets import ABOUT, GOALS, SECTIONS, Outcome, outcomes

LINE_WIDTH = 110
# The README's rows and figures.
HEADLINES = [
    ("tiny", REQUESTS),
    ("tiny", MEMORY),
    ("keyed", THROUGHPUT),
    ("stream", THROUGHPUT),
    ("stream", CPU),
    ("bulk", THROUGHPUT),
    ("paced", P99),
    *((row, THROUGHPUT) for row in ("replay", "replay-4", "replay-cold", "replay-wide")),
]
CORES = [
    Figure("brokers", "usage.brokers.cores"),
    Figure("generator", "usage.generator_cores"),
    Figure("machine", "usage.machine_cores"),
]


def paragraph(*sentences: str) -> str:
    text = " ".join(filter(None, sentences))
    return textwrap.fill(text, LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def blocks(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def on_nodes(nodes: int) -> str:
    return "on one node" if nodes == 1 else "on three nodes"


def listed(start: str, places: Iterable[tuple[str, int]]) -> str:
    names = [f"`{row}`" + " on three nodes" * (nodes > 1) for row, nodes in dict.fromkeys(places)]
    return f"{start}: {', '.join(names)}." if names else ""


def ratio_text(outcome: Outcome) -> str:
    return "-" if outcome.ratio is None else number(outcome.ratio)


def verdict(outcome: Outcome) -> str:
    goal, wanted = outcome.goal, []
    if goal.target:
        wanted.append(f"{goal.target:g}x")
    if outcome.limit:
        wanted.append(f"{'at most' if goal.figure.is_cost else 'at least'} {number(outcome.limit)}")
    if not wanted:
        return "-"
    if outcome.is_met or outcome.is_at_limit:
        word = "met at the limit" if goal.target and not outcome.is_met else "met"
    else:
        word = "not known" if outcome.ratio is None else "**missed**"
    return f"{' or '.join(wanted)}: {word}"


def ratios_table(shown: list[Outcome], runs: list[Run]) -> str:
    def figures(outcome: Outcome, system: str) -> list[float]:
        goal = outcome.goal
        return values(select(runs, goal.row, goal.nodes, system), goal.figure)

    variants = [s for s in SYSTEMS if s.flags and any(figures(it, s.name) for it in shown)]
    rows = (
        [ABOUT[it.goal.row], str(it.goal.nodes), it.goal.figure.title, f"**{ratio_text(it)}**"]
        + [spread_of(it.kafka), spread_of(it.corelane), verdict(it)]
        + [spread_of(figures(it, system.name)) for system in variants]
        for it in shown
    )
    headings = ["What", "Nodes", "Figure", "Ratio", "Kafka", "Corelane", "Target"]
    return table(headings + [system.title for system in variants], rows)


def worst_first(runs: list[Run]) -> list[Outcome]:
    return sorted(outcomes(GOALS, runs), key=lambda it: it.ratio or float("inf"))


def method(runs: list[Run]) -> str:
    """How the figures were taken, as the runs themselves record it."""
    sentences = []
    for plan in (run.report for run in runs if run.row == "plan"):
        many = f"the median of {plan['runs']} runs" if plan["runs"] > 1 else "from one run"
        sentences.append(
            f"Measured on {plan['date']}, on {plan['hardware']}. A figure is {many}, except that "
            "one with a range in brackets is the median of that range. A timed run measures "
            f"{plan['duration']} s, after {plan['warmup']} s or more of the same load. "
            f"The backlog is {plan['megabytes']:,} MB."
        )
    for run in (run for run in runs if not run.is_void):
        report, where = run.report, on_nodes(run.nodes)
        if run.row == "warm-up":
            sentences.append(f"Kafka was first warmed for {report['seconds']:.0f} s {where}.")
        elif run.row == "capped":
            sentences.append(f"The capped disk writes {report['cap']:.0f} MB/s.")
        elif run.row == "limits":
            write, read = (number(report[f"fio_{way}"]) for way in ("write", "read"))
            p50, p99 = (number(report["relay_ms"][key]) for key in ("p50", "p99"))
            sentences.append(
                f"Before the trials {where}, `fio` wrote {write} MB/s and read {read} MB/s, and "
                f"the relay took {p50} ms at the median and {p99} ms at the 99th percentile."
            )
    return paragraph(*dict.fromkeys(sentences))


def caveats(runs: list[Run]) -> str:
    def where(holds: Callable[[Run], bool]) -> list[tuple[str, int]]:
        return [(run.row, run.nodes) for run in runs if holds(run)]

    measured = {(it.goal.row, it.goal.nodes) for it in outcomes(GOALS, runs)}
    absent = ((goal.row, goal.nodes) for goal in GOALS if (goal.row, goal.nodes) not in measured)
    notes = [
        listed("Not measured", absent),
        listed("A run was void or failed, and is left out", where(lambda run: run.is_void)),
        listed("Kafka spent over 5% of its CPU time compiling", where(lambda run: run.is_cold)),
        listed("Corelane's memory was still growing", where(lambda run: run.is_unsteady)),
    ]
    return "\n".join(paragraph("-", note).replace("\n", "\n  ") for note in notes if note)


def cores_table(runs: list[Run]) -> str:
    def cell(row: str, nodes: int, system: str) -> str:
        found = [values(select(runs, row, nodes, system), wanted) for wanted in CORES]
        return " / ".join(number(median(it)) for it in found) if all(found) else "-"

    places = dict.fromkeys((row, nodes) for row, _ in HEADLINES for nodes in (1, 3))
    rows = ([f"`{r}`", str(n), *(cell(r, n, it.name) for it in DEFAULTS)] for r, n in places)
    headings = ["What", "Nodes", *(system.title for system in DEFAULTS)]
    return table(headings, (row for row in rows if set(row[2:]) != {"-"}))


def behind(runs: list[Run]) -> str:
    """Every figure on which Kafka is ahead."""
    shown = [it for it in worst_first(runs) if it.ratio and round(it.ratio, 2) < 1]
    if not shown:
        return "Kafka is ahead on none of the figures that were measured."
    lines = (
        f"- {ABOUT[it.goal.row]}, {on_nodes(it.goal.nodes)}: {it.goal.figure.title} "
        f"{number(median(it.corelane))} against Kafka's {number(median(it.kafka))}"
        for it in shown
    )
    return blocks("**Kafka is ahead** on these:", "\n".join(lines))


def terminal(runs: list[Run]) -> str:
    return blocks(ratios_table(worst_first(runs), runs), method(runs), caveats(runs))


def page(runs: list[Run], charts: str) -> str:
    tables = {title: ratios_table(outcomes(it, runs), runs) for title, it in SECTIONS.items()}
    if cores := cores_table(runs):
        tables["Cores used"] = blocks("By the brokers / the generator / the whole machine.", cores)
    sections = (f"### {title}\n\n{text}" for title, text in tables.items() if text)
    return blocks(method(runs), caveats(runs), behind(runs), *sections, charts)


def readme(runs: list[Run]) -> str:
    found = outcomes(GOALS, runs)
    ratios = {
        (it.goal.row, it.goal.figure, it.goal.nodes): f"{number(it.ratio)}x"
        for it in found
        if it.ratio
    }
    rows = (
        [ABOUT[row], wanted.title, *(ratios.get((row, wanted, nodes), "-") for nodes in (1, 3))]
        for row, wanted in HEADLINES
    )
    shown = (row for row in rows if set(row[2:]) != {"-"})
    judged = [it for it in found if it.ratio and (it.goal.target or it.limit)]
    met = sum(it.is_met or it.is_at_limit for it in judged)
    tally = f"Corelane meets {met} of the {len(judged)} targets of its own that were measured."
    cold = ((run.row, run.nodes) for run in runs if run.is_cold and run.row in dict(HEADLINES))
    doubt = listed("These ratios may be too high, since Kafka's JVM was still compiling", cold)
    measured = {(it.goal.row, it.goal.nodes) for it in found if it.ratio}
    void = ((run.row, run.nodes) for run in runs if run.is_void and run.row != "warm-up")
    failed = listed("These runs failed, and have no ratio", sorted(set(void) - measured))
    headings = ["Load", "Figure", "One node", "Three nodes"]
    return blocks(table(headings, shown), behind(runs), paragraph(tally, doubt, failed))
