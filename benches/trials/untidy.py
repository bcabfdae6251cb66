"""The tail of `paced` while three nodes have other work on their disks."""

import os
import random
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from comparison.cluster import Cluster
from comparison.machine import BenchError, Layout, await_quiet_disk, evict
from comparison.results import P50, P99, value
from outages.faults import REPLICATED, spread

from .rig import Rig, Sample

QUIET = "Nothing else"
# It leads nothing, so that it can be stopped without moving a leader.
FOLLOWER = 3
PLACES = spread(16, [1, 2])
SETTINGS = {"log.retention.check.interval.ms": "500", "log.cleaner.backoff.ms": "500"}
SMALL_SEGMENTS = {"segment.bytes": str(16 << 20), "file.delete.delay.ms": "0"}
P99_TARGET = 1.5
SPEED_TARGET = 0.5
READ_SAMPLE_SECONDS = 0.1
# The work counts as over once this share of its reads is done.
READ_SHARE = 0.95
UNPACED = ", unpaced"
# What each adds to the name of a case.
PACES = {"": {}, UNPACED: {"shard.background.percent": "100"}}
KEYED_MEGABYTES = 1000
ABSENT_SECONDS = 5
# The second keeps more in flight than a follower's reads do, so it gets more of the disk.
FULL_LOADS = [("stream", 16), ("bulk", 12)]
FULL_LOAD_SECONDS_MAX = 90


def read_bytes(cluster: Cluster) -> int:
    lines = "".join(Path(f"/proc/{pid}/io").read_text() for pid in cluster.pids).splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("read_bytes"))


def forget(cluster: Cluster) -> None:
    """Otherwise the other work would read from the page cache."""
    for node in cluster.nodes:
        evict(cluster.data(node))


def read_rate(cluster: Cluster, is_done: Callable[[], bool]) -> float:
    """The MB/s read from disk for as long as the reads went on."""
    started, first, totals = time.monotonic(), read_bytes(cluster), [(0.0, 0)]
    while not is_done():
        time.sleep(READ_SAMPLE_SECONDS)
        totals.append((time.monotonic() - started, read_bytes(cluster) - first))
    seconds, read = next(it for it in totals if it[1] >= totals[-1][1] * READ_SHARE)
    return read / seconds / 1e6 if read else 0.0


def paced(rig: Rig, cluster: Cluster, work: str, pace: str) -> Iterator[Sample]:
    with ThreadPoolExecutor() as pool:
        running = pool.submit(rig.load, cluster, "paced", "--topic", "paced", warmup=0)
        rate, report = read_rate(cluster, running.done), running.result()
    # A rate that was not held is a result here, and has its own column. Any other fault is not.
    report["void"] = [fault for fault in report["void"] if not fault.startswith("the brokers held")]
    case = work + pace
    yield Sample(case, P50.title, value(report, P50.path), QUIET)
    yield Sample(case, P99.title, value(report, P99.path), QUIET, None if pace else P99_TARGET)
    yield Sample(case, "requests/s, of 500", value(report, "requests_per_second"))
    if work != QUIET:
        yield Sample(case, "MB/s read from disk", rate, work + UNPACED, SPEED_TARGET, is_rate=True)


def write_keyed(rig: Rig, cluster: Cluster, topic: str) -> None:
    """Lines of 1 KB, with each key about twice."""
    command = rig.command(cluster, "produce", "--topic", topic, "--property", "parse.key=true")
    keys = range(KEYED_MEGABYTES * 500)
    with subprocess.Popen(command, stdin=subprocess.PIPE) as producer:
        assert producer.stdin
        for _ in range(KEYED_MEGABYTES):
            lines = (b"%d\t%0990d\n" % (key, key) for key in random.choices(keys, k=1000))
            producer.stdin.write(b"".join(lines))
    if producer.returncode != 0:
        raise BenchError("the keyed records could not be written")


def one_round(rig: Rig, cluster: Cluster, pace: str) -> Iterator[Sample]:
    for topic in ("paced", "backlog", "keyed"):
        cluster.create(topic, PLACES, REPLICATED | SMALL_SEGMENTS)
    write_keyed(rig, cluster, "keyed")
    with ThreadPoolExecutor() as pool:
        flags = ("--topic", "backlog", "--consumers", "0")
        filling = pool.submit(rig.load, cluster, "bulk", *flags, duration=rig.duration + 5)
        cluster.wait_for_writes(FOLLOWER, "backlog")
        cluster.end(FOLLOWER, signal.SIGTERM)
        filling.result()
    forget(cluster)
    await_quiet_disk(rig.scratch)
    cluster.spawn(FOLLOWER)
    cluster.wait_whole("paced")
    yield from paced(rig, cluster, "A follower catches up", pace)
    cluster.wait_whole("backlog")
    forget(cluster)
    await_quiet_disk(rig.scratch)
    if not pace:
        yield from paced(rig, cluster, QUIET, pace)

    # The reader shares the cores only because there are no others, so it gives way.
    consume = rig.command(cluster, "consume", "--topic", "backlog", "--from-beginning")
    with subprocess.Popen(["chrt", "--idle", "0", *consume], stdout=subprocess.DEVNULL) as reader:
        try:
            yield from paced(rig, cluster, "A consumer reads cold data", pace)
        finally:
            reader.kill()

    rig.configure(cluster, "keyed", "cleanup.policy=compact")
    rig.configure(cluster, "backlog", "retention.bytes=1")
    yield from paced(rig, cluster, "Retention and compaction", pace)


def tails(rig: Rig) -> Iterator[Sample]:
    for _ in range(rig.runs):
        for pace, settings in PACES.items():
            os.sync()
            with rig.cluster(Layout.of(3), SETTINGS | settings) as cluster:
                yield from one_round(rig, cluster, pace)


def rejoin(rig: Rig, cluster: Cluster, workload: str, producers: int) -> Iterator[Sample]:
    cluster.create("load", PLACES, REPLICATED)
    flags = ["--workload", workload, "--producers", str(producers), "--consumers", "0"]
    flags += ["--topic", "load", "--duration", str(FULL_LOAD_SECONDS_MAX), "--no-verify"]
    with subprocess.Popen(rig.command(cluster, "bench", *flags), stdout=subprocess.DEVNULL) as load:
        try:
            cluster.wait_for_writes(FOLLOWER, "load")
            cluster.end(FOLLOWER, signal.SIGTERM)
            time.sleep(ABSENT_SECONDS)
            stored = cluster.stored_bytes(1)
            missed = stored - cluster.stored_bytes(FOLLOWER)
            cluster.spawn(FOLLOWER)
            started = time.monotonic()
            cluster.wait_whole("load")
            seconds, produced = time.monotonic() - started, cluster.stored_bytes(1) - stored
            if load.poll() is not None:
                raise BenchError("the follower caught up only after the load had ended")
        finally:
            load.kill()
    case = f"`{workload}` with {producers} producers"
    yield Sample(case, f"MB missed in {ABSENT_SECONDS} s", missed / 1e6)
    yield Sample(case, "s until it is in every ISR", seconds)
    yield Sample(case, "MB/s produced meanwhile", produced / seconds / 1e6)


def catch_up(rig: Rig) -> Iterator[Sample]:
    """A follower misses some seconds of a load that goes on as fast as it can."""
    for _ in range(rig.runs):
        for workload, producers in FULL_LOADS:
            with rig.cluster(Layout.of(3)) as cluster:
                yield from rejoin(rig, cluster, workload, producers)
