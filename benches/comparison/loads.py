"""The trials that `corelane bench` drives."""

import itertools
import signal
from collections.abc import Callable
from statistics import median

from .bench import UNPACED, WARM_FLAT_ROUNDS, WARM_GAIN, Bench, Samples
from .machine import BenchError, evict
from .results import KAFKA, REQUESTS, WRITTEN, figure, select, value, values

# By then a new node has made every partition's directory.
KEYED_WARMUP_FACTOR = 3
SHARE_OF_KAFKAS_RATE = 0.4
# Together they read a small backlog for a few seconds.
WARMING_CONSUMERS = 16
WIDE = ("--partitions=1000", "--records-per-batch=1", "--partitions-per-request=32")
MANY_PRODUCERS = "--producers=32"
WARM_ROUND_SECONDS = 10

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


def warm_coordinators(bench: Bench) -> None:
    """No other load makes Kafka's JVMs compile them, and their rate rises for minutes."""
    best, flat_rounds = 0.0, 0
    for _ in range(bench.plan.kafka_warmup // (2 * WARM_ROUND_SECONDS) * bench.system.is_kafka):
        flags = (MANY_PRODUCERS, "--no-verify")
        report = bench.generate("transactions", "transactions", *flags, duration=WARM_ROUND_SECONDS)
        rate = report.get(REQUESTS.path, 0)
        flat_rounds = flat_rounds + 1 if rate <= best * WARM_GAIN else 0
        best = max(best, rate)
        if flat_rounds == WARM_FLAT_ROUNDS:
            return


def transactions(bench: Bench) -> Samples:
    """One producer shows a transaction's latency, and many how well they share their writes."""
    fill_journals(bench)
    warm_coordinators(bench)
    yield "transactions-32", bench.load("transactions", "transactions", MANY_PRODUCERS)
    yield "transactions", bench.load("transactions", "transactions", is_latency=True)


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
        megabytes = max(round(bench.plan.megabytes * share), 1)
        write = (f"--backlog={megabytes}", *flags, "--no-verify")
        small, one, four = (f"{row}-{next(topic_numbers)}" for _ in range(3))
        if bench.system.is_kafka:
            bench.generate("replay", small, *write[1:], f"--backlog={max(megabytes // 4, 1)}")
            again = ("--no-write", "--no-verify", f"--consumers={WARMING_CONSUMERS}")
            bench.rewarm(lambda: bench.generate("replay", small, *again))
        bench.settle()
        yield row, bench.generate("replay", one, *write)
        bench.settle()
        # Such a read takes a second or so. The first is followed by a check of the checksums.
        for check in ((), ("--no-verify",), ("--no-verify",)):
            yield f"{row}-again", bench.generate("replay", one, "--no-write", *check)
        forget_everything(bench, one)
        yield f"{row}-cold", bench.generate("replay", one, "--no-write", "--no-verify")
        yield f"{row}-4", bench.generate("replay", four, *write, "--consumers=4")

    return trial
