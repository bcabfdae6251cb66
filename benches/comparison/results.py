"""What is compared, the targets, and the Markdown tables."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

# One result of `corelane bench --json`.
Report = dict[str, Any]

# Those that Kafka's own tools run.
JAVA_TINY, JAVA_KEYED, JAVA_LATENCY = JAVA_WORKLOADS = ("java-tiny", "java-keyed", "java-latency")
# In running order. The partitions of `keyed` would weigh on whatever came after it.
WORKLOADS = ["paced", JAVA_LATENCY, "tiny", JAVA_TINY, "stream", "bulk", JAVA_KEYED, "keyed"]
# These get clusters of their own.
TLS_WORKLOADS = ["tls-tiny", "tls-stream"]


@dataclass(frozen=True)
class System:
    name: str
    title: str
    is_kafka: bool
    flush_messages: int | None = None

    @property
    def at_defaults(self) -> bool:
        return self.flush_messages is None

    def flags(self) -> list[str]:
        setting = f"flush.messages={self.flush_messages}"
        return [] if self.at_defaults else ["--topic-config", setting]


SYSTEMS = {
    system.name: system
    for system in [
        System("kafka", "Kafka", is_kafka=True),
        System("corelane", "Corelane", is_kafka=False),
        System("kafka-sync", "Kafka, syncing", is_kafka=True, flush_messages=1),
        System(
            "corelane-nosync", "Corelane, not syncing", is_kafka=False, flush_messages=2**63 - 1
        ),
    ]
}


@dataclass(frozen=True)
class Figure:
    title: str
    path: str
    is_cost: bool = True
    scale: float = 1.0


REQUESTS = Figure("requests/s", "requests_per_second", is_cost=False)
THROUGHPUT = Figure("MB/s", "mb_per_second", is_cost=False)
MEMORY = Figure("resident MB", "usage.brokers.resident_bytes", scale=1e-6)
CPU = Figure("CPU-s per GB", "usage.brokers.cpu_seconds_per_gb")
P50 = Figure("p50 end to end, ms", "end_to_end_latency.ms.p50")
P99 = Figure("p99 end to end, ms", "end_to_end_latency.ms.p99")
RECORDS = Figure("records/s", "records_per_second", is_cost=False)
RECORD_COST = Figure("brokers' CPU µs per record", "cpu_us_per_record")
MEAN = Figure("mean end to end, ms", "mean_ms")
DISK = Figure("Disk MB/s", "usage.brokers.disk_mb_per_second")
SUMMARY = [RECORDS, RECORD_COST, THROUGHPUT, CPU, P50, P99, MEAN]
DETAILS = [
    THROUGHPUT,
    Figure("p99 to the ack, ms", "ack_latency.ms.p99"),
    Figure("Brokers' cores", "usage.brokers.cores"),
    Figure("Generator's cores", "usage.generator_cores"),
    Figure("Machine's cores", "usage.machine_cores"),
    DISK,
]

# Workload, nodes, figure, and how many times better than Kafka it is meant to be.
Goal = tuple[str, int, Figure, float]

TARGETS: list[Goal] = [
    ("tiny", 1, REQUESTS, 5),
    ("tiny", 3, REQUESTS, 10),
    ("tiny", 3, MEMORY, 10),
    ("keyed", 1, THROUGHPUT, 4),
    ("keyed", 3, THROUGHPUT, 10),
    ("stream", 1, THROUGHPUT, 1.5),
    ("stream", 3, THROUGHPUT, 1.5),
    ("stream", 3, CPU, 5),
    ("bulk", 1, THROUGHPUT, 1.2),
    ("bulk", 3, THROUGHPUT, 1.2),
    ("bulk", 3, CPU, 3),
    ("paced", 1, P99, 4),
    ("paced", 3, P50, 2),
    ("paced", 3, P99, 8),
]
CONFIRMATIONS: list[Goal] = [
    (workload, nodes, wanted, 0)
    for workload in JAVA_WORKLOADS
    for wanted in ([MEAN] if workload == JAVA_LATENCY else [RECORDS, RECORD_COST])
    for nodes in (1, 3)
]
OVER_TLS: list[Goal] = [
    (workload, nodes, wanted, 0)
    for workload, wanted in [
        ("tls-tiny", REQUESTS),
        ("tls-stream", THROUGHPUT),
        ("tls-stream", CPU),
    ]
    for nodes in (1, 3)
]

# Records not yet in their segments wait in memory. So if memory grows by more than this share of
# what the window stored, and by more than allocators' noise, Corelane was putting work off.
DEFERRED_SHARE_MAX = 0.05
MEMORY_NOISE_BYTES = 32e6
# Above this, an idle Kafka took enough from Corelane's run to be worth a note.
IDLE_KAFKA_CORES_MAX = 0.1
# A Kafka that spends more of its CPU time compiling is not yet warm for its load.
COMPILING_SHARE_MAX = 0.05


def figure(report: Report, path: str) -> float | None:
    value: Any = report
    for key in path.split("."):
        value = value.get(key) if value else None
    return None if value is None else float(value)


@dataclass
class Run:
    nodes: int
    workload: str
    system: str
    hardware: str
    fio_mb_per_second: float
    idle_kafka_cores: float
    report: Report
    compiling_share: float = 0.0
    # The percentiles of one synced write, just before the run.
    sync_ms: dict[str, float] = field(default_factory=dict)

    @property
    def is_cold(self) -> bool:
        return self.compiling_share > COMPILING_SHARE_MAX

    @property
    def void(self) -> str:
        return " ".join("; ".join(self.report["void"]).split())

    @property
    def label(self) -> str:
        return f"{self.workload} on {self.nodes} node(s), {SYSTEMS[self.system].title}"

    def value(self, wanted: Figure) -> float | None:
        value = figure(self.report, wanted.path)
        return None if value is None else value * wanted.scale

    def summary(self) -> str:
        values = ((shown.title, self.value(shown)) for shown in SUMMARY)
        figures = [f"{title} {number(value)}" for title, value in values if value is not None]
        return f"{self.label}: {'; '.join([*figures, *self.notes()])}"

    def notes(self) -> Iterator[str]:
        if self.report["void"]:
            yield f"void: {self.void}"
            return
        report = self.report
        growth = figure(report, "usage.brokers.resident_growth_bytes") or 0
        stored = (
            report.get("mb_per_second", 0) * 1e6 * report.get("measured_seconds", 0) * self.nodes
        )
        is_deferring = growth > max(stored * DEFERRED_SHARE_MAX, MEMORY_NOISE_BYTES)
        if is_deferring and not SYSTEMS[self.system].is_kafka:
            yield f"not steady: memory grew {growth / 1e6:.0f} MB; repeat with a longer --warmup"
        if self.is_cold:
            yield f"not quite warm: {self.compiling_share:.0%} of its CPU went to compiling"


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def spread_of(found: list[float]) -> str:
    extremes = f" ({number(min(found))}-{number(max(found))})"
    return number(median(found)) + (extremes if len(found) > 1 else "")


def values(runs: Iterable[Run], wanted: Figure) -> list[float]:
    found = (run.value(wanted) for run in runs if not run.report["void"])
    return [value for value in found if value is not None]


def cell(runs: list[Run], wanted: Figure, *, spread: bool) -> str:
    found = values(runs, wanted)
    if not found:
        return "void" if any(run.report["void"] for run in runs) else "-"
    return spread_of(found) if spread else number(median(found))


def select(runs: list[Run], workload: str, nodes: int, system: str) -> list[Run]:
    return [r for r in runs if (r.workload, r.nodes, r.system) == (workload, nodes, system)]


def ratio(runs: list[Run], workload: str, nodes: int, wanted: Figure) -> float | None:
    """How many times better Corelane is: more for a rate, less for a cost."""
    kafka = values(select(runs, workload, nodes, "kafka"), wanted)
    corelane = values(select(runs, workload, nodes, "corelane"), wanted)
    if not kafka or not corelane:
        return None
    more, less = (kafka, corelane) if wanted.is_cost else (corelane, kafka)
    return median(more) / median(less) if median(less) else None


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratios_table(runs: list[Run], wanted_rows: Sequence[Goal]) -> str:
    """Each row's figures, for the systems that ran it."""
    workloads = {workload for workload, *_ in wanted_rows}
    ran = {run.system for run in runs if run.workload in workloads}
    systems = [system for system in SYSTEMS.values() if system.name in ran]
    rows = []
    for workload, nodes, wanted, target in wanted_rows:
        groups = [select(runs, workload, nodes, system.name) for system in systems]
        if not any(groups):
            continue
        times = ratio(runs, workload, nodes, wanted)
        row = [f"`{workload}`", str(nodes), wanted.title]
        row.append("-" if times is None else f"**{times:.2f}**")
        if target:
            verdict = "" if times is None else ", met" if times >= target else ", missed"
            row.append(f"{target}{verdict}")
        rows.append(row + [cell(group, wanted, spread=True) for group in groups])
    headings = ["Workload", "Nodes", "Figure", "Ratio"] + ["Target"] * bool(wanted_rows[0][3])
    return table(headings + [system.title for system in systems], rows) if rows else ""


def disk_alone(runs: list[Run], wanted: Figure) -> list[float]:
    """The figure of a broker that had only to store each byte once, or to sync once."""
    if wanted == THROUGHPUT:
        return list({run.fio_mb_per_second / run.nodes for run in runs})
    percentile = {P50: "p50", P99: "p99"}.get(wanted)
    return [run.sync_ms[percentile] for run in runs if percentile in run.sync_ms]


def ceilings_table(runs: list[Run]) -> str:
    """What each target asks for, beside what the disk does with no broker on it."""
    rows = []
    for workload, nodes, wanted, target in TARGETS:
        own = select(runs, workload, nodes, "corelane")
        kafka = values(select(runs, workload, nodes, "kafka"), wanted)
        if kafka and (alone := disk_alone(own, wanted)):
            needed = median(kafka) / target if wanted.is_cost else median(kafka) * target
            row = [f"`{workload}`", str(nodes), wanted.title, number(needed)]
            rows.append([*row, spread_of(alone)])
    headings = ["Workload", "Nodes", "Figure", "The target needs", "The disk alone"]
    return table(headings, rows) if rows else ""


def details_table(runs: list[Run], workloads: Sequence[str]) -> str:
    rows = []
    shown = (r for r in runs if r.workload in workloads and SYSTEMS[r.system].at_defaults)
    for workload, nodes, system in dict.fromkeys((r.workload, r.nodes, r.system) for r in shown):
        group = select(runs, workload, nodes, system)
        sound = [run for run in group if not run.report["void"]]
        row = [f"`{workload}`", str(nodes), SYSTEMS[system].title, f"{len(sound)}/{len(group)}"]
        row += [cell(group, wanted, spread=False) for wanted in DETAILS]
        fio = median(run.fio_mb_per_second for run in group)
        # Payload on every replica, then all that the brokers wrote, journals included.
        for rates in ([rate * nodes for rate in values(group, THROUGHPUT)], values(group, DISK)):
            row.append(f"{median(rates) / fio:.0%}" if rates else "-")
        rows.append(row)
    titles = [wanted.title for wanted in DETAILS]
    headings = ["Workload", "Nodes", "System", "Sound runs", *titles, "Stored/fio", "Disk/fio"]
    return table(headings, rows) if rows else ""


def sections(runs: list[Run]) -> dict[str, str]:
    """By the names that mark their places in docs/performance.md."""
    machines = "; ".join(dict.fromkeys(run.hardware for run in runs))
    rates = [run.fio_mb_per_second for run in runs]
    fio = " to ".join(dict.fromkeys(number(pick(rates, default=0)) for pick in (min, max)))
    notes = Counter(f"{run.label}: {note}" for run in runs for note in run.notes())
    if disturbed := [r.idle_kafka_cores for r in runs if r.idle_kafka_cores > IDLE_KAFKA_CORES_MAX]:
        note = f"Kafka, though idle, used up to {max(disturbed):.2f} cores while Corelane ran"
        notes[note] = len(disturbed)
    listed = "\n".join(
        f"- {note}" + f" ({count} runs)" * (count > 1) for note, count in notes.items()
    )
    setting = f"On {machines}. `fio` wrote {fio} MB/s direct."
    return {
        "targets": f"{setting}\n\n{ratios_table(runs, TARGETS)}\n\n{listed}".strip(),
        "ceilings": ceilings_table(runs),
        "confirmations": ratios_table(runs, CONFIRMATIONS),
        "tls": ratios_table(runs, OVER_TLS),
        "details": details_table(runs, [w for w in WORKLOADS if w not in JAVA_WORKLOADS]),
        "tls-details": details_table(runs, TLS_WORKLOADS),
    }
