"""Write the viewer as one HTML file to share. It has a run, its islands, and as many of its episodes as fit."""

import base64
import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

from atoll.core.errors import UserError
from atoll.core.settings import is_url
from atoll.store.folder import ISLANDS, RunFolder, refuse_a_runs_place
from atoll.viewer import learned
from atoll.viewer.episodes import groups_of, pairs, shared_entries
from atoll.viewer.index import Row, load, locate, rows_of
from atoll.viewer.overview import overview
from atoll.viewer.page import page
from atoll.viewer.runs import Json, Run, read_errors, summary
from atoll.viewer.text_search import passages
from atoll.viewer.transcript import image, image_hashes, transcript

MAX_EPISODES = 400
MAX_BYTES = 10 * 2**20  # of episodes and their images
MAX_OF_A_GROUP = 16  # rollouts
MAX_MISFITS = 20  # the search for more episodes ends once this many did not fit


def write_report(folder: RunFolder, out: Path | None) -> Path:
    """Write the file, and return its path. Only an empty file or an earlier report is overwritten."""
    out = out or Path(f"{_run_name(folder)}.html")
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
    """Return the page with its data embedded."""
    with read_errors(folder.name):
        name = _run_name(folder)
        others = {_run_name(island): island for island in folder.islands()}
        folders = {"0": folder} | others if others and "0" not in others else {}
        islands = [_as_it_is_now(f"{name}/{ISLANDS}/{number}", island) for number, island in folders.items()]
        run = _as_it_is_now(name, folder, islands)
        runs = [run, *islands]
        shared = {
            "runs": [{"name": shown.name, "stamp": ""} | summary(shown) for shown in runs],
            "run": {shown.name: overview(shown, whole_paths=False) for shown in runs},
        }
        return page(shared | _sample(run))


def _as_it_is_now(name: str, folder: RunFolder, islands: Sequence[Run] = ()) -> Run:
    """A file cannot say that a run is under way, since it is read later. It can say that one was killed."""
    return Run(name, folder, None if folder.in_use else folder.in_use, islands)


def _run_name(folder: RunFolder) -> str:
    return folder.name.rstrip("/").rpartition("/")[2] if is_url(folder.name) else folder.path.resolve().name


def _sample(run: Run) -> Json:
    """Choose the episodes to embed, and return them with their list entries and images."""
    problems: set[str] = set()

    def rows_if_readable(file: str) -> list[Row]:
        try:
            return rows_of(run, file)
        except UserError as error:
            problems.add(str(error))
            return []

    try:
        paired = pairs(run)
    except UserError:  # `_candidates` then reads the evaluations' files, and so reports the problem
        paired = {"tasks": []}
    answers = learned.shared(run)
    examples = [[at] for at in learned.examples_in(run, answers)]
    transcripts, images = _take_what_fits(run, chain(examples, _candidates(run, paired["tasks"], rows_if_readable)))
    paired["tasks"] = [task for task in paired["tasks"] if all(at in transcripts for at in _addresses(task))]

    latest_first = {file: number for number, file in enumerate(reversed(run.episode_files))}
    rows = sorted((locate(run, at) for at in transcripts), key=lambda row: (latest_first[row.file], row.start))
    return {
        "rows": shared_entries(run, rows),
        "problems": sorted(problems)[:5],
        "episode": transcripts,
        "images": images,
        "pairs": paired,
        "figures": learned.figures_in(run, answers, {row.id for row in rows}),
        **answers,
    }


def _candidates(run: Run, tasks: list[Json], read_rows: Callable[[str], list[Row]]) -> Iterator[list[str]]:
    """Yield lists of episode addresses, each of which is to be embedded whole or not at all.

    They take turns: all the episodes of a held-out task, a failed episode, and two other episodes. Each kind comes in
    random order, but a group's rollouts come one after another, so that they can be compared.
    """
    rng = random.Random(0)
    files = [file for file, event in run.episode_files.items() if event["type"] != "eval" or not tasks]
    files_with_failures = [file for file, event in run.episode_files.items() if event.get("failures")][-5:]
    held_out = [_addresses(task) for task in tasks]
    failed = [[row.at] for file in files_with_failures for row in read_rows(file) if row.outcomes[0] == "failed"]
    groups = [group for file in rng.sample(files, min(len(files), 50)) for group in groups_of(read_rows(file))]
    held_out, failed = (rng.sample(kind, len(kind)) for kind in (held_out, failed))
    others = [[row.at] for group in rng.sample(groups, len(groups)) for row in group[:MAX_OF_A_GROUP]]
    for one_of_each in zip_longest(held_out, failed[:20], others[::2], others[1::2]):
        yield from (addresses for addresses in one_of_each if addresses)


def _take_what_fits(run: Run, candidates: Iterator[list[str]]) -> tuple[Json, dict[str, str]]:
    """Return the transcripts by address, and their images as data URLs by hash."""
    transcripts: Json = {}
    images: dict[str, str] = {}
    bytes_left = MAX_BYTES
    misfits = 0
    for addresses in candidates:
        new_transcripts = {at: transcript(run, at) for at in addresses if at not in transcripts}
        new_images = {}
        for name in image_hashes(new_transcripts) - set(images):
            with suppress(UserError):
                new_images[name] = f"data:image/png;base64,{base64.b64encode(image(run, name)).decode()}"
        searchable = [passages(load(run, locate(run, at))) for at in new_transcripts]
        size = len(json.dumps([new_transcripts, new_images, searchable]))
        if size <= bytes_left and len(transcripts) + len(new_transcripts) <= MAX_EPISODES:
            transcripts |= new_transcripts
            images |= new_images
            bytes_left -= size
        else:
            misfits += 1
            if misfits == MAX_MISFITS:
                break
    return transcripts, images


def _addresses(task: Json) -> list[str]:
    return [episode["at"] for side in ("before", "after") for episode in task[side]]
