"""Find the model that teaches, and check that its token ids mean what the student's do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from atoll.core.errors import UserError, describe
from atoll.model.settings import fetch


@dataclass(frozen=True)
class TeacherFiles:
    folder: Path
    vocabulary: int  # the ids below this are the student's. Models pad their output layers beyond it, each its own way.

    @classmethod
    def find(cls, name: str, student: Path, weights: bool) -> Self:
        ours, theirs = _vocabulary(student), _vocabulary(fetch(name, weights=False))
        if different := sorted((id, token) for token, id in ours.items() if theirs.get(token) != id):
            raise UserError(
                f"algorithm.teacher: {name} has another vocabulary than the student. {len(different):,} of "
                f"{len(ours):,} tokens differ, such as {different[0][1]!r}. Choose a teacher of the same family"
            )
        return cls(fetch(name, weights), len(ours))


def _vocabulary(folder: Path) -> dict[str, int]:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(f"{folder} has no usable tokenizer.json: {describe(error)}") from None
