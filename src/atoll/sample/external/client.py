"""`Client` makes a vLLM or SGLang server into a `Server`, whose weights can be updated while replies are under way.

The engine's weights change only while it has no request. Before an update, the client holds back new requests and
aborts the running ones, which return their tokens so far. Afterwards each continues from those tokens in a new request.
So the policy version of every token is known.

An engine cannot resume a grammar in the middle of a reply, so a request with a grammar is allowed to finish instead.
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

import numpy as np

from atoll.core.errors import EpisodeFailure, Lost, RunError, describe
from atoll.core.sampling import Completion, Request, derive_seed
from atoll.core.vocabulary import vocabulary_of
from atoll.model.weight_probe import PROBE, ProbeCheck, server_limits
from atoll.model.weights import Receiver, Weights
from atoll.sample.external.engine_api import EngineApi, Refused
from atoll.sample.external.timeouts import QUICK_SECONDS, SLOW_SECONDS
from atoll.sample.external.transfer import BroadcastReceiver, FileReceiver, IpcReceiver, leave_group
from atoll.sample.sequence import Sequence

POLL_SECONDS = 2.0  # between two health checks
STALL_SECONDS = 300.0  # without a new token, after which the engine may be hung
VLLM_NAN = -9999  # vLLM reports this log-probability in place of NaN
# Reading a reply raises one of these if it lacks a field, or has one of another type.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, EOFError)


class Client:
    """`folder` is where weights are written for the engine to load."""

    def __init__(self, engine: EngineApi, folder: Path) -> None:
        self.engine = engine
        self._folder = folder
        self._name = f"atoll-{uuid.uuid4().hex[:12]}"  # names our broadcast group, and starts our labels
        self._probe_check = ProbeCheck(server_limits(engine.replica.hardware.precision))
        self._version = 0
        self._update_count = 0
        self._sampled_tokens = 0
        self._receiver: FileReceiver | BroadcastReceiver | IpcReceiver | None = None
        self._adapter: str | None = None  # the name of the adapter that the engine has loaded
        self._label: str | None = None  # the name that we gave to the engine's current weights
        self._asleep = False
        self._unpaused = asyncio.Event()  # new requests wait for this
        self._control_lock = asyncio.Lock()  # is held by every operation other than `generate` and `close`
        self._requests: set[asyncio.Task[None]] = set()  # those that the engine has now
        self._resumable: dict[asyncio.Task[None], str] = {}  # the ids of the requests that can continue after an abort
        self._aborts: set[asyncio.Task[None]] = set()
        # If the engine is lost, the waiting requests must wake up to learn of it.
        engine.lost.add_done_callback(lambda _: self._unpaused.set())

    async def generate(self, request: Request) -> Completion:
        if not request.prompt_ids or request.max_tokens < 1:
            raise EpisodeFailure("sampler", "a request needs a prompt, and room for one token")
        if request.grammar and self.engine.grammar_needs:
            raise RunError(f"{self.engine} needs {self.engine.grammar_needs}, since the agent constrains its replies")
        if not self.engine.gives_experts:
            request = replace(request, experts_from=None)
        sequence = Sequence(request, vocabulary_of(self.engine.replica.model))
        while not (completion := sequence.completion()):
            while not self._unpaused.is_set() and not self.engine.lost.done():
                await self._unpaused.wait()
            request_id = uuid.uuid4().hex
            task = _start_task(self._requests, self._extend(sequence, request_id))
            if not request.grammar:
                self._resumable[task] = request_id
                task.add_done_callback(self._resumable.pop)
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError:
                # The task stays in `_requests` until the engine has really dropped it.
                _start_task(self._aborts, self._abort({task}, request_id))
                raise
        return completion

    async def _extend(self, sequence: Sequence, request_id: str) -> None:
        """Send one request to the engine, and append the tokens that it returns to `sequence`."""
        request = _request_for_rest(sequence)
        tokens, experts = await self._sample(request, request_id)
        self._sampled_tokens += len(tokens)
        for token, logprob in tokens:
            if not sequence.completion():
                sequence.append(token, logprob, self._version)
        if tokens and sequence.experts_from is not None:
            assert experts is not None
            sequence.add_experts(experts[: sequence.length - 1 - sequence.experts_from])
        if request.grammar and (sequence.grammar_error or not sequence.completion()):
            cause = sequence.grammar_error or "the reply ended early"
            raise EpisodeFailure("sampler", f"{self.engine} did not follow the reply's grammar: {cause}")

    async def _sample(self, request: Request, request_id: str) -> tuple[list[tuple[int, float]], np.ndarray | None]:
        """Return the engine's tokens with their log-probabilities, and the experts, after checking them."""
        try:
            ids, logprobs, experts = await self.engine.generate(request_id, request, self._adapter)
            tokens = [(int(token), float(logprob)) for token, logprob in zip(ids, logprobs, strict=True)]
        except Refused as refusal:
            raise EpisodeFailure("sampler", str(refusal)) from refusal
        except MALFORMED as error:
            message = f"{self.engine} did not give token ids, each with its log-probability ({describe(error)})"
            raise EpisodeFailure("sampler", message) from error
        if not tokens and self._unpaused.is_set():
            raise EpisodeFailure("sampler", f"{self.engine} gave no token ids")
        if not all(VLLM_NAN < logprob < math.inf for _, logprob in tokens):
            raise EpisodeFailure("sampler", f"{self.engine} gave a log-probability that is not finite")
        if tokens and request.experts_from is not None:
            count = len(request.prompt_ids) + len(tokens) - 1 - request.experts_from
            if experts is None or experts.ndim != 3 or len(experts) != count or experts.min() < 0:
                advice = "sampling.routing_replay = false does without them"
                raise EpisodeFailure("sampler", f"{self.engine} did not give the experts of {count} tokens: {advice}")
        return tokens, experts

    async def begin(self) -> Receiver:
        async with self._control_lock:
            self._update_count += 1
            if self.engine.broadcasts:
                await self._pause()
                self._receiver = self.engine.broadcast_receiver(self._name)
                if self._update_count == 1 and self.engine.replica.url:
                    with suppress(Refused):  # ends any update that a killed run left open
                        await self.engine.post(self.engine.end_route)
            elif self.engine.replica.transfer == "ipc":
                await self._pause()
                # The receiver wakes the server's weights, since only the learner knows when it has made room for them.
                self._receiver = self.engine.ipc_receiver(self._asleep)
            else:
                await self.engine.get(self.engine.health_route)
                self._receiver = FileReceiver(self._folder / str(self._update_count))
                try:
                    self._receiver.folder.mkdir()
                except OSError as error:
                    raise RunError(f"the sampler's weights cannot be written: {error}") from error
            return self._receiver

    async def commit(self, weights: Weights) -> str:
        label = f"{self._name}-{self._update_count}"
        async with self._control_lock:
            await self._pause()
            if self._asleep:
                await self.engine.wake(has_weights=isinstance(self._receiver, IpcReceiver))
                self._asleep = False
            await self._load(weights, label)
            await self.engine.flush_cache()
            await self._check_probe(weights)
            await self.engine.set_label(label)
            self._version = weights.version
            self._label = label
            self._unpaused.set()
            previous_files = self._folder / str(self._update_count - 1)
            await asyncio.to_thread(shutil.rmtree, previous_files, ignore_errors=True)
        return weights.hash

    async def _load(self, weights: Weights, label: str) -> None:
        receiver, engine = self._receiver, self.engine
        assert receiver
        if not isinstance(receiver, FileReceiver):
            await engine.post_with_timeout(engine.end_route, SLOW_SECONDS)
        elif weights.adapter is None:
            await engine.load(receiver.folder)
        else:
            await asyncio.to_thread(receiver.make_adapter, weights.adapter)
            if self._adapter:
                await engine.unload_adapter(self._adapter)
            # The engines cache adapters by name, so each version gets a new one.
            await engine.load_adapter(label, receiver.folder, bool(weights.adapter.get("target_parameters")))
            self._adapter = label

    async def _check_probe(self, weights: Weights) -> None:
        try:
            scores = await self.engine.score(PROBE, self._adapter)
            fault = self._probe_check.fault(weights.version, weights.probe, scores)
        except MALFORMED as error:
            fault = f"it did not score the probe ({describe(error)})"
        if fault:
            raise RunError(f"{self.engine} does not serve the weights of step {weights.version}: {fault}")

    async def forget(self) -> None:
        async with self._control_lock:
            if self._unpaused.is_set():  # otherwise a commit comes before the next request, and drops the cache
                await self._pause()
                await self.engine.flush_cache()
                self._unpaused.set()

    async def sleep(self) -> None:
        async with self._control_lock:
            await self._pause()
            if not self._asleep:
                await self.engine.sleep()
                self._asleep = True

    async def run(self) -> NoReturn:
        """Watch the engine, and raise `Lost` if it dies, hangs, or is given other weights."""
        while True:
            requests_before = set(self._requests)
            tokens_before = self._sampled_tokens
            for _ in range(math.ceil(STALL_SECONDS / POLL_SECONDS)):
                await asyncio.wait([self.engine.lost], timeout=POLL_SECONDS)
                await self._check_health()
            await self._check_progress(requests_before, tokens_before)

    async def _check_health(self) -> None:
        async with self._control_lock:
            await self.engine.get(self.engine.health_route)
            if self._unpaused.is_set() and await self.engine.label() != self._label:
                self.engine.raise_lost("has other weights now: it was restarted, or another run uses it")

    async def _check_progress(self, requests_before: set[asyncio.Task[None]], tokens_before: int) -> None:
        async with self._control_lock:
            still_running = requests_before & self._requests
            if still_running and self._sampled_tokens == tokens_before and self._unpaused.is_set():
                # Long replies look like a hung engine, until an abort makes them return their tokens so far.
                await self._pause()
                if self._sampled_tokens == tokens_before:
                    self.engine.raise_lost(f"has sampled nothing in {STALL_SECONDS:.0f} s")
                self._unpaused.set()

    async def close(self) -> None:
        """End all requests. If the run did not start the server, leave it ready for the next run."""
        engine = self.engine
        with suppress(Lost, Refused, TimeoutError):
            async with asyncio.timeout(10):
                if engine.replica.url:
                    self._unpaused.clear()
                    await self._abort(set(self._requests), None)
                    if self._adapter:
                        await engine.unload_adapter(self._adapter)
                    if isinstance(self._receiver, BroadcastReceiver):
                        await engine.post(self._receiver.leave_route, group_name=self._name)
        leave_group(self._name)
        with suppress(Lost):
            engine.raise_lost("was closed")
        await asyncio.gather(*self._requests, *self._aborts, return_exceptions=True)

    async def _pause(self) -> None:
        """Hold back new requests, and return once the engine has none."""
        self.engine.raise_if_lost()
        self._unpaused.clear()
        constrained = self._requests - self._resumable.keys()
        if constrained:
            await asyncio.gather(*(self._abort({task}, request_id) for task, request_id in self._resumable.items()))
            _, unfinished = await asyncio.wait(constrained, timeout=SLOW_SECONDS)
            if unfinished:
                self.engine.raise_lost(f"has not finished a constrained reply in {SLOW_SECONDS:.0f} s")
        await self._abort(set(self._requests), None)

    async def _abort(self, tasks: set[asyncio.Task[None]], request_id: str | None) -> None:
        """Abort one request, or with None all of them, and wait until `tasks` are done."""
        deadline = time.monotonic() + QUICK_SECONDS
        # The abort is repeated, since it can overtake a request that is still on its way to the engine.
        while tasks:
            if time.monotonic() > deadline:
                self.engine.raise_lost("does not abort its requests")
            await self.engine.abort(request_id)
            _, tasks = await asyncio.wait(tasks, timeout=0.2)


def _request_for_rest(sequence: Sequence) -> Request:
    """Return the request that makes the engine sample the rest of the reply."""
    request = sequence.request
    if sequence.ids:
        # With the same seed, the rest would be sampled with the same random numbers as the start.
        seed = derive_seed(request.seed, len(sequence.ids))
        prompt_ids = request.prompt_ids + sequence.ids
        request = replace(request, prompt_ids=prompt_ids, max_tokens=sequence.remaining, seed=seed)
        request = replace(request, experts_from=sequence.experts_from)
    if request.grammar and request.stops and request.stops.reasoning != "none":
        # The engine would also stop inside the reasoning, and a reply with a grammar cannot be resumed from there.
        request = replace(request, stops=None)
    return request


def _start_task(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that stays in `tasks` until it is done."""

    def on_done(task: asyncio.Task[None]) -> None:
        tasks.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may be gone, and asyncio logs an exception that nobody has retrieved

    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(on_done)
    return task
