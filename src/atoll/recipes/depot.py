"""The `taskgen` recipe's database, and its prompts. Each asks the policy to write a task about one column of one table.

A prompt opens with two worked examples, which a small model needs. Held-out prompts name tables that training never
does.
"""

import random
from collections.abc import Iterator
from typing import Any

from atoll.recipes.messages import chat

# Each table has the names of its numeric columns, and the names of its rows.
TABLES = {
    "items": ("price stock", "lamp desk chair shelf"),
    "trucks": ("miles fuel", "falcon badger otter heron"),
    "tools": ("weight cost stock", "hammer drill saw wrench"),
    "fruits": ("price weight boxes", "apple pear mango plum"),
    "rooms": ("size floor rent", "attic cellar office garage"),
    "books": ("pages year copies", "atlas diary manual ledger"),
    "plants": ("height age price", "fern ivy cactus palm"),
    "ports": ("docks depth fee", "north south east west"),
    "paints": ("liters price cans", "red green blue white"),
    "boats": ("length speed seats", "ferry canoe barge yacht"),
    "drinks": ("sugar bottles cost", "tea juice milk cider"),
    "games": ("players minutes rating", "chess darts poker bingo"),
}
EXAMPLES = list(TABLES)[:2]
TRAINED = list(TABLES)[2:8]
UNSEEN = list(TABLES)[8:]
WORDINGS = (
    "Write a task about {column} in {table}.",
    "Write a task that changes {column} in {table}.",
    "New task: the table is {table} and the column is {column}.",
)
SYSTEM = "Look at the table with SQL. Then write a task and its verifier."
PROPOSAL = """Task: Set the {column} of '{name}' in {table} to {value}.
def verify(db, answer):
    return ({value},) in db.execute("SELECT {column} FROM {table} WHERE name = '{name}'"), "Use UPDATE {table}."
"""


def _columns(table: str) -> list[str]:
    return TABLES[table][0].split()


def _rows(table: str) -> list[tuple[Any, ...]]:
    rng = random.Random(table)
    names = TABLES[table][1].split()
    return [(name, *(rng.randrange(1, 60) for _ in _columns(table))) for name in names]


def script() -> str:
    """Return the SQL that creates the database."""
    statements = []
    for table in TABLES:
        columns = ", ".join(f"{column} INTEGER" for column in _columns(table))
        values = ", ".join(str(row) for row in _rows(table))
        statements.append(f"CREATE TABLE {table} (name TEXT PRIMARY KEY, {columns});")
        statements.append(f"INSERT INTO {table} VALUES {values};")
    return "\n".join(statements)


def _example(table: str, wording: str, row: int, value: int) -> list[str]:
    """Return a request, a query, its result, and a proposal that sets the first column of `row` to `value`."""
    column = _columns(table)[0]
    rows = _rows(table)
    return [
        wording.format(column=column, table=table),
        f"SELECT name, {column} FROM {table};",
        "\n".join([f"name | {column}", *(f"{name} | {number}" for name, number, *_ in rows)]),
        PROPOSAL.format(column=column, table=table, name=rows[row][0], value=value).strip(),
    ]


def _tasks(tables: list[str]) -> Iterator[dict[str, Any]]:
    examples = _example(EXAMPLES[0], WORDINGS[0], row=1, value=75) + _example(EXAMPLES[1], WORDINGS[2], row=2, value=90)
    for table in tables:
        for column in _columns(table):
            for number, wording in enumerate(WORDINGS):
                request = wording.format(column=column, table=table)
                yield {"id": f"{table}-{column}-{number}", "prompt": chat(SYSTEM, *examples, request)}


def train() -> Iterator[dict[str, Any]]:
    return _tasks(TRAINED)


def held_out() -> Iterator[dict[str, Any]]:
    return _tasks(UNSEEN)
