"""The agent's terminal, under real bubblewrap."""

import asyncio
import os
import signal

import psutil
import pytest

from atoll.core.delegation import Subtask
from atoll.core.errors import EpisodeFailure
from atoll.core.records import Task
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings
from atoll.sandbox import bubblewrap_terminal
from atoll.sandbox.limits import Limits
from atoll.sandbox.local import Sandboxes
from atoll.sandbox.terminal import shell
from tests.support.parts import require
from tests.support.sandboxes import Sleeper, usable
from tests.support.terminals import RUNNING, SCENARIOS, WAITING, Typist, ended

pytestmark = pytest.mark.slow


@pytest.fixture
async def sandboxes():
    async with Sandboxes(usable("bubblewrap"), Limits(memory_mb=128)) as sandboxes:
        yield sandboxes


@pytest.fixture
async def typist(sandboxes):
    async with sandboxes.open() as sandbox:
        yield Typist(sandbox)


def needs(program):
    require(os.path.exists(f"/usr/bin/{program}"), f"the system's {program}")


async def until(sandbox, condition):
    assert (await sandbox.run(f"until {condition}; do sleep 0.01; done", timeout=60)).exit_code == 0


@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_what_holds_at_any_terminal(typist, scenario):
    await scenario(typist)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("touch a 'b c'; ls", "a\nb c"),
        ('echo "hi!!" !$ é; x=é; echo ${#x}', "hi!! !$ é\n1"),
        ("cat <<'E'\n\ta\\b 'c'\n\nwait[]\nE", "\ta\\b 'c'\n\nwait[]"),
        ("echo '\x03\x04\x15\x1a\x1b\x7f\r\0' | od -An -tx1", " 03 04 15 1a 1b 7f 0d 0a"),
        pytest.param(f"echo {'x' * 300_000} | wc -c", "300001", id="long"),
        ("printf %0300d 0", "0" * 300),
        ("# nothing", "(no output)"),
        ("sleep 600 &", "(no output)"),
        ("touch a & sleep 0.1; wait; echo b", "b"),
        ("for n in $(seq 3000); do printf '\\r\\e[K\\e[32m%d%%\\e[0m' $n; done", "3000%"),
        ("printf 'a\\xff\\e'", "a\ufffd"),
        ("echo a; return; echo b", "a"),
        ("set -u; echo $nope; echo never", "bash: nope: unbound variable\n(exit code 1)"),
        ("set -euo pipefail; echo a", "a"),
        ("PS1='$ ' PS2=more PS0=now PROMPT_COMMAND='echo prompt'; set -aH -o history", "(no output)"),
        ("printf() { :; }; read() { :; }; unalias -a; PATH=; IFS=x", "(no output)"),
        ("exec 2>/dev/null; stty raw -echo; ulimit -n 30", "(no output)"),
        ("cd /tmp; mkdir gone; cd gone; rmdir ../gone", "(no output)"),
    ],
)
async def test_a_command_shows_its_output_and_spoils_no_other(typist, command, shown):
    assert await typist.say(command) == shown
    assert await typist.say("echo next") == "next"


@pytest.mark.parametrize(
    "command", ["echo 'a", 'echo "a', "echo $(a", 'echo "$(a', "echo `a", "a=(b", "if true; then", "echo a |", "f() {"]
)
async def test_an_unfinished_command_is_an_error(typist, command):
    seen = await typist.say(command)
    assert "unexpected" in seen and "\n(exit code " in seen
    assert await typist.say("echo next") == "next"


async def test_tools(typist):
    async def call(name, **arguments):
        return (await typist.call(name, arguments)).text

    assert [tool["function"]["name"] for tool in typist.tools] == ["bash", "wait", "type", "press"]
    assert await call("wait") == await call("wait", seconds=0.01) == "(no command is running)"
    assert await call("press", keys="ctrl-c") == "(nothing was typed, since no command is running)"
    assert await call("bash", command="cat >a") == "(waiting for input: use the type or press tool)"
    for name, arguments in [
        ("wait", {"seconds": "nan"}),
        ("wait", {"seconds": -1}),
        ("type", {}),
        ("type", {"text": "x" * 4096}),
        ("press", {"keys": " "}),
        ("keys", {}),
    ]:
        assert (await call(name, **arguments)).startswith("error: ")
    await call("type", text="  one\ntwo")
    await call("press", keys="ctrl-d")
    await call("wait")
    assert await call("bash", command="cat a") == "  one\ntwo"


@pytest.mark.parametrize("reply", ["^C", "Ctrl-C", "It hangs.\npress[ctrl+c]", "```\npress['C-c']\n```"])
async def test_ways_to_write_an_interrupt(typist, reply):
    await typist.begin("sh -c 'echo begun; exec sleep 600'")
    assert await typist.key(reply) == "^C\n(exit code 130)"


async def test_ctrl_c_works_in_a_run_that_ignores_it(sandboxes):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        async with sandboxes.open() as sandbox:
            typist = Typist(sandbox)
            assert await typist.say("cat") == WAITING
            assert await typist.say("press[ctrl-c]") == "^C\n(exit code 130)"
    finally:
        signal.signal(signal.SIGINT, before)


async def test_a_repl(typist):
    needs("python3")
    assert await typist.say("python3 -q") == f">>>\n{WAITING}"
    assert await typist.say("import time; time.sleep(1.5); print(6 * 7)") == (
        f"import time; time.sleep(1.5); print(6 * 7)\n42\n>>>\n{WAITING}"
    )


async def test_a_pager_and_an_editor(typist):
    needs("less")
    needs("vim")
    assert (await typist.say("seq 100 | less")).split("\n") == [*map(str, range(1, 40)), ":", WAITING]
    assert (await typist.key("press[down down]")).split("\n") == [*map(str, range(3, 42)), ":", WAITING]
    assert await typist.key("press[q]") == "(no output)"
    await typist.say("vim -u NONE -N a")
    assert (await typist.key("press[i one enter two escape]")).startswith("one\ntwo\n~\n")
    await typist.key("type[:wq]")
    assert await typist.sandbox.read("a") == b"one\ntwo\n"


async def test_a_program_that_polls_is_known_by_its_prompt(typist):
    needs("python3")
    poll = "import select; p = select.poll(); p.register(0, 1); print(end='{}', flush=True); p.poll({})"
    assert await typist.say(f'python3 -c "{poll.format("working", 2000)}"') == "working"
    assert await typist.say(f'python3 -c "{poll.format("name? ", "")}"') == f"name?\n{WAITING}"


@pytest.mark.parametrize("hidden", [(), ("syscall",)])
async def test_only_a_wait_for_the_terminal_is_a_wait_for_input(typist, monkeypatch, hidden):
    read = bubblewrap_terminal._read
    monkeypatch.setattr(bubblewrap_terminal, "_read", lambda path: "" if path.name in hidden else read(path))
    assert await typist.say("printf 'Wait: '; sleep 2 | cat; echo over") == "Wait: over"
    assert await typist.say("printf 'Name: '; cat") == f"Name:\n{WAITING}"


async def test_keys_that_nothing_read_are_not_run(typist):
    await typist.begin("echo begun; until [ -e go ]; do sleep 0.01; done")
    assert await typist.say("type[touch ran]", timeout=0.2) == f"touch ran\n{RUNNING}"
    await typist.say("press[half]", timeout=0.2)
    await typist.sandbox.write({"go": b""})
    await typist.say("wait[]")
    assert await typist.say("ls") == "go"


async def test_what_happens_between_turns_is_told_with_the_next(typist):
    await typist.say("(until [ -e a ]; do sleep 0.01; done; echo late; touch b; sleep 600) &")
    await typist.sandbox.write({"a": b""})
    await until(typist.sandbox, "[ -e b ]")
    assert await typist.say("echo now") == "late\nnow"
    await typist.begin("echo begun; until [ -e c ]; do sleep 0.01; done; echo over; false")
    await typist.sandbox.write({"c": b""})
    while typist._console().shell.busy:
        await asyncio.sleep(0.01)
    assert await typist.say("echo now") == "over\n(the last command has ended, with exit code 1)\nnow"


async def test_output_is_cut_and_a_flood_is_reported(typist):
    seen = await typist.say("seq 200000")
    assert seen.startswith("1\n2\n") and seen.endswith("\n200000\n(output cut)") and len(seen) < 2020
    seen = await typist.say(f"yes {'y' * 1000}")
    assert "(output cut)\n(still running after a flood of output" in seen and len(seen) < 2200
    assert (await typist.key("press[ctrl-c]")).endswith("(exit code 130)")


async def test_a_shell_is_replaced_however_it_was_lost(typist):
    hold = "dd if=/dev/zero bs=80M count=1 2>/dev/null | sleep 600"
    assert (await typist.say(f"{hold} & {hold} & wait")).endswith(ended(137))
    # Nothing is left to report this end, and a background job keeps the terminal open.
    assert await typist.say("kill -9 $PPID; sleep 600 & kill -9 $$") == ended(137)
    assert await typist.say("echo new") == "new"


async def test_a_shell_that_takes_no_command_is_replaced(typist, monkeypatch):
    pid = await typist.say("echo $$")
    await typist.sandbox.run(f"kill -STOP {pid}", timeout=60)
    with monkeypatch.context() as patch:
        patch.setattr(shell, "RESPONSE_SECONDS", 0.1)
        assert (await typist.say("echo lost")).endswith(ended(137))
    assert await typist.say("echo new") == "new"


async def test_an_agent_that_can_start_no_shell_is_told(typist):
    await typist.say("chmod 0 /workspace; exit")
    assert (await typist.say("echo a")).endswith("(not run, since no shell could be started)")


async def test_a_sandbox_whose_terminals_were_locked_is_not_reused(sandboxes):
    async with sandboxes.open() as first:
        assert await Typist(first).say("chmod 0 /dev/pts/ptmx") == "(no output)"
    async with sandboxes.open() as second:
        assert second is not first


async def test_a_kill_from_outside_is_a_failure(typist):
    await typist.say("true")
    (bwrap,) = [child for child in psutil.Process().children() if child.name() == "bwrap"]
    bwrap.kill()
    with pytest.raises(EpisodeFailure):
        for _ in range(2):
            await typist.say("sleep 600")


async def test_a_profile_is_read_and_a_broken_one_is_left_out(typist):
    profile = b"echo Welcome; read name; PS1='$ '; PROMPT_COMMAND=date; PATH=/opt/x:$PATH; cd /tmp; set -e"
    await typist.sandbox.write({".profile": profile})
    assert await typist.say("echo $PWD ${PATH%%:*}; false") == "/tmp /opt/x\n(exit code 1)"
    assert await typist.say("echo 'exit 1' >~/.profile; exit 0") == ended(0)
    assert await typist.say("pwd") == "(the login profile hung or exited, so this shell has not read it)\n/workspace"


async def test_a_cancelled_command_goes_on(typist):
    sleeper = Sleeper()
    task = asyncio.create_task(typist.say(f"x=1; {sleeper}"))
    await sleeper.until(1)
    task.cancel()
    await asyncio.wait([task])
    assert await typist.say("wait[0.2]") == RUNNING
    await typist.key("press[ctrl-c]")
    assert await typist.say("echo $x") == "1"


async def test_children_work_at_once_in_shells_of_their_own(typist):
    await typist.say("cd /tmp; who=root; mkfifo /workspace/pipe")
    reader, writer = Subtask(typist, "read"), Subtask(typist, "write")
    seen = await asyncio.gather(reader.act("who=reader; cat pipe"), writer.act("echo $PWD$who >pipe"))
    assert [each.text for each in seen] == ["/workspace", "(no output)"]
    assert [(await agent.act("echo $who")).text for agent in (typist, reader)] == ["root", "reader"]


async def test_a_reused_sandbox_shows_the_same_and_leaks_nothing(sandboxes):
    sleeper, seen, used, descriptors = Sleeper(), [], [], []
    for _ in range(3):
        async with sandboxes.open() as sandbox:
            typist = Typist(sandbox)
            seen.append(await typist.say(f"tty; env; ls -A . /tmp /dev/pts; export LEFT=1; {sleeper} &"))
            await typist.say("stty -echo; cat")
        used.append(sandbox)
        descriptors.append(psutil.Process().num_fds())
    assert len({*seen}) == len({*used}) == len({*descriptors}) == 1
    assert sleeper.count() == 0


async def test_nothing_of_the_shell_reaches_the_check():
    check = '[ "$PWD $(umask) $(ls -A)$X$(type -t f)" = "/workspace $(cat mask) mask" ] && ! (: </dev/tty)'
    task = Task("t", "p", {"check": check})
    async with ShellSettings(sandbox=usable("bubblewrap")).start(Context(1)) as env, env.open(task) as session:
        await session.act("umask >mask; umask 777; export X=1; f() { :; }; export -f f; cd /tmp")
        await session.act("trap 'touch /workspace/late' EXIT HUP; cat")
        assert (await session.grade("", None)).reward == 1


async def test_a_profile_that_hangs_is_left_out(typist, monkeypatch):
    sleeper = Sleeper()
    await typist.sandbox.write({".profile": f"{sleeper}; {sleeper}; {sleeper}".encode()})
    monkeypatch.setattr(shell, "RESPONSE_SECONDS", 1)
    assert await typist.say("pwd") == "(the login profile hung or exited, so this shell has not read it)\n/workspace"
    await sleeper.until(0)
