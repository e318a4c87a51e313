"""Read a run's episode files for a report: one line at a time, and parsing no more of each than is needed."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from atoll.core.errors import UserError
from atoll.core.records import Event
from atoll.core.settings import is_url
from atoll.store.folder import RunFolder

Json = dict[str, Any]
_TURNS = b',"turns":['  # this cannot occur inside a JSON string, where its quotes would be escaped
# These lists are most of a file, and a report needs none of them.
_NUMBERS = re.compile(rb'"(?:new_ids|logprobs|advantages)":\[[-+.,0-9e]*\]')


@dataclass
class Stored:
    """A root episode as it is stored. `head` has the fields that come before its turns."""

    head: Json
    lines: list[bytes] = field(repr=False)  # its own, and then those of its descendants

    @property
    def is_hinted(self) -> bool:
        # Its row may have a `hint` too, so the quick search can only rule one out.
        return b',"hint":"' in self.lines[0] and self.tree()[0].get("hint") is not None

    @property
    def is_graded(self) -> bool:
        return self.head["status"] == "ok" and self.head["reward"] is not None

    def tree(self) -> list[Json]:
        """Return the root and its descendants, without their prompts' ids and their log-probabilities."""
        return [json.loads(_NUMBERS.sub(b'"left_out":0', line)) for line in self.lines]


def stored_episodes(folder: RunFolder, event: Event) -> Iterator[Stored]:
    """Yield the root episodes of a step or an evaluation.

    Raises `UserError` if the file is missing or was changed. That may come after the last episode, so use none of
    them before the end.
    """
    damaged = UserError(f"{event['file']} is damaged or was edited, so its episodes are left out")
    digest = hashlib.sha256()
    root = None
    with _open(folder, event["file"]) as file:
        for raw in file:
            line = raw.rstrip(b"\r\n")  # copying the file may have changed its line endings
            digest.update(line)
            digest.update(b"\n")
            try:
                head = json.loads(line[: line.index(_TURNS)].decode() + "}")
            except (ValueError, RecursionError):
                raise damaged from None
            if root and head.get("parent"):
                root.lines.append(line)
                continue
            if root:
                yield root
            root = Stored(head, [line])
    if digest.hexdigest() != event["sha256"]:
        raise damaged
    if root:
        yield root


def task_row(root: Json) -> Json | None:
    """Return the row of an episode's task, or None if the run is from before rows were stored."""
    return root.get("row") or None


def _open(folder: RunFolder, name: str) -> BinaryIO:
    if is_url(folder.name):
        try:
            return io.BytesIO(folder.file(name))
        except UserError as error:
            raise UserError(f"{name} cannot be read ({error}), so its episodes are left out") from None
    path = Path(os.path.realpath(folder.path / name))
    if not path.is_relative_to(os.path.realpath(folder.path)) or not path.is_file():
        raise UserError(f"{name} is not in the run's folder, so its episodes are left out")
    try:
        return path.open("rb", buffering=2**20)
    except OSError as error:
        raise UserError(f"{name} cannot be read ({error.strerror}), so its episodes are left out") from None
