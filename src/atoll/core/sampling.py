"""The sampler's protocol: token ids in, token ids and log-probabilities out."""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from atoll.core.images import ImageSpan

if TYPE_CHECKING:
    import numpy as np

# A reply starts inside its reasoning ("open"), may begin with some ("optional"), or has none.
Reasoning = Literal["open", "optional", "none"]


@dataclass(frozen=True)
class Stops:
    """Strings that end a reply, once its reasoning is over."""

    strings: tuple[str, ...]
    reasoning: Reasoning = "none"
    marks: tuple[str, str] = ("<think>", "</think>")  # what opens and closes the reasoning

    def find(self, text: str) -> tuple[int, str] | None:
        """Return the position in a reply of its first stop string, and that string."""
        start = 0
        opening, closing = self.marks
        may_be_reasoning = self.reasoning == "optional" and opening.startswith(text.lstrip()[: len(opening)])
        if self.reasoning == "open" or may_be_reasoning:
            _, closed, rest = text.partition(closing)
            if not closed:
                return None
            start = len(text) - len(rest.lstrip())
        matches = ((text.find(string, start), string) for string in self.strings)
        return min((match for match in matches if match[0] >= 0), default=None)


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    max_tokens: int
    seed: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    stop_ids: tuple[int, ...] = ()
    images: tuple[ImageSpan, ...] = ()
    stops: Stops | None = None  # a sampler may go on past one, and the gateway then drops the rest
    grammar: str | None = None  # the reply must follow it: see `core.vocabulary`
    # The position in the prompt from which a mixture's choices are wanted. It has no effect on what is sampled.
    experts_from: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, if one was sampled
    logprobs: list[float]  # after the grammar's mask and temperature, before top-p and top-k
    versions: list[tuple[int, int]]  # (policy version, tokens sampled from it), in order
    finish: Literal["stop", "length"]
    # The experts of each token from `experts_from` to the last but one, [tokens, layers, k], if the sampler has them.
    experts: "np.ndarray | None" = field(default=None, compare=False, repr=False)

    @property
    def token_count(self) -> int:
        return len(self.ids)


class Sampler(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Sample one completion. Cancelling the call aborts the request."""


@dataclass(frozen=True)
class Budget:
    """How one episode samples, and how much. These win over whatever an agent asks for."""

    seed: int
    max_tokens: int  # sampled in one turn
    context: int  # the tokens of one turn's prompt and completion together
    max_turns: int | None = None  # only calls of kind "act" count
    episode_tokens: int | None = None  # sampled over all turns
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


def derive_seed(*parts: object) -> int:
    """Return a seed that depends only on `parts`, in any process. It has 53 bits, which JSON readers keep exact."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 11
