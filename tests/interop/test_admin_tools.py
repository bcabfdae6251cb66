"""Kafka's tools that change and inspect a running cluster."""

import json

from cluster import Cluster, wait_until
from tools import kafka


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
