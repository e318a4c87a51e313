"""The `vlm` recipe's tasks: questions about drawn pictures.

Each of four answers is right equally often, so a policy that does not look scores a quarter at best.
"""

import random
import re
from collections.abc import Callable
from typing import Any

from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from atoll.core.environment import Grade
from atoll.core.explanation import compared
from atoll.core.records import Task

Row = dict[str, Any]
COLOURS = {"red": "#d62020", "green": "#20a030", "blue": "#2040e0", "yellow": "#f0d010"}
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
DISHES = ("tea", "milk", "bread", "rice", "salad", "jam", "soup", "cake", "fish", "pasta", "juice", "pie")
SIDE = 256  # pixels
TRAINED = 32  # tasks of each kind
HELD_OUT = 20


def _shapes(draw: ImageDraw.ImageDraw, rng: random.Random, answer: int) -> Row:
    """Draw `answer + 1` circles of one colour, among squares of another."""
    circle_colour, square_colour = rng.sample(sorted(COLOURS), 2)
    count = answer + 1
    for index, cell in enumerate(rng.sample(range(9), count + rng.randint(1, 3))):
        x, y = (12 + 80 * along + rng.randint(0, 16) for along in divmod(cell, 3))
        box = (x, y, x + 54, y + 54)
        if index < count:
            draw.ellipse(box, COLOURS[circle_colour])
        else:
            draw.rectangle(box, COLOURS[square_colour])
    return {"prompt": f"How many {circle_colour} circles are there?", "answer": count}


def _chart(draw: ImageDraw.ImageDraw, rng: random.Random, answer: int) -> Row:
    """Draw four bars of different colours, of which the colour with the index `answer` is tallest or shortest."""
    right = sorted(COLOURS)[answer]
    word = rng.choice(["tallest", "shortest"])
    heights = sorted((40 + 55 * rank + rng.randint(0, 15) for rank in range(4)), reverse=word == "tallest")
    other_colours = rng.sample(sorted(COLOURS.keys() - {right}), 3)
    bars = list(zip([right, *other_colours], heights, strict=True))
    for place, (colour, height) in enumerate(rng.sample(bars, 4)):
        draw.rectangle((28 + 56 * place, 240 - height, 68 + 56 * place, 240), COLOURS[colour])
    draw.line([(14, 10), (14, 240), (250, 240)], "black", 2)
    return {"prompt": f"What colour is the {word} bar?", "answer": right.capitalize()}


def _menu(draw: ImageDraw.ImageDraw, rng: random.Random, answer: int) -> Row:
    """Draw four dishes with their prices, and ask about the one with the index `answer`."""
    dishes = rng.sample(DISHES, 4)
    prices = rng.sample(range(11, 100), 4)
    font = ImageFont.load_default(30)
    for line, (dish, price) in enumerate(zip(dishes, prices, strict=True)):
        draw.text((24, 24 + 56 * line), dish, "black", font)
        draw.text((180, 24 + 56 * line), str(price), "black", font)
    return {"prompt": f"What is the price of the {dishes[answer]}?", "answer": prices[answer]}


def _rows(make: Callable[[ImageDraw.ImageDraw, random.Random, int], Row], name: str, count: int) -> list[Row]:
    rows = []
    for index in range(count):
        picture = Pillow.new("RGB", (SIDE, SIDE), "white")
        row = make(ImageDraw.Draw(picture), random.Random(f"{name}-{index}"), index % 4)
        rows.append({"id": f"{name}-{index}", "image": picture, **row})
    return rows


def shapes() -> list[Row]:
    return _rows(_shapes, "shapes", TRAINED)


def shapes_held_out() -> list[Row]:
    return _rows(_shapes, "shapes-held-out", HELD_OUT)


def charts() -> list[Row]:
    return _rows(_chart, "charts", TRAINED)


def charts_held_out() -> list[Row]:
    return _rows(_chart, "charts-held-out", HELD_OUT)


def menus() -> list[Row]:
    return _rows(_menu, "menus", TRAINED)


def menus_held_out() -> list[Row]:
    return _rows(_menu, "menus-held-out", HELD_OUT)


def counted(task: Task, reply: str) -> Grade:
    """Give 1 if the reply's only number, in digits or as a word, is the answer."""
    numbers = set()
    for word in re.findall(r"[a-z]+|\d+", reply.lower()):
        if word in NUMBERS:
            numbers.add(str(NUMBERS.index(word)))
        elif word.isdigit():
            numbers.add(word)
    answer = str(task.data["answer"])
    return Grade(float(numbers == {answer}), compared(answer, " and ".join(sorted(numbers)) or "no number"))
