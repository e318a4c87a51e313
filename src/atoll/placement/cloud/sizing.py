"""Estimate the disk and the memory that each machine of a cloud job needs, from the recipe and its model's size."""

import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from atoll.config.cloud import CloudSettings
from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.core.settings import is_url
from atoll.model.settings import LoraSettings, fetch
from atoll.store.objects import Store

GB = 1e9
# These two are SkyPilot's defaults, and a job never asks for less. The memory is its default on Kubernetes.
DEFAULT_DISK = 256 * GB
DEFAULT_MEMORY_PER_GPU = 16 * GB
# These are allowances, and not measurements.
SYSTEM_DISK = 100 * GB  # the machine's image, the Python environments and their caches
IMAGES_DISK = 200 * GB  # the images of tasks that run in containers
PROCESS_MEMORY = 8 * GB  # a learner's rank or a sampler's rank, which loads its weights a part at a time
CONTAINER_MEMORY = 2 * GB  # what most Terminal-Bench tasks ask for
HEADROOM = 1.25
# A checkpoint has fp32 master weights and Adam's two moments. In memory, there is also an fp32 gradient.
CHECKPOINT_BYTES = 12
OPTIMIZER_BYTES = 16
CONFIG_FILES = ("config.json", "processor_config.json", "preprocessor_config.json")


class _Parameters(NamedTuple):
    policy: int
    published: int  # those of the policy that train, and so go to the samplers
    trained: int  # with a critic's
    others: int  # of a critic, a reference model and a teacher


def machine_size(recipe: Recipe, cloud: CloudSettings) -> dict[str, Any]:
    """Return SkyPilot's `disk_size` and `memory`, apart from those that the user has decided."""
    given = cloud.resources or {}
    wants_disk = "disk_size" not in given
    wants_memory = "memory" not in given and "instance_type" not in given
    if not (wants_disk or wants_memory):
        return {}
    try:
        parameters = _count(recipe)
    except UserError as error:
        advice = "To launch without its size, set disk_size and memory in cloud.resources"
        raise UserError(f"{error}. {advice}") from error

    size: dict[str, Any] = {}
    disk = _disk(recipe, cloud, parameters)
    if wants_disk and disk > DEFAULT_DISK:
        size["disk_size"] = math.ceil(disk / GB)
    if wants_memory:
        memory = max(_memory(recipe, cloud, parameters), DEFAULT_MEMORY_PER_GPU * cloud.gpus_per_node)
        size["memory"] = f"{math.ceil(memory / GB)}+"
    return size


def _disk(recipe: Recipe, cloud: CloudSettings, parameters: _Parameters) -> float:
    """Return the bytes on the first node's disk, which holds the run folder as well as what every node holds."""
    downloads = 4 * (parameters.policy + parameters.others)  # a model's files may be in fp32
    # A new checkpoint is written before the oldest is deleted.
    checkpoints = CHECKPOINT_BYTES * parameters.trained * (recipe.checkpoint.keep + 1)
    exports = 4 * parameters.published
    if recipe.lora and recipe.lora.merge:
        exports += 4 * parameters.policy
    updates = 0
    for sampler in recipe.samplers.values():
        if sampler.gpus_needed and sampler.transfer == "disk":
            # Each server has a folder of its own, in which the next version is written beside the one in use.
            replicas_here = min(sampler.replicas, max(1, cloud.gpus_per_node // sampler.gpus))
            updates += 2 * _weight_bytes(recipe, cloud) * parameters.published * replicas_here
    images = IMAGES_DISK if _runs_containers(recipe) else 0
    return SYSTEM_DISK + images + downloads + checkpoints + exports + updates


def _memory(recipe: Recipe, cloud: CloudSettings, parameters: _Parameters) -> float:
    """Return the bytes in each node's main memory."""
    samplers = recipe.samplers.values()
    weight_bytes = _weight_bytes(recipe, cloud)
    takes_turns = any(sampler.shares_gpu for sampler in samplers)
    learner = PROCESS_MEMORY * recipe.learner_ranks
    if not cloud.gpus or takes_turns:
        learner += OPTIMIZER_BYTES * parameters.trained + weight_bytes * (parameters.policy + parameters.others)
    elif recipe.learner.offload_optimizer:
        learner += OPTIMIZER_BYTES * parameters.trained
    else:
        learner += CHECKPOINT_BYTES * parameters.trained  # a checkpoint passes through it on its way to the disk
    # The learner's ranks may fill one node before they use the next.
    learner_nodes = math.ceil(recipe.learner_ranks / cloud.gpus_per_node) if cloud.gpus else 1

    shared = 0.0  # what is spread over all nodes
    for sampler in samplers:
        shared += PROCESS_MEMORY * sampler.gpus_needed
        has_cpu_copy = not cloud.gpus and bool(recipe.cluster or recipe.max_lag)
        if sampler.shares_gpu or has_cpu_copy:  # a server that sleeps keeps its weights in main memory
            shared += weight_bytes * parameters.policy * sampler.replicas
    if _runs_containers(recipe):
        shared += CONTAINER_MEMORY * recipe.concurrency
    return HEADROOM * (learner / learner_nodes + shared / cloud.nodes)


def _weight_bytes(recipe: Recipe, cloud: CloudSettings) -> int:
    precision = recipe.model.precision
    return 2 if precision == "bf16" or (precision == "auto" and cloud.gpus) else 4


def _runs_containers(recipe: Recipe) -> bool:
    return any(env.kind == "harbor" and not getattr(env, "provider", None) for env in recipe.envs)


def _count(recipe: Recipe) -> _Parameters:
    if recipe.tinker:  # the service holds the model
        return _Parameters(0, 0, 0, 0)
    policy, published = _count_model(recipe, recipe.model.name, recipe.lora)
    trained, others = published, 0
    if recipe.critic_method:
        trained += published
        others += policy
    if recipe.algorithm.needs_reference and not recipe.lora:
        others += policy
    if recipe.distillation:
        others += _count_model(recipe, recipe.distillation.teacher, None)[0]
    return _Parameters(policy, published, trained, others)


def _count_model(recipe: Recipe, name: str, lora: LoraSettings | None) -> tuple[int, int]:
    """Return the numbers of all parameters and of those that train, without downloading any weights."""
    from atoll.model.size import count

    if not is_url(name):
        return count(fetch(name, weights=False), lora, recipe.vision)
    store = Store(name)
    with tempfile.TemporaryDirectory() as folder:
        for file in CONFIG_FILES:
            content = store.read(file)
            if content:
                Path(folder, file).write_bytes(content)
        if not Path(folder, "config.json").exists():
            raise UserError(f"model {name}: there is no config.json, so it is not a transformers model")
        return count(Path(folder), lora, recipe.vision)
