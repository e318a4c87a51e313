"""Worked examples, lists of graders, a judge, a hosted model and a parent run, where one meets another."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import atoll
from atoll.cli import serve
from atoll.cli.export import export
from atoll.cli.text import describe_report
from atoll.config.load import load
from atoll.config.plan import Plan
from atoll.core.errors import UserError
from atoll.core.records import Episode, Task
from atoll.envs.file.layouts import to_standard_row
from atoll.envs.file.settings import FileSettings
from atoll.envs.file.stored import _deciding_score, _with_scores_of_roots
from atoll.run.seen_tasks import TrainingTasks
from atoll.tasks.leaks import has_fingerprint_among
from tests.rollout.test_judging import scoring
from tests.support.judges import endpoint

ROWS = [{"id": f"t{n}", "prompt": f"Say {n}.", "answer": str(n)} for n in range(4)]
EXAMPLES = {"system": "Be brief.", "examples": [["Say 9.", "nine"]]}


def correct(task, reply):
    return reply == task.data["answer"]


def brief(task, reply):
    return len(reply) < 5


def right_on_even_tasks(call):
    number = call.body["messages"][-1]["content"][4]
    message = {"role": "assistant", "content": "no" if int(number) % 2 else number}
    usage = {"prompt_tokens": 20, "completion_tokens": 3}
    return 200, {}, json.dumps({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})


@pytest.fixture
def hosted(tmp_path):
    """`hosted(**keys)` has a stand-in try `ROWS` as the training tasks of an environment with these keys."""

    def evaluate(**keys):
        recipe = {"out": tmp_path / "big", "eval": {"samples": 1}, "envs": [{"kind": "answer", "tasks": ROWS, **keys}]}
        with endpoint(right_on_even_tasks) as server:
            return atoll.evaluate(recipe | {"hosted": {"name": "big", "url": server.url, "split": "train"}})

    return evaluate


def plan_of(project, algorithm, *envs):
    recipe = {"out": project.folder / "next", "model": project.values["model"], "algorithm": {"name": algorithm}}
    return Plan.make(load(recipe | {"envs": envs}), ("train", "eval"))


def exported(run, capsys):
    capsys.readouterr()
    export(run, format="chat", solved=True)
    file = Path(run).with_suffix(".jsonl")
    file.write_text(capsys.readouterr().out)
    return file


def answers(plan):
    rows = [row for _, row in plan.tasks["train"]]
    return [[message["content"] for message in row.data["answers"][0]] for row in rows]


@pytest.mark.parametrize("weight", [1, -0.1])
def test_the_first_grader_decides_which_episodes_are_fine_tuned_on(hosted, project, weight):
    report = hosted(grader=[correct, {"kind": brief, "weight": weight}])
    assert answers(plan_of(project, "sft", {"kind": "file", "tasks": report.out})) == [["0"], ["2"]]
    assert "Grader correct: on training tasks 0.500" in describe_report(report)


def test_a_child_with_its_roots_reward_is_decided_by_the_roots_first_grader():
    root = Episode("r", "t", "g", reward=1.0, info={"graders": {"correct": 0.0, "brief": 1.0}})
    shares = Episode("a", "t", "g", parent="r", reward=1.0, info={"judge": "root"})
    episodes = _with_scores_of_roots([root, shares, replace(shares, info={"judge": "agent"})])
    assert [_deciding_score(episode, "correct", paired=False) for episode in episodes] == [0, 0, 1]


def test_the_replies_of_examples_are_not_fine_tuned_on_by_way_of_an_export(hosted, project, capsys):
    plan = plan_of(project, "sft", {"kind": "file", "tasks": exported(hosted(**EXAMPLES).out, capsys)})
    assert answers(plan) == [["0"], ["2"]]
    _, row = plan.tasks["train"][0]
    assert [message["content"] for message in row.prompt] == ["Be brief.", "Say 9.", "nine", "Say 0."]


@pytest.mark.parametrize("count", [0, 2, 1.5, "one", True])
def test_a_wrong_number_of_prompt_messages_is_refused(count):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    row = {"messages": messages, "prompt_messages": count}
    assert to_standard_row(row, pairs=False)["answers"] == [messages[1:]]  # the user's own column is not read
    with pytest.raises(ValueError, match="`prompt_messages` must be"):
        to_standard_row(row | {"task_id": "t", "task_hash": "h"}, pairs=False)


@pytest.mark.parametrize("by_export", [False, True])
@pytest.mark.parametrize(("first", "second"), [({}, {}), (EXAMPLES, {}), ({}, EXAMPLES)])
def test_a_task_that_the_rows_came_from_is_not_held_out(hosted, project, capsys, by_export, first, second):
    run = hosted(**first).out
    rows = {"kind": "file", "tasks": exported(run, capsys) if by_export else run}
    plan = plan_of(project, "sft", rows, {"kind": "answer", "eval_tasks": ROWS, **second})
    assert plan.held_out_duplicates == {"trained_on": [True, False, True, False]}

    # Nor is it in a run that goes on from the fine-tuned model.
    drawn = [Episode("e", row.id, "g", "file") for _, row in plan.tasks["train"]]
    child = plan_of(project, "grpo", {"kind": "answer", "tasks": [{"prompt": "?", "answer": 1}], "eval_tasks": ROWS})
    seen = has_fingerprint_among(TrainingTasks(plan).fingerprints(drawn), child.comparable_held_out())
    assert seen == [True, False, True, False]


def test_the_task_that_a_row_came_from_is_no_part_of_what_a_resume_compares():
    def content(**data):
        return FileSettings().content(Task("t", "p", {"answers": [], **data}))

    assert content(task_hash="abc") == content()


def test_the_judge_sees_examples_as_part_of_the_task(hosted):
    with endpoint(scoring()) as judge:
        hosted(judge={"name": "judge", "url": judge.url}, **EXAMPLES)
    asked = next(json.loads(call.text) for call in judge.calls if "Say 0." in call.text)
    assert asked["task"] == [{"system": "Be brief."}, {"user": "Say 9."}, {"assistant": "nine"}, {"user": "Say 0."}]
    assert list(asked["attempts"].values()) == [[{"final_answer": "0"}]]


@pytest.mark.slow
def test_a_ranking_judge_does_too_and_the_card_and_serve_have_them(project, monkeypatch):
    with endpoint(scoring()) as server:
        judge = {"name": "/models/wise", "url": server.url, "mode": "rank"}
        env = {"kind": "answer", "tasks": ROWS, "judge": judge, **EXAMPLES}
        report = atoll.train(project.values | {"out": project.out, "steps": 1, "envs": [env]})
    asked = [json.loads(call.text) for call in server.calls]
    assert asked and all(len(each["task"]) == 4 and "nine" not in str(each["attempts"]) for each in asked)
    card = Path(report.model, "README.md").read_text()
    assert "The reward in answer is the opinion of another model, `wise`." in card
    assert "after a system prompt and worked examples" in card and "nine" not in card

    async def stop_at_once(*arguments, opening, **keywords):
        raise UserError(str([message["content"] for message in opening]))

    monkeypatch.setattr(serve, "serve", stop_at_once)
    with pytest.raises(UserError, match=r"\['Be brief.', 'Say 9.', 'nine'\]"):
        serve.serve_model({"name": report.out}, {}, 1.0, 4, None, print)


@pytest.mark.parametrize("envs", [[{"system": "Be brief."}], [EXAMPLES, {}], [EXAMPLES, EXAMPLES | {"system": "Hi."}]])
def test_serve_adds_nothing_unless_every_environment_has_the_same_examples(envs):
    assert not serve._opening({"envs": [{"kind": "answer", **env} for env in envs]})


def test_a_reward_for_length_counts_a_hosted_models_tokens(hosted):
    length = atoll.from_trl(lambda completion_ids: [len(completion_ids[0])])
    assert hosted(grader=[correct, {"kind": length, "name": "length"}]).graders["length"] == {"before": 3}


@pytest.mark.slow
def test_a_graders_held_out_mean_leaves_out_what_was_trained_on(project):
    grader = [brief, {"kind": lambda task, reply: int(task.data["answer"]), "name": "number"}]
    env = {"kind": "answer", "tasks": ROWS[:2], "eval_tasks": ROWS, "grader": grader}
    report = atoll.train(project.values | {"out": project.out, "steps": 1, "envs": [env]})
    assert report.tasks == 2 and report.graders["number"]["after"] == 2.5


@pytest.mark.slow
def test_a_divided_set_is_announced_and_findings_name_it(project, capsys):
    env = {"kind": "answer", "tasks": [{"prompt": f"Say {n}.", "answer": n} for n in range(4)] * 2, "hold_out": 2}
    text = describe_report(atoll.train(project.values | {"out": project.out, "steps": 1, "envs": [env]}))
    assert "Held out: 2 tasks of envs.0.tasks" in capsys.readouterr().err
    assert "Take the copies out of envs.0.tasks" in text and "after 1 step\n" in text


def test_a_hosted_model_with_no_success_gives_no_rows(hosted, project):
    report = hosted(grader=[lambda task, reply: 0, brief])
    with pytest.raises(UserError, match="has no train episode"):
        plan_of(project, "sft", {"kind": "file", "tasks": report.out})
