"""A single broker of Apache Kafka, to compare with or to migrate from."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster import address_of, reserve_port, wait_until
from tools import KAFKA, background


@contextmanager
def running_kafka(directory: Path, more_settings: str = "") -> Iterator[str]:
    """Gives the broker's address."""
    with reserve_port() as client, reserve_port() as controller:
        settings = directory / "server.properties"
        settings.write_text(
            "node.id=1\n"
            "process.roles=broker,controller\n"
            f"listeners=PLAINTEXT://{address_of(client)},CONTROLLER://{address_of(controller)}\n"
            "controller.listener.names=CONTROLLER\n"
            f"controller.quorum.voters=1@{address_of(controller)}\n"
            f"log.dirs={directory / 'data'}\n"
            "offsets.topic.replication.factor=1\n"
            "offsets.topic.num.partitions=1\n"
            f"{more_settings}"
        )
        # The launcher gives a broker Kafka's own collector, so it cannot have the serial one.
        small = ["env", "KAFKA_HEAP_OPTS=-Xmx400M -XX:TieredStopAtLevel=1"]
        with background([*small, KAFKA, "server", str(settings)], sys.stderr.fileno()) as broker:

            def listens() -> bool:
                assert broker.poll() is None, "Kafka ended while starting"
                with socket.socket() as probe:
                    return probe.connect_ex(client.getsockname()) == 0

            wait_until("Kafka listens", listens)
            yield address_of(client)
