"""Sample an episode's turns within its budget, and store them in the episode.

This is the second half of a model call. `recorder.py` has turned the agent's messages into a `PendingTurn`, which
gives the prompt as the start of an earlier turn and some new ids. For example:

    episode.turns[0]    prompt [1, 2, 3], completion [4, 5]
    pending turn        parent=0, shared=5, new_ids=[6, 7]
    sent to the sampler [1, 2, 3, 4, 5, 6, 7], which samples [8, 9]
    episode.turns[1]    Turn(parent=0, shared=5, new_ids=[6, 7], completion_ids=[8, 9], ...)

An agent may send the same request again, as after a timeout. Each such attempt is stored, but only the replies that
the agent got are marked as `used`, and trained on.

This code runs beside the sampler and never in a gateway worker, so a turn is in the episode as soon as it is sampled.
"""

import asyncio
import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from atoll.core.agent import ToolCall
from atoll.core.errors import EpisodeFailure, LimitReached, RunError, describe
from atoll.core.images import ImageSpan
from atoll.core.records import Episode, Message, Tool, Turn, TurnKind, experts_from
from atoll.core.sampling import Budget, Completion, Reasoning, Request, Sampler, Stops, derive_seed
from atoll.gateway.formats import THINK
from atoll.gateway.render import Renderer

Limit = Literal["turns", "tokens", "context"]
# A reply that never reached the agent costs no turn, until the episode has sampled this many times `max_turns`.
ATTEMPTS_PER_TURN = 3
# smolagents and pydantic-ai take the final answer as a call of these tools. Each wraps a plain value in this argument.
FINAL_ANSWER_TOOLS = {"final_answer": "answer", "final_result": "response"}


@dataclass(frozen=True)
class PendingTurn:
    """A turn that has yet to be sampled. It holds only JSON values and images, since a gateway worker may send it."""

    # The prompt is the first `shared` ids of the turn `parent`, and then `new_ids`.
    parent: int | None
    shared: int
    new_ids: list[int]
    kind: TurnKind
    max_tokens: int | None
    stop: list[str]  # the agent's stop strings
    digest: str  # the hash of the prompt's text, by which a repeated request is recognised
    echoed: list[int]  # the turns whose replies the agent sent back in this request's history
    retries: int | None  # the turn that this one retries within the same request, because of a broken tool call
    reasoning: Reasoning
    messages: list[Message]  # the agent's messages since the reply of the turn that this one `follows`
    tools: list[Tool] | None  # None if they are the tools of the turn that this one `follows`
    images: Sequence[ImageSpan] = ()  # the images among `new_ids`
    grammar: str | None = None
    must_call: bool = False  # the reply has to call a tool
    one_call: bool = False  # the reply ends with its first tool call
    body: dict[str, Any] | None = None  # the request for a hosted model, which takes no ids

    @property
    def follows(self) -> int | None:
        """The turn whose reply is the last one in this turn's history."""
        if self.retries is not None:
            return self.retries
        return self.echoed[-1] if self.echoed else None


class ParsedReply(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]

    @property
    def has_unreadable_call(self) -> bool:
        return any(call.error for call in self.calls)

    def to_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message


@dataclass(frozen=True)
class SampledTurn:
    """What the recorder needs to know about a turn that has been sampled and stored."""

    index: int  # its place in `episode.turns`
    ids: list[int]
    text: str  # ends before the agent's stop string, if there was one
    cut: bool  # a token limit ended it
    stop: str | None  # the agent's stop string that ended it
    seed: int

    def parse(self, renderer: Renderer, tools: Sequence[Tool], starts_in_reasoning: bool) -> ParsedReply:
        """Split the text into reasoning, content and tool calls. With no `tools`, nothing is read as a call."""
        reasoning, content, parsed_calls = renderer.parse(self.text, tools or None, starts_in_reasoning, self.cut)
        calls = [
            ToolCall(f"call_{self.seed:x}_{number}", call.name, call.arguments, call.error)
            for number, call in enumerate(parsed_calls)
        ]
        return ParsedReply(reasoning, content, calls)


@dataclass
class _Attempt:
    """One time that the agent sent a request. It has several turns if the recorder retried a broken tool call."""

    same_request: list["_Attempt"]  # all attempts of the request in order, with this one
    turns: list[int] = field(default_factory=list)
    echoed: bool = False  # the agent has sent this attempt's reply back, so it certainly got it


class _RunningCall(NamedTuple):
    kind: TurnKind
    max_tokens: int


class TurnSampler:
    """Samples and stores the turns of one episode. Several calls of `sample` may run at once."""

    def __init__(self, renderer: Renderer, sampler: Sampler, episode: Episode, budget: Budget) -> None:
        self._renderer = renderer
        self._sampler = sampler
        self._episode = episode
        self.budget = budget
        self.limit: Limit | None = None  # the limit that the episode has run into
        self.failure: EpisodeFailure | None = None
        self._calls_started = len(episode.turns)  # numbers the calls, so that each has a seed of its own
        self._running: dict[asyncio.Future[None], _RunningCall] = {}  # each future is done when its call is
        self._attempts_by_request: dict[tuple[TurnKind, str, str | None], list[_Attempt]] = {}
        # These four are keyed by the index of a turn.
        self._attempt_of: dict[int, _Attempt] = {}
        self._tools_of: dict[int | None, list[Tool]] = {None: []}
        self._answer_of: dict[int, str] = {}
        self._required_call_of: dict[int, str] = {}  # the JSON arguments of a call that the turn had to make
        # The next turn usually extends the latest one, so its ids are cached.
        self._latest_index = -1
        self._latest_ids: list[int] = []

    @property
    def answer(self) -> str:
        """The episode's answer: what the agent's user would see of the last used reply that is not a summary.

        That is the reply's content, unless the reply gives the answer as a tool call. An agent that requires a call,
        and then ends before any limit, has taken that call for its answer, whatever the tool's name.
        """
        for index, answer in reversed(self._answer_of.items()):
            turn = self._episode.turns[index]
            if turn.used and turn.kind == "act":
                return answer if self.limit else self._required_call_of.get(index, answer)
        return ""

    def fail(self, failure: EpisodeFailure) -> EpisodeFailure:
        """Remember the episode's first failure. Return the argument, for the caller to raise."""
        self.failure = self.failure or failure
        return failure

    async def sample(self, pending: PendingTurn, budget: Budget | None = None) -> SampledTurn:
        """Sample a turn, and append it to the episode. Raises `LimitReached` and `EpisodeFailure`."""
        self._mark_echoed_replies(pending)
        attempt = self._attempt_for(pending)
        max_tokens = await self._wait_for_budget(pending, attempt)
        request = self._build_request(pending, budget or self.budget, max_tokens)

        done = asyncio.get_running_loop().create_future()
        self._running[done] = _RunningCall(pending.kind, max_tokens)
        try:
            completion = await self._generate(request)
        finally:
            del self._running[done]
            done.set_result(None)

        sampled = self._store_turn(pending, completion, request.seed)
        self._store_reply(pending, sampled)
        self._latest_index = sampled.index
        self._latest_ids = request.prompt_ids + sampled.ids

        attempt.turns.append(sampled.index)
        self._attempt_of[sampled.index] = attempt
        last_answered = next(other for other in reversed(attempt.same_request) if other.turns)
        self._mark_used(last_answered)
        if pending.kind == "act" and self.limit == "context":  # the agent has recovered, by shortening its history
            self.limit = None
        return sampled

    def _mark_echoed_replies(self, pending: PendingTurn) -> None:
        for index in pending.echoed:
            attempt = self._attempt_of[index]
            if not attempt.echoed:
                attempt.echoed = True
                self._mark_used(attempt)

    def _mark_used(self, used: _Attempt) -> None:
        """Among the attempts of one request, mark this one and any echoed ones as used, and the rest as unused."""
        for attempt in used.same_request:
            for index in attempt.turns:
                self._episode.turns[index].used = attempt is used or attempt.echoed

    def _attempt_for(self, pending: PendingTurn) -> _Attempt:
        """Start a new attempt, unless the turn is the recorder's own retry within one."""
        if pending.retries is not None:
            return self._attempt_of[pending.retries]
        same_request = self._attempts_by_request.setdefault((pending.kind, pending.digest, pending.grammar), [])
        attempt = _Attempt(same_request)
        same_request.append(attempt)
        return attempt

    async def _wait_for_budget(self, pending: PendingTurn, attempt: _Attempt) -> int:
        """Return how many tokens the turn may sample, once that no longer depends on other running calls."""
        try:
            while (max_tokens := self._allowed_tokens(pending, attempt)) is None:
                await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        except LimitReached as reached:
            self.limit = reached.limit
            raise
        return max_tokens

    def _allowed_tokens(self, pending: PendingTurn, attempt: _Attempt) -> int | None:
        """Return how many tokens the turn may sample, or None if running calls may yet use what it needs."""
        budget = self.budget
        if pending.kind == "act" and budget.max_turns is not None:
            turns_left = self._turns_left(budget.max_turns, attempt)
            if turns_left <= 0:
                raise LimitReached("turns", f"the episode has used its {budget.max_turns} turns")
            if turns_left <= sum(call.kind == "act" for call in self._running.values()):
                return None

        prompt_length = pending.shared + len(pending.new_ids)
        if prompt_length >= budget.context:
            raise LimitReached("context", f"{prompt_length} tokens > {budget.context - 1} maximum")
        allowed = min(budget.max_tokens, pending.max_tokens or budget.max_tokens, budget.context - prompt_length)
        if budget.episode_tokens is None:
            return allowed

        tokens_left = budget.episode_tokens - sum(turn.completion_tokens for turn in self._episode.turns)
        if tokens_left <= 0:
            raise LimitReached("tokens", f"the episode has used its {budget.episode_tokens} tokens")
        reserved = sum(call.max_tokens for call in self._running.values())
        if reserved and tokens_left - reserved < allowed:
            return None
        return min(allowed, tokens_left)

    def _turns_left(self, max_turns: int, attempt: _Attempt) -> int:
        turns = self._episode.turns
        actions = [index for index, turn in enumerate(turns) if turn.kind == "act"]
        # The agent is repeating its request, so it never got these replies.
        lost_attempts = [other for other in attempt.same_request if other is not attempt and not other.echoed]
        lost_turns = {index for lost in lost_attempts for index in lost.turns}
        spent = sum(turns[index].used and index not in lost_turns for index in actions)
        return min(max_turns - spent, ATTEMPTS_PER_TURN * max_turns - len(actions))

    def _build_request(self, pending: PendingTurn, budget: Budget, max_tokens: int) -> Request:
        """Put the whole prompt together from the parent's ids and the new ones, and draw the turn's seed."""
        prompt_ids = pending.new_ids
        images = list(pending.images)
        if pending.parent is not None:
            prompt_ids = self._all_ids(pending.parent)[: pending.shared] + prompt_ids
            if self._renderer.layout:
                parent_images = self._episode.prompt_images(pending.parent)
                images = [image for image in parent_images if image.end <= pending.shared] + images
        seed = derive_seed(budget.seed, self._calls_started)
        self._calls_started += 1
        return Request(
            prompt_ids=prompt_ids,
            max_tokens=max_tokens,
            seed=seed,
            temperature=budget.temperature,
            top_p=budget.top_p,
            top_k=budget.top_k,
            stop_ids=self._renderer.stop_ids,
            images=tuple(images),
            stops=self._stops(pending),
            grammar=pending.grammar,
            experts_from=experts_from(pending.shared) if self._episode.split == "train" else None,
        )

    def _stops(self, pending: PendingTurn) -> Stops | None:
        if not pending.stop:
            return None
        marks = self._renderer.template.reasoning_format or THINK
        return Stops(tuple(pending.stop), pending.reasoning, (marks.opening.strip(), marks.closing))

    def _all_ids(self, index: int) -> list[int]:
        """Return a turn's prompt and completion."""
        if index == self._latest_index:
            return self._latest_ids
        return self._episode.prompt_ids(index) + self._episode.turns[index].completion_ids

    async def _generate(self, request: Request) -> Completion:
        """Call the sampler. Its failures are remembered here, since the agent may catch them and go on."""
        try:
            completion = await self._sampler.generate(request)
            self._check(completion)
        except RunError:
            raise
        except LimitReached as reached:  # such as the limit on the tokens that child episodes share
            self.limit = reached.limit
            raise
        except EpisodeFailure as failure:
            self.fail(failure)
            raise
        except Exception as error:
            raise self.fail(EpisodeFailure("sampler", describe(error))) from error
        return completion

    def _check(self, completion: Completion) -> None:
        count = len(completion.ids)
        if not count:
            raise EpisodeFailure("sampler", "it returned no token ids")
        if len(completion.logprobs) != count or sum(tokens for _, tokens in completion.versions) != count:
            raise EpisodeFailure("sampler", "it did not return a log-probability and a version for each token")

    def _store_turn(self, pending: PendingTurn, completion: Completion, seed: int) -> SampledTurn:
        if pending.one_call:
            completion = self._cut_after_first_call(completion, pending.reasoning)
        completion, stop_match = self._cut_at_stop_string(completion, self._stops(pending))
        ids = completion.ids
        text = self._renderer.decode(ids[:-1] if ids[-1] in self._renderer.stop_ids else ids)
        index = len(self._episode.turns)
        turn = Turn(
            parent=pending.parent,
            shared=pending.shared,
            new_ids=pending.new_ids,
            completion_ids=ids,
            logprobs=completion.logprobs,
            versions=completion.versions,
            text=text,
            finish=completion.finish,
            kind=pending.kind,
            images=list(pending.images),
            follows=pending.follows,
            messages=pending.messages,
            tools=pending.tools,
            grammar=pending.grammar,
            experts=completion.experts,
        )
        self._episode.turns.append(turn)

        agent_stop = None
        if stop_match:
            position, agent_stop = stop_match
            text = text[:position]
        return SampledTurn(index, ids, text, cut=completion.finish == "length", stop=agent_stop, seed=seed)

    def _store_reply(self, pending: PendingTurn, sampled: SampledTurn) -> None:
        """Store the parsed reply on its turn, and note what it would give as the episode's answer."""
        index = sampled.index
        tools = self._tools_of[pending.follows] if pending.tools is None else pending.tools
        self._tools_of[index] = tools
        starts_in_reasoning = pending.reasoning == "open"
        reply = sampled.parse(self._renderer, tools, starts_in_reasoning)

        # If one call is unreadable, the agent gets none of the reply's calls.
        calls = [] if reply.has_unreadable_call else reply.calls
        final_answer = _final_answer(calls)
        self._answer_of[index] = reply.content if final_answer is None else final_answer
        if pending.must_call and calls and final_answer is None:
            self._required_call_of[index] = json.dumps(calls[-1].arguments, ensure_ascii=False)

        turn = self._episode.turns[index]
        tool_names = {tool["function"]["name"] for tool in tools}
        turn.bad_call = reply.has_unreadable_call or any(call.name not in tool_names for call in reply.calls)
        if reply.has_unreadable_call:  # it is stored as the plain text that was sampled
            reply = sampled.parse(self._renderer, (), starts_in_reasoning)
        turn.reply = reply.to_message()

    def _cut_after_first_call(self, completion: Completion, reasoning: Reasoning) -> Completion:
        """Drop the tokens after the first tool call. No stop string can, since an argument may hold any text."""
        decode = self._renderer.decode
        ids = completion.ids[:-1] if completion.ids[-1] in self._renderer.stop_ids else completion.ids
        text = decode(ids)
        end = self._renderer.first_call_end(text, reasoning == "open")
        if end is None:
            return completion
        kept = bisect_left(range(len(ids)), True, key=lambda count: decode(ids[:count]).startswith(text[:end]))
        return _shortened(completion, kept)

    def _cut_at_stop_string(
        self, completion: Completion, stops: Stops | None
    ) -> tuple[Completion, tuple[int, str] | None]:
        """Drop the tokens after the one that completes a stop string, as if sampling had ended there.

        Also return the stop string's position in the text, and the string itself.
        """
        if not stops:
            return completion, None

        def find_stop(token_count: int) -> tuple[int, str] | None:
            ids = [token for token in completion.ids[:token_count] if token not in self._renderer.stop_ids]
            return stops.find(self._renderer.decode(ids))

        if not find_stop(len(completion.ids)):
            return completion, None
        kept = bisect_left(range(len(completion.ids)), True, key=lambda count: find_stop(count) is not None)
        return _shortened(completion, kept), find_stop(kept)


def _shortened(completion: Completion, kept: int) -> Completion:
    """Return the completion as if sampling had stopped after `kept` tokens."""
    versions = []
    remaining = kept
    for version, tokens in completion.versions:
        if remaining > 0:
            versions.append((version, min(tokens, remaining)))
        remaining -= tokens
    experts = completion.experts
    if experts is not None:
        dropped = len(completion.ids) - kept
        experts = experts[: len(experts) - dropped]
    return Completion(completion.ids[:kept], completion.logprobs[:kept], versions, "stop", experts)


def _final_answer(calls: list[ToolCall]) -> str | None:
    """Return what an agent framework gives its user, if one of the calls is of the framework's final-answer tool."""
    for call in calls:
        # pydantic-ai offers one such tool for each type of a union.
        name = "final_result" if call.name.startswith("final_result_") else call.name
        if name in FINAL_ANSWER_TOOLS:
            wrapper = FINAL_ANSWER_TOOLS[name]
            value = call.arguments[wrapper] if call.arguments.keys() == {wrapper} else call.arguments
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return None
