"""A gateway worker process. It speaks HTTP, renders and tokenises, and asks the run for all else over its link."""

import asyncio
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from atoll.core.vision import VisionSettings
from atoll.gateway.hosted.recorder import HostedRecorder
from atoll.gateway.hosted.turns import HostedTurn
from atoll.gateway.link import Link
from atoll.gateway.recorder import Recorder, SampleTurn
from atoll.gateway.render import ChatSettings, Renderer
from atoll.gateway.server import App, Client, Server
from atoll.gateway.turn_sampler import PendingTurn, SampledTurn


class _Episode:
    def __init__(self, renderer: Renderer | None, link: Link, key: str, may_fetch: bool) -> None:
        self._link = link
        self._key = key
        self.may_fetch = may_fetch
        self._recorder = Recorder(renderer) if renderer else HostedRecorder()

    def open(self, body: dict[str, Any]) -> tuple[Recorder | HostedRecorder, SampleTurn]:
        return self._recorder, self._sample

    async def act(self, verb: str, arguments: dict[str, Any]) -> Any:
        return await self._link.call(self._key, verb, arguments)

    async def _sample(self, pending: PendingTurn) -> SampledTurn:
        fields = await self.act("sample", vars(pending))
        return HostedTurn(**fields) if pending.body else SampledTurn(**fields)


async def main(channel: socket.socket, listener: socket.socket) -> None:
    episodes: dict[str, Client] = {}
    renderer: Renderer | None = None  # a hosted model has none

    async def handle(verb: str, *arguments: Any) -> None:
        nonlocal renderer
        if verb == "start":
            max_request_mb, *model_files = arguments
            if model_files:
                folder, source, chat, vision = model_files
                vision_settings = VisionSettings(**vision) if vision else None
                renderer = Renderer(Path(folder), source, ChatSettings(**chat), vision_settings)
            group.create_task(Server(App(episodes.get, max_request_mb)).run_on(listener))
        elif verb == "open":
            key, may_fetch = arguments
            episodes[key] = _Episode(renderer, link, key, may_fetch)
        else:  # "close"
            episodes.pop(arguments[0], None)

    link = Link(*await asyncio.open_unix_connection(sock=channel), handle)
    async with asyncio.TaskGroup() as group:
        await link.run()
        os._exit(0)  # the link closes however the run ends, even by kill -9


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(ValueError, OSError):  # each episode needs a connection, and the default limit may be 256 files
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard < 0 else min(hard, 65_536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    channel_fd, listener_fd = sys.argv[1:]
    asyncio.run(main(socket.socket(fileno=int(channel_fd)), socket.socket(fileno=int(listener_fd))))
