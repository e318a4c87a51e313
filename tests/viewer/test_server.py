"""What the page is told, checked against the run's own reader."""

import hashlib
import json
import math
import shutil
import socket
import subprocess
import sys
from functools import partial
from statistics import fmean

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.cli.commands import report
from atoll.cli.view import view
from atoll.core.errors import UserError
from atoll.report import curves
from atoll.store.events import EventLog
from atoll.store.folder import PART, RunFolder
from atoll.viewer import episodes, overview, share, transcript
from atoll.viewer.episodes import Query, search
from atoll.viewer.runs import Run, Runs
from atoll.viewer.server import application
from tests.support import chats
from tests.support.models import tokenizer
from tests.support.viewing import add_step

pytestmark = pytest.mark.slow
get = partial(httpx.get, timeout=None)


def opened(path):
    return Run(path.name, RunFolder.open(path))


def whole(run, **filters):
    while (found := search(run, Query(**filters)))["unread"]:
        pass
    return found


def rewrite(path, change):
    """Change every stored episode, and make the event log agree."""
    events = EventLog(path / "events.jsonl").events
    (path / "events.jsonl").unlink()
    log = EventLog(path / "events.jsonl")
    for event in events:
        if file := event.get("file"):
            rows = [*map(json.loads, (path / file).read_bytes().splitlines())]
            for row in rows:
                change(row)
            (path / file).write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
            event["sha256"] = hashlib.sha256((path / file).read_bytes()).hexdigest()
        log.append(event["type"], **{k: v for k, v in event.items() if k not in ("type", "prev", "seal", "keyed")})


def maybe(*values):
    return st.sampled_from([None, *values])


@given(
    maybe(0, 2), maybe(0, 2), maybe("train", "eval"), maybe("fragile"), maybe("test1", "vase"), maybe(0.0, 0.5),
    maybe(0.5), maybe("solved", "failed", "grader"),
)  # fmt: skip
def test_filters_leave_the_episodes_that_they_describe(root, first, last, split, env, task, least, most, outcome):
    run = opened(root / "real")
    wanted = [
        (e.step, e.task_id, e.reward)
        for e in sorted(run.folder.episodes(), key=lambda e: (-e.step, e.split))
        if (first is None or e.step >= first)
        and (last is None or e.step <= last)
        and split in (None, e.split)
        and env in (None, e.env)
        and {None: e.task_id, "test1": "test1", "vase": "brittle"}[task] == e.task_id
        and (least is None or (e.reward is not None and e.reward >= least))
        and (most is None or (e.reward is not None and e.reward <= most))
        and {None: True, "solved": e.success, "failed": e.failure, "grader": e.failure == "grader"}[outcome]
    ]
    found = whole(run, first=first, last=last, split=split, env=env, task=task, least=least, most=most, outcome=outcome)
    assert found["count"] == len(wanted)
    assert [(row["step"], row["task"], row["reward"]) for row in found["rows"]] == wanted[: episodes.PAGE]


def test_a_search_that_runs_out_of_time_answers_and_gets_further_each_time(root, monkeypatch):
    monkeypatch.setattr(episodes, "READ_SECONDS", 0)
    monkeypatch.setattr(episodes, "PAGE", 4)
    run = opened(root / "real")
    assert [search(run, Query())["unread"] for _ in run.episode_files] == [4, 3, 2, 1, 0]
    stored = [*run.folder.episodes()]
    pages = [search(run, Query(page=page))["rows"] for page in range(math.ceil(len(stored) / 4))]
    assert len({row["at"] for page in pages for row in page}) == len(stored)


def test_curves_and_times_are_the_event_logs(root):
    run = opened(root / "real")
    shown, steps = overview.overview(run), [event for event in run.events if event["type"] == "step"]
    letters = [
        [e for e in run.folder.episodes() if (e.split, e.step, e.env) == ("train", n, "letters")] for n in (1, 2, 3)
    ]
    means = [fmean(e.reward for e in step) for step in letters]
    assert [point["value"] for point in shown["curves"]["Training reward"]["lines"]["letters"]] == pytest.approx(
        means, rel=1e-4
    )
    assert {point["value"] for point in shown["curves"]["Share of episodes failed"]["lines"]["fragile"]} == {1}
    assert [sum(row[1:]) for row in shown["seconds"]["steps"]] == pytest.approx([s["seconds"] for s in steps], rel=1e-3)


@given(st.integers(0, 2000))
def test_a_long_line_is_thinned_and_keeps_its_last_step(count):
    points = curves.downsample([(step, 0.25) for step in range(count)])
    assert len(points) <= curves.POINTS and points[-1:] == [[count - 1, 0.25]][:count]


@given(st.lists(st.integers(0, 258), min_size=1, max_size=30))
def test_the_pieces_of_any_ids_make_their_text(ids):
    backend = tokenizer().backend_tokenizer
    pieces = transcript._pieces(ids, text := backend.decode(ids, skip_special_tokens=False), backend)
    assert len(pieces) == len(ids) and "".join(pieces) == text


def test_another_models_tokenizer_is_not_used(copy):
    path = copy("swapped", "more/scripted")
    shutil.copy(chats.folder("llama3") / "tokenizer.json", path / "model")
    turns = transcript.transcript(opened(path), "episodes/train-00000004.jsonl:0")["tree"][0]["turns"]
    assert [turn["pieces"] for turn in turns] == [None] * 4


def test_turns_stored_without_messages_show_their_ids_decoded(copy):
    released = "parent shared new_ids completion_ids logprobs versions text finish kind used values reward observation"

    def strip(row):
        row["turns"] = [{key: turn[key] for key in released.split()} for turn in row["turns"]]

    rewrite(path := copy("old"), strip)
    at = whole(run := opened(path), task="test1")["rows"][0]["at"]
    first, second = transcript.transcript(run, at)["tree"][0]["turns"]
    assert first["prompt"] == "<|im_start|>user\ntest 1<|im_end|>\n<|im_start|>assistant\n"
    assert "user\nmore" in second["prompt"] and "test 1" not in second["prompt"] and second["extends"]


def test_evidence_that_is_not_the_episodes_is_called_out(copy):
    rewrite(path := copy("forged", "more/scripted"), lambda row: row.update(reward=0.25))
    signature = transcript.transcript(opened(path), "episodes/train-00000004.jsonl:0")["signature"]
    assert signature["ok"] is False and "the evidence has 1.0" in signature["detail"]


def test_steps_that_were_rolled_back_are_left_out(copy):
    runs = Runs(path := copy("undone"))
    at = whole(runs.open("undone"), first=3)["rows"][0]["at"]
    EventLog(path / "events.jsonl").append("rollback", step=1)
    run = runs.open("undone")
    assert {row["step"] for row in whole(run)["rows"]} == {0, 1}
    assert [point["last"] for point in overview.overview(run)["curves"]["Entropy"]["lines"][""]] == [1]
    assert not episodes.pairs(run)["tasks"]
    with pytest.raises(UserError, match="rolled back"):
        transcript.transcript(run, at)


def test_an_evaluations_parts_and_one_under_other_settings_are_left_out(copy):
    with RunFolder.claim(copy("again")) as folder:
        stored, last = [*folder.episodes()], {k: v for k, v in folder.last("eval").items() if k != "type"}
        folder.log.append(PART, **last | folder.write_episodes("part", stored[:1]))
        del last["file"]
        folder.log.append("eval", **last | {"step": 2, "settings": "other"})
    assert whole(run := Run("again", folder))["count"] == len(stored)
    assert [point["last"] for point in overview.overview(run)["curves"]["Held-out success"]["lines"][""]] == [0, 3]


def test_a_damaged_or_missing_file_is_named_and_the_others_are_shown(copy):
    path = copy("hurt")
    one, two, three = sorted(path.glob("episodes/train-*"))
    one.write_bytes(one.read_bytes().replace(b'"letters"', b'"Letters"'))
    two.unlink()
    three.write_bytes(three.read_bytes().replace(b"\n", b"\r\n"))
    found = whole(opened(path), split="train")
    assert {row["step"] for row in found["rows"]} == {3}
    assert [problem.split()[0] for problem in found["problems"]] == [f"episodes/{two.name}", f"episodes/{one.name}"]
    assert f"{one.name} is damaged" in share.share(RunFolder.open(path))


def test_only_this_machines_names_are_answered(url):
    for host, status in {
        "localhost:9": 200,
        "[::1]:9": 200,
        "example.test": 403,
        "localhost.example.test:9": 403,
    }.items():
        assert get(f"{url}runs", headers={"Host": host}).status_code == status
    assert httpx.post(f"{url}runs", timeout=None).status_code == 405


async def test_beyond_loopback_every_path_needs_the_key(root):
    transport = httpx.ASGITransport(application(Runs(root), "key"))
    async with httpx.AsyncClient(transport=transport, base_url="http://trainer.test") as client:
        found = {
            path: (await client.get(path)).status_code for path in ("/", "/runs", "/kex/runs", "/key/", "/key/runs")
        }
    assert found == {"/": 404, "/runs": 404, "/kex/runs": 404, "/key/": 200, "/key/runs": 200}


def test_nothing_outside_the_folder_is_read(url, root, copy, tmp_path):
    outside, path = shutil.copytree(root / "more/scripted", tmp_path / "outside"), copy("leaky", "more/scripted")
    [image] = path.glob("images/*")
    assert get(f"{url}image?run=copies/leaky&hash={image.stem}").content == image.read_bytes()
    (path.parent / "link").symlink_to(outside)
    for name in ("images", "episodes"):
        shutil.rmtree(path / name)
        (path / name).symlink_to(outside / name)
    for asked in (
        f"run?run={outside}",
        f"run?run=../{tmp_path.name}/outside",
        "run?run=copies/link",
        f"image?run=copies/leaky&hash={image.stem}",
        f"image?run=more/scripted&hash=../images/{image.stem}",
        "episode?run=copies/leaky&at=episodes/train-00000004.jsonl:0",
        "episode?run=real&at=../more/scripted/episodes/train-00000004.jsonl:0",
        "real/events.jsonl",
    ):
        assert (answer := get(url + asked)).status_code == 404 and answer.json()["error"], asked
    assert get(f"{url}episodes?run=real&first=x").json()["error"].startswith("first: ")


def test_mistakes_on_the_command_line_name_their_cause(root, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="cannot listen"):
        view(str(root), port=taken.getsockname()[1])
    for message, command in {
        "no such folder": lambda: view(str(tmp_path / "none")),
        "For a URL": lambda: view("memory://runs/one"),
        "no such port": lambda: view(str(root), port=70000),
        "add --html": lambda: report(str(root / "real"), out=tmp_path / "x.html"),
        "cannot be written": lambda: report(str(root / "real"), html=True, out=tmp_path),
    }.items():
        with pytest.raises(UserError, match=message):
            command()


def test_a_shared_file_keeps_to_its_limits_and_to_whole_tasks(copy, monkeypatch):
    with RunFolder.claim(copy("long")) as folder:
        add_step(folder, [*folder.episodes()])
    monkeypatch.setattr(share, "MAX_EPISODES", 20)
    sample = share._sample(run := Run("long", folder))
    assert len(sample["rows"]) == len(sample["episode"]) == 20
    assert {row["split"] for row in sample["rows"]} == {"train", "eval"}
    assert sample["pairs"]["tasks"] and all(task in episodes.pairs(run)["tasks"] for task in sample["pairs"]["tasks"])
    monkeypatch.setattr(share, "MAX_BYTES", 10_000)
    assert 1000 < len(json.dumps(share._sample(run)["episode"])) <= 10_000


def test_a_run_at_a_url_is_shared_without_torch(root, tmp_path):
    script = "import sys, atoll.cli; atoll.cli.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "report", f"file://{root}/more/scripted", "--html", "--json"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(printed)["steps"] == 4
    text = (tmp_path / "scripted.html").read_text("utf-8")
    assert "data:image/png;base64," in text and '"pieces": ["' in text and str(root) not in text
