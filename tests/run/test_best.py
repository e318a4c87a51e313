"""The best checkpoint outlasts retention, kills, resumes and moves, in whole runs of a tiny model."""

import pytest

import atoll
from atoll.cli.save import save_model
from atoll.cli.text import describe_report
from atoll.core.errors import RunError, UserError
from atoll.run import evaluation
from atoll.run.best import BestKeeper
from atoll.store import mirror
from atoll.store.names import open_weights
from atoll.store.places import open_run

WORDS = ("eval.every=1", "eval.samples=1", "checkpoint.keep=1", "checkpoint.every=100")


@pytest.fixture(autouse=True)
def peaks_at_step_2(project, monkeypatch):
    """Whatever the weights, the held-out reward rises until step 2, and then falls."""
    finish = evaluation.Evaluation.finish

    async def scripted(self):
        for episode in (episode for group in self.scheduler.groups.values() for episode in group):
            episode.reward = 1 / (1 + abs(self.weights.version - 2))
            episode.success = False
        return await finish(self)

    monkeypatch.setattr(evaluation.Evaluation, "finish", scripted)
    monkeypatch.setattr(mirror, "INTERVAL", 0.02)
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    project.hold_out(6)


def kept(out):
    return [int(name.removeprefix("step-")) for name in open_run(out).kept_checkpoints()]


def test_it_outlasts_retention_and_a_resume(project):
    project.train(*WORDS, "steps=3")
    report = project.train(*WORDS, "steps=4")
    assert kept(project.out) == [2, 4]
    assert (report.best["step"], report.best["tasks"], report.tasks) == (2, 3, 6)
    assert (report.best["reward_gain"], report.gain) == (pytest.approx(2 / 3), 0)
    assert "on the 3 held-out tasks that did not choose it: +0.667" in describe_report(report)


@pytest.mark.slow
def test_it_has_the_evaluated_weights_and_is_never_measured_on_the_tasks_that_chose_it(project):
    project.train(*WORDS, "steps=3")
    best = project.out / "checkpoints/best"
    by_checkpoint = atoll.evaluate(project.path, checkpoint=best)
    assert by_checkpoint.served["hash"] == project.events("eval")[2]["weights"]
    by_name = atoll.evaluate(project.path, {"model.name": str(best)})
    assert project.events("eval", by_name.out)[0]["weights"] == by_checkpoint.served["hash"]
    by_step = atoll.evaluate(project.path, checkpoint=project.out / "checkpoints/step-2")
    latest = atoll.evaluate(project.path, checkpoint=project.out)
    assert [each.tasks for each in (by_checkpoint, by_name, by_step, latest)] == [3, 3, 3, 6]
    chose = project.events("best")[-1]["rows"]
    assert project.events("eval", by_name.out)[0]["trained_on"] == [row in chose for row in range(6)]

    save_model(str(best), project.folder / "best")
    card = (project.folder / "best/README.md").read_text()
    assert "by 2 steps" in card and "| Held-out tasks | 3 |" in card


def test_a_crash_between_its_checkpoint_and_its_event_loses_nothing(project, monkeypatch):
    record = BestKeeper._record

    def crash(self, best):
        if best["step"] == 2:
            raise RunError("killed")
        record(self, best)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="killed"):
        patch.setattr(BestKeeper, "_record", crash)
        project.train(*WORDS, "steps=3")
    assert open_weights(project.out / "checkpoints/best").checkpoint.step == 1
    assert project.train(*WORDS, "steps=3").best["step"] == 2
    assert kept(project.out) == [2, 3]


def test_a_damaged_best_is_trained_again(project):
    project.train(*WORDS, "checkpoint.keep=2")
    (project.out / "checkpoints/step-00000002/actor/weights.safetensors").write_bytes(b"")
    assert project.train(*WORDS, "steps=3").best["step"] == 2
    assert open_weights(project.out / "checkpoints/best").checkpoint.step == 2


@pytest.mark.slow
def test_an_evaluation_in_the_background_chooses_it_too(project):
    project.train(*WORDS, "steps=4", "checkpoint.every=1", "eval.sampler.kind=embedded")
    assert kept(project.out) == [2, 4]


@pytest.mark.slow
def test_a_url_keeps_it_when_another_machine_resumes(project, monkeypatch):
    url = f"file://{project.folder}/remote"
    project.train(*WORDS, "steps=3", f"out={url}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "another machine"))
    report = project.train(*WORDS, "steps=4", f"out={url}")
    assert kept(url) == [2, 4] and open_weights(f"{url}/checkpoints/best").checkpoint.step == report.best["step"] == 2
    card = (project.folder / "remote/model/README.md").read_text()
    assert "by 4 steps" in card and "**Inconclusive.**" in card


def test_new_evaluation_settings_leave_the_earlier_best_where_it_is(project):
    project.train(*WORDS, "steps=3")
    assert project.train(*WORDS, "steps=4", "eval.samples=2").best["step"] == 3
    assert kept(project.out) == [2, 3, 4]


def test_it_can_be_turned_off(project):
    assert project.train(*WORDS, "steps=3", "checkpoint.best=false").best is None
    assert kept(project.out) == [3]
    with pytest.raises(UserError, match="has no best checkpoint"):
        atoll.evaluate(project.path, checkpoint=project.out / "checkpoints/best")
    with pytest.raises(UserError, match=r"no effect without eval\.every"):
        project.train("checkpoint.best=true")


def test_held_out_rows_choose_by_their_loss_and_give_no_figure(project):
    project.values |= {"algorithm": {"name": "sft", "tasks_per_step": 2, "lr": 0.1}, "envs": [{"kind": "file"}]}
    del project.values["sampling"], project.values["agent"]
    project.tasks([{"completion": "aaaa"}] * 4)
    project.hold_out(2, completion="abcd")
    report = project.train("steps=5", "eval.every=1", "checkpoint.keep=1")
    losses = {event["step"]: event["measures"]["loss"] for event in project.events("held_out")[1:]}
    assert report.best["step"] == min(losses, key=losses.get) < 5
    assert (report.best["tasks"], report.best["after"], kept(project.out)) == (0, None, [report.best["step"], 5])
