"""A file system on a loop device whose write bandwidth is capped, so that the disk is the limit.

The cap covers the kernel's write-back too. It needs root.
"""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .machine import BenchError, require_tools

CGROUPS = Path("/sys/fs/cgroup")
SECTOR_BYTES = 512


@dataclass(frozen=True)
class CappedDisk:
    directory: Path
    device: Path
    # Put before a command, this starts it under the cap. The process keeps its id.
    launcher: Sequence[str]

    def written_bytes(self) -> int:
        """All that the device has taken so far, the file system's own writes included."""
        counts = Path(f"/sys/block/{self.device.name}/stat").read_text().split()
        return int(counts[6]) * SECTOR_BYTES


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


@contextmanager
def write_limit(device: Path, bytes_per_second: int) -> Iterator[list[str]]:
    """Yields the words that start a command under the limit."""
    number = Path(f"/sys/block/{device.name}/dev").read_text().strip()
    if (limits := CGROUPS / "blkio/blkio.throttle.write_bps_device").exists():
        # Version 1 charges all write-back to the root group, so the limit has to be there.
        if ":blkio:/\n" not in Path("/proc/self/cgroup").read_text():
            raise BenchError("with cgroup version 1, run this in the root group of blkio")
        limits.write_text(f"{number} {bytes_per_second}")
        try:
            yield []
        finally:
            limits.write_text(f"{number} 0")
        return
    controllers = CGROUPS / "cgroup.subtree_control"
    if not controllers.exists() or not {"io", "memory"} <= set(controllers.read_text().split()):
        raise BenchError(f"enable the io and memory controllers in {controllers} first")
    group = CGROUPS / f"corelane-{device.name}"
    group.mkdir()
    try:
        (group / "io.max").write_text(f"{number} wbps={bytes_per_second}")
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()


@contextmanager
def capped_disk(parent: Path, size_bytes: int, bytes_per_second: int) -> Iterator[CappedDisk]:
    """Mounts a new ext4 under `parent`. End every process that uses it before leaving the block."""
    if os.geteuid() != 0:
        raise BenchError("a capped disk needs root")
    require_tools("losetup", "mkfs.ext4", "mount", "umount")
    image, directory = parent / "capped.img", parent / "capped"
    with ExitStack() as undo:
        with image.open("xb") as file:
            undo.callback(image.unlink)
            os.posix_fallocate(file.fileno(), 0, size_bytes)
        # Without direct I/O, the image's pages would be cached a second time.
        device = Path(run("losetup", "--find", "--show", "--direct-io=on", image))
        undo.callback(run, "losetup", "--detach", device)
        # Lazy initialisation would write in the background during the measurement.
        eager = "lazy_itable_init=0,lazy_journal_init=0,nodiscard"
        run("mkfs.ext4", "-q", "-b", "4096", "-N", "65536", "-E", eager, device)
        directory.mkdir()
        undo.callback(directory.rmdir)
        run("mount", device, directory)
        undo.callback(run, "umount", directory)
        # The limit is lifted first, so that unmounting does not wait for capped write-back.
        launcher = undo.enter_context(write_limit(device, bytes_per_second))
        yield CappedDisk(directory, device, launcher)
