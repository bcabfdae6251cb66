"""One or three combined nodes of either system, which can be signalled and started again."""

import json
import re
import shutil
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from . import metadata
from .generator import IO_BACKEND, LAUNCHER
from .machine import BenchError, Layout, say

NODES = [1, 2, 3]
PATIENCE_SECONDS = 420
REMINDER_SECONDS = 30
POLL_SECONDS = 0.02
# The one change to both systems' defaults. At five minutes, a saturated disk would fill up first.
RETENTION_CHECK_MS = 5000
# Lost connections are the point here, so librdkafka need not log them.
QUIET = {"log_level": 0}


class Cluster(ABC):
    title: str

    def __init__(self, directory: Path, first_port: int, layout: Layout) -> None:
        self.directory = directory
        self.first_port = first_port
        self.layout = layout
        self.nodes = NODES[: layout.nodes]
        self.overrides: dict[str, str] = {}
        # What starts each node, before its own command.
        self.launcher: Sequence[str] = ()
        self.processes: dict[int, subprocess.Popen[bytes]] = {}

    @abstractmethod
    def command(self, properties: Path) -> list[str]: ...

    @abstractmethod
    def is_serving_process(self, node: int) -> bool:
        """Whether the node's process is the broker itself, and no longer what launches it."""

    @abstractmethod
    def controller(self) -> tuple[int, int]:
        """The latest term of the quorum, and the node that was elected in it."""

    @abstractmethod
    def partition_changes(self) -> int:
        """How often the controllers have changed a partition's leader or ISR."""

    def port(self, node: int) -> int:
        return self.first_port + node - 1

    def address(self, node: int) -> str:
        return f"127.0.0.1:{self.port(node)}"

    def controller_address(self, node: int) -> str:
        return f"127.0.0.1:{self.port(node) + len(self.nodes)}"

    def listeners(self, node: int) -> str:
        return f"PLAINTEXT://{self.address(node)},CONTROLLER://{self.controller_address(node)}"

    @property
    def servers(self) -> str:
        return ",".join(map(self.address, self.nodes))

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self.processes.values()]

    def data(self, node: int) -> Path:
        return self.directory / f"data-{node}"

    def log(self, node: int) -> str:
        return (self.directory / f"{node}.log").read_text(errors="replace")

    def properties(self, node: int) -> str:
        voters = (f"{voter}@{self.controller_address(voter)}" for voter in self.nodes)
        settings = {
            "node.id": node,
            "process.roles": "broker,controller",
            "listeners": self.listeners(node),
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(voters),
            "log.dirs": self.data(node),
            "log.retention.check.interval.ms": RETENTION_CHECK_MS,
        }
        return "".join(f"{key}={value}\n" for key, value in (settings | self.overrides).items())

    def spawn(self, node: int) -> None:
        properties = self.directory / f"{node}.properties"
        properties.write_text(self.properties(node))
        command = ["taskset", "-c", self.layout.broker_cores, *self.command(properties)]
        with (self.directory / f"{node}.log").open("a") as log:
            self.processes[node] = subprocess.Popen(
                [*self.launcher, *command], stdout=log, stderr=log
            )

    def start(self) -> None:
        self.directory.mkdir()
        for node in self.nodes:
            self.spawn(node)
        self.wait("the cluster forms", self.lists_every_broker)

    @contextmanager
    def running(self) -> Iterator["Cluster"]:
        """Starts it, and afterwards removes it with its data."""
        try:
            self.start()
            yield self
        finally:
            self.remove()

    def remove(self) -> None:
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    def lists_every_broker(self) -> bool:
        return all(metadata.brokers(self.port(node)) == len(self.nodes) for node in self.nodes)

    def send(self, node: int, number: signal.Signals) -> None:
        self.processes[node].send_signal(number)

    def end(self, node: int, number: signal.Signals) -> None:
        process = self.processes.pop(node)
        process.send_signal(number)
        try:
            process.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self.processes[node] = process
            raise BenchError(f"{self.title}'s node {node} does not stop") from None

    def stop(self) -> None:
        for node in list(self.processes):
            self.end(node, signal.SIGKILL)

    def wait(self, what: str, holds: Callable[[], bool], pause: float = POLL_SECONDS) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        reminder = time.monotonic() + REMINDER_SECONDS
        while not holds():
            for node, process in self.processes.items():
                if process.poll() is not None:
                    ending = self.log(node)[-2000:]
                    raise BenchError(f"{self.title}'s node {node} stopped. Its log ends:\n{ending}")
            if time.monotonic() > deadline:
                raise BenchError(f"{self.title}: gave up waiting until {what}")
            if time.monotonic() > reminder:
                say(f"{self.title}: still waiting until {what}")
                reminder += REMINDER_SECONDS
            time.sleep(pause)

    def partitions(self, node: int, topic: str) -> list[metadata.Partition]:
        return metadata.partitions(self.port(node), topic)

    def wait_whole(self, topic: str) -> None:
        def is_whole(node: int) -> bool:
            seen = self.partitions(node, topic)
            return bool(seen) and all(partition.is_whole for partition in seen)

        pause = POLL_SECONDS if len(self.nodes) == 1 else 0.1
        what = f"all replicas of {topic} are in sync"
        self.wait(what, lambda: all(map(is_whole, self.nodes)), pause)

    def create(self, topic: str, replicas: Sequence[list[int]], config: dict[str, str]) -> None:
        """Each partition's first replica leads it."""
        admin = AdminClient({"bootstrap.servers": self.servers, **QUIET})
        new = NewTopic(topic, len(replicas), replica_assignment=list(replicas), config=config)
        admin.create_topics([new], request_timeout=PATIENCE_SECONDS)[topic].result()
        self.wait_whole(topic)

    def delete(self, topic: str) -> None:
        admin = AdminClient({"bootstrap.servers": self.servers, **QUIET})
        admin.delete_topics([topic], request_timeout=PATIENCE_SECONDS)[topic].result()

    def delete_all(self) -> None:
        """Returns when the topics' files are gone."""
        admin = AdminClient({"bootstrap.servers": self.servers, **QUIET})
        for topic in admin.list_topics(timeout=PATIENCE_SECONDS).topics:
            if not topic.startswith("__"):
                self.delete(topic)
        self.wait("the files are deleted", lambda: not any(self.directory.glob("*/[!_]*-*/")), 0.2)

    def stored_bytes(self, node: int, topic: str = "*") -> int:
        """In the node's live segments."""

        def size(path: Path) -> int:
            try:
                return path.stat().st_size
            except FileNotFoundError:
                return 0

        return sum(map(size, self.data(node).glob(f"{topic}-*/*.log")))

    def wait_for_writes(self, node: int, topic: str) -> None:
        """By time and not by size, which retention may be bringing down."""

        def last_write() -> int:
            times = [0]
            for path in self.data(node).glob(f"{topic}-*/*.log"):
                with suppress(FileNotFoundError):
                    times.append(path.stat().st_mtime_ns)
            return max(times)

        idle = last_write()
        self.wait("the load begins", lambda: last_write() > idle, 0.2)


class Corelane(Cluster):
    title = "Corelane"

    def __init__(self, directory: Path, first_port: int, layout: Layout, binary: Path) -> None:
        super().__init__(directory, first_port, layout)
        self.binary = binary

    def properties(self, node: int) -> str:
        return f"{super().properties(node)}{IO_BACKEND}\n"

    def command(self, properties: Path) -> list[str]:
        return [str(self.binary.resolve()), "serve", str(properties)]

    def is_serving_process(self, node: int) -> bool:
        return True

    def controller(self) -> tuple[int, int]:
        elected = re.compile(r"is the active controller, elected in term (\d+)")
        return max(
            (int(term), node) for node in self.nodes for term in elected.findall(self.log(node))
        )

    def partition_changes(self) -> int:
        logs = "".join(map(self.log, self.nodes))
        return len(re.findall(r"ISR \[[\d, ]*\] -> \[", logs))


class Kafka(Cluster):
    title = "Kafka"

    def command(self, properties: Path) -> list[str]:
        return [str(LAUNCHER), "server", str(properties)]

    def start(self) -> None:
        installed = subprocess.run([LAUNCHER, "classpath"], stdout=subprocess.DEVNULL, check=False)
        if installed.returncode != 0:
            raise BenchError("Kafka could not be installed")
        super().start()

    def is_serving_process(self, node: int) -> bool:
        return Path(f"/proc/{self.processes[node].pid}/comm").read_text() == "java\n"

    def metadata_log(self, node: int) -> Path:
        return self.data(node) / "__cluster_metadata-0"

    def controller(self) -> tuple[int, int]:
        states = (
            json.loads((self.metadata_log(n) / "quorum-state").read_text()) for n in self.nodes
        )
        return max((s["leaderEpoch"], s["leaderId"]) for s in states if s["leaderId"] in self.nodes)

    def partition_changes(self) -> int:
        files = ",".join(map(str, self.metadata_log(self.controller()[1]).glob("*.log")))
        command = [str(LAUNCHER), "dump-log", "--cluster-metadata-decoder", "--files", files]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if "TOPIC_RECORD" not in done.stdout:
            raise BenchError(f"Kafka's metadata log could not be read: {done.stderr[-2000:]}")
        return len(re.findall(r'PARTITION_CHANGE_RECORD.*"(?:isr|leader)":', done.stdout))
