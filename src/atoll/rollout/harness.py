"""Run a harness. It grades its own episode, so a time limit ends its model calls but leaves it running."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace

from atoll.core.blame import blame, is_timeout
from atoll.core.clock import time_limit
from atoll.core.credentials import redact_error
from atoll.core.environment import Grade
from atoll.core.errors import Crash, EpisodeFailure, RunError, UserError
from atoll.core.records import Episode
from atoll.envs.harness import Scorecard
from atoll.gateway.policy import RecordedPolicy


async def run_harness(
    harness: Awaitable[object], policy: RecordedPolicy, scorecard: Scorecard, episode: Episode, seconds: float
) -> EpisodeFailure | None:
    """Set the episode's `stop`, and return the crash or the outage that left it without a report, if there was one."""
    work = asyncio.ensure_future(harness)
    try:
        in_time = await _ends_within(work, seconds)
        if not in_time:
            policy.run_out_of_time()
            await _ends_within(work, scorecard.grade_timeout)
    finally:
        work.cancel()
        await asyncio.wait([work])
        error = None if work.cancelled() else work.exception()
    if isinstance(error, RunError | UserError):
        raise error

    episode.stop = policy.limit or ("done" if in_time else "time")
    failure: EpisodeFailure | None = None
    if work.cancelled():
        message = f"the harness was still running {scorecard.grade_timeout:g} s (grade_timeout) after its time ran out"
        failure = Crash("agent", message)
    elif error:
        failure = blame("agent", error)
        if policy.cut_off and is_timeout(error):  # a long reply must not turn into an outage
            episode.stop = "time"
            failure = Crash("agent", f"the harness stopped waiting for a reply: {failure.detail}")

    # A report stands whatever follows it, or a policy could escape a bad one by breaking the harness's clean-up.
    report = scorecard.report
    if failure and isinstance(report, Grade):
        scorecard.report = replace(report, info={**report.info, "harness_error": redact_error(failure.detail)})
    return failure if report is None else None


async def _ends_within(work: asyncio.Future[object], seconds: float) -> bool:
    with suppress(TimeoutError):
        async with time_limit(seconds):
            await asyncio.wait([work])
    return work.done()
