"""Find the pieces of maths in a text: in boxes, between LaTeX's delimiters, and written plainly."""

import re
from dataclasses import dataclass, replace

from atoll.envs.graders.maths.normalize import FUNCTIONS, SCALE, unwrapped

# The start of a box: `\boxed{`, or all of `\boxed 5`.
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*(?:\{|(?P<bare>[\w.]+))")
# Maths between delimiters: $$x$$, \[x\], \(x\) or $x$.
_LATEX = re.compile(
    r"""\$\$ (.+?) \$\$ | \\\[ (.+?) \\\] | \\\( (.+?) \\\)
      | (?<!\\) \$ ((?:\\\$|[^$\n])+?) (?<!\\) \$ (?!\d)  # "$5 or $6" are prices
    """,
    re.DOTALL | re.VERBOSE,
)
# Two words in a row, neither of them a command nor inside \text{}.
_WORDS = re.compile(rf"(?<![\\\w{{])(?!(?:{FUNCTIONS})\b)[a-zA-Z]{{2,}}:?\s+[a-zA-Z]{{2,}}\b")
# An English word or a label. Letters such as "kx" or "ab" are more likely a product.
_WORD = re.compile(
    rf"""(?<![\\\w{{]) (?!(?:{FUNCTIONS}|math)\b)
         (?: (?=[a-z]*[aeiou])[a-z]{{3,}} | (?:is|it|or|to|of|in|so|be|we|no|as|if)\b | [a-z]: )""",
    re.IGNORECASE | re.VERBOSE,
)
# A text command, as in `\text{ cm}`. The group is its content.
_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*\{([^{}]*)\}")

# Maths that is written without delimiters is a run of operands and operators.
# An operand is a number ("1,000", "2.5e3", "1 1/2", "5!"), a command or a function, or a lone letter.
_OPERAND = rf"""(?:
      \d{{1,3}} (?: (?:,|\\,|,\\!|\{{,\}}|[\ \N{{NARROW NO-BREAK SPACE}}]) \d{{3}} )+ (?!\d) (?:\.\d+)?
    | (?:\d+(?:\.\d+)? | (?<![\w.])\.\d+) (?:[eE][-+]?\d+)? (?:\ \d+/\d+)? (?:!(?=\ ?[-+*/=(]))?
    | \\(?!text|mbox|math|q?quad|end|begin|approx)[a-zA-Z]+ | (?:{FUNCTIONS}|pi)(?![a-zA-Z]) | [π√∞½¼¾²³]
    | (?<![a-zA-Z'\N{{RIGHT SINGLE QUOTATION MARK}}\\]) [a-zA-Z] (?![a-zA-Z'\N{{RIGHT SINGLE QUOTATION MARK}}])
)"""
# A term is a run of operands, with their brackets, signs and currency: "-2x", "($5)", "15%".
_TERM = rf"(?: [(\[{{]* (?:\\?[$€£])? -? {_OPERAND} [)\]}}]* )+ (?:\\?%)?"
# Besides the usual signs, these are operators: "1/3, or about 0.33", "3 x 4" and "2:3".
_OPERATOR = r"""(?: \ ? (?:[-+*/^=<>÷·±≤≥_\N{MULTIPLICATION SIGN}]|\*\*|[<>]=|\\times|\\cdot|\\div|\\pm) \ ?
                 | \ ?(?:≈|\\approx)\ ? | ,?\ or\ (?:about|approximately)\ (?=\d+\.\d)
                 | (?<=\d) (?: \ x\ (?=[$\d]) | :(?=\d) ) )"""
_PLAIN = re.compile(
    rf"""(?<![\w.]) (?: [(\[] -?[\d./]+ (?:,\ ?-?[\d./]+)+ [)\]]  # a point or an interval
                      | -? (?>{_TERM}) (?: {_OPERATOR} -? (?>{_TERM}) )* )""",
    re.VERBOSE,
)
# Words after a value that change it: "5 million", "5 or more", "5 and a half".
_SUFFIX = re.compile(
    rf"[ *]*(\\?%|per ?cent\b|(?:{SCALE})\b|or (?:more|less|fewer|so)\b|squared\b|cubed\b|and a half\b)", re.IGNORECASE
)


@dataclass(frozen=True)
class Span:
    """A piece of maths, with its position in the text that `find_spans` returns."""

    start: int
    end: int
    text: str
    boxed: bool = False


def maths_in(text: str) -> list[str]:
    """List every piece of maths in the text."""
    _, spans = find_spans(text.replace("\N{MINUS SIGN}", "-"))
    return [span.text for span in spans]


def has_box(text: str) -> bool:
    return bool(_BOX.search(text))


def is_only_maths(text: str) -> bool:
    """Tell whether the text is one piece of maths, with no sentence round it."""
    text = _TEXT.sub("", re.sub(r"\\(?:begin|end)\{\w+\}", "", unwrapped(text)))
    has_prose_markup = re.search(r"[\n?]|\*\*\d+\*\*|.\$|\\[(\[]", text)  # such as a bold number or inner delimiters
    return not (_WORD.search(text) or has_box(text) or has_prose_markup)


def find_spans(reply: str) -> tuple[str, list[Span]]:
    """Return a simplified text, in which each box is one "#", and the maths in it."""
    source = _LATEX.sub(_without_delimiters_if_boxed, reply)
    text = ""
    spans: list[Span] = []
    position = 0
    while True:
        box = _BOX.search(source, position)
        prose, prose_spans = _spans_in_prose(source[position : box.start()] if box else source[position:])
        spans += [replace(span, start=span.start + len(text), end=span.end + len(text)) for span in prose_spans]
        text += prose
        if not box:
            return text, [_with_suffix(text, span) for span in spans]
        inside, position = _read_box(source, box)
        if inside.strip(" ."):  # an empty box only repeats the instructions
            spans.append(Span(len(text), len(text) + 1, inside.strip(), boxed=True))
        text += "#"


def _without_delimiters_if_boxed(latex: re.Match[str]) -> str:
    inside = latex[latex.lastindex or 0]
    return f" {inside} " if has_box(inside) else latex[0]


def _read_box(text: str, box: re.Match[str]) -> tuple[str, int]:
    """Return the content of a box, and the position after it."""
    end = box.end() if box["bare"] else _closing_brace(text, box.end())
    inside = box["bare"] or text[box.end() : end - 1]
    while nested := _BOX.match(inside.strip()):
        inside = inside.strip()[nested.end() :].removesuffix("}")
    return inside, end


def _spans_in_prose(prose: str) -> tuple[str, list[Span]]:
    """Do what `find_spans` does, for text that has no box."""
    text = ""
    spans = []
    position = 0
    delimited = [match for match in _LATEX.finditer(prose) if not _is_price(match)]
    for latex in [*delimited, None]:
        plain = _simplified(prose[position : latex.start()] if latex else prose[position:])
        spans += _plain_spans(plain, offset=len(text))
        text += plain
        if latex:
            spans.append(Span(len(text), len(text) + len(latex[0]), latex[latex.lastindex or 0].strip()))
            text += latex[0]
            position = latex.end()
    return text, spans


def _simplified(prose: str) -> str:
    """Turn LaTeX's text and spaces into plain ones, and "negative 5" into "-5"."""
    prose = _TEXT.sub(r" \1 ", prose)
    prose = re.sub(r"\\q?quad|\\[;: ]|~|\\\\", " ", prose)
    return re.sub(r"\b(?:[Nn]egative|[Mm]inus) (?=\d)", "-", prose)


def _plain_spans(prose: str, offset: int) -> list[Span]:
    """List the maths that is written without delimiters."""
    spans = []
    for match in _PLAIN.finditer(prose):
        # A lone letter is more likely a word. Maths has a number in it, or an operator between letters.
        if re.search(r"[\d½¼¾π∞]|\\pi|[a-z] ?[-+/^] ?[a-z]\b", match[0]):
            # In "15% of 80 = 12", the words cut the left side short, so only the right side is kept.
            value = re.sub(r"\A\$?[\d.,]+ ?= ?", "", match[0]) if match.start() else match[0]
            spans.append(Span(offset + match.start(), offset + match.end(), _balanced(value)))
    return spans


def _is_price(match: re.Match[str]) -> bool:
    """Tell whether two dollar signs only happen to enclose a sentence."""
    return bool(match[4] and _WORDS.search(_TEXT.sub("", match[4])))


def _closing_brace(text: str, position: int) -> int:
    """Find the end of the braces that opened just before this position. Braces that never close give no box."""
    depth = 1
    for brace in re.compile(r"(?<!\\)[{}]").finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return position


def _balanced(text: str) -> str:
    """Drop the sentence's own brackets from the ends of a value."""
    while text.endswith(")") and text.count(")") > text.count("(") + text.count("["):
        text = text[:-1]
    while text.startswith("(") and text.count("(") > text.count(")") + text.count("]"):
        text = text[1:]
    return text


def _with_suffix(text: str, span: Span) -> Span:
    suffix = _SUFFIX.match(text, span.end)
    return replace(span, end=suffix.end(), text=f"{span.text} {suffix[1]}") if suffix else span
