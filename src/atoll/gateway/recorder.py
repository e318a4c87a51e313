"""Turn requests into token ids without tokenising sampled text again, and sampled ids into replies.

    turn 0   [system, user]                  ids: prompt0 | sampled0
    turn 1   [system, user, reply0, result]  ids: prompt0   sampled0   separator, result | sampled1

A reply that comes back in a history is recognised, and the template renders the whole history. If that text still
starts with the earlier turn's prompt and still shows its reasoning, only the text after the reply is tokenised.

A template may rewrite any part of the past, so it is always run on the whole history. All else is done once a message.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from xxhash import xxh3_128_hexdigest

from atoll.core.agent import Reply, ToolCall
from atoll.core.errors import LimitReached
from atoll.core.images import Image, Shown, images_of, parts_of
from atoll.core.prefixes import common_length
from atoll.core.records import Episode, Message, Tool, Turn, TurnKind
from atoll.core.sampling import Reasoning
from atoll.core.vision import keyed
from atoll.gateway import marks
from atoll.gateway.grammar import grammar_for
from atoll.gateway.ledger import Draft, Sampled, assistant
from atoll.gateway.parse import split_reasoning
from atoll.gateway.render import MARK, Renderer
from atoll.gateway.reply_format import ReplyFormat

Sample = Callable[[Draft], Awaitable[Sampled]]
_ENDING = 256  # characters


@dataclass(frozen=True)
class FullReply(Reply):
    """A reply, with what only the HTTP APIs report."""

    stop: str | None = None  # the stop string that ended it
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class _Tools:
    digest: str
    escaped: list[Tool]


@dataclass(frozen=True)
class _Node:
    """A turn that this recorder asked for."""

    index: int  # in the episode
    local: int  # in the recorder's own copy
    characters: int  # of its rendered prompt
    digest: str  # of its rendered prompt
    ending: str  # of its rendered prompt: most texts that differ from it do so here, which is quick to see
    tools: str  # their digest
    whole: bool  # False if a stop string hid its end from the agent


Step = tuple[Message, _Node | None]  # an escaped message, and the turn that sampled it


@dataclass(frozen=True)
class _Prompt:
    text: str
    parent: _Node | None
    shared: int
    new_ids: list[int]
    images: list[Shown]  # among `new_ids`

    @cached_property
    def digest(self) -> str:
        return _digest(self.text)

    @property
    def thinking(self) -> bool:
        """Whether it ends inside the reasoning."""
        return self.text[-32:].rstrip().endswith("<think>")


class Recorder:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.template_options = renderer.settings.options
        self._copy = Episode("", "", "")  # the ids of its turns, since the episode may be in another process
        self._latest: _Node | None = None
        self._images: dict[str, Image] = {}
        self._tools = _Tools("", [])
        # By the digest of a history that ends in a reply: that reply, and the steps that it stands for.
        self._replies: dict[str, list[tuple[Reply, list[Step]]]] = {}
        # The last history, by the digest before each message and its `repr`: the digest after it, and its steps.
        self._read: dict[tuple[str, str], tuple[str, list[Step]]] = {}

    def count(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int:
        prompt = self._prompt(self._recognise(messages)[0], self._offer(tools))
        return prompt.shared + len(prompt.new_ids)

    async def chat(
        self,
        sample: Sample,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        kind: TurnKind,
        max_tokens: int | None,
        stop: Sequence[str] = (),
        retries: int = 0,
        reply_format: ReplyFormat | None = None,
    ) -> FullReply:
        """The next reply.

        With `retries`, the caller never sees a call that it could not run. The recorder answers it with the error and
        samples again, and puts that exchange back whenever the reply returns in a history. If the retries or the
        budget run out, the last reply is returned as plain text.

        Raises `BadRequest` if no grammar can be made for `reply_format`.
        """
        history, digest = self._recognise(messages)
        start, offer, names = len(history), self._offer(tools), {tool["function"]["name"] for tool in tools}
        echoed = [node.index for _, node in history if node]
        # The messages after the last echoed reply are the same in number here as in the history.
        fresh, last = next(((n, node) for n, (_, node) in enumerate(reversed(history)) if node), (len(history), None))
        added = [{k: v for k, v in m.items() if v or k == "content"} for m in messages[len(messages) - fresh :]]
        offered = None if last and last.tools == offer.digest else list(tools)
        again: int | None = None
        errors: list[Step] = []
        demand = reply_format or ReplyFormat()
        for _ in range(retries + 1):
            prompt = self._prompt(history + errors, offer)
            reasoning, grammar = self._reasoning(prompt), None
            if demand.needs_grammar:  # in a thread, since the first one loads the tokenizer again
                grammar = await asyncio.to_thread(grammar_for, self._renderer, tools, demand, reasoning)
            draft = Draft(
                parent=prompt.parent.index if prompt.parent else None,
                shared=prompt.shared,
                new_ids=prompt.new_ids,
                kind=kind,
                max_tokens=max_tokens,
                stop=list(stop),
                digest=prompt.digest,
                echoed=echoed,
                retries=again,
                reasoning=reasoning,
                messages=added,
                tools=offered,
                images=prompt.images,
                grammar=grammar,
                must_call=demand.must_call,
                one_call=bool(tools) and not demand.parallel and not grammar,
            )
            try:
                sampled = await sample(draft)
            except LimitReached:
                if again is None:
                    raise
                break
            again, node = sampled.index, self._keep(prompt, sampled, offer)
            reply = self._reply(prompt, sampled, tools)
            calls = reply.tool_calls
            faults = [c.error or (f"there is no tool named {c.name!r}" if c.name not in names else "") for c in calls]
            broken = any(faults) if retries else any(call.error for call in calls)
            # No template can write a broken call, so in a history it stays the text that it was.
            said = self._reply(prompt, sampled, ()) if broken else reply
            history += [*errors, (self._renderer.escape(said.message), node)]
            if not (retries and broken):
                break
            reply = said
            added, offered = [_error(call, fault) for call, fault in zip(calls, faults, strict=True)], None
            errors = [(self._renderer.escape(message), None) for message in added]
        digest = self._link(digest, reply.message)
        self._replies.setdefault(digest, []).append((reply, history[start:]))
        # An equal reply that was read before may now stand for this one.
        self._read = {key: found for key, found in self._read.items() if found[0] != digest}
        return reply

    def _reasoning(self, prompt: _Prompt) -> Reasoning:
        """A template that turns reasoning off ends the prompt with an empty thought."""
        if not self._renderer.template.thinks or prompt.text[-32:].rstrip().endswith("</think>"):
            return "none"
        return "open" if prompt.thinking else "optional"

    def _keep(self, prompt: _Prompt, sampled: Sampled, tools: _Tools) -> _Node:
        turns, parent = self._copy.turns, prompt.parent.local if prompt.parent else None
        turn = Turn(parent, prompt.shared, prompt.new_ids, sampled.ids, [], [], sampled.text, images=prompt.images)
        text = len(prompt.text), prompt.digest, prompt.text[-_ENDING:]
        self._latest = _Node(sampled.index, len(turns), *text, tools.digest, not sampled.stop)
        turns.append(turn)
        return self._latest

    def _reply(self, prompt: _Prompt, sampled: Sampled, tools: Sequence[Tool]) -> FullReply:
        reasoning, content, calls = sampled.read(self._renderer, tools, prompt.thinking)
        thought = 0
        if reasoning:
            closing = self._renderer.encode("</think>")[-1]
            thought = sampled.ids.index(closing) + 1 if closing in sampled.ids else len(sampled.ids)
        counts = prompt.shared + len(prompt.new_ids), len(sampled.ids)
        parts = assistant(content, reasoning, calls), content, reasoning, calls
        return FullReply(*parts, "length" if sampled.cut else "stop", *counts, sampled.stop, thought)

    def _offer(self, tools: Sequence[Tool]) -> _Tools:
        if (digest := _digest(json.dumps(list(tools)))) != self._tools.digest:
            self._tools = _Tools(digest, self._renderer.escape(tools))
        return self._tools

    def _link(self, digest: str, message: Message) -> str:
        """The digest of a history with one more message. It ignores what agents change when they echo a reply."""
        content, calls = message.get("content") or "", ""
        if isinstance(content, list):
            content = marks.marked(parts_of(content), str)
        if message["role"] == "assistant":
            content = " ".join(split_reasoning(content, False)[1].split()) or " ".join(content.split())
            if message.get("tool_calls"):
                pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
                calls = json.dumps(json.loads(json.dumps(pairs), parse_int=float), sort_keys=True)
        return _digest(f"{digest} {message['role']} {calls} {content}")

    def _recognise(self, messages: Sequence[Message]) -> tuple[list[Step], str]:
        """The history with each echoed reply put back as it was sampled, and its digest."""
        history: list[Step] = []
        digest, read = "", {}
        for message in messages:
            key = digest, repr(message)  # by value, since an agent may change a message in place
            digest, steps = read[key] = self._read.get(key) or self._steps(digest, message)
            history += steps
        self._read = read
        return history, digest

    def _steps(self, before: str, message: Message) -> tuple[str, list[Step]]:
        """The digest of the history `before` with this message, and the steps that the message stands for."""
        if isinstance(message.get("content"), list):
            self._images |= {image.hash: image for image in images_of(message["content"])}
        digest = self._link(before, message)
        ids = [call.get("id") for call in message.get("tool_calls") or ()]
        reasoning = (message.get("reasoning_content") or "").split() if digest in self._replies else []
        matches = [m for m in self._replies.get(digest, ()) if not reasoning or m[0].reasoning.split() == reasoning]
        if not matches:
            plain = {key: value for key, value in message.items() if value or key == "role"}
            return digest, [(self._renderer.prepare({**plain, "content": message.get("content") or ""}), None)]
        # A request that was sent twice may have had two equal replies: the ids tell which, or else the later.
        *hidden, (said, node) = max(reversed(matches), key=lambda m: [c.id for c in m[0].tool_calls] == ids)[1]
        if "tool_calls" in said:  # some templates pair results with calls by id
            calls = zip(said["tool_calls"], self._renderer.escape(ids), strict=True)
            said = {**said, "tool_calls": [{**call, "id": id} for call, id in calls]}
        return digest, [*hidden, (said, node)]

    def _prompt(self, history: list[Step], tools: _Tools) -> _Prompt:
        renderer, messages = self._renderer, [message for message, _ in history]
        text = renderer.template.render(messages, tools.escaped)
        replies = [(position, node) for position, (_, node) in enumerate(history) if node]
        base: list[int] = []
        rest = None
        for position, node in reversed(replies):
            if (rest := self._after(node, position, messages, tools, text)) is not None:
                if node is replies[-1][1]:
                    return _Prompt(text, node, self._copy.turns[node.local].length, *rest)
                base = self._ids(node)
                break
        # A branch. It stores only what it does not share with a turn that it is likely to resemble.
        if rest is None:
            ids = renderer.encode(text)
            images = self._locate(ids, text, 0)
        else:
            ids, images = base + rest[0], self._shown(node) + rest[1]
        keys = keyed(ids, images)
        parent, shared = (node, len(base)) if base else (None, 0)
        for other in dict.fromkeys([replies[-1][1] if replies else None, self._latest]):
            if other and (common := common_length(keys, keyed(self._ids(other), self._shown(other)))) > shared:
                parent, shared = other, common
        return _Prompt(text, parent, shared, ids[shared:], [shown for shown in images if shown.start >= shared])

    def _after(
        self, node: _Node, at: int, messages: list[Message], tools: _Tools, text: str
    ) -> tuple[list[int], list[Shown]] | None:
        """The ids and images that follow `node`, whose reply is `messages[at]`, or None unless `text` extends it."""
        renderer, turn = self._renderer, self._copy.turns[node.local]
        if not node.whole or node.tools != tools.digest:
            return None
        if (
            keep := renderer.settings.keep_reasoning
        ):  # whatever the template makes of the past, only the new part is taken
            marked = [*messages[:at], {**messages[at], "content": MARK}, *messages[at + 1 :]]
            text = renderer.template.render(marked, tools.escaped)
            start = text.find(MARK) if MARK in text else len(text)
            if self._images and len(marks.hashes(text[:start])) != len(self._shown(node)):
                return None  # one has left the context
        elif text.endswith(node.ending, 0, node.characters):
            start = node.characters
        else:
            return None
        if (end := renderer.reply_end(text, start, turn.text)) is None:
            return None
        # A branch tries every earlier reply, so the digest, which reads the whole text, comes last.
        shown = messages[at].get("reasoning_content", "") in text[start:end].rpartition("</think>")[0]
        if not (keep or (shown and _digest(text[:start]) == node.digest)):
            return None
        ids = renderer.encode_after(text[end:], turn.completion_ids[-1])
        return ids, self._locate(ids, text[end:], turn.length)

    def _locate(self, ids: list[int], text: str, offset: int) -> list[Shown]:
        if not (self._images and (layout := self._renderer.layout)):
            return []
        return marks.locate(ids, map(self._images.__getitem__, marks.hashes(text)), layout, offset)

    def _shown(self, node: _Node) -> list[Shown]:
        return self._copy.prompt_images(node.local) if self._images else []

    def _ids(self, node: _Node) -> list[int]:
        return self._copy.prompt_ids(node.local) + self._copy.turns[node.local].completion_ids


def _digest(text: str) -> str:
    return xxh3_128_hexdigest(text.encode(errors="replace"))


def _error(call: ToolCall, fault: str) -> Message:
    fault = fault or "not run, because another call in the same reply has an error"
    return {"role": "tool", "tool_call_id": call.id, "content": f"error: {fault}"}
