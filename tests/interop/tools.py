"""Runs Kafka's own tools and kcat."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

KAFKA = str(Path(__file__).with_name("kafka"))
TIMEOUT_SECONDS = 900
# For a JVM that spends most of its life starting.
QUICK_JVM = ["-Xmx400M", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xshare:auto"]
QUICK_KAFKA = ["env", f"KAFKA_HEAP_OPTS={' '.join(QUICK_JVM)}", KAFKA]


def run(command: list[str], stdin: str = "") -> str:
    """Returns the output of a command that must succeed."""
    done = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        check=False,
        encoding="utf-8",
        timeout=TIMEOUT_SECONDS,
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextmanager
def background(command: list[str], output: IO[bytes] | int) -> Iterator[subprocess.Popen[bytes]]:
    """A process that does not outlive the block."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output) as process:
        try:
            yield process
        finally:
            process.kill()


def kafka(tool: str, *args: str, stdin: str = "") -> str:
    return run([*QUICK_KAFKA, tool, *args], stdin)


def kcat_lines(bootstrap: str, topic: str, line_format: str = "%s") -> Iterator[bytes]:
    """Every record of a topic in kcat's `-f` format, with checksums verified."""
    command = ["timeout", str(TIMEOUT_SECONDS), "kcat", "-C", "-b", bootstrap, "-t", topic]
    command += ["-o", "beginning", "-e", "-q", "-X", "check.crcs=true", "-f", line_format + "\n"]
    with background(command, subprocess.PIPE) as kcat:
        assert kcat.stdout is not None
        yield from (line.removesuffix(b"\n") for line in kcat.stdout)
        assert kcat.wait() == 0, "kcat failed"
