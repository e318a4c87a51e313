import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from atoll.cli import cloud
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import RunError, UserError
from atoll.placement.cloud import islands, sky
from atoll.placement.cloud.jobs import make_job
from atoll.report.verdict import report_on
from atoll.store.places import open_run
from tests.support import s3
from tests.support.parts import require

SKY = Path(__file__).parents[3] / ".tools/sky/bin/python"
OUT = "out=s3://bucket/runs/mine"
LARGE = (OUT, "cloud.nodes=2", "cloud.gpus=H100:8", "cloud.spot=true", "cloud.providers=['gcp','aws/us-east-1']")
LARGE += ("cloud.resources.disk_size=500", "cluster.learner_ranks=8", "sampler.kind=vllm", "secrets=['JUDGE_KEY']")
SECRETS = {"JUDGE_KEY": "hunter2-a", "ATOLL_SECRET": "hunter2-b", "AWS_SECRET_ACCESS_KEY": "hunter2-c"}
NASTY = 'it\'s $(touch pwned) `touch pwned` $HOME \\ "é"\nEOF\n'


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in (SECRETS | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "OTHER_KEY": "x"}).items():
        monkeypatch.setenv(name, value)


def program(folder, name, script):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)


def test_a_dry_run_prints_the_task_and_no_secret(project, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (project.folder / ".env").write_text("private")
    cloud.launch(str(project.path), *LARGE, "steps=77", "envs.0.eval_tasks=gs://bucket/test.jsonl", dry_run=True)
    task = yaml.safe_load(printed := capsys.readouterr().out)
    assert "hunter2" not in printed and task["secrets"] == dict.fromkeys([*SECRETS, "RAY_AUTH_TOKEN"])
    assert ".whl[cluster,gpu,s3]' gcsfs torch==" in task["setup"] and "steps = 77" in task["run"]
    shipped = {file.name for file in Path(task["workdir"]).rglob("*")}
    assert {"train.jsonl", "runs.py", "model.safetensors"} <= shipped and ".env" not in shipped
    (wheel,) = importlib.metadata.distributions(path=[str(*Path(task["workdir"]).glob("*.whl"))])
    assert {"atoll/__init__.py", "atoll/run/loop.py"} <= {str(file) for file in wheel.files}
    needs = [*map(Requirement, wheel.requires)]
    names = {need.name for need in needs if not need.marker or need.marker.evaluate({"extra": "s3"})}
    assert {"torch", "s3fs"} <= names and not {"ray", "harbor"} & names


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "set `out` to a URL"),
        ("out=file:///runs/a", "cannot reach it"),
        (f"{OUT} cloud.nodes=2", r"no effect without \[cluster\]"),
        (f"{OUT} cluster.address=head:6379", "cluster of its own"),
        (f"{OUT} cloud.gpus=L4 sampler.kind=vllm", "needs 2 GPUs"),
        (f"{OUT} sampler.kind=vllm", "set cloud.gpus"),
        (f"{OUT} cloud.resources.use_spot=true", "set cloud.spot"),
        (f"{OUT} cloud.spot=true secrets=['UNSET']", "needs UNSET"),
        (f"{OUT} taste.models.0.name=m taste.models.0.key_variable=UNSET", "needs UNSET"),
        (OUT + " envs=[{kind='openenv',url='https://a.test',key_variable='UNSET',tasks='hub:a/b:c'}]", "needs UNSET"),
        (f"{OUT} envs.0.tasks=none.jsonl", "no such file"),
        (f"{OUT} model.name=s3://me:hunter2@bucket/model", "credentials in the environment"),
    ],
)
def test_mistakes_are_found_before_anything_is_rented(project, words, message):
    with pytest.raises(UserError, match=message):
        cloud.launch(str(project.path), *words.split(), dry_run=True)


def test_a_job_has_what_its_environments_and_judges_need(project, monkeypatch):
    for name in ("HF_TOKEN", "SERVER_KEY"):
        monkeypatch.setenv(name, "hunter2")
    (project.folder / "shop.sql").write_text("CREATE TABLE items (name);")
    (project.folder / "server.py").touch()
    server = {"command": ["python", "server.py"], "folder": str(project.folder), "secrets": ["SERVER_KEY"]}
    envs = [
        {"kind": "mcp", "tasks": "hub:a/b:train", **server},
        {"kind": "answer", "grader": "math", "tasks": "reasoning-gym:chain_sum"},
        {"kind": "taskgen", "tasks": "hub:a/b:train", "database": str(project.folder / "shop.sql")},
    ]
    judges = [{"name": "m", "key_variable": name} for name in ("JUDGE_KEY", "UNSET")]
    job = make_job(str(project.path), {"out": "s3://bucket/a", "envs": envs, "taste.models": judges})
    assert job.secrets.keys() == {*SECRETS, "HF_TOKEN", "SERVER_KEY"}
    assert "[hub,math,mcp,reasoning-gym,s3]" in job.task["setup"] and "install -y bubblewrap" in job.task["setup"]
    subprocess.run(["bash", "-n"], input=job.task["setup"], text=True, check=True)
    for name in ("shop.sql", "server.py"):
        assert Path(job.task["workdir"], f"files{project.folder}", name).is_file()
    assert f'database = "files{project.folder}/shop.sql"' in job.task["run"]
    assert f'folder = "files{project.folder}"' in job.task["run"]


def test_a_job_gets_no_driver_or_credentials_for_the_address_of_its_syncer(project, monkeypatch):
    monkeypatch.setenv("FSSPEC_HTTP_HEADERS", "hunter2")
    words = [OUT, "islands.count=2", "islands.index=1", "islands.syncer=http://192.0.2.1:7600"]
    job = make_job(str(project.path), parse_overrides(words))
    assert "FSSPEC_HTTP_HEADERS" not in job.secrets and "aiohttp" not in job.task["setup"]


def test_islands_start_from_different_providers_and_meet_at_their_syncer(project, capsys, monkeypatch):
    words, launched = [OUT, "islands.count=3", "cloud.providers=['gcp','aws']", "cloud.gpus=L4", "cloud.spot=true"], []
    cloud.launch(str(project.path), *words, name="mine", dry_run=True)
    syncer, *islands = yaml.safe_load_all(capsys.readouterr().out)
    assert not {"accelerators", "use_spot"} & syncer["resources"].keys() and "atoll syncer recipe.toml" in syncer["run"]
    assert [island["resources"]["ordered"][0]["infra"] for island in islands] == ["gcp", "aws", "gcp"]
    monkeypatch.setattr(sky, "serve", lambda *_: "http://192.0.2.1:7600")
    monkeypatch.setattr(sky, "is_running", lambda name: name == "mine-1")
    monkeypatch.setattr(sky, "launch", lambda job, _: launched.append(job.task["run"]))
    cloud.launch(str(project.path), *words, name="mine")
    for script, index, out in zip(launched, [0, 2], ["mine", "mine/islands/2"], strict=True):
        assert f'index = {index}\nsyncer = "http://192.0.2.1:7600"' in script and f'"s3://bucket/runs/{out}"' in script
    monkeypatch.delenv("ATOLL_SECRET")
    with pytest.raises(UserError, match="set ATOLL_SECRET"):
        cloud.launch(str(project.path), *words)


def test_skypilot_missing_or_failing_is_said(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path))
    with pytest.raises(UserError, match=r"pip install '\.\[cloud\]'"):
        cloud.status()
    program(tmp_path, "sky", "exit 3")
    with pytest.raises(RunError, match="exited with 3"):
        cloud.down("mine")


@pytest.mark.slow
def test_skypilot_itself_takes_every_command_and_the_task(project, tmp_path, monkeypatch):
    require(SKY.exists() and shutil.which("unshare"), "SkyPilot: run scripts/services.sh")
    calls, listing = [], ""

    def note(*words, env=None, quiet=False):
        words = [shutil.copy(word, tmp_path) if word.endswith(".yaml") else word for word in words]
        calls.append([words, env or {}])
        return subprocess.CompletedProcess(words, 0, "192.0.2.1:7600\n" if words[0] == "status" else listing)

    monkeypatch.setattr(sky, "_run", note)
    job = make_job(str(project.path), parse_overrides(LARGE) | {"envs.0.name": NASTY}, "mine")
    sky.launch(job, yes=False)
    Path(job.task["workdir"]).mkdir()
    cloud.status(), cloud.logs("mine"), cloud.logs("7", no_follow=True), cloud.down("mine"), cloud.down("7")
    syncer = islands.syncer_job(load(project.path, parse_overrides([*LARGE, "islands.count=2"])), "mine")
    assert sky.serve(syncer, islands.PORT, yes=True) == "http://192.0.2.1:7600"
    Path(syncer.task["workdir"]).mkdir()
    assert not any("hunter2" in word for words, _ in calls for word in words)

    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    command = ["unshare", "--net", "--map-root-user", SKY, Path(__file__).with_name("through_sky.py")]
    result = subprocess.run(command, input=json.dumps(calls), env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    asked, outputs = json.loads(result.stdout.splitlines()[-1])
    machine = [{"H100": 8}, True, 500, {"strategy": "EAGER_NEXT_REGION", "max_restarts_on_errors": 2}]
    assert asked == [
        ["queue", True],
        ["mine", 2, "list", [["gcp", *machine], ["aws/us-east-1", *machine]], job.secrets, job.task["run"], True],
        ["queue", False],
        *(["logs", "mine", None], ["logs", None, 7], ["cancel", "mine", []], ["cancel", None, [7]]),
        ["machine", "mine-syncer", 10, [["7600"], ["7600"]], {"ATOLL_SECRET": "hunter2-b"}],
        ["endpoint", "mine-syncer", 7600],
    ]
    listing = outputs[0]
    with pytest.raises(UserError, match="busy is running already"):
        cloud.launch(str(project.path), OUT, name="busy")


@pytest.mark.slow
def test_the_job_trains_with_only_what_it_was_shipped(project, tmp_path, monkeypatch):
    """The run script as it is, with the shipped wheel. Its dependencies are those of the tests."""
    mine, home = project.folder / "my $files", tmp_path / "home"
    shutil.copytree(project.values["model"]["name"], mine / "model")
    (mine / "tasks.csv").write_text("prompt,answer\nWhy?,So\nHow?,Thus\n")
    (mine / "helper.py").write_text("WORTH = 0.25")
    (mine / "rewards.py").write_text("from helper import WORTH\ndef score(task, reply): return WORTH")
    env = {"kind": "answer", "name": NASTY, "tasks": f"{mine}/tasks.csv", "grader": f"{mine}/rewards.py:score"}
    (tmp_path / "s3").mkdir()
    with s3.server(tmp_path / "s3") as (port, _):
        for name, value in s3.environment(port).items():
            monkeypatch.setenv(name, value)
        job = make_job(str(project.path), parse_overrides([OUT]) | {"envs": [env], "model.name": mine / "model"})
        workdir = Path(shutil.move(job.task["workdir"], home / "sky_workdir"))
        shutil.rmtree(mine)
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", home / "atoll-env", *workdir.glob("*.whl")], check=True)
        machine = {"HOME": str(home), "PATH": os.defpath, "PYTHONPATH": str(home / "atoll-env"), "OMP_NUM_THREADS": "1"}
        machine |= job.secrets | {"AWS_EC2_METADATA_DISABLED": "true"}
        script = yaml.safe_load(job.yaml())["run"]
        result = subprocess.run(["bash", "-c", script], cwd=workdir, env=machine, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        run = open_run("s3://bucket/runs/mine")
        assert run.log.keyed and report_on(run).steps == 2
        assert {(episode.env, episode.reward) for episode in run.episodes()} == {(NASTY, 0.25)}
    assert not list(home.rglob("pwned"))


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_head_trains_and_only_once_all_nodes_have_joined(project, tmp_path, rank):
    """With stand-ins for Ray and atoll, which note how they were called."""
    job, programs = make_job(str(project.path), parse_overrides(LARGE)), tmp_path / "atoll-env/bin"
    program(programs, "ray", 'echo "ray $* $RAY_AUTH_MODE" >>calls; [[ $1 != start ]]')
    program(
        programs,
        "python",
        'grep -qs "ray start" calls && echo "wait ${*:3}" >>calls && [[ $(grep -c wait calls) = 3 ]]',
    )
    program(programs, "atoll", 'echo "atoll $*" >>calls; exit 7')
    program(programs, "sleep", "")
    env = {"HOME": str(tmp_path), "PATH": os.defpath, "SKYPILOT_NODE_IPS": "127.0.0.2\n127.0.0.3"}
    env |= {"SKYPILOT_NODE_RANK": str(rank), "SKYPILOT_NUM_NODES": "2"}
    (work := tmp_path / "work").mkdir()
    status = subprocess.run(["bash", "-c", job.task["run"]], cwd=work, env=env).returncode
    calls = (work / "calls").read_text().splitlines()
    if rank:
        assert status == 0 and len(calls) == 2 and calls[1].endswith("--address=127.0.0.2:6379 token")
        assert "--node-ip-address=127.0.0.3" in calls[1]
    else:
        assert status == 7 and "--head" in calls[0]
        assert calls[1:] == ["wait 127.0.0.2:6379 2"] * 3 + ["atoll train recipe.toml cluster.address=127.0.0.2:6379"]
    assert tomllib.loads((work / "recipe.toml").read_text())["cluster"]["learner_ranks"] == 8


def test_a_recipe_for_whichever_cluster_is_there_gets_the_jobs_own(project):
    job = make_job(str(project.path), parse_overrides([*LARGE, "cluster.address=auto"]))
    assert '"auto"\nlearner_ranks' not in job.task["run"] and '"cluster.address=$head"' in job.task["run"]
