"""What the agents that call the gateway over HTTP share: their assignment, and how one runs inside a sandbox."""

import copy
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Field

from atoll.agents.base import AgentSettings
from atoll.core.agent import Endpoint, Policy
from atoll.core.environment import Session
from atoll.core.errors import Crash, EpisodeFailure, UserError
from atoll.core.images import for_openai, parts_of
from atoll.core.processes import describe_exit
from atoll.core.records import Message, Task, Tool
from atoll.core.sampling import Budget
from atoll.core.sandbox import Result, Sandbox
from atoll.tasks.columns import find

# These mean SIGHUP, SIGINT, SIGKILL and SIGTERM, which in a sandbox come from the policy's commands or its limits.
_ENDED_BY_POLICY = (129, 130, 137, 143)
OUTAGE_STATUS = 75  # EX_TEMPFAIL in sysexits.h


class OwnAgentSettings(AgentSettings):
    """The keys that the user's function and the user's program share."""

    can_report_reward: ClassVar[bool] = True

    task_fields: list[str] | None = Field(default=None, min_length=1)
    """Columns of the task's row that the agent is given as `fields`, such as `["db_id"]`. By default none."""

    def check_tasks(self, tasks: Sequence[Task], split: str) -> None:
        for name in self.task_fields or ():
            if tasks and all(find(task.data, name) is None for task in tasks):
                columns = ", ".join(tasks[0].data)
                raise UserError(f"agent.task_fields: no {split} task has a column {name!r}. The first has {columns}")

    @property
    def shown_columns(self) -> list[str]:
        return self.task_fields or []


@dataclass(frozen=True)
class Assignment:
    """One episode, as an outside agent sees it. Only a harness is given the whole of the task's row."""

    prompt: str  # the text of the last user message
    messages: list[Message]
    tools: list[Tool]
    openai_base_url: str
    anthropic_base_url: str
    api_key: str = field(repr=False)  # it works for both APIs, until the episode ends
    fields: dict[str, Any] = field(default_factory=dict)  # the columns that `agent.task_fields` names, or all
    limits: dict[str, Any] = field(default_factory=dict)  # `context`, `max_tokens` and `max_turns`

    @classmethod
    def of(cls, session: Session, endpoint: Endpoint, budget: Budget) -> "Assignment":
        prompt = next((text(message) for message in reversed(session.messages) if message["role"] == "user"), "")
        messages = [copy.deepcopy(message) for message in session.messages]
        for message in messages:
            if "content" in message:
                message["content"] = for_openai(message["content"])
        tools = copy.deepcopy(list(session.tools))
        fields = copy.deepcopy(getattr(session, "task_fields", {}))
        limits = {"context": budget.context, "max_tokens": budget.max_tokens, "max_turns": budget.max_turns}
        return cls(prompt, messages, tools, f"{endpoint.url}/v1", endpoint.url, endpoint.key, fields, limits)

    def file(self) -> bytes:
        """Return the content of the file that `ATOLL_TASK` names."""
        task = {name: getattr(self, name) for name in ("prompt", "messages", "tools", "fields", "limits")}
        return json.dumps(task).encode()

    def variables(self, task_file: str) -> dict[str, str]:
        return {
            "OPENAI_BASE_URL": self.openai_base_url,
            "OPENAI_API_BASE": self.openai_base_url,  # the older name, which some libraries prefer
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.anthropic_base_url,
            "ANTHROPIC_API_KEY": self.api_key,
            "ATOLL_TASK": task_file,
        }


def text(message: Message) -> str:
    """Return a message's text, without its images."""
    return "\n".join(part for part in parts_of(message.get("content")) if isinstance(part, str))


@asynccontextmanager
async def relayed(policy: Policy, session: Session) -> AsyncIterator[tuple[Sandbox, Assignment]]:
    """Serve the policy at an address inside the episode's sandbox."""
    if session.sandbox is None:
        raise EpisodeFailure("agent", "this agent runs inside the sandbox, and the environment has none")
    async with policy.serve(session) as endpoint:
        inside = Endpoint("127.0.0.1", await session.sandbox.relay(endpoint.port), endpoint.key)
        yield session.sandbox, Assignment.of(session, inside, policy.budget)


async def run_inside(sandbox: Sandbox, command: str, env: Mapping[str, str]) -> Result:
    process = await sandbox.spawn(command, env=env)
    try:
        return await process.wait()
    except BaseException:
        await process.kill()
        raise


def require_success(name: str, result: Result, *, inside: bool) -> None:
    """Raise if the agent's program failed. `inside` says that it ran in the sandbox."""
    status = result.exit_code
    if not status or (inside and status in _ENDED_BY_POLICY):
        return
    message = describe_exit(name, status, result.output.strip()[-1500:])
    # A program in a sandbox cannot report an outage: it reaches no service, and the policy could choose its status.
    if status == OUTAGE_STATUS and not inside:
        raise EpisodeFailure("agent", message)
    raise Crash("agent", message)
