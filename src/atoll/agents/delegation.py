"""The built-in agent's `delegate`: as a tool, or in plain text for a model that is offered none."""

import asyncio
import re
from collections.abc import Awaitable, Iterable
from typing import TypeVar

from atoll.core.agent import Agent, Policy, ToolCall
from atoll.core.delegation import CannotDelegate
from atoll.core.environment import Session
from atoll.core.records import Message, Tool
from atoll.envs.fences import fences

DELEGATE: Tool = {
    "type": "function",
    "function": {
        "name": "delegate",
        "description": "Hand each sub-task to a copy of yourself, and get their answers. The copies work at the same "
        "time, with your tools, and see only their sub-task.",
        "parameters": {
            "type": "object",
            "properties": {"tasks": {"type": "array", "items": {"type": "string"}}},
            "required": ["tasks"],
        },
    },
}
T = TypeVar("T")
NOTE = "To hand sub-tasks to copies of yourself, write a line for each: delegate: the sub-task"


def with_instructions(messages: list[Message]) -> list[Message]:
    """Add to the system prompt how to delegate in plain text."""
    first = messages[0]
    if first["role"] == "system" and isinstance(first["content"], str):
        return [{**first, "content": f"{first['content']}\n{NOTE}"}, *messages[1:]]
    return [{"role": "system", "content": NOTE}, *messages]


def parse_subtasks(reply: str) -> list[str]:
    """Return a reply's sub-tasks: its code fences labelled `delegate`, or else its lines that start `delegate:`."""
    fenced = [text for label, text in fences(reply) if label == "delegate"]
    return fenced or [line.strip() for line in re.findall(r"(?im)^[ \t]*delegate:(.*)", reply)]


async def answer_call(agent: Agent, policy: Policy, session: Session, call: ToolCall) -> str:
    """Run a call of the `delegate` tool, and return its result."""
    tasks = call.arguments.get("tasks")
    tasks = [tasks] if isinstance(tasks, str) else tasks
    if not tasks or not isinstance(tasks, list) or not all(isinstance(task, str) for task in tasks):
        return "error: 'delegate' takes one argument, 'tasks', which is a list of strings"
    return await run_subtasks(agent, policy, session, tasks)


async def run_subtasks(agent: Agent, policy: Policy, session: Session, tasks: list[str]) -> str:
    """Run a child episode for each sub-task, and return their answers, numbered if there are several."""

    async def run_child(task: str) -> str:
        try:
            return (await policy.delegate(agent, session, task)).strip() or "(no answer)"
        except CannotDelegate as refusal:
            return f"error: {refusal}"

    answers = await gather_or_cancel(run_child(task) for task in tasks)
    return answers[0] if len(answers) == 1 else "\n".join(f"{n}. {answer}" for n, answer in enumerate(answers, 1))


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all at once. If one fails, cancel the others and raise its own error, not an exception group."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(tasks)
