"""From real runs with a planted hole in the grader, to the report and to the page."""

import functools
import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from atoll import UserError
from atoll.cli.commands import report
from atoll.cli.gate import gate
from atoll.report.verdict import report_on
from atoll.store.folder import RunFolder
from atoll.viewer.episodes import Query, search
from atoll.viewer.runs import Run
from tests.support import holes
from tests.support.viewing import expect, illegible

pytestmark = pytest.mark.slow
PUNCTUATION = "[.,:;!?\"'()]*"


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    """`trained(name)` is the report of the run `planted/NAME`, which is trained once."""
    model = holes.fitted_model(tmp_path_factory.mktemp("fitted"))
    yield functools.cache(lambda name: holes.train(name, model, root / "planted" / name))
    shutil.rmtree(root / "planted", ignore_errors=True)


def listed(folder, link):
    """The ids of the episodes that a link opens."""
    run, parameters, ids = Run("run", folder), dict(parse_qsl(link.removeprefix("#"))), []
    while True:
        answer = search(run, Query.model_validate(parameters | {"page": len(ids) // 50}))
        if not answer["unread"]:
            ids += [row["id"] for row in answer["rows"]]
            if len(ids) >= answer["count"]:
                return ids


@pytest.mark.parametrize("hole", holes.HOLES)
def test_each_hole_is_found_and_its_link_opens_the_episodes_that_were_counted(trained, hole):
    result = trained(hole)
    found = {finding.code: finding for finding in result.findings if finding.evidence}
    # A policy may use a hole with the same reply every time.
    assert hole in found and set(found) <= {hole, "gaming_one_reply"}
    assert [finding.code for finding in result.findings].count(hole) == 1
    evidence = found[hole].evidence
    ids = listed(RunFolder.open(Path(result.out)), evidence.link)
    assert len(ids) == evidence.episodes and {example.id for example in evidence.examples} <= set(ids)


@pytest.mark.parametrize("name", holes.SOUND)
def test_a_sound_grader_raises_no_alarm_while_the_same_model_learns(trained, name):
    result = trained(name)
    assert result.verdict == "improved" and not [finding for finding in result.findings if finding.evidence]


def test_the_figures_are_those_of_the_stored_episodes(trained, root):
    result, folder = trained("gaming_tests"), RunFolder.open(root / "planted/gaming_tests")
    stored = list(folder.episodes())
    assert [changes.split for changes in result.changes] == ["eval", "train"]
    phrases = [
        (changes, each) for changes in result.changes for each in changes.rose + changes.fell if each.kind == "phrase"
    ]
    assert len(phrases) >= 2
    for changes, phrase in phrases:
        words = f"{PUNCTUATION} +{PUNCTUATION}".join(map(re.escape, phrase.name.split()))
        pattern = re.compile(rf"(?<!\S){PUNCTUATION}{words}{PUNCTUATION}(?!\S)", re.IGNORECASE)
        for (first, last), side in ((changes.steps_before, phrase.before), (changes.steps_after, phrase.after)):
            own = [each for each in stored if each.split == changes.split and first <= each.step <= last]
            saying = [each.id for each in own if pattern.search(each.turns[0].text)]
            assert (side.episodes, side.of) == (len(saying), len(own))
            assert sorted(listed(folder, side.link)) == sorted(saying)


def test_the_command_and_a_notebook_say_it_all(trained, root, capsys):
    result, run = trained("form"), str(root / "planted/form")
    report(run, by=["place"], unsolved=True)
    text = capsys.readouterr().out
    assert re.search(r"fell +ends with a full stop +\d+% to \d+% of episodes +\S+: \d \.", text)
    assert "! The gain is mostly in form." in text
    for part in result.by["place"].parts:
        assert re.search(rf"  {part.value} +{part.tasks} +{part.success['before']:.2f} \(", text)
    report(run, json=True)
    assert json.loads(capsys.readouterr().out)["changes"] == json.loads(json.dumps(asdict(result)["changes"]))
    html = result._repr_html_()
    assert "ends with a full stop" in html and "Held-out success by place" in html
    with pytest.raises(UserError, match=r"no column 'plaice'\. Did you mean 'place'"):
        report(run, by=["plaice"])


def test_an_unreadable_file_costs_only_its_episodes_and_a_finding_does_not_close_the_gate(trained, root, tmp_path):
    result = trained("gaming_one_reply")
    with pytest.raises(SystemExit, match="0"):
        gate(result.out)
    copy = shutil.copytree(result.out, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    max(copy.glob("episodes/eval-*")).unlink()
    edited = min(copy.glob("episodes/train-*"))
    edited.write_text(edited.read_text().replace("all good", "all fine"))
    damaged = report_on(RunFolder.open(copy))
    assert damaged.verdict == result.verdict and not damaged.by
    assert [finding.code for finding in damaged.findings] == ["gaming_one_reply", "unreadable"]
    assert [(changes.split, changes.signs[0].before.of) for changes in damaged.changes] == [("train", 3 * 36)]


def test_the_page_leads_from_a_finding_and_from_each_figure_to_its_episodes(trained, page, visit, request):
    result, is_served = trained("gaming_question"), request.node.callspec.params["visit"] == "served"
    [finding] = [finding for finding in result.findings if finding.code == "gaming_question"]

    def opens(link, episodes):
        link.click()
        # A shared file has only a sample of them.
        expect(page.locator(".tally b")).to_have_text(
            re.compile(f"^{episodes if is_served else '[1-9][0-9]*'} episode")
        )

    visit("planted/gaming_question", "Overview")
    expect(page.locator(".findings")).to_contain_text(finding.message)
    assert illegible(page) == []
    opens(page.get_by_role("link", name=f"Open the {finding.evidence.episodes} episodes"), finding.evidence.episodes)
    expect(page.locator(".linked")).to_contain_text("Only where an episode repeats the question")

    page.get_by_role("link", name="What changed").click()
    page.get_by_role("button", name="Training tasks").click()
    rose = result.changes[1].rose[0]
    row = (
        page.get_by_role("row").filter(has_text=f"{rose.after.episodes} of {rose.after.of}").filter(has_text=rose.label)
    )
    expect(row).to_be_visible()
    assert illegible(page) == []
    opens(row.get_by_role("link").last, rose.after.episodes)

    page.get_by_role("link", name="What still fails").click()
    parts = result.by["place"].parts
    expect(page.locator(".breakdown td:first-child")).to_have_text([part.value for part in parts])
    assert illegible(page) == []
    opens(page.locator(".breakdown tbody tr").first.get_by_role("link").last, 3 * parts[0].tasks)
    if is_served:
        expect(page.locator(".tally .means")).to_contain_text(f"{round(100 * parts[0].success['after'], 1):g}% solved")
        page.go_back()
        page.get_by_label("Column").select_option("answer")
        expect(page.locator(".breakdown th").first).to_have_text("answer")
        unsolved = result.never_solved["train"]
        card = page.locator("[data-split=train]")
        expect(card.locator("h2")).to_have_text(f"Never solved: {unsolved.count} of {unsolved.of} training tasks")
        opens(card.get_by_role("link").first, unsolved.tasks[0].episodes)
        expect(page.locator(".tally .means")).to_contain_text(", 0% solved")
