"""Rollouts that an environment asks for, in whole runs of a tiny model."""

import json
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from atoll import Grade, Task
from atoll.store.folder import RunFolder
from tests.support.runs import Letters
from tests.support.sandboxes import usable

pytestmark = pytest.mark.slow


class Trying(Letters):
    async def trials(self, reply, play):
        task = Task("trial", "Try it.")
        self.tried = [trial for count in (2, 0, 1) for trial in await play(Tries(), [task] * count)]

    async def grade(self, reply, episode):
        said = [[token for turn in trial.turns for token in turn.completion_ids] for trial in self.tried]
        return Grade(self.tried[0].reward, {"said": said})


class Tries:
    @asynccontextmanager
    async def open(self, task):
        yield Letters(task) if task.id == "trial" else Trying(task)


class Writer:
    """A random model writes no Python, so this agent asks it for a word and then does the writing."""

    async def __call__(self, policy, session):
        await policy.chat(session.messages)
        if "sure of" in (asked := session.messages[-1]["content"]):
            return "yes" if policy.budget.seed % 2 else "no"
        return f"Task: Be sure of {asked}\ndef verify(db, answer): return answer == 'yes', 'Say yes.'"


@pytest.mark.parametrize("words", [["concurrency=1"], ["repeatable=true", "concurrency=3"]])
def test_trials_repeat_wait_for_no_place_and_are_not_trained(project, words):
    runs = [project.folder / name for name in "ab"]
    for out in runs:
        project.train(f"envs.0.kind={__file__}:Tries", "steps=1", f"out={out}", *words)
    episodes, (step,) = project.episodes(runs[0]), project.events("step", runs[0])
    said = [tuple(tokens) for episode in episodes for tokens in episode.info["said"]]
    assert len(episodes) == step["episodes"] == 8 and len(set(said)) == 24
    assert step["sampled_tokens"] == sum(len(turn.completion_ids) for episode in episodes for turn in episode.turns)
    if "repeatable=true" in words:
        assert episodes == project.episodes(runs[1]) and project.state(runs[0]) == project.state(runs[1])


def test_accepted_tasks_are_exported_and_trained_on(project):
    def export():
        command = [sys.executable, "-m", "atoll", "data", "export", project.out]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    usable("bubblewrap")
    common = [f"agent.kind={__file__}:Writer", "envs.0.database=atoll.recipes.depot:script", "envs.0.threshold="]
    common += ["algorithm.group_size=2", "checkpoint.every=1", "checkpoint.keep=5"]
    writing = [*common, "envs.0.kind=taskgen", "envs.0.solver_rollouts=1"]
    project.train(*writing, "steps=2")
    assert len(export().stdout.splitlines()) == 4
    # As after a kill before the second checkpoint.
    shutil.rmtree(max(project.out.glob("checkpoints/step-*")))
    project.train(*writing, "steps=1")
    assert any(event["type"] == "rollback" for event in RunFolder.open(project.out).log.events)
    result = export()
    assert "Of 4 episodes, 4 proposed" in result.stderr and "Exported 2 distinct" in result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert {row["prompt"] for row in rows} == {f"Be sure of {episode.prompt}" for episode in project.episodes()}

    (file := project.folder / "accepted.jsonl").write_text(result.stdout)
    project.train(*common, "envs.0.kind=generated", f"envs.0.tasks={file}", "steps=1", f"out={project.folder}/next")
    episodes = project.episodes(project.folder / "next")
    assert {episode.task_id for episode in episodes} == {row["id"] for row in rows}
    assert [episode.reward for episode in episodes] == [episode.seed % 2 for episode in episodes]
    assert {episode.reward for episode in episodes} == {0, 1}
