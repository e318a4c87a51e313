"""Train the policy on Tinker. The loss is computed on this machine, so any loss works."""

import json
import math
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tinker
import torch
import xxhash

from atoll.config.recipe import Recipe
from atoll.core.errors import RunError, UserError
from atoll.core.records import Sample, TopTokens
from atoll.learn.losses import total
from atoll.learn.protocol import Update
from atoll.model.settings import SIDE_FILES
from atoll.model.weight_probe import probe_sample
from atoll.model.weights import Part, Receiver, Weights
from atoll.placement.tinker.server import Snapshot
from atoll.placement.tinker.service import Service, doing

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER = (ADAPTER_CONFIG, "adapter_model.safetensors")
STATE = "tinker.json"


@dataclass
class State:
    """A local checkpoint holds only this. The weights and the optimizer's state stay on the service."""

    hash: str  # stands in for a hash of the weights, which cannot be read
    probe: list[float] = field(default_factory=list)  # the log-probabilities of the probe sequence
    updates: int = 0
    has_momentum: bool = False
    paths: list[str] = field(default_factory=list)  # of the run's states on the service; the last is this one


class HostedActor:
    shares_prefixes = False

    def __init__(self, service: Service, recipe: Recipe, side_files: Path) -> None:
        self.service = service
        self.recipe = recipe
        self.side_files = side_files  # the folder with the tokenizer and the other files that an export needs
        self.loss = recipe.algorithm.build_loss()
        self.state = State(xxhash.xxh3_128_hexdigest(recipe.model.name.encode()))

    def _new_adapter(self) -> Any:
        assert self.recipe.lora
        name = self.recipe.model.name
        rank = self.recipe.lora.rank
        seed = self.recipe.seed % 2**31
        return self.service.wait(self.service.client.create_lora_training_client(name, rank, seed, train_unembed=False))

    @cached_property
    def _client(self) -> Any:
        return self._new_adapter()

    @cached_property
    def _base(self) -> Any:
        """This is the base model, since an untrained adapter is zero. Unlike a sampler, it rounds like the learner."""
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

    def score_top(self, samples: Sequence[Sample], k: int, vocabulary: int) -> list[TopTokens]:
        raise RunError("Tinker's learner scores only the tokens of a sequence")

    def tokens_per_pass(self) -> int:
        return 1

    def accumulate(self, samples: Sequence[Sample]) -> None:
        """Do nothing, since the service cannot discard or rescale a gradient."""

    def step(self, samples: Sequence[Sample]) -> Update:
        """Take one optimizer step on our loss.

        The service's cross-entropy is `−Σ w · lp`, so with `w = −∂loss/∂lp` its gradient is that of our loss.
        """
        tokens = sum(len(sample.positions) for sample in samples)
        flat_tokens = sum(len(sample.ids) for sample in samples)
        may_skip = self.recipe.algorithm.skips_zero_advantage_rows
        active = {index: sample for index, sample in enumerate(samples) if any(sample.targets) or not may_skip}
        if not active:
            return Update(0.0, 0.0, "no gradient", tokens, flat_tokens, 0, dict(enumerate(self.score(samples[:1]))))

        rows = list(active.values())
        computed_tokens = sum(len(row.ids) - 1 for row in rows)
        scores = self.score(rows)
        logprobs = torch.tensor([value for row in scores for value in row], requires_grad=True)
        loss = total(self.loss, logprobs, rows) / tokens
        (gradient,) = torch.autograd.grad(loss, logprobs)
        row_gradients = gradient.split([len(row) for row in scores])
        data = [_datum(row, -part.numpy()) for row, part in zip(rows, row_gradients, strict=True)]

        norm = self._update(data, bool(gradient.any())) if gradient.isfinite().all() else math.nan
        if norm is not None and not math.isfinite(norm):
            return Update(None, None, "not finite", tokens, flat_tokens, computed_tokens, {})
        value = loss.item() if loss.isfinite() else None
        return Update(value, norm, None, tokens, flat_tokens, computed_tokens, dict(zip(active, scores, strict=True)))

    @doing("train")
    def _update(self, data: list[Any], has_gradient: bool) -> float | None:
        """Update the weights, and return the gradient's norm if the service reports it."""
        algorithm = self.recipe.algorithm
        state = self.state
        probe_before = state.probe or self._probe()
        rate = algorithm.lr * algorithm.schedule(state.updates)
        adam = algorithm.adam  # every value is sent, since the service's own defaults differ
        parameters = tinker.AdamParams(
            learning_rate=rate,
            beta1=adam.betas[0],
            beta2=adam.betas[1],
            eps=adam.eps,
            weight_decay=adam.weight_decay,
            grad_clip_norm=algorithm.max_grad_norm,
        )
        # Both requests are sent before either is waited for, so that they share one of the service's clock cycles.
        backward = self._client.forward_backward(data, "cross_entropy")
        step = self._client.optim_step(parameters)
        self.service.wait(backward)
        norm = (self.service.wait(step).metrics or {}).get("unclipped_grad_l2:mean")
        state.probe = self._probe()
        if norm is None or math.isfinite(norm):
            state.updates += 1
            state.has_momentum = state.has_momentum or has_gradient
            # The hash must change only if the weights did, but they cannot be read. So both signs are needed: a probe
            # may differ by noise alone, and an update may be too small to change anything.
            if rate and state.has_momentum and state.probe != probe_before:
                state.hash = xxhash.xxh3_128_hexdigest(f"{state.hash}{state.probe}".encode())
        return norm

    def _probe(self) -> list[float]:
        (probe,) = self.score([probe_sample()])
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
        state = self.state
        keep = self.recipe.checkpoint.keep
        path = self.service.wait(self._client.save_state(f"atoll-{state.updates}-{uuid.uuid4().hex[:8]}")).path
        # One more than `keep` stays, since the checkpoint being written is not yet whole.
        outdated = state.paths[:-keep]
        state.paths = [*state.paths[-keep:], path]
        for old_path in outdated:
            with suppress(tinker.TinkerError):  # it may be gone after a rollback, and tidying must not end a run
                self.service.wait(self.service.rest.delete_checkpoint_from_tinker_path(old_path))
        folder.mkdir(exist_ok=True)
        (folder / STATE).write_text(json.dumps(asdict(state)))

    def load(self, folder: Path, weights_only: bool = False) -> None:
        """Load a saved state. Its probe comes with it, so the next publication proves that the right one came back."""
        if not (folder / STATE).is_file():
            raise UserError(f"{folder.parent} was not trained on Tinker, so it cannot be loaded with [tinker]")
        self.state = State(**json.loads((folder / STATE).read_bytes()))
        path = self.state.paths[-1]
        with doing(f"load {path}"):
            if weights_only:
                call = self.service.client.create_training_client_from_state(path)
            else:
                call = self.service.client.create_training_client_from_state_with_optimizer(path)
            self._client = self.service.wait(call)

    @doing("export the adapter")
    def export(self, folder: Path, merged: bool = False) -> None:
        saved = self._client.save_weights_external(f"atoll-{uuid.uuid4().hex[:8]}", ttl_seconds=24 * 3600)
        self.service.download(self.service.wait(saved).path, ADAPTER, folder)
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        config["base_model_name_or_path"] = self.recipe.model.name
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
        for pattern in SIDE_FILES:
            for file in self.side_files.glob(pattern):
                if file.name not in ("config.json", *ADAPTER) and not file.name.endswith(".index.json"):
                    shutil.copyfile(file, folder / file.name)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def read(self, names: Sequence[str]) -> Part:
        raise RunError("weights on Tinker cannot be read")

    def write(self, part: Part) -> None:
        raise RunError("weights on Tinker cannot be written")

    def offload(self) -> None:
        """Do nothing, since it holds no GPU of ours."""

    def wake(self) -> None:
        pass


def _datum(sample: Sample, weights: np.ndarray | float) -> Any:
    """Return a sample in the service's form, where the target and weight at a position are for the next token."""
    token_weights = np.zeros(len(sample.ids) - 1, np.float32)
    token_weights[np.subtract(sample.positions, 1)] = weights
    inputs = {"target_tokens": np.array(sample.ids[1:], np.int64), "weights": token_weights}
    return tinker.Datum(tinker.ModelInput.from_ints(sample.ids[:-1]), inputs)
