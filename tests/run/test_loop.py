"""Whole runs of a tiny model."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import atoll
from atoll.core.errors import RunError, UserError
from atoll.model.weights import content_hash
from atoll.sample import engine
from tests.support.models import tiny_model

SAO = ("algorithm.name=sao", "algorithm.group_size=1", "algorithm.tasks_per_step=16", "algorithm.critic.lr=1e-3")


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [(), ("max_lag=2",), SAO, (*SAO, "max_lag=1"), (*SAO, "algorithm.name=ppo")],
    ids=lambda words: " ".join(words[::4]),
)
def test_every_algorithm_learns_with_and_without_a_lag(project, words):
    project.hold_out(20)
    report = project.train("steps=20", *words)
    assert (report.verdict, report.policy_changed, report.steps) == ("improved", True, 20)
    assert report.reward_after > report.reward_before + 0.1

    published = project.events("publish")
    assert [event["step"] for event in published] == list(range(21))
    exported = dict(AutoModelForCausalLM.from_pretrained(report.model).named_parameters())
    assert published[-1]["acknowledged"] == content_hash(exported) == project.events("eval")[-1]["weights"]
    lag, lags = project.events("start")[0]["identity"]["max_lag"], set()
    for step in project.events("step"):
        drawn, *fates = step["account"].values()
        assert drawn == sum(fates)
        assert step["gap"].get("0", {"max": 0})["max"] < 1e-4
        lags |= {*map(int, step["gap"])}
    assert max(lags) == lag


@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_5"])
@pytest.mark.parametrize("temperature", [0.3, 2.0])
def test_sampler_and_learner_agree_at_any_temperature(project, models, architecture, temperature):
    project.train(f"model.name={models(architecture)}", f"sampling.temperature={temperature}")
    assert [step["gap"]["0"]["max"] < 1e-3 for step in project.events("step")] == [True, True]


def test_a_sampler_that_keeps_old_weights_stops_the_run(project, monkeypatch):
    monkeypatch.setattr(engine._NetworkReceiver, "__call__", lambda self, part: None)
    with pytest.raises(RunError, match="the sampler serves weights"):
        project.train("max_lag=1")
    assert project.events("stop")[0]["reason"] == "failed" and len(project.events("step")) == 1


def test_the_critic_warms_up_alone(project):
    project.train(*SAO, "steps=3", "algorithm.critic.warmup_steps=2")
    hashes = [event["hash"] for event in project.events("publish")]
    assert hashes[0] == hashes[1] == hashes[2] != hashes[3]
    assert [step["skipped"] for step in project.events("step")] == ["critic warm-up", "critic warm-up", None]


def test_a_step_is_two_critic_updates_then_values_then_one_actor_update(project, monkeypatch):
    from atoll.learn.learner import Learner

    calls = []
    for method in ("step", "score"):

        def spy(self, samples, original=getattr(Learner, method), method=method):  # noqa: B008
            calls.append(f"{type(self).__name__.lower()} {method}")
            return original(self, samples)

        monkeypatch.setattr(Learner, method, spy)
    project.train(*SAO, "steps=1", "algorithm.critic.warmup_steps=0")
    assert calls == ["critic step", "critic step", "critic score", "actor step"]


def test_a_failed_episode_is_left_out_of_its_groups_baseline(project):
    (project.folder / "grader.py").write_text(
        "import atoll\nrewards = iter([1, None, 0, 0])\ndef score(task, reply):\n"
        "    if (reward := next(rewards)) is None: raise atoll.Outage('down')\n    return reward"
    )
    env = 'envs.0={kind="answer", tasks="FOLDER/train.jsonl", grader="FOLDER/grader.py:score"}'
    report = project.train(
        env.replace("FOLDER", str(project.folder)), "steps=1", "algorithm.tasks_per_step=1", "concurrency=1"
    )
    assert [(e.status, e.failure, e.reward) for e in project.episodes()][:2] == [
        ("ok", None, 1),
        ("failed", "grader", None),
    ]
    assert [e.advantage for e in project.episodes()] == pytest.approx([2 / 3, None, -1 / 3, -1 / 3])
    assert "1 of 4 episodes failed (1 grader): Outage: down" in report.findings[0].message


def test_a_failed_group_is_replaced_and_in_an_evaluation_is_unsolved(project):
    project.tasks([{"outage": True}, {}, {}])
    project.tasks([{"outage": True}, {"reward": 1}], "eval_tasks")
    report = project.train("steps=3")
    account = project.events("step")[-1]["account"]
    assert account["trained"] == 6 and account["failed"] >= 2
    assert (report.before, report.after, report.reward_after) == (0.5, 0.5, 1)
    assert sum("the grader broke" in finding.message for finding in report.findings) == 3


@pytest.mark.slow
def test_a_task_that_never_returns_ends_at_the_time_limit(project):
    project.tasks([{"delay": 1e6}] + [{}] * 7)
    report = project.train("steps=1", "algorithm.tasks_per_step=8", "agent.timeout=3")
    assert {(e.task_id == "train0", e.stop, e.status) for e in project.episodes()} == {
        (True, "time", "ok"),
        (False, "turns", "ok"),
    }
    assert "4 of 32 episodes ran out of time" in report.findings[0].message


def test_equal_rewards_are_explained(project):
    project.tasks([{"reward": 0}] * 4)
    report = project.train()
    assert not report.policy_changed and [each.code for each in report.findings] == ["no_signal", "unchanged"]
    with pytest.raises(RunError, match="episodes, .* had reward 0"):  # noqa: RUF043
        project.train("algorithm.drop_equal_groups=true", f"out={project.folder}/other")


def test_the_users_own_credit_and_loss(project):
    (project.folder / "mine.py").write_text(
        "def credit(groups): return {e.id: 3.0 for group in groups for e in group}\n"
        "def loss(rows): return rows.advantages + 0 * rows.logprobs\n"
        "def broken(rows): return rows.nothing\n"
        "def summed(rows): return loss(rows).sum()\n"
    )
    mine = f"{project.folder}/mine.py"
    project.train(f"algorithm.credit={mine}:credit", f"algorithm.loss={mine}:loss")
    assert [step["loss"] for step in project.events("step")] == pytest.approx([3, 3])
    for name, told in [("broken", "no attribute 'nothing'"), ("summed", "each token's loss")]:
        with pytest.raises(RunError, match=told):
            project.train(f"algorithm.loss={mine}:{name}", f"out={project.folder}/other")


def test_an_evaluation_repeats_the_runs_own_and_leaves_its_event_log_alone(project):
    project.hold_out()
    trained = project.train("steps=4", "repeatable=true")
    event_log = (project.out / "events.jsonl").read_bytes()
    base = atoll.evaluate(project.path, {"repeatable": True})
    again = atoll.evaluate(project.path, {"repeatable": True}, checkpoint=project.out)
    assert (base.verdict, base.reward_before, base.after) == ("not_evaluated", trained.reward_before, None)
    assert (again.reward_after, again.gain_ci95) == (trained.reward_after, trained.gain_ci95)
    assert trained.reward_after != trained.reward_before and (project.out / "events.jsonl").read_bytes() == event_log


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("envs.0.tasks=FOLDER/none.jsonl", "none.jsonl: no such file"),
        ("envs.0.tasks=FOLDER/empty.jsonl", "no tasks"),
        ("envs.0.tasks=FOLDER/broken.jsonl", "broken.jsonl, line 2"),
        ("model.name=./none", "no such folder"),
        ("model.name=FOLDER", "no config.json"),
        ("out=FOLDER", "not empty"),
        ("sampling.context=99999", "the model's own limit"),
        ("algorithm.loss=FOLDER/none.py:loss", "no such file"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(project, monkeypatch, word, told):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))
    (project.folder / "empty.jsonl").write_text("\n")
    (project.folder / "broken.jsonl").write_text(json.dumps({"prompt": "a"}) + "\n{oops\n")
    with pytest.raises(UserError, match=told):
        project.train(word.replace("FOLDER", str(project.folder)))
    assert not project.out.exists()


def test_a_checkpoint_is_compared_with_its_own_base_under_the_settings_asked_for(project):
    project.hold_out()
    project.train()
    report = atoll.evaluate(project.path, {"eval.samples": 3}, checkpoint=project.out)
    assert report.policy_changed and [len(curve) for curve in report.pass_at_k.values()] == [3, 3]
    with pytest.raises(UserError, match="another base model"):
        atoll.evaluate(project.path, {"model.name": tiny_model(project.folder / "m", seed=1)}, checkpoint=project.out)
    min(project.out.glob("checkpoints/step-00000002/actor/*")).write_bytes(b"torn")
    with pytest.raises(UserError, match="step-00000002 is damaged"):
        atoll.evaluate(project.path, checkpoint=project.out)


def test_a_reward_outside_the_critics_bins_stops_the_run(project):
    project.tasks([{"reward": -5}])
    with pytest.raises(RunError, match=r"-5 is outside algorithm\.critic\.reward_range"):
        project.train(*SAO, "algorithm.critic.head=hl_gauss")


def test_bf16_trains_and_keeps_fp32_masters(project):
    report = project.train("model.precision=bf16", "max_lag=1")
    assert report.policy_changed and AutoModelForCausalLM.from_pretrained(report.model).dtype == torch.float32
