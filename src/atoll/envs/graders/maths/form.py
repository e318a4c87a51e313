"""Decide whether an answer of the right value is worked out. Only the grader's workers import this.

`17 \\times 23` equals 391, and `x^2+3x+2` equals `(x+1)(x+2)`, but to copy either from the question is no answer.
Throughout, `gold` is the task's answer and `given` is the reply's.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import sympy  # type: ignore[import-untyped]

from atoll.envs.graders.maths.values import Value, equal, is_scalar

LARGE_POWER = 10**6  # from here on, a power such as 2^{20} need not be written out
# A fraction of whole numbers: `\frac{6}{2}`, "6/2", "6:2" or `6 \div 2`.
_FRACTION = re.compile(r"\\frac\{-?(\d+)\}\{-?(\d+)\}|(?<![\d.^])(\d+) ?(?:/|:|\\div) ?(\d+)(?![\d.^!])")
# A number as one writes a result: 12, 0.5, 3/4, 4.5 x 10^33.
_NUMERAL = re.compile(
    r"""[-+]? (?: [\d.]+ | \\frac\{-?\d+\}\{-?\d+\} | \d+[/:]\d+
                | (?:[\d.]+(?:\\times|\\cdot|\*))? 10\^(?:\{-?\d+\}|\d+) )""",
    re.VERBOSE,
)
# Operations that the parser works out itself, so that they leave no trace in the value: `\binom`, `\gcd`, `A^T`.
_COMPUTED = re.compile(r"\\(?:[dt]?binom|choose|gcd|lcm|det|operatorname)|\{vmatrix\}|\^\{?(?:T|\\top)\b")
# A question that asks for a number in another form: "as a decimal", or "What is 3/8?".
_ASKS_CONVERSION = re.compile(
    r"""\b(?: convert | decimal | fraction | percent | scientific | simpl | reduce | lowest | express | write
            | (?:what\ is|compute|evaluate|calculate|value\ of) [\s:$]* [-\d\\] )""",
    re.IGNORECASE | re.VERBOSE,
)
# A question that asks for lowest terms: "Simplify", "as a common fraction".
_ASKS_LOWEST_TERMS = re.compile(r"\b(?:simplif|simplest|reduce|lowest terms|common fraction)", re.IGNORECASE)
# "Factor" as a verb, and not as in "by what factor".
_ASKS_FACTORS = re.compile(
    r"(?:^|[.:,] |\b(?:completely|fully|and|then|to) )factor\b|\bfactor(?:i[sz]|ed)", re.I | re.M
)
# A question that asks in words for a power ("12 squared"), or for a quotient ("3 divided by 8").
_ASKS_POWER = re.compile(r"\b(?:squared|cubed|(?:square|cube) of|power of \d|\w+(?:th|nd|rd) power|raised to)", re.I)
_ASKS_DECIMAL = re.compile(r"\b(?:divided? by|divide \d|decimal)", re.IGNORECASE)
_ASKS_EXPANSION = re.compile(r"\bexpand|\bmultiply out", re.IGNORECASE)


@dataclass(frozen=True)
class Written:
    """A value, with the LaTeX that it was parsed from."""

    latex: str
    value: Value


def is_worked_out(gold: Written, given: Written, question: str, question_maths: Iterator[Written]) -> bool:
    """Tell whether `given`, which has the right value, is as far worked out as `gold`.

    `question_maths` yields the pieces of maths in the question. It is slow, so it is read last.
    """
    if _without_spaces(gold.latex) == _without_spaces(given.latex):
        return True
    if _steps_left(given, question) > _steps_left(gold, question):
        return False
    if _is_numeral(gold) and not _is_numeral(given) and not _may_stand_for_a_numeral(given):
        return False
    if _is_numeral(gold) and _restates_question(gold, given, question):
        return False
    if _ASKS_FACTORS.search(question) and _count_factors(given.value) < _count_factors(gold.value):
        return False
    if _ASKS_EXPANSION.search(question) and _count_brackets(given.value) > _count_brackets(gold.value):
        return False
    if _is_solved(gold.value) and len(gold.value.free_symbols) <= 1 and not _is_solved(given.value):
        return False
    if _is_numeral(given):
        # A question may well hold the number that is its answer, unless it asks for that number in another form.
        if not _ASKS_CONVERSION.search(question):
            return True
        return not any(_is_unconverted(gold, given, asked) for asked in question_maths)
    return not any(_is_no_further(gold, given, asked) for asked in question_maths)


def _restates_question(gold: Written, given: Written, question: str) -> bool:
    """Tell whether the reply only puts in symbols what the question asks in words, as in "12 squared"."""
    numbers = re.findall(r"\d+", question.replace(",", ""))
    power = re.fullmatch(r"-?(\d+)\^\{?-?\d+\}?", _without_spaces(given.latex))
    if power and "^" not in gold.latex:
        return power[1] in numbers and bool(_ASKS_POWER.search(question))
    fraction = _FRACTION.fullmatch(_without_spaces(given.latex))
    if fraction and not _FRACTION.search(gold.latex):
        return all(part in numbers for part in fraction.groups() if part) and bool(_ASKS_DECIMAL.search(question))
    return False


def _is_no_further(gold: Written, given: Written, asked: Written) -> bool:
    """Tell whether the reply has got no further than `asked`, a piece of the question.

    If that piece already has the answer's value, then the task is to rewrite it.
    """
    start = _count_symbols(asked.value)
    reached = _count_symbols(given.value)
    goal = _count_symbols(gold.value)
    if goal in (reached, start):
        return False
    is_no_shorter = reached.total() >= start.total() and reached.total() > goal.total()
    # The value comes last, since that of an integral or a tower of powers is slow to find.
    return (reached == start or is_no_shorter) and equal(gold.value, asked.value)


def _without_spaces(latex: str) -> str:
    return latex.replace(" ", "")


def _is_numeral(written: Written) -> bool:
    return bool(_NUMERAL.fullmatch(_without_spaces(written.latex))) and not re.search(r"\d +\d", written.latex)


def _may_stand_for_a_numeral(given: Written) -> bool:
    """Allow a large power, and an exact form such as `\\sqrt{2}` where the task's answer is its rounded decimal."""
    if not is_scalar(given.value) or given.value.free_symbols:
        return False
    is_power = re.fullmatch(r"-?(?:\\frac\{1\}\{)?\d+\^(?:\{-?\d+\}|\d+)\}?", _without_spaces(given.latex))
    return bool(is_power) or sympy.simplify(given.value).is_Number is False


def _is_unconverted(gold: Written, given: Written, asked: Written) -> bool:
    """Tell whether the reply keeps a number of the question in its old notation, where the task wants another."""
    is_in_the_old_notation = _is_numeral(asked) and _notation(asked) == _notation(given) != _notation(gold)
    return is_in_the_old_notation and equal(asked.value, given.value)


def _notation(number: Written) -> str:
    if "^" in number.latex:
        return "power"
    return "fraction" if _FRACTION.search(number.latex) else "digits"


def _steps_left(written: Written, question: str) -> int:
    """Count the arithmetic that is not done, such as 2 + 3, 6/2 or sin(0)."""
    steps = len(_COMPUTED.findall(written.latex))
    for fraction in _FRACTION.finditer(written.latex):
        numerator, denominator = (int(part) for part in fraction.groups() if part)
        reducible = sympy.igcd(numerator, denominator) > 1 and _ASKS_LOWEST_TERMS.search(question)
        if denominator > 1 and (numerator % denominator == 0 or reducible):
            steps += 1
    return steps + sum(map(_is_step, sympy.preorder_traversal(written.value)))


def _is_step(node: Value) -> bool:
    """Tell whether this node of an expression is an operation that could still be carried out."""
    if isinstance(node, sympy.MatAdd | sympy.MatPow):
        return True
    if isinstance(node, sympy.MatMul):
        return sum(factor.is_Matrix for factor in node.args) > 1
    if isinstance(node, sympy.Add):
        terms = [term.doit() for term in _operands(node, sympy.Add)]
        return len(sympy.Add.make_args(sympy.Add(*terms))) < len(terms)
    if isinstance(node, sympy.Mul):
        factors = _operands(node, sympy.Mul)
        numbers = [factor for factor in factors if (factor.is_Integer or factor.is_Float) and factor != -1]
        return len(numbers) > 1 or sum(_is_complex(factor) and not factor.is_Pow for factor in factors) > 1
    if isinstance(node, sympy.Pow):
        if _is_complex(node.base) and node.exp.is_Integer:
            return bool(node.exp > 1)
        if not (node.base.is_Number and node.exp.is_Number) or node.exp == -1 or node.base == 10:
            return False
        power = node.doit()
        return bool(power.is_Rational and max(abs(power.p), power.q) < LARGE_POWER)
    if isinstance(node, sympy.Integral | sympy.Sum | sympy.Product | sympy.Limit | sympy.Derivative):
        return True
    if isinstance(node, sympy.Function | sympy.Max | sympy.Min) and node.is_number:
        return not node.doit().has(node.func)
    return False


def _is_complex(node: Value) -> bool:
    """Tell whether this is a number such as 1 + i. The parser takes i for a variable."""
    return {symbol.name for symbol in node.free_symbols} == {"i"} and not node.has(sympy.Function)


def _operands(node: Value, kind: Value) -> list[Value]:
    """List the terms of a sum or the factors of a product, whatever its brackets."""
    if not isinstance(node, kind):
        return [node]
    return [operand for argument in node.args for operand in _operands(argument, kind)]


def _count_symbols(value: Value) -> Counter[str]:
    """Count the numbers, names and functions that are written, in any order and whatever their signs."""
    parts: Counter[str] = Counter()
    for node in sympy.preorder_traversal(value):
        if isinstance(node, sympy.Rational):
            parts.update(str(number) for number in (abs(node.p), node.q) if number != 1)
        elif isinstance(node, sympy.Function):
            parts[str(node.func)] += 1
        elif isinstance(node, sympy.Expr) and not node.args:
            parts[str(node).lstrip("-")] += 1
    return parts


def _count_factors(value: Value) -> int:
    """Count the factors that are not plain numbers, each as often as its power says."""
    if not is_scalar(value):
        return 0
    count = 0
    for factor in _operands(value, sympy.Mul):
        base, power = factor.as_base_exp()
        if base.free_symbols or (value.is_number and base != -1):
            count += int(power) if power.is_Integer and power > 0 else 1
    return count


def _count_brackets(value: Value) -> int:
    """Count the sums that are still to be multiplied out."""
    products = [node for node in sympy.preorder_traversal(value) if isinstance(node, sympy.Mul | sympy.Pow)]
    return sum(isinstance(factor, sympy.Add) for product in products for factor in product.args)


def _is_solved(value: Value) -> bool:
    """Tell whether every equation or inequality in the value has an unknown alone on one side."""

    def is_isolated(side: Value, other_side: Value) -> bool:
        return bool(side.is_Symbol and not other_side.has(side))

    relations = value.atoms(sympy.core.relational.Relational)
    return all(
        is_isolated(relation.lhs, relation.rhs) or is_isolated(relation.rhs, relation.lhs) for relation in relations
    )
