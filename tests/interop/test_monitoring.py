"""The metrics, alerts and dashboard under Prometheus's checks. Needs promtool on the PATH."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from confluent_kafka import Consumer, Producer

from cluster import NODES, Cluster, wait_until
from tools import run

DOCS = Path(__file__).resolve().parents[2] / "docs"
ALERTS = DOCS / "monitoring" / "alerts.yml"
NEEDS_TLS = "corelane_certificate_expiry_timestamp_seconds"
GROUP = '</bdi><script>document.title="x"</script>"} 1\nfake_metric{a="\\'
CLIENT = "<img src=x onerror=document.write(1)>&amp;\u202e"


@pytest.fixture(scope="module")
def watched(shared_cluster: Cluster) -> Iterator[Cluster]:
    """With a group that has a member, and has left 4 of 6 records uncommitted, and with an open
    transaction in another topic."""
    shared_cluster.create_topic("orders", 2)
    shared_cluster.corelane("produce", "--topic=orders", stdin="order\n" * 6)
    reset = ["--reset-offsets", "--topic=orders", "--to-offset=1", "--execute"]
    shared_cluster.corelane("groups", f"--group={GROUP}", *reset)
    member = Consumer(
        {
            "bootstrap.servers": shared_cluster.bootstrap,
            "group.id": GROUP,
            "client.id": CLIENT,
            "enable.auto.commit": False,
        }
    )
    member.subscribe(["orders"])
    wait_until("the member reads", lambda: member.poll(0.1) is not None)
    shared_cluster.create_topic("payments", 1)
    producer = Producer(
        {
            "bootstrap.servers": shared_cluster.bootstrap,
            "transactional.id": "payments",
            "transaction.timeout.ms": 900_000,
        }
    )
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce("payments", b"open")
    producer.flush()
    yield shared_cluster
    member.close()


def get(url: str) -> str:
    with build_opener(ProxyHandler({})).open(url) as reply:
        return str(reply.read().decode())


def metrics(cluster: Cluster) -> list[str]:
    texts: list[str] = []

    def have_the_group() -> bool:
        texts[:] = [get(f"{cluster.monitor(node)}/metrics") for node in NODES]
        return any("\ncorelane_consumer_lag_records{" in text for text in texts)

    wait_until("the group is in the metrics", have_the_group)
    return texts


def test_metrics_are_well_formed_and_documented(watched: Cluster) -> None:
    texts, page = metrics(watched), (DOCS / "monitoring.md").read_text()
    for text in texts:
        run(["promtool", "check", "metrics"], text)
        assert "\nfake_metric" not in text
    served = set(re.findall(r"(?m)^# TYPE (\w+)", "".join(texts)))
    assert served | {NEEDS_TLS} == set(re.findall(r"`((?:corelane|process)_\w+)`", page))


def test_alerts_and_dashboard_are_valid_and_use_served_metrics(
    watched: Cluster, tmp_path: Path
) -> None:
    dashboard = json.loads((DOCS / "monitoring" / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    rules = [
        {"record": f"panel_{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries)
    ]
    (tmp_path / "panels.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    run(["promtool", "check", "rules", str(ALERTS), str(tmp_path / "panels.yml")])
    run(["promtool", "test", "rules", str(Path(__file__).with_name("alerts_test.yml"))])

    used = set(re.findall(r"(?:corelane|process)_\w+", ALERTS.read_text() + " ".join(queries)))
    assert used - set(re.findall(r"(?m)^\w+", "".join(metrics(watched)))) == {NEEDS_TLS}


def test_every_kind_of_problem_is_documented_and_raises_an_alert(watched: Cluster) -> None:
    kinds = set(re.findall(r'kind="(.*?)"', "".join(metrics(watched))))
    assert kinds == set("|".join(re.findall(r'kind=~?"(.*?)"', ALERTS.read_text())).split("|"))
    health = (DOCS / "monitoring.md").read_text().split("\n## Health\n")[1].split("\n## ")[0]
    assert kinds == set(re.findall(r"(?m)^\| `([a-z-]+)` \|", health))
