"""List and search a run's episodes, of which there may be very many.

The list's parameters are the same in the page's address, `#run=NAME&tab=episodes&...`, and in a request to the server.
An episode is listed if it passes every one that is given, so a figure can link to just the episodes that it counted.

| Parameter | Keeps the episodes |
|---|---|
| `first`, `last` | of these steps and those between |
| `split` | of "train" or "eval" |
| `file` | of one step or evaluation, by its event's `file` |
| `env` | of one environment |
| `counted=yes` | that the curves count. See below |
| `unseen=yes` | of the held-out tasks that the report counts, which leaves out those that were also trained on |
| `task` | of the task with this id, or with these words in its prompt |
| `tasks` | of the tasks whose ids are in this JSON list, such as `["a","b"]` |
| `ids` | whose own ids are in this JSON list. Each island has the same ids, so this implies `own` |
| `figure` | that one of the report's figures counted, by the name that its `link` gives it. See learned.py |
| `own=yes` | of the run's own folder, and not of its other islands, as a `figure` is too |
| `group` | of one group |
| `least`, `most` | whose reward is in this range |
| `outcome` | with this label, such as "solved", "grader", "limit" or "child_limit", or that ended at this limit |
| `hinted`, `delegated` | that are so ("yes"), or are not ("no") |
| `judged` | that a judge scored ("yes"), was not asked about ("no"), or gave no score to ("failed") |
| `text` | with this text in a reply, a tool call or an observation, in any letter case |
| `within` | with `text` in "policy" (replies and tool calls), "calls" or "observations" only |
| `words=yes` | with `text` as whole words only |

`by=group` lists the groups of those episodes instead. In the page's address, `at` is the episode that is open, and
`about` says in words what `tasks` or `ids` have in common, such as "family is copy".

A curve's point links to its `split`, `first`, `last` and `env`, with `counted=yes`. That leaves out aborted and hinted
episodes, as a step's metrics do, and evaluations that were repeated or had other settings. It also gives each step the
same weight in the means, as a point of several steps does.
The mean of the verifier's rewards is then the point.
"""

import time
from collections.abc import Callable, Iterable
from operator import attrgetter
from statistics import fmean
from typing import Annotated, Literal, TypeVar

import pydantic
from pydantic import BaseModel, Field

from atoll.core.errors import UserError
from atoll.report.comparison import PER_ROW_KEYS
from atoll.report.pairs import distinct_tasks
from atoll.viewer.explanation import explanation
from atoll.viewer.index import Row, is_ready, load, locate, rows_of
from atoll.viewer.learned import episodes_of
from atoll.viewer.runs import READ_SECONDS, Json, Run
from atoll.viewer.text_search import Search, Within, passages

PAGE = 50  # episodes or groups
MAX_TEXT = 500  # characters of a search
MAX_DOTS = 16  # the rollouts whose outcomes a group's entry shows
MAX_ROLLOUTS = 128  # of a group that are shown side by side
AVERAGED = ("reward", "verified", "score", "taste")
# These fields of a `Row` go to the page unchanged.
NAMING_FIELDS = ("at", "file", "group", "step", "split", "task", "prompt")
FIELDS = (*NAMING_FIELDS, *AVERAGED, "id", "env", "outcomes", "limits", "hinted", "judged", "children")

Key = TypeVar("Key")
YesOrNo = Literal["yes", "no"]
Names = Annotated[set[str], pydantic.Json]


class Query(BaseModel):
    """The list's parameters. In a shared file, which has no server, static/listing.js applies them."""

    first: int | None = None
    last: int | None = None
    split: Literal["train", "eval"] | None = None
    file: str | None = None
    env: str | None = None
    counted: Literal["yes"] | None = None
    unseen: Literal["yes"] | None = None
    task: str | None = None
    tasks: Names | None = None
    ids: Names | None = None
    figure: str | None = None
    own: Literal["yes"] | None = None
    group: str | None = None
    least: float | None = None
    most: float | None = None
    outcome: str | None = None
    hinted: YesOrNo | None = None
    delegated: YesOrNo | None = None
    judged: Literal["yes", "no", "failed"] | None = None
    text: str = Field(default="", max_length=MAX_TEXT)
    within: Within = "all"
    words: Literal["yes"] | None = None
    by: Literal["group"] | None = None
    page: int = Field(default=0, ge=0)

    @property
    def search(self) -> Search | None:
        return Search.of(self.text, self.within, whole_words=bool(self.words))

    def files(self, run: Run) -> list[str]:
        """Return the episode files that can have a match, the latest first."""
        on_curves = files_on_curves(run)
        return [
            file
            for file, event in reversed(run.episode_files.items())
            if (self.first or 0) <= event["step"]
            and (self.last is None or event["step"] <= self.last)
            and self.split in (None, "eval" if event["type"] == "eval" else event.get("split", "train"))
            and self.file in (None, file)
            and (not self.counted or file in on_curves)
            and (not (self.own or self.figure or self.ids) or run.island_of(file) is run)
            and (not self.unseen or event["type"] == "eval")
        ]

    def filter(self, run: Run, rows: list[Row]) -> list[Row]:
        in_figure = episodes_of(run, self.figure) if self.figure else ()
        words = (self.task or "").lower()
        tests: list[tuple[object, Callable[[Row], bool]]] = [
            (self.env, lambda row: row.env == self.env),
            (self.counted, _is_measured),
            (self.task, lambda row: row.task == self.task or words in row.prompt.lower()),
            (self.tasks, lambda row: row.task in (self.tasks or ())),
            (self.ids, lambda row: row.id in (self.ids or ())),
            (self.figure, lambda row: row.id in in_figure),
            (self.group, lambda row: row.group == self.group),
            (self.least, lambda row: row.reward is not None and row.reward >= (self.least or 0)),
            (self.most, lambda row: row.reward is not None and row.reward <= (self.most or 0)),
            (self.outcome, lambda row: self.outcome in row.outcomes or self.outcome in row.limits),
            (self.hinted, lambda row: row.hinted == (self.hinted == "yes")),
            (self.delegated, lambda row: bool(row.children) == (self.delegated == "yes")),
            (self.judged, lambda row: row.judged == self.judged),
        ]
        for value, passes in tests:
            if value is not None:
                rows = [row for row in rows if passes(row)]
        return rows


def files_on_curves(run: Run) -> set[str]:
    """Return the file of each step, and of the last evaluation of each step that had the run's present settings."""
    if run.islands:
        return {run.path_to(island) + file for island in run.islands for file in files_on_curves(island)}
    settings = run.start.get("evaluation")
    latest = {
        (event["type"], event["step"]): file
        for file, event in run.episode_files.items()
        if event["type"] in ("step", "eval") and event.get("settings", settings) == settings
    }
    return set(latest.values())


def _is_measured(row: Row) -> bool:
    return not row.hinted and row.outcomes[0] != "aborted"


def unseen_groups(run: Run, file: str, env: str | None = None) -> dict[str, int]:
    """Return the groups of an evaluation that the report counts, each with a number that copies of a task share."""
    event = run.episode_files[file]
    if event["type"] != "eval":
        return {}
    alike = [other for other in run.events if other["type"] == "eval" and other["settings"] == event["settings"]]
    groups = groups_of(rows_of(run, file))  # one for each held-out row, in order
    rows = [number for number, group in enumerate(groups) if env in (None, group[0].env)]
    parts = [{key: [each[key][row] for row in rows] for key in PER_ROW_KEYS if key in each} for each in [event, *alike]]
    return {groups[rows[copy]][0].group: task for task, copies in enumerate(distinct_tasks(parts)) for copy in copies}


def search(run: Run, query: Query) -> Json:
    """Return a page of the matching episodes or groups, the latest first, and the figures of all that match.

    If reading takes too long, the answer covers only some files, and `unread` counts the rest. The page asks again.
    Such an answer has no `means`, since those of the latest steps alone would mislead.
    """
    files, text = query.files(run), query.search
    rows: list[Row] = []
    unseen: dict[str, dict[str, int]] = {}  # by file
    problems = []
    reading_seconds = 0.0
    # The first answer comes soon. Later ones read for longer, so that less of the time goes to answering.
    has_answered = bool(files) and is_ready(run, files[0], text)
    allowed_seconds = READ_SECONDS * (4 if has_answered else 1)
    unread = len(files)
    for file in files:
        # Files that are ready cost no time, so that each request gets further than the last.
        was_ready = is_ready(run, file, text)
        if not was_ready and reading_seconds > allowed_seconds:
            break
        started = time.monotonic()
        try:
            found = rows_of(run, file, text)
            if query.unseen:
                unseen[file] = unseen_groups(run, file, query.env)
                found = [row for row in found if row.group in unseen[file]]
            rows += found
        except UserError as error:
            problems.append(str(error))
        unread -= 1
        if not was_ready:
            reading_seconds += time.monotonic() - started

    matches = query.filter(run, rows)
    page = slice(query.page * PAGE, (query.page + 1) * PAGE)
    answer = {"count": len(matches), "unread": unread, "files": len(files), "problems": problems[:5]}
    if unread:
        answer["means"] = None
    elif query.counted:
        answer["means"] = _means(matches, lambda row: row.file)
    elif query.unseen:  # the report counts the copies of a task as one
        answer["means"] = _means(matches, lambda row: (row.file, unseen[row.file][row.group]))
    else:
        answer["means"] = _means(matches)
    if not query.by:
        return answer | {"rows": [list_entry(run, row, text) for row in matches[page]]}
    groups = groups_of(matches)
    return answer | {"rows": [_group_entry(run, group) for group in groups[page]], "groups": len(groups)}


def groups_of(rows: Iterable[Row]) -> list[list[Row]]:
    return [*_by(lambda row: (row.file, row.group), rows).values()]


def _by(key: Callable[[Row], Key], rows: Iterable[Row]) -> dict[Key, list[Row]]:
    found: dict[Key, list[Row]] = {}
    for row in rows:
        found.setdefault(key(row), []).append(row)
    return found


def _means(rows: list[Row], part_of: Callable[[Row], object] | None = None) -> Json:
    """Return the mean of each of `AVERAGED`, and the share of episodes that were solved. Each part weighs the same."""
    parts = [*_by(part_of, rows).values()] if part_of else [rows]
    means = {name: _mean([_mean(map(attrgetter(name), part)) for part in parts]) for name in AVERAGED}
    return means | {"solved": _mean([_mean(row.outcomes[0] == "solved" for row in part) for part in parts])}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def list_entry(run: Run, row: Row, text: Search | None = None) -> Json:
    """Return what the page shows of an episode in a list. With `text`, its `match` says where that was found."""
    tree = load(run, row)
    root = tree[0]
    texts = passages(tree)
    typed = [each.text for each in texts if each.kind != "observation" and not each.child]
    return {key: getattr(row, key) for key in FIELDS} | {
        "replies": [reply[:200] for reply in typed[:2] + typed[2:][-1:]] or [root["detail"] or ""],
        "skipped": max(0, len(typed) - 3),  # the replies between the second and the last
        "turns": len(root["turns"]),
        "advantage": root["advantage"],
        "not_trained": bool(explanation(run, row.file, root)["not_trained"]),
        "match": text.first_match(texts) if text else None,
    }


def shared_entries(run: Run, rows: list[Row]) -> list[Json]:
    """Return the list entries for a shared file, which also have what the page needs to filter and search them."""
    on_curves = files_on_curves(run)
    unseen = {file: unseen_groups(run, file) for file in {row.file for row in rows}}
    entries = []
    for row in rows:
        members = _members(run, row)
        entry = list_entry(run, row)
        entry["counted"] = row.file in on_curves and _is_measured(row)
        entry["unseen"] = row.group in unseen[row.file]
        entry["passages"] = passages(load(run, row))
        entries.append(entry | {"size": len(members), "number": members.index(row) + 1})
    return entries


def _members(run: Run, row: Row) -> list[Row]:
    return [other for other in rows_of(run, row.file) if other.group == row.group]


def _group_entry(run: Run, matching: list[Row]) -> Json:
    """Return what the page shows of a group in a list. It opens at the first of its rollouts that match."""
    members = _members(run, matching[0])
    return {key: getattr(matching[0], key) for key in NAMING_FIELDS} | {
        "size": len(members),
        "matching": len(matching),
        "dots": [member.outcomes[0] for member in members[:MAX_DOTS]],
        "reward": _mean([member.reward for member in members]),
    }


def group(run: Run, at: str, query: Query) -> Json:
    """Return the rollouts of an episode's group. A large group is cut to the part that has this episode."""
    row = locate(run, at)
    members = _members(run, row)
    matching = {each.start for each in query.filter(run, rows_of(run, row.file, query.search))}
    first = members.index(row) // MAX_ROLLOUTS * MAX_ROLLOUTS
    rollouts = [
        list_entry(run, member, query.search) | {"number": number, "matches": member.start in matching}
        for number, member in enumerate(members[first : first + MAX_ROLLOUTS], first + 1)
    ]
    return {"size": len(members), "means": _means(members), "rollouts": rollouts}


def pairs(run: Run) -> Json:
    """Return each held-out task's episodes under the base policy and under the latest policy that was evaluated.

    A task's `moved` is its change in successes. Tasks that gained come first, then those that lost, then the rest.
    `gained` and `lost` say whether the report counts it so, which it does not for a copy or a task that was trained on.
    """
    settings = run.start.get("evaluation")
    events = run.episode_files.values()
    evaluations = [event for event in events if event["type"] == "eval" and event["settings"] == settings]
    base = [event for event in evaluations if not event["step"]]
    if not base and run.report.gain is not None:
        # `eval --checkpoint` copies the base policy's figures from the training run, but not its episodes.
        return {"tasks": [], "elsewhere": True}
    if not base or len(base) == len(evaluations):
        return {"tasks": []}

    latest = max(reversed(evaluations), key=lambda event: event["step"])
    tasks: dict[tuple[str, str], Json] = {}
    for side, event in {"before": base[-1], "after": latest}.items():
        for row in rows_of(run, event["file"]):
            blank = {"env": row.env, "task": row.task, "prompt": row.prompt, "before": [], "after": [], "moved": 0}
            task = tasks.setdefault((row.env, row.task), blank)
            task[side].append({"at": row.at, "outcome": row.outcomes[0]})
            if row.outcomes[0] == "solved":
                task["moved"] += 1 if side == "after" else -1
    for change in ("gained", "lost"):
        counted = {(env, task) for env, figures in run.report.envs.items() for task in figures[change]}
        for key, task in tasks.items():
            task[change] = key in counted
    ordered = sorted(tasks.values(), key=lambda task: (not task["moved"], -task["moved"]))
    return {"tasks": ordered, "step": latest["step"]}
