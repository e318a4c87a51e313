"""Networks and samples for the tests of the sampler and the learner, and transformers itself as the reference."""

import random
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from atoll.algorithms.surrogate import clipped
from atoll.core.records import Sample
from atoll.learn.actor import Actor
from atoll.learn.settings import LearnerSettings
from atoll.model.hardware import Hardware
from atoll.model.lora import Adapter
from atoll.model.network import Network


def network(folder, precision="fp32", lora=None):
    return Network.for_sampling(folder, Hardware("cpu", precision), lora and partial(Adapter, settings=lora))


def skeleton(folder, precision="fp32", lora=None, kernel="auto", device="cpu", vision=None, **options):
    adapt = lora and partial(Adapter, settings=lora, base=str(folder))
    return Network(folder, Hardware(device, precision), kernel, adapt, vision, **options)


def actor(
    folder, precision="fp32", *, lr=1e-3, budget=None, recompute=None, lora=None, vision=None, context=None, **options
):
    settings = LearnerSettings(micro_batch_tokens=budget, gradient_checkpointing=recompute)
    options.setdefault("loss", partial(clipped, bounds=(0.8, 1.2)))
    return Actor(skeleton(folder, precision, lora, vision=vision, context=context), settings, lr=lr, **options)


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def flat_logprobs(model, ids, positions, temperature=1.0):
    logprobs = (model(torch.tensor([ids])).logits[0] / temperature).log_softmax(-1)
    return logprobs[[p - 1 for p in positions], [ids[p] for p in positions]]


def sample(ids, positions, advantage=1.0, logprob=-5.5):
    count = len(positions)
    return Sample(list(ids), list(positions), [logprob] * count, [advantage] * count, [0] * count)


def forest(seed=0, prompt=12):
    """Two groups under one system prompt: with twins, a row that is a prefix of another, and one with no gradient."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(3, 259) for _ in range(count)]

    system, samples = tokens(prompt), []
    for _ in range(2):
        task = system + tokens(4)
        reply = tokens(5)
        for ids in (reply, reply, reply[:3], reply[:2] + tokens(4), tokens(9)):
            positions = [len(task) + i for i in range(len(ids)) if i not in (3, 4)]
            samples.append(sample(task + ids, positions, rng.uniform(-1, 1)))
    return [*samples, sample(tokens(6), [4, 5], 0.0)]


def gradients(learner):
    return {name: master.grad for name, master in learner.optimizer.masters.items() if master.grad is not None}


class Keeper:
    """A receiver that keeps what it is sent."""

    def __init__(self, as_saved=True):
        self.as_saved, self.parts, self.tensors = as_saved, [], {}

    def __call__(self, part):
        self.parts.append(list(part))
        self.tensors |= {name: tensor.to("cpu", copy=True) for name, tensor in part.items()}


def shake(learner, size=0.1):
    """Move the weights that start at zero, behind which every gradient would be zero too."""
    generator = torch.Generator().manual_seed(0)
    for name, shape in sorted(learner.shapes().items()):
        if "lora_B" in name or "value_head" in name:
            learner.write({name: size * torch.randn(shape, generator=generator)})
    return learner
