"""reasoning-gym: its generators as a source of tasks, and their own scorers as a grader.

The library runs only in the grader's worker processes, since a reply can keep a scorer busy for ever.
"""

import difflib
import hashlib
import inspect
import random
import re
import tomllib
from collections.abc import Callable
from typing import Any, TypedDict

from atoll.core import extras
from atoll.core.environment import Grade
from atoll.core.errors import UserError
from atoll.core.records import Split, Task
from atoll.envs.graders import workers

NAME = "reasoning-gym"
SECONDS = 5.0
DEFAULT_SIZES = {"train": 500, "eval": 100}
MAX_SIZE = 100_000
TAIL = 100_000  # only this many characters at the end of a reply are read

# A call in a scorer's source that runs the reply as Python, such as `eval(answer)`.
_EVALUATES = re.compile(r"\b(eval|exec|sympify|parse_expr)\((?!entry\[)")
# A term of plain arithmetic: "2.5", "x", "sin", "pi".
_TERM = re.compile(r"\b([0-9]+(\.[0-9]+)?|[a-zA-Z]|(a|arc)?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|[Aa]bs)\b")
# An item of a plain list: 12, 'left' or "left".
_ITEM = re.compile(r"""[0-9]+|'\w*'|"\w*["]""")


class Origin(TypedDict):
    """A row's `generator` column, which has all that is needed to generate its task again."""

    name: str
    options: dict[str, Any]
    seed: int
    index: int
    digest: str  # the hash of the question


def read(source: str, split: Split) -> list[Task]:
    """Generate the tasks of `reasoning-gym:NAME` or `reasoning-gym:NAME:key=value,...`. Raises `UserError`."""
    extras.require("reasoning_gym", NAME, source)
    name, _, option_text = source.removeprefix(f"{NAME}:").partition(":")
    try:
        options = tomllib.loads(f"options = {{{option_text}}}")["options"]
        size = options.pop("size", DEFAULT_SIZES[split])
        seed = options.pop("seed", 0)
        if type(size) is not int or type(seed) is not int or not 1 <= size <= MAX_SIZE:
            raise ValueError(f"`size` and `seed` must be whole numbers, and `size` from 1 to {MAX_SIZE:,}")
        rows = workers.ask(generator, [name, options, seed, size], split, workers.PATIENCE)
    except tomllib.TOMLDecodeError:
        raise UserError(f"{source}: write its options as key=value,key=value, with text in quotes") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{source}: {error}") from None
    if not rows:
        raise UserError(f"{source} makes too few different questions to give any to {split}")
    return [Task(row["id"], row["prompt"], row) for row in rows]


def check(task: Task) -> None:
    extras.require("reasoning_gym", NAME, f"the {NAME} grader")
    if not isinstance(task.data.get("generator"), dict):
        raise ValueError(f"the {NAME} grader is for tasks from `{NAME}:NAME`")


async def grade(task: Task, reply: str, seconds: float = SECONDS) -> Grade:
    reply = reply[-TAIL:]
    answer = reply.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    expected = task.data.get("answer", "any answer that the generator's scorer accepts")
    return await workers.grade(scorer, task.data["generator"], answer, seconds, expected)


def _digest(question: str) -> str:
    return hashlib.sha256(question.encode()).hexdigest()[:12]


def _dataset(name: str, options: dict[str, Any], seed: int) -> Any:
    from reasoning_gym import factory

    known = sorted(set(factory.DATASETS) - {"composite"})
    if name not in known:
        close = difflib.get_close_matches(name, known, 3) or known
        raise ValueError(f"there is no generator {name!r}; try {', '.join(close)}")
    keys = inspect.signature(factory.DATASETS[name][1]).parameters
    if unknown := options.keys() - keys:
        raise ValueError(f"{name} has no option {min(unknown)!r}; it has {', '.join(keys)}")
    random.seed(seed)
    return factory.create_dataset(name, seed=seed, **options)


def _entry(dataset: Any, index: int) -> dict[str, Any]:
    random.seed(index)  # a few generators use Python's global random state
    return dict(dataset[index])


def generator(spec: list[Any]) -> Callable[[str], list[dict[str, Any]]]:
    """Prepare the workers' job that generates the rows of a split."""
    name, options, seed, size = spec
    # Item i of seed s is item 0 of seed s + i, so seeds that are close together would give the same tasks.
    seed *= 10 * MAX_SIZE
    dataset = _dataset(name, options, seed)

    def generate(split: str) -> list[dict[str, Any]]:
        rows: dict[str, dict[str, Any]] = {}
        for index in range(8 * size + 100):
            entry = _entry(dataset, index)
            digest = _digest(entry["question"])
            # The question's hash decides its split, so that no choice of seeds, sizes or options lets a task leak.
            is_held_out = int(digest, 16) % 4 == 0
            if is_held_out != (split == "eval"):
                continue
            if _reward(dataset, "qz zq", entry) >= 1:
                raise ValueError("its scorer gives full marks to nonsense")
            origin = Origin(name=name, options=options, seed=seed, index=index, digest=digest)
            row = {"id": f"{name}-{digest}", "prompt": entry["question"], "generator": origin}
            if entry["answer"] is not None:
                row["answer"] = str(entry["answer"])
            rows.setdefault(digest, row)
            if len(rows) == size:
                break
        return list(rows.values())

    return generate


def is_safe_to_evaluate(answer: str) -> bool:
    """Tell whether the answer cannot be a program, since it has no attributes and calls only maths functions."""
    is_words = re.fullmatch(r"[\w\s]*", answer)
    is_arithmetic = re.fullmatch(r"[-+*/^()\s]*", _TERM.sub("", answer))
    is_list = re.fullmatch(r"[-\[\],\s]*", _ITEM.sub("", answer))
    return bool(is_words or is_arithmetic or is_list)


def _reward(dataset: Any, answer: str, entry: dict[str, Any]) -> float:
    try:
        return float(dataset.score_answer(answer, entry))
    except Exception:
        dataset.score_answer(entry["answer"], entry)  # if this works, it was the reply that broke the scorer
        return 0.0


def scorer(origin: Origin) -> Callable[[str], tuple[float, str, str]]:
    """Prepare the workers' job that scores an answer.

    The task is generated again, since its scorer needs metadata that JSON cannot hold.
    """
    dataset = _dataset(origin["name"], origin["options"], origin["seed"])
    entry = _entry(dataset, origin["index"])
    if _digest(entry["question"]) != origin["digest"]:
        raise ValueError(f"{origin['name']} did not make the same task twice")
    evaluates = _EVALUATES.search(inspect.getsource(type(dataset).score_answer))

    def score(answer: str) -> tuple[float, str, str]:
        if evaluates and not is_safe_to_evaluate(answer):
            return 0.0, "Give only the answer, as a plain expression or list, between <answer> and </answer>.", answer
        reward = _reward(dataset, answer, entry)
        feedback = "" if reward >= 1 else f"The answer was read as {answer!r:.200}, which is not right."
        return reward, feedback, answer

    return score
