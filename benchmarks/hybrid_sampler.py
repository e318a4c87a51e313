"""Sampling, and a whole step, on a small random Qwen3.5: with shared prefixes, and with a row for each sequence.

Times are CPU seconds on one thread, in fp32. The sides take turns, and each counts its best round. An argument,
such as 3, makes the model that many times as wide.
"""

import asyncio
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from atoll.algorithms.surrogate import clipped
from atoll.learn.actor import Actor
from atoll.learn.settings import LearnerSettings
from atoll.model.compute import Compute
from atoll.model.hardware import Hardware
from atoll.model.network import Network
from atoll.sample.engine import Engine
from atoll.sample.hybrid import HybridDecoder
from atoll.sample.rows import RowDecoder
from benchmarks.batches import Trainer, sample
from benchmarks.common import conclude
from tests.support.models import tokenizer

ROUNDS = 3
WIDER = int(sys.argv[1]) if sys.argv[1:] else 1
SIZES = {
    "vocab_size": 1024,
    "hidden_size": 128 * WIDER,
    "intermediate_size": 448 * WIDER,
    "num_hidden_layers": 4,  # three with linear attention and then one with full attention, as in the real models
    "num_attention_heads": 4 * WIDER,
    "num_key_value_heads": 2 * WIDER,
    "head_dim": 32,
    "linear_num_key_heads": 2 * WIDER,
    "linear_num_value_heads": 4 * WIDER,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def tokens(seed, count):
    return random.Random(seed).choices(range(SIZES["vocab_size"]), k=count)


async def replies(trainer, prompts, count, stagger=0):
    """Request number n is sent once the sampler has made n × `stagger` passes."""

    async def ask(number, prompt):
        for _ in range(number * stagger):
            await trainer.engine.compute(int)
        return sample(number, prompt, await trainer.reply(prompt, count, number))

    return await asyncio.gather(*(ask(number, prompt) for number, prompt in enumerate(prompts)))


async def groups(trainer, stagger=0):
    return await replies(trainer, [tokens(task, 1000) for task in range(2) for _ in range(8)], 24, stagger)


async def turns(trainer, rewritten):
    """A `rewritten` reply changes in the history, as when a template drops reasoning, so each turn is a branch."""
    histories, samples = [[] for _ in range(4)], []
    for turn in range(8):
        prompts = [history + tokens(10 * n + turn, 90) for n, history in enumerate(histories)]
        latest = await replies(trainer, prompts, 10)
        samples += latest
        histories = [each.ids[:-12] + tokens(99, 12) if rewritten else each.ids for each in latest]
    return samples if rewritten else latest  # an episode that never branches is one sequence to train on


async def unshared(trainer):
    return await replies(trainer, [tokens(task, 128) for task in range(16)], 24)


WORKLOADS = {
    "groups": groups,
    "groups whose requests come one by one": partial(groups, stagger=1),
    "turns": partial(turns, rewritten=False),
    "rewritten turns": partial(turns, rewritten=True),
    "nothing shared": unshared,
}


def make_trainer(folder, compute, shares):
    torch.set_num_threads(1)
    network = Network(folder, Hardware("cpu", "fp32"))
    actor = Actor(network, LearnerSettings(), loss=partial(clipped, bounds=(0.8, 1.2)), lr=1e-6)
    engine = Engine(network, compute)
    assert isinstance(engine.decoder, HybridDecoder)
    if not shares:
        network.shares_linear_state = network.accepts_attend = False
        network.model.set_attn_implementation("sdpa")
        engine.decoder = RowDecoder(network, engine.decoder.capacity)
    return Trainer(actor, engine)


async def seconds(trainer, workload, flushes=True):
    """Return the time of the sampling, and of the whole step with its update and publication."""
    await trainer.engine.compute(torch.set_flush_denormal, flushes)
    start = time.process_time()
    samples = await workload(trainer)
    sampling = time.process_time() - start
    await trainer.learn(samples)
    return sampling, time.process_time() - start


async def main(folder):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SIZES)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    step_ratios = {}
    with Compute() as compute:
        trainers = [await compute(make_trainer, folder, compute, shares) for shares in (True, False)]
        engines = [asyncio.create_task(trainer.engine.run()) for trainer in trainers]
        # The targets are against the first release, which computed rows and did not flush denormal numbers to zero.
        sides = [(trainers[0], True), (trainers[1], False), (trainers[1], True)]
        for name, workload in WORKLOADS.items():
            rounds = [[await seconds(trainer, workload, flushes) for trainer, flushes in sides] for _ in range(ROUNDS)]
            shared, released, rows = torch.tensor(rounds).amin(0).tolist()
            for index, part in enumerate(("sampling", "step")):
                ours = shared[index]
                print(
                    f"{name}, {part}: {ours:.2f} s, which is {released[index] / ours:.1f} times as fast as rows with "
                    f"denormals, and {rows[index] / ours:.1f} times as fast as rows without"
                )
            step_ratios[name] = released[1] / shared[1]
        for engine in engines:
            engine.cancel()
    return {
        "a step 5 times as fast with 1,000-token prompts and groups of 8": step_ratios["groups"] >= 5,
        "a step 3 times as fast with eight turns of 100 tokens": step_ratios["rewritten turns"] >= 3,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        targets = asyncio.run(main(Path(temporary)))
    conclude(targets)
