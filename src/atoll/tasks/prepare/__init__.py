"""`atoll data prepare`: clean, filter and split task sets.

It makes two passes, so that a set need not fit in memory. The first pass reads the rows into temporary files, and
keeps only a small `Entry` for each. The entries decide which rows are kept, and the second pass writes those rows.
"""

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
from typing import Any, NamedTuple

from atoll.core.errors import UserError
from atoll.core.records import excerpt
from atoll.tasks.columns import Columns
from atoll.tasks.prepare.choose import SPLITS, Entry, assign_splits, drop_duplicates, drop_over_cap
from atoll.tasks.prepare.rows import Reader, Row
from atoll.tasks.prepare.write import Writer, to_table

BATCH_ROWS = 10_000  # rows in memory at once
PARALLEL_BYTES = 8 << 20  # for less input than this, a second process costs more than it saves


@dataclass(frozen=True)
class Options:
    """The command's flags."""

    columns: Mapping[str, str] = field(default_factory=dict)
    same: Sequence[str] = ()  # rows that agree in these columns are duplicates
    eval_share: float = 0.1
    caps: Mapping[str, int] = field(default_factory=dict)  # the most tasks of each environment; "" is the default
    difficulty: Sequence[str] = ()  # the labels to keep
    # The measured pass rates. The key is a task's id and its excerpt, since two sets may share ids.
    rates: Mapping[tuple[str, str], float] | None = None
    band: tuple[float, float] = (0, 1)  # the lowest and the highest pass rate to train on
    seed: int = 0


@dataclass
class Outcome:
    """The counts that the command prints."""

    read: int = 0
    kept: Counter[tuple[str, str]] = field(default_factory=Counter)  # by environment and split
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, str] = field(default_factory=dict)  # the first row that was dropped for each reason
    renamed: int = 0  # tasks that got a new id, since another task had theirs


class _Batch(NamedTuple):
    """Some rows, as they wait in a temporary file."""

    places: list[str]  # each row's file and line
    table: Any


class _Shard(NamedTuple):
    """What one process found in its share of the rows."""

    reader: Reader
    # For each batch, the fields of each row's `Entry`. Tuples are quicker to send between processes.
    entry_fields: list[list[tuple[Any, ...]]]


def prepare(sources: Sequence[str], draft: Path, out: Path, options: Options) -> Outcome:
    """Write the prepared set into the folder `draft`, which the caller then renames to `out`. Raises `UserError`."""
    is_large = all(map(os.path.isfile, sources)) and sum(map(os.path.getsize, sources)) >= PARALLEL_BYTES
    temp_files = [draft / f".rows-{shard}" for shard in range(2 if is_large else 1)]
    with _gc_paused(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        reader, entries = _read_all(sources, out, options, temp_files, pool)

        renamed = drop_duplicates(entries)
        envs = list(dict.fromkeys(entry.env for entry in entries if not entry.decision))
        if unknown := options.caps.keys() - {"", *envs}:
            raise UserError(f"--cap names {min(unknown)!r}, but the environments are {', '.join(envs):.300}")
        drop_over_cap(entries, options.caps)
        assign_splits(entries, options.eval_share)

        batches = _interleave([_load_batches(path) for path in temp_files])
        outcome = _write(batches, entries, Writer(draft, reader.column_kinds, envs))
    outcome.renamed = renamed
    return outcome


def _read_all(
    sources: Sequence[str], out: Path, options: Options, temp_files: list[Path], pool: ProcessPoolExecutor
) -> tuple[Reader, list[Entry]]:
    """Read one shard for each temporary file: the first in this process, and the others in the pool."""
    arguments = (sources, out, options, temp_files, BATCH_ROWS)
    futures = [pool.submit(_read_shard, *arguments, shard) for shard in range(1, len(temp_files))]
    first = _read_shard(*arguments, 0)
    others = [future.result() for future in futures]
    first.reader.finish([shard.reader for shard in others])
    batches = _interleave([shard.entry_fields for shard in (first, *others)])
    return first.reader, [Entry(*fields) for batch in batches for fields in batch]


def _read_shard(
    sources: Sequence[str], out: Path, options: Options, temp_files: list[Path], batch_rows: int, shard: int
) -> _Shard:
    """Read this shard's batches into its temporary file. The shards take batches in turn.

    Each process scans the whole input, which costs less than passing rows between processes.
    """
    reader = Reader(Columns(options.columns), options.same, options.difficulty, options.seed, out)
    rows = reader.rows(sources, lambda number: number // batch_rows % len(temp_files) == shard)
    entry_fields = []
    with _gc_paused(), temp_files[shard].open("wb") as file:
        while batch := list(islice(rows, batch_rows)):
            entry_fields.append([_entry_fields(row, options) for row in batch])
            table = to_table([{} if row.drop_reason else row.data for row in batch], reader.column_kinds)
            pickle.dump(_Batch([row.place for row in batch], table), file)
    return _Shard(reader, entry_fields)


def _entry_fields(row: Row, options: Options) -> tuple[Any, ...]:
    problem = _pass_rate_problem(row, options)
    return row.data.get("id"), row.env, row.question_hash, row.task_hash, row.drop_reason, problem


def _pass_rate_problem(row: Row, options: Options) -> str:
    if options.rates is None or not row.task:
        return ""
    rate = options.rates.get((row.task.id, excerpt(row.task)))
    lowest, highest = options.band
    if rate is None:
        return "pass rate not measured"
    if rate < lowest:
        return "pass rate too low"
    if rate > highest:
        return "pass rate too high"
    return ""


def _interleave(shards: Sequence[Iterable[Any]]) -> Iterator[Any]:
    """Take a batch from each shard in turn, which restores the order of the input."""
    return (batch for batches in zip_longest(*shards) for batch in batches if batch)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector. Rows hold no cycles, and each collection would walk every entry so far."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _load_batches(temp_file: Path) -> Iterator[_Batch]:
    with temp_file.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)  # this is safe, since the command wrote the file a moment ago
    temp_file.unlink()


def _write(batches: Iterator[_Batch], entries: list[Entry], writer: Writer) -> Outcome:
    """Write the rows that are kept, and list the others in dropped.jsonl."""
    outcome = Outcome(read=len(entries))
    remaining = iter(entries)
    with writer, open(writer.folder / "dropped.jsonl", "w", encoding="utf-8") as log:
        for batch in batches:
            batch_entries = list(islice(remaining, len(batch.places)))
            for place, entry in zip(batch.places, batch_entries, strict=True):
                if entry.decision in SPLITS:
                    outcome.kept[entry.env, entry.decision] += 1
                else:
                    reason, _, detail = entry.decision.partition(": ")
                    outcome.dropped[reason] += 1
                    outcome.examples.setdefault(reason, f"{place}: {detail}" if detail else place)
                    log.write(json.dumps({"place": place, "id": entry.id, "reason": entry.decision}) + "\n")
            writer.write(batch.table, batch_entries)
    return outcome
