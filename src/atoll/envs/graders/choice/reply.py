"""Find the one option that a reply chooses.

The last stated answer counts, as in "Answer: B". Failing that, the reply may be just an option's letter or its text.
A reply that offers a second option chooses none, or hedging would pay.
"""

import re
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS

from atoll.envs.graders.question import comparable, without_question

TAIL = 4000  # only this many characters at the end of a reply are searched

# Markdown and LaTeX round a letter, as in "**B**" or "$\text{B}$".
_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|\\[()\[\]]|[*_$`{}\"“”]|</answer>")
# The words that announce the answer: "Answer:", "the correct option is", "\boxed".
_STATED = re.compile(
    r"""(?: \\boxed | <answer>
      | \b(?: answer | (?:correct|right|best|final|my)\ (?:option|choice|one) )
        (?:\ to\ (?:the|this)\ question)?
        (?: \ is | \ (?:would|must|should|will)\ be | \ ?[:=] | \ [-\N{EN DASH}\N{EM DASH}]\  | (?=\n) )
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# Weaker announcements, which count only if there is no firm one: "I'd pick", "so it must be", "therefore".
_PREFERRED = re.compile(
    r"""\b(?: (?:I|we) (?:['\N{RIGHT SINGLE QUOTATION MARK}](?:d|ll|m) | \ (?:would|will|am))?
              \ (?:choose|chose|pick|select|say|vote\ for|go(?:ing)?\ (?:with|for))
            | (?: ^ | (?<=[.!]\ ) | (?:think|believe|so)\ ) it (?:\ is|\ must\ be|['\N{RIGHT SINGLE QUOTATION MARK}]s)
            | ^(?:option|choice)(?=\ ?:)
            | (?:so|therefore|thus|hence|corresponds\ to|matches) ,? (?=\ (?:option\ |choice\ )?\(?[A-Z]\)?\.?\Z)
    )""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
# A sentence that opens with the letter: "B is correct", "Option B is the best answer".
_ENDORSED = re.compile(
    r"""(?: ^ | (?<=[.!]\ ) | \b(?:[Ss]o|Thus|Therefore|Hence|think|believe),?\  )
        (?= (?i:option\ |choice\ )? \(?[A-Z]\)? \ is\ (?:the\ )?(?:correct|right|best|answer)\b )""",
    re.VERBOSE | re.MULTILINE,
)
# What may stand between an announcement and its option, as in "the answer is: clearly B".
_FILLER = re.compile(r"[\s:]{0,9}(?:(?:clearly|definitely|probably|therefore|most likely) )?", re.IGNORECASE)
# An option's letter: "B", "(b)", "option C".
_LETTER = re.compile(
    r"""(?i:(?:option|choice|letter)\ )? [(\[']?
        (?: (?P<capital>[A-Z]) \b (?![-'\N{RIGHT SINGLE QUOTATION MARK}]\w)  # not "B-cells" or "I'm"
          | (?P<small>[a-z]) (?= [)\]] | \.?\ *$ | \ (?:or|because)\b )     # not "a liquid"
        ) [)\]']?""",
    re.VERBOSE | re.MULTILINE,
)
# "A" and "I" as English words: "A metal", "I think".
_WORD = re.compile(r"[AI] (?!(?:because|since|as|is|or|and)\b)[a-z]")
# An option's label at the start of a line: "B)", "Option C:", "(d)".
_LABEL = re.compile(r"^(?:Option |Choice )?[(\[]?(?:[A-Z]|[a-z](?=\W*\Z))(?:[.):\]](?!\w)|$)", re.MULTILINE)
# A reply that opens with its letter and goes on in the same line: "B, because ...", "B - Mercury".
_EXPLAINED = re.compile(r"[A-Z](?:,? (?:because|since)\b| - [^\n]*\Z)")

_DOUBT = r"or|maybe|perhaps|possibly|probably|alternatively|otherwise|else|either|if not|though|although|but|unless"
_LINK = rf"(?:{_DOUBT}|and|also|then|even|both|plus|vs|versus|as well as|it|is|could|might|may|be|the)\b"
# Nothing but punctuation and linking words, as between the letters of "B (or maybe C)".
_GAP = re.compile(rf"(?:[\s,;:.?/&|+(\[\-\N{{EN DASH}}\N{{EM DASH}}]|{_LINK}){{0,16}}", re.IGNORECASE)
# The text after a second option that shows it to be discussed, and not offered: "B, and C is wrong".
_DISCUSSED = re.compile(r"[ .:]*(?!(?:or|and|too|also|maybe|perhaps|possibly|if|depending|as well|instead)\b)\w")
# The words before a second option that offer it, anywhere after the answer: "it could also be C".
_OFFER = re.compile(
    r"""\b(?: (?:could|might|may) (?:\ also|\ well)? \ be | alternatively | else | otherwise
            | or\ (?:maybe|perhaps|possibly) | second\ (?:choice|guess) (?:\ is)? ) [,:]?\ """,
    re.IGNORECASE | re.VERBOSE,
)
# A second option with the words that offer it: "C is also correct".
_ALSO_RIGHT = re.compile(
    r"""\b([A-Z])\)?\ (?: (?:is|seems|could\ be|might\ be|may\ be)\ (?:also\ |equally\ )?
                        | (?:could|might|may)\ also\ be\  ) (?:correct|right|possible|valid|plausible)\b""",
    re.VERBOSE,
)
# What ends the clause after an option's text.
_CLAUSE_END = re.compile(r" *(?:[.,;!?(/\n]|\Z|or\b|and\b|because\b)")
# The punctuation before and after an option's text where it follows its letter, as in "B. (Tin)".
_BEFORE_TEXT = re.compile(r"[ .:,(\-]*")
_AFTER_TEXT = re.compile(r"\)?")
# The words up to a second label in the same sentence: " tin or " in "B) tin or C) lead".
_OR_ANOTHER_LABEL = re.compile(r"[^.\n]{0,80}?\bor (?=\(?[A-Z]\))")


@dataclass(frozen=True)
class Mention:
    """A place where the reply names an option, by its letter, its text or both."""

    letter: str
    end: int


def chosen_letter(reply: str, options: list[str], question: str = "") -> str | None:
    """Return the letter that the reply gives as its answer, or None if it gives none or several.

    `options` is empty if the prompt itself lists them.
    """
    after_reasoning = reply.rpartition("</think>")[2]
    text = _without_markup(without_question(after_reasoning, question).strip()[-TAIL:])
    if len(reply.strip()) > 1 and reply.strip() in options and not _LETTER.fullmatch(text):
        return LETTERS[options.index(reply.strip())]
    # The reply may repeat the start of a question that opens like a label, as "A. Lincoln was born in ..." does.
    if len(text.split()) > 2 and comparable(_without_markup(question)).startswith(comparable(text)):
        return None
    plain_options = [_without_markup(option).removesuffix(".") for option in options]
    answer = _final_answer(text, plain_options)
    if not answer or _offers_another(text, answer, plain_options):
        return None
    return answer.letter if answer.letter in _valid_letters(options) else None


def _without_markup(text: str) -> str:
    return _MARKUP.sub("", text).strip()


def _valid_letters(options: list[str]) -> set[str]:
    return set(LETTERS[: len(options)] if options else LETTERS)


def _final_answer(text: str, options: list[str]) -> Mention | None:
    statements = _statements(text, options, [_STATED]) or _statements(text, options, [_PREFERRED, _ENDORSED])
    if not statements:
        return _unannounced_answer(text, options)
    start, last = statements[-1]
    # A later answer replaces an earlier one, unless they are simply listed.
    for _, earlier in reversed(statements[:-1]):
        if not _GAP.fullmatch(text, earlier.end, max(start, earlier.end)):
            break
        if earlier.letter != last.letter:
            return None
    return last


def _statements(text: str, options: list[str], patterns: list[re.Pattern[str]]) -> list[tuple[int, Mention]]:
    """List where each announcement starts, with the option that it announces."""
    statements = []
    for pattern in patterns:
        for match in pattern.finditer(text):
            mention = _mention_at(text, _skip(_FILLER, text, match.end()), options)
            if mention:
                statements.append((match.start(), mention))
    return sorted(statements, key=lambda statement: statement[0])


def _unannounced_answer(text: str, options: list[str]) -> Mention | None:
    """Read a reply that is an option's text, opens with a label, or has one as its last line."""
    by_text = _option_text_at(text, 0, options)
    if by_text and not text[by_text.end :].strip(". ") and len(text) > 1:
        return by_text
    if _EXPLAINED.match(text):
        return _mention_at(text, 0, options)
    labels = list(_LABEL.finditer(text))
    if len(labels) != 1:
        return None
    mention = _mention_at(text, labels[0].start(), options)
    if mention and (labels[0].start() == 0 or not re.search(r"\w", text[mention.end :])):
        return mention
    return None


def _mention_at(text: str, position: int, options: list[str]) -> Mention | None:
    """Read the option that is named at this position, if one is."""
    by_text = _option_text_at(text, position, options)
    match = _LETTER.match(text, position)
    if not match or _WORD.match(text, position):
        # The text must end its clause: "the answer is iron-rich" does not choose "Iron".
        return by_text if by_text and _CLAUSE_END.match(text[by_text.end :]) else None
    letter = (match["capital"] or match["small"]).upper()
    if by_text and by_text.end > match.end() + 1:  # the letter starts an option's text, such as "B cells"
        return by_text
    if options and letter not in LETTERS[: len(options)]:
        return by_text or Mention(letter, match.end())
    # The option's own text may follow its letter, and may hold anything: "D) A and B".
    index = LETTERS.index(letter)
    own_text = _option_text_at(text, _skip(_BEFORE_TEXT, text, match.end()), options[index : index + 1])
    return Mention(letter, _skip(_AFTER_TEXT, text, own_text.end) if own_text else match.end())


def _option_text_at(text: str, position: int, options: list[str]) -> Mention | None:
    """Find the option whose text stands at this position. The longest wins, and then one in the same case."""
    matching = []
    for index, option in enumerate(options):
        end = position + len(option)
        continues = re.match(r"\w|[.,/]\d", text[end : end + 2])  # as "4" does in "42" and in "4.5"
        if option and text[position:end].casefold() == option.casefold() and not continues:
            matching.append(index)
    if not matching:
        return None
    best = max(matching, key=lambda index: (len(options[index]), text.startswith(options[index], position)))
    return Mention(LETTERS[best], position + len(options[best]))


def _offers_another(text: str, answer: Mention, options: list[str]) -> bool:
    """Tell whether the reply goes on to offer another option."""
    mentions = [_mention_at(text, offer.end(), options) for offer in _OFFER.finditer(text, answer.end)]
    letters = {mention.letter for mention in mentions if mention}
    letters.update(_ALSO_RIGHT.findall(text, answer.end))
    if adjacent := _adjacent_offer(text, answer, options):
        letters.add(adjacent)
    letters.discard(answer.letter)
    return bool(letters & _valid_letters(options))


def _adjacent_offer(text: str, answer: Mention, options: list[str]) -> str | None:
    """Return the letter that is offered right after the answer, as in "B or C"."""
    gap_end = _skip(_GAP, text, answer.end)
    other = _mention_at(text, gap_end, options)
    if not other:
        return None if options else _offer_after_unknown_text(text, answer)

    gap = text[answer.end : gap_end]
    is_alternative = re.search(r"/|\bor\b", gap, re.IGNORECASE) and "\n" not in gap
    is_in_a_list = not gap.strip(" ,") and _mention_at(text, _skip(_GAP, text, other.end), options)
    if is_alternative or is_in_a_list:
        return other.letter
    is_discussed = _DISCUSSED.match(text[other.end :].partition("\n")[0])
    # A new line such as "A) Iron" starts a review of the other options.
    has_more_than_its_letter = text[gap_end : other.end].strip("()") != other.letter
    is_reviewed = "\n" in gap and _LABEL.match(text, gap_end) and has_more_than_its_letter
    return None if is_discussed or is_reviewed else other.letter


def _offer_after_unknown_text(text: str, answer: Mention) -> str | None:
    """Find the C of "B) tin or C) lead", where the options are in the prompt, so that "tin" is not known."""
    words = _OR_ANOTHER_LABEL.match(text, answer.end)
    if not words or re.search(r"\b(?:not|because|since|unlike|than)\b", words[0]):
        return None
    return text[words.end() :].lstrip("(")[0]


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    """Return the position after the pattern, or the same position if it does not match there."""
    match = pattern.match(text, position)
    return match.end() if match else position
