"""Kafka clients, each behind a small program in drivers/. All of them take the same arguments:

    DRIVER produce BOOTSTRAP TOPIC [SETTING=VALUE]...
        Sends each line of its input, KEY:VALUE, and succeeds once all are acknowledged.
        With a transactional.id they form one transaction, but for kcat and KafkaJS.
    DRIVER consume BOOTSTRAP TOPIC [SETTING=VALUE]...
        Prints PARTITION OFFSET KEY:VALUE for each record, and closes its consumer on SIGTERM.
        A tombstone's VALUE is NULL.
    DRIVER share BOOTSTRAP TOPIC [SETTING=VALUE]...
        The same in a share group, for Java and confluent-kafka.

Whatever is not set keeps the client's default, so consumers commit by themselves.

    COPIER BOOTSTRAP NAME
        Copies the topic "source" to the topic NAME until SIGTERM, in transactions of up to 20
        records with their offsets. It aborts every fourth and then repeats it. NAME is also its
        group and its transactional id. Any error ends it.
"""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cluster import PATIENCE_SECONDS, wait_until
from tools import QUICK_JVM, background, kafka, run

NAMES = ("java", "confluent-kafka", "kcat", "sarama", "kafka-python", "kafkajs")
COPIERS = ("java", "old-java", "confluent-kafka", "sarama")
DRIVERS = Path(__file__).resolve().with_name("drivers")
BUILT = DRIVERS.parents[2] / "target" / "drivers"
# The workers of pytest-xdist share theirs.
TEST_RUN = os.environ.get("PYTEST_XDIST_TESTRUNUID", uuid.uuid4().hex)


def build_once(name: str, command: list[str]) -> None:
    """Once in a test run, since a second build would replace files that another worker runs."""
    BUILT.mkdir(parents=True, exist_ok=True)
    stamp = BUILT / f"{name}.built"
    with stamp.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.read_text() != TEST_RUN:
            run(command)
            stamp.write_text(TEST_RUN)


@cache
def java() -> list[str]:
    """The command that runs a class of drivers/."""
    jars = kafka("classpath").strip()
    sources = map(str, DRIVERS.glob("*.java"))
    # Not "path": some of Kafka's dependencies name optional jars in their manifests.
    lints = ["-Xlint:all,-path", "-Werror", "-proc:none"]
    build_once("java", ["javac", *lints, "-cp", jars, "-d", str(BUILT), *sources])
    return ["java", *QUICK_JVM, "-cp", f"{BUILT}:{jars}"]


@cache
def driver(name: str) -> list[str]:
    match name:
        case "java":
            return [*java(), "Driver"]
        case "confluent-kafka":
            return [sys.executable, str(DRIVERS / "confluent_driver.py")]
        case "kcat":
            return [str(DRIVERS / "kcat")]
        case "sarama":
            built = str(BUILT / "sarama")
            source = str(DRIVERS / "sarama")
            build_once(name, ["go", "build", "-C", source, "-buildvcs=false", "-o", built])
            return [built]
        case "kafka-python":
            return [sys.executable, str(DRIVERS / "kafka_python_driver.py")]
        case "kafkajs":
            source = str(DRIVERS / "kafkajs")
            build_once(name, ["npm", "ci", "--prefix", source, "--no-audit", "--no-fund"])
            return ["node", str(DRIVERS / "kafkajs" / "driver.js")]
    raise ValueError(f"there is no driver for {name}")


@cache
def copier(name: str) -> list[str]:
    match name:
        case "java":
            return [*java(), "Copier"]
        case "old-java":
            *command, _classpath = java()
            return [*command, f"{BUILT}:{kafka('old-classpath').strip()}", "Copier"]
        case "confluent-kafka":
            return [sys.executable, str(DRIVERS / "confluent_copier.py")]
        case "sarama":
            return [*driver(name), "copy"]
    raise ValueError(f"there is no copier for {name}")


def stop(process: subprocess.Popen[bytes]) -> None:
    assert process.poll() is None, f"{process.args!r} ended by itself"
    process.terminate()
    # A JVM reports the signal even after an orderly shutdown.
    assert process.wait(PATIENCE_SECONDS) in (0, 128 + signal.SIGTERM)


class Record(NamedTuple):
    partition: int
    offset: int
    line: str


@dataclass
class Member:
    """A running consumer."""

    process: subprocess.Popen[bytes]
    output: Path

    def records(self) -> list[Record]:
        *whole, _partial = self.output.read_text().split("\n")
        fields = (line.split(" ", 2) for line in whole)
        return [Record(int(partition), int(offset), line) for partition, offset, line in fields]

    def lines(self) -> list[str]:
        return [record.line for record in self.records()]

    def leave(self) -> None:
        stop(self.process)


def wait_until_read(lines: list[str], *members: Member) -> None:
    def are_read() -> bool:
        assert all(member.process.poll() is None for member in members), "a consumer ended"
        return set(lines) <= {line for member in members for line in member.lines()}

    wait_until(f"{lines[0][:30]} and the records after it are read", are_read)


def produce(client: str, bootstrap: str, topic: str, lines: list[str], *settings: str) -> None:
    run([*driver(client), "produce", bootstrap, topic, *settings], "\n".join(lines) + "\n")


@contextmanager
def member(command: list[str]) -> Iterator[Member]:
    with tempfile.NamedTemporaryFile() as output, background(command, output.file) as child:
        yield Member(child, Path(output.name))


def consume(
    client: str, bootstrap: str, topic: str, group: str, *more: str
) -> AbstractContextManager[Member]:
    # From the earliest offset, so that a lost commit shows as records that are read again.
    settings = [f"group.id={group}", "auto.offset.reset=earliest", *more]
    return member([*driver(client), "consume", bootstrap, topic, *settings])


def share(client: str, bootstrap: str, topic: str, group: str) -> AbstractContextManager[Member]:
    return member([*driver(client), "share", bootstrap, topic, f"group.id={group}"])


def numbered(label: str, count: int = 200) -> list[str]:
    """Records with keys enough to reach every partition, whatever the client's partitioner."""
    return [f"{label}-{number}:value {number}" for number in range(count)]
