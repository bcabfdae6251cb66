"""A Kafka Streams application with state, at its default guarantee of at-least-once."""

import random
import shutil
import sys
from collections import Counter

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
