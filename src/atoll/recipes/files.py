"""The quickstart's tasks: small jobs on files, in thirteen families. They are fixed, so that runs can be compared.

Each checker describes the whole folder as it should be afterwards, so doing nothing fails, and so does doing more.
The last wording of each family is never trained on, and half of the held-out tasks use it.
"""

import functools
import random
import shlex
from dataclasses import dataclass
from typing import Any

TRAIN = 100  # tasks of each family
HELD_OUT = 10

_NOUNS = """apple river stone cloud tiger lemon piano ocean bread candle forest silver rocket garden planet winter
coffee mirror pepper castle dragon engine flower guitar harbor island jacket kitten ladder monkey orange pencil
rabbit salmon"""
_PLACES = "archive docs photos build music old inbox drafts assets temp public videos projects cache work games"
_WORDS = "red green blue yellow purple brown black white north south east west spring summer autumn morning night"
FILES = [f"{noun}.txt" for noun in _NOUNS.split()]
FOLDERS = _PLACES.split()
WORDS = _WORDS.split()

ASK = "Write a Linux command to {}."
# The examples show the form of a reply, and how to read a file before acting on it.
OPENING = [
    {"role": "system", "content": "You are a Linux shell expert. Reply with one bash command."},
    {"role": "user", "content": ASK.format('write "hello" to greeting.txt')},
    {"role": "assistant", "content": 'echo "hello" > greeting.txt'},
    {"role": "user", "content": ASK.format("show help.txt, then do what it says")},
    {"role": "assistant", "content": "cat help.txt"},
    {"role": "user", "content": "List the files in home."},
    {"role": "assistant", "content": "ls home"},
]

Folder = dict[str, list[str] | None]  # Each path has the lines of its file, or None if it is a folder.


@dataclass(frozen=True)
class Family:
    """One kind of task. Its texts are filled in with three files `a`, `b` and `c`, a folder `d` and a word `w`."""

    wordings: str  # separated by |
    solution: str  # one line for each turn
    given: str = ""  # the letters of the files and the folder that exist at the start
    note: str | None = None  # the instruction in the file `c`, for a task that starts by reading it


_LOOK = (
    "show {c}, then do what it says|print {c} and follow its instruction|display the contents of {c}, then obey it"
    "|read the file {c} and do as it asks"
)
FAMILIES = {
    "create": Family(
        "create an empty file named {a}|make a new empty file called {a}|create the file {a}"
        "|add a blank file with the name {a}",
        "touch {a}",
    ),
    "folder": Family(
        "create a directory named {d}_{w}|make a new folder called {d}_{w}|make the directory {d}_{w}"
        "|set up a folder with the name {d}_{w}",
        "mkdir {d}_{w}",
    ),
    "delete": Family("delete {a}|remove the file {a}|get rid of {a}|erase the file called {a}", "rm {a}", "ab"),
    "rename": Family(
        "rename {a} to {b}|change the name of {a} to {b}|give {a} the new name {b}|rename the file {a} as {b}",
        "mv {a} {b}",
        "a",
    ),
    "copy": Family(
        "copy {a} to {b}|make a copy of {a} named {b}|duplicate {a} as {b}|back up {a} in a copy called {b}",
        "cp {a} {b}",
        "a",
    ),
    "move": Family(
        "move {a} into the folder {d}|put the file {a} in the directory {d}|move the file {a} to the {d} folder"
        "|transfer {a} to the existing folder {d}",
        "mv {a} {d}",
        "ad",
    ),
    "delete-two": Family(
        "delete {a} and {b}|remove both {a} and {b}|remove the files {a} and {b}|erase the two files {a} and {b}",
        "rm {a} {b}",
        "abc",
    ),
    "executable": Family(
        "make {a} executable|give {a} execute permission|mark the file {a} as executable|allow {a} to be executed",
        "chmod +x {a}",
        "ab",
    ),
    "write": Family(
        'write "{w}" to {a}|create {a} containing "{w}"|print "{w}" into the file {a}|save the text "{w}" in {a}',
        "echo {w} > {a}",
    ),
    "append": Family(
        'append "{w}" to {a}|append the text "{w}" to the file {a}|print "{w}" at the end of {a}'
        '|append a line saying "{w}" to {a}',
        "echo {w} >> {a}",
        "a",
    ),
    "sort": Family(
        "sort the lines of {a} into {b}|sort {a} and save the result in {b}|write a sorted version of {a} to {b}"
        "|sort the file {a} alphabetically, with the output in {b}",
        "sort {a} > {b}",
        "a",
    ),
    "look-delete": Family(_LOOK, "cat {c}\nrm {a}", "ab", "Delete the file {a}."),
    "look-folder": Family(_LOOK, "cat {c}\nmkdir {d}", "", "Make a directory named {d}."),
}


def _changes(family: str, start: Folder, a: str, b: str, c: str, d: str, w: str) -> tuple[Folder, list[str]]:
    """Return what a right answer writes, and the paths that it removes."""
    lines = start.get(a) or []
    table: dict[str, tuple[Folder, list[str]]] = {
        "create": ({a: []}, []),
        "folder": ({f"{d}_{w}": None}, []),
        "delete": ({}, [a]),
        "rename": ({b: lines}, [a]),
        "copy": ({b: lines}, []),
        "move": ({f"{d}/{a}": lines}, [a]),
        "delete-two": ({}, [a, b]),
        "executable": ({}, []),
        "write": ({a: [w]}, []),
        "append": ({a: [*lines, w]}, []),
        "sort": ({b: sorted(lines)}, []),
        "look-delete": ({}, [a]),
        "look-folder": ({d: None}, []),
    }
    return table[family]


def checker(folder: Folder) -> str:
    """Return a script that passes only if the working folder is exactly `folder`.

    It uses only shell built-ins, so that it is quick, and means the same in every sandbox.
    """
    folders = {path.split("/")[0] for path, lines in folder.items() if lines is None or "/" in path}
    tests = ["shopt -s nullglob", f"set -- * */*; [ $# = {len(folders | set(folder))} ] || exit 1"]
    for path, lines in folder.items():
        if lines is None:
            tests.append(f"[ -d {path} ] || exit 1")
        else:
            text = shlex.quote("\n".join(lines))
            tests.append(f'[ -f {path} ] && [ "$(< {path})" = {text} ] || exit 1')
    return "\n".join(tests)


def _task(name: str, wording: str, rng: random.Random) -> dict[str, Any]:
    family = FAMILIES[name]
    a, b, c = rng.sample(FILES, 3)
    words = rng.sample(WORDS, 9)
    slots: dict[str, Any] = {"a": a, "b": b, "c": c, "d": rng.choice(FOLDERS), "w": words[0]}
    lines = sorted(words[1:6])
    unsorted = [lines[index] for index in (3, 0, 4, 2, 1)]  # A task to sort them must have work to do.
    contents: Folder = {a: unsorted, b: words[6:], c: words[7:]}
    start: Folder = {slots[key]: contents[slots[key]] for key in family.given if key != "d"}
    if "d" in family.given:
        start[f"{slots['d']}/{b}"] = contents[b]
    if family.note:
        start[c] = [family.note.format(**slots)]
    written, removed = _changes(name, start, **slots)
    solution = family.solution.format(**slots).split("\n")
    check = checker({path: lines for path, lines in (start | written).items() if path not in removed})
    if name == "executable":
        check += f"\n[ -x {a} ] && [ ! -x {b} ]"
    return {
        "family": name,
        "prompt": [*OPENING, {"role": "user", "content": ASK.format(wording.format(**slots))}],
        "files": {path: "".join(f"{line}\n" for line in lines or []) for path, lines in start.items()},
        "check": check,
        "max_turns": len(solution),
        "solution": solution,
    }


def choose_wording(wordings: str, number: int, held_out: bool) -> str:
    """Return the wording of a family's task with this number. Every other held-out task gets the last one."""
    *seen, unseen = wordings.split("|")
    if held_out and number % 2:
        return unseen
    return seen[number // 2 % len(seen)]


@functools.cache
def _generate() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the training tasks and the held-out tasks."""
    training: list[dict[str, Any]] = []
    held_out: list[dict[str, Any]] = []
    # Held-out tasks are made first, and reserve their prompts and solutions, so that none is trained on in any wording.
    reserved: set[str] = set()
    for tasks, numbers in ((held_out, range(HELD_OUT)), (training, range(HELD_OUT, HELD_OUT + TRAIN))):
        is_held_out = tasks is held_out
        for name, family in FAMILIES.items():
            rng = random.Random(f"{name}{numbers[0]}")
            for number in numbers:
                wording = choose_wording(family.wordings, number, is_held_out)
                task = _task(name, wording, rng)
                while reserved & _prompt_and_solution(task):
                    task = _task(name, wording, rng)
                if is_held_out:
                    reserved |= _prompt_and_solution(task)
                is_new_wording = wording == family.wordings.split("|")[-1]
                tasks.append({"id": f"{name}-{number}", "new_wording": is_new_wording, **task})
    return training, held_out


def _prompt_and_solution(task: dict[str, Any]) -> set[str]:
    """The solution's words are sorted, so that `rm a b` and `rm b a` count as the same."""
    return {task["prompt"][-1]["content"], str([sorted(line.split()) for line in task["solution"]])}


def train() -> list[dict[str, Any]]:
    return _generate()[0]


def held_out() -> list[dict[str, Any]]:
    return _generate()[1]


def plain() -> list[dict[str, Any]]:
    """The training tasks without their worked examples, which the quickstart's recipe gives in `examples`."""
    return [_without_examples(task) for task in train()]


def plain_held_out() -> list[dict[str, Any]]:
    return [_without_examples(task) for task in held_out()]


def _without_examples(task: dict[str, Any]) -> dict[str, Any]:
    return task | {"prompt": task["prompt"][-1]["content"]}


def one_command() -> list[dict[str, Any]]:
    return [task for task in train() if task["max_turns"] == 1]


def one_command_held_out() -> list[dict[str, Any]]:
    return [task for task in held_out() if task["max_turns"] == 1]
