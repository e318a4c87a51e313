"""`atoll data prepare`."""

import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import atoll
from atoll.cli.prepare import prepare
from atoll.core.errors import UserError
from atoll.tasks.read import read_tasks, source_rows
from atoll.tasks.values import canonical_json
from tests.support.pictures import noise, saved


def run(folder, rows, name="out", **options):
    source = folder / "rows.jsonl"
    if isinstance(rows, pa.Table):
        pq.write_table(rows, source)
    else:
        source.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    prepare(str(source), out=folder / name, **options)
    return [read(folder / name / f"{side}.parquet") for side in ("train", "eval")]


def read(file):
    return read_tasks(str(file), lambda _: None) if file.exists() else []


def reasons(folder):
    return Counter(json.loads(line)["reason"].split(":")[0] for line in (folder / "dropped.jsonl").open())


@pytest.mark.parametrize(("reward", "env"), [("reward_model", "data_source"), ("reward_spec", "env_class")])
def test_the_layouts_of_verl_and_skyrl(tmp_path, reward, env):
    rows = [
        {
            "data_source": "mixed",
            env: f"Set/{n % 2}",
            "prompt": [{"role": "user", "content": f"{n % 40} + 1"}],
            reward: {"ground_truth": str(n % 40 + 1)},
            "extra_info": {"index": n},
        }
        for n in range(50)
    ]
    train, held = run(tmp_path, pa.Table.from_pylist(rows))
    assert Counter(task.data["env"] for task in held) == {"Set/0": 2, "Set/1": 2} and len(train) == 36
    assert all(int(task.prompt[0]["content"].split()[0]) + 1 == int(task.data["answer"]) for task in train)
    assert read(tmp_path / "out/eval.set-1.parquet") == [task for task in held if task.data["env"] == "Set/1"]
    assert reasons(tmp_path / "out") == {"a duplicate": 10}


def test_it_says_what_it_dropped_and_why(tmp_path, capsys):
    text = "Question;Level;id\na  b;easy;1\n a b;Easy.;2\n;easy;3\nc;hard;4\nd;easy;1\ne;easy;5"
    (source := tmp_path / "rows.csv").write_text(text)
    columns = ["prompt=question", "difficulty=level"]
    prepare(str(source), out=tmp_path / "out", column=columns, difficulty=["easy"], cap=["rows=2"])
    assert reasons(tmp_path / "out") == dict.fromkeys(
        ["a duplicate", "not a task", "another difficulty", "over the cap"], 1
    )
    told = capsys.readouterr().out
    assert (
        "rows.csv, line 4: `prompt` is empty" in told
        and "line 5: 'hard'" in told
        and "rows: 1 to train on, 1 held out" in told
    )
    assert "1 had the id of another task" in told


@pytest.mark.slow
def test_two_processes_give_what_one_does(tmp_path, monkeypatch):
    rows = [{"question": f"task {n % 1100}"} if n % 100 else {} for n in range(1200)]
    whole = run(tmp_path, rows, "whole", column=["prompt=question"])
    monkeypatch.setattr("atoll.tasks.prepare.PARALLEL_BYTES", 0)
    monkeypatch.setattr("atoll.tasks.prepare.BATCH_ROWS", 70)
    assert run(tmp_path, rows, column=["prompt=question"]) == whole
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "dropped.jsonl",
        "eval.parquet",
        "train.parquet",
    ]
    assert reasons(tmp_path / "out") == {"not a task": 12, "a duplicate": 99}
    with pytest.raises(UserError, match="line 2: not valid JSON"):
        run(tmp_path, '{"prompt": "a"}\n{', "broken")


@pytest.mark.slow
def test_two_processes_share_parquet_files_and_the_columns_that_they_find(tmp_path, monkeypatch):
    sources = [str(tmp_path / f"{name}.parquet") for name in "ab"]
    for name in sources:
        gold = ["1" if n == 250 and name == sources[0] else None for n in range(530)]  # in the second process's share
        pq.write_table(pa.table({"prompt": [f"{name} {n}" for n in range(530)], "gold": gold}), name)
    prepare(*sources, out=tmp_path / "whole", column=["answer=gold"])
    monkeypatch.setattr("atoll.tasks.prepare.PARALLEL_BYTES", 0)
    monkeypatch.setattr("atoll.tasks.prepare.BATCH_ROWS", 200)
    prepare(*sources, out=tmp_path / "out", column=["answer=gold"])
    for side in ("train.parquet", "eval.parquet"):
        assert read(tmp_path / "out" / side) == read(tmp_path / "whole" / side)
    assert not reasons(tmp_path / "out")


def test_parquet_rows_that_are_not_wanted_are_not_converted(tmp_path):
    pq.write_table(pa.table({"prompt": [*map(str, range(1000))]}), source := tmp_path / "rows.parquet")
    rows = list(source_rows(str(source), ["prompt"], lambda index: index == 500))
    assert len(rows) == 1000 and rows[500] == ("row 501", {"prompt": "500"})
    assert sum(row is not None for _, row in rows) < 100


def test_a_later_batch_may_bring_a_column_or_another_kind_of_value(tmp_path, monkeypatch):
    monkeypatch.setattr("atoll.tasks.prepare.BATCH_ROWS", 1)
    chat = [{"role": "user", "content": "a"}]
    rows = [{"prompt": chat, "answer": 1}, {"prompt": "b", "answer": "1"}, {"prompt": "c", "answer": 1.5, "new": True}]
    train, _ = run(tmp_path, [{}, *rows], eval_share=0)
    assert [{key: value for key, value in task.data.items() if key not in ("id", "env")} for task in train] == rows


def test_a_kept_task_gets_an_id_of_its_own_and_a_dropped_one_is_logged_by_its_sources(tmp_path):
    train, _ = run(tmp_path, [{"id": "same", "prompt": f"task {n}"} for n in range(6)], eval_share=0, cap=["3"])
    assert len({task.id for task in train}) == 3
    assert [json.loads(line)["id"] for line in (tmp_path / "out/dropped.jsonl").open()] == ["same"] * 3


def test_a_header_in_capitals_means_the_same(tmp_path):
    train, _ = run(tmp_path, pa.table({"PROMPT": [*"aab"], "ENV": [*"xxy"], "Index": [1, 2, 3]}), eval_share=0)
    assert [(task.prompt, task.data["env"], "ENV" in task.data) for task in train] == [
        ("a", "x", False),
        ("b", "y", False),
    ]


def test_a_column_that_no_row_has_is_a_mistake(tmp_path):
    with pytest.raises(UserError, match="found no column 'gold' for `answer`"):
        run(tmp_path, [{"prompt": "1+1", "answer": "two"}], column=["answer=gold"])


def test_two_sets_with_the_same_ids_keep_their_own_pass_rates(project):
    rows = [{"id": 1, "prompt": f"task {reward}", "reward": reward} for reward in (1, 0)]
    for n, row in enumerate(rows):
        (project.folder / f"{n}.jsonl").write_text(json.dumps(row))
    envs = [project.values["envs"][0] | {"eval_tasks": str(project.folder / f"{n}.jsonl")} for n in range(2)]
    atoll.evaluate(project.path, {"envs": envs, "eval.samples": 1})
    for band, kept in (("1:1", "task 1"), ("0:0", "task 0")):
        train, _ = run(project.folder, rows, band, measured=str(project.out), pass_rate=band, eval_share=0)
        assert [task.prompt for task in train] == [kept]


values = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('aé😀\n" '),
    lambda inner: (
        st.lists(inner | st.none(), max_size=2) | st.dictionaries(st.text("ab"), inner | st.none(), max_size=2)
    ),
    max_leaves=4,
)


@given(values)
def test_ids_are_hashed_from_json_as_the_standard_library_writes_it(value):
    assert canonical_json(value) == json.dumps(value, sort_keys=True, ensure_ascii=False)


@settings(max_examples=25)
@given(st.lists(st.dictionaries(st.sampled_from("xyz"), values), min_size=1, max_size=5))
def test_every_value_comes_back_as_it_went_in(tmp_path_factory, extras):
    rows = [{"id": str(n), "prompt": f"task {n}", "env": "e", **extra} for n, extra in enumerate(extras)]
    train, _ = run(tmp_path_factory.mktemp("rows"), rows, eval_share=0)
    assert [json.dumps(task.data, sort_keys=True) for task in train] == [
        json.dumps(row, sort_keys=True) for row in rows
    ]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 20), st.sampled_from("abc")), min_size=1, max_size=60), st.integers(0, 99))
def test_no_prompt_is_on_both_sides_and_the_order_of_rows_does_not_matter(tmp_path_factory, picks, seed):
    rows = [{"prompt": f"{'qQ'[n % 2]}  {pick}", "env": env, "answer": n} for n, (pick, env) in enumerate(picks)]
    rows.append({"prompt": "alone", "env": "z"})
    folder = tmp_path_factory.mktemp("rows")
    train, held = run(folder, rows, eval_share=0.3, seed=seed)
    assert not {task.prompt.lower() for task in train} & {task.prompt.lower() for task in held}
    assert len(train + held) == len(rows)
    again = run(folder, random.Random(seed).sample(rows, len(rows)), "again", eval_share=0.3, seed=seed)[1]
    assert {task.id for task in again} == {task.id for task in held}


def test_tasks_with_one_prompt_are_told_apart_by_their_images_or_a_named_column(tmp_path):
    for n in range(10):
        (tmp_path / f"{n}.png").write_bytes(saved(noise(n % 5)))
    train, held = run(tmp_path, [{"prompt": "What is <image>?", "image": f"{n}.png"} for n in range(10)])
    assert (len(train), len(held), len({task.images for task in train + held})) == (4, 1, 5)
    rows = [{"prompt": "Guess.", "secret": n} for n in range(10)]
    assert [len(run(tmp_path, rows, f"o{len(same)}", same=same)[1]) for same in ([], ["secret"])] == [0, 1]


def test_a_measured_pass_rate_filters_only_the_training_side(project):
    rewards = [{"reward": 0}, {"reward": 1}, {"outage": True}] * 4 + [{}] * 8
    project.tasks(rewards, "eval_tasks")
    atoll.evaluate(project.path, {"envs.0.threshold": 0.5, "eval.samples": 8})
    text = (project.folder / "test.jsonl").read_text()
    train, held = run(project.folder, text, measured=str(project.out), eval_share=0.4)
    assert train and not any(task.data.keys() & {"reward", "outage"} for task in train)
    assert held == run(project.folder, text, "unfiltered", eval_share=0.4)[1]
    assert reasons(project.folder / "out").keys() == {
        f"pass rate {why}" for why in ("too low", "too high", "not measured")
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"column": ["answer=typo"]}, "found no column 'typo'"),
        ({"column": ["answer"]}, "KEY=COLUMN"),
        ({"same": ["typo"]}, "no row has the column 'typo'"),
        ({"cap": ["typo=1"]}, "the environments are rows"),
        ({"cap": ["0"]}, "no task is left"),
        ({"difficulty": ["esay"]}, "The labels are easy"),
        ({"eval_share": 1}, "below 1"),
        ({"pass_rate": "0:1"}, "needs --measured"),
        ({"name": "rows.jsonl/out"}, "not a folder that you can write to"),
        ({"name": "."}, "new or empty"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, options, cause):
    with pytest.raises(UserError, match=cause):
        run(tmp_path, [{"prompt": "a", "difficulty": "easy"}], **options)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]
