import random
import resource
import shutil
import signal
import time
from collections import Counter

import pytest

import atoll
from atoll.cli.doctor.checks import examine
from atoll.config.load import load
from atoll.core.errors import UserError
from atoll.report.verdict import report_on
from atoll.store.checkpoints import Checkpoints, CheckpointSettings
from atoll.store.folder import RunFolder
from tests.support.runs import kill

EXACT = ("repeatable=true", "algorithm.name=sao", "algorithm.critic.warmup_steps=1", "algorithm.critic.lr=1e-3")
EXACT += ("algorithm.lr_warmup=3",)


def unbroken(project, *words):
    project.train(*words, f"out={project.folder}/unbroken")
    return project.state(project.folder / "unbroken")


@pytest.mark.slow
def test_four_steps_equal_two_and_two(project):
    project.hold_out()
    project.train(*EXACT, "steps=2")
    halfway = project.state()
    report = project.train(*EXACT, "steps=4")
    assert project.state() == unbroken(project, *EXACT, "steps=4") and report.steps == 4
    assert len(halfway) == 4 and not halfway.items() & project.state().items()


def test_a_finished_run_is_not_trained_again(project):
    project.hold_out()
    assert project.train() == project.train()
    assert len(project.events("step")) == len(project.events("eval")) == 2


@pytest.mark.slow
def test_after_kill_9_the_same_command_ends_with_the_very_same_weights(project):
    project.tasks([{"delay": 0.05}] * 20)
    words = (*EXACT, "steps=9", "checkpoint.every=4")
    process = project.start(*words)
    project.wait_for(process, "step", 6)
    kill(process)
    assert "unfinished" in [finding.code for finding in report_on(RunFolder.open(project.out)).findings]
    project.train(*words)
    assert [event["step"] for event in project.events("rollback")] == [4]
    assert [event["step"] for event in project.events("step")] == list(range(1, 10))
    assert project.state() == unbroken(project, *words)
    assert project.episodes() == project.episodes(project.folder / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_kills_with_episodes_in_flight_lose_and_repeat_no_task(project, seed):
    rng = random.Random(seed)
    project.tasks([{"delay": rng.choice([0.02, 0.1, 0.4])} for _ in range(40)])
    words = ("steps=20", "max_lag=20", "concurrency=12", "checkpoint.every=2")
    for step in (rng.randint(3, 6), rng.randint(9, 12)):
        process = project.start(*words)
        project.wait_for(process, "step", step)
        time.sleep(rng.random() * 0.1)
        kill(process)
        assert project.events("step")[-1]["account"]["pending"]
    project.train(*words)
    assert Counter(episode.task_id for episode in project.episodes()) == {f"train{n}": 4 for n in range(40)}
    account = project.events("step")[-1]["account"]
    assert account == {"drawn": 40, "trained": 40, "filtered": 0, "failed": 0, "stale": 0, "pending": 0}


@pytest.mark.slow
def test_ctrl_c_saves_and_a_second_run_is_refused_meanwhile(project):
    project.tasks([{"delay": 0.1}] * 20)
    words = (*EXACT, "checkpoint.every=1000")
    process = project.start(*words, "steps=1000", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    project.wait_for(process, "step", 2)
    with pytest.raises(UserError, match="in use by another run"):
        project.train(*words)
    process.send_signal(signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "The same command resumes" in output and "Traceback" not in output
    step = project.events("step")[-1]["step"]
    assert [event["step"] for event in project.events("checkpoint")] == [step]
    project.train(*words, f"steps={step + 1}")
    assert project.state() == unbroken(project, *words, f"steps={step + 1}")


@pytest.mark.slow
@pytest.mark.parametrize("room", [6_000, 100_000], ids=["for the event log", "for a checkpoint"])
def test_a_disk_with_no_room(project, room):
    project.train(*EXACT, "steps=2")
    # A limit on the size of a file cuts a write short just as a full disk does.
    process = project.start(
        *EXACT, "steps=6", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    output = process.communicate()[0]
    assert process.returncode == 1 and "the same command resumes" in output and "Traceback" not in output
    project.train(*EXACT, "steps=6")
    assert project.state() == unbroken(project, *EXACT, "steps=6") and not list(project.out.rglob("*.partial"))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(project):
    words = (*EXACT, "steps=4", "checkpoint.every=1")
    project.train(*words)
    whole = project.state()
    assert sorted(path.name[-1] for path in (project.out / "checkpoints").iterdir()) == ["3", "4"]
    min(project.out.glob("checkpoints/step-00000004/critic/*")).write_bytes(b"torn")
    project.train(*words)
    assert project.state() == whole and project.events("start")[-1]["resumed"] == 3


def test_a_checkpoint_whose_step_was_torn_off_the_event_log_is_not_used(project):
    words = (*EXACT, "steps=2", "checkpoint.every=1")
    project.train(*words)
    whole, event_log = project.state(), project.out / "events.jsonl"
    event_log.write_bytes(event_log.read_bytes().rpartition(b'"step", ')[0])
    there = []
    project.train(
        *words, watcher=lambda event, _: event["type"] == "step" and there.extend(event_log.parent.glob("*/step-*"))
    )
    assert project.state() == whole and [event["step"] for event in project.events("step")] == [1, 2]
    assert [path.name for path in there] == ["step-00000001"]  # or a kill at that moment would bring the other back


@pytest.mark.parametrize(
    ("word", "told"),
    [("algorithm.lr=1", r"algorithm\.lr was 0\.01, now 1"), ("seed=1", "seed was 0"), ("steps=1", "already at step 2")],
)
def test_another_recipe_is_refused_by_name_and_overwrites_nothing(project, word, told):
    project.train()
    before = project.snapshot()
    with pytest.raises(UserError, match=told):
        project.train(word)
    project.tasks([{}] * 21)
    with pytest.raises(UserError, match=r"envs\.0\.tasks has other tasks"):
        project.train()
    assert project.snapshot() == before


def test_a_resume_may_add_an_evaluation_and_gets_the_base_policys_too(project):
    project.train("steps=6")
    project.hold_out()
    report = project.train("steps=7", "concurrency=3", "eval.samples=2", "learner.micro_batch_tokens=30")
    assert project.events("eval")[0]["weights"] == project.events("publish")[0]["hash"]
    assert report.reward_after > report.reward_before and report.steps == 7


def test_a_project_may_move_and_an_edited_grader_gets_a_new_baseline(project, models, tmp_path_factory):
    project.values["envs"][0] = {"kind": "answer", "tasks": "train.jsonl", "grader": "grader.py:score"}
    project.values["model"]["name"] = shutil.copytree(models(), project.folder / "model").name
    project.hold_out(20)
    (project.folder / "grader.py").write_text("def score(task, reply): return 0.0")
    assert project.train().before == 0
    moved = shutil.copytree(project.folder, tmp_path_factory.mktemp("moved") / "project")
    (moved / "grader.py").write_text("def score(task, reply): return 1.0")
    report = atoll.train(moved / "recipe.toml", {"steps": 3})
    assert (report.steps, report.before, report.gain, len(project.events("step", moved / "run"))) == (3, 1, 0, 3)


def test_without_its_checkpoints_a_trained_model_is_not_overwritten(project):
    project.train()
    shutil.rmtree(project.out / "checkpoints")
    before = project.snapshot()
    for attempt in (project.train, lambda: examine(load(project.path))):
        with pytest.raises(UserError, match="its checkpoints are gone"):
            attempt()
    assert project.snapshot() == before


@pytest.mark.slow
def test_a_stop_saves_even_if_nobody_reads_the_output(project):
    project.train()
    process = project.start("steps=100000", "checkpoint.every=100000")
    project.wait_for(process, "step", 4)
    process.stdout.close()
    process.terminate()
    assert process.wait() == 130
    assert project.events("checkpoint")[-1]["step"] == project.events("step")[-1]["step"]
    assert report_on(RunFolder.open(project.out)).model is None  # what is there is of step 2


def test_checkpoints_cost_under_a_twentieth_of_the_time(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def write(folder):
        clock[0] += 3

    checkpoints, spent = Checkpoints(tmp_path, CheckpointSettings(), 0, 10**9), 0
    for step in range(1, 2000):
        clock[0] += 1
        spent += checkpoints.save(step, {}, write) if checkpoints.due(step) else 0
    assert 0.03 < spent / clock[0] < 0.05


def test_a_checkpoint_is_not_evaluated_under_another_adapter(project):
    project.hold_out(2)
    project.train("steps=1")
    with pytest.raises(UserError, match="another adapter"):
        atoll.evaluate(project.path, {"lora.rank": 4}, checkpoint=project.out)
