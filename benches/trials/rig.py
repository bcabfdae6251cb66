"""What every trial needs: fresh clusters, the generator, and a place for its figures."""

import re
import signal
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from comparison.cluster import Cluster, Corelane
from comparison.generator import Generator
from comparison.machine import Layout
from comparison.results import Report, value


@dataclass(frozen=True)
class Sample:
    """One run's figure. Those with the same `case` and `title` make a row."""

    case: str
    title: str
    value: float
    # The case that it is compared with.
    base: str | None = None
    # As a multiple of the base: the most that a cost is meant to be, or the least for a rate.
    target: float | None = None
    is_rate: bool = False


def microseconds_per_request(report: Report) -> float:
    return value(report, "usage.brokers.cores") * 1e6 / value(report, "requests_per_second")


def printed_metrics(
    node: Cluster, pattern: str, is_whole: Callable[[int], bool]
) -> list[tuple[str, str]]:
    """Has the node print its metrics. Returns the new matches, once their number `is_whole`."""

    def matches() -> list[tuple[str, str]]:
        return re.findall(pattern, node.log(1), re.MULTILINE)

    before = len(matches())
    node.send(1, signal.SIGUSR1)
    node.wait("it prints its metrics", lambda: is_whole(len(matches()) - before))
    return matches()[before:]


@dataclass(frozen=True)
class Rig:
    binary: Path
    scratch: Path
    first_port: int
    runs: int
    duration: int

    def cluster(
        self, layout: Layout, settings: dict[str, str] | None = None
    ) -> AbstractContextManager[Cluster]:
        cluster = Corelane(self.scratch / "cluster", self.first_port, layout, self.binary)
        cluster.overrides = settings or {}
        return cluster.running()

    def load(
        self,
        cluster: Cluster,
        workload: str,
        *flags: str,
        warmup: int = 2,
        duration: int | None = None,
    ) -> Report:
        generator = Generator(self.binary, cluster.layout)
        timing = generator.timing(workload, warmup, duration or self.duration)
        pids = ",".join(map(str, cluster.pids))
        target = ["--bootstrap-server", cluster.servers, "--broker-pids", pids, "--no-verify"]
        return generator.run([*timing, *target, *flags])

    def command(self, cluster: Cluster, *words: str) -> list[str]:
        return [str(self.binary.resolve()), *words, "--bootstrap-server", cluster.servers]

    def configure(self, cluster: Cluster, topic: str, settings: str) -> None:
        words = ("configs", "--alter", "--topic", topic, "--add-config", settings)
        subprocess.run(self.command(cluster, *words), stdout=subprocess.DEVNULL, check=True)
