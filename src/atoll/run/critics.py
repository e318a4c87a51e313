"""Fit a critic to stored episodes, measure one on held-out episodes, and bind it to what it was made from."""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atoll.algorithms.credit import returns
from atoll.algorithms.ppo import CriticMethod
from atoll.algorithms.samples import attach_values, value_samples, without_summaries
from atoll.config.identity import digest
from atoll.config.plan import Plan
from atoll.core.errors import RunError, UserError
from atoll.core.records import Episode
from atoll.report.statistics import explained_variance
from atoll.store.download import local
from atoll.store.files import file_hash, write_folder
from atoll.store.folder import check_place, refuse_a_runs_place, refuse_differences
from atoll.store.places import is_run, open_run

if TYPE_CHECKING:
    from atoll.learn.protocol import Learning

FORMAT = 1
WEIGHTS = "weights.safetensors"


def pretrain(plan: Plan, runs: Sequence[str], out: Path, epochs: int, tell: Callable[[str], None]) -> dict[str, Any]:
    """Fit on the runs' training episodes. Held-out ones are left for `measure`."""
    algorithm = _algorithm(plan)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already: choose another --out")
    refuse_a_runs_place(out)
    check_place(out)
    episodes = [episode for episode in _graded(plan, runs) if episode.split == "train"]
    if len({episode.reward for episode in episodes}) < 2:
        found = f"all {len(episodes)} have reward {episodes[0].reward:g}" if episodes else "there are none"
        raise UserError(f"a critic needs graded training episodes with different rewards, but {found}")
    check_pretrained(plan)

    from safetensors.torch import save_file

    critic, size = _critic(plan), algorithm.tasks_per_step * algorithm.group_size
    load_pretrained(plan, critic)
    # A group stays together, since it shares a prefix.
    groups: dict[str, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    for epoch in range(epochs):
        shuffled = random.Random(f"{plan.recipe.seed}/{epoch}").sample(list(groups.values()), len(groups))
        order = [episode for group in shuffled for episode in group]
        updates = [critic.step(value_samples(order[i : i + size], algorithm.gamma)) for i in range(0, len(order), size)]
        if not (losses := [update.loss for update in updates if update.loss is not None]):
            raise RunError("every update of the critic was not finite: lower algorithm.critic.lr")
        tell(f"epoch {epoch + 1}/{epochs}: loss {sum(losses) / len(losses):.4f} over {len(order)} episodes")
    with write_folder(out) as draft:
        save_file(dict(critic.read(list(critic.shapes()))), draft / WEIGHTS)
        data = digest([(e.id, e.reward, [(t.new_ids, t.completion_ids) for t in e.turns]) for e in episodes])
        manifest = {
            "format": FORMAT,
            **plan.made_for,
            "data": data,
            "episodes": len(episodes),
            "tasks": sorted({episode.task_hash for episode in episodes}),
            "weights": file_hash(draft / WEIGHTS),
        }
        (draft / "critic.json").write_text(json.dumps(manifest | {"hash": digest(manifest)}, indent=1))
    return manifest


def measure(plan: Plan, source: str, runs: Sequence[str]) -> dict[str, Any]:
    """Explained variance of a pretrained critic, or of a run's own, on evaluation episodes of tasks it never saw."""
    algorithm = _algorithm(plan)
    if is_run(source):
        folder = open_run(source)
        saved = folder.trained()
        if not (saved.path / "critic").exists():
            raise UserError(f"{source} has no checkpoint with a critic")
        refuse_differences(source, (folder.last("start") or {})["made_for"], plan.made_for)
        weights, seen = saved.path / "critic", {e.task_hash for e in folder.episodes() if e.split == "train"}
    else:
        weights, seen = local(source), set(_manifest(plan, source)["tasks"])
    held_out = [e for e in _graded(plan, runs) if e.split == "eval" and e.task_hash not in seen]

    # Values belong to a policy, so each evaluated step is its own set.
    sets = {step: [e for e in held_out if e.step == step] for step in sorted({e.step for e in held_out})}
    mixed = {step: episodes for step, episodes in sets.items() if len({e.reward for e in episodes}) > 1}
    result: dict[str, Any] = {"held_out_episodes": len(held_out), "sets": []}
    if mixed:
        critic = _critic(plan)
        critic.load(weights, weights_only=True)
        for step, episodes in mixed.items():
            attach_values(episodes, critic.score(value_samples(episodes, algorithm.gamma)))
            rows = [
                (returns(e, algorithm.gamma), [v for turn in e.turns if turn.used for v in turn.values or ()])
                for e in episodes
            ]
            variance = {"by_episode": explained_variance(rows, True), "by_token": explained_variance(rows, False)}
            result["sets"].append({"step": step, "episodes": len(episodes), **variance})
    return result


def check_pretrained(plan: Plan) -> None:
    if (algorithm := plan.recipe.with_critic) and algorithm.critic.pretrained:
        _manifest(plan, algorithm.critic.pretrained)


def load_pretrained(plan: Plan, critic: "Learning | None") -> None:
    if critic and (folder := _algorithm(plan).critic.pretrained):
        critic.load(local(folder), weights_only=True)


def _algorithm(plan: Plan) -> CriticMethod:
    if not plan.recipe.with_critic:
        raise UserError(f'{plan.recipe.algorithm.name} has no critic: set algorithm.name = "sao" or "ppo"')
    return plan.recipe.with_critic


def _critic(plan: Plan) -> "Learning":
    from atoll.model.hardware import choose
    from atoll.placement.models import make_critic

    return make_critic(plan.recipe, plan.model, choose(plan.recipe.model))


def _manifest(plan: Plan, folder: str) -> dict[str, Any]:
    path = local(folder)
    try:
        manifest = json.loads((path / "critic.json").read_bytes())
        claimed, weights = manifest.pop("hash"), file_hash(path / WEIGHTS)
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        raise UserError(f"{folder} is not a critic from `atoll critic pretrain`") from None
    if manifest.get("format") != FORMAT:
        raise UserError(f"{folder} has format {manifest.get('format')}; this atoll reads format {FORMAT}")
    if claimed != digest(manifest) or weights != manifest["weights"]:
        raise UserError(f"{folder} was changed after it was made: its weights or its data no longer match its hash")
    refuse_differences(folder, manifest, plan.made_for)
    return manifest


def _graded(plan: Plan, runs: Sequence[str]) -> list[Episode]:
    episodes = []
    for run in runs:
        folder = open_run(run)
        # Stored episodes are token ids, which mean the same only under the same tokenizer and template.
        ours = {"tokenizer_or_template": plan.renderer.fingerprint}
        refuse_differences(run, (folder.last("start") or {}).get("made_for", {}), ours)
        episodes += [e for e in folder.episodes() if e.reward is not None and e.turns and not (e.depth or e.hint)]
    return episodes if plan.recipe.algorithm.train_summaries else [without_summaries(e) for e in episodes]
