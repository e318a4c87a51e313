"""One contract for both local sandboxes, and the choice between them."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.sandbox import Needs, Result
from atoll.sandbox import local
from atoll.sandbox.limits import Capture, Limits
from atoll.sandbox.local import Sandboxes, choose
from tests.support.sandboxes import KINDS, usable


@pytest.fixture(params=KINDS)
async def sandbox(request):
    async with Sandboxes(usable(request.param), Limits(memory_mb=64, output=200)).open() as sandbox:
        yield sandbox


async def run(sandbox, command, timeout=60):
    return await sandbox.run(command, timeout=timeout)


@pytest.mark.parametrize(
    ("command", "code", "output"),
    [
        ("pwd; echo ~; whoami; ls -A . /tmp | wc -w", 0, "/workspace\n/workspace\nagent\n2\n"),
        ("echo a; echo b >&2; echo c; exit 3", 3, "a\nb\nc\n"),
        ("set -e; false; echo no", 1, ""),
        ("cat; echo 'é \"$x\"'", 0, 'é "$x"\n'),
        ("cat <<E | sort | awk '{print $2}'\nb 2\na 1\nE", 0, "1\n2\n"),
        ("echo a\0b \ud800 # unclosed '", 0, "ab ?\n"),
        ("", 0, ""),
    ],
    ids=range(7),
)
async def test_commands(sandbox, command, code, output):
    assert await run(sandbox, command) == Result(code, output)


@pytest.mark.parametrize("command", ["echo 'a", "if", "nonesuch", "--help", ") ; (", "$(" * 500])
async def test_a_bad_command_is_a_result(sandbox, command):
    result = await run(sandbox, command)
    assert result.exit_code and result.output
    assert (await run(sandbox, "echo on")).output == "on\n"


async def test_only_files_last(sandbox):
    await run(sandbox, "echo 1 >a; echo 2 >/tmp/b; export X=1; cat() { :; }; set -e; cd /tmp; echo : >/usr/bin/cat")
    assert (await run(sandbox, "false; cat a /tmp/b; echo $X.")).output == "1\n2\n.\n"


async def test_files_round_trip(sandbox):
    files = {"a b/é'$(x)/-n": bytes(range(256)) * 300, "/tmp/e": b"", "c": rb"\0101 \c %s \\" + b"\0001"}
    await sandbox.write(files)
    assert {path: await sandbox.read(path) for path in files} == files
    for path in ("missing", "a b"):
        with pytest.raises(FileNotFoundError):
            await sandbox.read(path)
    for path in ("/etc/x", "../x", "c/d", "a b"):
        with pytest.raises(OSError):
            await sandbox.write({path: b"x"})


@pytest.mark.parametrize("kind", KINDS)
async def test_the_host_is_not_there(monkeypatch, tmp_path, kind):
    monkeypatch.setenv("ATOLL_TEST_SECRET", "hidden")
    (tmp_path / "secret").write_text("hidden")
    async with Sandboxes(usable(kind)).open() as sandbox:
        result = await sandbox.run(f"env; cat {tmp_path}/secret {__file__}", timeout=60, env={"GIVEN": "a 'b"})
    assert "hidden" not in result.output and "GIVEN=a 'b" in result.output
    assert result.output.count("No such file") == 2


async def test_time_limit_keeps_output_and_files(sandbox):
    await run(sandbox, "echo kept >f")
    result = await run(sandbox, "echo early; sleep 1000", timeout=0.5)
    assert (result.timed_out, result.exit_code, result.output) == (True, 137, "early\n")
    assert await sandbox.read("f") == b"kept\n"


async def test_a_cancelled_command_leaves_a_sandbox_that_can_be_graded(sandbox):
    task = asyncio.create_task(run(sandbox, "echo kept >f; sleep 1000", timeout=1000))
    await asyncio.sleep(0.3)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await run(sandbox, "echo on") == Result(0, "on\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "while true; do :; done",
        "yes",
        "x=a; while true; do x=$x$x; done",
        "f() { f; }; f",
        "awk 'BEGIN { s = \"a\"; while (1) s = s s }'",
        "seq 100000 >a; while cat a a >b; do mv b a; done; exit 1",
    ],
)
async def test_runaway_commands_are_ended(sandbox, command):
    result = await run(sandbox, command, timeout=1)
    assert result.exit_code and len(result.output) < 220
    assert (await run(sandbox, "echo on")).output == "on\n"


async def test_long_output_keeps_both_ends(sandbox):
    result = await run(sandbox, "seq 5000")
    assert result.truncated and result.exit_code == 0
    assert result.output.startswith("1\n2\n") and result.output.endswith("4999\n5000\n") and len(result.output) == 205


@pytest.mark.parametrize("command", ["kill -9 -1", "kill -9 $$", "kill -STOP 0", "rm -rf /workspace /tmp", "exec >&-"])
async def test_the_sandbox_outlives_what_the_policy_does(sandbox, command):
    await run(sandbox, command, timeout=1)
    assert await run(sandbox, "echo on >f; cat f") == Result(0, "on\n")


async def test_commands_at_once_keep_their_own_output(sandbox):
    results = await asyncio.gather(*(run(sandbox, f"echo {number}") for number in range(10)))
    assert [result.output for result in results] == [f"{number}\n" for number in range(10)]


async def test_closing_twice_is_safe_and_final(sandbox):
    await sandbox.close()
    await sandbox.close()
    with pytest.raises(EpisodeFailure, match="closed"):
        await run(sandbox, "true")


async def test_the_virtual_sandbox_refuses_processes():
    async with Sandboxes("virtual").open() as sandbox:
        for call in (sandbox.spawn("true"), sandbox.relay(1)):
            with pytest.raises(EpisodeFailure, match="virtual"):
                await call


def test_choice(monkeypatch):
    monkeypatch.setattr(local, "bubblewrap_problem", lambda: None)
    assert choose("auto", Needs())[0] == "bubblewrap"
    with pytest.raises(UserError, match="inside the sandbox"):
        choose("virtual", Needs(processes=True))
    monkeypatch.setattr(local, "bubblewrap_problem", lambda: "it is missing")
    kind, why = choose("auto", Needs())
    assert kind == "virtual" and "it is missing" in why
    for wanted, needs in (("bubblewrap", Needs()), ("auto", Needs(processes=True))):
        with pytest.raises(UserError, match="it is missing"):
            choose(wanted, needs)


@given(st.lists(st.text("abc\n", max_size=40)), st.integers(2, 50))
def test_cutting_does_not_depend_on_the_chunks(chunks, limit):
    capture, whole = Capture(limit), "".join(chunks)
    for chunk in chunks:
        capture.add(chunk.encode())
    cut = f"{whole[: limit // 2]}\n...\n{whole[limit // 2 - limit :]}"
    assert capture.result(0) == (Result(0, cut, truncated=True) if len(whole) > limit else Result(0, whole))
