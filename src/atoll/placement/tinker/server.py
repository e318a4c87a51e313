"""Sample from Tinker. Each publication is a fixed snapshot, so all the tokens of a reply have one policy version."""

import asyncio
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import tinker

from atoll.core.errors import EpisodeFailure, RunError
from atoll.core.sampling import Completion, Request
from atoll.model.weight_probe import PROBE, TINKER_LIMITS, ProbeCheck
from atoll.model.weights import Part, Receiver, Weights
from atoll.placement.tinker import service
from atoll.placement.tinker.service import Service, describe_without_key, doing


@dataclass(frozen=True)
class Snapshot(Weights):
    client: Any = None  # the SDK's sampling client


class _NoTensors:
    """A receiver of weights that is never sent any, since they move inside the service."""

    as_saved = True

    def __call__(self, part: Part, /) -> None:
        raise RunError("Tinker's sampler takes weights only from Tinker's learner")


class HostedServer:
    def __init__(self, session: Service) -> None:
        self._service = session
        self._served: Snapshot | None = None
        self._probe_check = ProbeCheck(TINKER_LIMITS)

    async def generate(self, request: Request) -> Completion:
        served = self._served
        assert served
        if request.grammar:
            raise RunError(
                "the agent asked for a required or strict tool or for JSON output, and Tinker can neither sample nor "
                "train under a grammar: turn that off in the agent, or train without [tinker]"
            )
        settings = tinker.SamplingParams(
            max_tokens=request.max_tokens,
            seed=request.seed % 2**31,
            stop=list(request.stop_ids),
            temperature=request.temperature,
            top_k=request.top_k or -1,
            top_p=request.top_p,
        )
        try:
            # The SDK waits out rate limits, and passes a cancellation on.
            call = served.client.sample(tinker.ModelInput.from_ints(request.prompt_ids), 1, settings)
            (reply,) = (await call.result_async(service.LONGEST)).sequences
        except (tinker.AuthenticationError, tinker.PermissionDeniedError, tinker.BillingError) as error:
            raise RunError(f"Tinker refuses to sample: {describe_without_key(error)}") from None
        except Exception as error:
            raise EpisodeFailure("sampler", describe_without_key(error)) from None
        if not np.isfinite(reply.logprobs or []).all():
            raise EpisodeFailure("sampler", "Tinker gave a log-probability that is not finite")
        return Completion(reply.tokens, reply.logprobs or [], [(served.version, len(reply.tokens))], reply.stop_reason)

    async def begin(self) -> Receiver:
        return _NoTensors()

    async def commit(self, weights: Weights) -> str:
        """Check with the probe that the sampler has these weights, and then serve them."""
        assert isinstance(weights, Snapshot)
        with doing("probe its sampler"):
            call = weights.client.compute_logprobs(tinker.ModelInput.from_ints(PROBE))
            answer = np.array((await call.result_async(service.LONGEST))[1:], float)
        if fault := self._probe_check.fault(weights.version, weights.probe, answer):
            raise RunError(f"Tinker's sampler does not serve version {weights.version}: {fault}")
        self._served = weights
        return weights.hash

    async def forget(self) -> None:
        """Do nothing, since the service manages its own cache."""

    async def sleep(self) -> None:
        """Do nothing, since it holds no GPU of ours."""

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(service.POLL)
            await asyncio.to_thread(self._service.check)
