"""A row in ShareGPT's layout is the same task as that row in TRL's."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from atoll.envs.file.layouts import to_standard_row
from atoll.envs.file.settings import FileSettings
from tests.support.chats import BASH, user

HUMAN, GPT, OTHER = ({"from": role, "value": text} for role, text in [("human", "Q"), ("gpt", "yes"), ("gpt", "no")])
U, A, SYSTEM = user("Q"), {"role": "assistant", "content": "yes"}, {"role": "system", "content": "Be brief."}
CALL = {"name": "bash", "arguments": {"command": "ls"}}
CALLS = [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "a.txt"}]
OUR_CALLS = [{"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}]
OUR_CALLS += [{"role": "tool", "content": "a.txt"}]
PAIR = {"prompt": "Q", "chosen": "yes", "rejected": "no"}


@pytest.mark.parametrize(
    ("row", "same"),
    [
        ({"conversations": [HUMAN, GPT, HUMAN, GPT]}, {"messages": [U, A, U, A]}),
        ({"conversations": [HUMAN | {"weight": 0}, GPT | {"weight": 1}]}, {"messages": [U, A]}),
        ({"conversations": [U, A]}, {"messages": [U, A]}),
        ({"messages": [HUMAN, GPT]}, {"messages": [U, A]}),
        ({"conversations": [HUMAN, OTHER], "messages": [U, A]}, {"messages": [U, A]}),
        ({"conversations": [{"from": "system", "value": "Be brief."}, HUMAN, GPT]}, {"messages": [SYSTEM, U, A]}),
        ({"Conversations": [HUMAN, GPT], "system": "Be brief."}, {"messages": [SYSTEM, U, A]}),
        (
            {"conversations": [HUMAN, *CALLS, GPT], "tools": json.dumps([BASH["function"]])},
            {"messages": [U, *OUR_CALLS, A], "tools": [BASH]},
        ),
        ({"conversations": [HUMAN], "chosen": GPT, "rejected": OTHER}, PAIR),
    ],
)
def test_it_loads_from_every_format(tmp_path, row, same):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
        csv.writer(file).writerows([row, cells])
    pairs = "chosen" in row
    wanted = to_standard_row(same, pairs)
    for path in tmp_path.iterdir():
        (task,) = FileSettings(tasks=str(path)).preflight(str(path), "train", pairs)
        assert (task.prompt, task.data["answers"], task.data["tools"]) == tuple(wanted.values())


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"from": "narrator", "value": "yes"}, "the role 'narrator' is not supported"),
        ({"from": "gpt"}, "needs `from` and `value`"),
        ({"from": "function_call", "value": "ls"}, "is not JSON"),
        (GPT | {"weight": 0}, "has weight 0"),
    ],
)
def test_a_bad_message_is_refused(last, message):
    with pytest.raises(ValueError, match=message):
        to_standard_row({"conversations": [HUMAN, last]}, pairs=False)
