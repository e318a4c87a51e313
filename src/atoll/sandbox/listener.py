"""Listen on a port inside a container, although it has no network, and whatever programs its image has.

A helper container joins the sandbox's network namespace, opens a listening socket there with the host's own Python,
passes it to us, and exits. We then accept the sandbox's connections ourselves, so the agent has no process to kill.
"""

import asyncio
import os
import socket
import sys
import tempfile
from collections.abc import Mapping

from atoll.core.errors import EpisodeFailure
from atoll.sandbox.images import Images

_HELPER = """
import socket
listener, host = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)
host.connect("/handover/socket")
socket.send_fds(host, [b"."], [listener.fileno()])
"""


async def listen_inside(images: Images, container: str, labels: Mapping[str, str]) -> socket.socket:
    """Return the listening socket. This goes through the engine, since only root may enter some containers."""
    engine = images.engine
    python = os.path.realpath(sys.executable)
    prefix = [] if sys.base_prefix == "/usr" else [sys.base_prefix, os.path.realpath(sys.base_prefix)]
    shared = [path for path in {"/usr", "/lib", "/lib64", "/etc/ld.so.cache", python, *prefix} if os.path.exists(path)]
    with tempfile.TemporaryDirectory(prefix="atoll-") as folder, socket.socket(socket.AF_UNIX) as handover:
        handover.bind(f"{folder}/socket")
        handover.listen()
        handover.setblocking(False)
        binds = [f"{folder}:/handover", *(f"{os.path.realpath(path)}:{path}:ro" for path in sorted(shared))]
        host = {"NetworkMode": f"container:{container}", "Binds": binds, "SecurityOpt": ["label=disable"]}
        command = [python, "-I", "-S", "-c", _HELPER]
        config = {"Image": await images.empty(), "Cmd": command, "Labels": labels, "HostConfig": host, "Tty": True}
        helper = await engine.launch(config)
        try:
            connection, _ = await asyncio.wait_for(asyncio.get_running_loop().sock_accept(handover), 60)
            with connection:
                connection.settimeout(60)
                _, descriptors, _, _ = await asyncio.to_thread(socket.recv_fds, connection, 1, 1)
                return socket.socket(fileno=descriptors[0])
        except (TimeoutError, IndexError):
            log = await engine.ask("GET", f"/containers/{helper}/logs", params={"stdout": "1"})
            raise EpisodeFailure("sandbox", f"the relay did not open: {log.text.strip()[-500:]}") from None
