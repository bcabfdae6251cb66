"""What the brokers spend on a share group that works through a backlog."""

import json
import subprocess

from .bench import Bench, Samples
from .clients import java, printed
from .loads import topic_numbers
from .machine import BenchError
from .results import Report

PARTITIONS = 4
CONSUMERS = 4
RECORD_BYTES = 100
# The tool's limit on its whole run, which is 10 s by default.
PATIENCE_MS = 240_000


def own_tool(bench: Bench, *words: object) -> str:
    return subprocess.run(bench.tool(*words), capture_output=True, text=True, check=True).stdout


def work_through(bench: Bench, topic: str, count: int) -> Report:
    """Java's share consumers at their defaults, in a new group. Its lag shows what they did."""
    group = f"{topic}-{next(topic_numbers)}"
    entity = ("--entity-type=groups", f"--entity-name={group}")
    own_tool(bench, "configs", "--alter", *entity, "--add-config=share.auto.offset.reset=earliest")
    flags = ("--group", group, "--num-records", count, "--threads", CONSUMERS)
    command = java(bench, "share-consumer-perf-test", topic, *flags, "--timeout", PATIENCE_MS)
    before = bench.cpu_seconds()
    printed(command, r"^(\d{4}-.*)$")
    spent = bench.cpu_seconds() - before
    rows = json.loads(own_tool(bench, "groups", "--describe", "--json", f"--group={group}"))
    finished = sum(row["log_end_offset"] - row["lag"] for row in rows)
    if finished < 0.99 * count:
        raise BenchError(f"the share group finished only {finished} of {count} records")
    return {"void": [], "records_per_cpu_second": finished / spent}


def trial(bench: Bench) -> Samples:
    topic = bench.topic(f"share-{next(topic_numbers)}")
    count = bench.plan.megabytes * 250_000 // RECORD_BYTES
    bench.cluster.create(topic, [[1]] * PARTITIONS, {})
    flags = ("--num-records", count, "--throughput", -1, "--record-size", RECORD_BYTES)
    printed(java(bench, "producer-perf-test", topic, *flags), rf"^({count}) records sent")

    def one_round() -> Report:
        bench.settle()
        return bench.watching_compiler(lambda: work_through(bench, topic, count))

    bench.rewarm(one_round)
    yield "share", one_round()
