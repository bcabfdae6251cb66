"""The same scenarios for every client, at its default settings."""

import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest

from clients import NAMES, consume, numbered, produce, wait_until_read
from cluster import Cluster, wait_until
from groups import Group, offsets

pytestmark = pytest.mark.parametrize("client", NAMES)

TOPIC = "orders"
GROUP = "billing"
PARTITIONS = 6
# In the order of their numbers in a batch's attributes.
CODECS = ("none", "gzip", "snappy", "lz4", "zstd")


def kill_coordinator(cluster: Cluster) -> Group:
    """Returns the group as the survivors see it, once they lead every partition."""
    coordinator = Group(cluster.bootstrap, GROUP).coordinator()
    cluster.kill(coordinator)
    # sarama's producer gives up long before any Kafka cluster has noticed a dead leader.
    wait_until(
        "every partition has a live leader",
        lambda: all(p.leader not in (None, coordinator) for p in cluster.partitions(TOPIC)),
    )
    offsets(cluster.bootstrap, TOPIC, PARTITIONS)
    return Group(cluster.bootstrap, GROUP)


def test_a_group_rebalances_and_outlives_its_coordinator(client: str, cluster: Cluster) -> None:
    def send(label: str) -> list[str]:
        produce(client, cluster.bootstrap, TOPIC, numbered(label))
        return numbered(label)

    cluster.create_topic(TOPIC, PARTITIONS)
    group = Group(cluster.bootstrap, GROUP)
    # KafkaJS deals partitions round robin, and the others in ranges.
    halves = ([0, 2, 4], [1, 3, 5]) if client == "kafkajs" else ([0, 1, 2], [3, 4, 5])

    with consume(client, cluster.bootstrap, TOPIC, GROUP) as first:
        alone = send("alone")
        wait_until_read(alone, first)

        with consume(client, cluster.bootstrap, TOPIC, GROUP) as second:
            group.wait_until_shared(*halves)
            shared = send("shared")
            wait_until_read(shared, first, second)
            second.leave()
            read_by_second = second.records()
        assert sorted({record.partition for record in read_by_second}) in halves

        group.wait_until_shared(list(range(PARTITIONS)))
        alone_again = send("alone-again")
        wait_until_read(alone_again, first)
        group.wait_until_caught_up(TOPIC, PARTITIONS)

        group = kill_coordinator(cluster)
        failed_over = send("failed-over")
        wait_until_read(failed_over, first)
        group.wait_until_caught_up(TOPIC, PARTITIONS)
        first.leave()
        reads = Counter(record.line for record in first.records() + read_by_second)

    # A member may read again what it could not commit while it looked for the new coordinator.
    once = {line: count for line, count in reads.items() if line not in failed_over}
    assert once == dict.fromkeys(alone + shared + alone_again, 1)

    # With no member left to commit them again, the offsets can only come from the replicated log.
    cluster.start()
    cluster.wait_until_whole(TOPIC)
    cluster.wait_until_whole("__consumer_offsets")
    group = kill_coordinator(cluster)
    resumed = send("resumed")
    with consume(client, cluster.bootstrap, TOPIC, GROUP) as third:
        wait_until_read(resumed, third)
        third.leave()
        assert sorted(third.lines()) == sorted(resumed)
    assert group.committed(TOPIC) == offsets(cluster.bootstrap, TOPIC, PARTITIONS)


def stored_codecs(segment: Path) -> Iterator[str]:
    """The codec of each record's batch."""
    header = struct.Struct(">8x i 9x h 34x i")
    data, position = segment.read_bytes(), 0
    # The last segment may end in zeroes.
    while data[position:].strip(b"\0"):
        length, attributes, records = header.unpack_from(data, position)
        yield from [CODECS[attributes & 7]] * records
        position += 12 + length


def test_every_codec_is_stored_as_sent_and_read_back(client: str, cluster: Cluster) -> None:
    cluster.create_topic(TOPIC, 1)
    sent: dict[str, str] = {}
    for codec in CODECS:
        # Even a batch of one must shrink, or some clients send it uncompressed.
        lines = [line + " and so on" * 50 for line in numbered(codec)]
        settings = [] if codec == "none" else [f"compression.type={codec}"]
        produce(client, cluster.bootstrap, TOPIC, lines, *settings)
        sent |= dict.fromkeys(lines, codec)

    with consume(client, cluster.bootstrap, TOPIC, GROUP) as member:
        wait_until_read(list(sent), member)
        assert member.lines() == list(sent)

    # A clean stop moves the records from the journal to their segment.
    cluster.stop(1)
    (segment,) = (cluster.data_dir(1) / f"{TOPIC}-0").glob("*.log")
    assert list(stored_codecs(segment)) == list(sent.values())
