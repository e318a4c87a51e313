"""What a section is given: the device, the sizes of its work, its model, and a way to report rows of the table."""

import asyncio
import gc
import random
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu import models


class Row(NamedTuple):
    """A row of the table. A check says whether it `passed`, and a figure with a `target` whether that is `met`."""

    what: str
    result: str
    passed: bool | None = None
    target: str = ""
    met: bool | None = None
    figures: dict | None = None  # for later sections


class Batch(NamedTuple):
    """Each of `prompts` has `replies` replies. The lengths are in tokens."""

    prompts: int
    replies: int
    prompt_length: int
    reply_length: int


@dataclass(frozen=True)
class Scale:
    device: str
    precision: str
    shapes: dict[str, models.Shape]
    matrix: int  # the side of the matrices whose product gives the device's rate
    cache_mb: int
    compared: Batch  # with the reference
    rows: Batch  # for the learner, with nothing shared
    trees: Batch  # for the learner, with shared prompts
    decoded: Batch
    step: Batch  # beside TRL


FULL = Scale(
    "cuda",
    "bf16",
    models.REAL,
    matrix=8192,
    cache_mb=24_000,
    compared=Batch(2, 3, 601, 45),
    rows=Batch(16, 1, 1, 2047),
    trees=Batch(4, 8, 4096, 512),
    decoded=Batch(64, 1, 2048, 96),
    step=Batch(8, 8, 256, 128),
)
REHEARSAL = Scale(
    "cpu",
    "fp32",
    models.REHEARSED,
    matrix=256,
    cache_mb=16,
    compared=Batch(2, 3, 70, 6),
    rows=Batch(2, 1, 1, 63),
    trees=Batch(2, 2, 32, 8),
    decoded=Batch(4, 1, 16, 16),
    step=Batch(2, 4, 32, 4),
)


@dataclass
class Bench:
    scale: Scale
    model: str  # a key of `scale.shapes`
    work: Path  # a temporary folder that all sections share
    out: Path
    seed: int
    report: Callable[[Row], None]
    figures: dict = field(default_factory=dict)  # of the sections before this one

    @property
    def shape(self):
        return self.scale.shapes[self.model]

    @property
    def has_targets(self):
        return self.scale.device == "cuda" and self.model == "dense"

    def measured(self, what, result, target, met):
        """Report a figure. Its target is printed for the dense model, but is judged only on a GPU."""
        if self.model != "dense":
            target = ""
        self.report(Row(what, result, target=target, met=met if self.has_targets else None))

    @cached_property
    def folder(self):
        folder = self.work / self.model
        models.write_model(self.shape, folder, self.scale.device, self.seed)
        self.free_memory()
        return folder

    @property
    def overrides(self):
        """What turns the quickstart into a recipe for this model, with the embedded sampler."""
        model = {"name": str(self.folder), "device": self.scale.device, "precision": self.scale.precision}
        return {"model": model, "seed": self.seed, "sampler.kind": "embedded", **self.shape.overrides}

    @cached_property
    def actor(self):
        """The learner that a GRPO run would make, except that Adam's first moment is exactly the latest gradient."""
        from atoll.config.load import load
        from atoll.model.hardware import choose
        from atoll.placement.models import make_actor

        plain = {"algorithm.adam_betas": [0, 0.999], "algorithm.max_grad_norm": 1e9, "algorithm.lr": 1e-4}
        plain["algorithm.lr_warmup"] = 0  # or the update would be too small to show a sampler with old weights
        recipe = load("quickstart", self.overrides | plain)
        return make_actor(recipe, self.folder, choose(recipe.model))

    @asynccontextmanager
    async def sampling(self, cache_mb):
        """Yield a `Trainer` whose embedded sampler uses the actor's weights. Its cache is freed afterwards."""
        from atoll.model.compute import Compute
        from atoll.sample.engine import Engine
        from benchmarks.batches import Trainer

        with Compute() as compute:
            trainer = Trainer(self.actor, await compute(Engine, self.actor.network, compute, cache_mb))
            async with asyncio.TaskGroup() as tasks:  # so that a sampler that fails ends the wait for its replies
                running = tasks.create_task(trainer.engine.run())
                yield trainer
                running.cancel()
            trainer.engine = None

    def tokens(self, number, count):
        """Return random ids. The first differs for each `number` below 256, so that no two share a prefix."""
        ordinary = range(len(models.SPECIAL), self.shape.sizes["vocab_size"])
        return [ordinary[number % 256], *random.Random(f"{self.seed}/{number}").choices(ordinary, k=count - 1)]

    def wait(self):
        """Wait until the device has done all that it was given."""
        import torch

        if self.scale.device == "cuda":
            torch.cuda.synchronize()

    def free_memory(self):
        import torch

        if self.scale.device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def peak_memory(self):
        """Describe the most memory in use since `free_memory`. On a CPU, that is since the process began."""
        import resource

        import torch

        if self.scale.device == "cuda":
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return f"peak {peak / 1e9:.1f} GB"
