"""The page in Chromium, as `atoll view` serves it and as a shared file."""

import math
import re

import pytest

from atoll.report.verdict import report_on
from atoll.store.folder import RunFolder
from tests.support.viewing import MARKUP, add_step, expect, show

pytestmark = pytest.mark.slow


def test_the_verdict_comes_first_and_the_episodes_can_be_filtered(page, visit, root):
    folder = RunFolder.open(root / "real")
    result, stored = report_on(folder), [*folder.episodes()]
    visit("real", "Overview")
    first = page.locator(".stack > *").first
    expect(first.locator("h2")).to_have_text(result.verdict.replace("_", " ").capitalize())
    expect(first).to_contain_text(f"{result.before:.3f} → {result.after:.3f}")
    expect(page.locator(".findings li span:last-child")).to_have_text([finding.message for finding in result.findings])
    expect(page.locator("header .legend")).to_have_text("allfragileletters")
    expect(page.get_by_label("Held-out success").locator("polyline")).to_have_count(3)
    for name, env in result.envs.items():
        expect(page.get_by_role("row", name=name)).to_contain_text(f"{env['before']:.3f}{env['after']:.3f}")
    expect(page.get_by_text("Waiting for rollouts", exact=True)).to_be_visible()

    def counts(keep):
        wanted = sum(map(keep, stored))
        assert 0 < wanted < len(stored)
        expect(page.locator(".tally b")).to_have_text(re.compile(f"^{wanted} episode"))

    page.get_by_label("Training reward").click()  # in the middle
    counts(lambda e: e.step == 2)
    page.get_by_role("link", name="Episodes").click()
    page.locator("[name=outcome]").select_option("grader")
    counts(lambda e: e.failure == "grader")
    expect(page.locator(".reader .problem")).to_contain_text("the grader broke")
    page.go_back()
    expect(page.locator("[name=outcome]")).to_have_value("")
    for name, value in {"task": "TEST 1", "least": "0.5"}.items():
        page.locator(f"[name={name}]").fill(value)
        page.keyboard.press("Enter")
        expect(page).to_have_url(re.compile(f"{name}="))
    counts(lambda e: e.task_id == "test1" and e.reward >= 0.5)


def test_a_transcript_shows_all_that_happened_and_markup_stays_text(page, visit):
    visit("more/scripted", "Overview")
    expect(page.locator(".findings")).to_contain_text(MARKUP)
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".transcript h2")).to_have_text(MARKUP)
    expect(page.locator("[data-kind=model] .call")).to_have_text("bashcommandcat <b>notes</b>")
    expect(page.locator("[data-kind=tool] pre")).to_have_text(f"seen {MARKUP}")
    page.locator("[data-kind=tool] img").scroll_into_view_if_needed()
    expect(page.locator("img")).to_have_js_property("naturalWidth", 96)
    expect(page.locator("[data-kind=summary] pre")).to_have_text(f"so far {MARKUP}<|im_end|>")
    expect(page.locator(".seam")).to_contain_text("Compacted")
    expect(page.locator(".tokens").last).to_have_text(f"naïve 海 {MARKUP}<|im_end|>")
    expect(page.locator(".tokens span", has_text="海")).to_have_attribute("title", re.compile("advantage 1, 1, 1\n"))
    expect(page.locator("[data-kind=evidence]").first).to_contain_text("signed for this episode")
    expect(page.locator("[data-kind=evidence]").first).to_contain_text(f"passed {MARKUP}")

    page.get_by_role("button", name="advantage").click()
    for turn, colour in enumerate([r"--up\) 55%", r"--down\) 28%"]):
        expect(page.locator(".tokens").nth(turn).locator("span").first).to_have_attribute("style", re.compile(colour))
    expect(page.get_by_role("button", name="value")).to_be_disabled()
    page.get_by_role("button", name="task of the grandchild").click()
    expect(page.locator(".child .child [data-kind=model]")).to_contain_text("the grandchild answers")
    assert page.title().endswith("scripted · atoll") and page.locator("script").count() == 2


def test_tokens_carry_the_critics_values_and_the_samplers_probabilities(page, url, root):
    [turn, _] = next(e for e in RunFolder.open(root / "real").episodes() if e.split == "train" and e.reward).turns
    show(page, url, "run=real&tab=episodes&first=1&last=1&least=0.001&colour=value")
    expect(page.get_by_role("button", name="value")).to_have_attribute("aria-pressed", "true")
    titles = page.locator(".tokens").first.locator("span").evaluate_all("spans => spans.map(span => span.title)")
    for name, wanted in {"value": turn.values, "probability": [*map(math.exp, turn.logprobs)]}.items():
        shown = [float(each) for title in titles for each in re.search(f"{name} (.*)", title)[1].split(", ")]
        assert shown == pytest.approx(wanted, rel=0.05)


def test_one_task_is_shown_before_and_after(page, visit, root):
    stored = [e for e in RunFolder.open(root / "real").episodes() if (e.task_id, e.env) == ("test2", "letters")]
    visit("real", "Before and after")
    result = report_on(RunFolder.open(root / "real"))
    counts = ["all 6", f"gained {len(result.gained)}", f"lost {len(result.lost)}"]
    expect(page.locator(".tally button")).to_have_text(counts)
    page.locator(".row", has_text="letters · test2").click()
    for side, step in {"before": 0, "after": 3}.items():
        samples, column = [e for e in stored if e.step == step], page.locator(f"[data-side={side}]")
        expect(column.locator(".id")).to_contain_text(samples[0].group)
        expect(column).to_contain_text(f"{sum(e.success for e in samples)} of {len(samples)} solved")
        column.get_by_title(f"Sample {len(samples)}").click()
        expect(column.locator(".id")).to_have_text(samples[-1].id)


def test_it_follows_a_run_and_outlives_a_torn_line_and_a_damaged_event_log(page, url, copy):
    live, broken = copy("live"), copy("broken")
    log = broken / "events.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"step": 2', b'"step": 9', 1))
    with (live / "events.jsonl").open("ab") as file:
        file.write(b'{"type": "st')
    show(page, url, "run=copies/live&tab=episodes&split=train")
    expect(page.locator(".row").first).to_contain_text("step 3")
    reading = page.locator(".id").text_content()
    with RunFolder.claim(live) as folder:
        add_step(folder, [next(e for e in folder.episodes() if e.split == "train")])
    expect(page.locator(".row").first).to_contain_text("step 4")
    expect(page.locator("nav a[aria-current=true]")).to_contain_text("stopped at step 4")
    expect(page.locator(".id")).to_have_text(reading)
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".verdict h2")).to_have_text("Stopped at step 4 of 3")
    page.get_by_role("link", name="copies/broken edited or damaged").click()
    expect(page.locator(".problem")).to_contain_text("the event log was edited")


def test_islands_are_compared_and_other_runs_can_join_them(page, url, copy):
    copy("sea"), copy("sea/islands/1", "more/scripted")
    show(page, url, "run=copies/sea&tab=compare")
    expect(page.locator(".legend").first.locator("span")).to_have_text(["copies/sea/islands/0", "copies/sea/islands/1"])
    page.get_by_label("real", exact=True).click()
    lines = page.get_by_label("Entropy").locator("polyline")
    expect(lines).to_have_count(3)
    assert [len(line.get_attribute("points").split()) for line in lines.all()] == [3, 4, 3]


def test_without_the_tokenizer_the_text_is_plain_and_the_page_says_why(page, url, copy):
    (copy("bare", "more/scripted") / "model" / "tokenizer.json").write_text("{}")
    show(page, url, "run=copies/bare&tab=episodes")
    expect(page.locator("[data-kind=model] pre").last).to_have_text(f"naïve 海 {MARKUP}")
    expect(page.get_by_text("tokenizer was not found")).to_be_visible()
