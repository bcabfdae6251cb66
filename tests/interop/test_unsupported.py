"""A client that asks for what Corelane lacks is told so, and does not retry until it times out."""

import re
import subprocess

import pytest

from clients import driver
from cluster import Cluster

# The others have no `consumer` group protocol, and kcat has librdkafka's.
MODERN = ["java", "confluent-kafka"]
# A client that retried would do so for a minute.
GIVE_UP_SECONDS = 45


def failure(client: str, action: str, cluster: Cluster, *settings: str) -> str:
    """The exception that ended the driver, with its causes but without any log line."""
    command = [*driver(client), action, cluster.bootstrap, "orders", *settings]
    done = subprocess.run(
        command, input="", capture_output=True, check=False, text=True, timeout=GIVE_UP_SECONDS
    )
    assert done.returncode == 1, done.stderr
    raised = "\n".join(re.findall(r"(?m)^\S.*(?:Exception|Error): .*", done.stderr))
    assert not re.search("timeout|timed.out", raised, re.IGNORECASE), raised
    return raised


@pytest.mark.parametrize("client", MODERN)
def test_the_consumer_group_protocol_is_refused(client: str, shared_cluster: Cluster) -> None:
    settings = ["group.id=billing", "group.protocol=consumer"]
    error = failure(client, "consume", shared_cluster, *settings)
    assert re.search("unsupported|not support", error, re.IGNORECASE), error
