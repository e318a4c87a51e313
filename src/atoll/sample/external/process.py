"""Start a vLLM or SGLang server, whose processes end with the run however that ends."""

import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from atoll.core.errors import UserError
from atoll.core.processes import Child, file_tail
from atoll.sample.programs import environment_of, find_program
from atoll.sample.server import ReplicaSpec

GRACE_SECONDS = 5


@asynccontextmanager
async def started(
    command: list[str], environment: dict[str, str], replica: ReplicaSpec
) -> AsyncIterator[subprocess.Popen[bytes]]:
    """Run the server on the replica's GPUs until the block ends."""
    if replica.devices is not None:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        devices = [visible.split(",")[index] if visible else str(index) for index in replica.devices]
        environment = environment | {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
    program = find_program(command[0])
    if program:
        command = [str(program), *command[1:]]
        root = environment_of(program)
        if root:  # an engine compiles kernels as it starts, with programs of its environment such as ninja
            path = environment.get("PATH", os.defpath)
            environment = environment | {"PATH": f"{root / 'bin'}{os.pathsep}{path}"}
    replica.log.parent.mkdir(parents=True, exist_ok=True)
    replica.log.touch()  # so that a log that cannot be written is not reported as a missing program
    try:
        child = Child(command, log=replica.log, env=environment)
    except (OSError, ValueError) as error:
        raise UserError(f"{command[0]} does not start ({error}): install it, or set sampler.command") from error
    try:
        yield child.process
    finally:
        await child.stop(GRACE_SECONDS)


def log_tail(log: Path) -> str:
    return "\n".join([f"The end of {log}:", *file_tail(log, 4000).splitlines()[-25:]])
