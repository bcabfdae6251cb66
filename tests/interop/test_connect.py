"""A source connector on a distributed worker of Kafka Connect, with exactly-once delivery."""

import json
import sys
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

from clients import numbered, stop
from cluster import NODES, Cluster, address_of, reserve_port, wait_until
from tools import QUICK_KAFKA, background, kcat_lines

WORKER = """
group.id=connect
exactly.once.source.support=enabled
key.converter=org.apache.kafka.connect.storage.StringConverter
value.converter=org.apache.kafka.connect.storage.StringConverter
config.storage.topic=connect-configs
offset.storage.topic=connect-offsets
offset.storage.partitions=3
status.storage.topic=connect-status
plugin.discovery=service_load
"""


def put(url: str, body: dict[str, str]) -> bool:
    headers = {"Content-Type": "application/json"}
    request = Request(url, json.dumps(body).encode(), headers, method="PUT")
    try:
        build_opener(ProxyHandler({})).open(request).close()
    except (URLError, ConnectionError) as error:
        print(error)
        return False
    return True


def test_a_source_writes_each_line_once_although_every_broker_dies(cluster: Cluster) -> None:
    cluster.create_topic("lines", 1)
    source, settings = cluster.directory / "lines.txt", cluster.directory / "connect.properties"
    lines: list[str] = []

    def append(label: str) -> None:
        lines.extend(numbered(label, 1000))
        with source.open("a") as file:
            file.writelines(f"{line}\n" for line in lines[-1000:])

    def written() -> list[str]:
        assert worker.poll() is None, "the worker has ended"
        return [line.decode() for line in kcat_lines(cluster.bootstrap, "lines")]

    def wait_until_written(count: int) -> None:
        wait_until(f"{count} lines are written", lambda: len(written()) >= count)

    connector = {
        "connector.class": "FileStreamSource",
        "exactly.once.support": "required",
        "file": str(source),
        "topic": "lines",
        # Each batch is a transaction.
        "batch.size": "10",
    }
    append("first")
    with reserve_port() as port:
        url = f"http://{address_of(port)}"
        settings.write_text(f"bootstrap.servers={cluster.bootstrap}\nlisteners={url}{WORKER}")
        with background([*QUICK_KAFKA, "connect", str(settings)], sys.stderr.fileno()) as worker:
            config = f"{url}/connectors/lines/config"
            wait_until("the worker takes the connector", lambda: put(config, connector))
            for node in NODES:
                append(f"before-{node}")
                wait_until_written(len(lines) - 999)
                cluster.kill(node)
                append(f"after-{node}")
                wait_until_written(len(lines) - 999)
                cluster.start()
                cluster.wait_until_whole("lines", "__transaction_state", "connect-offsets")
            # The new task fences the old one, and goes on from the offset that it committed.
            assert put(config, connector | {"batch.size": "1000"})
            append("last")
            wait_until("the last line is written", lambda: written()[-1] == lines[-1])
            assert written() == lines
            assert any("connect-lines" in str(it) for it in cluster.transactions("list"))
            stop(worker)
