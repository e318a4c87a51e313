"""The `vlm` recipe's held-out gain and time, and what is left of the gain when each question gets another's picture."""

import tempfile

from atoll.config.load import load
from atoll.model.settings import fetch
from atoll.recipes import pictures
from benchmarks.common import ask, conclude, train


def _swapped(rows):
    """Each question with the next one's picture."""
    return [row | {"image": other["image"]} for row, other in zip(rows, rows[1:] + rows[:1], strict=True)]


def shapes():
    return _swapped(pictures.shapes_held_out())


def charts():
    return _swapped(pictures.charts_held_out())


def menus():
    return _swapped(pictures.menus_held_out())


def main():
    fetch(load("vlm").model.name)
    with tempfile.TemporaryDirectory() as out:
        run = train("vlm", f"{out}/run")
        wrong = [
            f"envs.{index}.eval_tasks={__file__}:{name}" for index, name in enumerate(("shapes", "charts", "menus"))
        ]
        blind = ask("eval", "vlm", "--checkpoint", f"{out}/run", f"out={out}/blind", *wrong)
    print(f"vlm: {run}; with the wrong pictures, {blind['after']:.3f}")
    conclude(
        {
            "a gain of 0.20, with its interval clear of zero": run.report["gain"] >= 0.2
            and run.report["gain_ci95"][0] > 0,
            "20 minutes": run.seconds <= 1200,
        }
    )


if __name__ == "__main__":
    main()
