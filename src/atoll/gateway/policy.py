"""The policy that an agent is handed, and what each route of the gateway does with it."""

import asyncio
import base64
import json
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from atoll.core.agent import Agent, Endpoint, Reply
from atoll.core.delegation import Subtask
from atoll.core.environment import Session
from atoll.core.errors import EpisodeFailure, LimitReached, describe
from atoll.core.records import Episode, Message, Tool, TurnKind
from atoll.core.sampling import Budget
from atoll.core.sandbox import Sandbox
from atoll.gateway.ledger import Draft, Ledger, Limit
from atoll.gateway.link import Refusal
from atoll.gateway.observed import Observed
from atoll.gateway.recorder import Recorder
from atoll.gateway.tree import Tree, judge

if TYPE_CHECKING:
    from atoll.gateway.gateway import Gateway

MAX_METADATA_BYTES = 16_384  # of one episode, as JSON


class RecordedPolicy:
    """The model as one episode sees it. Each turn is in `episode.turns` as soon as it is sampled."""

    def __init__(self, gateway: "Gateway", tree: Tree, episode: Episode, budget: Budget) -> None:
        self.budget, self.native_tools = budget, gateway.renderer.native_tools
        self.may_delegate = tree.may_delegate(episode)
        self._gateway, self._tree, self._episode = gateway, tree, episode
        self._ledger = Ledger(gateway.renderer, tree if episode.depth else tree.sampler, episode, budget)
        self._recorder = Recorder(gateway.renderer)
        self._submitted: str | None = None
        self._cut_off = False
        self._children: list[RecordedPolicy] = []
        self._unjudged: Subtask | None = None  # a child's session, until it has ended
        self._turn = asyncio.Lock() if tree.in_turn else nullcontext()

    @property
    def answer(self) -> str:
        """What the agent submitted, or else the content of its last reply."""
        return self._ledger.answer if self._submitted is None else self._submitted

    @property
    def limit(self) -> Limit | None:
        """The limit that the episode ended on."""
        return self._ledger.limit

    @property
    def failure(self) -> EpisodeFailure | None:
        """A fault of the sampler, environment or sandbox, here or in a child, even if the agent went on after it."""
        return self._ledger.failure or next(filter(None, (child.failure for child in self._children)), None)

    @property
    def cut_off(self) -> bool:
        """Whether the agent went away while its last call was being sampled, here or in a child."""
        return self._cut_off or any(child.cut_off for child in self._children)

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        kind: TurnKind = "act",
        max_tokens: int | None = None,
    ) -> Reply:
        return await self._recorder.chat(self._ledger.sample, messages, tools, kind, max_tokens)

    def count(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int:
        return self._recorder.count(messages, tools)

    def run_out_of_time(self) -> None:
        """Refuse the model calls that come over HTTP from now on, here and in every child."""
        self._tree.out_of_time = True

    def serve(self, session: Session) -> AbstractAsyncContextManager[Endpoint]:
        return self._gateway._serve(self, session)

    async def delegate(self, agent: Agent, session: Session, prompt: str) -> str:
        async with self._turn:
            child, subtask = self._open(session, prompt)
            try:
                if (answer := await agent(child, subtask)) is not None:
                    child._submitted = answer
            except LimitReached as reached:
                child._ledger.limit = reached.limit
            await child.end()
        return f"{child.answer}\n(stopped: out of {child.limit})".strip() if child.limit else child.answer

    def _open(self, session: Session, prompt: str) -> tuple["RecordedPolicy", Subtask]:
        episode = self._tree.open(self._episode, prompt)
        child = RecordedPolicy(self._gateway, self._tree, episode, replace(self.budget, seed=episode.seed))
        shared = Observed(session.root if isinstance(session, Subtask) else session, episode)
        child._unjudged = Subtask(cast(Session, shared), prompt)
        self._children.append(child)
        return child, child._unjudged

    async def end(self, out_of_time: bool = False) -> None:
        """Judge the children that are still open, and this episode if it is one. Raises `EpisodeFailure`."""
        for child in self._children:
            await child.end(out_of_time)
        if self._unjudged:
            self._episode.stop = self.limit or ("time" if out_of_time else "done")
            try:
                await judge(self._episode, self._unjudged, self.answer)
            except EpisodeFailure as failure:
                raise self._ledger.fail(failure) from None
            self._unjudged = None

    def _annotate(self, success: float | None, metadata: dict[str, Any]) -> None:
        episode, merged = self._episode, self._episode.metadata | metadata
        if success is not None and not episode.depth:
            raise Refusal(400, None, "only a child takes 'success': the root is graded by its environment")
        if len(json.dumps(merged)) > MAX_METADATA_BYTES:
            raise Refusal(413, "request_too_large", f"an episode's metadata may be {MAX_METADATA_BYTES} bytes of JSON")
        episode.metadata = merged
        if success is not None:
            episode.reward, episode.info = success, {"judge": "agent"}

    async def _act(self, session: Session, verb: str, arguments: dict[str, Any]) -> Any:
        match verb:
            case "sample":
                if self._tree.out_of_time:
                    raise Refusal(400, "time_limit_reached", "the episode has used its time")
                self._cut_off = False
                try:
                    return vars(await self._ledger.sample(Draft(**arguments)))
                except asyncio.CancelledError:
                    self._cut_off = True
                    raise
            case "tools":
                return {"tools": list(session.tools)}
            case "call":
                seen = await session.call(arguments["name"], arguments["arguments"])
                uris = [await asyncio.to_thread(getattr, image, "uri") for image in seen.images]
                return {"text": seen.text, "done": seen.done} | ({"images": uris} if uris else {})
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
