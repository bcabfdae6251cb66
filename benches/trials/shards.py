"""What it costs to cross between shards, and what busy polling buys."""

import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from comparison.cluster import Cluster
from comparison.machine import BenchError, Layout, await_quiet_disk
from comparison.results import P50, P99, value

from .rig import Rig, Sample, microseconds_per_request, printed_metrics

OWN, OTHER = "The partition is on the connection's shard", "It is on the other shard"
ONE_STREAM = ("--topic", "one", "--producers", "1", "--partitions", "1")
LOADS = [
    ("CPU µs per request, 256 in flight", "--in-flight=256"),
    ("µs to the ack, 1 in flight", "--in-flight=1"),
]
COST_TARGET = 1.2
IDLE_CLIENTS = 12
API_VERSIONS = bytes.fromhex("0000000a 0012 0000 00000000 0000")
SPINS_US = (0, 1000)


def by_shard(node: Cluster, metric: str) -> list[int]:
    """A metric's value on each of the node's two shards."""
    pattern = rf'^{metric}\{{shard="(\d)"\}} (\d+)\n'
    return [int(count) for _, count in sorted(printed_metrics(node, pattern, lambda it: it == 2))]


def crossings(node: Cluster) -> int:
    """The calls between its two shards so far."""
    return sum(by_shard(node, "corelane_cross_shard_calls_total"))


def crowd_first_shard(node: Cluster, stack: ExitStack) -> None:
    """Keeps idle clients on the shard of the first partition, so that no connection moves there."""
    while (count := by_shard(node, "corelane_connections")[0]) < IDLE_CLIENTS:
        client = stack.enter_context(socket.create_connection(("127.0.0.1", node.port(1))))
        client.sendall(API_VERSIONS)
        client.recv(4096)
        if by_shard(node, "corelane_connections")[0] <= count:
            client.close()


def crossing(rig: Rig) -> Iterator[Sample]:
    """Connections are dealt in turn, so the node's own count tells which way a run went."""
    with rig.cluster(replace(Layout.of(3), nodes=1)) as node, ExitStack() as stack:
        crowd_first_shard(node, stack)
        for title, flag in LOADS:
            seen: Counter[str] = Counter()
            case = ""
            while min(seen[OWN], seen[OTHER]) < rig.runs:
                if seen.total() > 4 * rig.runs:
                    raise BenchError("the generator's connection always lands on the same shard")
                before, last = crossings(node), case
                report = rig.load(node, "tiny", *ONE_STREAM, flag, warmup=1)
                requests = value(report, "requests_per_second") * rig.duration
                case = OTHER if crossings(node) - before > requests / 2 else OWN
                seen[case] += 1
                is_cost = title.startswith("CPU")
                latency = value(report, "ack_latency.ms.p50") * 1e3
                if is_cost:
                    yield Sample(case, title, microseconds_per_request(report), OWN, COST_TARGET)
                else:
                    yield Sample(case, title, latency, OWN)
                if case == last:
                    socket.create_connection(("127.0.0.1", node.port(1))).close()


def spin(rig: Rig) -> Iterator[Sample]:
    cases = [f"`paced` on one node, `shard.spin.us={micros}`" for micros in SPINS_US]
    for _ in range(rig.runs):
        for case, micros in zip(cases, SPINS_US, strict=True):
            await_quiet_disk(rig.scratch)
            with rig.cluster(Layout.of(1), {"shard.spin.us": str(micros)}) as node:
                report = rig.load(node, "paced", warmup=6)
            for wanted in (P50, P99):
                yield Sample(case, wanted.title, value(report, wanted.path), cases[0])
            yield Sample(case, "cores", value(report, "usage.brokers.cores"), cases[0])
