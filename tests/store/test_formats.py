"""Runs that earlier versions wrote. If one of these fails, mend the code: the fixtures are never made again."""

import json
import shutil
from pathlib import Path

import httpx
import pytest

import atoll
from atoll.cli.commands import app
from atoll.store.folder import FORMAT, RunFolder
from atoll.viewer.runs import Runs
from atoll.viewer.server import application

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1))
def old(request, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "project")


def printed(capsys, *words):
    with pytest.raises(SystemExit) as ended:
        app([*map(str, words)])
    assert not ended.value.code
    return capsys.readouterr().out


def like(found, wanted):
    """`found` without the keys that were added since."""
    if isinstance(wanted, dict):
        return {key: like(found[key], wanted[key]) for key in wanted}
    return [like(*pair) for pair in zip(found, wanted, strict=True)] if isinstance(wanted, list) else found


def test_it_is_reported_exported_and_passes_the_gate(old, capsys):
    expected = json.loads((old / "expected.json").read_text())
    report = json.loads(printed(capsys, "report", old / "run", "--json"))
    episodes = [*map(json.loads, printed(capsys, "export", old / "run").splitlines())]
    assert like({"report": report, "episodes": episodes}, expected) == expected
    (image,) = {path for episode in episodes for path in episode["images"]}
    assert atoll.Image.read(Path(image).read_bytes()) == atoll.Image.read((old / "picture.png").read_bytes())
    assert json.loads(printed(capsys, "gate", old / "run", "--json"))["proven"]


async def test_it_is_viewed(old):
    transport = httpx.ASGITransport(application(Runs(old)))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost", params={"run": "run"}) as client:
        (image,) = old.glob("run/images/*.png")
        assert (await client.get("/image", params={"hash": image.stem})).content == image.read_bytes()
        assert (await client.get("/run")).status_code == 200
        while (found := (await client.get("/episodes")).json())["unread"]:
            pass
        assert len(found["rows"]) == len(json.loads((old / "expected.json").read_text())["episodes"])
        for row in found["rows"]:
            assert (await client.get("/episode", params={"at": row["at"]})).status_code == 200


@pytest.mark.slow
def test_it_resumes_from_its_weights_and_its_place_among_the_tasks(old):
    weights = RunFolder.open(old / "run").last("model")["hash"]
    report = atoll.train(old / "recipe.toml", {"steps": 3})
    run = RunFolder.open(old / "run")
    assert report.steps == 3 and report.gain is not None and run.last("start")["resumed"] == 2
    assert [e["hash"] for e in run.log.events if e["type"] == "publish" and e["step"] == 2] == [weights] * 2
    assert len({episode.task_id for episode in run.episodes() if episode.split == "train"}) == 6
