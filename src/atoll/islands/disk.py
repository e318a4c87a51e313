"""Vectors that an island keeps on disk. Each is as large as a part of the model, and is needed once in many steps."""

import tempfile
import weakref
from pathlib import Path

import numpy as np

from atoll.islands import codec

_VALUE_BYTES = 4


class DiskVector:
    """An fp32 vector that starts as zeros. Only one thread at a time may use it.

    Its file has no name, so nothing is left in `folder` however the process ends.
    """

    def __init__(self, size: int, folder: Path | None) -> None:
        self.size = size
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lasts as long as the vector)
        weakref.finalize(self, self._file.close)
        self._file.truncate(size * _VALUE_BYTES)

    def __getitem__(self, span: slice) -> np.ndarray:
        """Return a copy of these values."""
        start, stop, _ = span.indices(self.size)
        values = np.empty(stop - start, np.float32)
        self._file.seek(start * _VALUE_BYTES)
        self._file.readinto(values.data)
        return values

    def __setitem__(self, span: slice, values: np.ndarray) -> None:
        start, stop, _ = span.indices(self.size)
        assert values.shape == (stop - start,) and values.dtype == np.float32
        self._file.seek(start * _VALUE_BYTES)
        self._file.write(values.data)

    def digest(self) -> str:
        return codec.digest(self[span] for span in codec.pieces(self.size))
