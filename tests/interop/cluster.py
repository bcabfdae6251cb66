"""A cluster of Corelane processes on loopback."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from tools import QUICK_KAFKA, run

NODES = (1, 2, 3)
PATIENCE_SECONDS = 120


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.05
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause)
        # Asking may start a process, which slows down the one that is awaited.
        pause = min(pause * 1.5, 0.5)


def reserve_port() -> socket.socket:
    """Bound but not listening: a node can take the port, and nothing else is given it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def address_of(holder: socket.socket) -> str:
    return f"127.0.0.1:{holder.getsockname()[1]}"


@dataclass
class Partition:
    partition: int
    leader: int | None
    replicas: list[int]
    isr: list[int]


class Cluster:
    """Three combined nodes, which keep their ports and their data over restarts."""

    def __init__(
        self,
        binary: Path,
        directory: Path,
        listeners: Sequence[str] = (),
        settings: str = "",
        directories: int = 1,
    ) -> None:
        """`listeners` are those beside PLAINTEXT, and `settings` are lines for every node.

        In those, `{node}` stands for its id. Each has so many `directories` in `log.dirs`.
        """
        self.binary = binary
        self.directory = directory
        self._clients = {node: reserve_port() for node in NODES}
        self._controllers = {node: reserve_port() for node in NODES}
        self._http = {node: reserve_port() for node in NODES}
        self._others = {name: {node: reserve_port() for node in NODES} for name in listeners}
        self._settings = settings
        self._directories = directories
        self._running: dict[int, subprocess.Popen[bytes]] = {}

    @property
    def bootstrap(self) -> str:
        return ",".join(address_of(self._clients[node]) for node in self._running)

    def bootstrap_of(self, listener: str) -> str:
        return ",".join(address_of(self._others[listener][node]) for node in self._running)

    def data_dir(self, node: int) -> Path:
        return self.directory / f"node-{node}"

    def data_dirs(self, node: int) -> list[Path]:
        others = (self.directory / f"node-{node}.{n}" for n in range(1, self._directories))
        return [self.data_dir(node), *others]

    def monitor(self, node: int) -> str:
        """The URL of its HTTP port."""
        return f"http://{address_of(self._http[node])}"

    def start(self) -> None:
        """Starts every node that is down, and waits until they serve."""
        down = [node for node in NODES if node not in self._running]
        for node in down:
            self._spawn(node)
        wait_until("the nodes are ready", lambda: all(map(self._is_ready, down)))

    def _spawn(self, node: int) -> None:
        client, controller = address_of(self._clients[node]), address_of(self._controllers[node])
        voters = ",".join(f"{n}@{address_of(port)}" for n, port in self._controllers.items())
        others = "".join(f",{name}://{address_of(it[node])}" for name, it in self._others.items())
        settings = self.directory / f"node-{node}.properties"
        settings.write_text(
            f"node.id={node}\n"
            f"listeners=PLAINTEXT://{client},CONTROLLER://{controller}{others}\n"
            f"controller.quorum.voters={voters}\n"
            f"http.listener={address_of(self._http[node])}\n"
            f"log.dirs={','.join(map(str, self.data_dirs(node)))}\n"
            # Three nodes and a JVM may share two cores.
            f"broker.session.timeout.ms=6000\n{self._settings.replace('{node}', str(node))}"
        )
        with (
            settings.with_suffix(".out").open("w") as out,
            settings.with_suffix(".log").open("a") as log,
        ):
            command = [self.binary, Path("serve"), settings]
            self._running[node] = subprocess.Popen(command, stdout=out, stderr=log)

    def _is_ready(self, node: int) -> bool:
        assert self._running[node].poll() is None, f"node {node} ended while starting"
        return "ready\n" in (self.directory / f"node-{node}.out").read_text()

    def kill(self, node: int) -> None:
        """kill -9."""
        process = self._running.pop(node)
        process.kill()
        process.wait()

    def stop(self, node: int) -> None:
        self._running[node].terminate()
        assert self._running[node].wait(PATIENCE_SECONDS) == 0, f"node {node} failed to stop"
        del self._running[node]

    def close(self) -> None:
        """Ends every node. One that crashed fails the test, even if the others covered for it."""
        crashed = [node for node, process in self._running.items() if process.poll() is not None]
        for node in list(self._running):
            self.kill(node)
        for holders in [self._clients, self._controllers, self._http, *self._others.values()]:
            for holder in holders.values():
                holder.close()
        for log in sorted(self.directory.glob("node-*.log")):
            # pytest shows this only for a test that failed.
            print(f"---- {log.name} ----", *log.read_text().splitlines()[-60:], sep="\n")
        assert not crashed, f"nodes {crashed} crashed"

    def corelane(self, *args: str, stdin: str = "") -> str:
        return run([str(self.binary), *args, "--bootstrap-server", self.bootstrap], stdin)

    def transactions(self, *args: str) -> Any:
        """The rows that `corelane transactions` prints."""
        return json.loads(self.corelane("transactions", *args, "--json"))

    def tool(self, name: str, *args: str, stdin: str = "") -> str:
        """Runs one of Kafka's tools."""
        return run(self.tool_command(name, *args), stdin)

    def tool_command(self, name: str, *args: str) -> list[str]:
        return [*QUICK_KAFKA, name, "--bootstrap-server", self.bootstrap, *args]

    def page(self, node: int, path: str) -> str:
        with urlopen(self.monitor(node).rstrip("/") + path) as page:
            return str(page.read().decode())

    def create_topic(self, topic: str, partitions: int, *configs: str) -> None:
        """With a replica on every node."""
        flags = [f"--topic={topic}", f"--partitions={partitions}", "--replication-factor=3"]
        self.corelane("topics", "--create", *flags, *(f"--config={config}" for config in configs))

    def partitions(self, topic: str) -> list[Partition]:
        found = json.loads(self.corelane("topics", "--describe", "--json", "--topic", topic))
        return [Partition(**fields) for fields in found[0]["partitions"]]

    def wait_until_whole(self, *topics: str) -> None:
        wait_until(
            f"every replica of {', '.join(topics)} is in sync",
            lambda: all(len(p.isr) == len(p.replicas) for t in topics for p in self.partitions(t)),
        )
