"""`atoll eval` of a hosted model, against a stand-in on loopback, and the warm start from its episodes."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest
import tomli_w

import atoll
from atoll.cli.export import export
from atoll.cli.text import describe_report
from atoll.config.overrides import parse_overrides
from atoll.core import endpoints
from atoll.core.errors import RunError, UserError
from atoll.core.records import Episode, Turn
from atoll.envs.file.stored import _turns_without_sampling
from atoll.store.folder import RunFolder
from atoll.viewer.share import write_report
from tests.support.judges import endpoint
from tests.support.pictures import noise

LOOK = {"type": "function", "function": {"name": "look", "description": "", "parameters": {"type": "object"}}}


class Lookup(atoll.Session):
    """The answer is the task's id, which only the tool tells."""

    tools = (LOOK,)

    def __init__(self, task):
        self.messages, self.task = task.messages(), task

    async def call(self, name, arguments):
        return atoll.Observation(self.task.id, images=[atoll.Image.of(noise())] * self.task.data.get("screens", 0))

    async def grade(self, reply, episode):
        return float(reply == self.task.id)


class Environment:
    @asynccontextmanager
    async def open(self, task):
        yield Lookup(task)


def reply(content=None, arguments=None, finish="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    if arguments is not None:
        function = {"name": "look", "arguments": arguments}
        message["tool_calls"] = [{"id": "call_a", "type": "function", "function": function, "signature": "signed"}]
    usage = {"prompt_tokens": 20, "completion_tokens": 3}
    return 200, {}, json.dumps({"choices": [{"message": message, "finish_reason": finish}], "usage": usage})


def solver(call):
    results = [message["content"] for message in call.body["messages"] if message["role"] == "tool"]
    return reply(results[-1], reasoning_content="I saw it") if results else reply(arguments="{}")


@pytest.fixture
def hosted(project, monkeypatch):
    """`hosted(server, *words)` evaluates the stand-in. The recipe's own model does not exist."""
    monkeypatch.setattr(endpoints, "BACKOFF", 0.001)
    project.student = project.values["model"]
    project.values |= {"model": {"name": "./nowhere"}, "sampling": {}, "eval": {"samples": 1}, "agent": {}}
    project.values["envs"] = [{"kind": f"{__file__}:Environment"}]
    project.tasks([{}] * 3)
    project.hold_out(2)

    def evaluate(server, *words):
        return atoll.evaluate(project.path, parse_overrides(["hosted.name=big", f"hosted.url={server.url}", *words]))

    return evaluate


def episodes(report):
    return list(RunFolder.open(Path(report.out)).episodes())


def test_the_built_in_agent_calls_tools_and_the_key_is_not_stored(hosted, project, monkeypatch):
    monkeypatch.setenv("MINE", "sk-a-secret-key")
    limited = (429, {"retry-after-ms": "20"}, "slow down, sk-a-secret-key")
    with endpoint(limited, solver) as server:
        report = hosted(server, "hosted.key_variable=MINE", "eval.temperature=0.5", "eval.max_tokens=77")
    assert report.before == 1 and not project.out.exists()
    assert "Hosted model big: 5 calls, 80 tokens read, 12 written" in describe_report(report)
    last = server.calls[-1]
    assert last.headers["authorization"] == "Bearer sk-a-secret-key"
    assert [last.body[key] for key in ("model", "temperature", "max_tokens", "tools")] == ["big", 0.5, 77, [LOOK]]
    assert last.body["messages"][1]["tool_calls"][0]["signature"] == "signed"
    assert [len(episode.conversation(1)[0]) for episode in episodes(report)] == [4, 4]
    assert not any(b"sk-a-secret" in file.read_bytes() for file in Path(report.out).rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("answer", "words", "stop", "turns"),
    [
        (reply(arguments="{}"), ["agent.max_turns=3"], "turns", 3),
        (reply(arguments='{"cut": '), ["agent.max_turns=2"], "turns", 2),
        (reply(arguments="{}"), ["eval.episode_tokens=5"], "tokens", 2),
        (lambda call: (400, {}, "context_length_exceeded") if call.text[4] != " " else solver(call), [], "context", 1),
    ],
)
def test_limits_cost_the_model_and_are_no_outage(hosted, answer, words, stop, turns):
    with endpoint(answer) as server:
        report = hosted(server, *words)
    assert {(episode.stop, episode.reward, len(episode.turns)) for episode in episodes(report)} == {(stop, 0, turns)}


def test_children_and_summaries_work_and_the_run_can_be_shown(hosted, project, capsys):
    def answer(call):
        if call.text == "test 0":
            delegate = {"id": "d", "function": {"name": "delegate", "arguments": '{"tasks": ["look"]}'}}
            return reply(tool_calls=[delegate])
        return reply("test0")

    project.hold_out(1)
    words = ["agent.delegation.max_tokens=9", "agent.compaction.limit=1", "sampling.context=134", "eval.max_tokens=56"]
    with endpoint(answer) as server:
        report = hosted(server, *words)
    root, child = episodes(report)
    assert [turn.kind for turn in root.turns] == ["act", "summary", "act"]
    assert (root.reward, child.reward, server.calls[1].body["max_tokens"]) == (1, 1, 9)
    assert "test0" in Path(write_report(RunFolder.open(Path(report.out)), project.folder / "r.html")).read_text()
    export(report.out, format="atif")
    assert json.loads(capsys.readouterr().out)["steps"][1]["metrics"]["completion_tokens"] == 3


def test_an_image_in_a_tools_result_follows_it_as_the_users(hosted, project):
    project.hold_out(1, screens=1)
    with endpoint(solver) as server:
        hosted(server)
    *_, result, shown = server.calls[-1].body["messages"]
    assert result["role"] == "tool" and shown["content"][0]["image_url"]["url"].startswith("data:image/png")


def test_the_newer_name_for_max_tokens_is_used_once_a_server_asks_for_it(hosted):
    def answer(call):
        return (400, {}, "Use 'max_completion_tokens' instead.") if "max_tokens" in call.body else solver(call)

    with endpoint(answer) as server:
        assert hosted(server).before == 1
    assert server.calls[-1].body["max_completion_tokens"] == 512


@pytest.mark.parametrize("fault", [(503, {}, "down"), (429, {}, "slow"), (401, {}, "key"), (200, {}, "<html>")])
def test_a_dead_server_gives_no_score_and_the_same_command_goes_on(hosted, fault):
    with endpoint(solver, solver, fault) as server:
        with pytest.raises(RunError, match="big gives no replies"):
            hosted(server, "concurrency=1", "hosted.retries=1")
        server.script = solver
        earlier = len(server.calls)
        report = hosted(server, "concurrency=1")
    assert (report.before, len(server.calls) - earlier, report.hosted["calls"]) == (1, 2, len(server.calls))


def test_one_request_that_always_fails_is_one_failed_episode(hosted):
    with endpoint(lambda call: (500, {}, "no") if call.text == "test 0" else solver(call)) as server:
        report = hosted(server, "hosted.retries=1")
    assert (report.before, report.failed) == (0.5, {"before": {"sampler": 1}})


def over_messages(job):
    """An outside agent that speaks Anthropic's API, and gives the calls ids of its own."""
    body = {"model": "any", "max_tokens": 50, "tools": [{"name": "look", "input_schema": {"type": "object"}}]}
    messages = [{"role": "user", "content": job.prompt}]
    with httpx.Client(base_url=job.openai_base_url, headers={"x-api-key": job.api_key}, timeout=60) as http:
        use = http.post("/messages", json=body | {"messages": messages}).json()["content"][-1] | {"id": "mine"}
        seen = http.post("/episode/call", json={"name": use["name"], "arguments": use["input"]}).json()["text"]
        result = {"type": "tool_result", "tool_use_id": "mine", "content": seen}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        http.post("/messages", json=body | {"messages": messages, "stop_sequences": ["STOP"]}).raise_for_status()


@pytest.mark.slow
def test_an_outside_agent_never_sees_a_broken_call(hosted, project):
    project.hold_out(1)
    with endpoint(reply(arguments="{broken"), reply(arguments="{}"), reply("test0STOP and more")) as server:
        report = hosted(server, "agent.kind=function", f"agent.function={__file__}:over_messages")
    sent = server.calls[-1].body["messages"]
    assert report.before == 1 and server.calls[-1].body["max_tokens"] == 50
    assert [message["role"] for message in sent] == ["user", "assistant", "tool", "assistant", "tool"]
    assert (
        "cannot be read" in sent[2]["content"] and sent[3]["tool_calls"][0]["id"] == sent[4]["tool_call_id"] == "mine"
    )
    assert [turn.bad_call for turn in episodes(report)[0].turns] == [True, False, False]


@pytest.mark.slow
def test_it_needs_no_torch_and_no_model_table(hosted, project):
    del project.values["model"]
    code = "import atoll, sys; print(atoll.evaluate(sys.argv[1], {'hosted.name': 'big', 'hosted.url': sys.argv[2]})"
    code += ".before, 'torch' in sys.modules)"
    project.values["envs"][0]["kind"] = "answer"
    project.hold_out(1, answer="7")
    with endpoint("7") as server:
        done = subprocess.run([sys.executable, "-c", code, project.path, server.url], capture_output=True, text=True)
    assert done.stdout == "1.0 False\n", done.stderr


def test_a_hosted_model_is_not_trained(hosted, project):
    with pytest.raises(UserError, match="only for `atoll eval`"):
        project.train("hosted.name=big")


def test_the_rows_of_an_ordinary_run_keep_the_content_that_a_resume_compares():
    [row] = _turns_without_sampling(Episode("e", "t", "g", turns=[Turn(None, 0, [1], [2], [0.0], [(0, 1)], "")]))
    assert "usage" not in row


def fine_tune(project, source, **held_out):
    values = {"out": "sft", "steps": 1, "model": project.student, "algorithm": {"name": "sft"}}
    values["envs"] = [{"kind": "file", "tasks": str(source)}, *([held_out] if held_out else [])]
    (project.folder / "sft.toml").write_text(tomli_w.dumps(values))
    return atoll.train(project.folder / "sft.toml")


def test_held_out_episodes_reach_training_by_no_route(hosted, project, capsys):
    with endpoint(solver) as server:
        report = hosted(server)
    with pytest.raises(UserError, match="only episodes of held-out tasks"):
        fine_tune(project, report.out)
    export(report.out, format="chat", solved=True)
    printed = capsys.readouterr()
    assert not printed.out and "2 episodes of held-out tasks are left out" in printed.err
    export(report.out, format="chat", split="eval")
    (project.folder / "chats.jsonl").write_text(capsys.readouterr().out)
    with pytest.raises(UserError, match="exported from a held-out task"):
        fine_tune(project, "chats.jsonl")


def test_a_training_task_that_is_also_held_out_is_not_run(hosted, project):
    project.tasks([{}, {"prompt": "Test 1."}, {}, {}])
    with endpoint(solver) as server:
        report = hosted(server, "hosted.split=train")
        assert hosted(server, "hosted.split=train", "hosted.max_tasks=2").tasks == 2
    assert [(each.task_id, each.split) for each in episodes(report)] == [(f"train{n}", "train") for n in (0, 2, 3)]
    assert "Held-out" not in describe_report(report)


@pytest.mark.slow
def test_its_successes_are_fine_tuned_on_and_a_leak_into_another_recipe_is_found(hosted, project):
    def answer(call):
        cut_short = reply("train1", finish="length")
        return {"train 0": reply("wrong"), "train 1": cut_short}.get(call.text) or solver(call)

    with endpoint(answer) as server:
        report = hosted(server, "hosted.split=train")
    assert report.before == pytest.approx(2 / 3)
    trained = fine_tune(project, report.out, kind=f"{__file__}:Environment", eval_tasks="train.jsonl")
    rows = [episode for episode in episodes(trained) if episode.split == "train"]
    assert trained.policy_changed and {episode.turns[-1].text for episode in rows} == {"train2"}
    assert trained.tasks == 2  # the third is left out of the verdict
