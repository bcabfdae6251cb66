"""Runs the trials on each system in turn, and saves each result as it comes."""

import json
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TextIO

from . import limits, tls
from .bench import Bench, Plan, Samples
from .catalog import Stage, Trial
from .cluster import Cluster, Corelane, Kafka
from .generator import Generator
from .machine import BenchError, Layout, hardware, say
from .operations import PROMPT_CLEANER
from .results import KAFKA, Report, Run, System

MACHINE = "machine"
PORTS_PER_SYSTEM = 6
# A void run is made again.
TRIES = 2
# A run that takes this many times its estimate is given up.
OVERRUN_FACTOR = 5
# For measuring the limits, and for starting and removing Kafka.
SETUP_SECONDS = 45
ESTIMATE_MARGIN = 1.05
# Kafka's topics are deleted when a run at this rate would fill the disk.
WRITE_RATE_MAX = 2.5e9
DEFAULT_RETENTION_CHECK = {"log.retention.check.interval.ms": "300000"}
KAFKA_SETTINGS = PROMPT_CLEANER | {
    "socket.receive.buffer.bytes": "-1",
    "socket.send.buffer.bytes": "-1",
    "replica.socket.receive.buffer.bytes": "-1",
    "log.segment.delete.delay.ms": "100",
}


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise BenchError("it ran out of time")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@dataclass
class Session:
    plan: Plan
    binary: Path
    scratch: Path
    first_port: int
    output: TextIO
    runs: list[Run] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    kafka: Cluster | None = None

    @property
    def seconds_left(self) -> float:
        return self.started + 60 * (self.plan.minutes or 1e6) - time.monotonic()

    def save(self, run: Run) -> None:
        self.runs.append(run)
        print(json.dumps(asdict(run)), file=self.output, flush=True)
        say(run.summary())

    def run_all(self, stages: list[Stage]) -> None:
        facts = {"void": [], "hardware": hardware(), "date": time.strftime("%Y-%m-%d")}
        self.save(Run("plan", 0, MACHINE, facts | asdict(self.plan)))
        pending = [(stage, trial) for stage in stages for trial in stage.trials]
        for stage in stages:
            try:
                for trial in stage.trials:
                    pending.pop(0)
                    if trial.rank and self.seconds_left < self.needed(stage, trial, pending):
                        say(f"no time for {trial.name} on {stage.nodes} node(s)")
                    else:
                        self.run_trial(stage, trial)
            finally:
                self.stop_kafka()

    def estimate(self, trial: Trial) -> float:
        """The seconds of one run."""
        plan = self.plan
        window = plan.warmup + plan.duration + plan.rewarm_seconds_max / 2
        return trial.windows * window + trial.seconds

    def needed(self, stage: Stage, trial: Trial, pending: list[tuple[Stage, Trial]]) -> float:
        """The seconds for a trial, and for the later ones that matter more."""
        wanted = [(stage, trial), *(it for it in pending if it[1].rank < trial.rank)]
        runs = sum(self.estimate(it) * len(it.systems) for _, it in wanted)
        to_warm = {it.nodes for it, _ in wanted if it is not stage and not it.starts_own_nodes}
        setup = sum(SETUP_SECONDS + self.plan.warm_seconds_max(Layout.of(it)) for it in to_warm)
        return (runs * self.plan.runs + setup) * ESTIMATE_MARGIN

    def run_trial(self, stage: Stage, trial: Trial) -> None:
        """The systems alternate. Those at their defaults go first."""
        layout = Layout.of(stage.nodes)
        if not any((run.row, run.nodes) == ("limits", stage.nodes) for run in self.runs):
            self.attempt("limits", layout, MACHINE, lambda: self.measure_limits(layout), 120)
        for is_variant in (False, True):
            systems = [system for system in trial.systems if bool(system.flags) == is_variant]
            for system in systems * self.plan.runs:
                # A Kafka that syncs cannot hold some loads, however often it tries.
                for _ in range(1 if is_variant else TRIES):
                    if self.run_once(stage, trial, system):
                        break

    def run_once(self, stage: Stage, trial: Trial, system: System) -> bool:
        """Returns whether there is no point in another try."""
        layout = Layout.of(stage.nodes)
        if system.is_kafka and not stage.starts_own_nodes and not self.is_kafka_running():
            self.attempt("warm-up", layout, KAFKA.name, lambda: self.start_kafka(layout), 3600)
        before, seconds = len(self.runs), OVERRUN_FACTOR * self.estimate(trial)
        has_ended = self.attempt(
            trial.name, layout, system.name, lambda: self.measure(stage, trial, system), seconds
        )
        return not has_ended or not any(run.is_void for run in self.runs[before:])

    def attempt(
        self, name: str, layout: Layout, system: str, work: Callable[[], Samples], seconds: float
    ) -> bool:
        """Whatever goes wrong costs only this work's rows. Returns whether it came to its end."""
        if self.seconds_left <= 0:
            return False
        try:
            with time_limit(min(seconds, self.seconds_left)), closing(work()) as samples:
                for row, report in samples:
                    self.save(Run(row, layout.nodes, system, report))
        except Exception as error:  # noqa: BLE001
            failure: Report = {"void": [f"{type(error).__name__}: {error}"]}
            self.save(Run(name, layout.nodes, system, failure))
            return False
        return True

    def measure_limits(self, layout: Layout) -> Samples:
        seconds, megabytes = min(self.plan.duration, 3), max(self.plan.megabytes // 2, 32)
        yield "limits", limits.measure(self.scratch, layout, seconds, megabytes)

    def measure(self, stage: Stage, trial: Trial, system: System) -> Samples:
        """Corelane starts afresh for each run."""
        self.make_room()
        if system.is_kafka and not stage.starts_own_nodes:
            if not self.kafka:
                raise BenchError("Kafka is not running")
            yield from trial.measure(self.bench(system, self.kafka))
            return
        cluster = self.cluster(system, Layout.of(stage.nodes))
        cluster.overrides |= trial.settings
        # A run that was given up may have been removing its own.
        cluster.remove()
        try:
            if not stage.starts_own_nodes:
                cluster.start()
            yield from trial.measure(self.bench(system, cluster))
        finally:
            cluster.remove()

    def bench(self, system: System, cluster: Cluster) -> Bench:
        idle = self.kafka.pids if self.kafka and self.is_kafka_running() else []
        generator = Generator(self.binary, cluster.layout)
        others = [] if system.is_kafka else idle
        return Bench(system, cluster, generator, self.plan, self.scratch, self.runs, others)

    def cluster(self, system: System, layout: Layout) -> Cluster:
        cluster: Cluster
        if system.is_kafka:
            cluster = Kafka(self.scratch / "kafka", self.first_port, layout)
            replicas = {
                "offsets.topic.replication.factor": str(layout.nodes),
                "share.coordinator.state.topic.replication.factor": str(layout.nodes),
                "share.coordinator.state.topic.min.isr": str(min(layout.nodes, 2)),
            }
            cluster.overrides = KAFKA_SETTINGS | replicas
        else:
            port = self.first_port + PORTS_PER_SYSTEM
            cluster = Corelane(self.scratch / "corelane", port, layout, self.binary)
        cluster.overrides |= DEFAULT_RETENTION_CHECK
        if layout.nodes == 1:
            tls.add_listener(cluster, self.scratch)
        return cluster

    def is_kafka_running(self) -> bool:
        return bool(self.kafka and all(it.poll() is None for it in self.kafka.processes.values()))

    def start_kafka(self, layout: Layout) -> Samples:
        self.stop_kafka()
        say("starting Kafka")
        self.kafka = self.cluster(KAFKA, layout)
        self.kafka.start()
        yield "warm-up", self.bench(KAFKA, self.kafka).warm()

    def stop_kafka(self) -> None:
        if self.kafka:
            self.kafka.remove()
        self.kafka = None

    def make_room(self) -> None:
        """Deletions slow whatever runs beside them, so they are rare and are waited for."""
        needed = WRITE_RATE_MAX * (self.plan.warmup + self.plan.duration)
        if self.kafka and shutil.disk_usage(self.scratch).free < needed:
            say("the disk is nearly full: deleting Kafka's topics")
            self.kafka.delete_all()
