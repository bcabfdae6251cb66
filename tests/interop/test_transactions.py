"""Transactions of stock clients, and kafka-transactions."""

import re
import sys

import pytest
from confluent_kafka import Producer

from clients import consume, java, numbered, produce, stop, wait_until_read
from cluster import Cluster, wait_until
from tools import background, kcat_lines

PARTITIONS = 3


def leave_open(cluster: Cluster, name: str) -> None:
    """Writes to each partition of the topic `name`, in a transaction of that id."""
    settings = {"transactional.id": name, "transaction.timeout.ms": "900000"}
    producer = Producer({"bootstrap.servers": cluster.bootstrap} | settings)
    producer.init_transactions()
    producer.begin_transaction()
    for partition in range(PARTITIONS):
        producer.produce(name, b"never committed", b"open", partition)
    assert producer.flush() == 0


@pytest.mark.parametrize("client", ["java", "confluent-kafka", "kafka-python", "sarama"])
def test_a_client_aborts_its_predecessors_transaction_and_reads_only_its_own(
    client: str, shared_cluster: Cluster
) -> None:
    name, bootstrap, lines = f"orders-{client}", shared_cluster.bootstrap, numbered("order")
    shared_cluster.create_topic(name, PARTITIONS)
    leave_open(shared_cluster, name)
    produce(client, bootstrap, name, lines, f"transactional.id={name}")
    with consume(client, bootstrap, name, name, "isolation.level=read_committed") as member:
        wait_until_read(lines, member)
        assert sorted(member.lines()) == sorted(lines)


def test_kafka_transactions_shows_and_aborts(shared_cluster: Cluster) -> None:
    def tool(*args: str) -> str:
        return shared_cluster.tool("transactions", *args)

    shared_cluster.create_topic("stuck", PARTITIONS)
    leave_open(shared_cluster, "stuck")
    shared_cluster.corelane("produce", "--topic=stuck", stdin="plain\n" * PARTITIONS)
    assert re.search(r"(?m)^stuck\s+\d\s+\d+\s+Ongoing", tool("list"))
    assert "stuck-2" in tool("describe", "--transactional-id=stuck")
    partition = ["--topic=stuck", "--partition=0"]
    assert re.search(r"(?m)^\d+\s+0\s+-1\s+0\s+\d+\s+0\s*$", tool("describe-producers", *partition))
    assert "stuck" not in tool("find-hanging", "--topic=stuck", "--max-transaction-timeout=0")

    tool("abort", *partition, "--start-offset=0")
    assert list(kcat_lines(shared_cluster.bootstrap, "stuck", "%p %s")) == [b"0 plain"]
    tool("forceTerminateTransaction", "--transactionalId=stuck")
    assert list(kcat_lines(shared_cluster.bootstrap, "stuck")) == [b"plain"] * PARTITIONS


def test_java_copies_each_record_once_although_its_coordinator_and_a_leader_die(
    cluster: Cluster,
) -> None:
    for topic in ("source", "copy"):
        cluster.create_topic(topic, PARTITIONS)
    lines = numbered("order", 6000)
    produce("kcat", cluster.bootstrap, "source", lines, "enable.idempotence=true")

    def copied() -> list[str]:
        assert copier.poll() is None, "the copier has ended"
        return [line.decode() for line in kcat_lines(cluster.bootstrap, "copy", "%k:%s")]

    def epoch() -> int:
        """It rises with each transaction in the newer protocol, and only there."""
        assert copier.poll() is None, "the copier has ended"
        described = cluster.transactions("describe", "--transactional-id=copier")
        return int(described[0]["producer_epoch"])

    def kill_and_go_on(node: int | None) -> None:
        assert node is not None
        cluster.kill(node)
        before = epoch()
        wait_until("transactions go on", lambda: epoch() > before + 5)
        cluster.start()
        for topic in ("source", "copy", "__transaction_state", "__consumer_offsets"):
            cluster.wait_until_whole(topic)

    with background([*java(), "Copier", cluster.bootstrap], sys.stderr.fileno()) as copier:
        wait_until("the copier works", lambda: bool(cluster.transactions("list")) and epoch() > 5)
        kill_and_go_on(cluster.transactions("list")[0]["coordinator"])
        more = numbered("later", 2000)
        produce("kcat", cluster.bootstrap, "source", more, "enable.idempotence=true")
        kill_and_go_on(cluster.partitions("copy")[0].leader)
        wait_until("all is copied", lambda: set(copied()) == {*lines, *more})
        assert sorted(copied()) == sorted(lines + more)
        stop(copier)
