"""The user's code blocks its event loop. That costs the episode that did it, and no other."""

import asyncio
import threading

import pytest

from atoll.core.threads import USER_CODE
from atoll.sample.engine import Engine

pytestmark = pytest.mark.slow

CODE = """
import asyncio, contextlib, pathlib, time, atoll

def block(task):
    if task.get("sleep"):
        time.sleep(task["sleep"])
    while task.get("spin"):
        pass

class Attempt(atoll.Session):
    def __init__(self, task, where):
        self.messages, self.row, self.where = task.messages(), task.data, where

    async def act(self, reply):
        if self.where == "act":
            block(self.row)

    async def grade(self, reply, episode):
        if self.where == "grade":
            block(self.row)
        return 1.0

class Env:
    def __init__(self, where):
        self.where = where

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pathlib.Path(__file__).with_name("left").touch()

    @contextlib.asynccontextmanager
    async def open(self, task):
        yield Attempt(task, self.where)

class Agent:
    async def __call__(self, policy, session):
        await policy.chat(session.messages)
        block(session.row)

async def score(task, reply):
    block(task.data)
    return 1.0
"""


def play(project, where, rows, *words):
    (project.folder / "mine.py").write_text(CODE)
    project.values["envs"] = [{"kind": "mine.py:Env", "options": {"where": where}}]
    if where == "agent":
        project.values["agent"]["kind"] = "mine.py:Agent"
    if where == "score":
        project.values["envs"] = [{"kind": "answer", "grader": "mine.py:score", "grader_timeout": 2}]
    project.tasks(rows)
    project.train("steps=1", f"algorithm.tasks_per_step={len(rows)}", "algorithm.group_size=2", *words)
    return project.episodes()


@pytest.mark.parametrize("how", [{"sleep": 3600}, {"spin": True}])
@pytest.mark.parametrize("where", ["act", "grade", "agent", "score"])
def test_one_task_blocks_for_good(project, where, how):
    episodes = play(project, where, [how, {}, {}, {}], "agent.timeout=2")
    stuck = [each for each in episodes if each.task_id == "train0"]
    others = [each for each in episodes if each.task_id != "train0"]
    assert [(each.reward, each.stop) for each in others] == [(1, "done")] * 6
    assert len(stuck) == 2 and all(each.crash or each.stop == "time" for each in stuck)
    assert where == "score" or (project.folder / "left").exists()


@pytest.mark.parametrize("where", ["act", "grade", "agent", "score"])
def test_short_blocks_do_not_add_up_against_the_siblings(project, where):
    episodes = play(project, where, [{"sleep": 0.5}] * 6, "agent.timeout=2")
    assert [(each.reward, each.stop) for each in episodes] == [(1, "done")] * 12


def test_code_that_runs_on_past_its_limit_is_interrupted(project):
    (project.folder / "mine.py").write_text("def score(task, reply):\n    while task.data['spin']: pass\n    return 1")
    project.values["envs"] = [{"kind": "answer", "grader": "mine.py:score", "grader_timeout": 0.3}]
    project.tasks([{"spin": True}, {"spin": False}])
    before = set(threading.enumerate())
    project.train("steps=1", "algorithm.group_size=2")
    assert sorted(each.reward for each in project.episodes()) == [0, 0, 1, 1]
    new = [each for each in set(threading.enumerate()) - before if each.name == USER_CODE]
    for thread in new:
        thread.join(5)
    assert sum(thread.is_alive() for thread in new) <= 1  # the shared loop


def test_a_slow_sampler_costs_the_agent_no_time(project, monkeypatch):
    generate = Engine.generate

    async def slowly(self, request):
        await asyncio.sleep(1.5)
        return await generate(self, request)

    monkeypatch.setattr(Engine, "generate", slowly)
    project.train("steps=1", "agent.timeout=1")
    assert {(each.status, each.stop, len(each.turns)) for each in project.episodes()} == {("ok", "turns", 2)}


def test_an_environment_with_a_lock_and_a_worker_outlasts_a_block(project):
    code = """
class Busy(Env):
    async def __aenter__(self):
        self.lock, self.jobs = asyncio.Semaphore(1), asyncio.Queue()
        self.worker = asyncio.create_task(self.work())

    async def work(self):
        while True:
            (await self.jobs.get()).set()

    @contextlib.asynccontextmanager
    async def open(self, task):
        async with self.lock:
            self.jobs.put_nowait(done := asyncio.Event())
            await done.wait()
        yield Attempt(task, self.where)
"""
    (project.folder / "mine.py").write_text(CODE + code)
    project.values["envs"] = [{"kind": "mine.py:Busy", "options": {"where": "act"}}]
    project.tasks([{"sleep": 3600}, {}, {}, {}])
    project.train("steps=1", "algorithm.tasks_per_step=4", "algorithm.group_size=4", "agent.timeout=1")
    assert [each.reward for each in project.episodes() if each.task_id != "train0"] == [1] * 12
