"""The shop's products, the search over them, and the goal that says which product a task asks for."""

import hashlib
import math
import os
import re
import sqlite3
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

from atoll.core.records import Task
from atoll.tasks.formats import json_cell
from atoll.tasks.read import read_tasks

GENERATED = "atoll.recipes.shop:products"
BUY, BACK, NEXT = "Buy", "Back", "Next"
MAX_PRODUCTS = 200_000
MAX_TEXT = 200  # characters of a name, an attribute or an option
MAX_LIST = 50  # the most attributes, options, values of one option, words of a search, or results


def fold(text: str) -> str:
    """Normalise a text, so that neither case nor spacing tells two texts apart."""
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
        """Read a row of a catalogue. Raise `ValueError` if it is not valid."""
        row = _normalised(row)
        if missing := [key for key in ("name", "price") if key not in row]:
            raise ValueError(f"a product needs a `{missing[0]}`; the row has {', '.join(row) or 'nothing':.200}")
        name = _text(row["name"], "name")
        if fold(name) in (fold(BUY), fold(BACK), fold(NEXT)):
            raise ValueError(f"a product cannot be named {name!r}, which is one of the shop's buttons")
        price = _price(row["price"], "price")
        features = _features(row)
        return cls(name, price, features.category, features.attributes, features.options)


@dataclass(frozen=True)
class Goal:
    """What a task asks the agent to buy."""

    max_price: float | None
    category: str
    attributes: list[str]
    options: dict[str, list[str]]  # Any one of an option's values will do.
    start: str  # the product at whose page the episode opens, if any

    @classmethod
    def of(cls, task: Task) -> Self:
        """Read a task's columns. Raise `ValueError` if they are not valid."""
        row = _normalised(task.data)
        if not row.keys() & {"category", "attributes", "options", "max_price"}:
            raise ValueError("a shop task needs at least one of `category`, `attributes`, `options` and `max_price`")
        max_price = _price(row["max_price"], "max_price") if "max_price" in row else None
        features = _features(row)
        start = _text(row["start"], "start") if "start" in row else ""
        return cls(max_price, features.category, features.attributes, features.options, start)

    def __str__(self) -> str:
        options = [f"{option} {' or '.join(values)}" for option, values in self.options.items()]
        price = "" if self.max_price is None else f"at most ${self.max_price:g}"
        return ", ".join(part for part in (self.category, *self.attributes, *options, price) if part)

    def unmet(self, product: Product, chosen: Mapping[str, str]) -> list[str]:
        """Return the requirements that a purchase misses, each in words that can follow "it is not"."""
        attributes = {fold(attribute) for attribute in product.attributes}
        unmet = [attribute for attribute in self.attributes if fold(attribute) not in attributes]
        chosen = {fold(option): fold(value) for option, value in chosen.items()}
        for option, values in self.options.items():
            if chosen.get(fold(option), "") not in [fold(value) for value in values]:
                unmet.append(f"{option} {' or '.join(values)}")
        if self.max_price is not None and product.price > self.max_price:
            unmet.append("within the price")
        return unmet

    def matches_category(self, product: Product) -> bool:
        return not self.category or fold(self.category) == fold(product.category)

    def reward(self, product: Product, chosen: Mapping[str, str]) -> float:
        """Return the share of the attributes, options and price that are met, or 0 for the wrong category."""
        if not self.matches_category(product):
            return 0.0
        requirements = len(self.attributes) + len(self.options)
        if self.max_price is not None:
            requirements += 1
        return 1 - len(self.unmet(product, chosen)) / max(requirements, 1)

    def best_choice(self, product: Product) -> dict[str, str]:
        """Return the values of the product's options that this goal asks for."""
        wanted = {(fold(option), fold(value)) for option, values in self.options.items() for value in values}
        return {
            option: value
            for option, values in product.options.items()
            for value in values
            if (fold(option), fold(value)) in wanted
        }


class Catalogue:
    def __init__(self, source: str) -> None:
        self.named: dict[str, Product] = {}  # by the folded name
        # A catalogue comes in the same formats as a task set, so each row is read as a task with a dummy prompt.
        read_tasks(source, self._add, lambda row: {"prompt": "-", "product": row}, key_columns=("name",))
        self.products = list(self.named.values())
        self.hash = hashlib.sha256(repr(self.products).encode()).hexdigest()
        self._categories: dict[str, list[Product]] = {}
        for product in self.products:
            self._categories.setdefault(fold(product.category), []).append(product)
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.execute("create virtual table products using fts5(words, tokenize = 'porter unicode61')")
        texts = (fold(" ".join([product.name, product.category, *product.attributes])) for product in self.products)
        self._index.executemany("insert into products(rowid, words) values (?, ?)", enumerate(texts))

    def _add(self, row: Task) -> None:
        product = Product.of(row.data["product"])
        if fold(product.name) in self.named:
            raise ValueError(f"two products are named {product.name!r}, and an agent picks one by its name")
        self.named[fold(product.name)] = product
        if len(self.named) > MAX_PRODUCTS:
            raise ValueError(f"a catalogue holds at most {MAX_PRODUCTS:,} products")

    def search(self, query: str) -> list[Product]:
        """Return the best matches, ranked by BM25. Each word is quoted, so that SQLite takes none for an operator."""
        words = list(dict.fromkeys(re.findall(r"\w+", fold(query))))[:MAX_LIST]
        match = " OR ".join(f'"{word}"' for word in words or [""])
        ranked = "select rowid from products where products match ? order by rank, rowid limit ?"
        return [self.products[row] for (row,) in self._index.execute(ranked, (match, MAX_LIST))]

    def answer(self, goal: Goal) -> Product:
        """Return a product that meets the whole goal. Raise `ValueError` if the task cannot be done."""
        if goal.start and fold(goal.start) not in self.named:
            raise ValueError(f"`start` is {goal.start!r}, and the catalogue has no product of that name")
        candidates = self._categories.get(fold(goal.category)) if goal.category else self.products
        if not candidates:
            raise ValueError(f"the catalogue has no product in the category {goal.category!r}")
        for product in candidates:
            if not goal.unmet(product, goal.best_choice(product)):
                return product
        nearest = min(candidates, key=lambda product: len(goal.unmet(product, goal.best_choice(product))))
        unmet = goal.unmet(nearest, goal.best_choice(nearest))
        raise ValueError(f"no product meets this task: the nearest, {nearest.name!r}, is not {', '.join(unmet)}")


def load(source: str | None) -> Catalogue:
    """Return a catalogue, which is read again only if its file has changed. Raise `UserError` if it is not valid."""
    version = None
    if source and os.path.isfile(source):
        status = os.stat(source)
        version = status.st_mtime_ns, status.st_size
    return _load(source or GENERATED, version)


@lru_cache(maxsize=8)
def _load(source: str, version: object) -> Catalogue:
    return Catalogue(source)


class _Features(NamedTuple):
    """The columns that products and goals have in common."""

    category: str
    attributes: list[str]
    options: dict[str, list[str]]


def _normalised(row: Mapping[str, Any]) -> dict[str, Any]:
    """Spell the row's keys like `max_price`, and leave out its empty cells."""
    stripped = {key: value.strip() if isinstance(value, str) else value for key, value in row.items()}
    return {re.sub("[ -]", "_", fold(key)): value for key, value in stripped.items() if value not in (None, "", [], {})}


def _features(row: Mapping[str, Any]) -> _Features:
    options = _parse_cell(row.get("options", {}), "options")
    if not isinstance(options, dict) or len(options) > MAX_LIST:
        raise ValueError(f'`options` must map at most {MAX_LIST} names to values, such as {{"color": ["red", "blue"]}}')
    options = {_text(key, "options"): _texts(values, "options") for key, values in options.items()}
    attributes = _parse_cell(row.get("attributes"), "attributes")
    if isinstance(attributes, str):
        attributes = [part for part in re.split(r"[;|\n]|,(?!\d)", attributes) if part.strip()]
    return _Features(
        category=_text(row["category"], "category") if "category" in row else "",
        attributes=_texts(attributes, "attributes"),
        options={key: values for key, values in options.items() if values},
    )


def _parse_cell(value: Any, key: str) -> Any:
    """A CSV file holds a list or a mapping as JSON text."""
    return json_cell(value, key) if isinstance(value, str) and value[0] in "[{" else value


def _texts(value: Any, key: str) -> list[str]:
    """Return the distinct texts of a list, or of a single value."""
    if value is None:
        return []
    values = value if isinstance(value, list) else [value]
    if len(values) > MAX_LIST:
        raise ValueError(f"`{key}` has a list of over {MAX_LIST} values")
    texts = [_text(item, key) for item in values]
    return list({fold(text): text for text in texts}.values())


def _text(value: Any, key: str) -> str:
    """Return a value as one line of text, so that it cannot pass for another part of a page."""
    text = " ".join(str(value).split())
    is_unprintable = re.search("[\0-\x1f\ud800-\udfff]", text)
    if type(value) not in (str, int, float) or not 0 < len(text) <= MAX_TEXT or is_unprintable:
        raise ValueError(f"`{key}` must hold text of 1 to {MAX_TEXT} characters, not {value!r:.60}")
    return text


def _price(value: Any, key: str) -> float:
    # 1,234 and 1.234 are refused, since what they mean depends on the country.
    match = re.fullmatch(r"\$? ?(\d{1,12})(?:[.,](\d\d?))?", value) if isinstance(value, str) else None
    price = float(f"{match[1]}.{match[2] or 0}") if match else value
    if type(price) not in (int, float) or not 0 <= price < math.inf:
        raise ValueError(f"`{key}` must be a number such as 1234.50, not {value!r:.60}")
    return round(price, 2)
