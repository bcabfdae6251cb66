#!/usr/bin/env python3
"""Times Kafka and Corelane at the same things, and prints how they compare, worst ratio first.

Needs a release build, the packages of .ci/requirements.txt, fio, kcat, openssl, taskset, Java and
Maven, two cores, 60 GB of disk and an otherwise idle machine. The trial `capped` needs root. It
installs Kafka from Maven by itself. docs/performance.md has the method.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, fields, replace
from pathlib import Path

from comparison import charts, tables
from comparison.bench import Plan
from comparison.catalog import STAGES, Stage
from comparison.generator import ROOT
from comparison.machine import BenchError, require_tools, say
from comparison.pages import DOCS, publish
from comparison.results import DEFAULTS, SYSTEMS, Run
from comparison.session import Session

FULL = Plan(runs=3, duration=10, warmup=3, kafka_warmup=400, megabytes=2000, minutes=None)
QUICK = Plan(runs=1, duration=3, warmup=1, kafka_warmup=120, megabytes=2000, minutes=14.5)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument

    def add_to_plan(name: str, kind: type, about: str) -> None:
        full, quick = (getattr(plan, name) for plan in (FULL, QUICK))
        text = f"{about} (default: {full}, or {quick} with --quick)"
        add(f"--{name.replace('_', '-')}", type=kind, help=text)

    names = list(dict.fromkeys(trial.name for stage in STAGES for trial in stage.trials))
    add("--quick", action="store_true", help="measure what fits into a quarter of an hour")
    add("--nodes", nargs="+", type=int, choices=[1, 3], help="(default: both, or 1 with --quick)")
    add("--trials", "--workloads", nargs="+", choices=names, default=names)
    add("--systems", nargs="+", choices=[system.name for system in SYSTEMS])
    add_to_plan("runs", int, "runs of each, for the median")
    add_to_plan("duration", int, "seconds measured in a run")
    add_to_plan("warmup", int, "seconds before those")
    add_to_plan("kafka_warmup", int, "the most seconds to warm Kafka, for each JVM on a core")
    add_to_plan("megabytes", int, "the size of a replay's backlog")
    add_to_plan("minutes", float, "end by then, leaving out the trials that matter least")
    add("--corelane", type=Path, default=ROOT / "target/release/corelane", help="the binary")
    add("--data-dir", type=Path, default=ROOT / "target", help="a directory on the disk to measure")
    add("--port", type=int, default=19092, help="the first of twelve ports (default: 19092)")
    add("--output", type=Path, help="the raw results (default: target/compare-TIME.jsonl)")
    add("--report", type=Path, nargs="+", help="run nothing; print the tables of saved results")
    add("--publish", action="store_true", help="also rewrite docs/performance.md and the README")
    arguments = parser.parse_args()
    given = {it.name: getattr(arguments, it.name) for it in fields(Plan)}
    usual = asdict(QUICK if arguments.quick else FULL)
    plan = arguments.plan = Plan(**usual | {k: v for k, v in given.items() if v is not None})
    if min(plan.runs, plan.duration, plan.megabytes) < 1 or (plan.minutes or 1) < 0:
        parser.error("--runs, --duration, --megabytes and --minutes must be positive")
    if min(plan.warmup, plan.kafka_warmup) < 0:
        parser.error("--warmup and --kafka-warmup must not be negative")
    # Warming three JVMs would take a third of the time, for a quarter of the rows.
    arguments.nodes = arguments.nodes or ([1] if arguments.quick else [1, 3])
    usual_systems = DEFAULTS if plan.minutes else SYSTEMS
    arguments.systems = arguments.systems or [system.name for system in usual_systems]
    return arguments


def chosen(stage: Stage, arguments: argparse.Namespace) -> Stage:
    trials = [
        replace(trial, systems=tuple(it for it in trial.systems if it.name in arguments.systems))
        for trial in stage.trials
        if trial.name in arguments.trials and stage.nodes in arguments.nodes
    ]
    return replace(stage, trials=trials)


def compare(arguments: argparse.Namespace) -> list[Run]:
    if not os.access(arguments.corelane, os.X_OK):
        raise BenchError(f"{arguments.corelane} is missing: run `cargo build --release`")
    require_tools("fio", "kcat", "openssl", "taskset")
    path = arguments.output or ROOT / time.strftime("target/compare-%Y%m%d-%H%M%S.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    say(f"saving each run to {path}")
    with (
        path.open("a") as output,
        tempfile.TemporaryDirectory(prefix="compare-", dir=arguments.data_dir) as name,
    ):
        scratch = Path(name).resolve()
        session = Session(arguments.plan, arguments.corelane, scratch, arguments.port, output)
        session.run_all([chosen(stage, arguments) for stage in STAGES])
    return session.runs


def load(paths: list[Path]) -> list[Run]:
    return [Run(**json.loads(line)) for path in paths for line in path.read_text().splitlines()]


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runs = load(arguments.report) if arguments.report else compare(arguments)
        print(tables.terminal(runs), flush=True)
        if arguments.publish:
            publish("performance.md", "figures", tables.page(runs, charts.draw(runs, DOCS)))
            publish("../README.md", "speed", tables.readme(runs))
    except (BenchError, OSError, subprocess.SubprocessError, json.JSONDecodeError) as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        say("interrupted; --report prints the runs that were saved")
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
