"""CPU time of one shell episode in each local sandbox: lay out files, run one command, run the check."""

import argparse
import asyncio
import contextlib
import sys
import time

import psutil

from atoll.core.records import Task
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings
from atoll.sandbox.local import bubblewrap_problem

TASK = Task("copy", "", {"files": {"a.txt": "one\n", "b.txt": "two\n"}, "check": '[ "$(cat c.txt)" = one ]'})
EPISODES = 48  # at once, as in a training step


def cpu_seconds():
    """Of this process and all below it, living or ended."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def measure(kind, steps, commands):
    async def episode():
        async with environment.open(TASK) as session:
            for _ in range(commands):
                await session.act("cp a.txt c.txt")
            assert (await session.grade("", None)).reward == 1

    cpu, wall = cpu_seconds(), time.perf_counter()
    async with ShellSettings(sandbox=kind).start(Context(EPISODES)) as environment:
        for _ in range(steps):
            await asyncio.gather(*(episode() for _ in range(EPISODES)))
    each = 1000 / (steps * EPISODES)
    print(f"{kind}: {(cpu_seconds() - cpu) * each:.1f} ms of CPU, {(time.perf_counter() - wall) * each:.1f} ms of wall")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--commands", type=int, default=1, help="in each episode")
    options = parser.parse_args()
    asyncio.run(measure("virtual", options.steps, options.commands))
    if problem := bubblewrap_problem():
        sys.exit(f"bubblewrap was not measured: {problem}")
    asyncio.run(measure("bubblewrap", options.steps, options.commands))
