"""Ask the judge, and when it gives no score, find out whether the judge or the episode is at fault."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import httpx

from atoll.core.endpoints import Endpoint, RateLimited, Refused, Unanswered
from atoll.core.errors import Crash, EpisodeFailure
from atoll.core.records import Task
from atoll.envs.judge.question import Attempt, Question
from atoll.envs.judge.settings import JudgeSettings

MAX_REASONS = 1000  # the characters of the judge's reasons that are kept
# An episode is blamed once the judge has failed on it this often, and has answered a control question after each time.
ROUNDS = 2
CONTROL: Attempt = [{"final_answer": "I do not know."}]


class Scores(NamedTuple):
    values: list[float]  # one for each attempt, from 0 to 1
    reasons: str
    model: str  # as the endpoint named it


class Judge:
    """Each method counts its calls and tokens in `usage`."""

    def __init__(self, settings: JudgeSettings, http: httpx.AsyncClient) -> None:
        self.settings = settings
        self._endpoint = Endpoint(settings, http)
        self._known: dict[bytes, Scores] = {}  # so that equal episodes get equal scores, from one call
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def score(self, task: Task, attempt: Attempt, usage: Counter[str]) -> Scores:
        """Score one attempt. Raises `Crash` if the attempt makes the judge fail, and `EpisodeFailure` in an outage."""
        question = Question(self.settings, task, [attempt])
        key = hashlib.sha256(question.text.encode()).digest()
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._known:
                self._known[key] = await self._score(question, usage)
        return self._known[key]

    async def rank(self, task: Task, attempts: Sequence[Attempt], usage: Counter[str]) -> Scores:
        """Score the attempts against each other, in one call. Raises `Unanswered`."""
        return await self._ask(Question(self.settings, task, attempts), usage, may_rest=False)

    async def _score(self, question: Question, usage: Counter[str]) -> Scores:
        """An outage gives no reward, so a policy that could cause one would escape its low scores.

        No error says whose fault it is: a reply may overflow the context, trip a filter, or keep the judge talking
        until the timeout. So the judge is asked the same question without the policy's text, as a control.
        """
        control = Question(self.settings, question.task, [CONTROL])
        cause = ""
        try:
            for _ in range(ROUNDS):
                try:
                    return await self._ask(question, usage, may_rest=False)
                except RateLimited:
                    raise
                except Unanswered as error:
                    cause = str(error)
                await self._ask(control, usage, may_rest=True)
        except Unanswered as error:
            raise EpisodeFailure("grader", f"the judge {self.settings.name} gave no score: {error}") from None
        raise Crash("grader", f"the judge can score other replies to this task, but not this episode: {cause}")

    async def _ask(self, question: Question, usage: Counter[str], may_rest: bool) -> Scores:
        answer = await self._endpoint.ask(question.system, question.text, usage, may_rest, **question.request_fields)
        try:
            values, reasons = question.read(answer.text)
        except ValueError as error:
            raise Refused(str(error)) from None
        return Scores(values, reasons[:MAX_REASONS], answer.model)
