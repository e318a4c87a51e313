"""A `Server` over either engine.

The engine's weights change only while it has no request. A gate holds new ones back, those under way are aborted and
bring back their tokens so far, and each goes on from there afterwards. So every reply comes from one known version.

An engine cannot take up a grammar in the middle of a reply, so a request that has one is waited for and not aborted.
"""

import asyncio
import math
import shutil
import time
import uuid
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from atoll.core.errors import EpisodeFailure, Lost, RunError, describe
from atoll.core.sampling import Completion, Request, derive_seed
from atoll.core.vocabulary import vocabulary_of
from atoll.model.weights import PROBE, Receiver, Weights
from atoll.sample.external.dialect import QUICK_SECONDS, SLOW_SECONDS, EngineApi, Refused
from atoll.sample.external.proof import Proof
from atoll.sample.external.transfer import Broadcast, Files, leave
from atoll.sample.sequence import Sequence

POLL_SECONDS, STALL_SECONDS = 2.0, 300.0
# What reading a reply raises, if it lacks a field or has one of another type.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError)


class Client:
    def __init__(self, engine: EngineApi, folder: Path) -> None:
        self.engine, self._folder, self._name = engine, folder, f"atoll-{uuid.uuid4().hex[:12]}"
        self._proof = Proof(engine.replica.hardware.precision)
        self._version = self._publications = self._sampled = 0
        self._receiver: Files | Broadcast | None = None
        self._adapter: str | None = None
        self._label: str | None = None
        self._asleep = False
        self._gate, self._control = asyncio.Event(), asyncio.Lock()
        self._flights: set[asyncio.Task[None]] = set()
        self._names: dict[asyncio.Task[None], str] = {}  # of the flights that can go on after an abort
        self._aborts: set[asyncio.Task[None]] = set()
        engine.gone.add_done_callback(lambda _: self._gate.set())  # so that those who wait hear of it

    async def generate(self, request: Request) -> Completion:
        if not request.prompt_ids or request.max_tokens < 1:
            raise EpisodeFailure("sampler", "a request needs a prompt, and room for one token")
        if request.grammar and self.engine.grammar_needs:
            raise RunError(f"{self.engine} needs {self.engine.grammar_needs}, since the agent constrains its replies")
        sequence = Sequence(request, vocabulary_of(self.engine.replica.model))
        while not (completion := sequence.completion()):
            while not self._gate.is_set() and not self.engine.gone.done():
                await self._gate.wait()
            name = uuid.uuid4().hex
            flight = _track(self._flights, self._extend(sequence, name))
            if not request.grammar:
                self._names[flight] = name
                flight.add_done_callback(self._names.pop)
            try:
                await asyncio.shield(flight)
            except asyncio.CancelledError:
                # It stays a flight until the server has let go of it.
                _track(self._aborts, self._abort({flight}, name))
                raise
        return completion

    async def _extend(self, sequence: Sequence, name: str) -> None:
        request = sequence.request
        if sequence.ids:
            # With the same seed, the rest would be drawn with the random numbers of the start.
            ids, seed = request.prompt_ids + sequence.ids, derive_seed(request.seed, len(sequence.ids))
            request = replace(request, prompt_ids=ids, max_tokens=sequence.remaining, seed=seed)
        if request.grammar and request.stops and request.stops.reasoning != "none":
            # The engine would stop inside the reasoning too, and then the reply could not go on.
            request = replace(request, stops=None)
        try:
            ids, logprobs = await self.engine.generate(name, request, self._adapter)
            tokens = [(int(token), float(logprob)) for token, logprob in zip(ids, logprobs, strict=True)]
        except Refused as refusal:
            raise EpisodeFailure("sampler", str(refusal)) from refusal
        except MALFORMED as error:
            lack = f"{self.engine} did not give token ids, each with its log-probability ({describe(error)})"
            raise EpisodeFailure("sampler", lack) from error
        if not tokens and self._gate.is_set():
            raise EpisodeFailure("sampler", f"{self.engine} gave no token ids")
        if not all(-9999 < logprob < math.inf for _, logprob in tokens):  # vLLM's stand-in for NaN
            raise EpisodeFailure("sampler", f"{self.engine} gave a log-probability that is not finite")
        self._sampled += len(tokens)
        for token, logprob in tokens:
            if not sequence.completion():
                sequence.append(token, logprob, self._version)
        if request.grammar and (sequence.fault or not sequence.completion()):
            cause = sequence.fault or "the reply ended early"
            raise EpisodeFailure("sampler", f"{self.engine} did not follow the reply's grammar: {cause}")

    async def begin(self) -> Receiver:
        async with self._control:
            self._publications += 1
            if self.engine.broadcasts:
                await self._pause()
                self._receiver = self.engine.broadcast(self._name)
                if self._publications == 1 and self.engine.replica.url:
                    with suppress(Refused):  # an update that a killed run left open
                        await self.engine.post(self._receiver.closes)
            else:
                await self.engine.get(self.engine.health)
                self._receiver = Files(self._folder / str(self._publications))
                try:
                    self._receiver.folder.mkdir()
                except OSError as error:
                    raise RunError(f"the sampler's weights cannot be written: {error}") from error
            return self._receiver

    async def commit(self, weights: Weights) -> str:
        engine, label = self.engine, f"{self._name}-{self._publications}"
        async with self._control:
            await self._pause()
            if self._asleep:
                await engine.wake()
                self._asleep = False
            await self._load(weights, label)
            await engine.flush()
            try:
                fault = self._proof.fault(weights.probe, await engine.score(PROBE, self._adapter))
            except MALFORMED as error:
                fault = f"it did not score the probe ({describe(error)})"
            if fault:
                raise RunError(f"{engine} does not serve the weights of step {weights.version}: {fault}")
            await engine.set_label(label)
            self._version, self._label = weights.version, label
            self._gate.set()
            await asyncio.to_thread(shutil.rmtree, self._folder / str(self._publications - 1), ignore_errors=True)
        return weights.hash

    async def _load(self, weights: Weights, label: str) -> None:
        receiver, engine = self._receiver, self.engine
        assert receiver
        if isinstance(receiver, Broadcast):
            await engine.post(receiver.closes, SLOW_SECONDS)
        elif weights.adapter is None:
            await engine.load(receiver.folder)
        else:
            await asyncio.to_thread(receiver.make_adapter, weights.adapter)
            if self._adapter:
                await engine.unload_adapter(self._adapter)
            # A new name each time, since the engines cache by name.
            await engine.load_adapter(label, receiver.folder, bool(weights.adapter.get("target_parameters")))
            self._adapter = label

    async def forget(self) -> None:
        async with self._control:
            if self._gate.is_set():  # if not, a commit will come first
                await self._pause()
                await self.engine.flush()
                self._gate.set()

    async def sleep(self) -> None:
        async with self._control:
            await self._pause()
            if not self._asleep:
                await self.engine.sleep()
                self._asleep = True

    async def run(self) -> NoReturn:
        while True:
            flights, sampled = set(self._flights), self._sampled
            for _ in range(math.ceil(STALL_SECONDS / POLL_SECONDS)):
                await asyncio.wait([self.engine.gone], timeout=POLL_SECONDS)
                async with self._control:
                    await self.engine.get(self.engine.health)
                    if self._gate.is_set() and await self.engine.label() != self._label:
                        self.engine.lose("has other weights now: it was restarted, or another run uses it")
            async with self._control:
                # Long replies and a hung engine look alike, until they are asked for their tokens so far.
                if flights & self._flights and sampled == self._sampled and self._gate.is_set():
                    await self._pause()
                    if sampled == self._sampled:
                        self.engine.lose(f"has sampled nothing in {STALL_SECONDS:.0f} s")
                    self._gate.set()

    async def close(self) -> None:
        """Leave a server that is not ours fit for the next run."""
        engine = self.engine
        with suppress(Lost, Refused, TimeoutError):
            async with asyncio.timeout(10):
                if engine.replica.url:
                    self._gate.clear()
                    await self._abort(set(self._flights), None)
                    if self._adapter:
                        await engine.unload_adapter(self._adapter)
                    if isinstance(self._receiver, Broadcast):
                        await engine.post(self._receiver.leaves, group_name=self._name)
        leave(self._name)
        with suppress(Lost):
            engine.lose("was closed")
        await asyncio.gather(*self._flights, *self._aborts, return_exceptions=True)

    async def _pause(self) -> None:
        if self.engine.gone.done():
            self.engine.lose("")
        self._gate.clear()
        if constrained := self._flights - self._names.keys():
            await asyncio.gather(*(self._abort({flight}, name) for flight, name in self._names.items()))
            _, unfinished = await asyncio.wait(constrained, timeout=SLOW_SECONDS)
            if unfinished:
                self.engine.lose(f"has not finished a constrained reply in {SLOW_SECONDS:.0f} s")
        await self._abort(set(self._flights), None)

    async def _abort(self, flights: set[asyncio.Task[None]], name: str | None) -> None:
        """Again and again, since an abort can overtake a request that is still on the wire."""
        deadline = time.monotonic() + QUICK_SECONDS
        while flights:
            if time.monotonic() > deadline:
                self.engine.lose("does not abort its requests")
            await self.engine.abort(name)
            _, flights = await asyncio.wait(flights, timeout=0.2)


def _track(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # nobody may be left to hear of it
    return task
