"""Whole runs of `sft`, `dpo` and `distill`, and the rows that they read."""

import csv
import json
import math
import shutil

import pyarrow
import pyarrow.parquet
import pytest
import tomli_w

import atoll
from atoll.algorithms.samples import to_samples
from atoll.cli.text import describe_report
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.plan import Plan
from atoll.core.errors import UserError
from atoll.core.records import Episode
from atoll.envs.file.turns import to_turns
from atoll.report.display import Display
from tests.support import chats
from tests.support.models import tiny_model

U, A, B = chats.user("Q"), {"role": "assistant", "content": "yes"}, {"role": "assistant", "content": "no"}
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
YES, NO = f"{ASKED}[yes<|im_end|>]", f"{ASKED}[no<|im_end|>]"
CALL = {"id": "c", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}


@pytest.fixture
def files(project):
    def write(name, rows, held_out=(), **algorithm):
        project.values = {key: project.values[key] for key in ("out", "steps", "model")}
        project.values["algorithm"] = {"name": name, "tasks_per_step": 4, "lr": 1e-2, **algorithm}
        env = {"kind": "file"}
        for key, each in {"tasks": rows, "eval_tasks": held_out}.items():
            if each:
                env[key] = f"{key}.jsonl"
                (project.folder / env[key]).write_text("\n".join(map(json.dumps, each)))
        project.path.write_text(tomli_w.dumps(project.values | {"envs": [env]}))
        return project

    return write


def plan(project, *words):
    return Plan.make(load(project.path, parse_overrides(words)), ("train", "eval"))


def shown(task, renderer):
    """Each row that the learner would get, with brackets round what is trained."""
    texts = []
    for turns in to_turns(task, renderer):
        for row in to_samples(Episode("", "", "", turns=turns), 1.0):
            marked = (
                f"[{renderer.decode([id])}]" if n in row.positions else renderer.decode([id])
                for n, id in enumerate(row.ids)
            )
            texts.append("".join(marked).replace("][", ""))
    return texts


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("sft", {"messages": [U, A]}, [YES]),
        ("sft", {"Messages": [U, A, U], "prompt": "Q"}, [YES]),
        ("sft", {"messages": [U, A, U, B]}, [f"{YES}\n{NO}"]),
        ("sft", {"prompt": "Q", "completion": "yes"}, [YES]),
        ("sft", {"prompt": [U, A, U], "completion": [B]}, [f"{ASKED}yes<|im_end|>\n{NO}"]),
        ("sft", {"prompt": "Q", "completion": "<|im_end|>"}, [f"{ASKED}[<|im_end|><|im_end|>]"]),
        ("sft", {"text": "abc"}, ["a[bc<|im_end|>]"]),
        ("dpo", {"prompt": "Q", "chosen": "yes", "rejected": "no"}, [YES, NO]),
        ("dpo", {"prompt": [U], "chosen": [A], "rejected": [B]}, [YES, NO]),
        ("dpo", {"chosen": [U, A], "rejected": [U, B]}, [YES, NO]),
        ("dpo", {"prompt": "Q", "chosen": [U, A], "rejected": [U, B]}, [YES, NO]),
        ("dpo", {"chosen": "sky: blue", "rejected": "sky: red"}, ["sky: [blue<|im_end|>]", "sky: [red<|im_end|>]"]),
    ],
)
def test_each_layout_trains_the_assistant_alone_in_every_format(files, name, row, expected):
    project = files(name, [row])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), project.folder / "rows.parquet")
    with (project.folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [row, [each if isinstance(each, str) else json.dumps(each) for each in row.values()]]
        )
    for file in ("tasks.jsonl", "rows.parquet", "rows.csv"):
        made = plan(project, f"envs.0.tasks={project.folder / file}")
        assert shown(made.tasks["train"][0][1], made.renderer) == expected


@pytest.mark.parametrize("family", chats.FAMILIES)
def test_with_tools_each_reply_is_trained_once_after_the_gateways_own_prompt(files, family):
    said = [U, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "a.txt"}, A, U, B]
    task = plan(files("sft", [{"messages": said, "tools": json.dumps([chats.BASH])}])).tasks["train"][0][1]
    renderer, history = chats.renderer(family), task.prompt + task.data["answers"][0]
    episode = Episode("", "", "", turns=to_turns(task, renderer)[0])
    for index, (at, turn) in enumerate(zip((1, 3, 5), episode.turns, strict=True)):
        assert episode.prompt_ids(index) == renderer.encode(renderer.render(history[:at], [chats.BASH]))
        assert [id in renderer.stop_ids for id in turn.completion_ids].index(True) == len(turn.completion_ids) - 1
    thinking = renderer.render([U]).rstrip().endswith("<think>")
    (_, _, calls), (_, reply, _) = (renderer.parse(t.text, [chats.BASH], thinking, False) for t in episode.turns[:2])
    assert [call.arguments for call in calls] == [{"command": "ls"}] and reply.strip() == "yes"
    assert sum(len(row.positions) for row in to_samples(episode, 1)) == sum(
        len(t.completion_ids) for t in episode.turns
    )


@pytest.mark.parametrize(
    ("name", "row", "words", "message"),
    [
        ("dpo", {"prompt": "Q", "chosen": "yes"}, "", "line 1: a pair needs both sides, but `rejected` is missing"),
        ("dpo", {"prompt": "Q", "chosen": " ", "rejected": "no"}, "", "`chosen` is missing or empty"),
        ("dpo", {"chosen": [U, A], "rejected": [U]}, "", "do not start with the same|no message from the assistant"),
        ("dpo", {"prompt": "", "chosen": "yes", "rejected": "no"}, "", "`prompt` is empty"),
        ("dpo", {"chosen": "yes", "rejected": "no"}, "", "there is no `prompt`"),
        ("sft", {"prompt": "Q", "completion": "A", "label": False}, "", "`label` is false"),
        ("sft", {"messages": [U, A | {"weight": 0}]}, "", "has weight 0"),
        ("sft", {"messages": [U, A], "system": "Be brief."}, "", "`system` is not read"),
        ("sft", {"text": ["a", "b"]}, "", "`text` must be text"),
        ("dpo", {"chosen": [U, A], "rejected": [U, A]}, "sampler.kind=vllm", "sampler.kind has no effect"),
        ("sft", {"prompt": "Q"}, "", "`completion` is missing"),
        ("sft", {"question": "Q"}, "", "a row needs `messages`.*this has question"),
        ("sft", {"messages": [U]}, "", "`messages` has no message from the assistant"),
        ("sft", {"messages": [{"role": "robot"}]}, "", "the role 'robot' is not supported"),
        ("sft", {"messages": [U, {"role": "assistant", "text": "yes"}]}, "", "message 2 of `messages` needs `content`"),
        ("sft", {"messages": [U, A], "tools": "bash"}, "", "`tools` is not a list"),
        ("sft", {"text": "a" * 50}, "sampling.context=40", "line 1: the row takes 51 tokens, over the context of 40"),
        ("sft", {"text": "ab"}, "algorithm.group_size=2", "group_size has no effect"),
        ("sft", {"text": "ab"}, "sampling.temperature=0.5", "sampling.temperature has no effect"),
        ("sft", {"text": "ab"}, "max_lag=1", "max_lag has no effect"),
        ("sft", {"text": "ab"}, "envs.0.threshold=0.5", "threshold has no effect"),
        ("sft", {"text": "ab"}, "envs.0.kind=shell", 'sft trains only on kind = "file"'),
        ("grpo", {"text": "ab"}, "", 'kind = "file" needs algorithm.name'),
        ("dpo", {"text": "ab"}, "algorithm.ipo=true algorithm.label_smoothing=0.1", "no effect with ipo"),
        ("distill", {"text": "ab"}, "", "algorithm.teacher is missing"),
        ("distill", {"text": "ab"}, "algorithm.teacher=t lora.rank=2 tinker={} model.precision=", "teacher cannot be"),
        ("sft", {"text": "ab"}, "algorithm.entropy=1 lora.rank=2 tinker={} model.precision=", "entropy cannot be"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(files, name, row, words, message):
    with pytest.raises(UserError, match=message):
        plan(files(name, [row]), *words.split())


def test_a_teacher_with_another_vocabulary_is_refused(files, models, tmp_path):
    teacher = shutil.copytree(models(), tmp_path / "teacher")
    shutil.copy(chats.folder("smollm2") / "tokenizer.json", teacher)
    with pytest.raises(UserError, match="has another vocabulary than the student"):
        plan(files("distill", [{"text": "ab"}], teacher=str(teacher)))


def rows(numbers, **answers):
    return [{"prompt": f"row {number}", **answers} for number in numbers]


@pytest.mark.slow
def test_sft_lowers_held_out_loss_resumes_exactly_and_gets_the_usual_verdict(files, capsys):
    project = files("sft", rows(range(10), completion="aaa"), rows(range(10, 14), completion="aaa"))
    (project.folder / "play.jsonl").write_text("\n".join(map(json.dumps, rows(range(20, 40)))))
    words = ["envs.1.kind=tests.support.runs:Environment", f"envs.1.eval_tasks={project.folder / 'play.jsonl'}"]
    words += [
        "envs.1.threshold=0.99",
        "sampling.max_tokens=4",
        "agent.max_turns=1",
        "eval.samples=1",
        "repeatable=true",
    ]
    report = project.train("steps=16", *words, watcher=Display(True))
    assert report.held_out["after"]["loss"] < report.held_out["before"]["loss"] / 4
    assert (report.verdict, report.policy_changed, report.train_reward_first) == ("improved", True, None)
    assert "Held-out rows, loss: " in describe_report(report) and "Step 16/16  loss " in capsys.readouterr().err
    assert project.events("step")[-1]["account"].items() >= {"drawn": 64, "trained": 64, "pending": 0}.items()
    for steps in (7, 16):
        resumed = project.train(f"steps={steps}", f"out={project.folder / 'twice'}", *words)
    assert project.state(project.folder / "twice") == project.state() and resumed.held_out == report.held_out
    again = atoll.evaluate(project.path, checkpoint=project.out)
    assert again.held_out == report.held_out and again.before is None


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", "lora.rank=4 algorithm.label_smoothing=0.1", "algorithm.ipo=true"])
def test_dpo_starts_at_its_known_loss_and_raises_held_out_accuracy(files, words):
    pair = {"chosen": "yes", "rejected": "never"}
    project = files("dpo", rows(range(10), **pair), rows(range(10, 20), **pair), lr=1e-3)
    report, steps = project.train("steps=4", *words.split()), project.events("step")
    assert steps[0]["loss"] == pytest.approx(25 if "ipo" in words else math.log(2), rel=1e-4)
    assert [each["preference_accuracy"] for each in report.held_out.values()] == [0.5, 1.0]
    assert report.verdict == "not_evaluated" and steps[0]["computed_tokens"] < 0.6 * steps[0]["flat_tokens"]
    assert [(e.reward, e.advantage) for e in project.episodes()[:2]] == [(None, 1), (None, -1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "",
        "lora.rank=8 algorithm.divergence=reverse_kl algorithm.temperature=2 algorithm.cross_entropy=0.01",
        "algorithm.on_policy=true sampling.max_tokens=4 algorithm.group_size=16",
    ],
)
def test_distillation_lowers_held_out_kl(files, tmp_path, words):
    teacher = tiny_model(tmp_path / "teacher", "qwen3", seed=1, vocab_size=264)  # padded, as real ones are
    both = rows(range(20), completion="abc"), rows(range(20, 30), completion="abc")
    report = files("distill", *both, teacher=str(teacher), lr=3e-3).train("steps=12", *words.split())
    assert report.held_out["after"]["kl_to_teacher"] < 0.9 * report.held_out["before"]["kl_to_teacher"]


@pytest.mark.slow
def test_a_runs_good_episodes_are_trained_on_as_they_were_stored(project, files):
    project.train("steps=3", f"out={project.folder / 'source'}")
    stored = {each.id: each for each in project.episodes(project.folder / "source")}
    words = [f"envs.0.tasks={project.folder / 'source'}", "envs.0.threshold=0.5"]
    good = {id for id, each in stored.items() if each.reward >= 0.5}
    assert {task.id for _, task in plan(files("sft", []), *words).tasks["train"]} == good != set(stored)
    project.train(*words)
    for episode in project.episodes():
        ours, theirs = ([(r.ids, r.positions) for r in to_samples(e, 1)] for e in (episode, stored[episode.task_id]))
        assert ours == theirs
    for _, task in plan(files("dpo", []), *words).tasks["train"]:
        group = sorted((e for e in stored.values() if e.group == stored[task.id].group), key=lambda e: e.reward)
        assert stored[task.id].reward == group[-1].reward
        assert task.data["answers"][1][0]["completion_ids"] == group[0].turns[0].completion_ids
    with pytest.raises(UserError, match="has no train episode with a reward of 2 or more"):
        plan(project, words[0], "envs.0.threshold=2")
