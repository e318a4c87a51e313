import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import UserError
from atoll.tasks import formats, read
from atoll.tasks.read import read_tasks

ROWS = [
    {"prompt": 'Say "é", then;\nstop', "files": {"a.txt": "1\r\n"}, "answer": 4},
    {"prompt": "Two", "files": {"b/C.txt": ""}, "answer": 2.5},
]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, delimiter=",", header=str):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(header, rows[0]))
    writer.writerows(
        [json.dumps(v) if isinstance(v, dict | list) else v for v in map(row.get, rows[0])] for row in rows
    )
    return text.getvalue()


def parquet(rows, schema=None):
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows, schema), data)
    return data.getvalue()


def load(content, name="tasks", check=lambda task: None):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_tasks(f"{folder}/{name}", check)


MAPS = pa.schema({"prompt": pa.string(), "files": pa.map_(pa.string(), pa.string()), "answer": pa.float64()})
FORMS = {
    "bom, crlf, blank lines": "\ufeff\r\n" + lines(ROWS).replace("\n", "\r\n\r\n"),
    "joined files": "\ufeff" + lines(ROWS[:1]) + "\ufeff" + lines(ROWS[1:]),
    "utf-16": lines(ROWS).encode("utf-16"),
    "utf-16 with no mark": table(ROWS).encode("utf-16-be"),
    "gzip": gzip.compress(lines(ROWS).encode()),
    "list": json.dumps(ROWS, indent=2),
    "wrapped list": json.dumps({"version": 1, "tasks": ROWS}),
    "csv": table(ROWS),
    "semicolons": "sep=;\r\n" + table(ROWS, ";", str.upper),
    "tabs": table(ROWS, "\t", lambda name: f" {name.title()} "),
    "a space after each delimiter": table(ROWS, "|").replace("|", "| "),
    "fenced csv": f"```csv\n{table(ROWS)}```\n",
    "fenced lines": f"```\n{lines(ROWS)}```",
    "title and empty rows": "My tasks,,\n\n" + table(ROWS) + ",,\n\n",
    "parquet structs": parquet(ROWS),
    "parquet maps, gzipped": gzip.compress(parquet(ROWS, MAPS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tasks(form):
    tasks = load(FORMS[form])
    assert [task.id for task in tasks] == [task.id for task in load(lines(ROWS))]
    assert [{**task.data, "answer": float(task.data["answer"])} for task in tasks] == ROWS


def test_ids():
    assert load('{"prompt": "a"}')[0].id == "b4199e33255d"  # runs and their checkpoints name tasks by it
    rows = [{"prompt": "a"}, {"prompt": "a"}, {"prompt": "a", "id": 7.0}, {"prompt": "a", "ID": "007"}]
    assert [task.id for task in load(lines(rows))] == ["b4199e33255d", "b4199e33255d-2", "7", "007"]


def test_tool_schemas_come_back_from_parquet_as_they_went_in():
    def tool(**properties):
        return {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}

    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "tools": [tool(city={"type": "string", "enum": ["x"]})]},
        {"prompt": [{"role": "user", "content": "b", "name": "n"}], "tools": [tool(n={"minimum": 0}), tool()]},
    ]
    assert [task.data for task in load(parquet(rows))] == rows
    assert [task.prompt for task in load(table(rows))] == [row["prompt"] for row in rows]
    assert [task.id for task in load(table(rows))] == [task.id for task in load(parquet(rows))]


def test_a_prompt_that_looks_like_json_stays_text():
    assert [task.prompt for task in load('prompt\n"[1, 2] sorted?"\n{a}\n')] == ["[1, 2] sorted?", "{a}"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no tasks"),
        ("[]", "holds no tasks"),
        ("prompt,answer\n", "holds no tasks"),
        ('{"prompt": "a"}\n\n{"prompt": "b",}', "line 3: not valid JSON"),
        ('{"prompt": "a"}\n{"prompt": "b\n{"prompt": "c"}', "line 2: not valid JSON"),
        ('[\n{"prompt": "a"},\n3]', r"line 3 \(row 2\): a task must be an object"),
        ('[{"prompt": "a"},', "not closed"),
        ('{"question": "a"}', "line 1: there is no `prompt`; the row has question"),
        ('{"prompt": " "}', "`prompt` is empty"),
        ('{"prompt": 3}', "must be text"),
        ('{"prompt": [{"role": "me", "content": "a"}]}', "message 1 of `prompt` needs a `role`"),
        ('{"prompt": [{"role": "user"}]}', "needs `content`"),
        ('{"prompt": "a", "prompt": "b"}', "appears twice"),
        ('{"prompt": "a", "Prompt": "b"}', "differ only in case"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ('{"prompt": "a", "id": 1}\n{"prompt": "b", "id": "1"}', "line 2: the id '1' is already used at line 1"),
        ('{"prompt": "a", "id": 1} {"prompt": "b", "id": 1}', "already used"),
        ('{"prompt": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "more than 64 levels"),
        ('{"prompt": "a", "x": ' + "[" * 100_000, "nested too deeply"),
        ("question,answer\na,b\n", "a table with a `prompt` column"),
        ("prompt,Prompt\na,b\n", "appears twice"),
        ('prompt,answer\n"a\nb",1\nc,d,e\n', "line 4: more cells"),
        ('prompt,answer\n"a,1\nb,2\n', "line 2: not valid CSV"),
        ("prompt,files\na,{'a': 'b'}\n", "line 2: `files` is not valid JSON"),
        ("prompt\na\né".encode("cp1252"), "line 3: this is not UTF-8"),
        (gzip.compress(b"prompt\na", mtime=0)[:-6], "cannot be read"),
        (parquet(ROWS)[:-9], "not a readable Parquet"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_broken_files(content, message):
    with pytest.raises(UserError, match=f"tasks.*{message}"):
        load(content)


def test_the_environments_complaint_names_the_line():
    def check(task):
        if task.prompt == "Two":
            raise ValueError("no good")

    with pytest.raises(UserError, match=r"x\.csv, line 4: no good"):
        load(table(ROWS), "x.csv", check)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(UserError, match="no such file"):
        read_tasks(f"{tmp_path}/x.jsonl", print)
    with pytest.raises(UserError, match="cannot be read"):
        read_tasks(str(tmp_path), print)


def test_limits(monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 10_000)
    for content in (b" " * 10_001, gzip.compress(b" " * 10_001, mtime=0), parquet([{"prompt": "a" * 100}] * 200)):
        with pytest.raises(UserError, match="over the limit"):
            load(content)
    monkeypatch.setattr(read, "MAX_ROW_BYTES", 100)
    with pytest.raises(UserError, match="line 2: the row is over"):
        load("prompt\n" + "a" * 100)


def test_a_function_as_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr(read, "MAX_TASKS", 10)
    (tmp_path / "make.py").write_text(
        "import numpy\n"
        "def good(): yield {'prompt': 'a', 'answer': numpy.int64(3)}\n"
        "def broken(): yield {'prompt': 'a'}; 1 / 0\n"
        "def endless():\n while True: yield {'prompt': 'a'}\n"
        "def odd(): return [{'prompt': 'a', 'x': {1}}]\n"
    )
    assert json.dumps(read_tasks(f"{tmp_path}/make.py:good", id)[0].data) == '{"prompt": "a", "answer": 3}'
    for name, message in (("broken", "row 2: ZeroDivision"), ("endless", "at most 10"), ("odd", "row 1: .* a set")):
        with pytest.raises(UserError, match=message):
            read_tasks(f"{tmp_path}/make.py:{name}", id)


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"))


@given(st.lists(st.fixed_dictionaries({"prompt": TEXT.map("p{}".format), "answer": TEXT}), min_size=1))
def test_any_text_survives_any_format(rows):
    expected = load(lines(rows))
    assert [task.data for task in expected] == rows
    for content in (json.dumps(rows), table(rows), table(rows, ";"), table(rows, "\t"), parquet(rows)):
        assert load(content) == expected


@given(st.sampled_from(list(FORMS.values())), st.integers(0), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_file_loads_or_is_refused(content, where, patch, cut):
    data = content if isinstance(content, bytes) else content.encode()
    where %= len(data)
    try:
        assert load(data[:where] + patch + data[where + cut :])
    except UserError as error:
        assert "tasks" in str(error)
