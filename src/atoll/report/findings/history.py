"""What the modules that look for findings share: the `Finding` record, and ways to read a run's events."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from atoll.algorithms.base import Algorithm
from atoll.algorithms.grpo import Grpo
from atoll.algorithms.presets import PRESETS
from atoll.core.records import Event
from atoll.report.links import Counted
from atoll.store.events import last_event

# At this success rate there is little left to learn, so equal rewards and skipped steps are no fault.
SOLVED = 0.9


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    setting: str | None = None  # the recipe key to change first, which the message names too
    about: str | None = None  # the environment, limit or class of failure, if the code can occur more than once
    evidence: Counted | None = None  # the episodes that show it, if it comes from reading them


@dataclass(frozen=True)
class History:
    """A run's events. While the run is `in_progress`, a finding waits for enough evidence to rule out chance."""

    events: Sequence[Event]
    in_progress: bool = False

    @cached_property
    def start(self) -> Event:
        """The latest `start` event, which holds the recipe."""
        return last_event(self.events, "start")

    @cached_property
    def steps(self) -> list[Event]:
        return [event for event in self.events if event["type"] == "step"]

    @cached_property
    def evaluations(self) -> list[Event]:
        """The `eval` events that were made under the run's latest evaluation settings."""
        settings = self.start.get("evaluation")
        return [event for event in self.events if event["type"] == "eval" and event["settings"] == settings]

    @property
    def method(self) -> type[Algorithm]:
        """The class of the run's preset. One that this version does not have is judged as GRPO is."""
        return PRESETS.get(self.setting("algorithm.name"), Grpo)

    def setting(self, key: str) -> Any:
        """Return the recipe's value for a dotted key such as "envs.0.tasks", or None if it has none."""
        value = self.start.get("identity")
        for part in key.split("."):
            value = value[int(part)] if isinstance(value, list) else (value or {}).get(part)
        return value

    def env_key(self, env: str | None, key: str) -> str:
        """Return the dotted key of one of an environment's settings. None stands for the first environment."""
        names = self.start.get("env_names", [])
        index = names.index(env) if env in names else 0
        return f"envs.{index}.{key}"

    def held_out_key(self, env: str | None) -> str:
        """Return the dotted key of the set that an environment's held-out tasks come from."""
        named = self.env_key(env, "eval_tasks")
        is_divided = self.setting(self.env_key(env, "hold_out")) and not self.setting(named)
        return self.env_key(env, "tasks") if is_divided else named

    def by_env(self, events: Sequence[Event]) -> dict[str | None, list[Event]]:
        """Return each environment's metrics from these events.

        If the run has only one environment, its key is None, so that messages do not name it.
        """
        if len(self.start.get("env_names", ())) < 2:
            return {None: list(events)}
        metrics_of: dict[str | None, list[Event]] = {}
        for event in events:
            for env, metrics in event["envs"].items():
                metrics_of.setdefault(env, []).append(metrics)
        return metrics_of


def mean(events: Sequence[Event], key: str) -> float:
    """Return the mean of a metric over the events that have it, or 0 if none has."""
    values = [event[key] for event in events if event.get(key) is not None]
    return fmean(values) if values else 0.0


def total(events: Sequence[Event], key: str) -> int:
    return sum(event.get(key, 0) for event in events)


def tally(events: Sequence[Event], key: str) -> Counter[str]:
    """Add up a metric that is a count for each of several names, such as `failures`."""
    counts: Counter[str] = Counter()
    for event in events:
        counts.update(event.get(key, {}))
    return counts


def tasks_are_learned(steps: Sequence[Event]) -> bool:
    """Return whether success has reached `SOLVED`, over the last 3 steps or over the last 20."""
    return max(mean(steps[-3:], "success"), mean(steps[-20:], "success")) >= SOLVED
