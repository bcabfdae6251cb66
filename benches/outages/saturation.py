"""The events that need all the load that a cluster takes, and the data that it leaves."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

from comparison.cluster import NODES, Cluster
from comparison.generator import Generator
from comparison.machine import BenchError, say
from comparison.results import Report

from .clients import missing_keys, write_one
from .faults import REPLICATED, choose_victim, spread, topic_numbers
from .table import Figures

TOPIC = "saturation"
SEGMENT_BYTES = 16 << 20
FILL_SECONDS = 10
# The node is killed this long into a load, so that its journals and caches are in use.
LOADED_SECONDS = 4


class Saturation:
    """One topic, which retention holds at a little over `stored_bytes` on each node."""

    def __init__(
        self, cluster: Cluster, generator: Generator, partitions: int, stored_bytes: int
    ) -> None:
        self.cluster, self.generator = cluster, generator
        self.partitions, self.stored_bytes = partitions, stored_bytes
        retention = {
            "retention.bytes": str(stored_bytes // partitions),
            "segment.bytes": str(SEGMENT_BYTES),
            "file.delete.delay.ms": "1000",
        }
        cluster.create(TOPIC, spread(partitions, NODES), REPLICATED | retention)

    def load(self, seconds: int) -> Report:
        """Ends early if a leader moves or a node dies."""
        flags = self.generator.timing("stream", 0, seconds)
        flags += ["--partitions", str(self.partitions), "--consumers", "0", "--no-verify"]
        return self.generator.run(
            [*flags, "--bootstrap-server", self.cluster.servers, "--topic", TOPIC]
        )

    def acknowledged_bytes(self, seconds: int) -> int:
        report = self.load(seconds)
        written = sum(second["acknowledged_bytes"] for second in report.get("timeline", []))
        if not written:
            raise BenchError(f"{self.cluster.title} took no load: {report['stderr']}")
        for reason in report["void"]:
            say(f"under load: {reason}")
        return int(written)

    def counts(self) -> tuple[int, int, int]:
        cluster = self.cluster
        cluster.wait_whole(TOPIC)
        epochs = sum(partition.leader_epoch for partition in cluster.partitions(NODES[0], TOPIC))
        return cluster.controller()[0], epochs, cluster.partition_changes()

    def sustain(self, seconds: int) -> Figures:
        before = self.counts()
        started, written = time.monotonic(), 0
        while (left := round(started + seconds - time.monotonic())) > 0:
            written += self.acknowledged_bytes(left)
        rate = written / (time.monotonic() - started) / 1e6
        terms, epochs, changes = (new - old for new, old in zip(self.counts(), before, strict=True))
        return {
            "seconds": seconds,
            "mb_per_second": rate,
            "controller_elections": terms,
            "leader_elections": epochs,
            "isr_changes": changes,
        }

    def restart(self, is_controller: bool) -> Figures:
        cluster = self.cluster
        while min(map(cluster.stored_bytes, NODES)) < self.stored_bytes:
            self.acknowledged_bytes(FILL_SECONDS)
        # A node that returns leads nothing, so it shows that it serves on a partition of its own.
        victim, own = choose_victim(cluster, is_controller), f"own-{next(topic_numbers)}"
        cluster.create(own, [[victim]], {})
        write_one(cluster.servers, own, b"before")
        changes, stored = cluster.partition_changes(), cluster.stored_bytes(victim)
        with ThreadPoolExecutor() as pool:
            loading = pool.submit(self.load, 10 * LOADED_SECONDS)
            cluster.wait_for_writes(victim, TOPIC)
            time.sleep(LOADED_SECONDS)
            if loading.done():
                raise BenchError(f"the load ended before the kill: {loading.result()['stderr']}")
            cluster.end(victim, signal.SIGKILL)
            cluster.spawn(victim)
            cluster.wait("the broker starts", lambda: cluster.is_serving_process(victim))
            started = time.monotonic()
            lost = self.serve(victim, own)
            serving = time.monotonic() - started
            # Leaving the pool waits for the load to end, which must not count.
            cluster.wait_whole(TOPIC)
            in_sync = time.monotonic() - started
        if cluster.partition_changes() == changes:
            raise BenchError(f"no ISR change of {cluster.title} was counted, although a node died")
        cluster.delete(own)
        return {
            "serving_seconds": serving,
            "in_sync_seconds": in_sync,
            "stored_gb": stored / 1e9,
            "lost": lost,
        }

    def serve(self, node: int, topic: str) -> int:
        """Writes a record, reads it and the one from before, and returns how many are missing."""
        cluster = self.cluster
        # The clients start only then, so that no back-off of theirs is measured.
        cluster.wait(
            "the node leads its partition",
            lambda: [partition.leader for partition in cluster.partitions(node, topic)] == [node],
        )
        address = cluster.address(node)
        write_one(address, topic, b"after")
        return len(missing_keys(address, topic, 1, {b"before", b"after"}))
