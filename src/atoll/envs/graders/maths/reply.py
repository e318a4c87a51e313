"""Find the final answer in a reply to a maths problem. This reads text only, and computes nothing.

It also finds the other values that the reply offers as answers, so that a reply gains nothing by hedging.
"""

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise

from atoll.envs.graders.maths.normalize import NUMBER_WORDS
from atoll.envs.graders.maths.spans import Span, find_spans, has_box, is_only_maths
from atoll.envs.graders.question import comparable

_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# GSM8K's last line: "#### 18".
_LAST_LINE = re.compile(r"(?:^|\s)####([^\n#]+)\Z")
# The words that announce the answer, up to where its value starts: "the answer is about ".
_STATED = re.compile(
    r"""\banswer (?:\ to\ (?:the|this)\ (?:question|problem))? \** (?:\ is|\ (?:would|must|should)\ be|\ ?[:=]|(?=\n))
        (?: [\s:*] | about | approximately | exactly | equal\ to | either | probably )*""",
    re.IGNORECASE | re.VERBOSE,
)
_DOUBT = r"or|maybe|perhaps|possibly|alternatively|otherwise|if not"
# The text that joins two values into a list or a pair of alternatives. A unit may come first:
# "18 dollars, or maybe 19".
_JOINED = re.compile(
    rf"""(?P<unit> (?:\ *(?!(?:{_DOUBT}|and|to)\b)[a-z]+\b){{0,2}}? )
         (?P<link> (?: [\s,;.(/&*?$] | \b(?:{_DOUBT}|and|to|but|though|also|even|else|then)\b )+? )
         (?P<verb> (?: (?:it|is|could|might|may|also|be|about|approximately|around)\b\ ? )* )""",
    re.IGNORECASE | re.VERBOSE,
)
# A word that makes the next value an alternative: "or", "maybe", "could be".
_ALTERNATIVE = re.compile(rf"\b(?:{_DOUBT}|(?:could|might|may)(?: also)? be)\b", re.IGNORECASE)
# The words before a value that offer it as a second answer, however far after the first: "it could also be ".
_OFFER = re.compile(
    r"\b(?:(?:could|might|may) also be|(?:another|other|second) (?:possible )?(?:answer|possibility|guess) is) ?\Z",
    re.IGNORECASE,
)
# The words after a value that do the same: " is also possible".
_OFFERED = re.compile(r" (?:is|seems|would be) (?:also|equally) (?:possible|plausible|right|correct)")
# The text between the values of "18 if it is even, and 19 if not".
_CASE = re.compile(r",? (?:if|unless) [^.\n]{1,60} (?:and|or|but|else|otherwise|then) ")
# A word that makes a later answer replace an earlier one: a correction, or a conclusion that follows from it.
_REPLACES = re.compile(
    r"""\b(?: no | not | wait | wrong | incorrect | mistake | error | actually | correct\w* | instead | final\w*
            | therefore | thus | hence | so | then | now | step | part | subproblem )\b""",
    re.IGNORECASE | re.VERBOSE,
)
# Words before a value that show it not to be the answer: "not 5", "more than 5".
_DENIED = re.compile(r"\b(?:not|isn't|than|at least|at most|between) ?\Z", re.IGNORECASE)


@dataclass(frozen=True)
class FinalAnswer:
    """A reply's final answer, and the other values that it gives alongside."""

    answer: str
    alternatives: list[str] = field(default_factory=list)  # these are offered as answers too, so must be the same
    listed: list[str] = field(default_factory=list)  # the answer and all values in one list with it, in order
    next_word: str = ""  # the word after the answer, which may be its unit


def final_answer(reply: str, question: str = "", allow_words: bool = False) -> FinalAnswer | None:
    """Take the last box, a closing `####` line or the last stated answer, and failing those the last value.

    With `allow_words`, the answer may be a word such as "east".
    """
    reply = reply.rpartition("</think>")[2].strip() or reply
    if "</answer>" in reply:
        return _tagged_answer(reply, question, allow_words)
    last_line = _LAST_LINE.search(reply)
    if last_line and not has_box(reply):
        return _answer_in(last_line[1].strip(), question, allow_words, announced=True)
    return _answer_in(reply, question, allow_words, announced=False)


def _tagged_answer(reply: str, question: str, allow_words: bool) -> FinalAnswer | None:
    """Read the last `<answer>` tag. Earlier tags are alternatives to it."""
    # A reply may repeat the instruction "between <answer> and </answer>".
    tagged = [part.strip() for part in _TAG.findall(reply) if re.search(r"\w", part) and part.strip() != "and"]
    parts = tagged or [reply.rpartition("</answer>")[0]]
    candidates = [_answer_in(part, question, allow_words, announced=True) for part in parts]
    answers = [candidate for candidate in candidates if candidate]
    if not answers:
        return None
    *earlier, last = answers
    return replace(last, alternatives=last.alternatives + [final.answer for final in earlier])


def _answer_in(reply: str, question: str, allow_words: bool, announced: bool) -> FinalAnswer | None:
    """`announced` says that a tag or `####` has already marked this text as the answer."""
    is_one_word = re.fullmatch(r"[a-zA-Z]+(?:-[a-z]+)?\.?", reply)
    if is_one_word or is_only_maths(reply):
        return FinalAnswer(reply) if reply else None

    text, spans = find_spans(reply.replace("\N{MINUS SIGN}", "-"))
    answers = _boxed_or_stated(text, spans)
    if not answers:
        if in_words := _answer_in_words(text, allow_words):
            return FinalAnswer(in_words)
        answers = spans[-1:] if announced else _last_own_value(text, spans, question)
    if not answers:
        return None
    last = answers[-1]
    if not last.boxed and _DENIED.search(text[: last.start][-20:]):
        return None

    listed, alternatives = _listed_with(text, spans, last)
    alternatives += _offered_later(text, spans, last)
    alternatives += _not_replaced(text, answers, listed[0])
    together = sorted({*listed, *alternatives}, key=lambda span: span.start)
    next_word = re.match(r" *([a-z]*)", text[last.end :])
    return FinalAnswer(
        answer=last.text,
        alternatives=[span.text for span in alternatives],
        listed=[span.text for span in together],
        next_word=next_word[1] if next_word else "",
    )


def _boxed_or_stated(text: str, spans: list[Span]) -> list[Span]:
    """List the boxes, and the answers that are stated after the last of them."""
    answers = [span for span in spans if span.boxed]
    for statement in _STATED.finditer(text, answers[-1].end if answers else 0):
        stated = next((span for span in spans if span.start == statement.end()), None)
        if stated is None:
            continue
        # An equation after "answer:" may open a worked solution, or check the answer in a box.
        is_working = ":" in statement[0] and "=" in stated.text and (answers or stated is not spans[-1])
        if not is_working:
            answers.append(stated)
    return answers


def _answer_in_words(text: str, allow_words: bool) -> str | None:
    """Read a closing statement such as "The answer is east" or "The answer is seven apples"."""
    statements = list(_STATED.finditer(text))
    rest = text[statements[-1].end() :].strip(" \n.*()") if statements else ""
    is_a_few_words = re.fullmatch(r"[a-zA-Z]+(?:[- ][a-zA-Z]+){0,3}", rest)
    if is_a_few_words and (allow_words or re.split("[- ]", rest.lower())[0] in NUMBER_WORDS):
        return rest
    return None


def _last_own_value(text: str, spans: list[Span], question: str) -> list[Span]:
    """Return the last value that is not part of a question, as a list of one, or else an empty list."""
    question_text, _ = find_spans(question)
    comparable_question = comparable(question_text)
    for span in reversed(spans):
        if not _is_in_a_question(text, span, comparable_question):
            return [span]
    return []


def _is_in_a_question(text: str, span: Span, comparable_question: str) -> bool:
    """Tell whether the value stands in a sentence that asks something, or that is copied from the question."""
    before = re.split(r"[.!?]\s|\n", text[: span.start])[-1]
    after = re.split(r"(?<=[.!?])\s|\n", text[span.end :])[0]
    if after.endswith("?"):
        return True
    sentence = before + text[span.start : span.end] + after.rstrip(".")
    # "5 apples" may be the answer although the question has those words too.
    is_sentence = bool(re.search(r"[a-zA-Z]", before)) or len(after.split()) > 2
    return is_sentence and comparable(sentence) in comparable_question


def _listed_with(text: str, spans: list[Span], answer: Span) -> tuple[list[Span], list[Span]]:
    """Return the values in one list with the answer, itself included, and those of them that are alternatives to it."""
    index = spans.index(answer)
    adjacent = list(pairwise(spans))
    # From the answer, walk to the left and then to the right, for as long as the list goes on.
    leftwards = [(left, right, left) for left, right in reversed(adjacent[:index])]
    rightwards = [(left, right, right) for left, right in adjacent[index:]]
    listed = [answer]
    alternatives = []
    for walk in (leftwards, rightwards):
        for left, right, reached in walk:
            joint = _JOINED.fullmatch(text[left.end : right.start])
            if not joint or not _is_list(text, joint, left, right):
                break
            listed.append(reached)
            if _is_alternative(text, joint, left, right, answer):
                alternatives.append(reached)
    return sorted(listed, key=lambda span: span.start), alternatives


def _offered_later(text: str, spans: list[Span], answer: Span) -> list[Span]:
    """List the values after the answer that the reply offers as well, as in "It could also be 19"."""
    offered = []
    for span in spans[spans.index(answer) + 1 :]:
        is_offered = _OFFER.search(text[max(span.start - 50, 0) : span.start]) or _OFFERED.match(text, span.end)
        is_other_case = _CASE.fullmatch(text, answer.end, span.start)
        if is_offered or is_other_case:
            offered.append(span)
    return offered


def _not_replaced(text: str, answers: list[Span], later: Span) -> list[Span]:
    """List the answers before `later` that still stand, since no correction or conclusion follows them."""
    standing = []
    for span in reversed(answers):
        if span.end > later.start:
            continue
        between = text[span.end : later.start]
        if _REPLACES.search(between) and not _ALTERNATIVE.search(between[-40:]):
            break
        standing.append(span)
        later = span
    return standing


def _is_list(text: str, joint: re.Match[str], left: Span, right: Span) -> bool:
    """Tell whether the text between two values, which is `joint`, makes them a list."""
    if _ALTERNATIVE.search(joint[0]) or (left.boxed and right.boxed):
        return True
    if joint[0] == "\n":  # they may be a column of numbers
        are_numbers = all(re.fullmatch(r"-?[\d.]+", span.text) for span in (left, right))
        return are_numbers and not text[right.end :].partition("\n")[0].strip(" .")
    if joint["verb"] or joint["unit"] or re.search(r"[.\n]", joint["link"]):
        return False
    return bool(re.search(r"[,;/&]|and|to", joint["link"])) or not joint[0].strip(" ")


def _is_alternative(text: str, joint: re.Match[str], left: Span, right: Span, answer: Span) -> bool:
    """Tell a second answer from a step towards the answer, or from the answer in another unit."""
    if left.boxed and right.boxed:
        return True
    has_or = bool(_ALTERNATIVE.search(joint[0]))
    left_name = _left_side(left)
    right_name = _left_side(right)
    if left_name != right_name and left.end < answer.start:
        # "2x = 8, or x = 4" is a step, but "x = 3 or 4" gives two answers.
        return has_or and left_name.isalpha() and not right_name and not right.boxed
    if not has_or:
        # Before a box, and in "adding 3 and 4, 7 is the sum", a comma only ends a clause.
        return not answer.boxed and bool(re.match(r" ?[a-zA-Z]* ?(?:[.!)\n]|,|\Z)", text[right.end :]))
    # "2 hours, or 120 minutes" is one answer.
    left_unit = joint["unit"].split()
    right_unit = re.findall(r"\A +([a-z]+)", text[right.end :])
    return not (left_unit and right_unit and left_unit[0].rstrip("s") != right_unit[0].rstrip("s"))


def _left_side(span: Span) -> str:
    """Return the left side of an equation, or an empty string if the value is not one."""
    return span.text.partition("=")[0].strip() if "=" in span.text else ""
