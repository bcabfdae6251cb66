"""A Kafka Streams application with state, at-least-once and exactly-once."""

import random
import shutil
import sys
from collections import Counter
from collections.abc import Callable

from clients import java, produce, stop
from cluster import NODES, Cluster, wait_until
from groups import Group, offsets
from tools import background, kcat_lines

PARTITIONS = 3
REPARTITION = "wordcount-store-repartition"


def latest_counts(cluster: Cluster) -> dict[str, int]:
    updates = (line.split() for line in kcat_lines(cluster.bootstrap, "counts", "%k %s"))
    return {word.decode(): int(count) for word, count in updates}


def test_word_count_is_right_across_restarts(cluster: Cluster) -> None:
    cluster.create_topic("lines", PARTITIONS)
    cluster.create_topic("counts", PARTITIONS, "cleanup.policy=compact")
    state = cluster.directory / "streams-state"
    words = [f"word{number}" for number in range(50)]
    chance = random.Random(1)
    expected: Counter[str] = Counter()

    def count_more_lines() -> None:
        lines = [chance.choices(words, k=8) for _ in range(300)]
        expected.update(word for line in lines for word in line)
        keyed = [f"{number}:{' '.join(line)}" for number, line in enumerate(lines)]
        produce("kcat", cluster.bootstrap, "lines", keyed)

        command = [*java(), "WordCount", cluster.bootstrap, str(state)]
        with background(command, sys.stderr.fileno()) as application:
            wait_until("the counts are right", lambda: latest_counts(cluster) == expected)
            Group(cluster.bootstrap, "wordcount").wait_until_caught_up("lines", PARTITIONS)
            ends = offsets(cluster.bootstrap, REPARTITION, PARTITIONS)
            wait_until(
                "the application has deleted the records that it is done with",
                lambda: offsets(cluster.bootstrap, REPARTITION, PARTITIONS, -2) == ends,
            )
            stop(application)
        assert latest_counts(cluster) == expected
        # So that the next run must rebuild its counts from the changelog topic.
        shutil.rmtree(state)

    count_more_lines()
    count_more_lines()

    for node in NODES:
        cluster.kill(node)
    cluster.start()
    for topic in ("lines", "counts"):
        cluster.wait_until_whole(topic)
    count_more_lines()


def test_exactly_once_counts_each_word_once_although_brokers_die(cluster: Cluster) -> None:
    for topic in ("lines", "counts"):
        cluster.create_topic(topic, PARTITIONS)
    expected: Counter[str] = Counter()

    def send_lines() -> None:
        lines = [[f"word{(number * step) % 50}" for step in range(8)] for number in range(2000)]
        expected.update(word for line in lines for word in line)
        keyed = [f"{number}:{' '.join(line)}" for number, line in enumerate(lines)]
        produce("kcat", cluster.bootstrap, "lines", keyed, "enable.idempotence=true")

    def is_open() -> bool:
        return any(it["state"] == "Ongoing" for it in cluster.transactions("list"))

    def coordinator() -> int | None:
        return int(cluster.transactions("list")[0]["coordinator"])

    victims: list[Callable[[], int | None]] = [
        coordinator,
        lambda: cluster.partitions("counts")[0].leader,
    ]
    state = cluster.directory / "streams-state"
    command = [*java(), "WordCount", cluster.bootstrap, str(state), "exactly_once_v2"]
    with background(command, sys.stderr.fileno()) as application:
        send_lines()
        wait_until("the counts are right", lambda: latest_counts(cluster) == expected)
        for victim in victims:
            node = victim()
            assert node is not None
            send_lines()
            while not is_open():
                assert application.poll() is None
                send_lines()
            cluster.kill(node)
            send_lines()
            wait_until("the counts are right", lambda: latest_counts(cluster) == expected)
            cluster.start()
            cluster.wait_until_whole("counts", "__transaction_state", "__consumer_offsets")
        stop(application)
    assert latest_counts(cluster) == expected
