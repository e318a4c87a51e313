"""Trackers, with their real libraries, offline."""

import json
import os
import shutil
import signal
import socket

import psutil
import pytest

from atoll.report import trackers


def scalars(project, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(project.out / "tensorboard"))
    return [(each.step, each.value) for each in reader.Reload().Scalars(tag)]


def taped(project, kind, key):
    return [(event["step"], pytest.approx(event[key])) for event in project.events(kind)]


def wandb_records(project):
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = (project.out / "wandb").glob("offline-run-*/*.wandb")
    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):  # LevelDB's log: blocks of 32 KB, and records that may span them
        at += (left := -at % 32768) * (left < 7)
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


@pytest.mark.slow
def test_tensorboard_can_be_added_later_and_holds_no_step_that_was_rolled_back(project):
    def fail(event, _):
        if event["type"] == "step" and event["step"] == 3:
            raise OSError("no space left")

    project.hold_out(2)
    project.train("steps=1")
    with pytest.raises(Exception, match="no space left"):
        project.train("steps=3", "checkpoint.every=2", "track.tensorboard=true", watcher=fail)
    assert [step for step, _ in scalars(project, "train/reward")] == [1, 2, 3]
    shutil.rmtree(project.out / "checkpoints/step-00000003")  # as if it had been killed
    project.train("steps=2", "track.tensorboard=true")
    assert scalars(project, "train/reward") == taped(project, "step", "reward") and len(project.events("step")) == 2
    assert scalars(project, "eval/success") == taped(project, "eval", "success")


@pytest.mark.slow
def test_wandb_gets_the_figures_the_recipe_and_the_verdict(project):
    def values(items):
        return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}

    project.hold_out(2)
    report = project.train("track.wandb=team/trials")
    records = list(wandb_records(project))
    rows = [values(record.history.item) for record in records if record.HasField("history")]
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == taped(project, "step", "loss")
    [run, *_] = [record.run for record in records if record.HasField("run")]
    assert (run.entity, run.project, values(run.config.update)["steps"]) == ("team", "trials", 2)
    assert values(item for record in records for item in record.summary.update)["verdict"] == report.verdict


@pytest.mark.slow
def test_a_service_that_never_answers_does_not_hold_up_the_run(project, monkeypatch):
    def watch(event, _):
        if event["type"] == "step" and event["step"] == 1:
            told.append({"type": "asked", "connection": silent.accept()[0]})
        told.append(event)

    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.5)
    told = []
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert project.train("track.wandb=trials", watcher=watch).steps == 2
    assert ["wandb failed" in event["message"] for event in told if event["type"] == "tracker"] == [True]


def test_an_island_and_a_later_evaluation_are_named_with_their_run():
    places = ["/runs/mine", "s3://bucket/mine/", "/runs/mine/islands/1", "/runs/mine/evals/12", "/runs/7"]
    assert [*map(trackers._name, places)] == ["mine", "mine", "mine/islands/1", "mine/evals/12", "7"]


def test_a_tracker_that_dies_is_reported_and_the_next_start_sends_it_all(project):
    told = []

    def kill(event, _):
        told.append(event["type"])
        while event["type"] == "step" and "killed" not in told:
            for child in psutil.Process().children():
                if child.status() != psutil.STATUS_ZOMBIE and str(project.out) in child.cmdline():
                    os.kill(child.pid, signal.SIGKILL)
                    told.append("killed")

    assert project.train("track.tensorboard=true", watcher=kill).steps == 2 and told.count("tracker") == 1
    project.train("track.tensorboard=true")
    assert scalars(project, "train/reward") == taped(project, "step", "reward")
