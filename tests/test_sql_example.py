"""The database and the grader of examples/sql, and the benchmark that trains it."""

import json
import shutil
import sqlite3
import subprocess
import sys

import pytest

from atoll.core import plugins
from atoll.core.records import Task
from tests.support.outside import ROOT

EXAMPLE = ROOT / "examples/sql"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


def run(sql):
    return plugins.load(f"{EXAMPLE}/database.py:run")("library", sql)


def score(reference, reply):
    return plugins.load(f"{EXAMPLE}/grader.py:score")(Task("t", "", {"db_id": "library", "query": reference}), reply)


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM book",
        "SELECT 1; DROP TABLE book",
        "CREATE TEMP TABLE t AS SELECT 1",
        "ATTACH '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/copy.db'",
        "PRAGMA temp_store_directory = '{folder}'",
        "SELECT * FROM pragma_database_list",
        "SELECT load_extension('{folder}/code')",
        "SELECT zeroblob(1000000000)",
        "SELECT '\0'",
        ENDLESS + "SELECT count(*) FROM n",
        ENDLESS + "SELECT i FROM n",
        "SELECT zeroblob(60000) FROM book, book AS b, book AS c",
    ],
)
def test_a_query_can_only_read_its_database_for_a_while(tmp_path, sql):
    with pytest.raises(sqlite3.Error):
        run(sql.format(folder=tmp_path))
    assert not [*tmp_path.iterdir()] and run("SELECT count(*) FROM book") == [(8,)]


@pytest.mark.parametrize(
    ("reference", "reply", "reward"),
    [
        ("SELECT title FROM book", "SELECT title FROM book ORDER BY pages", 1),
        ("SELECT title FROM book order  by year", "SELECT title FROM book ORDER BY pages", 0),
        ("SELECT country FROM author", "SELECT DISTINCT country FROM author", 0),
        ("SELECT title FROM book", "SELECT title, year FROM book", 0),
        ("SELECT count(*) FROM book", "Try this:\n```sqlite\nSELECT count(id) FROM book;\n```", 1),
        ("SELECT count(*) FROM book", "There are 8.", 0),
        ("SELECT count(*) FROM book", "", 0),
        ("SELECT title FROM book WHERE pages = 0", "", 0),
        ("SELECT title FROM book WHERE pages = 0", "-- no query", 0),
    ],
)
def test_the_grader_compares_rows(reference, reply, reward):
    assert score(reference, reply) == reward


def test_every_question_of_the_library_has_an_answer():
    rows = [row for split in ("train", "test") for row in plugins.load(f"{EXAMPLE}/database.py:questions")(split)]
    assert len(rows) == 18 and all(run(row["query"]) for row in rows)


@pytest.mark.slow
def test_the_benchmark_takes_any_folder_and_fails_a_model_that_learns_nothing(tmp_path, models):
    (tmp_path / "databases").mkdir()
    shutil.copy(EXAMPLE / "library/databases/library.sql", tmp_path / "databases/other.sql")
    for split in ("train", "test"):
        rows = [{"db_id": "other", "question": f"{split} {n}?", "query": f"SELECT {n} FROM book"} for n in range(3)]
        (tmp_path / f"{split}.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    small = [f"model.name={models()}", "steps=1", "sampling.max_tokens=4", "algorithm.tasks_per_step=1"]
    command = [sys.executable, "-m", "benchmarks.spider", tmp_path, *small]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "greedy: 0.000 to 0.000" in result.stdout and "MISSED: a gain of 0.2" in result.stdout, result.stderr
