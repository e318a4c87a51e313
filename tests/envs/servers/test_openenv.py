import asyncio
import base64
import json
import subprocess
import sys

import pytest

from atoll.agents.builtin import BuiltinSettings
from atoll.cli.data import pull
from atoll.core.environment import Grade
from atoll.core.errors import Crash, EpisodeFailure, UserError
from atoll.envs.base import Context
from atoll.envs.servers.settings import OpenEnvSettings
from tests.support.outside import Trial, tool_call
from tests.support.servers import KEY, RED, episode, openenv, serving, task, wait_until_gone

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url():
    with serving(openenv()) as url:
        yield url


def started(**keys):
    return OpenEnvSettings(command=[*openenv(), "{port}", "1"], **keys)


async def test_an_episode_runs_to_its_done_signal(url):
    async with episode(OpenEnvSettings(url=url), reset={"target": 4}) as session:
        assert session.messages == [{"role": "user", "content": "Go.\nReach 4."}]
        assert list(session.tools[0]["function"]["parameters"]["properties"]) == ["add"]
        assert (await session.act(" 1\n")).text == "total 1"
        assert await session.grade("", None) == Grade(0.25, {"feedback": "3 short"})
        assert (await session.call("step", {"add": 3})).done
        assert (await session.call("step", {"add": 3})).done  # and earns nothing more
        assert await session.grade("", None) == Grade(1.0, {"feedback": "there"})


@pytest.mark.parametrize(("reward", "expected"), [("sum", 0.75), ("last", 0.5)])
async def test_bad_calls_are_answered_and_graded(url, tmp_path, reward, expected):
    calls = [tool_call("step", add="many"), tool_call("reset"), tool_call("step", add=1), tool_call("step", add=2)]
    trial, settings = Trial(tmp_path, [*calls, "Done."]), OpenEnvSettings(url=url, reward=reward)
    assert await trial.run(BuiltinSettings(tools=True), settings, task(reset={"target": 4})) == expected
    assert "error: add: Input should be a valid integer" in trial.prompt(4) and "private" not in trial.prompt(4)


async def test_an_action_that_makes_the_server_hang_up_is_still_graded(url):
    async with episode(OpenEnvSettings(url=url)) as session:
        assert (await session.act("13")).text.startswith("error")
        assert (await session.grade("", None)).reward == 0


async def test_tools_a_hidden_verifier_and_a_screenshot(url):
    settings = OpenEnvSettings(url=f"{url}/tools", verifier="score")
    async with episode(settings, reset={"screen": RED.png.hex()}, verify={"wanted": ["a", "b"]}) as session:
        assert [tool["function"]["name"] for tool in session.tools] == ["write", "look"]
        assert "no tool named 'score'" in (await session.call("score", {"wanted": ["a"]})).text
        assert (await session.call("write", {})).text.startswith("error")
        assert (await session.call("write", {"word": "a"})).text == "wrote a"
        seen = await session.call("look", {})
        assert (seen.text, list(seen.images)) == ("the screen", [RED])
        assert await session.act("Done.") is None
        assert await session.grade("", None) == Grade(0.5, {"feedback": "saw ['a']"})


@pytest.mark.parametrize(
    ("reset", "message"),
    [
        ({"fault": "raise"}, "environment: .*EXECUTION_ERROR: broken"),
        ({"fault": "flood"}, "environment: .*over 32 MB"),
        ({"fault": "unrewarded"}, "grader: .*without having given a reward"),
        ({"show": [{"type": "image", "data": "AAAA"}]}, "environment: .*image that cannot be read"),
    ],
)
async def test_the_servers_faults_are_failures(url, reset, message):
    async with episode(OpenEnvSettings(url=url), reset=reset) as session:
        await asyncio.gather(session.act("1"), return_exceptions=True)  # as an agent might ignore it
        with pytest.raises(EpisodeFailure, match=message) as failure:
            await session.grade("", None)
    assert isinstance(failure.value, Crash) == (reset == {"fault": "raise"})


async def test_a_text_only_model_reads_content_blocks(url, tmp_path):
    image = {"type": "image", "data": base64.b64encode(RED.png).decode()}
    trial, row = Trial(tmp_path, ["1", "2"]), task(reset={"show": [{"type": "text", "text": "a page"}, image]})
    assert await trial.run(BuiltinSettings(), OpenEnvSettings(url=url), row) == 1
    assert "[image]\na page" in trial.prompt(1)


async def test_set_up_is_tried_again(url, tmp_path):
    async with episode(OpenEnvSettings(url=url), reset={"flaky": str(tmp_path / "once")}) as session:
        assert (await session.act("3")).done


async def test_a_call_that_was_given_up_ends_before_the_grade(url):
    async with episode(OpenEnvSettings(url=url), reset={"fault": "slow"}) as session:
        call = asyncio.create_task(session.act("3"))
        await asyncio.sleep(0)
        call.cancel()
        assert (await session.grade("", None)).reward == 1


async def test_episodes_wait_for_room(url):
    async def play(target):
        async with environment.open(task(reset={"target": target})) as session:
            await session.act("1")
            return (await session.grade("", None)).reward

    async with OpenEnvSettings(url=f"{url}/small").start(Context(8)) as environment:
        assert await asyncio.gather(*map(play, range(1, 9))) == [1 / n for n in range(1, 9)]
        async with environment.open(task()), environment.open(task()):
            with pytest.raises(EpisodeFailure, match=r"no room|did not set up"):
                async with episode(OpenEnvSettings(url=f"{url}/small", start_timeout=0.5)):
                    pass


async def test_a_server_that_dies_or_hangs_costs_one_episode_and_nothing_is_left(monkeypatch):
    monkeypatch.setenv("PASSED", "passed-value"), monkeypatch.setenv("PRIVATE", "private-value")
    async with started(secrets=["PASSED"]).start(Context(4)) as environment:
        with pytest.raises(EpisodeFailure, match=r"(?s)environment: .*out of luck"):
            async with environment.open(task(reset={"fault": "die"})) as session:
                await session.act("1")
        with pytest.raises(EpisodeFailure, match="timeout: the server did not answer step"):
            async with environment.open(task(reset={"fault": "hang"})) as session:
                session.settings = session.settings.model_copy(update={"call_timeout": 0.2})  # for this call alone
                await session.act("1")
        async with environment.open(
            task(reset={"fault": "spawn"})
        ) as session:  # though the hung one had the only place
            words = (await session.act("1")).text.split()
    assert "PASSED" in words and "PRIVATE" not in words
    wait_until_gone(words[:2])


@pytest.mark.parametrize(
    ("script", "limit", "message"),
    [("echo no such module; exit 3", 120, "(?s)status 3.*no such module"), ("sleep 600", 0.1, "start_timeout")],
)
async def test_a_server_that_does_not_start(tmp_path, script, limit, message):
    (tmp_path / "pids").touch()
    command = ["sh", "-c", f"echo $$ >> pids; {script}", "{port}"]
    settings = OpenEnvSettings(command=command, folder=str(tmp_path), start_timeout=limit)
    assert settings.doctor(Context(1), []) == []  # so a run starts, and its other environments go on
    (check,) = settings.trial([task()])
    assert not check.ok and check.detail.startswith("after 3 tries, the server did not start")
    with pytest.raises(EpisodeFailure, match=message):
        async with episode(settings):
            pass
    wait_until_gone((tmp_path / "pids").read_text().split())


def test_a_killed_run_leaves_no_server():
    code = f"""
import asyncio
from atoll import Task
from atoll.envs.base import Context
from atoll.envs.servers.settings import OpenEnvSettings
async def main():
    async with OpenEnvSettings(command={started().command}).start(Context(1)) as environment:
        async with environment.open(Task("t", "Go.")) as session:
            print(session.server.child.pid, flush=True)
            await asyncio.sleep(600)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as run:
        pid = run.stdout.readline()
        run.kill()
    wait_until_gone([pid])


def test_a_hosted_service_from_its_task_list_to_a_run(url, project, monkeypatch):
    out, hosted = project.folder / "pulled.jsonl", f"{url}/hosted"
    monkeypatch.setenv("SERVICE_KEY", "wrong-key")
    with pytest.raises(UserError, match="HTTP 401"):
        pull(hosted, out=out, key_variable="SERVICE_KEY")
    monkeypatch.setenv("SERVICE_KEY", f"{KEY}\n")
    with pytest.raises(UserError, match="no split 'dev'; the server has train, test"):
        pull(hosted, out=out, split="dev", key_variable="SERVICE_KEY")
    assert not out.exists()
    pull(hosted, out=out, key_variable="SERVICE_KEY")
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert [row["prompt"] for row in rows] == [f"Count to {n}." for n in range(1, 451)]
    pull(hosted, out=project.folder / "test.jsonl", split="test", key_variable="SERVICE_KEY")
    with pytest.raises(UserError, match="a new file"):
        pull(hosted, out=out, key_variable="SERVICE_KEY")

    # Beside it is a server that never starts.
    dead = {"kind": "openenv", "name": "dead", "command": ["false", "{port}"], "eval_tasks": "test.jsonl"}
    live = {"kind": "openenv", "url": hosted, "key_variable": "SERVICE_KEY", "eval_tasks": "test.jsonl"}
    project.values |= {"steps": 1, "eval": {"samples": 1}, "envs": [live | {"name": "live"}, dead]}
    project.tasks([{"reset": row["reset"]} for row in rows[:4]])
    project.train()
    assert {(each.env, each.status) for each in project.episodes()} == {("live", "ok"), ("dead", "failed")}
    assert not any(
        KEY.encode() in data for data in [*project.snapshot().values(), (out.parent / "test.jsonl").read_bytes()]
    )


async def test_the_key_is_never_shown(url, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", KEY)
    settings = OpenEnvSettings(url=f"{url}/hosted", key_variable="SERVICE_KEY")
    async with episode(settings, reset={"show": f"it is {KEY}"}) as session:
        assert (await session.act("1")).text == "it is $SERVICE_KEY"
    with pytest.raises(EpisodeFailure, match=r"broken, with \$SERVICE_KEY"):
        async with episode(settings, reset={"fault": "raise"}) as session:
            await session.act("1")
