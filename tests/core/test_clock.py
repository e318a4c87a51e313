"""No time limit counts the wait for a core, and each still ends work that is too long."""

import asyncio
import time

import pytest

from atoll.core.clock import limit_by, time_limit
from atoll.core.load import CORES, CoreShare, Load
from atoll.core.records import Task
from atoll.envs.answer import AnswerSettings
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings
from atoll.sandbox.local import Sandboxes
from tests.support.load import burn, busy_machine
from tests.support.sandboxes import KINDS, usable


@pytest.mark.parametrize(
    ("cpu", "runnable", "cores", "share"),
    [(0, 0, 2, 1), (1, 1, 2, 1), (0.25, 1, 2, 0.25), (2, 8, 2, 1), (1, 4, 4, 0.25), (-3, 1, 2, 0)],
)
def test_the_share_is_the_speed_beside_an_idle_machine(cpu, runnable, cores, share):
    assert Load(5 + cpu, runnable, time=1).share_since(Load(5, 0, time=0), cores) == share


async def test_a_slow_start_or_end_of_a_command_is_not_counted_as_sleep():
    """The command has not started at the first reading, gets a tenth of a core, ends, and is followed by a sleep."""
    readings = iter([Load(0, 0, time=1), Load(0.1, 1, time=2), Load(0.2, 0, time=3), Load(0.2, 0, time=4)])

    async def read():
        return next(readings)

    share = CoreShare(read)
    assert [await share() for _ in range(4)] == pytest.approx([0, 0.1, 0.1, 1])


async def test_a_limit_ends_though_its_work_cannot_be_measured():
    async def broken():
        raise OSError("no such container")

    with pytest.raises(TimeoutError):
        async with limit_by(0.2, broken):
            await asyncio.sleep(60)


@pytest.mark.slow
async def test_a_program_of_the_run_is_not_timed_while_it_waits_for_a_core():
    with busy_machine():
        async with time_limit(1):
            program = await asyncio.create_subprocess_exec("bash", "-c", burn(0.4))
            assert await program.wait() == 0


@pytest.mark.slow
async def test_commands_at_once_get_the_results_that_they_get_alone():
    async def run(command):
        async with sandboxes.open() as sandbox:
            return (await sandbox.run(command, timeout=1)).timed_out

    # The second is made of programs that are too short-lived to be seen.
    quick = [burn(0.4), "for n in {1..150}; do cat /dev/null; done"] * 6 * CORES
    async with Sandboxes(usable("bubblewrap")) as sandboxes:
        late = await asyncio.gather(*map(run, [*quick, burn(3), "sleep 60"]))
    assert late == [False] * len(quick) + [True, True]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_command_that_sleeps_is_ended_and_keeps_its_output(kind):
    async with Sandboxes(usable(kind)).open() as sandbox:
        result = await sandbox.run("echo before; sleep 60; echo after", timeout=0.3)
    assert result.timed_out and result.output == "before\n"


@pytest.mark.slow
async def test_virtual_shells_that_take_turns_are_not_timed_for_it():
    async def run(timeout):
        async with Sandboxes("virtual").open() as sandbox:
            return await sandbox.run("for n in $(seq 100); do seq 9000 | sort | md5sum; done", timeout=timeout)

    started = time.monotonic()
    assert (await run(600)).exit_code == 0
    alone = time.monotonic() - started
    assert not any(each.timed_out for each in await asyncio.gather(*(run(4 * alone) for _ in range(12 * CORES))))


@pytest.mark.slow
@pytest.mark.parametrize("check", [burn(0.3), f"timeout 2.5 bash -c '{burn(0.3)}'"])
async def test_checks_that_compute_pass_at_any_concurrency(check):
    async def grade():
        async with environment.open(Task("t", "Do nothing.", {"check": check})) as session:
            return (await session.grade("", None)).reward

    settings = ShellSettings(sandbox=usable("bubblewrap"), command_timeout=1)
    async with settings.start(Context(64)) as environment:
        assert await asyncio.gather(*(grade() for _ in range(12 * CORES))) == [1] * 12 * CORES


@pytest.mark.slow
async def test_graders_that_share_pythons_lock_are_not_timed_for_it(tmp_path):
    code = "import time\ndef score(task, reply):\n    while time.thread_time() < 0.4: pass\n    return 1"
    (tmp_path / "grader.py").write_text(code)
    settings = AnswerSettings(grader=f"{tmp_path}/grader.py:score", grader_timeout=1.5)

    async def grade():
        async with environment.open(Task("t", "Say.")) as session:
            return await session.grade("", None)

    async with settings.start(Context(64)) as environment:
        assert await asyncio.gather(*(grade() for _ in range(12))) == [1] * 12
