"""The HTTP protocol between islands and the syncer. Every request and reply is encrypted and signed.

A body is one line of JSON, and then safetensors. A header holds the body's length and SHA-256 under an HMAC, so no body
is read from a sender without the secret. To prevent replays, a request has a nonce that is accepted only once, and a
ticket that this syncer process issued in a recent reply. So the machines' clocks need not agree.
"""

import hashlib
import hmac
import json
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from pydantic_core import from_json
from safetensors import SafetensorError
from safetensors.numpy import load, save

from atoll.core.errors import UserError, describe
from atoll.core.nesting import is_deeper_than
from atoll.islands.codec import Arrays

Json = dict[str, Any]
Message = tuple[Json, Arrays]
HEADER = "Atoll-Signature"
TICKET_SECONDS = 120
IDLE_SECONDS = 60  # a connection on which no byte moves for this long is dropped
MAX_CONNECTIONS = 4096
MAX_DEPTH = 64
_PIECE_BYTES = 2**20


class Refused(UserError):
    """The syncer refused a request, and would refuse it again."""


class Unreachable(Exception):
    """A request or its reply was lost or damaged, so it is worth sending again."""


class _Claims(NamedTuple):
    """The signed fields of a message's header."""

    ticket: str
    nonce: str
    length: int
    sha256: str


def pack(fields: Json, arrays: Arrays | None = None) -> bytes:
    return json.dumps(fields).encode() + b"\n" + (save(arrays) if arrays else b"")


def unpack(body: bytes) -> Message:
    line, _, tensors = body.partition(b"\n")
    try:
        fields = from_json(line)
        if not isinstance(fields, dict) or is_deeper_than(fields, MAX_DEPTH):
            raise ValueError(f"it is not an object of at most {MAX_DEPTH} levels")
        return fields, load(tensors) if tensors else {}
    except (ValueError, SafetensorError, KeyError) as error:
        raise Refused(f"the message cannot be read: {describe(error)}") from None


def cipher(secret: bytes, role: str, ticket: str, nonce: str, body: bytes) -> bytes:
    """Encrypt or decrypt a body, with AES-256 in counter mode. The signature covers the encrypted body.

    `role` is "request" or "reply". Each message has its own key, since no two of a role share a ticket and nonce.
    """
    key = bytes.fromhex(_mac(secret, f"{role}-key", f"{ticket} {nonce}"))
    return Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor().update(body)


def sign(secret: bytes, role: str, ticket: str, nonce: str, body: bytes) -> str:
    claims = f"{ticket} {nonce} {len(body)} {hashlib.sha256(body).hexdigest()}"
    return f"{claims} {_mac(secret, role, claims)}"


def _verify(secret: bytes, role: str, header: str) -> _Claims | None:
    """Return the header's fields, or None unless they were signed with the secret."""
    claims, _, mac = header.rpartition(" ")
    if not hmac.compare_digest(mac.encode(), _mac(secret, role, claims).encode()):
        return None
    ticket, nonce, length, sha256 = claims.split(" ")
    return _Claims(ticket, nonce, int(length), sha256)


def _pieces(body: bytes) -> Iterator[memoryview]:
    """Split a body for sending, since a socket's time limit applies to each write as a whole."""
    for start in range(0, len(body), _PIECE_BYTES):
        yield memoryview(body)[start : start + _PIECE_BYTES]


def _mac(secret: bytes, role: str, claims: str) -> str:
    return hmac.new(secret, f"atoll islands 1 {role} {claims}".encode(), "sha256").hexdigest()


class Client:
    """An island's connection to the syncer, which any thread may use. An island needs no open port of its own.

    TLS trusts the system's certificate authorities, or those in SSL_CERT_FILE.
    """

    def __init__(self, url: str, secret: bytes) -> None:
        self.url = url
        self._secret = secret
        self._ticket = "none"  # the first request is answered as expired, with a real ticket
        self.sent = self.received = 0  # bytes of bodies and signatures, with every retry
        self._counting = threading.Lock()

    def call(self, fields: Json, arrays: Arrays | None = None) -> Message:
        body = pack(fields, arrays)
        reply, tensors = self._post(body)
        if reply.get("expired"):
            reply, tensors = self._post(body)
        if reply.get("expired") or reply.get("damaged"):
            raise Unreachable("the request was delayed or damaged on its way")
        if "error" in reply:
            raise Refused(f"the syncer at {self.url} refused: {reply['error']}")
        return reply, tensors

    def _post(self, body: bytes) -> Message:
        url = urlsplit(self.url)
        nonce = secrets.token_hex(16)
        ticket = self._ticket
        body = cipher(self._secret, "request", ticket, nonce, body)
        header = sign(self._secret, "request", ticket, nonce, body)
        connection = (HTTPSConnection if url.scheme == "https" else HTTPConnection)(url.netloc, timeout=IDLE_SECONDS)
        try:
            connection.connect()
            self._count(len(header) + len(body), 0)
            headers = {HEADER: header, "Content-Length": str(len(body))}
            connection.request("POST", url.path or "/", _pieces(body), headers)
            response = connection.getresponse()
            if response.status == 401:
                raise Refused(f"the syncer at {self.url} refused: its ATOLL_SECRET is not the same as this one")
            header = response.getheader(HEADER, "")
            claims = _verify(self._secret, "reply", header)
            if not claims or claims.nonce != nonce:
                raise Unreachable(f"the answer (HTTP {response.status}) is not signed by the syncer")
            body = response.read(claims.length)
            self._ticket = claims.ticket
        except ssl.SSLCertVerificationError as error:
            raise Refused(f"the certificate of {self.url}: {error.verify_message}. Set SSL_CERT_FILE") from None
        except (OSError, HTTPException, OverflowError) as error:
            raise Unreachable(describe(error)) from None
        finally:
            connection.close()
        self._count(0, len(header) + len(body))
        if hashlib.sha256(body).hexdigest() != claims.sha256:
            raise Unreachable("the answer was damaged on its way")
        return unpack(cipher(self._secret, "reply", claims.ticket, nonce, body))

    def _count(self, sent: int, received: int) -> None:
        with self._counting:
            self.sent += sent
            self.received += received


class Server(ThreadingTCPServer):
    """The syncer's HTTP server, on a socket that is already listening. `limit` returns a request's largest size."""

    daemon_threads = True

    def __init__(
        self,
        listener: socket.socket,
        secret: bytes,
        answer: Callable[[Json, Arrays], Message],
        limit: Callable[[], int],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = tls.wrap_socket(listener, server_side=True, do_handshake_on_connect=False) if tls else listener
        self.secret = secret
        self.answer = answer
        self.limit = limit
        self._process_id = secrets.token_hex(8)  # a restart forgets the nonces, so it also voids all tickets
        self._lock = threading.Lock()
        self._nonces: dict[str, float] = {}  # when each was seen, the oldest first

    def ticket(self) -> str:
        return f"{self._process_id}:{time.monotonic()}:{secrets.token_hex(8)}"

    def is_fresh(self, ticket: str, nonce: str) -> bool:
        """Return whether the ticket is a recent one of this process, and the nonce is new. Remember it if so."""
        process_id, _, rest = ticket.partition(":")
        issued = rest.partition(":")[0]
        with self._lock:
            now = time.monotonic()
            cutoff = now - TICKET_SECONDS
            while self._nonces:
                oldest = next(iter(self._nonces))
                if self._nonces[oldest] >= cutoff:
                    break
                del self._nonces[oldest]
            if process_id != self._process_id or float(issued) < cutoff or nonce in self._nonces:
                return False
            self._nonces[nonce] = now
        return True

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return threading.active_count() < MAX_CONNECTIONS

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print nothing. After a broken connection, the island tries again."""


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = IDLE_SECONDS
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        server = self.server
        claims = _verify(server.secret, "request", self.headers.get(HEADER, ""))
        if not claims:
            self.send_error(401)
            return
        try:
            body = pack(*self._answer(claims))
        except (TimeoutError, ConnectionError, ssl.SSLError):
            raise
        except Exception as error:
            body = pack({"error": str(error) if isinstance(error, Refused) else describe(error)})
        ticket = server.ticket()
        body = cipher(server.secret, "reply", ticket, claims.nonce, body)
        self.send_response_only(200)
        self.send_header(HEADER, sign(server.secret, "reply", ticket, claims.nonce, body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        for piece in _pieces(body):
            self.wfile.write(piece)

    def _answer(self, claims: _Claims) -> Message:
        if not self.server.is_fresh(claims.ticket, claims.nonce):
            self._discard_body(claims.length)
            return {"expired": True}, {}
        if claims.length > self.server.limit():
            self._discard_body(claims.length)
            raise Refused(f"a request of {claims.length} bytes is over the limit of {self.server.limit()}")
        body = self.rfile.read(claims.length)
        if hashlib.sha256(body).hexdigest() != claims.sha256:
            return {"damaged": True}, {}
        return self.server.answer(*unpack(cipher(self.server.secret, "request", claims.ticket, claims.nonce, body)))

    def _discard_body(self, length: int) -> None:
        """Read the body without keeping it. A sender that was cut off would never get the reply that says why."""
        while length:
            piece = self.rfile.read(min(length, _PIECE_BYTES))
            if not piece:
                break
            length -= len(piece)

    def log_message(self, format: str, *args: Any) -> None:
        pass
