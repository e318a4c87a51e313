"""Hints: a group in which every rollout failed gets a few more rollouts, whose sampler sees a hint.

Those are trained under the prompt without the hint, with `A = reward − the mean reward of the unhinted rollouts`.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

from pydantic import Field, model_validator

from atoll.algorithms.credit import Advantages, Credit, Groups, reward
from atoll.algorithms.followups import Work
from atoll.algorithms.transcript import TRANSCRIPT_NOTICE, transcript
from atoll.core.endpoints import EndpointSettings, Models, Unanswered
from atoll.core.explanation import explain
from atoll.core.hints import MAX_HINT
from atoll.core.records import Episode, Task
from atoll.core.settings import Settings
from atoll.tasks.columns import find

INSTRUCTIONS = "Write a hint of one or two sentences that would help the agent to succeed. Reply with the hint alone."


class HintSettings(Settings):
    sources: list[Literal["task", "feedback", "model"]] = Field(default=["task", "feedback"], min_length=1)
    """The sources of hints: the task's `hint`, the verifier's feedback, or `models`. The first with one is used."""
    threshold: float = 0.0
    """A group is hinted if its best reward is at or under this."""
    rollouts: int = Field(default=2, ge=1, le=1024)
    """The number of hinted rollouts that are added to such a group."""
    models: list[EndpointSettings] | None = None
    """The models that write hints. Each is asked only if those before it fail."""
    instructions: str = Field(default=INSTRUCTIONS, pattern=r"\S", max_length=20_000)
    """The instructions for a model that writes a hint."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if len(set(self.sources)) < len(self.sources):
            raise ValueError("sources names one twice")
        if "model" in self.sources and not self.models:
            raise ValueError('the source "model" needs [[hints.models]]')
        if "model" not in self.sources and (self.models is not None or self.instructions != INSTRUCTIONS):
            raise ValueError('models and instructions have no effect unless sources has "model"')
        return self


def as_hint(value: object) -> str:
    """Return the text of a hint, or "" if `value` is none. A number counts, since a table may hold a hint as one."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return ""
    if isinstance(value, float) and math.isnan(value):  # an empty cell
        return ""
    return str(value).strip()[:MAX_HINT]


@dataclass(frozen=True)
class Hints:
    """The follow-up that finds a hint for a group with no good reward, and adds hinted rollouts to it."""

    settings: HintSettings
    writers: Models
    task_of: Callable[[Episode], Task]
    hinted_rollouts: Callable[[list[Episode], list[str]], Work]  # makes one more episode of the group for each hint

    def __call__(self, group: list[Episode]) -> Iterator[Work]:
        graded = [episode for episode in group if episode.reward is not None]
        graded.sort(key=lambda episode: -(episode.reward or 0))
        if not graded or (graded[0].reward or 0) > self.settings.threshold:
            return
        task = self.task_of(graded[0])
        hints: list[str] = []
        causes: list[str] = []  # why each source gave no hint
        for source in self.settings.sources:
            if source == "model":
                yield [(None, partial(self._ask_writer, graded[0], hints, causes))]
            else:
                hints += _existing_hints(source, task, graded)
                causes.append("the task has no `hint`" if source == "task" else "the verifier gave no feedback")
            if hints:
                yield self.hinted_rollouts(group, [hints[n % len(hints)] for n in range(self.settings.rollouts)])
                return
        for episode in graded:
            episode.unrevised["hints"] = "; ".join(causes)

    async def _ask_writer(self, best: Episode, hints: list[str], causes: list[str]) -> None:
        """Append a model's hint to `hints`, or the reason that it gave none to `causes`."""
        system = f"An agent has failed at a task. {TRANSCRIPT_NOTICE} `feedback` is the verifier's."
        system += f"\n\n{self.settings.instructions}"
        try:
            hints.append(await self.writers.ask(system, transcript(best, feedback=as_hint(best.info.get("feedback")))))
        except Unanswered as error:
            causes.append(str(error))


def _existing_hints(source: str, task: Task, graded: list[Episode]) -> list[str]:
    values = [find(task.data, "hint")] if source == "task" else [episode.info.get("feedback") for episode in graded]
    hints = [as_hint(value) for value in values]
    return list(dict.fromkeys(hint for hint in hints if hint))


def unhinted(groups: Groups) -> Groups:
    """Return the groups without their hinted rollouts, and without any group that this leaves empty."""
    plain = [[episode for episode in group if episode.hint is None] for group in groups]
    return [group for group in plain if group]


def with_hinted(groups: Groups, credit: Credit) -> Advantages:
    """Give hinted rollouts their advantage, and leave the others to `credit`, which sees only those."""
    plain = unhinted(groups)
    advantages = dict(credit(plain)) if plain else {}
    for group in groups:
        for episode in group:
            if episode.hint is not None:
                # A group hook may have rejected every unhinted rollout, and left nothing to compare with.
                baseline = [reward(other) for other in group if other.hint is None]
                advantages[episode.id] = _against_unhinted(episode, baseline)
    return advantages


def _against_unhinted(episode: Episode, baseline: list[float]) -> float:
    if not baseline:
        explain(episode, "=", 0.0, "The group has no rollout without a hint to compare with")
        return 0.0
    mean = statistics.mean(baseline)
    explain(episode, "-", mean, f"The mean reward of the group's rollouts without a hint ({len(baseline)})")
    return reward(episode) - mean


def as_trained(root: Episode) -> Episode:
    """Drop the sampler's log-probabilities from a hinted rollout, since they were computed under the hint.

    A loss then takes the learner's own, so the rollout's ratio is 1, and the sampler's gap leaves it out.
    """
    if root.hint is None:
        return root
    root, *descendants = (
        replace(node, turns=[replace(turn, logprobs=[], versions=[]) for turn in node.turns]) for node in root.tree
    )
    return replace(root, descendants=descendants)
