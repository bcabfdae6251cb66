#!/usr/bin/env python3
"""Measures Corelane against itself: in untidy conditions, at larger sizes, and across shards.

Needs a release build, the packages of .ci/requirements.txt, taskset, perf, two cores, 30 GB of disk
and an otherwise idle machine. docs/performance.md has the method.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

from confluent_kafka import KafkaException

from comparison.generator import ROOT
from comparison.machine import BenchError, hardware, require_tools, say
from comparison.pages import publish
from comparison.results import number, spread_of, table
from trials import profile, shards, sizes, untidy
from trials.rig import Rig, Sample

TRIALS: dict[str, Callable[[Rig], Iterable[Sample]]] = {
    "profile": profile.profile,
    "spin": shards.spin,
    "crossing": shards.crossing,
    "idle": sizes.idle,
    "wide": sizes.wide,
    "busy": sizes.busy,
    "long-log": sizes.long_log,
    "tails": untidy.tails,
    "catch-up": untidy.catch_up,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--trials", nargs="+", choices=list(TRIALS), default=list(TRIALS))
    add("--runs", type=int, default=3, help="runs of each, for the median (default: 3)")
    add("--duration", type=int, default=10, help="seconds measured in a run (default: 10)")
    add("--corelane", type=Path, default=ROOT / "target/release/corelane", help="the binary")
    add("--data-dir", type=Path, default=ROOT / "target", help="a directory on the disk to measure")
    add("--port", type=int, default=19092, help="the first of six ports (default: 19092)")
    add("--publish", action="store_true", help="also replace the tables in docs/performance.md")
    arguments = parser.parse_args()
    if min(arguments.runs, arguments.duration) < 1:
        parser.error("--runs and --duration must be positive")
    return arguments


def render(samples: list[Sample]) -> str:
    """A row for each case, the base first. A cell ends with its ratio to the base."""
    values: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for sample in samples:
        values[sample.case, sample.title].append(sample.value)
    kinds = {(sample.case, sample.title): sample for sample in samples}

    def cell(case: str, title: str) -> str:
        found, kind = values[case, title], kinds.get((case, title))
        usual = values[kind.base, title] if kind and kind.base and kind.base != case else []
        if not kind or not usual or not median(usual):
            return spread_of(found)
        times = median(found) / median(usual)
        text = f"{spread_of(found)}, **{times:.2f}x**"
        if kind.target:
            is_met = times >= kind.target if kind.is_rate else times <= kind.target
            text += f" (target {kind.target:g}x: {'met' if is_met else 'missed'})"
        return text

    titles = list(dict.fromkeys(sample.title for sample in samples))
    cases = dict.fromkeys(case for it in samples for case in (it.base, it.case) if case)
    return table(["", *titles], ([case, *(cell(case, t) for t in titles)] for case in cases))


def measure(arguments: argparse.Namespace) -> bool:
    """A trial that fails does not keep the others from running. Returns whether none did."""
    is_sound = True
    if not os.access(arguments.corelane, os.X_OK):
        raise BenchError(f"{arguments.corelane} is missing: run `cargo build --release`")
    require_tools("taskset", "chrt")
    many = f"the median of {arguments.runs} runs" if arguments.runs > 1 else "from one run"
    setting = f"Measured on {time.strftime('%Y-%m-%d')}, on {hardware()}."
    parts = [f"{setting}\nEach figure is {many} of {arguments.duration} s."]
    print(parts[0])
    with tempfile.TemporaryDirectory(prefix="conditions-", dir=arguments.data_dir) as name:
        scratch = Path(name).resolve()
        rig = Rig(arguments.corelane, scratch, arguments.port, arguments.runs, arguments.duration)
        for trial in (trial for trial in TRIALS if trial in arguments.trials):
            samples = []
            try:
                for sample in TRIALS[trial](rig):
                    say(f"{sample.case}: {sample.title} {number(sample.value)}")
                    samples.append(sample)
            except (BenchError, KafkaException, OSError, subprocess.SubprocessError) as error:
                say(f"error: {trial}: {error}")
                is_sound = False
                parts.append(f"`{trial}` failed, and has no figures.")
            else:
                parts.append(f"`{trial}`:\n\n{render(samples)}")
            print(f"\n{parts[-1]}", flush=True)
            if arguments.publish:
                publish("performance.md", "conditions", "\n\n".join(parts))
    return is_sound


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return 0 if measure(arguments) else 1
    except (BenchError, KafkaException, OSError, subprocess.SubprocessError) as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
