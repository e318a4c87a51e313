"""Columns under other names, and data sets of the hub."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError
from atoll.tasks.read import read_tasks

COLUMNS = {"prompt": "question", "answer": "reward_model.ground_truth"}
ROW = {"question": "1+1", "reward_model": {"ground_truth": "2"}}


def read(source, columns=COLUMNS):
    return read_tasks(str(source), lambda _: None, columns=columns)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROW),
        json.dumps({"rows": [ROW]}),
        'Question ;Reward_Model\n1+1;"{""ground_truth"": ""2""}"',
        "question,reward_model.ground_truth\n1+1,2",
        '{"prompt": "1+1", "answer": "2"}',
        json.dumps(ROW | {"Answer": "another"}),
    ],
)
def test_columns_are_found_in_any_format(tmp_path, text):
    (tmp_path / "tasks").write_text(text)
    [task] = read(tmp_path / "tasks")
    assert (task.prompt, task.data["answer"]) == ("1+1", "2")


@pytest.mark.parametrize("key", COLUMNS)
def test_a_column_that_no_row_has_is_named(tmp_path, key):
    (tmp_path / "tasks").write_text(json.dumps(ROW))
    with pytest.raises(UserError, match=f"found no column 'typo' for `{key}`"):
        read(tmp_path / "tasks", COLUMNS | {key: "typo"})


def test_a_misspelt_column_does_not_fall_back_on_the_key_itself(tmp_path):
    (tmp_path / "tasks").write_text(json.dumps({"prompt": "1+1", "answer": "two", "solution": "2"}))
    with pytest.raises(UserError, match="found no column 'soluton' for `answer`, but 'solution'"):
        read(tmp_path / "tasks", {"answer": "soluton"})
    (tmp_path / "tasks").write_text(json.dumps({"prompt": "1+1", "answer": "2", "Incorrect Answer 1": "3"}))
    assert read(tmp_path / "tasks", {"answer": "Correct Answer"})[0].data["answer"] == "2"


def test_a_recipe_keeps_a_hub_name_and_takes_columns_as_overrides():
    recipe = load("quickstart", parse_overrides(["envs.0.tasks=hub:a/b:main:train", "envs.0.columns.prompt=q"]))
    assert (recipe.envs[0].tasks, recipe.envs[0].columns) == ("hub:a/b:main:train", {"prompt": "q"})


@pytest.mark.slow
def test_a_hub_set_is_read_by_the_real_library(tmp_path, monkeypatch):
    """The library takes a folder named like a repository in its place."""
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "owner/name").mkdir(parents=True)
    for split, count in [("train", 300), ("test", 2)]:
        pq.write_table(pa.Table.from_pylist([ROW] * count), folder / f"{split}.parquet")
    sizes = [len(read(f"hub:owner/name:{tail}")) for tail in ("train", "default:test", "train[:5]")]
    assert sizes == [300, 2, 5] and read("hub:owner/name:test")[0].data["answer"] == "2"
    with pytest.raises(UserError, match='Unknown split "valid"'):
        read("hub:owner/name:valid")
    with pytest.raises(UserError, match="write hub:OWNER/NAME:SPLIT"):
        read("hub:owner/name")
