"""Both arms of the `rao` benchmark can solve every task within the context, and neither can just read on."""

import re

import pytest

from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.plan import Plan
from atoll.recipes import survey
from benchmarks.rao import FLAT
from tests.support.trees import playing


def expert(prompt, recursive):
    """Knows only what is in its prompt, after the worked example."""
    task, seen = re.findall(r"(?s).*user\n((?:Find the doors|check the)[^\n<]*)(.*)", prompt)[0]
    places, colours = re.findall(r"the (\w+)", task.removeprefix("Find the doors")), survey.COLOURS.split()
    known = [word for word in re.findall(r"\w+", seen) if word in colours]
    if survey.SUMMARY in seen or len(known) == len(places):
        sentences = survey.SUMMARY in seen or len(places) == 1
        return " ".join(f"The door is {colour}." for colour in known) if sentences else ", ".join(known)
    if recursive and len(places) > 1:
        return "\n".join(f"delegate: check the {place}" for place in places)
    return f"look {places[len(known)]}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "solves"), [([], True), (FLAT, True), ([FLAT[0], FLAT[2]], False)], ids=["recursive", "flat", "reads on"]
)
async def test_what_fits_the_context(words, solves):
    plan = Plan.make(load("rao", parse_overrides(words)), ("train",))
    async with playing(plan) as play:
        for index in range(8):
            root, _ = await play(lambda prompt: expert(prompt, recursive=not words), index)
            assert (root.success, root.stop) == (solves, "done" if solves else "context")
            assert [child.reward for child in root.descendants] == ([] if words else [1] * (2 + index % 2))
    assert not set(survey.TRAINED.split()) & set(survey.UNSEEN.split())
