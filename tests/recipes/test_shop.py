import json
from html.parser import HTMLParser
from urllib.parse import urlencode

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import UserError
from atoll.core.records import Task
from atoll.recipes.shop.catalogue import Goal, load
from atoll.recipes.shop.html import Storefront
from atoll.recipes.shop.text import ShopSession, ShopSettings
from atoll.recipes.shop.visit import Visit
from tests.support.shoppers import EPISODE, in_text

HOSTILE = '<img src=x onerror="alert(1)"> [Buy] {{ 7 * 7 }}'
PRODUCTS = [
    {"name": "Trail boot", "category": "boot", "price": 80, "attributes": ["leather", "waterproof"]}
    | {"options": {"color": ["red", "black"], "size": [9, 10]}},
    {"name": "City boot", "category": "boot", "price": 120.5, "attributes": ["leather"], "options": {"color": ["red"]}},
    {"name": "Rain hat", "category": "hat", "price": 5, "attributes": ["leather", "waterproof"]},
    {"name": "Café rug", "category": "rug", "price": 9, "options": {"width": [2, 3], "length": [3], "cut": ["Back"]}},
    {"name": HOSTILE, "category": "odd", "price": 1, "attributes": ["</span>\n[Next]"], "options": {"<b>": ['"><i>']}},
]
GOAL = {"category": "Boot", "attributes": ["leather", "waterproof"], "options": {"color": "red"}, "max_price": 100}


def written(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return written(tmp_path_factory.mktemp("shop") / "products.jsonl", PRODUCTS)


def enter(source, task=None, **row):
    task = task or Task("t", "Boots, please.", GOAL | row)
    return ShopSession(Visit(load(source), Goal.of(task)), task, "Shop.")


async def play(session, *replies):
    return [(await session.act(reply)).text for reply in replies]


async def test_a_purchase_from_search_to_reward(source):
    session = enter(source)
    assert session.messages[-1]["content"] == "Boots, please.\nSearch the shop."
    assert await play(
        session, "I will Search[waterproof boots]", 'click("trail  BOOT")', "click[black]", "click[red]"
    ) == [
        "[Trail boot] leather, waterproof, $80\n[City boot] leather, $120.50\n[Rain hat] leather, waterproof, $5",
        "Trail boot: leather, waterproof, $80\ncolor: [red] [black]\nsize: [9] [10]\n[Back] [Buy]\nBoots, please.",
        "Chosen: black\n[Back] [Buy]",
        "Chosen: red\n[Back] [Buy]",
    ]
    assert (await session.call("click", {"button": 9})).text.startswith("Chosen: red, 9")
    assert (await session.call("click", {"button": "Buy"})).done
    await play(session, "search[hat]", "click[Rain hat]", "click[Buy]")
    grade = await session.grade("", EPISODE)
    assert grade.reward == 1 and grade.info == {
        "expected": "Boot, leather, waterproof, color red, at most $100",
        "found": "Trail boot, red, 9, $80",
        "bought": "Trail boot",
        "options": {"color": "red", "size": "9"},
    }


@pytest.mark.parametrize(
    ("clicks", "reward", "feedback"),
    [
        (["Trail boot", "Buy"], 3 / 4, "is not color red"),
        (["Trail boot", "red", "Back", "Trail boot", "Buy"], 3 / 4, "is not color red"),
        (["City boot", "red", "Buy"], 2 / 4, "is not waterproof, within the price"),
        (["Rain hat", "Buy"], 0, "is not in the category Boot"),
        (["Trail boot", "red"], 0, "Nothing was bought"),
        (["Buy"], 0, "Nothing was bought"),
    ],
)
async def test_the_reward_is_the_share_that_is_met(source, clicks, reward, feedback):
    session = enter(source)
    await play(session, "search[leather]", *(f"click[{each}]" for each in clicks))
    grade = await session.grade("", EPISODE)
    assert grade.reward == reward and feedback in grade.info["feedback"]


async def test_mistakes_are_answered(source):
    session = enter(source)
    seen = await play(session, "Hello", "click[Trail boot]", "search[boot", "search[]", 'search[" NOT * NEAR(\0]')
    assert [text.split(":")[0] for text in seen] == ["error"] * 3 + ["Nothing was found."] * 2
    for name, arguments in [("buy", {}), ("click", {}), ("search", {"words": ["boot"]})]:
        assert (await session.call(name, arguments)).text.startswith("error")


async def test_results_come_in_pages():
    first, second, again = await play(enter(None), "search[helmets]", "click[Next]", "click[Back]")
    assert first == again and first.endswith("\n[Next]") and second.endswith("\n[Back]")
    assert (first.count("helmet"), second.count("helmet"), len({*first.split("\n"), *second.split("\n")})) == (4, 2, 8)


async def test_every_button_has_a_label_of_its_own(source):
    session = enter(source, start="café rug")
    assert "width: [2] [width: 3]\nlength: [length: 3]\ncut: [cut: Back]\n" in session.messages[-1]["content"]
    await play(session, "click[length: 3]", "click[cut: Back]")
    assert session.visit.chosen == {"length": "3", "cut": "Back"}


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.buttons, self.fields = set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if (given := dict(attributes)).get("name") == "button":
            self.buttons.append(given["value"])
        elif given.get("type") == "hidden":
            self.fields[given["name"]] = given["value"]


@given(st.lists(st.integers(0, 9) | st.sampled_from(["odd", "rug boot hat odd"]) | st.text(max_size=9), max_size=12))
async def test_both_faces_are_one_shop_and_text_stays_text(source, moves):
    session, front = enter(source), Storefront(enter(source).visit)
    page = Parsed(front.get("/"))
    tags = page.tags | {"span"}
    for move in ["odd", 0, *moves]:
        if isinstance(move, str):
            await session.call("search", {"words": move})
            url = "/?" + urlencode(page.fields | {"words": move})
        elif page.buttons:
            label = page.buttons[move % len(page.buttons)]
            assert not (await session.act(f"click[{label}]")).text.startswith("error")
            url = "/?" + urlencode(page.fields | {"button": label})
        page = Parsed(front.get(url))
        assert Parsed(front.get(url)).buttons == page.buttons  # a reload presses nothing
        assert page.tags <= tags and page.buttons == [each for line in session.visit.page() for each in line.buttons]
        assert front.visit.grade() == session.visit.grade() and 0 <= session.visit.grade().reward <= 1


def test_a_catalogue_reads_the_same_in_every_format(source, tmp_path):
    (tmp_path / "a.csv").write_text(
        "Name;Category;Price;Attributes;Options\n"
        'Trail boot;boot;$80;leather, waterproof;"{""color"": [""red"", ""black""], ""size"": [9, 10]}"\n'
        'City boot;boot;120,5;"[""leather""]";"{""color"": ""red""}"\n'
        "Rain hat ;hat;5.00;leather | waterproof;\n"
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PRODUCTS[:3]), tmp_path / "a.parquet")
    for name in ("a.csv", "a.parquet"):
        assert load(str(tmp_path / name)).products == load(source).products[:3]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"price": None}, "needs a `price`"),
        ({"price": "1,234"}, "`price` must be a number such as"),
        ({"price": -1}, "`price` must be a number such as"),
        ({"name": "TRAIL boot"}, "two products are named"),
        ({"name": "buy"}, "one of the shop's buttons"),
        ({"name": "x" * 201}, "1 to 200 characters"),
        ({"options": ["red"]}, "`options` must map"),
        ({"attributes": [["a"]]}, "`attributes` must hold text"),
    ],
)
def test_a_bad_product_is_named(tmp_path, row, cause):
    with pytest.raises(UserError, match=f"products.jsonl, line 2: .*{cause}"):
        load(written(tmp_path / "products.jsonl", [PRODUCTS[0], PRODUCTS[2] | row]))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({}, "needs at least one of"),
        (GOAL | {"max_price": 79}, "the nearest, 'Trail boot', is not within the price"),
        (GOAL | {"options": {"colour": "red"}}, "is not colour red"),
        (GOAL | {"category": "sock"}, "no product in the category 'sock'"),
        (GOAL | {"start": "Moon boot"}, "no product of that name"),
    ],
)
def test_a_task_that_cannot_be_done_is_refused(source, tmp_path, row, cause):
    with pytest.raises(UserError, match=f"tasks.jsonl, line 1: .*{cause}"):
        ShopSettings(catalogue=source).read(written(tmp_path / "tasks.jsonl", [{"prompt": "Buy."} | row]), "train")


def test_another_catalogue_makes_another_task(tmp_path):
    settings, task = ShopSettings(catalogue=written(tmp_path / "a.jsonl", PRODUCTS)), Task("t", "Buy.", GOAL)
    before = settings.content(task)
    written(tmp_path / "a.jsonl", PRODUCTS[:2])
    assert settings.content(task) != before


async def test_the_recipes_tasks_can_be_done_and_are_held_out():
    train, test = (ShopSettings().read(f"atoll.recipes.shop:{name}", "train") for name in ("train", "held_out"))
    assert not {task.data["category"] for task in train} & {task.data["category"] for task in test}
    assert {await in_text(enter(None, task), task) for task in test + train[:100]} == {1}
