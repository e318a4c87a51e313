"""Serve the gateway outside a run: on one port, to any number of conversations, with nothing kept for training."""

import ipaddress
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from atoll.core.agent import Endpoint
from atoll.core.errors import UserError
from atoll.core.images import images_of
from atoll.core.records import Episode, Message
from atoll.core.sampling import Budget, Sampler, derive_seed
from atoll.gateway.gateway import GatewaySettings, address, listen
from atoll.gateway.link import Refusal
from atoll.gateway.recorder import Recorder, SampleTurn
from atoll.gateway.render import Renderer
from atoll.gateway.server import App, Server
from atoll.gateway.template import BadRequest
from atoll.gateway.turn_sampler import PendingTurn, SampledTurn, TurnSampler
from atoll.gateway.wire.fields import Json, get_field

# Memory use is estimated in tokens. Past this many, all turns are forgotten, and each conversation is tokenised anew.
MEMORY_TOKENS = 2_000_000
TURN_TOKENS = 200  # a turn counts for this many, besides its ids
TOKEN_BYTES = 100  # this many bytes of an image count as one token


class _Conversations:
    """All conversations share one recorder, as the branches of an episode do."""

    may_fetch = True

    def __init__(self, renderer: Renderer, sampler: Sampler, budget: Budget) -> None:
        self._renderer = renderer
        self._sampler = sampler
        self._budget = replace(budget, max_turns=None, episode_tokens=None)
        self._forget()

    def _forget(self) -> None:
        self._budget = replace(self._budget, seed=derive_seed(self._budget.seed, "next"))
        self._turn_sampler = TurnSampler(self._renderer, self._sampler, Episode("", "", ""), self._budget)
        self._recorder = Recorder(self._renderer)
        self._tokens_in_memory = 0

    def open(self, body: Json) -> tuple[Recorder, SampleTurn]:
        """No recipe is in force and nothing is trained, so a request may choose how to sample."""
        if self._tokens_in_memory > MEMORY_TOKENS:
            self._forget()
        turn_sampler = self._turn_sampler  # a later request may replace the attribute while this one is running
        budget = self._budget
        budget = replace(
            budget,
            temperature=get_field(body, "temperature", (int, float), budget.temperature),
            top_p=get_field(body, "top_p", (int, float), budget.top_p),
            top_k=get_field(body, "top_k", int, budget.top_k),
        )
        if not (0 <= budget.temperature <= 2 and 0 < budget.top_p <= 1 and 0 <= budget.top_k < 2**31):
            raise BadRequest("'temperature' must be from 0 to 2, 'top_p' above 0 and at most 1, and 'top_k' at least 0")
        if budget.temperature < 0.01:  # as good as greedy, and dividing by it could overflow
            budget = replace(budget, temperature=0)

        async def sample(pending: PendingTurn) -> SampledTurn:
            images = (image for message in pending.messages for image in images_of(message.get("content")))
            self._tokens_in_memory += TURN_TOKENS + sum(len(image.data) for image in images) // TOKEN_BYTES
            sampled = await turn_sampler.sample(pending, budget)
            self._tokens_in_memory += len(pending.new_ids) + len(sampled.ids)
            return sampled

        return self._recorder, sample

    async def act(self, verb: str, arguments: Json) -> Any:
        raise Refusal(404, "no_episode", "there is no episode outside a run")


async def serve(
    renderer: Renderer,
    sampler: Sampler,
    settings: GatewaySettings,
    budget: Budget,
    *,
    key: str | None,
    ready: Callable[[str], None],
    opening: Sequence[Message] = (),
) -> None:
    """Serve until cancelled. `ready` is called with the URL, without /v1.

    If `key` is None, any API key is accepted, and only a loopback address may be served on.
    The messages of `opening` come before each request that has none of its own.
    """
    conversations = _Conversations(renderer, sampler, budget)

    def client(given: str) -> _Conversations | None:
        if key and not secrets.compare_digest(given.encode(), key.encode()):
            return None
        return conversations

    with listen(settings.host, settings.port or 0) as listener:
        if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            raise UserError(f"to serve on {settings.host}, which other machines can reach, set an API key")
        ready(Endpoint(*address(listener), "").url)
        allowed_hosts = () if key else (settings.host.lower(), listener.getsockname()[0])
        await Server(App(client, settings.max_request_mb, allowed_hosts, opening)).run_on(listener)
