"""Run a shell task's check, so that neither the agent nor the machine's load can sway its result."""

import asyncio
from contextlib import AsyncExitStack

from atoll.core.records import Task
from atoll.core.sandbox import Result, Sandbox
from atoll.envs.check_imports import protect_imports
from atoll.sandbox.bubblewrap import BubblewrapSandbox

POLL_SECONDS = 0.2


async def run_check(sandbox: Sandbox, task: Task, timeout: float, cores: asyncio.Semaphore) -> Result:
    """Run the check on the files that the agent left. `cores` limits how many checks compute at once."""
    # The agent cannot interfere: its processes are ended, its dotfiles are not read, and the script is never on disk.
    if hasattr(sandbox, "quiesce"):
        await sandbox.quiesce()
    env = {"HOME": "/nonexistent"} | await protect_imports(sandbox, task)
    script = task.data["check"].replace("\r\n", "\n")
    if not isinstance(sandbox, BubblewrapSandbox):
        return await sandbox.run(script, timeout=timeout, env=env)

    # A check may have a wall-clock limit of its own, which a crowded machine would make it miss. So it reserves a core.
    async with AsyncExitStack() as reservation:
        await reservation.enter_async_context(cores)
        watcher = asyncio.create_task(_release_when_asleep(reservation, sandbox))
        try:
            return await sandbox.run(script, timeout=timeout, env=env)
        finally:
            watcher.cancel()


async def _release_when_asleep(reservation: AsyncExitStack, sandbox: BubblewrapSandbox) -> None:
    """Give the core back once the check has no runnable process, since a check that sleeps needs none."""
    await asyncio.sleep(POLL_SECONDS)
    while (await sandbox.load()).runnable:
        await asyncio.sleep(POLL_SECONDS)
    await reservation.aclose()
