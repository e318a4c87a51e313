"""The overview's figures, a run's state and its recipe."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from atoll.report import curves as report_curves
from atoll.report.verdict import report_on
from atoll.store.events import EventLog
from atoll.store.files import LOCK, is_locked
from atoll.store.folder import RunFolder
from atoll.viewer import curves
from atoll.viewer.episodes import Query, search
from atoll.viewer.overview import overview
from atoll.viewer.runs import Run, Runs
from atoll.viewer.times import where_the_time_went
from tests.support.viewing import add_step, expect, illegible, settled, show

pytestmark = pytest.mark.slow


def listed(run, **filters):
    while (found := search(run, Query(**filters)))["unread"]:
        pass
    return found


def write_again(path, change=lambda event: None):
    """Write the event log anew, under the secret that is now set."""
    events = EventLog(path / "events.jsonl", use_secret=False).events
    (path / "events.jsonl").unlink()
    log = EventLog(path / "events.jsonl")
    for event in events:
        change(event)
        log.append(event["type"], **{k: v for k, v in event.items() if k not in ("type", "prev", "seal", "keyed")})


def entry(path):
    runs = Runs(path)
    return next(run for run in runs.listing() if run["name"] == path.name)


def add_hinted_and_tasted_steps(path, count):
    """The steps differ in size. Each has a hinted and an aborted episode, and rewards lowered by taste."""
    with RunFolder.claim(path) as folder:
        base = next(episode for episode in folder.episodes() if episode.split == "train" and episode.status == "ok")
        for step in range(count):
            scores = [(step * 3 + number) % 5 / 4 for number in range(1 + step % 3)]
            plain = [replace(base, reward=x / 2, verifier_reward=x, taste=0.5, success=x > 0.6) for x in scores]
            hinted = replace(base, hint="look", reward=1.0, success=True)
            add_step(folder, [*plain, hinted, replace(base, status="aborted", reward=None, success=False)])


@pytest.mark.parametrize("most_points", [300, 4])
def test_each_point_is_the_mean_of_the_episodes_that_it_opens(copy, monkeypatch, most_points):
    monkeypatch.setattr(curves, "chunks", lambda rows: report_curves.chunks(rows, most_points))
    add_hinted_and_tasted_steps(path := copy("sea"), 7)
    add_hinted_and_tasted_steps(copy("sea/islands/1"), 4)
    runs = Runs(path)
    for name in ("sea", "sea/islands/0", "sea/islands/1"):
        shown = overview(run := runs.open(name))
        for title, mean in {"Training reward": "verified", "Held-out success": "solved"}.items():
            chart = shown["curves"][title]
            assert len(chart["lines"][""]) <= most_points
            for env, points in chart["lines"].items():
                for point in points:
                    found = listed(run, **chart["episodes"], first=point["first"], last=point["last"], env=env or None)
                    assert found["means"][mean] == pytest.approx(point["value"], abs=1e-4), (name, title, env, point)
        if name == "sea/islands/1":
            counted = listed(run, **shown["curves"]["Entropy"]["episodes"])["count"]
            assert counted == sum(event["episodes"] for event in run.events if event["type"] == "step")
        for end in shown["reward"]:
            found = listed(run, **end["episodes"], first=end["first"], last=end["last"])
            assert found["means"]["verified"] == pytest.approx(end["value"], abs=1e-4)
        if not run.islands:
            ends = [run.report.train_reward_first, run.report.train_reward_last]
            assert [end["value"] for end in shown["reward"]] == pytest.approx(ends, abs=1e-4)
    name = json.dumps([next(RunFolder.open(path).episodes()).id])
    assert listed(runs.open("sea"), ids=name)["count"] == listed(runs.open("sea/islands/0"), ids=name)["count"] > 0
    assert listed(runs.open("sea"))["count"] == len([*RunFolder.open(path).episodes()])


@pytest.mark.parametrize("trained_on", [[False] * 6, [False, False, True, True, True, True]])
def test_the_verdicts_figures_are_the_means_of_the_episodes_that_they_open(copy, trained_on):
    def mark_copies(event):
        if event["type"] == "eval":
            event |= {"copy_of": [0, 0, 2, 3, 4, 5], "trained_on": trained_on}

    write_again(path := copy("copies"), mark_copies)
    shown = overview(run := Run("copies", RunFolder.open(path)))
    for env, figures in {None: shown["report"], **shown["report"]["envs"]}.items():
        for side, file in shown["evaluations"].items():
            assert listed(run, file=file, unseen="yes", env=env)["means"]["solved"] == pytest.approx(figures[side])


def test_an_environments_point_and_row_open_that_environments_episodes(page, url, root):
    stored = [e for e in RunFolder.open(root / "real").episodes() if (e.env, e.split) == ("letters", "eval")]
    before = [episode for episode in stored if episode.step == 0]
    show(page, url, "run=real")
    row = page.get_by_role("row", name="letters")
    for link, step in {row.get_by_role("link").first: 3, row.get_by_role("link").nth(1): 0}.items():
        link.click()
        expect(page.locator(".list .row small:first-child")).to_contain_text([f"held out, step {step}"] * len(before))
        expect(page.locator(".tally b").first).to_have_text(f"{len(before)} episodes")
        page.go_back()

    chart = page.get_by_role("img", name="Share of episodes failed")
    failed = [e for e in RunFolder.open(root / "real").episodes() if e.failure and (e.split, e.step) == ("train", 2)]
    chart.locator("[data-line=letters] circle").first.click(force=True)
    expect(page.locator("[name=env]")).to_have_value("letters")
    expect(page.locator(".tally b").first).to_have_text("0 episodes")
    page.go_back()
    settled(page)
    chart.focus()
    for key in ("ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("[name=first]")).to_have_value("2")
    expect(page.locator(".tally b").first).to_have_text(f"{len(failed)} episodes")


def test_tasks_gained_and_lost_open_those_that_the_report_counts(page, url, copy):
    def move_tasks(event):
        if event["type"] == "eval":
            event["solved"] = [0, 0, 1, 0, 0, 0] if event["step"] == 0 else [1, 1, 0, 1, 0, 0]
            event["trained_on"] = [False, True, False] * 2

    write_again(copy("moved"), move_tasks)
    show(page, url, "run=copies/moved")
    page.get_by_role("row", name="letters").locator("a[href*=gained]").click()
    expect(page.locator(".list .row small")).to_have_text(["letters · test0"])
    page.get_by_role("button", name="Show all environments").click()
    expect(page.locator(".list .row")).to_have_count(2)


def test_the_parts_of_the_time_add_up_to_the_time_for_which_the_run_ran(tmp_path):
    log = EventLog(tmp_path / "events.jsonl")
    step = {"seconds": 10, "rollout_seconds": 6, "sync": {"waited": 1}}
    for kind, time, fields in [
        ("start", 100, {"format": 1}),
        ("eval", 105, {"step": 0, "seconds": 4}),
        ("step", 115, {"step": 1, **step}),
        ("checkpoint", 117, {"step": 1, "seconds": 2}),
        ("step", 127, {"step": 2, **step}),  # then it is killed
        ("placed", 900, {}),
        ("start", 1000, {}),
        ("rollback", 1000, {"step": 1}),
        ("step", 1013, {"step": 2, **step}),
        ("eval", 1015, {"step": 1, "seconds": 9}),  # the first 7 s were beside the step
        ("synced", 1021, {"step": 2, "waited": 6}),
        ("stop", 1022, {"reason": "finished"}),
    ]:
        log.append(kind, time=time, **fields)
    assert where_the_time_went(Run("timed", RunFolder.open(tmp_path))) == {
        "steps": [[1, 6, 3, 1], [2, 6, 3, 7]],
        "total": {
            "Waiting for rollouts": 12,
            "Learning and updating the sampler": 6,
            "Waiting for other islands": 8,
            "Evaluating": 6,
            "Saving checkpoints": 2,
            "Steps that were not saved": 10,
            "Starting, stopping and the rest": 5,
        },
    }


def test_a_run_without_an_ending_is_running_only_while_its_folder_is_locked(copy):
    def messages():
        return [finding.message for finding in report_on(RunFolder.open(path)).findings]

    runs = Runs(path := copy("open", "more/scripted"))
    with RunFolder.claim(path):
        assert [run["state"] for run in runs.listing()] == ["running"]
        assert "The run has not finished: it is running." in messages()
    assert [run["state"] for run in runs.listing()] == ["killed"]
    assert any("no process is writing to its folder" in message for message in messages())
    (path / LOCK).unlink(missing_ok=True)
    assert is_locked(path / LOCK) is False and not (path / LOCK).exists()


@pytest.mark.parametrize(
    ("written", "read", "check"),
    [("", "", None), ("a", "a", "checked"), ("a", "", "no_secret"), ("a", "b", "wrong_secret"), ("", "a", "unsigned")],
)
def test_a_run_says_how_it_was_checked(copy, monkeypatch, written, read, check):
    path = copy("keyed")
    monkeypatch.setenv("ATOLL_SECRET", written)
    write_again(path)
    monkeypatch.setenv("ATOLL_SECRET", read)
    assert entry(path)["check"] == check and entry(path)["verdict"]


@pytest.mark.parametrize("edited", [".", "islands/1"])
@pytest.mark.parametrize(("old", "new"), [(b'"step": 2', b'"step": 9'), (b'"finished"', b'"finished", "x": 1')])
@pytest.mark.parametrize("written", ["a", ""])
def test_an_edited_run_has_no_verdict(copy, monkeypatch, written, edited, old, new):
    paths = copy("sea"), copy("sea/islands/1")
    monkeypatch.setenv("ATOLL_SECRET", written)
    for path in paths:
        write_again(path)
    monkeypatch.setenv("ATOLL_SECRET", "a")
    log = paths[0] / edited / "events.jsonl"
    log.write_bytes(log.read_bytes().replace(old, new, 1))
    assert "verdict" not in entry(paths[0]) and "event log" in entry(paths[0])["error"]


def test_a_verdict_that_was_not_checked_is_never_green(page, url, copy, monkeypatch):
    def improve(event):
        if event["type"] == "eval":
            solved = [event["samples"] * bool(event["step"])] * 20
            event |= {"solved": solved, "task_ids": {"letters": [f"task{n}" for n in range(20)]}}
            for key in ("rewards", "copy_of", "trained_on"):
                event.pop(key, None)

    write_again(copy("plain"), improve)
    monkeypatch.setenv("ATOLL_SECRET", "the server does not have this")
    write_again(copy("keyed"), improve)
    for name, is_checked in {"plain": True, "keyed": False}.items():
        show(page, url, f"run=copies/{name}")
        expect(page.locator("h1")).to_have_text(f"copies/{name}")
        places = [".verdict", "nav a[aria-current=true]", ".title"]
        for selector in [*places, f"tr:has-text('copies/{name}'):has([type=checkbox])"]:
            if selector not in places:
                page.get_by_role("link", name="Compare").click()
            place = page.locator(selector)
            expect(place).to_contain_text("improved", ignore_case=True)
            assert ("not checked" not in place.text_content()) == is_checked
            assert ('data-kind="improved"' in place.evaluate("node => node.outerHTML")) == is_checked
    assert illegible(page) == []


def test_the_recipe_names_its_files_and_hides_credentials(copy):
    def add_key(event):
        if event["type"] == "start":
            event["identity"]["agent"]["options"] = {"password": "hunter2-hunter2"}

    write_again(path := copy("told"), add_key)
    recipe = overview(Run("told", RunFolder.open(path)))["recipe"]
    assert recipe["algorithm.lr"] == "0.01" and recipe["envs.1.tasks"].startswith("fragile.jsonl (content ")
    assert recipe["agent.options.password"].startswith("${ATOLL_HIDDEN_") and "out" not in recipe
    assert recipe["model.name"].startswith("/")
    (path / "recipe.toml").write_text("not = toml = at all")
    shared = overview(Run("told", RunFolder.open(path)), whole_paths=False)["recipe"]
    assert shared["envs.1.tasks"].startswith("(content ") and "/" not in json.dumps(shared)


def test_runs_are_compared_by_their_recipes_and_against_time(page, url, copy):
    def slower(event):
        event["time"] *= 3
        if event["type"] == "start":
            event["identity"]["algorithm"]["lr"] = 0.5
            del event["identity"]["max_lag"]

    write_again(copy("slower"), slower)
    show(page, url, "run=real&tab=compare&with=real%0Acopies/slower")
    expect(page.locator(".differences tbody tr")).to_have_text(["algorithm.lr0.010.5", "max_lag0not set"])

    def widths():
        lines = page.get_by_role("img", name="Training reward").locator("polyline")
        return lines.evaluate_all("lines => lines.map(line => line.getBBox().width)")

    assert widths()[1] == widths()[0]
    page.get_by_role("button", name="time", exact=True).click()
    expect(page.get_by_role("img", name="Training reward")).to_contain_text("seconds of running")
    assert widths()[1] == pytest.approx(3 * widths()[0], rel=0.02)


def test_a_stored_run_of_the_first_format_has_a_whole_overview(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/run", tmp_path / "run")
    shown = overview(run := Runs(path).open("run"))
    assert (shown["state"], shown["check"], shown["recipe"]["algorithm.name"]) == ("finished", None, "grpo")
    assert sum(shown["seconds"]["total"].values()) == pytest.approx(run.events[-1]["time"] - run.events[0]["time"])
    found = listed(run, file=shown["evaluations"]["after"], unseen="yes")
    assert found["count"] == 4 and found["means"]["solved"] == shown["after"]
