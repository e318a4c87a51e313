"""Play one episode: set up, let the agent work, grade, tear down. Every way it can end is recorded on it."""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from itertools import count
from typing import Any, Protocol, cast

from atoll.agents.delegation import together
from atoll.config.plan import Plan
from atoll.core import aside, evidence
from atoll.core.blame import blame, is_outage, is_timeout
from atoll.core.clock import limit_by, time_limit
from atoll.core.credentials import map_text, redact, redact_error
from atoll.core.environment import Environment, Grade, Play, Session
from atoll.core.errors import Crash, EpisodeFailure, FailureClass, LimitReached, Lost, RunError, UserError
from atoll.core.load import own_share
from atoll.core.records import Episode, Task
from atoll.core.sampling import Completion, Request, Sampler, derive_seed
from atoll.envs.base import Context
from atoll.envs.harness import scorecard_of
from atoll.gateway.gateway import Gateway
from atoll.gateway.observed import Observed
from atoll.gateway.policy import RecordedPolicy
from atoll.gateway.tree import settle
from atoll.rollout.harness import run_harness
from atoll.sandbox.container import Container

AGENT_SECONDS = 600.0
# The agent's clock stands still while it waits for the sampler. These two keep that from going on for ever.
SAMPLER_PATIENCE = 10  # for one reply, in multiples of the agent's time limit
FREE_CALLS = 10_000
NO_CALL = (
    "the agent never called the gateway, or no call was accepted. Its client must use the address and key that it is "
    "given: job.openai_base_url and job.api_key, or OPENAI_BASE_URL and OPENAI_API_KEY"
)


class RolloutWorker(Protocol):
    async def play(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> None:
        """Fill in the episode. Raises `Lost` if its sampler or its worker dies."""

    async def run(self) -> None:
        """Runs beside the loop, and raises if no episode can be played any more."""

    async def ready(self) -> None: ...


@asynccontextmanager
async def open_worker(plan: Plan, context: Context) -> AsyncIterator["LocalWorker"]:
    recipe = plan.recipe
    recipe.know_credentials()
    aside.renew()
    async with AsyncExitStack() as stack:
        environments = [await stack.enter_async_context(env.start(context)) for env in recipe.envs]
        gateway = Gateway(plan.renderer, recipe.gateway if recipe.agent.uses_gateway else None)
        yield LocalWorker(plan, environments, await stack.enter_async_context(gateway), context.key)


@dataclass(frozen=True)
class LocalWorker:
    plan: Plan
    environments: list[Environment]
    gateway: Gateway
    key: bytes

    async def run(self) -> None:
        await self.gateway.watch()

    async def ready(self) -> None:
        pass

    async def play(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> None:
        settings = self.plan.recipe.envs[env]
        episode.descendants, episode.metadata = [], {}  # nothing is kept from an attempt that was lost
        try:
            async with aside.episode(self.plan.recipe.agent.timeout or AGENT_SECONDS) as owner:
                untimed = _Untimed(sampler, owner)
                trials = partial(self._trials, env, episode, count(), untimed)
                await self._attempt(env, self.environments[env], task, episode, untimed, trials)
            if settings.signed:
                async with _blame("grader", "checking its evidence", None):
                    evidence.verify(episode, self.key)
        except Lost:
            raise
        except EpisodeFailure as failure:
            fail(episode, failure)
        for node in episode.tree:
            node.metadata = map_text(node.metadata, redact)
            node.info = {key: each if key == "evidence" else map_text(each, redact) for key, each in node.info.items()}

    async def _attempt(
        self, env: int, where: Environment, task: Task, episode: Episode, sampler: Sampler, trials: Play | None = None
    ) -> None:
        """Give the episode its grade, or the reward of a crash. Raises `EpisodeFailure` if it can have neither."""
        recipe = self.plan.recipe
        threshold = recipe.envs[env].threshold
        try:
            grade = await self._graded(env, where, task, episode, sampler, trials)
        except Crash as crash:
            if not _replied(episode):  # so the policy cannot be the cause
                failure = EpisodeFailure(crash.kind, crash.detail)
                failure.traceback = crash.traceback
                raise failure from None
            episode.crash = crash.kind
            _keep_error(episode, crash)
            # The whole tree forfeits what it earned on the way, which could lift it above a graded sibling.
            for node in episode.tree:
                node.reward, node.success = recipe.algorithm.crash_reward(threshold), False
                node.info = {"judge": "root"} if node.depth else {}
                for turn in node.turns:
                    turn.reward = 0.0
        else:
            episode.reward, episode.success, episode.info = grade.reward, grade.reward >= threshold, grade.info
            key_in_sandbox = recipe.agent.needs().processes or recipe.envs[env].graded_by_agent
            settle(episode, threshold, trust_agent=not key_in_sandbox)

    async def _graded(
        self, env: int, where: Environment, task: Task, episode: Episode, sampler: Sampler, trials: Play | None
    ) -> Grade:
        recipe, settings = self.plan.recipe, self.plan.recipe.envs[env]
        limit = None if settings.limits_its_time else recipe.agent.timeout or AGENT_SECONDS
        stack = AsyncExitStack()
        try:
            async with _blame("environment", "set-up", limit):
                session = await stack.enter_async_context(where.open(task))
            budget = self.plan.budget(episode.split, episode.seed, session.max_turns)
            policy = self.gateway.policy(sampler, episode, budget, recipe.agent.delegation, recipe.repeatable)
            fields = task.data if settings.graded_by_agent else recipe.agent.fields_of(task)
            observed = cast(Session, Observed(session, episode, fields))
            answer = await self._work(policy, observed, episode)
            while settings.has_steps and await _goes_on(session, episode):
                answer = await self._work(policy, observed, episode)
            async with _blame("grader", "grading", limit):
                await policy.end(out_of_time=episode.stop == "time")
                # A session need not derive from `Session`, and may use the name for something else.
                if trials and iscoroutinefunction(getattr(session, "trials", None)):
                    await session.trials(answer, trials)
                return _checked(await session.grade(answer, episode))
        finally:
            async with _blame("environment", "tear-down", limit):
                await stack.aclose()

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
        seconds = self.plan.recipe.agent.timeout or session.timeout or AGENT_SECONDS
        scorecard = scorecard_of(session)
        if scorecard:
            aside.OWNER.get().patience = seconds + scorecard.grade_timeout
            answer = None
            broke = await run_harness(self.plan.agent(policy, session), policy, scorecard, episode, seconds)
            if not _replied(episode) and episode.stop in ("context", "time"):
                broke = None  # the limit is the cause, and is named below
        else:
            aside.OWNER.get().patience = seconds
            answer, broke = await self._run_agent(policy, session, episode, seconds)
        if policy.failure:
            raise policy.failure
        replied = _replied(episode)
        if broke and broke.kind == "agent" and not replied:
            broke.detail += f" ({NO_CALL})"
        if broke:
            raise broke
        if not replied and episode.stop == "done":
            raise EpisodeFailure("agent", NO_CALL)
        if not replied and episode.stop == "context":
            raise EpisodeFailure("environment", f"the prompt alone fills the context of {self.plan.context} tokens")
        if not replied and episode.stop == "time":
            raise EpisodeFailure("timeout", "the agent's time ran out before the model had replied once")
        return policy.answer if answer is None else answer

    async def _run_agent(
        self, policy: RecordedPolicy, session: Session, episode: Episode, seconds: float
    ) -> tuple[str | None, EpisodeFailure | None]:
        """Set the episode's `stop`, and return the agent's answer and what broke it."""
        # A container's processes are not among this process's own.
        sandbox = getattr(session, "sandbox", None)
        shares = [sandbox.core_share()] if isinstance(sandbox, Container) else []
        answer, broke = None, None
        try:
            async with time_limit(seconds, *shares) as deadline:
                answer = await self.plan.agent(policy, session)
            episode.stop = policy.limit or "done"
        except LimitReached as reached:
            episode.stop = reached.limit
        except (RunError, UserError):
            raise
        except Exception as error:
            own = isinstance(error, EpisodeFailure) and error.kind != "agent"
            # An agent's client that gives up on a long reply has met a time limit, and no outage.
            if deadline.expired() or (policy.cut_off and not own and is_timeout(error)):
                episode.stop = "time"
            elif policy.limit and not own:  # an outside agent often crashes on the error that announces a limit
                episode.stop = policy.limit
            else:
                broke = blame("agent", error)
        return answer, broke


@dataclass
class _Untimed:
    """A sampler whose replies cost the episode none of its time. How long one takes depends on the other episodes."""

    sampler: Sampler
    owner: aside.Owner
    calls: int = 0

    async def generate(self, request: Request) -> Completion:
        self.calls += 1
        seconds = SAMPLER_PATIENCE * self.owner.patience
        try:
            with self.owner.waits.waiting(lambda: self.calls <= FREE_CALLS):
                async with limit_by(seconds, own_share):
                    return await self.sampler.generate(request)
        except TimeoutError:
            late = f"the sampler gave no reply in {seconds:g} s, which is {SAMPLER_PATIENCE} times agent.timeout"
            raise EpisodeFailure("timeout", late) from None


async def _goes_on(session: Any, episode: Episode) -> bool:
    """Begin the task's next step, if it has one and the agent has turns and tokens left for it."""
    async with _blame("grader", "grading", None):
        return episode.stop not in ("turns", "tokens") and bool(await session.next_step())


def _replied(episode: Episode) -> bool:
    return any(node.turns for node in episode.tree)


def _keep_error(episode: Episode, error: EpisodeFailure) -> None:
    episode.detail = redact_error(error.detail)[:4000]
    episode.traceback = redact_error(error.traceback)[-8000:] if error.traceback else None


def fail(episode: Episode, failure: EpisodeFailure) -> None:
    _keep_error(episode, failure)
    episode.status, episode.failure = "failed", failure.kind
    episode.reward, episode.success, episode.info, episode.crash = None, False, {}, None


@asynccontextmanager
async def _blame(kind: FailureClass, what: str, seconds: float | None) -> AsyncIterator[None]:
    try:
        async with time_limit(seconds) as deadline:
            yield
    except (EpisodeFailure, RunError, UserError):
        raise
    except (Exception, SystemExit) as error:
        if deadline.expired():
            late = f"{what} took over {seconds:g} s (agent.timeout)"
            # A reply can keep its grader busy for ever.
            if kind == "grader" and not is_outage(error):
                raise Crash(kind, late) from None
            raise EpisodeFailure("timeout", late) from None
        raise blame(kind, error) from error


def _checked(result: Any) -> Grade:
    grade = result if isinstance(result, Grade) else Grade(result)
    if not hasattr(grade.reward, "__float__") or not math.isfinite(grade.reward):
        raise Crash("grader", f"the reward must be a finite number, not {grade.reward!r}")
    return Grade(float(grade.reward), grade.info)
