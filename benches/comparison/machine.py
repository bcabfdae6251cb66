"""The machine under the benchmark: its cores, its disk and its processes."""

import mmap
import os
import platform
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

BLOCK_BYTES = 4096
STALL_SECONDS = 0.025
QUIET_SECONDS = 5
QUIET_WAIT_FACTOR_MAX = 10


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


def pin(cores: str) -> None:
    """Confines the calling thread."""
    os.sched_setaffinity(0, map(int, cores.split(",")))


def dirty_bytes() -> int:
    """What the page cache has yet to write."""
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(line[1]) << 10 for line in lines if line[0] in ("Dirty:", "Writeback:"))


def evict(directory: Path) -> None:
    """Drops its files from the page cache."""
    os.sync()
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def synced_blocks(path: Path) -> Iterator[Callable[[int], object]]:
    """Gives a function that writes and syncs the block of a given number."""
    with mmap.mmap(-1, BLOCK_BYTES) as block:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT | os.O_DSYNC)
        try:
            yield lambda number: os.pwrite(descriptor, block, number * BLOCK_BYTES)
        finally:
            os.close(descriptor)


def await_quiet_disk(directory: Path, seconds: float = QUIET_SECONDS) -> None:
    """Waits until synced writes have met no stall for a while.

    Work left by the last run can hold up a device's flushes after `sync` has returned, above all
    on a virtual disk, and only a broker that syncs would feel it.
    """
    with synced_blocks(directory / "probe") as write:
        started = quiet_since = time.monotonic()
        while (now := time.monotonic()) < quiet_since + seconds:
            if now > started + QUIET_WAIT_FACTOR_MAX * seconds:
                say("warning: the disk's syncs still stall; tail latencies will show it")
                return
            write(0)
            if time.monotonic() - now > STALL_SECONDS:
                say(f"a sync on the idle disk took {(time.monotonic() - now) * 1e3:.0f} ms")
                quiet_since = time.monotonic()
            time.sleep(0.002)
