"""Loads made by Kafka's own tools, so that no result rests on our generator alone."""

import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .cluster import Corelane
from .machine import cpu_seconds
from .results import JAVA_KEYED, JAVA_LATENCY, JAVA_TINY, Report
from .systems import LAUNCHER, Generator

PARTITIONS = {JAVA_TINY: 64, JAVA_KEYED: 1000, JAVA_LATENCY: 1}
# Each record is a batch of its own, as when many applications share a cluster.
UNBATCHED = ["--command-property", "acks=all", "linger.ms=0", "batch.size=0"]
PRODUCER_FLAGS = {
    JAVA_TINY: ["--record-size", "100"],
    JAVA_KEYED: [
        *("--record-size", "1024"),
        *("--key-distribution", "random", "--record-key-range", "1000000"),
    ],
}
# The client is a JVM too.
CLIENT_WARMUP_SECONDS = 10
ROUND_TRIPS = 10_000
PATIENCE_SECONDS = 300

# Their addresses and their processes.
Brokers = tuple[str, list[int]]


@contextmanager
def corelane_servers(generator: Generator, first_port: int) -> Iterator[Brokers]:
    directory = generator.scratch / "corelane"
    cluster = Corelane(directory, first_port, generator.layout, generator.binary)
    cluster.has_one_shard_each = True
    with cluster.running():
        yield cluster.servers, cluster.pids


def run(generator: Generator, brokers: Brokers, load: str, duration: int) -> Report:
    servers, pids = brokers
    # The generator's own topic of that kind, so that Kafka is left with no more partitions.
    target = ["--bootstrap-server", servers, "--topic", load.removeprefix("java-") + "-kafka"]
    # A moment of the generator creates the topic, and returns when every replica works.
    flags = [*generator.timing("tiny", 0, 1), "--producers", "1", "--no-verify"]
    flags += [*target, "--partitions", str(PARTITIONS[load])]
    if faults := generator.run(flags)["void"]:
        return {"void": faults}
    launch = ["taskset", "-c", generator.layout.generator_cores, str(LAUNCHER)]
    if load == JAVA_LATENCY:
        return round_trips([*launch, "e2e-latency", *target])
    return produce([*launch, "producer-perf-test", *target, *PRODUCER_FLAGS[load]], pids, duration)


def round_trips(command: list[str]) -> Report:
    """The tool gives its percentiles in whole milliseconds, so only its mean is of use."""
    flags = ["--num-records", str(ROUND_TRIPS), "--producer-acks", "all", "--record-size", "1024"]
    limited = ["timeout", str(PATIENCE_SECONDS), *command, *flags]
    done = subprocess.run(limited, capture_output=True, text=True, check=False)
    if mean := re.search(r"Avg latency: ([\d.]+) ms", done.stdout):
        return {"void": [], "mean_ms": float(mean[1])}
    return {"void": [f"e2e-latency failed: {done.stderr[-500:]}"]}


def produce(command: list[str], pids: list[int], duration: int) -> Report:
    """The tool stops after a count and not a time, so its progress lines are read instead."""
    flags = ["--num-records", str(10**9), "--throughput", "-1", "--reporting-interval", "1000"]
    records, seconds, cpu_before = 0, 0.0, sum(map(cpu_seconds, pids))
    with subprocess.Popen(
        [*command, *flags, *UNBATCHED], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as tool:
        try:
            measured_from = time.monotonic() + CLIENT_WARMUP_SECONDS
            for line in tool.stdout or []:
                if "Exception" in line:
                    return {"void": [f"producer-perf-test failed: {line}"]}
                progress = re.match(r"(\d+) records sent, ([\d.]+) records/sec", line)
                if progress and time.monotonic() > measured_from:
                    records += int(progress[1])
                    seconds += int(progress[1]) / float(progress[2])
                elif progress:
                    cpu_before = sum(map(cpu_seconds, pids))
                if seconds >= duration:
                    cost = (sum(map(cpu_seconds, pids)) - cpu_before) * 1e6 / records
                    rate = records / seconds
                    return {"void": [], "records_per_second": rate, "cpu_us_per_record": cost}
        finally:
            tool.kill()
    return {"void": ["producer-perf-test ended early"]}
