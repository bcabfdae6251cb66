"""A second listener with TLS on a single node, and the trials that use it."""

import socket
import ssl
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import metadata
from .bench import REWARM_ROUND_SECONDS, Bench, Samples
from .cluster import Cluster
from .machine import BenchError, pin
from .results import CONNECTION_CPU, Report

CERTIFICATE, CLIENT_SETTINGS = "tls.crt", "tls.properties"
HANDSHAKES_IN_FLIGHT = 8


def port(cluster: Cluster) -> int:
    """After those for clients and for the controller."""
    return cluster.first_port + 2


def add_listener(cluster: Cluster, directory: Path) -> None:
    key, certificate, store = (directory / name for name in ("tls.key", CERTIFICATE, "tls.pem"))
    if not store.exists():
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bench"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", str(key)]
        subprocess.run([*command, "-out", certificate], check=True, capture_output=True)
        trust = f"ssl.truststore.type=PEM\nssl.truststore.location={certificate}\n"
        (directory / CLIENT_SETTINGS).write_text(f"security.protocol=SSL\n{trust}")
        store.write_text(key.read_text() + certificate.read_text())
    cluster.overrides |= {
        "listeners": f"{cluster.listeners(1)},SSL://127.0.0.1:{port(cluster)}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SSL:SSL,CONTROLLER:PLAINTEXT",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(store),
    }


def load(workload: str) -> Callable[[Bench], Samples]:
    def trial(bench: Bench) -> Samples:
        flags = ["--bootstrap-server", f"127.0.0.1:{port(bench.cluster)}"]
        flags += ["--command-config", str(bench.scratch / CLIENT_SETTINGS)]
        yield f"tls-{workload}", bench.load(workload, workload, *flags)

    return trial


def handshakes(bench: Bench) -> Samples:
    """Each connection makes a full handshake and one request.

    This client is slower than a broker can be, so the broker's CPU time counts and not the rate.
    """
    context = ssl.create_default_context(cafile=bench.scratch / CERTIFICATE)
    address = ("127.0.0.1", port(bench.cluster))

    def connect_until(deadline: float) -> int:
        pin(bench.generator.layout.generator_cores)
        count = 0
        while time.monotonic() < deadline:
            plain = socket.create_connection(address, metadata.TIMEOUT_SECONDS)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with context.wrap_socket(plain, server_hostname=address[0]) as connection:
                if not metadata.exchange(connection, metadata.API_VERSIONS):
                    raise BenchError("a broker closed a TLS connection")
            count += 1
        return count

    def connect_for(seconds: int) -> Report:
        started, spent = time.monotonic(), bench.cpu_seconds()
        with ThreadPoolExecutor(HANDSHAKES_IN_FLIGHT) as pool:
            count = sum(pool.map(connect_until, [started + seconds] * HANDSHAKES_IN_FLIGHT))
        return {"void": [], CONNECTION_CPU.path: (bench.cpu_seconds() - spent) * 1e3 / count}

    bench.rewarm(lambda: bench.watching_compiler(lambda: connect_for(REWARM_ROUND_SECONDS)))
    bench.settle()
    yield "tls-handshakes", bench.watching_compiler(lambda: connect_for(bench.plan.duration))
