"""What the machine can do with no broker on it."""

import json
import os
import socket
import subprocess
import time
from multiprocessing import get_context
from pathlib import Path
from statistics import quantiles

from .machine import BenchError, Layout, await_quiet_disk, pin, say, synced_blocks
from .results import Report, number

# Block sizes and depths. A low reading would flatter, so the best counts.
FIO_SHAPES = [("1M", 16), ("4M", 8), ("256k", 64)]
RELAY_BLOCKS = 1024
RELAY_MESSAGE = bytes(1024)
# The rate of `paced`, by the number of nodes.
RELAYS_PER_SECOND = {1: 2000, 3: 500}


def fio_rate(path: Path, direction: str, megabytes: int, block: str, depth: int) -> float:
    """The MB/s of large direct reads, or of large synced direct writes."""
    command = ["fio", "--name=limit", f"--filename={path.name}", f"--rw={direction}"]
    command += ["--direct=1", "--sync=dsync", "--ioengine=io_uring"]
    command += [f"--bs={block}", f"--iodepth={depth}"]
    command += [f"--size={megabytes}M", "--output-format=json"]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"fio failed in {path.parent}: {done.stderr.strip()}")
    return float(json.loads(done.stdout)["jobs"][0][direction]["bw_bytes"]) / 1e6


def relay(listener: socket.socket, path: Path, cores: str) -> None:
    """Receives, syncs one block over one that is there already, and replies."""
    pin(cores)
    with synced_blocks(path) as write, listener.accept()[0] as connection:
        for block in range(RELAY_BLOCKS):
            write(block)
        connection.sendall(b"!")
        while connection.recv(len(RELAY_MESSAGE), socket.MSG_WAITALL):
            block = (block + 1) % RELAY_BLOCKS
            write(block)
            connection.sendall(b"!")


def relay_milliseconds(directory: Path, layout: Layout, seconds: int) -> dict[str, float]:
    """The round trips of a relay on the brokers' cores, at the rate of `paced`."""
    rate, trips, cores = RELAYS_PER_SECOND[layout.nodes], [], os.sched_getaffinity(0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        place = (listener, directory / "relay", layout.broker_cores)
        server = get_context("fork").Process(target=relay, args=place)
        server.start()
        try:
            pin(layout.generator_cores)
            with socket.create_connection(listener.getsockname()) as connection:
                connection.recv(1)
                started = time.perf_counter()
                for count in range(rate * seconds):
                    time.sleep(max(started + count / rate - time.perf_counter(), 0))
                    sent = time.perf_counter()
                    connection.sendall(RELAY_MESSAGE)
                    if not connection.recv(1):
                        raise BenchError("the relay stopped")
                    trips.append((time.perf_counter() - sent) * 1e3)
        finally:
            os.sched_setaffinity(0, cores)
            server.kill()
            server.join()
    percentiles = quantiles(trips, n=100)
    return {"p50": percentiles[49], "p99": percentiles[98]}


def measure(directory: Path, layout: Layout, seconds: int, megabytes: int) -> Report:
    await_quiet_disk(directory, seconds)
    report: Report = {"void": [], "relay_ms": relay_milliseconds(directory, layout, seconds)}
    path = directory / "fio.data"
    try:
        for direction in ("write", "read"):
            rates = [fio_rate(path, direction, megabytes, *shape) for shape in FIO_SHAPES]
            say(f"fio {direction}s {', '.join(map(number, rates))} MB/s")
            report[f"fio_{direction}"] = max(rates)
    finally:
        path.unlink(missing_ok=True)
    return report
