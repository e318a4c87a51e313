"""Find tasks that are the same apart from their id, their spelling or their metadata.

A leak is a held-out task that is also trained on. A copy is a task that appears twice in one set.
"""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from atoll.core.records import Task
from atoll.tasks.columns import snake_case_row

# Two tasks with the same prompt are different tasks if they differ in one of these columns.
DECISIVE_COLUMNS = ("answer", "choices", "files", "seed")
# If a task has one of these, its other columns count as notes, unless its environment may show them to the policy.
GRADING_COLUMNS = ("answer", "check", "tests", "test", "test_list", "query")
# These say where a row came from. A name such as `db_id` or `index` may say which task it is, so it is not here.
METADATA_COLUMNS = (
    "id", "uid", "uuid", "row", "row_id", "source", "data_source", "split", "origin", "copy", "timestamp",
)  # fmt: skip

_NUMBER = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?"  # "7", "2.50" or "1,200.5"
# A number, or else a word or one sign.
_TOKEN = re.compile(rf"({_NUMBER})|([^\W0-9]+|\S)")
# Quotes, emphasis, LaTeX's delimiters and a closing punctuation mark. The "!" of "5!" is a factorial, and stays.
_MARKUP = re.compile(r"""["'`$\u2018\u2019\u201c\u201d\u200b\ufeff]|\*\*|\\[()]|(?:[.?:]|(?<![0-9])!)\s*\Z""")
# The end of a worked solution: "#### 18" or "\boxed{18}".
_FINAL_ANSWER = re.compile(r"(?s).*(?:####(.+)|\\boxed\{(.+)\}[^{}]*)\Z")


class HashedTask(NamedTuple):
    task: Task
    content_hash: str
    only_prompt: bool = True  # true if the policy sees nothing of the row but its prompt, images and files


def training_duplicates(train: Sequence[HashedTask], held_out: Sequence[HashedTask]) -> list[Task | None]:
    """Return, for each held-out task, a training task that is the same, or None."""
    held_out_by_prompt = _by_prompt(held_out)
    train_by_prompt = _by_prompt(row for row in train if held_out and _prompt_key(row.task) in held_out_by_prompt)
    train_by_hash = {row.content_hash: row.task for row in train}
    duplicates = []
    for row in held_out:
        prompt = _prompt_key(row.task)
        same_prompt = train_by_prompt.get(prompt, {})
        duplicate = train_by_hash.get(row.content_hash) or same_prompt.get(_details_key(row))
        # A prompt that several tasks share, such as "Win the game", does not say which task this is.
        if not duplicate and len(same_prompt) == len(held_out_by_prompt[prompt]) == 1:
            [candidate] = same_prompt.values()
            if _decisive_values(candidate) == _decisive_values(row.task):
                duplicate = candidate
        duplicates.append(duplicate)
    return duplicates


def first_copies(rows: Sequence[HashedTask]) -> list[int]:
    """Return, for each task, the index of the first task that is the same. That may be its own index."""
    first_by_text: dict[tuple[str, str], int] = {}
    first_by_hash: dict[str, int] = {}
    indices = []
    for index, row in enumerate(rows):
        first = first_by_text.setdefault((_prompt_key(row.task), _details_key(row)), index)
        indices.append(first_by_hash.setdefault(row.content_hash, first))
    return indices


def question_keys(rows: Sequence[HashedTask]) -> list[str]:
    """Return a key for each task. Tasks with the same key must not be divided between training and evaluation.

    They are those with the same prompt, unless over a tenth of the tasks have it, as with "Win the game".
    """
    prompts = [_prompt_key(row.task) for row in rows]
    repeats = Counter(prompts)
    details = [_details_key(row) if repeats[prompt] > 2 else "" for prompt, row in zip(prompts, rows, strict=True)]
    distinct = set(zip(prompts, details, strict=True))
    sharing = Counter(prompt for prompt, _ in distinct)
    common = {prompt for prompt, count in sharing.items() if count > max(2, len(distinct) / 10)}
    return [prompt + detail if prompt in common else prompt for prompt, detail in zip(prompts, details, strict=True)]


def fingerprint(row: HashedTask) -> str:
    """Return short hashes of all that `training_duplicates` compares, by which a later run can recognise the task."""
    keys = (row.content_hash, _prompt_key(row.task), _details_key(row), json.dumps(_decisive_values(row.task)))
    return "-".join(hashlib.sha256(key.encode()).hexdigest()[:12] for key in keys)


def has_fingerprint_among(fingerprints: Sequence[str], held_out: Sequence[HashedTask]) -> list[bool]:
    """Return, for each held-out task, whether it is the same as one of the tasks that have these fingerprints."""
    if not fingerprints:
        return [False] * len(held_out)
    known = set().union(*_matching_keys(fingerprints))
    return [not known.isdisjoint(keys) for keys in _matching_keys([fingerprint(row) for row in held_out])]


def _matching_keys(fingerprints: Sequence[str]) -> list[set[str]]:
    """Return each task's keys. Tasks of two sets share one if `training_duplicates` takes them for the same."""
    tasks = [text.split("-") for text in fingerprints]
    details_of_prompt: dict[str, set[str]] = {}
    for _, prompt, details, _ in tasks:
        details_of_prompt.setdefault(prompt, set()).add(details)
    keys = []
    for content, prompt, details, decisive in tasks:
        keys.append({content, prompt + details})
        if len(details_of_prompt[prompt]) == 1:
            keys[-1].add(prompt + decisive)
    return keys


def last_message_text(task: Task) -> str:
    """Return the text of the task's last message, by which people can find the task in their file."""
    texts = [part for part in _content_parts(task.messages()[-1].get("content")) if isinstance(part, str)]
    return " ".join(" ".join(texts).casefold().split())


def _prompt_key(task: Task) -> str:
    """Return a key that is equal for prompts that differ only in spelling, or in their system message."""
    contents = [_content_parts(message.get("content")) for message in task.messages() if message["role"] != "system"]
    return json.dumps([[token for part in parts for token in _tokens(part)] for parts in contents])


def _details_key(row: HashedTask) -> str:
    """Return a key made of everything that can tell the task from another with the same prompt."""
    columns = snake_case_row(row.task)
    if row.only_prompt and columns.keys() & GRADING_COLUMNS:
        others = {name: columns.get(name) for name in GRADING_COLUMNS if name not in DECISIVE_COLUMNS}
    else:
        ignored = ("prompt", *DECISIVE_COLUMNS, *METADATA_COLUMNS)
        others = {name: value for name, value in columns.items() if name not in ignored}
    system = [_normalized(message.get("content")) for message in row.task.messages() if message["role"] == "system"]
    return json.dumps([system, _decisive_values(row.task), _normalized(others)])


def _by_prompt(rows: Iterable[HashedTask]) -> dict[str, dict[str, Task]]:
    """Group the distinct tasks by their prompt key, and then by their details key."""
    groups: dict[str, dict[str, Task]] = {}
    for row in rows:
        groups.setdefault(_prompt_key(row.task), {}).setdefault(_details_key(row), row.task)
    return groups


def _decisive_values(task: Task) -> list[Any]:
    row = snake_case_row(task)
    answer = row.get("answer", "")
    choices = row.get("choices", row.get("options"))
    final = _FINAL_ANSWER.match(answer.strip()) if isinstance(answer, str) else None
    if final:
        answer = final[1] or final[2]
    if isinstance(choices, list):
        # The same options may come in any order, and then the answer has another letter.
        choices = sorted(map(_normalized, choices), key=repr)
        answer = ""
    row |= {"answer": answer, "choices": choices}
    return [_normalized("" if row.get(name) is None else row[name]) for name in DECISIVE_COLUMNS]


def _normalized(value: Any) -> Any:
    """Replace each text or number inside the value by its tokens, and sort the keys of objects."""
    if isinstance(value, Mapping):
        return sorted(([str(key), _normalized(item)] for key, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return [_normalized(item) for item in value]
    return _tokens(value)


def _tokens(value: Any) -> list[str]:
    """Split a value into words, signs and numbers, ignoring case and spacing."""
    if isinstance(value, str):
        text = value
    elif isinstance(value, float):
        text = f"{Decimal(repr(value)):f}"
    else:
        text = repr(value)  # that of an image has its hash
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    return [word or _normalized_number(number) for number, word in _TOKEN.findall(_MARKUP.sub("", text))]


def _normalized_number(text: str) -> str:
    whole, _, fraction = text.replace(",", "").partition(".")
    return f"{whole}.{fraction.rstrip('0')}"


def _content_parts(content: Any) -> list[Any]:
    """List the texts and images in a message's content."""
    if isinstance(content, list):
        return [part for block in content for part in _content_parts(block)]
    if isinstance(content, dict):
        return _content_parts(content.get("text", content.get("image"))) or [content]
    return [content] if content else []
