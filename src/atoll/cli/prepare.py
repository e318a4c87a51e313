"""`atoll data prepare` reads its options here. `tasks/prepare/` does the work."""

import os
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from atoll.core.errors import UserError
from atoll.core.printable import printable

if TYPE_CHECKING:
    from atoll.tasks.prepare import Outcome

MAX_ENVS_LISTED = 100


def prepare(
    *sources: str,
    out: Path,
    column: list[str] | None = None,
    same: list[str] | None = None,
    eval_share: float = 0.1,
    cap: list[str] | None = None,
    difficulty: list[str] | None = None,
    measured: str | None = None,
    pass_rate: str | None = None,
    seed: int = 0,
) -> None:
    """Clean, filter and split task sets, and write them as Parquet.

    Args:
        sources: JSON, JSON Lines, CSV or Parquet files, or hub:OWNER/NAME[:CONFIG]:SPLIT.
        out: A new folder, for train.parquet and eval.parquet.
        column: KEY=COLUMN, such as prompt=question or env=extra_info.topic. Repeat it for each key.
        same: A column to compare when looking for duplicates. By default, every column except ids and the like.
        eval_share: The share of each environment's tasks to hold out.
        cap: The most tasks to keep: N for each environment, or ENV=N for one.
        difficulty: A label of the `difficulty` column to keep. Repeat it for each.
        measured: A run or an evaluation with rollouts of these tasks, which give their pass rates.
        pass_rate: LOW:HIGH, the pass rates to train on. By default, all but 0 and 1.
        seed: The random seed that decides the split, and which tasks a cap keeps.
    """
    from atoll.store.files import write_folder
    from atoll.tasks import prepare as tasks

    if not sources:
        raise UserError("name at least one file to prepare")
    _check_out(out)
    if not 0 <= eval_share < 1:
        raise UserError("--eval-share must be at least 0 and below 1")
    if pass_rate and not measured:
        raise UserError("--pass-rate needs --measured, a run with rollouts of these tasks")
    options = tasks.Options(
        _parse_columns(column or []),
        same or (),
        eval_share,
        _parse_caps(cap or []),
        difficulty or (),
        _pass_rates(measured) if measured else None,
        _parse_range(pass_rate) if pass_rate else (1e-9, 1 - 1e-9),
        seed,
    )
    folder = out.resolve()
    with write_folder(folder) as draft:
        outcome = tasks.prepare(sources, draft, folder, options)
        print(printable("\n".join(_describe(outcome))))
        if not any(split == "train" for _, split in outcome.kept):
            message = "no task is left to train on, so nothing was written"
            if any("there is no `prompt`" in example for example in outcome.examples.values()):
                message += ". Name the prompt's column, as in --column prompt=question"
            raise UserError(message)
    print(printable(f"Wrote {out}: {', '.join(sorted(os.listdir(folder)))}"))


def _check_out(out: Path) -> None:
    from atoll.store.folder import refuse_a_runs_place

    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if os.path.lexists(out) and not is_empty_folder:
        raise UserError(f"--out must be a new or empty folder, and {out} is not")
    refuse_a_runs_place(out)
    nearest = next(parent for parent in out.resolve().parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"--out cannot be made, since {nearest} is not a folder that you can write to")


def _parse_columns(options: list[str]) -> dict[str, str]:
    columns = {}
    for option in options:
        key, _, column = option.partition("=")
        if not key or not column:
            raise UserError(f"--column {option}: write KEY=COLUMN, such as prompt=question")
        columns[key] = column
    return columns


def _parse_caps(options: list[str]) -> dict[str, int]:
    """Return the cap of each environment. The cap for all environments has the key ""."""
    caps = {}
    for option in options:
        env, _, count = option.rpartition("=")
        caps[env] = count
    if not all(count.isdecimal() for count in caps.values()):
        raise UserError("--cap takes a whole number, alone or as ENV=N")
    return {env: int(count) for env, count in caps.items()}


def _parse_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
        if 0 <= low <= high <= 1:
            return low, high
    except ValueError:
        pass
    raise UserError("--pass-rate takes LOW:HIGH between 0 and 1, such as 0.1:0.9")


def _pass_rates(run: str) -> dict[tuple[str, str], float]:
    """Return the pass rate of each task's latest group, by the task's id and prompt."""
    from atoll.store.places import open_run

    latest_group: dict[tuple[str, str], str] = {}
    successes: dict[tuple[str, str], list[bool]] = {}
    for episode in open_run(run).episodes():
        # A failed rollout says nothing of a task's difficulty, and a hinted one says too little.
        if episode.reward is None or episode.parent or episode.hint:
            continue
        task = (episode.task_id, episode.prompt)
        if latest_group.get(task) != episode.group:
            latest_group[task] = episode.group
            successes[task] = []
        successes[task].append(episode.success)
    return {task: fmean(results) for task, results in successes.items()}


def _describe(outcome: "Outcome") -> list[str]:
    lines = [f"Read {outcome.read:,} rows, and kept {outcome.kept.total():,}"]
    for reason, count in outcome.dropped.items():
        lines.append(f"  {count:,} dropped: {reason} (first at {outcome.examples[reason]})")
    if outcome.renamed:
        lines.append(f"  {outcome.renamed:,} had the id of another task, and got a suffix")
    envs = sorted({env for env, _ in outcome.kept})
    for env in envs[:MAX_ENVS_LISTED]:
        lines.append(f"{env}: {outcome.kept[env, 'train']:,} to train on, {outcome.kept[env, 'eval']:,} held out")
    if len(envs) > MAX_ENVS_LISTED:
        lines.append(f"and {len(envs) - MAX_ENVS_LISTED:,} more environments")
    return lines
