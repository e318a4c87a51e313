"""OpenEnv's wire protocol: a WebSocket for each episode, which carries `reset`, `step` and `close`."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

from websockets.asyncio.client import ClientConnection
from websockets.asyncio.client import connect as open_socket
from websockets.exceptions import ConnectionClosed, InvalidStatus

from atoll.core.environment import Grade, Observation
from atoll.core.errors import Crash, EpisodeFailure
from atoll.core.records import Task
from atoll.envs.servers.base import ServerSettings, row_arguments
from atoll.envs.servers.content import MAX_MESSAGE, TOO_LARGE
from atoll.envs.servers.session import Outcome, ServerFull, ServerSession
from atoll.envs.servers.web import certificates, error_for_status, fetch

# A server whose actions are not tool calls is offered as one tool. OpenEnv lets no other tool have this name.
STEP = "step"
MESSAGE_TOO_BIG = 1009  # a WebSocket's close code


class Refused(EpisodeFailure):
    """The server's answer was an error."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__("environment", f"the server reports {data.get('code')}: {data.get('message')!s:.1000}")
        self.data = data


@asynccontextmanager
async def connect(
    settings: ServerSettings, task: Task, url: str, *, reward: Literal["sum", "last"]
) -> AsyncIterator[ServerSession]:
    schema = await fetch(settings, url, "/schema")
    try:
        socket = await open_socket(
            f"ws{url.removeprefix('http').rstrip('/')}/ws",
            additional_headers=settings.headers(),
            proxy=None if settings.local else True,
            ssl=certificates() if url.startswith("https") else None,
            max_size=MAX_MESSAGE,
            open_timeout=None,
            ping_timeout=None,  # a server at work on a long step sends no pong
            close_timeout=1,
        )
    except InvalidStatus as error:
        raise error_for_status(error.response.status_code, "/ws") from None
    session = OpenEnvSession(settings, task, socket, schema["action"], reward)
    try:
        try:
            await session.exchange("state")  # the first answer says whether there is room
        except Refused as error:
            if error.data.get("code") == "CAPACITY_REACHED":
                raise ServerFull(error.data.get("max_sessions")) from None
            if error.data.get("code") != "EXECUTION_ERROR":  # some have no state before a reset
                raise
        yield session
    finally:
        try:
            with suppress(ConnectionClosed, TimeoutError):
                await socket.send('{"type": "close"}')
                # The server hangs up once it has freed the session's slot.
                await asyncio.wait_for(socket.wait_closed(), 0 if session.unanswered else 5)
        finally:
            await socket.close()


class OpenEnvSession(ServerSession):
    def __init__(
        self,
        settings: ServerSettings,
        task: Task,
        socket: ClientConnection,
        action_schema: dict[str, Any],
        reward: Literal["sum", "last"],
    ) -> None:
        super().__init__(settings, task)
        self._socket = socket
        self._reward_rule = reward
        fields = {name: field for name, field in action_schema.get("properties", {}).items() if name != "metadata"}
        self._action_schema = {**action_schema, "properties": fields}
        self._has_tools = not fields or "tool_name" in fields or action_schema.get("title") == "ListToolsAction"
        required = action_schema.get("required") or list(fields)
        # If an action needs only one field, a reply with no tool call fills that field.
        self._reply_field = required[0] if len(required) == 1 and not self._has_tools else None
        self.calls_only = self._reply_field is None
        self._uses_tools = False
        self._rewards: list[float] = []
        self._feedback: Any = None

    async def exchange(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send one message, and return the data of its answer. Raises `Refused`."""
        with suppress(ConnectionClosed):  # what it sent before it hung up can still be read
            await self._socket.send(json.dumps({"type": kind} if data is None else {"type": kind, "data": data}))
        try:
            answer = json.loads(await self._socket.recv())
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == MESSAGE_TOO_BIG and not closed.rcvd_then_sent:
                raise EpisodeFailure("environment", TOO_LARGE) from None
            raise
        if answer["type"] == "error":
            raise Refused(answer["data"])
        return answer["data"]

    async def prepare(self) -> Any:
        first = await self.exchange("reset", row_arguments(self.task, "reset"))
        if first.get("done"):
            raise EpisodeFailure("environment", "the server ended the episode at its reset")
        if not self._has_tools:
            self.add_tool(STEP, self._action_schema.pop("description", "Take one action."), self._action_schema)
            return _visible(first["observation"])
        listing = (await self.exchange("step", {"type": "list_tools"}))["observation"]
        if error := (listing.get("metadata") or {}).get("error"):
            raise EpisodeFailure("environment", f"the server could not list its tools: {error!s:.1000}")
        for tool in listing["tools"]:
            self.add_tool(tool["name"], tool.get("description"), tool["input_schema"])
        return _visible(first["observation"])

    async def act(self, reply: str) -> Observation | None:
        if not self._reply_field or self._uses_tools:
            return None
        return await super().call(STEP, {self._reply_field: reply.strip()})

    async def call(self, name: str, arguments: Any) -> Observation:
        self._uses_tools = True
        return await super().call(name, arguments)

    async def invoke(self, name: str, arguments: dict[str, Any]) -> Outcome:
        if self._has_tools:
            action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        else:
            action = {key: value for key, value in arguments.items() if key != "metadata"}
        try:
            answer = await self.exchange("step", action)
        except Refused as error:
            return self._outcome_of_refusal(error)
        return self._outcome_of_step(answer)

    def _outcome_of_refusal(self, error: Refused) -> Outcome:
        """Return what the policy is shown if the action was invalid. Any other refusal raises."""
        code = error.data.get("code")
        if code == "VALIDATION_ERROR":
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.data.get("errors", ())]
            return Outcome("; ".join(faults) or "the action is not valid", error=True)
        # When an action's own validator refuses it, OpenEnv 0.10 fails to send the refusal, and hangs up.
        if code == "SESSION_ERROR" and "ValueError" in str(error.data.get("message")):
            self._rewards = self._rewards or [0.0]
            return Outcome("the action is not valid", error=True, done=True)
        if code == "EXECUTION_ERROR":  # the environment's `step` raised
            raise Crash(error.kind, error.detail) from None
        raise error

    def _outcome_of_step(self, answer: dict[str, Any]) -> Outcome:
        observation = answer["observation"]
        reward = answer.get("reward")
        done = bool(answer.get("done"))
        if reward is not None:
            self._rewards.append(float(reward))
        fields = observation if isinstance(observation, dict) else {}
        self._feedback = fields.get("feedback") or (fields.get("metadata") or {}).get("feedback") or self._feedback
        if not self._has_tools or not fields.keys() & {"result", "error"}:
            return Outcome(_visible(observation), done=done, reward=reward)
        match fields.get("error"), fields.get("result"):
            case {"error_type": "timeout" | "transport_error", "message": message}, _:
                raise EpisodeFailure("environment", f"the server reports: {message!s:.1000}")
            case {"message": message} | str(message), _ if message:
                return Outcome(message, error=True, done=done)
            case _, {"content": list(blocks)}:
                result = fields["result"]
                data = result.get("structured_content") or result.get("structuredContent")
                failed = bool(result.get("is_error") or result.get("isError"))
                return Outcome(blocks or data, error=failed, done=done, data=data, reward=reward)
        return Outcome(fields.get("result"), done=done, data=fields.get("result"), reward=reward)

    async def score(self, verifier: str, reply: str) -> Grade:
        if verifier:
            return await super().score(verifier, reply)
        if self.done and not self._rewards:
            raise EpisodeFailure("grader", "the server ended the episode without having given a reward")
        counted = self._rewards[-1:] if self._reward_rule == "last" else self._rewards
        return self.make_grade(sum(counted), self._feedback)


def _visible(observation: Any) -> Any:
    """Return what the policy may see of an observation. `metadata` is for the trainer, and may hold the answer."""
    if not isinstance(observation, dict):
        return observation
    return {key: value for key, value in observation.items() if key not in ("metadata", "reward", "done", "tool_name")}
