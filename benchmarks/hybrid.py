"""The learner's step on a small random Qwen3.5, in prefix trees and in separate rows.

Times are CPU seconds on one thread, in fp32. The two sides take turns, and each counts its best round.
"""

import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from atoll.algorithms.surrogate import clipped
from atoll.core.records import Sample
from atoll.learn.actor import Actor
from atoll.learn.settings import LearnerSettings
from atoll.model.hardware import Hardware
from atoll.model.kernels import make_network_attention
from atoll.model.network import Network
from benchmarks.common import conclude
from tests.support.models import tokenizer

ROUNDS = 3
SIZES = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,  # three with linear attention and then one with full attention, as in the real models
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
rng = random.Random(0)


def tokens(count):
    return rng.choices(range(SIZES["vocab_size"]), k=count)


def sample(prompt, reply):
    count = len(reply)
    positions = list(range(len(prompt), len(prompt) + count))
    return Sample(prompt + reply, positions, [-7.0] * count, [rng.uniform(-1, 1)] * count, [0] * count)


def group(prompt, size):
    return [sample(prompt, tokens(24)) for _ in range(size)]


def eight_turns():
    """Each reply is rewritten in the history, as when a template drops reasoning, so each turn is a branch."""
    history = tokens(800)
    return [sample(history[: 100 * turn + 90], tokens(10)) for turn in range(8)]


def save_model(folder):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SIZES))
    # As transformers initialises it, a state is forgotten within a token or two. Handing it on would then hardly be
    # tested, and the gradient of its decay would be so small as to be mostly rounding.
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight.data.fill_(-5)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def actor(folder, trees):
    network = Network(folder, Hardware("cpu", "fp32"))
    assert network.shares_linear_state
    if not trees:
        network.shares_linear_state = network.accepts_attend = False
        network.model.set_attn_implementation("sdpa")
    return Actor(network, LearnerSettings(), loss=partial(clipped, bounds=(0.8, 1.2)), lr=0.0, clip=1e9)


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def compare(name, learners, samples):
    """Return how many times faster trees are, and the largest error in a weight's gradient, relative to its norm."""
    rounds = [[seconds(partial(learner.step, samples)) for learner in learners] for _ in range(ROUNDS)]
    in_trees, in_rows = map(min, zip(*rounds, strict=True))
    found, expected = ([master.grad for master in learner.optimizer.masters.values()] for learner in learners)
    error = max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, expected, strict=True))
    ratio = in_rows / in_trees
    print(f"{name}: {in_trees:.2f} s, and {in_rows:.2f} s in rows: {ratio:.1f} times; gradients within {error:.0e}")
    return ratio, error


def backward_cost(network, length, tree):
    """Return the seconds of one linear-attention layer's backward pass over a sequence, and the bytes kept for it."""
    positions = torch.arange(length)
    attend = make_network_attention(network, torch.full_like(positions, length), positions) if tree else None
    hidden = torch.randn(1, length, SIZES["hidden_size"], requires_grad=True)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    times = []
    for _ in range(ROUNDS):
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = network.body.layers[0].linear_attn(hidden, attend=attend)
        times.append(seconds(output.sum().backward))
    return min(times), sum(kept.values())


def growth(name, network, tree):
    """Return the factors by which the backward pass's time and memory grow, at ten times the length."""
    (short_time, short_bytes), (long_time, long_bytes) = (backward_cost(network, n, tree) for n in (1024, 10240))
    factors = long_time / short_time, long_bytes / short_bytes
    print(f"1,024 to 10,240 tokens, {name}: {factors[0]:.1f} times the time, and {factors[1]:.1f} times the memory")
    return factors


def main(folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    save_model(folder)
    learners = [actor(folder, trees) for trees in (True, False)]
    groups, groups_error = compare("2 prompts of 1,000 × 8", learners, group(tokens(1000), 8) + group(tokens(1000), 8))
    turns, turns_error = compare("2 episodes of 8 turns", learners, eight_turns() + eight_turns())
    compare("nothing shared", learners, [sample(tokens(128), tokens(24)) for _ in range(16)])
    time_growth, memory_growth = growth("in a tree", learners[0].network, tree=True)
    growth("in transformers' own layer", learners[1].network, tree=False)
    return {
        "the gradient is within 1e-4 of that of separate rows": max(groups_error, turns_error) <= 1e-4,
        "5 times as fast with 1,000-token prompts and groups of 8": groups >= 5,
        "3 times as fast with eight turns of 100 tokens": turns >= 3,
        # The longer sequence no longer fits the processor's caches.
        "ten times the length takes at most 15 times the time": time_growth <= 15,
        "ten times the length takes at most 10.5 times the memory": memory_growth <= 10.5,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        targets = main(Path(temporary))
    conclude(targets)
