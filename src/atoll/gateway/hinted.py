"""A sampler that sees a hint which nothing else does.

The agent, the environment and the record all have the bare prompt. Only on their way to the sampler do a request's ids
gain those of the hint, so the episode is trained as it stands, whatever the agent and however many its turns.
"""

from dataclasses import replace

from atoll.core.errors import LimitReached
from atoll.core.hints import with_hint
from atoll.core.prefixes import common_length
from atoll.core.records import Task
from atoll.core.sampling import Completion, Request, Sampler
from atoll.gateway.render import Renderer


class Hinted:
    """For one episode. The hint ends the last message of a conversation's first request, and stays in that place."""

    def __init__(self, sampler: Sampler, renderer: Renderer, hint: str, context: int) -> None:
        self._sampler, self._context = sampler, context
        probe = Task("", "x")
        bare, hinted = (renderer.encode(renderer.render(task.messages())) for task in (probe, with_hint(probe, hint)))
        end = common_length(bare, hinted)
        self._tail = bare[end:]  # what the template writes between a message and its reply
        self._ids = hinted[end : len(hinted) - len(self._tail)]
        self._openings: list[list[int]] = []  # the ids before the hint: a child, for one, has others

    async def generate(self, request: Request) -> Completion:
        ids, added = request.prompt_ids, len(self._ids)
        if (room := self._context - len(ids) - added) < 1:
            raise LimitReached("context", f"with its hint, {len(ids) + added} tokens > {self._context - 1} maximum")
        at = self._place(ids)
        images = [replace(s, start=s.start + added, end=s.end + added) if s.start >= at else s for s in request.images]
        prompt, most = [*ids[:at], *self._ids, *ids[at:]], min(room, request.max_tokens)
        return await self._sampler.generate(replace(request, prompt_ids=prompt, max_tokens=most, images=tuple(images)))

    def _place(self, ids: list[int]) -> int:
        for opening in self._openings:
            if ids[: len(opening)] == opening:
                return len(opening)
        self._openings.append(ids[: len(ids) - common_length(ids[::-1], self._tail[::-1])])
        return len(self._openings[-1])
