"""The copy of a task's row that its episodes keep."""

import json

import pytest

from atoll.core.explanation import stored_text
from atoll.core.records import Task
from atoll.rollout.rows import MAX_COLUMN, MAX_COLUMNS, MAX_ROW, stored_row

KEY = "sk-0123456789abcdefABCDEF"


def stored(**row):
    return stored_row(Task("t", "A question.", {"id": "t", "prompt": "A question.", **row}))


def test_a_small_row_is_kept_as_it_is():
    row = {"answer": 43, "family": "menus", "hard": False, "files": {"a.txt": "hello"}, "tags": ["x", 1.5, None]}
    assert stored(**row) == row


def test_a_large_row_is_cut_and_its_short_columns_stay_whole():
    tests = [{"input": "1 " * 10**5, "output": ""}] * 1000
    row = stored(tests=tests, empty=[[]] * 10**6, text="é" * 10**6, family="sorting")
    assert row["family"] == "sorting" and row["text"] == "é" * MAX_COLUMN + "…"
    assert row["tests"][-1] == "… 999 more" and len(json.dumps(row, ensure_ascii=False)) < MAX_ROW
    wide = stored(**{f"column {n}": "x" * 1000 for n in range(1000)})
    assert len(wide) == MAX_COLUMNS and sum(map(len, wide.values())) <= MAX_ROW + MAX_COLUMNS


@pytest.mark.parametrize(
    "row",
    [
        {"credentials": {"user": "me", "pin": "zebra991"}},
        {"api_keys": {"openai": "zebra991"}},
        {"cookies": [{"name": "sid", "value": "zebra991"}]},
        {"command": ["tool", "--password", "zebra991", "go"]},
        {"headers": [["Authorization", "zebra991"]]},
        {"env": [{"name": "DB_PASSWORD", "value": "zebra991"}]},
        {"check": "mysql -pzebra991", "password": "zebra991"},
        {"files": {"id_rsa": "-----BEGIN RSA PRIVATE KEY-----\nzebra991\n-----END RSA PRIVATE KEY-----"}},
    ],
    ids=lambda row: next(iter(row)),
)
def test_a_credential_is_found_by_whatever_names_it(row):
    kept = stored(**row, family="shops")
    assert "zebra" not in json.dumps(kept) and kept["family"] == "shops"


def test_columns_that_only_sound_like_credentials_are_kept():
    row = {"FAIL_TO_PASS": ["tests/a.py::test_1"], "key": "capital", "words": ["password", "river", "stone"]}
    assert stored(**row) == row


def test_no_credential_is_kept_even_in_part(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "correct-horse-9")
    row = stored(
        db="postgres://me:hunter22@db.example/shop",
        reset={"headers": {"Authorization": "opensesame"}, "passwords": ["swordfish", 73519046]},
        note="use correct-horse-9 at https://shop.example/?token=abcd1234efgh",
        cut=" " * (MAX_COLUMN - 12) + KEY,
    )
    for secret in ("hunter22", "opensesame", "swordfish", "73519046", "correct-horse", "abcd1234", KEY[:8]):
        assert secret not in json.dumps(row)
    short = stored_text(f"{' ' * 40}{KEY}{' ' * 10**5}{KEY}{' ' * 40}", 100)
    assert "sk-" not in short and "ABCDEF" not in short and "characters left out" in short
