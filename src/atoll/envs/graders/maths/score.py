"""Score a reply against one task's answer. Only the grader's workers import this.

Throughout, `gold` is the task's answer and `given` is the reply's.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import sympy  # type: ignore[import-untyped]

from atoll.envs.graders.maths.form import Written, is_worked_out
from atoll.envs.graders.maths.normalize import SCALES, Normalized, as_words, normalize, unit_named, unwrapped
from atoll.envs.graders.maths.reply import FinalAnswer, final_answer
from atoll.envs.graders.maths.spans import is_only_maths, maths_in
from atoll.envs.graders.maths.values import Value, equal, is_rounding_of, is_scalar, parse
from atoll.envs.graders.question import without_question

MAX_QUESTION_PIECES = 40  # a reply is compared with at most this many pieces of maths in the question
_UNUSABLE = "it is not a number or a LaTeX expression, nor a solution that ends in \\boxed{} or ####"
# A box or LaTeX's delimiters in a task's answer, which may then be a worked solution.
_DELIMITED = re.compile(r"\\boxed|(?<!\\)\$.+\$|\\\(|^\\\[")
# A missing value such as "N/A", or three words in a row.
_NO_ANSWER = re.compile(r"(?i)\A(n/a|nan|null)\Z|(?<![\\{\w])[a-zA-Z]{2,}(\s+[a-zA-Z]{2,}){2}")
# An equals sign that is not part of "<=", ">=" or "!=".
_EQUALS = re.compile(r"(?<![<>!\\])=")
_PERCENT = re.compile(r"%|per ?cent", re.IGNORECASE)
# A question that asks for a percentage ("What percent ..."), or for something else ("as a decimal").
_WANTS_PERCENT = re.compile(r"\b(?:what|as an?|in|to an?|nearest|many) per ?cent", re.IGNORECASE)
_WANTS_NO_PERCENT = re.compile(r"\b(?:as|to|into) an? (?:common )?(?:decimal|fraction)", re.IGNORECASE)
_CLOCK = re.compile(r"([012]?\d):([0-5]\d)")  # 4:30
_MIXED = re.compile(r"\d *\\[dt]?frac|\d \d+/\d")  # a mixed number: 1 1/2
_CHANCE = re.compile(r"\b(?:probability|chance|likel|rate\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Match:
    """A reading of the reply's answer that equals a reading of the task's."""

    gold: Written
    given: Written


class Scorer:
    """Scores replies to one task."""

    def __init__(self, answer: str, question: str = "") -> None:
        """Raises `ValueError` if the answer cannot be used."""
        self.question = question
        self.text = _gold_text(answer)
        self.words = as_words(self.text)
        # In `\frac{37}{4} m`, m may be a mass. So in the task's answer, a lone letter is a variable if the question
        # has it too, or if more than a plain number comes before it.
        letters = _letters(" ".join(maths_in(question)))
        if not re.match(r"-?[\d.,]+ ", self.text):
            letters |= _letters(self.text)
        self.gold = normalize(self.text, frozenset(letter.lower() for letter in letters))
        gold_letters = _letters(self.gold.latex)
        self.variables = frozenset(letter.lower() for letter in gold_letters)
        # Case matters only if the task uses both cases of a letter, as in R and r.
        self.keep_case = any(letter.swapcase() in letters | gold_letters for letter in gold_letters)
        self.value = parse(self.gold.latex, self.keep_case)
        # Notation that the parser lacks is still an answer, which a reply can match letter for letter.
        is_latex = "\\" in self.text and self.text.count("{") == self.text.count("}") and "{}" not in self.text
        if self.value is None and not self.words and not is_latex:
            raise ValueError(_UNUSABLE)
        # A ratio would be in lowest terms, so 4:30 is a time. Read as a ratio, it would equal 2:15.
        clock = _CLOCK.fullmatch(self.gold.latex)
        if clock and math.gcd(int(clock[1]), int(clock[2])) > 1:
            self.value = None

    def score(self, reply: str) -> tuple[float, str, str]:
        """Return the reward, its feedback, and the answer as it was read."""
        try:
            return self._score(reply)
        except Exception:  # a reply that SymPy chokes on must not turn its zero into an outage
            feedback = "The final answer could not be read. Give it in its simplest form, inside \\boxed{}."
            return 0.0, feedback, "an answer that could not be read"

    def _score(self, reply: str) -> tuple[float, str, str]:
        if reply.strip() == self.text:
            return 1.0, "", self.text
        final = final_answer(without_question(reply, self.question).strip(), self.question, bool(self.words))
        if final is None:
            return 0.0, "The reply has no final answer. End with it, inside \\boxed{}.", "no final answer"
        answer, match = self._answer_to_grade(final)
        if answer == final.answer and not all(self._is_same_answer(other, answer) for other in final.alternatives):
            found = f"several answers: {'; '.join(dict.fromkeys([answer, *final.alternatives]))}"
            return 0.0, "The reply gives several answers. End with one, inside \\boxed{}.", found
        is_right = self._is_same_text(answer)
        if match and not is_right:
            is_right = is_worked_out(match.gold, match.given, self.question, self._question_maths())
        if is_right and not self._is_other_unit(final.next_word) and not self._is_still_improper(answer):
            return 1.0, "", answer
        # The words are the same if only the form is wrong, so that a hint does not give the value away.
        return 0.0, f"The final answer was read as {answer:.200}, which is wrong.", answer

    def _answer_to_grade(self, final: FinalAnswer) -> tuple[str, Match | None]:
        """Return the answer to grade, and its match if it has the right value.

        Where the task has several solutions, the values that the reply lists together are one answer.
        """
        if len(final.listed) > 1 and isinstance(self.value, sympy.FiniteSet | sympy.Union):
            together = ", ".join(final.listed)
            match = self._match(together)
            if match:
                return together, match
        return final.answer, self._match(final.answer)

    def _is_same_text(self, answer: str) -> bool:
        if self.words and self.words == as_words(answer) and not self.keep_case:
            return True
        given = normalize(answer, self.variables)
        same_latex = given.latex.replace(" ", "") == self.gold.latex.replace(" ", "")
        spaced_digits = re.search(r"\d +\d", given.latex)
        return same_latex and not spaced_digits and (given.scale, given.unit) == (self.gold.scale, self.gold.unit)

    def _is_other_unit(self, word: str) -> bool:
        """Tell whether the word after the answer is a unit, and not the task's. "in" is more likely not inches."""
        unit = unit_named(word) if word != "in" and len(word) > 1 else ""
        return bool(unit and self.gold.unit) and unit != self.gold.unit.partition("^")[0]

    def _is_still_improper(self, answer: str) -> bool:
        """Tell whether the reply copies the fraction that the question wants as a mixed number."""
        if "mixed" not in self.question or not _MIXED.search(self.text) or _MIXED.search(answer):
            return False
        return any(piece.value == self.value for piece in self._question_maths())

    def _is_same_answer(self, other: str, answer: str) -> bool:
        """Tell whether a second value is the answer again, perhaps rounded or in another spelling."""
        if other == answer or (as_words(other) and as_words(other) == as_words(answer)):
            return True
        values = []
        for text in (other, answer):
            normalized = normalize(text, self.variables)
            value = parse(_EQUALS.split(normalized.latex)[-1], self.keep_case)
            if value is None:
                return False
            values.append(_scaled(value, normalized.scale))
        first, second = values
        if equal(first, second) or is_rounding_of(first, second) or is_rounding_of(second, first):
            return True
        return bool(self._match(other) and self._match(answer))

    def _match(self, answer: str) -> Match | None:
        given = normalize(answer, self.variables)
        if self.value is None or (given.unit and self.gold.unit and given.unit != self.gold.unit):
            return None
        if self.words and "\\text" in self.text and len(self.words) > 1 and not self.gold.latex.isdigit():
            return None  # as a product of letters, "on" would equal "no"
        for gold, written in self._pairs_to_compare(given.latex):
            for gold_scale, given_scale in self._scales(given, gold.value):
                if equal(_scaled(gold.value, gold_scale), _scaled(written.value, given_scale)):
                    return Match(gold, written)
        return None

    def _pairs_to_compare(self, latex: str) -> Iterator[tuple[Written, Written]]:
        """Yield the pairs to compare. In `x = 5` or `2 + 3 = 5`, the answer may be the last side alone."""
        exact, _, rounded = latex.partition("\\approx")
        gold_sides = _EQUALS.split(self.gold.latex)
        sides = _EQUALS.split(exact)
        is_list = isinstance(parse(exact, self.keep_case), sympy.FiniteSet) and exact.count("=") > 1
        pairs = [(self.gold.latex, exact)]
        if len(gold_sides) == 1 and len(sides) > 1 and not is_list:
            pairs = [] if self._is_in_question(exact) else [(self.gold.latex, sides[-1])]
        elif len(gold_sides) == 2 and _is_name(gold_sides[0]):
            is_same_name = len(sides) == 1 or _variable_name(sides[0]) == _variable_name(gold_sides[0])
            if is_same_name:
                pairs = [(gold_sides[1], sides[-1])]
        if _has_two_numbers(sides):
            return
        if rounded:
            if not (self._approximates(rounded, sides[-1]) or _is_name(sides[-1])):
                return  # `18 \approx 19` is two answers
            pairs.append((gold_sides[-1], rounded))
        for gold_latex, given_latex in pairs:
            gold_side = self._written(gold_latex)
            given_side = self._written(given_latex)
            if gold_side.value is not None and given_side.value is not None:
                yield gold_side, given_side

    def _written(self, latex: str) -> Written:
        return Written(latex.strip(), parse(latex.strip(), self.keep_case))

    def _approximates(self, rounded: str, exact: str) -> bool:
        value = parse(exact, self.keep_case)
        decimal = parse(rounded, self.keep_case)
        if value is None or decimal is None:
            return False
        return is_rounding_of(decimal, value) or _is_rounded_to_integer(decimal, value)

    def _is_in_question(self, equation: str) -> bool:
        """Tell whether the question states this equation, as `2x - 7 = 7` for the answer 7."""
        if _is_name(_EQUALS.split(equation)[0]):  # it is solved
            return False
        stated = (normalize(piece).latex.replace(" ", "") for piece in maths_in(self.question))
        return equation.replace(" ", "") in stated

    def _scales(self, given: Normalized, value: Value) -> list[tuple[str, str]]:
        """List the pairs of scales, such as "million" or "%", with which to try the task's value and the reply's.

        A scale that the question names may go without saying: to "How many million?", 7 and 7 million are the same.
        """
        as_written = (self.gold.scale, given.scale)
        unscaled = ("", "")
        if all(as_written) or not any(as_written):
            return [as_written]
        scale = self.gold.scale or given.scale
        if scale != "%":
            return [as_written, unscaled] if scale in self.question.lower() else [as_written]
        if _WANTS_PERCENT.search(self.question):
            return [unscaled]
        if _WANTS_NO_PERCENT.search(self.question) and given.scale:
            return []
        is_over_1 = bool(value.is_Number and value > 1)
        is_implied = self.gold.scale or _PERCENT.search(self.question) or (_CHANCE.search(self.question) and is_over_1)
        return [as_written, unscaled] if is_implied else [as_written]

    def _question_maths(self) -> Iterator[Written]:
        """Yield the maths in the question, and the sides of its equations."""
        pieces = [normalize(piece, self.variables).latex for piece in maths_in(self.question)[-MAX_QUESTION_PIECES:]]
        for latex in dict.fromkeys(side for piece in pieces for side in (piece, *_EQUALS.split(piece))):
            value = parse(latex.strip().rstrip("?"), self.keep_case) if len(latex) < 300 else None
            if value is not None:
                yield Written(latex.strip(), value)


def _gold_text(answer: str) -> str:
    """Return the answer itself, out of a worked solution if it is one."""
    if not _DELIMITED.search(answer) or is_only_maths(answer):
        if _NO_ANSWER.search(answer) or not answer.strip():
            raise ValueError(_UNUSABLE)
        return unwrapped(answer)
    has_words = re.search(r"[a-zA-Z]{3,} ", re.sub(r"\\\w+", "", answer))
    if "\\boxed" not in answer and not has_words:
        return unwrapped(answer.replace("$ $", " ")) if answer.count("$") == 2 else answer.replace("$", "")
    final = final_answer(answer)
    if final is None:
        raise ValueError(_UNUSABLE)
    # A solution may box each of several roots.
    boxed = [value for value in final.listed if f"\\boxed{{{value}}}" in answer]
    return ", ".join(dict.fromkeys(boxed)) if len(boxed) > 1 else final.answer


def _letters(latex: str) -> set[str]:
    """Return the letters that are variables, and not part of a command or a text."""
    without_commands = re.sub(r"\\(?:text|mbox|math|begin|end)\w*\s*\{[^{}]*\}|\\[a-zA-Z]+", "", latex)
    return set(re.findall(r"[a-zA-Z]", without_commands))


def _has_two_numbers(sides: list[str]) -> bool:
    """Tell whether an equation joins different numbers, as `19 = 18` does."""
    numbers = [side for side in sides if re.fullmatch(r" *-?\d+(?:\.\d+)? *", side)]
    return len(set(map(float, numbers))) > 1


def _is_name(latex: str) -> bool:
    """Tell whether this is a name such as `x`, `v_0` or `f(x)`."""
    return bool(re.fullmatch(r"\s*(?:[a-zA-Z]|\\[a-zA-Z]+)\s*(?:_\{\w+\})?(?:\(\w\))?\s*", latex))


def _variable_name(latex: str) -> str:
    """Return "f" for `F(x)`."""
    return latex.partition("(")[0].replace(" ", "").lower()


def _is_rounded_to_integer(whole: Value, value: Value) -> bool:
    """Tell whether a whole number is the value rounded."""
    return bool(whole.is_Integer and is_scalar(value) and value.is_number and value.is_real and abs(whole - value) < 1)


def _scaled(value: Value, scale: str) -> Value:
    if not scale or not is_scalar(value):
        return value
    factor = sympy.Rational(1, 100) if scale == "%" else sympy.Integer(SCALES[scale])
    return sympy.Mul(value, factor, evaluate=False)
