"""The confluent-kafka copier. ../clients.py describes its arguments."""

import signal
import sys
from contextlib import closing
from threading import Event

from confluent_kafka import Consumer, KafkaException, Message, Producer, TopicPartition


def write(producer: Producer, consumer: Consumer, topic: str, records: list[Message]) -> None:
    producer.begin_transaction()
    following = {}
    for record in records:
        if error := record.error():
            raise KafkaException(error)
        partition, offset = record.partition(), record.offset()
        assert partition is not None and offset is not None
        producer.produce(topic, record.value(), record.key())
        following[partition] = TopicPartition("source", partition, offset + 1)
    producer.send_offsets_to_transaction([*following.values()], consumer.consumer_group_metadata())


def copy(bootstrap: str, name: str) -> None:
    stop = Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    # librdkafka waits for a group coordinator that it has dropped, until a connection closes.
    writing = {"transactional.id": name, "connections.max.idle.ms": "10000"}
    producer = Producer({"bootstrap.servers": bootstrap, **writing})
    producer.init_transactions()
    reading = {"group.id": name, "auto.offset.reset": "earliest", "enable.auto.commit": "false"}
    with closing(Consumer({"bootstrap.servers": bootstrap, **reading})) as consumer:
        consumer.subscribe(["source"])
        count = 0
        while not stop.is_set():
            if not (records := consumer.consume(20, 0.1)):
                continue
            if count % 4 == 0:
                write(producer, consumer, name, records)
                producer.flush()
                producer.abort_transaction()
            write(producer, consumer, name, records)
            producer.commit_transaction()
            count += 1


if __name__ == "__main__":
    copy(*sys.argv[1:])
