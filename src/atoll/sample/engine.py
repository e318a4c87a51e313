"""The embedded sampler. It batches continuously: requests share each forward pass, and join or leave between passes."""

import asyncio
from collections import deque
from typing import NoReturn

import torch

from atoll.core.errors import EpisodeFailure, RunError, describe
from atoll.core.sampling import Completion, Request
from atoll.core.vocabulary import vocabulary_of
from atoll.model.compute import Compute
from atoll.model.loading import by_layer
from atoll.model.network import Network
from atoll.model.routing import Routers
from atoll.model.weights import Digest, Part, Receiver, Weights, content_hash
from atoll.sample.hybrid import HybridDecoder, can_decode
from atoll.sample.next_token import sample_next_tokens
from atoll.sample.rows import RowDecoder
from atoll.sample.sequence import Decoder, Sequence
from atoll.sample.tree import TreeDecoder, cache_capacity, cache_size

MAX_RUNNING = 512  # sequences in one forward pass


class Engine:
    """A `Server` in this process. `network` may be the learner's own. `generate` returns only while `run` runs.

    Unless `routing_replay` is False, it gives a mixture's experts to the requests that want them.
    """

    def __init__(
        self, network: Network, compute: Compute, cache_mb: int | None = None, routing_replay: bool | None = None
    ) -> None:
        self.network = network
        self.compute = compute
        routers = None if routing_replay is False else network.routers
        self.decoder = _choose_decoder(network, cache_size(network, cache_mb), routers)
        self.version = 0
        self._vocabulary_size = network.model.get_input_embeddings().num_embeddings
        self._results: dict[Sequence, asyncio.Future[Completion]] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._has_work = asyncio.Event()
        self._lock = asyncio.Lock()  # is held during each forward pass, and from `begin` until `commit`

    async def generate(self, request: Request) -> Completion:
        if not request.prompt_ids or request.max_tokens < 1:
            raise EpisodeFailure("sampler", "a request needs a prompt, and room for one token")
        size = self._vocabulary_size
        if max(request.prompt_ids) >= size:
            raise EpisodeFailure("sampler", f"the tokenizer gave an id beyond the model's {size} tokens")
        sequence = Sequence(request, vocabulary_of(self.network.folder))
        self._results[sequence] = asyncio.get_running_loop().create_future()
        self._waiting.append(sequence)
        self._has_work.set()
        try:
            return await self._results[sequence]
        finally:
            del self._results[sequence]

    async def begin(self) -> Receiver:
        """Pause all requests until `commit`. They keep their tokens, but nothing else that the old weights computed."""
        await self._lock.acquire()
        return _NetworkReceiver(self.network)

    async def commit(self, weights: Weights) -> str:
        self._drop_caches()
        served = await self.compute(self._hash_in_use)
        self.version = weights.version
        self._lock.release()
        return served

    async def sleep(self) -> None:
        await self.forget()

    async def forget(self) -> None:
        """Drop the prefix cache."""
        async with self._lock:
            self._drop_caches()

    async def run(self) -> NoReturn:
        """Sample until cancelled. Raise `RunError` if the model fails."""
        while True:
            await self._has_work.wait()
            async with self._lock:
                self._admit_waiting()
                if not self._running:
                    self._has_work.clear()
                    continue
                try:
                    await self.compute(self._step)
                except RunError:
                    raise
                except Exception as error:
                    raise RunError(f"the sampler failed: {describe(error)}") from error
                self._finish_requests()

    @torch.inference_mode()
    def _step(self) -> None:
        """Make one forward pass, and sample a token for each sequence that it gave logits for."""
        sequences_by_row, logits = self.decoder.advance()
        sample_next_tokens(sequences_by_row, logits, self.version)

    def _admit_waiting(self) -> None:
        while self._waiting and len(self._running) < MAX_RUNNING:
            sequence = self._waiting[0]
            if self._is_pending(sequence):
                if not self.decoder.admit(sequence):
                    return
                self._running.append(sequence)
            self._waiting.popleft()

    def _finish_requests(self) -> None:
        for sequence in self._running:
            if self._is_pending(sequence):
                self._set_result_if_finished(sequence)
            if not self._is_pending(sequence):
                self.decoder.release(sequence)
        self._running = [sequence for sequence in self._running if self._is_pending(sequence)]

    def _set_result_if_finished(self, sequence: Sequence) -> None:
        if sequence.grammar_error:
            message = f"the reply's grammar could not be followed: {sequence.grammar_error}"
            self._results[sequence].set_exception(EpisodeFailure("sampler", message))
        elif completion := sequence.completion():
            self._results[sequence].set_result(completion)

    def _is_pending(self, sequence: Sequence) -> bool:
        """Return False once the request has been answered or cancelled."""
        return sequence in self._results and not self._results[sequence].done()

    def _drop_caches(self) -> None:
        """Drop all that was computed from the weights, and put the running sequences back at the head of the queue."""
        self.decoder.clear()
        self.network.packed.clear()
        self._waiting.extendleft(reversed(self._running))
        self._running = []

    @torch.inference_mode()
    def _hash_in_use(self) -> str:
        """Return the hash of the weights with which the next pass will compute.

        The network may be the learner's own, and then its hash would prove nothing. So the sampler's own copies of the
        weights are made now, and read back.
        """
        weights = self.network.trainable_parameters()
        if not self.decoder.computed_tokens:
            # The sampler has made no copies yet, and in a run that trains on a file it never needs any.
            return content_hash(weights)
        if isinstance(self.decoder, TreeDecoder) and self.decoder.native:
            return content_hash(weights | self.decoder.native.stale_weights())
        if not self.network.packed.is_attached:
            return content_hash(weights)
        digest = Digest()
        for names in by_layer(weights):  # so that only one layer is unpacked at a time
            digest.add({name: self.network.packed.read_back(weights[name]) for name in names})
        return digest.hex()


def _choose_decoder(network: Network, cache_bytes: int, routers: Routers | None) -> Decoder:
    if can_decode(network):
        return HybridDecoder(network, cache_bytes, routers)
    decoder_class = TreeDecoder if network.shares_prefixes else RowDecoder
    return decoder_class(network, cache_capacity(network, cache_bytes, network.config.num_hidden_layers), routers)


class _NetworkReceiver:
    """Copies published weights into a network, unless they are that network's own tensors."""

    as_saved = False

    def __init__(self, network: Network) -> None:
        self.parameters = network.trainable_parameters()

    @torch.no_grad()
    def __call__(self, part: Part) -> None:
        for name, tensor in part.items():
            if self.parameters[name].data_ptr() != tensor.data_ptr():
                self.parameters[name].copy_(tensor)
