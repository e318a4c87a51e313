"""Keep the Python objects that a recipe was given, and give each a reference that `plugins.load` understands.

A reference such as `python.3fa9c2d1:correct` has the form of `package.module:name`, so the rest of atoll treats a
lambda or a list of rows as it does code in a module. No object is ever written to a run's folder, since it may have
captured a credential. Other processes of the run get a pickled copy.
"""

import functools
import mmap
import os
import pickle
import re
import secrets
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from atoll.core import credentials, pickling
from atoll.core.errors import UserError
from atoll.core.fingerprint import credentials_of, fingerprint

INHERITED = "ATOLL_OBJECTS_FD"  # the variable that gives a child process the file descriptor of the objects
_REFERENCE = re.compile(r"python\.[0-9a-f]{8}:\w+")
_BY_CONTENT = re.compile(r"python\.[0-9a-f]{32}:\w+")


class _Description(NamedTuple):
    name: str  # what messages call the object
    fingerprint: str | None  # rows have none, since each task is hashed as it is read


@dataclass(eq=False)
class Objects:
    """The objects of one recipe, by reference. They can be found for as long as the recipe holds on to this."""

    descriptions: dict[str, _Description] = field(default_factory=dict)
    _values: dict[str, Any] = field(default_factory=dict)
    _packed: bytes | None = None  # in another process, the values until they are first used
    _copies: dict[frozenset[str], bytes] = field(default_factory=dict)  # by the references that each has

    def add_code(self, code: Any) -> str:
        """Keep a function, a class or an instance, and return its reference."""
        credentials.learn(credentials_of(code))
        found = fingerprint(code)
        name = name_of(code)
        return self._add(code, name, _Description(name, _before_run.get(found, found)))

    def add_rows(self, rows: Any, key: str) -> str:
        """Keep the rows of the recipe's `key`, or a function that yields them, and return the reference."""
        credentials.learn(credentials_of(rows) if callable(rows) else ())
        return self._add(rows if callable(rows) else functools.partial(iter, rows), "rows", _Description(key, None))

    def _add(self, value: Any, name: str, description: _Description) -> str:
        # It is random, so that a stored recipe never finds the objects of another.
        reference = f"python.{secrets.token_hex(4)}:{name}"
        self.descriptions[reference] = description
        self._values[reference] = value
        _owners[reference] = self
        return reference

    def keep_only(self, references: Collection[str]) -> None:
        """Forget the other objects, which overrides have replaced."""
        for reference in self.descriptions.keys() - set(references):
            del self.descriptions[reference]
            self._values.pop(reference, None)

    def get(self, reference: str) -> Any:
        with _unpacking:
            if self._packed:
                self._values = pickling.unpack(self._packed)
                self._packed = None
                for code in self._code:
                    credentials.learn(credentials_of(self._values[code]))
        return self._values[reference]

    @property
    def _code(self) -> list[str]:
        return [reference for reference, description in self.descriptions.items() if description.fingerprint]

    def note_state(self) -> None:
        """Note what a run has made of the objects, so that the next run does not take that for an edit.

        A fingerprint leaves out the state that can be seen in the code. This covers the rest, such as a list that is
        changed under another name.
        """
        for reference in self._code:
            at_start = self.descriptions[reference].fingerprint
            if at_start and reference in self._values:
                _before_run[fingerprint(self._values[reference])] = at_start

    # Copies for other processes

    def pack(self, with_rows: bool) -> bytes:
        """Return the pickled objects, as they were when this was first called. Raises `UserError`.

        That is before the run, which may give them what cannot be pickled, such as a client that is made on first use.
        """
        references = frozenset(self.descriptions if with_rows else self._code)
        if references not in self._copies:
            names = {reference: self.descriptions[reference].name for reference in references}
            self._copies[references] = pickling.pack({reference: self.get(reference) for reference in names}, names)
        return self._copies[references]

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's processes need no rows, since they are sent one task at a time."""
        return _receive, (self.descriptions, self.pack(with_rows=False) if self.descriptions else None)

    def __deepcopy__(self, memo: object) -> "Objects":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Objects) and self.descriptions == other.descriptions

    @contextmanager
    def for_child(self) -> Iterator[tuple[dict[str, str], list[int]]]:
        """Yield the environment variables and file descriptors with which a child process inherits the objects."""
        if not self.descriptions:
            yield {}, []
            return
        with tempfile.TemporaryFile() as file:  # it has no name, so nothing is left of it after a kill
            pickle.dump((self.descriptions, self.pack(with_rows=True)), file)
            file.flush()
            yield {INHERITED: str(file.fileno())}, [file.fileno()]

    @staticmethod
    def inherited() -> "Objects":
        """Return the objects that the parent process passed on with `for_child`. Usually there are none."""
        descriptor = os.environ.pop(INHERITED, None)
        if descriptor is None:
            return Objects()
        # The children share the file's position, so it is mapped and not read.
        with mmap.mmap(int(descriptor), 0, access=mmap.ACCESS_READ) as content:
            return _receive(*pickle.loads(content))


_owners: WeakValueDictionary[str, Objects] = WeakValueDictionary()  # by reference
_before_run: dict[str, str] = {}  # for the fingerprint of an object after a run, the one that it had before
_unpacking = threading.RLock()


def is_object(reference: object) -> bool:
    return isinstance(reference, str) and bool(_REFERENCE.fullmatch(reference))


def find(reference: str) -> Any:
    """Return the object that a reference names. Raises `UserError`."""
    if reference not in _owners:
        raise UserError(
            f"{reference} stands for an object that was given to atoll in Python, and a run does not store those. "
            "Run that script or notebook again, or name a file in its place"
        )
    return _owners[reference].get(reference)


def with_names(text: str) -> str:
    """Replace each reference in a message by the name that the user knows the object by."""

    def name(match: re.Match[str]) -> str:
        description = _description(match[0])
        return description.name if description else match[0]

    return _REFERENCE.sub(name, text)


def by_content(text: str) -> str:
    """Turn a reference into a form that is the same in every process for the same code. Return other text as it is."""
    description = _description(text)
    if not description:
        return text
    return f"python.{description.fingerprint or 'given'}:{text.partition(':')[2]}"


def is_by_content(value: object) -> bool:
    return isinstance(value, str) and bool(_BY_CONTENT.fullmatch(value))


def name_of(code: Any) -> str:
    """Return the name of a function, or else of its class, as an identifier."""
    while isinstance(code, functools.partial) and not hasattr(code, "__name__"):
        code = code.func
    name = getattr(code, "__name__", None)
    name = name if isinstance(name, str) else type(code).__name__
    word = re.sub(r"\W+", "_", name.strip("<>"))
    return word if re.match("[A-Za-z_]", word) else f"_{word}"


def _description(reference: str) -> _Description | None:
    owner = _owners.get(reference)
    return owner.descriptions.get(reference) if owner else None


def _receive(descriptions: dict[str, _Description], packed: bytes | None) -> Objects:
    """Make the objects of another process known here. A process that has them already keeps its own."""
    known = next((_owners[reference] for reference in descriptions if reference in _owners), None)
    received = known or Objects(descriptions, _packed=packed)
    _owners.update(dict.fromkeys(descriptions, received))
    return received
