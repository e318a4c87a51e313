"""Store the environment's response on the turn that it answers, whichever agent asked, and by whichever route."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from xxhash import xxh3_64_hexdigest

from atoll.core.credentials import redact_observation
from atoll.core.environment import Observation, Session
from atoll.core.errors import Crash
from atoll.core.explanation import stored_text
from atoll.core.records import Episode, Message, Turn

MAX_CHARACTERS = 2**22  # A longer observation is cut, since tokenising it takes a hundred times its memory.
# This much is kept of what answered an episode's last turn.
MAX_LAST_OBSERVATIONS = 16
MAX_LAST_CHARACTERS = 8000  # of each


class ObservedSession:
    """A wrapper round a session. Each episode of a delegation tree has its own wrapper, round the same session."""

    def __init__(self, session: Session, episode: Episode, task_fields: Mapping[str, Any] | None = None) -> None:
        """`task_fields` are the columns of the task's row that an outside agent is given."""
        if isinstance(session, ObservedSession):
            attributes = vars(session)
        else:
            # Once the environment tells a child that the task is done, `_task_over` gets an observation. The list is
            # shared, so every episode of the tree gets that observation from then on.
            attributes = {"_session": session, "_task_over": [], "task_fields": dict(task_fields or {})}
        vars(self).update(attributes, _episode=episode)  # `__setattr__` would set them on the session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._session, name, value)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        if self._task_over:
            return self._task_over[0]
        sender = {"role": "tool", "name": stored_text(str(name), 200)}
        return self._record(await self._session.call(name, arguments), sender)

    async def act(self, reply: str) -> Observation | None:
        if self._task_over:
            return self._task_over[0]
        observation = await self._session.act(reply)
        return self._record(observation, {"role": "user"}) if observation else observation

    def _record(self, observation: Observation, sender: Message) -> Observation:
        """Add the reward and a hash of the observation to the last turn. Return the observation for the agent.

        It is also kept on the episode, as a message from `sender`, until a later turn is answered.
        """
        if not isinstance(observation.reward, Real) or not math.isfinite(observation.reward):
            raise Crash("environment", f"a turn's reward must be a finite number, not {observation.reward!r}")
        text = observation.text
        if len(text) > MAX_CHARACTERS:
            text = f"{text[: MAX_CHARACTERS // 2]}\n...\n{text[-MAX_CHARACTERS // 2 :]}"
        observation = replace(observation, text=redact_observation(text))
        if observation.done and self._episode.depth:
            self._task_over.append(Observation("The task is over.", done=True))
        turn = _last_action(self._episode)
        if turn:
            earlier = self._episode.last_observations if turn.observation else []
            shortened = replace(observation, text=stored_text(observation.text, MAX_LAST_CHARACTERS))
            message = sender | {"content": shortened.content}
            self._episode.last_observations = [*earlier, message][-MAX_LAST_OBSERVATIONS:]
            turn.reward += float(observation.reward)
            hashed = "".join([turn.observation, observation.text, *(image.hash for image in observation.images)])
            turn.observation = xxh3_64_hexdigest(hashed.encode(errors="replace"))
        return observation


def drop_seen_observations(episode: Episode) -> None:
    """Once an episode has ended, drop its last observations if the model went on to see them, since a turn has them."""
    last = _last_action(episode)
    is_followed = any(turn.follows is not None and episode.turns[turn.follows] is last for turn in episode.turns)
    if is_followed or not (last and last.observation):
        episode.last_observations = []


def _last_action(episode: Episode) -> Turn | None:
    return next((turn for turn in reversed(episode.turns) if turn.used and turn.kind == "act"), None)
