"""Read a recipe's training and held-out tasks. If it names no held-out ones, some training tasks become those."""

from contextlib import suppress

from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.core.records import Split, Task
from atoll.store.folder import RunFolder
from atoll.store.places import is_run, open_run
from atoll.tasks.hold_out import MIN_TASKS, hold_out
from atoll.tasks.leaks import HashedTask

# The tasks of each split. Each comes with the index of its environment in `[[envs]]`.
Tasks = dict[Split, list[tuple[int, Task]]]


def read_splits(recipe: Recipe, splits: tuple[Split, ...]) -> tuple[Recipe, Tasks]:
    """Read the tasks of `splits`, the first of which must have some. Raises `UserError`.

    In the recipe that is returned, no `hold_out` is left to its default.
    """
    tasks: Tasks = {"train": [], "eval": []}
    if not splits:
        return recipe, tasks
    if "train" in splits and not any(env.tasks for env in recipe.envs):
        raise UserError("there is nothing to train on: set envs.0.tasks")
    with suppress(UserError):  # a run that cannot be read is refused when its folder is claimed
        if is_run(recipe.out):
            recipe = with_hold_out_of(recipe, open_run(recipe.out))

    counts: dict[int, int] = {}
    for index, env in enumerate(recipe.envs):
        divides = bool(env.hold_out) or recipe.holds_out_by_default(env)
        train = env.read(env.tasks, "train") if env.tasks and ("train" in splits or divides) else []
        held_out: list[Task] = []
        if divides:
            counts[index], train, held_out = _divide(recipe, index, train)
        if "train" in splits:
            tasks["train"] += [(index, task) for task in train]
        if "eval" in splits:
            tasks["eval"] += [(index, task) for task in (env.read(env.eval_tasks, "eval") if env.eval_tasks else [])]
            if not (recipe.islands and recipe.islands.index):  # island 0 evaluates for all
                tasks["eval"] += [(index, task) for task in held_out]

    recipe = recipe.with_hold_out(counts)
    if "train" not in splits and not any(env.eval_tasks or env.hold_out for env in recipe.envs):
        raise UserError("there is nothing to eval on: set envs.0.eval_tasks")
    # A recipe that was written out for another machine has every default, so only other values are refused.
    eval_keys = sorted(recipe.eval.model_dump(exclude_defaults=True))
    if eval_keys and "eval" in recipe.unused_tables():
        raise UserError(
            f"eval.{eval_keys[0]} has no effect, since {recipe.unused_tables()['eval']}. "
            f"By default, a new run holds out tasks if it has {MIN_TASKS} or more. To train without them, add eval="
        )
    for split in splits:
        recipe.agent.check_tasks([task for _, task in tasks[split]], split)
    return recipe, tasks


def with_hold_out_of(recipe: Recipe, run: RunFolder) -> Recipe:
    """Replace each default `hold_out` by that of a run, which must not be evaluated on what it has trained on."""
    start = run.last("start")
    if not start or not run.has_trained:
        return recipe
    stored = [table.get("hold_out", 0) for table in start["identity"]["envs"]]
    counts = {}
    for index, env in enumerate(recipe.envs):
        count = stored[index] if index < len(stored) else 0
        if recipe.holds_out_by_default(env) or (count and env.tasks and env.hold_out is None):
            counts[index] = count
    return recipe.with_hold_out(counts)


def hashed(recipe: Recipe, env: int, task: Task, content_hash: str = "") -> HashedTask:
    sees_only_prompt = recipe.envs[env].only_prompt and not recipe.agent.fields_of(task)
    return HashedTask(task, content_hash, sees_only_prompt)


def _divide(recipe: Recipe, env: int, tasks: list[Task]) -> tuple[int, list[Task], list[Task]]:
    """Return the environment's `hold_out`, its training tasks and its held-out tasks."""
    try:
        count, chosen = hold_out([hashed(recipe, env, task) for task in tasks], recipe.envs[env].hold_out)
    except ValueError as error:
        raise UserError(f"envs.{env}.hold_out: {error}") from None
    train = [task for index, task in enumerate(tasks) if index not in chosen]
    return count, train, [tasks[index] for index in sorted(chosen)]
