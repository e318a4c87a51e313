"""Store a hosted model's replies as turns. Limits, repeated requests and the answer work as for any other policy."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from atoll.core.agent import ToolCall
from atoll.core.images import text_of
from atoll.core.records import Episode, Message, Tool, Turn
from atoll.core.sampling import Budget, Completion, Request, Sampler, Stops
from atoll.gateway.hosted.model import HostedCompletion, HostedRequest
from atoll.gateway.parse import parse_object, split_reasoning, unreadable
from atoll.gateway.render import Renderer
from atoll.gateway.turn_sampler import ParsedReply, PendingTurn, SampledTurn, TurnSampler


@dataclass(frozen=True)
class HostedTurn(SampledTurn):
    """It has no `ids`, and its `text` is the reply's content."""

    reasoning: str
    calls: list[dict[str, Any]]  # the fields of each `ToolCall`
    message: Message  # what is sent in its place when the agent echoes it
    usage: dict[str, int]

    @property
    def reply(self) -> ParsedReply:
        return ParsedReply(self.reasoning, self.text, [ToolCall(**call) for call in self.calls])

    def parse(self, renderer: Renderer, tools: Sequence[Tool], starts_in_reasoning: bool) -> ParsedReply:
        """The server has parsed it already."""
        return self.reply


class HostedTurnSampler(TurnSampler):
    def __init__(self, sampler: Sampler, episode: Episode, budget: Budget) -> None:
        # Every method that would use a renderer is replaced below.
        super().__init__(cast(Renderer, None), sampler, episode, budget)

    def _build_request(self, pending: PendingTurn, budget: Budget, max_tokens: int) -> Request:
        assert pending.body
        sampling = budget.temperature, budget.top_p, budget.top_k
        return HostedRequest([], max_tokens, budget.seed, *sampling, body=pending.body)

    def _check(self, completion: Completion) -> None:
        """`HostedModel` has checked it."""

    def _store_turn(self, pending: PendingTurn, completion: Completion, seed: int) -> SampledTurn:
        assert isinstance(completion, HostedCompletion)
        index = len(self._episode.turns)
        given = completion.message
        inline_reasoning, content = split_reasoning(text_of(given.get("content") or given.get("refusal")), False)
        reasoning = str(given.get("reasoning_content") or given.get("reasoning") or inline_reasoning)
        given_calls = given.get("tool_calls", [])[: 1 if pending.one_call else None]

        # Stop strings are applied here, since servers differ in how many they take, and some take none.
        finish = completion.finish
        stop = None
        if found := Stops(tuple(pending.stop)).find(content):
            position, stop = found
            content = content[:position]
            given_calls = []
            finish = "stop"

        calls = [_read_call(call, f"call_{index}_{number}") for number, call in enumerate(given_calls)]
        # Its other fields stay, since some servers need their own back, such as a signature of the reasoning.
        message = {key: value for key, value in given.items() if key not in ("tool_calls", "refusal", "annotations")}
        message |= {"role": "assistant", "content": content}
        if calls:
            pairs = zip(given_calls, calls, strict=True)
            message["tool_calls"] = [
                as_given | wire_call(call.id, call.name, call.arguments) for as_given, call in pairs
            ]

        turn = Turn(None, 0, [], [], [], [], content, finish, pending.kind, usage=completion.usage)
        turn.follows = pending.follows
        turn.messages = pending.messages
        turn.tools = pending.tools
        self._episode.turns.append(turn)
        fields = [vars(call) for call in calls]
        return HostedTurn(
            index, [], content, finish == "length", stop, seed, reasoning, fields, message, completion.usage
        )


def wire_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def _read_call(given: dict[str, Any], default_id: str) -> ToolCall:
    call_id = str(given.get("id") or default_id)
    name = given["function"]["name"]
    arguments = given["function"].get("arguments") or {}
    try:
        return ToolCall(call_id, name, arguments if isinstance(arguments, dict) else parse_object(str(arguments)))
    except ValueError as error:
        return ToolCall(call_id, name, {}, unreadable(name, error).error)
