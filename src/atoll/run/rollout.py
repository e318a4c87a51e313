"""Play one episode: set up, let the agent work, grade, tear down. Every way it can end is recorded on it."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from atoll.core import evidence
from atoll.core.environment import Environment, Grade, Session
from atoll.core.errors import EpisodeFailure, FailureClass, LimitReached, RunError, UserError, describe
from atoll.core.records import Episode, Split, Task
from atoll.core.sampling import derive_seed
from atoll.envs.custom import CustomSettings
from atoll.gateway.gateway import Gateway
from atoll.run.plan import Plan

AGENT_SECONDS = 600.0
Play = Callable[[], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Rollouts:
    plan: Plan
    environments: list[Environment]
    gateway: Gateway
    key: bytes

    def group(self, split: Split, index: int, name: str, size: int, *seeds: object) -> list[tuple[Episode, Play]]:
        """`size` episodes of a task, each with what plays it."""
        env, task = self.plan.tasks[split][index]
        recipe, prompt = self.plan.recipe, str(task.messages()[-1].get("content"))[-500:]
        members: list[tuple[Episode, Play]] = []
        for member in range(size):
            seed = derive_seed(recipe.seed, split, *seeds, member)
            episode = Episode(f"{name}.{member}", task.id, name, recipe.env_names[env], split, seed=seed, prompt=prompt)
            episode.task_hash = self.plan.hashes[split][index]
            members.append((episode, partial(self._play, env, task, episode)))
        return members

    async def _play(self, env: int, task: Task, episode: Episode) -> None:
        settings = self.plan.recipe.envs[env]
        # The built-in environments limit their own set-up and grading. Nothing says that the user's does.
        limit = (self.plan.recipe.agent.timeout or AGENT_SECONDS) if isinstance(settings, CustomSettings) else None
        stack = AsyncExitStack()
        try:
            try:
                async with _blame("environment", "set-up", limit):
                    session = await stack.enter_async_context(self.environments[env].open(task))
                answer = await self._work(session, episode)
                async with _blame("grader", "grading", limit):
                    grade = _checked(await session.grade(answer, episode))
            finally:
                async with _blame("environment", "tear-down", limit):
                    await stack.aclose()
            episode.reward, episode.success = grade.reward, grade.reward >= settings.threshold
            episode.info = grade.info
            if settings.signed:
                async with _blame("grader", "checking its evidence", None):
                    evidence.verify(episode, self.key)
        except EpisodeFailure as failure:
            episode.status, episode.failure, episode.detail = "failed", failure.kind, failure.detail[:4000]
            episode.reward, episode.success, episode.info = None, False, {}

    async def _work(self, session: Session, episode: Episode) -> str:
        policy = self.gateway.policy(episode, self.plan.budget(episode.split, episode.seed, session.max_turns))
        deadline = asyncio.timeout(self.plan.recipe.agent.timeout or session.timeout or AGENT_SECONDS)
        answer = None
        try:
            async with deadline:
                answer = await self.plan.agent(policy, session)
            episode.stop = policy.limit or "done"
        except LimitReached as reached:
            episode.stop = reached.limit
        except (RunError, UserError):
            raise
        except Exception as error:
            own = isinstance(error, EpisodeFailure) and error.kind != "agent"
            # An outside agent often crashes on the error that announces a limit. That is still the policy's doing.
            if deadline.expired() or (policy.limit and not own):
                episode.stop = policy.limit if policy.limit and not deadline.expired() else "time"
            elif not policy.failure:
                raise error if isinstance(error, EpisodeFailure) else EpisodeFailure("agent", describe(error)) from None
        if policy.failure:
            raise policy.failure
        if not episode.turns and episode.stop == "context":
            raise EpisodeFailure("environment", f"the prompt alone fills the context of {self.plan.context} tokens")
        if not episode.turns and episode.stop == "time":
            raise EpisodeFailure("timeout", "the agent's time ran out before the model had replied once")
        return policy.answer if answer is None else answer


@asynccontextmanager
async def _blame(kind: FailureClass, what: str, seconds: float | None) -> AsyncIterator[None]:
    deadline = asyncio.timeout(seconds)
    try:
        async with deadline:
            yield
    except (EpisodeFailure, RunError, UserError):
        raise
    except (Exception, SystemExit) as error:
        if deadline.expired():
            raise EpisodeFailure("timeout", f"{what} took over {seconds:g} s (agent.timeout)") from None
        raise EpisodeFailure(kind, describe(error)) from error


def _checked(result: Any) -> Grade:
    grade = result if isinstance(result, Grade) else Grade(result)
    if not hasattr(grade.reward, "__float__") or not math.isfinite(grade.reward):
        raise EpisodeFailure("grader", f"the reward must be a finite number, not {grade.reward!r}")
    return Grade(float(grade.reward), grade.info)
