"""TLS, SASL, ACLs and quotas with stock clients and Kafka's own tools."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from clients import consume, driver, numbered, produce, wait_until_read
from cluster import PATIENCE_SECONDS, Cluster
from conftest import running_cluster
from tools import run

CLIENTS = ["java", "confluent-kafka", "sarama"]
MODULES = "org.apache.kafka.common.security"
LISTENERS = ["SSL", "SASL_PLAINTEXT", "SASL_SSL", "EXPIRED", "REQUESTED"]
KEY_PASSWORD = "for-the-key"


def make_certificates(directory: Path) -> None:
    """Each NAME.pem has a key and its certificate. Those of `ca` and `other` are in NAME.crt."""

    def openssl(words: str) -> None:
        run(["env", f"--chdir={directory}", "openssl", *words.split()])

    for name in ("ca", "other"):
        openssl(
            f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.crt"
        )
    (directory / "names").write_text("subjectAltName=IP:127.0.0.1")
    for name, days, lock in [
        ("node", 1, f"-passout pass:{KEY_PASSWORD}"),
        ("app", 1, "-nodes"),
        ("expired", -1, "-nodes"),
        ("stranger", 1, "-nodes"),
    ]:
        ca = "other" if name == "stranger" else "ca"
        openssl(f"req -newkey rsa:2048 {lock} -subj /O=Example/CN={name} -keyout key -out request")
        signer = f"-CA {ca}.crt -CAkey {ca}.key"
        openssl(f"x509 -req -in request {signer} -days {days} -extfile names -out crt")
        if name == "node":
            # Some versions of `req` would have locked it with 3DES.
            unlock = lock.replace("passout", "passin")
            openssl(f"pkcs8 -topk8 -v2 aes-256-cbc -in key {unlock} {lock} -out locked")
            (directory / "locked").replace(directory / "key")
        parts = [(directory / part).read_text() for part in ("key", "crt")]
        (directory / f"{name}.pem").write_text("".join(parts))


@pytest.fixture(scope="module")
def pki(tmp_path_factory: pytest.TempPathFactory) -> Path:
    directory = tmp_path_factory.mktemp("pki")
    make_certificates(directory)
    return directory


@pytest.fixture(scope="module")
def secured(binary: Path, pki: Path) -> Iterator[Cluster]:
    """`app` may use the topics and groups that begin with `app-`."""
    settings = f"""
listener.security.protocol.map=EXPIRED:SSL,REQUESTED:SSL
ssl.keystore.type=PEM
ssl.keystore.location={pki}/node.pem
ssl.key.password={KEY_PASSWORD}
listener.name.expired.ssl.keystore.location={pki}/expired.pem
ssl.truststore.type=PEM
ssl.truststore.location={pki}/ca.crt
ssl.client.auth=required
listener.name.requested.ssl.client.auth=requested
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasl_plaintext.plain.sasl.jaas.config={MODULES}.plain.PlainLoginModule required \\
    user_app="app-secret";
listener.name.sasl_ssl.plain.sasl.jaas.config={MODULES}.plain.PlainLoginModule required \\
    user_app="app-secret";
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
offsets.topic.num.partitions=3
group.initial.rebalance.delay.ms=0
"""
    with running_cluster(binary, LISTENERS, settings) as cluster:
        for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512"):
            cluster.tool(
                "configs",
                "--alter",
                "--user",
                "app",
                "--add-config",
                f"{mechanism}=[password=app-secret]",
            )
        principals = "--allow-principal User:app --allow-principal User:CN=app,O=Example"
        names = "--topic app- --group app- --resource-pattern-type prefixed"
        cluster.tool("acls", *f"--add {principals} --producer --consumer {names}".split())
        cluster.create_topic("payroll", 1)
        yield cluster


@dataclass(frozen=True)
class Way:
    """How a client comes in."""

    listener: str
    mechanism: str = ""
    password: str = "app-secret"
    trusts: str = "ca"
    certificate: str = "app"

    def settings(self, client: str, pki: Path) -> list[str]:
        protocol = "SSL" if self.listener in ("EXPIRED", "REQUESTED") else self.listener
        is_java, own = client == "java", pki / f"{self.certificate}.pem"
        found = [f"security.protocol={protocol}"]
        if protocol.endswith("SSL"):
            key = "ssl.truststore.location" if is_java else "ssl.ca.location"
            found += [f"{key}={pki}/{self.trusts}.crt", *["ssl.truststore.type=PEM"] * is_java]
        if not self.mechanism:
            if is_java:
                return [*found, "ssl.keystore.type=PEM", f"ssl.keystore.location={own}"]
            return [*found, f"ssl.certificate.location={own}", f"ssl.key.location={own}"]
        found.append(f"sasl.mechanism={self.mechanism}")
        if not is_java:
            return [*found, "sasl.username=app", f"sasl.password={self.password}"]
        module = "plain.Plain" if self.mechanism == "PLAIN" else "scram.Scram"
        login = f'username="app" password="{self.password}"'
        return [*found, f"sasl.jaas.config={MODULES}.{module}LoginModule required {login};"]


SCRAM = Way("SASL_SSL", "SCRAM-SHA-512")
WAYS = [Way("SSL"), Way("SASL_SSL", "PLAIN"), Way("SASL_PLAINTEXT", "SCRAM-SHA-256"), SCRAM]


@pytest.mark.parametrize("client", CLIENTS)
def test_each_mechanism_works(client: str, secured: Cluster, pki: Path) -> None:
    topic, sent = f"app-{client}", []
    secured.create_topic(topic, 3)
    for number, way in enumerate(WAYS):
        lines = numbered(f"way-{number}")
        produce(
            client, secured.bootstrap_of(way.listener), topic, lines, *way.settings(client, pki)
        )
        sent += lines
    bootstrap = secured.bootstrap_of(SCRAM.listener)
    with consume(client, bootstrap, topic, topic, *SCRAM.settings(client, pki)) as member:
        wait_until_read(sent, member)
        member.leave()


def test_java_withholds_a_certificate_of_another_authority(secured: Cluster, pki: Path) -> None:
    """It is then `User:ANONYMOUS`, who alone may write to this topic."""
    way = Way("REQUESTED", certificate="stranger")
    bootstrap = secured.bootstrap_of(way.listener)
    produce("java", bootstrap, "payroll", numbered("anonymous"), *way.settings("java", pki))


# What the Java client, librdkafka and sarama then say.
FAULTS = {
    "a wrong password": (
        replace(SCRAM, password="wrong"),
        [
            "SaslAuthenticationException",
            "_AUTHENTICATION.*Invalid username",
            "SASL Authentication failed",
        ],
    ),
    "a wrong PLAIN password": (
        Way("SASL_PLAINTEXT", "PLAIN", "wrong"),
        [
            "SaslAuthenticationException",
            "_AUTHENTICATION.*Invalid username",
            "SASL Authentication failed",
        ],
    ),
    "an unknown authority": (
        replace(SCRAM, trusts="other"),
        [
            "SslAuthenticationException.*PKIX path building",
            "_SSL.*verify failed",
            "unknown authority",
        ],
    ),
    "an expired broker": (
        Way("EXPIRED"),
        ["SslAuthenticationException.*CertificateExpired", "_SSL.*verify failed", "has expired"],
    ),
    "an expired client": (
        Way("SSL", certificate="expired"),
        [
            "SslAuthenticationException.*certificate_expired",
            "certificate expired",
            "expired certificate",
        ],
    ),
    "a missing ACL": (
        SCRAM,
        [
            "TopicAuthorizationException",
            "TOPIC_AUTHORIZATION_FAILED",
            "not authorized to access this topic",
        ],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_fault_gives_its_own_error(client: str, fault: str, secured: Cluster, pki: Path) -> None:
    way, errors = FAULTS[fault]
    command = [*driver(client), "produce", secured.bootstrap_of(way.listener), "payroll"]
    done = subprocess.run(
        [*command, *way.settings(client, pki)],
        input="key:value\n",
        capture_output=True,
        check=False,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 1, done.stderr
    assert re.search(errors[CLIENTS.index(client)], done.stderr, re.DOTALL), done.stderr


def test_kafkas_tools_manage_acls_users_and_quotas(secured: Cluster) -> None:
    secured.corelane("acls", "--add", "--deny-principal", "User:intern", "--topic", "payroll")
    denial = "principal=User:intern, host=*, operation=ALL, permissionType=DENY"
    assert denial in secured.tool("acls", "--list", "--topic", "payroll")
    secured.tool("acls", "--remove", "--force", "--topic", "payroll")
    assert not secured.corelane("acls", "--list", "--topic", "payroll")

    secured.corelane("users", "--add", "intern", "--iterations", "8192", stdin="secret\n")
    secured.tool(
        "configs", "--alter", "--user", "intern", "--add-config", "producer_byte_rate=1024"
    )
    described = secured.tool("configs", "--describe", "--user", "intern")
    assert "producer_byte_rate=1024.0" in described
    assert "SCRAM-SHA-512=iterations=8192" in described
