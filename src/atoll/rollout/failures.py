"""Turn what goes wrong in an episode into a crash or a failure, and record it on the episode.

A crash is the policy's fault, and gets the worst reward. A failure is not, and gets no reward.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from atoll.core.blame import blame, is_outage
from atoll.core.clock import time_limit
from atoll.core.credentials import redact_error
from atoll.core.errors import Crash, EpisodeFailure, FailureClass, RunError, UserError
from atoll.core.explanation import change_reward
from atoll.core.records import Episode


@asynccontextmanager
async def errors_of(part: FailureClass, activity: str, seconds: float | None) -> AsyncIterator[None]:
    """Limit the block to `seconds`, and raise any exception in it as a crash or a failure of `part`."""
    try:
        async with time_limit(seconds) as deadline:
            yield
    except (EpisodeFailure, RunError, UserError):
        raise
    except (Exception, SystemExit) as error:
        if deadline.expired():
            message = f"{activity} took over {seconds:g} s (agent.timeout)"
            # A reply can keep its grader busy for ever, so the policy pays for a slow grader.
            if part == "grader" and not is_outage(error):
                raise Crash(part, message) from None
            raise EpisodeFailure("timeout", message) from None
        raise blame(part, error) from error


def mark_crashed(episode: Episode, crash: Crash, reward: float) -> None:
    _store_error(episode, crash)
    episode.crash = crash.kind
    # The whole tree forfeits what it earned on the way, which could lift it above a graded sibling.
    for node in episode.tree:
        node.reward = None
        node.reward_from = []
        change_reward(node, "=", reward, f"The reward of an episode that crashed the {crash.kind}")
        node.success = False
        node.info = {"judge": "root"} if node.depth else {}
        for turn in node.turns:
            turn.reward = 0.0


def mark_failed(episode: Episode, failure: EpisodeFailure) -> None:
    _store_error(episode, failure)
    episode.status = "failed"
    episode.failure = failure.kind
    episode.crash = None
    episode.reward = None
    episode.reward_from = []
    episode.success = False
    episode.info = {}


def _store_error(episode: Episode, error: EpisodeFailure) -> None:
    episode.detail = redact_error(error.detail)[:4000]
    episode.traceback = redact_error(error.traceback)[-8000:] if error.traceback else None
