"""Trees through whole runs of a tiny model."""

import json

import pytest

from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core import evidence
from atoll.core.errors import UserError
from atoll.store.episodes import export_episode
from atoll.store.folder import RunFolder
from tests.support.outside import ROOT
from tests.support.trees import tree

RAO = ["algorithm.name=rao", "agent.delegation={max_depth=1,max_children=2}"]


@pytest.fixture
def delegating(project, monkeypatch):
    """A random model never writes `delegate:`, so any reply is read as two sub-tasks."""
    monkeypatch.setattr("atoll.agents.delegation.parse_subtasks", lambda reply: ["left", "right"])
    project.hold_out(2)
    return project


def reject_the_second(group):
    return "unwanted" if group[0].group == "train-00000001" else None


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_only_roots_are_counted(delegating):
    project, words = delegating, [*RAO, "repeatable=true", f"algorithm.group_hook={__file__}:reject_the_second"]
    project.train(*words, "steps=1")
    assert project.train(*words).policy_changed
    project.train(*words, f"out={project.folder}/whole")
    assert project.state() == project.state(project.folder / "whole")

    rows = [json.loads(json.dumps(export_episode(episode))) for episode in project.episodes()]
    by_id, step = {row["id"]: row for row in rows}, project.events("step")[0]
    assert len(by_id) == len(rows) == 3 * sum(not row["depth"] for row in rows)
    for child in (row for row in rows if row["depth"]):
        parent = by_id[child["parent"]]
        assert child["parent_turn"] == 0 and child["turns"][0]["completion_ids"]
        assert all(child[key] == parent[key] for key in ("step", "split", "group", "rejected", "reward"))
        assert (child["advantage"] is None) == (child["split"] == "eval" or bool(child["rejected"]))
    roots = [row for row in rows if (row["split"], row["step"], row["depth"]) == ("train", 1, 0)]
    assert step["episodes"] == len(roots) == 4 * step["account"]["drawn"] == 4 * (2 + step["account"]["filtered"])
    assert {row["group"] for row in rows if row["rejected"] == "unwanted"} == {"train-00000001"}
    assert (step["rejected"]["unwanted"], step["children"]) == (4, 2 * len(roots))
    assert {event["episodes"] for event in project.events("eval")} == {8}


@pytest.mark.slow
def test_children_are_trained_under_grpo_with_a_lag_and_an_adapter(delegating):
    assert delegating.train(RAO[1], "max_lag=1", "lora.rank=2").policy_changed
    trained = {e.id: e for e in delegating.episodes() if e.split == "train" and not e.dropped}
    assert all(e.advantage == pytest.approx(trained[e.parent].advantage) for e in trained.values() if e.depth)
    tokens = sum(len(turn.completion_ids) for episode in trained.values() for turn in episode.turns)
    assert sum(step["tokens"] for step in delegating.events("step")) == tokens


def test_a_child_needs_no_evidence_and_its_root_still_does(tmp_path):
    root, forged = tree("a", 1, 0), tree("b", 1, 1)
    with RunFolder.claim(tmp_path / "run") as folder:
        folder.log.append("start", format=1, signed_envs=[""])
        folder.make_key()
        root.info["evidence"] = evidence.sign(root, folder.key(), reward=1, exit_code=0, output="", task_hash="")
        folder.log.append("step", step=1, **folder.write_episodes("one", [root]))
        assert [episode.id for episode in folder.episodes()] == ["a", "a.0"]
        folder.log.append("step", step=2, **folder.write_episodes("two", [forged]))
        with pytest.raises(UserError, match="episode b: its evidence is missing"):
            list(folder.episodes())


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("sao", "agent.max_turns=2 agent.delegation={}", "agent.delegation cannot be used with a critic"),
        ("codex", "agent.delegation={}", "Codex opens no children"),
        ("rao", "agent.delegation= algorithm.child_weight=0.1", "child_weight has no effect"),
        ("rao", "agent.max_turns=1", "needs max_turns above 1"),
        ("rao", "algorithm.group_size=1", "group_size"),
    ],
)
def test_what_cannot_work_is_refused(name, words, message):
    with pytest.raises(UserError, match=message):
        load(name, parse_overrides(words.split()))


def test_the_examples_hook():
    (hook,) = load(ROOT / "examples/recursive/recipe.toml").algorithm.user_hooks()
    group = [tree("a", 1, 0), tree("b", 0, 0)]
    assert hook(group) == "no child succeeded"
    group[1].descendants[0].success = True
    assert hook(group) is None
