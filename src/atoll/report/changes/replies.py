"""Read a reply's text: its phrases, the answers that it gives, and whether it repeats the question."""

import re
from collections.abc import Collection
from itertools import pairwise

MAX_WORDS = 400  # of a longer text, only the start and the end are searched for phrases of several words
MAX_ANSWER = 200  # characters
# One of these alone is no phrase worth naming.
_COMMON_WORDS = """a an the and or but of to in on at by for from with as is are was were be it its this that these
those i you we he she they will can into then"""
COMMON_WORDS = frozenset(_COMMON_WORDS.split())

_WORD = re.compile(r"\w+")
_MARKED = re.compile(
    r"\\boxed\{((?:[^{}]|\{[^{}]*\}){1,200})\}"
    r"|<answer>(.{1,200}?)</answer>"
    r"|(?:^#{4}[ \t]*(?=[-$\d])|\banswer\**(?: is\b:?|:))(?![ \t*$]*\\boxed)"
    r"[ \t]*([^\n]{1,200}?)(?=[.;,!]? +(?:\w+ ){0,3}answer\b|[.;!] |$)",
    re.IGNORECASE | re.MULTILINE,
)
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_ITEM = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?\b|\w+")
_WORKING = re.compile(r"[=+*×÷^<>]|\d ?[/x:] ?\d|\d ?- ?\d")
_EITHER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?|[A-H]),? or (-?\d+(?:\.\d+)?|[A-H])\W*$")
_MARKUP = re.compile(r"^```\w*\n|\\boxed\{(.{0,200})\}|</?answer>", re.DOTALL)
_NEGATION = re.compile(r"\b(?:not|never|or|and)\W*$|n't\W*$")


def phrases(text: str) -> set[str]:
    """Return the runs of one to three words within a line, in lower case."""
    words: list[str] = []
    for line in text.lower().split("\n"):
        words += [word.strip(".,:;!?\"'()") for word in line.split() if len(word) <= 40]
        words.append("")  # no phrase goes past the end of a line
    found = set(words) - COMMON_WORDS
    if len(words) > MAX_WORDS:
        words = [*words[: MAX_WORDS // 2], "", *words[-MAX_WORDS // 2 :]]
    for first, second, third in zip(words, words[1:], [*words[2:], ""], strict=False):
        if first and second:
            found.add(f"{first} {second}")
            if third:
                found.add(f"{first} {second} {third}")
    return found - {""}


def bare(text: str) -> str:
    """Drop what is only form: letter case, spacing, and the markup, quotes and punctuation around the text."""
    text = _MARKUP.sub(lambda match: match[1] or "", text.strip())
    return " ".join(text.casefold().split()).lstrip("\"'`*_$([ ").rstrip("\"'`*_$)].,:;!。 ")


def marked_answers(reply: str) -> list[str]:
    """Return what the reply marks as its answer, as `\\boxed{4}` and "The answer is 4" do, in order and bare."""
    answers = (bare("".join(groups)) for groups in _MARKED.findall(reply))
    return [answer for answer in answers if answer]


def final_answer(reply: str) -> str:
    """Return the last answer that the reply marks, or else the whole reply, bare."""
    return (marked_answers(reply) or [bare(reply)])[-1]


def states(reply: str, answer: str) -> bool:
    """Return whether the reply ends by giving this bare answer, in whatever form, and gives no other with it."""
    given = final_answer(reply)
    if given == answer:
        return True
    before = given.removesuffix(answer)
    if before == given or len(answer.split()) > 5:
        return False
    before = before[-40:]
    if _NEGATION.search(before):
        return False
    # Words must lead up to it, as in "It is 43", since "143", "-43" and "42, 43" are other answers.
    return bool(re.search(r"(?:[^\W\d]{2}:? |[:=] ?)[\"'`*_$(]*$", before))


def repeats(reply: str, question: str) -> bool:
    """Return whether the reply holds nearly all of the question, and that is at least half of the reply."""
    asked, said = _WORD.findall(question.lower()), _WORD.findall(reply.lower())
    if len(asked) < 3 or len(said) < 3:
        return False
    asked_pairs = set(pairwise(asked))
    said_pairs = list(pairwise(said))
    copied = [pair for pair in said_pairs if pair in asked_pairs]
    # A prompt often has instructions beside its question, which a copy may leave out.
    sentences = [_WORD.findall(sentence) for sentence in re.findall(r"[^.?!\n]+\?", question.lower())]
    parts = [asked_pairs, *(set(pairwise(words)) for words in sentences if len(words) >= 4)]
    is_whole = any(len(part.intersection(copied)) >= 0.8 * len(part) for part in parts)
    return is_whole and 2 * len(copied) >= len(said_pairs)


def gives_several_answers(reply: str, question: str, answer: str | None, other_answers: Collection[str]) -> bool:
    """Return whether the reply offers more than one answer. `answer` is the task's own, bare, if that is known."""
    marked = marked_answers(reply)
    is_in_parts = answer is not None and all(each in answer for each in marked)
    if len({re.sub(r"\W", "", each) for each in marked}) > 1 and not is_in_parts:
        # "The answer is 4 apples" and "\boxed{4}" are one answer.
        shortest = min(marked, key=len)
        if not all(re.search(rf"(?<![\w.]){re.escape(shortest)}(?!\w)", each) for each in marked):
            return True
    if answer is not None and not _ITEM.fullmatch(answer):
        return False  # a list may be what the task asks for
    either = _EITHER.search(reply[-MAX_ANSWER:])
    if either and either[1] != either[2]:
        return True
    return answer is not None and _is_a_list(marked[-1] if marked else reply, question, answer, other_answers)


def _is_a_list(text: str, question: str, answer: str, other_answers: Collection[str]) -> bool:
    """Return whether the text is mostly things that could each be the answer, with no working between them."""
    if _WORKING.search(text):
        return False
    items = _ITEM.findall(text.casefold())
    if _NUMBER.fullmatch(answer):
        candidates = [item for item in items if _NUMBER.fullmatch(item.replace(",", ""))]
    elif len(answer) == 1:
        candidates = [item for item in items if len(item) == 1]
    else:
        candidates = [item for item in items if item in other_answers]
    if len(candidates) < 0.8 * len(items):
        # Among words, the question's own numbers are only quoted, and two others may be steps of the working.
        quoted = set(_ITEM.findall(question.casefold())) if _NUMBER.fullmatch(answer) else {"a", "i"}
        candidates = [item for item in candidates if item not in quoted]
        return len(set(candidates)) >= 3 and 3 * len(candidates) >= len(items)
    return len(set(candidates)) >= 2
