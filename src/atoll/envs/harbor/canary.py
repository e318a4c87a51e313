"""Tell a benchmark's tasks from tasks that only copied its template.

A benchmark's files have a canary line, which asks that they never be trained on.
"""

import json
import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import Literal

from xxhash import xxh32_intdigest

from atoll.envs.harbor.task import TaskFolder, read_toml

# A "benchmark" task must not be trained on. A "copied" one has Terminal-Bench's line, but is none of its tasks.
Canary = Literal["none", "copied", "benchmark"]

# This lists the name of each Terminal-Bench task, and a fingerprint of its instruction. scripts/canary.py writes it.
KNOWN = Path(__file__).with_name("terminal_bench.json")
PHRASE_WORDS = 6
FINGERPRINT_SIZE = 8
_LINE = re.compile(rb"canary GUID|NEVER APPEAR IN TRAINING CORPORA", re.IGNORECASE)
_OWNER = re.compile(rb"([\w-]{0,40})canary GUID", re.IGNORECASE)


def canary_of(task: TaskFolder) -> Canary:
    """Classify a task. Another benchmark's line is always honoured, since only Terminal-Bench's tasks are known."""
    marked = False
    owners = set()
    for path in filter(Path.is_file, task.path.rglob("*")):
        with path.open("rb") as file:
            head = file.read(2**16)
        if (
            b"canary guid" in head.lower() or b"training corpora" in head.lower()
        ):  # This is far quicker than the patterns.
            if _LINE.search(head):
                marked = True
            owners |= {owner.lower() for owner in _OWNER.findall(head)}
    if not marked:
        return "none"
    return "copied" if owners == {b"terminal-bench-"} and not _is_terminal_bench(task) else "benchmark"


def phrases(text: str) -> set[int]:
    """Return a hash of each run of `PHRASE_WORDS` words."""
    words = re.findall(r"\w+", text.lower())
    starts = range(max(1, len(words) - PHRASE_WORDS + 1))
    return {xxh32_intdigest(" ".join(words[start : start + PHRASE_WORDS]).encode()) for start in starts}


def _is_terminal_bench(task: TaskFolder) -> bool:
    """Recognise a task by its name, its package, or half of a fingerprint, which an edited copy still has."""
    fingerprints, tasks_with = _known()
    package = read_toml(task.path).get("task")
    if isinstance(package, dict) and str(package.get("name")).startswith("terminal-bench/"):
        return True
    found = phrases(task.steps[0].instruction) & tasks_with.keys()
    shared = Counter(name for phrase in found for name in tasks_with[phrase])
    return task.path.name in fingerprints or any(2 * count >= len(fingerprints[name]) for name, count in shared.items())


@cache
def _known() -> tuple[dict[str, list[int]], dict[int, list[str]]]:
    """Return the phrases of each known task, and the tasks that have each phrase."""
    fingerprints: dict[str, list[int]] = json.loads(KNOWN.read_text())
    tasks_with = defaultdict(list)
    for name, fingerprint in fingerprints.items():
        for phrase in fingerprint:
            tasks_with[phrase].append(name)
    return fingerprints, dict(tasks_with)
