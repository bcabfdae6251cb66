"""Stores that keytool made, a JAAS file and config providers, as a Kafka installation has them."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from clients import numbered, produce
from cluster import Cluster
from conftest import running_cluster
from tools import kcat_lines, run

PROVIDERS = """
config.providers=file,dir
config.providers.file.class=org.apache.kafka.common.config.provider.FileConfigProvider
config.providers.dir.class=org.apache.kafka.common.config.provider.DirectoryConfigProvider
"""
JAAS = """
// The same file serves the nodes and the tools.
KafkaServer {
    org.apache.kafka.common.security.plain.PlainLoginModule required
    user_app="app-secret";
};
KafkaClient {
    org.apache.kafka.common.security.plain.PlainLoginModule required
    username="app" password="app-secret";
};
"""
# A plain `openssl x509 -req` gives a certificate of version 1.
RECIPE = """
openssl req -x509 {ec} -subj /CN=ca -keyout ca.key -out ca.crt
openssl req -x509 {ec} -subj /CN=ca -keyout forger.key -out forger.crt
keytool -genkeypair {node} -keyalg EC -groupname secp256r1 -dname CN=node
keytool -certreq {node} -file node.csr
openssl x509 -req -in node.csr {ca} -extfile names -out node.crt
keytool -importcert {node} -alias ca -file ca.crt
keytool -importcert {node} -file node.crt
keytool -importkeystore -srckeystore node.jks -srcstorepass in-store -srcalias mykey {to_old_pkcs12}
keytool -importcert -keystore trust.jks -storetype JKS -storepass in-store -file ca.crt
keytool -importcert -keystore trust.p12 -storepass in-store -file ca.crt
keytool -genkeypair {app} -keyalg RSA -dname CN=app
keytool -certreq {app} -file app.csr
openssl x509 -req -in app.csr {ca} -out app.crt
keytool -importcert {app} -alias ca -file ca.crt
keytool -importcert {app} -file app.crt
keytool -importkeystore -srckeystore app.p12 -srcstorepass in-store -srcalias mykey {to_key_only}
openssl req {ec} -subj /CN=app -keyout key -out request
openssl x509 -req -in request {ca} -out plain.crt
openssl x509 -req -in request {ca} -extfile authority -out authority.crt
openssl x509 -req -in request {ca} -days -1 -out expired.crt
openssl x509 -req -in request -CA forger.crt -CAkey forger.key -out forged.crt
openssl req {ec} -subj /CN=other -keyout other.key -out other.csr
openssl x509 -req -in other.csr {ca} -out other.crt
openssl x509 -req -in request -CA other.crt -CAkey other.key -out self-made.crt
""".format(
    ec="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes",
    ca="-CA ca.crt -CAkey ca.key",
    node="-keystore node.jks -storetype JKS -storepass in-store -keypass für-key",
    app="-keystore app.p12 -storepass in-store",
    to_key_only="-destkeystore key-only.p12 -deststorepass in-store",
    to_old_pkcs12="-srckeypass für-key -destkeystore node.p12 -deststorepass in-store"
    " -destkeypass in-store -J-Dkeystore.pkcs12.legacy",
)


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory) -> Path:
    directory = tmp_path_factory.mktemp("files")
    for name, text in {
        "names": "subjectAltName=IP:127.0.0.1",
        "authority": "basicConstraints=CA:TRUE",
        "jaas.conf": JAAS,
        "secrets.properties": "store=in-store",
        "key-password": "für-key\n",
    }.items():
        (directory / name).write_text(text, encoding="utf-8")
    for line in RECIPE.strip().splitlines():
        quick = ["-noprompt", "-J-XX:TieredStopAtLevel=1"] * line.startswith("keytool")
        run(["env", f"--chdir={directory}", "LC_ALL=C.UTF-8", *line.split(), *quick])
    assert "Version: 1" in run(["openssl", "x509", "-text", "-in", str(directory / "app.crt")])
    return directory


@pytest.fixture(scope="module")
def secured(binary: Path, files: Path) -> Iterator[Cluster]:
    settings = f"""{PROVIDERS}
listener.security.protocol.map=PKCS12:SSL
ssl.client.auth=required
ssl.keystore.location={files}/node.jks
ssl.keystore.password=${{file:{files}/secrets.properties:store}}
ssl.key.password=${{dir:{files}:key-password}}
ssl.truststore.location={files}/trust.jks
listener.name.pkcs12.ssl.keystore.type=PKCS12
listener.name.pkcs12.ssl.keystore.location={files}/node.p12
listener.name.pkcs12.ssl.truststore.location={files}/trust.p12
listener.name.pkcs12.ssl.truststore.password=in-store
sasl.enabled.mechanisms=PLAIN
java.security.auth.login.config={files}/jaas.conf
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:CN=app;User:app
"""
    with running_cluster(binary, ["SSL", "PKCS12", "SASL_SSL"], settings) as cluster:
        cluster.create_topic("orders", 1)
        yield cluster


def test_stock_clients_get_in_with_certificates_of_version_1(secured: Cluster, files: Path) -> None:
    stores = [f"ssl.keystore.location={files}/app.p12", "ssl.keystore.password=in-store"]
    stores += [f"ssl.truststore.location={files}/trust.jks", "security.protocol=SSL"]
    pem = [f"ssl.certificate.location={files}/plain.crt", f"ssl.key.location={files}/key"]
    pem += [f"ssl.ca.location={files}/ca.crt", "security.protocol=SSL"]
    ways = [
        ("java", "SSL", [*stores, "ssl.enabled.protocols=TLSv1.2"]),
        ("java", "PKCS12", stores),
        ("confluent-kafka", "SSL", pem),
    ]
    for client, listener, settings in ways:
        produce(client, secured.bootstrap_of(listener), "orders", numbered("a", 1), *settings)
    assert len(list(kcat_lines(secured.bootstrap, "orders"))) == len(ways)


def failure(cluster: Cluster, listener: str, files: Path, settings: str) -> str:
    """What `corelane topics` says, or nothing if it sees the topic."""
    base = "security.protocol=SSL\nssl.truststore.location=trust.jks\n"
    (files / "client.properties").write_text(PROVIDERS + base + settings.replace(" ", "\n"))
    command = [str(cluster.binary), "topics", "--list", "--command-config=client.properties"]
    command.append(f"--bootstrap-server={cluster.bootstrap_of(listener).split(',')[0]}")
    done = subprocess.run(command, cwd=files, capture_output=True, text=True, check=False)
    assert "in-store" not in done.stderr
    return "" if done.stdout == "orders\n" else done.stderr or "it sees no topic"


def test_the_tools_read_the_same_files(secured: Cluster, files: Path) -> None:
    own = "ssl.keystore.location=app.p12 ssl.keystore.password=${file:secrets.properties:store}"
    assert not failure(secured, "SSL", files, own)
    both = f"{own} ssl.truststore.location=app.p12 ssl.truststore.password=in-store"
    assert not failure(secured, "PKCS12", files, both)
    jaas = "security.protocol=SASL_SSL sasl.mechanism=PLAIN"
    assert not failure(
        secured, "SASL_SSL", files, f"{jaas} java.security.auth.login.config=jaas.conf"
    )
    for settings, cause in {
        # The authority is only in this key's chain, where Java does not trust it either.
        f"{both} ssl.truststore.location=key-only.p12": "unknown authority",
        f"{own} ssl.keystore.password=wrong": "ssl.keystore.password does not open it",
        f"{own} ssl.truststore.password=wrong": "ssl.truststore.password does not open it",
        f"{own} ssl.keystore.location=node.jks": "set ssl.key.password",
        f"{own} ssl.keystore.location=trust.jks": "needs a private key",
    }.items():
        assert cause in failure(secured, "SSL", files, settings)


@pytest.mark.parametrize(
    ("chain", "cause"),
    [
        ("plain", ""),
        ("authority", ""),
        ("expired", "has expired"),
        ("forged", "does not trust our certificate"),
        ("self-made other", "does not trust our certificate"),
    ],
)
def test_only_a_valid_chain_passes(secured: Cluster, files: Path, chain: str, cause: str) -> None:
    parts = ["key", *(f"{name}.crt" for name in chain.split())]
    (files / "own.pem").write_text("".join((files / part).read_text() for part in parts))
    said = failure(secured, "SSL", files, "ssl.keystore.location=own.pem")
    assert cause in said if cause else not said
