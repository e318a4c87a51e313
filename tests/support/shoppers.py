"""Scripted shoppers. They know the goal, and learn all else from the page, by the model's own actions."""

import re

from atoll.core.records import Episode
from atoll.recipes.shop.catalogue import Goal

EPISODE = Episode("e", "t", "g")


def wanted(task):
    """The words to search for, the text that a fitting result shows, and the option values to pick."""
    goal = Goal.of(task)
    return " ".join([*goal.attributes, goal.category]), goal, [values[0] for values in goal.options.values()]


def suits(goal, name, summary):
    price = float(summary.rpartition("$")[2])
    return goal.category in name and all(each in summary for each in goal.attributes) and price <= goal.max_price


async def in_text(session, task):
    words, goal, values = wanted(task)
    results = (await session.act(f"search[{words}]")).text
    for name, summary in re.findall(r"\[(.+)\] (.+)", results):
        if suits(goal, name, summary):
            page = (await session.act(f"click[{name}]")).text
            if all(f"[{value}]" in page for value in values):
                break
            await session.act("click[Back]")
    for label in [*values, "Buy"]:
        seen = await session.act(f"click[{label}]")
    assert seen.done
    return (await session.grade("", EPISODE)).reward


async def click(session, selector):
    """The element is found in the page, but the click goes by the coordinates that a model would write."""
    box, screen = await session.window.page.locator(selector).first.bounding_box(), session.screen
    x = (box["x"] + box["width"] / 2) * screen.extent[0] / screen.width
    y = (box["y"] + box["height"] / 2) * screen.extent[1] / screen.height
    return await session.act(f"click[{x:.0f}, {y:.0f}]")


async def in_browser(session, task):
    words, goal, values = wanted(task)
    page = session.window.page
    if not goal.start:
        await click(session, "[name=words]")
        await session.act(f"type[{words}]")
        await session.act("key[Enter]")
        for row in await page.locator("main form:has(span)").all_inner_texts():
            name, summary = row.split("\n")
            if suits(goal, name, summary):
                await click(session, f'[value="{name}"]')
                if set(values) <= set(await page.locator("button").all_inner_texts()):
                    break
                await click(session, "[value=Back]")
    for label in [*values, "Buy"]:
        seen = await click(session, f'[value="{label}"]')
    assert seen.done
    return (await session.grade("", EPISODE)).reward
