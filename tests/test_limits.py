"""Input past a limit is refused, and input far past it too: a parser that is not linear would never end here."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.environment import Observation
from atoll.core.errors import RunError, UserError
from atoll.core.nesting import is_deeper_than
from atoll.core.records import Episode
from atoll.gateway.observed import MAX_CHARACTERS, ObservedSession
from atoll.gateway.parse import split_calls
from atoll.islands import wire
from atoll.store import events as event_log
from tests.support.chats import BASH

DOCS = Path(__file__).parents[1] / "docs"


def nested(levels):
    return "[" * levels + "]" * levels


def test_levels_are_counted_exactly_and_a_cycle_ends():
    assert (
        is_deeper_than(json.loads(nested(4)), 3)
        and not is_deeper_than(json.loads(nested(3)), 3)
        and not is_deeper_than("[[", 0)
    )
    cycle = []
    cycle += [cycle, cycle]
    assert is_deeper_than(cycle, 100)


@pytest.mark.parametrize(
    "text",
    [
        f"a = {nested(32)}",
        f"a = {nested(400_000)}",
        "a." * 32 + "a = 1",
        "a." * 400_000 + "a = 1",
        "[" + '"a" . ' * 100_000 + "a]",
        "a = {" + "a." * 400_000 + "a = 1}",
    ],
    ids=len,
)
def test_a_deep_recipe(tmp_path, text):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(UserError, match="the limit is 32 levels"):
        load(tmp_path / "r.toml")


@pytest.mark.parametrize("word", ["chat.options" + ".a" * 5000 + "=1", f"chat.options.a={nested(300)}"], ids=len)
def test_a_deep_override(word):
    with pytest.raises(UserError, match="the limit is 32 levels"):
        load("quickstart", parse_overrides([word]))


def test_the_event_log_neither_takes_nor_reads_a_line_past_its_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "MAX_LINE", 10_000)
    written = event_log.EventLog(tmp_path / "events.jsonl")
    for note in (json.loads(nested(100)), "a" * 10_000):
        with pytest.raises(RunError, match="too much for the event log"):
            written.append("start", note=note)
    written.append("start", note=json.loads(nested(99)))
    line = written.path.read_bytes()
    for data in (b"a" * 10_001, line.replace(b"[]", b"[[]]"), line.replace(b"[]", nested(4000).encode())):
        with pytest.raises(UserError, match=r"line 1.*damaged"):
            event_log.EventLog(written.path, data)


@pytest.mark.parametrize("line", ["[]", '{"a": "\\ud800"}', f'{{"a": {nested(64)}}}', nested(400_000)], ids=len)
def test_a_sync_message(line):
    with pytest.raises(wire.Refused, match="cannot be read"):
        wire.unpack(line.encode())


def test_a_call_with_a_megabyte_of_spaces():
    text = '<tool_call>{"name": "bash", "arguments": {"a": ' + " " * 2**20 + "x</tool_call>"
    assert split_calls(text, [BASH])[1][0].error


async def test_a_long_observation_keeps_its_ends():
    async def act(_):
        return Observation("start" + "." * MAX_CHARACTERS + "end", reward=1)

    seen = await ObservedSession(SimpleNamespace(act=act), Episode("e", "t", "g")).act("")
    assert len(seen.text) == MAX_CHARACTERS + 5 and seen.reward == 1
    assert seen.text.startswith("start") and seen.text.endswith("end")


def test_every_link_of_the_page_of_limits_leads_to_a_heading():
    for page, anchor in re.findall(r"\]\((\S+\.md)(?:#([\w-]+))?\)", (DOCS / "limits.md").read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (DOCS / page).read_text())
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)]
