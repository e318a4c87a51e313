import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.delegation import Subtask
from atoll.envs.fences import fences
from atoll.envs.terminal import BASH, TerminalSession
from atoll.sandbox.limits import Limits
from atoll.sandbox.local import Sandboxes


class Terminal(TerminalSession):
    async def grade(self, reply, episode):
        raise NotImplementedError


@pytest.fixture
async def session():
    async with Sandboxes("virtual", Limits(output=20)).open() as sandbox:
        yield Terminal(sandbox, [], command_timeout=30)


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        (" echo a\n", "a"),
        ("echo `echo a`", "a"),
        ("Run this:\n```bash\necho a\n```\nThen:\n```\necho b\n```\nDone.", "a\nb"),
        ("```SH\r\necho a\r\n```", "a"),
        ("```shell\necho a", "a"),
        ("```bash\necho a\n``", "a"),
        ("```bash\necho a```", "a"),
        ("```echo a```", "a"),
        ("```bash echo a```", "a"),
        ("```echo a", "a"),
        ("Like so: ```bash\necho a\n```", "a"),
        ("I will look. ```bash\necho a\n```", "a"),
        ("1. Do\n   ```bash\n   cat <<E\n   a\n   E\n   ```", "a"),
        ("````bash\ncat <<'E'\n```\nE\n````", "```"),
        ("echo '```'", "```"),
        ("```console\n$ echo a\nimagined\n```", "a"),
        ("```python\nprint(1)\n```\n```sh\necho a\n```", "a"),
        ("```python\nprint(1)\n```", "error: the reply holds no shell command"),
        ("true", "(no output)"),
        ("echo a; exit 2", "a\n(exit code 2)"),
        ("seq 100", "1\n2\n3\n4\n5\n\n...\n98\n99\n100\n(output cut)"),
        ("", None),
        (" \n", None),
        ("exit\n", None),
        ("```bash\nexit\n```", None),
    ],
)
async def test_replies(session, reply, shown):
    observation = await session.act(reply)
    assert (observation and observation.text) == shown


async def test_time_limit_is_named(session):
    await session.act("x=1")
    session.command_timeout = 0.05
    stopped = "(stopped after 0.05 s)\n(the shell ended too; the next command starts a new one)"
    assert (await session.act("sleep 9")).text == stopped
    session.command_timeout = 30
    assert (await session.act("echo x$x")).text == "x"


async def test_the_virtual_shell_keeps_its_state_for_each_agent(session):
    await session.act("cd /tmp; x=1; f() { echo $PWD $x; }")
    assert (await Subtask(session, "help").act("echo $PWD $x; x=2")).text == "/workspace"
    assert (await session.act("f")).text == "/tmp 1"
    assert (await session.sandbox.run("echo $PWD $x", timeout=30)).output == "/workspace\n"


async def test_a_virtual_shell_that_has_reached_its_limits_is_replaced(session):
    seen = [(await session.act("echo a")).text for _ in range(1002)]
    assert seen[-2].endswith("the next command starts a new one)") and seen[-1] == "a"


async def test_the_virtual_shell_outlives_its_folder(session):
    await session.act("rm -rf /workspace")
    await session.act("echo a >/workspace/a")
    assert await session.sandbox.read("a") == b"a\n"


async def test_a_sandbox_without_a_terminal_gives_each_command_a_new_shell(session):
    class Own:
        run = session.sandbox.run

    plain = Terminal(Own(), [], command_timeout=30)
    await plain.act("x=1")
    assert (await plain.act("echo x$x")).text == "x"
    assert plain.tools == (BASH,)
    assert (await plain.call("wait", {})).text == "error: there is no tool named 'wait'; the only tool is 'bash'"


async def test_after_a_tool_call_prose_is_the_answer(session):
    assert (await session.call("bash", {"command": "echo a"})).text == "a"
    assert await session.act("echo I am done") is None
    assert (await session.act("```sh\necho b\n```")).text == "b"


@pytest.mark.parametrize(("name", "arguments"), [("sh", {"command": "ls"}), ("bash", {}), ("bash", {"command": [1]})])
async def test_a_bad_call_is_answered(session, name, arguments):
    assert (await session.call(name, arguments)).text.startswith("error: ")


@given(st.text("ab $:'\n").map(lambda code: code.strip("\n")), st.text("ab .\n"), st.booleans())
def test_fenced_code_comes_back_as_written(code, prose, closed):
    assert fences(f"{prose}\n```bash\n{code}" + f"\n```\n{prose}" * closed) == [("bash", code)]
