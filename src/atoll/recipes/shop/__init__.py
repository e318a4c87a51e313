"""The generated catalogue, and the `shop` recipe's tasks.

Each kind of product comes in three materials, from two makers each, whose prices and options differ. So a search cannot
tell which of the two will do. Held-out tasks ask for kinds that training never does.
"""

import random
from collections.abc import Iterator
from typing import Any

from atoll.recipes.shop.text import SYSTEM

# Materials, the kinds that training asks for, and the held-out kinds.
RANGES = (
    ("wool cotton silk linen", "shirt coat hat dress blanket skirt robe vest", "jacket sweater curtain"),
    ("leather canvas nylon rubber", "bag belt boot glove wallet collar", "backpack helmet"),
    ("oak pine steel bamboo", "chair table desk shelf bench bed frame", "ladder cabinet stool"),
    ("glass copper clay plastic", "bowl cup plate jar lamp pot tray", "bottle bucket"),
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
# Worked examples, with products that the shop does not have: a request, its search, two offers, and the option.
EXAMPLES = (
    ("I need a paper kite in purple, for at most $30.", "paper kite", "Comet 24 Alpine 41", "purple"),
    ("Buy a large marble statue for up to $70.", "marble statue", "Regal 88 Coral 52", "large"),
    ("Find me a velvet pillow. It must be gold and cost $50 or less.", "velvet pillow", "Willow 37 Ember 63", "gold"),
    ("I have $40 for a brass bell, and I want it in small.", "brass bell", "Prism 33 Aspen 59", "small"),
)


def products() -> Iterator[dict[str, Any]]:
    rng = random.Random("catalogue")
    for materials, *kinds in RANGES:
        for kind in " ".join(kinds).split():
            for maker, material in zip(
                rng.sample(MAKERS.split(), 6), rng.sample(materials.split(), 3) * 2, strict=True
            ):
                sizes = SIZES.split()
                sizes.remove(rng.choice(sizes))
                yield {
                    "name": f"{maker} {kind}",
                    "category": kind,
                    "attributes": [material],
                    "price": rng.randrange(10, 90),
                    "options": {"color": rng.sample(COLOURS.split(), 3), "size": sizes},
                }


def goals(held_out: bool, count: int) -> Iterator[tuple[str, dict[str, Any], str]]:
    """A request, its goal, and the name of the product that it was written from."""
    rng, kinds = random.Random(f"goals {held_out}"), " ".join(each[1 + held_out] for each in RANGES).split()
    wishes = [
        (product, key, value)
        for product in products()
        if product["category"] in kinds
        for key, values in product["options"].items()
        for value in values
    ]
    for product, key, value in rng.sample(wishes, count):
        limit, thing = (
            (product["price"] // 10 + rng.randint(1, 3)) * 10,
            f"{product['attributes'][0]} {product['category']}",
        )
        goal = {key: product[key] for key in ("category", "attributes")} | {"options": {key: value}, "max_price": limit}
        request = rng.choice(WORDINGS).format(thing=thing, value=value, limit=limit).replace(" a oak", " an oak")
        yield request, goal, product["name"]


def chat(system: str, *texts: str) -> list[dict[str, str]]:
    turns = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


def _worked() -> Iterator[str]:
    for request, thing, offers, value in EXAMPLES:
        (material, kind), words = thing.split(), offers.split()
        found = [(f"{maker} {kind}", int(price)) for maker, price in zip(words[::2], words[1::2], strict=True)]
        name, price = min(found, key=lambda each: each[1])
        yield from (f"{request}\nSearch the shop.", f"search[{thing}]")
        yield from ("".join(f"[{each}] {material}, ${cost}\n" for each, cost in found) + "[Next]", f"click[{name}]")
        options = "color: [gold] [purple] [gray]\nsize: [small] [large]"
        yield f"{name}: {material}, ${price}\n{options}\n[Back] [Buy]\n{request}"
        yield from (f"click[{value}]", f"Chosen: {value}\n[Back] [Buy]", "click[Buy]")


def _shopping(held_out: bool, count: int) -> Iterator[dict[str, Any]]:
    for request, goal, _ in goals(held_out, count):
        yield {"prompt": chat(SYSTEM, *_worked(), request), **goal}


def train() -> Iterator[dict[str, Any]]:
    return _shopping(False, 800)


def held_out() -> Iterator[dict[str, Any]]:
    return _shopping(True, 80)
