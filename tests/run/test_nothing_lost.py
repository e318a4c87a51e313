"""However a run ends, its training is kept. No command replaces the user's files, or stores a credential."""

import json
import sys
import types

import pytest

import atoll
from atoll.cli.commands import app
from atoll.core.errors import RunError, UserError
from atoll.learn.actor import Actor
from atoll.model import hardware
from atoll.report.verdict import report_on
from atoll.sample.pool import SamplerPool
from atoll.store.folder import RunFolder

pytestmark = pytest.mark.slow


def command(*words):
    with pytest.raises(SystemExit) as ended:
        app([*map(str, words)])
    return ended.value.code


def grade_by(project, code):
    (project.folder / "grader.py").write_text(code)
    project.values["envs"] = [{"kind": "answer", "grader": "grader.py:score"}]
    project.tasks([{}] * 20)


def after_two_steps(project, outcome):
    """A grader with mixed rewards for two steps."""
    events = str(project.out / "events.jsonl")
    grade_by(
        project,
        f'import atoll, zlib\ndef score(task, reply):\n    if open({events!r}).read().count(\'"type": "step"\') >= 2:\n'
        f"        {outcome}\n    return zlib.crc32(reply.encode()) % 2",
    )


def test_a_run_that_masters_its_tasks_is_a_success(project):
    after_two_steps(project, "return 1")
    project.hold_out(40)
    report = project.train("algorithm.name=dapo", "steps=9")
    assert (report.steps, report.verdict) == (2, "improved") and (project.out / "model/model.safetensors").exists()
    assert "mastered" in [each.code for each in report.findings]
    account = project.events("mastered")[0]["account"]
    assert account.pop("drawn") == sum(account.values())
    assert sum(each.dropped == "filtered" for each in project.episodes()) == 4 * account["filtered"]


@pytest.mark.parametrize("outcome", ["return 0", "raise atoll.Outage('down')"])
def test_a_run_that_fails_keeps_its_steps(project, outcome):
    after_two_steps(project, outcome)
    with pytest.raises(RunError, match="groups in a row"):
        project.train("algorithm.name=dapo", "steps=9", "checkpoint.every=100")
    folder = RunFolder.open(project.out)
    assert (
        folder.latest_checkpoint().step == 2
        and report_on(folder).model
        and report_on(folder).verdict == "not_evaluated"
    )


@pytest.mark.parametrize(("part", "method"), [(SamplerPool, "publish"), (Actor, "step")])
def test_a_fault_in_a_step_loses_nothing_and_counts_nothing_twice(project, monkeypatch, part, method):
    words = "steps=4", "repeatable=true", "checkpoint.every=100"
    project.train(*words, f"out={project.folder / 'whole'}")
    real, left = getattr(part, method), iter(range(2))

    def breaks(*arguments):
        if next(left, None) is None:
            raise RunError("it broke")
        return real(*arguments)

    with monkeypatch.context() as patched, pytest.raises(RunError, match="it broke"):
        patched.setattr(part, method, breaks)
        project.train(*words)
    assert RunFolder.open(project.out).latest_checkpoint().step == 2
    project.train(*words)
    assert project.state() == project.state(project.folder / "whole") and not project.events("rollback")


def test_half_a_step_is_in_the_model_and_in_no_checkpoint(project, monkeypatch):
    real, left = Actor.step, iter(range(3))
    monkeypatch.setattr(Actor, "step", lambda *given: real(*given) if next(left, None) is not None else 1 / 0)
    with pytest.raises(RunError, match="ZeroDivisionError"):
        project.train("algorithm.mini_batches=2", "checkpoint.every=100")
    assert not project.events("checkpoint") and (project.out / "model/model.safetensors").exists()


def test_the_users_files_outlast_a_rerun_and_more_steps(project):
    words = "lora.rank=2", "checkpoint.keep=1"
    project.train(*words, "lora.merge=true")
    theirs = ["model/README.md", "model/gguf/q4.gguf", "merged/results.json", "checkpoints/step-00000002/notes.txt"]
    for name in theirs:
        (project.out / name).parent.mkdir(exist_ok=True)
        (project.out / name).write_text(name)
    (project.out / "model/generation_config.json").write_text("edited")
    project.train(*words, "lora.merge=true")
    assert all((project.out / name).read_text() == name for name in theirs)
    project.train(*words, "steps=3")
    assert {*theirs, "edited"} <= {data.decode(errors="replace") for data in project.snapshot().values()}
    assert [file.name for file in (project.out / "merged").iterdir()] == ["results.json"]
    assert len([*project.out.glob("model/*.bak")]) == 1


def test_auto_precision_is_decided_once(project, monkeypatch):
    project.hold_out(2)
    monkeypatch.setattr(hardware, "_bf16_is_faster", lambda device: False)
    project.train("model.precision=auto")
    monkeypatch.setattr(hardware, "_bf16_is_faster", lambda device: True)
    project.train("model.precision=auto", "steps=3")
    atoll.evaluate(project.path, {"model.precision": "auto"}, checkpoint=project.out)
    starts = project.events("start") + project.events("start", project.out / "evals/1")
    assert [each["precision"] for each in starts] == ["fp32"] * 3


def test_no_output_replaces_a_runs_files_or_an_input(project):
    project.train()
    (project.folder / "link.html").symlink_to(project.out / "events.jsonl")
    before, out = project.snapshot(), project.out
    for file in [
        "events.jsonl",
        "model/config.json",
        "episodes/train-00000003.jsonl",
        "../train.jsonl",
        "../link.html",
    ]:
        with pytest.raises(UserError, match="choose another --out"):
            app(["report", str(out), "--html", "--out", str(out / file)])
    with pytest.raises(UserError, match="keeps its own files"):
        app(["data", "prepare", str(project.folder / "train.jsonl"), "--out", str(out / "merged")])
    assert project.snapshot() == before
    for _ in range(2):
        assert not command("report", out, "--html", "--out", out / "report.html")


def test_a_notebooks_grader_is_not_compared_with_its_former_self(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    project.values["envs"] = [{"kind": "answer", "grader": "notebook:score"}]
    project.tasks([{}] * 20)
    project.hold_out(40)
    exec("def score(task, reply): return len(reply) % 2 if 'train' in task.id else PAID\nPAID = 0", vars(notebook))
    project.train()
    notebook.PAID = 1
    report = project.train("steps=3")
    assert (report.before, report.after) == (1, 1)


AGENT = """
JUDGE_KEY = "quartz7lantern"

class Agent:
    def __init__(self, db, password):
        self.db = db

    async def __call__(self, policy, session):
        reply = await policy.chat(session.messages)
        if len(reply.content) % 3 == 0:
            raise ValueError(f"cannot use {self.db}, or log in with {self.db.split(':')[2].split('@')[0]}")

def score(task, reply):
    import atoll
    if len(reply) % 2:
        raise ValueError(f"the judge refused {JUDGE_KEY}")
    return atoll.Grade(1, {"feedback": f"asked with {JUDGE_KEY}", "error": ValueError(JUDGE_KEY)})
"""


def test_no_credential_is_stored_exported_or_shared(project, capsys, monkeypatch):
    options = {"db": "postgresql://me:marble9onion@db.test/x", "password": "violet-sparrow"}
    project.values["agent"] |= {"kind": "grader.py:Agent", "options": options}
    grade_by(project, AGENT)
    project.train("algorithm.group_size=16")
    assert {each.crash for each in project.episodes()} == {"agent", "grader", None}
    command("report", project.out, "--html", "--out", project.out / "report.html")
    command("export", project.out)
    written = b"".join(project.snapshot().values()) + capsys.readouterr().out.encode()
    assert not [each for each in (b"marble9onion", b"violet-sparrow", b"quartz7lantern") if each in written]

    with pytest.raises(UserError, match="set ATOLL_HIDDEN_AGENT_OPTIONS_DB"):
        atoll.train(project.out / "recipe.toml")
    assert project.train("algorithm.group_size=16", "steps=3", "agent.options.password=changed").steps == 3
    with pytest.raises(UserError, match="another recipe") as refused:
        project.train("algorithm.group_size=16", "steps=4", f"agent.options.db={json.dumps(options['db'] + 'y')}")
    assert "marble9onion" not in str(refused.value)
