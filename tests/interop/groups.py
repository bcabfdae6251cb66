"""Watches a consumer group from outside, through librdkafka's admin client."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from confluent_kafka import (
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    KafkaException,
)
from confluent_kafka.admin import AdminClient

from cluster import wait_until

REQUEST_SECONDS = 5


def offsets(bootstrap: str, topic: str, partitions: int, timestamp: int = -1) -> dict[int, int]:
    """Where each partition ends or, with a timestamp of -2, starts."""
    queries = [f"-t{topic}:{partition}:{timestamp}" for partition in range(partitions)]
    command, answers = ["kcat", "-Q", "-b", bootstrap, *queries], []

    def is_answered() -> bool:
        answers.append(subprocess.run(command, stdout=subprocess.PIPE, check=False, text=True))
        return answers[-1].returncode == 0

    wait_until(f"every partition of {topic} has a leader that serves", is_answered)
    rows = map(str.split, answers[-1].stdout.splitlines())
    return {int(partition.strip("[]")): int(offset) for _, partition, _, offset in rows}


@dataclass
class Group:
    bootstrap: str
    name: str

    def _ask(self, request: Callable[[AdminClient], Any]) -> Any:
        """Asks until a coordinator answers, each time with a client that remembers none."""
        answers = []

        def is_answered() -> bool:
            admin = AdminClient({"bootstrap.servers": self.bootstrap, "log_level": 0})
            try:
                answers.append(request(admin)[self.name].result())
            except KafkaException as error:
                print(f"asking about group {self.name}: {error}")
            return bool(answers)

        wait_until(f"the coordinator of {self.name} answers", is_answered)
        return answers[0]

    def _describe(self) -> Any:
        return self._ask(
            lambda admin: admin.describe_consumer_groups(
                [self.name], request_timeout=REQUEST_SECONDS
            )
        )

    def coordinator(self) -> int:
        return int(self._describe().coordinator.id)

    def shares(self) -> list[list[int]] | None:
        """Each member's partitions, unless the group is rebalancing."""
        group = self._describe()
        if group.state not in (ConsumerGroupState.STABLE, ConsumerGroupState.EMPTY):
            return None
        assigned = (member.assignment.topic_partitions for member in group.members)
        return sorted(sorted(each.partition for each in share) for share in assigned)

    def committed(self, topic: str) -> dict[int, int]:
        everything = [ConsumerGroupTopicPartitions(self.name)]
        answer = self._ask(
            lambda admin: admin.list_consumer_group_offsets(
                everything, request_timeout=REQUEST_SECONDS
            )
        )
        return {p.partition: p.offset for p in answer.topic_partitions if p.topic == topic}

    def wait_until_shared(self, *shares: list[int]) -> None:
        wait_until(f"the members have {shares}", lambda: self.shares() == list(shares))

    def wait_until_caught_up(self, topic: str, partitions: int) -> None:
        ends = offsets(self.bootstrap, topic, partitions)
        wait_until(f"{self.name} has committed {ends}", lambda: self.committed(topic) == ends)
