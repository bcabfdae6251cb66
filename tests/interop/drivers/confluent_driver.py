"""The confluent-kafka driver. ../clients.py describes its arguments and output."""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from threading import Event
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, ShareConsumer


def give_up_if_refused(error: KafkaError) -> None:
    """librdkafka would try a wrong password or a bad certificate again for ever."""
    if error.name() in ("_AUTHENTICATION", "_SSL") or "alert" in error.str():
        print(error, file=sys.stderr, flush=True)
        # An exception from here would wait for the end of `flush`.
        os._exit(1)


def produce(topic: str, settings: dict[str, Any]) -> None:
    producer = Producer(settings)
    if "transactional.id" in settings:
        producer.init_transactions()
        producer.begin_transaction()
    outcomes: list[KafkaError | None] = []
    for line in sys.stdin.read().splitlines():
        key, value = line.encode().split(b":", 1)
        producer.produce(topic, value, key, on_delivery=lambda error, _: outcomes.append(error))
    producer.flush()
    if any(outcomes):
        sys.exit(f"not every record was delivered: {outcomes}")
    if "transactional.id" in settings:
        producer.commit_transaction()


def print_until_stopped(poll: Callable[[], Iterable[Message]]) -> None:
    stop = Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    while not stop.is_set():
        for read in poll():
            if error := read.error():
                raise KafkaException(error)
            line = b"%s:%s" % (read.key(), b"NULL" if read.value() is None else read.value())
            print(read.partition(), read.offset(), line.decode(), flush=True)


def consume(topic: str, settings: dict[str, Any]) -> None:
    with closing(Consumer(settings)) as consumer:
        consumer.subscribe([topic])
        print_until_stopped(lambda: [] if (read := consumer.poll(0.2)) is None else [read])


def share(topic: str, settings: dict[str, Any]) -> None:
    with closing(ShareConsumer(settings)) as consumer:
        consumer.subscribe([topic])
        print_until_stopped(lambda: consumer.poll(0.2))


if __name__ == "__main__":
    action, bootstrap, topic, *pairs = sys.argv[1:]
    settings = {"bootstrap.servers": bootstrap} | dict(pair.split("=", 1) for pair in pairs)
    {"produce": produce, "consume": consume, "share": share}[action](
        topic, settings | {"error_cb": give_up_if_refused}
    )
