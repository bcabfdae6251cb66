"""Kafka's tools that move partitions and leaders, and that show and change the quorum."""

import json
import re
from pathlib import Path

from cluster import Cluster, wait_until
from conftest import running_cluster
from tools import kcat_lines


def test_a_throttled_reassignment_is_listed_cancelled_and_then_done(
    cluster_with_fixed_leaders: Cluster, tmp_path: Path
) -> None:
    cluster, plan = cluster_with_fixed_leaders, tmp_path / "plan.json"
    move = {"topic": "orders", "partition": 0, "replicas": [3, 2, 1]}
    plan.write_text(json.dumps({"version": 1, "partitions": [move]}))

    def reassign(*args: str) -> str:
        return cluster.tool("reassign-partitions", f"--reassignment-json-file={plan}", *args)

    cluster.corelane("topics", "--create", "--topic=orders", "--replica-assignment=1")
    # Several batches: the first always passes, and at a byte a second the next one never does.
    values = [f"{number:01000}" for number in range(3000)]
    cluster.corelane("produce", "--topic=orders", stdin="\n".join(values) + "\n")

    assert "Successfully started" in reassign("--execute", "--throttle=1")
    listed = cluster.tool("reassign-partitions", "--list")
    assert "orders-0: replicas: 3,2,1. adding: 3,2." in listed
    assert "Successfully cancelled" in reassign("--cancel")
    assert cluster.partitions("orders")[0].replicas == [1]

    reassign("--execute", "--throttle=50000000")
    cluster.wait_until_whole("orders")
    assert "orders-0 is completed" in reassign("--verify")
    for entity in ("--topic=orders", "--broker=1"):
        assert "throttled" not in cluster.corelane("configs", "--describe", entity)

    flags = ["--election-type=preferred", "--topic=orders", "--partition=0"]
    assert "Successfully completed" in cluster.tool("leader-election", *flags)
    wait_until("broker 3 leads", lambda: cluster.partitions("orders")[0].leader == 3)
    assert [line.decode() for line in kcat_lines(cluster.bootstrap, "orders")] == values


def test_replicas_move_between_directories_and_a_new_one_ends_in_the_planned_one(
    binary: Path, tmp_path: Path
) -> None:
    with running_cluster(binary, directories=2) as cluster:
        plan = tmp_path / "plan.json"

        def reassign(*args: str) -> str:
            return cluster.tool("reassign-partitions", f"--reassignment-json-file={plan}", *args)

        def places() -> list[tuple[int, str, str | None]]:
            rows = json.loads(cluster.corelane("replicas", "list", "--topic=orders", "--json"))
            return [(row["broker"], row["log_dir"], row["moving_to"]) for row in rows]

        def write_plan(targets: dict[int, str]) -> None:
            move = {"replicas": list(targets), "log_dirs": list(targets.values())}
            partitions = [{"topic": "orders", "partition": 0, **move}]
            plan.write_text(json.dumps({"version": 1, "partitions": partitions}))

        cluster.corelane("topics", "--create", "--topic=orders", "--replica-assignment=1")
        values = [f"{number:01000}" for number in range(3000)]
        cluster.corelane("produce", "--topic=orders", stdin="\n".join(values) + "\n")
        first, second = map(str, cluster.data_dirs(1))
        write_plan({1: second})
        started = reassign("--execute", "--replica-alter-log-dirs-throttle=1")
        assert "Successfully started moving log directory" in started
        assert places() == [(1, first, second)]
        assert '"isFuture":true' in cluster.tool("log-dirs", "--describe", "--broker-list=1")
        assert f"moving log directory to {first} " in reassign("--cancel")
        assert places() == [(1, first, None)]

        # Left to itself, broker 2 would choose its first directory.
        targets = {node: str(cluster.data_dirs(node)[1]) for node in (1, 2)}
        write_plan(targets)
        reassign("--execute", "--replica-alter-log-dirs-throttle=50000000")
        wanted = [(node, path, None) for node, path in targets.items()]
        wait_until("both replicas are in place", lambda: places() == wanted)
        cluster.wait_until_whole("orders")
        verified = reassign("--verify")
        assert verified.count("completed successfully") == 2, verified
        assert "alter.log.dirs" not in cluster.corelane("configs", "--describe", "--broker=1")
        assert [line.decode() for line in kcat_lines(cluster.bootstrap, "orders")] == values


def test_metadata_quorum_shows_the_voters_and_removes_one(shared_cluster: Cluster) -> None:
    def nodes(status: str, heading: str) -> list[dict[str, object]]:
        found = re.search(rf"^{heading}: +(.*)$", status, re.MULTILINE)
        assert found, status
        return list(json.loads(found[1]))

    status = shared_cluster.tool("metadata-quorum", "describe", "--status")
    voters = nodes(status, "CurrentVoters")
    assert [voter["id"] for voter in voters] == [1, 2, 3]
    assert all("CONTROLLER://127.0.0.1:" in str(voter["endpoints"]) for voter in voters)

    flags = ["--controller-id=3", f"--controller-directory-id={voters[2]['directoryId']}"]
    shared_cluster.tool("metadata-quorum", "remove-controller", *flags)
    rows = shared_cluster.tool("metadata-quorum", "describe", "--replication").splitlines()[1:]
    assert [row.split()[-1] for row in rows] == ["Leader", "Follower", "Observer"]
    assert rows[2].split()[0] == "3"
