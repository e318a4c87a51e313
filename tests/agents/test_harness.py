"""A program or a function on the host that grades its own episode."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import tomli_w

import atoll
from atoll.cli.doctor.idle import idle_replies
from atoll.config.load import load
from atoll.config.plan import Plan
from atoll.core.errors import UserError
from atoll.envs.harness import HarnessSettings
from tests.support.harnesses import play
from tests.support.outside import renderer

# Both kinds of harness run a body of Python that has `row`, `post`, `chat` and `report`.
SHARED = """
import json, os, signal, sys, time, urllib.error, urllib.request

def post(route, body, key=None):
    request = urllib.request.Request(URL + route, json.dumps(body).encode(), {"x-api-key": key or KEY})
    try:
        return json.load(urllib.request.urlopen(request))
    except urllib.error.HTTPError as error:
        return json.load(error)

def chat(content=None, key=None):
    reply = post("/chat/completions", {"messages": [{"role": "user", "content": content or str(time.time())}]}, key)
    return reply["error"]["code"] or reply["error"]["message"] if "error" in reply else reply["choices"][0]["message"]["content"]
"""  # noqa: E501
PROGRAM = """
URL, KEY, job = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], json.load(open(os.environ["ATOLL_TASK"]))
row = job["fields"]
def write(text):
    with open(os.environ["ATOLL_REWARD"], "w") as file:
        file.write(text)
def report(reward, **info):
    write(json.dumps({"reward": reward, **info}))
def outage():
    sys.exit(75)
exec(BODY)
"""
FUNCTION = """
import atoll
def agent(job):
    global URL, KEY
    URL, KEY, grades = job.openai_base_url, job.api_key, [None]
    def outage():
        raise atoll.Outage("no sandbox")
    report = lambda reward, **info: grades.append(atoll.Grade(reward, info))
    exec(BODY, globals() | {"job": vars(job), "row": job.fields, "report": report, "outage": outage})
    return grades[-1]
"""
AGENTS = {"command": {"command": ["python", "mine.py"]}, "function": {"function": "mine.py:agent"}}
either = pytest.mark.parametrize("kind", AGENTS)


def write(folder, body, kind="command", rows=({"name": "one"},), agent=(), env=()):
    """Write a recipe whose model is a tokenizer alone, which is all that scripted replies need."""
    renderer(folder / "model")
    (folder / "model/config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 4096}))
    (folder / "mine.py").write_text(f"BODY = {body!r}{SHARED}{PROGRAM if kind == 'command' else FUNCTION}")
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {
        "model": {"name": str(folder / "model")},
        "agent": {"kind": kind, **AGENTS.get(kind, {}), **dict(agent)},
        "envs": [{"kind": "harness", "tasks": "tasks.jsonl", **dict(env)}],
    }
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    return folder / "recipe.toml"


async def episode_of(folder, body, kind="command", script=lambda prompt: "hello", **tables):
    episode, _ = await play(write(folder, body, kind, **tables), script, {})
    return episode


@either
async def test_it_gets_its_whole_row_and_gives_the_reward(tmp_path, kind):
    row = {"FAIL_TO_PASS": ["test_a"], "files": "a.py b.py", "image": "shot.png", "hint": None}
    body = "report(len(chat()) / 4, row=row, given=[job['prompt'], job['messages'], job['limits']['max_turns']])"
    episode = await episode_of(tmp_path, body, kind, rows=[row])
    assert (episode.reward, episode.success, episode.crash, episode.stop) == (1.25, True, None, "done")
    assert episode.info == {"row": row, "given": ["", [], 8]}


async def test_a_row_may_have_a_prompt_and_the_file_a_bare_number(tmp_path):
    body = "chat(job['messages'][0]['content']); write(' -0.5\\n')"
    recipe = write(tmp_path, body, rows=[{"question": "Why?"}], env={"columns": {"prompt": "question"}})
    episode, (request,) = await play(recipe, ["Because."], {})
    assert (episode.reward, episode.success, episode.crash) == (-0.5, False, None) and "Why?" in request


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        ("command", "pass", "reported no reward"),
        ("command", "write('')", "reported no reward"),
        ("command", "write('good')", "must hold a finite number.*'good'"),
        ("command", "write('{\"score\": 1}')", "must hold a finite number.*score"),
        ("command", "write('1e999')", "finite number"),
        ("command", "report(float('nan')); outage()", "must hold a finite number.*NaN"),
        ("command", "report('1')", "finite number, not '1'"),
        ("command", "report(1, log='x' * 2**20)", "over 1 MB"),
        ("command", "1 / 0", "ZeroDivisionError"),
        ("function", "pass", "reported no reward"),
        ("function", "report(float('inf'))", "finite number, not inf"),
        ("function", "report(10**400)", "finite number"),
        ("function", "1 / 0", "ZeroDivisionError"),
    ],
)
@pytest.mark.slow
async def test_without_a_sound_report_the_episode_gets_the_worst_reward(tmp_path, kind, body, cause):
    episode = await episode_of(tmp_path, f"chat(); {body}", kind)
    assert (episode.status, episode.reward, episode.crash) == ("ok", 0, "agent")
    assert re.search(cause, episode.detail)


@pytest.mark.parametrize(
    ("kind", "body", "failure"),
    [
        ("command", "chat(); outage()", "agent"),
        ("function", "chat(); chat(); outage()", "agent"),
        ("command", "1 / 0", "agent"),
        ("command", "report(1)", "agent"),
        ("command", "chat('x' * 5000); report(0)", "environment"),
    ],
    ids=["an outage", "an outage after a limit", "an early crash", "no model call", "a prompt that is too long"],
)
@pytest.mark.slow
async def test_what_the_policy_did_not_cause_gives_no_reward(tmp_path, kind, body, failure):
    episode = await episode_of(tmp_path, body, kind, agent={"max_turns": 1})
    assert (episode.status, episode.reward, episode.failure) == ("failed", None, failure)


async def test_a_report_does_not_hide_a_dead_sampler(tmp_path):
    episode = await episode_of(tmp_path, "chat(); chat(); report(0)", script=["hello", RuntimeError("it died")])
    assert (episode.reward, episode.failure) == (None, "sampler")


async def test_a_report_stands_whatever_follows_it(tmp_path):
    episode = await episode_of(tmp_path, "chat(); report(-3); outage()")
    assert (episode.status, episode.reward, episode.crash) == ("ok", -3, None)
    assert "status 75" in episode.info["harness_error"]


@pytest.mark.slow
@either
@pytest.mark.parametrize(
    ("limit", "stop", "code"),
    [
        ({"max_turns": 2}, "turns", "turn_limit_reached"),
        ({"max_turns": 999, "timeout": 1}, "time", "time_limit_reached"),
    ],
)
async def test_it_still_grades_after_a_limit(tmp_path, kind, limit, stop, code):
    body = "while (said := chat()) == 'hello': time.sleep(0.1)\nreport(0.25, said=said)"
    episode = await episode_of(tmp_path, body, kind, agent=limit)
    assert (episode.reward, episode.crash, episode.stop, episode.info) == (0.25, None, stop, {"said": code})


async def test_a_limit_is_no_escape_from_a_harness_that_it_breaks(tmp_path):
    episode = await episode_of(tmp_path, "chat(); assert chat() == 'hello', 'refused'", agent={"max_turns": 1})
    assert (episode.reward, episode.crash, episode.stop) == (0, "agent", "turns") and "refused" in episode.detail


@pytest.mark.slow
async def test_a_function_whose_client_gives_up_on_a_long_reply_has_no_outage(tmp_path):
    replies = iter([0, 60])

    async def script(prompt):
        return await asyncio.sleep(next(replies), "hello")

    body = (
        "import httpx; chat(); body = {'messages': [{'role': 'user', 'content': 'more'}]}\n"
        "httpx.post(URL + '/chat/completions', json=body, headers={'x-api-key': KEY}, timeout=1)"
    )
    episode = await episode_of(tmp_path, body, "function", script)
    assert (episode.reward, episode.crash, episode.stop) == (0, "agent", "time")


CLEANS_UP = """
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    chat(); open('waiting', 'w').close(); time.sleep(600)
finally:
    open('cleaned', 'w').close()
"""


@pytest.mark.slow
async def test_one_that_hangs_is_asked_to_clean_up_and_gets_the_worst_reward(tmp_path):
    episode = await episode_of(tmp_path, CLEANS_UP, agent={"timeout": 1}, env={"grade_timeout": 0.5})
    assert (episode.reward, episode.crash, episode.stop) == (0, "agent", "time") and "grade_timeout" in episode.detail
    assert (tmp_path / "cleaned").exists()


@pytest.mark.slow
def test_it_is_asked_to_clean_up_when_the_run_is_killed(tmp_path):
    def wait_for(name):
        deadline = time.monotonic() + 60
        while not (tmp_path / name).exists():
            assert time.monotonic() < deadline, name
            time.sleep(0.05)

    recipe = str(write(tmp_path, CLEANS_UP))
    code = f"import asyncio, tests.support.harnesses as h; asyncio.run(h.play({recipe!r}, ['hello'], {{}}))"
    with subprocess.Popen([sys.executable, "-c", code]) as run:
        try:
            wait_for("waiting")
        finally:
            os.kill(run.pid, signal.SIGKILL)
    wait_for("cleaned")


async def test_the_episodes_key_gives_no_reward_and_no_way_out_of_a_sandbox(tmp_path):
    body = """
chat()
post("/episode/submit", {"answer": '{"reward": 1}'})
post("/episode/annotate", {"metadata": {"reward": 1}})
root = post("/episode/annotate", {"success": 1})
child = post("/episode/delegate", {"prompt": "more"})["api_key"]
chat(key=child)
post("/episode/annotate", {"success": 1}, child)
image = [{"type": "image_url", "image_url": {"url": URL + "/models"}}]
file = post("/episode/run", {"command": "echo 1 >" + os.environ["ATOLL_REWARD"]})
report(0, root=root["error"]["message"], file=file["error"]["code"], images=[chat(image), chat(image, child)])
"""
    episode = await episode_of(tmp_path, body, agent={"delegation": {}})
    assert [(node.reward, node.crash) for node in episode.tree] == [(0, None), (0, None)]
    assert "only a child" in episode.info["root"] and episode.info["file"] == "no_sandbox"
    assert all("sandbox" in refusal for refusal in episode.info["images"])


@either
async def test_it_cannot_override_another_environments_grade(tmp_path, kind, monkeypatch):
    monkeypatch.setenv("ATOLL_REWARD", str(tmp_path / "reward"))
    rows = [{"prompt": "Say goodbye.", "answer": "goodbye"}]
    episode = await episode_of(
        tmp_path, "chat(); report(1)", kind, rows=rows, env={"kind": "answer", "grader": "exact"}
    )
    assert (episode.reward, episode.crash) == (0, "agent")
    assert ("ATOLL_REWARD" if kind == "command" else 'kind "harness"') in episode.detail


@pytest.mark.parametrize(
    ("kind", "agent", "message"),
    [
        ("command", {"in_sandbox": True}, "inside the sandbox can never report one"),
        ("codex", {}, "inside the sandbox can never report one"),
        ("claude-code", {}, "inside the sandbox can never report one"),
        ("builtin", {}, 'set agent.kind to "command" or "function"'),
        ("function", {"task_fields": ["name"]}, "task_fields has no effect"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_as_it_loads(tmp_path, kind, agent, message):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path, "", kind, agent=agent))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no tasks"),
        ("{}", "line 1: a task must be an object with at least one key"),
        ("[3]", "must be an object"),
        ('{"id": 1}\n{"id": 1}', "line 2: the id '1' is already used at line 1"),
        ('{"prompt": 3}', "`prompt` must be text"),
        ("path,level\na,1", "a table with a `id` or `prompt` column"),
    ],
)
def test_a_bad_task_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "tasks").write_text(text)
    with pytest.raises(UserError, match=message):
        HarnessSettings().read(str(tmp_path / "tasks"), "train")


def test_rows_that_differ_only_in_their_id_or_their_end_are_different_tasks(tmp_path):
    rows = [{"id": "a"}, {"id": "b"}, {"a": "word " * 500, "b": 1}, {"a": "word " * 500, "b": 2}]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows[1:])))
    recipe = write(tmp_path, "", rows=[rows[0], rows[2]], env={"eval_tasks": "test.jsonl"})
    assert Plan.make(load(recipe), ("train", "eval"), weights=False).held_out_duplicates == {
        "trained_on": [False, True, False]
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "ok", "said"),
    [
        ("report(chat() == 'right')", True, "earn nothing"),
        ("report(chat() == '')", False, "an empty reply is a success"),
        ("chat(); import no_such_package", False, "no_such_package"),
    ],
)
def test_doctor_runs_the_harness_on_replies_that_do_no_work(tmp_path, body, ok, said):
    (check,) = idle_replies(Plan.make(load(write(tmp_path, body)), ("train",), weights=False))
    assert check.ok == ok and said in check.detail


@pytest.mark.slow
def test_it_trains_evaluates_and_resumes(project):
    write(project.folder, "report(sum(chat(row['word']).encode()) % 97 / 97)")
    project.values |= {"agent": {"kind": "command", **AGENTS["command"]}, "eval": {"samples": 1}}
    project.values["envs"] = [{"kind": "harness", "threshold": 0.5}]
    project.tasks([{"prompt": None, "word": word} for word in ("one", "two", "three", "four")])
    project.hold_out(2, prompt=None, word="five")
    assert project.train("steps=1").policy_changed
    project.train("steps=2")
    assert [event["step"] for event in project.events("step")] == [1, 2]
    episodes = project.episodes()
    assert {(episode.status, episode.crash) for episode in episodes} == {("ok", None)}
    assert len({episode.task_id for episode in episodes if episode.split == "train"}) == 4
    assert len({episode.reward for episode in episodes if episode.split == "eval"}) > 1
    project.tasks([{"prompt": None, "word": "other"}] * 4)
    with pytest.raises(UserError, match="tasks"):
        atoll.train(project.path, {"steps": 3})
