"""Worked examples, and the tasks that are held out by default."""

import json
import random

import pytest

from atoll.config.identity import digest, fixed_keys, training_identity
from atoll.config.load import load
from atoll.config.splits import read_splits
from atoll.core.errors import UserError
from atoll.core.records import Task
from atoll.envs.answer import AnswerSettings

BOTH = ("train", "eval")


def sums(count):
    return [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in range(count)]


def split(tmp_path, rows, splits=BOTH, **overrides):
    recipe = {"out": str(tmp_path / "run"), "model": {"name": "m"}, "envs": [{"kind": "answer", "tasks": rows}]}
    _, tasks = read_splits(load(recipe, overrides), splits)
    return [[task.data for _, task in tasks[name]] for name in BOTH]


@pytest.mark.parametrize(("count", "held_out"), [(49, 0), (50, 10), (100, 20), (1500, 200)])
def test_a_fifth_of_a_large_enough_set_is_held_out(tmp_path, count, held_out):
    train, test = split(tmp_path, sums(count))
    assert len(test) == held_out and sorted(row["answer"] for row in train + test) == list(range(1, count + 1))


def test_the_choice_depends_on_neither_seed_nor_order_nor_command(tmp_path):
    rows = sums(100)
    expected = {row["answer"] for row in split(tmp_path, rows)[1]}
    random.Random(0).shuffle(rows)
    assert {row["answer"] for row in split(tmp_path, rows, seed=3)[1]} == expected
    assert {row["answer"] for row in split(tmp_path, rows, ("eval",))[1]} == expected
    assert not {row["answer"] for row in split(tmp_path, rows, ("train",))[0]} & expected


def test_copies_stay_together_and_count_once(tmp_path):
    def with_copies(rows):
        return [*rows, *({**row, "prompt": f" {row['prompt'].upper()}", "source": "b"} for row in rows)]

    train, test = split(tmp_path, with_copies(sums(60)))
    assert len(test) == 24 and not {row["answer"] for row in train} & {row["answer"] for row in test}
    assert not split(tmp_path, with_copies(sums(40)))[1]


def test_tasks_that_all_have_one_prompt_are_told_apart_by_their_columns(tmp_path):
    train, test = split(tmp_path, [{"prompt": "Guess.", "answer": n} for n in range(60)] * 2)
    assert len(test) == 24 and not {row["answer"] for row in train} & {row["answer"] for row in test}


def test_the_user_may_choose(tmp_path):
    assert len(split(tmp_path, sums(10), **{"envs.0.hold_out": 3})[1]) == 3
    assert not split(tmp_path, sums(100), **{"envs.0.hold_out": 0})[1]
    assert list(map(len, split(tmp_path, sums(100), **{"envs.0.eval_tasks": sums(2)}))) == [100, 2]
    with pytest.raises(UserError, match="leaves none of the 10"):
        split(tmp_path, sums(10), **{"envs.0.hold_out": 10})
    with pytest.raises(UserError, match=r"eval.samples has no effect.*50 or more"):
        split(tmp_path, sums(10), **{"eval.samples": 2})


@pytest.mark.slow
def test_a_first_run_ends_in_a_verdict_and_keeps_its_split(project):
    project.tasks([{}] * 60)
    assert project.train("steps=1").verdict != "not_evaluated"
    project.hold_out(2)
    project.train("steps=2")
    tasks = {name: {e.task_id for e in project.episodes() if e.split == name} for name in BOTH}
    assert len(tasks["eval"]) == 12 + 2 and not tasks["eval"] & tasks["train"]


@pytest.mark.slow
def test_a_run_that_has_trained_on_all_its_tasks_goes_on_with_them(project):
    project.tasks([{}] * 60)
    project.train("steps=1", "envs.0.hold_out=0")
    assert "hold_out" not in json.dumps(project.events("start")[0]["identity"])  # as in runs of format 1
    report = project.train("steps=2")
    assert report.verdict == "not_evaluated" and len(project.events("step")) == 2


def test_examples_come_between_the_system_prompt_and_the_task():
    def texts(prompt):
        settings = AnswerSettings(system="s", examples=[["q", "a"]])
        return [message["content"] for message in settings.opening(Task("t", prompt))]

    user = {"role": "user", "content": "p"}
    assert texts("p") == ["s", "q", "a", "p"]
    assert texts([user]) == ["q", "a", "p"]
    assert texts([{"role": "system", "content": "own"}, user]) == ["own", "q", "a", "p"]
    assert texts([{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}, user]) == ["q", "a", "p"]


def test_the_quickstart_is_the_run_that_had_its_examples_in_its_tasks(tmp_path):
    def identity(**overrides):
        recipe, tasks = read_splits(load("quickstart", {"out": str(tmp_path), **overrides}), ("train",))
        (env,) = recipe.envs
        contents = [(task.id, env.content(env.with_examples(task))) for _, task in tasks["train"]]
        return fixed_keys(training_identity(recipe, [digest(contents)]))

    in_tasks = {"envs.0.tasks": "atoll.recipes.files:train", "envs.0.examples": None, "envs.0.system": None}
    assert identity() == identity(**in_tasks)
    assert identity() != identity(**{"envs.0.system": "Another."})
    assert identity() != identity(**{"envs.0.examples": [["q", "a"]]})
