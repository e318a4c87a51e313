"""Give a judge's score to the episodes of the environments that have `[envs.judge]`.

    reward = weight × score / 10, which is added to the environment's own reward unless `only` is set

An episode is scored alone as soon as it ends. With `mode = "rank"`, a training episode waits for its group instead.
"""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from atoll.algorithms.followups import Work
from atoll.config.plan import Plan
from atoll.core.endpoints import Unanswered, http_client
from atoll.core.errors import Crash, EpisodeFailure
from atoll.core.explanation import change_reward
from atoll.core.quoting import quoted
from atoll.core.records import Episode, Task
from atoll.envs.judge.client import Judge, Scores
from atoll.envs.judge.question import Attempt, attempt_of
from atoll.rollout.failures import mark_crashed, mark_failed


class Judges:
    """The judges of a run, by the name of their environment. They run in the run's main process."""

    def __init__(self, plan: Plan, judges: dict[str, Judge]) -> None:
        recipe = plan.recipe
        self._judges = judges
        self._algorithm = recipe.algorithm
        self._envs = dict(zip(recipe.env_names, recipe.envs, strict=True))
        self._ranking = {name for name, judge in judges.items() if judge.settings.mode == "rank"}
        self._tasks_to_rank = {
            (recipe.env_names[index], task.id): task
            for index, env in enumerate(recipe.envs)
            if recipe.env_names[index] in self._ranking
            for task in plan.tasks_of_env(index, "train")
        }

    @property
    def any_ranks(self) -> bool:
        return bool(self._ranking)

    async def grade(self, task: Task, episode: Episode) -> None:
        """Score an episode that has just ended, unless it is to be ranked."""
        is_ranked = episode.env in self._ranking and episode.split == "train"
        if not is_ranked:
            await self.score(task, episode)

    def followup(self, group: list[Episode]) -> Iterator[Work]:
        if group[0].env in self._ranking:
            yield [(None, partial(self.rank, group))]

    async def rank(self, group: list[Episode]) -> None:
        """Score a finished training group, if its judge ranks."""
        episodes = [episode for episode in group if episode.env in self._ranking and _is_graded(episode)]
        if not episodes:
            return
        task = self._tasks_to_rank[episodes[0].env, episodes[0].task_id]
        with suppress(Unanswered):
            await self._rank(task, episodes)
            return
        # One episode must not spoil the call for its group. Scoring each alone finds that one, or else the outage.
        await asyncio.gather(*(self.score(task, episode) for episode in episodes))

    async def _rank(self, task: Task, episodes: list[Episode]) -> None:
        """Raises `Unanswered`, with no reward changed, if one call cannot score them all."""
        judge = self._judges[episodes[0].env]
        task = self._envs[episodes[0].env].with_examples(task)
        limit = judge.settings.max_characters
        attempts = [attempt_of(episode, task, limit) for episode in episodes]
        distinct: list[Attempt] = []  # equal episodes are shown once, so that they tie
        for attempt in attempts:
            if attempt is not None and attempt not in distinct:
                distinct.append(attempt)
        if None in attempts or len(quoted(distinct)) > limit:
            raise Unanswered("the group is too long")
        random.Random(episodes[0].seed).shuffle(distinct)  # judges favour some places in a list
        scores = await judge.rank(task, distinct, _usage(episodes[0]))
        for episode, attempt in zip(episodes, attempts, strict=True):
            assert attempt is not None
            self._add(episode, scores, distinct.index(attempt))
            episode.judgement["ranked"] = True  # the best of a bad group is no success, so that stays as it was

    async def score(self, task: Task, episode: Episode) -> None:
        """Score an episode alone, if it has a judge and was graded."""
        if episode.env not in self._judges or not _is_graded(episode):
            return
        judge = self._judges[episode.env]
        threshold = self._envs[episode.env].threshold
        task = self._envs[episode.env].with_examples(task)  # or else they would seem to be part of the attempt
        limit = judge.settings.max_characters
        try:
            attempt = attempt_of(episode, task, limit)
            if attempt is None:
                raise Crash("grader", f"the episode is too long to judge, at over {limit} (judge.max_characters)")
            self._add(episode, await judge.score(task, attempt, _usage(episode)), 0)
        except Crash as crash:
            mark_crashed(episode, crash, self._algorithm.crash_reward(threshold))
        except EpisodeFailure as failure:
            mark_failed(episode, failure)
        else:
            if judge.settings.only:  # otherwise good style could make a wrong answer a success
                for node in _sharing_its_reward(episode):
                    node.success = (node.reward or 0.0) >= threshold

    def _add(self, episode: Episode, scores: Scores, index: int) -> None:
        settings = self._judges[episode.env].settings
        score = scores.values[index]
        if not settings.only:
            episode.judgement["own_reward"] = episode.reward
        episode.judgement |= {"score": score, "reasons": scores.reasons, "model": scores.model}
        label = f"The judge's score of {score:g}, times its weight of {settings.weight:g}"
        for node in _sharing_its_reward(episode):
            if settings.only:  # no grader ran
                node.reward = None
            change_reward(node, "=" if settings.only else "+", settings.weight * score, label)


@asynccontextmanager
async def open_judges(plan: Plan) -> AsyncIterator[Judges]:
    recipe = plan.recipe
    tables = {name: env.judge for name, env in zip(recipe.env_names, recipe.envs, strict=True) if env.judge}
    if not tables:
        yield Judges(plan, {})
        return
    async with http_client() as http:
        yield Judges(plan, {name: Judge(settings, http) for name, settings in tables.items()})


def _is_graded(episode: Episode) -> bool:
    return episode.status == "ok" and not episode.crash


def _sharing_its_reward(root: Episode) -> list[Episode]:
    """Return the root, and those of its children that have no score of their own."""
    return [node for node in root.tree if node is root or node.info.get("judge") == "root"]


def _usage(episode: Episode) -> Counter[str]:
    """Calls are counted on the episode as they are made, so that those of a failed or aborted one are reported too."""
    usage: Counter[str] = episode.judgement.setdefault("usage", Counter())
    return usage
