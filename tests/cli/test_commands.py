import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import openai
import pytest

from atoll.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def atoll(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["atoll", *map(str, words)])
        status = 0
        try:
            main()
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_help_imports_nothing_heavy():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "atoll", "--help"], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "train" in run.stdout and "cyclopts" in imported
    assert not imported & {"torch", "transformers", "numpy", "pydantic", "pyarrow"}


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "eval",
        "report",
        "gate",
        "export",
        "recipes",
        "doctor",
        "serve",
        "syncer",
        "cloud launch",
        "data check",
        "critic pretrain",
        "critic eval",
    ],
)
def test_each_command_has_help(atoll, command):
    status, out, _ = atoll(*command.split(), "--help")
    assert status == 0 and f"atoll {command}" in out


def test_train_report_and_export(atoll, project):
    project.hold_out()
    status, out, progress = atoll("train", project.path, "steps=3")
    assert status == 0 and "95% interval" in out and f"{project.out}/model" in out and "Step 3/3" in progress
    assert atoll("report", project.out)[1] == out
    report = json.loads(atoll("report", project.out, "--json")[1])
    assert report.keys() >= {"verdict", "policy_changed", "steps", "before", "after", "gain", "gain_ci95", "findings"}

    episodes = [json.loads(line) for line in atoll("export", project.out)[1].splitlines()]
    assert [e["split"] for e in episodes] == ["eval"] * 24 + ["train"] * 24 + ["eval"] * 24
    fields = {"id", "task_id", "group", "step", "status", "failure", "reward", "advantage", "parent", "depth"}
    assert all(e.keys() >= fields for e in episodes) and len({e["id"] for e in episodes}) == 72
    episode = next(e for e in episodes[24:] if len(e["turns"]) == 2 and e["step"] == 3)
    first, second = episode["turns"]
    sampled = first["prompt_ids"] + first["completion_ids"]
    assert second["prompt_ids"][: len(sampled)] == sampled and second["policy_version"] == 2
    assert len(second["logprobs"]) == len(second["completion_ids"]) and "text" in second
    assert not [file for file in project.out.rglob("*") if file.suffix in (".pt", ".bin", ".pkl")]

    status, out, _ = atoll("eval", project.out / "recipe.toml", "--checkpoint", project.out, "--json")
    assert status == 0 and json.loads(out)["before"] == report["before"]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("train quikstart", "did you mean quickstart"),
        ("train quickstart step=3", "did you mean steps"),
        ("train terminal-bench", "set envs.0.tasks"),
        ("eval terminal-bench", "set envs.0.eval_tasks"),
        ("train", "RECIPE"),
        ("trian", "trian"),
        ("report nowhere", "no such folder"),
        ("export .", "no events.jsonl"),
        ("recipes none", "quickstart"),
        ("serve ./none", "no such folder"),
        ("critic eval sao --critic none", "--episodes"),
    ],
)
def test_a_mistake_exits_2_with_one_line(atoll, tmp_path, monkeypatch, words, told):
    monkeypatch.chdir(tmp_path)
    status, out, error = atoll(*words.split())
    assert (status, out, error.count("\n"), os.listdir()) == (2, "", 1, []) and told in error


def test_a_failed_run_exits_1(atoll, project):
    project.tasks([{"crash": True}])
    status, _, error = atoll("train", project.path)
    assert status == 1 and "the grader broke" in error
    assert "the grader broke" in atoll("report", project.out)[1]


def test_edited_episodes_are_refused(atoll, project):
    project.train()
    file = project.out / "episodes/train-00000002.jsonl"
    file.write_text(file.read_text(), newline="\r\n")
    assert atoll("export", project.out)[0] == 0
    file.write_text(file.read_text().replace('"success":false', '"success":true', 1))
    status, _, error = atoll("export", project.out)
    assert status == 2 and "train-00000002.jsonl is damaged or was edited" in error


def test_doctor(atoll, project):
    assert atoll("doctor")[0] == atoll("doctor", project.path, "envs.0.threshold=2")[0] == 0
    status, out, _ = atoll("doctor", project.path)
    assert status == 1 and "an empty reply is a success" in out
    status, out, _ = atoll("doctor", project.path, "sampling.context=16")
    assert status == 1 and "FAIL  context" in out and not project.out.exists()


@pytest.mark.slow
def test_a_terminal_gets_a_live_panel_that_text_cannot_steer(project):
    project.tasks([{"prompt": "[bold]wipe \x1b]0;title\x07"}])
    ours, theirs = pty.openpty()
    command, env = [sys.executable, "-m", "atoll", "train", project.path], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as process, open(ours, "rb", 0) as screen:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while more := screen.read(4096):
                shown += more
        process.wait()
    assert process.returncode == 0 and b"\x1b]0;" not in shown
    assert all(part in shown for part in (b"Step 2/2", b" left", b"Reward", b"[bold]wipe"))


@pytest.mark.slow
def test_serve_answers_with_the_real_model():
    command = [sys.executable, "-m", "atoll", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--temperature", "0"]
    command += ["--precision", "fp32"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = openai.OpenAI(base_url=process.stdout.readline().split()[-1] + "/v1", api_key="any")
            reply = client.responses.create(model="m", input="What is the capital of France?", max_output_tokens=16)
            assert "Paris" in reply.output_text
            for nearly_greedy in ({"temperature": 1e-40}, {"temperature": 2, "top_p": 1e-300}):
                ask = {"model": "m", "input": "What is the capital of France?", "max_output_tokens": 16}
                assert client.responses.create(**ask, **nearly_greedy).output_text == reply.output_text
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which atoll's wheel is installed. The source that it was built from is gone."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "runs"))
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", "./source"]
    subprocess.run(install, cwd=folder, check=True)
    shutil.rmtree(folder / "source")
    return folder / "site"


def run_installed(site, folder, *command):
    env = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


SCRIPT = """
import sys, atoll

rows = [{"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(8)]
correct = lambda task, reply: task.data["answer"] in reply

def brief(task, reply):
    return 1 / (1 + len(reply))

report = atoll.train({
    "out": "runs/mine", "steps": 2, "model": {"name": sys.argv[1]}, "sampling": {"max_tokens": 4},
    "envs": [{"kind": "answer", "tasks": rows[2:], "eval_tasks": rows[:2], "grader": [correct, brief]}],
})
print(atoll.__file__, report.steps, report.tasks, report.policy_changed, *report.graders, sep="\\n")
"""


@pytest.mark.slow
def test_a_script_trains_on_its_own_objects_from_a_wheel_outside_the_checkout(site, project):
    (project.folder / "script.py").write_text(SCRIPT)
    printed = run_installed(site, project.folder, sys.executable, "script.py", project.values["model"]["name"])
    assert printed.splitlines() == [str(site / "atoll/__init__.py"), "2", "2", "True", "lambda", "brief"]


@pytest.mark.slow
def test_the_quickstart_runs_from_a_wheel_outside_the_checkout(site, tmp_path):
    words = "steps=2", "eval=", "envs.0.eval_tasks=", "envs.0.hold_out=0", "model.precision=fp32"
    run_installed(site, tmp_path, site / "bin/atoll", "train", "quickstart", *words)
    events = [json.loads(line) for line in (tmp_path / "runs/quickstart/events.jsonl").read_text().splitlines()]
    steps = [event for event in events if event["type"] == "step"]
    assert len(steps) == 2 and all(0 < step["reward"] < 1 and step["gap"]["0"]["max"] < 1e-3 for step in steps)
    assert all(step["computed_tokens"] * 5 < step["flat_tokens"] for step in steps)
    shutil.rmtree(tmp_path / "runs")
