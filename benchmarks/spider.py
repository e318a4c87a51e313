"""Train examples/sql on a folder of questions: `python -m benchmarks.spider FOLDER [key=value ...]`.

FOLDER has train.jsonl and test.jsonl, whose rows have `db_id`, `question` and `query`, and databases/DB_ID.sql.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path
from statistics import fmean

from atoll.cli.doctor.checks import examine
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from benchmarks.common import ask, change, conclude, train

RECIPE = Path(__file__).parents[1] / "examples/sql/recipe.toml"
GAIN = 0.20


def use(folder):
    """Have the example read this folder, here and in every process that is started."""
    for name in ("train.jsonl", "test.jsonl", "databases"):
        if not (folder / name).exists():
            raise SystemExit(f"{folder} has no {name}")
    os.environ |= {"SQL_DATA": str(folder.resolve()), "LANGSMITH_TRACING_V2": "false", "LANGSMITH_TRACING": "false"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", help="keys of the recipe, such as seed=1")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the runs")
    arguments = parser.parse_intermixed_args()
    use(arguments.folder)
    with tempfile.TemporaryDirectory() as temporary:
        place, overrides = arguments.keep or Path(temporary), arguments.overrides
        recipe = load(RECIPE, parse_overrides([*overrides, f"out={place / 'train'}"]))
        foretold = [
            re.search(r"[\d.]+ GB", check.detail)[0] for check in examine(recipe) if check.name == "peak memory"
        ]
        run = train(RECIPE, place / "train", *overrides, model=recipe.model.name)
        print(f"seed {recipe.seed}: {run}", *(f"; doctor said {each}" for each in foretold), sep="")
        seconds, sampling = (fmean(step[key] for step in run.steps) for key in ("seconds", "rollout_seconds"))
        print(f"{seconds:.1f} s a step, of which {sampling:.1f} s are rollouts", flush=True)
        greedy = [f"out={place / 'greedy'}", "eval.temperature=0", "eval.samples=1"]
        print("greedy:", change(ask("eval", RECIPE, *overrides, *greedy, "--checkpoint", place / "train")))
    conclude(
        {f"a gain of {GAIN}": run.report["gain"] >= GAIN, "an interval clear of 0": run.report["gain_ci95"][0] > 0}
    )


if __name__ == "__main__":
    main()
