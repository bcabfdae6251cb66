"""The trial of `stream` when the disk is the limit."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from .bench import Bench, Samples
from .capped_disk import CappedDisk, capped_disk
from .machine import BenchError, dirty_bytes, say
from .results import THROUGHPUT, WRITTEN, value

LOAD = ("stream", "capped", "--no-verify")
# Low enough for a Kafka that has just started to reach it.
BYTES_PER_SECOND = 50_000_000
# The share of the kernel's limit on dirty pages that the device gets. With all of it, filling the
# page cache would take minutes.
DIRTY_PERCENT = 3
FILL_SECONDS_MAX = 90
FILL_ROUND_SECONDS = 3
FILL_ROUNDS_AT_CAP = 3
FILL_GROWTH_MAX = 1.02
# A rate or a count of bytes that is at least this share of another keeps pace with it.
PACE_SHARE_MIN = 0.85


@contextmanager
def few_dirty_pages(disk: CappedDisk) -> Iterator[None]:
    directory = Path(f"/sys/block/{disk.device.name}/bdi")
    wanted = {directory / "max_ratio": DIRTY_PERCENT, directory / "strict_limit": 1}
    before = {path: path.read_text() for path in wanted}
    try:
        for path, setting in wanted.items():
            path.write_text(str(setting))
        yield
    finally:
        for path, text in before.items():
            path.write_text(text)


def fill_page_cache(bench: Bench, disk: CappedDisk) -> None:
    """Until Kafka and the device both run at the cap, and the dirty pages have stopped growing."""
    dirty = rounds_at_cap = 0
    for _ in range(FILL_SECONDS_MAX // FILL_ROUND_SECONDS):
        started, written = time.monotonic(), disk.written_bytes()
        rate = bench.generate(*LOAD, duration=FILL_ROUND_SECONDS).get(THROUGHPUT.path, 0)
        device_rate = (disk.written_bytes() - written) / (time.monotonic() - started) / 1e6
        dirty, before = dirty_bytes(), dirty
        say(f"Kafka {rate:.0f} MB/s, device {device_rate:.0f} MB/s, {dirty / 1e6:.0f} MB dirty")
        is_at_cap = min(rate, device_rate) * 1e6 > BYTES_PER_SECOND * PACE_SHARE_MIN
        rounds_at_cap = rounds_at_cap + 1 if is_at_cap else 0
        if rounds_at_cap >= FILL_ROUNDS_AT_CAP and dirty < before * FILL_GROWTH_MAX:
            return
    raise BenchError("Kafka did not settle at the disk's rate")


def trial(bench: Bench) -> Samples:
    cluster, warmup, duration = bench.cluster, bench.plan.warmup + 1, bench.plan.duration
    size = 2 * BYTES_PER_SECOND * (FILL_SECONDS_MAX + warmup + duration)
    with capped_disk(bench.scratch, size, BYTES_PER_SECOND) as disk, few_dirty_pages(disk):
        cluster.directory, cluster.launcher = disk.directory / "cluster", disk.launcher
        with cluster.running(), ThreadPoolExecutor() as pool:
            if bench.system.is_kafka:
                fill_page_cache(bench, disk)
            else:
                # A new node writes its first journal files twice.
                bench.generate(*LOAD, duration=2 * FILL_ROUND_SECONDS)
            running = pool.submit(bench.generate, *LOAD, warmup=warmup, duration=duration)
            time.sleep(warmup)
            before = disk.written_bytes()
            time.sleep(duration)
            written, report = disk.written_bytes() - before, running.result()
    share = written / (value(report, THROUGHPUT.path) * 1e6 * duration)
    if share < PACE_SHARE_MIN:
        report["void"].append(f"only {share:.0%} of the records reached the disk in the window")
    # The disk is the limit, so a JVM that still compiles does not matter.
    report |= {WRITTEN.path: share, "cap": BYTES_PER_SECOND / 1e6, "compiling_share": 0}
    yield "capped", report
