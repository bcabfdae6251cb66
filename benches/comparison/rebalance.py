"""How long a `consumer` group takes to share its partitions with a member that joins."""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import mean

from confluent_kafka import Consumer, Producer, TopicPartition

from .bench import Bench, Samples
from .cluster import QUIET
from .loads import topic_numbers

MEMBERS = 10
# Divisible by ten and by eleven, so that every member gives one up.
PARTITIONS = 110
JOINS = 4
# In each partition.
RECORD_INTERVAL_SECONDS = 0.05
# Kafka's heartbeat interval. Joins are spread over it, or all would meet the same phase.
SPREAD_SECONDS = 5


class Member(threading.Thread):
    """A librdkafka consumer at its defaults."""

    def __init__(self, servers: str, topic: str) -> None:
        super().__init__(daemon=True)
        group = {"group.id": topic, "group.protocol": "consumer", "auto.offset.reset": "earliest"}
        self.consumer = Consumer({"bootstrap.servers": servers, **group, **QUIET})
        self.topic = topic
        self.stopping = threading.Event()
        # When it read its first record from each partition that it has now.
        self.reading_since: dict[int, float] = {}

    def run(self) -> None:
        def forget(_: Consumer, revoked: list[TopicPartition]) -> None:
            for it in revoked:
                self.reading_since.pop(it.partition, None)

        with closing(self.consumer):
            self.consumer.subscribe([self.topic], on_revoke=forget)
            while not self.stopping.is_set():
                record = self.consumer.poll(0.1)
                if record is not None and not record.error():
                    self.reading_since.setdefault(record.partition() or 0, time.monotonic())

    def close(self) -> None:
        self.stopping.set()
        self.join()


@contextmanager
def member_of(bench: Bench, topic: str) -> Iterator[Member]:
    with closing(Member(bench.cluster.servers, topic)) as member:
        member.start()
        yield member


@contextmanager
def steady_writes(bench: Bench, topic: str) -> Iterator[None]:
    producer = Producer({"bootstrap.servers": bench.cluster.servers, **QUIET})
    stopping = threading.Event()

    def write() -> None:
        while not stopping.wait(RECORD_INTERVAL_SECONDS):
            for partition in range(PARTITIONS):
                producer.produce(topic, b"record", partition=partition)
            producer.poll(0)

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    try:
        yield
    finally:
        stopping.set()
        writer.join()


def trial(bench: Bench) -> Samples:
    """Timed from the eleventh member's start until it has read from each of its partitions."""
    cluster, topic = bench.cluster, bench.topic(f"rebalance-{next(topic_numbers)}")
    cluster.create(topic, [[1]] * PARTITIONS, {})

    def wait_until_shared(members: list[Member]) -> None:
        share = PARTITIONS // len(members)
        cluster.wait("all are read", lambda: all(len(m.reading_since) == share for m in members))

    seconds = []
    with steady_writes(bench, topic), ExitStack() as stack:
        members = [stack.enter_context(member_of(bench, topic)) for _ in range(MEMBERS)]
        for _ in range(JOINS):
            wait_until_shared(members)
            # By then the heartbeats have their usual interval again.
            time.sleep(1 + random.uniform(0, SPREAD_SECONDS))
            started = time.monotonic()
            with member_of(bench, topic) as joiner:
                wait_until_shared([*members, joiner])
                seconds.append(max(joiner.reading_since.values()) - started)
    yield "rebalance", {"void": [], "seconds": mean(seconds)}
