"""`corelane top` in a terminal and with a real client, and log levels with Kafka's tool."""

import json
import os
import pty
import select
import termios

from confluent_kafka import Producer, libversion

from cluster import Cluster, wait_until
from tools import background

HOME = b"\x1b[H"


def test_top_refreshes_within_its_terminal_and_names_the_software(shared_cluster: Cluster) -> None:
    shared_cluster.create_topic("orders", 3)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    printed = bytearray()

    def last_frame() -> str:
        while select.select([screen], [], [], 0)[0]:
            printed.extend(os.read(screen, 1 << 16))
        # The one after it may be incomplete.
        return b"".join(printed.split(HOME)[-2:-1]).decode()

    command = [str(shared_cluster.binary), "top", "--interval=1"]
    with background([*command, f"--bootstrap-server={shared_cluster.bootstrap}"], terminal):
        wait_until("it shows the cluster", lambda: "Brokers 1,2,3:" in last_frame())
        producer = Producer({"bootstrap.servers": shared_cluster.bootstrap, "client.id": "billing"})
        producer.produce("orders", b"x" * 500_000)
        producer.flush()
        wait_until("it shows the producer", lambda: "billing" in last_frame())
    lines = last_frame().replace("\x1b[K", "").splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) < 80
    os.close(screen)
    os.close(terminal)

    listed = json.loads(shared_cluster.corelane("top", "connections", "--match=billing", "--json"))
    assert libversion()[0] in listed["connections"][0]["software"]


def test_kafka_configs_changes_one_brokers_log_level(shared_cluster: Cluster) -> None:
    loggers = ["--entity-type=broker-loggers", "--entity-name=2"]
    shared_cluster.tool("configs", *loggers, "--alter", "--add-config=root=WARN")
    described = shared_cluster.tool("configs", *loggers, "--describe")
    assert "  root=WARN " in described
    ours = shared_cluster.corelane("configs", *loggers, "--describe")
    assert sorted(described.splitlines()) == sorted(ours.splitlines())
    assert "  root=INFO " in shared_cluster.corelane("configs", "--broker-logger=1", "--describe")
