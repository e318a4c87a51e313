"""Rules between the tables of a recipe. Each raises `ValueError` for a key that cannot work, or has no effect."""

import re
from typing import Any

from atoll.algorithms.distill import Distill
from atoll.algorithms.rao import Rao
from atoll.config import tinker
from atoll.config.recipe import Recipe
from atoll.envs.base import Surroundings

# Keys, and whole tables, that must keep their defaults with `[tinker]`.
NOT_ON_TINKER = {
    r"model\.frozen_share": "the service adapts every layer",
    r"cluster|islands|repeatable|learner|sampler|eval\.sampler|sampling\.cache_mb|model\.(?!name)\w+": (
        "the service decides where and how the model runs"
    ),
    r"sampling\.routing_replay": "the service does not say which experts it chose",
    r"sampling\.temperature|algorithm\.replay_temperature": "the service's learner has no temperature",
    r"algorithm\.entropy": "the service's learner scores only the tokens of a sequence",
    r"algorithm\.teacher": "distillation needs a teacher on this machine or its cluster",
    r"lora\.merge": "the model's own weights are never downloaded",
    r"lora\.(?!rank)\w+": "the service lets only the adapter's rank be chosen",
}


def check_recipe(recipe: Recipe) -> None:
    if recipe.tinker:
        _check_tinker(recipe)
    _check_environments(recipe)
    _check_learner(recipe)
    _check_samplers(recipe)
    _check_placement(recipe)
    _check_episode_files(recipe)
    _check_mixture(recipe)
    _check_harness(recipe)
    _check_unused_tables(recipe)
    _check_delegation(recipe)
    _check_judges(recipe)
    if recipe.repeatable:
        _check_repeatable(recipe)


def _changed_keys(recipe: Recipe) -> dict[str, Any]:
    """Return the values that are not defaults, by table."""
    changed = recipe.model_dump(exclude_defaults=True)
    if not recipe.sampler.is_server and recipe.sampler.replicas == 1:
        changed.pop("sampler", None)  # a run's stored recipe names the sampler that the default became
    return changed


def _check_tinker(recipe: Recipe) -> None:
    assert recipe.tinker
    if recipe.tinker.url is not None and not re.fullmatch(r"https?://[^\s@]+", recipe.tinker.url):
        raise ValueError(
            f"tinker.url must be an http or https address, with no credentials: the key goes in {tinker.KEY}"
        )
    if not recipe.lora:
        raise ValueError("[tinker] needs [lora]: the service trains adapters")
    if recipe.critic_method:
        raise ValueError(f"algorithm.name = {recipe.algorithm.name!r} cannot be used with [tinker]: it has no critic")
    for table, value in _changed_keys(recipe).items():
        keys = [f"{table}.{name}" for name in value] if value and isinstance(value, dict) else [table]
        for key in keys:
            for pattern, why in NOT_ON_TINKER.items():
                if re.fullmatch(rf"({pattern})(\.\w+)?", key):
                    raise ValueError(f"{key} cannot be used with [tinker]: {why}")


def _check_environments(recipe: Recipe) -> None:
    workers = recipe.cluster.rollout_workers if recipe.cluster else 1
    processes = workers * recipe.island_count
    for env in recipe.envs:
        env.check_recipe(Surroundings(recipe.envs, processes, recipe.repeatable, recipe.agent.max_turns))
    if len(set(recipe.env_names)) < len(recipe.envs):
        raise ValueError(f"two [[envs]] have the same name: {', '.join(recipe.env_names)}")


def _check_learner(recipe: Recipe) -> None:
    learner = recipe.learner
    problem = learner.layout_problem(recipe.learner_ranks)
    if problem:
        raise ValueError(problem)
    if (learner.offload_optimizer or learner.offload_activations) and recipe.model.device == "cpu":
        raise ValueError('learner.offload_optimizer and offload_activations have no effect with model.device = "cpu"')


def _check_samplers(recipe: Recipe) -> None:
    sampler, samplers = recipe.sampler, recipe.samplers.values()
    embedded = [settings for settings in samplers if not settings.is_server]
    if recipe.publish_every > recipe.max_lag + 1:
        raise ValueError(f"publish_every = {recipe.publish_every} needs max_lag = {recipe.publish_every - 1} or more")
    if not recipe.cluster and any(settings.replicas > 1 for settings in embedded):
        raise ValueError("several replicas of the embedded sampler need [cluster]")
    if recipe.sampling.cache_mb and not embedded:
        raise ValueError("sampling.cache_mb has no effect without an embedded sampler")
    if sampler.shares_gpu and recipe.max_lag:
        raise ValueError("sampler.shares_gpu needs max_lag = 0, since the two take turns")
    if recipe.eval.sampler and recipe.eval.sampler.shares_gpu:
        raise ValueError("only the training sampler can have shares_gpu")
    if sampler.shares_gpu and sampler.replicas * sampler.gpus > recipe.learner_ranks:
        raise ValueError(
            f"with shares_gpu, sampler.replicas × gpus must be at most the learner's {recipe.learner_ranks} ranks"
        )
    if recipe.lora and any(settings.transfer == "collective" for settings in samplers):
        raise ValueError('transfer = "collective" has no effect with [lora]: an adapter goes through files')


def _check_placement(recipe: Recipe) -> None:
    cluster, islands = recipe.cluster, recipe.islands
    if recipe.secrets and not (cluster or recipe.cloud):
        raise ValueError("secrets has no effect without [cluster] or [cloud]")
    if cluster and cluster.rollout_workers > 1 and recipe.gateway.port:
        raise ValueError("gateway.port cannot be set with several rollout workers, which may share a node")
    if cluster and recipe.model.device == "mps":
        raise ValueError('a cluster has CPUs or CUDA, so model.device cannot be "mps"')
    starts_other_islands = islands is not None and islands.index is None and islands.count > 1
    if starts_other_islands and (recipe.sampler.urls or recipe.gateway.port):
        raise ValueError("islands cannot share sampler.urls or gateway.port: start each by itself, with islands.index")


def _check_episode_files(recipe: Recipe) -> None:
    algorithm = recipe.algorithm
    for index, env in enumerate(recipe.envs):
        if env.has_episodes and algorithm.needs_rewards:
            raise ValueError(f'envs.{index}.kind = "{env.kind}" needs algorithm.name = "sft", "dpo" or "distill"')
        if env.hold_out and (env.has_episodes or not env.tasks):
            raise ValueError(f"envs.{index}.hold_out has no effect without tasks to roll out: set eval_tasks instead")
        if not env.has_episodes and algorithm.offline and env.tasks:
            raise ValueError(f'envs.{index}.tasks has no effect: {algorithm.name} trains only on kind = "file"')
    if recipe.islands and recipe.islands.index is not None:
        return  # it may leave the evaluations, and so the keys below, to another island

    scores_rows = any(env.eval_tasks for env in recipe.envs if env.has_episodes)
    task_envs = [env for env in recipe.envs if not env.has_episodes]
    samples_tasks = any(env.eval_tasks or env.hold_out or recipe.holds_out_by_default(env) for env in task_envs)
    if isinstance(algorithm, Distill) and algorithm.on_policy and algorithm.changed("top_k") and not scores_rows:
        raise ValueError("algorithm.top_k has no effect with on_policy, unless a file has eval_tasks")
    changed = _changed_keys(recipe)
    eval_keys = sorted(changed.get("eval", {}).keys() - {"every"})
    if eval_keys and not samples_tasks and not algorithm.needs_rewards:
        raise ValueError(f"eval.{eval_keys[0]} has no effect: held-out rows of a file are scored, and not sampled")
    if not algorithm.offline:
        return
    if recipe.max_lag != recipe.publish_every - 1:
        raise ValueError(f"max_lag has no effect with {algorithm.name}, except to allow publish_every = max_lag + 1")
    keys = [f"{table}.{key}" for table in ("agent", "sampling", "sampler") for key in changed.get(table, ())]
    unused = [key for key in keys if key != "sampling.context"]
    if unused and not samples_tasks:
        raise ValueError(f"{unused[0]} has no effect: {algorithm.name} samples only for an environment's eval_tasks")


def _check_mixture(recipe: Recipe) -> None:
    trained = {index: env for index, env in enumerate(recipe.envs) if env.tasks}
    for index, env in enumerate(recipe.envs):
        if env.weight or env.minimum is not None:
            key = f"envs.{index}.weight" if env.weight else f"envs.{index}.minimum"
            if index not in trained:
                raise ValueError(f"{key} has no effect without its tasks")
            if len(trained) == 1:
                raise ValueError(f"{key} has no effect with one environment")
    size = recipe.algorithm.tasks_per_step
    reserved = sum(env.minimum or 0 for env in trained.values())
    if reserved > size:
        raise ValueError(
            f"the minimums of [[envs]] add up to {reserved} tasks, but algorithm.tasks_per_step is {size}: "
            "raise it, or lower a minimum"
        )
    left_out = [index for index, env in trained.items() if not env.minimum]
    if reserved == size and left_out:
        raise ValueError(
            f"the minimums of [[envs]] fill all {size} of algorithm.tasks_per_step, "
            f"so envs.{left_out[0]} would never be trained on"
        )


def _check_harness(recipe: Recipe) -> None:
    """An environment must not wait for a reward that its agent cannot or may not give."""
    harnesses = [index for index, env in enumerate(recipe.envs) if env.graded_by_agent]
    if not harnesses:
        return
    agent = recipe.agent
    where = f'envs.{harnesses[0]}.kind = "{recipe.envs[harnesses[0]].kind}" takes its reward from the agent'
    if agent.needs().processes:
        raise ValueError(
            f"{where}, and an agent inside the sandbox can never report one, since the model could write it there: "
            "run your harness on the host, or choose an environment that grades, such as shell or harbor"
        )
    if not agent.can_report_reward:
        raise ValueError(f'{where}: set agent.kind to "command" or "function"')
    if len(harnesses) == len(recipe.envs) and agent.shown_columns:
        raise ValueError("agent.task_fields has no effect, since a harness is given the whole row")


def _check_unused_tables(recipe: Recipe) -> None:
    for table, why in recipe.unused_tables().items():
        keys = sorted(getattr(recipe, table).model_fields_set)
        if keys:
            raise ValueError(f"{table}.{keys[0]} has no effect, since {why}")
    if not recipe.algorithm.train_summaries and not recipe.agent.may_summarise:
        raise ValueError("algorithm.train_summaries has no effect without [agent.compaction]")
    if (recipe.hints or recipe.taste) and not recipe.algorithm.needs_rewards:
        table = "hints" if recipe.hints else "taste"
        raise ValueError(f"[{table}] has no effect with {recipe.algorithm.name}, which does not learn from rewards")


def _check_delegation(recipe: Recipe) -> None:
    if recipe.agent.delegation:
        if recipe.critic_method:
            raise ValueError(
                "agent.delegation cannot be used with a critic: choose rao, or a preset that compares groups"
            )
        recipe.agent.check_delegation()
    elif isinstance(recipe.algorithm, Rao) and recipe.algorithm.changed("child_weight"):
        raise ValueError("algorithm.child_weight has no effect without [agent.delegation]")


def _check_judges(recipe: Recipe) -> None:
    algorithm = recipe.algorithm
    for index, env in enumerate(recipe.envs):
        if not env.judge:
            continue
        key = f"envs.{index}.judge"
        if env.has_episodes:
            raise ValueError(f'{key} has no effect with kind = "{env.kind}", whose episodes get no reward')
        if env.signed:
            raise ValueError(f'{key} cannot change the signed reward of kind = "{env.kind}": use [taste]')
        if env.needs_vision:
            raise ValueError(f'{key} is shown no images, and the observations of kind = "{env.kind}" are images')
        if recipe.repeatable:
            raise ValueError(f"repeatable cannot go with {key}, whose scores may differ from one call to the next")
        if env.judge.mode == "rank" and env.tasks:
            why = f'{key}.mode = "rank" gives scores that compare only within a group'
            if algorithm.compares_across_tasks or algorithm.group_size == 1:
                raise ValueError(f"{why}: choose a preset that compares groups, such as grpo, with group_size above 1")
            if recipe.hints:
                raise ValueError(f'{why}, so they cannot say which groups need [hints]: set mode = "score"')
            if algorithm.curriculum or algorithm.replay:
                advice = 'remove those, or set mode = "score"'
                raise ValueError(f"{why}, so they give curriculum and replay no pass rate: {advice}")


def _check_repeatable(recipe: Recipe) -> None:
    if recipe.cluster or recipe.eval.sampler or recipe.sampler.is_server:
        raise ValueError("repeatable needs the embedded sampler, in one process")
    if recipe.islands and recipe.islands.needed < recipe.islands.count:
        raise ValueError("repeatable cannot go with islands.quorum, since timing then decides the rounds")
    if recipe.max_lag or not recipe.agent.repeatable or recipe.model.device not in ("auto", "cpu"):
        raise ValueError("repeatable needs max_lag = 0, the built-in agent and the CPU")
