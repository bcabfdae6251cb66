"""The trials that stock clients drive, so that no result rests on our generator alone."""

import json
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from .bench import LINE_BYTES, Bench, Samples
from .generator import LAUNCHER
from .loads import fill_journals, topic_numbers
from .machine import BenchError, giving_way
from .results import Report

# Each record is a batch of its own, as when many applications share a cluster.
UNBATCHED = ("--command-property", "acks=all", "linger.ms=0", "batch.size=0")
RANDOM_KEYS = ("--key-distribution", "random", "--record-key-range", "1000000")
# The client is a JVM too.
CLIENT_WARMUP_FACTOR = 3
ROUND_TRIPS_PER_SECOND = 1000
STREAMS_LATENCY = Path(__file__).with_name("StreamsLatency.java")
STREAMS_PARTITIONS = 4


def java(bench: Bench, tool: str, topic: str, *flags: object) -> list[str]:
    target = ("--bootstrap-server", bench.cluster.servers, "--topic", topic)
    return bench.on_generator_cores(LAUNCHER, tool, *target, *flags)


def printed(command: list[str], pattern: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    found = re.search(pattern, done.stdout, re.MULTILINE)
    if not found or "WARNING: Exiting" in done.stdout:
        raise BenchError(f"Kafka's tool failed: {done.stdout[-300:]} {done.stderr[-500:]}")
    return found[1]


def printed_figure(command: list[str], pattern: str) -> float:
    return float(printed(command, pattern))


def java_latency(row: str, *topic_flags: str) -> Callable[[Bench], Samples]:
    """The tool gives its percentiles in whole milliseconds, so only its mean is of use."""

    def trial(bench: Bench) -> Samples:
        fill_journals(bench)
        trips = ("--num-records", ROUND_TRIPS_PER_SECOND * bench.plan.duration)
        flags = (*trips, "--producer-acks", "all", "--record-size", 1024)
        command = java(bench, "e2e-latency", bench.create(row, 1, *topic_flags), *flags)
        bench.settle(is_latency=True)
        with giving_way(bench.idle_pids):
            mean = printed_figure(command, r"Avg latency: ([\d.]+) ms")
        yield row, {"void": [], "mean_ms": mean}

    return trial


def streams_latency(bench: Bench) -> Samples:
    fill_journals(bench)
    topics = [bench.topic(f"streams-{next(topic_numbers)}") for _ in range(2)]
    nodes = bench.cluster.nodes
    replicas = [
        [*nodes, *nodes][at % len(nodes) :][: len(nodes)] for at in range(STREAMS_PARTITIONS)
    ]
    for topic in topics:
        bench.cluster.create(topic, replicas, {})
    seconds = (CLIENT_WARMUP_FACTOR * bench.plan.warmup, bench.plan.duration)
    words = (bench.cluster.servers, *topics, bench.scratch / "streams", *seconds)
    bench.settle(is_latency=True)
    with giving_way(bench.idle_pids):
        line = printed(bench.on_generator_cores(LAUNCHER, STREAMS_LATENCY, *words), r"^(\{.*\})$")
    yield "streams", {"void": [], "end_to_end_latency": {"ms": json.loads(line)}}


def java_producer(row: str, partitions: int, size: int, *flags: str) -> Callable[[Bench], Samples]:
    """The tool stops after a count and not a time, so its progress lines are read instead."""

    def trial(bench: Bench) -> Samples:
        endless = ("--num-records", 10**9, "--throughput", -1, "--reporting-interval", 1000)
        topic = bench.create(row, partitions)
        command = java(bench, "producer-perf-test", topic, *endless, "--record-size", size, *flags)
        bench.settle()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as tool:
            try:
                report = read_progress(bench, tool, size)
            finally:
                tool.kill()
        yield row, report

    return trial


def read_progress(bench: Bench, tool: subprocess.Popen[str], size: int) -> Report:
    records, seconds, cpu_before = 0, 0.0, bench.cpu_seconds()
    measured_from = time.monotonic() + CLIENT_WARMUP_FACTOR * bench.plan.warmup
    for line in tool.stdout or []:
        if "Exception" in line:
            raise BenchError(f"producer-perf-test failed: {line}")
        progress = re.match(r"(\d+) records sent, ([\d.]+) records/sec", line)
        if progress and time.monotonic() > measured_from:
            records += int(progress[1])
            seconds += int(progress[1]) / float(progress[2])
        elif progress:
            cpu_before = bench.cpu_seconds()
        if seconds >= bench.plan.duration:
            report = moved(records * size, seconds, bench.cpu_seconds() - cpu_before)
            return report | {"records_per_second": records / seconds}
    raise BenchError("producer-perf-test ended early")


def moved(size: float, seconds: float, cpu_seconds: float) -> Report:
    usage = {"brokers": {"cpu_seconds_per_gb": cpu_seconds * 1e9 / size}}
    return {"void": [], "mb_per_second": size / 1e6 / seconds, "usage": usage}


def tools(bench: Bench) -> Samples:
    """kcat and `corelane produce` each send a file, and three consumers then read both copies."""
    topic, count = bench.topic(f"tools-{next(topic_numbers)}"), bench.lines()[1]
    bench.cluster.create(topic, [[1]] * 16, {})
    kcat = bench.on_generator_cores("kcat", "-b", bench.cluster.servers, "-t", topic, "-q")
    consume = ("consume", "--topic", topic, "--from-beginning", "--max-messages", 2 * count)
    for row, command, lines in [
        ("kcat-produce", [*kcat, "-P"], count),
        ("own-produce", bench.tool("produce", "--topic", topic), count),
        ("kcat-consume", [*kcat, "-C", "-o", "beginning", "-c", str(2 * count)], 2 * count),
        ("own-consume", bench.tool(*consume), 2 * count),
    ]:
        bench.settle()
        before, seconds = bench.cpu_seconds(), bench.seconds_of(command)
        yield row, moved(lines * LINE_BYTES, seconds, bench.cpu_seconds() - before)
    # Its last figure is the records a second after it has joined its group.
    command = java(bench, "consumer-perf-test", topic, "--num-records", 2 * count)
    rate = printed_figure(command, r"^\d{4}-.*, ([\d.]+)$")
    yield "java-consume", {"void": [], "mb_per_second": rate * LINE_BYTES / 1e6}
