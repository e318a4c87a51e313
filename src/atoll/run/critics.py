"""Pretrain a critic on the episodes of earlier runs, and measure a critic on held-out episodes.

A pretrained critic is a folder with its weights and a manifest, which says what model and data it was made from.
"""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atoll.algorithms.credit import returns
from atoll.algorithms.ppo import CriticMethod, token_values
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
    from atoll.learn.protocol import LearnerProtocol

FORMAT = 1
WEIGHTS = "weights.safetensors"


def pretrain(plan: Plan, runs: Sequence[str], out: Path, epochs: int, report: Callable[[str], None]) -> dict[str, Any]:
    """Fit a critic to the runs' training episodes, write it to `out`, and return its manifest.

    Held-out episodes are left for `measure`. `report` is called with a line of progress after each epoch.
    """
    _critic_method(plan)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already: choose another --out")
    refuse_a_runs_place(out)
    check_place(out)
    episodes = [episode for episode in _graded_episodes(plan, runs) if episode.split == "train"]
    if len({episode.reward for episode in episodes}) < 2:
        found = f"all {len(episodes)} have reward {episodes[0].reward:g}" if episodes else "there are none"
        raise UserError(f"a critic needs graded training episodes with different rewards, but {found}")
    check_pretrained(plan)

    critic = _make_critic(plan)
    load_pretrained(plan, critic)
    for epoch in range(epochs):
        loss = _train_epoch(plan, critic, episodes, epoch)
        report(f"epoch {epoch + 1}/{epochs}: loss {loss:.4f} over {len(episodes)} episodes")
    return _write_critic(plan, critic, episodes, out)


def _train_epoch(plan: Plan, critic: "LearnerProtocol", episodes: list[Episode], epoch: int) -> float:
    """Train on every episode once, and return the mean loss."""
    algorithm = _critic_method(plan)
    # A group stays together, since its episodes share a prefix.
    groups: dict[str, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    shuffled = random.Random(f"{plan.recipe.seed}/{epoch}").sample(list(groups.values()), len(groups))
    order = [episode for group in shuffled for episode in group]

    size = algorithm.tasks_per_step * algorithm.group_size
    losses = []
    for start in range(0, len(order), size):
        update = critic.step(value_samples(order[start : start + size], algorithm.gamma))
        if update.loss is not None:
            losses.append(update.loss)
    if not losses:
        raise RunError("every update of the critic was not finite: lower algorithm.critic.lr")
    return sum(losses) / len(losses)


def _write_critic(plan: Plan, critic: "LearnerProtocol", episodes: list[Episode], out: Path) -> dict[str, Any]:
    from safetensors.torch import save_file

    data = [
        (episode.id, episode.reward, [(turn.new_ids, turn.completion_ids) for turn in episode.turns])
        for episode in episodes
    ]
    with write_folder(out) as draft:
        save_file(dict(critic.read(list(critic.shapes()))), draft / WEIGHTS)
        manifest = {
            "format": FORMAT,
            **plan.made_for,
            "data": digest(data),
            "episodes": len(episodes),
            "tasks": sorted({episode.task_hash for episode in episodes}),
            "weights": file_hash(draft / WEIGHTS),
        }
        (draft / "critic.json").write_text(json.dumps(manifest | {"hash": digest(manifest)}, indent=1))
    return manifest


def measure(plan: Plan, source: str, runs: Sequence[str]) -> dict[str, Any]:
    """Return a critic's explained variance on the runs' evaluation episodes, for tasks that it never trained on.

    `source` is a pretrained critic, or a run that trained one.
    """
    gamma = _critic_method(plan).gamma
    weights, trained_tasks = _find_critic(plan, source)
    # Values belong to a policy, so each evaluated step is measured by itself.
    by_step: dict[int, list[Episode]] = {}
    for episode in _graded_episodes(plan, runs):
        if episode.split == "eval" and episode.task_hash not in trained_tasks:
            by_step.setdefault(episode.step, []).append(episode)
    steps = [step for step in sorted(by_step) if len({episode.reward for episode in by_step[step]}) > 1]

    sets = []
    if steps:  # with equal rewards there is no variance to explain
        critic = _make_critic(plan)
        critic.load(weights, weights_only=True)
        for step in steps:
            episodes = by_step[step]
            attach_values(episodes, critic.score(value_samples(episodes, gamma)))
            rows = [(returns(episode, gamma), token_values(episode)) for episode in episodes]
            variance = {"by_episode": explained_variance(rows, True), "by_token": explained_variance(rows, False)}
            sets.append({"step": step, "episodes": len(episodes), **variance})
    return {"held_out_episodes": sum(len(episodes) for episodes in by_step.values()), "sets": sets}


def _find_critic(plan: Plan, source: str) -> tuple[Path, set[str]]:
    """Return the folder with the critic's weights, and the hashes of the tasks that it was trained on."""
    if not is_run(source):
        return local(source), set(_read_manifest(plan, source)["tasks"])
    folder = open_run(source)
    weights = folder.latest_checkpoint().path / "critic"
    if not weights.exists():
        raise UserError(f"{source} has no checkpoint with a critic")
    refuse_differences(source, (folder.last("start") or {})["made_for"], plan.made_for)
    return weights, {episode.task_hash for episode in folder.episodes() if episode.split == "train"}


def check_pretrained(plan: Plan) -> None:
    """Raise `UserError` if the recipe names a pretrained critic that it cannot use."""
    algorithm = plan.recipe.critic_method
    if algorithm and algorithm.critic.pretrained:
        _read_manifest(plan, algorithm.critic.pretrained)


def load_pretrained(plan: Plan, critic: "LearnerProtocol | None") -> None:
    folder = _critic_method(plan).critic.pretrained if critic else None
    if critic and folder:
        critic.load(local(folder), weights_only=True)


def _critic_method(plan: Plan) -> CriticMethod:
    if not plan.recipe.critic_method:
        raise UserError(f'{plan.recipe.algorithm.name} has no critic: set algorithm.name = "sao" or "ppo"')
    return plan.recipe.critic_method


def _make_critic(plan: Plan) -> "LearnerProtocol":
    from atoll.model.hardware import choose
    from atoll.placement.models import make_critic

    return make_critic(plan.recipe, plan.model, choose(plan.recipe.model))


def _read_manifest(plan: Plan, folder: str) -> dict[str, Any]:
    path = local(folder)
    try:
        manifest = json.loads((path / "critic.json").read_bytes())
        claimed = manifest.pop("hash")
        weights = file_hash(path / WEIGHTS)
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        raise UserError(f"{folder} is not a critic from `atoll critic pretrain`") from None
    if manifest.get("format") != FORMAT:
        raise UserError(f"{folder} has format {manifest.get('format')}; this atoll reads format {FORMAT}")
    if claimed != digest(manifest) or weights != manifest["weights"]:
        raise UserError(f"{folder} was changed after it was made: its weights or its data no longer match its hash")
    refuse_differences(folder, manifest, plan.made_for)
    return manifest


def _graded_episodes(plan: Plan, runs: Sequence[str]) -> list[Episode]:
    """Return the runs' graded root episodes that had no hint."""
    episodes = []
    for run in runs:
        folder = open_run(run)
        # Stored episodes are token ids, which mean the same only under the same tokenizer and template.
        ours = {"tokenizer_or_template": plan.renderer.fingerprint}
        refuse_differences(run, (folder.last("start") or {}).get("made_for", {}), ours)
        for episode in folder.episodes():
            if episode.reward is not None and episode.turns and not (episode.depth or episode.hint):
                episodes.append(episode if plan.recipe.algorithm.train_summaries else without_summaries(episode))
    return episodes
