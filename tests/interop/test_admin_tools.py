"""Kafka's tools that change and inspect a running cluster."""

import json
import re
from pathlib import Path

from clients import consume, numbered, produce, wait_until_read
from cluster import NODES, Cluster, wait_until
from groups import Group
from tools import kafka, kcat_lines


def table(printed: str) -> list[dict[str, str]]:
    """Rows by column heading, for a table that has no space inside a cell."""
    headings, *rows = (line.split() for line in printed[printed.index("GROUP") :].splitlines())
    return [dict(zip(headings, row, strict=True)) for row in rows if row]


def test_configs_changes_each_level_and_prints_what_corelane_prints(cluster: Cluster) -> None:
    def configs(*args: str) -> str:
        return kafka("configs", "--bootstrap-server", cluster.bootstrap, *args)

    cluster.create_topic("orders", 1)
    configs("--alter", "--broker-defaults", "--add-config=message.max.bytes=1000")
    configs("--alter", "--topic=orders", "--add-config=max.message.bytes=3000")
    configs("--alter", "--broker=2", "--add-config=message.max.bytes=2000")

    described = configs("--describe", "--broker=2")
    assert "DYNAMIC_BROKER_CONFIG:message.max.bytes=2000" in described
    assert "DYNAMIC_DEFAULT_BROKER_CONFIG:message.max.bytes=1000" in described
    assert described == cluster.corelane("configs", "--describe", "--broker=2")
    assert "  max.message.bytes=3000 " in configs("--describe", "--topic=orders")


def test_added_partitions_show_in_get_offsets_and_log_dirs(cluster: Cluster) -> None:
    server = ["--bootstrap-server", cluster.bootstrap]
    cluster.create_topic("orders", 1)
    cluster.corelane("produce", "--topic=orders", stdin="one\ntwo\n")
    kafka("topics", *server, "--alter", "--topic=orders", "--partitions=2")
    wait_until("the topic has grown", lambda: len(cluster.partitions("orders")) == 2)

    assert kafka("get-offsets", *server, "--topic=orders").split() == ["orders:0:2", "orders:1:0"]
    brokers = json.loads(kafka("log-dirs", *server, "--describe").splitlines()[-1])["brokers"]
    assert len(brokers) == 3
    for broker in brokers:
        replicas = broker["logDirs"][0]["partitions"]
        has_records = {replica["partition"]: replica["size"] > 0 for replica in replicas}
        assert has_records == {"orders-0": True, "orders-1": False}


def test_configs_sets_describes_and_deletes(shared_cluster: Cluster) -> None:
    def configs(*args: str) -> str:
        return shared_cluster.tool("configs", *args)

    def own_settings() -> dict[str, str]:
        return dict(re.findall(r"(?m)^ +(\S+)=(\S*) sens", configs("--topic=tuned", "--describe")))

    shared_cluster.create_topic("tuned", 1, "max.message.bytes=5000")
    added = "--add-config=retention.ms=3600000,cleanup.policy=[compact,delete]"
    changed = configs("--topic=tuned", "--alter", added, "--delete-config=max.message.bytes")
    assert "Completed updating config for topic tuned" in changed
    expected = {"cleanup.policy": "compact,delete", "retention.ms": "3600000"}
    wait_until("the settings have changed", lambda: own_settings() == expected)

    everything = configs("--topic=tuned", "--describe", "--all")
    assert "synonyms={DYNAMIC_TOPIC_CONFIG:retention.ms=3600000" in everything
    assert re.search(r" max\.message\.bytes=1048588 .*DEFAULT_CONFIG:message\.max", everything)
    assert " node.id=2 " in configs("--broker=2", "--describe", "--all")


def test_the_console_consumer_resumes_what_the_console_producer_wrote(
    shared_cluster: Cluster,
) -> None:
    def read(count: int) -> list[str]:
        flags = ["--topic=console", "--group=readers", "--from-beginning"]
        flags += ["--formatter-property=print.key=true", f"--max-messages={count}"]
        return shared_cluster.tool("console-consumer", *flags).splitlines()

    # The producer creates the topic by asking for it.
    lines = [f"key {number}\tvalue {number}" for number in range(30)]
    flags = ["--topic=console", "--reader-property=parse.key=true"]
    shared_cluster.tool("console-producer", *flags, stdin="\n".join(lines))
    assert read(10) == lines[:10]
    assert read(20) == lines[10:]


def test_consumer_groups_lists_describes_resets_and_deletes(shared_cluster: Cluster) -> None:
    def groups(*args: str) -> str:
        return shared_cluster.tool("consumer-groups", *args)

    def progress() -> list[str]:
        (row,) = table(groups("--describe", "--group=audit"))
        return [row[name] for name in ("CURRENT-OFFSET", "LOG-END-OFFSET", "LAG", "CLIENT-ID")]

    servers = shared_cluster.bootstrap
    group = Group(servers, "audit")
    shared_cluster.create_topic("audited", 1)
    produce("kcat", servers, "audited", numbered("entry", 100))
    with consume("kcat", servers, "audited", "audit") as member:
        wait_until_read(numbered("entry", 100), member)
        assert {"GROUP": "audit", "STATE": "Stable"} in table(groups("--list", "--state"))
        group.wait_until_caught_up("audited", 1)
        assert progress() == ["100", "100", "0", "rdkafka"]
        member.leave()
    group.wait_until_shared()

    reset = ["--reset-offsets", "--group=audit", "--topic=audited", "--shift-by=-30", "--execute"]
    assert [row["NEW-OFFSET"] for row in table(groups(*reset))] == ["70"]
    assert progress() == ["70", "100", "30", "-"]

    deleted = groups("--delete-offsets", "--group=audit", "--topic=audited")
    assert re.search(r"audited +0 +Successful", deleted), deleted
    assert group.committed("audited") == {}
    assert "was successful" in groups("--delete", "--group=audit")
    assert "audit" not in groups("--list").split()


def test_delete_records_moves_the_start_that_get_offsets_shows(
    shared_cluster: Cluster, tmp_path: Path
) -> None:
    def offset_at(time: str) -> str:
        return shared_cluster.tool("get-offsets", "--topic=trimmed", f"--time={time}").strip()

    shared_cluster.create_topic("trimmed", 1)
    for label in ("early", "late"):
        produce("kcat", shared_cluster.bootstrap, "trimmed", numbered(label, 50))
    plan = tmp_path / "plan.json"
    head = {"topic": "trimmed", "partition": 0, "offset": 40}
    plan.write_text(json.dumps({"version": 1, "partitions": [head]}))
    deleted = shared_cluster.tool("delete-records", f"--offset-json-file={plan}")
    assert "partition: trimmed-0\tlow_watermark: 40" in deleted

    times = [int(time) for time in kcat_lines(shared_cluster.bootstrap, "trimmed", "%T")]
    assert len(times) == 60
    assert offset_at("earliest") == "trimmed:0:40"
    assert offset_at("latest") == "trimmed:0:100"
    assert offset_at(str(times[10])) == f"trimmed:0:{40 + times.index(times[10])}"


def test_log_dirs_shows_every_replica_and_its_size(shared_cluster: Cluster) -> None:
    shared_cluster.create_topic("sized", 1)
    produce("kcat", shared_cluster.bootstrap, "sized", ["key:" + "." * 1000] * 100)
    printed = shared_cluster.tool("log-dirs", "--describe", "--topic-list=sized")

    brokers = json.loads(printed.splitlines()[-1])["brokers"]
    assert sorted(broker["broker"] for broker in brokers) == list(NODES)
    for broker in brokers:
        (directory,) = broker["logDirs"]
        assert directory["logDir"] == str(shared_cluster.data_dir(broker["broker"]))
        assert directory["error"] is None
        (replica,) = directory["partitions"]
        assert (replica["partition"], replica["offsetLag"]) == ("sized-0", 0)
        assert 100_000 < replica["size"] < 110_000


def test_leader_election_returns_partitions_to_their_first_replica(
    cluster_with_fixed_leaders: Cluster,
) -> None:
    cluster = cluster_with_fixed_leaders
    cluster.create_topic("orders", 3)
    cluster.stop(1)
    cluster.start()
    cluster.wait_until_whole("orders")
    printed = cluster.tool("leader-election", "--election-type=preferred", "--all-topic-partitions")
    assert "Successfully completed leader election (PREFERRED) for partitions orders-" in printed
    wait_until(
        "every first replica leads",
        lambda: all(p.leader == p.replicas[0] for p in cluster.partitions("orders")),
    )


def test_features_shows_the_level_that_a_new_cluster_reaches(cluster: Cluster) -> None:
    def levels() -> list[str]:
        (line,) = re.findall(r"Feature: corelane\.version.*", cluster.tool("features", "describe"))
        return re.findall(r"(?:SupportedM..Version|FinalizedVersionLevel): (\d+)", line)

    wait_until("the level has risen to the highest", lambda: levels() == ["1", "2", "2"])
