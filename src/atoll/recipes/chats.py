"""Rows for the `sft`, `dpo` and `distill` recipes, made from the quickstart's one-command tasks and their solutions."""

import random
from typing import Any

from atoll.recipes import files

Rows = list[dict[str, Any]]


def _answered(tasks: Rows) -> Rows:
    return [{"prompt": task["prompt"], "completion": task["solution"][0]} for task in tasks]


def _compared(tasks: Rows) -> Rows:
    """The rejected answer is another family's command, on the same files and words."""
    rows = []
    for task in tasks:
        chosen, rng = task["solution"][0], random.Random(task["id"])
        names = [word for word in chosen.split()[1:] if word[0].isalpha()]
        others = [family.solution for name, family in files.FAMILIES.items() if name != task["family"]]
        wrong = [each.replace("{d}_{w}", "{d}") for each in others if "\n" not in each]
        slots = {"a": names[0], "b": names[-1], "d": names[-1], "w": names[0]}
        rejected = rng.choice([command for each in wrong if (command := each.format(**slots)) != chosen])
        rows.append({"prompt": task["prompt"], "chosen": chosen, "rejected": rejected})
    return rows


def answers() -> Rows:
    return _answered(files.one_command())


def answers_held_out() -> Rows:
    return _answered(files.one_command_held_out())


def pairs() -> Rows:
    return _compared(files.one_command())


def pairs_held_out() -> Rows:
    return _compared(files.one_command_held_out())
