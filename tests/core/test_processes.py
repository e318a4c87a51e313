import asyncio
import subprocess
import sys

import psutil
import pytest

from atoll.core.processes import Child
from tests.support.sandboxes import Sleeper


async def test_the_end_of_the_output_is_kept_and_no_process_or_file_is_left():
    process = psutil.Process()
    before = set(process.children()), process.num_fds()
    sleeper = Sleeper()
    child = Child(["sh", "-c", f"{sleeper} & seq 100000; echo why >&2; exit 3"], keep_output=True)
    assert await child.wait() == 3  # though its own child still has the pipe
    await child.stop()
    assert child.output_tail(10) == "100000\nwhy"
    with pytest.raises(FileNotFoundError):
        Child(["/no/such/program"], keep_output=True)
    await asyncio.sleep(0.01)
    await sleeper.until(0)
    assert set(process.children()) <= before[0] and process.num_fds() <= before[1]


@pytest.mark.parametrize(("trap", "grace", "status"), [("exit 7", 60, 7), ("", 0.05, -9), ("exit 7", 0, -9)])
async def test_it_is_killed_only_after_its_grace(trap, grace, status):
    sleeper = Sleeper()
    child = Child(["sh", "-c", f"trap '{trap}' TERM; {sleeper} & wait"])
    await sleeper.until(1)
    assert await child.wait(0.01) is None
    await child.stop(grace)
    assert child.status == status
    await sleeper.until(0)


async def test_a_stop_that_is_cancelled_still_kills():
    sleeper = Sleeper()
    child = Child(["sh", "-c", f"trap '' TERM; {sleeper} & wait"])
    await sleeper.until(1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(child.stop(60), 0.05)
    assert child.status == -9
    await sleeper.until(0)


@pytest.mark.parametrize("grace", [0, 1])
async def test_the_guard_ends_the_group_of_a_parent_that_was_killed(tmp_path, grace):
    sleeper = Sleeper()
    script = f"""
from atoll.core.processes import Child, Guard
command = ["sh", "-c", "trap 'touch asked' TERM; (trap '' TERM; {sleeper}) & wait; wait"]
child = Child(command, guard=Guard({grace}, clean_up=["touch", "cleaned"]))
print(flush=True)
child.process.wait()
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        try:
            parent.stdout.readline()
            await sleeper.until(1)
        finally:
            parent.kill()
    await sleeper.until(0)
    assert (tmp_path / "cleaned").exists() and (tmp_path / "asked").exists() == bool(grace)
