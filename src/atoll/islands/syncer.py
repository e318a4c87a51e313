"""The syncer: who is there, when a round closes, and when the weights are final.

Only closed rounds are on disk. A contribution waits in memory, and its island sends it again if that is lost, so
every request may be repeated. An island that joins again is told its last step that counted, and sends only later ones.

A new run of the same recipe differs from the old one only in its run folders, so the syncer remembers each island's.
"""

import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError

from atoll.core import credentials
from atoll.core.errors import UserError, describe
from atoll.islands import codec
from atoll.islands.codec import Arrays
from atoll.islands.rounds import MAX_STALENESS, Contribution, Rounds
from atoll.islands.settings import IslandSettings
from atoll.islands.wire import Json, Message, Refused
from atoll.store.files import write_file

SILENT_SECONDS = 10.0  # after which an island is not counted as live
HUNG_UPDATES = 10  # times the longest update that an island may go without progress, on top of `timeout`
POLL_SECONDS = 2.0  # that a request may be held for an answer
MAX_FIELDS = 2**20  # bytes of a request beside its tensors
Count = Annotated[int, Field(ge=0, lt=2**53)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Size = Annotated[int, Field(gt=0, le=2**34, multiple_of=codec.BLOCK)]


class Request(BaseModel, extra="forbid"):
    verb: Literal["join", "beat", "push", "wait", "pull", "finish", "leave", "status", "stop"]
    island: Count = 0
    session: str = ""  # of the island's process
    folder_id: str = ""  # of the island's run folder
    has_trained: bool = False  # whether that folder has taken a step
    idle: Seconds = 0  # since the island last made progress
    longest_update: Seconds = 0  # of its learners
    fragment: str = ""
    step: Count = 0
    round: Count = 0  # that the island has
    weight: float = Field(default=0, ge=0, le=1e30)
    identity: Json = {}
    sizes: dict[Annotated[str, Field(pattern=r"^[a-z]+-\d+$")], Size] = {}


class State(BaseModel):
    """What is on disk beside the rounds."""

    identity: Json = {}
    sizes: dict[str, int] = {}
    sessions: dict[int, str] = {}
    folder_ids: dict[int, str] = {}
    steps: int = 0  # the most that any island was to take
    stop: bool = False  # the user asked for it
    final: list[int] | None = None  # once no more rounds can close: the islands that had finished
    left: set[int] = set()  # those that have had the final weights


class Syncer:
    """`answer` is called on a thread for each request, and `work` closes rounds."""

    def __init__(self, folder: Path, settings: IslandSettings, log: Callable[[str], None]) -> None:
        self.folder, self.settings, self.log = folder, settings, log
        try:
            file = folder / "state.json"
            self.state = State.model_validate_json(file.read_bytes()) if file.exists() else State()
            self._open()
        except (ValueError, KeyError, TypeError, SafetensorError) as error:
            raise UserError(f"{folder} is damaged: {describe(error).splitlines()[0]}") from None
        if self._has_rounds and (different := _differences(settings.agreed(), self.state.identity)):
            raise UserError(f"{folder} is of another run ({different}): choose another --folder")
        self._changed = threading.Condition()
        self._closing = ""  # the fragment whose round is being computed and stored
        self._heard = dict.fromkeys(self.state.sessions, time.monotonic())
        self._blocked: dict[int, tuple[int, str]] = {}  # the step and fragment that an island cannot go on without
        self._finished: dict[int, float] = {}  # when each said that all its steps were counted
        self._gone: set[int] = set()
        self._newcomers: dict[int, tuple[str, float]] = {}  # the session of each unknown run folder, and when it asked
        self._hung: dict[int, float] = {}  # the seconds that each has gone without progress
        self._longest_update = 0.0  # of any island
        self._asked = False  # started again after the end, it waits for islands that have more steps

    def _open(self) -> None:
        sizes = self.state.sizes.items()
        self.rounds = {name: Rounds(self.folder / f"{name}.safetensors", size, self.settings) for name, size in sizes}
        self.pending: dict[str, dict[int, Contribution]] = {name: {} for name in self.rounds}

    def limit(self) -> int:
        arrays = codec.layout(self.settings.transport, max(self.state.sizes.values(), default=0)).values()
        return MAX_FIELDS + sum(np.dtype(kind).itemsize * length for kind, length in arrays)

    def answer(self, fields: Json, arrays: Arrays) -> Message:
        try:
            request = Request.model_validate(fields)
        except ValidationError as error:
            raise Refused(f"the request is malformed: {error.errors()[0]['loc']}: {error.errors()[0]['msg']}") from None
        if request.verb in ("push", "wait", "pull") and request.fragment not in self.rounds:
            raise Refused(f"there is no fragment {request.fragment!r}. Was the syncer started on another --folder?")
        if request.verb == "push":
            try:
                codec.check(arrays, self.settings.transport, self.rounds[request.fragment].size)
            except ValueError as error:
                raise Refused(f"{request.fragment} of island {request.island}: {error}") from None
        with self._changed:
            if request.verb not in ("join", "status", "stop"):
                if self.state.sessions.get(request.island) != request.session:
                    cause = "another process has joined as" if request.island in self._heard else "it has no record of"
                    raise Refused(f"{cause} island {request.island}")
                self._hear(request)
            reply = getattr(self, f"_{request.verb}")(request, *[arrays] * (request.verb == "push"))
        if request.verb == "pull" or reply.get("outcome") in ("counted", "refused"):
            latest, arrays = self.rounds[request.fragment].since(request.round)
            return reply | latest, arrays
        return reply, {}

    def _hear(self, request: Request) -> None:
        """Note that the island is live, unless only its network threads still run."""
        island, self._asked = request.island, True
        self._longest_update = max(self._longest_update, request.longest_update)
        if request.idle > self.settings.timeout + HUNG_UPDATES * self._longest_update:
            if island not in self._hung:
                self.log(f"island {island} is hung: it has made no progress for {request.idle:.0f} s")
            self._hung[island] = request.idle
        else:
            self._hung.pop(island, None)
            self._heard[island] = time.monotonic()

    def _join(self, request: Request) -> Json:
        self._changed.wait_for(lambda: not self._closing)
        state, island = self.state, request.island
        if different := _differences(self.settings.agreed(), request.identity):
            raise Refused(f"island {island} has another recipe than the syncer: {different}")
        if island >= self.settings.count:
            raise Refused(f"there is no island {island} among {self.settings.count}")
        state.identity = credentials.hide(state.identity)[0]
        if (request.identity, request.sizes) != (state.identity, state.sizes):
            if self._has_rounds or self._live() - {island}:
                theirs = dict.fromkeys(request.identity) | state.identity
                different = _differences(theirs, request.identity) or "the trained weights have other shapes"
                raise Refused(f"island {island} has another model or recipe than the others: {different}")
            state = self.state = State(identity=request.identity, sizes=request.sizes, stop=state.stop)
            self._open()
        goes_on = request.step > state.steps or (state.stop and island in state.left)
        if not self._is_known(request) and not self._admit(request, goes_on):
            return {"counted": None, "missing": sorted(state.sessions.keys() - self._newcomers.keys())}
        if goes_on:
            if state.final is not None:  # a run that had ended goes on
                state.stop, state.final, state.left = False, None, set()
            state.steps, self._finished = max(state.steps, request.step), {}
        for pending in self.pending.values():
            pending.pop(island, None)
        state.sessions[island], state.folder_ids[island] = request.session, request.folder_id
        self._hear(request)
        self._newcomers.pop(island, None)
        self._gone.discard(island)
        self._blocked.pop(island, None)
        self._save()
        self.log(f"island {island} joined")
        return self._status(request) | {"counted": {name: each.counted(island) for name, each in self.rounds.items()}}

    def _is_known(self, request: Request) -> bool:
        """Whether the island's run folder is one that the rounds came from, or there is no earlier work to mistake."""
        state = self.state
        if not self._has_rounds and state.final is None:
            return True
        if request.island in state.folder_ids:
            return state.folder_ids[request.island] == request.folder_id
        # A stored state may have no ids. A new run is refused before its first step, so it has never trained.
        return request.island in state.sessions and request.has_trained

    def _admit(self, request: Request, goes_on: bool) -> bool:
        """Decide on an unknown run folder. False means that the island has to ask again.

        Its island is late, has lost its folder, or belongs to a new run. Only a new run has no known island beside it.
        """
        state, island = self.state, request.island
        session, since = self._newcomers.get(island, ("", 0.0))
        if session != request.session:
            since = time.monotonic()
            self._newcomers[island] = request.session, since

        def is_vouched_for() -> bool:
            # Only what is heard after it asked counts, since the old run may have been killed a moment before.
            return state.final is None and any(self._heard[other] > since for other in self._live() - {island})

        if state.final is not None and not goes_on:
            # A syncer that has served the run stays up to give the final weights to the islands that lack them.
            if island not in self._gone and self._changed.wait_for(lambda: self._asked, POLL_SECONDS):
                return True
        elif state.sessions.keys() - self._newcomers.keys():
            if self._changed.wait_for(lambda: is_vouched_for() and not self._closing, POLL_SECONDS):
                return True
            if time.monotonic() - since <= self.settings.timeout:
                return False
        raise Refused(
            f"{self.folder} has the rounds of an earlier run, which island {island}'s run folder was no part of. "
            "For a new run, remove that folder, or give the syncer a new --folder. "
            "To go on with the earlier run, first start an island that still has its run folder"
        )

    def _beat(self, request: Request) -> Json:
        self._blocked[request.island] = request.step, request.fragment
        if self._newcomers:
            self._changed.notify_all()
        return {"stop": self._stopping}

    def _push(self, request: Request, delta: Arrays) -> Json:
        if self._outcome(request) == "unknown":
            contribution = Contribution(request.step, request.weight, delta, time.monotonic())
            self.pending[request.fragment][request.island] = contribution
            self._changed.notify_all()
        return self._wait(request)

    def _wait(self, request: Request) -> Json:
        self._changed.wait_for(lambda: self._outcome(request) != "open", POLL_SECONDS)
        return {"outcome": self._outcome(request), **self._missing(set(self.pending[request.fragment]))}

    def _outcome(self, request: Request) -> str:
        rounds = self.rounds[request.fragment]
        if request.step <= rounds.counted(request.island):
            return "counted"
        if request.island in self.pending[request.fragment]:
            return "open"
        staleness = rounds.ledger.round + (self._closing == request.fragment) - request.round
        return "refused" if self.state.final is not None or not 0 <= staleness <= MAX_STALENESS else "unknown"

    def _pull(self, request: Request) -> Json:
        return {}

    def _finish(self, request: Request) -> Json:
        self._finished.setdefault(request.island, time.monotonic())
        self._changed.notify_all()
        self._changed.wait_for(lambda: self.state.final is not None, POLL_SECONDS)
        return {"final": self.state.final, **self._missing(set())}

    def _leave(self, request: Request) -> Json:
        if self.state.final is not None:
            self.state.left.add(request.island)
            self._gone.add(request.island)
            self._save()
        return {}

    def _stop(self, request: Request) -> Json:
        if self.state.final is None:
            self.state.stop = True
            self._save()
        return self._status(request)

    def _status(self, request: Request) -> Json:
        rounds = {name: each.ledger.round for name, each in self.rounds.items()}
        who = {"live": sorted(self._live()), "finished": sorted(self._finished), "final": self.state.final}
        who |= {"hung": sorted(self._hung), "left": sorted(self._gone)}
        return {"rounds": rounds, "stop": self._stopping, **who}

    def work(self) -> None:
        """Close a round if one is due, or wait a moment. A round is stored before anyone can hear of it."""
        with self._changed:
            if not (name := self._due()):
                self._seal()
                self._changed.wait(0.1)
                return
            self._closing, taken = name, dict(self.pending[name])
        self.rounds[name].commit(taken)
        self.log(f"{name} round {self.rounds[name].ledger.round}: {json.dumps({i: c.step for i, c in taken.items()})}")
        with self._changed:
            self.pending[name] = {i: each for i, each in self.pending[name].items() if each is not taken.get(i)}
            self._closing = ""
            self._changed.notify_all()

    @property
    def done(self) -> bool:
        """Every island has the final weights; or they are final, and nobody has asked for a long time."""
        with self._changed:
            quiet = time.monotonic() - max(self._heard.values(), default=0) > self.settings.timeout
            return self.state.final is not None and ((quiet and self._asked) or len(self._gone) == self.settings.count)

    def _due(self) -> str | None:
        needed, finished, live = self.settings.needed, set(self._finished), self._live()
        for name, pending in self.pending.items():
            if pending and len(finished | set(pending)) >= needed:
                arrivals = {island: each.since for island, each in pending.items()} | self._finished
                formed = max(sorted(arrivals.values())[needed - 1], min(each.since for each in pending.values()))
                if live <= set(arrivals) or time.monotonic() - formed >= self.settings.grace:
                    return name
        # Islands that are out of phase can each wait for a round that the other has yet to reach. The one that is
        # furthest behind is let go, until they meet. After a restart, they first have time to send everything again.
        stuck = {}
        for island, (step, name) in self._blocked.items():
            each = self.pending.get(name, {}).get(island)
            if island in live and each and each.step == step and time.monotonic() - each.since > 2 * POLL_SECONDS:
                stuck[island] = step, name
        if stuck and live <= finished | set(stuck) and len(finished | set(stuck)) >= needed:
            return min(stuck.values())[1]
        return None

    def _seal(self) -> None:
        ready = len(self._finished) >= self.settings.needed and self._live() <= set(self._finished)
        if ready and self.state.final is None and not any(self.pending.values()):
            self.state.final = sorted(self._finished)
            self._save()
            self.log(f"the weights are final, with islands {self.state.final}")
            self._changed.notify_all()

    @property
    def _stopping(self) -> bool:
        """Once a quorum has finished, the others have the grace to do so too."""
        times = sorted(self._finished.values())[self.settings.needed - 1 :]
        late = bool(times) and time.monotonic() - times[0] >= self.settings.grace
        return self.state.stop or self.state.final is not None or late

    @property
    def _has_rounds(self) -> bool:
        return any(each.ledger.round for each in self.rounds.values())

    def _live(self) -> set[int]:
        recent = {island for island, heard in self._heard.items() if time.monotonic() - heard < SILENT_SECONDS}
        return recent - self._hung.keys()

    def _missing(self, there: set[int]) -> Json:
        """Who is waited for, and, if the live islands cannot make a quorum, which of them are silent or hung."""
        missing = set(range(self.settings.count)) - there - set(self._finished)
        silent = missing - self._live()
        short = self.settings.count - len(silent) < self.settings.needed
        hung = [[island, self._hung[island]] for island in sorted(missing & self._hung.keys())]
        return {"missing": sorted(missing), "silent": sorted(silent) if short else [], "hung": hung}

    def _save(self) -> None:
        write_file(self.folder / "state.json", self.state.model_dump_json().encode())


def _differences(wanted: Json, found: Json) -> str:
    keys = [key for key in wanted if wanted[key] != found.get(key)]
    return "; ".join(f"{key} is {found.get(key)!r}, not {wanted[key]!r}" for key in keys[:5])
