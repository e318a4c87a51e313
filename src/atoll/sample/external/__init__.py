"""One replica of vLLM or SGLang, started by the run or found at a URL."""

import asyncio
import os
import secrets
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from atoll.core.errors import Lost, RunError, UserError, describe
from atoll.core.processes import afterwards, free_port
from atoll.sample.external.client import MALFORMED, Client
from atoll.sample.external.dialect import SLOW_SECONDS, EngineApi, Refused
from atoll.sample.external.process import log_tail, started
from atoll.sample.external.sglang import Sglang
from atoll.sample.external.vllm import Vllm
from atoll.sample.server import ReplicaSpec, Server

DIALECTS: dict[str, type[EngineApi]] = {"vllm": Vllm, "sglang": Sglang}
# How long a server given by URL has to answer: at first, and after it was lost.
FIND_SECONDS, RETURN_SECONDS = 10.0, 600.0
_found: set[str] = set()


@asynccontextmanager
async def connect(replica: ReplicaSpec) -> AsyncIterator[Server]:
    async with AsyncExitStack() as stack:
        folder = _scratch(replica.settings.folder)
        await stack.enter_async_context(afterwards("rm", "-rf", str(folder)))
        engine = await (_find if replica.url else _start)(DIALECTS[replica.settings.kind], replica, stack)
        try:
            faults = await engine.faults()
        except Refused as refusal:
            faults = [f"{engine.needs}, it seems: {refusal}"]
        except MALFORMED as error:
            raise UserError(f"{engine} is another program, or another version ({describe(error)})") from error
        except Lost as lost:
            raise RunError(lost.detail) from lost
        if faults:
            raise UserError(f"{engine} needs {'; and '.join(faults)}")
        client = Client(engine, folder)
        stack.push_async_callback(client.close)
        yield client


def _scratch(parent: str | None) -> Path:
    try:
        if parent:
            os.makedirs(parent, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="atoll-weights-", dir=parent))
    except OSError as error:
        raise UserError(f"sampler.folder cannot be written: {error}") from error
    if parent:
        folder.chmod(0o755)  # a server given by URL may be another user's
    return folder


async def _find(kind: type[EngineApi], replica: ReplicaSpec, stack: AsyncExitStack) -> EngineApi:
    assert replica.url
    engine = await stack.enter_async_context(kind(replica, replica.url, os.environ))
    again = replica.url in _found
    deadline = time.monotonic() + (RETURN_SECONDS if again else FIND_SECONDS)
    while not await engine.is_up():
        if time.monotonic() > deadline:
            raise RunError(f"{engine} did not come back") if again else UserError(f"{engine} does not answer")
        await asyncio.sleep(0.2)
    _found.add(replica.url)
    return engine


async def _start(kind: type[EngineApi], replica: ReplicaSpec, stack: AsyncExitStack) -> EngineApi:
    port, settings = free_port(replica.host), replica.settings
    environment = {**os.environ, **kind.environment, kind.admin_key: secrets.token_urlsafe()}
    host = f"[{replica.host}]" if ":" in replica.host else replica.host
    engine = await stack.enter_async_context(kind(replica, f"http://{host}:{port}", environment))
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
