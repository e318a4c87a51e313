"""Estimate a run's memory from the model's configuration alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from atoll.cli.doctor.shards import OPTIMIZER_BYTES, shares_by_stage
from atoll.config.plan import Plan
from atoll.config.recipe import Recipe
from atoll.learn.logits import BYTES_PER_LOGIT, KEPT_CHUNKS, LOGIT_CHUNK, gpu_chunk_rows
from atoll.learn.pack import SLACK
from atoll.learn.stages import layers_by_stage
from atoll.model.hardware import Hardware
from atoll.model.packed import MAX_BYTES
from atoll.model.size import Weight, list_weights
from atoll.sample.tree import CPU_CACHE_BYTES

PROCESS_BYTES = 0.6e9  # Python, PyTorch, transformers and a tokenizer, as measured on Linux
FRAGMENTATION = 1.4  # passes of different sizes leave gaps in the heap, as measured with glibc
# For each token and each feature of a head's key and value, transformers' own delta rule keeps this much, as measured.
DELTA_RULE_BYTES = 42
ASSUMED_GPU_BYTES = 80 * 2**30  # on a machine that has no GPU to ask


@dataclass(frozen=True)
class Memory:
    """A run's estimated needs. Every field except `parameters` is in bytes."""

    parameters: int
    state: float  # weights, gradients and optimizer on the fullest rank's device, with the layers that it gathers
    activations: float  # on the fullest rank's device, with a GPU's chunk of logits
    host: float  # what is offloaded to the hosts' memory, summed over all ranks
    sampler: float  # on each of a replica's devices: weights, and the cache of one full context
    peak: float | None  # of the whole process, if the learner and the sampler are both in it and on the CPU
    checkpoint: float  # one checkpoint on disk
    export: float  # the trained model on disk


@dataclass(frozen=True)
class _ActivationsPerToken:
    """The bytes that one pipeline stage keeps for the backward pass."""

    stored: int  # without gradient checkpointing
    checkpointed: int  # with it


def estimate(plan: Plan, hardware: Hardware, trains: bool, native: bool) -> Memory:
    """`native` says whether the model runs on the CPU kernels, which keep less for the backward pass."""
    from transformers import AutoConfig

    recipe = plan.recipe
    config = AutoConfig.from_pretrained(plan.model).get_text_config()
    itemsize = hardware.dtype.itemsize
    ranks = recipe.cluster.learner_ranks if recipe.cluster else 1
    actor = list_weights(plan.model, recipe.lora, recipe.vision, recipe.model.frozen_share)
    unfrozen = list_weights(plan.model, recipe.lora, recipe.vision) if recipe.critic_method else []  # as in a critic
    teacher = list_weights(plan.teacher.folder, None) if plan.teacher else []
    parameters = _values(actor)
    trainable = _values([weight for weight in actor if weight.trains])

    # `copies` of the model are in memory, and `trained` parameters have an optimizer.
    copies = 1.0
    trained = 0.0
    has_reference = trains and recipe.algorithm.needs_reference and not recipe.lora
    if trains:
        critic = _critic_size(recipe, config.num_hidden_layers)
        copies += critic + (1 if has_reference else 0)
        trained = trainable + critic * _values([weight for weight in unfrozen if weight.trains])
    optimizer = OPTIMIZER_BYTES * trained
    weights = itemsize * (parameters * copies + _values(teacher))
    if ranks > 1 or itemsize == 4:
        weights -= itemsize * trained  # sharded or in fp32, the master weights are the only copy
    offloads = hardware.device != "cpu" and (recipe.learner.offload_optimizer or recipe.sampler.shares_gpu)
    offloaded = optimizer if offloads else 0
    state = weights + optimizer - offloaded
    if ranks > 1:
        models = [actor if trains else _frozen(actor), _frozen(actor if has_reference else []), _frozen(teacher)]
        models.append(_critic_weights(recipe, unfrozen) if trains else [])
        state = _fullest_rank(recipe, models, itemsize, offloads)
        offloaded = weights + optimizer if offloads else 0  # frozen shards are offloaded too

    # Frozen layers keep no activations, but are counted: without them, a measured peak was a third above the estimate.
    by_stage = _activations_per_token(config, itemsize, native, recipe.learner.pipeline_parallel or 1)
    peak = None
    if hardware.device == "cpu" and not recipe.cluster and not recipe.sampler.is_server:
        peak = PROCESS_BYTES + weights + optimizer + _cpu_sampler_bytes(recipe, itemsize * parameters, trains, native)
        if trains:
            peak += FRAGMENTATION * _cpu_pass_bytes(recipe, config, by_stage[0], itemsize, native)

    activations = [_activation_bytes(plan, hardware, per_token) for per_token in by_stage]
    if hardware.device == "cuda":
        activations[-1] += _gpu_logit_bytes(plan, config.vocab_size)

    exported = trainable if recipe.lora else parameters
    if recipe.lora and recipe.lora.merge:
        exported += parameters
    return Memory(
        parameters=parameters,
        state=state,
        activations=max(activations) if trains else 0,
        host=offloaded,
        sampler=(itemsize * parameters + _cache_bytes(config, itemsize, plan.context)) / recipe.sampler.gpus,
        peak=peak,
        checkpoint=12 * trained,  # master weights and two moments
        export=4 * exported if trains else 0,
    )


def _values(weights: list[Weight]) -> int:
    return sum(weight.shape.numel() for weight in weights)


def _frozen(weights: list[Weight]) -> list[Weight]:
    return [weight._replace(trains=False) for weight in weights]


def _critic_weights(recipe: Recipe, actor: list[Weight]) -> list[Weight]:
    if not recipe.critic_method:
        return []
    layers = recipe.critic_method.critic.layers or math.inf
    kept = [weight for weight in actor if (weight.layer or 0) < layers and (weight.is_embedding or not weight.is_head)]
    return [weight._replace(is_head=False) for weight in kept]


def _fullest_rank(recipe: Recipe, models: list[list[Weight]], itemsize: int, offloads: bool) -> float:
    """Return the most that any rank's device holds: the shards of all models, and what is gathered of one."""
    by_model = [shares_by_stage(model, recipe.learner, recipe.learner_ranks, itemsize) for model in models if model]
    totals = []
    for shares in zip(*by_model, strict=True):
        shards = 0 if offloads else sum(share.shards for share in shares)
        totals.append(shards + max(share.gathered for share in shares))
    return max(totals)


def _critic_size(recipe: Recipe, layers: int) -> float:
    """Return the critic's size as a share of the actor's."""
    if not recipe.critic_method:
        return 0
    return (recipe.critic_method.critic.layers or layers) / layers


def _activations_per_token(config: Any, itemsize: int, native: bool, stages: int) -> list[_ActivationsPerToken]:
    by_layer = [layer_activations(config, layer, itemsize, native) for layer in range(config.num_hidden_layers)]
    by_stage = []
    for stage, layers in enumerate(layers_by_stage(len(by_layer), stages)):
        own = [by_layer[layer] for layer in layers]
        packs = stages - stage  # a stage starts this many before the first one's gradient comes back
        checkpointed = packs * len(own) * itemsize * config.hidden_size + 2 * max(own)
        by_stage.append(_ActivationsPerToken(packs * sum(own), checkpointed))
    return by_stage


def layer_activations(config: Any, layer: int, itemsize: int, native: bool) -> int:
    """Return the bytes that one layer keeps of each token for the backward pass."""
    hidden = config.hidden_size
    intermediate = getattr(config, "intermediate_size", None) or 4 * hidden
    active_experts = _active_experts(config, layer)
    if active_experts:
        expert = getattr(config, "moe_intermediate_size", None) or intermediate
        shared = getattr(config, "shared_expert_intermediate_size", None)
        intermediate = active_experts * expert + (shared or (getattr(config, "n_shared_experts", None) or 0) * expert)
    values = 7 * hidden + 3 * intermediate if native else 16 * hidden + 4 * intermediate
    values += 3 * hidden * active_experts  # each of them has its own copy of the token, and its own output
    if layer not in _linear_layers(config):
        return itemsize * values
    features = config.linear_num_value_heads * (config.linear_key_head_dim + config.linear_value_head_dim)
    return itemsize * values + DELTA_RULE_BYTES * features


def _active_experts(config: Any, layer: int) -> int:
    """Return the number of routed experts that a token goes through in this layer."""
    is_dense = layer < (getattr(config, "first_k_dense_replace", None) or 0)
    if is_dense or layer in (getattr(config, "mlp_only_layers", None) or ()):
        return 0
    return getattr(config, "num_experts_per_tok", None) or 0


def _linear_layers(config: Any) -> list[int]:
    """Return the layers that are Gated DeltaNets, as in Qwen3.5."""
    kinds = getattr(config, "layer_types", None) if hasattr(config, "linear_num_value_heads") else None
    return [layer for layer, kind in enumerate(kinds or ()) if kind == "linear_attention"]


def _activation_bytes(plan: Plan, hardware: Hardware, per_token: _ActivationsPerToken) -> float:
    """Return the activations of the largest pass, on one rank."""
    learner = plan.recipe.learner
    micro_batch = learner.budget(hardware.device)
    if learner.gradient_checkpointing is None:  # it is then used only for a pass that overflows a micro-batch
        total = max(micro_batch * (1 + SLACK) * per_token.stored, plan.context * per_token.checkpointed)
    elif learner.gradient_checkpointing:
        total = max(micro_batch, plan.context) * per_token.checkpointed
    else:
        total = max(micro_batch, plan.context) * per_token.stored
    return total / learner.context_parallel


def _gpu_logit_bytes(plan: Plan, vocabulary: int) -> int:
    """Return what one chunk of logits takes in the backward pass. A small pass may not fill a chunk."""
    total_memory = torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else ASSUMED_GPU_BYTES
    tokens = max(plan.recipe.learner.budget("cuda"), plan.context)
    return BYTES_PER_LOGIT * vocabulary * min(tokens, gpu_chunk_rows(total_memory, vocabulary))


def _cache_bytes(config: Any, itemsize: int, tokens: int) -> int:
    """Return what one sequence takes in the sampler's cache. A linear-attention layer has one fp32 state for it all."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    linear = len(_linear_layers(config))
    total = 2 * (config.num_hidden_layers - linear) * heads * head_size * itemsize * tokens
    if linear:
        total += 4 * linear * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    return total


def _cpu_sampler_bytes(recipe: Recipe, weight_bytes: int, trains: bool, native: bool) -> float:
    """Return what the embedded sampler adds to the learner's process."""
    if recipe.algorithm.offline:
        return 0
    total = recipe.sampling.cache_mb * 2**20 if recipe.sampling.cache_mb else CPU_CACHE_BYTES
    if recipe.max_lag and trains:
        total += weight_bytes  # with a lag, the sampler has its own weights
    if not native:
        total += min(weight_bytes, MAX_BYTES)  # it keeps the weights again, in oneDNN's layout
    return total


def _cpu_pass_bytes(recipe: Recipe, config: Any, per_token: _ActivationsPerToken, itemsize: int, native: bool) -> int:
    """Return the temporary memory of one forward and backward pass over a full micro-batch."""
    tokens = recipe.learner.budget("cpu")
    activations = tokens * (per_token.checkpointed if recipe.learner.gradient_checkpointing else per_token.stored)
    logit_chunks = 1 + KEPT_CHUNKS if native else 1
    logits = itemsize * min(tokens * config.vocab_size, LOGIT_CHUNK * logit_chunks)
    trains_embeddings = not recipe.lora and recipe.model.frozen_share is None
    embedding_gradients = 2 * itemsize * config.vocab_size * config.hidden_size if trains_embeddings else 0
    return activations + logits + embedding_gradients
