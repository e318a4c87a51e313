"""Learner ranks in processes of their own, and what the tests have them and a single process do."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch import distributed

from atoll.algorithms.surrogate import clipped
from atoll.core.vision import VisionSettings
from atoll.learn.actor import Actor
from atoll.learn.critic import Critic
from atoll.learn.settings import CriticSettings, LearnerSettings
from atoll.model.settings import LoraSettings
from tests.support.tensors import Keeper, forest, shake, skeleton

DEVICE = "cuda" if torch.cuda.device_count() >= 2 else "cpu"  # each rank needs its own


def _join(store, rank, size):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{store}", timedelta(minutes=5), size, rank)


@contextlib.contextmanager
def start(folder, size):
    """Gives `call(function, *arguments)`, which runs on every rank and returns what the first one does."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, _join, (folder / "store", rank, size)))
            for rank in range(size)
        ]

        def call(function, *arguments):
            futures = [pool.submit(_as_arrays, function, *arguments) for pool in pools]
            wait(futures)
            first, *_ = (future.result() for future in futures)
            return _convert(first, "ndarray", torch.from_numpy)

        yield call


def _as_arrays(function, *arguments):
    """Between processes a tensor takes a file descriptor, and there are hundreds."""
    return _convert(function(*arguments), "Tensor", torch.Tensor.numpy)


def _convert(value, kind, convert):
    if isinstance(value, dict):
        return {key: _convert(each, kind, convert) for key, each in value.items()}
    return convert(value) if type(value).__name__ == kind else value


@dataclass(frozen=True)
class Case:
    folder: Path
    critic: bool = False
    lora: LoraSettings | None = None
    settings: dict = field(default_factory=dict)
    precision: str = "fp32"
    kernel: str = "auto"
    device: str = DEVICE
    options: dict = field(default_factory=dict)  # the actor's
    vision: VisionSettings | None = None
    frozen_share: float | None = None

    @property
    def alone(self):
        return replace(self, settings={}, kernel="auto")

    def build(self, **options):
        network = skeleton(
            self.folder,
            self.precision,
            self.lora,
            self.kernel,
            self.device,
            self.vision,
            frozen_share=self.frozen_share,
        )
        settings = LearnerSettings(**self.settings)
        if self.critic:
            critic = CriticSettings(lr=1e-3, train_attention=True, sees_logprobs=True)
            return shake(Critic(network, settings, critic, clip=1e9))
        return shake(
            Actor(
                network,
                settings,
                **{"loss": partial(clipped, bounds=(0.8, 1.2)), "lr": 1e-3, "clip": 1e9} | self.options | options,
            )
        )


def observe(case, samples, early=()):
    """A step's results. Its gradient is read by way of the weights, which `read` can gather."""
    learner = case.build()
    for some in early:
        learner.accumulate(some)
    scores = learner.score(samples)
    update = learner.step(samples)
    for master in learner.optimizer.masters.values():
        master.copy_(master.grad)
    return {
        "scores": {str(index): torch.tensor(row) for index, row in enumerate(scores)},
        "step's scores": {str(index): torch.tensor(row) for index, row in update.scores.items()},
        "totals": torch.tensor([update.loss, update.grad_norm, update.tokens]),
        "gradient": learner.read(list(learner.shapes())),
    }


def teach(case, samples):
    tops = case.build(trains=False).score_top(samples, 3, 200)
    return {f"{n} {key}": torch.tensor(each) for n, top in enumerate(tops) for key, each in vars(top).items()}


def train(case, seeds, source=None, target=None, weights_only=False):
    """Each rank saves to a folder of its own, as on nodes with no shared disk."""
    learner = case.build()
    if source:
        learner.load(source, weights_only)
    for seed in seeds:
        learner.step(forest(seed))
    learner.offload()
    if target:
        learner.save(target / str(learner.ranks.rank))
    learner.wake()
    return learner.read(list(learner.shapes()))


def hand_over(case, folder):
    learner, keeper = case.build(trains=False), Keeper()
    weights = learner.publish(1, [keeper] if learner.ranks.rank == 0 else [])
    base = learner.score_base(forest()[:1])[0] if case.lora else []
    learner.offload()
    learner.export(folder / f"model-{learner.ranks.rank}")
    learner.export(folder / f"merged-{learner.ranks.rank}", merged=True)
    held = sum(learner.weights.local(name).numel() for name in learner.weights.parameters)
    return {"hash": weights.hash, "scores": torch.tensor(weights.probe + base), "sent": keeper.tensors, "held": held}


def fail_on_one_rank(case):
    """What a loss and a receiver that fail on one rank give, and then what a step gives."""

    def loss(rows):
        if (rows.advantages == 7).any():
            raise ValueError("seven")
        return -rows.logprobs

    def full_disk(part):
        raise OSError("full")

    full_disk.as_saved = False
    learner, rows, errors = case.build(loss=loss), forest(), []
    odd = [*rows, replace(rows[-1], ids=[258] * 6, targets=[7.0, 7.0])]
    for attempt in (partial(learner.step, odd), partial(learner.publish, 1, [full_disk])):
        try:
            attempt()
        except Exception as error:
            errors.append(str(error))
    return errors, learner.step(rows).grad_norm
