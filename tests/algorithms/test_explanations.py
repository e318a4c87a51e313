"""The stored way from a reward to an advantage adds up, for every method and for any credit function."""

from dataclasses import replace
from statistics import fmean, median
from types import SimpleNamespace

import pytest

import atoll
from atoll.algorithms.explanations import BAD_CALL, CUT_SHORT, NOT_ACCOUNTED_FOR, UNEXPLAINED
from atoll.algorithms.grpo import Grpo, group_relative
from atoll.algorithms.presets import PRESETS
from atoll.algorithms.rao import Rao
from atoll.algorithms.trees import nodes, run_user_hook
from atoll.core.explanation import MAX_OPERATIONS, result_of
from atoll.core.records import Episode, Turn
from atoll.run.step import assign_credit


def episode(id, reward, lengths=(3, 2), turn_reward=0.0, **fields):
    turns, shared = [], 0
    for index, length in enumerate(lengths):
        turn = Turn(index - 1 if index else None, shared, [1], [2] * length, [-1.0] * length, [(0, length)], "")
        turn.values = [0.1 * (token + index) for token in range(length)]
        turns.append(turn)
        shared += 1 + length
    turns[0].reward = turn_reward
    return Episode(id, "task", "group", reward=reward, turns=turns, **fields)


def with_children(root, *rewards, judge="environment"):
    for number, reward in enumerate(rewards):
        child = episode(f"{root.id}.{number}", reward, parent=root.id, depth=1, info={"judge": judge})
        root.descendants.append(child)
    return root


def assigned(algorithm, groups, credit=None):
    learners = SimpleNamespace(algorithm=algorithm, critic=None, max_tokens=10)
    assign_credit(learners, groups, credit or algorithm.build_credit(10))
    return nodes(groups)


def way(episode):
    return [(each["op"], pytest.approx(each["value"])) for each in episode.advantage_from]


@pytest.mark.parametrize("method", PRESETS.values(), ids=lambda method: method.__name__)
def test_every_method_explains_all_of_its_advantage(method):
    keys = {"teacher": "some/model"} if "teacher" in method.model_fields else {}
    keys |= {"gamma": 0.9} if "gamma" in method.model_fields else {}
    first = [with_children(episode("a", 1.0, (10, 1), 0.25), 1.0, judge="root"), episode("b", 0.5, (4,))]
    second = [with_children(episode("c", 0.0), 0.5, 1.0), episode("d", 1.0, (2, 2, 5), -0.5)]
    if not method.paired:
        second += [episode("e", 0.0, crash="grader"), episode("f", 1.0, hint="Try harder.")]
    for each in assigned(method(**keys), [first, second]):
        assert result_of(each.advantage_from) == pytest.approx(each.advantage)
        assert not {UNEXPLAINED, NOT_ACCOUNTED_FOR, BAD_CALL} & {line["label"] for line in each.advantage_from}


def test_rao_says_why_roots_with_one_reward_have_different_advantages():
    group = [with_children(episode("a", 0.0), 1.0, 0.5), with_children(episode("b", 0.0), 0.0), episode("c", 1.0)]
    a, _, _, b, _, _ = assigned(Rao(), [group])
    assert way(a) == [("=", 0), ("+", 0.4 * 0.75), ("-", 0.5), ("*", 1)]
    assert way(b) == [("=", 0), ("+", 0), ("-", (0.3 + 1) / 2), ("*", 1)]


def test_a_hinted_rollout_is_compared_with_the_others_and_they_not_with_it():
    plain, _, hinted = assigned(Grpo(), [[episode("a", 0.0), episode("b", 0.2), episode("c", 1.0, hint="Look.")]])
    assert way(plain) == [("=", 0), ("-", 0.1)] and way(hinted) == [("=", 1), ("-", 0.1)]


def test_a_users_function_may_explain_itself_and_is_never_misreported():
    def explained(groups):
        baseline = median(each.reward for each in groups[0])
        for each in groups[0]:
            atoll.explain(replace(each), "-", baseline, "The median, by sk-0123456789abcdefABCDEF")
        return {each.id: each.reward - baseline for each in groups[0]}

    def silent(groups):
        return {each.id: [0, 1, 2, 3, 4] for each in groups[0]}

    def doubled(groups):
        return {id: 2 * advantage for id, advantage in group_relative(groups).items()}

    def talkative(groups):
        for _ in range(1000):
            atoll.explain(groups[0][0], "+", float("nan"), "x" * 1000)
        return silent(groups)

    def lines(credit):
        first, *_ = assigned(Grpo(), [[episode("a", 1.0), episode("b", 0.25), episode("c", 0.25)]], credit)
        return [tuple(line.values()) for line in first.advantage_from]

    assert lines(explained) == [("=", 1, "The reward"), ("-", 0.25, "The median, by <hidden>")]
    assert lines(silent)[1:] == [("=", 2, UNEXPLAINED)]
    assert lines(doubled)[-1] == ("=", 1, NOT_ACCOUNTED_FOR)
    assert lines(talkative)[1:] == [("+", None, "x" * 200)] * MAX_OPERATIONS + [("=", 2, NOT_ACCOUNTED_FOR)]
    with pytest.raises(atoll.RunError, match="the operator must be"):
        lines(lambda groups: atoll.explain(groups[0][0], "minus", 1, ""))


def test_turns_that_are_not_trained_are_listed_and_a_capped_one_is_explained():
    first, second = episode("a", 1.0, (3, 2, 4, 1)), episode("b", 0.0)
    first.turns[0].bad_call, first.turns[1].kind, first.turns[3].used = True, "summary", False
    assigned(Grpo(train_summaries=False), [[first, second]])
    assert (first.untrained_turns, second.untrained_turns) == ([1, 3], [])
    assert way(first) == [("=", 1), ("-", 0.5), ("=", fmean([0] * 3 + [0.5] * 4))]
    assert first.advantage_from[-1]["label"] == BAD_CALL


@pytest.mark.parametrize(("cap", "advantage"), [(None, 0.5), (True, 0.2)])
def test_a_reply_that_was_cut_short_may_lose_its_gain_but_not_its_loss(cap, advantage):
    first, second = episode("a", 1.0), episode("b", 0.0)
    first.turns[0].finish = second.turns[0].finish = "length"
    assigned(Grpo(cap_truncated=cap), [[first, second]])
    assert (first.advantage, second.advantage) == pytest.approx((advantage, -0.5))
    assert (first.advantage_from[-1]["label"] == CUT_SHORT) == bool(cap)


def test_a_group_hooks_change_is_recorded_and_one_that_is_refused_is_undone():
    group = [episode("a", 1.0), episode("b", 0.5)]
    run_user_hook(lambda group: setattr(group[0], "reward", 0.25), group)
    assert [(line["op"], line["value"]) for line in group[0].reward_from] == [("=", 1), ("=", 0.25)]
    assert (group[0].reward, group[1].reward_from) == (0.25, [])
    with pytest.raises(ValueError, match="not a finite number"):
        run_user_hook(lambda group: setattr(group[1], "reward", "high"), group)
    assert group[1].reward == 0.5
