"""Several graders of one reply. The reward is the sum of each grader's score times its weight."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from atoll.core.environment import Grade
from atoll.core.errors import Crash, EpisodeFailure, Lost
from atoll.core.records import Episode, Task

SCORES = "graders"  # the key of `Episode.info` that has each grader's own score

GradeFunction = Callable[[Task, str, Episode], Awaitable[float | Grade]]


class NoScore(EpisodeFailure):
    """The grader does not apply to this task. It is left out of the sum, and alone it leaves the episode no reward."""


class Term(NamedTuple):
    name: str
    weight: float
    grade: GradeFunction


def curve_names(graders: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the `name` in each grader's table. By default it is its function's, with its index if two are alike."""
    names = [grader.get("name") or grader["kind"].rsplit(":", 1)[-1] for grader in graders]
    return [
        name if grader.get("name") or names.count(name) == 1 else f"{name}-{index}"
        for index, (grader, name) in enumerate(zip(graders, names, strict=True))
    ]


async def weighted_sum(terms: Sequence[Term], task: Task, reply: str, episode: Episode) -> Grade:
    """Run the graders at once, and add up their scores. If one crashes or has an outage, so does the whole."""
    results = await asyncio.gather(*(_grade(term, task, reply, episode) for term in terms), return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException) and not isinstance(result, NoScore)]
    if errors:
        raise min(errors, key=_precedence)
    grades = {term.name: result for term, result in zip(terms, results, strict=True) if isinstance(result, Grade)}
    if not grades:
        raise NoScore("grader", "none of the graders gave a score")

    reward = math.fsum(term.weight * grades[term.name].reward for term in terms if term.name in grades)
    info: dict[str, object] = {SCORES: {name: grade.reward for name, grade in grades.items()}}
    if feedback := [str(grade.info["feedback"]) for grade in grades.values() if grade.info.get("feedback")]:
        info["feedback"] = "\n".join(feedback)
    if details := {name: grade.info for name, grade in grades.items() if grade.info.keys() - {"feedback"}}:
        info["details"] = details
    return Grade(reward, info)


async def _grade(term: Term, task: Task, reply: str, episode: Episode) -> Grade:
    try:
        result = await term.grade(task, reply, episode)
    except EpisodeFailure as failure:
        named = type(failure)(failure.kind, f"{term.name}: {failure.detail}")
        named.traceback = failure.traceback
        raise named from failure
    return Grade(float(result.reward), result.info) if isinstance(result, Grade) else Grade(float(result))


def _precedence(error: BaseException) -> int:
    """A crash comes before an outage, or else a reply would escape what it cost whenever another grader is down."""
    if not isinstance(error, EpisodeFailure) or isinstance(error, Lost):
        return 0
    return 1 if isinstance(error, Crash) else 2


def scores_of(episode: Episode) -> dict[str, float]:
    """Return each grader's own score. It is empty unless the episode was graded by a list of graders."""
    scores = episode.info.get(SCORES)  # the user's own environment may keep anything under this key
    if not isinstance(scores, dict):
        return {}
    return {str(name): score for name, score in scores.items() if type(score) is float and math.isfinite(score)}
