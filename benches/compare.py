#!/usr/bin/env python3
"""Runs the standard workloads on Kafka and on Corelane, and prints how they compare.

Needs a release build, the packages of .ci/requirements.txt, fio, taskset, Java and Maven, two
cores, and an otherwise idle machine. It installs Kafka from Maven by itself.

Both get the same generator, cores and disk, and take turns. Corelane starts afresh for each run.
Kafka is warmed and stays up: while Corelane runs it is idle and its pages are synced.
Freezing it would expire its sessions, and its next run would then pay for elections.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TextIO

from comparison import charts, kafka_tools, tls
from comparison.machine import (
    BenchError,
    Layout,
    await_quiet_disk,
    direct_write_rate,
    giving_way,
    hardware,
    require_tools,
    say,
    sync_milliseconds,
)
from comparison.pages import DOCS, publish
from comparison.results import (
    JAVA_WORKLOADS,
    SYSTEMS,
    TLS_WORKLOADS,
    WORKLOADS,
    Report,
    Run,
    System,
    sections,
)
from comparison.systems import ROOT, Generator, Kafka

# On a slow disk, Kafka's page cache may still take this many MB/s.
CACHED_WRITE_RATE = 1000
KAFKA_PORTS = 6
# A void run is made again. It is still listed.
TRIES = 2
# Each load makes the JVMs compile anew. Up to this many such runs of one only warm them.
WARMING_RUNS_MAX = 5
# By then a new node has made every partition's directory.
KEYED_WARMUP_SECONDS = 8
# Each request takes 4 KiB of journal. A new node zeroes new files until it has filled about three,
# of 16 MiB each, and recycles them from then on.
PACED_WARMUP_REQUESTS = 12_000
# The rate of `paced`, by the number of nodes.
PACED_PER_SECOND = {1: 2000, 3: 500}
FIO_SECONDS_MAX = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--nodes", nargs="+", type=int, choices=[1, 3], default=[1, 3])
    workloads = WORKLOADS + TLS_WORKLOADS
    add("--workloads", nargs="+", choices=workloads, default=workloads)
    add("--systems", nargs="+", choices=list(SYSTEMS), default=list(SYSTEMS))
    add("--runs", type=int, default=3, help="runs of each, for the median (default: 3)")
    add("--duration", type=int, default=10, help="seconds measured in a run (default: 10)")
    add("--warmup", type=int, default=3, help="seconds before those (default: 3)")
    add(
        "--kafka-warmup",
        type=int,
        default=600,
        help="the most seconds to warm Kafka, which ends when its rate stops rising (default: 600)",
    )
    add("--corelane", type=Path, default=ROOT / "target/release/corelane", help="the binary")
    add("--data-dir", type=Path, default=ROOT / "target", help="a directory on the disk to measure")
    add("--port", type=int, default=19092, help="the first of twelve ports (default: 19092)")
    add("--output", type=Path, help="the raw results (default: target/compare-TIME.jsonl)")
    add("--report", type=Path, nargs="+", help="run nothing; print the tables of saved results")
    add("--publish", action="store_true", help="also write docs/performance.md and its charts")
    arguments = parser.parse_args()
    if min(arguments.runs, arguments.duration) < 1 or arguments.warmup < 0:
        parser.error("--runs and --duration must be positive, and --warmup not negative")
    return arguments


def schedule(arguments: argparse.Namespace, workloads: list[str]) -> Iterator[tuple[str, System]]:
    """The systems alternate. Those at their defaults go first, before the others add topics."""
    systems = [system for name, system in SYSTEMS.items() if name in arguments.systems]
    for workload in workloads:
        for at_defaults in (
            (True,) if workload in (*JAVA_WORKLOADS, *TLS_WORKLOADS) else (True, False)
        ):
            for _ in range(arguments.runs):
                yield from ((workload, s) for s in systems if s.at_defaults == at_defaults)


class Session:
    """Makes the runs, and saves each as soon as it has ended."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path, output: TextIO) -> None:
        self.arguments = arguments
        self.scratch = scratch
        self.output = output
        self.runs: list[Run] = []

    def compare_on(self, layout: Layout) -> None:
        place, wanted = (self.arguments.corelane, layout, self.scratch), self.arguments.workloads
        if plain := [name for name in WORKLOADS if name in wanted]:
            self.compare_with(Generator(*place), plain)
        if secure := [name for name in TLS_WORKLOADS if name in wanted]:
            settings = tls.broker_settings(self.scratch)
            self.compare_with(Generator(*place, settings, tls.client_flags(self.scratch)), secure)

    def compare_with(self, generator: Generator, workloads: list[str]) -> None:
        arguments = self.arguments
        # The last Kafka's data has just been removed.
        os.sync()
        await_quiet_disk(self.scratch)
        fio = direct_write_rate(self.scratch, min(arguments.duration, FIO_SECONDS_MAX))
        say(f"{generator.layout.nodes} node(s): fio writes {fio:.0f} MB/s")
        run_bytes = max(fio, CACHED_WRITE_RATE) * 1e6 * (arguments.warmup + arguments.duration)
        kafka = Kafka(generator, arguments.port)
        warming_runs: Counter[str] = Counter()
        try:
            for workload, system in schedule(arguments, workloads):
                # A Kafka that syncs cannot hold some loads, however often it tries.
                tries = TRIES if system.at_defaults else 1
                while tries:
                    self.prepare(kafka, system, run_bytes)
                    run = self.measure(kafka, workload, system, fio)
                    if run.is_cold and warming_runs[workload] < WARMING_RUNS_MAX:
                        warming_runs[workload] += 1
                        say(f"warming: {run.summary()}")
                        continue
                    self.save(run)
                    tries = tries - 1 if run.void else 0
        finally:
            kafka.stop()

    def prepare(self, kafka: Kafka, system: System, needed: float) -> None:
        """Kafka's topics are never deleted, since that slows what runs next; it starts over."""
        if kafka.pids and shutil.disk_usage(self.scratch).free < needed:
            say("the disk is nearly full: removing Kafka, to start and warm it again")
            kafka.stop()
        if system.is_kafka and not kafka.pids:
            kafka.start()
            kafka.warm(self.arguments.kafka_warmup)
        self.require_room(needed)

    def require_room(self, needed: float) -> None:
        if shutil.disk_usage(self.scratch).free < needed:
            raise BenchError(
                f"a run may write {needed / 1e9:.0f} GB, more than is free in {self.scratch}: "
                "shorten --duration or choose another --data-dir"
            )

    def measure(self, kafka: Kafka, workload: str, system: System, fio: float) -> Run:
        kafka.settle()
        # Each run of Corelane ends with the removal of its data.
        await_quiet_disk(self.scratch)
        nodes, sync_ms = kafka.generator.layout.nodes, {}
        if (workload, system.name) == ("paced", "corelane"):
            seconds = min(self.arguments.duration, FIO_SECONDS_MAX)
            sync_ms = sync_milliseconds(self.scratch, seconds, PACED_PER_SECOND[nodes])
            await_quiet_disk(self.scratch)
        started, before = time.monotonic(), kafka.effort()
        # Its timers alone would set a p99. Under a full load, giving way would starve it.
        with giving_way(kafka.pids if workload == "paced" and not system.is_kafka else []):
            report = self.load(kafka, workload, system)
        after = kafka.effort()
        kafka_cores = (after.seconds - before.seconds) / (time.monotonic() - started)
        return Run(
            nodes=nodes,
            workload=workload,
            system=system.name,
            hardware=hardware(),
            fio_mb_per_second=fio,
            idle_kafka_cores=0.0 if system.is_kafka else kafka_cores,
            report=report,
            compiling_share=after.compiling_since(before) if system.is_kafka else 0.0,
            sync_ms=sync_ms,
        )

    def load(self, kafka: Kafka, workload: str, system: System) -> Report:
        generator, arguments = kafka.generator, self.arguments
        if workload in JAVA_WORKLOADS:
            own = kafka_tools.corelane_servers(generator, arguments.port + KAFKA_PORTS)
            with nullcontext((kafka.servers, kafka.pids)) if system.is_kafka else own as brokers:
                return kafka_tools.run(generator, brokers, workload, arguments.duration)
        workload = workload.removeprefix("tls-")
        paced_seconds = PACED_WARMUP_REQUESTS // PACED_PER_SECOND[generator.layout.nodes]
        least = {"paced": paced_seconds, "keyed": KEYED_WARMUP_SECONDS}
        warmup = max(arguments.warmup, least.get(workload, 0))
        flags = generator.timing(workload, warmup, arguments.duration) + system.flags()
        if system.is_kafka:
            return generator.run(flags + kafka.flags(f"{workload}-{system.name}"))
        return generator.run(flags + generator.own_cluster())

    def save(self, run: Run) -> None:
        self.runs.append(run)
        print(json.dumps(vars(run)), file=self.output, flush=True)
        say(run.summary())


def compare(arguments: argparse.Namespace) -> list[Run]:
    if not os.access(arguments.corelane, os.X_OK):
        raise BenchError(f"{arguments.corelane} is missing: run `cargo build --release`")
    require_tools("fio", "openssl", "taskset")
    layouts = [Layout.of(nodes) for nodes in arguments.nodes]
    path = arguments.output or ROOT / time.strftime("target/compare-%Y%m%d-%H%M%S.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    say(f"saving each run to {path}")
    with (
        path.open("a") as output,
        tempfile.TemporaryDirectory(prefix="compare-", dir=arguments.data_dir) as scratch,
    ):
        session = Session(arguments, Path(scratch).resolve(), output)
        for layout in layouts:
            session.compare_on(layout)
    return session.runs


def load(paths: list[Path]) -> list[Run]:
    return [Run(**json.loads(line)) for path in paths for line in path.read_text().splitlines()]


def write_page(runs: list[Run]) -> None:
    charts.draw_ratios(runs, DOCS / "images/ratios.svg")
    charts.draw_latency(runs, DOCS / "images/latency.svg")
    images = (
        "![How many times better than Kafka, beside each target](images/ratios.svg)\n\n"
        "![The percentiles of `paced`, end to end](images/latency.svg)"
    )
    for name, text in (sections(runs) | {"charts": images}).items():
        if text:
            publish("performance.md", name, text)


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runs = load(arguments.report) if arguments.report else compare(arguments)
        print("\n\n".join(filter(None, sections(runs).values())))
        if arguments.publish:
            write_page(runs)
    except (BenchError, OSError, subprocess.SubprocessError, json.JSONDecodeError) as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        say("interrupted; --report prints the runs that were saved")
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
