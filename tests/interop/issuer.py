"""An OAuth issuer on loopback, which signs with the `openssl` command."""

import base64
import hmac
import json
import ssl
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

from tools import run

NAME = "https://issuer.example"
AUDIENCE = "kafka"
BRIEF_SECONDS = 4


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Issuer:
    """A client's id is its user. Some ids get a token that is wrong in the way that they name."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.is_down = False
        self.tokens: Counter[str] = Counter()
        self.refused_requests = 0
        self._key_id = 0
        self.rotate()

    @property
    def key(self) -> Path:
        return self.directory / f"{self._key_id}.key"

    @property
    def jwks(self) -> Path:
        return self.directory / "jwks.json"

    def rotate(self) -> None:
        """Replaces the only key."""
        self._key_id += 1
        run(["openssl", "genrsa", "-out", str(self.key), "2048"])
        modulus = run(["openssl", "rsa", "-in", str(self.key), "-noout", "-modulus"]).split("=")[1]
        numbers = {"n": encode(bytes.fromhex(modulus)), "e": "AQAB"}
        key = {"kty": "RSA", "use": "sig", "kid": str(self._key_id), **numbers}
        self.jwks.write_text(json.dumps({"keys": [key]}))

    def token(self, user: str) -> str:
        now = int(time.time())
        seconds = BRIEF_SECONDS if user.startswith("brief") else -100 if user == "expired" else 3600
        header = {"alg": "HS256" if user == "algorithm" else "RS256", "kid": str(self._key_id)}
        claims = {
            "iss": "https://other.example" if user == "issuer" else NAME,
            "aud": "other" if user == "audience" else AUDIENCE,
            "sub": user,
            "iat": now,
            "exp": now + seconds,
        }
        signed = ".".join(encode(json.dumps(part).encode()) for part in (header, claims)).encode()
        if user == "algorithm":
            signature = hmac.digest(self.jwks.read_bytes(), signed, "sha256")
        else:
            sign = ["openssl", "dgst", "-sha256", "-sign", str(self.key)]
            signature = subprocess.run(sign, input=signed, capture_output=True, check=True).stdout
        self.tokens[user] += 1
        return f"{signed.decode()}.{encode(signature)}"

    @contextmanager
    def serving(self, tls: ssl.SSLContext | None = None) -> Iterator[str]:
        """Gives its address. A GET has the keys, and a POST a token."""
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                issuer.refused_requests += issuer.is_down
                status = HTTPStatus.SERVICE_UNAVAILABLE if issuer.is_down else HTTPStatus.OK
                self.answer(status, issuer.jwks.read_bytes())

            def do_POST(self) -> None:
                self.rfile.read(int(self.headers["Content-Length"]))
                login = base64.b64decode(self.headers["Authorization"].split()[1]).decode()
                token = issuer.token(login.split(":")[0])
                self.answer(HTTPStatus.OK, json.dumps({"access_token": token}).encode())

            def answer(self, status: HTTPStatus, body: bytes) -> None:
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: Any) -> None:
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            Thread(target=server.serve_forever).start()
            try:
                yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/"
            finally:
                server.shutdown()
