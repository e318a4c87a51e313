"""Rules between a recipe's tables about where its parts run. Each raises `ValueError`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from atoll.run.recipe import Recipe


def check_placement(recipe: "Recipe") -> None:
    cluster, learner, sampler = recipe.cluster, recipe.learner, recipe.sampler
    ranks, together = cluster.learner_ranks if cluster else 1, learner.tensor_parallel * learner.context_parallel
    embedded = [name for name, each in recipe.samplers.items() if each.kind == "embedded"]
    broken = {
        f"cluster.learner_ranks = {ranks} is no multiple of tensor_parallel × context_parallel = {together}": (
            ranks % together
        ),
        f"publish_every = {recipe.publish_every} needs max_lag = {recipe.publish_every - 1} or more": (
            recipe.publish_every > recipe.max_lag + 1
        ),
        "secrets has no effect without [cluster] or [cloud]": recipe.secrets and not (cluster or recipe.cloud),
        "repeatable needs the embedded sampler, in one process": (
            recipe.repeatable and (cluster or recipe.eval.sampler or not embedded)
        ),
        "several replicas of the embedded sampler need [cluster]": (
            not cluster and any(recipe.samplers[name].replicas > 1 for name in embedded)
        ),
        "sampling.cache_mb has no effect without an embedded sampler": recipe.sampling.cache_mb and not embedded,
        "sampler.shares_gpu needs max_lag = 0, since the two take turns": sampler.shares_gpu and recipe.max_lag,
        "only the training sampler can have shares_gpu": recipe.eval.sampler and recipe.eval.sampler.shares_gpu,
        f"with shares_gpu, sampler.replicas × gpus must be at most the learner's {ranks} ranks": (
            sampler.shares_gpu and sampler.replicas * sampler.gpus > ranks
        ),
        'transfer = "collective" has no effect with [lora]: an adapter goes through files': (
            recipe.lora and any(each.transfer == "collective" for each in recipe.samplers.values())
        ),
        "gateway.port cannot be set with several rollout workers, which may share a node": (
            cluster and cluster.rollout_workers > 1 and recipe.gateway.port
        ),
        'a cluster has CPUs or CUDA, so model.device cannot be "mps"': cluster and recipe.model.device == "mps",
    }
    for message, is_broken in broken.items():
        if is_broken:
            raise ValueError(message)
