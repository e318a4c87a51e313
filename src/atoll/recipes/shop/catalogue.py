"""Products, what a task asks of one, and the search over them."""

import hashlib
import math
import os
import re
import sqlite3
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from atoll.core.records import Task
from atoll.tasks.formats import json_cell
from atoll.tasks.read import read_tasks

GENERATED = "atoll.recipes.shop:products"
BUY, BACK, NEXT = "Buy", "Back", "Next"
MAX_PRODUCTS = 200_000
MAX_TEXT = 200  # characters of a name, an attribute or an option
MAX_LIST = 50  # attributes, options, values of one option, words of a search, and its results


def fold(text: str) -> str:
    """Neither case nor spacing tells two texts apart."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class Product:
    name: str
    price: float
    category: str
    attributes: list[str]
    options: dict[str, list[str]]

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        row = _keyed(row)
        if missing := [key for key in ("name", "price") if key not in row]:
            raise ValueError(f"a product needs a `{missing[0]}`; the row has {', '.join(row) or 'nothing':.200}")
        if fold(name := _text(row["name"], "name")) in map(fold, (BUY, BACK, NEXT)):
            raise ValueError(f"a product cannot be named {name!r}, which is one of the shop's buttons")
        return cls(name, _price(row["price"], "price"), *_described(row))


@dataclass(frozen=True)
class Goal:
    max_price: float | None
    category: str
    attributes: list[str]
    options: dict[str, list[str]]  # any one of an option's values will do
    start: str  # the product at whose page the episode opens, if any

    @classmethod
    def of(cls, task: Task) -> Self:
        row = _keyed(task.data)
        if not row.keys() & {"category", "attributes", "options", "max_price"}:
            raise ValueError("a shop task needs at least one of `category`, `attributes`, `options` and `max_price`")
        limit = _price(row["max_price"], "max_price") if "max_price" in row else None
        return cls(limit, *_described(row), _text(row["start"], "start") if "start" in row else "")

    def unmet(self, product: Product, chosen: Mapping[str, str]) -> list[str]:
        has, picked = set(map(fold, product.attributes)), {fold(key): fold(value) for key, value in chosen.items()}
        unmet = [each for each in self.attributes if fold(each) not in has]
        for key, values in self.options.items():
            if picked.get(fold(key), "") not in map(fold, values):
                unmet.append(f"{key} {' or '.join(values)}")
        over = self.max_price is not None and product.price > self.max_price
        return [*unmet, "within the price"] if over else unmet

    def fits(self, product: Product) -> bool:
        return not self.category or fold(self.category) == fold(product.category)

    def reward(self, product: Product, chosen: Mapping[str, str]) -> float:
        """The share of the attributes, options and price that are met, or 0 in another category."""
        asked = len(self.attributes) + len(self.options) + (self.max_price is not None)
        return self.fits(product) * (1 - len(self.unmet(product, chosen)) / max(asked, 1))

    def best_choice(self, product: Product) -> dict[str, str]:
        wanted = {(fold(key), fold(value)) for key, values in self.options.items() for value in values}
        return {
            key: each for key, values in product.options.items() for each in values if (fold(key), fold(each)) in wanted
        }


class Catalogue:
    def __init__(self, source: str) -> None:
        self.named: dict[str, Product] = {}
        read_tasks(source, self._add, lambda row: {"prompt": "-", "product": row}, leads=("name",))
        self.products = list(self.named.values())
        self.hash = hashlib.sha256(repr(self.products).encode()).hexdigest()
        self._categories: dict[str, list[Product]] = {}
        for product in self.products:
            self._categories.setdefault(fold(product.category), []).append(product)
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.execute("create virtual table products using fts5(words, tokenize = 'porter unicode61')")
        rows = ((n, fold(" ".join([p.name, p.category, *p.attributes]))) for n, p in enumerate(self.products))
        self._index.executemany("insert into products(rowid, words) values (?, ?)", rows)

    def _add(self, row: Task) -> None:
        product = Product.of(row.data["product"])
        if self.named.setdefault(fold(product.name), product) is not product:
            raise ValueError(f"two products are named {product.name!r}, and an agent picks one by its name")
        if len(self.named) > MAX_PRODUCTS:
            raise ValueError(f"a catalogue holds at most {MAX_PRODUCTS:,} products")

    def search(self, query: str) -> list[Product]:
        """By BM25. Each word is quoted, so none is an operator."""
        words = list(dict.fromkeys(re.findall(r"\w+", fold(query))))[:MAX_LIST]
        match = " OR ".join(f'"{word}"' for word in words or [""])
        ranked = "select rowid from products where products match ? order by rank, rowid limit ?"
        return [self.products[row] for (row,) in self._index.execute(ranked, (match, MAX_LIST))]

    def answer(self, goal: Goal) -> Product:
        """A product that meets the whole goal. Raises `ValueError` if the task cannot be done."""
        if goal.start and fold(goal.start) not in self.named:
            raise ValueError(f"`start` is {goal.start!r}, and the catalogue has no product of that name")
        among = self._categories.get(fold(goal.category)) if goal.category else self.products
        if not among:
            raise ValueError(f"the catalogue has no product in the category {goal.category!r}")
        for product in among:
            if not goal.unmet(product, goal.best_choice(product)):
                return product
        unmet, name = min(((goal.unmet(p, goal.best_choice(p)), p.name) for p in among), key=lambda each: len(each[0]))
        raise ValueError(f"no product meets this task: the nearest, {name!r}, is not {', '.join(unmet)}")


def load(source: str | None) -> Catalogue:
    """Read again only if the file has changed. Raises `UserError`."""
    file = os.stat(source) if source and os.path.isfile(source) else None
    return _load(source or GENERATED, file and (file.st_mtime_ns, file.st_size))


@lru_cache(maxsize=8)
def _load(source: str, version: object) -> Catalogue:
    return Catalogue(source)


def _keyed(row: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value.strip() if isinstance(value, str) else value for key, value in row.items()}
    return {re.sub("[ -]", "_", fold(key)): value for key, value in given.items() if value not in (None, "", [], {})}


def _described(row: Mapping[str, Any]) -> tuple[str, list[str], dict[str, list[str]]]:
    options = _cell(row.get("options", {}), "options")
    if not isinstance(options, dict) or len(options) > MAX_LIST:
        raise ValueError(f'`options` must map at most {MAX_LIST} names to values, such as {{"color": ["red", "blue"]}}')
    options = {_text(key, "options"): _texts(values, "options") for key, values in options.items()}
    attributes = _cell(row.get("attributes"), "attributes")
    if isinstance(attributes, str):
        attributes = [each for each in re.split(r"[;|\n]|,(?!\d)", attributes) if each.strip()]
    category = _text(row["category"], "category") if "category" in row else ""
    return category, _texts(attributes, "attributes"), {key: values for key, values in options.items() if values}


def _cell(value: Any, key: str) -> Any:
    return json_cell(value, key) if isinstance(value, str) and value[0] in "[{" else value


def _texts(value: Any, key: str) -> list[str]:
    values = [] if value is None else value if isinstance(value, list) else [value]
    if len(values) > MAX_LIST:
        raise ValueError(f"`{key}` has a list of over {MAX_LIST} values")
    return list({fold(text): text for text in (_text(each, key) for each in values)}.values())


def _text(value: Any, key: str) -> str:
    """On one line, so that it cannot pass for another part of a page."""
    text = " ".join(str(value).split())
    if (
        type(value) not in (str, int, float)
        or not 0 < len(text) <= MAX_TEXT
        or re.search("[\0-\x1f\ud800-\udfff]", text)
    ):
        raise ValueError(f"`{key}` must hold text of 1 to {MAX_TEXT} characters, not {value!r:.60}")
    return text


def _price(value: Any, key: str) -> float:
    # 1,234 and 1.234 each mean two things, depending on the country.
    plain = re.fullmatch(r"\$? ?(\d{1,12})(?:[.,](\d\d?))?", value) if isinstance(value, str) else None
    price = float(f"{plain[1]}.{plain[2] or 0}") if plain else value
    if type(price) not in (int, float) or not 0 <= price < math.inf:
        raise ValueError(f"`{key}` must be a number such as 1234.50, not {value!r:.60}")
    return round(price, 2)
