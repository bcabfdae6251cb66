"""What is compared, the targets, and the Markdown tables."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

# One result of `corelane bench --json`.
Report = dict[str, Any]

# In running order. The partitions of `keyed` would weigh on whatever came after it.
WORKLOADS = ["tiny", "stream", "bulk", "paced", "keyed"]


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
DISK = Figure("Disk MB/s", "usage.brokers.disk_mb_per_second")
DETAILS = [
    THROUGHPUT,
    Figure("p99 to the ack, ms", "ack_latency.ms.p99"),
    Figure("Brokers' cores", "usage.brokers.cores"),
    Figure("Generator's cores", "usage.generator_cores"),
    Figure("Machine's cores", "usage.machine_cores"),
    DISK,
]

# Workload, nodes, figure, and how many times better than Kafka: at first, and in the end.
TARGETS = [
    ("tiny", 1, REQUESTS, 2, 5),
    ("tiny", 3, REQUESTS, 3, 10),
    ("tiny", 3, MEMORY, 4, 10),
    ("keyed", 1, THROUGHPUT, 1.5, 4),
    ("keyed", 3, THROUGHPUT, 3, 10),
    ("stream", 1, THROUGHPUT, 0.7, 1.5),
    ("stream", 3, THROUGHPUT, 0.7, 1.5),
    ("stream", 3, CPU, 2, 5),
    ("bulk", 1, THROUGHPUT, 0.4, 1.2),
    ("bulk", 3, THROUGHPUT, 0.4, 1.2),
    ("bulk", 3, CPU, 1.5, 3),
    ("paced", 1, P99, 1, 4),
    ("paced", 3, P50, 1, 2),
    ("paced", 3, P99, 2, 8),
]

# Records not yet in their segments wait in memory. So if memory grows by more than this share of
# what the window stored, and by more than allocators' noise, Corelane was putting work off.
DEFERRED_SHARE_MAX = 0.25
MEMORY_NOISE_BYTES = 32e6
# Above this, an idle Kafka took enough from Corelane's run to be worth a note.
IDLE_KAFKA_CORES_MAX = 0.1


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
        values = ((shown.title, self.value(shown)) for shown in (REQUESTS, THROUGHPUT, P50, P99))
        figures = [f"{title} {number(value)}" for title, value in values if value is not None]
        return f"{self.label}: {'; '.join([*figures, *self.notes()])}"

    def notes(self) -> Iterator[str]:
        if self.report["void"]:
            yield f"void: {self.void}"
            return
        report = self.report
        growth = figure(report, "usage.brokers.resident_growth_bytes") or 0
        stored = report["mb_per_second"] * 1e6 * report["measured_seconds"] * self.nodes
        is_deferring = growth > max(stored * DEFERRED_SHARE_MAX, MEMORY_NOISE_BYTES)
        if is_deferring and not SYSTEMS[self.system].is_kafka:
            yield f"not steady: memory grew {growth / 1e6:.0f} MB; repeat with a longer --warmup"
        if self.idle_kafka_cores > IDLE_KAFKA_CORES_MAX:
            yield f"Kafka, though idle, used {self.idle_kafka_cores:.2f} cores meanwhile"


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def values(runs: Iterable[Run], wanted: Figure) -> list[float]:
    found = (run.value(wanted) for run in runs if not run.report["void"])
    return [value for value in found if value is not None]


def cell(runs: list[Run], wanted: Figure, *, spread: bool) -> str:
    found = values(runs, wanted)
    if not found:
        return "void" if any(run.report["void"] for run in runs) else "-"
    extremes = f" ({number(min(found))}-{number(max(found))})"
    return number(median(found)) + (extremes if spread and len(found) > 1 else "")


def select(runs: list[Run], workload: str, nodes: int, system: str) -> list[Run]:
    return [r for r in runs if (r.workload, r.nodes, r.system) == (workload, nodes, system)]


def advantage(kafka: list[float], corelane: list[float], wanted: Figure) -> float | None:
    """How many times better Corelane is: more for a rate, less for a cost."""
    if not kafka or not corelane:
        return None
    more, less = (kafka, corelane) if wanted.is_cost else (corelane, kafka)
    return median(more) / median(less) if median(less) else None


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def targets_table(runs: list[Run]) -> str:
    systems = [system for system in SYSTEMS.values() if any(r.system == system.name for r in runs)]
    rows = []
    for workload, nodes, wanted, first, target in TARGETS:
        of = {name: select(runs, workload, nodes, name) for name in SYSTEMS}
        if not any(of.values()):
            continue
        ratio = advantage(values(of["kafka"], wanted), values(of["corelane"], wanted), wanted)
        row = [f"`{workload}`", str(nodes), wanted.title]
        row += [cell(of[system.name], wanted, spread=True) for system in systems]
        row.append("-" if ratio is None else f"**{ratio:.2f}**")
        for goal in (first, target):
            verdict = "" if ratio is None else " (met)" if ratio >= goal else " (missed)"
            row.append(f"{goal}{verdict}")
        rows.append(row)
    titles = [system.title for system in systems]
    return table(["Workload", "Nodes", "Figure", *titles, "Ratio", "First", "Target"], rows)


def details_table(runs: list[Run]) -> str:
    rows = []
    for workload, nodes, system in dict.fromkeys((r.workload, r.nodes, r.system) for r in runs):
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
    return table(headings, rows)


def render(runs: list[Run]) -> str:
    machines = "; ".join(dict.fromkeys(run.hardware for run in runs))
    fio = " and ".join(dict.fromkeys(number(run.fio_mb_per_second) for run in runs))
    parts = [
        f"On {machines}. fio wrote {fio} MB/s direct.",
        "Medians of the sound runs, with their range.",
        "The ratio is how many times better Corelane, syncing, is than Kafka, not syncing.",
        targets_table(runs),
        "Stored is the acknowledged payload on all replicas; disk is all that the brokers wrote.",
        details_table(runs),
        "\n".join(f"- {run.label}: {note}" for run in runs for note in run.notes()),
    ]
    return "\n\n".join(filter(None, parts))
