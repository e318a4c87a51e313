"""The host's time for one decoding pass of the embedded sampler, at 64 sequences of 8,000 tokens, on a GPU's two paths.

It runs on a CPU. On both sides the model's layers are left out, and the vocabulary is tiny. What remains is the
engine's loop, planning the pass, and sampling. Times are CPU time, with one thread for PyTorch.
"""

import asyncio
import random
import statistics
import tempfile
import time
from itertools import pairwise
from unittest import mock

import torch

from atoll.core.sampling import Request
from atoll.model.compute import Compute
from atoll.sample import kv_cache, paged_passes
from atoll.sample.engine import Engine
from benchmarks.common import conclude
from tests.support.models import tiny_model
from tests.support.tensors import network

SEQUENCES = 64
PASSES = 40
LAYERS = 28  # as in Qwen3-0.6B, since each pass checks the address of every weight


async def milliseconds(folder, context, group):
    """Return the median time of a pass. Each `group` of sequences shares a prompt."""
    net = network(folder)
    starts = []

    def no_layers(ids, *_):
        starts.append(time.process_time())
        return torch.zeros(len(ids), net.config.hidden_size)

    net.hidden = no_layers
    with Compute() as compute:
        engine = Engine(net, compute, cache_mb=2**13)
        decoder = engine.decoder
        if decoder.paged:
            decoder.paged.graphs.is_enabled = False
        # The cache has all its tensors, but they are empty.
        for layer in range(LAYERS):
            for part in ("key", "value"):
                decoder.cache.reserve((layer, part), torch.empty(1, 0, 0), decoder.capacity)
        admit = decoder.admit

        def admit_as_computed(sequence):
            assert admit(sequence)
            for node in decoder.paths[sequence].nodes:
                node.computed = True
            return True

        decoder.admit = admit_as_computed
        prompts = [random.choices(range(3, 259), k=context) for _ in range(SEQUENCES // group)]
        requests = [Request(prompts[seed // group], PASSES, seed) for seed in range(SEQUENCES)]
        sampling = asyncio.create_task(engine.run())
        await asyncio.gather(*map(engine.generate, requests))
        sampling.cancel()
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(starts))


def main():
    torch.set_num_threads(1)
    del kv_cache.CALL_COST["cpu"]  # so that sequences are grouped as on a GPU
    times = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny_model(scratch, "qwen3", num_hidden_layers=LAYERS)
        for context, group in [(500, 1), (8000, 1), (8000, 8)]:
            gathered = asyncio.run(milliseconds(folder, context, group))
            with mock.patch.dict(paged_passes.KERNELS, cpu=None):
                times.append(asyncio.run(milliseconds(folder, context, group)))
            print(f"{context} tokens, groups of {group}: {gathered:.1f} ms gathered, {times[-1]:.2f} ms paged")
    conclude({"under 2 ms on the host for each pass": max(times) < 2})


if __name__ == "__main__":
    main()
