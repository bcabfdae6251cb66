"""A move from Kafka with `corelane mirror`, while its applications are running."""

import itertools
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event, Thread

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from apache_kafka import running_kafka
from clients import Member, Record, consume, java, stop, wait_until_read
from cluster import PATIENCE_SECONDS, Cluster, wait_until
from tools import background, kcat_lines, run

CLIENTS = ("java", "confluent-kafka")
KAFKA_SETTINGS = """
group.initial.rebalance.delay.ms=0
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
log.cleaner.backoff.ms=200
log.cleaner.dedupe.buffer.size=2000000
log.retention.hours=2000
"""
TOPICS = {
    "orders": "--partitions=3",
    "lines": "--partitions=2",
    "counts": "--config=cleanup.policy=compact",
    "table": "--config=cleanup.policy=compact --config=segment.ms=1000"
    " --config=min.cleanable.dirty.ratio=0",
    "documents": "--config=max.message.bytes=5000000",
}


@pytest.fixture
def source(tmp_path: Path, binary: Path) -> Iterator[str]:
    with running_kafka(tmp_path, KAFKA_SETTINGS) as address:
        for topic, flags in TOPICS.items():
            create = [str(binary), "topics", "--create", f"--bootstrap-server={address}"]
            run([*create, f"--topic={topic}", *flags.split()])
        yield address


class Load:
    """Orders in transactions, of which every third is aborted; lines; and updates of a table."""

    def __init__(self) -> None:
        self.orders: list[str] = []
        self.words: Counter[str] = Counter()
        self._rounds = itertools.count()

    @contextmanager
    def running(self, bootstrap: str) -> Iterator[None]:
        should_stop, has_ended = Event(), Event()
        writer = Thread(target=self._write, args=(bootstrap, should_stop, has_ended))
        writer.start()
        try:
            yield
        finally:
            should_stop.set()
            writer.join()
        assert has_ended.is_set(), "the producers failed"

    def wait_for_more(self) -> None:
        wanted = len(self.orders) + 200
        wait_until("more orders are committed", lambda: len(self.orders) >= wanted)

    def _write(self, bootstrap: str, should_stop: Event, has_ended: Event) -> None:
        servers = {"bootstrap.servers": bootstrap}
        shop = Producer(servers | {"transactional.id": "shop", "compression.type": "zstd"})
        plain = Producer(servers | {"enable.idempotence": "true", "compression.type": "lz4"})
        shop.init_transactions()
        while not should_stop.wait(0.05):
            number = next(self._rounds)
            keys = [f"order-{number}-{index}" for index in range(20)]
            shop.begin_transaction()
            for key in keys:
                shop.produce("orders", b"placed", key.encode(), headers={"origin": b"shop"})
            shop.flush()
            if number % 3 == 0:
                shop.abort_transaction()
            else:
                shop.commit_transaction()
                self.orders += [f"{key}:placed" for key in keys]
            words = [f"word{number * step % 30}" for step in range(8)]
            self.words.update(words)
            plain.produce("lines", " ".join(words).encode(), b"%d" % number)
            for key in (f"key-{number % 3}", f"once-{number}"):
                plain.produce("table", b"%d" % number, key.encode())
            assert plain.flush() == 0
        has_ended.set()


@contextmanager
def applications(
    bootstrap: str, state: Path, read: dict[str, list[Record]]
) -> Iterator[list[Member]]:
    """Two consumers of the orders, whose records are added to `read`, and Kafka Streams."""
    committed = "isolation.level=read_committed"
    streams = [*java(), "WordCount", bootstrap, str(state), "exactly_once_v2"]
    with ExitStack() as stack:
        members = [
            stack.enter_context(consume(client, bootstrap, "orders", client, committed))
            for client in CLIENTS
        ]
        counter = stack.enter_context(background(streams, sys.stderr.fileno()))
        yield members
        stop(counter)
        for client, member in zip(CLIENTS, members, strict=True):
            member.leave()
            read[client] += member.records()


def counts(bootstrap: str) -> dict[str, int]:
    updates = (line.split() for line in kcat_lines(bootstrap, "counts", "%k %s"))
    return {word.decode(): int(count) for word, count in updates}


def contents(bootstrap: str, topic: str) -> list[bytes]:
    return sorted(kcat_lines(bootstrap, topic, "%p %o %T %h %k %s"))


def first_offset(bootstrap: str, topic: str) -> int:
    """-1 if it has no record. Under load, a reader of all records would never get to the end."""
    first = ["kcat", "-C", "-b", bootstrap, "-t", topic, "-o", "beginning", "-c1", "-e", "-f%o"]
    return int(run(first) or -1)


def refusal_of(cut_over: list[str]) -> str:
    """Empty if it cuts over. Only a run that has opened nothing may fail."""
    done = subprocess.run(cut_over, capture_output=True, text=True, check=False)
    assert done.returncode == 0 or "opening the topics" not in done.stdout, done.stderr
    return done.stderr if done.returncode else ""


def test_applications_change_only_their_address(source: str, cluster: Cluster) -> None:
    documents = Producer({"bootstrap.servers": source, "message.max.bytes": "5000000"})
    for document in (b"deleted", b"first", b"x" * 4_000_000):
        documents.produce("documents", document)
    assert documents.flush() == 0
    admin = AdminClient({"bootstrap.servers": source})
    (deletion,) = admin.delete_records([TopicPartition("documents", 0, 1)]).values()
    assert deletion.result().low_watermark == 1

    load, state = Load(), cluster.directory / "streams-state"
    read: dict[str, list[Record]] = {client: [] for client in CLIENTS}
    mirror = [str(cluster.binary), "mirror", f"--from={source}"]
    mirror.append(f"--bootstrap-server={cluster.bootstrap}")
    cut_over = [*mirror, "--cut-over", "--quiet-period-ms=1000"]
    with ExitStack() as stack:
        with applications(source, state, read) as members:
            with load.running(source):
                wait_until(
                    "Kafka has compacted the table", lambda: first_offset(source, "table") > 0
                )
                following = stack.enter_context(background(mirror, sys.stderr.fileno()))
                wait_until("Streams has counted", lambda: first_offset(source, "counts") >= 0)
                for member in members:
                    wait_until_read(load.orders[:100], member)
                assert "at the source; stop" in refusal_of(cut_over)
            # When librdkafka closes, it commits past unread records if it has fetched their marker.
            for member in members:
                wait_until_read(load.orders, member)
        # So each application has records left to read, which it finds in Corelane.
        with load.running(source):
            load.wait_for_more()
        # Kafka writes a transaction's markers after it has answered the commit.
        wait_until("it cuts over", lambda: not refusal_of(cut_over))
        assert following.wait(PATIENCE_SECONDS) == 0

    verified = json.loads(run([*mirror, "--verify", "--json"]))
    assert {*TOPICS, "wordcount-store-changelog"} <= {row["topic"] for row in verified}
    for topic in ("orders", "lines", "documents"):
        assert contents(cluster.bootstrap, topic) == contents(source, topic)
    assert "retention.ms=7200000000" in cluster.corelane("topics", "--describe", "--topic=orders")

    with applications(cluster.bootstrap, state, read) as members:
        with load.running(cluster.bootstrap):
            load.wait_for_more()
        wait_until("the counts are right", lambda: counts(cluster.bootstrap) == load.words)
        for client, member in zip(CLIENTS, members, strict=True):
            wait_until_read(list(set(load.orders) - {it.line for it in read[client]}), member)
    for records in read.values():
        assert sorted(record.line for record in records) == sorted(load.orders)
    assert sorted(read["java"]) == sorted(read["confluent-kafka"])
