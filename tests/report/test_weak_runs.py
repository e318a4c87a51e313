"""Findings on event logs shaped like a first try at text-to-SQL, and on healthy ones that resemble it."""

import pytest

from atoll.report.findings import NewFindings
from atoll.report.verdict import make_report

QUIET = {"failures": {}}


def event_log(gained=8, lost=11, taught=(1, 3, 2, 2), tokens=(40, 28), rewards=(0.15, 0.15), **algorithm):
    """16 steps of 8 groups. Of 133 held-out tasks, 20 are solved at first."""
    settings = {"name": "grpo", "lr": 1e-5, "lr_warmup": 0, "group_size": 8, "drop_equal_groups": False} | algorithm
    start = {"type": "start", "evaluation": "s", "precision": "bf16", "identity": {"steps": 16, "algorithm": settings}}

    def evaluation(step, solved, length):
        facts = {"solved": solved, "samples": 1, "episodes": 133, "sampled_tokens": 133 * length, **QUIET}
        share = sum(solved) / 133
        which = {"type": "eval", "step": step, "settings": "s", "weights": str(step)}
        which["task_ids"] = {"sql": [str(row) for row in range(133)]}
        return which | facts | {"reward": share, "success": share}

    def step(number):
        length, reward = (first + (last - first) * number / 15 for first, last in (tokens, rewards))
        reward += 0.04 * (-1) ** number
        facts = {"groups": 8, "taught": taught[number % 4], "equal": 8 - taught[number % 4], "reward_range": [0, 1]}
        facts |= {"episodes": 64, "sampled_tokens": round(64 * length), "reward": reward, "success": reward, **QUIET}
        return {"type": "step", "step": number + 1, "skipped": None, "gap": {}, **facts} | {
            "account": {"drawn": 8 * (number + 1), "stale": 0}
        }

    before = evaluation(0, [1] * 20 + [0] * 113, tokens[0])
    after = evaluation(16, [0] * lost + [1] * (20 - lost + gained) + [0] * (113 - gained), tokens[1])
    return [start, before, *map(step, range(16)), after, {"type": "stop", "reason": "finished"}]


def test_the_first_try_is_told_its_causes_before_it_is_told_to_hold_out_more():
    report = make_report(event_log())
    assert report.verdict == "inconclusive"
    assert [(each.code, each.setting) for each in report.findings] == [
        ("little_signal", "algorithm.drop_equal_groups"),
        ("held_out_fall", "algorithm.lr"),
        ("undecided", "envs.0.eval_tasks"),
    ]
    signal, fall, _ = (each.message for each in report.findings)
    assert "32 of 128 groups" in signal and "algorithm.drop_equal_groups = true" in signal
    assert all(words in fall for words in ("0.15 to 0.13", "may be chance", "40 to 28 tokens", "lr from 1e-05"))


def test_replies_that_shrink_only_in_training_count_too():
    events = event_log()
    events[-2]["sampled_tokens"] = events[1]["sampled_tokens"]
    assert "held_out_fall" in [each.code for each in make_report(events).findings]


def test_too_little_signal_is_told_while_training_and_a_dip_is_not():
    events, early = [*({"type": "publish", "hash": each} for each in "ab"), *event_log()], NewFindings()
    told = {each.code: end - 4 for end in range(3, len(events)) for each in early(events[:end])}
    assert told == {"little_signal": 12}


@pytest.mark.parametrize(
    ("shape", "codes"),
    [
        ({"gained": 35, "lost": 2}, []),
        ({"gained": 35, "lost": 2, "taught": (5, 6, 4, 7), "rewards": (0.15, 0.5)}, []),
        ({"gained": 11, "lost": 8, "taught": (5, 6, 4, 7)}, ["undecided"]),
        ({"tokens": (40, 39), "taught": (5, 6, 4, 7)}, ["undecided"]),
        ({"tokens": (40, 60), "drop_equal_groups": True}, ["undecided"]),
        ({"gained": 16, "lost": 8, "rewards": (0.15, 0.5)}, ["undecided"]),
        ({"gained": 0, "lost": 15, "tokens": (40, 40), "taught": (5, 6, 4, 7)}, ["held_out_fall"]),
    ],
)
def test_other_runs(shape, codes):
    assert [each.code for each in make_report(event_log(**shape)).findings] == codes


def test_a_fall_that_outages_explain_is_not_blamed_on_the_learning_rate():
    events = event_log(taught=(5, 6, 4, 7))
    events[-2] |= {"failures": {"grader": 9}, "failure_examples": {"grader": "down"}}
    assert [each.code for each in make_report(events).findings] == ["failures", "undecided"]


@pytest.mark.parametrize(("replay", "success", "is_told"), [(4, 0, True), (4, 0.1, False), (None, 0, False)])
def test_replay_without_any_success_is_told(replay, success, is_told):
    events = [event | {"success": success} if event["type"] == "step" else event for event in event_log(replay=replay)]
    found = {finding.code: finding.setting for finding in make_report(events).findings}
    assert found.get("no_success") == ("envs.0.threshold" if is_told else None)
