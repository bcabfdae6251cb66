"""A client that asks for what Corelane lacks is told so, and does not retry until it times out."""

import re
import subprocess

import pytest

from clients import driver
from cluster import PATIENCE_SECONDS, Cluster

pytestmark = pytest.mark.parametrize("client", ["java", "confluent-kafka"])


def failure(client: str, action: str, cluster: Cluster, *settings: str) -> str:
    """The exception that ended the driver, with its causes but without any log line."""
    command = [*driver(client), action, cluster.bootstrap, "orders", *settings]
    done = subprocess.run(
        command, input="", capture_output=True, check=False, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 1, done.stderr
    raised = "\n".join(re.findall(r"^\S.*Exception: .*", done.stderr, re.MULTILINE))
    assert not re.search("timeout|timed.out", raised, re.IGNORECASE), raised
    return raised


def test_transactions_are_refused(client: str, shared_cluster: Cluster) -> None:
    error = failure(client, "produce", shared_cluster, "transactional.id=payments")
    assert "transactions are not supported" in error


def test_the_consumer_group_protocol_is_refused(client: str, shared_cluster: Cluster) -> None:
    settings = ["group.id=billing", "group.protocol=consumer"]
    error = failure(client, "consume", shared_cluster, *settings)
    assert re.search("unsupported|not support", error, re.IGNORECASE), error
