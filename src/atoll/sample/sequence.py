"""The state of a request while it is being sampled, and the interface of the decoders that run the model for it."""

import random
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from torch import Tensor

from atoll.core.sampling import Completion, Request
from atoll.core.vocabulary import Mask, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(eq=False)
class Sequence:
    """A request, and the reply that has been sampled for it so far."""

    request: Request
    vocabulary: Vocabulary | None = None  # is needed for a grammar or stop strings
    ids: list[int] = field(default_factory=list)  # the reply's, without the prompt
    logprobs: list[float] = field(default_factory=list)
    versions: list[tuple[int, int]] = field(default_factory=list)  # (policy version, tokens sampled from it), in order
    stopped: bool = False  # True once it has a stop token or a stop string
    grammar_error: str | None = None
    experts: list[np.ndarray] = field(default_factory=list)  # consecutive parts, each [tokens, layers, k]

    def __post_init__(self) -> None:
        # Each sequence has its own generator, so that its tokens do not depend on the others in the batch.
        self.random = random.Random(self.request.seed)
        self.experts_from = self.request.experts_from  # the first position whose experts are wanted and not yet known

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the reply together."""
        return len(self.request.prompt_ids) + len(self.ids)

    @property
    def remaining(self) -> int:
        """The number of tokens that may still be sampled."""
        return self.request.max_tokens - len(self.ids)

    def append(self, token: int, logprob: float, version: int) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        if self.versions and self.versions[-1][0] == version:
            self.versions[-1] = (version, self.versions[-1][1] + 1)
        else:
            self.versions.append((version, 1))
        self.stopped = token in self.request.stop_ids or self._has_stop_string()
        if self._matcher and not self._matcher.consume_token(token):
            self.grammar_error = self._matcher.get_error().partition("\n")[0]

    def add_experts(self, experts: np.ndarray) -> None:
        """Keep the experts of the tokens from `experts_from` on, whatever a later pass chooses for the same tokens."""
        assert self.experts_from is not None
        self.experts.append(experts)
        self.experts_from += len(experts)

    def mask(self) -> Mask | None:
        """Return the tokens that the grammar allows next, or None if there is no grammar."""
        return self._matcher.compute_bitmask() if self._matcher else None

    def completion(self) -> Completion | None:
        """Return the finished reply, or None if it is not finished."""
        if not self.stopped and self.remaining > 0:
            return None
        finish: Literal["stop", "length"] = "stop" if self.stopped else "length"
        return Completion(self.ids, self.logprobs, self.versions, finish, self._joined_experts())

    def _joined_experts(self) -> np.ndarray | None:
        """Return the experts in the smallest type that holds them, and sorted, so that equal choices compare equal."""
        if not self.experts:
            return None
        experts = np.concatenate(self.experts)
        return np.sort(experts.astype(np.min_scalar_type(experts.max())))

    @cached_property
    def _matcher(self) -> "LLMatcher | None":
        if not self.request.grammar:
            return None
        assert self.vocabulary
        return self.vocabulary.matcher(self.request.grammar)

    def _has_stop_string(self) -> bool:
        stops = self.request.stops
        if not stops:
            return False
        assert self.vocabulary
        # Decoding the whole reply is slow, so its end is searched first. A token has at least one byte.
        longest = max(len(string.encode(errors="replace")) for string in stops.strings)
        end = self.vocabulary.decode(self.ids[-longest - 4 :])
        if not any(string in end for string in stops.strings):
            return False
        return bool(stops.find(self.vocabulary.decode(self.ids)))


class Decoder(Protocol):
    """Runs the model for the sequences that it has admitted, and caches whatever saves work."""

    computed_tokens: int  # counts the tokens that have gone through the model

    def admit(self, sequence: Sequence) -> bool:
        """Add a sequence, or return False if the cache has no room for it yet. An empty decoder admits any sequence."""

    def advance(self) -> tuple[list[list[Sequence]], Tensor]:
        """Make one forward pass. Return the sequences of each row, and the next-token logits as [rows, vocabulary].

        Sequences with the same tokens may share a row. One whose prompt is still being computed has no row.
        A decoder that was given routers also adds the experts to each sequence that has a row and wants them.
        """

    def release(self, sequence: Sequence) -> None:
        """Remove a sequence that has finished or was cancelled."""

    def clear(self) -> None:
        """Remove every sequence, and drop everything that was computed."""
