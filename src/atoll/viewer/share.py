"""One file to share: a run, its islands, and as many of its episodes as fit."""

import base64
import json
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

from atoll.core.errors import UserError
from atoll.core.settings import is_url
from atoll.store.folder import ISLANDS, RunFolder, refuse_a_runs_place
from atoll.viewer.episodes import Row, listed, load, locate, pairs, rows
from atoll.viewer.overview import overview
from atoll.viewer.page import page
from atoll.viewer.runs import Json, Run, readable, summary
from atoll.viewer.transcript import image, images, transcript

EPISODES = 400
BYTES = 10 * 2**20  # of episodes and their images


def write(folder: RunFolder, out: Path | None) -> Path:
    out = out or Path(f"{name_of(folder)}.html")
    try:
        if out.is_file() and out.stat().st_size and not _is_a_report(out):
            raise UserError(f"{out} exists, and is not an earlier report: choose another --out")
        refuse_a_runs_place(out)
        out.write_text(share(folder), "utf-8")
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}") from None
    return out


def _is_a_report(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(4096)
    return start.lower().startswith(b"<!doctype html>") and b"<title>atoll</title>" in start


def share(folder: RunFolder) -> str:
    with readable(folder.name):
        run = Run(name_of(folder), folder)
        runs = [run, *(Run(f"{run.name}/{ISLANDS}/{name_of(each)}", each) for each in folder.islands())]
        shared = {
            "runs": [{"name": each.name, "stamp": ""} | summary(each) for each in runs],
            "run": {each.name: overview(each) for each in runs},
        }
        return page(shared | _sample(run))


def name_of(folder: RunFolder) -> str:
    return folder.name.rstrip("/").rpartition("/")[2] if is_url(folder.name) else folder.path.resolve().name


def _sample(run: Run) -> Json:
    problems: list[str] = []

    def sound(file: str) -> list[Row]:
        try:
            return rows(run, file)
        except UserError as error:
            problems.append(str(error))
            return []

    try:
        paired = pairs(run)
    except UserError:  # its files are then among those that `sound` is asked for
        paired = {"tasks": []}
    kept: Json = {}
    pictures: dict[str, str] = {}
    room, misses = BYTES, 0
    for group in _groups(run, paired["tasks"], sound):
        new = {at: transcript(run, at) for at in group if at not in kept}
        shown = {}
        for name in images(new) - set(pictures):
            with suppress(UserError):
                shown[name] = f"data:image/png;base64,{base64.b64encode(image(run, name)).decode()}"
        if (size := len(json.dumps([new, shown]))) <= room and len(kept) + len(new) <= EPISODES:
            kept, pictures, room = kept | new, pictures | shown, room - size
        elif (misses := misses + 1) == 20:
            break
    order = {file: number for number, file in enumerate(reversed(run.stored))}
    found = sorted((locate(run, at) for at in kept), key=lambda row: (order[row.file], row.start))
    paired["tasks"] = [task for task in paired["tasks"] if all(at in kept for at in _places(task))]
    listing = {"rows": [listed(row, load(run, row)) for row in found], "problems": sorted(set(problems))[:5]}
    return listing | {"episode": kept, "images": pictures, "pairs": paired}


def _groups(run: Run, tasks: list[Json], sound: Callable[[str], list[Row]]) -> Iterator[list[str]]:
    """Held-out tasks with all their episodes, in turn with failed episodes and others. All are drawn at random."""
    draw = random.Random(0)
    files = [file for file, event in run.stored.items() if event["type"] != "eval" or not tasks]
    failing = [file for file, event in run.stored.items() if event.get("failures")][-5:]
    failed = [[row.at] for file in failing for row in sound(file) if row.outcomes[0] == "failed"]
    others = [[row.at] for file in draw.sample(files, min(len(files), 50)) for row in sound(file)]
    kinds = [draw.sample(each, len(each)) for each in ([*map(_places, tasks)], failed, others)]
    return filter(None, chain.from_iterable(zip_longest(kinds[0], kinds[1][:20], kinds[2][::2], kinds[2][1::2])))


def _places(task: Json) -> list[str]:
    return [episode["at"] for side in ("before", "after") for episode in task[side]]
