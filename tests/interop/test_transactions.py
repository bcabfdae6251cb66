"""Transactions of stock clients, and kafka-transactions."""

import re
import sys
from contextlib import ExitStack

import pytest
from confluent_kafka import Producer

from clients import COPIERS, consume, copier, numbered, produce, stop, wait_until_read
from cluster import NODES, Cluster, wait_until
from groups import Group, offsets
from tools import background, kcat_lines

PARTITIONS = 3
INTERNAL_TOPICS = ("__transaction_state", "__consumer_offsets")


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


def test_kafka_transactions_finds_what_hangs(cluster: Cluster) -> None:
    cluster.create_topic("stuck", PARTITIONS)
    leave_open(cluster, "stuck")
    cluster.corelane("topics", "--delete", "--topic=__transaction_state")
    wait_until("the id is gone", lambda: not cluster.transactions("list"))
    search = ["find-hanging", "--topic=stuck", "--max-transaction-timeout=0"]
    assert len(re.findall(r"(?m)^stuck\s", cluster.tool("transactions", *search))) == PARTITIONS


def test_each_client_copies_each_record_once_although_every_broker_dies(cluster: Cluster) -> None:
    """Each broker dies in turn, and so does each client's coordinator and each leader."""
    for topic in ("source", *COPIERS):
        cluster.create_topic(topic, PARTITIONS)
    lines: list[str] = []

    def send(label: str) -> None:
        more = numbered(label, 600)
        produce("kcat", cluster.bootstrap, "source", more, "enable.idempotence=true")
        lines.extend(more)

    def copied(name: str) -> list[str]:
        assert copiers[name].poll() is None, f"the copier of {name} has ended"
        return sorted(line.decode() for line in kcat_lines(cluster.bootstrap, name, "%k:%s"))

    def check_copy(name: str) -> None:
        wait_until(f"{name} has copied everything", lambda: set(copied(name)) >= set(lines))
        assert copied(name) == sorted(lines), name

    with ExitStack() as stack:
        commands = {name: [*copier(name), cluster.bootstrap, name] for name in COPIERS}
        copiers = {
            name: stack.enter_context(background(command, sys.stderr.fileno()))
            for name, command in commands.items()
        }
        send("first")
        for name in COPIERS:
            check_copy(name)
        for node in NODES:
            send(f"before-{node}")
            while not cluster.transactions("list", "--state=Ongoing"):
                assert all(process.poll() is None for process in copiers.values())
                send(f"more-{len(lines)}")
            cluster.kill(node)
            send(f"after-{node}")
            for name in COPIERS:
                check_copy(name)
            cluster.start()
            cluster.wait_until_whole("source", *COPIERS, *INTERNAL_TOPICS)
        ends = offsets(cluster.bootstrap, "source", PARTITIONS)
        for name, process in copiers.items():
            assert Group(cluster.bootstrap, name).committed("source") == ends, name
            stop(process)
    # Only the newer protocol gives each transaction an epoch of its own.
    assert cluster.transactions("describe", "--transactional-id=java")[0]["producer_epoch"] > 100
