"""Play one episode: set up, let the agent work, grade, tear down. Every way it can end is recorded on it."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from itertools import count
from typing import Any, Protocol, cast

from atoll.agents.delegation import together
from atoll.core import evidence
from atoll.core.environment import Environment, Grade, Play, Session
from atoll.core.errors import EpisodeFailure, FailureClass, LimitReached, Lost, RunError, UserError, describe
from atoll.core.records import Episode, Task
from atoll.core.sampling import Sampler, derive_seed
from atoll.envs.base import Context
from atoll.envs.custom import CustomSettings
from atoll.gateway.gateway import Gateway
from atoll.gateway.observed import Observed
from atoll.gateway.policy import RecordedPolicy
from atoll.gateway.tree import settle
from atoll.run.plan import Plan

AGENT_SECONDS = 600.0


class Playing(Protocol):
    async def play(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> None:
        """Fill in the episode. Raises `Lost` if its sampler or its worker dies."""

    async def run(self) -> None:
        """Runs beside the loop, and raises if no episode can be played any more."""

    async def ready(self) -> None: ...


@asynccontextmanager
async def open_player(plan: Plan, context: Context) -> AsyncIterator["Player"]:
    recipe = plan.recipe
    async with AsyncExitStack() as stack:
        environments = [await stack.enter_async_context(env.start(context)) for env in recipe.envs]
        gateway = Gateway(plan.renderer, recipe.gateway if recipe.agent.uses_gateway else None)
        yield Player(plan, environments, await stack.enter_async_context(gateway), context.key)


@dataclass(frozen=True)
class Player:
    plan: Plan
    environments: list[Environment]
    gateway: Gateway
    key: bytes

    async def run(self) -> None:
        await self.gateway.watch()

    async def ready(self) -> None:
        pass

    async def play(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> None:
        recipe, settings = self.plan.recipe, self.plan.recipe.envs[env]
        episode.descendants, episode.metadata = [], {}  # nothing is kept from an attempt that was lost
        try:
            trials = partial(self._trials, env, episode, count(), sampler)
            await self._attempt(env, self.environments[env], task, episode, sampler, trials)
            if settings.signed:
                async with _blame("grader", "checking its evidence", None):
                    evidence.verify(episode, self.key)
        except Lost:
            raise
        except EpisodeFailure as failure:
            fail(episode, EpisodeFailure(failure.kind, recipe.redacted(failure.detail)))

    async def _attempt(
        self, env: int, where: Environment, task: Task, episode: Episode, sampler: Sampler, trials: Play | None = None
    ) -> None:
        recipe, settings = self.plan.recipe, self.plan.recipe.envs[env]
        # The built-in environments limit their own set-up and grading. Nothing says that the user's does.
        limit = (recipe.agent.timeout or AGENT_SECONDS) if isinstance(settings, CustomSettings) else None
        stack = AsyncExitStack()
        try:
            async with _blame("environment", "set-up", limit):
                session = await stack.enter_async_context(where.open(task))
            budget = self.plan.budget(episode.split, episode.seed, session.max_turns)
            policy = self.gateway.policy(sampler, episode, budget, recipe.agent.delegation, recipe.repeatable)
            observed = cast(Session, Observed(session, episode, recipe.agent.fields_of(task)))
            answer = await self._work(policy, observed, episode)
            async with _blame("grader", "grading", limit):
                await policy.end(out_of_time=episode.stop == "time")
                # A session need not derive from `Session`, and may use the name for something else.
                if trials and iscoroutinefunction(getattr(session, "trials", None)):
                    await session.trials(answer, trials)
                grade = _checked(await session.grade(answer, episode))
        finally:
            async with _blame("environment", "tear-down", limit):
                await stack.aclose()
        episode.reward, episode.success = grade.reward, grade.reward >= settings.threshold
        episode.info = grade.info
        settle(episode, settings.threshold)

    async def _trials(
        self, env: int, of: Episode, numbers: Iterator[int], sampler: Sampler, where: Environment, tasks: Sequence[Task]
    ) -> list[Episode]:
        """They run within their episode's place in the pool and its lease of a sampler, so they wait for neither."""

        async def one(task: Task, number: int) -> Episode:
            trial = Episode(f"{of.id}.trial-{number}", task.id, of.group, of.env, of.split)
            trial.seed = derive_seed(of.seed, "trial", number)
            await self._attempt(env, where, task, trial, sampler)
            return trial

        numbered = [(task, next(numbers)) for task in tasks]
        if self.plan.recipe.repeatable or not tasks:  # lockstep counts on one request at a time from an episode
            return [await one(*each) for each in numbered]
        return await together(one(*each) for each in numbered)

    async def _work(self, policy: RecordedPolicy, session: Session, episode: Episode) -> str:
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
        replied = any(node.turns for node in episode.tree)
        if not replied and episode.stop == "context":
            raise EpisodeFailure("environment", f"the prompt alone fills the context of {self.plan.context} tokens")
        if not replied and episode.stop == "time":
            raise EpisodeFailure("timeout", "the agent's time ran out before the model had replied once")
        return policy.answer if answer is None else answer


def fail(episode: Episode, failure: EpisodeFailure) -> None:
    episode.status, episode.failure, episode.detail = "failed", failure.kind, failure.detail[:4000]
    episode.reward, episode.success, episode.info = None, False, {}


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
