"""The run's side of the gateway: a policy for each episode, and the worker processes that offer it over HTTP."""

import asyncio
import base64
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NoReturn, Self

from pydantic import Field

from atoll.core.agent import Endpoint, Reply
from atoll.core.environment import Session
from atoll.core.errors import EpisodeFailure, FailureClass, LimitReached, RunError, UserError, describe
from atoll.core.records import Episode, Message, Tool, TurnKind
from atoll.core.sampling import Budget, Sampler
from atoll.core.settings import Settings
from atoll.gateway.ledger import Draft, Ledger, Limit
from atoll.gateway.link import Link, Refusal
from atoll.gateway.recorder import Recorder
from atoll.gateway.render import Renderer

START_SECONDS = 300
_BLAME: dict[str, FailureClass] = {"sample": "sampler", "tools": "environment", "call": "environment"}


class GatewaySettings(Settings):
    workers: int | None = Field(default=None, ge=1, le=256)
    """Processes that serve outside agents. By default one for every four cores, from 1 to 8."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """The first worker's port; the others take the next ones. By default, free ports."""
    max_request_mb: float = Field(default=8, gt=0, le=1024)
    """The size of a request's body, at most."""


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Raises `UserError`."""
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
    """Where a client on this machine reaches `listener`."""
    host, port = listener.getsockname()[:2]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port


@dataclass
class _Worker:
    process: asyncio.subprocess.Process
    link: Link
    address: tuple[str, int]
    log: IO[bytes]
    episodes: int = 0


@dataclass
class _Served:
    policy: "RecordedPolicy"
    session: Session
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


class Gateway:
    """Use it as an async context manager. With `settings` None there are no workers, and no `serve`."""

    def __init__(self, renderer: Renderer, settings: GatewaySettings | None) -> None:
        self.renderer, self._settings = renderer, settings
        self._workers: list[_Worker] = []
        self._links: list[asyncio.Task[None]] = []
        self._served: dict[str, _Served] = {}
        self._broken = asyncio.Event()
        self._cause = ""

    async def __aenter__(self) -> Self:
        if not (settings := self._settings):
            return self
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        chat = self.renderer.settings.model_dump(exclude_none=True)
        setup = str(self.renderer.folder), self.renderer.source, chat, settings.max_request_mb
        try:
            for number in range(settings.workers or min(max(cores // 4, 1), 8)):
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
        workers, self._workers = self._workers, []
        for task in self._links:
            task.cancel()
        for worker in workers:  # a worker holds nothing that the run needs
            if worker.process.returncode is None:
                worker.process.kill()
        await asyncio.gather(*self._links, *(worker.process.wait() for worker in workers), return_exceptions=True)
        for worker in workers:
            worker.log.close()

    def policy(self, sampler: Sampler, episode: Episode, budget: Budget) -> "RecordedPolicy":
        return RecordedPolicy(self, sampler, episode, budget)

    async def watch(self) -> NoReturn:
        """Raises `RunError` as soon as a worker dies."""
        await self._broken.wait()
        raise RunError(self._cause)

    async def _spawn(self, listener: socket.socket) -> None:
        ours, theirs = socket.socketpair()
        log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            descriptors = theirs.fileno(), listener.fileno()
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "atoll.gateway.worker", *map(str, descriptors)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the run, which may still need its workers
            )
        link = Link(*await asyncio.open_unix_connection(sock=ours), self._handle)
        self._workers.append(_Worker(process, link, address(listener), log))
        self._links.append(asyncio.create_task(self._carry(self._workers[-1])))

    async def _carry(self, worker: _Worker) -> None:
        await worker.link.run()
        status = await worker.process.wait()
        worker.log.seek(max(worker.log.seek(0, os.SEEK_END) - 2000, 0))
        output = worker.log.read().decode(errors="replace").strip()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._fail(f"a gateway worker {how}" + (f":\n{output}" if output else ""))

    def _fail(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._broken.set()

    async def _call(self, worker: _Worker, *arguments: Any) -> None:
        try:
            await worker.link.call(*arguments)
        except ConnectionError:
            await self.watch()

    @asynccontextmanager
    async def _serve(self, policy: "RecordedPolicy", session: Session) -> AsyncIterator[Endpoint]:
        if not self._workers:
            raise RunError("the gateway has no workers: this kind of agent does not serve the policy over HTTP")
        key, worker = f"atoll-{secrets.token_hex(24)}", min(self._workers, key=lambda worker: worker.episodes)
        served = self._served[key] = _Served(policy, session)
        worker.episodes += 1
        try:
            await self._call(worker, "open", key)
            yield Endpoint(*worker.address, key)
        finally:
            del self._served[key]
            worker.episodes -= 1
            worker.link.tell("close", key)
            for task in served.calls:
                task.cancel()
            if served.calls:  # so that nothing touches the episode or its sandbox while it is graded
                await asyncio.wait(served.calls)
        if worker.link.closed:  # whatever the agent made of that, the episode must not be graded
            await self.watch()

    async def _handle(self, key: str, verb: str, arguments: dict[str, Any]) -> Any:
        """Do what a worker asks on behalf of the episode that `key` belongs to."""
        if not (served := self._served.get(key)):
            raise Refusal(401, "invalid_api_key", "the episode of this key has ended")
        task = asyncio.current_task()
        assert task
        served.calls.add(task)
        try:
            return await served.policy._act(served.session, verb, arguments)
        except (Refusal, LimitReached):
            raise
        except Exception as error:
            if isinstance(error, RunError):
                self._fail(str(error))
            fault = EpisodeFailure(_BLAME.get(verb, "sandbox"), describe(error))
            served.policy._ledger.fail(error if isinstance(error, EpisodeFailure) else fault)
            raise
        finally:
            served.calls.discard(task)


class RecordedPolicy:
    """The model as one episode sees it. Each turn is in `episode.turns` as soon as it is sampled."""

    def __init__(self, gateway: Gateway, sampler: Sampler, episode: Episode, budget: Budget) -> None:
        self.budget, self.native_tools = budget, gateway.renderer.native_tools
        self._gateway = gateway
        self._ledger = Ledger(gateway.renderer, sampler, episode, budget)
        self._recorder = Recorder(gateway.renderer)
        self._submitted: str | None = None

    @property
    def answer(self) -> str:
        """What the agent submitted, or else the content of its last reply."""
        return self._ledger.answer if self._submitted is None else self._submitted

    @property
    def limit(self) -> Limit | None:
        """The limit that the episode ended on."""
        return self._ledger.limit

    @property
    def failure(self) -> EpisodeFailure | None:
        """The first fault of the sampler, environment or sandbox, even if the agent went on after it."""
        return self._ledger.failure

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        kind: TurnKind = "act",
        max_tokens: int | None = None,
    ) -> Reply:
        return await self._recorder.chat(self._ledger.sample, messages, tools, kind, max_tokens)

    def count(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int:
        return self._recorder.count(messages, tools)

    def serve(self, session: Session) -> AbstractAsyncContextManager[Endpoint]:
        return self._gateway._serve(self, session)

    async def _act(self, session: Session, verb: str, arguments: dict[str, Any]) -> Any:
        match verb, session.sandbox:
            case "sample", _:
                return vars(await self._ledger.sample(Draft(**arguments)))
            case "tools", _:
                return {"tools": list(session.tools)}
            case "call", _:
                return vars(await session.call(arguments["name"], arguments["arguments"]))
            case "submit", _:
                self._submitted = arguments["answer"]
                return {}
            case _, None:
                raise Refusal(404, "no_sandbox", "this episode has no sandbox")
            case "run", sandbox:
                return vars(await sandbox.run(arguments["command"], timeout=arguments["timeout"]))
        assert session.sandbox
        try:
            if verb == "read":
                return base64.b64encode(await session.sandbox.read(arguments["path"])).decode()
            await session.sandbox.write({arguments["path"]: base64.b64decode(arguments["data"])})
        except (OSError, ValueError) as error:  # the path is the agent's choice
            raise Refusal(404 if isinstance(error, FileNotFoundError) else 400, None, describe(error)) from None
        return {}
