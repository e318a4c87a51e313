"""The `shop` recipe, and what policies that skip a part of the task score. `rules` skips the training."""

import sys
import tempfile
from itertools import product
from statistics import fmean

from atoll.recipes.shop import MAKERS
from atoll.recipes.shop.catalogue import Goal, load
from atoll.recipes.shop.text import ShopSettings
from atoll.recipes.shop.visit import Visit
from benchmarks.common import conclude, train


def success(goals, names):
    """Search well, click each of `names(visit)`, click the right option, and buy."""

    def solved(goal):
        visit = Visit(load(None), goal)
        visit.search(" ".join([*goal.attributes, goal.category]))
        for label in [*names(visit), *(values[0] for values in goal.options.values()), "Buy"]:
            visit.click(label)
        return visit.grade().reward == 1

    return fmean(map(solved, goals))


def rules():
    """The first two are upper bounds, found with hindsight on the held-out tasks."""
    goals = [Goal.of(task) for task in ShopSettings().read("atoll.recipes.shop:held_out", "eval")]
    # Without the request, all episodes look alike, so a policy comes down to one purchase.
    purchases = [
        (each, dict(zip(each.options, values, strict=True)))
        for each in load(None).products
        for values in product(*each.options.values())
    ]
    # Without the page, it must guess the maker, and five turns leave room for two guesses.
    guesses = [
        success(goals, lambda visit, maker=maker: [f"{maker} {visit.goal.category}"]) for maker in MAKERS.split()
    ]
    return {
        "ignores the request": max(fmean(goal.reward(*each) == 1 for goal in goals) for each in purchases),
        "ignores the page": sum(sorted(guesses)[-2:]),
        "takes the first result": success(goals, lambda visit: [visit.results[0].name]),
        "compares the results": success(goals, lambda visit: [visit.catalogue.answer(visit.goal).name]),
    }


def main():
    scores = rules()
    for policy, score in scores.items():
        print(f"a policy that {policy}: {score:.3f}", flush=True)
    if sys.argv[1:] == ["rules"]:
        return
    with tempfile.TemporaryDirectory() as out:
        run = train("shop", out, *sys.argv[1:])
    print(run)
    blind = max(scores["ignores the request"], scores["ignores the page"])
    conclude(
        {
            "a gain of 0.20": run.report["gain"] >= 0.2,
            "the interval clear of zero": run.report["gain_ci95"][0] > 0,
            "within 20 minutes": run.seconds <= 1200,
            "above a policy that ignores the request or the page": run.report["after"] > blind,
        }
    )


if __name__ == "__main__":
    main()
