"""The live page in a browser, and the metrics, alerts and dashboard under Prometheus's checks.

Needs chromium and promtool on the PATH.
"""

import json
import os
import re
from collections.abc import Iterator
from html.parser import HTMLParser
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


class Page(HTMLParser):
    """What the browser made of a page: its kinds of element, and each section's rows of text."""

    def __init__(self, url: str, profile: Path) -> None:
        super().__init__()
        self.tags: list[str] = []
        self.rows: dict[str | None, list[list[str]]] = {}
        self._section: str | None = None
        self._is_in_cell = False
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
        flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        flags += ["--no-proxy-server", f"--user-data-dir={profile}"]
        # It does not start as root otherwise.
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        self.feed(run(["chromium", *flags, "--dump-dom", url]))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.tags.append(tag)
        if tag == "section":
            self._section = dict(attrs)["id"]
        elif tag == "tr":
            self.rows.setdefault(self._section, []).append([])
        elif tag in ("td", "th"):
            self.rows[self._section][-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag: str) -> None:
        self._is_in_cell &= tag not in ("td", "th")

    def handle_data(self, data: str) -> None:
        if self._is_in_cell:
            self.rows[self._section][-1][-1] += data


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


def test_the_page_shows_the_cluster_and_keeps_names_as_text(
    watched: Cluster, tmp_path: Path
) -> None:
    url = watched.monitor(2)
    wait_until("the group is on the page", lambda: "onerror" in get(url))
    page = Page(f"{url}/?paused", tmp_path)
    assert not {"script", "img"} & set(page.tags)
    assert page.tags.count("svg") == 2
    (group,) = page.rows["groups"][1:]
    assert group[:3] == [GROUP.replace("\n", "\ufffd"), "classic", "Stable"]
    assert group[4:] == [CLIENT, "4", "orders: 4"]
    assert [row[:2] for row in page.rows["brokers"][1:]] == [
        ["1", "up"],
        ["2 (this)", "up"],
        ["3", "up"],
    ]
    assert page.rows["shards"][1][1].endswith("%")
    assert page.rows["topics"][1][:3] == ["orders", "healthy", "2"]

    shown = Page(f"{url}/?topic=orders&paused", tmp_path).rows["partitions"][1:]
    assert [(row[0], row[2], row[4]) for row in shown] == [
        (str(p.partition), str(p.leader), ", ".join(map(str, p.isr)))
        for p in watched.partitions("orders")
    ]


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
