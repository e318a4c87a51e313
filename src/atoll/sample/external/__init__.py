"""Connect to one replica of vLLM or SGLang, which the run either starts or finds at a URL."""

import asyncio
import os
import secrets
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from atoll.core.errors import Lost, RunError, UserError, describe
from atoll.core.processes import free_port, run_on_exit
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


@asynccontextmanager
async def connect(replica: ReplicaSpec) -> AsyncIterator[Server]:
    async with AsyncExitStack() as stack:
        folder = _make_weights_folder(replica.settings.folder)
        await stack.enter_async_context(run_on_exit("rm", "-rf", str(folder)))
        api_class = ENGINE_APIS[replica.settings.kind]
        if replica.url:
            engine = await _find(api_class, replica, stack)
        else:
            engine = await _start(api_class, replica, stack)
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


async def _start(api_class: type[EngineApi], replica: ReplicaSpec, stack: AsyncExitStack) -> EngineApi:
    settings = replica.settings
    port = free_port(replica.host)
    environment = {**os.environ, **api_class.environment, api_class.admin_key: secrets.token_urlsafe()}
    host = f"[{replica.host}]" if ":" in replica.host else replica.host
    engine = await stack.enter_async_context(api_class(replica, f"http://{host}:{port}", environment))
    command = [*(settings.command or [settings.kind, "serve"]), *engine.flags(), *(settings.args or ())]
    process = await stack.enter_async_context(
        started([*command, "--host", replica.host, "--port", str(port)], environment, replica)
    )
    deadline = time.monotonic() + SLOW_SECONDS
    while not await engine.is_up():
        if process.poll() is not None:
            raise RunError(f"{engine} exited with status {process.returncode} as it started. {log_tail(replica.log)}")
        if time.monotonic() > deadline:
            raise RunError(f"{engine} was not ready in {SLOW_SECONDS:.0f} s. {log_tail(replica.log)}")
        await asyncio.sleep(0.2)
    return engine
