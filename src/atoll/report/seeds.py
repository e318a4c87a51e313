"""Report on several runs: group the seeds of each recipe, and compare the recipes.

A recipe's score is uncertain for two reasons: other held-out tasks would give another, and so would other seeds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from atoll.core.errors import UserError
from atoll.core.records import Event
from atoll.report.pairs import distinct_tasks, mean_by_task, rewards_are_graded
from atoll.report.statistics import gain_interval, with_seeds
from atoll.report.verdict import before_and_after
from atoll.store.events import has_finished, last_event

Interval = tuple[float, float]
MAX_FAILED = 0.02  # the largest share of a run's held-out episodes that may have failed


@dataclass(frozen=True)
class SeededRun:
    name: str
    events: Sequence[Event]  # those that no rollback undid
    recipe: Mapping[str, Any]  # by dotted key, all that decides how it trains and is evaluated, apart from the seed

    @property
    def start(self) -> Event:
        return last_event(self.events, "start")

    @property
    def seed(self) -> int:
        return self.start["identity"]["seed"]

    @property
    def evaluations(self) -> dict[str, Event]:
        return before_and_after(self.events, "eval")


@dataclass(frozen=True)
class RecipeResult:
    runs: list[str]
    seeds: list[int]
    settings: dict[str, Any]  # those that are not the same in all recipes
    before: float  # the mean held-out score of the base policy
    after: list[float]  # the held-out score of each run's last weights
    gain: float
    gain_ci95: Interval | None  # over seeds and tasks. With one seed, there is none


@dataclass(frozen=True)
class Difference:
    """How much higher a recipe's last weights score than those of the first recipe."""

    recipe: int  # its index in `Comparison.recipes`
    verdict: Literal["better", "worse", "inconclusive"]
    difference: float
    difference_ci95: Interval | None  # over seeds and tasks. If either recipe has one seed, there is none
    tasks_ci95: Interval  # over tasks alone, so it is about these very models, and not about their recipes


@dataclass(frozen=True)
class Comparison:
    measure: Literal["success", "reward"]
    tasks: int
    recipes: list[RecipeResult]
    differences: list[Difference]
    left_out: list[str]  # the runs that have not finished, or have no evaluation on held-out tasks


def compare_runs(runs: Sequence[SeededRun]) -> Comparison:
    """Raise `UserError` if the runs' scores cannot be compared."""
    usable = [run for run in runs if has_finished(run.events) and len(run.evaluations) == 2]
    if not usable:
        raise UserError("none of these runs has finished with an evaluation on held-out tasks")
    _require_same_grading(usable)
    groups = _by_recipe(usable)
    scale = _Scale(usable)
    before = [scale.scores(group, "before") for group in groups]
    after = [scale.scores(group, "after") for group in groups]
    keys = _differing_keys([group[0].recipe for group in groups])

    recipes = []
    for group, old, new in zip(groups, before, after, strict=True):
        gains = new - old
        recipes.append(
            RecipeResult(
                runs=[run.name for run in group],
                seeds=[run.seed for run in group],
                settings={key: group[0].recipe.get(key) for key in keys},
                before=float(old.mean()),
                after=new.mean(axis=1).tolist(),
                gain=float(gains.mean()),
                gain_ci95=with_seeds(float(gains.mean()), scale.interval(gains.mean(axis=0)), [gains.mean(axis=1)]),
            )
        )
    differences = [_difference(index, after[0], after[index], scale) for index in range(1, len(groups))]
    left_out = [run.name for run in runs if not any(run is other for other in usable)]
    return Comparison(scale.measure, len(scale.tasks), recipes, differences, left_out)


class _Scale:
    """What all the runs are scored by. As in a verdict, that is the reward if it is graded, and otherwise success."""

    def __init__(self, runs: Sequence[SeededRun]) -> None:
        evaluations = [event for run in runs for event in run.evaluations.values()]
        self.tasks = distinct_tasks(evaluations)  # a task that any of the runs has trained on is left out for all
        self.measure: Literal["success", "reward"] = "success"
        self.lowest = 0.0
        self.span = 1.0
        if rewards_are_graded(evaluations):
            rewards = [reward for event in evaluations for row in event["rewards"] for reward in row]
            known = [reward for reward in rewards if reward is not None]
            self.measure = "reward"
            self.lowest = min(known)
            self.span = max(known) - self.lowest

    def scores(self, runs: Sequence[SeededRun], when: str) -> np.ndarray:
        """Return [runs, tasks]."""
        return np.array([mean_by_task(self._by_row(run.evaluations[when]), self.tasks) for run in runs])

    def interval(self, differences: np.ndarray) -> Interval:
        """Return the 95% interval, over tasks alone, of the mean of a difference in each task's score."""
        low, high = gain_interval((differences / self.span).tolist())
        return low * self.span, high * self.span

    def _by_row(self, evaluation: Event) -> list[float]:
        if self.measure == "success":
            return [solved / evaluation["samples"] for solved in evaluation["solved"]]
        rows = [[self.lowest if reward is None else reward for reward in row] for row in evaluation["rewards"]]
        return np.mean(rows, axis=1).tolist()


def _difference(index: int, first: np.ndarray, other: np.ndarray, scale: _Scale) -> Difference:
    by_task = other.mean(axis=0) - first.mean(axis=0)
    difference = float(by_task.mean())
    over_tasks = scale.interval(by_task)
    interval = with_seeds(difference, over_tasks, [first.mean(axis=1), other.mean(axis=1)])
    verdict: Literal["better", "worse", "inconclusive"] = "inconclusive"
    if interval and interval[0] > 0:
        verdict = "better"
    elif interval and interval[1] < 0:
        verdict = "worse"
    return Difference(index, verdict, difference, interval, over_tasks)


def _require_same_grading(runs: Sequence[SeededRun]) -> None:
    for run in runs:
        if "grading" not in run.start:
            raise UserError(
                f"{run.name} is from an earlier version of atoll, which did not record how it grades: "
                "run its `atoll train` command again, which takes no further step"
            )
        if run.start["grading"] != runs[0].start["grading"]:
            raise UserError(
                f"{runs[0].name} and {run.name} have different held-out tasks, or prompt or grade them differently, "
                "so their scores cannot be compared. Evaluate both with one recipe: atoll eval RECIPE model.name=RUN"
            )
        # Failed episodes count as unsolved, so an outage would pass for a worse recipe.
        if failures := sum(sum(event["failures"].values()) for event in run.evaluations.values()):
            episodes = sum(event["episodes"] for event in run.evaluations.values())
            if failures > MAX_FAILED * episodes:
                raise UserError(
                    f"{failures} of the {episodes} held-out episodes of {run.name} failed, so its score is too low. "
                    "Once the cause is mended, its `atoll train` command evaluates it again"
                )


def _by_recipe(runs: Sequence[SeededRun]) -> list[list[SeededRun]]:
    groups: list[list[SeededRun]] = []
    for run in runs:
        group = next((group for group in groups if group[0].recipe == run.recipe), None)
        if group is None:
            groups.append([run])
            continue
        # Such runs are not independent, and would make the seeds seem to agree.
        if twin := next((other for other in group if other.seed == run.seed), None):
            raise UserError(f"{twin.name} and {run.name} have the same recipe and the same seed: name only one")
        group.append(run)
    return groups


def _differing_keys(recipes: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    return [key for key in keys if any(recipe.get(key) != recipes[0].get(key) for recipe in recipes)]
