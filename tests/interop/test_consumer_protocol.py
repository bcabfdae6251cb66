"""Groups of the `consumer` protocol (KIP-848), with the clients and tools that have it."""

import json
import re
from collections import Counter
from typing import Any

from clients import Member, consume, numbered, produce, wait_until_read
from cluster import NODES, Cluster, wait_until
from groups import Group
from tools import kafka

TOPIC = "orders"
GROUP = "billing"
PARTITIONS = 6
CONSUMER = "group.protocol=consumer"


def described(cluster: Cluster, *flags: str) -> Any:
    return json.loads(
        cluster.corelane("groups", "--describe", f"--group={GROUP}", "--json", *flags)
    )


def even_shares(cluster: Cluster, count: int) -> dict[str, list[int]]:
    """Each member's partitions, once so many members have settled."""
    shares: dict[str, list[int]] = {}

    def are_even() -> bool:
        shares.clear()
        for row in described(cluster, "--members", "--verbose"):
            shares[row["consumer_id"]] = row["assignment"].get(TOPIC, [])
        return [len(share) for share in shares.values()] == [PARTITIONS // count] * count

    wait_until(f"{count} members have even shares", are_even)
    return shares


def pass_through(cluster: Cluster, label: str, *members: Member) -> list[str]:
    produce("confluent-kafka", cluster.bootstrap, TOPIC, numbered(label), "enable.idempotence=true")
    wait_until_read(numbered(label), *members)
    return numbered(label)


def test_java_and_librdkafka_keep_their_partitions_through_every_restart(cluster: Cluster) -> None:
    cluster.create_topic(TOPIC, PARTITIONS)
    with consume("java", cluster.bootstrap, TOPIC, GROUP, CONSUMER) as java:
        sent = pass_through(cluster, "alone", java)
        with consume("confluent-kafka", cluster.bootstrap, TOPIC, GROUP, CONSUMER) as native:
            shares = even_shares(cluster, 2)
            cluster.kill(Group(cluster.bootstrap, GROUP).coordinator())
            sent += pass_through(cluster, "failed-over", java, native)
            for node in NODES:
                cluster.start()
                cluster.wait_until_whole(TOPIC, "__consumer_offsets")
                cluster.stop(node)
                sent += pass_through(cluster, f"without-{node}", java, native)
            Group(cluster.bootstrap, GROUP).wait_until_caught_up(TOPIC, PARTITIONS)
            assert even_shares(cluster, 2) == shares
            native.leave()
            reads = Counter(native.lines())
        even_shares(cluster, 1)
        sent += pass_through(cluster, "alone-again", java)
        java.leave()
        assert reads + Counter(java.lines()) == dict.fromkeys(sent, 1)
    assert described(cluster, "--state")[0]["state"] == "Empty"


def test_kafkas_tools_and_the_metrics_show_a_group_of_both_protocols(cluster: Cluster) -> None:
    cluster.create_topic(TOPIC, PARTITIONS)
    entity = ["--entity-type=groups", f"--entity-name={GROUP}"]
    cluster.tool("configs", "--alter", *entity, "--add-config=consumer.session.timeout.ms=50000")
    assert "timeout.ms=50000" in cluster.tool("configs", "--describe", entity[0])

    with consume("java", cluster.bootstrap, TOPIC, GROUP) as classic:
        sent = pass_through(cluster, "classic", classic)
        with consume("confluent-kafka", cluster.bootstrap, TOPIC, GROUP, CONSUMER) as new:
            shares = even_shares(cluster, 2)
            sent += pass_through(cluster, "mixed", classic, new)
            listed = cluster.tool("groups", "--list").split()
            assert listed[-3:] == [GROUP, "Consumer", "consumer"]
            flags = ["--describe", f"--group={GROUP}", "--members", "--verbose"]
            members = cluster.tool("consumer-groups", *flags)
            for member, share in shares.items():
                assert re.search(
                    rf"{re.escape(member)} .* {TOPIC}:{','.join(map(str, share))} ", members
                )

            node = Group(cluster.bootstrap, GROUP).coordinator()
            metric = f'corelane_group_members{{group="{GROUP}"}} 2'
            wait_until(
                "the metrics have the group", lambda: metric in cluster.page(node, "/metrics")
            )
            row = '>consumer</td><td data-label="State">Stable<'
            wait_until("the page has it", lambda: row in cluster.page(node, "/"))
            new.leave()
            reads = Counter(new.lines())
        even_shares(cluster, 1)
        sent += pass_through(cluster, "classic-again", classic)
        classic.leave()
        assert reads + Counter(classic.lines()) == dict.fromkeys(sent, 1)

    # A clean stop moves the records from the journal to their segment.
    cluster.stop(node)
    segments = cluster.data_dir(node).glob("__consumer_offsets-*/*.log")
    (segment,) = (it for it in segments if it.stat().st_size)
    # Kafka's tool refuses the zeros that pad an open segment.
    data, end = segment.read_bytes(), 0
    while length := int.from_bytes(data[end + 8 : end + 12]):
        end += 12 + length
    segment.write_bytes(data[:end])
    dump = kafka("dump-log", "--offsets-decoder", "--files", str(segment))
    for field in [
        "classicMemberMetadata",
        "assignmentEpochs",
        f'"subscribedTopicNames":["{TOPIC}"]',
    ]:
        assert field in dump
    assert not re.search("Error|Could not", dump), dump
