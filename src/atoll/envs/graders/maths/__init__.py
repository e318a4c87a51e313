"""The `math` grader: the reply's one final answer must equal the task's, and be worked out.

`reply` finds that answer, `normalize` makes plain LaTeX of it, `values` compares its value, and `form` checks that it
is worked out. `score` puts these together. It runs in a worker process, since a reply can keep SymPy busy for ever.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache

from atoll.core import extras
from atoll.core.environment import Grade
from atoll.core.records import Task
from atoll.envs.graders import workers
from atoll.envs.graders.question import question_of

SECONDS = 5.0
TAIL = 20_000  # only this many characters at the end of a reply, and of its question, are read
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,100}(\.[0-9]{1,100})?")


def check(task: Task) -> None:
    """Raise `ValueError` if the task's answer cannot be used."""
    extras.require("math_verify", "math", "the math grader")
    answer = _answer(task)
    if not _PLAIN_NUMBER.fullmatch(answer):
        _check_in_worker(answer)


async def grade(task: Task, reply: str, seconds: float = SECONDS) -> Grade:
    question = question_of(task.messages())[-TAIL:]
    return await workers.grade(scorer, [_answer(task), question], reply.strip()[-TAIL:], seconds, _answer(task))


def _answer(task: Task) -> str:
    """Return the task's answer as text. In a worked solution in GSM8K's layout, the answer follows `####`."""
    answer = task.data.get("answer")
    if isinstance(answer, bool) or not isinstance(answer, str | int | float) or answer in (float("inf"), -float("inf")):
        raise ValueError("the math grader needs `answer`, as text or a number")
    text = str(answer)
    if "\\boxed" not in text:
        text = text.rpartition("####")[2]
    return text.strip()


@lru_cache(maxsize=100_000)
def _check_in_worker(answer: str) -> None:
    try:
        workers.ask(checker, None, answer, SECONDS)
    except ValueError as error:
        raise ValueError(f"the math grader cannot use the answer {answer!r:.80}: {error}") from None


def checker(_: None) -> Callable[[str], bool]:
    """Prepare the workers' job that checks a task's answer."""
    from atoll.envs.graders.maths.score import Scorer

    _warm_up()
    return lambda answer: bool(Scorer(answer))


def scorer(spec: list[str]) -> Callable[[str], tuple[float, str, str]]:
    """Prepare the workers' job that scores a reply."""
    from atoll.envs.graders.maths.score import Scorer

    _warm_up()
    answer, question = spec
    return Scorer(answer, question).score


@cache
def _warm_up() -> None:
    """Make a few comparisons, since the first ones load much of SymPy, and that must not use up a reply's time."""
    from atoll.envs.graders.maths.score import Scorer

    Scorer(r"\frac{x+1}{2} + \sqrt{2}", "Simplify $x$.").score(r"It is $\frac{x^2-1}{2x-2} + \sqrt{2}$.")
    Scorer("x > 1").score(r"(1, \infty)")
