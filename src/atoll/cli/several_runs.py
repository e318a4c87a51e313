"""`atoll report` over several runs: tell their recipes apart, and describe the comparison."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from atoll.cli.text import describe_interval, printable
from atoll.config.identity import fixed_keys
from atoll.report.seeds import Comparison, Difference, RecipeResult, SeededRun
from atoll.store.folder import RunFolder

VERDICTS = {"better": "is better than", "worse": "is worse than", "inconclusive": "cannot be told from"}


def seeded_run(folder: RunFolder) -> SeededRun:
    """Two runs have the same recipe if one could resume the other but for its seed, and they are evaluated alike."""
    start = folder.last("start")
    if not start:
        return SeededRun(folder.name, [], {})
    identity = start["identity"]
    recipe: dict[str, Any] = fixed_keys(identity) | start["made_for"] | {"steps": identity["steps"]}
    for key, value in identity.get("eval", {}).items():
        if key not in ("every", "sampler"):
            recipe[f"eval.{key}"] = value
    del recipe["seed"]
    return SeededRun(folder.name, folder.log.live(), recipe)


def describe_comparison(comparison: Comparison) -> str:
    lines = [f"Held-out {comparison.measure}, on {comparison.tasks} tasks"]
    for number, recipe in enumerate(comparison.recipes, 1):
        lines += _recipe_lines(number, recipe)
    for difference in comparison.differences:
        lines += _difference_lines(difference)
    if len(comparison.differences) > 1:
        lines.append("! Each interval holds by itself. Among many recipes, one may lead by chance.")
    if comparison.left_out:
        lines.append(f"! Left out, as unfinished or not evaluated: {', '.join(comparison.left_out)}")
    return printable("\n".join(lines))


def _recipe_lines(number: int, recipe: RecipeResult) -> Iterator[str]:
    settings = ", ".join(f"{key} = {value!r:.40}" for key, value in recipe.settings.items())
    yield f"Recipe {number}: {settings}" if settings else f"Recipe {number}"
    width = max(map(len, recipe.runs))
    for run, seed, score in zip(recipe.runs, recipe.seeds, recipe.after, strict=True):
        yield f"  {run:{width}}  seed {seed}  {score:.3f}"
    interval = "one seed, so no interval"
    if recipe.gain_ci95:
        interval = f"95% interval over seeds and tasks {describe_interval(recipe.gain_ci95)}"
    yield f"  {recipe.before:.3f} before, {fmean(recipe.after):.3f} after. Gain: {recipe.gain:+.3f} ({interval})"


def _difference_lines(difference: Difference) -> Iterator[str]:
    claim = f"Recipe {difference.recipe + 1} {VERDICTS[difference.verdict]} recipe 1: {difference.difference:+.3f}"
    if difference.difference_ci95:
        yield f"{claim} (95% interval over seeds and tasks {describe_interval(difference.difference_ci95)})"
        return
    yield f"{claim} (95% interval for these models alone {describe_interval(difference.tasks_ci95)})"
    yield "! One seed cannot show how much another would differ. Train each recipe with three seeds or more."
