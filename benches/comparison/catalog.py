"""Every trial of the comparison, in running order."""

from collections.abc import Callable
from dataclasses import dataclass, field

from . import capped, clients, loads, mirror, operations, rebalance, share, tls
from .bench import Bench, Samples
from .clients import RANDOM_KEYS, UNBATCHED, java_latency, java_producer
from .results import CORELANE, DEFAULTS, NEVER_SYNC, SYSTEMS, System

CODECS = ("lz4", "zstd", "gzip", "snappy")


@dataclass(frozen=True)
class Trial:
    name: str
    measure: Callable[[Bench], Samples]
    # When time is short, a trial gives way to those of a lower rank.
    rank: int
    systems: tuple[System, ...] = DEFAULTS
    # About how long one run takes: so many of the plan's windows, and so many seconds more.
    windows: float = 1
    seconds: float = 5
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """Its trials share one warm Kafka, unless each starts its own."""

    nodes: int
    trials: list[Trial]
    starts_own_nodes: bool = False


def load(workload: str, rank: int, systems: tuple[System, ...] = SYSTEMS) -> Trial:
    seconds = 15 if workload == "keyed" else 5
    return Trial(workload, loads.load(workload, workload), rank, systems, seconds=seconds)


def compressed(codec: str) -> Trial:
    return Trial(codec, loads.load(codec, "stream", f"--compression={codec}", "--no-verify"), 2)


def java(name: str, partitions: int, size: int, rank: int, *flags: str) -> Trial:
    return Trial(name, java_producer(name, partitions, size, *flags), rank, seconds=10)


PACED = Trial("paced", loads.paced, 0, SYSTEMS, seconds=8)
UNSYNCED = "java-latency-unsynced"

# Latency comes first, while the page cache is small, and topics of many partitions come last.
ONE_NODE = [
    PACED,
    Trial("java-latency", java_latency("java-latency"), 2, seconds=8),
    Trial(UNSYNCED, java_latency(UNSYNCED, *NEVER_SYNC), 2, (CORELANE,), seconds=10),
    load("tiny", 0),
    load("commits", 1, DEFAULTS),
    Trial("lookups", loads.lookups, 1, seconds=6),
    load("stream", 0),
    Trial("paced-stream", loads.paced_stream, 1),
    Trial("ingest", loads.load("ingest", "stream", "--consumers=0"), 2),
    Trial("replay", loads.replay("replay", 1), 0, windows=0, seconds=38),
    load("bulk", 0),
    *map(compressed, CODECS),
    Trial("tools", clients.tools, 3, windows=0, seconds=25),
    java("java-produce", 16, 1024, 3),
    Trial(
        "compaction",
        operations.compaction,
        3,
        windows=0,
        seconds=10,
        settings=operations.PROMPT_CLEANER,
    ),
    Trial("mirror", mirror.trial, 3, windows=0, seconds=75),
    Trial("tls-handshakes", tls.handshakes, 3),
    Trial("tls-tiny", tls.load("tiny"), 4),
    Trial("tls-stream", tls.load("stream"), 4),
    java("java-tiny", 64, 100, 5, *UNBATCHED),
    Trial("rebalance", rebalance.trial, 3, windows=0, seconds=80),
    Trial("share", share.trial, 3, windows=0, seconds=60),
    load("keyed", 0),
    Trial("replay-wide", loads.replay("replay-wide", 0.25, *loads.WIDE), 0, windows=0, seconds=35),
    java("java-keyed", 1000, 1024, 5, *RANDOM_KEYS, *UNBATCHED),
]
THREE_NODES = [
    PACED,
    Trial("java-latency", java_latency("java-latency"), 5, seconds=12),
    load("tiny", 0),
    java("java-tiny", 64, 100, 5, *UNBATCHED),
    load("stream", 0),
    load("bulk", 0),
    Trial("transactions", loads.transactions, 1, windows=2, seconds=50),
    Trial("streams", clients.streams_latency, 2, seconds=25),
    Trial("reassignment", operations.reassignment, 3, windows=0, seconds=12),
    Trial("catch-up", operations.catch_up, 3, windows=0, seconds=22),
    load("keyed", 0),
    java("java-keyed", 1000, 1024, 5, *RANDOM_KEYS, *UNBATCHED),
]
OWN_NODES = [
    Trial("capped", capped.trial, 1, seconds=25),
    Trial("restart", operations.restart, 3, windows=0, seconds=20),
]
STAGES = [Stage(1, ONE_NODE), Stage(3, THREE_NODES), Stage(1, OWN_NODES, starts_own_nodes=True)]
