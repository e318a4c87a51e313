"""One episode on a server, whichever protocol it speaks."""

import asyncio
import json
import math
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from atoll.core.clock import time_limit
from atoll.core.environment import Grade, Observation, Session
from atoll.core.errors import Crash, EpisodeFailure, FailureClass, describe
from atoll.core.explanation import MAX_COMPARED, stored_text
from atoll.core.images import content, parts_of
from atoll.core.nesting import is_deeper_than
from atoll.core.records import Episode, Task, Tool
from atoll.envs.servers.base import ServerSettings, row_arguments
from atoll.envs.servers.content import observe
from atoll.envs.servers.process import ServerProcess

T = TypeVar("T")
MAX_LISTING = 1 << 20  # bytes of all the tools' names, descriptions and schemas


class ServerFull(Exception):
    """The server has no room for another session now."""

    def __init__(self, capacity: Any = None) -> None:
        self.capacity = capacity if isinstance(capacity, int) and capacity > 0 else None


@dataclass(frozen=True)
class Outcome:
    """The server's answer to a call."""

    content: Any  # the JSON that the agent is shown
    error: bool = False
    done: bool = False
    data: Any = None  # the result as a value, where it has one
    reward: Any = None


class ServerSession(Session):
    """A protocol subclasses this, and defines `prepare` and `invoke`."""

    calls_only = True

    def __init__(self, settings: ServerSettings, task: Task) -> None:
        self.settings = settings
        self.task = task
        self.server: ServerProcess | None = None  # None if atoll did not start it
        self.all_tools: dict[str, Tool] = {}  # this includes those that are hidden from the policy
        self.done = False
        self.unanswered = False  # the server may still be at work on a call
        self._listing_bytes = 0
        self._failure: EpisodeFailure | None = None
        self._lock = asyncio.Lock()
        self._calls: set[asyncio.Task[Any]] = set()

    @abstractmethod
    async def prepare(self) -> Any:
        """Reset the episode, call `add_tool` for each tool, and return the first observation."""

    @abstractmethod
    async def invoke(self, name: str, arguments: dict[str, Any]) -> Outcome:
        """Send one tool call to the server."""

    async def begin(self) -> None:
        """Set up the episode, with its tools and its opening messages."""
        first = await self._observe(await self.prepare())
        hidden = self.settings.hidden_tools
        if missing := sorted(hidden - self.all_tools.keys()):
            raise EpisodeFailure(
                "environment", f"the server has no tool named {missing[0]!r}; it has {', '.join(self.all_tools):.500}"
            )
        self.tools = [tool for name, tool in self.all_tools.items() if name not in hidden]
        self.messages = self.settings.opening(self.task)
        if not (first.text or first.images):
            return
        last = self.messages[-1]
        if last["role"] != "user":
            self.messages.append({"role": "user", "content": first.content})
            return
        # A server often repeats the prompt.
        prompt = parts_of(last["content"])
        kept = [part for part in prompt if not isinstance(part, str) or part.strip() not in first.text]
        last["content"] = content([*kept, *first.images, first.text])

    def add_tool(self, name: str, description: str | None, schema: dict[str, Any]) -> None:
        function = {"name": name, "description": description or "", "parameters": schema}
        text = self.settings.redacted(json.dumps(function))
        self._listing_bytes += len(text)
        if self._listing_bytes > MAX_LISTING:
            raise EpisodeFailure("environment", f"the server's list of tools is over {MAX_LISTING >> 20} MB")
        self.all_tools[name] = {"type": "function", "function": json.loads(text)}

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        names = [tool["function"]["name"] for tool in self.tools]
        if name not in names:
            return Observation(f"error: there is no tool named {name!r:.100}; the tools are {', '.join(names)}")
        if problem := _why_unsendable(arguments):
            return Observation(f"error: {problem}")

        async def work() -> Observation:
            if self.done:
                return Observation("The task is over.", done=True)
            outcome = await self.invoke(name, dict(arguments))
            observation = await self._observe(outcome.content)
            self.done = outcome.done
            text = observation.text
            if not text and not observation.images:
                text = "(no output)"
            if outcome.error:
                text = f"error: {text}"
            return replace(observation, text=text, done=outcome.done)

        return await self._one_at_a_time("environment", name, work)

    async def grade(self, reply: str, episode: Episode) -> Grade:
        verifier = self.settings.verifier_of(self.task) or ""
        return await self._one_at_a_time("grader", verifier or "grading", lambda: self.score(verifier, reply))

    async def score(self, verifier: str, reply: str) -> Grade:
        """Call the tool named `verifier`, and read the reward from its result."""
        arguments = dict(row_arguments(self.task, "verify"))
        if "reply" in self.all_tools[verifier]["function"]["parameters"].get("properties", {}):
            arguments["reply"] = reply.encode(errors="replace").decode()
        outcome = await self.invoke(verifier, arguments)
        text = (await self._observe(outcome.content, MAX_LISTING)).text
        if outcome.error:
            raise Crash("grader", f"the verifier {verifier} failed: {text:.1000}")
        result = _verifier_result(outcome.data, text)
        if outage := result.get("outage"):
            raise EpisodeFailure("grader", f"the verifier {verifier} reports an outage: {outage!s:.1000}")
        for reward in (result.get("reward"), outcome.reward):
            if isinstance(reward, int | float):
                return self._with_comparison(self.make_grade(reward, result.get("feedback")), result)
        raise Crash("grader", f'the verifier must give a number or {{"reward": …}}, not {text!r:.200}')

    def _with_comparison(self, grade: Grade, result: dict[str, Any]) -> Grade:
        """Keep what the verifier says that it wanted and found."""
        given = {key: result[key] for key in ("expected", "found") if key in result}
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in given.items()}
        kept = {key: stored_text(self.settings.redacted(text), MAX_COMPARED) for key, text in texts.items()}
        return replace(grade, info=grade.info | kept)

    def make_grade(self, reward: float, feedback: Any) -> Grade:
        if not math.isfinite(reward):
            raise Crash("grader", f"the reward must be a finite number, not {reward!r}")
        text = observe(feedback, self.settings.output_limit, self.settings.redacted).text
        return Grade(float(reward), {"feedback": text} if text else {})

    async def cancel_calls(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    async def failure(self, kind: FailureClass, error: Exception) -> EpisodeFailure:
        """Return the episode's failure for an error, without secrets. An `EpisodeFailure` keeps its own kind."""
        if isinstance(error, EpisodeFailure):
            kind = error.kind
            detail = error.detail
        else:
            detail = f"the exchange with the server broke: {describe(error):.1000}"
            if self.server:
                detail += await self.server.diagnosis()
        failure_type = Crash if isinstance(error, Crash) else EpisodeFailure
        return failure_type(kind, self.settings.redacted(detail))

    async def _observe(self, value: Any, limit: int | None = None) -> Observation:
        return await asyncio.to_thread(observe, value, limit or self.settings.output_limit, self.settings.redacted)

    async def _one_at_a_time(self, kind: FailureClass, what: str, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` after all earlier calls. One that its agent gives up on still ends, or fails, before grading."""

        async def run() -> T:
            async with self._lock:
                if not self._failure:
                    seconds = self.settings.call_timeout
                    try:
                        self.unanswered = True
                        async with time_limit(seconds):
                            result = await work()
                        self.unanswered = False
                        return result
                    except TimeoutError:
                        message = f"the server did not answer {what} in {seconds:g} s (call_timeout)"
                        self._failure = EpisodeFailure("timeout", message)
                    except Exception as error:
                        self._failure = await self.failure(kind, error)
                        self.unanswered = False
                raise self._failure

        call = asyncio.create_task(run())
        self._calls.add(call)
        return await asyncio.shield(call)


def _verifier_result(data: Any, text: str) -> dict[str, Any]:
    """Return a verifier's result as an object. It may have given an object or a bare reward, as a value or as JSON."""
    if isinstance(data, dict) and data.keys() == {"result"}:  # this is how MCP wraps what is not an object
        data = data["result"]
    if data is None or isinstance(data, str):
        with suppress(ValueError, RecursionError):
            data = json.loads(text if data is None else data)
    return data if isinstance(data, dict) else {"reward": data}


def _why_unsendable(arguments: Mapping[str, Any]) -> str | None:
    """Catch arguments that would break the connection, and so turn the policy's mistake into an excused failure."""
    try:
        size = len(json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, RecursionError):
        return "the arguments are not valid JSON"
    if size > 1 << 20 or is_deeper_than(arguments, 32):
        return "the arguments are over 1 MB, or nested too deeply"
    return None
