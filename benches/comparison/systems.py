"""Runs the load generator, and keeps a Kafka cluster for it."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from .machine import BenchError, Layout, compiler_seconds, cpu_seconds, say
from .results import COMPILING_SHARE_MAX, Report, figure

ROOT = Path(__file__).resolve().parents[2]
LAUNCHER = ROOT / "tests/interop/kafka"

START_SECONDS = 180
# Kafka is idle below this many cores for each node. It gets this long to become so.
IDLE_CORES = 0.06
SETTLE_SECONDS = 15
# A JVM's rate rises in steps, so it is warm only after some rounds in a row without a gain.
WARM_ROUND_SECONDS = 10
WARM_SECONDS_PER_NODE = 60
WARM_GAIN = 1.03
WARM_FLAT_ROUNDS = 2
# A node must not fall back unnoticed. CORELANE_IO_BACKEND=portable measures the other runtime.
IO_BACKEND = f"io.backend={os.environ.get('CORELANE_IO_BACKEND', 'io_uring')}"


@dataclass(frozen=True)
class Generator:
    """`corelane bench`, on the cores that the layout gives it."""

    binary: Path
    layout: Layout
    scratch: Path
    # For TLS.
    broker_settings: dict[str, str] = field(default_factory=dict)
    client_flags: list[str] = field(default_factory=list)

    def timing(self, workload: str, warmup: int, duration: int) -> list[str]:
        return ["--workload", workload, "--warmup", str(warmup), "--duration", str(duration)]

    def own_cluster(self) -> list[str]:
        flags = ["--nodes", str(self.layout.nodes), "--broker-cores", self.layout.broker_cores]
        flags += [f"--override={IO_BACKEND}"]
        flags += [f"--override={key}={value}" for key, value in self.broker_settings.items()]
        return [*flags, "--data-dir", str(self.scratch)]

    def run(self, flags: list[str]) -> Report:
        """A run that could not start is void like any other that failed."""
        layout = self.layout
        command = ["taskset", "-c", f"{layout.broker_cores},{layout.generator_cores}"]
        command += [str(self.binary.resolve()), "bench", "--json", *flags, *self.client_flags]
        command += ["--replication-factor", str(layout.nodes)]
        if layout.generator_cores != layout.broker_cores:
            command += ["--cores", layout.generator_cores]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        report: Report = json.loads(done.stdout)[0] if done.stdout else {"void": [done.stderr]}
        report["stderr"] = done.stderr
        return report


@dataclass(frozen=True)
class Effort:
    """The CPU time that Kafka has used so far."""

    seconds: float
    compiler_seconds: float

    def compiling_since(self, before: "Effort") -> float:
        spent = self.seconds - before.seconds
        return (self.compiler_seconds - before.compiler_seconds) / spent if spent else 0.0


class Kafka:
    """Combined KRaft nodes at their defaults, but for socket buffers that the kernel sizes."""

    def __init__(self, generator: Generator, first_port: int) -> None:
        self.generator = generator
        self.directory = generator.scratch / "kafka"
        self.ids = range(1, generator.layout.nodes + 1)
        self.first_port = first_port
        self.processes: list[subprocess.Popen[bytes]] = []

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    def address(self, node: int, *, controller: bool = False) -> str:
        return f"127.0.0.1:{self.first_port + node - 1 + 3 * controller}"

    @property
    def servers(self) -> str:
        return ",".join(map(self.address, self.ids))

    def flags(self, topic: str) -> list[str]:
        flags = ["--bootstrap-server", self.servers, "--topic", topic]
        return [*flags, "--broker-pids", ",".join(map(str, self.pids))]

    def properties(self, node: int) -> str:
        controller = self.address(node, controller=True)
        settings = {
            "node.id": node,
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{self.address(node)},CONTROLLER://{controller}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(
                f"{voter}@{self.address(voter, controller=True)}" for voter in self.ids
            ),
            "log.dirs": self.directory / f"data-{node}",
            "socket.receive.buffer.bytes": -1,
            "socket.send.buffer.bytes": -1,
            "replica.socket.receive.buffer.bytes": -1,
            **self.generator.broker_settings,
        }
        return "".join(f"{key}={value}\n" for key, value in settings.items())

    def start(self) -> None:
        say("starting Kafka")
        if subprocess.run([LAUNCHER, "install"], check=False).returncode != 0:
            raise BenchError("Kafka could not be installed")
        self.directory.mkdir()
        for node in self.ids:
            properties = self.directory / f"{node}.properties"
            properties.write_text(self.properties(node))
            command = ["taskset", "-c", self.generator.layout.broker_cores, str(LAUNCHER)]
            with (self.directory / f"{node}.log").open("w") as log:
                self.processes.append(
                    subprocess.Popen([*command, "server", properties], stdout=log, stderr=log)
                )
        deadline = time.monotonic() + START_SECONDS
        while not all(map(self.answers, self.ids)):
            if time.monotonic() > deadline:
                raise BenchError(f"Kafka did not start within {START_SECONDS} s")
            time.sleep(0.5)
        self.settle()

    def answers(self, node: int) -> bool:
        self.require_alive()
        command = [str(self.generator.binary.resolve()), "topics", "--list"]
        command += [*self.generator.client_flags, "--bootstrap-server"]
        done = subprocess.run([*command, self.address(node)], capture_output=True, check=False)
        return done.returncode == 0

    def require_alive(self) -> None:
        for node, process in enumerate(self.processes, start=1):
            if process.poll() is not None:
                log = (self.directory / f"{node}.log").read_text(errors="replace")
                raise BenchError(f"Kafka's node {node} stopped. Its log ends:\n{log[-2000:]}")

    def warm(self, seconds_max: int) -> None:
        """Small requests, until their rate stops rising and the JVMs have compiled their code."""
        best, flat_rounds, spent = 0.0, 0, 0
        while spent < WARM_SECONDS_PER_NODE * len(self.ids) or flat_rounds < WARM_FLAT_ROUNDS:
            if spent >= seconds_max:
                say("warning: Kafka may not be warm yet; raise --kafka-warmup")
                break
            seconds = min(WARM_ROUND_SECONDS, seconds_max - spent)
            before = self.effort()
            rate = self.warm_for(seconds)
            compiling = self.effort().compiling_since(before)
            say(f"warming Kafka: {rate:,.0f} requests/s, {compiling:.0%} of its CPU compiling")
            is_flat = rate <= best * WARM_GAIN and compiling <= COMPILING_SHARE_MAX
            flat_rounds = flat_rounds + 1 if is_flat else 0
            best, spent = max(best, rate), spent + seconds

    def warm_for(self, seconds: int) -> float:
        # It shares the measured topic: idle partitions cost Kafka a little too.
        flags = self.generator.timing("tiny", 0, seconds) + self.flags("tiny-kafka")
        report = self.generator.run([*flags, "--no-verify"])
        rate = figure(report, "requests_per_second")
        if rate is None:
            raise BenchError(f"Kafka could not be warmed: {report['stderr']}")
        return rate

    def effort(self) -> Effort:
        return Effort(self.cpu_seconds(), sum(map(compiler_seconds, self.pids)))

    def cpu_seconds(self) -> float:
        self.require_alive()
        return sum(map(cpu_seconds, self.pids))

    def settle(self) -> None:
        """Writes back every dirty page, and waits for Kafka's leftover work to end."""
        os.sync()
        for _ in range(SETTLE_SECONDS if self.processes else 0):
            before = self.cpu_seconds()
            time.sleep(1)
            if self.cpu_seconds() - before < IDLE_CORES * len(self.ids):
                break
        os.sync()

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        self.processes = []
        shutil.rmtree(self.directory, ignore_errors=True)
