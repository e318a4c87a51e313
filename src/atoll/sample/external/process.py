"""A server's processes, which end with the run however that ends."""

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from atoll.core.errors import UserError
from atoll.core.processes import afterwards
from atoll.sample.server import ReplicaSpec

GRACE_SECONDS = 5


@asynccontextmanager
async def started(
    command: list[str], environment: dict[str, str], replica: ReplicaSpec
) -> AsyncIterator[subprocess.Popen[bytes]]:
    if replica.devices is not None:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        devices = [visible.split(",")[place] if visible else str(place) for place in replica.devices]
        environment = environment | {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
    replica.log.parent.mkdir(parents=True, exist_ok=True)
    with replica.log.open("ab") as log:
        try:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise UserError(f"{command[0]} does not start ({error}): install it, or set sampler.command") from error
    try:
        async with afterwards("kill", "-s", "KILL", "--", f"-{process.pid}"):
            try:
                yield process
            finally:
                with suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGTERM)
                    await asyncio.to_thread(process.wait, GRACE_SECONDS)
    finally:
        await asyncio.to_thread(process.wait)


def log_tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 4000))
        return "\n".join([f"The end of {log}:", *file.read().decode(errors="replace").splitlines()[-25:]])
