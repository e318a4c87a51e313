"""`pointing` and then `computer-use`, with checks that the model reads the screen. `rules` skips the training.

The trained model is compared with policies that guess, and with itself when shown another task's first screenshot.
"""

import asyncio
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from statistics import fmean, mode
from unittest.mock import patch

import atoll
from atoll.config.load import load
from atoll.envs.base import Context
from atoll.envs.browser.session import BrowserSession
from atoll.recipes.shop import catalogue
from benchmarks.common import conclude, train
from tests.support.shoppers import in_browser


async def scripted(settings, tasks):
    """Return a scripted agent's mean reward, and each task's first screenshot."""
    rewards, screenshots = [], []
    async with settings.start(Context(1)) as browsing:
        for task in tasks:
            async with browsing.open(task) as session:
                screenshots.append((await session.window.observe()).images)
                rewards.append(await in_browser(session, task))
    return fmean(rewards), screenshots


def with_swapped_screenshots(run, out, tasks, screenshots):
    """Return a run's held-out success when each task starts with the screenshot of the task before it."""
    swapped = {task.id: screenshots[number - 1] for number, task in enumerate(tasks)}
    start = BrowserSession.__init__

    def start_swapped(session, environment, task, window, first_view):
        start(session, environment, task, window, replace(first_view, images=swapped[task.id]))

    with patch.object(BrowserSession, "__init__", start_swapped):
        return atoll.evaluate("computer-use", {"model.name": run, "out": out}).before


def asked(task):
    """The value that the task wants, and which of the page's option buttons it is."""
    (value,) = task.data["options"].values()
    options = catalogue.load(None).named[catalogue.fold(task.data["start"])].options
    return value, [each for values in options.values() for each in values].index(value)


def guessing(trained, held_out):
    """Each clicks where the answer most often was in the training tasks, and then Buy."""
    places = defaultdict(list)
    for value, place in map(asked, trained):
        places[value].append(place), places[None].append(place)
    return {
        "ignores the request": fmean(place == mode(places[None]) for _, place in map(asked, held_out)),
        "ignores the screenshot": fmean(place == mode(places[value]) for value, place in map(asked, held_out)),
    }


def main():
    recipe = load("computer-use")
    (settings,) = recipe.envs
    held_out = settings.read(settings.eval_tasks, "eval")
    guesses = guessing(settings.read(settings.tasks, "train"), held_out)
    for policy, score in guesses.items():
        print(f"a policy that {policy}: {score:.3f}")
    score, screenshots = asyncio.run(scripted(settings, held_out))
    print(f"a scripted agent, by coordinates, on {len(held_out)} tasks: {score:.3f}", flush=True)
    targets = {"a scripted agent scores 1": score == 1}
    if sys.argv[1:] != ["rules"]:
        base = load("pointing").model.name
        with tempfile.TemporaryDirectory() as out:
            warm = train("pointing", f"{out}/pointing", model=base)
            print(f"pointing: {warm.seconds:.0f} s, {warm.gigabytes:.1f} GB", flush=True)
            run = train("computer-use", f"{out}/trained", f"model.name={out}/pointing", *sys.argv[1:], model=base)
            print(f"computer-use: {run}", flush=True)
            swapped = with_swapped_screenshots(f"{out}/trained", f"{out}/swapped", held_out, screenshots)
        print(f"with swapped screenshots: {swapped:.3f}")
        targets["it beats every guess"] = run.report["after"] > max(guesses.values())
        targets["it falls by 0.2 with swapped screenshots"] = swapped <= run.report["after"] - 0.2
    conclude(targets)


if __name__ == "__main__":
    main()
