"""The rows of the tables, their targets, and how each came out."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from .results import (
    COMMITS,
    CONNECTION_CPU,
    CORELANE,
    CPU,
    FINISHED,
    KAFKA,
    MEAN,
    MEMORY,
    P50,
    P99,
    RECORDS,
    REQUESTS,
    SECONDS,
    THROUGHPUT,
    WRITTEN,
    Figure,
    Report,
    Run,
    select,
    values,
)

# A figure that meets a target whatever Kafka's is, from the machine's limits and the replicas.
Limit = Callable[[Report, int], float]


def disk_writes(machine: Report, replicas: int) -> float:
    return float(0.85 * machine["fio_write"] / replicas)


def disk_reads(machine: Report, _: int) -> float:
    return float(0.9 * machine["fio_read"])


def relay(percentile: str) -> Limit:
    return lambda machine, _: float(1.2 * machine["relay_ms"][percentile])


@dataclass(frozen=True)
class Goal:
    row: str
    nodes: int
    figure: Figure
    # How many times better than Kafka it is meant to be.
    target: float | None = None
    limit: Limit | None = None
    # The row of Kafka's to compare with, if not the same one.
    kafka_row: str | None = None


ABOUT = {
    "tiny": "`tiny`: one 100-byte record in each request",
    "keyed": "`keyed`: 1 KiB records over 1,000 partitions",
    "stream": "`stream`: 16 KiB batches, with a consumer",
    "ingest": "`stream` without a consumer",
    "bulk": "`bulk`: 256 KiB batches, with a consumer",
    "paced": "`paced`: single records at a low rate",
    "paced-stream": "`stream` at 40% of Kafka's top rate",
    "capped": "`stream` on a disk of capped bandwidth",
    "replay": "Replay of a backlog that was just written",
    "replay-4": "Replay by four consumers",
    "replay-again": "Replay for a second time",
    "replay-cold": "Replay with nothing cached",
    "replay-wide": "Replay of 1 KiB batches over 1,000 partitions",
    "replay-wide-4": "Replay of 1 KiB batches by four consumers",
    "replay-wide-again": "Replay of 1 KiB batches for a second time",
    "replay-wide-cold": "Replay of 1 KiB batches with nothing cached",
    "lookups": "Lookups by time",
    "commits": "200 offset commits in flight",
    "rebalance": "A member joins a `consumer` group of ten",
    "share": "Four Java share consumers accept 100-byte records",
    "transactions": "Transactions of one record and one offset",
    "transactions-32": "Transactions of 32 producers",
    "streams": "Kafka Streams at `exactly_once_v2`",
    **{codec: f"`stream` with {codec}" for codec in ("lz4", "zstd", "gzip", "snappy")},
    "tls-tiny": "`tiny` over TLS",
    "tls-stream": "`stream` over TLS",
    "tls-handshakes": "New TLS connections",
    "java-latency": "Java's `e2e-latency`",
    "java-latency-unsynced": "Java's `e2e-latency`, with Corelane not syncing",
    "java-produce": "Java's producer at its defaults",
    "java-consume": "Java's `consumer-perf-test`",
    "java-tiny": "Java's producer, unbatched, as `tiny`",
    "java-keyed": "Java's producer, unbatched, as `keyed`",
    "kcat-produce": "kcat (librdkafka) producing",
    "kcat-consume": "kcat (librdkafka) replaying",
    "own-produce": "`corelane produce`",
    "own-consume": "`corelane consume`",
    "start": "First start",
    "restart": "Restart after `kill -9`",
    "catch-up": "A follower catches up",
    "reassignment": "Moving a topic to another node",
    "compaction": "Compaction",
    "mirror": "`corelane mirror` from Kafka, against MirrorMaker 2",
}

SECTIONS = {
    "Writes": [
        Goal("tiny", 1, REQUESTS, 8),
        Goal("tiny", 3, REQUESTS, 10),
        Goal("tiny", 3, MEMORY, 15),
        Goal("keyed", 1, THROUGHPUT, 7, disk_writes),
        Goal("keyed", 3, THROUGHPUT, 16, disk_writes),
        Goal("stream", 1, THROUGHPUT, 4, disk_writes),
        Goal("stream", 3, THROUGHPUT, 5, disk_writes),
        Goal("stream", 3, CPU, 7),
        Goal("stream", 1, WRITTEN),
        Goal("ingest", 1, THROUGHPUT),
        Goal("bulk", 1, THROUGHPUT, 3, disk_writes),
        Goal("bulk", 3, THROUGHPUT, 3, disk_writes),
        Goal("bulk", 3, CPU, 5),
        Goal("paced", 1, P50),
        Goal("paced", 1, P99, 4, relay("p99")),
        Goal("paced", 3, P50, 2, relay("p50")),
        Goal("paced", 3, P99, 6, relay("p99")),
        Goal("paced-stream", 1, P50, 3, relay("p50")),
        Goal("paced-stream", 1, P99, 10, relay("p99")),
        Goal("capped", 1, THROUGHPUT),
        Goal("capped", 1, WRITTEN, limit=lambda *_: 1.25),
        *(Goal(codec, 1, CPU, 1.5) for codec in ("lz4", "zstd", "gzip", "snappy")),
    ],
    "Reads and other requests": [
        Goal("replay", 1, THROUGHPUT, 1.2),
        Goal("replay-4", 1, THROUGHPUT, 1.2),
        Goal("replay-again", 1, THROUGHPUT),
        Goal("replay-cold", 1, THROUGHPUT, limit=disk_reads),
        Goal("replay-cold", 1, CPU, 1),
        Goal("replay-wide", 1, THROUGHPUT, 2),
        Goal("replay-wide-4", 1, THROUGHPUT, 2),
        Goal("replay-wide-again", 1, THROUGHPUT),
        Goal("replay-wide-cold", 1, THROUGHPUT, 2, disk_reads),
        Goal("lookups", 1, REQUESTS, 1.5),
        Goal("commits", 1, REQUESTS, 3),
        Goal("rebalance", 1, SECONDS, 3),
        Goal("share", 1, FINISHED, 3),
    ],
    "Transactions": [
        Goal("transactions", 3, COMMITS, 5),
        Goal("transactions-32", 3, COMMITS, 5),
        Goal("transactions", 3, P50, 3),
        Goal("transactions", 3, P99, 3),
        Goal("streams", 3, P50, 1.5),
        Goal("streams", 3, P99, 1.5),
    ],
    "Stock clients and TLS": [
        *(Goal("java-latency", nodes, MEAN) for nodes in (1, 3)),
        Goal("java-latency-unsynced", 1, MEAN, 1.3, kafka_row="java-latency"),
        Goal("java-produce", 1, THROUGHPUT),
        Goal("java-produce", 1, CPU),
        Goal("java-consume", 1, THROUGHPUT),
        *(Goal(row, nodes, RECORDS) for row in ("java-tiny", "java-keyed") for nodes in (1, 3)),
        Goal("kcat-produce", 1, THROUGHPUT),
        Goal("own-produce", 1, THROUGHPUT),
        Goal("kcat-consume", 1, THROUGHPUT),
        Goal("own-consume", 1, THROUGHPUT),
        Goal("tls-handshakes", 1, CONNECTION_CPU),
        Goal("tls-tiny", 1, REQUESTS),
        Goal("tls-stream", 1, THROUGHPUT),
    ],
    "Operations": [
        Goal("start", 1, SECONDS),
        Goal("restart", 1, SECONDS),
        Goal("compaction", 1, SECONDS),
        Goal("mirror", 1, THROUGHPUT, 3, disk_writes),
        Goal("catch-up", 3, SECONDS),
        Goal("reassignment", 3, SECONDS),
    ],
}
GOALS = [goal for goals in SECTIONS.values() for goal in goals]


@dataclass(frozen=True)
class Outcome:
    goal: Goal
    kafka: list[float]
    corelane: list[float]
    limit: float | None

    @staticmethod
    def of(goal: Goal, runs: list[Run]) -> "Outcome":
        kafka = select(runs, goal.kafka_row or goal.row, goal.nodes, KAFKA.name)
        corelane = select(runs, goal.row, goal.nodes, CORELANE.name)
        machines = [run.report for run in select(runs, "limits", goal.nodes, "machine")]
        sound = [machine for machine in machines if not machine["void"]]
        limit = goal.limit(sound[-1], goal.nodes) if goal.limit and sound else None
        return Outcome(goal, values(kafka, goal.figure), values(corelane, goal.figure), limit)

    def times_better(self, other: float) -> float | None:
        """More for a rate, less for a cost."""
        own = median(self.corelane) if self.corelane else 0
        more, less = (other, own) if self.goal.figure.is_cost else (own, other)
        return more / less if more and less else None

    @property
    def ratio(self) -> float | None:
        return self.times_better(median(self.kafka)) if self.kafka else None

    @property
    def is_met(self) -> bool:
        return bool(self.goal.target and (self.ratio or 0) >= self.goal.target)

    @property
    def is_at_limit(self) -> bool:
        return bool(self.limit and (self.times_better(self.limit) or 0) >= 1)


def outcomes(goals: list[Goal], runs: list[Run]) -> list[Outcome]:
    """Of the goals that either system has a figure for."""
    return [it for goal in goals if (it := Outcome.of(goal, runs)).kafka or it.corelane]
