"""Images in task files."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from atoll.core.errors import UserError
from atoll.core.images import Image, parts_of
from atoll.envs.answer import AnswerSettings
from atoll.tasks.read import read_tasks
from tests.support.pictures import noise, saved, serving, uri

FILES = [saved(noise(seed)) for seed in range(2)]
A, B = map(Image.read, FILES)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "pics").mkdir()
    for name, data in zip("ab", FILES, strict=True):
        (tmp_path / f"pics/{name}.png").write_bytes(data)

    def read(row, **options):
        if isinstance(row, pa.Table):
            pq.write_table(row, tmp_path / "tasks")
        else:
            (tmp_path / "tasks").write_text(row if isinstance(row, str) else json.dumps(row))
        return read_tasks(str(tmp_path / "tasks"), lambda _: None, **options)[0]

    return read


def user(*blocks):
    return [{"role": "user", "content": [*blocks, {"type": "text", "text": "q"}]}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "image": "pics/a.png"},
        {"prompt": "q", "Images": ["pics\\a.png"]},
        {"prompt": "<image>q", "image": uri(FILES[0])},
        {"prompt": "q", "image": uri(FILES[0]).split(",")[1]},
        {"prompt": [{"role": "user", "content": "<image>q"}], "images": [{"image": "pics/a.png"}]},
        {"prompt": [{"role": "user", "content": "q"}], "image": "pics/a.png"},
        {"prompt": user({"type": "image"}), "image": "pics/a.png"},
        {"prompt": user({"type": "image", "path": "pics/a.png"})},
        {"prompt": user({"type": "image_url", "image_url": {"url": uri(FILES[0])}})},
        {"prompt": user({"type": "image", "source": {"type": "base64", "data": uri(FILES[0]).split(",")[1]}})},
        'prompt,images\nq,"[""pics/a.png""]"',
        pa.Table.from_pylist([{"prompt": "q", "image": FILES[0]}]),
        pa.Table.from_pylist([{"prompt": "<image>q", "images": [{"bytes": FILES[0], "path": "elsewhere.png"}]}]),
    ],
    ids=lambda _: "",
)
def test_every_way_to_give_an_image_gives_the_same_message(read, row):
    task = read(row)
    assert parts_of(task.messages()[0]["content"]) == [A, "q"] and task.images == (A,)
    assert len(json.dumps(task.data)) < 80


def test_images_keep_their_places_and_a_plain_prompt_its_system_message(read):
    task = read(
        {"prompt": "Is <image> like <image>?", "pair": ["pics/b.png", "pics/a.png"]}, columns={"images": "pair"}
    )
    system, asked = task.messages("Look.")
    assert system["content"] == "Look." and parts_of(asked["content"]) == ["Is ", B, " like ", A, "?"]


def test_a_url_is_fetched(read):
    with serving({"/a?size=1": "/moved", "/moved": FILES[0]}) as (port, _):
        assert read({"prompt": "q", "image": f"http://127.0.0.1:{port}/a?size=1"}).images == (A,)
        with pytest.raises(UserError, match="answers 404"):
            read({"prompt": "q", "image": f"http://127.0.0.1:{port}/b"})


def test_a_function_may_give_pillow_images(tmp_path):
    (tmp_path / "make.py").write_text(
        "from tests.support.pictures import noise\ndef rows(): yield {'prompt': 'q', 'image': noise()}"
    )
    assert read_tasks(f"{tmp_path}/make.py:rows", lambda _: None)[0].images == (A,)


def test_a_task_is_known_by_its_pixels_and_not_their_place(read):
    first, moved, other = (read({"prompt": "q", "image": each}) for each in ("pics/a.png", uri(FILES[0]), "pics/b.png"))
    content = AnswerSettings().content
    assert content(first) == content(moved) != content(other)


@pytest.mark.parametrize("value", ["python:3.11", "", 3, {"name": "debian"}])
def test_a_column_that_names_no_picture_stays_data(read, value):
    task = read({"prompt": "Explain the <image> tag" if value == "" else "q", "image": value})
    assert task.data["image"] == value and not task.images


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"prompt": "q", "image": "pics/c.png"},
            "line 1: the image 'pics/c.png' cannot be read: there is no such file",
        ),
        ({"prompt": "q", "image": uri(FILES[0][:-60])}, "the image in the row cannot be read: the image is damaged"),
        ({"prompt": "<image><image>", "image": "pics/a.png"}, "2 places for an image, but the row has 1"),
        ({"prompt": user({"type": "image"})}, "1 places for an image, but the row has 0"),
        ({"prompt": "q", "images": ["pics/a.png"] * 65}, "at most 64"),
    ],
)
def test_a_bad_image_is_refused_with_its_place(read, row, cause):
    with pytest.raises(UserError, match=cause):
        read(row)
