#!/usr/bin/env python3
"""Measures what a failure costs on Corelane and on Kafka, and prints it beside the targets.

Needs a release build, confluent-kafka, taskset, Java and Maven, two cores, and an otherwise idle
machine. docs/recovery.md has the method.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, abc
from contextlib import closing
from dataclasses import asdict
from itertools import groupby, product
from pathlib import Path

from confluent_kafka import KafkaException

from comparison.cluster import NODES, Cluster, Corelane, Kafka
from comparison.generator import ROOT, Generator
from comparison.machine import BenchError, Layout, await_quiet_disk, hardware, require_tools, say
from comparison.pages import publish
from outages import faults
from outages.saturation import SEGMENT_BYTES, Saturation
from outages.table import (
    EVENTS,
    ROWS,
    UNFINISHED,
    Figures,
    Result,
    Row,
    corelane_meets_targets,
    render,
)

SYSTEMS = ["corelane", "kafka"]
# For journals, and for what is written between two checks of retention.
SPARE_BYTES_PER_NODE = 1.5e9


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    add("--events", nargs="+", choices=EVENTS, default=EVENTS)
    add("--repeats", type=int, default=3, help="of each event but the saturation (default: 3)")
    add("--kafka-repeats", type=int, default=1, help="the same for Kafka (default: 1)")
    add("--saturation", type=int, default=600, help="seconds of saturating load (default: 600)")
    add("--stored-gb", type=float, default=10, help="on a node that restarts (default: 10)")
    add("--partitions", type=int, default=100, help="(default: 100)")
    add("--rate", type=int, default=250, help="a producer's records a second (default: 250)")
    add("--kafka-warmup", type=int, default=20, help="seconds of load for the JIT (default: 20)")
    add("--corelane", type=Path, default=ROOT / "target/release/corelane", help="the binary")
    add("--data-dir", type=Path, default=ROOT / "target", help="a directory on the disk to use")
    add("--port", type=int, default=19092, help="the first of six ports (default: 19092)")
    add("--output", type=Path, help="every run as JSON (default: target/recovery-TIME.jsonl)")
    add("--report", type=Path, nargs="+", help="run nothing; print the table of saved results")
    add("--publish", action="store_true", help="also write the table into docs/recovery.md")
    arguments = parser.parse_args()
    for name in ("repeats", "kafka_repeats", "saturation", "stored_gb", "rate"):
        if getattr(arguments, name) <= 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if arguments.partitions < 2 * len(NODES):
        parser.error(f"--partitions must be at least {2 * len(NODES)}, so that every node leads")
    return arguments


def require_room(arguments: argparse.Namespace) -> None:
    each = arguments.stored_gb * 1e9 + arguments.partitions * SEGMENT_BYTES + SPARE_BYTES_PER_NODE
    needed = len(NODES) * each
    fills_disk = {"saturation", "restart"} & set(arguments.events)
    if fills_disk and shutil.disk_usage(arguments.data_dir).free < needed:
        raise BenchError(
            f"{needed / 1e9:.0f} GB must be free in {arguments.data_dir}: "
            "lower --stored-gb or choose another --data-dir"
        )


def run_events(
    cluster: Cluster, generator: Generator, rows: list[Row], arguments: argparse.Namespace
) -> abc.Iterator[tuple[Row, Figures]]:
    partitions, rate, repeats = arguments.partitions, arguments.rate, arguments.repeats
    if isinstance(cluster, Kafka):
        repeats = arguments.kafka_repeats
        faults.warm(cluster, partitions, rate, arguments.kafka_warmup)
    saturation = None
    for row in rows:
        if fault := faults.FAULTS.get(row.event):
            for _ in range(repeats):
                yield row, faults.measure(cluster, fault, row.is_controller, partitions, rate)
            continue
        stored_bytes = int(arguments.stored_gb * 1e9)
        saturation = saturation or Saturation(cluster, generator, partitions, stored_bytes)
        if row.event == "saturation":
            yield row, saturation.sustain(arguments.saturation)
        else:
            for _ in range(repeats):
                yield row, saturation.restart(row.is_controller)


def stages(events: list[str]) -> list[list[Row]]:
    """Each gets a cluster: leaders that return after a fault would count against the saturation."""
    rows = (row for row in ROWS if row.event in events)
    return [list(stage) for _, stage in groupby(rows, lambda row: row.event in faults.FAULTS)]


def run_stage(
    system: str, rows: list[Row], arguments: argparse.Namespace, logs: Path
) -> abc.Generator[Result, None, None]:
    layout = Layout.of(len(NODES))
    with tempfile.TemporaryDirectory(prefix="recovery-", dir=arguments.data_dir) as name:
        scratch = Path(name).resolve()
        place = (scratch / system, arguments.port, layout)
        cluster = Kafka(*place) if system == "kafka" else Corelane(*place, arguments.corelane)
        generator = Generator(arguments.corelane, layout)
        os.sync()
        await_quiet_disk(scratch)
        say(f"starting {cluster.title}")
        try:
            cluster.start()
            for row, figures in run_events(cluster, generator, rows, arguments):
                shown = ", ".join(f"{name} {round(value, 2)}" for name, value in figures.items())
                say(f"{cluster.title}, {row.name}: {shown}")
                yield Result(cluster.title, row.name, hardware(), figures)
        finally:
            cluster.stop()
            for log in cluster.directory.glob("*.log"):
                shutil.copy(log, logs / f"{system}-{rows[0].event}-{log.name}")


def run_to_the_end(
    system: str, rows: list[Row], arguments: argparse.Namespace, logs: Path
) -> abc.Iterator[Result]:
    """An event that a cluster does not get over is a result too. The rest get a new cluster."""
    while rows:
        done: Counter[str] = Counter()
        try:
            with closing(run_stage(system, rows, arguments, logs)) as runs:
                for result in runs:
                    done[result.row] += 1
                    yield result
            return
        except (BenchError, KafkaException) as error:
            repeats = arguments.kafka_repeats if system == "kafka" else arguments.repeats
            failed, *rows = (
                row
                for row in rows
                if done[row.name] < (1 if row.event == "saturation" else repeats)
            )
            say(f"{system}, {failed.name}: {error}")
            yield Result(system.title(), failed.name, hardware(), {UNFINISHED: 1})


def measure(arguments: argparse.Namespace) -> list[Result]:
    if not os.access(arguments.corelane, os.X_OK):
        raise BenchError(f"{arguments.corelane} is missing: run `cargo build --release`")
    require_tools("taskset")
    require_room(arguments)
    path = arguments.output or ROOT / time.strftime("target/recovery-%Y%m%d-%H%M%S.jsonl")
    logs = path.with_suffix(".logs")
    logs.mkdir(parents=True, exist_ok=True)
    say(f"saving each run to {path}, and the nodes' logs in {logs}")
    results = []
    with path.open("a") as output:
        systems = (system for system in SYSTEMS if system in arguments.systems)
        for system, rows in product(systems, stages(arguments.events)):
            for result in run_to_the_end(system, rows, arguments, logs):
                results.append(result)
                print(json.dumps(asdict(result)), file=output, flush=True)
    return results


def load(paths: list[Path]) -> list[Result]:
    return [Result(**json.loads(line)) for path in paths for line in path.read_text().splitlines()]


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        results = load(arguments.report) if arguments.report else measure(arguments)
        if arguments.publish:
            publish("recovery.md", "recovery", render(results))
    except (BenchError, KafkaException, OSError, json.JSONDecodeError) as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        say("interrupted; --report prints the runs that were saved")
        return 130
    print(render(results))
    return 0 if corelane_meets_targets(results) else 1


if __name__ == "__main__":
    sys.exit(main())
