"""Find the teacher of a distillation, and check that its token ids mean the same as the student's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from atoll.config.models import find_model
from atoll.core.errors import UserError, describe


@dataclass(frozen=True)
class TeacherFiles:
    folder: Path
    vocabulary: int  # the size of the student's. Models pad their output layers beyond it, each in its own way.

    @classmethod
    def find(cls, name: str, student: Path, weights: bool) -> Self:
        student_ids = _vocabulary(student)
        teacher_ids = _vocabulary(find_model(name, weights=False).folder)
        different = [token for token, id in student_ids.items() if teacher_ids.get(token) != id]
        if different:
            example = min(different, key=student_ids.__getitem__)
            raise UserError(
                f"algorithm.teacher: {name} has another vocabulary than the student. {len(different):,} of "
                f"{len(student_ids):,} tokens differ, such as {example!r}. Choose a teacher of the same family"
            )
        return cls(find_model(name, weights).folder, len(student_ids))


def _vocabulary(folder: Path) -> dict[str, int]:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(f"{folder} has no usable tokenizer.json: {describe(error)}") from None
