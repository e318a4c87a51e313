"""Estimate a run's memory from the model's configuration alone."""

from dataclasses import dataclass
from typing import Any

from atoll.config.plan import Plan
from atoll.config.recipe import Recipe
from atoll.learn.actor import KEPT_CHUNKS, LOGIT_CHUNK
from atoll.learn.pack import SLACK
from atoll.model.hardware import Hardware
from atoll.model.packed import MAX_BYTES
from atoll.model.size import count
from atoll.sample.tree import CPU_CACHE_BYTES

PROCESS_BYTES = 0.6e9  # Python, PyTorch, transformers and a tokenizer, as measured on Linux
FRAGMENTATION = 1.4  # passes of different sizes leave gaps in the heap, as measured with glibc


@dataclass(frozen=True)
class Memory:
    """A run's estimated needs. Every field except `parameters` is in bytes."""

    parameters: int
    state: float  # weights, gradients and optimizer, on each rank's device
    activations: float  # on each rank's device
    host: float  # what is offloaded to the hosts' memory, summed over all ranks
    sampler: float  # on each of a replica's devices: weights, and the cache of one full context
    peak: float | None  # of the whole process, if the learner and the sampler are both in it and on the CPU
    checkpoint: float  # one checkpoint on disk
    export: float  # the trained model on disk


@dataclass(frozen=True)
class _ActivationsPerToken:
    """The bytes that the learner keeps for the backward pass."""

    stored: int  # without gradient checkpointing
    checkpointed: int  # with it


def estimate(plan: Plan, hardware: Hardware, trains: bool, native: bool) -> Memory:
    """`native` says whether the model runs on the CPU kernels, which keep less for the backward pass."""
    from transformers import AutoConfig

    recipe = plan.recipe
    config = AutoConfig.from_pretrained(plan.model).get_text_config()
    itemsize = hardware.dtype.itemsize
    ranks = recipe.cluster.learner_ranks if recipe.cluster else 1
    parameters, trainable = count(plan.model, recipe.lora, recipe.vision)

    # `copies` of the model are in memory, and `trained` parameters have an optimizer.
    copies = 1.0
    trained = 0.0
    if trains:
        critic = _critic_size(recipe, config.num_hidden_layers)
        has_reference = recipe.algorithm.needs_reference and not recipe.lora
        copies += critic + (1 if has_reference else 0)
        trained = trainable * (1 + critic)
    # Master weights, gradients and Adam's two moments are all fp32.
    optimizer = 16 * trained
    weights = itemsize * parameters * copies
    if ranks > 1 or itemsize == 4:
        weights -= itemsize * trained  # sharded or in fp32, the master weights are the only copy
    if plan.teacher:
        weights += itemsize * count(plan.teacher.folder, None)[0]
    offloads = hardware.device != "cpu" and (recipe.learner.offload_optimizer or recipe.sampler.shares_gpu)
    offloaded = optimizer if offloads else 0

    per_token = _activations_per_token(config, itemsize, native)
    peak = None
    if hardware.device == "cpu" and not recipe.cluster and recipe.sampler.kind == "embedded":
        peak = PROCESS_BYTES + weights + optimizer + _cpu_sampler_bytes(recipe, itemsize * parameters, trains, native)
        if trains:
            peak += FRAGMENTATION * _cpu_pass_bytes(recipe, config, per_token, itemsize, native)

    exported = trainable + parameters if recipe.lora and recipe.lora.merge else trainable
    return Memory(
        parameters=parameters,
        state=(weights + optimizer - offloaded) / ranks,
        activations=_activation_bytes(plan, hardware, per_token) if trains else 0,
        host=offloaded,
        sampler=itemsize * (parameters + _cache_values_per_token(config) * plan.context) / recipe.sampler.gpus,
        peak=peak,
        checkpoint=12 * trained,  # master weights and two moments
        export=4 * exported if trains else 0,
    )


def _critic_size(recipe: Recipe, layers: int) -> float:
    """Return the critic's size as a share of the actor's."""
    if not recipe.critic_method:
        return 0
    return (recipe.critic_method.critic.layers or layers) / layers


def _activations_per_token(config: Any, itemsize: int, native: bool) -> _ActivationsPerToken:
    layers, hidden = config.num_hidden_layers, config.hidden_size
    active_experts = getattr(config, "num_experts_per_tok", 0) * getattr(config, "moe_intermediate_size", 0)
    intermediate = active_experts or getattr(config, "intermediate_size", None) or 4 * hidden
    values_per_layer = 7 * hidden + 3 * intermediate if native else 16 * hidden + 4 * intermediate
    return _ActivationsPerToken(
        stored=itemsize * layers * values_per_layer,
        checkpointed=itemsize * (layers * hidden + 2 * values_per_layer),
    )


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


def _cache_values_per_token(config: Any) -> int:
    """Return how many numbers a token takes in the sampler's KV cache."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * head_size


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
    embedding_gradients = 0 if recipe.lora else 2 * itemsize * config.vocab_size * config.hidden_size
    return activations + logits + embedding_gradients
