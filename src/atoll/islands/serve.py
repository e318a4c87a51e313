"""Serve a `Syncer` on a socket."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from atoll.core.errors import RunError, UserError
from atoll.islands.settings import IslandSettings
from atoll.islands.syncer import Syncer
from atoll.islands.wire import Server
from atoll.store.files import LOCK, take_lock


def certificate(cert: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise UserError(f"{cert} and its key are not a PEM certificate and an unencrypted key: {error}") from None
    return context


@contextmanager
def serving(
    listener: socket.socket,
    folder: Path,
    settings: IslandSettings,
    secret: bytes,
    log: Callable[[str], None],
    tls: ssl.SSLContext | None = None,
) -> Iterator[Syncer]:
    """Answer requests on background threads. The caller has to call `Syncer.work` in a loop, to close rounds."""
    with take_lock(folder / LOCK, f"{folder} is in use by another syncer"):
        try:
            syncer = Syncer(folder, settings, log)
            with Server(listener, secret, syncer.answer, syncer.limit, tls) as server:
                threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
                try:
                    yield syncer
                finally:
                    server.shutdown()
        except (OSError, SafetensorError) as error:
            raise RunError(f"a round was not stored: {error}. Once that is fixed, the same command resumes") from error
