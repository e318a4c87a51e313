"""The `computer-use` recipe's tasks. Each opens at a product's page, and takes two clicks: an option, and Buy.

The model has never been taught to point, so the prompt has a worked example for each place where an option can be, on a
sketch of the page. Which place holds which option differs between products.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from atoll.core.images import PLACEHOLDER, Image
from atoll.envs.browser.actions import ASK
from atoll.recipes.messages import chat
from atoll.recipes.shop import requests

SYSTEM = "Click the option, and then Buy. Reply click[x, y]."
OPTIONS = ("gold", "large", "purple", "small", "gray")
BOUGHT = ("gold", "large", "small")  # If every example went on to Buy, the model would click nothing else.


class Button(NamedTuple):
    """A button's centre and half of its size, in thousandths of the page."""

    x: int
    y: int
    half_width: int
    half_height: int = 65


BUTTONS = {
    "gold": Button(330, 390, 120),
    "large": Button(780, 550, 190),
    "purple": Button(580, 390, 120),
    "small": Button(390, 550, 190),
    "gray": Button(840, 390, 120),
    "Back": Button(260, 710, 230),
    "Buy": Button(740, 710, 230),
    "Search": Button(850, 75, 120, half_height=45),
}


def _sketch(chosen: str | None = None) -> str:
    """Draw a product's page, with the `chosen` option pressed, and return it as a data URI."""
    from PIL import Image as Pillow
    from PIL import ImageDraw

    page = Pillow.new("RGB", (1000, 1000), "white")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 1000, 150), "#17405c")
    draw.rounded_rectangle((30, 30, 710, 120), 15, "white")
    for y, text in ((230, "Comet kite: paper, $24"), (390, "color:"), (550, "size:")):
        draw.text((30, y), text, "black", anchor="lm", font_size=48)
    fills = {chosen: "#17405c", "Buy": "#f5b931"}
    for label, (x, y, half_width, half_height) in BUTTONS.items():
        box = (x - half_width, y - half_height, x + half_width, y + half_height)
        draw.rounded_rectangle(box, 15, fills.get(label, "#dbe7f0"))
        draw.text((x, y), label, "white" if label == chosen else "black", anchor="mm", font_size=48)
    return Image.of(page.reduce(2)).uri


def _click(label: str) -> str:
    return f"click[{BUTTONS[label].x}, {BUTTONS[label].y}]"


def _tasks(held_out: bool, count: int) -> Iterator[dict[str, Any]]:
    nothing_chosen = _sketch()
    examples = []
    images = []
    for option in OPTIONS:
        examples += [f"{PLACEHOLDER}Choose {option}.", _click(option)]
        images.append(nothing_chosen)
        if option in BOUGHT:
            examples += [PLACEHOLDER + ASK, _click("Buy")]
            images.append(_sketch(option))
    for request in requests(held_out, count):
        (value,) = request.goal["options"].values()
        yield {
            "prompt": chat(SYSTEM, *examples, f"Choose {value}."),
            "images": images,
            "start": request.product_name,
            "category": request.goal["category"],
            "options": request.goal["options"],
        }


def train() -> Iterator[dict[str, Any]]:
    return _tasks(held_out=False, count=200)


def held_out() -> Iterator[dict[str, Any]]:
    return _tasks(held_out=True, count=32)
