"""Runs whose recipe is a dict, with rows and objects in it."""

import json
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from html.parser import HTMLParser

import pytest

import atoll
from atoll.cli.commands import app
from atoll.config.load import load
from atoll.report.figures import figures
from atoll.store.folder import RunFolder

ROWS = [{"prompt": f"train {n}", "answer": n} for n in range(8)]
HELD_OUT = [{"prompt": f"test {n}", "answer": n} for n in range(2)]
SECRET = "hunter2-hunter2"


def recipe(project, **env):
    values = project.values | {"out": project.out, "steps": 1, "agent": {"max_turns": 1}}
    return values | {"envs": [{"kind": "answer", "tasks": ROWS, **env}]}


def correct(task, reply):
    return len(reply) % 2


def test_each_grader_has_its_curve_everywhere_and_its_name_stays_text(project, capsys):
    from atoll.viewer.overview import overview
    from atoll.viewer.runs import Run

    name = '<img src="x" onerror="alert(1)">'
    graders = [correct, {"kind": lambda task, reply: 0.5, "weight": 4, "name": name}]
    report = atoll.train(recipe(project, grader=graders, eval_tasks=HELD_OUT), {"steps": 2})
    assert "Step 2/2" in capsys.readouterr().err

    steps = project.events("step")
    for step in steps:
        assert step["reward"] == pytest.approx(step["graders"]["correct"] + 2)
        assert step["success"] == step["graders"]["correct"] and figures(step)[f"train/graders/{name}"] == 0.5
    assert report.graders[name] == {"before": 0.5, "after": 0.5, "first": 0.5, "last": 0.5}
    assert report.curves[f"Grader: {name}"] == [[1, 0.5], [2, 0.5]]
    viewed = overview(Run("run", RunFolder.open(project.out)))
    points = viewed["curves"][f"Grader: {name}"]["lines"][""]
    assert [[point["last"], point["value"]] for point in points] == [[1, 0.5], [2, 0.5]]

    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, _: tags.append(tag), texts.append
    page.feed(report._repr_html_())
    assert "img" not in tags and tags.count("polyline") == 4 and f"Grader: {name}" in texts

    def printed(command):
        app([command, str(project.out)], exit_on_error=False, result_action="return_value")
        return capsys.readouterr().out

    assert f"Grader {name}: held out 0.500 before, 0.500 after" in printed("report")
    assert json.loads(printed("export").splitlines()[0])["info"]["graders"][name] == 0.5


def test_a_resume_notices_other_code_and_other_rows_but_not_state(project):
    def make(limit, seen):
        def score(task, reply):
            log = seen  # under this name, the change cannot be seen in the code
            log.append(reply)
            return len(reply) > limit

        return score

    score = make(3, [])
    atoll.train(recipe(project, grader=score))
    assert atoll.train(recipe(project, grader=score), {"steps": 2}).steps == 2
    assert project.events("start")[-1]["resumed"] == 1
    with pytest.raises(atoll.UserError, match="grader has other code"):
        atoll.train(recipe(project, grader=make(4, [])))
    with pytest.raises(atoll.UserError, match="tasks has other tasks"):
        atoll.train(recipe(project, grader=make(3, []), tasks=ROWS[1:]))


def test_an_evaluation_uses_the_runs_baseline_until_the_grader_changes(project):
    def values(bonus):
        return recipe(project, grader=lambda task, reply: bonus, eval_tasks=HELD_OUT)

    atoll.train(values(0.25))
    for bonus, is_reused in [(0.25, True), (0.75, False)]:
        report = atoll.evaluate(values(bonus), checkpoint=project.out)
        assert (report.reward_before, report.reward_after) == (bonus, bonus)
        assert (project.events("eval", report.out)[0]["seconds"] == 0) is is_reused


def test_a_captured_credential_is_not_stored(project):
    def make(password):
        def score(task, reply):
            if len(reply) % 2:
                raise ValueError(f"refused {password}")
            return atoll.Grade(1, {"asked with": password})

        return score

    atoll.train(recipe(project, grader=[make(SECRET)]))
    assert {bool(episode.crash) for episode in project.episodes()} == {True, False}
    assert SECRET not in repr(project.episodes())
    assert not [file for file, content in project.snapshot().items() if SECRET.encode() in content]


class Session(atoll.Session):
    def __init__(self, task, reward):
        self.messages, self.reward = task.messages(), reward

    async def grade(self, reply, episode):
        return self.reward if reply == "mine" else 0


class Environment:
    def __init__(self, reward=0.5):
        self.reward, self.opened = reward, 0

    @asynccontextmanager
    async def open(self, task):
        self.opened += 1
        yield Session(task, self.reward)


async def agent(policy, session):
    await policy.chat(session.messages)
    return "mine"


class Agent:
    async def __call__(self, policy, session):
        return await agent(policy, session)


@pytest.mark.parametrize("own", [agent, Agent, {"kind": Agent()}, lambda policy, session: agent(policy, session)])
def test_an_agent_and_an_environment_are_objects(project, own):
    environment = Environment(0.75)
    assert atoll.train(recipe(project, kind=environment) | {"agent": own}).train_reward_last == 0.75
    assert environment.opened >= 8


def test_a_function_of_the_assignment_is_a_function_agent(project):
    assert load(recipe(project) | {"agent": lambda job: "4"}).agent.kind == "function"


@pytest.mark.slow
def test_rows_of_any_container_are_the_tasks_of_a_file(project):
    import datasets
    import pandas

    def read(tasks):
        loaded = load(recipe(project), {"envs.0.tasks": tasks})
        return loaded.envs[0].read(loaded.envs[0].tasks, "train")

    (file := project.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    dataset = datasets.Dataset.from_list(ROWS)
    containers = [ROWS, iter(ROWS), lambda: ROWS, dataset, dataset.to_iterable_dataset(), pandas.DataFrame(ROWS)]
    assert [read(tasks) for tasks in containers] == [read(file)] * len(containers)
    with pytest.raises(atoll.UserError, match="one split"):
        read(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize(
    ("env", "told"),
    [
        ({"tasks": []}, "envs.0.tasks holds no tasks"),
        ({"tasks": [ROWS[0], "text"]}, "envs.0.tasks, row 2: a task must be an object"),
        ({"system": correct}, "envs.0.system cannot hold correct"),
        ({"grader": lambda reply: 1}, "lambda must take two arguments"),
        ({"kind": Environment, "options": {"reward": object()}}, "give the instance"),
        ({"kind": Environment(), "options": {"reward": 1}}, "no effect"),
        ({"kind": object()}, "needs a method `open"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(project, env, told):
    with pytest.raises(atoll.UserError, match=told):
        atoll.train(recipe(project, **env))


@pytest.mark.parametrize("table", ["cluster", "islands"])
def test_what_other_processes_cannot_be_sent_is_refused_at_the_start(project, table):
    with socket.socket() as unconnected, pytest.raises(atoll.UserError, match="lambda cannot be copied"):
        load(recipe(project, grader=[correct, lambda task, reply: unconnected.fileno()]) | {table: {}})


# It has no `__main__` guard.
SCRIPT = """
import json, sys, threading
import atoll
from beside import length

print("the script runs")
lock, calls = threading.Lock(), 0

def make(password):
    def elsewhere(task, reply):
        global calls
        with lock:
            calls += 1
        return atoll.Grade(not sys.argv[0].endswith("script.py"), {"asked with": password})
    return elsewhere

recipe = json.loads(sys.argv[1])
recipe["envs"][0]["grader"] = [lambda task, reply: length(reply), make("hunter2-" * 2)]
atoll.train(recipe)
"""


def run_script(project, values, script):
    (project.folder / "beside.py").write_text("def length(reply):\n    return len(reply) / 10\n")
    (project.folder / "script.py").write_text(script)
    command = [sys.executable, project.folder / "script.py", json.dumps(values, default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "the script runs\n"), done.stderr


@pytest.mark.slow
def test_a_scripts_closures_reach_its_islands_and_it_resumes_in_a_new_process(project):
    values = recipe(project) | {"steps": 2, "islands": {"interval": 2}}
    run_script(project, values, SCRIPT)
    run_script(project, values | {"steps": 4}, "# a new line\n" + SCRIPT.replace("Lock(), 0", "Lock(), 7"))
    other = project.out / "islands/1"
    assert [step["graders"]["elsewhere"] for step in project.events("step")] == [0] * 4
    assert [step["graders"]["elsewhere"] for step in project.events("step", other)] == [1] * 4
    assert project.events("start", other)[-1]["resumed"] == 2
    assert "hunter2" not in repr(project.episodes(other))
    with pytest.raises(atoll.UserError, match="an object that was given to atoll in Python"):
        atoll.train(project.out / "recipe.toml")


WORKER = """
import pickle, sys
from atoll.core import credentials, plugins

recipe = pickle.load(sys.stdin.buffer)
length, elsewhere = map(plugins.load, recipe.envs[0].kinds)
grade = elsewhere(None, "")
print(length(None, "ab"), grade.reward, credentials.redact(grade.info["asked with"]))
"""


@pytest.mark.slow
def test_a_pickled_recipe_brings_its_closures_to_a_process_that_has_none_of_their_files(project):
    """This is how Ray sends a recipe to a rollout worker."""
    sent = project.folder / "sent"
    send = f"import pickle, atoll.config.load as loading\npickle.dump(loading.load(recipe), open({str(sent)!r}, 'wb'))"
    run_script(project, recipe(project), SCRIPT.replace("atoll.train(recipe)", send))
    for name in ("script.py", "beside.py"):
        (project.folder / name).unlink()
    assert subprocess.check_output([sys.executable, "-c", WORKER], input=sent.read_bytes()) == b"0.2 True <hidden>\n"
    assert b"train 0" not in sent.read_bytes()
