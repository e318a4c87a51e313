"""The `computer-use` recipe's tasks, and the rows of `pointing`, its warm start.

A task opens at a product's page, and takes two clicks: an option, and Buy. Which place holds which option differs
between products, so the model has to read the screen. The rows show that on sketches of the page. Their replies read a
row of buttons up to the wanted one, which this model can do already, and then click: `red, blue: click[580, 390]`.
"""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from atoll.core.images import PLACEHOLDER, Image
from atoll.envs.browser.actions import ASK
from atoll.recipes.messages import chat
from atoll.recipes.shop import COLOURS, MAKERS, SIZES, requests

SYSTEM = "Click the option, and then Buy."
SKETCHES = 32  # each gives a row for every option, and every other one a row for Buy


class Button(NamedTuple):
    """A button's centre and half of its size, in thousandths of the page."""

    x: int
    y: int
    half_width: int
    half_height: int = 65

    @property
    def click(self) -> str:
        return f"click[{self.x}, {self.y}]"


COLOUR_PLACES = (Button(310, 390, 120), Button(580, 390, 120), Button(850, 390, 120))
SIZE_PLACES = (Button(380, 550, 190), Button(780, 550, 190))
OTHER_BUTTONS = {"Back": Button(260, 710, 230), "Buy": Button(740, 710, 230), "Search": Button(850, 75, 120, 45)}


def _sketch(title: str, options: dict[str, Button], chosen: str | None = None) -> str:
    """Draw a product's page, with the `chosen` option pressed, and return it as a data URI."""
    from PIL import Image as Pillow
    from PIL import ImageDraw

    page = Pillow.new("RGB", (1000, 1000), "white")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 1000, 150), "#17405c")
    draw.rounded_rectangle((30, 30, 710, 120), 15, "white")
    for y, text in ((230, title), (390, "color:"), (550, "size:")):
        draw.text((30, y), text, "black", anchor="lm", font_size=48)
    fills = {chosen: "#17405c", "Buy": "#f5b931"}
    for label, (x, y, half_width, half_height) in (options | OTHER_BUTTONS).items():
        box = (x - half_width, y - half_height, x + half_width, y + half_height)
        draw.rounded_rectangle(box, 15, fills.get(label, "#dbe7f0"))
        draw.text((x, y), label, "white" if label == chosen else "black", anchor="mm", font_size=48)
    return Image.of(page.reduce(2)).uri


def _reply(options: dict[str, Button], wanted: str) -> str:
    target = options[wanted]
    read = [label for label, button in options.items() if button.y == target.y and button.x <= target.x]
    return f"{', '.join(read)}: {target.click}"


def demonstrations() -> Iterator[dict[str, Any]]:
    """Yield rows for supervised training. The shop has none of their products."""
    rng = random.Random(0)
    for number in range(SKETCHES):
        sizes = SIZES.split()
        sizes.remove(rng.choice(sizes))
        labels = rng.sample(COLOURS.split(), len(COLOUR_PLACES)) + sizes
        options = dict(zip(labels, COLOUR_PLACES + SIZE_PLACES, strict=True))
        title = f"{rng.choice(MAKERS.split())} kite: paper, ${rng.randrange(10, 90)}"
        page = _sketch(title, options)
        for label in labels:
            prompt = chat(SYSTEM, f"{PLACEHOLDER}Choose {label}.")
            yield {"prompt": prompt, "images": [page], "completion": _reply(options, label)}
        if number % 2:
            label = labels[number % len(labels)]
            prompt = chat(SYSTEM, f"{PLACEHOLDER}Choose {label}.", _reply(options, label), PLACEHOLDER + ASK)
            images = [page, _sketch(title, options, label)]
            yield {"prompt": prompt, "images": images, "completion": OTHER_BUTTONS["Buy"].click}


def _tasks(held_out: bool, count: int) -> Iterator[dict[str, Any]]:
    for request in requests(held_out, count):
        (value,) = request.goal["options"].values()
        yield {
            "prompt": chat(SYSTEM, f"Choose {value}."),
            "start": request.product_name,
            "category": request.goal["category"],
            "options": request.goal["options"],
        }


def train() -> Iterator[dict[str, Any]]:
    return _tasks(held_out=False, count=200)


def held_out() -> Iterator[dict[str, Any]]:
    return _tasks(held_out=True, count=32)
