"""What public Harbor tasks use, in real containers: steps, MCP servers, variables, and images that cannot be pulled."""

import sys
from pathlib import Path

import pytest

import atoll
from atoll.agents.claude_code import ClaudeCodeSettings
from atoll.agents.codex import CodexSettings
from atoll.core.errors import EpisodeFailure
from atoll.core.sandbox import Needs
from atoll.envs.base import Context
from atoll.envs.harbor import HarborSettings
from atoll.store.folder import RunFolder
from tests.support import containers as support
from tests.support.containers import BASE, REGISTRY, write_task
from tests.support.harbor import EPISODE, PAY_IF_OK, REWARD, grades, opened, play, rewards
from tests.support.outside import Trial, tool_call, use_program

either, podman, dockerd = support.either, support.podman, support.dockerd
pytestmark = pytest.mark.slow


def two_steps(folder, second=(), **tables):
    files = {
        "steps/one/instruction.md": "Make done.",
        "steps/two/instruction.md": "Copy given to answer.",
        "steps/two/workdir/given": "42",
        "steps/two/tests/test.sh": f"#!/bin/bash\ncmp /app/given /app/answer; {PAY_IF_OK}",
        "steps/two/solution/solve.sh": "#!/bin/bash\ncp /app/given /tmp/answer",
    }
    steps = [{"name": "one", "agent": {"timeout_sec": 77}}, {"name": "two", **dict(second)}]
    return write_task(folder, files=files, steps=steps, **tables)


async def test_each_step_has_its_own_conversation_user_and_tests(dockerd, tmp_path):
    async with opened(two_steps(tmp_path, {"agent": {"user": "nobody"}})) as episode, episode() as session:
        assert (session.messages[-1]["content"], session.timeout) == ("Make done.", 77)
        assert (await session.call("bash", {"command": "ls; touch done; chmod 777 .; X=1"})).text == "(no output)"
        assert await session.next_step()
        assert (session.messages[-1]["content"], session.timeout) == ("Copy given to answer.", None)
        seen = await session.call("bash", {"command": "echo $(whoami) $X /tests/* /logs/verifier/*; cp given answer"})
        assert seen.text == "nobody /tests/* /logs/verifier/*"
        assert not await session.next_step()
        grade = await session.grade("", EPISODE)
    assert (grade.reward, grade.info["steps"]) == (1, {"one": {"reward": 1}, "two": {"reward": 1}})


async def test_stopping_early_or_breaking_the_next_step_keeps_no_better_score(dockerd, tmp_path):
    two_steps(tmp_path, {"healthcheck": {"command": "[ ! -e /app/broken ]", "retries": 1}})
    found = await grades(tmp_path, {"stops": "touch done", "breaks": "touch done broken"})
    assert rewards(found) == {"stops": 0.5, "breaks": 0.5} and "healthcheck" in found["breaks"].info["broke_setup"]
    two_steps(tmp_path, multi_step_reward_strategy="final")
    assert rewards(await grades(tmp_path, {"stops": "touch done"})) == {"stops": 0}


def test_a_run_plays_every_step_and_goes_on_past_a_broken_task(dockerd, tmp_path, models):
    two_steps(tmp_path / "set/a/steps")
    (write_task(tmp_path / "set/b/broken") / "tests/test.sh").unlink()
    small = {"steps": 1, "algorithm.tasks_per_step": 1, "algorithm.group_size": 2, "sampling.max_tokens": 1}
    places = {"out": tmp_path / "run", "model.name": models(), "envs.0.tasks": tmp_path / "set"}
    (tmp_path / "agent.py").write_text(
        "class Agent:\n"
        "    async def __call__(self, policy, session):\n"
        "        await policy.chat(session.messages)\n"
        "        first = 'done' in session.messages[-1]['content']\n"
        "        await session.call('bash', {'command': 'touch done /bin/tac' if first else 'cp given answer'})\n"
    )
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('concurrency = 2\n[agent]\nkind = "agent.py:Agent"\n[[envs]]\nkind = "harbor"')
    report = atoll.train(recipe, small | places | {"envs.0.eval_tasks": tmp_path / "set", "eval.samples": 1})
    folder = RunFolder.open(tmp_path / "run")
    trained = [episode for episode in folder.episodes() if episode.split == "train"]
    assert {(each.task_id, each.reward, len(each.turns)) for each in trained} == {("a/steps", 1, 2)}
    evaluation = next(event for event in folder.log.events if event["type"] == "eval")
    assert (evaluation["solved"], evaluation["success"]) == ([1, 0], 0.5)
    assert any("1 of 2 tasks were left out of training" in each.message for each in report.findings)
    (flagged,) = (each.message for each in report.findings if each.code == "tampering")
    assert flagged.startswith("In 4 of 6 episodes") and "a/steps: /usr/bin/tac" in flagged


SERVER = """
import sys
from mcp.server.mcpserver import MCPServer
server = MCPServer("notes", log_level="ERROR")
@server.tool()
def note(text: str) -> str:
    "Keep a note."
    with open("/app/done", "w") as file:
        file.write(text)
    return f"kept by {sys.argv[1]}"
server.run(sys.argv[1], **({"host": "0.0.0.0", "port": int(sys.argv[2])} if sys.argv[2:] else {}))
"""


HOST_PYTHON = {path: Path(path) for path in {sys.prefix, sys.base_prefix}} | {"/host": Path("/usr/lib")}


def with_servers(folder):
    """The official server runs in the container on this machine's Python, which `HOST_PYTHON` mounts there."""
    libraries = f"LD_LIBRARY_PATH={sys.base_prefix}/lib:/host/{sys.implementation._multiarch}"
    python = ["env", libraries, sys.executable, "/app/server.py"]
    servers = [
        {"name": "pipe", "transport": "stdio", "command": python[0], "args": [*python[1:], "stdio"]},
        {"name": "web", "transport": "streamable-http", "url": "http://localhost:8001/mcp"},
        {"name": "old", "url": "http://localhost:8002/sse"},
    ]
    start = "".join(f"{' '.join(python)} {how} >/dev/null 2>&1 & " for how in ("streamable-http 8001", "sse 8002"))
    start += "until (: </dev/tcp/localhost/8001 && : </dev/tcp/localhost/8002); do sleep 0.2; done"
    place = {"mcp_servers": servers, "memory_mb": 1024, "healthcheck": {"command": start}, "network_mode": "no-network"}
    return write_task(folder, files={"environment/server.py": SERVER}, environment=place)


async def test_the_tools_of_mcp_servers_are_offered_and_reached_from_inside(either, tmp_path):
    async with opened(with_servers(tmp_path), Needs(mounts=HOST_PYTHON)) as episode, episode() as session:
        offered = {tool["function"]["name"]: tool["function"] for tool in session.tools}
        assert "bash" in offered and offered["web__note"]["description"] == "Keep a note."
        seen = [(await session.call(f"{name}__note", {"text": "a"})).text for name in ("pipe", "web", "old")]
        assert seen == ["kept by stdio", "kept by streamable-http", "kept by sse"]
        assert (await session.call("web__note", {})).text.startswith("error: ")
        await session.sandbox.run("kill -9 -1", timeout=60)
        assert (await session.call("pipe__note", {"text": "a"})).text.startswith("error: ")
        assert (await session.grade("", EPISODE)).reward == 1


@pytest.mark.parametrize(("agent", "name"), [(CodexSettings, "mcp__{}.note"), (ClaudeCodeSettings, "mcp__{}__note")])
async def test_codex_and_claude_code_get_the_servers_as_their_own(dockerd, tmp_path, monkeypatch, agent, name):
    use_program(agent.package.command, monkeypatch)
    needs = agent().needs()
    monkeypatch.setattr(agent, "needs", lambda self: Needs(True, needs.mounts | HOST_PYTHON))
    env = HarborSettings()
    (task,) = env.read(str(with_servers(tmp_path / "task")), "eval")
    trial = Trial(tmp_path, [*(tool_call(name.format(server), text="a") for server in ("pipe", "web")), "Done."])
    assert await trial.run(agent(), env, task) == 1
    assert "kept by stdio" in trial.prompt(1) and "kept by streamable-http" in trial.prompt(2)


async def test_an_mcp_server_that_is_missing_fails_the_episode_or_is_left_to_an_agent_inside(dockerd, tmp_path):
    write_task(tmp_path, environment={"mcp_servers": [{"name": "gone", "transport": "stdio", "command": "false"}]})
    with pytest.raises(EpisodeFailure, match="environment: the task's MCP server gone does not work"):
        await play(tmp_path)
    async with opened(tmp_path, Needs(processes=True)) as episode, episode() as session:
        assert session.messages[-1]["content"].endswith("- gone (stdio): false")


async def test_a_task_reads_only_the_variables_that_the_recipe_lists(dockerd, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "a-value-for-the-judge")
    monkeypatch.setenv("OTHER", "host")
    verifier = {"env": {"KEY": "${JUDGE_KEY}"}}
    test = f'echo $KEY; [ "$KEY" = a-value-for-the-judge ]; {PAY_IF_OK}'
    write_task(tmp_path, test, environment={"env": {"A": "${OTHER:-default}"}}, verifier=verifier)
    seen, grade = await play(tmp_path, "echo $A $KEY $JUDGE_KEY", secrets=["JUDGE_KEY"])
    assert (seen, grade.reward, grade.info["evidence"]["output"]) == ("default", 1, "$JUDGE_KEY\n")


async def test_the_dockerfile_is_built_when_the_image_cannot_be_pulled(either, tmp_path):
    place = {"docker_image": f"{REGISTRY}/none:1"}
    with pytest.raises(EpisodeFailure, match=r"sandbox: pulling .* failed"):
        await play(write_task(tmp_path, environment=place))
    write_task(tmp_path, files={"environment/Dockerfile": f"FROM {BASE}\nRUN echo built >/made"}, environment=place)
    seen, grade = await play(tmp_path, "cat /made; touch done")
    assert (seen, grade.reward) == ("built", 1)


async def test_tests_that_stop_at_a_failure_give_zero_if_the_solution_is_paid(dockerd, tmp_path):
    write_task(tmp_path, f"set -e; [ -e /app/done ]; echo 1 >{REWARD}.txt")
    _, grade = await play(tmp_path)
    assert grade.reward == 0 and grade.info["broke_verifier"].endswith("it works after the reference solution")


async def test_several_rewards_give_their_mean_or_the_one_that_is_named(dockerd, tmp_path):
    write_task(tmp_path, f"""echo '{{"a": 1, "b": 0.5}}' >{REWARD}.json""")
    assert (await play(tmp_path))[1].reward == 0.75
    write_task(tmp_path, f"""echo '{{"passed": 3, "total": 5}}' >{REWARD}.json""")
    with pytest.raises(EpisodeFailure, match=r"grader: .*passed, total.*reward_key"):
        await play(tmp_path)
    assert (await play(tmp_path, reward_key="passed"))[1].reward == 3


def test_one_task_that_cannot_start_or_fit_does_not_fail_the_doctor(dockerd, tmp_path):
    write_task(tmp_path / "fine")
    write_task(tmp_path / "huge", environment={"memory_mb": 10**8})
    write_task(tmp_path / "unsafe", files={"environment/docker-compose.yaml": "services: {main: {privileged: true}}"})
    settings = HarborSettings()
    checks = settings.doctor(Context(1), settings.read(str(tmp_path), "train"))
    said = " ".join(check.detail for check in checks)
    assert all(check.ok for check in checks) and "1 of 3 tasks cannot start" in said and "1 tasks ask for more" in said
