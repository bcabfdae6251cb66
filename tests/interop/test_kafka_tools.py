"""Kafka's command-line tools."""

import re

from cluster import Cluster, Partition, wait_until
from tools import kafka, kcat_lines


def ids(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def test_topics_creates_lists_describes_and_deletes(cluster: Cluster) -> None:
    def topics(*args: str) -> str:
        return kafka("topics", "--bootstrap-server", cluster.bootstrap, *args)

    shape = ["--partitions=6", "--replication-factor=3", "--config=max.message.bytes=5000"]
    assert "Created topic orders" in topics("--create", "--topic=orders", *shape)
    assert topics("--list").split() == ["orders"]

    description = topics("--describe", "--topic=orders")
    assert "max.message.bytes=5000" in description
    rows = re.findall(r"Partition: (\d+)\tLeader: (\d+)\tReplicas: (\S+)\tIsr: (\S+)", description)
    described = [Partition(int(n), int(lead), ids(on), ids(isr)) for n, lead, on, isr in rows]
    assert len(described) == 6
    assert described == cluster.partitions("orders")

    topics("--delete", "--topic=orders")
    wait_until("the topic is gone", lambda: cluster.corelane("topics", "--list") == "")


def test_dump_log_reads_closed_segments(cluster: Cluster) -> None:
    cluster.create_topic("orders", 1, "segment.bytes=1048576")
    values = [f"order-{number}".ljust(1000, ".") for number in range(3000)]
    cluster.corelane("produce", "--topic=orders", stdin="\n".join(values))
    cluster.stop(1)

    *closed, last = sorted((cluster.data_dir(1) / "orders-0").glob("*.log"))
    assert len(closed) >= 2
    dump = kafka("dump-log", "--print-data-log", "--files", ",".join(map(str, closed)))
    assert set(re.findall(r"isvalid: (\w+)", dump)) == {"true"}
    assert "invalid bytes" not in dump
    assert re.findall(r"payload: (\S+)", dump) == values[: int(last.stem)]


def test_corelane_produce_places_keys_as_the_java_console_producer_does(cluster: Cluster) -> None:
    lines = "".join(f"{'key-'[: number % 5]}{number}:{number}\n" for number in range(500))
    flags = ["--property", "parse.key=true", "--property", "key.separator=:"]
    for topic in ("ours", "theirs"):
        cluster.create_topic(topic, 7)
    cluster.corelane("produce", "--topic=ours", *flags, stdin=lines)
    servers = f"--bootstrap-server={cluster.bootstrap}"
    kafka("console-producer", servers, "--topic=theirs", *flags, stdin=lines)

    ours = sorted(kcat_lines(cluster.bootstrap, "ours", "%p %o %k %s"))
    assert len(ours) == 500
    assert ours == sorted(kcat_lines(cluster.bootstrap, "theirs", "%p %o %k %s"))
