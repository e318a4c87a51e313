"""A kind of environment that only its own module knows of resumes, and ships to a cluster and a cloud."""

import shutil
import subprocess
import sys
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Literal

import pytest

import atoll
from atoll.config import kinds
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.plan import Plan
from atoll.core.settings import Free, LocalPath, Unscored, Variable
from atoll.envs.base import EnvSettings
from atoll.placement.cloud.jobs import make_job
from atoll.placement.files import moved, worker_files
from tests.support.runs import Letters


class LookupSettings(EnvSettings):
    kind: Literal["lookup"] = "lookup"
    table: LocalPath
    token: Variable
    retries: Free[Unscored[int]] = 1
    strict: bool = False

    @property
    def extras(self):
        return ["math"]

    def start(self, context):
        return nullcontext(self)

    @asynccontextmanager
    async def open(self, task):
        yield Letters(task)


@pytest.fixture(autouse=True)
def registered(project, monkeypatch, tmp_path):
    monkeypatch.setitem(kinds.ENVS, "lookup", LookupSettings)
    monkeypatch.setenv("LOOKUP_TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (project.folder / "table.csv").write_text("a,1")
    project.values["envs"] = [{"kind": "lookup", "table": "table.csv", "token": "LOOKUP_TOKEN"}]
    project.tasks([{}] * 4)
    project.hold_out(2)


def test_a_resume_may_change_only_its_free_keys(project):
    project.train("steps=1")
    with pytest.raises(atoll.UserError, match=r"envs\.0\.strict was False, now True"):
        project.train("steps=2", "envs.0.strict=true")
    assert project.train("steps=2", "envs.0.retries=5").steps == 2


def test_an_evaluation_holds_across_its_unscored_keys(project):
    def evaluation(*words):
        return Plan.make(load(project.path, parse_overrides(words)), ("eval",)).evaluation_hash

    assert evaluation() == evaluation("envs.0.retries=5") != evaluation("envs.0.strict=true")


def test_its_file_is_known_by_content_so_the_project_may_move(project, tmp_path_factory):
    project.train("steps=1")
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("moved") / "project")
    assert atoll.train(copy / "recipe.toml").steps == 2
    before = Plan.make(load(project.path), ("eval",)).evaluation_hash
    (project.folder / "table.csv").write_text("a,2")
    assert Plan.make(load(project.path), ("eval",)).evaluation_hash != before
    with pytest.raises(atoll.UserError, match=r"envs\.0\.table has other content"):
        project.train()


def test_a_missing_file_or_secret_is_named_before_a_model_loads(project, monkeypatch):
    with pytest.raises(atoll.UserError, match=r"envs\.0\.table: there is no file"):
        project.train(f"envs.0.table={project.folder}/none.csv")
    monkeypatch.delenv("LOOKUP_TOKEN")
    with pytest.raises(atoll.UserError, match=r"envs\.0\.token names a variable that is not set"):
        project.train()


def test_a_cluster_node_gets_its_file_and_its_secret_but_not_its_tasks(project):
    recipe = load(project.path, {"cluster": {}})
    files = worker_files(recipe)
    assert files == {project.folder / "table.csv"}
    assert moved(recipe, files, Path("/node")).envs[0].table == f"/node{project.folder}/table.csv"
    assert recipe.forwarded_variables == ["LOOKUP_TOKEN"]


def test_a_cloud_job_gets_its_files_its_secret_and_its_extra(project):
    job = make_job(str(project.path), {"out": "s3://bucket/run"})
    shipped = {file.name for file in Path(job.task["workdir"]).rglob("*")}
    assert {"table.csv", "train.jsonl", "test.jsonl"} <= shipped
    assert job.secrets["LOOKUP_TOKEN"] == "hunter2-hunter2" and "hunter2" not in str(job.task)
    assert "[math,s3]" in job.task["setup"]


def test_recipes_rollouts_and_reports_need_no_torch():
    code = "import sys, atoll.config.load, atoll.rollout.worker, atoll.viewer.server; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
