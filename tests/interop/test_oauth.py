"""SASL OAUTHBEARER with stock clients and a local issuer."""

import socket
import ssl
import struct
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from clients import consume, driver, numbered, produce, wait_until_read
from cluster import NODES, PATIENCE_SECONDS, Cluster, wait_until
from conftest import running_cluster
from issuer import AUDIENCE, BRIEF_SECONDS, NAME, Issuer
from tools import run

CLIENTS = ["java", "confluent-kafka"]
PACKAGE = "org.apache.kafka.common.security.oauthbearer"
MODULE = f"{PACKAGE}.OAuthBearerLoginModule required"
# Each has the issuer's keys from another kind of address.
LISTENERS = ["HTTP", "HTTPS", "FILE"]
CLOCK_SKEW_SECONDS = 30
METADATA, SASL_HANDSHAKE, SASL_AUTHENTICATE = 3, 17, 36


@dataclass
class Site:
    cluster: Cluster
    issuer: Issuer
    url: str

    @property
    def bootstrap(self) -> str:
        return self.cluster.bootstrap_of("HTTP")

    def settings(self, client: str, user: str) -> list[str]:
        common = ["security.protocol=SASL_PLAINTEXT", "sasl.mechanism=OAUTHBEARER"]
        common.append(f"sasl.oauthbearer.token.endpoint.url={self.url}")
        if client == "java":
            handler = f"sasl.login.callback.handler.class={PACKAGE}.OAuthBearerLoginCallbackHandler"
            return [
                *common,
                handler,
                f'sasl.jaas.config={MODULE} clientId="{user}" clientSecret=x;',
            ]
        login = [f"sasl.oauthbearer.client.id={user}", "sasl.oauthbearer.client.secret=x"]
        return [*common, "sasl.oauthbearer.method=oidc", *login]

    def verdicts(self, token: str) -> set[bool]:
        """Whether each listener of each node takes the token."""
        addresses = (a for it in LISTENERS for a in self.cluster.bootstrap_of(it).split(","))
        found = set()
        for address in addresses:
            with closing(Session(address)) as session:
                found.add(session.log_in(token) is not None)
        return found


class Session:
    """A connection that never logs in again, as no stock client would."""

    def __init__(self, address: str) -> None:
        host, port = address.split(":")
        self._socket = socket.create_connection((host, int(port)), PATIENCE_SECONDS)

    def close(self) -> None:
        self._socket.close()

    def call(self, key: int, body: bytes) -> bytes:
        """In version 1. Empty if the broker has hung up."""
        self._socket.sendall(struct.pack(">ihhih", 10 + len(body), key, 1, 0, -1) + body)
        length = int.from_bytes(self._socket.recv(4, socket.MSG_WAITALL))
        return self._socket.recv(length, socket.MSG_WAITALL)[4:] if length else b""

    def log_in(self, token: str) -> int | None:
        """The session's lifetime in milliseconds."""
        assert self.call(SASL_HANDSHAKE, b"\0\x0bOAUTHBEARER").startswith(b"\0\0")
        message = f"n,,\1auth=Bearer {token}\1\1".encode()
        reply = self.call(SASL_AUTHENTICATE, len(message).to_bytes(4) + message)
        return None if b"invalid_token" in reply else int.from_bytes(reply[-8:])


@pytest.fixture(scope="module")
def site(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Site]:
    issuer = Issuer(tmp_path_factory.mktemp("issuer"))
    certificate, tls = issuer.directory / "tls.crt", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    names = ["-subj", "/CN=issuer", "-addext", "subjectAltName=IP:127.0.0.1"]
    run(["openssl", "req", "-x509", "-key", str(issuer.key), *names, "-out", str(certificate)])
    tls.load_cert_chain(certificate, issuer.key)
    with (
        issuer.serving() as url,
        issuer.serving(tls) as secure_url,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("JAVA_TOOL_OPTIONS", f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={url}")
        settings = f"""
listener.security.protocol.map={",".join(f"{name}:SASL_PLAINTEXT" for name in LISTENERS)}
inter.broker.listener.name=HTTP
sasl.enabled.mechanisms=OAUTHBEARER
sasl.oauthbearer.expected.issuer={NAME}
sasl.oauthbearer.expected.audience={AUDIENCE}
sasl.oauthbearer.jwks.endpoint.url={url}
listener.name.http.oauthbearer.sasl.jaas.config={MODULE} clientId=node clientSecret=node-secret;
listener.name.http.oauthbearer.sasl.server.callback.handler.class=\\
    {PACKAGE}.OAuthBearerValidatorCallbackHandler
listener.name.https.oauthbearer.sasl.oauthbearer.jwks.endpoint.url={secure_url}
listener.name.https.oauthbearer.sasl.jaas.config={MODULE} ssl.truststore.location="{certificate}";
listener.name.file.sasl.oauthbearer.jwks.endpoint.url=file://{issuer.jwks}
offsets.topic.num.partitions=1
group.initial.rebalance.delay.ms=0
"""
        with running_cluster(binary, LISTENERS, settings) as cluster:
            cluster.create_topic("orders", 1)
            yield Site(cluster, issuer, url)


def test_a_session_ends_with_its_token_and_clients_outlive_theirs(site: Site) -> None:
    users = {client: f"brief-{client}" for client in CLIENTS}
    with ExitStack() as stack:
        members = [
            stack.enter_context(consume(it, site.bootstrap, "orders", it, *site.settings(it, user)))
            for it, user in users.items()
        ]
        session = stack.enter_context(closing(Session(site.bootstrap.split(",")[0])))
        lifetime = session.log_in(site.issuer.token("brief"))
        assert lifetime in range(1, (BRIEF_SECONDS + CLOCK_SKEW_SECONDS) * 1000)
        wait_until("the session ends", lambda: not session.call(METADATA, bytes(4)))
        wait_until(
            "tokens are renewed", lambda: min(site.issuer.tokens[it] for it in users.values()) > 2
        )
        lines = numbered("late")
        produce(
            "confluent-kafka",
            site.bootstrap,
            "orders",
            lines,
            *site.settings("confluent-kafka", "app"),
        )
        for member in members:
            wait_until_read(lines, member)
    assert site.verdicts(site.issuer.token("expired")) == {False}


@pytest.mark.parametrize("fault", ["audience", "issuer", "algorithm"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_wrong_token_is_refused_with_the_reason(client: str, fault: str, site: Site) -> None:
    command = [*driver(client), "produce", site.bootstrap, "orders", *site.settings(client, fault)]
    done = subprocess.run(
        command,
        input="a:b\n",
        capture_output=True,
        check=False,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 1
    assert f"the token's {fault} is not" in done.stderr, done.stderr


def test_keys_outlast_an_outage_of_the_issuer_and_follow_a_rotation(site: Site) -> None:
    issuer, old = site.issuer, site.issuer.token("app")
    issuer.is_down = True
    assert site.verdicts(issuer.token("algorithm")) == {False}
    wait_until("each node has asked the issuer", lambda: issuer.refused_requests >= 2 * len(NODES))
    assert site.verdicts(old) == {True}
    site.cluster.stop(1)
    site.cluster.start()
    site.cluster.wait_until_whole("orders")

    issuer.rotate()
    issuer.is_down, new = False, issuer.token("app")
    wait_until("the new key is taken", lambda: site.verdicts(new) == {True})
    assert site.verdicts(old) == {False}
    for client in CLIENTS:
        produce(client, site.bootstrap, "orders", numbered("new"), *site.settings(client, "app"))
