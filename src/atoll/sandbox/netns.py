"""Relay a port inside a sandbox's network namespace to a port of the host."""

import asyncio
import socket
import sys
from contextlib import suppress

from atoll.core.errors import EpisodeFailure

# A socket stays in the namespace where it was made. Entering one takes a process with a single thread.
_LISTEN = """
import ctypes, fcntl, os, socket, sys
libc, NS_GET_USERNS = ctypes.CDLL(None, use_errno=True), 0xB701
net = os.open(f"/proc/{sys.argv[1]}/ns/net", os.O_RDONLY)
if libc.setns(fcntl.ioctl(net, NS_GET_USERNS), 0) or libc.setns(net, 0):
    sys.exit(os.strerror(ctypes.get_errno()))
listener = socket.create_server(("127.0.0.1", 0))
socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno()])
"""
_MAX_CONNECTIONS = 32


async def listen_inside(pid: int) -> socket.socket:
    """Return a socket that listens on the loopback of process `pid`'s namespace."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        # The helper waits for nothing and ends at once, so it needs none of what `core.processes.Child` does.
        helper = await asyncio.create_subprocess_exec(
            sys.executable, "-IS", "-c", _LISTEN, str(pid), stdin=theirs.fileno(), stderr=asyncio.subprocess.PIPE
        )
        _, errors = await helper.communicate()
        if helper.returncode:
            raise EpisodeFailure("sandbox", f"no relay into the sandbox: {errors.decode(errors='replace')[-300:]}")
        _, fds, _, _ = socket.recv_fds(ours, 1, 1)
        return socket.socket(fileno=fds[0])


class Relay:
    def __init__(self, port: int) -> None:
        self._port = port
        self._server: asyncio.Server | None = None
        self._clients: set[asyncio.StreamWriter] = set()

    async def serve(self, listener: socket.socket) -> int:
        """Forward the listener's connections to the host's port, and return the listener's port."""
        listener.set_inheritable(False)
        self._server = await asyncio.start_server(self._forward, sock=listener)
        return int(listener.getsockname()[1])

    def close(self) -> None:
        if self._server:
            self._server.close()
        for client in self._clients:
            client.transport.abort()

    async def _forward(self, reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        self._clients.add(client)
        try:
            if len(self._clients) <= _MAX_CONNECTIONS:
                with suppress(OSError):
                    replies, host = await asyncio.open_connection("127.0.0.1", self._port)
                    try:
                        await asyncio.gather(_copy(reader, host), _copy(replies, client))
                    finally:
                        host.close()
        finally:
            self._clients.discard(client)
            client.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while chunk := await reader.read(1 << 16):
            writer.write(chunk)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.transport.abort()
