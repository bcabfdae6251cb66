"""The trials that `corelane bench` drives."""

import itertools
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from .bench import UNPACED, Bench, Samples
from .capped_disk import capped_disk
from .machine import BenchError, evict, memory_bytes, say
from .results import KAFKA, REQUESTS, THROUGHPUT, WRITTEN, figure, select, value, values

# By then a new node has made every partition's directory.
KEYED_WARMUP_FACTOR = 3
SHARE_OF_KAFKAS_RATE = 0.4
WIDE = ("--partitions=1000", "--records-per-batch=1", "--partitions-per-request=32")
CAPPED = ("stream", "capped", "--no-verify")
CAP_BYTES_PER_SECOND = 100_000_000
FILL_SECONDS_MAX = 90
FILL_ROUND_SECONDS = 3
FILL_GROWTH_MAX = 1.02

topic_numbers = itertools.count()


def load(row: str, workload: str, *flags: str) -> Callable[[Bench], Samples]:
    def trial(bench: Bench) -> Samples:
        warmup = bench.plan.warmup * (KEYED_WARMUP_FACTOR if workload == "keyed" else 1)
        report = bench.load(workload, row, *flags, warmup=warmup)
        written = figure(report, "usage.brokers.disk_mb_per_second")
        if written and (stored := report["mb_per_second"] * report["replication_factor"]):
            report[WRITTEN.path] = written / stored
        yield row, report

    return trial


def fill_journals(bench: Bench) -> None:
    """A new node zeroes its first journal files while it serves, and recycles them from then on."""
    if not bench.system.is_kafka and bench.plan.warmup:
        bench.generate("paced", "paced", *UNPACED, duration=2 * bench.plan.warmup)


def paced(bench: Bench) -> Samples:
    fill_journals(bench)
    yield "paced", bench.load("paced", "paced", is_latency=True)


def paced_stream(bench: Bench) -> Samples:
    top = values(select(bench.runs, "stream", len(bench.cluster.nodes), KAFKA.name), REQUESTS)
    if not top:
        raise BenchError("Kafka's top rate is not known: run the trial `stream` too")
    rate = round(median(top) * SHARE_OF_KAFKAS_RATE)
    yield "paced-stream", bench.load("stream", "stream", f"--rate={rate}", is_latency=True)


def lookups(bench: Bench) -> Samples:
    topic = f"lookups-{next(topic_numbers)}"
    backlog = f"--backlog={max(bench.plan.megabytes // 8, 1)}"
    value(bench.generate("lookups", topic, backlog), REQUESTS.path)
    yield "lookups", bench.load("lookups", topic, "--no-write")


def forget_everything(bench: Bench, topic: str) -> None:
    """Corelane also keeps records in its own memory, so it is restarted."""
    cluster = bench.cluster
    if not bench.system.is_kafka:
        cluster.end(1, signal.SIGTERM)
        cluster.spawn(1)
        cluster.wait_whole(bench.topic(topic))
    bench.settle()
    evict(cluster.data(1))


def replay(row: str, share: float, *flags: str) -> Callable[[Bench], Samples]:
    """A backlog is written anew for each read that is to be its first."""

    def trial(bench: Bench) -> Samples:
        write = (f"--backlog={max(round(bench.plan.megabytes * share), 1)}", *flags, "--no-verify")
        one, four = (f"{row}-{next(topic_numbers)}" for _ in range(2))
        bench.settle()
        yield row, bench.generate("replay", one, *write)
        bench.settle()
        yield f"{row}-again", bench.generate("replay", one, "--no-write")
        forget_everything(bench, one)
        yield f"{row}-cold", bench.generate("replay", one, "--no-write", "--no-verify")
        yield f"{row}-4", bench.generate("replay", four, *write, "--consumers=4")

    return trial


def capped(bench: Bench) -> Samples:
    """`stream` when the disk is the limit. Kafka first fills what it may of the page cache."""
    cluster, plan = bench.cluster, bench.plan
    # Room for the run, and for what Kafka's page cache takes on top.
    seconds = FILL_SECONDS_MAX + 3 * (plan.warmup + plan.duration)
    size = CAP_BYTES_PER_SECOND * seconds + memory_bytes("MemTotal") // 3
    with capped_disk(bench.scratch, size, CAP_BYTES_PER_SECOND) as disk:
        cluster.directory, cluster.launcher = disk.directory / "cluster", disk.launcher
        with cluster.running():
            if bench.system.is_kafka and plan.kafka_warmup:
                fill_page_cache(bench)
            with ThreadPoolExecutor() as pool:
                warmup = plan.warmup + 1
                running = pool.submit(
                    bench.generate, *CAPPED, warmup=warmup, duration=plan.duration
                )
                time.sleep(warmup)
                before = disk.written_bytes()
                time.sleep(plan.duration)
                written, report = disk.written_bytes() - before, running.result()
    stored = value(report, THROUGHPUT.path) * 1e6 * plan.duration
    yield "capped", report | {WRITTEN.path: written / stored, "cap": CAP_BYTES_PER_SECOND / 1e6}


def fill_page_cache(bench: Bench) -> None:
    """Until the dirty pages stop growing, after write-back has begun."""
    waiting = 0
    for _ in range(FILL_SECONDS_MAX // FILL_ROUND_SECONDS):
        report = bench.generate(*CAPPED, duration=FILL_ROUND_SECONDS)
        waiting, before = memory_bytes("Dirty", "Writeback"), waiting
        rate = report.get(THROUGHPUT.path, 0)
        say(f"Kafka takes {rate:.0f} MB/s, and has {waiting / 1e6:,.0f} MB yet to write")
        if waiting < before * FILL_GROWTH_MAX:
            return
    raise BenchError("Kafka's page cache did not stop growing")
