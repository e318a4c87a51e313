"""From real training runs to the page: what explains a reward, and what was not trained."""

import json
import math
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import atoll
from atoll.store.folder import RunFolder
from atoll.viewer.index import rows_of
from atoll.viewer.runs import Run
from atoll.viewer.transcript import transcript
from tests.support.judges import endpoint
from tests.support.runs import Letters, Project
from tests.support.viewing import MARKUP, expect, show

pytestmark = pytest.mark.slow
SUBTASKS = [f"{'Read this. ' * 12}Count the {animal}. {'Then say so. ' * 40}" for animal in ("cats", "dogs")]


class Judged(Letters):
    async def judge(self, subtask, reply, episode):
        return sum(episode.turns[0].completion_ids) % 100 / 100


class Environment:
    def open(self, task):
        return nullcontext(Judged(task))


async def delegates(policy, session):
    await policy.chat(session.messages)
    for subtask in SUBTASKS:
        await policy.delegate(talks, session, subtask)


async def talks(policy, session):
    """The second sub-task's child goes on until the children have no tokens left."""
    history = list(session.messages)
    for _ in range(100 if "dogs" in history[-1]["content"] else 1):
        history += [(await policy.chat(history)).message, {"role": "user", "content": "Go on."}]


@pytest.fixture(scope="module")
def trained(root, models, tmp_path_factory):
    """`trained(name, rows, *overrides, **tables)` trains one step into the served folder, and returns its episodes."""

    def trained(name, rows, *words, fails=False, **tables):
        project, out = Project(tmp_path_factory.mktemp(name), models()), root / "explained" / name
        project.values |= tables
        project.tasks(rows)
        with pytest.raises(atoll.RunError) if fails else nullcontext():
            project.train(f"out={out}", "steps=1", *words)
        return project.episodes(out)

    yield trained
    shutil.rmtree(root / "explained")


def open_episode(page, url, name, episode, more=""):
    show(page, url, f"run=explained/{name}&tab=episodes&ids={json.dumps([episode.id])}{more}")
    expect(page.locator(".id")).to_have_text(episode.id)


def arithmetic(where):
    """Each line of the table: its label, its operation, and the number so far."""
    rows = where.locator("[data-kind=arithmetic] tr").evaluate_all(
        "rows => rows.map(r => [...r.cells].map(c => c.textContent))"
    )
    return [(label, change, float(result.replace("−", "-"))) for label, change, result in rows]


def near(number):
    return pytest.approx(number, rel=0.05, abs=1e-9)


def test_a_taste_judges_score_and_floor_are_shown_and_so_is_its_failure_and_a_hint_writers(page, url, trained):
    def judges(call):
        return "Score: 1" if "train 0" in call.text else (400, {}, "no credit left")

    with endpoint(judges) as server:
        models = [{"name": "m", "url": server.url}]
        tables = {"taste": {"models": models, "floor": 0.25}, "hints": {"sources": ["model"], "models": models}}
        episodes = trained("taste", [{}, {}, {"reward": 0}], "algorithm.tasks_per_step=3", **tables)
    scored, unscored, unhinted = (
        max((each for each in episodes if each.task_id == f"train{n}"), key=lambda each: each.reward) for n in range(3)
    )

    open_episode(page, url, "taste", scored)
    grade, taste, reward, baseline, advantage = arithmetic(page)
    assert grade == ("The grader's reward", "", near(scored.verifier_reward))
    assert taste[:2] == ("The taste judge gave 1 of 5, which is a taste of 0. The floor of 0.25 applies", "× 0.25")
    assert (reward[2], baseline[2], advantage[2]) == (near(scored.reward), *[near(scored.advantage)] * 2)
    expect(page.locator(".transcript [data-kind=finding]")).to_have_count(0)

    open_episode(page, url, "taste", unscored)
    expect(page.locator(".transcript > header")).to_contain_text("judge failed")
    expect(page.locator(".transcript [data-kind=finding]")).to_contain_text(re.compile("taste judge failed.*no credit"))
    open_episode(page, url, "taste", unhinted)
    expect(page.locator(".transcript [data-kind=finding]")).to_contain_text(re.compile("needed a hint.*no credit"))


def test_the_episodes_of_a_run_that_a_failing_judge_stopped_can_be_read(page, url, trained):
    with endpoint((400, {}, "no credit left")) as server:
        envs = [{"kind": "answer", "judge": {"name": "m", "url": server.url, "trial": False}}]
        episodes = trained("judge", [{}] * 4, "algorithm.group_size=2", fails=True, envs=envs)
    assert len(episodes) >= 32
    show(page, url, "run=explained/judge")
    page.get_by_role("link", name=f"Read the {len(episodes)} episodes before the failure").click()
    expect(page.locator(".tally b").first).to_have_text(f"{len(episodes)} episodes")
    expect(page.locator(".reader .problem")).to_contain_text("no credit left")
    expect(page.locator(".reader .block[data-kind=untrained]")).to_contain_text("It has no reward")


def test_untrained_summaries_have_no_advantage_and_stay_in_view_after_a_compaction(page, url, trained):
    agent = {"max_turns": 10, "compaction": {"keep_turns": 2, "limit": 1, "prompt": "Sum up."}}
    episodes = trained("summaries", [{}] * 2, "algorithm.train_summaries=false", "sampling.context=220", agent=agent)
    episode = next(each for each in episodes if each.advantage and each.untrained_turns)
    [index] = episode.untrained_turns
    assert episode.turns[index].kind == "summary"
    open_episode(page, url, "summaries", episode, "&colour=advantage")
    summary = page.locator("[data-kind=summary]")
    expect(summary.locator(".label")).to_contain_text("not trainedThe recipe has train_summaries = false.")
    expect(summary.locator(".tokens span[style]")).to_have_count(0)
    expect(page.locator("[data-kind=model] .tokens span:not([style])")).to_have_count(0)
    expect(page.locator("[data-kind=model] [data-kind=untrained]")).to_have_count(0)
    summary.locator(".tokens").press("End")
    expect(summary.locator("output")).to_have_text(re.compile(r'" · probability [^a]* · not trained$'))
    page.locator("[data-kind=model] .tokens span:visible").first.click()
    numbers = page.locator("[data-kind=model] output:not(:empty)").text_content()
    assert float(re.search(r'" · advantage ([^, ]+)', numbers)[1]) == near(episode.advantage)

    kept = [message["role"] for message in episode.turns[index + 1].messages].count("assistant")
    assert kept == 2
    expect(page.get_by_text("Your summary so far:")).to_be_visible()
    expect(page.get_by_text("3 messages from earlier")).to_be_visible()
    expect(page.locator("[data-kind=tool]").last).to_have_text(re.compile("the model never saw this.more$"))


def test_a_critics_warm_up_is_not_coloured_by_advantage_and_tokens_answer_to_the_keyboard(page, url, trained):
    episodes = trained("warm", [{}] * 2, "algorithm.name=ppo", "algorithm.critic.warmup_steps=1")
    open_episode(page, url, "warm", episodes[0], "&colour=advantage")
    expect(page.locator(".block[data-kind=untrained]")).to_contain_text("The critic was still warming up")
    expect(page.get_by_role("button", name="advantage")).to_be_disabled()
    expect(page.locator("[data-kind=model] [data-kind=untrained]")).to_have_count(2)
    assert any(label.startswith("The critic's value") for label, _, _ in arithmetic(page))

    page.get_by_role("button", name="none", exact=True).focus()
    shown = []
    for key in ["Tab"] + ["ArrowRight"] * (page.locator(".tokens").first.locator("span").count() - 1):
        page.keyboard.press(key)
        numbers = re.search(r" · probability (.*) · not trained$", page.locator("output").first.text_content())
        shown += map(float, numbers[1].split(", "))
    assert shown == near([math.exp(logprob) for logprob in episodes[0].turns[0].logprobs])


def test_sub_tasks_differ_in_their_labels_show_their_limits_and_stay_open(page, url, trained):
    agent = {"kind": f"{__file__}:delegates", "max_turns": 100, "delegation": {"max_depth": 1, "max_tokens": 12}}
    envs = [{"kind": f"{__file__}:Environment"}]
    top, cats, dogs, *_ = trained(
        "rao", [{}] * 2, "algorithm.name=rao", "sampling.context=1000", agent=agent, envs=envs
    )
    open_episode(page, url, "rao", top)
    labels = page.locator(".child > details > summary")
    expect(labels).to_have_text([re.compile("^Sub-task 1: ….*the cats"), re.compile("^Sub-task 2: ….*the dogs")])
    assert dogs.stop == "tokens" and ["out of tokens" in label for label in labels.all_text_contents()] == [False, True]
    expect(page.locator(".outline .outline").last).to_contain_text("out of tokens")

    reward, children, baseline, weight, advantage = arithmetic(page.locator(".transcript > .explanation"))
    assert children[2] == near(top.reward + 0.4 * (cats.reward + dogs.reward) / 2)
    assert (reward[2], weight[1], advantage[2]) == (near(top.reward), "× 1.5", near(top.advantage))
    assert "other rollouts (3)" in baseline[0]

    labels.last.click()
    page.get_by_role("button", name="advantage", exact=True).click()
    expect(page.get_by_role("button", name="advantage", exact=True)).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".child > details[open] > summary")).to_have_text(re.compile("^Sub-task 2"))
    assert arithmetic(page.locator(".child").last)[-1] == ("Advantage", "", near(dogs.advantage))


def test_a_wrong_answer_is_shown_beside_what_each_grader_wanted(page, url, trained):
    graders = [{"kind": "exact"}, {"kind": f"{__file__}:brevity", "weight": 0.5}]
    envs = [{"kind": "answer", "grader": graders}]
    episode, *_ = trained("answer", [{"answer": 43, MARKUP: MARKUP}] * 2, envs=envs)
    open_episode(page, url, "answer", episode)
    page.get_by_role("button", name="Why this reward?").click()
    exact, own = page.locator(".grader").all()
    expect(exact).to_be_in_viewport()
    expect(exact).to_contain_text("exact: 0wanted43found")
    assert exact.locator("pre").last.text_content() == (episode.turns[0].reply["content"].strip() or "empty")
    expect(own).to_have_text(f"brevity: 1wanted{MARKUP}found[ 1 ]")
    expect(page.locator("[data-kind=row]")).to_have_text(f"answer43{MARKUP}{MARKUP}")


def test_a_full_stop_after_the_right_answer_can_be_seen_at_the_top(page, url, trained):
    tables = {"envs": [{"kind": "answer", "grader": "exact"}], "agent": {"kind": f"{__file__}:adds_a_full_stop"}}
    episode, *_ = trained("menu", [{"answer": "43"}] * 2, **tables)
    open_episode(page, url, "menu", episode)
    expect(page.locator(".transcript")).to_contain_text("the grader wanted43and found43.")


async def adds_a_full_stop(policy, session):
    await policy.chat(session.messages)
    return "43."


def brevity(task, reply):
    return atoll.Grade(1, {"expected": MARKUP, "found": [1]})


def test_an_episode_of_the_first_release_opens_and_claims_no_arithmetic(page, url, root, trained):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/run", root / "explained" / "old")
    run = Run("old", RunFolder.open(old))
    [row, *_] = rows_of(run, run.folder.last("step")["file"])
    [node] = transcript(run, row.at)["tree"]
    show(page, url, f"run=explained/old&tab=episodes&at={row.at}")
    expect(page.locator("[data-kind=arithmetic]")).to_contain_text("The run did not store how this advantage came")
    assert arithmetic(page) == [("Reward", "", near(node["reward"])), ("Advantage", "", near(node["advantage"]))]
