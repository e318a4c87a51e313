"""An image is stored once, wherever the run is."""

import json
from contextlib import nullcontext

import pytest

import atoll
from atoll.cli.export import export
from atoll.core.images import Image, images_of
from atoll.store.episodes import restore_episode
from atoll.store.places import open_run
from tests.support.pictures import noise
from tests.support.runs import Letters


class Screens(Letters):
    async def act(self, reply):
        return atoll.Observation("see", images=(Image.of(noise()), Image.of(noise(self.row["screen"]))))


class Environment:
    def open(self, task):
        return nullcontext(Screens(task))


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_images_are_stored_once_and_exported_by_path(project, capsys, monkeypatch, scheme):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    project.values["envs"][0]["kind"] = f"{__file__}:Environment"
    project.tasks([{"screen": 1}] * 4)
    project.hold_out(2, screen=2)
    project.train(f"out={scheme}{project.out}")
    images = [Image.of(noise(seed)) for seed in range(3)]
    assert {file.stem for file in (project.out / "images").iterdir()} == {image.hash for image in images}
    listed = [each for kind in ("eval", "step") for event in project.events(kind) for each in event.get("images", ())]
    assert len(listed) == 3

    episode = next(open_run(f"{scheme}{project.out}").episodes())
    assert images_of(episode.turns[1].messages[0]["content"])[1].pixels() == noise(2)
    export(f"{scheme}{project.out}")
    for row in map(json.loads, capsys.readouterr().out.splitlines()):
        wanted = [images[0], images[1 + (row["split"] == "eval")]]
        assert row["images"] == [f"{scheme}{project.out}/images/{image.hash}.png" for image in wanted]
        assert row["image_count"] == 2


def test_an_episode_that_was_stored_with_the_field_extra_opens(project):
    project.train("steps=1")
    first_line = next(project.out.glob("episodes/train-*")).read_text().splitlines()[0]
    assert restore_episode(json.loads(first_line) | {"extra": False}, "", bytes) == project.episodes()[0]
