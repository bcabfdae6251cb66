"""The live page in a browser. Needs chromium on the PATH."""

import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from playwright.sync_api import Browser, Page, expect, sync_playwright

from cluster import PATIENCE_SECONDS, Cluster, wait_until
from conftest import running_cluster

MARKUP = '</bdi></code><script>document.title="x"</script><img src=x>&amp;'
GROUP = f"../{MARKUP}\n#?"
CLIENT = f"{MARKUP}\u2069\u202e"
SHOWN_CLIENT = f"{MARKUP}\ufffd\ufffd"
LONG_TOPIC = "x" * 249
TOKEN = "0123456789abcdef"
# The browser resolves it to this machine, as it would after DNS rebinding.
OTHER_SITE = "other.test"

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    program = shutil.which("chromium")
    assert program, "chromium is not on the PATH"
    rules = f"MAP {OTHER_SITE} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = ["--disable-quic", "--no-proxy-server", f"--host-resolver-rules={rules}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """An error in the page's script, or a breach of its security policy, fails the test."""
    faults: list[str] = []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda it: faults.append(it.text) if "Policy" in it.text else None)
        yield page
    assert not faults


@pytest.fixture(scope="module")
def site(shared_cluster: Cluster) -> Iterator[Cluster]:
    """With 10,000 partitions in `wide`, 220 small topics, and a group that lags by 5,000."""
    bootstrap = {"bootstrap.servers": shared_cluster.bootstrap}
    shared_cluster.create_topic("orders", 2)
    topics = [NewTopic(f"small-{number:03}", 1, 1) for number in range(220)]
    topics += [NewTopic(LONG_TOPIC, 1, 1), NewTopic("wide", 10_000, 1)]
    admin = AdminClient(dict(bootstrap))
    # A few at a time, since all of a request's topics share its timeout.
    for at in range(0, len(topics), 20):
        for created in admin.create_topics(topics[at : at + 20]).values():
            created.result()
    shared_cluster.corelane("produce", "--topic=orders", stdin="order\n" * 5000)
    reset = ["--reset-offsets", "--topic=orders", "--to-earliest", "--execute"]
    shared_cluster.corelane("groups", f"--group={GROUP}", *reset)
    settings = {"group.id": GROUP, "client.id": CLIENT, "enable.auto.commit": False}
    member = Consumer({**bootstrap, **settings})
    member.subscribe(["orders"])
    wait_until("the member reads", lambda: member.poll(0.1) is not None)
    yield shared_cluster
    member.close()


def expect_column(page: Page, section: str, title: str, texts: list[str]) -> None:
    expect(page.locator(f'#{section} td[data-label="{title}"]')).to_have_text(texts)


def figure(page: Page, label: str) -> str:
    return page.locator(f'#totals dt:text-is("{label}") + dd').inner_text()


def wait_for_refresh(page: Page) -> None:
    """The second one starts only when the first is shown."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: request.resource_type == "fetch")


def test_it_shows_the_cluster_and_keeps_names_as_text(site: Cluster, page: Page) -> None:
    page.goto(site.monitor(2))
    expect_column(page, "brokers", "Broker", ["Broker 1", "Broker 2 (this)", "Broker 3"])
    expect_column(page, "brokers", "State", ["up"] * 3)
    expect(page.locator("svg")).to_have_count(2)
    expect(page.locator('#shards [data-label="Load"]').first).to_have_text(re.compile(r"\d%$"))
    name = GROUP.replace("\n", "\ufffd")
    cells = [name, "classic", "Stable", "1", "5,000", "orders: 5,000"]
    expect(page.locator('#groups td:not([data-label="Coordinator"])')).to_have_text(cells)
    assert page.locator("body script, img").count() == 0

    page.get_by_role("link", name=name).click()
    expect_column(page, "members", "Client", [SHOWN_CLIENT])
    assert page.locator("body script, img").count() == 0
    page.get_by_role("link", name="orders").click()
    partitions = site.partitions("orders")
    expect_column(page, "partitions", "Leader", [str(it.leader) for it in partitions])
    expect_column(page, "partitions", "ISR", [", ".join(map(str, it.isr)) for it in partitions])


def test_every_topic_and_each_of_10000_partitions_can_be_found(site: Cluster, page: Page) -> None:
    page.goto(f"{site.monitor(1)}/topics")
    page.get_by_role("link", name="Last").click()
    expect(page.get_by_role("link", name="small-219")).to_be_visible()
    page.get_by_role("searchbox").press_sequentially("SMALL-21")
    expect_column(page, "topics", "Topic", [f"small-21{digit}" for digit in range(10)])
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.get_by_role("link", name="Partitions").click()
    expect(page.locator("#topics td").first).to_have_text("wide")

    page.get_by_role("link", name="wide").click()
    page.locator("#partitions").get_by_role("link", name="Last").click()
    expect_column(page, "partitions", "Partition", [str(it) for it in range(9950, 10_000)])
    expect(page.get_by_role("cell", name="9950")).to_be_in_viewport()
    page.locator("#partitions").get_by_role("searchbox").fill("7777")
    expect_column(page, "partitions", "Partition", ["7777"])

    def seconds_to_load(path: str) -> float:
        started = time.monotonic()
        assert len(site.page(1, path)) < 100_000
        return time.monotonic() - started

    for path in ("/", "/topic?name=wide"):
        # The best of several, since other tests share the cores.
        assert any(seconds_to_load(path) < 1 for _ in range(20)), path

    reply = page.goto(f"{site.monitor(1)}/topic?name=<b>narrow")
    assert reply and reply.status == 404
    expect(page.locator("main")).to_contain_text("No topic is named <b>narrow.")


def test_it_shows_the_clusters_totals_and_who_causes_them(site: Cluster, page: Page) -> None:
    site.create_topic("busy", 3)
    producer = Producer({"bootstrap.servers": site.bootstrap, "client.id": "heavy"})

    def is_counted() -> bool:
        for number in range(3000):
            producer.produce("busy", b"v" * 1000, partition=number % 3)
        assert producer.flush(PATIENCE_SECONDS) == 0
        page.goto(f"{site.monitor(1)}/?paused")
        return figure(page, "Bytes/s in").endswith("MB")

    wait_until("the totals show the load", is_counted)
    megabytes, records, requests = (
        float(figure(page, label).split()[0].replace(",", ""))
        for label in ("Bytes/s in", "Records/s in", "Requests/s")
    )
    assert megabytes * 1e6 / records == pytest.approx(1010, rel=0.1)
    assert requests > 0
    expect(page.locator("#totals")).to_contain_text("Bytes include batch framing")

    page.get_by_role("link", name="Traffic").click()
    for section, busiest in [("clients", "heavy"), ("users", "User:ANONYMOUS"), ("topics", "busy")]:
        expect(page.locator(f"#{section} td").first).to_have_text(busiest)
    page.get_by_role("searchbox").fill("heavy")
    expect_column(page, "clients", "Client", ["heavy"])
    expect(page.locator("#connections tbody tr").first).to_contain_text(
        re.compile(r"heavy.*User:ANONYMOUS from 127\.0\.0\.1:\d+confluent-kafka-python")
    )
    page.get_by_role("link", name="requests").click()
    page.get_by_role("searchbox").fill("<script>")
    expect_column(page, "clients", "Client", [SHOWN_CLIENT])
    assert page.locator("body script, img").count() == 0
    page.get_by_role("searchbox").fill("")
    expect(page.locator("#slow tbody tr").first).to_contain_text(re.compile("to broker [123]"))


def test_it_works_without_a_script(site: Cluster, browser: Browser) -> None:
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(f"{site.monitor(1)}/topic?name=orders")
        search = page.locator("#partitions").get_by_role("searchbox")
        search.fill("1")
        search.press("Enter")
        expect_column(page, "partitions", "Partition", ["1"])
        page.get_by_role("button", name="Show records").click()
        expect(page.locator(".records .value")).to_have_text(["order"] * 20)


# The texts that stick out of their box or of the window, and the numbers that are broken in two.
CLIPPED = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const clipped = [];
  for (let node; (node = walker.nextNode()); ) {
    const range = new Range();
    range.selectNode(node);
    const lines = [...range.getClientRects()];
    const box = node.parentElement.closest("td, dd, figure, section, body").getBoundingClientRect();
    const [left, right] = [Math.max(box.left, 0) - 1, Math.min(box.right, innerWidth) + 1];
    const isBroken = /^[\\d,.]+$/.test(node.data) && lines.length > 1;
    if (isBroken || lines.some((it) => it.left < left || it.right > right)) clipped.push(node.data);
  }
  return clipped;
}"""


def test_nothing_is_clipped_at_any_width(site: Cluster, page: Page) -> None:
    paths = ["", "topics?topics.page=5", "groups", "traffic", "topic?name=wide"]
    for path in [*paths, f"topic?name={LONG_TOPIC}", "topic?name=orders"]:
        page.goto(f"{site.monitor(1)}/{path}")
        if path.endswith("orders"):
            page.get_by_role("button", name="Show records").click()
            expect(page.locator(".records li")).to_have_count(20)
        if path in ("", "groups", "topic?name=orders"):
            expect_column(page, "groups", "Lag in records", ["5,000"])
        for width in (390, 1000, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(CLIPPED) == [], (path, width)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (path, width)


def test_records_are_the_last_committed_ones_and_stay_text(site: Cluster, page: Page) -> None:
    site.create_topic("ledger", 2)
    settings = {"transactional.id": "ledger", "compression.type": "zstd"}
    producer = Producer({"bootstrap.servers": site.bootstrap, **settings})
    producer.init_transactions()

    def send(values: list[bytes], partition: int = 0) -> None:
        producer.begin_transaction()
        for value in values:
            producer.produce("ledger", value, MARKUP, partition=partition, headers={"h": MARKUP})
        assert producer.flush(PATIENCE_SECONDS) == 0

    send([str(number).encode() for number in range(30)])
    producer.commit_transaction()
    send([MARKUP.encode(), b"\x00\xff\xe2\x80\xae", b"y" * 500_000], partition=1)
    producer.commit_transaction()
    send([b"aborted"] * 3000)
    producer.abort_transaction()
    send([b"open"])

    page.goto(f"{site.monitor(3)}/topic?name=ledger")
    page.get_by_role("button", name="Show records").click()
    newest = [f"{'y' * 2048} … 500,000 bytes in all", r"\x00\xff\u{202e}", MARKUP]
    numbers = [str(number) for number in range(29, 9, -1)]
    expect(page.locator(".records .value")).to_have_text(newest + numbers[:17])
    assert page.locator(".records li").first.locator("dd").all_inner_texts()[::2] == [
        MARKUP,
        f"h: {MARKUP}",
    ]
    assert page.locator("body script, img").count() == 0
    page.get_by_label("Partition", exact=True).fill("0")
    page.get_by_role("button", name="Show records").click()
    expect(page.locator(".records .value")).to_have_text(numbers)
    wait_for_refresh(page)
    expect(page.locator(".records .value")).to_have_text(numbers)
    producer.abort_transaction()


def test_another_site_gets_neither_records_nor_clients(site: Cluster, page: Page) -> None:
    own = site.monitor(1)
    other = own.replace("127.0.0.1", OTHER_SITE)
    page.goto(f"{other}/traffic")
    expect(page.locator("#clients")).to_contain_text("Set http.token")
    assert "corelane-monitor" not in page.content()
    page.goto(f"{other}/topic?name=orders")
    ask = "fetch('topic?name=orders', {method: 'POST'}).then(it => it.status)"
    assert page.evaluate(ask) == 403

    form = f'<form method="post" action="{own}/topic?name=orders"><button>Send</button></form>'
    page.route(f"{other}/form", lambda route: route.fulfill(content_type="text/html", body=form))
    page.goto(f"{other}/form")
    page.get_by_role("button").click()
    expect(page.locator("#records")).to_contain_text("Records are shown only to a browser")


def test_a_refresh_keeps_scroll_focus_and_typing_and_outlives_a_restart(
    cluster: Cluster, page: Page
) -> None:
    cluster.create_topic("orders", 40)
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(f"{cluster.monitor(1)}/topics")
    page.get_by_role("link", name="orders").focus()
    cluster.create_topic("first", 1)
    expect_column(page, "topics", "Topic", ["first", "orders"])
    expect(page.get_by_role("link", name="orders")).to_be_focused()

    page.keyboard.press("Enter")
    field = page.get_by_label("Partition", exact=True)
    field.press_sequentially("3")
    page.evaluate("window.isSameDocument = true; scrollTo(0, 1500)")
    wait_for_refresh(page)
    assert page.evaluate("scrollY") == 1500

    def row_in_view() -> str:
        return str(page.evaluate("document.elementFromPoint(99, 9).closest('tr').rowIndex"))

    row, stale = row_in_view(), page.get_by_role("alert")
    cluster.kill(1)
    expect(stale).to_contain_text("The node does not answer. This data is stale")
    expect(stale).to_be_in_viewport()
    assert row_in_view() == row
    cluster.start()
    cluster.wait_until_whole("orders")
    expect(stale).to_be_hidden()
    expect(page.locator("#verdict")).to_have_text(re.compile("^healthy"))
    expect(page.locator("main p.bad")).to_have_count(0)
    assert row_in_view() == row
    assert page.evaluate("window.isSameDocument")
    page.keyboard.type("9")
    expect(field).to_have_value("39")


def test_a_visitor_with_the_token_logs_in_to_see_records(binary: Path, page: Page) -> None:
    settings = f"""
http.token={TOKEN}
listener.name.sasl_plaintext.sasl.enabled.mechanisms=SCRAM-SHA-256,SCRAM-SHA-512
"""
    with running_cluster(binary, ["SASL_PLAINTEXT"], settings) as cluster:
        cluster.create_topic("orders", 1)
        cluster.corelane("produce", "--topic=orders", stdin="private\n")
        cluster.corelane("users", "--add", "reader", stdin="secret\n")
        page.goto(cluster.monitor(1).replace("//", f"//anyone:{TOKEN}@") + "/topic?name=orders")
        page.get_by_label("Kafka user").fill("reader")
        page.get_by_label("Mechanism").select_option("SCRAM-SHA-512 on SASL_PLAINTEXT")
        page.locator("#partitions").get_by_role("searchbox").fill("9")
        expect(page.locator("#partitions")).to_contain_text("Nothing matches.")
        for password, answer in [("wrong", "SASL_AUTHENTICATION_FAILED"), ("secret", "private")]:
            page.get_by_label("Password").fill(password)
            page.get_by_role("button", name="Show records").click()
            expect(page.locator("#answer")).to_contain_text(answer)
        assert "secret" not in page.url
