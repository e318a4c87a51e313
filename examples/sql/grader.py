"""A query is right if it gives the rows that the reference query gives."""

import re
import sqlite3
from collections import Counter

import database


def score(task, reply: str) -> float:
    db_id, reference = task.data["db_id"], task.data["query"]
    fenced = re.findall(r"```(?:sql\w*)?(.*?)```", reply, re.DOTALL | re.IGNORECASE)
    wanted = database.run(db_id, reference)
    try:
        found = database.run(db_id, fenced[-1] if fenced else reply)
    except sqlite3.Error:
        return 0.0
    ordered = re.search(r"\border\s+by\b", reference, re.IGNORECASE)
    return float(found == wanted if ordered else Counter(found) == Counter(wanted))
