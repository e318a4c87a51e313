"""The `computer-use` recipe, a scripted agent on its tasks, and what guessing scores. `rules` skips the training."""

import asyncio
import sys
import tempfile
from collections import defaultdict
from statistics import fmean, mode

from atoll.config.load import load
from atoll.envs.base import Context
from atoll.model.settings import fetch
from atoll.recipes.shop import catalogue
from benchmarks.common import conclude, train
from tests.support.shoppers import in_browser


async def scripted(settings, tasks):
    async with settings.start(Context(1)) as browsing:
        rewards = []
        for task in tasks:
            async with browsing.open(task) as session:
                rewards.append(await in_browser(session, task))
    return fmean(rewards)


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
    for policy, score in guessing(settings.read(settings.tasks, "train"), held_out).items():
        print(f"a policy that {policy}: {score:.3f}")
    score = asyncio.run(scripted(settings, held_out))
    print(f"a scripted agent, by coordinates, on {len(held_out)} tasks: {score:.3f}", flush=True)
    targets = {"a scripted agent scores 1": score == 1}
    if sys.argv[1:] != ["rules"]:
        fetch(recipe.model.name)
        with tempfile.TemporaryDirectory() as out:
            run = train("computer-use", out, *sys.argv[1:])
        print(run)
        targets["it trains end to end"] = len(run.steps) == recipe.steps and run.report["policy_changed"]
    conclude(targets)


if __name__ == "__main__":
    main()
