"""The settings with which both systems use TLS, for clients and between brokers."""

import subprocess
from pathlib import Path


def broker_settings(directory: Path) -> dict[str, str]:
    """Makes a certificate, and the file that `client_flags` names."""
    key, certificate, store = (directory / name for name in ("tls.key", "tls.crt", "tls.pem"))
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bench"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    store.write_text(key.read_text() + certificate.read_text())
    trust = {"ssl.truststore.type": "PEM", "ssl.truststore.location": str(certificate)}
    client = trust | {"security.protocol": "SSL"}
    (directory / "tls.properties").write_text("".join(f"{k}={v}\n" for k, v in client.items()))
    return trust | {
        # The listener keeps its name, so nothing else has to change.
        "listener.security.protocol.map": "PLAINTEXT:SSL,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name": "PLAINTEXT",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(store),
    }


def client_flags(directory: Path) -> list[str]:
    return ["--command-config", str(directory / "tls.properties")]
