"""Build a run's overview: its report, its curves, where its time went, and its recipe."""

from dataclasses import asdict

from atoll.viewer.curves import charts, first_and_last_tenth
from atoll.viewer.explanation import before_failure
from atoll.viewer.recipe import recipe_keys
from atoll.viewer.runs import Json, Run, summary
from atoll.viewer.times import where_the_time_went


def overview(run: Run, whole_paths: bool = True) -> Json:
    """Without `whole_paths`, the recipe names its files without their folders."""
    return summary(run) | {
        "name": run.name,
        "report": {
            key: value for key, value in asdict(run.report).items() if key not in ("out", "model", "served", "curves")
        },
        "reward": first_and_last_tenth(run),
        "curves": charts(run),
        "seconds": where_the_time_went(run),
        "before_failure": before_failure(run),
        "recipe": recipe_keys(run, whole_paths),
        "by_island": [_island(island) for island in run.islands],
    }


def _island(run: Run) -> Json:
    seconds = {"total": where_the_time_went(run)["total"]}
    return summary(run) | {"name": run.name, "reward": first_and_last_tenth(run), "seconds": seconds}
