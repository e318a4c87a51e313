"""Put what changed into words, for the terminal and for a notebook."""

from collections.abc import Sequence

from atoll.report.changes.behaviours import Changes
from atoll.report.changes.samples import Steps

MIN_TASKS = 20  # with fewer held-out tasks, the training tasks say more


def most_telling(changes: Sequence[Changes]) -> list[Changes]:
    """Return one comparison for each environment. Held-out tasks are preferred, since they never change."""
    best: dict[str, Changes] = {}
    for each in sorted(changes, key=lambda each: (not each.found_any, each.tasks < MIN_TASKS, each.split != "eval")):
        best.setdefault(each.env, each)
    return [best[env] for env in dict.fromkeys(each.env for each in changes)]


def heading(changes: Changes, name_env: bool) -> str:
    kind = "held-out" if changes.split == "eval" else "training"
    env = f" of {changes.env}" if name_env else ""
    sampled = f" (one in {changes.one_in})" if changes.one_in > 1 else ""
    steps = f"from {describe_steps(changes.steps_before)} to {describe_steps(changes.steps_after)}"
    return f"What changed on {changes.tasks} {kind} tasks{env}{sampled}, {steps}"


def describe_steps(steps: Steps) -> str:
    first, last = steps
    return f"step {first}" if first == last else f"steps {first}–{last}"
