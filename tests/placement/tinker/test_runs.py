"""Whole runs, through the real SDK."""

import json
from statistics import fmean

import peft
import pytest

import atoll
from atoll.core.errors import RunError, UserError
from atoll.model.weight_probe import PROBE
from tests.support import tensors
from tests.support.models import tiny_model
from tests.support.tinker import KEY

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """No adapter is on the output layer, so its weights must be large enough for the policy to become sure."""
    folder = tiny_model(tmp_path_factory.mktemp("sharp"), initializer_range=0.4, num_hidden_layers=1)
    return lambda: folder


def test_a_run_learns_and_leaves_an_adapter(project, stand_in):
    project.values["sampling"]["max_tokens"] = 1
    project.tasks([{"prompt": "go"}] * 30)
    project.hold_out(2)
    stand_in.faults["asample"] = [None, "error"]  # the first after the probe
    report = project.train("steps=10", "algorithm.group_size=8", "checkpoint.every=2")

    steps, (first, *_) = project.events("step"), project.events("eval")
    rewards = [step["reward"] for step in steps]
    assert report.policy_changed and rewards[0] < 0.7 and fmean(rewards[-3:]) > 0.85
    assert max(step["gap"]["0"]["max"] for step in steps) < 1e-3
    assert [episode.failure for episode in project.episodes() if episode.failure] == ["sampler"]
    assert len(stand_in.states) == 3 and stand_in.finished == ["success"] and "telemetry" not in stand_in.calls
    assert not any(KEY.encode() in content for content in project.snapshot().values())
    assert not any(KEY in str(episode.detail) for episode in project.episodes())

    state = json.loads(max(project.out.glob("checkpoints/*/actor/tinker.json")).read_text())
    model = peft.AutoPeftModelForCausalLM.from_pretrained(project.out / "model")
    assert tensors.flat_logprobs(model, PROBE, range(1, 33)).tolist() == pytest.approx(state["probe"], abs=1e-4)
    assert (project.out / "model/tokenizer.json").exists() and not list(project.folder.rglob("outside.json"))

    atoll.evaluate(project.path, {"out": project.folder / "again"}, checkpoint=project.out)
    again, last = project.events("eval", project.folder / "again")[-1], project.events("eval")[-1]
    assert (again["weights"], again["reward"]) == (last["weights"], last["reward"])
    assert last["weights"] != first["weights"]


def test_a_resumed_run_ends_with_the_same_weights(project, stand_in):
    words = ("algorithm.lr_warmup=3", "checkpoint.every=1", "algorithm.kl=0.1", "steps=3")
    project.train(*words, f"out={project.folder / 'unbroken'}")
    unbroken = list(stand_in.states.values())[-1][0].state_dict()
    stand_in.faults["optim_step"] = [None, None, "error"]
    with pytest.raises(RunError, match="Tinker failed to train"):
        project.train(*words)
    project.train(*words)
    assert project.events("start")[-1]["resumed"] == 2
    assert stand_in.finished == ["success", "errored", "success"]
    resumed = list(stand_in.states.values())[-1][0].state_dict()
    assert max((resumed[name] - weight).abs().mean() for name, weight in unbroken.items()) < 1e-5


def test_a_run_with_a_lag_and_no_learning_rate_is_unchanged(project, stand_in):
    stand_in.noise = 0.01
    assert not project.train("algorithm.lr=0", "max_lag=1", "steps=3").policy_changed
    assert stand_in.gradients and len({event["hash"] for event in project.events("publish")}) == 1


def test_a_stale_sampler_stops_the_run(project, stand_in):
    stand_in.stale = True
    with pytest.raises(RunError, match="does not serve version"):
        project.train()
    assert len({event["hash"] for event in project.events("publish")}) == 1


@pytest.mark.parametrize("key", ["tml-another", "no-prefix"])
def test_a_bad_key(project, stand_in, monkeypatch, key):
    monkeypatch.setenv("TINKER_API_KEY", key)
    with pytest.raises(UserError, match="check TINKER_API_KEY") as caught:
        project.train()
    assert key not in str(caught.value)


def test_a_model_or_a_context_that_is_not_on_offer(project, stand_in, monkeypatch):
    monkeypatch.setattr("tests.support.tinker.CONTEXT", 100)
    with pytest.raises(UserError, match=r"context of 100 tokens: set sampling\.context"):
        project.train()
    stand_in.name = "other/model"
    with pytest.raises(UserError, match=r"does not offer .*, but other/model"):
        project.train()


def test_dpo_starts_at_ln_2_and_learns(project, stand_in):
    pairs = [{"chosen": "yes", "rejected": "never"}] * 4
    project.values["algorithm"] = {"name": "dpo", "tasks_per_step": 2, "lr": 1e-3}
    project.values["envs"][0] = {"kind": "file"}
    project.tasks(pairs)
    project.tasks(pairs, "eval_tasks")
    report = project.train("agent=", "sampling=")
    assert project.events("step")[0]["loss"] == pytest.approx(0.6931, abs=1e-3)
    assert report.policy_changed and report.held_out["after"]["preference_accuracy"] == 1
