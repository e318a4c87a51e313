"""Every loss as its preset builds it, and samples that carry all that any of them reads."""

import random
from dataclasses import replace

import torch

from atoll.algorithms.distill import DIVERGENCES
from atoll.algorithms.presets import PRESETS
from atoll.algorithms.samples import weigh_by_episode
from atoll.core.records import TopTokens
from tests.support.tensors import forest

OFFLINE = {"name": "distill", "teacher": "t", "temperature": 2.0, "cross_entropy": 0.3}
LOSSES = {
    **{name: {"name": name} for name in ("grpo", "dr_grpo", "gspo", "cispo", "sao", "sft")},
    "kl and entropy": {"name": "gspo", "kl": 0.3, "entropy": 0.2},
    "dpo": {"name": "dpo", "label_smoothing": 0.1},
    "ipo": {"name": "dpo", "ipo": True},
    "on-policy": {"name": "distill", "teacher": "t", "on_policy": True},
    **{name: OFFLINE | {"divergence": name} for name in DIVERGENCES},
    "distill and entropy": OFFLINE | {"entropy": 0.2},
}


def preset(name):
    return PRESETS[LOSSES[name]["name"]](**LOSSES[name])


def actor_options(name):
    algorithm = preset(name)
    return {
        "loss": algorithm.build_loss(),
        "skips_zero_advantage_rows": algorithm.skips_zero_advantage_rows,
        "entropy": bool(algorithm.entropy),
        "top_temperature": getattr(algorithm, "temperature", 1.0),
    }


def dressed(name, seed=0):
    """Pairs are drawn at random, so that their rows are not neighbours in the tree. One side has two rows."""
    rng, algorithm, samples = random.Random(seed), preset(name), []
    for index, sample in enumerate(rng.sample(forest(seed), 11)):
        count = len(sample.positions)
        more = {key: [rng.uniform(-6.5, -5) for _ in range(count)] for key in ("old", "reference", "teacher")}
        if algorithm.name == "dpo":
            more |= {"pair": min(index // 2, 4), "targets": [1.0 - 2 * (index % 2)] * count}
        if algorithm.name == "distill" and algorithm.offline:
            logprobs = torch.tensor([[rng.gauss(0, 1) for _ in range(6)] for _ in range(count)]).log_softmax(-1)
            more["top"] = TopTokens([rng.sample(range(259), 5) for _ in range(count)], logprobs[:, :5].tolist())
        samples.append(replace(sample, **more))
    length = 16 if algorithm.mean == "constant" else None
    return samples if algorithm.mean == "token" else weigh_by_episode([[each] for each in samples], length)
