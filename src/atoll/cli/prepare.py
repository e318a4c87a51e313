"""`atoll data prepare`."""

import os
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from atoll.cli.text import printable
from atoll.core.errors import UserError

if TYPE_CHECKING:
    from atoll.tasks.prepare import Outcome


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
        same: A column that makes a task the one that it is. By default, all but ids and the like.
        eval_share: The share of each environment's tasks to hold out.
        cap: The most tasks to keep: N for each environment, or ENV=N for one.
        difficulty: A label of the `difficulty` column to keep. Repeat it for each.
        measured: A run or an evaluation that played these tasks, for their pass rates.
        pass_rate: LOW:HIGH, the pass rates to train on. By default, all but 0 and 1.
        seed: Decides the split, and what a cap keeps.
    """
    from atoll.store.files import write_folder
    from atoll.store.folder import refuse_a_runs_place
    from atoll.tasks import prepare as tasks

    if not sources:
        raise UserError("name at least one file to prepare")
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"--out must be a new or empty folder, and {out} is not")
    refuse_a_runs_place(out)
    above = next(parent for parent in out.resolve().parents if parent.exists())
    if not above.is_dir() or not os.access(above, os.W_OK):
        raise UserError(f"--out cannot be made, since {above} is not a folder that you can write to")
    if not 0 <= eval_share < 1:
        raise UserError("--eval-share must be at least 0 and below 1")
    if pass_rate and not measured:
        raise UserError("--pass-rate needs --measured, a run that played these tasks")
    if bad := [each for each in column or () if not all(each.partition("="))]:
        raise UserError(f"--column {bad[0]}: write KEY=COLUMN, such as prompt=question")
    caps = {env: count for env, _, count in (each.rpartition("=") for each in cap or ())}
    if not all(count.isdecimal() for count in caps.values()):
        raise UserError("--cap takes a whole number, alone or as ENV=N")
    options = tasks.Options(
        dict(each.split("=", 1) for each in column or ()),
        same or (),
        eval_share,
        {env: int(count) for env, count in caps.items()},
        difficulty or (),
        _rates(measured) if measured else None,
        _band(pass_rate) if pass_rate else (1e-9, 1 - 1e-9),
        seed,
    )
    with write_folder(home := out.resolve()) as draft:
        outcome = tasks.prepare(sources, draft, home, options)
        print(printable("\n".join(_describe(outcome))))
        if not any(side == "train" for _, side in outcome.kept):
            advice = ". Name the prompt's column, as in --column prompt=question" * any(
                "there is no `prompt`" in example for example in outcome.examples.values()
            )
            raise UserError(f"no task is left to train on, so nothing was written{advice}")
    print(printable(f"Wrote {out}: {', '.join(sorted(os.listdir(home)))}"))


def _band(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
        if 0 <= low <= high <= 1:
            return low, high
    except ValueError:
        pass
    raise UserError("--pass-rate takes LOW:HIGH between 0 and 1, such as 0.1:0.9")


def _rates(run: str) -> dict[tuple[str, str], float]:
    """Each task's latest. A failed rollout says nothing of a task's difficulty, and a hinted one too little."""
    from atoll.store.places import open_run

    latest: dict[tuple[str, str], tuple[str, list[bool]]] = {}
    for episode in open_run(run).episodes():
        if episode.reward is not None and not episode.parent and not episode.hint:
            if latest.get(task := (episode.task_id, episode.prompt), ("",))[0] != episode.group:
                latest[task] = episode.group, []
            latest[task][1].append(episode.success)
    return {task: fmean(successes) for task, (_, successes) in latest.items()}


def _describe(outcome: "Outcome") -> list[str]:
    lines = [f"Read {outcome.read:,} rows, and kept {outcome.kept.total():,}"]
    lines += [
        f"  {count:,} dropped: {why} (first at {outcome.examples[why]})" for why, count in outcome.dropped.items()
    ]
    if outcome.renamed:
        lines.append(f"  {outcome.renamed:,} had the id of another task, and got a suffix")
    envs = sorted({env for env, _ in outcome.kept})
    for env in envs[:100]:
        lines.append(f"{env}: {outcome.kept[env, 'train']:,} to train on, {outcome.kept[env, 'eval']:,} held out")
    return lines + [f"and {len(envs) - 100:,} more environments"] * (len(envs) > 100)
