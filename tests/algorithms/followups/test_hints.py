import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError
from atoll.gateway.render import ChatSettings, Renderer
from tests.support.judges import endpoint


def hints_of(project):
    return [episode.hint for episode in project.episodes() if episode.hint]


def test_a_failing_group_is_rescued_and_no_figure_is_flattered(project, models):
    project.hold_out(2, hint="so")
    report = project.train("hints={}")
    trained = [episode for episode in project.episodes() if episode.split == "train"]
    assert [episode.advantage for episode in trained] == [0, 0, 0, 0, 1, 0] * 4
    assert [episode.hint for episode in trained] == [None, None, None, None, "so", "so"] * 4
    assert len(hints_of(project)) == 8 and len({episode.seed for episode in trained}) == 24
    chat = Renderer.load(models(), ChatSettings())
    assert not any("Hint" in chat.decode(episode.prompt_ids(1)) for episode in trained)
    for step in project.events("step"):
        assert (step["reward"], step["success"], step["episodes"], step["taught"]) == (0, 0, 8, 2)
        assert step["hints"].items() >= {"hinted": 2, "rescued": 2, "episodes": 4, "reward": 0.5}.items()
        assert step["gap"]["0"]["max"] < 1e-4
    assert report.policy_changed and report.after == report.train_reward_last == 0
    assert step["account"].items() >= {"drawn": 4, "trained": 4, "pending": 0}.items()


@pytest.mark.parametrize("words", ["", "algorithm.name=cispo", "algorithm.epochs=2 algorithm.lr=0"])
def test_the_gradient_is_that_of_the_sampled_tokens_after_the_bare_prompt(project, models, words):
    project.train("hints={}", "steps=1", *words.split())
    model, episodes, total = AutoModelForCausalLM.from_pretrained(models(), dtype=torch.float32), project.episodes(), 0
    for episode in (episode for episode in episodes if episode.advantage):
        for index, turn in enumerate(episode.turns):
            ids = torch.tensor(episode.prompt_ids(index) + turn.completion_ids)
            scores = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-len(turn.logprobs) :, 0]
            assert scores.tolist() != pytest.approx(turn.logprobs, abs=1e-4)  # the sampler did see something else
            total -= scores.sum()
    (total / sum(len(turn.completion_ids) for episode in episodes for turn in episode.turns)).backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
    assert project.events("step")[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_each_group_gets_the_first_hint_that_there_is_and_only_if_it_needs_one(project):
    rows = [{"Hint": 7, "tells": True}, {"hint": " ", "tells": True}, {}, {"hint": "no", "rewards": [0, 0.6, 0, 0]}]
    project.tasks([*rows, {"hint": "low", "rewards": [0.5, None, 0.2, 0.2, None, 0.4]}])
    report = project.train("hints.threshold=0.5", "steps=1", "algorithm.tasks_per_step=5")
    hinted = sorted((e.task_id, e.hint, e.advantage) for e in project.episodes() if e.hint and e.status == "ok")
    assert [hint for _, hint, _ in hinted] == ["7", "7", "wrong 0", "wrong 1", "low"]
    assert hinted[-1][2] == pytest.approx(0.1)
    facts = project.events("step")[0]["hints"]
    assert [facts[key] for key in ("hinted", "rescued", "missing", "failed")] == [3, 2, 1, 1]
    assert "no feedback" in facts["cause"] and "no_hint" not in [each.code for each in report.findings]


def test_a_model_writes_the_hint_and_the_next_source_stands_in_for_it(project):
    project.tasks([{"hint": "own", "tells": True}] * 2)
    with endpoint(lambda call: "<think>hm</think> Look. " if "train 0" in call.text else (400, {}, "")) as writer:
        words = ["hints.sources=['model','task']", "hints.models.0.name=m", f"hints.models.0.url={writer.url}"]
        project.train(*words, "steps=1", "hints.rollouts=1", "hints.instructions=Rhyme.")
    assert sorted(hints_of(project)) == ["Look.", "own"]
    call = writer.calls[0]
    assert json.loads(call.text)["feedback"] == "wrong 0" and call.body["messages"][0]["content"].endswith("Rhyme.")


def test_a_rescued_group_is_not_dropped_as_equal(project):
    project.tasks([{"hint": "so"}, {"hint": "so", "rewards": [0] * 6}])
    project.train("hints={}", "algorithm.name=dapo")
    assert {(e.task_id, e.dropped) for e in project.episodes()} == {("train0", None), ("train1", "filtered")}


def test_hints_that_never_help_are_reported(project):
    project.tasks([{"hint": "so", "rewards": [0] * 6}])
    assert "not_rescued" in [finding.code for finding in project.train("hints={}", "steps=1").findings]


def test_with_a_lag_each_trained_group_is_whole_and_judged(project):
    project.tasks([{"hint": "so", "jitter": 0.02}] * 8)
    with endpoint("3") as judge:
        project.train("hints={}", "max_lag=1", "steps=4", "taste.models.0.name=m", f"taste.models.0.url={judge.url}")
    assert [episode.advantage for episode in project.episodes() if not episode.dropped] == [0, 0, 0, 0, 0.5, 0] * 8
    for account in (step["account"] for step in project.events("step")):
        assert account["drawn"] == account["trained"] + account["stale"] + account["pending"]


def test_a_critic_learns_nothing_from_hinted_rollouts(project):
    project.train(
        "hints={}", "algorithm.name=sao", "algorithm.critic.warmup_steps=1", "algorithm.critic.sees_logprobs=true"
    )
    assert all((episode.turns[0].values is None) == bool(episode.hint) for episode in project.episodes())
    assert [e.advantage for e in project.episodes() if e.hint] == [1, 0] * 4


@pytest.mark.slow
def test_a_run_with_hints_and_taste_repeats_across_a_resume_whatever_the_timing(project):
    project.tasks([{"hint": "so", "jitter": 0.01}, {"rewards": [1, 1, 0, 0], "jitter": 0.01}] * 4)
    with endpoint(lambda call: str(len(call.text) % 5 + 1)) as judge:
        words = ["repeatable=true", "concurrency=7", "algorithm.tasks_per_step=4", "hints={}"]
        words += ["taste.models.0.name=m", f"taste.models.0.url={judge.url}"]
        project.train(*words, "steps=1")
        project.train(*words, "steps=3", "taste.models.0.timeout=99")
        project.train(*words, "steps=3", f"out={project.folder}/unbroken")
        assert project.state() == project.state(project.folder / "unbroken")
        assert project.episodes() == project.episodes(project.folder / "unbroken")
        with pytest.raises(UserError, match=r"taste\.models\.0\.name was 'm'"):
            project.train(*words, "steps=4", "taste.models.0.name=other")


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("hints.sources=['model']", r"needs \[\[hints.models\]\]"),
        ("hints.models.0.name=m", "no effect unless"),
        ("hints.instructions=So.", "no effect unless"),
        ("hints.sources=['task','task']", "twice"),
        ("hints.sources=[]", "at least 1"),
        ("hints.rollout=3", "did you mean hints.rollouts"),
        ("taste.model=m", r"did you mean \[\[taste.models"),
        ("taste={}", "taste.models is missing"),
        ("taste.models.name=m", r"count from 0: taste\.models\.0"),
        ("taste.models.0.name=m taste.floor=1", "less than 1"),
        ("taste.models.0.name=m taste.models.0.url=127.0.0.1:8000", "base URL"),
        ("taste.models.0.name=m taste.models.0.url=http://me:sk-1@127.0.0.1", "holds a password"),
        ("taste.models.0.name=m taste.models.0.key_variable=sk-1", "not its value"),
        ("taste.models.0.name=m taste.models.0.options.stream=true", "cannot set stream"),
        ("hints={} algorithm={name='distill',teacher='t',on_policy=true}", "does not learn from rewards"),
    ],
)
def test_a_mistake_is_named(project, words, told):
    with pytest.raises(UserError, match=told) as raised:
        load(project.path, parse_overrides(words.split()))
    assert "sk-1" not in str(raised.value)


def test_hints_from_tasks_that_have_none_are_refused(project):
    project.tasks([{}])
    with pytest.raises(UserError, match="no training task has a `hint`"):
        project.train("hints.sources=['task']")
