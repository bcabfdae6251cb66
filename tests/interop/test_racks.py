"""Consumers that read from the replica in their own rack (KIP-392)."""

import re
from pathlib import Path
from urllib.request import urlopen

from clients import consume, numbered, produce, wait_until_read
from cluster import NODES, Cluster, wait_until
from conftest import running_cluster

TOPIC = "orders"
SETTINGS = """
broker.rack=rack-{node}
replica.selector.class=org.apache.kafka.common.replica.RackAwareReplicaSelector
"""


def served_as_follower(cluster: Cluster, node: int) -> int:
    with urlopen(cluster.monitor(node).rstrip("/") + "/metrics") as page:
        pattern = r"^corelane_follower_fetched_bytes_total\S* (\d+)"
        return sum(map(int, re.findall(pattern, page.read().decode(), re.MULTILINE)))


def test_consumers_read_in_their_racks_and_miss_nothing_in_a_restart(binary: Path) -> None:
    with running_cluster(binary, settings=SETTINGS) as cluster:
        cluster.create_topic(TOPIC, 1)
        leader = cluster.partitions(TOPIC)[0].leader
        assert leader is not None
        first, second = followers = [node for node in NODES if node != leader]
        servers, sent = cluster.bootstrap, []
        with (
            consume("java", servers, TOPIC, "a", f"client.rack=rack-{first}") as java,
            consume("confluent-kafka", servers, TOPIC, "b", f"client.rack=rack-{second}") as native,
        ):

            def pass_through(label: str) -> None:
                lines = numbered(label)
                produce("confluent-kafka", servers, TOPIC, lines, "enable.idempotence=true")
                sent.extend(lines)
                for member in (java, native):
                    wait_until_read(lines, member)

            pass_through("near")
            # A node counts bytes as it replies, and its metrics may be a moment old.
            wait_until(
                "both served", lambda: all(served_as_follower(cluster, n) for n in followers)
            )
            before = served_as_follower(cluster, first)
            flags = ["--from-beginning", f"--consumer-property=client.rack=rack-{first}"]
            read = cluster.corelane("consume", f"--topic={TOPIC}", "--max-messages=200", *flags)
            assert read.splitlines() == [line.partition(":")[2] for line in sent]
            wait_until("it served the command", lambda: served_as_follower(cluster, first) > before)

            for node, end in [
                (first, cluster.kill),
                (second, cluster.stop),
                (leader, cluster.kill),
            ]:
                cluster.start()
                cluster.wait_until_whole(TOPIC, "__consumer_offsets")
                end(node)
                pass_through(f"without-{node}")
            assert java.lines() == native.lines() == sent
