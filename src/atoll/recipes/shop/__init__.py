"""A small web shop in the manner of WebShop (Yao et al., 2022): the agent searches, chooses options, and buys.

`catalogue.py` has the products and the reward, and `visit.py` has the pages. An agent sees those as text (`text.py`)
or in a real browser (`html.py` and `browser.py`).

This file generates the default catalogue, and the `shop` recipe's tasks. Each kind of product comes in three materials,
from two makers each, whose prices and options differ. So a search alone cannot tell which of the two to buy. Held-out
tasks ask for kinds of product that training never does.
"""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from atoll.recipes.messages import chat
from atoll.recipes.shop.text import SYSTEM


class Department(NamedTuple):
    """Kinds of product that come in the same materials. Each field is a list of words."""

    materials: str
    training_kinds: str
    held_out_kinds: str


class Example(NamedTuple):
    """A worked example for the prompt. Its product is one that the shop does not have."""

    request: str
    search: str  # a material and a kind of product
    prices: dict[str, int]  # by maker
    option: str


class Request(NamedTuple):
    text: str
    goal: dict[str, Any]  # the task's columns, which `catalogue.Goal` reads
    product_name: str  # the product that the request was written from


DEPARTMENTS = (
    Department("wool cotton silk linen", "shirt coat hat dress blanket skirt robe vest", "jacket sweater curtain"),
    Department("leather canvas nylon rubber", "bag belt boot glove wallet collar", "backpack helmet"),
    Department("oak pine steel bamboo", "chair table desk shelf bench bed frame", "ladder cabinet stool"),
    Department("glass copper clay plastic", "bowl cup plate jar lamp pot tray", "bottle bucket"),
)
MAKERS = """Atlas Delta Echo Falcon Harbor Luna Maple Metro Nova Orion Phoenix Ridge Sierra Summit Terra Vista
Alpha Arrow Aurora Beacon Canyon Cedar Crown Eagle Forest Globe Horizon Island Jupiter Liberty Lotus Meadow Mercury
Nordic Ocean Omega Pacific Pioneer Polar Prairie Raven River Royal Saturn Solar Tiger Valley Venus"""
COLOURS = "red blue green black white yellow pink brown"
SIZES = "small medium large"
WORDINGS = (
    "I need a {thing} in {value}, for at most ${limit}.",
    "Find me a {thing}. It must be {value} and cost ${limit} or less.",
    "Buy a {value} {thing} for up to ${limit}.",
    "I have ${limit} for a {thing}, and I want it in {value}.",
)
EXAMPLES = (
    Example("I need a paper kite in purple, for at most $30.", "paper kite", {"Comet": 24, "Alpine": 41}, "purple"),
    Example("Buy a large marble statue for up to $70.", "marble statue", {"Regal": 88, "Coral": 52}, "large"),
    Example(
        "Find me a velvet pillow. It must be gold and cost $50 or less.",
        "velvet pillow",
        {"Willow": 37, "Ember": 63},
        "gold",
    ),
    Example("I have $40 for a brass bell, and I want it in small.", "brass bell", {"Prism": 33, "Aspen": 59}, "small"),
)


def products() -> Iterator[dict[str, Any]]:
    rng = random.Random("catalogue")
    for department in DEPARTMENTS:
        for kind in department.training_kinds.split() + department.held_out_kinds.split():
            makers = rng.sample(MAKERS.split(), 6)
            materials = rng.sample(department.materials.split(), 3) * 2
            for maker, material in zip(makers, materials, strict=True):
                sizes = SIZES.split()
                sizes.remove(rng.choice(sizes))
                yield {
                    "name": f"{maker} {kind}",
                    "category": kind,
                    "attributes": [material],
                    "price": rng.randrange(10, 90),
                    "options": {"color": rng.sample(COLOURS.split(), 3), "size": sizes},
                }


def requests(held_out: bool, count: int) -> Iterator[Request]:
    """Yield requests that each ask for one product's material and kind, one of its options, and a price limit."""
    rng = random.Random(f"goals {held_out}")
    kinds = []
    for department in DEPARTMENTS:
        kinds += (department.held_out_kinds if held_out else department.training_kinds).split()
    candidates = [
        (product, option, value)
        for product in products()
        if product["category"] in kinds
        for option, values in product["options"].items()
        for value in values
    ]
    for product, option, value in rng.sample(candidates, count):
        limit = (product["price"] // 10 + rng.randint(1, 3)) * 10
        thing = f"{product['attributes'][0]} {product['category']}"
        text = rng.choice(WORDINGS).format(thing=thing, value=value, limit=limit).replace(" a oak", " an oak")
        goal = {
            "category": product["category"],
            "attributes": product["attributes"],
            "options": {option: value},
            "max_price": limit,
        }
        yield Request(text, goal, product["name"])


def _example_texts(example: Example) -> list[str]:
    """Return the pages and the actions of an episode that buys the cheaper product, in turn."""
    material, kind = example.search.split()
    prices = {f"{maker} {kind}": price for maker, price in example.prices.items()}
    cheapest = min(prices, key=lambda name: prices[name])
    results = "".join(f"[{name}] {material}, ${price}\n" for name, price in prices.items())
    options = "color: [gold] [purple] [gray]\nsize: [small] [large]"
    return [
        f"{example.request}\nSearch the shop.",
        f"search[{example.search}]",
        f"{results}[Next]",
        f"click[{cheapest}]",
        f"{cheapest}: {material}, ${prices[cheapest]}\n{options}\n[Back] [Buy]\n{example.request}",
        f"click[{example.option}]",
        f"Chosen: {example.option}\n[Back] [Buy]",
        "click[Buy]",
    ]


def _tasks(held_out: bool, count: int) -> Iterator[dict[str, Any]]:
    examples = [text for example in EXAMPLES for text in _example_texts(example)]
    for request in requests(held_out, count):
        yield {"prompt": chat(SYSTEM, *examples, request.text), **request.goal}


def train() -> Iterator[dict[str, Any]]:
    return _tasks(held_out=False, count=800)


def held_out() -> Iterator[dict[str, Any]]:
    return _tasks(held_out=True, count=80)
