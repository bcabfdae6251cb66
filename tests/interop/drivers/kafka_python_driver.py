"""The kafka-python driver. ../clients.py describes its arguments and output."""

import signal
import sys
from contextlib import closing
from threading import Event

from kafka import KafkaConsumer, KafkaProducer  # type: ignore[import-untyped]


def produce(topic: str, settings: dict[str, str]) -> None:
    with closing(KafkaProducer(**settings)) as producer:
        if "transactional_id" in settings:
            producer.init_transactions()
            producer.begin_transaction()
        records = [line.encode().split(b":", 1) for line in sys.stdin.read().splitlines()]
        for acknowledgement in [producer.send(topic, value, key) for key, value in records]:
            acknowledgement.get()
        if "transactional_id" in settings:
            producer.commit_transaction()


def consume(topic: str, settings: dict[str, str]) -> None:
    stop = Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    with closing(KafkaConsumer(topic, **settings)) as consumer:
        while not stop.is_set():
            for records in consumer.poll(timeout_ms=200).values():
                for read in records:
                    line = b"%s:%s" % (read.key, b"NULL" if read.value is None else read.value)
                    print(read.partition, read.offset, line.decode(), flush=True)


if __name__ == "__main__":
    action, bootstrap, topic, *pairs = sys.argv[1:]
    settings = {"bootstrap_servers": bootstrap}
    for key, value in (pair.split("=", 1) for pair in pairs):
        settings[key.replace(".", "_")] = value
    {"produce": produce, "consume": consume}[action](topic, settings)
