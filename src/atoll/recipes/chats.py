"""Rows for the `sft`, `dpo` and `distill` recipes, made from the quickstart's one-command tasks and their solutions."""

import random
from typing import Any

from atoll.recipes import files

Rows = list[dict[str, Any]]


def _with_answers(tasks: Rows) -> Rows:
    return [{"prompt": task["prompt"], "completion": task["solution"][0]} for task in tasks]


def _with_rejected_answers(tasks: Rows) -> Rows:
    """Make preference pairs, whose rejected answer is another family's command on the same files and words."""
    rows = []
    for task in tasks:
        chosen = task["solution"][0]
        names = [word for word in chosen.split()[1:] if word[0].isalpha()]
        slots = {"a": names[0], "b": names[-1], "d": names[-1], "w": names[0]}
        others = [family.solution for name, family in files.FAMILIES.items() if name != task["family"]]
        commands = [solution.replace("{d}_{w}", "{d}").format(**slots) for solution in others if "\n" not in solution]
        rejected = random.Random(task["id"]).choice([command for command in commands if command != chosen])
        rows.append({"prompt": task["prompt"], "chosen": chosen, "rejected": rejected})
    return rows


def answers() -> Rows:
    return _with_answers(files.one_command())


def answers_held_out() -> Rows:
    return _with_answers(files.one_command_held_out())


def pairs() -> Rows:
    return _with_rejected_answers(files.one_command())


def pairs_held_out() -> Rows:
    return _with_rejected_answers(files.one_command_held_out())
