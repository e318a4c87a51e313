"""The questions and their databases. SQL_DATA names a folder laid out like `library`, such as Spider's."""

import json
import os
import sqlite3
import time
from contextlib import closing
from functools import cache
from pathlib import Path

FOLDER = Path(os.environ.get("SQL_DATA") or Path(__file__).with_name("library"))
SECONDS = 1.0  # of processor time for one query, so that a busy machine changes no result
MAX_VALUE, MAX_RESULT = 2**16, 2**23  # in bytes
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


def questions(split: str = "train") -> list[dict]:
    return [json.loads(line) for line in (FOLDER / f"{split}.jsonl").read_bytes().splitlines() if line.strip()]


def held_out() -> list[dict]:
    return questions("test")


@cache
def _image(db_id: str) -> bytes:
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript((FOLDER / "databases" / f"{db_id}.sql").read_text("utf-8-sig"))
        return db.serialize()


def run(db_id: str, sql: str) -> list[tuple]:
    """Run one statement that only reads, on a copy of the database in memory. Raises `sqlite3.Error`."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(_image(db_id))
        db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE)
        deadline = time.thread_time() + SECONDS
        db.set_progress_handler(lambda: time.thread_time() > deadline, 100)
        if not (cursor := db.execute(sql)).description:
            raise sqlite3.ProgrammingError("there is no query")
        rows, size = [], 0
        for row in cursor:
            rows.append(row)
            if (size := size + len(repr(row))) > MAX_RESULT:
                raise sqlite3.DataError("the result is too large")
        return rows


def instructions(db_id: str) -> str:
    tables = "\n".join(f"{sql};" for (sql,) in run(db_id, "SELECT sql FROM sqlite_master WHERE type = 'table'"))
    return (
        "Answer the user's question by calling run_query with one SQLite query. "
        f"Select only the columns that it asks for. The database has these tables:\n{tables}"
    )
