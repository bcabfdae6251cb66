"""librdkafka at its defaults, as the witness of what an event costs."""

import os
import threading
import time
from functools import partial
from types import TracebackType
from typing import Self

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition

from comparison.cluster import PATIENCE_SECONDS, QUIET
from comparison.machine import BenchError

RECORD_BYTES = 1024
KEY_BYTES = 8
TICK_SECONDS = 0.005
# A probe flows while no record has waited for longer than this.
FLOWING_SECONDS = 0.2


class Probe:
    """Sends records to the partitions in turn, on time however many wait, and times each."""

    def __init__(self, servers: str, topic: str, partitions: int, rate: int, acks: int) -> None:
        self.producer = Producer({"bootstrap.servers": servers, "acks": acks, **QUIET})
        self.topic, self.partitions, self.rate, self.acks = topic, partitions, rate, acks
        self.sent = 0
        self.failed = 0
        self.acknowledged: set[bytes] = set()
        # When each unanswered record was due, oldest first.
        self.waiting: dict[bytes, float] = {}
        self.oldest_due = 0.0
        self.gap = 0.0
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.run, daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.stopping.set()
        self.thread.join()
        if kind is None and self.producer.flush(PATIENCE_SECONDS) > 0:
            raise BenchError("some records were never answered")

    def run(self) -> None:
        value, started = os.urandom(RECORD_BYTES), time.monotonic()
        while not self.stopping.is_set():
            while (due := started + self.sent / self.rate) <= time.monotonic():
                key = (2 * self.sent + (self.acks == 1)).to_bytes(KEY_BYTES)
                partition, answer = self.sent % self.partitions, partial(self.on_answer, key)
                try:
                    self.producer.produce(self.topic, value, key, partition, on_delivery=answer)
                except BufferError:
                    break
                self.waiting[key] = due
                self.sent += 1
            self.producer.poll(TICK_SECONDS)
            self.oldest_due = next(iter(self.waiting.values()), due)

    def on_answer(self, key: bytes, error: KafkaError | None, _: object) -> None:
        self.gap = max(self.gap, time.monotonic() - self.waiting.pop(key))
        if error:
            self.failed += 1
        else:
            self.acknowledged.add(key)

    def has_passed(self, moment: float) -> bool:
        """Whether all that was due by `moment` is answered, and nothing has waited long since."""
        return self.oldest_due > max(moment, time.monotonic() - FLOWING_SECONDS)


def write_one(servers: str, topic: str, key: bytes) -> None:
    producer = Producer({"bootstrap.servers": servers, "acks": -1, "linger.ms": 0, **QUIET})
    errors: list[KafkaError | None] = []
    producer.produce(topic, b"", key, 0, on_delivery=lambda error, _: errors.append(error))
    producer.flush(PATIENCE_SECONDS)
    if errors != [None]:
        raise BenchError(f"a record for {topic} was not acknowledged: {errors}")


def missing_keys(servers: str, topic: str, partitions: int, keys: set[bytes]) -> set[bytes]:
    """Reads the topic until it has met all of `keys`, or the end of every partition."""
    settings = {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True}
    consumer = Consumer({"bootstrap.servers": servers, **settings, **QUIET})
    try:
        # Assigned a partition whose leader it does not know, librdkafka backs off for 0.5 s.
        consumer.list_topics(topic, PATIENCE_SECONDS)
        consumer.assign([TopicPartition(topic, i, OFFSET_BEGINNING) for i in range(partitions)])
        missing = set(keys)
        ended: set[int | None] = set()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while missing and len(ended) < partitions:
            if time.monotonic() > deadline:
                raise BenchError(f"{topic} could not be read back")
            for message in consumer.consume(1000, TICK_SECONDS):
                if (error := message.error()) is None:
                    missing.discard(message.key() or b"")
                elif error.code() == KafkaError._PARTITION_EOF:
                    ended.add(message.partition())
        return missing
    finally:
        consumer.close()
