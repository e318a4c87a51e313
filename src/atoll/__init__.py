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
    from atoll.core.explanation import explain
    from atoll.core.images import Image
    from atoll.core.records import Episode, Task, Turn
    from atoll.core.sandbox import Result, Sandbox
    from atoll.envs.graders.trl import from_trl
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
    "explain",
    "from_trl",
    "train",
]

# A name's module is imported on first use, so that `atoll --help` and a gateway worker import next to nothing.
_MODULE_OF = {
    "Agent": "atoll.core.agent",
    "CannotDelegate": "atoll.core.delegation",
    "Credit": "atoll.algorithms.credit",
    "Environment": "atoll.core.environment",
    "Episode": "atoll.core.records",
    "Grade": "atoll.core.environment",
    "Grader": "atoll.core.environment",
    "GroupHook": "atoll.algorithms.trees",
    "Image": "atoll.core.images",
    "Loss": "atoll.learn.losses",
    "Observation": "atoll.core.environment",
    "Outage": "atoll.core.errors",
    "Policy": "atoll.core.agent",
    "Report": "atoll.report.verdict",
    "Result": "atoll.core.sandbox",
    "Rows": "atoll.learn.losses",
    "RunError": "atoll.core.errors",
    "Sandbox": "atoll.core.sandbox",
    "Session": "atoll.core.environment",
    "Sync": "atoll.islands.sync",
    "Task": "atoll.core.records",
    "Turn": "atoll.core.records",
    "UserError": "atoll.core.errors",
    "evaluate": "atoll.run.api",
    "explain": "atoll.core.explanation",
    "from_trl": "atoll.envs.graders.trl",
    "train": "atoll.run.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'atoll' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
