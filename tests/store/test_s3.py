"""Whole runs against a real S3 server."""

import secrets
import shutil
import threading
from types import SimpleNamespace

import pytest

import atoll
from atoll.cli.doctor.checks import check_out
from atoll.config.load import load
from atoll.config.plan import Plan
from atoll.core.errors import RunError, UserError
from atoll.report.verdict import report_on
from atoll.run import critics
from atoll.store import mirror
from atoll.store.download import local
from atoll.store.objects import Store
from atoll.store.places import open_run
from tests.support import s3

pytestmark = pytest.mark.slow
EXACT = ("repeatable=true", "checkpoint.every=2")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def bucket(server, monkeypatch):
    import s3fs

    port, fs = server
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    with s3.Relay(port) as relay:
        for name, value in s3.environment(relay.port).items():
            monkeypatch.setenv(name, value)
        yield SimpleNamespace(url=f"s3://bucket/{secrets.token_hex(4)}", fs=fs, relay=relay)


def steps(url):
    return [event["step"] for event in open_run(url).log.live() if event["type"] == "step"]


def test_a_new_machine_resumes_from_the_url_alone_and_not_from_half_a_checkpoint(project, bucket, machine, monkeypatch):
    url, put = f"{bucket.url}/run", Store.put
    words = (*EXACT, "steps=6", "checkpoint.keep=1")
    project.train(*EXACT, "steps=2", f"out={url}")

    def dies_before_the_last_file(store, name, content):
        if name.startswith("checkpoints/") and name.endswith("/state.json"):
            raise RunError("the machine is gone")
        put(store, name, content)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="the machine is gone"):
        patch.setattr(Store, "put", dies_before_the_last_file)
        project.train(*EXACT, "steps=4", f"out={url}")
    assert bucket.fs.find(f"{url}/checkpoints/step-00000004") and steps(url) == [1, 2, 3, 4]
    shutil.rmtree(machine("first"))

    report = project.train(*words, f"out={url}")
    run = open_run(url)
    assert run.last("start")["resumed"] == 2 and steps(url) == [1, 2, 3, 4, 5, 6]
    assert (report.out, report.model) == (url, f"{url}/model")
    project.train(*words)
    assert run.latest_checkpoint().state["files"] == project.state() and list(run.episodes()) == project.episodes()
    assert {name.split("/")[0] for name in Store(url).files("checkpoints")} == {"step-00000006"}
    assert not any(s3.PASSWORD.encode() in data for data in bucket.fs.cat(bucket.fs.find(url)).values())


def test_training_goes_on_through_an_outage_and_nothing_is_lost(project, bucket, monkeypatch):
    url, told, failed = f"{bucket.url}/run", [], threading.Event()

    def watcher(event, _, mend):
        if event["type"] == "storage":
            told.append(event["message"])
            failed.set() if "Uploads fail" in event["message"] else None
        elif event["type"] == "loading":
            bucket.relay.cut = True
        elif event["type"] == "stop":
            assert failed.wait(300) and event["reason"] == "finished"
            bucket.relay.cut = not mend

    project.train(*EXACT, "steps=4", "checkpoint.keep=1", f"out={url}", watcher=lambda *e: watcher(*e, True))
    assert steps(url) == [1, 2, 3, 4] and any("work again" in message for message in told)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"still in \S+/first/atoll/runs"):
        patch.setattr(mirror, "FINAL_RETRY_SECONDS", 0)
        project.train(*EXACT, "steps=6", f"out={url}", watcher=lambda *e: watcher(*e, False))
    with pytest.raises(UserError, match=url):  # and is not taken for an empty place
        project.train(*EXACT, "steps=6", f"out={url}")
    bucket.relay.cut = False
    assert steps(url) == [1, 2, 3, 4]
    project.train(*EXACT, "steps=6", f"out={url}")
    assert open_run(url).last("start")["resumed"] == open_run(url).latest_checkpoint().step == 6


def test_tasks_models_critics_and_runs_come_from_urls(project, bucket, machine):
    project.hold_out(3)
    url, fs = bucket.url, bucket.fs
    fs.put(project.values["model"]["name"], f"{url}/base", recursive=True)
    fs.put_file(str(project.folder / "train.jsonl"), f"{url}/train.jsonl")
    values = {"model.name": f"{url}/base", "envs.0.tasks": f"{url}/train.jsonl", "algorithm.name": "sao"}
    trained = atoll.train(project.path, values | {"out": f"{url}/run"})

    cache = machine("reader")
    assert report_on(open_run(f"{url}/run")) == trained and not cache.exists()
    plan = Plan.make(load(project.path, values | {"out": f"{url}/run"}), ("train", "eval"))
    check_out(plan)
    assert not list(cache.rglob("actor"))
    measured = atoll.evaluate(project.path, values | {"out": f"{url}/run"}, checkpoint=f"{url}/run")
    assert (measured.after, measured.out) == (trained.after, f"{url}/run/evals/1")
    assert report_on(open_run(measured.out)) == measured

    critics.pretrain(plan, [f"{url}/run"], project.folder / "critic", 1, print)
    fs.put(str(project.folder / "critic"), f"{url}/critic", recursive=True)
    assert critics.measure(plan, f"{url}/critic", [f"{url}/run"])["held_out_episodes"] == 24
    assert atoll.train(project.path, values | {"algorithm.critic.pretrained": f"{url}/critic", "steps": 1}).steps == 1
    assert (local(trained.model) / "config.json").exists()
    with pytest.raises(UserError, match=f"did you mean {url}/run/model"):
        local(f"{url}/run")

    copy = local(f"{url}/train.jsonl")
    assert local(f"{url}/train.jsonl") == copy
    fs.pipe_file(f"{url}/train.jsonl", other := copy.read_bytes().upper())
    assert local(f"{url}/train.jsonl").read_bytes() == other


def test_places_that_cannot_be_used_are_refused_before_a_model_loads(project, bucket, monkeypatch):
    def refused(word, message):
        events = []
        with pytest.raises(UserError, match=message):
            project.train(word, watcher=lambda event, _: events.append(event))
        assert not events

    bucket.fs.pipe_file(f"{bucket.url}/photos/2020/cat.jpg", b"cat")
    refused(f"out={bucket.url}", "is not empty and is not a run")
    refused(f"out={bucket.url}/photos/2020/cat.jpg", "is not empty and is not a run")
    refused(f"envs.0.tasks={bucket.url}/none.jsonl", "no such file")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    refused(f"out={bucket.url}/run", "PermissionError")
    assert len(bucket.fs.find(bucket.url)) == 1
