"""The plan of a run: the recipe, with everything that can be read and checked before a model loads."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from atoll.algorithms.hints import as_hint
from atoll.config import tinker
from atoll.config.identity import check_data_files, digest, evaluation_settings, training_identity
from atoll.config.lineage import Parent
from atoll.config.mixtures import training_mix
from atoll.config.model_rules import check_images, check_model, choose_context
from atoll.config.models import find_model, model_hash, weight_hashes
from atoll.config.recipe import Recipe
from atoll.config.splits import Tasks, hashed, read_splits
from atoll.config.teacher import TeacherFiles
from atoll.core import extras, plugins
from atoll.core.agent import Agent
from atoll.core.errors import UserError
from atoll.core.records import Check, Split, Task
from atoll.core.sampling import Budget
from atoll.core.settings import Settings, Trait
from atoll.core.threads import run_async
from atoll.envs.base import Context, RowFormat
from atoll.envs.judge.trial import TRIAL_TASKS, try_orders
from atoll.gateway.render import Renderer
from atoll.islands.check import check_islands
from atoll.sample.programs import find_program
from atoll.store.files import file_hash
from atoll.tasks.columns import find
from atoll.tasks.leaks import HashedTask, first_copies, last_message_text, training_duplicates

DEFAULT_CONTEXT = 4096  # for a model that does not state its own


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    tasks: Tasks
    agent: Agent
    model: Path  # the folder with the model's files
    renderer: Renderer  # turns messages into token ids
    context: int  # the most tokens that a sequence may have
    rows: list[Task] = field(default_factory=list)  # held-out rows of a file: the learner scores them, with no rollout
    teacher: TeacherFiles | None = None
    parent: Parent | None = None  # the run that the model is from
    sampler_note: str | None = None  # on a GPU, what `sampler.kind = "auto"` became, and why

    @classmethod
    def make(cls, recipe: Recipe, splits: tuple[Split, ...], weights: bool = True) -> "Plan":
        """Read the tasks of `splits`, the first of which must have some, and find the model. Raises `UserError`.

        Cheap checks come first, so that a mistake is found before a model is downloaded. With `weights=False`, the
        download leaves out the weights.
        """
        if recipe.hosted:
            raise UserError("[hosted] is only for `atoll eval`, since that model cannot be trained: remove the table")
        recipe, tasks = read_splits(recipe, splits)
        check_requirements(recipe)
        agent = recipe.agent.build()
        for reference in (recipe.algorithm.credit, recipe.algorithm.loss, recipe.algorithm.group_hook):
            if reference:
                plugins.load(reference)

        named = find_model(recipe.model.name, weights and not recipe.tinker)
        model = named.folder
        parent = Parent.of(named.source, named.source.step) if named.source else None
        teacher = TeacherFiles.find(recipe.distillation.teacher, model, weights) if recipe.distillation else None
        context = choose_context(recipe, model, teacher) or DEFAULT_CONTEXT
        check_model(recipe, model, teacher)
        renderer = Renderer.load(model, recipe.chat, recipe.vision)

        # A file of finished episodes is read only now, since its rows are checked against the model's template.
        row_format = RowFormat(recipe.algorithm.paired, recipe.algorithm.offline, renderer, context)
        file_rows = _read_file_rows(recipe, splits, row_format)
        tasks["train"] += file_rows["train"]
        rows = [row for _, row in file_rows["eval"]]
        check_images(recipe, renderer, teacher, [task for _, task in tasks["train"] + tasks["eval"]] + rows)

        if recipe.islands and "train" in splits:  # every island needs tasks of its own
            check_islands(recipe.islands, len(tasks["train"]))
            training_mix(recipe, [env for env, _ in tasks["train"]])
        return cls(recipe, tasks, agent, model, renderer, context, rows, teacher, parent)

    # What rollouts need

    def tasks_of_env(self, index: int, *splits: Split) -> list[Task]:
        return [task for split in splits for env, task in self.tasks[split] if env == index]

    def budget(self, split: Split, seed: int, max_turns: int | None = None) -> Budget:
        """Return an episode's limits and sampling settings. `max_turns` is the task's own limit, if it has one."""
        settings = self.recipe.sampling.model_dump(include={"temperature", "max_tokens", "episode_tokens"})
        if split == "eval":
            settings |= self.recipe.eval.model_dump(exclude={"samples", "every", "sampler"}, exclude_none=True)
        limit = self.recipe.agent.max_turns
        return Budget(seed=seed, context=self.context, max_turns=min(limit, max_turns or limit), **settings)

    def env_context(self, key: bytes = b"") -> Context:
        """Return what an environment is started with, including the most episodes that it may have open at once."""
        recipe = self.recipe
        episodes = len(self.tasks["eval"]) * recipe.eval.samples
        if self.tasks["train"]:
            per_step = recipe.algorithm.tasks_per_step * recipe.algorithm.group_size
            episodes = max(episodes, per_step * (recipe.max_lag + 1))
        at_once = min(recipe.concurrency, episodes) * len(recipe.samplers)
        return Context(at_once, recipe.agent.needs(), key)

    # Whether the run can start

    def checks(self) -> list[Check]:
        """Check this machine and the services that the run needs."""
        recipe = self.recipe
        checks = [Check("sampler", True, self.sampler_note)] if self.sampler_note else []
        # On a cluster that is running already, each rollout worker checks its own machine as it starts.
        if not (recipe.cluster and recipe.cluster.address):
            checks += self.machine_checks(self.env_context())
            for sampler in recipe.samplers.values():
                program = sampler.command[0] if sampler.command else sampler.kind
                if sampler.gpus_needed and not find_program(program):
                    checks.append(Check("sampler", False, f"there is no program {program}: install it, or set command"))
        checks += self.judge_checks()
        if self.tasks["train"]:  # an evaluation has no hints and no taste judge
            checks += self._followup_checks()
        if recipe.tinker:
            checks += tinker.doctor(recipe.tinker.url)
        return checks

    def machine_checks(self, context: Context) -> list[Check]:
        """Check that the agent and the environments can run on this machine."""
        checks = self.recipe.agent.doctor() + _unset_variables(self.recipe.agent, "agent")
        for index, env in enumerate(self.recipe.envs):
            found = env.doctor(context, self.tasks_of_env(index, "train", "eval"))
            checks += found
            if all(check.ok for check in found):  # else it may have named the same cause
                checks += _unset_variables(env, f"envs.{index}")
        return list(dict.fromkeys(checks))  # environments may have a check in common

    def judge_checks(self) -> list[Check]:
        judges = {index: env.judge for index, env in enumerate(self.recipe.envs) if env.judge}
        checks = [judge.check(self.tasks_of_env(index, "train", "eval")) for index, judge in judges.items()]
        return list(dict.fromkeys(checks))

    def judge_trials(self) -> list[Check]:
        """Ask each judge for a few scores, to see whether a policy could give it orders."""
        checks = []
        for index, env in enumerate(self.recipe.envs):
            tasks = self.tasks_of_env(index, "train")
            if env.judge and env.judge.trial and tasks:
                check = run_async(try_orders(env.judge, [env.with_examples(task) for task in tasks[:TRIAL_TASKS]]))
                checks.append(replace(check, detail=self.recipe.redacted(check.detail)))
        return checks

    def _followup_checks(self) -> list[Check]:
        checks = []
        hints = self.recipe.hints
        hints_only_from_tasks = hints is not None and hints.sources == ["task"]
        if hints_only_from_tasks and not any(as_hint(find(task.data, "hint")) for _, task in self.tasks["train"]):
            checks.append(Check("hints", False, "[hints] has no effect: no training task has a `hint` of text"))
        for table, models in self.recipe.outside_models.items():
            names = [f"{model.name} ({model.key_problem})" if model.key_problem else model.name for model in models]
            # Only the first must have its key. The others are fallbacks, which need none until they are asked.
            checks.append(Check(table, not models[0].key_problem, ", then ".join(names)))
        return checks

    # What the report says about the tasks

    def notes(self) -> list[str]:
        """Return the environments' remarks on their training tasks."""
        notes: list[str] = []
        for index, env in enumerate(self.recipe.envs):
            notes += env.findings(self.tasks_of_env(index, "train"))
        return notes

    def leaks(self) -> dict[str, dict[str, Any]]:
        """Return, by environment, how many of its held-out tasks are also training tasks, with one such pair."""
        held_out = self.tasks["eval"] + [(self._env_of_rows, row) for row in self.rows]
        totals = Counter(env for env, _ in held_out)
        leaks: dict[int, dict[str, Any]] = {}
        for (env, task), copy in zip(held_out, self._copies_in_training, strict=True):
            if not copy:
                continue
            if env not in leaks:
                prompt = last_message_text(task)[-80:]
                leaks[env] = {"count": 0, "of": totals[env], "held_out": task.id, "train": copy.id, "prompt": prompt}
            leaks[env]["count"] += 1
        return {self.recipe.env_names[env]: leak for env, leak in leaks.items()}

    @cached_property
    def held_out_duplicates(self) -> dict[str, list[Any]]:
        """The fields of an `eval` event that mark duplicate tasks. A field that would mark none is left out.

        For each held-out task, `copy_of` has the index of the first one that is the same, and `trained_on` says
        whether it is also a training task.
        """
        copy_of = first_copies(self.comparable("eval"))
        trained_on = [copy is not None for copy in self._copies_in_training[: len(copy_of)]]
        fields: dict[str, list[Any]] = {}
        if len(set(copy_of)) < len(copy_of):
            fields["copy_of"] = copy_of
        if any(trained_on):
            fields["trained_on"] = trained_on
        return fields

    @cached_property
    def _copies_in_training(self) -> list[Task | None]:
        """For each held-out task and then each held-out row, this has a training task that is the same, or None."""
        return training_duplicates(self.comparable("train"), self.comparable_held_out())

    def comparable(self, split: Split) -> list[HashedTask]:
        pairs = zip(self.tasks[split], self.task_hashes[split], strict=True)
        return [hashed(self.recipe, env, task, task_hash) for (env, task), task_hash in pairs]

    def comparable_held_out(self) -> list[HashedTask]:
        """Return the held-out tasks, and then the held-out rows of a file."""
        rows = [HashedTask(row, self._task_hash(self._env_of_rows, row)) for row in self.rows]
        return self.comparable("eval") + rows

    @cached_property
    def task_hashes(self) -> dict[Split, list[str]]:
        """The hash by which another run knows each task, whatever worked examples that run has."""
        if not any(env.keys_in_content or env.has_episodes for env in self.recipe.envs):
            return self.hashes  # they are the same, and a large set is slow to hash
        return {split: [self._task_hash(env, task) for env, task in tasks] for split, tasks in self.tasks.items()}

    def _task_hash(self, env: int, task: Task) -> str:
        """A row that was made from an episode stands for that episode's task."""
        settings = self.recipe.envs[env]
        if settings.has_episodes and task.data.get("task_hash"):
            return str(task.data["task_hash"])
        return digest(settings.content(task))

    # What must stay the same for a resume, or for two evaluations to be compared

    def identity(self) -> dict[str, Any]:
        """Return the recipe's values, with each environment's training tasks as the hash of their content."""
        by_env: list[list[tuple[int, str, str]]] = [[] for _ in self.recipe.envs]
        for env, task_id, content_hash in self._listing("train"):
            by_env[env].append((env, task_id, content_hash))
        return training_identity(self.recipe, [digest(listing) for listing in by_env])

    @cached_property
    def made_for(self) -> dict[str, Any]:
        """The model, tokenizer and so on without which the run's tokens, weights and critic mean nothing."""
        recipe = self.recipe
        # A hosted model is known by its name, since its weights never come here.
        hosted = digest([file_hash(self.model / "config.json"), recipe.model.name])
        made_for: dict[str, Any] = {
            "base_model": hosted if recipe.tinker else model_hash(self.model),
            "tokenizer_or_template": self.renderer.fingerprint,
        }
        if recipe.critic_method:
            critic = recipe.critic_method.critic
            made_for["value_head"] = [critic.head, *(critic.reward_range or (0, 1)), critic.sees_logprobs]
            made_for["critic_depth"] = critic.layers
        if self.teacher:
            made_for["teacher"] = digest(weight_hashes(self.teacher.folder))
        made_for["adapter"] = recipe.lora.model_dump(exclude={"merge"}) if recipe.lora else None
        return made_for

    @cached_property
    def evaluation_hash(self) -> str:
        """A hash of all that an evaluation depends on, apart from the trained weights.

        It covers the user's code too, as it was at the start. Only evaluations with the same hash may be compared.
        """
        model = self.made_for["base_model"], self.renderer.fingerprint
        held_out = self._listing("eval"), self.row_hashes
        return digest([model, held_out, vars(self.budget("eval", 0)), evaluation_settings(self.recipe)])

    @cached_property
    def grading_hash(self) -> str:
        """A hash of the held-out tasks and of how they are graded. Runs with the same hash have comparable scores."""
        envs = evaluation_settings(self.recipe)[0]["envs"]
        evaluated = dict.fromkeys(env for env, _ in self.tasks["eval"])
        return digest([self.hashes["eval"], [envs[env] for env in evaluated]])

    @cached_property
    def hashes(self) -> dict[Split, list[str]]:
        """The hash of each task's content with its worked examples, in the order of `tasks`."""
        envs = self.recipe.envs
        return {
            split: [digest(envs[env].content(envs[env].with_examples(task))) for env, task in tasks]
            for split, tasks in self.tasks.items()
        }

    def _listing(self, split: Split) -> list[tuple[int, str, str]]:
        """Return each task's environment, id and hash."""
        pairs = zip(self.tasks[split], self.hashes[split], strict=True)
        return [(env, task.id, content_hash) for (env, task), content_hash in pairs]

    @cached_property
    def row_hashes(self) -> list[str]:
        return [digest(self.recipe.envs[self._env_of_rows].content(row)) for row in self.rows]

    @cached_property
    def _env_of_rows(self) -> int:
        """The index of the environment under whose name held-out rows are reported."""
        return next((index for index, env in enumerate(self.recipe.envs) if env.has_episodes and env.eval_tasks), 0)


def _read_file_rows(recipe: Recipe, splits: tuple[Split, ...], row_format: RowFormat) -> Tasks:
    """Read the rows of the environments that have finished episodes in place of tasks, as for SFT."""
    rows: Tasks = {"train": [], "eval": []}
    for index, env in enumerate(recipe.envs):
        for split in splits:
            source = env.tasks if split == "train" else env.eval_tasks
            if env.has_episodes and source:
                rows[split] += [(index, row) for row in env.rows(source, split, row_format)]
    return rows


def check_requirements(recipe: Recipe) -> None:
    """Raise `UserError` if a package or an environment variable that the recipe needs is missing."""
    check_data_files(recipe)
    if recipe.track:
        recipe.track.require()
    if recipe.cluster:
        extras.require("ray", "cluster", "[cluster]")
    for name in recipe.secrets or ():
        if name not in os.environ:
            raise UserError(f"secrets names {name}, which is not in the environment")


def _unset_variables(settings: Settings, table: str) -> list[Check]:
    """Name the key and not the variable, since a mistaken recipe may hold the secret itself there."""
    checks = []
    for key in settings.keys_with(Trait.SECRET):
        value = getattr(settings, key) or []
        names = value if isinstance(value, list) else [value]
        if any(name not in os.environ for name in names):
            checks.append(Check("secrets", False, f"{table}.{key} names a variable that is not set"))
    return checks
