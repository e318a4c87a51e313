"""Note on each turn what the environment answered, whichever agent asked, and by whichever route."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from xxhash import xxh3_64_hexdigest

from atoll.core.environment import Observation, Session
from atoll.core.errors import EpisodeFailure
from atoll.core.records import Episode


class Observed:
    """Stands in for a session. What a child is told counts for the root's turn that handed the work out."""

    def __init__(self, session: Session, episode: Episode) -> None:
        vars(self).update(_session=session, _episode=episode)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._session, name, value)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        return self._note(await self._session.call(name, arguments))

    async def act(self, reply: str) -> Observation | None:
        seen = await self._session.act(reply)
        return seen and self._note(seen)

    def _note(self, seen: Observation) -> Observation:
        if not isinstance(seen.reward, Real) or not math.isfinite(seen.reward):
            raise EpisodeFailure("environment", f"a turn's reward must be a finite number, not {seen.reward!r}")
        if turn := next((turn for turn in reversed(self._episode.turns) if turn.used and turn.kind == "act"), None):
            turn.reward += float(seen.reward)
            turn.observation = xxh3_64_hexdigest(f"{turn.observation}{seen.text}".encode(errors="replace"))
        return seen
