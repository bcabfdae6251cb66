"""Kafka's own load generator, at its default settings, while its leader is killed."""

import hashlib
import os
import re

from cluster import Cluster, wait_until
from groups import offsets
from tools import KAFKA, TIMEOUT_SECONDS, background, kcat_lines

RECORDS = int(os.environ.get("CORELANE_INTEROP_RECORDS", "1000000"))
RECORD_BYTES = 1024


def epoch_at(cluster: Cluster, offset: int) -> str:
    """The epoch of the leader that wrote a record."""
    flags = ["--topic=load", "--partition=0", f"--offset={offset}", "--max-messages=1"]
    flags += ["--property=print.epoch=true", "--property=print.value=false"]
    return cluster.corelane("consume", *flags)


def test_kcat_reads_back_exactly_what_producer_perf_test_wrote(cluster: Cluster) -> None:
    cluster.create_topic("load", 1)
    leader = cluster.partitions("load")[0].leader
    assert leader is not None
    command = [KAFKA, "producer-perf-test", "--bootstrap-server", cluster.bootstrap]
    command += ["--topic", "load", "--throughput", "-1", "--print-metrics"]
    command += ["--num-records", str(RECORDS), "--record-size", str(RECORD_BYTES)]

    report = cluster.directory / "producer-perf-test.out"
    with report.open("wb") as output, background(command, output) as producer:
        wait_until(
            "a fifth of the records are written",
            lambda: offsets(cluster.bootstrap, "load", 1)[0] >= RECORDS // 5,
        )
        cluster.kill(leader)
        assert producer.wait(TIMEOUT_SECONDS) == 0
    printed = report.read_text()
    assert re.search(rf"^{RECORDS} records sent", printed, re.MULTILINE), printed
    assert re.search(r"producer-metrics:record-error-total:.*: 0\.000", printed), printed

    # Each record is a kilobyte of random letters. So if all differ, none was stored twice, and
    # then the count shows that none is missing.
    digests: set[bytes] = set()
    for expected, line in enumerate(kcat_lines(cluster.bootstrap, "load", "%o %s")):
        offset, value = line.split(b" ")
        assert int(offset) == expected
        assert len(value) == RECORD_BYTES and value.isalpha()
        digest = hashlib.sha256(value).digest()
        assert digest not in digests, f"offset {expected} repeats an earlier record"
        digests.add(digest)
    assert len(digests) == RECORDS

    assert epoch_at(cluster, 0) != epoch_at(cluster, RECORDS - 1), "the kill came too late"

    cluster.start()
    cluster.wait_until_whole("load")
