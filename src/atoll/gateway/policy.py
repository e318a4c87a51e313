"""The policy object that an agent calls, and what each route of the gateway does with it."""

import asyncio
import base64
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import Any, cast

from atoll.core.agent import Agent, Endpoint, Reply
from atoll.core.delegation import Subtask
from atoll.core.environment import Session
from atoll.core.errors import EpisodeFailure, LimitReached, describe
from atoll.core.records import Episode, Message, Tool, TurnKind
from atoll.core.sampling import Budget
from atoll.core.sandbox import Sandbox
from atoll.gateway.hosted.recorder import HostedRecorder
from atoll.gateway.hosted.turns import HostedTurnSampler
from atoll.gateway.link import Refusal
from atoll.gateway.observed import ObservedSession
from atoll.gateway.recorder import Recorder
from atoll.gateway.render import Renderer
from atoll.gateway.tree import DelegationTree, judge
from atoll.gateway.turn_sampler import Limit, PendingTurn, TurnSampler

MAX_METADATA_BYTES = 16_384  # for one episode, as JSON
# The gateway's function that offers a policy and a session over HTTP.
Serve = Callable[["RecordedPolicy", Session], AbstractAsyncContextManager[Endpoint]]


class RecordedPolicy:
    """The model as one episode sees it. Each turn is in `episode.turns` as soon as it is sampled.

    The user's agent gets this object, so the methods that only the gateway may call start with an underscore too.
    """

    def __init__(
        self, renderer: Renderer | None, serve: Serve, tree: DelegationTree, episode: Episode, budget: Budget
    ) -> None:
        self.budget = budget
        self.native_tools = renderer.native_tools if renderer else True
        self.may_delegate = tree.may_delegate(episode)
        self._renderer = renderer
        self._serve = serve
        self._tree = tree
        self._episode = episode
        sampler = tree if episode.depth else tree.sampler
        self._recorder: Recorder | HostedRecorder
        if renderer:
            self._turn_sampler = TurnSampler(renderer, sampler, episode, budget)
            self._recorder = Recorder(renderer)
        else:
            self._turn_sampler = HostedTurnSampler(sampler, episode, budget)
            self._recorder = HostedRecorder()
        self._submitted: str | None = None
        self._cut_off = False
        self._children: list[RecordedPolicy] = []
        self._unjudged: Subtask | None = None  # a child's session, until it has ended
        self._delegation_lock = asyncio.Lock() if tree.in_turn else nullcontext()

    @property
    def answer(self) -> str:
        """The answer that the agent submitted, or else the content of its last reply."""
        return self._turn_sampler.answer if self._submitted is None else self._submitted

    @property
    def limit(self) -> Limit | None:
        """The limit that the episode ended on."""
        return self._turn_sampler.limit

    @property
    def failure(self) -> EpisodeFailure | None:
        """A fault of the sampler, environment or sandbox, here or in a child, even if the agent went on after it."""
        return self._turn_sampler.failure or next(filter(None, (child.failure for child in self._children)), None)

    @property
    def cut_off(self) -> bool:
        """True if the agent disconnected while its last call was being sampled, here or in a child."""
        return self._cut_off or any(child.cut_off for child in self._children)

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        kind: TurnKind = "act",
        max_tokens: int | None = None,
    ) -> Reply:
        return await self._recorder.chat(self._turn_sampler.sample, messages, tools, kind, max_tokens)

    def count(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int:
        return self._recorder.count(messages, tools)

    def run_out_of_time(self) -> None:
        """Refuse the model calls that come over HTTP from now on, here and in every child."""
        self._tree.out_of_time = True

    def serve(self, session: Session) -> AbstractAsyncContextManager[Endpoint]:
        return self._serve(self, session)

    async def delegate(self, agent: Agent, session: Session, prompt: str) -> str:
        async with self._delegation_lock:
            child, subtask = self._open_child(session, prompt)
            try:
                answer = await agent(child, subtask)
                if answer is not None:
                    child._submitted = answer
            except LimitReached as reached:
                child._turn_sampler.limit = reached.limit
            await child.end()
        return f"{child.answer}\n(stopped: out of {child.limit})".strip() if child.limit else child.answer

    def _open_child(self, session: Session, prompt: str) -> tuple["RecordedPolicy", Subtask]:
        episode = self._tree.open(self._episode, prompt)
        budget = replace(self.budget, seed=episode.seed)
        child = RecordedPolicy(self._renderer, self._serve, self._tree, episode, budget)
        shared = ObservedSession(session.root if isinstance(session, Subtask) else session, episode)
        child._unjudged = Subtask(cast(Session, shared), prompt)
        self._children.append(child)
        return child, child._unjudged

    async def end(self, out_of_time: bool = False) -> None:
        """Judge the children that are still open, and this episode if it is a child. Raises `EpisodeFailure`."""
        for child in self._children:
            await child.end(out_of_time)
        if self._unjudged:
            self._episode.stop = self.limit or ("time" if out_of_time else "done")
            try:
                await judge(self._episode, self._unjudged, self.answer)
            except EpisodeFailure as failure:
                raise self._turn_sampler.fail(failure) from None
            self._unjudged = None

    def _annotate(self, success: float | None, metadata: dict[str, Any]) -> None:
        episode = self._episode
        merged = episode.metadata | metadata
        if success is not None and not episode.depth:
            raise Refusal(400, None, "only a child takes 'success': the root is graded by its environment")
        if len(json.dumps(merged)) > MAX_METADATA_BYTES:
            raise Refusal(413, "request_too_large", f"an episode's metadata may be {MAX_METADATA_BYTES} bytes of JSON")
        episode.metadata = merged
        if success is not None:
            episode.reward = success
            episode.info = {"judge": "agent"}

    async def _handle_request(self, session: Session, verb: str, arguments: dict[str, Any]) -> Any:
        match verb:
            case "sample":
                if self._tree.out_of_time:
                    raise Refusal(400, "time_limit_reached", "the episode has used its time")
                self._cut_off = False
                try:
                    return vars(await self._turn_sampler.sample(PendingTurn(**arguments)))
                except asyncio.CancelledError:
                    self._cut_off = True
                    raise
            case "tools":
                return {"tools": list(session.tools)}
            case "call":
                observation = await session.call(arguments["name"], arguments["arguments"])
                result: dict[str, Any] = {"text": observation.text, "done": observation.done}
                if observation.images:  # encoding them would block the event loop
                    result["images"] = await asyncio.to_thread(lambda: [image.uri for image in observation.images])
                return result
            case "submit":
                self._submitted = arguments["answer"]
                return {}
            case "annotate":
                self._annotate(**arguments)
                return {}
        return await _in_sandbox(session.sandbox, verb, arguments)


async def _in_sandbox(sandbox: Sandbox | None, verb: str, arguments: dict[str, Any]) -> Any:
    if sandbox is None:
        raise Refusal(404, "no_sandbox", "this episode has no sandbox")
    if verb == "run":
        return vars(await sandbox.run(arguments["command"], timeout=arguments["timeout"]))
    try:
        if verb == "read":
            return base64.b64encode(await sandbox.read(arguments["path"])).decode()
        await sandbox.write({arguments["path"]: base64.b64decode(arguments["data"])})
    except (OSError, ValueError) as error:  # the path is the agent's choice
        raise Refusal(404 if isinstance(error, FileNotFoundError) else 400, None, describe(error)) from None
    return {}
