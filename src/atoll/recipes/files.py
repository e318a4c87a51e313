"""The quickstart's tasks: small jobs on files, in fourteen families. They are fixed, so that figures compare.

Each checker describes the whole folder as it should be afterwards, so doing nothing fails, and so does doing more.
The last wording of each family is never trained on, and half of the held-out tasks use it.
"""

import functools
import random
import shlex
from dataclasses import dataclass
from typing import Any

TRAIN, HELD_OUT = 100, 10  # tasks of each family

STEMS = """notes report draft todo data list plan log memo index story names items scores letter budget menu poem
config backup summary review agenda recipe journal ideas results answers orders guests"""
FILES = [f"{stem}.{suffix}" for stem in STEMS.split() for suffix in ("txt", "md", "csv", "log")]
FOLDERS = ["archive", "docs", "photos", "build", "music", "src", "old", "inbox", "outbox", "drafts", "assets", "temp", "public", "videos", "projects", "cache"]
WORDS = ["apple", "river", "stone", "cloud", "tiger", "lemon", "green", "piano", "ocean", "bread", "candle", "forest", "silver", "rocket", "window", "garden", "yellow", "planet", "button", "winter", "coffee", "mirror", "pepper", "castle"]

# The examples show the form of a reply, and one look before an act.
OPENING = [
    {"role": "system", "content": "You work in a Linux shell. Reply with one command and nothing else."},
    {"role": "user", "content": "Write the word hello to a.txt."},
    {"role": "assistant", "content": "echo hello > a.txt"},
    {"role": "user", "content": "Save the last 2 lines of a.txt in b.txt."},
    {"role": "assistant", "content": "tail -n 2 a.txt > b.txt"},
    {"role": "user", "content": "Read c.txt. It names a file: make that file executable."},
    {"role": "assistant", "content": "cat c.txt"},
    {"role": "user", "content": "run.sh"},
    {"role": "assistant", "content": "chmod +x run.sh"},
]

Folder = dict[str, list[str] | None]  # the lines of each file; None is a folder


@dataclass(frozen=True)
class Family:
    """Texts are filled in with files `a` `b` `c`, a folder `d`, a word `w` and a number `n`."""

    wordings: str  # separated by |
    solution: str  # one line for each turn
    given: str = ""  # the files that exist at the start, each with a few lines
    note: str | None = None  # what `c` says, for a task that starts with a look


FAMILIES = {
    "create": Family(
        "Create an empty file named {a}.|Make a new empty file called {a}.|I need an empty file {a}."
        "|Add a blank file with the name {a}.",
        "touch {a}",
    ),
    "folder": Family(
        "Create a directory named {d}_{w}.|Make a new folder called {d}_{w}.|I need a directory {d}_{w}."
        "|Set up a folder with the name {d}_{w}.",
        "mkdir {d}_{w}",
    ),
    "delete": Family("Delete {a}.|Remove the file {a}.|Get rid of {a}.|Erase the file called {a}.", "rm {a}", "ab"),
    "rename": Family(
        "Rename {a} to {b}.|Change the name of {a} to {b}.|Give {a} the new name {b}.|The file {a} should be renamed {b}.",
        "mv {a} {b}",
        "a",
    ),
    "copy": Family(
        "Copy {a} to {b}.|Make a copy of {a} named {b}.|Duplicate {a} as {b}.|Back up {a} in a copy called {b}.",
        "cp {a} {b}",
        "a",
    ),
    "move": Family(
        "Move {a} into the folder {d}.|Put the file {a} in the directory {d}.|Move the file {a} to the {d} folder."
        "|The file {a} belongs in the folder {d}: move it.",
        "mv {a} {d}",
        "ad",
    ),
    "write": Family(
        "Write the word {w} to {a}.|Create {a} containing the word {w}.|Save the text {w} in {a}."
        "|Store the word {w} in a new file {a}.",
        "echo {w} > {a}",
    ),
    "append": Family(
        "Append the word {w} to {a}.|Add the line {w} to the end of {a}.|Append a line saying {w} to the file {a}."
        "|At the end of {a}, append the word {w}.",
        "echo {w} >> {a}",
        "a",
    ),
    "head": Family(
        "Save the first {n} lines of {a} in {b}.|Write the first {n} lines of {a} to {b}."
        "|Put the top {n} lines of {a} into {b}.|Take the first {n} lines from {a} and store them in {b}.",
        "head -n {n} {a} > {b}",
        "a",
    ),
    "sort": Family(
        "Sort the lines of {a} into {b}.|Sort {a} and save the result in {b}.|Write a sorted version of {a} to {b}."
        "|Sort the file {a} alphabetically, with the output in {b}.",
        "sort {a} > {b}",
        "a",
    ),
    "join": Family(
        "Concatenate {a} and {b} into {c}.|Join {a} and {b} into a new file {c}.|Combine {a} and {b}, saved as {c}."
        "|Merge the files {a} and {b} into {c}.",
        "cat {a} {b} > {c}",
        "ab",
    ),
    "search": Family(
        "Search {a} for {w} and save the matching lines in {b}.|Find the lines with {w} in {a} and write them to {b}."
        "|Grep for {w} in {a}, saving the result to {b}.|Look for the word {w} in {a} and store the matches in {b}.",
        "grep {w} {a} > {b}",
        "a",
    ),
    "look-delete": Family(
        "Read {c}. It names a file: delete that file.|Read {c}, then remove the file that it names."
        "|Look inside {c}. It names a file: remove that file.|Read {c} to see which file to delete, then delete it.",
        "cat {c}\nrm {a}",
        "ab",
        "{a}",
    ),
    "look-folder": Family(
        "Read {c}. It names a directory: create that directory.|Read {c}, then make the folder that it names."
        "|Look inside {c}. It names a folder: make that folder.|Read {c} to see which directory to create, then create it.",
        "cat {c}\nmkdir {d}",
        "",
        "{d}",
    ),
}


def _changes(family: str, start: Folder, a: str, b: str, c: str, d: str, w: str, n: int) -> tuple[Folder, list[str]]:
    """What a right answer writes, and what it removes."""
    lines = start.get(a) or []
    table: dict[str, tuple[Folder, list[str]]] = {
        "create": ({a: []}, []),
        "folder": ({f"{d}_{w}": None}, []),
        "delete": ({}, [a]),
        "rename": ({b: lines}, [a]),
        "copy": ({b: lines}, []),
        "move": ({f"{d}/{a}": lines}, [a]),
        "write": ({a: [w]}, []),
        "append": ({a: [*lines, w]}, []),
        "head": ({b: lines[:n]}, []),
        "sort": ({b: sorted(lines)}, []),
        "join": ({c: lines + (start.get(b) or [])}, []),
        "search": ({b: [line for line in lines if w in line]}, []),
        "look-delete": ({}, [a]),
        "look-folder": ({d: None}, []),
    }
    return table[family]


def _checker(folder: Folder) -> str:
    """Only shell built-ins, so that it is quick, and means the same in every sandbox."""
    folders = {path.split("/")[0] for path, lines in folder.items() if lines is None or "/" in path}
    tests = ["shopt -s nullglob", f"set -- * */*; [ $# = {len(folders | set(folder))} ] || exit 1"]
    for path, lines in folder.items():
        text = shlex.quote("\n".join(lines or []))
        tests.append(
            (f"[ -d {path} ]" if lines is None else f'[ -f {path} ] && [ "$(< {path})" = {text} ]') + " || exit 1"
        )
    return "\n".join(tests)


def _task(name: str, wording: str, rng: random.Random) -> dict[str, Any]:
    family = FAMILIES[name]
    a, b, c = rng.sample(FILES, 3)
    words = rng.sample(WORDS, 9)
    slots: dict[str, Any] = {"a": a, "b": b, "c": c, "d": rng.choice(FOLDERS), "w": words[0], "n": rng.randint(2, 4)}
    # Never in order, and never with the word alone on its line.
    lines = sorted([f"{words[0]} {words[1]}", *words[2:6]])
    contents: Folder = {a: [lines[i] for i in (3, 0, 4, 2, 1)], b: words[6:]}
    start: Folder = {slots[key]: contents[slots[key]] for key in family.given if key != "d"}
    if "d" in family.given:
        start[f"{slots['d']}/{b}"] = contents[b]
    if family.note:
        start[c] = [family.note.format(**slots)]
    written, removed = _changes(name, start, **slots)
    solution = family.solution.format(**slots).split("\n")
    return {
        "family": name,
        "prompt": [*OPENING, {"role": "user", "content": wording.format(**slots)}],
        "files": {path: "".join(f"{line}\n" for line in lines or []) for path, lines in start.items()},
        "check": _checker({path: lines for path, lines in (start | written).items() if path not in removed}),
        "max_turns": len(solution),
        "solution": solution,
    }


@functools.cache
def _generate() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    training, held_out = [], []
    for name, family in FAMILIES.items():
        rng, (*seen, unseen) = random.Random(name), family.wordings.split("|")
        # Held-out tasks come first and take their solutions with them, so that no wording of one is trained on.
        taken: set[str] = set()
        for number in range(HELD_OUT + TRAIN):
            held = number < HELD_OUT
            wording = unseen if held and number % 2 else seen[number // 2 % len(seen)]
            while (solution := str((task := _task(name, wording, rng))["solution"])) in taken:
                pass
            if held:
                taken.add(solution)
            (held_out if held else training).append(
                {"id": f"{name}-{number}", "new_wording": wording is unseen, **task}
            )
    return training, held_out


def train() -> list[dict[str, Any]]:
    return _generate()[0]


def held_out() -> list[dict[str, Any]]:
    return _generate()[1]
