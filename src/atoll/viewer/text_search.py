"""Find text in what the policy wrote and in what answered it. A prompt, with its worked examples, is never searched.

In a shared file, which has no server, static/search.js does the same with the passages that this module extracts.
"""

import json
import re
import unicodedata
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, Literal, NamedTuple

from atoll.viewer.runs import Json

Kind = Literal["reply", "call", "observation"]
Within = Literal["all", "policy", "calls", "observations"]
KINDS: dict[Within, tuple[Kind, ...]] = {
    "all": ("reply", "call", "observation"),
    "policy": ("reply", "call"),
    "calls": ("call",),
    "observations": ("observation",),
}
MAX_KEPT_BYTES = 256 * 2**20  # of text in memory, over all runs. Files past this are read again for each new search
BEFORE, AFTER = 24, 120  # the characters that are shown on each side of a match
SEPARATOR = "\0"  # between passages, so that no match spans two


class Passage(NamedTuple):
    kind: Kind
    turn: int  # the turn that wrote it, or that it answered
    child: bool  # whether it belongs to a delegated episode
    text: str


def fold(text: str) -> str:
    """Return the form in which texts are compared, so that "Straße" is "STRASSE" and "İzmir" is "izmir".

    `casefold` would do, but JavaScript lacks it. Each character is folded regardless of its neighbours.
    """
    return text.lower().upper().replace("\u0307", "")


def passages(tree: Sequence[Json]) -> list[Passage]:
    """Return the searchable text of a stored root episode and its descendants, in the order of their turns."""
    return [
        Passage(kind, turn, index > 0, unicodedata.normalize("NFC", text))
        for index, node in enumerate(tree)
        for kind, turn, text in _texts(node)
        if text
    ]


def _texts(node: Json) -> Iterator[tuple[Kind, int, str]]:
    observed: list[str] = []
    for index, turn in enumerate(node["turns"]):
        if index:
            answered = index - 1 if turn.get("follows") is None else turn["follows"]
            for text in _observations(node["turns"], index, observed):
                observed.append(text)
                yield "observation", answered, text
        reply = turn.get("reply")
        if not reply or turn.get("bad_call"):
            yield "reply", index, turn["text"]
        else:
            yield "reply", index, reply.get("reasoning_content") or ""
            yield "reply", index, _content(reply)
        for call in (reply or {}).get("tool_calls") or ():
            yield "call", index, _call_text(call["function"])
    actions = [index for index, turn in enumerate(node["turns"]) if turn["used"] and turn["kind"] == "act"]
    for message in node.get("last_observations", ()):
        yield "observation", max(actions, default=0), _content(message)


def _observations(turns: list[Json], index: int, observed: list[str]) -> list[str]:
    """Return what a turn was told in answer to the policy's earlier replies."""
    messages = turns[index].get("messages") or []
    if turns[index].get("follows") is not None:
        return [_content(message) for message in messages if message["role"] in ("user", "tool")]
    # The agent began a new conversation. It repeats the prompt, and may end with replies and what answered them.
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies or messages[replies[-1]] in (turns[0].get("messages") or ()):  # none, or a worked example
        return []
    texts = [_content(message) for message in messages[replies[-1] + 1 :] if message["role"] in ("user", "tool")]
    return [text for text in texts if not (observed and observed[-1].startswith(text))]


def _content(message: Json) -> str:
    """Return a message's text, without its images."""
    content = message.get("content")
    blocks = content if isinstance(content, list) else [content]
    texts = [block.get("text") if isinstance(block, dict) else block for block in blocks]
    return "\n".join(str(text) for text in texts if text)


def _call_text(call: Json) -> str:
    """Return a tool call's name and the values of its arguments, as in `bash rm notes.txt`."""
    arguments = call.get("arguments")
    values: list[Any] = [*arguments.values()] if isinstance(arguments, dict) else [arguments]
    texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]
    return " ".join([str(call.get("name")), *texts])


@dataclass(frozen=True)
class Search:
    wanted: str  # already folded
    kinds: tuple[Kind, ...]
    whole_words: bool

    @classmethod
    def of(cls, text: str, within: Within, whole_words: bool) -> "Search | None":
        wanted = fold(unicodedata.normalize("NFC", text)).replace(SEPARATOR, "")
        return cls(wanted, KINDS[within], whole_words) if wanted else None

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """This rules out most parts of words quickly. It starts with the text itself, which `re` then seeks fast."""
        pattern = re.escape(self.wanted)
        if self.whole_words:
            pattern += rf"(?<!\w(?=\w){pattern})(?!(?<=\w)\w)"
        return re.compile(pattern)

    def find(self, folded: str, start: int = 0) -> int:
        """Return the position of the next match, or -1."""
        while match := self._pattern.search(folded, start):
            # To `re`, an accent or a vowel sign is no part of a word.
            if not self.whole_words or not any(_inside_a_word(folded, edge) for edge in match.span()):
                return match.start()
            start = match.start() + 1
        return -1

    def first_match(self, among: list[Passage]) -> Json | None:
        """Return where the first match is, the text around it, and how many other passages match."""
        matching = [each for each in among if each.kind in self.kinds and self.find(fold(each.text)) >= 0]
        if not matching:
            return None
        kind, turn, child, text = matching[0]
        found = self.find(fold(text))
        start = _unfolded_position(text, found)
        end = _unfolded_position(text, found + len(self.wanted) - 1) + 1
        around = {"before": text[max(0, start - BEFORE) : start], "found": text[start:end], "after": text[end:][:AFTER]}
        return {"kind": kind, "turn": turn, "child": child, "others": len(matching) - 1, **around}


def _inside_a_word(text: str, position: int) -> bool:
    """Return whether the characters on both sides of a position are letters, digits, accents or underscores."""
    if not 0 < position < len(text):
        return False
    return all(each == "_" or unicodedata.category(each)[0] in "LNM" for each in text[position - 1 : position + 1])


def _unfolded_position(text: str, position: int) -> int:
    """Return the index of the character of `text` that became the one at `position` in `fold(text)`."""
    if text.isascii():
        return position
    return bisect_right(range(len(text)), position, key=lambda index: len(fold(text[: index + 1])))


class Corpus:
    """The folded text of the root episodes of one file, as one string for each kind of passage."""

    kept_bytes: ClassVar[int] = 0

    def __init__(self, episodes: Sequence[list[Passage]]) -> None:
        self._texts: dict[Kind, tuple[bytes, array[int]]] = {}  # each with the position at which each episode ends
        for kind in KINDS["all"]:
            parts = ["".join(fold(each.text) + SEPARATOR for each in own if each.kind == kind) for own in episodes]
            # In a `str`, one emoji would make every character of the file take four bytes.
            encoded = "".join(parts).encode("utf-8", "surrogatepass")
            self._texts[kind] = encoded, array("Q", accumulate(map(len, parts)))

    def reserve_memory(self) -> bool:
        """Return whether there is room to keep this corpus. The room is given back when the corpus is deleted."""
        size = sum(len(encoded) for encoded, _ in self._texts.values())
        if Corpus.kept_bytes + size > MAX_KEPT_BYTES:
            return False
        Corpus.kept_bytes += size
        weakref.finalize(self, Corpus._release, size)
        return True

    @staticmethod
    def _release(size: int) -> None:
        Corpus.kept_bytes -= size

    def episodes_with(self, search: Search) -> list[int]:
        """Return the numbers of the episodes that match, in order."""
        numbers = set()
        for kind in search.kinds:
            encoded, ends = self._texts[kind]
            text = encoded.decode("utf-8", "surrogatepass")
            found = search.find(text)
            while found >= 0:
                number = bisect_right(ends, found)
                numbers.add(number)
                found = search.find(text, ends[number])
        return sorted(numbers)
