"""The migration from Kafka in docs/migration.md, with the settings that are printed there."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from apache_kafka import running_kafka
from clients import consume, numbered, produce, stop, wait_until_read
from cluster import Cluster, wait_until
from groups import Group, offsets
from tools import QUICK_KAFKA, background, kafka, kcat_lines, run

GUIDE = Path(__file__).resolve().parents[2] / "docs" / "migration.md"
PARTITIONS = 3
DELETED = 10


@pytest.fixture
def apache_kafka(tmp_path: Path) -> Iterator[str]:
    """The address of a single Kafka broker."""
    with running_kafka(tmp_path, "group.initial.rebalance.delay.ms=0\n") as address:
        yield address


def documented_settings(source: str, target: str) -> str:
    (settings,) = re.findall(r"```properties\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    for alias, address in (("kafka", source), ("corelane", target)):
        settings, count = re.subn(
            rf"(?m)^({alias}\.bootstrap\.servers=).*", rf"\g<1>{address}", settings
        )
        assert count == 1
    return str(settings)


def contents(bootstrap: str) -> list[list[bytes]]:
    """Each partition's records in order, with their timestamps and headers."""
    records = list(kcat_lines(bootstrap, "orders", "%p %T %h %k %s"))
    return [[r for r in records if r.startswith(b"%d " % index)] for index in range(PARTITIONS)]


def test_mirror_maker_moves_a_topic_and_its_group(apache_kafka: str, cluster: Cluster) -> None:
    servers = f"--bootstrap-server={apache_kafka}"
    shape = [f"--partitions={PARTITIONS}", "--config=retention.ms=123456789"]
    run([str(cluster.binary), "topics", servers, "--create", "--topic=orders", *shape])
    billed = numbered("billed")
    produce("kcat", apache_kafka, "orders", billed)
    with consume("kcat", apache_kafka, "orders", "billing") as member:
        wait_until_read(billed, member)
        member.leave()

    # The copy starts at offset 0, so the group's offsets are right only if they are translated.
    heads = [{"topic": "orders", "partition": p, "offset": DELETED} for p in range(PARTITIONS)]
    plan = cluster.directory / "delete.json"
    plan.write_text(json.dumps({"version": 1, "partitions": heads}))
    kafka("delete-records", servers, f"--offset-json-file={plan}")
    committed = Group(apache_kafka, "billing").committed("orders")
    assert committed == offsets(apache_kafka, "orders", PARTITIONS)
    translated = {partition: offset - DELETED for partition, offset in committed.items()}

    settings = cluster.directory / "mm2.properties"
    settings.write_text(documented_settings(apache_kafka, cluster.bootstrap))
    group = Group(cluster.bootstrap, "billing")
    command = [*QUICK_KAFKA, "mirror-maker", str(settings)]
    with background(command, sys.stderr.fileno()) as mirror_maker:
        wait_until("the group's offsets arrive", lambda: group.committed("orders") == translated)
        unbilled = numbered("unbilled")
        with_header = ["kcat", "-P", "-b", apache_kafka, "-torders", "-K:", "-H", "origin=shop"]
        run(with_header, "\n".join(unbilled) + "\n")
        original = contents(apache_kafka)
        wait_until("the copy is whole", lambda: contents(cluster.bootstrap) == original)
        stop(mirror_maker)
    assert "mm2" not in run([str(cluster.binary), "topics", servers, "--list"])
    assert "retention.ms=123456789" in cluster.corelane("topics", "--describe", "--topic=orders")

    with consume("java", cluster.bootstrap, "orders", "billing") as member:
        wait_until_read(unbilled, member)
        assert sorted(member.lines()) == sorted(unbilled)
