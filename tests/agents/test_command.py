import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from atoll.agents.command import CommandSettings
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.records import Task
from atoll.envs.answer import AnswerSettings
from atoll.envs.shell import ShellSettings
from atoll.envs.terminal import BASH
from tests.support.outside import ROOT, Trial
from tests.support.sandboxes import Sleeper, usable

TASK = Task("t", "Make b; $(not run).", {"check": "test -f b # secret", "answer": "secret"})
VIRTUAL = ShellSettings(sandbox="virtual", system="")
# A whole agent with nothing but bash.
ASK = r"""
body='{"model": "m", "messages": [{"role": "user", "content": "hi"}]}'; address=${ANTHROPIC_BASE_URL#http://}
exec 5<>/dev/tcp/${address/://}
printf 'POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nConnection: close\r\nAuthorization: Bearer %s\r\n' \
  $OPENAI_API_KEY >&5
printf 'Content-Length: %s\r\n\r\n%s' ${#body} "$body" >&5
grep -q 'the reply' <&5 && grep -q 'Make b' $ATOLL_TASK && [ -z "$ATOLL_TEST_SECRET" ] && touch b
"""


def shell(script, **keys):
    return CommandSettings(command=["sh", "-c", script], **keys)


@pytest.mark.slow
async def test_the_example_solves_a_task(tmp_path):
    trial = Trial(tmp_path, ["touch b; echo made", "exit"])
    agent = CommandSettings(command=["python", "agent.py"], folder=ROOT / "examples/outside")
    assert await trial.run(agent, VIRTUAL, TASK) == 1
    assert [turn.text for turn in trial.episode.turns] == ["touch b; echo made", "exit"]
    assert "user\nmade\n" in trial.prompt(1)


async def test_what_the_program_is_given_and_what_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the user's own")
    monkeypatch.setenv("ATOLL_SECRET", "the run's own")
    monkeypatch.setenv("MINE", "kept")
    sleeper = Sleeper()
    agent = shell(f"env >env; cp $ATOLL_TASK task; {sleeper} & cat", folder=tmp_path)
    assert await Trial(tmp_path, []).run(agent, VIRTUAL, TASK) == 0
    env = dict(line.partition("=")[::2] for line in (tmp_path / "env").read_text().splitlines())
    assert env["OPENAI_BASE_URL"] == env["ANTHROPIC_BASE_URL"] + "/v1"
    assert env["OPENAI_API_KEY"] == env["ANTHROPIC_API_KEY"] != ""
    assert (
        env["MINE"] == "kept"
        and not {"ANTHROPIC_AUTH_TOKEN", "ATOLL_SECRET"} & {*env}
        and "127.0.0.1" in env["NO_PROXY"]
    )
    messages = [{"role": "user", "content": TASK.prompt}]
    given = {"prompt": TASK.prompt, "messages": messages, "tools": [BASH], "fields": {}}
    limits = {"context": 16_000, "max_tokens": 400, "max_turns": 8}
    assert json.loads((tmp_path / "task").read_text()) == given | {"limits": limits}
    assert not Path(env["ATOLL_TASK"]).exists()
    await sleeper.until(0)


@pytest.mark.parametrize(
    ("script", "message"),
    [("seq 300000; echo why >&2; exit 3", r"(?s)status 3:.*300000\nwhy$"), ("kill -9 $$", "killed by signal 9")],
)
async def test_a_crash_is_a_failure_with_its_last_words(tmp_path, script, message):
    with pytest.raises(EpisodeFailure, match=message) as failure:
        await Trial(tmp_path, []).run(shell(script), AnswerSettings(), TASK)
    assert failure.value.kind == "agent" and len(failure.value.detail) < 2000


@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_cancelling_ends_the_whole_group(tmp_path, inside):
    sleeper = Sleeper()
    agent = shell(f"trap '' TERM; {sleeper} & {sleeper}", in_sandbox=inside)
    env = ShellSettings(sandbox=usable("bubblewrap")) if inside else VIRTUAL
    episode = asyncio.create_task(Trial(tmp_path, []).run(agent, env, TASK))
    await sleeper.until(2)
    episode.cancel()
    with pytest.raises(asyncio.CancelledError):
        await episode
    await sleeper.until(0)


@pytest.mark.slow
async def test_killing_the_run_ends_the_group_and_removes_the_task_file(tmp_path):
    sleeper = Sleeper()
    script = f"""
import asyncio, pathlib
from tests.agents.test_command import *
agent = shell("echo $ATOLL_TASK >path; {sleeper} & {sleeper}", folder={str(tmp_path)!r})
asyncio.run(Trial(pathlib.Path(agent.folder), []).run(agent, VIRTUAL, TASK))
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as run:
        try:
            await sleeper.until(2)
        finally:
            run.kill()
    await sleeper.until(0)
    assert not Path((tmp_path / "path").read_text().strip()).exists()


@pytest.mark.slow
async def test_inside_the_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_TEST_SECRET", "hidden")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/agent.sh").write_text(ASK)
    agent = CommandSettings(command=["bash", "/agent/agent.sh"], in_sandbox=True, folder=tmp_path / "mine")
    env = ShellSettings(sandbox=usable("bubblewrap"))
    assert await Trial(tmp_path, ["the reply"]).run(agent, env, TASK) == 1
    with pytest.raises(EpisodeFailure, match=r"(?s)status 127.*nonesuch"):
        await Trial(tmp_path, []).run(CommandSettings(command=["nonesuch"], in_sandbox=True), env, TASK)


def test_the_recipes_folder_is_the_default_only_on_the_host(tmp_path):
    for inside, folder in ((False, str(tmp_path)), (True, None)):
        agent = CommandSettings.model_validate({"command": ["a"], "in_sandbox": inside}, context={"base": tmp_path})
        assert (agent.folder, agent.needs().processes, agent.needs().mounts) == (folder, inside, {})
        assert CommandSettings.model_validate(agent.model_dump(exclude_none=True)) == agent


def test_bad_settings(tmp_path):
    for command in ([], "python agent.py", ["a\0"]):
        with pytest.raises(ValidationError):
            CommandSettings(command=command)
    for keys, message in (
        ({"command": ["nonesuch"]}, "'nonesuch' is not a program"),
        ({"command": [sys.executable, "agent.py"], "folder": tmp_path}, r"there is no agent\.py"),
        ({"command": ["sh"], "folder": tmp_path / "x"}, "not a folder"),
    ):
        with pytest.raises(UserError, match=message):
            CommandSettings(**keys).build()
