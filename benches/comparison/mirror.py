"""Copies a backlog out of a Kafka: with MirrorMaker 2 into Kafka, and with `corelane mirror`."""

import subprocess
import time
from dataclasses import replace

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from .bench import Bench, Samples
from .cluster import QUIET, Kafka
from .generator import LAUNCHER
from .loads import topic_numbers
from .machine import BenchError
from .results import value

# As the generator's workload `replay` writes them.
PARTITIONS = 16
RECORD_BYTES = 1024
# The ports of the system under test come first.
SOURCE_PORT_OFFSET = 4
# Starting and warming up are not timed.
UNTIMED_SHARE = 0.25
POLL_SECONDS = 0.05
# Large batches and the kernel's own buffer sizes are what helps it.
MIRROR_MAKER = """
clusters={source},target
{source}.bootstrap.servers={source_servers}
target.bootstrap.servers={target_servers}
{source}->target.enabled=true
topics={topic}
replication.policy.class=org.apache.kafka.connect.mirror.IdentityReplicationPolicy
emit.heartbeats.enabled=false
emit.checkpoints.enabled=false
sync.topic.acls.enabled=false
{source}.consumer.receive.buffer.bytes=-1
target.producer.send.buffer.bytes=-1
target.producer.batch.size=524288
offset.storage.partitions=1
status.storage.partitions=1
"""
# The topics that it creates, by what comes before their `replication.factor`.
ITS_TOPICS = ("", "offset-syncs.topic.", "checkpoints.topic.", "heartbeats.topic.")
CONNECTS_TOPICS = ("config.storage.", "offset.storage.", "status.storage.")


def records_in(admin: AdminClient, topic: str) -> int:
    latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
    wanted = {TopicPartition(topic, index): latest for index in range(PARTITIONS)}
    try:
        return sum(end.result().offset for end in admin.list_offsets(wanted).values())
    except KafkaException:
        return 0


def command(bench: Bench, source: Kafka, topic: str) -> list[str]:
    if not bench.system.is_kafka:
        return bench.tool("mirror", "--from", source.servers, "--topic", topic)
    servers = {"source_servers": source.servers, "target_servers": bench.cluster.servers}
    factors = (*ITS_TOPICS, *CONNECTS_TOPICS)
    settings = source.directory / "mm2.properties"
    settings.write_text(
        MIRROR_MAKER.format(source=topic, topic=topic, **servers)
        + "".join(f"{prefix}replication.factor=1\n" for prefix in factors)
    )
    heap = "KAFKA_HEAP_OPTS=-Xms1G -Xmx1G"
    return bench.on_generator_cores(
        "env", heap, LAUNCHER, "mirror-maker", settings, "--clusters=target"
    )


def trial(bench: Bench) -> Samples:
    """The source shares the copier's core, and has the backlog in the page cache."""
    target, topic = bench.cluster, bench.topic(f"mirror-{next(topic_numbers)}")
    layout = replace(target.layout, broker_cores=target.layout.generator_cores)
    source = Kafka(bench.scratch / "source", target.first_port + SOURCE_PORT_OFFSET, layout)
    source.overrides = {"offsets.topic.replication.factor": "1", "socket.send.buffer.bytes": "-1"}
    # Two clusters that are formatted alike would be taken for one.
    source.launcher = ("env", "KAFKA_CLUSTER_ID=Y29yZWxhbmUtc291cmNlLQ")
    with source.running():
        backlog = ["--workload=replay", f"--backlog={bench.plan.megabytes}", "--no-verify"]
        place = [f"--topic={topic}", f"--bootstrap-server={source.servers}"]
        value(bench.generator.run([*backlog, *place]), "mb_per_second")
        total = records_in(AdminClient({"bootstrap.servers": source.servers, **QUIET}), topic)
        admin = AdminClient({"bootstrap.servers": target.servers, **QUIET})
        bench.settle()
        with subprocess.Popen(command(bench, source, topic), stdout=subprocess.DEVNULL) as copier:
            seen: list[tuple[float, int]] = []

            def is_copied() -> bool:
                if copier.poll() is not None:
                    raise BenchError("the copier stopped")
                count = records_in(admin, topic) if target.partitions(1, topic) else 0
                seen.append((time.monotonic(), count))
                return count >= total

            try:
                target.wait("the backlog is copied", is_copied, POLL_SECONDS)
            finally:
                copier.kill()
    began, before = next(it for it in seen if it[1] >= total * UNTIMED_SHARE)
    if before >= total:
        raise BenchError("the backlog is too small to time; raise --megabytes")
    megabytes = (total - before) * RECORD_BYTES / 1e6
    yield "mirror", {"void": [], "mb_per_second": megabytes / (seen[-1][0] - began)}
