"""Requests to one node. librdkafka would choose the node, and hides leader epochs."""

import io
import socket
import struct
from dataclasses import dataclass

from .machine import BenchError

METADATA_KEY = 3
# The first version with leader epochs.
METADATA_VERSION = 7
TIMEOUT_SECONDS = 5
REASSIGN_KEY = 45
# A whole request: the key, the version, a correlation id and no client id.
API_VERSIONS = struct.pack(">hhih", 18, 0, 1, -1)


@dataclass(frozen=True)
class Partition:
    leader: int
    leader_epoch: int
    replicas: list[int]
    isr: list[int]

    @property
    def is_whole(self) -> bool:
        return self.leader >= 0 and len(self.isr) == len(self.replicas)


class Reply(io.BytesIO):
    def number(self, size: int = 4) -> int:
        return int.from_bytes(self.read(size), signed=True)

    def numbers(self) -> list[int]:
        return [self.number() for _ in range(self.number())]

    def skip_text(self) -> None:
        self.read(max(self.number(2), 0))


def partitions(port: int, topic: str) -> list[Partition]:
    """Empty if the node does not answer or does not know the topic."""
    return ask(port, topic)[1]


def brokers(port: int) -> int:
    """How many the node knows to be alive."""
    return ask(port, "none")[0]


def ask(port: int, topic: str) -> tuple[int, list[Partition]]:
    name = topic.encode()
    header = struct.pack(">hhih", METADATA_KEY, METADATA_VERSION, 1, -1)
    request = header + struct.pack(f">ih{len(name)}s?", 1, len(name), name, False)
    try:
        with socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS) as connection:
            body = exchange(connection, request)
    except OSError:
        return 0, []
    return decode(Reply(body)) if body else (0, [])


def exchange(connection: socket.socket, request: bytes) -> bytes:
    """The reply, or nothing if it is cut short."""
    connection.sendall(len(request).to_bytes(4) + request)
    with connection.makefile("rb") as stream:
        size = int.from_bytes(stream.read(4))
        body = stream.read(size)
    return body if len(body) == size else b""


def reassign(port: int, topic: str, replicas: list[list[int]]) -> None:
    """Starts the moves. The name and the lists are short enough for lengths of one byte."""
    request = struct.pack(">hhihxi", REASSIGN_KEY, 0, 1, -1, 1000 * TIMEOUT_SECONDS)
    request += bytes([2, len(topic) + 1]) + topic.encode() + bytes([len(replicas) + 1])
    for index, nodes in enumerate(replicas):
        request += struct.pack(f">iB{len(nodes)}ix", index, len(nodes) + 1, *nodes)
    with socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS) as connection:
        reply = exchange(connection, request + bytes(2))
    # The error code follows the correlation id, the header's tags and the throttle time.
    if reply[9:11] != bytes(2):
        raise BenchError(f"the reassignment was refused: {reply!r}")


def decode(reply: Reply) -> tuple[int, list[Partition]]:
    reply.read(4 + 4)  # correlation id, throttle time
    broker_count = reply.number()
    for _ in range(broker_count):
        reply.read(4)  # broker id
        reply.skip_text()  # host
        reply.read(4)  # port
        reply.skip_text()  # rack
    reply.skip_text()  # cluster id
    reply.read(4 + 4 + 2)  # controller, count of topics, error
    reply.skip_text()  # topic
    reply.read(1)  # is internal
    found = []
    for _ in range(reply.number()):
        reply.read(2 + 4)  # error, index
        found.append(Partition(reply.number(), reply.number(), reply.numbers(), reply.numbers()))
        reply.numbers()  # offline replicas
    return broker_count, found
