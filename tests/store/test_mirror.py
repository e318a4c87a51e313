"""What the remote holds after every single write, with small files in place of a model's."""

import shutil
import threading
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from atoll.core.errors import RunError, UserError
from atoll.core.records import Episode
from atoll.store.checkpoints import Checkpoints, CheckpointSettings, best_steps, folder_name, read
from atoll.store.exports import write_export
from atoll.store.folder import FORMAT
from atoll.store.mirror import checkpoint_names
from atoll.store.objects import Store
from atoll.store.places import claim, open_run


class Writer:
    """Writes what a run does, in its order."""

    def __init__(self, folder, name, keep):
        self.folder, self.name, self.record = folder, name, folder.log.append
        saved, _ = folder.resume_point(10**6)
        self.step = saved.step if saved else 0
        undone = any(event.get("step", 0) > self.step for event in folder.log.live())
        self.record("start", format=FORMAT, resumed=self.step, name=name)
        if undone:
            self.record("rollback", step=self.step)
        self.saves = Checkpoints(folder.path / "checkpoints", CheckpointSettings(keep=keep), self.step, 0)
        self.saves.spared = set(best_steps(folder.log.live()).values())

    def train(self):
        self.step += 1
        stored = self.folder.write_episodes(f"train-{self.step}", [Episode(self.name, "task", "group")])
        self.record("step", step=self.step, **stored)

    def save(self):
        def write(draft):
            for name in ("actor/rank/0", "actor/rank/1", "sync"):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_text(f"{self.name} {self.step}")

        if self.step > self.saves.step:
            self.saves.save(self.step, {}, write)
            self.record("checkpoint", step=self.step, by=self.name)

    def choose(self):
        """Make the current step the best."""
        self.save()
        if self.step:
            self.record("best", step=self.step, settings="")
            self.saves.spared = {self.step}

    def export(self):
        self.save()
        with write_export(self.folder.path / "model") as draft:
            for name in ("config.json", "adapter_model.safetensors", "model.safetensors"):
                (draft / name).write_text(str(self.step) * (name != "config.json"))
        self.record("model", step=self.step, hash=str(self.step))


@contextmanager
def writer(remote, name="a", keep=1, told=None):
    with claim(f"file://{remote}", keep, [].append if told is None else told.append) as folder:
        yield Writer(folder, name, keep)


def check(remote):
    if not (remote / "events.jsonl").exists() or not (remote / "events.jsonl").stat().st_size:
        return
    run = open_run(remote)
    events = run.log.live()
    assert len(list(run.episodes())) == sum(event["type"] == "step" for event in events)
    if names := checkpoint_names(events):
        saved, said = read(remote / names[-1]), [event for event in events if event["type"] == "checkpoint"][-1]
        assert (saved.path / "sync").read_text() == f"{said['by']} {said['step']}"
    assert all(read(remote / "checkpoints" / folder_name(step)) for step in best_steps(events).values())
    model = [file.read_text() for file in remote.glob("model/*.safetensors")]
    if (remote / "model/config.json").exists():
        assert model == model[:1] * 2
    if (last := [event for event in events if event["type"] in ("step", "model")][-1:]) and "hash" in last[0]:
        assert model == [last[0]["hash"]] * 2 and (remote / "model/config.json").exists()


ACTIONS = st.lists(st.sampled_from(["train", "train", "save", "choose", "export", "send"]), min_size=3, max_size=10)


@pytest.mark.slow
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(lives=st.lists(st.tuples(ACTIONS, st.integers(1, 30), st.booleans()), min_size=2, max_size=4))
def test_the_remote_is_whole_after_every_write_wherever_machines_die(tmp_path_factory, monkeypatch, lives):
    top, left, faults = tmp_path_factory.mktemp("lives"), [0], []
    remote = top / "remote"

    def checked(method):
        def call(*arguments):
            left[0] -= 1
            if left[0] < 0:
                raise RunError("killed")
            method(*arguments)
            try:
                check(remote)
            except Exception as fault:
                faults.append((arguments[1], fault))

        return call

    with monkeypatch.context() as patch:
        patch.setattr("atoll.store.mirror.INTERVAL", 600)  # so that passes come only when the test says
        patch.setattr("os.fsync", lambda _: None)
        patch.setenv("XDG_CACHE_HOME", str(top / "cache"))
        patch.setattr(Store, "put", checked(Store.put))
        patch.setattr(Store, "remove", checked(Store.remove))
        for number, (actions, left[0], disk_is_lost) in enumerate([*lives, (["train", "export"], 10**6, False)]):
            try:
                with writer(remote, str(number)) as run:
                    for action in actions:
                        run.folder.mirror._upload_pending() if action == "send" else getattr(run, action)()
            except RunError as error:
                assert "killed" in str(error)
            if disk_is_lost:
                shutil.rmtree(top / "cache")
    assert not faults
    assert open_run(remote).log.events == run.folder.log.events
    assert {file.relative_to(remote).parts[1] for file in remote.glob("checkpoints/*/*") if file.is_file()} == {
        folder_name(step) for step in [run.step, *best_steps(run.folder.log.live()).values()]
    }


def test_retention_does_not_take_a_checkpoint_from_under_its_upload(tmp_path, monkeypatch):
    began, go_on, put, sent = threading.Event(), threading.Event(), Store.put, []

    def slow(store, name, content):
        if name.startswith("checkpoints/"):
            began.set()
            assert go_on.wait(300)
        put(store, name, content)
        sent.append(name)

    monkeypatch.setattr(Store, "put", slow)
    with writer(tmp_path / "remote") as run:
        run.train(), run.save()
        assert began.wait(300)
        run.train(), run.save(), run.train(), run.save()
        assert [path.name for path in run.folder.path.glob("checkpoints/*")] == ["step-00000003"]
        go_on.set()
    assert [name for name in sent if name.endswith("state.json")] == [
        f"checkpoints/step-0000000{step}/state.json" for step in (1, 3)
    ]


def test_the_earlier_of_two_writers_stops_and_its_stale_copy_never_wins(project, tmp_path, machine):
    url, told, ended = f"file://{tmp_path}/remote", [], []

    def take_over(event, _):
        if event["type"] == "step" and event["step"] == 2:
            while not (tmp_path / "remote/checkpoints/step-00000001/state.json").exists() or not any(
                event.get("step") == 2 and event["type"] == "step" for event in open_run(url).log.events
            ):
                threading.Event().wait(0.01)
            machine("second")
            ended.append(project.train("steps=3", f"out={url}"))
            ended.append((tmp_path / "remote/events.jsonl").read_bytes())

    with pytest.raises(RunError, match="another run has written to it"):
        project.train("steps=1000000", "checkpoint.every=1", f"out={url}", watcher=take_over)
    assert ended[0].steps == 3 and (tmp_path / "remote/events.jsonl").read_bytes() == ended[1]
    check_run = open_run(url)
    assert len(list(check_run.episodes())) == 24
    machine("first")
    with claim(url, 2, told.append) as folder:
        assert folder.log.events == check_run.log.events
        with pytest.raises(UserError, match="in use by another run"), claim(url, 2, print):
            pass
    assert "has changed since" in told[0] and open_run(told[0].split()[-1]).has_trained


def test_a_deleted_run_does_not_come_back_from_a_local_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("atoll.store.mirror.INTERVAL", 600)
    with writer(tmp_path / "remote") as run:
        run.train(), run.save()
    with pytest.raises(RunError, match="or it was deleted"), writer(tmp_path / "remote") as run:
        shutil.rmtree(tmp_path / "remote")
    assert run.step == 1 and not (tmp_path / "remote").exists()
    with writer(tmp_path / "remote") as run:
        assert run.step == 0


def test_a_damaged_remote_checkpoint_gives_way_and_logs_and_keys_move_with_the_run(tmp_path, machine):
    remote = tmp_path / "remote"
    for _ in range(2):
        with writer(remote, keep=2) as run:
            run.train(), run.save(), run.folder.make_key()
            (run.folder.path / "logs").mkdir(exist_ok=True)
            with (run.folder.path / "logs/sampler.log").open("a") as log:
                log.write("line\n")
            key = run.folder.key()
    (remote / "checkpoints/step-00000002/sync").write_text("rot")
    machine("second")
    with writer(remote) as run:
        assert run.step == 1 and run.folder.key() == key == open_run(f"file://{remote}").key()
    assert (remote / "logs/sampler.log").read_text() == "line\n" * 2


def test_islands_write_under_a_run_and_are_read_with_it(tmp_path):
    for place, name in [("remote/islands/1", "one"), ("remote", "zero")]:
        with writer(tmp_path / place, name) as run:
            run.train()
    for place in (f"file://{tmp_path}/remote", tmp_path / "remote"):
        assert [episode.id for episode in open_run(place).episodes()] == ["zero", "one"]


def test_the_users_files_at_the_url_are_kept(tmp_path):
    remote, theirs = tmp_path / "remote", ["model/README.md", "checkpoints/step-00000001/notes.txt"]
    with writer(remote) as run:
        run.train(), run.export()
    for name in theirs:
        (remote / name).write_text("mine")
    with writer(remote) as run:
        run.train(), run.export()
    assert [(remote / name).read_text() for name in theirs] == ["mine"] * 2
    assert not (remote / "checkpoints/step-00000001/state.json").exists()
