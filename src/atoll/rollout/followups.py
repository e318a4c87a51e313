"""Build the follow-ups that a recipe asks for: a judge's ranking, hints, and the taste judge."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from atoll.algorithms.followups import Followup
from atoll.algorithms.hints import Hints, as_hint
from atoll.algorithms.taste import Taste, read_score
from atoll.core.endpoints import Models, http_client
from atoll.rollout.groups import Rollouts


@asynccontextmanager
async def open_followups(rollouts: Rollouts, folder: Path) -> AsyncIterator[list[Followup]]:
    """Yield the follow-ups in order. Hints come before taste, so that the taste judge scores hinted rollouts too."""
    hints, taste = rollouts.plan.recipe.hints, rollouts.plan.recipe.taste
    followups: list[Followup] = [rollouts.judges.followup] if rollouts.judges.any_ranks else []
    if not (hints or taste):
        yield followups
        return
    async with http_client() as http:
        if hints:
            writers = Models(hints.models or [], http, as_hint, folder / "hints.cache")
            followups.append(Hints(hints, writers, rollouts.task_of, rollouts.hinted_episodes))
        if taste:
            followups.append(Taste(taste, Models(taste.models, http, read_score, folder / "taste.cache")))
        yield followups
