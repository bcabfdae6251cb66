"""Share groups (KIP-932), with the clients and tools that have them."""

import json
import re
import subprocess
from collections import Counter
from typing import Any

from clients import Member, numbered, produce, share, wait_until_read
from cluster import NODES, Cluster, wait_until

TOPIC = "jobs"
GROUP = "workers"
PARTITIONS = 3


def described(cluster: Cluster, *flags: str) -> Any:
    command = ["groups", "--describe", f"--group={GROUP}", "--json", *flags]
    return json.loads(cluster.corelane(*command))


def lag(cluster: Cluster) -> int | None:
    lags = [row["lag"] for row in described(cluster)]
    return None if None in lags else sum(lags)


def prepare(cluster: Cluster, *settings: str) -> None:
    cluster.create_topic(TOPIC, PARTITIONS)
    added = ",".join(["share.auto.offset.reset=earliest", *settings])
    entity = ["--entity-type=groups", f"--entity-name={GROUP}"]
    cluster.corelane("configs", "--alter", *entity, f"--add-config={added}")


def send(cluster: Cluster, label: str, *settings: str) -> list[str]:
    lines = numbered(label)
    produce(
        "confluent-kafka", cluster.bootstrap, TOPIC, lines, "enable.idempotence=true", *settings
    )
    return lines


def test_java_and_librdkafka_get_each_record_once_through_every_restart(cluster: Cluster) -> None:
    def pass_through(label: str, *members: Member) -> list[str]:
        wait_until_read(lines := send(cluster, label), *members)
        wait_until("they are accepted", lambda: lag(cluster) == 0)
        return lines

    prepare(cluster)
    with (
        share("java", cluster.bootstrap, TOPIC, GROUP) as java,
        share("confluent-kafka", cluster.bootstrap, TOPIC, GROUP) as native,
    ):
        sent = pass_through("first", java, native)
        wait_until("both have joined", lambda: len(described(cluster, "--members")) == 2)
        cluster.kill(described(cluster, "--state")[0]["coordinator_id"])
        sent += pass_through("failed-over", java, native)
        before = [len(member.lines()) for member in (java, native)]
        for node in NODES:
            cluster.start()
            cluster.wait_until_whole(TOPIC, "__consumer_offsets")
            cluster.stop(node)
            sent += pass_through(f"without-{node}", java, native)
        assert len(java.lines()) > before[0] and len(native.lines()) > before[1]
        native.leave()
        sent += pass_through("alone", java)
        java.leave()
        assert Counter(native.lines() + java.lines()) == dict.fromkeys(sent, 1)
    assert described(cluster, "--state")[0]["state"] == "Empty"


def test_kafkas_tools_and_the_monitoring_handle_a_share_group(cluster: Cluster) -> None:
    prepare(cluster, "share.isolation.level=read_committed")
    sent = send(cluster, "job", "transactional.id=sender")
    target = [f"--topic={TOPIC}", f"--group={GROUP}"]
    printed = cluster.tool("console-share-consumer", *target, f"--max-messages={len(sent)}")
    assert sorted(printed.splitlines()) == sorted(line.split(":")[1] for line in sent)
    assert cluster.tool("groups", "--list").split()[-3:] == [GROUP, "Share", "share"]

    cluster.tool("share-groups", "--reset-offsets", *target, "--to-earliest", "--execute")
    own = cluster.corelane("consume", "--share", *target, "--max-messages=150")
    assert len(set(own.splitlines())) == 150
    rows = cluster.tool("share-groups", "--describe", target[1]).splitlines()
    lags = [int(row.split()[-1]) for row in rows if row.startswith(GROUP)]
    # Each transaction's marker counts until a fetch has passed it.
    assert len(lags) == PARTITIONS and 50 <= sum(lags) <= 50 + PARTITIONS
    assert lag(cluster) == sum(lags)

    node = described(cluster, "--state")[0]["coordinator_id"]
    metric = f'corelane_consumer_lag_records{{group="{GROUP}",topic="{TOPIC}"}} {sum(lags)}'
    wait_until("the metrics have its lag", lambda: metric in cluster.page(node, "/metrics"))
    row = '>share</td><td data-label="State">Empty<'
    wait_until("the page has it", lambda: row in cluster.page(node, "/"))

    cluster.tool("share-groups", "--delete-offsets", *target)
    assert described(cluster) == []
    cluster.tool("share-groups", "--delete", target[1])
    assert cluster.corelane("groups", "--list", "--type=share", "--json").strip() == "[]"

    assert re.search(
        "share.version.* 1", cluster.tool("features", "upgrade", "--feature=share.version=1")
    )
    lowered = subprocess.run(
        cluster.tool_command("features", "disable", "--feature=share.version"),
        capture_output=True,
        check=False,
        text=True,
    )
    assert lowered.returncode == 1 and "never lowers a level" in lowered.stdout + lowered.stderr
