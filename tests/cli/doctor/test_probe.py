"""`atoll doctor --probe`, on a tiny model."""

import json
import re
import signal
import tempfile

import pytest

from atoll.algorithms.grpo import Grpo
from atoll.cli.commands import app
from atoll.cli.doctor import learning_rate, probe
from atoll.core.errors import UserError
from atoll.learn.learner import Learner


@pytest.fixture
def doctor(project, capsys, monkeypatch):
    """Its exit code, and its lines by name. It must leave no file, here or among the temporary ones."""

    def run(*words):
        (scratch := project.folder / "scratch").mkdir(exist_ok=True)
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as ended:
            app(["doctor", str(project.path), *words, "--probe"])
        assert not project.out.exists() and not list(scratch.glob("atoll*"))
        lines = re.findall(r"(?m)^(ok|FAIL) +(.+?)  +(.*)$", capsys.readouterr().out)
        return ended.value.code, {name: f"{state} {detail}" for state, name, detail in lines}

    return run


@pytest.mark.slow
def test_each_environment_is_judged_alone(project, doctor):
    for name, row in {"flat": {"reward": 0}, "easy": {"reward": 1}, "broken": {"outage": True}}.items():
        (project.folder / f"{name}.jsonl").write_text(json.dumps({"prompt": name, **row}))
        project.values["envs"].append(project.values["envs"][0] | {"name": name, "tasks": f"{name}.jsonl"})
    project.hold_out(2, prompt="train 3")
    code, lines = doctor("envs.0.name=good")
    assert code == 1 and lines["signal in good"].startswith("ok rewards differ within")
    assert re.match(r"FAIL No signal: every reward in 24 groups was 0\. .*envs\.1\.tasks", lines["signal in flat"])
    assert "envs.2.tasks to harder ones" in lines["signal in easy"]
    assert lines["signal in broken"] == "FAIL all 96 episodes failed" and "the grader broke" in lines["failures"]
    assert "2 held out, of which 2 are also trained on" in lines["tasks"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ((), 1),
        (("algorithm.epochs=2",), 2),
        (("algorithm.tasks_per_step=10", "concurrency=8"), 5),
        (("algorithm.name=sao", "algorithm.group_size=1", "algorithm.tasks_per_step=8"), 3),
    ],
)
def test_the_time_of_a_step_counts_every_update(doctor, monkeypatch, words, seconds):
    """On a clock that only updates move, by a second each."""

    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    def step(self, samples, real=Learner.step):
        update = real(self, samples)
        clock.now += not update.skipped
        return update

    monkeypatch.setattr(probe, "time", clock := Clock())
    monkeypatch.setattr(Learner, "step", step)
    code, lines = doctor(*words, "steps=60", "envs.0.threshold=2")
    assert code == 0 and f"about {seconds}.0 s" in lines["step time"] and f"0:0{seconds}:00 for" in lines["step time"]


def test_rows_of_a_file_need_no_rewards(project, doctor):
    project.values |= {"algorithm": {"name": "sft"}, "envs": [{"kind": "file"}]}
    del project.values["sampling"], project.values["agent"]
    project.tasks([{"completion": "yes"}] * 8)
    code, lines = doctor()
    assert (code, lines["signal in file"]) == (0, "ok sft needs no rewards") and "step time" in lines


def test_there_must_be_something_to_probe(project):
    project.hold_out(2)
    for words in ([], [str(project.path), "envs.0.tasks="]):
        with pytest.raises(UserError, match="--probe needs a recipe with tasks"):
            app(["doctor", *words, "--probe"])


@pytest.mark.slow
def test_the_recommended_rate_does_not_depend_on_the_trial(doctor, monkeypatch):
    """And a step at that rate moves the policy about as far as intended."""
    monkeypatch.setattr(learning_rate, "TARGET_KL", 1e-3)

    def trial(lr):
        line = doctor(f"algorithm.lr={lr}", "repeatable=true")[1]["learning rate"]
        rate, divergence = map(float, re.search(r"step at (\S+) .* KL of (\S+)", line).groups())
        return line, divergence, rate * (1e-3 / divergence) ** 0.5

    line, _, recommended = trial(1e-7)
    assert "step at 1e-05" in line and "may learn slowly" in line
    line, divergence, _ = trial(recommended)
    assert "is near the recommended" in line and divergence == pytest.approx(1e-3, rel=0.5)
    assert "may collapse" in trial(recommended * 10)[0]


@pytest.mark.parametrize(("warmup", "rate"), [(0, "1e-06"), (2, "3e-06"), (100, "4e-06")])
def test_a_warm_up_allows_a_higher_rate(warmup, rate):
    (check,) = learning_rate.check_rate(Grpo(lr=1e-5, lr_warmup=warmup), 100 * learning_rate.TARGET_KL)
    assert check.detail.startswith(f"set algorithm.lr = {rate}, since at 1e-05 the policy may collapse")


@pytest.mark.parametrize(
    ("lr", "told"),
    [
        (2e-5, "set algorithm.lr = 2e-04, since"),
        (1e-4, "algorithm.lr = 0.0001 is near"),
        (1e-3, "set algorithm.lr = 3e-04"),
    ],
)
def test_little_momentum_allows_less_and_a_rate_is_raised_only_to_the_safe_one(lr, told):
    algorithm = Grpo(lr=lr, lr_warmup=18, adam_betas=(0.5, 0.99))
    (check,) = learning_rate.check_rate(algorithm, learning_rate.TARGET_KL * (lr / 2e-4) ** 2)
    assert check.detail.startswith(told)
