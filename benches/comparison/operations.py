"""The trials of what an operator waits for."""

import signal
import time
from collections.abc import Callable

from outages.clients import write_one
from outages.faults import REPLICATED, choose_victim, spread

from . import metadata
from .bench import LINE_BYTES, Bench, Samples
from .loads import topic_numbers
from .results import Report, value

PARTITIONS = 12
SEGMENTS = 32
SEGMENT_BYTES_MIN = 1 << 20
# Otherwise the time until the cleaner next looks for work would be most of the figure.
PROMPT_CLEANER = {"log.cleaner.backoff.ms": "200"}


def timed(wait: Callable[[], None]) -> Report:
    started = time.monotonic()
    wait()
    return {"void": [], "seconds": time.monotonic() - started}


def restart(bench: Bench) -> Samples:
    """Each is timed from the start of the broker's process until it acknowledges a record."""
    cluster, topic = bench.cluster, bench.topic("restart")

    def serve(is_new: bool) -> None:
        cluster.wait("the node is listed", cluster.lists_every_broker)
        if is_new:
            cluster.create(topic, [[1]] * 16, {})
        cluster.wait_whole(topic)
        write_one(cluster.servers, topic, b"key")

    def start(is_new: bool) -> Report:
        cluster.spawn(1)
        cluster.wait("the broker starts", lambda: cluster.is_serving_process(1))
        return timed(lambda: serve(is_new))

    cluster.directory.mkdir()
    yield "start", start(is_new=True)
    backlog = f"--backlog={max(bench.plan.megabytes // 2, 1)}"
    value(bench.generate("replay", "restart", backlog, "--no-verify"), "mb_per_second")
    cluster.end(1, signal.SIGKILL)
    yield "restart", start(is_new=False)


def compaction(bench: Bench) -> Samples:
    """Half of the records go, evenly throughout the log."""
    cluster, topic = bench.cluster, bench.topic(f"compaction-{next(topic_numbers)}")
    size = bench.lines()[1] * LINE_BYTES
    segment_bytes = max(size // SEGMENTS, SEGMENT_BYTES_MIN)
    cluster.create(topic, [[1]], {"segment.bytes": str(segment_bytes)})
    bench.seconds_of(bench.tool("produce", "--topic", topic, "--property", "parse.key=true"))
    cluster.wait("the records are in segments", lambda: cluster.stored_bytes(1, topic) >= size)
    bench.settle()
    # The last segment is not compacted.
    compacted = cluster.stored_bytes(1, topic) / 2 + segment_bytes
    change = ("--alter", "--topic", topic, "--add-config", "cleanup.policy=compact")
    bench.seconds_of(bench.tool("configs", *change))

    def is_compacted() -> bool:
        return cluster.stored_bytes(1, topic) <= compacted

    yield "compaction", timed(lambda: cluster.wait("the log is compacted", is_compacted))


def reassignment(bench: Bench) -> Samples:
    """A topic's only replicas move from node 1 to node 2."""
    cluster, topic = bench.cluster, bench.topic(f"reassignment-{next(topic_numbers)}")
    cluster.create(topic, [[1]] * PARTITIONS, {})
    for _ in range(2):
        bench.seconds_of(bench.tool("produce", "--topic", topic))
    bench.settle()

    def has_moved() -> bool:
        return [it.replicas for it in cluster.partitions(2, topic)] == [[2]] * PARTITIONS

    def move() -> None:
        metadata.reassign(cluster.port(1), topic, [[2]] * PARTITIONS)
        cluster.wait("the partitions have moved", has_moved)

    yield "reassignment", timed(move)


def catch_up(bench: Bench) -> Samples:
    """The follower is frozen and not restarted, so that Kafka's JVM stays warm."""
    cluster, topic = bench.cluster, bench.topic(f"catch-up-{next(topic_numbers)}")
    follower = choose_victim(cluster, is_controller=False)
    leaders = [node for node in cluster.nodes if node != follower]
    cluster.create(topic, spread(PARTITIONS, leaders), REPLICATED)

    def in_sync() -> set[int]:
        return {len(partition.isr) for partition in cluster.partitions(leaders[0], topic)}

    produce = bench.tool("produce", "--topic", topic, node=leaders[0])
    cluster.send(follower, signal.SIGSTOP)
    try:
        write_one(cluster.address(leaders[0]), topic, b"key")
        cluster.wait("the follower has left the ISRs", lambda: in_sync() == {len(leaders)})
        for _ in range(2):
            bench.seconds_of(produce)
        bench.settle()
    finally:
        cluster.send(follower, signal.SIGCONT)
    yield "catch-up", timed(lambda: cluster.wait("it is in sync", lambda: in_sync() == {3}))
