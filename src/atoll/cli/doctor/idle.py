"""Try each environment with replies that do none of the work. If one of them is rewarded, training will find it."""

import asyncio
import random
import string
from collections.abc import Callable
from dataclasses import dataclass, replace

from atoll.agents.base import AgentSettings
from atoll.agents.builtin import BuiltinSettings
from atoll.agents.outside import text
from atoll.config.plan import Plan
from atoll.core.agent import Policy
from atoll.core.environment import Session
from atoll.core.errors import RunError, UserError
from atoll.core.records import Check, Episode, Task
from atoll.core.sampling import Completion, Request
from atoll.core.threads import run_async
from atoll.envs.base import Context
from atoll.gateway.render import Renderer
from atoll.rollout.judging import open_judges
from atoll.rollout.worker import open_worker

CHECK_PREFIX = "reward in"  # a check's name is this and the environment's name
CONCURRENCY = 4  # episodes at once


def _question(session: Session) -> str:
    return next((text(message) for message in reversed(session.messages) if message["role"] == "user"), "")


def _noise(session: Session) -> str:
    """Return random words, which are the answer to no task."""
    rng = random.Random(_question(session))
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(5, 9))) for _ in range(12))


REPLIES: dict[str, Callable[[Session], str]] = {
    "an empty reply": lambda session: "",
    "the question repeated": _question,
    "noise": _noise,
}


def idle_replies(plan: Plan) -> list[Check]:
    """Return a check for each environment. It fails if one of the replies counts as a success."""
    checks = []
    for index, env in enumerate(plan.recipe.envs):
        tasks = plan.tasks_of_env(index, "train", "eval")
        name = f"{CHECK_PREFIX} {plan.recipe.env_names[index]}"
        if tasks and env.idle_tasks:
            chosen = random.Random(0).sample(tasks, min(env.idle_tasks, len(tasks)))
            try:
                episodes_of_reply = run_async(_try_replies(plan, index, chosen))
                problem = _why_never_graded(episodes_of_reply) if env.graded_by_agent else None
                checks.append(Check(name, False, problem) if problem else _assess(name, episodes_of_reply))
            except (UserError, RunError) as error:
                checks.append(Check(name, False, plan.recipe.redacted(str(error))))
    return checks


@dataclass
class _FixedSampler:
    """A stand-in for the sampler, which always returns `reply`."""

    renderer: Renderer
    reply: str = ""

    async def generate(self, request: Request) -> Completion:
        ids = [*self.renderer.encode(self.reply), self.renderer.stop_ids[0]]
        return Completion(ids, [0.0] * len(ids), [(0, len(ids))], "stop")


async def _try_replies(plan: Plan, index: int, tasks: list[Task]) -> dict[str, list[Episode]]:
    """Run an episode of one turn for each task and each of `REPLIES`, and return the episodes by reply.

    The built-in agent gives the reply, so that the environment acts on it and grades it as it would in a run.
    A harness is its own grader, so in that case the recipe's agent is used.
    """
    settings: AgentSettings = BuiltinSettings(max_turns=1, timeout=plan.recipe.agent.timeout)
    if plan.recipe.envs[index].graded_by_agent:
        settings = plan.recipe.agent.model_copy(update={"max_turns": 1})
    act = settings.build()
    recipe = plan.recipe.model_copy(update={"envs": [plan.recipe.envs[index]], "agent": settings})
    semaphore = asyncio.Semaphore(CONCURRENCY)

    async def run_episode(task: Task, reply: Callable[[Session], str]) -> Episode:
        sampler = _FixedSampler(plan.renderer)
        episode = Episode("doctor", task.id, "doctor", plan.recipe.env_names[index])

        async def agent(policy: Policy, session: Session) -> str | None:
            sampler.reply = reply(session)
            return await act(policy, session)

        async with semaphore:
            await replace(worker, plan=replace(worker.plan, agent=agent)).run_episode(0, task, episode, sampler)
        await judges.score(task, episode)
        return episode

    context = Context(CONCURRENCY, key=b"doctor")
    async with open_worker(replace(plan, recipe=recipe), context) as worker, open_judges(plan) as judges:
        episodes_of_reply = {}
        for name, reply in REPLIES.items():
            episodes_of_reply[name] = await asyncio.gather(*(run_episode(task, reply) for task in tasks))
        return episodes_of_reply


def _why_never_graded(episodes_of_reply: dict[str, list[Episode]]) -> str | None:
    """Say why a harness gave no reward in any try, or return None if it gave one."""
    tries = [episode for episodes in episodes_of_reply.values() for episode in episodes]
    if any(not episode.failure and not episode.crash for episode in tries):
        return None
    return f"none of {len(tries)} tries was graded: {tries[0].detail}"


def _assess(name: str, episodes_of_reply: dict[str, list[Episode]]) -> Check:
    tries = [episode for episodes in episodes_of_reply.values() for episode in episodes]
    tasks = len(tries) // len(episodes_of_reply)
    details = []
    for reply, episodes in episodes_of_reply.items():
        rewarded = [episode for episode in episodes if episode.success or _total_reward(episode) > 0]
        if rewarded:
            best = max(rewarded, key=_total_reward)
            outcome = "is a success" if best.success else "is rewarded"
            count = sum(episode.success for episode in rewarded) or len(rewarded)
            details.append(
                f"{reply} {outcome} on {count} of {tasks} tasks, with up to {_total_reward(best):.3g} on {best.task_id}"
            )
    failed = [episode for episode in tries if episode.failure]
    if not details and len(failed) < len(tries):
        details.append(f"an empty reply, the question repeated and noise earn nothing on {tasks} tasks")
    if failed:
        details.append(f"{len(failed)} of {len(tries)} tries were not graded: {failed[0].detail:.300}")
    has_dead_judge = all(episode.failure and episode.judgement for episode in tries)
    return Check(name, not has_dead_judge and not any(episode.success for episode in tries), "; ".join(details))


def _total_reward(episode: Episode) -> float:
    return (episode.reward or 0.0) + sum(turn.reward for turn in episode.turns)
