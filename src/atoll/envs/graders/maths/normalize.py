"""Rewrite the many spellings of an answer as LaTeX that the parser reads correctly, with its unit set apart."""

import re
from dataclasses import dataclass
from fractions import Fraction

FUNCTIONS = "sqrt|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp"
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE = "|".join(f"{word}s?" for word in SCALES)
_UNDER_TWENTY = (
    "zero one two three four five six seven eight nine "
    "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: number for number, word in enumerate(_UNDER_TWENTY.split())}
NUMBER_WORDS |= {word: 20 + 10 * number for number, word in enumerate(_TENS.split())}

# Each entry has the spellings of one unit, with its short name first. Answers in different units are not equal.
_UNITS = [
    "mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre", "nm nanometer",
    "in inch inches", "ft foot feet", "yd yard", "mi mile", "mg milligram", "g gram", "kg kilogram", "lb pound",
    "oz ounce", "ml milliliter", "l liter litre", "s sec second", "min minute", "h hr hour", "day", "week", "month",
    "yr year", "cent", "dollar", "deg degree", "rad radian",
]  # fmt: skip
_UNIT_NAMES = {spelling: unit.split()[0] for unit in _UNITS for spelling in unit.split()}
_POWERS = {"square": "2", "sq": "2", "squared": "2", "cubic": "3", "cubed": "3"}
# Short words that are part of a unit, and not a product of variables.
_UNIT_SYMBOLS = {"ev", "hz", "kj", "pa", "sq", "cc", "am", "pm", "of", *"JKNVWCF"}
# Words that change a value or hedge it, and so are not a unit: "5 million", "5 or more", "5 squared".
_NOT_A_UNIT = re.compile(
    rf"""\b(?: or|and|not|maybe|perhaps|possibly|least|most|plus|minus|times|over|factorial|pi|e|i|percent
             | half|halves|(?:third|fourth|fifth|sixth|eighth|tenth|hundredth|thousandth|millionth)s?
             | lakhs?|crores?|bn|mn|k|\w+illions?|{SCALE}|{FUNCTIONS}|{"|".join(NUMBER_WORDS)} )\b
        | \A\s*(?:squared|cubed)""",
    re.VERBOSE,
)
# A text command, as in `\text{ cm}`. The group is its content.
_TEXT = r"\\(?:text(?:bf|rm|it|normal)?|mbox|mathrm|mathbf|operatorname)\s*\{([^{}]*(?:\{[^{}]*\}[^{}]*)?)\}"
# The words after a value, with their powers and slashes: `\text{ m}/\text{s}^2`, ` square feet`.
_UNIT = re.compile(
    rf"""(?<=[\w}})\]!]) (?: \s*/?\s* (?:\\mu\s*)? {_TEXT} | \s+[a-zA-Z]+ | \s*\\(?:AA|Omega)(?=\s*\Z) )
         (?: \s*(?:/|\\cdot|\^\{{?-?\d\}}?|{_TEXT}|[a-zA-Z]+\.?) )*+ \Z""",
    re.VERBOSE,
)
# A degree sign, perhaps with its temperature scale: `^\circ`, "°C".
_DEGREES = re.compile(r"\s*(?:\{\s*\})?(?:\^\s*\{?\s*\\circ\s*\}?|°|\\degree)\s*(?:[CF]|\\\w+\{\s*[CF]\})?")
# A number in another base: `101_2`.
_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")
_CHARACTERS = {
    "\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ", "÷": r"\div ",
    "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≈": r"\approx ", "²": "^2", "³": "^3",
    "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "\N{UNION}": r"\cup ", "€": "", "£": "",
    "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " ", "\N{THIN SPACE}": " ", "\n": " ", "~": " ",
}  # fmt: skip
# Patterns with their replacements, applied in order. These take out layout, before the unit is split off.
_LAYOUT = [
    (r"\\?\$|\\displaystyle|\\!\s*|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),  # $, \left, \big
    (r"(?<!\\)\\[,;: ]|\\q?quad", " "),  # LaTeX's spaces
    (r"\\[dtc]frac", r"\\frac"),
    (r",? or (?:about|approximately) ", r"\\approx "),
    (r"\{,\}", ","),  # 1{,}000
    (r"(?<=\d)(?:\^\{?(?:\\(?:text|mathrm)\{)?)?(?:st|nd|rd|th)\}*\Z", ""),  # 12th
    (r"\\(?:math|text)(?:bf|rm)?\s*\{\s*([-\d.,]+|[ei])\s*\}", r"\1"),  # a number in bold, or an upright constant
    (r"\\(?:text|mbox)\s*\{\s*(-?[\d.,]+)\s+", r"\1 \\text{"),  # a number inside the text of its unit
    # A word that is not part of the unit moves out of the text: `\text{ million km}`.
    (rf"\\(?:text|mbox|mathrm)\s*\{{\s*({SCALE}|percent|or|and)\b", r" \1 \\text{"),
    (r"\\text\{\s*\}", ""),
    (r"\s*\bper ?cent\b|\s*\\?%", r"\\%"),
]
# These turn other notations into LaTeX, after the unit is split off.
_NOTATION = [
    (r"\b(?:np|numpy|math)\.", ""),  # math.sqrt
    (r"\*\*", "^"),
    (r"(?<=\d) x (?=\d)", r"\\times "),  # 3 x 4
    (r"(?<![\\a-zA-Z])pi\b", r"\\pi "),
    (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"√", "sqrt"),
    (rf"(?<![\\a-zA-Z])(?!sqrt)({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),  # sin x
    (r"(?<=\d)\.(?![\d.]|\\overline)", ""),  # 1./3
    (r"(?<![\d.])\.(?=\d)", "0."),  # .5
    (r"\^(-\d+)", r"^{\1}"),  # 10^-3
    (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),  # \frac12
    (r"\\frac\s*(\d)\s*\{", r"\\frac{\1}{"),  # \frac1{2}
    (r"\\frac\s*\{(\d+)\}\s*(\d)", r"\\frac{\1}{\2}"),  # \frac{1}2
    (r"(?<![\w.^_/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 1 1/2
    # 4.5e33 is a number. In a longer expression, the e of 2e-1 is more likely Euler's number.
    (r"(?<![\w.])(\d+\.\d+)[eE]([-+]?)0*(\d+)", r"\1\\times10^{\2\3}"),
    (r"(\A-?|[=,(] ?-?)(\d+)[eE]([-+]?)0*(\d+)(?=\Z|[,)])", r"\1\2\\times10^{\3\4}"),
    (r"\^\{\+", "^{"),
    # The parser drops primes and fails on dots, so these become part of the name.
    (r"([a-zA-Z])(?:''|\^\{\\prime ?\\prime\})", r"\1_{primes}"),
    (r"([a-zA-Z])(?:'|\^\{?\\prime\}?)", r"\1_{prime}"),
    (r"\\(d?dot)\s*\{(\\?[a-zA-Z]+)\}(?:_\{?(\w)\}?)?", r"\2_{\1\3}"),  # \dot{x}
    (r"_\{\\text ?\{\s*(\w+)\s*\}\}", r"_{\1}"),  # v_{\text{max}}
    (r"_(\w)", r"_{\1}"),
    (r"(?<![\\a-zA-Z])E(?![a-z])", r"\\Xi "),  # the parser keeps E for exponents
    (r"\\Xi _", r"\\Xi_"),
]
# Digits in groups of three: "1,000,000" or "1 000".
_GROUPED = re.compile(r"(?<![\d.,^_])[1-9]\d{0,2}(?:([, ])\d{3})(?:\1\d{3})*(?![\d/]|,\d)")
# A mixed number: `1\frac{1}{2}`.
_MIXED = re.compile(r"(?<![\w.^_}])(\d+)\s*\\frac\{(\d+)\}\{(\d+)\}(?!\s*[\w\\(^])")
# A repeating decimal: `0.1\overline{6}`.
_REPEATING = re.compile(r"(\d+)\.(\d*)\\overline\{(\d+)\}")


@dataclass(frozen=True)
class Normalized:
    """An answer taken apart: `7 \\text{ million km}` has the LaTeX "7", the scale "million" and the unit "km"."""

    latex: str
    scale: str = ""  # a key of `SCALES`, or "%"
    unit: str = ""  # the short name of a unit in `_UNITS`, or a number's base; empty for any other unit


def unwrapped(text: str) -> str:
    """Drop the delimiters, emphasis and full stop round a piece of maths."""
    text = text.strip().removesuffix("\\right.").rstrip(".,; ")
    for left, right in (("**", "**"), ("$$", "$$"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]")):
        if text.startswith(left) and text.endswith(right) and left not in text[len(left) : -len(right)]:
            text = text[len(left) : -len(right)].strip().rstrip(".,; ")
    return text


def as_words(text: str) -> str | None:
    """Return an answer that is only words, such as `\\text{east}` or `(C)`, in small letters."""
    words = re.sub(_TEXT, r"\1", unwrapped(text)).strip(" ().")
    return " ".join(words.casefold().split()) if re.fullmatch(r"[a-zA-Z][a-zA-Z ]*", words) else None


def normalize(text: str, variables: frozenset[str] = frozenset()) -> Normalized:
    """Take an answer apart. A letter in `variables` is never read as a unit."""
    text = _in_digits(unwrapped(text)).translate(str.maketrans(_CHARACTERS))
    for pattern, replacement in _LAYOUT:
        text = re.sub(pattern, replacement, text)
    text, unit = _without_unit(text.strip().removeprefix("\\approx").strip(), variables)
    scale = re.search(rf"\s*({SCALE}|\\%)\Z", text, re.IGNORECASE)
    if scale:
        text = text[: scale.start()]
    # In "(1,200)" or "x = [1,200]", the comma separates two values, unless other commas have a space after them.
    is_in_brackets = re.fullmatch(r"(?:.*(?:=|\\in))?\s*(?:[(\[]|\\\{).*", text)
    if not is_in_brackets or ", " in text:
        text = _GROUPED.sub(lambda number: number[0].replace(number[1], ""), text)
    for pattern, replacement in _NOTATION:
        text = re.sub(pattern, replacement, text)
    text = _REPEATING.sub(_repeating_as_fraction, _MIXED.sub(_mixed_as_fraction, text))
    return Normalized(text.strip(), scale[1].lower().strip("\\s") if scale else "", unit)


def _in_digits(text: str) -> str:
    """Turn "twenty-one apples" into "21 apples"."""
    first, *rest = re.split(r"[- ]", as_words(text.replace("-", " ")) or "?")
    if first not in NUMBER_WORDS:
        return text
    number = NUMBER_WORDS[first]
    if number >= 20 and rest and 0 < NUMBER_WORDS.get(rest[0], 0) < 10:
        number += NUMBER_WORDS[rest.pop(0)]
    return " ".join([str(number), *rest])


def _without_unit(text: str, variables: frozenset[str]) -> tuple[str, str]:
    """Split the text into its value and the name of its unit."""
    if in_a_base := _BASE.fullmatch(text):
        return in_a_base[1], f"base {in_a_base[2]}"
    if not re.search(FUNCTIONS, text) and _DEGREES.search(text):
        return _DEGREES.sub("", text), "deg"
    for start in range(max(len(text) - 100, 1), len(text)):
        if not _UNIT.match(text, start) or re.search(r"\\(?:cdot|times|pm|div)\Z", text[:start]):
            continue
        written = text[start:]
        plain = re.sub(r"\^\{?-?\d\}?|\\cdot|\\mu", " ", re.sub(_TEXT, r" \1 ", written))
        words = re.findall(r"[a-zA-Z]+", plain)
        words_outside_text = re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]+", re.sub(_TEXT, " ", written))
        if len(words) > 5 or re.search(r"\d", plain) or _NOT_A_UNIT.search(plain):
            continue
        if all(_is_unit(word, variables) for word in words_outside_text):
            return text[:start].strip(), _unit_name(words, written)
    return text, ""


def _unit_name(words: list[str], written: str) -> str:
    """Name a known unit with its power, as "cm^2" for "square centimeters". Any other unit has no name."""
    powers = re.findall(r"\^\{?(-?\d)", written)
    powers += [_POWERS[word] for word in words if word in _POWERS]
    names = [word.lower() for word in words if word not in _POWERS]
    if len(names) != 1 or "/" in written or "\\mu" in written:
        return ""
    name = unit_named(names[0])
    return "^".join([name, *powers]) if name else ""


def unit_named(word: str) -> str:
    """Return the short name of a known unit, or else an empty string."""
    return _UNIT_NAMES.get(word) or _UNIT_NAMES.get(word.removesuffix("s"), "")


def _is_unit(word: str, variables: frozenset[str]) -> bool:
    """Tell a unit that is written without \\text{} from a product of variables."""
    if set(word.lower()) <= variables:
        return False
    is_word = len(word) > 2 and bool(re.search("[aeiou]", word))
    return is_word or word.lower() in {*_UNIT_NAMES, "mph"} or bool({word, word.lower()} & _UNIT_SYMBOLS)


def _mixed_as_fraction(mixed: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, mixed.groups())
    if numerator >= denominator:
        return mixed[0]
    return f"\\frac{{{whole * denominator + numerator}}}{{{denominator}}}"


def _repeating_as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, period = decimal.groups()
    value = (int(whole + fixed) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}" if value.denominator > 1 else str(value)
