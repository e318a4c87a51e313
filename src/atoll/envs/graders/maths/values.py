"""Parse LaTeX, and decide whether two values are equal. Only the grader's workers import this.

math-verify compares sets, intervals, equations and matrices. It rounds decimals to six places, which makes all tiny
numbers equal, so it gets exact numbers only.
"""

from decimal import Context, Decimal
from functools import lru_cache
from typing import Any

import sympy  # type: ignore[import-untyped]
from latex2sympy2_extended import latex2sympy2  # type: ignore[import-untyped]
from math_verify import verify

Value = Any  # a SymPy expression, relation, set, tuple or matrix

DIGITS = 60  # numbers are computed to this many digits
MIN_ROUNDED_DIGITS = 5  # a decimal needs this many significant digits to stand for a number such as 1/3
FLOAT_DIGITS = 15  # a float holds this many significant digits; the rest of 0.30000000000000004 is noise
_CLEANUP = latex2sympy2.NormalizationConfig(malformed_operators=True, boxed="none")


@lru_cache(maxsize=1000)
def parse(latex: str, keep_case: bool = False) -> Value | None:
    """Return the value as it is written, without working it out, or None if it is not maths."""
    # Mixed numbers are already fractions here. The parser's own rule reads 2(3) as 5.
    config = latex2sympy2.ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=not keep_case)
    try:
        value = latex2sympy2.latex2sympy(latex, is_real=True, normalization_config=_CLEANUP, conversion_config=config)
        if isinstance(value, sympy.MatrixBase):
            value = sympy.ImmutableMatrix(value)
        # SymPy takes dx/dt for 0, as nothing says that x depends on t.
        derivatives = [node for node in value.atoms(sympy.Derivative) if node.expr.is_Symbol]
        return value.xreplace({node: sympy.Symbol(str(node), real=True) for node in derivatives})
    except Exception:  # the parser raises bare exceptions
        return None


def equal(gold: Value, given: Value) -> bool:
    """Tell whether the reply's value, `given`, equals the task's, `gold`."""
    try:
        gold, given = _without_decimals(gold, given), _without_decimals(given, gold)
        if gold == given:
            return True
        if is_scalar(gold) and is_scalar(given):
            return _same_function(gold, given)
        if isinstance(gold, sympy.Union) and _is_list_of_relations(given):
            given = sympy.Or(*given.args).as_set()  # x < 2 or x > 3
        if _is_equation(gold) and _is_equation(given):
            return _same_equation(gold, given)
        if isinstance(given, sympy.Set) and is_scalar(gold):
            return all(equal(gold, member) for member in given.args) and isinstance(given, sympy.FiniteSet)
        return bool(verify(gold, given, numeric_precision=300, allow_set_relation_comp=True, timeout_seconds=None))
    except Exception:  # what SymPy cannot compare is not shown to be equal
        return False


def is_rounding_of(decimal: Value, value: Value) -> bool:
    """Tell whether a decimal is the value rounded, or cut off, to the digits that it shows."""
    if not (is_scalar(decimal) and is_scalar(value) and decimal.has(sympy.Float) and value.is_number):
        return False
    try:
        shown = Decimal(str(sympy.N(_as_fractions(decimal), 30))).normalize()
        step = sympy.Rational(10) ** min(int(shown.as_tuple().exponent), 0)
        return bool(abs(sympy.N(_as_fractions(decimal) - _as_fractions(value), DIGITS)) < step)
    except (ArithmeticError, TypeError, ValueError):
        return False


def is_scalar(value: Value) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix


def _as_fractions(value: Value) -> Value:
    return value.xreplace({decimal: sympy.Rational(str(decimal)) for decimal in value.atoms(sympy.Float)})


def _without_decimals(value: Value, other: Value) -> Value:
    """Replace each decimal in the value by an exact number, for a comparison with `other`."""
    return value.xreplace({decimal: _exact_number(decimal, other) for decimal in value.atoms(sympy.Float)})


def _exact_number(decimal: Value, other: Value) -> Value:
    """Return the number in the other value that this decimal approximates, or else the decimal as a fraction."""
    written = Decimal(str(decimal)).normalize()
    if written == written.to_integral_value() or _digits(written) < MIN_ROUNDED_DIGITS:
        return sympy.Rational(str(decimal))
    shown = decimal
    if _digits(written) > FLOAT_DIGITS:
        trusted = Context(prec=FLOAT_DIGITS).normalize(written)
        if _digits(trusted) < FLOAT_DIGITS - 3:
            return sympy.Rational(str(trusted))
        shown = sympy.Float(str(Context(prec=FLOAT_DIGITS - 3).normalize(written)))
    for part in sympy.preorder_traversal(other):
        if _has_endless_decimal(part) and is_rounding_of(shown, part):
            return _as_fractions(part)
    return sympy.Rational(str(decimal))


def _digits(decimal: Decimal) -> int:
    return len(decimal.as_tuple().digits)


def _has_endless_decimal(value: Value) -> bool:
    """Tell whether this is a number that no decimal spells in full."""
    if not (is_scalar(value) and value.is_number):
        return False
    number = _as_fractions(value).doit()
    if not number.is_Rational:
        return True
    # A fraction's decimal ends only if its denominator divides a power of ten.
    return bool(pow(10, number.q.bit_length(), number.q) != 0)


def _is_list_of_relations(value: Value) -> bool:
    return isinstance(value, sympy.FiniteSet) and all(member.is_Relational for member in value.args)


def _is_equation(value: Value) -> bool:
    return isinstance(value, sympy.Eq) and is_scalar(value.lhs) and is_scalar(value.rhs)


def _same_equation(gold: Value, given: Value) -> bool:
    """Tell whether, without their denominators, one equation is a multiple of the other."""
    left, right = (sympy.numer(sympy.together((equation.lhs - equation.rhs).doit())) for equation in (gold, given))
    ratio = sympy.simplify(left / right)
    return bool(ratio.is_number and ratio.is_finite and ratio != 0)


def _same_function(gold: Value, given: Value) -> bool:
    """Compare at a few points, relative to the values' own size, so that neither tiny nor huge ones all look equal."""
    imaginary = {symbol: sympy.I for symbol in gold.free_symbols | given.free_symbols if symbol.name == "i"}
    gold = gold.xreplace(imaginary).doit()
    given = given.xreplace(imaginary).doit()
    if gold == given:
        return True
    if gold.is_Rational and given.is_Rational:
        return False
    symbols = sorted(gold.free_symbols | given.free_symbols, key=str)
    offsets = [sympy.Rational(3, 7), sympy.Rational(17, 11)] if symbols else [0]  # any unremarkable numbers will do
    for offset in offsets:
        point = {symbol: offset + sympy.Rational(sympy.prime(n + 3), 29) for n, symbol in enumerate(symbols)}
        left = gold.evalf(DIGITS, subs=point)
        right = given.evalf(DIGITS, subs=point)
        gap = abs(left - right).evalf(DIGITS)
        if gap.is_Float and left != 0 and gap > abs(left) * sympy.Rational(10) ** (10 - DIGITS):
            return False
    # Agreement at those points is no proof: |x| and x agree there, as do 10^100 and 10^100 + pi.
    difference = gold - given
    if sympy.simplify(difference) == 0 or sympy.simplify(difference.rewrite(sympy.exp)) == 0:
        return True
    return bool(not symbols and difference.equals(0))
