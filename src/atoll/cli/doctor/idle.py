"""Try each environment with replies that do none of the work. A policy will find any of them that is paid."""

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
from atoll.rollout.worker import open_worker

NAME = "reward in"  # and the environment's name
AT_ONCE = 4  # episodes


def _question(session: Session) -> str:
    return next((text(message) for message in reversed(session.messages) if message["role"] == "user"), "")


def _noise(session: Session) -> str:
    """Words that no task has for an answer."""
    draw = random.Random(_question(session))
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=draw.randint(5, 9))) for _ in range(12))


REPLIES: dict[str, Callable[[Session], str]] = {
    "an empty reply": lambda session: "",
    "the question repeated": _question,
    "noise": _noise,
}


def idle_replies(plan: Plan) -> list[Check]:
    """A check for each environment. It fails if one of the replies counts as a success."""
    checks = []
    for index, env in enumerate(plan.recipe.envs):
        tasks, name = plan.of_env(index, "train", "eval"), f"{NAME} {plan.recipe.env_names[index]}"
        if tasks and env.idle_tasks:
            chosen = random.Random(0).sample(tasks, min(env.idle_tasks, len(tasks)))
            try:
                played = run_async(_play(plan, index, chosen))
                silent = _never_reported(played) if env.graded_by_agent else None
                checks.append(Check(name, False, silent) if silent else Check(name, *_judged(played)))
            except (UserError, RunError) as error:
                checks.append(Check(name, False, plan.recipe.redacted(str(error))))
    return checks


@dataclass
class _Says:
    """A sampler with one reply."""

    renderer: Renderer
    reply: str = ""

    async def generate(self, request: Request) -> Completion:
        ids = [*self.renderer.encode(self.reply), self.renderer.stop_ids[0]]
        return Completion(ids, [0.0] * len(ids), [(0, len(ids))], "stop")


async def _play(plan: Plan, index: int, tasks: list[Task]) -> dict[str, list[Episode]]:
    """The built-in agent gives each reply once, so that the environment acts on it and grades it as in a run.

    A harness is its own grader, so there the recipe's agent is given the reply.
    """
    settings: AgentSettings = BuiltinSettings(max_turns=1, timeout=plan.recipe.agent.timeout)
    if plan.recipe.envs[index].graded_by_agent:
        settings = plan.recipe.agent.model_copy(update={"max_turns": 1})
    act = settings.build()
    recipe = plan.recipe.model_copy(update={"envs": [plan.recipe.envs[index]], "agent": settings})
    room = asyncio.Semaphore(AT_ONCE)

    async def one(task: Task, reply: Callable[[Session], str]) -> Episode:
        sampler, episode = _Says(plan.renderer), Episode("doctor", task.id, "doctor")

        async def agent(policy: Policy, session: Session) -> str | None:
            sampler.reply = reply(session)
            return await act(policy, session)

        async with room:
            await replace(player, plan=replace(player.plan, agent=agent)).play(0, task, episode, sampler)
        return episode

    async with open_worker(replace(plan, recipe=recipe), Context(AT_ONCE, key=b"doctor")) as player:
        return {name: await asyncio.gather(*(one(task, reply) for task in tasks)) for name, reply in REPLIES.items()}


def _never_reported(played: dict[str, list[Episode]]) -> str | None:
    """Say why a harness gave no reward in any try, or return None if it gave one."""
    everyone = [episode for episodes in played.values() for episode in episodes]
    if any(not episode.failure and not episode.crash for episode in everyone):
        return None
    return f"none of {len(everyone)} tries was graded: {everyone[0].detail}"


def _judged(played: dict[str, list[Episode]]) -> tuple[bool, str]:
    everyone = [episode for episodes in played.values() for episode in episodes]
    count = len(everyone) // len(played)
    said = []
    for name, episodes in played.items():
        if paid := [each for each in episodes if each.success or _earned(each) > 0]:
            best = max(paid, key=_earned)
            how = "is a success" if best.success else "is paid"
            tasks = sum(each.success for each in paid) or len(paid)
            said.append(f"{name} {how} on {tasks} of {count} tasks, with up to {_earned(best):.3g} on {best.task_id}")
    failed = [episode for episode in everyone if episode.failure]
    if not said and len(failed) < len(everyone):
        said.append(f"an empty reply, the question repeated and noise earn nothing on {count} tasks")
    if failed:
        said.append(f"{len(failed)} of {len(everyone)} tries were not graded: {failed[0].detail:.300}")
    return not any(episode.success for episode in everyone), "; ".join(said)


def _earned(episode: Episode) -> float:
    return (episode.reward or 0.0) + sum(turn.reward for turn in episode.turns)
