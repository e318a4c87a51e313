"""Turn an agent's messages into token ids, without ever tokenising sampled text again.

This is the first half of a model call, and `turn_sampler.py` is the second. An agent sends its whole history as text
with every call. Tokenising a reply's text may give other ids than those that were sampled, so the recorder recognises
each of its own replies that the agent *echoes* (sends back), and reuses that reply's ids. For example:

    call   the agent's messages                 parent   shared   new_ids     sampled
    0      [user]                               None     0        [1, 2, 3]   [4, 5]
    1      [user, reply 0, tool result]         0        5        [6, 7]      [8, 9]
    2      [user, a summary of what happened]   1        2        [10, 11]    [12]

Call 1 *extends* turn 0: its prompt is all five ids of that turn, and only the tool result is tokenised. In call 2 the
agent has rewritten its history, so the call starts a *branch*. Its whole prompt is tokenised, to [1, 2, 10, 11], and
the start that it has in common with an earlier turn is not stored again.

A chat template may rewrite any part of the past, for example by dropping old reasoning. So it renders the whole history
on every call, and a turn is extended only if that text still starts with the turn's prompt and shows its reasoning.
All other work is done once for each message.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from atoll.core.agent import Reply, ToolCall
from atoll.core.errors import LimitReached
from atoll.core.images import Image, ImageSpan, images_of, parts_of
from atoll.core.prefixes import common_length
from atoll.core.records import Episode, Message, Tool, Turn, TurnKind
from atoll.core.sampling import Reasoning
from atoll.core.vision import prefix_keys
from atoll.gateway import image_markers
from atoll.gateway.formats import THINK
from atoll.gateway.grammar import grammar_for
from atoll.gateway.parse import split_reasoning
from atoll.gateway.render import REPLY_MARKER, Renderer
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.turn_sampler import PendingTurn, SampledTurn

SampleTurn = Callable[[PendingTurn], Awaitable[SampledTurn]]  # `TurnSampler.sample`, perhaps in another process
_TAIL_CHARACTERS = 256


@dataclass(frozen=True)
class FullReply(Reply):
    """A reply with two more fields, which only the HTTP APIs report."""

    stop: str | None = None  # the stop string that ended it
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class _Tools:
    digest: str
    escaped: list[Tool]


@dataclass(frozen=True)
class _KnownTurn:
    """What the recorder remembers about a turn, to tell whether a later prompt extends it."""

    index: int  # its place in the episode
    local_index: int  # its place in the recorder's own copy of the turns
    prompt_characters: int
    prompt_digest: str
    prompt_tail: str  # a text that differs from the prompt usually differs here, which is quick to check
    tools_digest: str
    cut_by_stop_string: bool  # the agent then never saw the end of the reply


class _Entry(NamedTuple):
    """One message of a history, escaped for the template."""

    message: Message
    turn: _KnownTurn | None = None  # the turn that sampled it, if it is one of our replies


class _ReturnedReply(NamedTuple):
    """A reply that the agent was given."""

    reply: Reply
    entries: list[_Entry]  # what replaces it when it is echoed: any retries that were hidden, and then the reply


class _ReadMessage(NamedTuple):
    """The result of reading one of the agent's messages."""

    digest: str  # the hash of the history up to and with this message
    entries: list[_Entry]


class _Tokens(NamedTuple):
    ids: list[int]
    images: list[ImageSpan]  # the images among `ids`


@dataclass(frozen=True)
class _Prompt:
    """A rendered prompt. Its ids are the first `shared` ids of `parent`, and then `new_ids`."""

    text: str
    parent: _KnownTurn | None
    shared: int
    new_ids: list[int]
    images: list[ImageSpan]  # the images among `new_ids`

    @cached_property
    def digest(self) -> str:
        return _digest(self.text)

    @property
    def length(self) -> int:
        return self.shared + len(self.new_ids)

    def ends_with(self, tag: str) -> bool:
        return self.text[-_TAIL_CHARACTERS:].rstrip().endswith(tag)


class Recorder:
    """Makes the model calls of one episode, and remembers their replies in order to recognise them later."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._marks = renderer.template.reasoning_format or THINK
        self.template_options = renderer.settings.options
        self._local = Episode("", "", "")  # a copy of the turns' ids, since the episode may be in another process
        self._latest_turn: _KnownTurn | None = None
        self._images_by_hash: dict[str, Image] = {}
        self._latest_tools = _Tools("", [])
        # The key is the digest of a history that ends with the reply.
        self._replies: dict[str, list[_ReturnedReply]] = {}
        # This caches the last request's messages. The key is the digest of the history before one, and its `repr`.
        self._message_cache: dict[tuple[str, str], _ReadMessage] = {}

    def count(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int:
        """Return the number of tokens in the prompt that `chat` would sample from."""
        history, _ = self._read_history(messages)
        return self._build_prompt(history, self._read_tools(tools)).length

    async def chat(
        self,
        sample: SampleTurn,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        kind: TurnKind,
        max_tokens: int | None,
        stop: Sequence[str] = (),
        retries: int = 0,
        reply_format: ReplyFormat | None = None,
    ) -> FullReply:
        """Sample the next reply.

        With `retries`, the caller never sees a tool call that it could not run. The recorder answers such a call with
        the error and samples again, and restores that hidden exchange whenever the reply is echoed. If the retries or
        the budget run out, the last reply is returned as plain text.

        Raises `BadRequest` if no grammar can be made for `reply_format`.
        """
        reply_format = reply_format or ReplyFormat()
        history, history_digest = self._read_history(messages)
        request_tools = self._read_tools(tools)
        echoed = [entry.turn for entry in history if entry.turn]
        # A turn stores only the messages and tools that are new since the last reply.
        new_messages = _messages_since_last_reply(messages, history)
        same_tools = bool(echoed) and echoed[-1].tools_digest == request_tools.digest
        new_tools = None if same_tools else list(tools)

        sampled_entries: list[_Entry] = []  # this request's replies, with the error messages between them
        error_entries: list[_Entry] = []  # the answers to the last reply's broken calls
        retried_turn: int | None = None
        for _ in range(retries + 1):
            prompt = self._build_prompt(history + sampled_entries + error_entries, request_tools)
            reasoning = self._reasoning_mode(prompt)
            grammar = None
            if reply_format.needs_grammar:  # this takes a thread, since the first grammar loads the tokenizer again
                grammar = await asyncio.to_thread(grammar_for, self._renderer, tools, reply_format, reasoning)
            pending = PendingTurn(
                parent=prompt.parent.index if prompt.parent else None,
                shared=prompt.shared,
                new_ids=prompt.new_ids,
                kind=kind,
                max_tokens=max_tokens,
                stop=list(stop),
                digest=prompt.digest,
                echoed=[turn.index for turn in echoed],
                retries=retried_turn,
                reasoning=reasoning,
                messages=new_messages,
                tools=new_tools,
                images=prompt.images,
                grammar=grammar,
                must_call=reply_format.must_call,
                one_call=bool(tools) and not reply_format.parallel and not grammar,
            )
            try:
                sampled = await sample(pending)
            except LimitReached:
                if retried_turn is None:
                    raise
                break

            turn = self._remember_turn(prompt, sampled, request_tools)
            reply = self._parse_reply(prompt, sampled, tools)
            errors = error_messages(reply.tool_calls, tools) if retries else []
            # No template can write a broken call, so in a history it stays the plain text that was sampled.
            is_broken = bool(errors) or any(call.error for call in reply.tool_calls)
            in_history = self._parse_reply(prompt, sampled, tools=()) if is_broken else reply
            sampled_entries += [*error_entries, _Entry(self._renderer.prepare(in_history.message), turn)]
            if not errors:
                break

            reply = in_history  # the caller gets this if no retry follows
            retried_turn = sampled.index
            new_messages = errors
            new_tools = None
            error_entries = [_Entry(self._renderer.escape(message)) for message in errors]

        self._remember_reply(history_digest, _ReturnedReply(reply, sampled_entries))
        return reply

    # Step 1: find our own replies among the agent's messages.

    def _read_history(self, messages: Sequence[Message]) -> tuple[list[_Entry], str]:
        """Return the history with each echoed reply restored to how it was sampled, and the history's digest."""
        history: list[_Entry] = []
        digest = ""
        cache = {}
        for message in messages:
            key = digest, repr(message)  # by value, since an agent may change a message in place
            read = self._message_cache.get(key) or self._read_message(digest, message)
            cache[key] = read
            digest = read.digest
            history += read.entries
        self._message_cache = cache
        return history, digest

    def _read_message(self, digest_before: str, message: Message) -> _ReadMessage:
        if isinstance(message.get("content"), list):
            self._images_by_hash |= {image.hash: image for image in images_of(message["content"])}
        digest = extend_digest(digest_before, message)
        echoed = self._find_echoed_reply(digest, message)
        if echoed is None:
            fields = {key: value for key, value in message.items() if value or key == "role"}
            prepared = self._renderer.prepare({**fields, "content": message.get("content") or ""})
            return _ReadMessage(digest, [_Entry(prepared)])

        *hidden_retries, (reply, turn) = echoed.entries
        if "tool_calls" in reply:  # some templates pair results with calls by id, so use the agent's ids
            calls = zip(reply["tool_calls"], self._renderer.escape(_call_ids(message)), strict=True)
            reply = {**reply, "tool_calls": [{**call, "id": call_id} for call, call_id in calls]}
        return _ReadMessage(digest, [*hidden_retries, _Entry(reply, turn)])

    def _find_echoed_reply(self, digest: str, message: Message) -> _ReturnedReply | None:
        candidates = self._replies.get(digest)
        if not candidates:
            return None
        reasoning = (message.get("reasoning_content") or "").split()
        if reasoning:
            candidates = [candidate for candidate in candidates if candidate.reply.reasoning.split() == reasoning]
        # A request that was sent twice may have had two equal replies. The call ids tell which, or else take the later.
        for candidate in reversed(candidates):
            if [call.id for call in candidate.reply.tool_calls] == _call_ids(message):
                return candidate
        return candidates[-1] if candidates else None

    def _read_tools(self, tools: Sequence[Tool]) -> _Tools:
        digest = _digest(json.dumps(list(tools)))
        if digest != self._latest_tools.digest:
            self._latest_tools = _Tools(digest, self._renderer.escape(tools))
        return self._latest_tools

    # Step 2: render the history, and tokenise only what is new.

    def _build_prompt(self, history: list[_Entry], tools: _Tools) -> _Prompt:
        messages = [entry.message for entry in history]
        text = self._renderer.template.render(messages, tools.escaped)
        replies = [(position, entry.turn) for position, entry in enumerate(history) if entry.turn]
        last_reply = replies[-1][1] if replies else None

        for position, turn in reversed(replies):
            new = self._tokens_after(turn, position, messages, tools, text)
            if new is None:
                continue
            if turn is last_reply:  # this is the usual case
                return _Prompt(text, turn, self._local.turns[turn.local_index].length, new.ids, new.images)
            # The history was rewritten after this turn, whose sampled ids are still good.
            tokens = _Tokens(self._ids_of(turn) + new.ids, self._images_of(turn) + new.images)
            return self._branch(text, tokens, last_reply, extended=turn)

        ids = self._renderer.encode(text)
        return self._branch(text, _Tokens(ids, self._locate_images(ids, text, 0)), last_reply, extended=None)

    def _branch(
        self, text: str, tokens: _Tokens, last_reply: _KnownTurn | None, extended: _KnownTurn | None
    ) -> _Prompt:
        """Choose a parent for a branch, so that few ids are stored again. Only the likeliest turns are compared."""
        parent = extended
        shared = self._local.turns[extended.local_index].length if extended else 0
        keys = prefix_keys(tokens.ids, tokens.images)
        for turn in dict.fromkeys([last_reply, self._latest_turn]):
            if turn is None:
                continue
            common = common_length(keys, prefix_keys(self._ids_of(turn), self._images_of(turn)))
            if common > shared:
                parent = turn
                shared = common
        new_images = [image for image in tokens.images if image.start >= shared]
        return _Prompt(text, parent, shared, tokens.ids[shared:], new_images)

    def _tokens_after(
        self, turn: _KnownTurn, position: int, messages: list[Message], tools: _Tools, text: str
    ) -> _Tokens | None:
        """Tokenise what follows the turn's reply, `messages[position]`. Return None unless `text` extends the turn."""
        if turn.cut_by_stop_string or turn.tools_digest != tools.digest:
            return None
        renderer = self._renderer
        keep_reasoning = renderer.settings.keep_reasoning
        if keep_reasoning:
            # The template may do what it likes with the past, since only the text after the reply is used.
            marked = [*messages[:position], {**messages[position], "content": REPLY_MARKER}, *messages[position + 1 :]]
            text = renderer.template.render(marked, tools.escaped)
            reply_start = text.find(REPLY_MARKER) if REPLY_MARKER in text else len(text)
            if self._images_by_hash and len(image_markers.hashes(text[:reply_start])) != len(self._images_of(turn)):
                return None  # an image has left the context
        elif text.endswith(turn.prompt_tail, 0, turn.prompt_characters):
            reply_start = turn.prompt_characters
        else:
            return None

        stored = self._local.turns[turn.local_index]
        reply_end = renderer.reply_end(text, reply_start, stored.text)
        if reply_end is None:
            return None
        if not keep_reasoning:
            rendered_reasoning = text[reply_start:reply_end].rpartition(self._marks.closing)[0]
            if messages[position].get("reasoning_content", "") not in rendered_reasoning:
                return None
            # This check reads the whole text, and a branch tries every earlier reply. So it comes last.
            if _digest(text[:reply_start]) != turn.prompt_digest:
                return None

        new_text = text[reply_end:]
        ids = renderer.encode_after(new_text, stored.completion_ids[-1])
        return _Tokens(ids, self._locate_images(ids, new_text, stored.length))

    def _locate_images(self, ids: list[int], text: str, offset: int) -> list[ImageSpan]:
        layout = self._renderer.layout
        if not self._images_by_hash or not layout:
            return []
        images = [self._images_by_hash[image_hash] for image_hash in image_markers.hashes(text)]
        return image_markers.locate(ids, images, layout, offset)

    def _images_of(self, turn: _KnownTurn) -> list[ImageSpan]:
        return self._local.prompt_images(turn.local_index) if self._images_by_hash else []

    def _ids_of(self, turn: _KnownTurn) -> list[int]:
        """Return a turn's prompt and completion."""
        return self._local.prompt_ids(turn.local_index) + self._local.turns[turn.local_index].completion_ids

    def _reasoning_mode(self, prompt: _Prompt) -> Reasoning:
        if self._marks.has_channels:  # the model chooses the channel of each message
            return "optional"
        # A template turns reasoning off by ending the prompt with an empty reasoning block.
        if not self._renderer.template.has_reasoning or prompt.ends_with(self._marks.closing):
            return "none"
        return "open" if prompt.ends_with(self._marks.opening) else "optional"

    # Step 3: parse what was sampled, and remember it for later calls.

    def _parse_reply(self, prompt: _Prompt, sampled: SampledTurn, tools: Sequence[Tool]) -> FullReply:
        parsed = sampled.parse(self._renderer, tools, starts_in_reasoning=prompt.ends_with(self._marks.opening))
        reasoning_tokens = 0
        if parsed.reasoning:
            closing_id = self._renderer.encode(self._marks.closing)[0 if self._marks.has_channels else -1]
            reasoning_tokens = sampled.ids.index(closing_id) + 1 if closing_id in sampled.ids else len(sampled.ids)
        return FullReply(
            message=parsed.to_message(),
            content=parsed.content,
            reasoning=parsed.reasoning,
            tool_calls=parsed.calls,
            finish="length" if sampled.cut else "stop",
            prompt_tokens=prompt.length,
            completion_tokens=len(sampled.ids),
            stop=sampled.stop,
            reasoning_tokens=reasoning_tokens,
        )

    def _remember_turn(self, prompt: _Prompt, sampled: SampledTurn, tools: _Tools) -> _KnownTurn:
        self._latest_turn = _KnownTurn(
            index=sampled.index,
            local_index=len(self._local.turns),
            prompt_characters=len(prompt.text),
            prompt_digest=prompt.digest,
            prompt_tail=prompt.text[-_TAIL_CHARACTERS:],
            tools_digest=tools.digest,
            cut_by_stop_string=bool(sampled.stop),
        )
        local_turn = Turn(
            parent=prompt.parent.local_index if prompt.parent else None,
            shared=prompt.shared,
            new_ids=prompt.new_ids,
            completion_ids=sampled.ids,
            logprobs=[],
            versions=[],
            text=sampled.text,
            images=prompt.images,
        )
        self._local.turns.append(local_turn)
        return self._latest_turn

    def _remember_reply(self, history_digest: str, returned: _ReturnedReply) -> None:
        digest = extend_digest(history_digest, returned.reply.message)
        self._replies.setdefault(digest, []).append(returned)
        # A cached message that is equal to this reply may now be an echo of it, and so has to be read again.
        self._message_cache = {key: read for key, read in self._message_cache.items() if read.digest != digest}


def _digest(text: str) -> str:
    return xxh3_128_hexdigest(text.encode(errors="replace"))


def extend_digest(digest: str, message: Message) -> str:
    """Return the digest of a history with one more message.

    It ignores what agents change when they echo a reply: whitespace, reasoning, call ids, key order, and 1 against 1.0.
    """
    content = message.get("content") or ""
    if isinstance(content, list):
        content = image_markers.to_text(parts_of(content), escape=str)
    calls = ""
    if message["role"] == "assistant":
        _, without_reasoning = split_reasoning(content, False)
        content = " ".join(without_reasoning.split() or content.split())
        if message.get("tool_calls"):
            pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
            calls = json.dumps(json.loads(json.dumps(pairs), parse_int=float), sort_keys=True)
    return _digest(f"{digest} {message['role']} {calls} {content}")


def _call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls") or ()]


def _messages_since_last_reply(messages: Sequence[Message], history: list[_Entry]) -> list[Message]:
    """Return the agent's messages after its last echoed reply, without their empty fields."""
    # Only a reply can stand for several entries, so each of these messages is one entry at the end of the history.
    count = next((number for number, entry in enumerate(reversed(history)) if entry.turn), len(history))
    return [
        {key: value for key, value in message.items() if value or key == "content"}
        for message in messages[len(messages) - count :]
    ]


def error_messages(calls: list[ToolCall], tools: Sequence[Tool]) -> list[Message]:
    """Return a tool result for each call if any of them cannot be run, and otherwise nothing."""
    tool_names = {tool["function"]["name"] for tool in tools}
    if all(not call.error and call.name in tool_names for call in calls):
        return []
    messages: list[Message] = []
    for call in calls:
        if call.error:
            error = call.error
        elif call.name not in tool_names:
            error = f"there is no tool named {call.name!r}"
        else:
            error = "not run, because another call in the same reply has an error"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"error: {error}"})
    return messages
