"""Record which tasks a run's weights have seen, and find the held-out tasks that its parent's had seen."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from atoll.config.plan import Plan
from atoll.core.records import Episode
from atoll.tasks.leaks import HashedTask, fingerprint, has_fingerprint_among


class TrainingTasks:
    """Gives the fingerprints of training tasks. Only those that are drawn need one, which a large set makes few."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def fingerprints(self, episodes: Iterable[Episode]) -> list[str]:
        drawn = {(episode.env, episode.task_id) for episode in episodes}
        return sorted({fingerprint(self._by_name[name]) for name in drawn if name in self._by_name})

    def inherited(self) -> dict[str, Any] | None:
        """Return the fields of the `inherited` event, about what the weights learn from other runs, if they do."""
        parent = self.plan.parent
        fingerprints = set(parent.fingerprints if parent else ())
        if self.plan.recipe.islands:  # the other islands may draw any of the tasks
            fingerprints.update(map(fingerprint, self._by_name.values()))
        elif not parent:
            return None
        return {"fingerprints": sorted(fingerprints), "complete": parent.complete if parent else True}

    @cached_property
    def _by_name(self) -> dict[tuple[str, str], HashedTask]:
        names = self.plan.recipe.env_names
        pairs = zip(self.plan.tasks["train"], self.plan.comparable("train"), strict=True)
        return {(names[env], task.id): hashed for (env, task), hashed in pairs}


def seen_by_parent(plan: Plan) -> list[bool]:
    """Return for each held-out task and row whether the parent's weights were trained on it or chosen by it."""
    return has_fingerprint_among(plan.parent.fingerprints if plan.parent else [], plan.comparable_held_out())


def duplicate_marks(plan: Plan) -> dict[str, list[Any]]:
    """Return the plan's `held_out_duplicates`, where a task that the parent has seen counts as trained on."""
    marks = plan.held_out_duplicates
    seen = seen_by_parent(plan)[: len(plan.tasks["eval"])]
    if not any(seen):
        return marks
    trained_on = marks.get("trained_on", seen)
    return marks | {"trained_on": [here or there for here, there in zip(trained_on, seen, strict=True)]}


def parent_summary(plan: Plan) -> dict[str, Any] | None:
    """Return the `parent` of the `start` event."""
    parent = plan.parent
    if not parent:
        return None
    seen = seen_by_parent(plan)
    examples = [row.task.id for row, is_seen in zip(plan.comparable_held_out(), seen, strict=True) if is_seen]
    return {
        "run": parent.run,
        "step": parent.step,
        "base_model": parent.base_model,
        "complete": parent.complete,
        "held_out": len(seen),
        "seen": len(examples),
        "example": examples[0] if examples else None,
    }
