"""What the same work costs at ten times the partitions, connections and log."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from comparison.cluster import NODES, Cluster
from comparison.machine import BenchError, Layout, cpu_seconds
from comparison.results import value
from outages.faults import REPLICATED, spread

from .rig import Rig, Sample, microseconds_per_request, printed_metrics

COST = "CPU µs per request"
# By then a node has its memory and every partition's directory.
WARMUP_SECONDS = 8
LOG_GIGABYTES = (1, 10)
IDLE_PARTITIONS = (1000, 10_000)
# After this, a new topic's checkpoint is behind the nodes.
IDLE_SETTLE_SECONDS = 35


@dataclass(frozen=True)
class Size:
    title: str
    flags: tuple[str, ...] = ()
    # Each holds a few records.
    idle_partitions: int = 0
    target: float | None = None


# The first size of each workload is the base.
SIZES = {
    "tiny": [
        Size(""),
        Size(", 640 partitions", ("--partitions=640",)),
        Size(", 640 connections", ("--producers=640",)),
    ],
    "keyed": [
        Size(""),
        Size(", 10,000 partitions", ("--partitions=10000",), target=1.3),
    ],
    "stream": [
        Size(" beside 1,000 idle partitions", idle_partitions=1000),
        Size(" beside 10,000 idle partitions", idle_partitions=10_000),
    ],
}


def longest_steps(node: Cluster) -> dict[str, float]:
    """Milliseconds by kind of task, on a node with one shard."""
    pattern = r'^corelane_shard_longest_step_seconds\{.*task="(\w+)".*\} (\S+)\n'
    return {task: float(it) * 1e3 for task, it in printed_metrics(node, pattern, bool)}


def cost_at(rig: Rig, workload: str, size: Size) -> tuple[float, dict[str, float]]:
    with rig.cluster(Layout.of(1)) as node:
        if idle_count := size.idle_partitions:
            topic = ("--topic=idle", f"--partitions={idle_count}")
            if not value(rig.load(node, "keyed", *topic, warmup=0, duration=3), "mb_per_second"):
                raise BenchError("the idle partitions took no records")
        report = rig.load(node, workload, *size.flags, warmup=WARMUP_SECONDS)
        return microseconds_per_request(report), longest_steps(node)


def costs(rig: Rig, workload: str) -> Iterator[Sample]:
    cases = {f"`{workload}`{size.title}": size for size in SIZES[workload]}
    base = next(iter(cases))
    for _ in range(rig.runs):
        for case, size in cases.items():
            cost, steps = cost_at(rig, workload, size)
            yield Sample(case, COST, cost, base, size.target)
            yield Sample(case, "longest change of metadata, ms", steps.pop("mail"))
            yield Sample(case, "longest other step, ms", max(steps.values()))


def wide(rig: Rig) -> Iterator[Sample]:
    return costs(rig, "keyed")


def busy(rig: Rig) -> Iterator[Sample]:
    yield from costs(rig, "tiny")
    yield from costs(rig, "stream")


def long_log(rig: Rig) -> Iterator[Sample]:
    """Retention holds the log at each size. A fixed rate keeps the work the same."""
    with rig.cluster(Layout.of(1), {"log.retention.check.interval.ms": "1000"}) as node:
        node.create("log", [[1]] * 16, {"segment.bytes": str(16 << 20)})
        cases = [f"`stream` at 4,000/s, {gigabytes} GB stored" for gigabytes in LOG_GIGABYTES]
        for case, gigabytes in zip(cases, LOG_GIGABYTES, strict=True):
            rig.configure(node, "log", f"retention.bytes={gigabytes * 10**9 // 16}")
            while node.stored_bytes(1) < gigabytes * 1e9:
                report = rig.load(node, "bulk", "--topic", "log", warmup=0, duration=2)
                if not report.get("mb_per_second"):
                    raise BenchError(f"the log takes no load: {report['stderr']}")
            for _ in range(rig.runs):
                report = rig.load(node, "stream", "--topic", "log", "--rate", "4000")
                yield Sample(case, COST, microseconds_per_request(report), cases[0])


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


def idle(rig: Rig) -> Iterator[Sample]:
    cases = [f"Three idle nodes, {count:,} partitions" for count in IDLE_PARTITIONS]
    for case, count in zip(cases, IDLE_PARTITIONS, strict=True):
        with rig.cluster(Layout.of(3)) as cluster:
            cluster.create("idle", spread(count, NODES), REPLICATED)
            time.sleep(IDLE_SETTLE_SECONDS)
            for _ in range(rig.runs):
                cpu, sent = sum(map(cpu_seconds, cluster.pids)), loopback_bytes()
                time.sleep(rig.duration)
                cpu, sent = sum(map(cpu_seconds, cluster.pids)) - cpu, loopback_bytes() - sent
                yield Sample(case, "% of a core", 100 * cpu / rig.duration, cases[0])
                yield Sample(case, "KB/s between them", sent / 1e3 / rig.duration, cases[0])
