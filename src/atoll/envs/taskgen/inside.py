"""Run model-written SQL or a verifier. This text is sent to the sandbox's own Python, and atoll never imports it."""

import os
import sqlite3
import sys

MAX_ROWS = 20  # that a query shows
MAX_FEEDBACK = 300  # characters


def run_sql(path: str, script: str) -> None:
    db = sqlite3.connect(path, isolation_level=None)
    statement = ""
    try:
        for piece in script.split(";"):
            statement += f"{piece};"
            if sqlite3.complete_statement(statement):  # Otherwise the semicolon is in a string or a trigger.
                if statement.strip("; \t\r\n"):
                    show(db.execute(statement))
                statement = ""
        if statement:
            show(db.execute(statement[:-1]))
        db.commit()
    except (sqlite3.Error, sqlite3.Warning) as error:
        print("error:", error)


def show(cursor: sqlite3.Cursor) -> None:
    if cursor.description:
        rows = cursor.fetchmany(MAX_ROWS + 1)
        for row in [[column[0] for column in cursor.description], *rows[:MAX_ROWS]]:
            print(" | ".join("NULL" if value is None else str(value) for value in row))
        if not rows:
            print("(no rows)")
        elif len(rows) > MAX_ROWS:
            print("(more rows)")
    elif cursor.rowcount >= 0:
        print("rows changed:", cursor.rowcount)


def run_verifier(path: str, source: str, answer: str) -> None:
    """Print `[score, feedback]` as the last line of output. The score is null if the verifier broke."""
    import json
    import pathlib

    def deny_randomness(action: int, _: object, name: object, *where: object) -> int:
        is_random = action == sqlite3.SQLITE_FUNCTION and name in ("random", "randomblob")
        return sqlite3.SQLITE_DENY if is_random else sqlite3.SQLITE_OK

    real_stdout = sys.stdout
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    try:
        state: object = pathlib.Path(path)
        if not os.path.isdir(path):
            state = db = sqlite3.connect(path)
            db.set_authorizer(deny_randomness)
        namespace: dict = {}
        exec(compile(source, "verifier", "exec"), namespace)
        result = namespace["verify"](state, answer)
        score, feedback = result if isinstance(result, tuple) and len(result) == 2 else (result, "")
        if not isinstance(score, (int, float)) or not 0 <= score <= 1:
            raise TypeError(f"verify must return True, False or a number from 0 to 1, not {score!r}")
    except AssertionError as error:
        score, feedback = 0, str(error)
    except BaseException as error:
        score, feedback = None, f"{type(error).__name__}: {error}"
    print("\n" + json.dumps([score, str(feedback or "")[:MAX_FEEDBACK]]), file=real_stdout, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "sql":
        run_sql(*sys.argv[2:])
    else:
        run_verifier(*sys.argv[2:])
