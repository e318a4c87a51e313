"""Estimate a run's memory from the model's configuration alone."""

from dataclasses import dataclass

from atoll.config.plan import Plan
from atoll.learn.actor import KEPT_CHUNKS, LOGIT_CHUNK
from atoll.learn.pack import SLACK
from atoll.model.hardware import Hardware
from atoll.model.packed import MAX_BYTES
from atoll.model.size import count
from atoll.sample.tree import CPU_CACHE_BYTES

PROCESS = 0.6e9  # Python, PyTorch, transformers and a tokenizer, as measured on Linux
FRAGMENTATION = 1.4  # passes of different sizes leave gaps in the heap, as measured with glibc


@dataclass(frozen=True)
class Memory:
    """In bytes, but for `parameters`."""

    parameters: int
    state: float  # weights, gradients and optimizer, on each rank's device
    activations: float  # on each rank's device
    host: float  # offloaded, over all ranks
    sampler: float  # on each of a replica's devices: weights, and the cache of one full context
    peak: float | None  # of the whole process, if the learner and the sampler are both in it and on the CPU
    checkpoint: float
    export: float


def estimate(plan: Plan, hardware: Hardware, trains: bool, native: bool) -> Memory:
    """`native` says whether the model has the CPU kernels, which keep less for the backward pass."""
    from transformers import AutoConfig

    recipe, folder, context = plan.recipe, plan.model, plan.context
    config = AutoConfig.from_pretrained(folder).get_text_config()
    layers, hidden, width = config.num_hidden_layers, config.hidden_size, hardware.dtype.itemsize
    learner, ranks = recipe.learner, recipe.cluster.learner_ranks if recipe.cluster else 1
    total, trained = count(folder, recipe.lora, recipe.vision)

    critic = (recipe.with_critic.critic.layers or layers) / layers if recipe.with_critic else 0
    models = (1 + critic) * trains
    copies = 1 + trains * (critic + (recipe.algorithm.needs_reference and not recipe.lora))
    # Masters, gradients and Adam's two moments are fp32. Masters are the weights too, if sharded or computed in fp32.
    optimizer = 16 * trained * models
    weights = width * (total * copies - trained * models * (ranks > 1 or width == 4))
    weights += width * count(plan.teacher.folder, None)[0] if plan.teacher else 0
    host = optimizer * (hardware.device != "cpu" and (learner.offload_optimizer or recipe.sampler.shares_gpu))

    experts = getattr(config, "num_experts_per_tok", 0) * getattr(config, "moe_intermediate_size", 0)
    inner = experts or getattr(config, "intermediate_size", None) or 4 * hidden
    layer = width * (7 * hidden + 3 * inner if native else 16 * hidden + 4 * inner)
    budget = learner.budget(hardware.device)
    whole, recomputed = layers * layer, layers * hidden * width + 2 * layer  # for each token
    cases = {None: max(budget * (1 + SLACK) * whole, context * recomputed), True: max(budget, context) * recomputed}
    activations = cases.get(learner.gradient_checkpointing, max(budget, context) * whole) / learner.context_parallel

    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    cache = 2 * layers * heads * (getattr(config, "head_dim", None) or hidden // config.num_attention_heads) * context
    peak = None
    if hardware.device == "cpu" and not recipe.cluster and recipe.sampler.kind == "embedded":
        sampling = recipe.sampling.cache_mb * 2**20 if recipe.sampling.cache_mb else CPU_CACHE_BYTES
        sampling += width * total * bool(recipe.max_lag and trains)  # with a lag, it has its own weights
        sampling += 0 if native else min(width * total, MAX_BYTES)  # the weights again, in oneDNN's layout
        sampling *= not recipe.algorithm.offline
        one_pass = budget * (recomputed if learner.gradient_checkpointing else whole)
        one_pass += width * min(budget * config.vocab_size, LOGIT_CHUNK * (1 + KEPT_CHUNKS * native))
        one_pass += 0 if recipe.lora else 2 * width * config.vocab_size * hidden  # both embeddings' gradients
        peak = PROCESS + weights + optimizer + sampling + FRAGMENTATION * one_pass * trains
    return Memory(
        parameters=total,
        state=(weights + optimizer - host) / ranks,
        activations=activations * trains,
        host=host,
        sampler=width * (total + cache) / recipe.sampler.gpus,
        peak=peak,
        checkpoint=12 * trained * models,
        export=4 * trains * (trained + (total if recipe.lora and recipe.lora.merge else 0)),
    )
