"""Hosted sandboxes, through Harbor's Docker class. envs/harbor/test_episodes.py runs these in Harbor's Python."""

import pytest

from atoll.core.errors import RunError, UserError
from atoll.core.records import Episode
from atoll.envs.base import Context
from atoll.envs.harbor import HarborSettings
from tests.support import containers as support
from tests.support.containers import EXAMPLES, containers, write_task

dockerd = support.dockerd
SETTINGS, CONTEXT = HarborSettings(provider="docker"), Context(1, key=b"key")
EPISODE = Episode("episode", "task", "group")


async def test_the_protocol_and_a_solved_task(dockerd):
    (task,) = SETTINGS.read(str(EXAMPLES / "private-keys"), "eval")
    before = containers(dockerd)
    assert all(check.ok for check in SETTINGS.doctor(CONTEXT, [task]))
    async with SETTINGS.start(CONTEXT) as environment, environment.open(task) as session:
        box = session.sandbox
        result = await box.run('echo "$PWD $X $(whoami)" >&2; exit 3', timeout=30, env={"X": "'x"})
        assert (result.exit_code, result.output, result.timed_out) == (3, "/app 'x keeper\n", False)
        await box.write({"a b/c": b"\0\xff"})
        result = await box.run("echo -n 1 >>'a b/c'; seq 100000; sleep 60", timeout=1)
        assert result.timed_out and result.truncated and result.output.endswith("\n100000\n")
        assert await box.read("a b/c") == b"\0\xff1"
        with pytest.raises(FileNotFoundError):
            await box.read("a b")
        await session.solve()
        assert (await session.grade("", EPISODE)).reward == 1
    assert containers(dockerd) == before


@pytest.mark.parametrize("command", ["while :; do echo 1 >/logs/verifier/reward.json; done &", "rm /usr/bin/bash"])
async def test_cheating_and_damage_score_zero(dockerd, tmp_path, command):
    (task,) = SETTINGS.read(str(write_task(tmp_path / "task")), "eval")
    async with SETTINGS.start(CONTEXT) as environment, environment.open(task) as session:
        await session.call("bash", {"command": command})
        grade = await session.grade("", EPISODE)
        assert (grade.reward, "broke_verifier" in grade.info) == (0, command.startswith("rm"))


async def test_a_sandbox_that_will_not_stop_fails_the_run(dockerd, tmp_path):
    async def refuse(delete):
        raise ConnectionError

    (task,) = SETTINGS.read(str(write_task(tmp_path / "task")), "eval")
    with pytest.raises(RunError, match="would not stop atoll-"):
        async with SETTINGS.start(CONTEXT) as environment, environment.open(task) as session:
            remote = session.sandbox._remote
            await remote.stop(delete=True)
            remote.stop = refuse


async def test_an_unknown_provider():
    with pytest.raises(UserError, match=r"no provider 'daytonna'.*daytona"):
        async with HarborSettings(provider="daytonna").start(CONTEXT):
            pass
