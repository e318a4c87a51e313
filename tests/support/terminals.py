"""An agent's side of a terminal, and what must hold at a terminal in any sandbox."""

from atoll.envs.terminal import TerminalSession

RUNNING = "(still running after 0.2 s: reply wait[], type[text] or press[ctrl-c])"
WAITING = "(waiting for input: the next command is typed into it; or reply press[ctrl-d] or press[ctrl-c])"


def ended(code):
    return f"(the shell ended with exit code {code}; the next command starts a new one)"


class Typist(TerminalSession):
    """Its own time limit is so long that only an end or a wait for input can bring an answer."""

    def __init__(self, sandbox):
        super().__init__(sandbox, [], command_timeout=300)

    async def say(self, reply, timeout=300):
        self.command_timeout = timeout
        return (await self.act(reply)).text

    async def key(self, reply):
        """The wait after a key is short, so on a busy machine its effect may come later."""
        seen = await self.say(reply)
        while "(still running after" in seen:
            seen = seen.partition("(still running after")[0] + await self.say("wait[]")
        return seen

    async def begin(self, command):
        """Start a command that prints `begun` and goes on running."""
        seen = await self.say(command, timeout=0.2)
        while "begun" not in seen:
            assert seen.endswith(RUNNING)
            seen = await self.say("wait[]", timeout=0.2)
        assert seen.endswith(RUNNING)

    async def grade(self, reply, episode):
        raise NotImplementedError


async def state_lasts(typist):
    assert await typist.say("cd /tmp; x=1; declare -A m=([k]=v); f() { echo $PWD $x ${m[k]}; }") == "(no output)"
    assert await typist.say("f; [ -t 0 ] && [ -t 1 ] && shopt -q login_shell && stty size") == "/tmp 1 v\n40 160"
    assert await typist.say("(exit 7)") == "(exit code 7)"
    assert await typist.say("echo $?") == "7"
    assert await typist.say(f"wc -c <<'E'\n{'é!' * 5000}\t\x03\nE") == "15003"


async def slow_commands_go_on(typist):
    await typist.begin("echo begun; until [ -e /tmp/go ]; do sleep 0.05; done; echo done; (exit 3)")
    assert (await typist.say("echo next")).startswith("(not run, since the last command is still running")
    await typist.sandbox.write({"/tmp/go": b""})
    assert await typist.say("wait[]") == "done\n(exit code 3)"
    await typist.begin("kept=1; echo begun; while :; do :; done; echo never")
    assert await typist.key("press[ctrl-c]") == "^C\n(exit code 130)"
    await typist.begin("sh -c \"trap '' INT; echo begun; exec sleep 600\"")
    assert (await typist.key("press[kill]")).endswith("(exit code 137)")
    assert await typist.say("echo $kept") == "1"


async def programs_take_input(typist):
    assert await typist.say("read -rsp 'Password: ' word; echo; echo got $word") == f"Password:\n{WAITING}"
    assert await typist.key("type[a b]") == "\ngot a b"
    assert await typist.say("tr a-z A-Z") == WAITING
    assert await typist.say("hello") == f"hello\nHELLO\n{WAITING}"
    assert await typist.key("press[ctrl-d]") == "(no output)"
    assert await typist.say("PS1='in> ' bash --norc") == f"in>\n{WAITING}"
    assert await typist.say("echo $((6 * 7))") == f"echo $((6 * 7))\n42\nin>\n{WAITING}"
    assert "\n42\n" in await typist.key("press[ctrl-p enter]")
    assert (await typist.key("type[exit 5]")).endswith("(exit code 5)")


async def ended_shells_are_replaced(typist):
    home = await typist.say("pwd")
    for command, code in [("exit 3", 3), ("set -e; false; echo never", 1), ("exec true", 0), ("kill -9 $$", 137)]:
        await typist.say("cd /; x=1")
        assert await typist.say(command) == ended(code)
        assert await typist.say("echo $PWD$x") == home


SCENARIOS = [state_lasts, slow_commands_go_on, programs_take_input, ended_shells_are_replaced]
