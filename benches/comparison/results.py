"""The systems that are compared, their runs, and the figures in those."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any

from .machine import BenchError

# One result of `corelane bench --json`, or a few figures under the same keys.
Report = dict[str, Any]

NEVER_SYNC = ("--topic-config", f"flush.messages={2**63 - 1}")


@dataclass(frozen=True)
class System:
    name: str
    title: str
    is_kafka: bool
    flags: tuple[str, ...] = ()


KAFKA, CORELANE = DEFAULTS = (System("kafka", "Kafka", True), System("corelane", "Corelane", False))
SYSTEMS = (
    *DEFAULTS,
    System("kafka-sync", "Kafka, syncing", True, ("--topic-config", "flush.messages=1")),
    System("corelane-nosync", "Corelane, not syncing", False, NEVER_SYNC),
)


@dataclass(frozen=True)
class Figure:
    title: str
    path: str
    is_cost: bool = True
    scale: float = 1.0


REQUESTS = Figure("requests/s", "requests_per_second", is_cost=False)
COMMITS = Figure("commits/s", REQUESTS.path, is_cost=False)
RECORDS = Figure("records/s", "records_per_second", is_cost=False)
THROUGHPUT = Figure("MB/s", "mb_per_second", is_cost=False)
MEMORY = Figure("resident MB", "usage.brokers.resident_bytes", scale=1e-6)
CPU = Figure("CPU-s per GB", "usage.brokers.cpu_seconds_per_gb")
P50 = Figure("p50 end to end, ms", "end_to_end_latency.ms.p50")
P99 = Figure("p99 end to end, ms", "end_to_end_latency.ms.p99")
MEAN = Figure("mean end to end, ms", "mean_ms")
CONNECTION_CPU = Figure("CPU ms for each", "cpu_ms_per_connection")
SECONDS = Figure("seconds", "seconds")
WRITTEN = Figure("disk bytes for each byte stored", "disk_bytes_per_byte")
FINISHED = Figure("records for each CPU-s", "records_per_cpu_second", is_cost=False)
SUMMARY = (FINISHED, REQUESTS, THROUGHPUT, CPU, P50, P99, MEAN, CONNECTION_CPU, SECONDS, WRITTEN)

# Records not yet in their segments wait in memory. So if memory grows by more than this share of
# what the window stored, and by more than allocators' noise, Corelane was putting work off.
DEFERRED_SHARE_MAX = 0.05
MEMORY_NOISE_BYTES = 32e6
# A Kafka that spends more of its CPU time compiling is not yet warm for its load.
COMPILING_SHARE_MAX = 0.05


def figure(report: Report, path: str) -> float | None:
    found: Any = report
    for key in path.split("."):
        found = found.get(key) if found else None
    return None if found is None else float(found)


def value(report: Report, path: str) -> float:
    found = figure(report, path)
    if report["void"] or found is None:
        raise BenchError(f"a run is void: {'; '.join(report['void']) or f'it has no {path}'}")
    return found


@dataclass(frozen=True)
class Run:
    """What one system did once, for one row of the tables."""

    row: str
    nodes: int
    system: str
    report: Report

    @property
    def is_void(self) -> bool:
        return bool(self.report["void"])

    @property
    def is_cold(self) -> bool:
        return bool(self.report.get("compiling_share", 0) > COMPILING_SHARE_MAX)

    @property
    def is_unsteady(self) -> bool:
        report = self.report
        growth = figure(report, "usage.brokers.resident_growth_bytes") or 0
        written = sum(s["acknowledged_bytes"] for s in report.get("timeline", []) if s["measured"])
        allowed = max(written * self.nodes * DEFERRED_SHARE_MAX, MEMORY_NOISE_BYTES)
        return bool(self.system.startswith(CORELANE.name) and written and growth > allowed)

    def value(self, wanted: Figure) -> float | None:
        found = figure(self.report, wanted.path)
        return None if found is None or self.is_void else found * wanted.scale

    def summary(self) -> str:
        found = ((shown.title, self.value(shown)) for shown in SUMMARY)
        parts = [f"{title} {number(amount)}" for title, amount in found if amount]
        parts += [f"void: {' '.join(reason.split())}" for reason in self.report["void"]]
        parts += ["not quite warm"] * self.is_cold + ["not steady"] * self.is_unsteady
        return f"{self.row} on {self.nodes} node(s), {self.system}: {'; '.join(parts)}"


def select(runs: Iterable[Run], row: str, nodes: int, system: str) -> list[Run]:
    return [run for run in runs if (run.row, run.nodes, run.system) == (row, nodes, system)]


def values(runs: Iterable[Run], wanted: Figure) -> list[float]:
    return [found for run in runs if (found := run.value(wanted)) is not None]


def number(amount: float) -> str:
    return f"{amount:,.{0 if amount >= 100 else 1 if amount >= 10 else 2}f}"


def spread_of(found: list[float]) -> str:
    if not found:
        return "-"
    extremes = f" ({number(min(found))}-{number(max(found))})"
    return number(median(found)) + (extremes if len(found) > 1 else "")


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    """Empty if there is no row."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if len(lines) > 2 else ""
