"""The machine under the benchmark: its cores, its disk and its processes."""

import json
import mmap
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FIO_READINGS = 3
STALL_SECONDS = 0.025
QUIET_SECONDS = 5
QUIET_WAIT_SECONDS_MAX = 60


class BenchError(Exception):
    """The comparison cannot go on."""


def say(line: str) -> None:
    print(time.strftime("%H:%M:%S"), line, file=sys.stderr, flush=True)


def require_tools(*names: str) -> None:
    if missing := [name for name in names if not shutil.which(name)]:
        raise BenchError(f"install {' and '.join(missing)} first")


@dataclass(frozen=True)
class Layout:
    """Who runs where. Cores are comma-separated lists."""

    nodes: int
    broker_cores: str
    generator_cores: str

    @staticmethod
    def of(nodes: int) -> "Layout":
        """One node has a core to itself and the generator another; three share both with it."""
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < 2:
            raise BenchError("two cores are needed")
        first, second = cores[:2]
        if nodes == 1:
            return Layout(nodes, f"{first}", f"{second}")
        return Layout(nodes, f"{first},{second}", f"{first},{second}")


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"two cores of {next(models, platform.machine())}, Linux {platform.release()}"


def cpu_seconds_in(stat: str) -> float:
    user, system = stat.rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def cpu_seconds(pid: int) -> float:
    return cpu_seconds_in(Path(f"/proc/{pid}/stat").read_text())


def compiler_seconds(pid: int) -> float:
    """The CPU time of a JVM's compiler threads."""
    seconds = 0.0
    for path in Path(f"/proc/{pid}/task").glob("*/stat"):
        # A thread may end meanwhile.
        with suppress(FileNotFoundError, ProcessLookupError):
            if " CompilerThre" in (stat := path.read_text()):
                seconds += cpu_seconds_in(stat)
    return seconds


def set_policy(pids: list[int], policy: int) -> None:
    """A thread that starts meanwhile has its parent's, so this repeats until none is left."""
    is_done = False
    while not is_done:
        is_done = True
        for thread in (int(name) for pid in pids for name in os.listdir(f"/proc/{pid}/task")):
            with suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) != policy:
                    os.sched_setscheduler(thread, policy, os.sched_param(0))
                    is_done = False


@contextmanager
def giving_way(pids: list[int]) -> Iterator[None]:
    """These processes run only when nothing else wants the core. Only root can undo that."""
    if pids and os.geteuid() != 0:
        say("warning: the idle Kafka will lengthen Corelane's tail; run as root to avoid that")
        pids = []
    try:
        set_policy(pids, os.SCHED_IDLE)
        yield
    finally:
        set_policy(pids, os.SCHED_OTHER)


def fio_writes(directory: Path, *flags: str) -> dict[str, Any]:
    """What fio reports of sequential direct writes to a file of its own."""
    os.sync()
    command = ["fio", "--name=direct", "--filename=fio.data", "--unlink=1", "--output-format=json"]
    command += ["--rw=write", "--direct=1", *flags]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"fio failed in {directory}: {done.stderr.strip()}")
    writes: dict[str, Any] = json.loads(done.stdout)["jobs"][0]["write"]
    return writes


def direct_write_rate(directory: Path, seconds: int) -> float:
    """The MB/s of large writes to a new file. A low reading would flatter, so the best counts."""
    size = min(seconds << 30, shutil.disk_usage(directory).free // 2)
    flags = ["--bs=1M", "--ioengine=io_uring", "--iodepth=8", "--end_fsync=1"]
    flags += [f"--size={size}", f"--runtime={seconds}"]
    return max(float(fio_writes(directory, *flags)["bw_bytes"]) for _ in range(FIO_READINGS)) / 1e6


def sync_milliseconds(directory: Path, seconds: int, per_second: int) -> dict[str, float]:
    """The p50 and p99 of the cheapest durable write: one block, over one that is there already."""
    flags = ["--bs=4k", "--sync=dsync", "--size=16M", "--overwrite=1", "--time_based"]
    writes = fio_writes(directory, *flags, f"--rate_iops={per_second}", f"--runtime={seconds}")
    percentiles = writes["clat_ns"]["percentile"]
    return {f"p{rank}": percentiles[f"{rank}.000000"] / 1e6 for rank in (50, 99)}


def await_quiet_disk(directory: Path) -> None:
    """Waits until synced writes have met no stall for a while.

    Work left by the last run can hold up a device's flushes after `sync` has returned, above all
    on a virtual disk, and only a broker that syncs would feel it.
    """
    path = directory / "probe"
    with mmap.mmap(-1, mmap.PAGESIZE) as block:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT | os.O_DSYNC)
        try:
            started = quiet_since = time.monotonic()
            while (now := time.monotonic()) < quiet_since + QUIET_SECONDS:
                if now > started + QUIET_WAIT_SECONDS_MAX:
                    say("warning: the disk's syncs still stall; tail latencies will show it")
                    return
                os.pwrite(descriptor, block, 0)
                if time.monotonic() - now > STALL_SECONDS:
                    say(f"a sync on the idle disk took {(time.monotonic() - now) * 1e3:.0f} ms")
                    quiet_since = time.monotonic()
                time.sleep(0.002)
        finally:
            os.close(descriptor)
