"""The `multi-domain` recipe: its result in each environment, and whether every step held the minimums."""

import tempfile

from atoll.config.load import load
from benchmarks.common import conclude, train


def main():
    recipe = load("multi-domain")
    with tempfile.TemporaryDirectory() as out:
        run = train("multi-domain", out)
    print(run)
    before, after = (event["envs"] for event in run.events if event["type"] == "eval")
    for name in recipe.env_names:
        print(f"{name}: {before[name]['success']:.3f} to {after[name]['success']:.3f}")
    conclude(
        {
            "every environment in every step": all(set(step["envs"]) == set(recipe.env_names) for step in run.steps),
            "an interval clear of zero": run.report["gain_ci95"][0] > 0,
            "within 5 minutes": run.seconds <= 300,
        }
    )


if __name__ == "__main__":
    main()
