"""The run's side of the gateway: a policy for each episode, and the worker processes that offer it over HTTP."""

import asyncio
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from pydantic import Field

from atoll.core.agent import Endpoint
from atoll.core.blame import blame
from atoll.core.delegation import CannotDelegate, DelegationSettings, Subtask
from atoll.core.environment import Session
from atoll.core.errors import EpisodeFailure, FailureClass, LimitReached, RunError, UserError, describe
from atoll.core.load import CORES
from atoll.core.processes import Child, describe_exit
from atoll.core.records import Episode
from atoll.core.sampling import Budget, Sampler
from atoll.core.settings import Settings
from atoll.gateway.hinted import HintedSampler
from atoll.gateway.link import Link, Refusal
from atoll.gateway.policy import RecordedPolicy
from atoll.gateway.render import Renderer
from atoll.gateway.tree import DelegationTree

START_SECONDS = 300
# This says which part failed when a worker's request raises. All other requests are for the sandbox.
_FAILURE_CLASSES: dict[str, FailureClass] = {"sample": "sampler", "tools": "environment", "call": "environment"}


class GatewaySettings(Settings):
    workers: int | None = Field(default=None, ge=1, le=256)
    """Processes that serve outside agents. By default one for every four cores, from 1 to 8."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """The first worker's port; the others take the next ones. By default, free ports."""
    max_request_mb: float = Field(default=8, gt=0, le=1024)
    """The largest request body that is accepted, in MB."""


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. Raises `UserError`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if port > 65535:
            raise OverflowError("no such port")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"the gateway cannot listen on {host}, port {port}: {describe(error)}") from None
    # asyncio turns off Nagle's 40 ms delay only on a socket that names its protocol.
    return socket.socket(family, kind, protocol, listener.detach())


def address(listener: socket.socket) -> tuple[str, int]:
    """Return the host and port at which a client on this machine reaches `listener`."""
    host, port = listener.getsockname()[:2]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port


@dataclass
class _Worker:
    child: Child
    link: Link
    address: tuple[str, int]
    episodes: int = 0


@dataclass
class _Served:
    """An episode that is being served over HTTP, under its own API key."""

    policy: RecordedPolicy
    session: Session
    worker: _Worker
    key: str = field(default_factory=lambda: f"atoll-{secrets.token_hex(24)}")
    children: list["_Served"] = field(default_factory=list)
    calls: set[asyncio.Task[Any]] = field(default_factory=set)

    def with_descendants(self) -> list["_Served"]:
        return [self, *(served for child in self.children for served in child.with_descendants())]


class Gateway:
    """Use it as an async context manager. With `settings` None there are no workers, and no `serve`."""

    def __init__(self, renderer: Renderer | None, settings: GatewaySettings | None) -> None:
        """`renderer` is None for a hosted model."""
        self.renderer = renderer
        self._settings = settings
        self._workers: list[_Worker] = []
        self._links: list[asyncio.Task[None]] = []
        self._served: dict[str, _Served] = {}
        self._broken = asyncio.Event()
        self._cause = ""

    async def __aenter__(self) -> Self:
        settings = self._settings
        if not settings:
            return self
        setup: list[Any] = [settings.max_request_mb]
        if self.renderer:
            chat = self.renderer.settings.model_dump(exclude_none=True)
            vision = self.renderer.vision.model_dump() if self.renderer.vision else None
            setup += [str(self.renderer.folder), self.renderer.source, chat, vision]
        try:
            for number in range(settings.workers or min(max(CORES // 4, 1), 8)):
                with listen(settings.host, settings.port + number if settings.port else 0) as listener:
                    await self._spawn(listener)
            async with asyncio.timeout(START_SECONDS):
                await asyncio.gather(*(self._call(worker, "start", *setup) for worker in self._workers))
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, TimeoutError | Refusal):
                raise RunError(f"the gateway's workers did not start: {describe(error)}") from None
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        workers = self._workers
        self._workers = []
        for task in self._links:
            task.cancel()
        for worker in workers:  # a worker has nothing to save
            worker.child.kill()
        await asyncio.gather(*self._links, *(worker.child.wait() for worker in workers), return_exceptions=True)

    def policy(
        self,
        sampler: Sampler,
        episode: Episode,
        budget: Budget,
        delegation: DelegationSettings | None = None,
        in_turn: bool = False,
    ) -> RecordedPolicy:
        if episode.hint is not None:
            assert self.renderer
            sampler = HintedSampler(sampler, self.renderer, episode.hint, budget.context)
        tree = DelegationTree(episode, sampler, delegation, in_turn)
        return RecordedPolicy(self.renderer, self._serve, tree, episode, budget)

    async def watch(self) -> NoReturn:
        """Raise `RunError` as soon as a worker dies, or the sampler reports that the run cannot go on."""
        await self._broken.wait()
        raise RunError(self._cause)

    async def _spawn(self, listener: socket.socket) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), listener.fileno()
            command = [sys.executable, "-P", "-m", "atoll.gateway.worker", *(str(fd) for fd in descriptors)]
            child = Child(command, keep_output=True, pass_fds=descriptors)
        link = Link(*await asyncio.open_unix_connection(sock=ours), self._handle)
        worker = _Worker(child, link, address(listener))
        self._workers.append(worker)
        self._links.append(asyncio.create_task(self._run_link(worker)))

    async def _run_link(self, worker: _Worker) -> None:
        """Answer the worker's requests. The link closes only if the worker dies, which ends the run."""
        await worker.link.run()
        status = await worker.child.wait()
        assert status is not None
        self._fail(describe_exit("a gateway worker", status, worker.child.output_tail(2000)))

    def _fail(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._broken.set()

    async def _call(self, worker: _Worker, *arguments: Any) -> None:
        try:
            await worker.link.call(*arguments)
        except ConnectionError:
            await self.watch()

    @asynccontextmanager
    async def _serve(self, policy: RecordedPolicy, session: Session) -> AsyncIterator[Endpoint]:
        if not self._workers:
            raise RunError("the gateway has no workers: this kind of agent does not serve the policy over HTTP")
        worker = min(self._workers, key=lambda worker: worker.episodes)
        served = _Served(policy, session, worker)
        try:
            await self._open(served)
            yield Endpoint(*worker.address, served.key)
        finally:
            await self._close(served)
        if worker.link.closed:  # whatever the agent made of that, the episode must not be graded
            await self.watch()

    async def _open(self, served: _Served) -> None:
        self._served[served.key] = served
        served.worker.episodes += 1
        # Fetching an image for a sandbox would be a way out of it.
        session = served.session.root if isinstance(served.session, Subtask) else served.session
        sandboxed = session.sandbox is not None or getattr(session, "agent_has_sandbox", False)
        await self._call(served.worker, "open", served.key, not sandboxed)

    async def _close(self, served: _Served) -> None:
        """Revoke the episode's key and those of its descendants, and abort their calls."""
        episodes = served.with_descendants()
        calls = {task for episode in episodes for task in episode.calls} - {asyncio.current_task()}
        for episode in episodes:
            if self._served.pop(episode.key, None):
                episode.worker.episodes -= 1
                episode.worker.link.tell("close", episode.key)
        for task in calls:
            task.cancel()
        if calls:  # so that nothing touches the episode or its sandbox while it is graded
            await asyncio.wait(calls)

    async def _open_child(self, parent: _Served, prompt: str) -> dict[str, Any]:
        try:
            policy, subtask = parent.policy._open_child(parent.session, prompt)
        except CannotDelegate as refusal:
            raise Refusal(400, "delegation_refused", str(refusal)) from None
        # It is served by its parent's worker, so that the agent keeps its base URL.
        child = _Served(policy, subtask, parent.worker)
        parent.children.append(child)
        await self._open(child)
        episode = child.policy._episode
        return {"api_key": child.key, "id": episode.id, "depth": episode.depth, "messages": child.session.messages}

    async def _finish_child(self, child: _Served) -> dict[str, Any]:
        if not child.policy._episode.depth:
            raise Refusal(400, None, "only a child can be finished: the root ends when its agent does")
        await self._close(child)
        await child.policy.end()
        return {"answer": child.policy.answer}

    async def _handle(self, key: str, verb: str, arguments: dict[str, Any]) -> Any:
        """Do what a worker asks on behalf of the episode that `key` belongs to."""
        if not (served := self._served.get(key)):
            raise Refusal(401, "invalid_api_key", "the episode of this key has ended")
        task = asyncio.current_task()
        assert task
        served.calls.add(task)
        try:
            if verb == "delegate":
                return await self._open_child(served, arguments["prompt"])
            if verb == "finish":
                return await self._finish_child(served)
            return await served.policy._handle_request(served.session, verb, arguments)
        except (Refusal, LimitReached):
            raise
        except Exception as error:
            if isinstance(error, RunError):
                self._fail(str(error))
            kind = _FAILURE_CLASSES.get(verb, "sandbox")
            fault = blame(kind, error) if kind == "environment" else EpisodeFailure(kind, describe(error))
            served.policy._turn_sampler.fail(error if isinstance(error, EpisodeFailure) else fault)
            raise
        finally:
            served.calls.discard(task)
