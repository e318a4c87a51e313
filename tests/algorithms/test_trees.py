"""RAO's credit, and the review of a group."""

import asyncio
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.algorithms.rao import Rao, depth_weights, leave_root_out, node_rewards, recursive
from atoll.algorithms.trees import defect, review, run_user_hook, with_inherited
from atoll.core.errors import RunError
from atoll.rollout.pool import Pool
from atoll.rollout.scheduler import Scheduler
from tests.support.trees import tree

scores = st.sampled_from([0, 0.5, 1])
shapes = st.recursive(scores, lambda child: st.tuples(scores, child) | st.tuples(scores, child, child), max_leaves=5)
groups = st.lists(st.tuples(scores, st.lists(shapes, max_size=3)), min_size=2, max_size=4).map(
    lambda roots: [tree(f"r{n}", own, *children) for n, (own, children) in enumerate(roots)]
)


def test_the_worked_example():
    group = [tree("a", 1, 0, 1), tree("b", 0), tree("c", 1, 1)]
    assert [node_rewards(root, 0.4)[root.id] for root in group] == pytest.approx([1.2, 0, 1.4])
    expected = {"a": 0.5, "b": -1.3, "c": 0.8, "a.0": -0.7, "a.1": 0.3, "c.0": 0.4}
    assert leave_root_out(group, 0.4) == pytest.approx(expected)
    assert Rao().build_credit(8)([group]) == pytest.approx(expected)  # three nodes at each depth


def test_depths_weigh_the_same():
    assert depth_weights([tree("a", 1, *[(1, 1, 1, 1, 1)] * 4)]) == {0: 7, 1: 1.75, 2: 0.4375}
    weighted = Rao(child_weight=0).build_credit(8)([[tree("a", 1, 1, 1, 1, 0), tree("b", 0)]])
    assert weighted == {"a": 1.5, "b": -1.5, "a.0": 0.75, "a.1": 0.75, "a.2": 0.75, "a.3": 0}


def test_only_direct_children_that_were_judged_add_to_a_reward():
    root = tree("a", 1, (0, 1), 1)
    root.descendants[-1].info["judge"] = "root"
    assert node_rewards(root, 0.4) == {"a": 1, "a.0": 0.4, "a.0.0": 1, "a.1": 1}


@given(groups, groups)
def test_credit_depends_on_no_order_and_on_no_other_group(group, other):
    for root in other:
        root.id, root.descendants = f"other-{root.id}", []
    alone, weights = recursive([group], 0.4), depth_weights(group)
    assert not any(map(defect, group))
    assert sum(alone[root.id] for root in group) == pytest.approx(0, abs=1e-9)
    assert sum(weights[node.depth] for root in group for node in root.tree) == pytest.approx(len(alone))
    mixed = recursive([other, group[::-1]], 0.4)
    assert {id: mixed[id] for id in alone} == pytest.approx(alone)


def test_a_child_with_no_advantage_takes_its_roots():
    given = {"a": [1.0, 3.0], "a.1": 7, "b": -1}
    assert with_inherited(given, [[tree("a", 1, 0, 0), tree("b", 0, 1)]]) == given | {"a.0": 2, "b.0": -1}


async def take(groups, *hooks):
    def plan(draw):
        return [(root, partial(asyncio.sleep, 0)) for root in groups(draw.cursor)]

    reviewing = partial(review, hooks=[*hooks, Rao().rejects])
    scheduler = Scheduler(plan, Pool(8), size=1, max_lag=0, steps=1, review=reviewing)
    try:
        return await asyncio.wait_for(scheduler.take(0), 60)
    finally:
        scheduler.close()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"parent": "nobody"}, "an orphan"),
        ({"parent": "bad.0.0"}, "a cycle"),
        ({"parent": None, "depth": 0}, "two roots"),
        ({"depth": 2}, "wrong depth"),
        ({"id": "bad"}, "same id"),
        ({"reward": float("nan")}, "no finite reward"),
    ],
)
async def test_an_invalid_tree_and_a_failed_one_leave_their_siblings_valid(change, why):
    bad, failed, good = tree("bad", 1, (1, 1)), tree("failed", None, 1), [tree("a", 1, 1), tree("b", 0)]
    vars(bad.descendants[0]).update(change)
    failed.status, failed.failure = "failed", "sandbox"
    batch = await take(lambda _: [bad, failed, *good])
    assert batch.groups == [good] and len(batch.episodes) == 4 and batch.account["trained"] == 1
    assert all(why in node.rejected and node.dropped == "filtered" for node in bad.flattened())
    assert [(node.status, node.reward) for node in failed.flattened()] == [("failed", None), ("aborted", None)]


async def test_rejected_groups_are_accounted_for_with_their_reasons():
    groups = [
        [tree("a", 1, 0, 1), tree("b", 1, 1, 0)],
        [tree("c", 1), tree("d", 0)],
        [tree("e", 0, 1), tree("f", 0, 0), tree("g", 1)],  # without g, only the children tell them apart
    ]

    def hook(group):
        group[-1].rejected = "too good" if group[-1].id == "g" else None
        return "no children" if not group[0].descendants else None

    batch = await take(groups.__getitem__, partial(run_user_hook, hook))
    assert batch.groups == [groups[2][:2]]
    assert batch.account == {"drawn": 3, "trained": 1, "filtered": 2, "failed": 0, "stale": 0, "pending": 0}
    reasons = {root.id: root.rejected for root in batch.episodes if root.dropped}
    assert reasons == dict.fromkeys("ab", "equal root rewards") | dict.fromkeys("cd", "no children") | {"g": "too good"}


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda group: 1 / 0, "group hook failed: ZeroDivisionError"),
        (lambda group: group, "not a reason or None"),
        (lambda group: setattr(group[0], "reward", 5), "the verifier signed"),
        (lambda group: setattr(group[1], "reward", None), "not a finite number"),
        (lambda group: "never", r"16 groups in a row .* had reward 1 \(never\)"),
    ],
)
async def test_a_broken_hook_stops_the_run_with_the_cause(hook, message):
    def group(_):
        signed = tree("a", 1)
        signed.info["evidence"] = {}
        return [signed, tree("b", 0)]

    with pytest.raises(RunError, match=message):
        await take(group, partial(run_user_hook, hook))
