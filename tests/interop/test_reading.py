"""Every client reads topics that are hard to read, and gets from Corelane what Kafka gives it."""

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import pytest
from confluent_kafka import KafkaError, Producer, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
)

from apache_kafka import running_kafka
from clients import NAMES, Member, consume, wait_until_read
from cluster import wait_until
from conftest import running_cluster
from tools import kcat_lines

MIB = 1 << 20
SETTINGS = "log.cleaner.backoff.ms=200\n"
CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
COMPACTED = {
    "cleanup.policy": "compact",
    "segment.bytes": str(MIB),
    "min.cleanable.dirty.ratio": "0",
}
RANDOM = random.Random(1)

Record = tuple[str, str | None]


@dataclass
class Write:
    """What one producer sends."""

    records: Sequence[Record]
    per_batch: int = 1
    codec: str = "none"


@dataclass
class Topic:
    configs: dict[str, str]
    writes: list[Write]
    # The records before this offset are deleted.
    start: int = 0
    # Sent after the first cleaning. Kafka drops tombstones only in a second, which needs new data.
    later: Write | None = None

    def in_the_end(self) -> "Topic":
        return Topic(self.configs, self.writes + ([self.later] if self.later else []), self.start)

    def survivors(self) -> list[tuple[int, str]]:
        """The offsets and lines that a consumer is to print."""
        records = list(enumerate(record for write in self.writes for record in write.records))
        if "compact" in self.configs.get("cleanup.policy", ""):
            records = sorted({key: (at, (key, value)) for at, (key, value) in records}.values())
        keeps_tombstones = self.configs.get("delete.retention.ms") != "0"
        return [
            (offset, f"{key}:{value or 'NULL'}")
            for offset, (key, value) in records
            if offset >= self.start and (value or keeps_tombstones)
        ]


def value_of(size: int) -> str:
    return RANDOM.randbytes(size // 2).hex()


def updates(count: int, keys: int, tombstones: float = 0) -> list[Record]:
    """Of keys in random order, so that compaction leaves some batches in part."""
    return [
        (f"key-{RANDOM.randrange(keys)}", None if RANDOM.random() < tombstones else value_of(1000))
        for _ in range(count)
    ]


def in_every_codec(count: int, keys: int, tombstones: float = 0) -> list[Write]:
    return [Write(updates(count, keys, tombstones), 20, codec) for codec in CODECS]


def roll(label: str) -> Write:
    """A cleaner leaves the active segment alone, and these two records cannot share one."""
    return Write([(f"{label}-{number}", value_of(600_000)) for number in range(2)])


ROLL = roll("roll")
TOPICS = {
    "compacted-one-to-a-batch": Topic(COMPACTED, [Write(updates(5000, 1500)), ROLL]),
    "compacted-by-whole-segments": Topic(
        COMPACTED, [Write([(f"key-{n % 500}", value_of(1000)) for n in range(3000)], 20), ROLL]
    ),
    "compacted-with-tombstones": Topic(COMPACTED, [*in_every_codec(600, 1000, 0.2), ROLL]),
    "compacted-past-its-tombstones": Topic(
        COMPACTED | {"delete.retention.ms": "0"},
        [
            *in_every_codec(400, 500),
            Write([(f"key-{number}", None) for number in range(450)], 20, "gzip"),
            ROLL,
        ],
        later=roll("again"),
    ),
    "compacted-and-start-deleted": Topic(
        COMPACTED | {"cleanup.policy": "compact,delete"},
        [*in_every_codec(400, 500), ROLL],
        start=1010,
    ),
    "start-deleted-between-batches": Topic(
        {"segment.bytes": str(MIB)}, [Write(updates(2000, 2000), 100)], start=1500
    ),
    "start-deleted-within-a-batch": Topic({}, [Write(updates(300, 300), 100, "gzip")], start=150),
    # Above what any of the clients asks of a partition, but for the first.
    "large-records": Topic(
        {"max.message.bytes": str(10 * MIB)},
        [
            Write([(f"size-{size}", value_of(size)) for size in sizes], codec=codec)
            for codec, sizes in [
                ("none", [1_000_000, 10, MIB + 2, 10, 8 * MIB]),
                ("gzip", [3 * MIB, 10]),
            ]
        ],
    ),
}


def send(bootstrap: str, topic: str, write: Write) -> None:
    settings = {"compression.type": write.codec, "batch.num.messages": write.per_batch}
    # Only a full batch or the flush sends anything, so both brokers get the same batches.
    settings |= {"linger.ms": 60_000, "enable.idempotence": True, "message.max.bytes": 10 * MIB}
    producer = Producer(settings | {"bootstrap.servers": bootstrap})
    outcomes: list[KafkaError | None] = []
    for key, value in write.records:
        producer.produce(topic, value, key, on_delivery=lambda error, _: outcomes.append(error))
    producer.flush()
    assert outcomes == [None] * len(write.records)


def wait_until_cleaned(bootstrap: str, name: str, topic: Topic) -> None:
    """Until `topic.later` is sent, expired tombstones may stay."""
    survivors = [offset for offset, _ in topic.survivors()]

    def is_cleaned() -> bool:
        sizes = (line.split() for line in kcat_lines(bootstrap, name, "%o %S"))
        return [int(at) for at, size in sizes if size != b"-1" or not topic.later] == survivors

    wait_until(f"{name} on {bootstrap} holds only its survivors", is_cleaned)


def fill(bootstrap: str, name: str) -> None:
    admin, topic = AdminClient({"bootstrap.servers": bootstrap}), TOPICS[name]
    # One cleaning of the whole log leaves each segment to itself, often with empty batches at its
    # end. Cleanings along the way would merge the segments.
    configs = topic.configs | {"min.compaction.lag.ms": "3600000"}
    admin.create_topics([NewTopic(name, 1, config=configs)])[name].result()
    for write in topic.writes:
        send(bootstrap, name, write)
    no_lag = ConfigEntry("min.compaction.lag.ms", "0", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", name, incremental_configs=[no_lag])
    admin.incremental_alter_configs([resource])[resource].result()
    if topic.start:
        (deletion,) = admin.delete_records([TopicPartition(name, 0, topic.start)]).values()
        deletion.result()
    wait_until_cleaned(bootstrap, name, topic)
    if topic.later:
        send(bootstrap, name, topic.later)
        wait_until_cleaned(bootstrap, name, topic.in_the_end())


@pytest.fixture(scope="module")
def brokers(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[list[str]]:
    """The addresses of Kafka and of Corelane, which have been sent the same batches."""
    with (
        running_kafka(tmp_path_factory.mktemp("kafka"), SETTINGS) as kafka,
        running_cluster(binary, settings=SETTINGS) as cluster,
    ):
        both = [kafka, cluster.bootstrap]
        with ThreadPoolExecutor() as pool:
            for filled in [pool.submit(fill, at, name) for name in TOPICS for at in both]:
                filled.result()
        yield both


def in_short(offset: int, line: str) -> tuple[int, str, int, int]:
    """Small enough for a failure to show."""
    return offset, line[:20], len(line), crc32(line.encode())


def all_read(member: Member, last_line: str) -> list[tuple[int, str, int, int]]:
    wait_until_read([last_line], member)
    return [in_short(record.offset, record.line) for record in member.records()]


@pytest.mark.parametrize("kind", sorted({name.split("-")[0] for name in TOPICS}))
@pytest.mark.parametrize("client", NAMES)
def test_a_client_reads_what_it_reads_from_kafka(
    client: str, kind: str, brokers: list[str]
) -> None:
    with ExitStack() as stack:
        # At once, so that their groups wait out group.initial.rebalance.delay.ms together. Without
        # that delay kafka-python joins twice, and may hang in its second join, on Kafka too.
        members = {
            name: [stack.enter_context(consume(client, at, name, client + name)) for at in brokers]
            for name in TOPICS
            if name.startswith(kind)
        }
        for name, (of_kafka, of_corelane) in members.items():
            print("reading", name)
            survivors = TOPICS[name].in_the_end().survivors()
            from_kafka = all_read(of_kafka, survivors[-1][1])
            assert from_kafka == [in_short(*survivor) for survivor in survivors]
            assert all_read(of_corelane, survivors[-1][1]) == from_kafka
