import importlib.util
import os
import subprocess
import sys
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from atoll.config.load import load
from atoll.core.errors import UserError
from atoll.store.download import UNUSED_SECONDS, leases, local
from atoll.store.objects import StorageError, Store, cache, cache_home
from atoll.tasks.read import read_tasks


class Unversioned(SimpleHTTPRequestHandler):
    def send_header(self, keyword, value):
        if keyword != "Last-Modified":
            super().send_header(keyword, value)


@pytest.fixture(params=["versioned", "unversioned"])
def source(request, tmp_path, monkeypatch):
    """A file, and its URL."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (file := tmp_path / "tasks.txt").write_text("1")
    if request.param == "versioned":
        yield file, f"file://{file}"
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Unversioned, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield file, f"http://127.0.0.1:{server.server_port}/tasks.txt"
        server.shutdown()


def cached(name="tasks.txt"):
    return sorted(file.read_text() for file in cache_home().rglob(name))


def left_behind(url, copy, text, age):
    (folder := cache("downloads", url) / (copy * 16)).mkdir(parents=True)
    (folder / "tasks.txt").write_text(text)
    os.utime(folder, (time.time() - age,) * 2)


def test_the_cache_holds_one_copy_of_a_source(source):
    file, url = source
    for text in ("1", "1", "22", "333", "333"):
        file.write_text(text)
        assert local(url).read_text() == text
        assert cached() == [text] and len(cached("*.lease")) == 1


def test_a_copy_stays_for_as_long_as_another_process_reads_it(source):
    file, url = source
    program = f"from atoll.store.download import local; print(local({url!r}), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        theirs = reader.stdout.readline().decode().strip()
        assert str(local(url)) == theirs
        file.write_text("22")
        assert local(url).read_text() == "22" and cached() == ["1", "22"] and os.path.exists(theirs)
        reader.kill()
    local(url)
    assert cached() == ["22"]


def test_a_run_keeps_its_copy_when_its_own_process_fetches_a_newer_one(source):
    file, url = source
    with leases.for_run():
        first = local(url)
        file.write_text("22")
        assert local(url).read_text() == "22" and first.read_text() == "1"
    local(url)
    assert cached() == ["22"]


def test_old_copies_of_every_source_are_dropped_and_nothing_else(source, tmp_path):
    _, url = source
    left_behind(url, "a", "old", 60)
    left_behind("s3://other", "a", "newest of another", 60)
    left_behind("s3://other", "b", "older of another", 120)
    left_behind("s3://unused", "a", "unused", UNUSED_SECONDS + 60)
    (mine := cache("downloads", url) / "mine").mkdir()
    (mine / "tasks.txt").write_text("the user's")
    (cache("downloads", url) / ("c" * 16)).symlink_to(mine)
    local(url)
    assert cached() == ["1", "newest of another", "the user's"]


def test_the_checkpoints_of_a_run_are_one_source(tmp_path):
    for step in "12":
        (folder := tmp_path / f"run/checkpoints/step-{step}").mkdir(parents=True)
        (folder / "state.json").write_text(step)
        os.utime(folder / "state.json", (1, 1))
    for step in "121":
        with leases.for_run():
            assert (local(f"file://{tmp_path}/run/checkpoints/step-{step}") / "state.json").read_text() == step
        assert cached("state.json") == [step]


def test_a_failed_upload_leaves_no_draft(tmp_path, monkeypatch):
    def full(path, content):
        with open(path, "wb") as file:
            file.write(content[:1])
        raise OSError("No space left on device")

    store = Store(f"file://{tmp_path}/out")
    monkeypatch.setattr(store.fs, "pipe_file", full)
    with pytest.raises(StorageError, match="No space"):
        store.put("a", b"whole")
    assert not store.files()


def test_a_download_is_whole_or_absent_and_is_made_once(tmp_path, monkeypatch):
    (tmp_path / "model/deep").mkdir(parents=True)
    for name in ("a [1]*", "deep/b"):
        (tmp_path / "model" / name).write_text(name)
    url, get, got = f"file://{tmp_path}/model/", Store.get, []

    def breaks_once(store, name, target):
        got.append(name)
        if len(got) == 2:
            raise StorageError("cut")
        get(store, name, target)

    monkeypatch.setattr(Store, "get", breaks_once)
    with pytest.raises(UserError, match="cut"):
        local(url)
    assert not cached("a [[]1]*")
    assert (local(url) / "deep/b").read_text() == "deep/b" and (local(url) / "a [1]*").exists() and len(got) == 4


def test_tasks_come_over_http(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "tasks.csv").write_text("prompt,answer\nWhy?,So\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        tasks = read_tasks(f"http://127.0.0.1:{server.server_port}/tasks.csv", lambda _: None)
        server.shutdown()
    assert [task.prompt for task in tasks] == ["Why?"]


@pytest.mark.parametrize("key", ["out", "envs.0.tasks", "model.name"])
@pytest.mark.parametrize(
    "url", ["s3://me:hunter2/x@bucket/a", "https://hunter2@127.0.0.1/a", "https://127.0.0.1/a?Signature=hunter2"]
)
def test_credentials_in_a_url_are_refused_and_not_repeated(project, key, url):
    with pytest.raises(UserError, match="give credentials in the environment") as refusal:
        project.train(f"{key}={url}")
    assert "hunter2" not in str(refusal.value) and not project.out.exists()


def test_a_missing_driver_gives_its_install_line(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for url, message in [("gs://a", "pip install gcsfs"), ("s4://a", "Protocol not known")]:
        with pytest.raises(UserError, match=message):
            Store(url)
    with pytest.raises(UserError, match="must be on this machine"):
        load(project.path, {"chat.template": "s3://bucket/template"})
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"pip install '\.\[s3\]'"):
        Store("s3://bucket/run")
