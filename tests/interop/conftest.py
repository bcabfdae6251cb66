"""Fixtures for the tests against stock Kafka clients.

Run them with `pytest tests/interop`. They need Java 17, Maven, Go, Node.js, kcat, Chromium
and the packages in .ci/requirements.txt. CORELANE_BINARY names the program to test, by default
target/release/corelane.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from cluster import Cluster
from tools import kafka

TARGET = Path(__file__).resolve().parents[2] / "target"


@pytest.fixture(scope="session")
def binary() -> Path:
    path = Path(os.environ.get("CORELANE_BINARY", TARGET / "release" / "corelane")).resolve()
    assert path.is_file(), f"{path} is missing; run cargo build --release or set CORELANE_BINARY"
    return path


@pytest.fixture(scope="session", autouse=True)
def kafka_is_installed() -> None:
    """So that no test spends its patience on the download."""
    kafka("install")


@contextmanager
def running_cluster(
    binary: Path, listeners: Sequence[str] = (), settings: str = "", directories: int = 1
) -> Iterator[Cluster]:
    # Not under /tmp, which is often a tmpfs and then has no direct I/O.
    TARGET.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="interop-", dir=TARGET) as directory,
        closing(Cluster(binary, Path(directory), listeners, settings, directories)) as nodes,
    ):
        nodes.start()
        yield nodes


@pytest.fixture
def cluster(binary: Path) -> Iterator[Cluster]:
    """Three fresh nodes, which the test is free to break."""
    with running_cluster(binary) as nodes:
        yield nodes


@pytest.fixture
def cluster_with_fixed_leaders(binary: Path) -> Iterator[Cluster]:
    """As `cluster`, but a leader stays until it fails or a tool moves it."""
    with running_cluster(binary, settings="auto.leader.rebalance.enable=false") as nodes:
        yield nodes


@pytest.fixture(scope="module")
def shared_cluster(binary: Path) -> Iterator[Cluster]:
    """Three nodes for the tests of one file, each of which keeps to its own topics and groups."""
    with running_cluster(binary) as nodes:
        yield nodes
