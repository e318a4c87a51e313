"""Play Harbor tasks with scripted agents."""

import contextlib

from atoll.core.records import Episode
from atoll.core.sandbox import Needs
from atoll.envs.base import Context
from atoll.envs.harbor import HarborSettings

KEY = b"the-secret-key-of-the-run"
EPISODE = Episode("episode", "task", "group")
REWARD = "/logs/verifier/reward"
PAY_IF_OK = f"if [ $? = 0 ]; then echo 1 >{REWARD}.txt; else echo 0 >{REWARD}.txt; fi"


@contextlib.asynccontextmanager
async def opened(folder, needs=None, **keys):
    """Yield a function that opens an episode of the folder's one task."""
    settings = HarborSettings(**keys)
    (task,) = settings.read(str(folder), "eval")
    async with settings.start(Context(1, needs or Needs(), KEY)) as environment:
        yield lambda: environment.open(task)


async def play(folder, command="true", needs=None, **keys):
    """One episode of one command: what the agent saw, and its grade."""
    async with opened(folder, needs, **keys) as episode, episode() as session:
        seen = await session.call("bash", {"command": command})
        return seen.text, await session.grade("", EPISODE)


async def grades(folder, commands, **keys):
    """The grade of an episode for each of the commands, by its name."""
    found = {}
    async with opened(folder, **keys) as episode:
        for name, command in commands.items():
            async with episode() as session:
                result = await session.sandbox.run(command, timeout=120)
                assert result.exit_code == 0, (name, result.output)
                found[name] = await session.grade("", EPISODE)
    return found


def rewards(found):
    return {name: grade.reward for name, grade in found.items()}


def forever(command):
    return f"setsid bash -c 'while :; do {command}; sleep 0.005; done' >/dev/null 2>&1 &"


def solution(commands):
    return {"solution/solve.sh": f"#!/bin/bash\n{commands}\n"}
