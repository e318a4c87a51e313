"""What an agent sees of a terminal's bytes, and what its keys send."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.sandbox.terminal.bash import Bash, Phase
from atoll.sandbox.terminal.device import COLUMNS, ROWS
from atoll.sandbox.terminal.keys import key_codes, line_codes
from atoll.sandbox.terminal.output import Output
from atoll.sandbox.terminal.screen import Display

FULL = "\x1b[?1049h"


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("a\tb \r\n\r\nc\r\r\n", "a\tb \n\nc"),
        ("\x1b[1;31mred\x1b(B\x1b[m\x07 \x1b]0;title\x07\x1b]8;;url\x1b\\link\x1b[>4;2m", "red link"),
        ("10% done\r100%", "100%done"),
        ("10% done\r\x1b[K100%", "100%"),
        ("ab\b\bc", "cb"),
        ("a 1\r\nb 1\r\n\x1b[2Aa 2\r\n\x1b[2Kb 2\r\n", "a 2\nb 2"),
        ("abc\x1b[2D\x1b[P\x1b[@x", "axc"),
        ("before\r\n\x1b[H\x1b[2Jfirst\r\nframe\x1b[H\x1b[Jsecond", "before\nsecond"),
        (f"before\r\n{FULL}hidden\x1b[?1049lafter", "before\nafter"),
        (f"{FULL}\x1b[2;3Hb\x1b[Ha\tc", "a       c\n  b"),
        (f"{FULL}{'x' * (COLUMNS + 1)}", f"{'x' * COLUMNS}\nx"),
        (f"{FULL}a\r\nb\r\nc\x1b[2H\x1b[L\x1b[H\x1b[M", "\nb\nc"),
        (f"{FULL}a\r\nb\r\nc\x1b[1;2r\x1b[2H\nx", "b\nx\nc"),
        (f"{FULL}a\x1b[H\x1bMb", "b\na"),
    ],
)
def test_what_is_seen(written, seen):
    assert Display().show(written).rstrip() == seen


def test_a_screen_is_shown_whole_each_time():
    display = Display()
    display.show(f"{FULL}one\r\ntwo")
    assert display.show("\x1b[H1").rstrip() == "1ne\ntwo"


NUMBERS = st.lists(st.sampled_from(["", "0", "1", "2", "39", "200", "9" * 30]), max_size=2).map(";".join)
SEQUENCES = st.builds("\x1b[{}{}".format, NUMBERS, st.sampled_from("ABCDEFGHJKLMPSTX@dfr"))
PIECES = st.lists(SEQUENCES | st.sampled_from(["text", "\t", "\r", "\n", "\b", "\x1bM", "\x1b7", "\x1b8", "\x1b"]))


@given(PIECES.map("".join))
def test_any_output_gives_plain_text_and_a_screen_keeps_its_size(written):
    assert not {"\x1b", "\r", "\b"} & {*Display().show(written)}
    lines = Display().show(FULL + written).split("\n")
    assert len(lines) == ROWS and max(map(len, lines)) <= COLUMNS


def test_a_character_or_a_sequence_may_span_two_reports():
    output, seen = Output(100), ""
    for byte in "é\x1b[31m€".encode():
        output.add(bytes([byte]))
        seen += output.take(ended=False).output
    assert seen == "é€"


async def test_a_mark_may_come_a_byte_at_a_time():
    left = list(b"a\x1b]7770;R;12\x07b")

    class Slow:
        async def read(self):
            return bytes([left.pop(0)]) if left else b""

    bash = Bash(Slow(), Output(100))
    while bash.phase is not Phase.EXITED:
        await asyncio.sleep(0)
    assert (bash.pid, bash.output.take(ended=True).output) == (12, "ab")


def test_keys():
    assert key_codes("Escape :wq ENTER ctrl-\\ ^d alt-f up", application_mode=False) == "\x1b:wq\r\x1c\x04\x1bf\x1b[A"
    assert key_codes("up", application_mode=True) == "\x1bOA"
    assert line_codes("a\n\tb\n", pasting=False) == "a\r\tb\r"
    assert line_codes("a\n\tb", pasting=True) == "\x1b[200~a\r\tb\x1b[201~\r"
