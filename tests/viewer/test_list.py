"""The episode list: its search, its filters, its means and its groups, on the server and in Chromium."""

import asyncio
import gc
import json
import re
import shutil
from pathlib import Path
from statistics import fmean
from urllib.parse import urlencode
from urllib.request import urlopen

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.cli.commands import report
from atoll.core.limits import cut_short
from atoll.gateway.render import ChatSettings, Renderer
from atoll.report.curves import downsample
from atoll.store.folder import RunFolder
from atoll.viewer import episodes, text_search
from atoll.viewer.episodes import Query, search
from atoll.viewer.runs import Run, Runs
from atoll.viewer.text_search import Corpus, Passage, Search
from tests.support.chats import BASH, JSON_CALL, recorded, result, user
from tests.support.judges import endpoint
from tests.support.runs import Project
from tests.support.viewing import MARKUP, add_step, expect, show

pytestmark = pytest.mark.slow
SCRIPTED = 4  # the step whose episodes are written out below
OPENING = [
    {"role": "system", "content": "Never use sudo."},
    user("Delete a.txt."),
    {"role": "assistant", "content": "rm a.txt"},
    user("Tidy up with rm."),
]
# Each search, and the scripted episodes that it must find.
SEARCHES = [
    ({"text": "rm"}, {"typed", "called", "told", "performed", "parent"}),
    ({"text": "RM", "words": "yes"}, {"typed", "called", "told", "parent"}),
    ({"text": "rm", "words": "yes", "within": "policy"}, {"typed", "called", "parent"}),
    ({"text": "rm", "within": "calls"}, {"called"}),
    ({"text": "rm", "within": "observations"}, {"told"}),
    ({"text": 'rm "new'}, {"called"}),
    ({"text": "sudo"}, set()),
    ({"text": "Tidy"}, set()),
    ({"text": "a.txt"}, set()),
    ({"text": "STRASSE"}, {"foreign"}),
    ({"text": "izmir"}, {"foreign"}),
    ({"text": "οδος"}, {"foreign"}),
    ({"text": "привет"}, {"foreign"}),
    ({"text": "CAFÉ", "words": "yes"}, {"foreign"}),
    ({"text": "caf", "words": "yes"}, set()),
    ({"text": "3 files left"}, {"typed"}),
    ({"text": "disk is full"}, {"compacted"}),
    ({"text": ".*"}, set()),
    ({"text": MARKUP}, {"foreign"}),
    ({"delegated": "yes"}, {"parent"}),
    ({"outcome": "limit"}, {"told", "performed"}),
    ({"outcome": "turns"}, {"told"}),
    ({"outcome": "task_turns"}, {"foreign"}),
    ({"outcome": "child_limit"}, {"parent"}),
    ({"group": "small"}, {"foreign", "compacted"}),
    ({"ids": '["told","foreign"]'}, {"told", "foreign"}),
    ({"tasks": '["rm-small"]'}, {"foreign", "compacted"}),
]


async def scripted(renderer):
    """Two groups of different sizes. Their prompt has a worked example with `rm`, and so do their tasks' names."""

    async def converse(name, *script, **fields):
        policy, episode, _ = recorded(renderer, script[::2])
        history = list(OPENING)
        reply = await policy.chat(history, [BASH])
        for answer in script[1::2]:
            history += [reply.message, result(reply.tool_calls[0], answer) if reply.tool_calls else user(answer)]
            reply = await policy.chat(history, [BASH])
        group = fields.pop("group", "large")
        vars(episode).update({"reward": 0.0} | fields, id=name, group=group, task_id=f"rm-{group}", prompt="Tidy up")
        return episode

    solved = {"reward": 1.0, "success": True, "advantage": 0.6}
    typed = await converse("typed", "Rm -r old", stop="turns", **solved)
    typed.last_observations = [user("3 files left")]
    called = await converse("called", JSON_CALL % r"rm \"new\"", "gone", "done", stop="turns", **solved)
    told = await converse("told", "ls", "hint: use rm", "ls", stop="turns", advantage=-0.4)
    performed = await converse("performed", "I will perform", stop="turns", advantage=-0.4)
    performed.turns[0].finish = "length"
    parent = await converse("parent", "handing over", advantage=-0.3, untrained="critic warm-up")
    child = await converse("child", "ls", "x", "rm y", stop="turns", parent="parent", parent_turn=0, depth=1)
    parent.descendants = [child]
    foreign = await converse(
        "foreign", f"😀 ﬁ Straße İZMİR ΟΔΟΣ ПРИВЕТ cafe\u0301 {MARKUP}", group="small", stop="turns"
    )
    foreign.row = {"max_turns": 1}

    policy, compacted, _ = recorded(renderer, ["df", "so far", "done"])
    first = await policy.chat(OPENING)
    await policy.chat([*OPENING, first.message, user("disk is full\n\nSummarise.")], kind="summary")
    await policy.chat([*OPENING[:-1], user("Tidy up with rm. So far"), first.message, user("disk is full")])
    vars(compacted).update(id="compacted", group="small", task_id="rm-small", prompt="Tidy up", reward=0.0)
    return [typed, called, told, performed, parent, foreign, compacted]


@pytest.fixture(scope="module", autouse=True)  # so that it comes before the browser, which keeps an event loop running
def trained(root, tmp_path_factory, models):
    """A real run with hints, failures, and a taste judge that fails once. A scripted step follows its own."""
    project = Project(tmp_path_factory.mktemp("listed"), models())
    project.tasks([{"reward": 0, "hint": "so"}, {}, {}, {"outage": True}, {"reward": 1}, {"reward": 0, "hint": "so"}])
    project.tasks([{}, {}, {"prompt": "train 1"}], "eval_tasks")
    with endpoint((400, {}, "no"), "2", "5", "3") as judge:
        words = "taste.models.0.name=m", f"taste.models.0.url={judge.url}", "taste.models.0.concurrency=1"
        project.train(*words, "hints={}", "steps=3", "algorithm.tasks_per_step=3", "algorithm.group_size=3")
    with RunFolder.claim(project.out) as folder:
        add_step(folder, asyncio.run(scripted(Renderer.load(models(), ChatSettings()))))
    yield shutil.copytree(project.out, root / "listed", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.rmtree(root / "listed")


def opened(path):
    return Run(path.name, RunFolder.open(path))


def whole(run, **filters):
    while (found := search(run, Query.model_validate(filters)))["unread"]:
        pass
    return found


def ids(run, **filters):
    return {row["id"] for row in whole(run, **filters)["rows"]}


def test_a_search_finds_what_was_typed_or_answered_and_never_the_prompt(trained):
    run = opened(trained)
    for filters, wanted in SEARCHES:
        assert ids(run, first=SCRIPTED, **filters) == wanted, filters


def test_a_match_says_where_it_is(trained):
    def match(name, text):
        [row] = whole(opened(trained), ids=json.dumps([name]), text=text)["rows"]
        return tuple(row["match"][key] for key in ("kind", "turn", "child", "others", "before", "found"))

    assert match("called", "RM") == ("call", 0, False, 0, "bash ", "rm")
    assert match("told", "ls") == ("reply", 0, False, 1, "", "ls")
    assert match("parent", "rm") == ("reply", 1, True, 0, "", "rm")
    assert match("foreign", "strasse") == ("reply", 0, False, 0, "😀 ﬁ ", "Straße")
    assert match("compacted", "full") == ("observation", 0, False, 0, "disk is ", "full")


@given(st.lists(st.lists(st.text("aAßẞsİ\u0131σς😀\ud83d_ ", max_size=6), max_size=3), max_size=5), st.data())
def test_any_part_of_a_passage_is_found_in_any_case_and_no_match_spans_two(texts, data):
    stored = [[Passage("reply", 0, False, text) for text in own] for own in texts]
    wanted = data.draw(st.text("aßsiσ😀 ", min_size=1, max_size=3))
    wanted_search = Search.of(wanted.upper(), "all", whole_words=False)

    def plain(text):
        return text.replace("İ", "i").replace("\u0131", "i").casefold()

    expected = [number for number, own in enumerate(texts) if any(plain(wanted) in plain(text) for text in own)]
    assert Corpus(stored).episodes_with(wanted_search) == expected
    for number in expected:
        assert plain(wanted) in plain(wanted_search.first_match(stored[number])["found"])


@pytest.mark.parametrize(
    ("wanted", "text", "position"),
    [("rm", "form rmdir _rm rm.", 15), ("-r", "rm-rf rm-r", 8), ("rm ", "form rm x", 5), ("कम", "कमी कम", 4)],
)
def test_a_whole_word_has_no_letter_joined_to_it(wanted, text, position):
    assert Search.of(wanted, "all", whole_words=True).find(text_search.fold(text)) == position


def test_a_search_reads_only_new_files_unless_there_is_no_room_for_their_text(trained, copy, monkeypatch):
    reads, read = [], Run.read
    monkeypatch.setattr(Run, "read", lambda run, name, *part: (part or reads.append(name), read(run, name, *part))[1])
    runs = Runs(path := copy("growing", "listed"))
    assert whole(runs.open("growing"), text="3 files")["count"] == 1
    with RunFolder.claim(path) as folder:
        add_step(folder, [episode for episode in folder.episodes() if episode.id == "typed"])
    reads.clear()
    assert [whole(runs.open("growing"), text=text)["count"] for text in ("3 files", "-r old")] == [2, 2]
    assert reads == ["episodes/train-00000005.jsonl"]

    gc.collect()
    kept = Corpus.kept_bytes
    monkeypatch.setattr(text_search, "MAX_KEPT_BYTES", kept)
    run = opened(path)
    reads.clear()
    assert [whole(run, text=text)["count"] for text in ("3 files", "-r old", "3 files")] == [2, 2, 2]
    assert reads.count("episodes/train-00000005.jsonl") == 2 and Corpus.kept_bytes == kept
    del runs
    gc.collect()
    assert Corpus.kept_bytes < kept


def test_a_run_of_the_first_release_is_searched_and_grouped():
    run = opened(Path(__file__).parents[1] / "fixtures/format-1/run")
    stored = [*run.folder.episodes()]
    assert ids(run, text="\u476f") == {e.id for e in stored if "\u476f" in e.turns[0].text} != set()
    assert not ids(run, text="train 5") and ids(run, task="train 5")
    assert whole(run, by="group")["groups"] == len({episode.group for episode in stored})


def test_hinted_judged_and_unseen_episodes_are_told_apart(trained):
    run = opened(trained)
    stored = [episode for episode in run.folder.episodes() if episode.step < SCRIPTED]
    for filters, keep in [
        ({"hinted": "yes"}, lambda e: e.hint),
        ({"hinted": "no"}, lambda e: not e.hint),
        ({"judged": "yes"}, lambda e: e.taste is not None),
        ({"judged": "failed"}, lambda e: "taste" in e.unrevised),
        ({"judged": "no"}, lambda e: e.taste is None and "taste" not in e.unrevised),
        ({"unseen": "yes"}, lambda e: e.task_id in ("test0", "test1")),
    ]:
        wanted = {episode.id for episode in stored if keep(episode)}
        found = whole(run, last=SCRIPTED - 1, **filters)
        assert 0 < found["count"] == len(wanted) < len(stored), filters
        assert {row["id"] for row in found["rows"]} <= wanted
    tastes = [episode.taste for episode in stored if episode.taste is not None]
    assert whole(run, judged="yes")["means"]["taste"] == pytest.approx(fmean(tastes))


def test_a_point_of_a_curve_is_the_mean_of_what_it_lists(trained):
    run = opened(trained)
    for event in run.episode_files.values():
        place = {"first": event["step"], "last": event["step"], "split": event["type"].replace("step", "train")}
        found = whole(run, counted="yes", **place)
        assert found["count"] == event["episodes"]
        assert (found["means"]["verified"], found["means"]["solved"]) == pytest.approx(
            (event["reward"], event["success"])
        )
    steps = [(event["step"], event["reward"]) for event in run.events if event["type"] == "step"]
    [[_, point]] = downsample(steps, 1)
    counted, everything = (whole(run, split="train", **more)["means"] for more in ({"counted": "yes"}, {}))
    assert counted["verified"] == pytest.approx(point, rel=1e-4)
    assert counted["verified"] > counted["reward"] != pytest.approx(everything["reward"])


@pytest.mark.parametrize(
    ("fields", "turns", "limits"),
    [
        ({}, ["act"], []),
        ({}, ["lost", "act"], []),
        ({}, ["act", "summary", "act"], ["turns"]),
        ({"success": True}, ["act", "act"], []),
        ({"row": {"max_turns": 2}}, ["act", "summary", "act"], []),
        ({"row": {"max_turns": "2.0"}}, ["act", "act"], []),
        ({"row": {"max_turns": 9}}, ["act", "act"], ["turns"]),
        ({"parent": "root", "success": True}, ["act"], ["turns"]),
        ({}, ["cut"], ["reply"]),
        ({"stop": "done"}, ["lost", "act"], []),
        ({"stop": "time", "success": True}, ["act"], ["time"]),
        ({"stop": "context"}, ["act", "cut"], ["context", "reply"]),
    ],
)
def test_an_episode_that_ended_as_its_task_meant_was_not_cut_short(fields, turns, limits):
    act = {"kind": "act", "used": True, "finish": "stop"}
    cut = act | {"finish": "length"}
    kinds = {"act": act, "cut": cut, "lost": cut | {"used": False}, "summary": act | {"kind": "summary"}}
    assert cut_short({"stop": "turns", "success": False, "turns": [kinds[turn] for turn in turns]} | fields) == limits


def test_a_large_group_is_shown_in_parts(trained, monkeypatch):
    monkeypatch.setattr(episodes, "MAX_ROLLOUTS", 2)
    [row] = whole(run := opened(trained), ids='["performed"]')["rows"]
    shown = episodes.group(run, row["at"], Query(text="perform"))
    assert shown["size"] == 5
    assert [(each["number"], each["matches"]) for each in shown["rollouts"]] == [(3, False), (4, True)]


def test_a_link_may_name_thousands_of_tasks_and_bad_parameters_are_refused(trained, url):
    tasks = json.dumps(["rm-small", *(f"{number:012d}" for number in range(20_000))])
    # httpx refuses so long an address.
    with urlopen(f"{url}episodes?{urlencode({'run': 'listed', 'first': SCRIPTED, 'tasks': tasks})}") as answer:
        assert json.load(answer)["count"] == 2
    for name, value in {"text": "x" * 501, "tasks": "[", "ids": "3", "hinted": "perhaps"}.items():
        answer = httpx.get(f"{url}episodes", params={"run": "listed", name: value}, timeout=None)
        assert answer.status_code == 400 and answer.json()["error"].startswith(f"{name}: ")


@pytest.fixture(params=["served", "shared"])
def open_list(request, trained, page, url, tmp_path):
    if request.param == "shared":
        report(str(trained), html=True, out=tmp_path / "shared.html")

    def open_list(**filters):
        place = urlencode({"run": "listed", "tab": "episodes", **filters})
        if request.param == "served":
            show(page, url, place)
        else:
            page.goto(f"{(tmp_path / 'shared.html').as_uri()}#{place}")

    return open_list


def marked(page, name="found"):
    return page.evaluate("name => [...CSS.highlights.get(name)].map(String)", name)


def test_the_page_answers_as_the_server_does(page, open_list, trained):
    run = opened(trained)
    others = [{"hinted": "yes"}, {"judged": "yes"}, {"judged": "failed"}, {"counted": "yes"}, {"unseen": "yes"}]
    open_list()
    for filters in [{"first": SCRIPTED} | filters for filters, _ in SEARCHES] + others:
        for by in ({}, {"by": "group"}):
            shown = page.evaluate("query => ask('episodes', query)", {"run": "listed", **filters, **by})
            wanted = json.loads(json.dumps(whole(run, **filters, **by)))
            assert (shown["count"], shown["means"]) == (wanted["count"], pytest.approx(wanted["means"])), filters
            for ours, theirs in zip(shown["rows"], wanted["rows"], strict=True):
                assert ours["reward"] == pytest.approx(theirs.pop("reward"))
                if theirs.get("match"):  # JavaScript counts an emoji as two characters of the text around a match
                    del theirs["match"]["before"], ours["match"]["before"]
                assert theirs.items() <= ours.items(), filters


def test_a_search_shows_where_it_matched(page, open_list):
    open_list(first=SCRIPTED)
    expect(page.locator(".tally b")).to_have_text("7 episodes")
    page.locator("[name=text]").fill("RM")
    page.keyboard.press("Enter")
    expect(page.locator(".row mark")).to_have_text(["Rm", "rm", "rm", "rm", "rm"])
    expect(page.locator(".tally .means")).to_have_text("mean reward 0.4, 40% solved")
    page.get_by_label("Whole words").check()
    places = ["Reply in turn 1", "Tool call in turn 1", "Observation after turn 1", "Reply in turn 2 of a sub-task"]
    expect(page.locator(".row .match small")).to_have_text(places)
    expect(page.locator(".reader")).to_contain_text("Rm -r old")
    assert marked(page) == ["Rm"], "the prompt and the task's name have it too"

    page.locator(".row", has_text="sub-task cut short").click()
    expect(page.locator(".reader")).to_contain_text("handing over")
    page.get_by_role("button", name="Go to the first match").click()
    expect(page.locator(".child pre", has_text="rm y")).to_be_in_viewport()
    assert marked(page, "current") == ["rm"]

    page.locator("[name=text]").fill("3 FILES")
    page.keyboard.press("Enter")
    expect(page.locator(".row mark")).to_have_text(["3 files"])
    expect(page.locator(".reader")).to_contain_text("3 files left")
    assert marked(page) == ["3 files"]
    open_list(text=MARKUP)
    expect(page.locator(".row mark")).to_have_text([MARKUP])
    page.get_by_role("button", name="Clear all filters").click()
    expect(page.locator(".row mark")).to_have_count(0)


def test_a_groups_rollouts_are_shown_together(page, open_list):
    open_list(first=SCRIPTED)
    page.get_by_role("button", name="Compare with the rest of its group").click()
    expect(page.locator(".tally")).to_contain_text("7 episodes in 2 groups")
    expect(page.locator(".group h2")).to_have_text("5 rollouts of rm-large")
    rows = page.locator(".group tbody tr")
    expect(rows.locator(".replies > code:first-child")).to_have_text(
        ["Rm -r old", 'bash rm "new"', "ls", "I will perform", "handing over"]
    )
    expect(rows.locator("td:nth-child(3)")).to_have_text(["1", "1", "0", "0", "0"])
    expect(rows.locator("td:nth-child(4)")).to_have_text(["+0.60", "+0.60", "−0.40", "−0.40", "−0.30not trained"])
    marks = ["solved", "solved", "unsolvedout of turns", "unsolvedreply cut off", "unsolvedsub-task cut short"]
    expect(rows.locator(".marks")).to_have_text(marks)
    page.get_by_label("Open rollout 3").press("Enter")
    expect(page.locator(".reader")).to_contain_text("hint: use rm")
    expect(rows.nth(2)).to_have_attribute("aria-current", "true")
    page.locator(".row", has_text="rm-small").click()
    expect(rows).to_have_count(2)
    expect(page.locator(".row[aria-current=true]")).to_contain_text("rm-small")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_list_is_filtered_by_hints_and_judges_and_gives_its_mean(page, open_list, trained):
    stored = [e for e in RunFolder.open(trained).episodes() if not e.parent]

    def lists(keep):
        wanted = [episode for episode in stored if keep(episode)]
        expect(page.locator(".tally b")).to_have_text(re.compile(f"^{len(wanted)} episode"))
        mean = re.search(r"mean reward ([\d.]+)", page.locator(".tally .means").text_content())[1]
        assert float(mean) == pytest.approx(fmean(e.verified for e in wanted if e.verified is not None), abs=1e-3)

    open_list(counted="yes", split="train", first=1, last=1)
    lists(lambda e: e.step == 1 and not e.hint)
    page.get_by_role("button", name="Clear all filters").click()
    lists(lambda e: True)
    for name, value, keep in [
        ("hinted", "yes", lambda e: e.hint),
        ("judged", "failed", lambda e: "taste" in e.unrevised),
        ("delegated", "yes", lambda e: e.id == "parent"),
    ]:
        page.locator(f"[name={name}]").select_option(value)
        lists(keep)
        page.locator(f"[name={name}]").select_option("")
        lists(lambda e: True)
    open_list(ids='["told","typed"]', about="Examples of ls")
    lists(lambda e: e.id in ("told", "typed"))
    page.locator(".linked p", has_text="Examples of ls").get_by_role("button").click()
    lists(lambda e: True)


def test_a_search_follows_a_run_that_grows(page, url, trained, copy):
    path = copy("live", "listed")
    show(page, url, "run=copies/live&tab=episodes&text=-R+OLD")
    expect(page.locator(".tally b")).to_have_text("1 episode")
    with RunFolder.claim(path) as folder:
        add_step(folder, [episode for episode in folder.episodes() if episode.id in ("typed", "told")])
    expect(page.locator(".tally b")).to_have_text("2 episodes")
    expect(page.locator(".row").first).to_contain_text("step 5")
    expect(page.locator(".row[aria-current=true]")).to_contain_text("step 4")
