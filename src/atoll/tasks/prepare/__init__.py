"""`atoll data prepare`: clean, filter and split task sets. Rows wait on disk, and only their hashes in memory."""

import gc
import json
import multiprocessing
import os
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError
from atoll.core.records import excerpt
from atoll.tasks.columns import Columns
from atoll.tasks.prepare.choose import SIDES, Entry, cap, drop_duplicates, split
from atoll.tasks.prepare.rows import Reader, Row
from atoll.tasks.prepare.write import Writer, encode

BATCH = 10_000  # rows in memory at once
LARGE = 8 << 20  # bytes: under this, a second process costs more than it saves
Batch = tuple[list[str], Any]  # where each row came from, and their table


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str] = field(default_factory=dict)
    same: Sequence[str] = ()  # the columns that make a task the one that it is
    eval_share: float = 0.1
    caps: Mapping[str, int] = field(default_factory=dict)  # by environment; "" is for the rest
    difficulty: Sequence[str] = ()
    rates: Mapping[tuple[str, str], float] | None = None  # by task id and excerpt, since two sets may share ids
    band: tuple[float, float] = (0, 1)
    seed: int = 0


@dataclass
class Outcome:
    read: int = 0
    kept: Counter[tuple[str, str]] = field(default_factory=Counter)  # by environment and side
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, str] = field(default_factory=dict)  # of each reason, the first
    renamed: int = 0  # ids that two tasks had


def prepare(sources: Sequence[str], draft: Path, home: Path, options: Options) -> Outcome:
    """Write into `draft`, which will be at `home`. Raises `UserError`."""
    large = all(map(os.path.isfile, sources)) and sum(map(os.path.getsize, sources)) >= LARGE
    spools = [draft / f".rows-{number}" for number in range(1 + large)]
    with _no_collection(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        others = [process.submit(_read, sources, home, options, spools, BATCH, each) for each in range(1, len(spools))]
        readers, shares = zip(
            _read(sources, home, options, spools, BATCH, 0), *(each.result() for each in others), strict=True
        )
        readers[0].finish(readers[1:])
        entries = [Entry(*each) for batch in _in_turn(shares) for each in batch]
        del shares, others
        renamed = drop_duplicates(entries)
        envs = [*dict.fromkeys(entry.env for entry in entries if not entry.fate)]
        if unknown := options.caps.keys() - {"", *envs}:
            raise UserError(f"--cap names {min(unknown)!r}, but the environments are {', '.join(envs):.300}")
        cap(entries, options.caps)
        split(entries, options.eval_share)
        outcome = _write(_in_turn([*map(_batches, spools)]), entries, Writer(draft, readers[0].kinds, envs))
    outcome.renamed = renamed
    return outcome


def _read(
    sources: Sequence[str], home: Path, options: Options, spools: list[Path], size: int, turn: int
) -> tuple[Reader, list[list[tuple[Any, ...]]]]:
    """Processes take batches in turn. Each scans the whole file, which costs less than passing rows between them."""
    reader, batches = Reader(Columns(options.columns), options.same, options.difficulty, options.seed, home), []
    rows = reader.rows(sources, lambda number: number // size % len(spools) == turn)
    with _no_collection(), spools[turn].open("wb") as spool:
        while batch := list(islice(rows, size)):
            batches.append([(r.data.get("id"), r.env, r.family, r.rank, r.reason, _unfit(r, options)) for r in batch])
            table = encode([{} if row.reason else row.data for row in batch], reader.kinds)
            pickle.dump(([row.place for row in batch], table), spool)
    return reader, batches


def _in_turn(shares: Sequence[Iterable[Any]]) -> Iterator[Any]:
    return (batch for batches in zip_longest(*shares) for batch in batches if batch)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Rows hold no cycles, and each pass of the collector would walk every entry so far."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _unfit(row: Row, options: Options) -> str:
    if options.rates is None or not row.task:
        return ""
    if (rate := options.rates.get((row.task.id, excerpt(row.task)))) is None:
        return "pass rate not measured"
    return "pass rate too low" if rate < options.band[0] else "pass rate too high" if rate > options.band[1] else ""


def _write(batches: Iterator[Batch], entries: list[Entry], writer: Writer) -> Outcome:
    outcome, waiting = Outcome(len(entries)), iter(entries)
    with writer, open(os.path.join(writer.folder, "dropped.jsonl"), "w", encoding="utf-8") as log:
        for places, table in batches:
            batch = [*islice(waiting, len(places))]
            for place, entry in zip(places, batch, strict=True):
                if entry.fate in SIDES:
                    outcome.kept[entry.env, entry.fate] += 1
                else:
                    reason, _, detail = entry.fate.partition(": ")
                    outcome.dropped[reason] += 1
                    outcome.examples.setdefault(reason, f"{place}: {detail}" if detail else place)
                    log.write(json.dumps({"place": place, "id": entry.id, "reason": entry.fate}) + "\n")
            writer.write(table, batch)
    return outcome


def _batches(spool: Path) -> Iterator[Batch]:
    with spool.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)  # this command wrote it a moment ago
    spool.unlink()
