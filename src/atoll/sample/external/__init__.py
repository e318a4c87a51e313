"""Connect to one replica of vLLM or SGLang, which the run either starts or finds at a URL."""

import asyncio
import os
import secrets
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from atoll.core.errors import Lost, RunError, UserError, describe
from atoll.core.processes import free_port, run_on_exit
from atoll.model.settings import experts_per_token
from atoll.sample.external.client import MALFORMED, Client
from atoll.sample.external.engine_api import EngineApi, Refused
from atoll.sample.external.process import log_tail, started
from atoll.sample.external.sglang import Sglang
from atoll.sample.external.timeouts import SLOW_SECONDS
from atoll.sample.external.vllm import Vllm
from atoll.sample.server import ReplicaSpec, Server

ENGINE_APIS: dict[str, type[EngineApi]] = {"vllm": Vllm, "sglang": Sglang}
# A server that is given by URL must answer within the first time at the start, and within the second after it was lost.
FIND_SECONDS = 10.0
RETURN_SECONDS = 600.0
_found: set[str] = set()  # the URLs that have answered before


class _Exited(RunError):
    """A server has exited as it started."""


@asynccontextmanager
async def connect(replica: ReplicaSpec) -> AsyncIterator[Server]:
    async with AsyncExitStack() as stack:
        folder = _make_weights_folder(replica.settings.folder)
        await stack.enter_async_context(run_on_exit("rm", "-rf", str(folder)))
        api_class = ENGINE_APIS[replica.settings.kind]
        if replica.url:
            engine = await _find(api_class, replica, stack)
        else:
            engine = await _start(api_class, replica, folder, stack)
        await _check_requirements(engine)
        client = Client(engine, folder)
        stack.push_async_callback(client.close)
        yield client


async def _check_requirements(engine: EngineApi) -> None:
    try:
        unmet = await engine.unmet_requirements()
    except Refused as refusal:
        unmet = [f"{engine.refusal_advice}, it seems: {refusal}"]
    except MALFORMED as error:
        raise UserError(f"{engine} is another program, or another version ({describe(error)})") from error
    except Lost as lost:
        raise RunError(lost.detail) from lost
    if unmet:
        raise UserError(f"{engine} needs {'; and '.join(unmet)}")


def _make_weights_folder(parent: str | None) -> Path:
    try:
        if parent:
            os.makedirs(parent, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="atoll-weights-", dir=parent))
    except OSError as error:
        raise UserError(f"sampler.folder cannot be written: {error}") from error
    if parent:
        folder.chmod(0o755)  # a server given by URL may run as another user
    return folder


async def _find(api_class: type[EngineApi], replica: ReplicaSpec, stack: AsyncExitStack) -> EngineApi:
    assert replica.url
    engine = await stack.enter_async_context(api_class(replica, replica.url, os.environ))
    was_lost = replica.url in _found
    deadline = time.monotonic() + (RETURN_SECONDS if was_lost else FIND_SECONDS)
    while not await engine.is_up():
        if time.monotonic() > deadline:
            if was_lost:
                raise RunError(f"{engine} did not come back")
            raise UserError(f"{engine} does not answer")
        await asyncio.sleep(0.2)
    _found.add(replica.url)
    return engine


async def _start(api_class: type[EngineApi], replica: ReplicaSpec, folder: Path, stack: AsyncExitStack) -> EngineApi:
    """Start a server. If it fails with a flag that only the default of routing replay gave it, start it without."""
    if replica.routing_replay is None and experts_per_token(replica.model):
        # Whether a server can report experts depends on the kernels that it picks for the GPU, so only a try can tell.
        with suppress(_Exited):
            async with AsyncExitStack() as attempt:
                engine = await _start_once(api_class, replica, folder, attempt)
                stack.push_async_exit(attempt.pop_all())
                return engine
        with replica.log.open("a") as log:
            log.write("atoll: the server has exited, and starts again without routing replay\n")
        replica = replace(replica, routing_replay=False)
    return await _start_once(api_class, replica, folder, stack)


async def _start_once(
    api_class: type[EngineApi], replica: ReplicaSpec, folder: Path, stack: AsyncExitStack
) -> EngineApi:
    settings = replica.settings
    environment = {**os.environ, **api_class.environment, **settings.nccl_variables}
    environment[api_class.admin_key] = secrets.token_urlsafe()
    if replica.transfer == "ipc" and api_class.unpickling_variable:
        # Whoever reaches such a server can run code in it. So it gets no port, but a socket in our private folder.
        environment[api_class.unpickling_variable] = "1"
        socket = folder / f"{secrets.token_hex(2)}.sock"
        engine = api_class(replica, "http://localhost", environment, str(socket))
        address = ["--uds", str(socket)]
    else:
        port = free_port(replica.host)
        host = f"[{replica.host}]" if ":" in replica.host else replica.host
        engine = api_class(replica, f"http://{host}:{port}", environment)
        address = ["--host", replica.host, "--port", str(port)]
    await stack.enter_async_context(engine)
    command = [*(settings.command or [settings.kind, "serve"]), *engine.flags(), *(settings.args or ()), *address]
    process = await stack.enter_async_context(started(command, environment, replica))
    deadline = time.monotonic() + SLOW_SECONDS
    while not await engine.is_up():
        if process.poll() is not None:
            raise _Exited(f"{engine} exited with status {process.returncode} as it started. {log_tail(replica.log)}")
        if time.monotonic() > deadline:
            raise RunError(f"{engine} was not ready in {SLOW_SECONDS:.0f} s. {log_tail(replica.log)}")
        await asyncio.sleep(0.2)
    return engine
