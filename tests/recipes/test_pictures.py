"""The `vlm` recipe's tasks, and its model's real processor."""

from collections import Counter

import pytest
from PIL import ImageColor

from atoll.config.load import load
from atoll.core.images import Image
from atoll.core.records import Task
from atoll.model.settings import fetch
from atoll.recipes import pictures
from tests.support.seeing import noise, prompt, says, seeing, table


def areas(picture):
    counts = {colour: count for count, colour in picture.getcolors()}
    return {name: counts.get(ImageColor.getrgb(code), 0) for name, code in pictures.COLOURS.items()}


def test_each_answer_can_be_read_from_the_pixels():
    for row in pictures.shapes() + pictures.shapes_held_out():
        circles = areas(row["image"])[row["prompt"].split()[2]] / (3.1416 * 27.5**2)
        assert circles == pytest.approx(row["answer"], abs=0.1)
    for row in pictures.charts() + pictures.charts_held_out():
        bars, pick = areas(row["image"]), max if "tallest" in row["prompt"] else min
        assert pick(bars, key=bars.get) == row["answer"].lower()


def test_answers_are_balanced_and_no_picture_is_held_out_and_trained():
    sets = [pictures.shapes(), pictures.shapes_held_out(), pictures.charts(), pictures.charts_held_out()]
    assert all(list(Counter(row["answer"] for row in rows).values()) == [len(rows) // 4] * 4 for rows in sets)
    sets += [pictures.menus(), pictures.menus_held_out()]
    assert len({Image.of(row["image"]) for rows in sets for row in rows}) == sum(map(len, sets))


@pytest.mark.parametrize(
    ("reply", "reward"), {" 3.": 1, "There are three.": 1, "2 or 3": 0, "13": 0, "3.5": 0, "": 0}.items()
)
def test_a_count_is_right_if_it_is_the_only_number(reply, reward):
    grade = pictures.counted(Task("t", "", {"answer": 3}), reply)
    assert (grade.reward, grade.info["expected"], grade.info["found"] == "3") == (reward, "3", bool(reward))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "height", "size"), [(256, 256, 512), (640, 480, 1024), (300, 1000, None)])
def test_smolvlms_own_processor_gives_the_same_ids(width, height, size):
    from transformers import AutoProcessor

    folder, image = fetch(load("vlm").model.name, weights=False), noise(0, width, height)
    own = AutoProcessor.from_pretrained(folder, **({"size": {"longest_edge": size}} if size else {}))
    text = own.apply_chat_template([says(image, "What is it?")], add_generation_prompt=True)
    expected = own(text=text, images=[image.pixels()])["input_ids"][0]
    assert prompt(seeing(folder, table("idefics3", max_size=size)), image, "What is it?")[0] == expected
