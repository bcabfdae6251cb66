"""Runs the load generator."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .machine import Layout
from .results import Report

ROOT = Path(__file__).resolve().parents[2]
LAUNCHER = ROOT / "tests/interop/kafka"
# A node must not fall back unnoticed. CORELANE_IO_BACKEND=portable measures the other runtime.
IO_BACKEND = f"io.backend={os.environ.get('CORELANE_IO_BACKEND', 'io_uring')}"


@dataclass(frozen=True)
class Generator:
    """`corelane bench`, on the cores that the layout gives it."""

    binary: Path
    layout: Layout

    def timing(self, workload: str, warmup: int, duration: int) -> list[str]:
        return ["--workload", workload, "--warmup", str(warmup), "--duration", str(duration)]

    def run(self, flags: list[str]) -> Report:
        """A run that could not start is void like any other that failed."""
        layout = self.layout
        command = ["taskset", "-c", f"{layout.broker_cores},{layout.generator_cores}"]
        command += [str(self.binary.resolve()), "bench", "--json", *flags]
        if layout.generator_cores != layout.broker_cores:
            command += ["--cores", layout.generator_cores]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        report: Report = json.loads(done.stdout)[0] if done.stdout else {"void": [done.stderr]}
        report["stderr"] = done.stderr
        return report
