"""Find the fenced code blocks in a model's reply. Small models write them loosely, so this is laxer than Markdown."""

import re
from collections.abc import Iterator
from typing import NamedTuple

SHELL_LABELS = {"", "sh", "bash", "shell", "console"}
# A fence opens at the start of a line or after a sentence, and may close on the same line.
_OPENING = re.compile(r"(?:^|(?<=[:.!]))(?P<indent>[ \t]*)(?P<ticks>`{3,})(?P<rest>.*)")


class CodeBlock(NamedTuple):
    label: str  # the language after the opening backticks, or empty
    code: str


def fences(reply: str) -> list[CodeBlock]:
    """Return the fenced blocks of a reply. The end of the reply closes one that is still open."""
    blocks = []
    lines = iter(reply.replace("\r\n", "\n").split("\n"))
    for line in lines:
        opening = _OPENING.search(line)
        if not opening:
            continue
        indent, ticks, rest = opening.group("indent", "ticks", "rest")
        words = rest.lower().split()
        is_cut_off = len(words) > 1 and reply.rstrip().endswith(line.rstrip())
        if ticks in rest or is_cut_off:
            blocks.append(_one_line_block(rest.partition(ticks)[0].strip()))
        else:
            label = words[0] if words else ""
            starts_the_line = opening.start() == 0
            blocks.append(CodeBlock(label, _read_code(lines, ticks, indent if starts_the_line else "")))
    return blocks


def _one_line_block(text: str) -> CodeBlock:
    """The first word is a label in `bash ls`, but part of the command in `bash run.sh`."""
    first_word, _, rest = text.partition(" ")
    if first_word in SHELL_LABELS and not rest.endswith(".sh"):
        return CodeBlock(first_word, rest)
    return CodeBlock("", text)


def _read_code(lines: Iterator[str], ticks: str, indent: str) -> str:
    """Consume lines up to and including the closing fence, and return them without it or the indent."""
    body = []
    for line in lines:
        if line.rstrip().endswith(ticks):
            body.append(line.rstrip().removesuffix(ticks).removeprefix(indent))
            break
        body.append(line.removeprefix(indent))
    if body and not body[-1].strip("` "):  # This is the rest of a closing fence that was cut off, or too long.
        body[-1] = body[-1].replace("`", "")
    return "\n".join(body).strip("\n")
