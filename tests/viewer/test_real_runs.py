"""From a real training run to the page in Chromium."""

import re
import shutil
import signal
import time
from statistics import fmean

import pytest

from atoll.cli.commands import report
from atoll.store.folder import RunFolder
from tests.support.runs import Project, kill
from tests.support.viewing import expect, illegible, settled, show

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path, models, root):
    """It trains into the folder that is served."""
    project = Project(tmp_path, models())
    project.out = root / "trained" / "run"
    project.values["out"] = str(project.out)
    project.hold_out(3)
    yield project
    shutil.rmtree(root / "trained", ignore_errors=True)


def seconds(cell):
    number, unit = cell.text_content().split()
    return float(number) * {"s": 1, "min": 60}[unit]


def test_a_run_is_watched_killed_and_resumed(page, url, project, request):
    gate = project.folder / "gate"
    project.tasks([{"wait_for": str(gate)}] * 20)
    process = project.start("steps=500", "checkpoint.every=2")
    request.addfinalizer(process.kill)
    project.wait_for(process, "eval", 0)
    show(page, url, "run=trained/run")
    title, in_menu = page.locator(".verdict h2"), page.locator("nav a[aria-current=true] small")
    expect(title).to_have_text("Running at step 0 of 500")

    gate.touch()
    project.wait_for(process, "step", 3)
    process.send_signal(signal.SIGSTOP)  # it keeps its lock, and the page can catch up
    step = project.events("step")[-1]["step"]
    expect(title).to_have_text(f"Running at step {step} of 500")
    line = page.get_by_role("img", name="Training reward").locator("polyline")
    assert len(line.get_attribute("points").split()) == step

    kill(process)
    killed_at = time.time()
    expect(title).to_have_text(f"Stopped at step {step} of 500")
    expect(in_menu).to_have_text(f"stopped at step {step} of 500")
    assert illegible(page) == []

    project.train(f"steps={step + 2}", "checkpoint.every=2")
    expect(page.locator(".verdict .label")).to_have_text("Verdict")
    assert len(line.get_attribute("points").split()) == step + 2
    expect(page.locator(".recipe dl > div", has_text=re.compile("^steps"))).to_have_text(f"steps{step + 2}")
    events = RunFolder.open(project.out).log.events
    first, second = (event["time"] for event in events if event["type"] == "start")
    last_before_kill = max(event["time"] for event in events if event["time"] < killed_at)
    running = last_before_kill - first + events[-1]["time"] - second
    assert seconds(page.locator(".time .readout")) == pytest.approx(running, rel=0.01)


def test_islands_open_as_one_run_with_a_way_to_each(page, url, project, tmp_path, capsys):
    project.train("steps=3", "islands.count=2", "islands.interval=2")
    episodes = project.episodes()  # of both islands
    second = RunFolder.open(project.out / "islands/1")

    show(page, url, "run=trained/run")
    expect(page.locator(".top .note")).to_contain_text("all 2 islands")
    expect(page.locator(".islands tbody td:first-child")).to_have_text(["Island 0", "Island 1"])
    assert illegible(page) == []
    first_step = [episode for episode in episodes if (episode.split, episode.step) == ("train", 1)]
    assert len(first_step) == 16
    reward = page.locator(".figure", has_text="Training reward").get_by_role("link").first
    assert float(reward.text_content()) == pytest.approx(fmean(episode.reward for episode in first_step), abs=6e-4)
    reward.click()
    expect(page.locator(".tally b").first).to_have_text("16 episodes")
    page.locator(".list .row[data-at^='islands/1/']").first.click()
    expect(page.locator(".list .row[aria-current=true]")).to_have_attribute("data-at", re.compile("^islands/1/"))
    settled(page)
    expect(page.locator(".transcript .tokens").first).to_be_visible()

    page.get_by_role("link", name="What changed").click()  # this counts one island, whose ids the other has too
    page.get_by_role("button", name="Training tasks").click()
    page.get_by_role("row", name="Turns in an episode").get_by_role("link", name="8 episodes").first.click()
    expect(page.locator(".tally b").first).to_have_text("8 episodes")

    page.get_by_role("link", name="Overview").click()
    page.get_by_role("link", name="Island 1", exact=True).click()
    expect(page.locator(".top .note")).to_contain_text("only island 1, one of 2")
    log = second.log.events
    waited = sum(event["sync"]["waited"] for event in log if event["type"] == "step") + second.last("synced")["waited"]
    row = page.locator(".time tr", has_text="Waiting for other islands")
    assert seconds(row.locator("td").nth(1)) == pytest.approx(waited, rel=0.01)
    assert seconds(page.locator(".time .readout")) == pytest.approx(log[-1]["time"] - log[0]["time"], rel=0.01)
    page.get_by_role("link", name="see the whole run").click()
    page.get_by_role("link", name="Compare the islands").click()
    expect(page.get_by_role("img", name="Training reward").locator("polyline")).to_have_count(2)

    report(str(project.out), html=True, out=tmp_path / "shared.html")
    assert "island 0 alone" in capsys.readouterr().out
    page.goto((tmp_path / "shared.html").as_uri())
    page.locator(".figure", has_text="Training reward").get_by_role("link").first.click()
    expect(page.locator(".tally b").first).to_have_text("16 episodes")
    page.get_by_role("link", name="Overview").click()
    page.get_by_role("link", name="Island 1", exact=True).click()
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".tally b").first).to_have_text("24 episodes")
