"""What a trial works with: one system's cluster, the generator, and the plan of the whole run."""

import os
import subprocess
import time
from collections.abc import Callable
from collections.abc import Generator as Yields
from dataclasses import dataclass
from pathlib import Path

from .cluster import Cluster
from .generator import Generator
from .machine import Layout, await_quiet_disk, compiler_seconds, cpu_seconds, giving_way, say
from .results import COMPILING_SHARE_MAX, Report, Run, System, value

# The name of a row, and one run of it.
Samples = Yields[tuple[str, Report], None, None]

# The brokers are idle below this many cores for each node. They get this long to become so.
IDLE_CORES = 0.1
SETTLE_STEP_SECONDS = 0.3
SETTLE_SECONDS_MAX = 6
# A JVM's rate rises in steps, so it is warm only after some rounds in a row without a gain.
WARM_SECONDS_PER_NODE = 60
WARM_GAIN = 1.03
WARM_FLAT_ROUNDS = 2
# Each new load makes the JVMs compile again.
REWARM_ROUND_SECONDS = 3
# Single records with a consumer, like `paced`, but as fast as they are answered.
UNPACED = ("--in-flight=1", "--no-verify")
LINE_BYTES = 1000


@dataclass(frozen=True)
class Plan:
    runs: int
    duration: int
    warmup: int
    # The most seconds for each JVM on a core.
    kafka_warmup: int
    # The size of a replay's backlog. Other amounts of data are shares of it.
    megabytes: int
    minutes: float | None

    @property
    def rewarm_seconds_max(self) -> int:
        return self.kafka_warmup // 12

    def warm_seconds_max(self, layout: Layout) -> float:
        return self.kafka_warmup * layout.nodes / len(layout.broker_cores.split(","))


@dataclass(frozen=True)
class Bench:
    system: System
    cluster: Cluster
    generator: Generator
    plan: Plan
    scratch: Path
    # The runs so far.
    runs: list[Run]
    # A Kafka that waits for its turn.
    idle_pids: list[int]

    def topic(self, name: str) -> str:
        return f"{name}-{self.system.name}"

    def generate(
        self, workload: str, topic: str, *flags: str, warmup: int = 0, duration: int = 1
    ) -> Report:
        pids = ",".join(map(str, self.cluster.pids))
        target = ["--topic", self.topic(topic), "--broker-pids", pids]
        if "--bootstrap-server" not in flags:
            target += ["--bootstrap-server", self.cluster.servers]
        words = [*self.generator.timing(workload, warmup, duration), *target, *flags]
        return self.watching_compiler(lambda: self.generator.run([*words, *self.system.flags]))

    def watching_compiler(self, work: Callable[[], Report]) -> Report:
        """Adds the share of the brokers' CPU time that went to compiling."""
        pids = self.cluster.pids
        spent, compiling = self.cpu_seconds(), sum(map(compiler_seconds, pids))
        report = work()
        spent, compiling = self.cpu_seconds() - spent, sum(map(compiler_seconds, pids)) - compiling
        return report | {"compiling_share": compiling / spent if spent else 0.0}

    def load(
        self, workload: str, topic: str, *flags: str, warmup: int = 0, is_latency: bool = False
    ) -> Report:
        """One measured run, after Kafka has compiled the code that it needs."""
        seconds = REWARM_ROUND_SECONDS
        unchecked = {"--no-verify"}.difference(flags)
        self.rewarm(lambda: self.generate(workload, topic, *flags, *unchecked, duration=seconds))
        self.settle(is_latency)
        warmup = self.plan.warmup if self.system.is_kafka else max(warmup, self.plan.warmup)
        # Its timers alone would set a p99. Under a full load, giving way would starve it.
        with giving_way(self.idle_pids if is_latency else []):
            return self.generate(
                workload, topic, *flags, warmup=warmup, duration=self.plan.duration
            )

    def rewarm(self, one_round: Callable[[], Report]) -> None:
        for _ in range(self.plan.rewarm_seconds_max // REWARM_ROUND_SECONDS * self.system.is_kafka):
            if one_round()["compiling_share"] <= COMPILING_SHARE_MAX:
                return

    def warm(self) -> Report:
        """Small requests, until their rate stops rising and the JVMs have compiled their code."""
        nodes, started = len(self.cluster.nodes), time.monotonic()
        best, flat_rounds, spent = 0.0, 0, 0.0
        while spent < self.plan.warm_seconds_max(self.cluster.layout) and (
            spent < WARM_SECONDS_PER_NODE * nodes or flat_rounds < WARM_FLAT_ROUNDS
        ):
            # They share the measured topics: idle partitions cost Kafka a little too.
            self.generate("paced", "paced", *UNPACED, duration=4)
            report = self.generate("tiny", "tiny", "--no-verify", duration=7)
            rate, compiling = report.get("requests_per_second", 0), report["compiling_share"]
            say(f"warming Kafka: {rate:,.0f} requests/s, {compiling:.0%} of its CPU compiling")
            is_flat = rate <= best * WARM_GAIN and compiling <= COMPILING_SHARE_MAX
            flat_rounds = flat_rounds + 1 if is_flat else 0
            best, spent = max(best, rate), time.monotonic() - started
        return {"void": [], "seconds": spent}

    def cpu_seconds(self) -> float:
        return sum(map(cpu_seconds, self.cluster.pids))

    def settle(self, is_latency: bool = False) -> None:
        """Writes back every dirty page, and waits for the brokers' leftover work to end."""
        os.sync()
        idle_seconds = IDLE_CORES * len(self.cluster.nodes) * SETTLE_STEP_SECONDS
        for _ in range(round(SETTLE_SECONDS_MAX / SETTLE_STEP_SECONDS)):
            before = self.cpu_seconds()
            time.sleep(SETTLE_STEP_SECONDS)
            if self.cpu_seconds() - before <= idle_seconds:
                break
        if not self.system.is_kafka or self.system.flags:
            await_quiet_disk(self.scratch, self.plan.warmup if is_latency else 0.5)

    def create(self, topic: str, partitions: int, *flags: str) -> str:
        """A moment of the generator creates it, and returns when every replica works."""
        gentle = ("--producers=1", "--in-flight=1", "--no-verify", f"--partitions={partitions}")
        value(self.generate("tiny", topic, *gentle, *flags), "brokers")
        return self.topic(topic)

    def lines(self) -> tuple[Path, int]:
        """A file of a quarter of the backlog's size, and its lines. Each key is on two of them."""
        path, count = self.scratch / "lines", self.plan.megabytes * 250_000 // LINE_BYTES
        if not path.exists() or path.stat().st_size != count * LINE_BYTES:
            text = os.urandom(LINE_BYTES).hex()[: LINE_BYTES - 11].encode()
            with path.open("wb") as file:
                file.writelines(b"%09d\t%s\n" % (line // 2, text) for line in range(count))
        return path, count

    def on_generator_cores(self, *command: object) -> list[str]:
        return ["taskset", "-c", self.generator.layout.generator_cores, *map(str, command)]

    def tool(self, *words: object, node: int = 1) -> list[str]:
        """One of Corelane's subcommands."""
        binary, servers = self.generator.binary.resolve(), self.cluster.address(node)
        return self.on_generator_cores(binary, *words, "--bootstrap-server", servers)

    def seconds_of(self, command: list[str]) -> float:
        """Runs a client with the file of lines as its input."""
        with self.lines()[0].open("rb") as lines:
            started = time.monotonic()
            subprocess.run(command, stdin=lines, stdout=subprocess.DEVNULL, check=True)
            return time.monotonic() - started
