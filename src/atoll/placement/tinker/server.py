"""Sample from Tinker. Each publication is a fixed snapshot, so all the tokens of a reply have one policy version."""

import asyncio
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import tinker

from atoll.core.errors import EpisodeFailure, RunError
from atoll.core.sampling import Completion, Request
from atoll.model.weights import PROBE, Part, Receiver, Weights
from atoll.placement.tinker import service
from atoll.placement.tinker.service import Service, doing, told

# These limit the mean gap between the learner's and the sampler's log-probabilities on the probe.
ROUNDING_GAP = 1e-3  # a gap below this is surely rounding
MAX_GAP = 0.5  # a gap above this surely is not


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
        self._probes: dict[int, list[float]] = {}  # the learner's log-probabilities on the probe, by version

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
            raise RunError(f"Tinker refuses to sample: {told(error)}") from None
        except Exception as error:
            raise EpisodeFailure("sampler", told(error)) from None
        if not np.isfinite(reply.logprobs or []).all():
            raise EpisodeFailure("sampler", "Tinker gave a log-probability that is not finite")
        return Completion(reply.tokens, reply.logprobs or [], [(served.version, len(reply.tokens))], reply.stop_reason)

    async def begin(self) -> Receiver:
        return _NoTensors()

    async def commit(self, weights: Weights) -> str:
        """Check on a fixed probe sequence that the sampler has these weights, and then serve them.

        Kernels differ between the service's learner and its sampler, often by more than one update moves the probe.
        So a sampler also fails if it is much nearer to an earlier version than to this one.
        """
        assert isinstance(weights, Snapshot)
        with doing("probe its sampler"):
            call = weights.client.compute_logprobs(tinker.ModelInput.from_ints(PROBE))
            answer = np.array((await call.result_async(service.LONGEST))[1:], float)
            gap = np.abs(answer - weights.probe).mean()
        failed = f"Tinker's sampler does not serve version {weights.version}: on the probe it is off by {gap:.3g}"
        for version, probe in reversed(self._probes.items()):
            if gap > 3 * np.abs(answer - probe).mean() + ROUNDING_GAP:
                raise RunError(f"{failed}, and answers like version {version}")
        if not gap <= MAX_GAP:  # NaN fails too
            raise RunError(failed)
        self._served = weights
        self._probes[weights.version] = weights.probe
        return weights.hash

    async def forget(self) -> None:
        """Do nothing, since the service manages its own cache."""

    async def sleep(self) -> None:
        """Do nothing, since it holds no GPU of ours."""

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(service.POLL)
            await asyncio.to_thread(self._service.check)
