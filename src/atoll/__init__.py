"""Train language-model agents with reinforcement learning. `__all__` is the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from atoll.algorithms.credit import Credit
    from atoll.algorithms.trees import GroupHook
    from atoll.core.agent import Agent, Policy
    from atoll.core.delegation import CannotDelegate
    from atoll.core.environment import Environment, Grade, Grader, Observation, Session
    from atoll.core.errors import Outage, RunError, UserError
    from atoll.core.images import Image
    from atoll.core.records import Episode, Task, Turn
    from atoll.core.sandbox import Result, Sandbox
    from atoll.islands.sync import Sync
    from atoll.learn.losses import Loss, Rows
    from atoll.report.verdict import Report
    from atoll.run.api import evaluate, train

__all__ = [
    "Agent",
    "CannotDelegate",
    "Credit",
    "Environment",
    "Episode",
    "Grade",
    "Grader",
    "GroupHook",
    "Image",
    "Loss",
    "Observation",
    "Outage",
    "Policy",
    "Report",
    "Result",
    "Rows",
    "RunError",
    "Sandbox",
    "Session",
    "Sync",
    "Task",
    "Turn",
    "UserError",
    "evaluate",
    "train",
]

# Searched in order and only on use, so that `atoll --help` and a gateway worker import next to nothing.
_HOMES = (
    "core.errors",
    "core.images",
    "core.records",
    "core.sandbox",
    "core.environment",
    "core.agent",
    "core.delegation",
    "algorithms.credit",
    "algorithms.trees",
    "islands.sync",
    "run.api",
    "learn.losses",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if name in vars(module := importlib.import_module(f"atoll.{home}")):
                return getattr(module, name)
    raise AttributeError(f"module 'atoll' has no attribute {name!r}")
