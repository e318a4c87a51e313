"""List the tasks that were never solved: held-out ones from the event log, and training ones from episodes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from atoll.core.errors import UserError
from atoll.core.records import Event, Split
from atoll.core.settings import is_url
from atoll.report.breakdown import HeldOutTasks
from atoll.report.findings.history import History
from atoll.report.links import episodes_link
from atoll.report.stored import stored_episodes
from atoll.store.folder import RunFolder

MAX_LISTED = 1000
EXCERPT = 200  # characters of a prompt
# Only the latest steps are read, once they have this many episodes or sampled tokens.
MAX_EPISODES = 200_000
MAX_TOKENS = 20_000_000
MAX_STEPS_AT_URL = 50  # each is a download


@dataclass(frozen=True)
class Unsolved:
    env: str
    task_id: str
    prompt: str  # its end
    episodes: int  # those in the run folder that had no hint
    failed: int  # those of them that failed, and so were never graded
    link: str


@dataclass(frozen=True)
class NeverSolved:
    """In these `steps`, `count` out `of` the tasks that were tried were never solved without a hint."""

    count: int
    of: int
    steps: tuple[int, int]
    tasks: list[Unsolved]  # up to `MAX_LISTED`, with the most graded episodes first


@dataclass(slots=True)
class _Tally:
    prompt: str
    episodes: int = 0
    failed: int = 0
    solved: bool = False


Tallies = dict[tuple[str, str], _Tally]  # by environment and task


def never_solved(
    folder: RunFolder, run: History, held_out: HeldOutTasks, problems: list[str]
) -> dict[str, NeverSolved]:
    """Return the lists for "eval" and for "train", if the run has them. Unreadable files go into `problems`."""
    lists = {}
    # The viewer lists the episodes of all islands together, while these counts are of one.
    own = {"own": "yes"} if run.setting("islands") else {}
    if held_out.tasks:
        evaluations = list({event["step"]: event for event in run.evaluations}.values())
        lists["eval"] = _summary("eval", _held_out(evaluations, held_out), evaluations, own)
    steps = _latest_steps(folder, run)
    if steps:
        lists["train"] = _summary("train", _training(folder, steps, problems), steps, own)
    return lists


def _held_out(evaluations: Sequence[Event], held_out: HeldOutTasks) -> Tallies:
    """Of several copies of a task, the first is listed, and only if none was solved."""
    stored = [event for event in evaluations if event.get("file")]
    tallies = {}
    for copies in held_out.tasks:
        key = held_out.rows[copies[0]]
        tallies[key] = _Tally(
            held_out.prompts.get(key, "")[-EXCERPT:],
            episodes=sum(event["samples"] for event in stored),
            failed=sum(event["rewards"][copies[0]].count(None) for event in stored if "rewards" in event),
            solved=any(event["solved"][row] for event in evaluations for row in copies),
        )
    return tallies


def _latest_steps(folder: RunFolder, run: History) -> list[Event]:
    steps = [step for step in run.steps if step.get("file") and step["reward"] is not None]
    if is_url(folder.name):
        steps = steps[-MAX_STEPS_AT_URL:]
    first, episodes, tokens = len(steps), 0, 0
    while first > 0 and episodes < MAX_EPISODES and tokens < MAX_TOKENS:
        first -= 1
        episodes += steps[first].get("episodes", 0)
        tokens += steps[first].get("sampled_tokens", 0)
    return steps[first:]


def _training(folder: RunFolder, steps: Sequence[Event], problems: list[str]) -> Tallies:
    tallies: Tallies = {}
    for step in steps:
        try:
            heads = [episode.head for episode in stored_episodes(folder, step) if not episode.is_hinted]
        except UserError as error:
            problems.append(str(error))
            continue
        for head in heads:
            if head["status"] == "aborted":
                continue
            tally = tallies.setdefault((head["env"], head["task_id"]), _Tally(head["prompt"][-EXCERPT:]))
            tally.episodes += 1
            tally.failed += head["status"] == "failed"
            if head["success"]:
                tally.solved, tally.prompt = True, ""
    return tallies


def _summary(split: Split, tallies: Tallies, events: Sequence[Event], filters: dict[str, str]) -> NeverSolved:
    first, last = min(event["step"] for event in events), max(event["step"] for event in events)
    unsolved = [(key, tally) for key, tally in tallies.items() if not tally.solved]
    unsolved.sort(key=lambda entry: entry[1].failed - entry[1].episodes)
    tasks = []
    for (env, task), tally in unsolved[:MAX_LISTED]:
        link = episodes_link(
            split=split,
            first=first,
            last=last,
            env=env,
            counted="yes",
            tasks=json.dumps([task]),
            about=f"Only the task {task}",
            **filters,
        )
        tasks.append(Unsolved(env, task, tally.prompt, tally.episodes, tally.failed, link))
    return NeverSolved(len(unsolved), len(tallies), (first, last), tasks)
