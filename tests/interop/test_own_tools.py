"""Corelane's commands against Apache Kafka."""

import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from apache_kafka import running_kafka
from clients import consume, numbered, produce, wait_until_read
from cluster import wait_until
from tools import kafka, run

SETTINGS = (
    "share.coordinator.state.topic.replication.factor=1\n"
    "share.coordinator.state.topic.min.isr=1\n"
    "share.coordinator.state.topic.num.partitions=1\n"
)
ORDERS = numbered("order")


@dataclass
class Kafka:
    binary: Path
    address: str

    def command(self, line: str) -> list[str]:
        return [str(self.binary), *line.split(), f"--bootstrap-server={self.address}"]

    def groups(self, flags: str) -> Any:
        return json.loads(run(self.command(f"groups --json {flags}")))

    def refusal(self, flags: str) -> str:
        command = self.command(f"groups {flags}")
        done = subprocess.run(command, capture_output=True, check=False, text=True)
        assert done.returncode == 1, done.stdout
        return done.stderr

    def rows_of_its_own_tool(self, flags: str) -> list[list[str]]:
        printed = kafka("consumer-groups", f"--bootstrap-server={self.address}", *flags.split())
        return table(printed)


def table(printed: str) -> list[list[str]]:
    return sorted(line.split() for line in printed.splitlines() if line)


@pytest.fixture(scope="module")
def broker(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Kafka]:
    with running_kafka(tmp_path_factory.mktemp("kafka"), SETTINGS) as address:
        broker = Kafka(binary, address)
        run(broker.command("topics --create --topic orders --partitions 2"))
        produce("kcat", address, "orders", ORDERS)
        yield broker


def test_groups_handles_the_consumer_protocol(broker: Kafka) -> None:
    describe, reset = "--describe --group new", "--reset-offsets --group new --all-topics"
    protocol = "group.protocol=consumer"
    with consume("confluent-kafka", broker.address, "orders", "new", protocol) as member:
        wait_until_read(ORDERS, member)
        wait_until(
            "it has committed", lambda: [row["lag"] for row in broker.groups(describe)] == [0, 0]
        )
        ours = table(run(broker.command(f"groups {describe}")))
        assert ours == broker.rows_of_its_own_tool(describe)
        (state,) = broker.groups(f"{describe} --state")
        assert (state["state"], state["assignment_strategy"]) == ("Stable", "uniform")
        (reader,) = broker.groups(f"{describe} --members --verbose")
        assert reader["assignment"] == {"orders": [0, 1]}
        assert "is Stable: stop its consumers" in broker.refusal(f"{reset} --to-earliest")
        assert "it has members" in broker.refusal("--delete --group new")
        assert broker.groups("--list --sort lag")[0]["lag"] == 0
        member.leave()

    broker.groups(f"{reset} --to-earliest --execute")
    own = f"consume --topic orders --group new --consumer-property {protocol}"
    assert len(run(broker.command(f"{own} --max-messages {len(ORDERS)}")).splitlines()) == len(
        ORDERS
    )
    assert [row["lag"] for row in broker.groups(describe)] == [0, 0]

    broker.groups(f"{reset} --to-offset 5 --execute")
    broker.groups("--delete-offsets --group new --topic orders:1")
    assert [(row["partition"], row["current_offset"]) for row in broker.groups(describe)] == [
        (0, 5)
    ]
    assert broker.groups("--list --type consumer") == [
        {"group": "new", "type": "consumer", "state": "Empty"}
    ]
    broker.groups("--delete --group new")
    assert "does not exist" in broker.refusal(describe)


def test_groups_and_consume_handle_a_share_group(broker: Kafka) -> None:
    def lag() -> int:
        return int(broker.groups("--list --type share --sort lag")[0]["lag"])

    broker.groups("--reset-offsets --group old --topic orders --to-earliest --execute")
    entity = "--entity-type groups --entity-name queue"
    run(broker.command(f"configs --alter {entity} --add-config share.auto.offset.reset=earliest"))
    own = "consume --share --topic orders --group queue --max-messages"
    first, rest = (run(broker.command(f"{own} {count}")).splitlines() for count in (7, 193))
    assert len(set(first + rest)) == len(ORDERS) and lag() == 0

    listed = table(run(broker.command("groups --list")))
    assert listed == broker.rows_of_its_own_tool("--list")
    assert ["old"] in listed and ["queue"] not in listed
    assert "queue" not in {row["group"] for row in broker.groups("--describe --all-groups")}

    broker.groups("--reset-offsets --group queue --topic orders --to-offset 5 --execute")
    assert [row["current_offset"] for row in broker.groups("--describe --group queue")] == [5, 5]
    assert lag() == len(ORDERS) - 10
    assert "by topic" in broker.refusal("--delete-offsets --group queue --topic orders:0")
    broker.groups("--delete-offsets --group queue --topic orders")
    assert broker.groups("--describe --group queue") == []
    broker.groups("--delete --group queue")


def test_top_says_that_it_needs_corelane(broker: Kafka) -> None:
    done = subprocess.run(broker.command("top"), capture_output=True, check=False, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "it is not Corelane" in done.stderr
