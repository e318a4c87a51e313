"""A sampler that adds a hint to each prompt, so that only the model sees the hint.

The agent, the environment and the stored turns all have the prompt without it. So the episode is trained as it is
stored, whatever the agent and however many turns it takes.
"""

from dataclasses import replace

from atoll.core.errors import LimitReached
from atoll.core.hints import with_hint
from atoll.core.prefixes import common_length
from atoll.core.records import Task
from atoll.core.sampling import Completion, Request, Sampler
from atoll.gateway.render import Renderer


class HintedSampler:
    """Serves one episode. The hint ends the last message of a conversation's first request, and stays in that place."""

    def __init__(self, sampler: Sampler, renderer: Renderer, hint: str, context: int) -> None:
        self._sampler = sampler
        self._context = context
        # Rendering a dummy task with and without the hint shows which ids the hint adds.
        probe = Task("", "x")
        plain = renderer.encode(renderer.render(probe.messages()))
        hinted = renderer.encode(renderer.render(with_hint(probe, hint).messages()))
        hint_start = common_length(plain, hinted)
        self._template_tail = plain[hint_start:]  # what the template writes between a message and its reply
        self._hint_ids = hinted[hint_start : len(hinted) - len(self._template_tail)]
        self._prefixes: list[list[int]] = []  # the ids before the hint in each conversation, such as a child's

    async def generate(self, request: Request) -> Completion:
        ids = request.prompt_ids
        added = len(self._hint_ids)
        tokens_left = self._context - len(ids) - added
        if tokens_left < 1:
            raise LimitReached("context", f"with its hint, {len(ids) + added} tokens > {self._context - 1} maximum")
        position = self._hint_position(ids)
        images = tuple(
            replace(image, start=image.start + added, end=image.end + added) if image.start >= position else image
            for image in request.images
        )
        hinted = replace(
            request,
            prompt_ids=[*ids[:position], *self._hint_ids, *ids[position:]],
            max_tokens=min(tokens_left, request.max_tokens),
            images=images,
            experts_from=None,  # they would be chosen under the hint, which the learner does not see
        )
        return await self._sampler.generate(hinted)

    def _hint_position(self, ids: list[int]) -> int:
        for prefix in self._prefixes:
            if ids[: len(prefix)] == prefix:
                return len(prefix)
        position = len(ids) - common_length(ids[::-1], self._template_tail[::-1])
        self._prefixes.append(ids[:position])
        return position
