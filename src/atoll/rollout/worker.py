"""Run one episode: open the environment, let the agent work, grade the result, and tear down.

However the episode ends, the outcome is recorded on it: a grade, a crash or a failure (see `failures.py`).
"""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from itertools import count
from typing import Any, NamedTuple, Protocol, cast

from atoll.agents.delegation import gather_or_cancel
from atoll.config.plan import Plan
from atoll.core import evidence, user_code
from atoll.core.blame import blame, is_timeout
from atoll.core.clock import limit_by, time_limit
from atoll.core.credentials import map_text, redact
from atoll.core.environment import Environment, Grade, RunTrials, Session
from atoll.core.errors import Crash, EpisodeFailure, LimitReached, Lost, RunError, UserError
from atoll.core.explanation import stored_text
from atoll.core.load import own_share
from atoll.core.records import Episode, Task
from atoll.core.sampling import Completion, Request, Sampler, derive_seed
from atoll.envs.base import Context
from atoll.envs.harness import scorecard_of
from atoll.gateway.gateway import Gateway
from atoll.gateway.observed import ObservedSession, drop_seen_observations
from atoll.gateway.policy import RecordedPolicy
from atoll.gateway.tree import finalize_children
from atoll.rollout.failures import errors_of, mark_crashed, mark_failed
from atoll.rollout.harness import run_harness
from atoll.rollout.rows import stored_row

AGENT_SECONDS = 600.0  # the agent's time limit, if neither the recipe nor the task sets one
# The agent's clock stands still while it waits for the sampler. These two keep that from going on for ever.
SAMPLER_TIMEOUT_FACTOR = 10  # one reply may take this many times the agent's time limit
MAX_UNTIMED_CALLS = 10_000  # after these, the clock runs during a call too
MAX_STORED_ANSWER = 8000  # characters
NO_CALL = (
    "the agent never called the gateway, or no call was accepted. Its client must use the address and key that it is "
    "given: job.openai_base_url and job.api_key, or OPENAI_BASE_URL and OPENAI_API_KEY"
)


class RolloutWorker(Protocol):
    """Runs episodes, in this process or on a cluster."""

    async def run_episode(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> None:
        """Fill in the episode. `env` is an index into `[[envs]]`. Raises `Lost` if the sampler or the worker dies."""

    async def run(self) -> None:
        """Keep the worker going beside the loop, and raise if it can run no more episodes."""

    async def ready(self) -> None:
        """Wait until the worker has started."""


@asynccontextmanager
async def open_worker(plan: Plan, context: Context) -> AsyncIterator["LocalWorker"]:
    """Start the recipe's environments and a gateway in this process."""
    recipe = plan.recipe
    recipe.register_credentials()
    user_code.replace_blocked_loop()
    async with AsyncExitStack() as stack:
        environments = [await stack.enter_async_context(env.start(context)) for env in recipe.envs]
        renderer = None if recipe.hosted else plan.renderer
        gateway = Gateway(renderer, recipe.gateway if recipe.agent.uses_gateway else None)
        yield LocalWorker(plan, environments, await stack.enter_async_context(gateway), context.key)


class _Attempt(NamedTuple):
    """An episode, with all that is needed to run it."""

    env: int  # an index into `[[envs]]`
    environment: Environment  # the started environment, or for a trial, the one that the session asked for
    task: Task
    episode: Episode
    sampler: Sampler
    run_trials: RunTrials | None = None  # for `Session.trials`; a trial can have none of its own


class _AgentResult(NamedTuple):
    answer: str | None = None
    error: EpisodeFailure | None = None


@dataclass(frozen=True)
class LocalWorker:
    plan: Plan
    environments: list[Environment]
    gateway: Gateway
    key: bytes  # with which verifiers sign their evidence

    async def run(self) -> None:
        await self.gateway.watch()

    async def ready(self) -> None:
        pass

    async def run_episode(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> None:
        recipe = self.plan.recipe
        # Nothing is kept from an earlier attempt that was lost.
        episode.descendants = []
        episode.metadata = {}
        episode.judgement = {}
        settings = recipe.envs[env]
        if not settings.has_episodes:  # a file's prompts have no grader
            episode.row = stored_row(task)
            episode.grader = "the judge" if settings.judge_only else redact(settings.grader_of(task))
            episode.threshold = settings.threshold
        try:
            async with user_code.episode(recipe.agent.timeout or AGENT_SECONDS) as owner:
                untimed = _UntimedSampler(sampler, owner)
                run_trials = partial(self._run_trials, env, episode, count(), untimed)
                await self._run_and_reward(_Attempt(env, self.environments[env], task, episode, untimed, run_trials))
            if settings.signed:
                async with errors_of("grader", "checking its evidence", None):
                    evidence.verify(episode, self.key)
        except Lost:
            raise
        except EpisodeFailure as failure:
            mark_failed(episode, failure)
        finally:  # an episode that is aborted is stored too
            for node in episode.tree:
                drop_seen_observations(node)
                _redact_credentials(node)

    async def _run_and_reward(self, attempt: _Attempt) -> None:
        """Give the episode its grade, or the reward of a crash. Raises `EpisodeFailure` if it can have neither."""
        recipe, episode = self.plan.recipe, attempt.episode
        settings = recipe.envs[attempt.env]
        try:
            grade = await self._run_session(attempt)
        except Crash as crash:
            if not _has_reply(episode):  # so the policy cannot be the cause
                failure = EpisodeFailure(crash.kind, crash.detail)
                failure.traceback = crash.traceback
                raise failure from None
            mark_crashed(episode, crash, recipe.algorithm.crash_reward(settings.threshold))
            return
        episode.reward = grade.reward
        episode.success = settings.is_success(grade)
        episode.info = grade.info
        # Where the model's own commands can read the gateway's key, they could forge the grades of child episodes.
        key_in_sandbox = recipe.agent.needs().processes or settings.graded_by_agent
        finalize_children(episode, settings.threshold, trust_agent=not key_in_sandbox)

    async def _run_session(self, attempt: _Attempt) -> Grade:
        """Open the environment, run the agent in it, grade the result, and close the environment."""
        recipe, episode, task = self.plan.recipe, attempt.episode, attempt.task
        settings = recipe.envs[attempt.env]
        seconds = None if settings.limits_its_time else (recipe.agent.timeout or AGENT_SECONDS)
        stack = AsyncExitStack()
        try:
            async with errors_of("environment", "set-up", seconds):
                session = await stack.enter_async_context(attempt.environment.open(task))

            # The policy records each model call on the episode, and `ObservedSession` records each observation.
            budget = self.plan.budget(episode.split, episode.seed, session.max_turns)
            policy = self.gateway.policy(attempt.sampler, episode, budget, recipe.agent.delegation, recipe.repeatable)
            fields = task.data if settings.graded_by_agent else recipe.agent.fields_of(task)
            observed = cast(Session, ObservedSession(session, episode, fields))
            answer = await self._get_answer(policy, observed, episode)
            while settings.has_steps and await _begin_next_step(session, episode):
                answer = await self._get_answer(policy, observed, episode)

            if answer != _last_reply(episode) and not settings.graded_by_agent:
                episode.answer = stored_text(str(answer), MAX_STORED_ANSWER)
            if settings.judge:  # it is asked later, when the episode has given back its sandbox and its sampler
                episode.judgement = {"answer": answer}
            async with errors_of("grader", "grading", seconds):
                await policy.end(out_of_time=episode.stop == "time")
                if settings.judge_only:
                    return Grade(0.0)
                # A session need not derive from `Session`, and may use the name `trials` for something else.
                if attempt.run_trials and iscoroutinefunction(getattr(session, "trials", None)):
                    await session.trials(answer, attempt.run_trials)
                return _as_grade(await session.grade(answer, episode))
        finally:
            async with errors_of("environment", "tear-down", seconds):
                await stack.aclose()

    async def _get_answer(self, policy: RecordedPolicy, session: Session, episode: Episode) -> str:
        """Run the agent and return its answer. Raises `EpisodeFailure` if it broke, or if the model never replied."""
        seconds = self.plan.recipe.agent.timeout or session.timeout or AGENT_SECONDS
        scorecard = scorecard_of(session)
        if scorecard:  # the agent is a harness, which reports its own reward
            user_code.OWNER.get().patience = seconds + scorecard.grade_timeout
            answer = None
            error = await run_harness(self.plan.agent(policy, session), policy, scorecard, episode, seconds)
            if not _has_reply(episode) and episode.stop in ("context", "time"):
                error = None  # the limit is the cause, and is named below
        else:
            user_code.OWNER.get().patience = seconds
            answer, error = await self._run_agent(policy, session, episode, seconds)

        if policy.failure:
            raise policy.failure
        if error:
            if error.kind == "agent" and not _has_reply(episode):
                error.detail += f" ({NO_CALL})"
            raise error
        if not _has_reply(episode):
            self._explain_missing_reply(episode)
        return policy.answer if answer is None else answer

    async def _run_agent(
        self, policy: RecordedPolicy, session: Session, episode: Episode, seconds: float
    ) -> _AgentResult:
        """Run the agent under its time limit. Unless it breaks, set `episode.stop` to the reason that it stopped."""
        # The clock slows down when the episode's processes are short of CPU. It sees this process and its children,
        # so a sandbox whose processes are elsewhere, such as a container, has to report on them.
        sandbox: Any = getattr(session, "sandbox", None)
        shares = [sandbox.core_share()] if getattr(type(sandbox), "runs_outside_our_processes", False) else []
        answer = None
        try:
            async with time_limit(seconds, *shares) as deadline:
                answer = await self.plan.agent(policy, session)
            episode.stop = policy.limit or "done"
        except LimitReached as reached:
            episode.stop = reached.limit
        except (RunError, UserError):
            raise
        except Exception as error:
            from_another_part = isinstance(error, EpisodeFailure) and error.kind != "agent"
            # An agent's client that gives up on a long reply has met a time limit, and no outage.
            if deadline.expired() or (policy.cut_off and not from_another_part and is_timeout(error)):
                episode.stop = "time"
            # An outside agent often crashes on the error that announces a limit.
            elif policy.limit and not from_another_part:
                episode.stop = policy.limit
            else:
                return _AgentResult(answer, blame("agent", error))
        return _AgentResult(answer)

    def _explain_missing_reply(self, episode: Episode) -> None:
        """Raise the failure that explains why the agent stopped before the model had replied."""
        if episode.stop == "done":
            raise EpisodeFailure("agent", NO_CALL)
        if episode.stop == "context":
            context = "the model's context" if self.plan.recipe.hosted else f"the context of {self.plan.context} tokens"
            raise EpisodeFailure("environment", f"the prompt alone fills {context}")
        if episode.stop == "time":
            raise EpisodeFailure("timeout", "the agent's time ran out before the model had replied once")

    async def _run_trials(
        self,
        env: int,
        parent: Episode,
        numbers: Iterator[int],
        sampler: Sampler,
        environment: Environment,
        tasks: Sequence[Task],
    ) -> list[Episode]:
        """Run the extra episodes that a session asks for in `Session.trials`, such as tries at a task that it wrote.

        They use the parent's place in the pool and its lease of a sampler, so they wait for neither.
        """

        async def run_trial(task: Task, number: int) -> Episode:
            trial = Episode(f"{parent.id}.trial-{number}", task.id, parent.group, parent.env, parent.split)
            trial.seed = derive_seed(parent.seed, "trial", number)
            await self._run_and_reward(_Attempt(env, environment, task, trial, sampler))
            return trial

        numbered = [(task, next(numbers)) for task in tasks]
        if self.plan.recipe.repeatable or not tasks:  # lockstep counts on one request at a time from an episode
            return [await run_trial(task, number) for task, number in numbered]
        return await gather_or_cancel(run_trial(task, number) for task, number in numbered)


@dataclass
class _UntimedSampler:
    """A sampler whose replies cost the episode none of its time, since their speed depends on the other episodes."""

    sampler: Sampler
    owner: user_code.Owner
    calls: int = 0

    async def generate(self, request: Request) -> Completion:
        self.calls += 1
        seconds = SAMPLER_TIMEOUT_FACTOR * self.owner.patience
        try:
            with self.owner.waits.waiting(lambda: self.calls <= MAX_UNTIMED_CALLS):
                async with limit_by(seconds, own_share):
                    return await self.sampler.generate(request)
        except TimeoutError:
            limit = f"{seconds:g} s, which is {SAMPLER_TIMEOUT_FACTOR} times agent.timeout"
            raise EpisodeFailure("timeout", f"the sampler gave no reply in {limit}") from None


async def _begin_next_step(session: Any, episode: Episode) -> bool:
    """Begin the task's next step, if it has one and the agent has turns and tokens left. Return whether it did."""
    async with errors_of("grader", "grading", None):
        return episode.stop not in ("turns", "tokens") and bool(await session.next_step())


def _has_reply(episode: Episode) -> bool:
    return any(node.turns for node in episode.tree)


def _last_reply(episode: Episode) -> str:
    replies = [turn.reply for turn in episode.turns if turn.used and turn.reply]
    return str(replies[-1].get("content") or "") if replies else ""


def _as_grade(result: Any) -> Grade:
    """Check what a grader returned, which is a `Grade` or a bare number."""
    grade = result if isinstance(result, Grade) else Grade(result)
    if not hasattr(grade.reward, "__float__") or not math.isfinite(grade.reward):
        raise Crash("grader", f"the reward must be a finite number, not {grade.reward!r}")
    return Grade(float(grade.reward), grade.info)


def _redact_credentials(episode: Episode) -> None:
    episode.metadata = map_text(episode.metadata, redact)
    episode.judgement = map_text(episode.judgement, redact)
    # Evidence is signed, so it must stay as it is.
    episode.info = {key: value if key == "evidence" else map_text(value, redact) for key, value in episode.info.items()}
