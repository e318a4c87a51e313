"""The policy's learner, on the service. The loss is computed here, so any loss works."""

import json
import math
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tinker
import torch
import xxhash

from atoll.core.errors import RunError, UserError
from atoll.core.records import Sample, Top
from atoll.learn.losses import total
from atoll.learn.protocol import Update
from atoll.model.settings import SIDE_FILES
from atoll.model.weights import PROBE, Part, Receiver, Weights
from atoll.placement.tinker.server import Snapshot
from atoll.placement.tinker.service import Service, doing

if TYPE_CHECKING:
    from atoll.config.recipe import Recipe

# torch's defaults, which the local learner uses. The service's own differ.
ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
STATE = "tinker.json"


@dataclass
class State:
    """What a checkpoint holds."""

    hash: str
    probe: list[float] = field(default_factory=list)
    updates: int = 0
    has_momentum: bool = False
    paths: list[str] = field(default_factory=list)  # of the run's states on the service; the last is this one


class HostedActor:
    shares_prefixes = False

    def __init__(self, service: Service, recipe: "Recipe", side_files: Path) -> None:
        self.service, self.recipe, self.side_files = service, recipe, side_files
        self.loss = recipe.algorithm.build_loss()
        self.state = State(xxhash.xxh3_128_hexdigest(recipe.model.name.encode()))

    def _new_adapter(self) -> Any:
        assert self.recipe.lora
        name, rank, seed = self.recipe.model.name, self.recipe.lora.rank, self.recipe.seed % 2**31
        return self.service.wait(self.service.client.create_lora_training_client(name, rank, seed, train_unembed=False))

    @cached_property
    def _client(self) -> Any:
        return self._new_adapter()

    @cached_property
    def _base(self) -> Any:
        """An adapter that never trains is zero, and unlike a sampler it has the learner's own rounding."""
        return self._new_adapter()

    def _score(self, client: Any, samples: Sequence[Sample]) -> list[list[float]]:
        if not samples:
            return []
        result = self.service.wait(client.forward([_datum(sample, 0.0) for sample in samples], "cross_entropy"))
        rows = zip(samples, result.loss_fn_outputs, strict=True)
        return [row["logprobs"].to_numpy()[np.subtract(sample.positions, 1)].tolist() for sample, row in rows]

    @doing("score")
    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        return self._score(self._client, samples)

    @doing("score with the base model")
    def score_base(self, samples: Sequence[Sample]) -> list[list[float]]:
        return self._score(self._base, samples)

    def score_top(self, samples: Sequence[Sample], k: int, vocabulary: int) -> list[Top]:
        raise RunError("Tinker's learner scores only the tokens of a sequence")

    def step(self, samples: Sequence[Sample]) -> Update:
        """The service's cross-entropy is `−Σ w · lp`, so with `w = −∂loss/∂lp` its gradient is that of our loss."""
        tokens, flat = sum(len(each.positions) for each in samples), sum(len(each.ids) for each in samples)
        skips = self.recipe.algorithm.skips_idle_rows
        active = {index: sample for index, sample in enumerate(samples) if any(sample.targets) or not skips}
        if not active:
            return Update(0.0, 0.0, "no gradient", tokens, flat, 0, dict(enumerate(self.score(samples[:1]))))
        rows = list(active.values())
        scores, computed = self.score(rows), sum(len(row.ids) - 1 for row in rows)
        logprobs = torch.tensor([value for row in scores for value in row], requires_grad=True)
        loss = total(self.loss, logprobs, rows) / tokens
        (slopes,) = torch.autograd.grad(loss, logprobs)
        data = [
            _datum(row, -part.numpy()) for row, part in zip(rows, slopes.split(list(map(len, scores))), strict=True)
        ]
        norm = self._update(data, bool(slopes.any())) if slopes.isfinite().all() else math.nan
        if norm is not None and not math.isfinite(norm):
            return Update(None, None, "not finite", tokens, flat, computed, {})
        value = loss.item() if loss.isfinite() else None
        return Update(value, norm, None, tokens, flat, computed, dict(zip(active, scores, strict=True)))

    @doing("train")
    def _update(self, data: list[Any], has_gradient: bool) -> float | None:
        """Returns the gradient's norm, if the service tells it."""
        algorithm, state, before = self.recipe.algorithm, self.state, self.state.probe or self._probe()
        rate = algorithm.lr * algorithm.schedule(state.updates)
        # Sent together, so that they share one of the service's turns.
        backward = self._client.forward_backward(data, "cross_entropy")
        step = self._client.optim_step(
            tinker.AdamParams(learning_rate=rate, grad_clip_norm=algorithm.max_grad_norm, **ADAM)
        )
        self.service.wait(backward)
        norm = (self.service.wait(step).metrics or {}).get("unclipped_grad_l2:mean")
        state.probe = self._probe()
        if norm is None or math.isfinite(norm):
            state.updates, state.has_momentum = state.updates + 1, state.has_momentum or has_gradient
            # The weights are out of sight. A probe may differ by noise alone, and an update may be too small to count.
            if rate and state.has_momentum and state.probe != before:
                state.hash = xxhash.xxh3_128_hexdigest(f"{state.hash}{state.probe}".encode())
        return norm

    def _probe(self) -> list[float]:
        (probe,) = self.score([Sample(PROBE, list(range(1, len(PROBE))), [], [], [])])
        if not np.isfinite(probe).all():
            raise RunError("the model on Tinker no longer gives finite numbers: resume, or lower algorithm.lr")
        return probe

    @doing("publish the weights")
    def publish(self, version: int, receivers: Sequence[Receiver] = ()) -> Weights:
        self.state.probe = self.state.probe or self._probe()
        # A snapshot with no name is not kept by the service.
        client = self.service.wait(self._client.save_weights_and_get_sampling_client())
        return Snapshot(version, self.state.hash, self.state.probe, client=client)

    @doing("save a checkpoint")
    def save(self, folder: Path) -> None:
        state, keep = self.state, self.recipe.checkpoint.keep
        path = self.service.wait(self._client.save_state(f"atoll-{state.updates}-{uuid.uuid4().hex[:8]}")).path
        # One more than `keep` stays, since the checkpoint being written is not yet whole.
        old, state.paths = state.paths[:-keep], [*state.paths[-keep:], path]
        for each in old:
            with suppress(tinker.TinkerError):  # gone already, after a rollback; and tidying is not worth a run
                self.service.wait(self.service.rest.delete_checkpoint_from_tinker_path(each))
        folder.mkdir(exist_ok=True)
        (folder / STATE).write_text(json.dumps(asdict(state)))

    def load(self, folder: Path, weights_only: bool = False) -> None:
        """The probe is the saved one, so the next publication also proves that the right state came back."""
        if not (folder / STATE).is_file():
            raise UserError(f"{folder.parent} was not trained on Tinker, so it cannot be loaded with [tinker]")
        self.state, client = State(**json.loads((folder / STATE).read_bytes())), self.service.client
        start = client.create_training_client_from_state_with_optimizer
        with doing(f"load {self.state.paths[-1]}"):
            self._client = self.service.wait(
                (client.create_training_client_from_state if weights_only else start)(self.state.paths[-1])
            )

    @doing("export the adapter")
    def export(self, folder: Path, merged: bool = False) -> None:
        saved = self._client.save_weights_external(f"atoll-{uuid.uuid4().hex[:8]}", ttl_seconds=24 * 3600)
        self.service.download(self.service.wait(saved).path, ADAPTER, folder)
        config = json.loads((folder / ADAPTER[0]).read_bytes()) | {"base_model_name_or_path": self.recipe.model.name}
        (folder / ADAPTER[0]).write_text(json.dumps(config, indent=2))
        for file in (file for pattern in SIDE_FILES for file in self.side_files.glob(pattern)):
            if file.name not in ("config.json", *ADAPTER) and not file.name.endswith(".index.json"):
                shutil.copyfile(file, folder / file.name)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def read(self, names: Sequence[str]) -> Part:
        raise RunError("weights on Tinker cannot be read")

    def write(self, part: Part) -> None:
        raise RunError("weights on Tinker cannot be written")

    def offload(self) -> None:
        """It holds no GPU of ours."""

    def wake(self) -> None:
        pass


def _datum(sample: Sample, weights: np.ndarray | float) -> Any:
    """The output at each position is for the token after it."""
    spread = np.zeros(len(sample.ids) - 1, np.float32)
    spread[np.subtract(sample.positions, 1)] = weights
    inputs = {"target_tokens": np.array(sample.ids[1:], np.int64), "weights": spread}
    return tinker.Datum(tinker.ModelInput.from_ints(sample.ids[:-1]), inputs)
