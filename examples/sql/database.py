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
MAX_ROWS, MAX_BYTES = 100_000, 2**16  # of a result, and of one value
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


def questions(split: str = "test") -> list[dict]:
    return [json.loads(line) for line in (FOLDER / f"{split}.jsonl").read_bytes().splitlines() if line.strip()]


def easier_half() -> list[dict]:
    """The training questions with the shortest queries. One that the model never gets right teaches it nothing."""
    rows = sorted(questions("train"), key=lambda row: len(row["query"]))
    return rows[: (len(rows) + 1) // 2]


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
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
        deadline = time.thread_time() + SECONDS
        db.set_progress_handler(lambda: time.thread_time() > deadline, 100)
        if not (cursor := db.execute(sql)).description:
            raise sqlite3.ProgrammingError("there is no query")
        rows = cursor.fetchmany(MAX_ROWS + 1)
    if len(rows) > MAX_ROWS:
        raise sqlite3.DataError(f"the result has more than {MAX_ROWS} rows")
    return rows


def schema(db_id: str) -> str:
    return "\n".join(f"{sql};" for (sql,) in run(db_id, "SELECT sql FROM sqlite_master WHERE type = 'table'"))
