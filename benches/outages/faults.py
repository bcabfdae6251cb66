"""The events that strike one node, or each in turn, under a steady load."""

import itertools
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from comparison.cluster import NODES, Cluster
from comparison.machine import BenchError

from .clients import Probe, missing_keys
from .table import Figures

REPLICATED = {"min.insync.replicas": "2"}
# Before a fault, and after the cluster is whole again.
CALM_SECONDS = 1.0
# Longer than Corelane's session and election, so that what follows them is seen too.
FROZEN_SECONDS_MIN = 4.0
# A slow node is never silent for as long as either system's session.
SLOW_STOPPED_SECONDS = 1.4
SLOW_RUNNING_SECONDS = 0.1
SLOW_CYCLES = 4

topic_numbers = itertools.count()


def spread(partitions: int, leaders: list[int]) -> list[list[int]]:
    """Three replicas of each partition, led by `leaders` in turn, with every order of followers."""
    orders = [list(order) for order in itertools.permutations(NODES) if order[0] in leaders]
    return [orders[index % len(orders)] for index in range(partitions)]


@dataclass
class Scene:
    cluster: Cluster
    topic: str
    victim: int
    probe: Probe

    def wait_for_flow(self, seconds: float) -> None:
        """Until the records of the next `seconds` are acknowledged, and later ones promptly."""
        moment = time.monotonic() + seconds
        self.cluster.wait("records flow", lambda: self.probe.has_passed(moment))

    def restart(self, node: int, number: signal.Signals) -> None:
        self.cluster.end(node, number)
        self.wait_for_flow(CALM_SECONDS)
        self.cluster.spawn(node)
        self.cluster.wait_whole(self.topic)


def kill(scene: Scene) -> Figures:
    scene.restart(scene.victim, signal.SIGKILL)
    return {}


def terminate(scene: Scene) -> Figures:
    scene.restart(scene.victim, signal.SIGTERM)
    return {}


def roll(scene: Scene) -> Figures:
    for node in NODES:
        scene.restart(node, signal.SIGTERM)
    return {}


def freeze(scene: Scene) -> Figures:
    scene.cluster.send(scene.victim, signal.SIGSTOP)
    scene.wait_for_flow(FROZEN_SECONDS_MIN)
    scene.cluster.send(scene.victim, signal.SIGCONT)
    return {}


def slow_down(scene: Scene) -> Figures:
    for _ in range(SLOW_CYCLES):
        scene.cluster.send(scene.victim, signal.SIGSTOP)
        time.sleep(SLOW_STOPPED_SECONDS)
        scene.cluster.send(scene.victim, signal.SIGCONT)
        time.sleep(SLOW_RUNNING_SECONDS)
    return {}


def freeze_leader(scene: Scene) -> Figures:
    cluster, others = scene.cluster, [node for node in NODES if node != scene.victim]

    def has_moved(node: int) -> bool:
        seen = cluster.partitions(node, scene.topic)
        return bool(seen) and all(partition.leader in others for partition in seen)

    started = time.monotonic()
    cluster.send(scene.victim, signal.SIGSTOP)
    cluster.wait("other nodes lead", lambda: all(map(has_moved, others)))
    seconds = time.monotonic() - started
    cluster.send(scene.victim, signal.SIGCONT)
    return {"new_leader_seconds": seconds}


@dataclass(frozen=True)
class Fault:
    strike: Callable[[Scene], Figures]
    victim_leads: bool = True
    # Nothing may be lost then, even at acks=1.
    is_planned: bool = False


FAULTS = {
    "kill": Fault(kill),
    "frozen-follower": Fault(freeze, victim_leads=False),
    "slow-follower": Fault(slow_down, victim_leads=False),
    "frozen-leader": Fault(freeze_leader),
    "sigterm": Fault(terminate, is_planned=True),
    "rolling": Fault(roll, is_planned=True),
}


def choose_victim(cluster: Cluster, is_controller: bool) -> int:
    controller = cluster.controller()[1]
    return controller if is_controller else NODES[controller % len(NODES)]


def measure(
    cluster: Cluster, fault: Fault, is_controller: bool, partitions: int, rate: int
) -> Figures:
    """Each event has a topic of its own, since the last has left the leaders uneven."""
    topic, victim = f"event-{next(topic_numbers)}", choose_victim(cluster, is_controller)
    leaders = [node for node in NODES if fault.victim_leads or node != victim]
    cluster.create(topic, spread(partitions, leaders), REPLICATED)
    with ExitStack() as stack:
        probes = [
            stack.enter_context(Probe(cluster.servers, topic, partitions, rate, acks))
            for acks in ([-1, 1] if fault.is_planned else [-1])
        ]
        scene = Scene(cluster, topic, victim, probes[0])
        scene.wait_for_flow(CALM_SECONDS)
        scene.probe.gap = 0.0
        led_by = {partition.leader for partition in cluster.partitions(victim, topic)}
        if (cluster.controller()[1] == victim) != is_controller or not led_by <= set(leaders):
            raise BenchError(
                f"{cluster.title} held an election with no fault; is the machine idle?"
            )
        figures = fault.strike(scene)
        cluster.wait_whole(topic)
        scene.wait_for_flow(CALM_SECONDS)
    keys = {key for probe in probes for key in probe.acknowledged}
    figures["gap_seconds"] = scene.probe.gap
    figures["acknowledged"] = len(keys)
    figures["failed"] = sum(probe.failed for probe in probes)
    figures["lost"] = len(missing_keys(cluster.servers, topic, partitions, keys))
    cluster.delete(topic)
    return figures


def warm(cluster: Cluster, partitions: int, rate: int, seconds: int) -> None:
    cluster.create("warm", spread(partitions, NODES), REPLICATED)
    with Probe(cluster.servers, "warm", partitions, 2 * rate, -1):
        time.sleep(max(seconds, 0))
    cluster.delete("warm")
