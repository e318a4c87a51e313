"""Each check of the soak can fail. The soak itself depends on timing, so it is not a test."""

import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from atoll.store.folder import RunFolder
from benchmarks.soak.audit import audit
from benchmarks.soak.watch import Broken, check_leak, until


@pytest.fixture
def record(project):
    """That of a real run, in lists that a test can spoil."""
    project.train("steps=3")
    run = RunFolder.open(project.out)
    events, episodes = run.log.live(), [replace(e, metadata={"earns": e.reward}) for e in run.episodes()]
    return SimpleNamespace(
        log=SimpleNamespace(live=lambda: events), episodes=lambda: episodes, latest_checkpoint=run.latest_checkpoint
    )


def test_the_audit_finds_each_kind_of_wrong(record):
    events, episodes = record.log.live(), record.episodes()
    step, publish = ([event for event in events if event["type"] == kind][1] for kind in ("step", "publish"))
    assert len(audit(record)) == 6
    for told, spoiled, wrong in [
        ("a step is missing", events, [event for event in events if event is not step]),
        ("there twice", events, [*events, step]),
        ("trained twice", episodes, [*episodes, replace(episodes[0], step=3)]),
        ("lost", episodes, [each for each in episodes if each.group != episodes[0].group]),
        ("lost", episodes, [replace(e, dropped="stale") if e.group == episodes[0].group else e for e in episodes]),
        ("became a reward", episodes, [replace(episodes[0], reward=-1), *episodes[1:]]),
        ("bring back the weights", events, [*events, publish | {"hash": "other"}]),
    ]:
        right, spoiled[:] = spoiled[:], wrong
        with pytest.raises(Broken, match=told):
            audit(record)
        spoiled[:] = right


def test_a_hang_and_a_leak_are_found():
    with pytest.raises(Broken, match="leaks"):
        check_leak((20, 400), (220, 409), 40)
    with pytest.raises(Broken, match="a hang"):
        until("ever", lambda: False, 0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="the soak needs Linux")
@pytest.mark.parametrize(
    ("told", "code"),
    [
        (
            "left running: ['sleep 600']",
            """
            life = Life(lambda: subprocess.Popen(["sleep", "600"], start_new_session=True))
            until("its end", lambda: life.status is not None)
            until("sleep", lambda: any(each.cmdline() == ["sleep", "600"] for each in psutil.Process().children()))
            check_orphans([], 0.1)
            """,
        ),
        (
            "memory: the run grew",
            """
            (memory := Memory()).note("run", psutil.Process())
            held = b"a" * 200_000_000
            memory.note("run", psutil.Process())
            """,
        ),
    ],
    ids=["an orphan", "growth"],
)
def test_the_watch_finds(told, code):
    script = "from benchmarks.soak.watch import *\nimport atexit, subprocess\nadopt_orphans()\natexit.register(end_all)"
    command = [sys.executable, "-c", script + textwrap.dedent(code)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert f"Broken: {told}" in result.stderr
