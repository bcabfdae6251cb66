"""Where the brokers' CPU time goes under each workload, from `perf`."""

import re
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from comparison.machine import BenchError, Layout, await_quiet_disk, require_tools
from comparison.results import value

from .rig import Rig, Sample

WORKLOADS = ("tiny", "keyed", "stream", "bulk", "paced")
WARMUP_SECONDS = 8
# The generator takes a moment to make its topic.
MARGIN_SECONDS = 1
SAMPLES_PER_SECOND = 1999

# A sample in the kernel is of the first kind that any of its frames matches. One outside goes by
# its innermost frame.
KERNEL_KINDS = {
    "TCP": re.compile(r"tcp_|net_rx_action|__sys_(send|recv)"),
    "Files and disk": re.compile(r"ext4_|xfs_|iomap_|blk_|io_(write|fsync|openat)|path_"),
    "Wake-ups, rings, other kernel": re.compile(""),
}
USER_KINDS = {
    "Copies and checksums": re.compile(r"mem(move|cpy|set)|crc32|crc_fast"),
    "glommio": re.compile(r"glommio|io_uring"),
    "Corelane and other libraries": re.compile(""),
}


def kind_of(frames: list[str]) -> str:
    is_kernel = "[kernel" in frames[0]
    kinds, text = (KERNEL_KINDS, "\n".join(frames)) if is_kernel else (USER_KINDS, frames[0])
    return next(kind for kind, pattern in kinds.items() if pattern.search(text))


def perf(*words: object) -> str:
    command = ["perf", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        raise BenchError(f"perf failed; it needs the right to sample every core: {done.stderr}")
    return done.stdout


def record(path: Path, seconds: int) -> None:
    time.sleep(WARMUP_SECONDS + MARGIN_SECONDS)
    perf("record", "-a", "-g", "-F", SAMPLES_PER_SECOND, "-o", path, "sleep", seconds)


def count_kinds(path: Path, pids: list[int]) -> Counter[str]:
    script = perf("script", "-i", path, "--no-inline", "-F", "pid,ip,sym,dso")
    stacks = (sample.splitlines() for sample in script.strip().split("\n\n"))
    return Counter(kind_of(frames) for pid, *frames in stacks if frames and int(pid) in pids)


def profile(rig: Rig) -> Iterator[Sample]:
    """One run of each, laid out as in the comparison with Kafka."""
    require_tools("perf")
    path, duration = rig.scratch / "perf.data", rig.duration + 2 * MARGIN_SECONDS
    for workload in WORKLOADS:
        for nodes in (1, 3):
            await_quiet_disk(rig.scratch)
            with (
                rig.cluster(Layout.of(nodes)) as cluster,
                ThreadPoolExecutor() as pool,
            ):
                recording = pool.submit(record, path, rig.duration)
                report = rig.load(cluster, workload, warmup=WARMUP_SECONDS, duration=duration)
                recording.result()
                pids = cluster.pids
            counts, case = count_kinds(path, pids), f"`{workload}`, {nodes}"
            if not counts:
                raise BenchError("perf took no sample of the brokers")
            yield Sample(case, "Brokers' cores", value(report, "usage.brokers.cores"))
            for kind in KERNEL_KINDS | USER_KINDS:
                yield Sample(case, f"{kind}, %", 100 * counts[kind] / counts.total())
