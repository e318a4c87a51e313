"""The syncer, which tracks the live islands, closes rounds, and decides when the weights are final.

Only closed rounds are on disk. A contribution waits in memory, and its island sends it again if that is lost, so every
request may be repeated. An island that joins again learns its last step that counted, and sends only later ones.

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

SILENT_SECONDS = 10.0  # an island that has sent nothing for this long is not live
HUNG_UPDATES = 10  # an island is hung after `timeout` plus this many of the longest update, with no progress
POLL_SECONDS = 2.0  # the longest time that a request is kept waiting for news
MAX_FIELDS_BYTES = 2**20  # the size of a request without its tensors
Count = Annotated[int, Field(ge=0, lt=2**53)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Size = Annotated[int, Field(gt=0, le=2**34, multiple_of=codec.BLOCK)]


class Request(BaseModel, extra="forbid"):
    verb: Literal["join", "beat", "push", "wait", "pull", "finish", "leave", "status", "stop"]
    island: Count = 0
    session: str = ""  # identifies the island's process
    folder_id: str = ""  # identifies the island's run folder
    has_trained: bool = False  # that folder has taken a step
    idle: Seconds = 0  # the time since the island last made progress
    longest_update: Seconds = 0  # the longest time that its learners took over a step
    fragment: str = ""
    step: Count = 0
    round: Count = 0  # the latest round that the island has
    weight: float = Field(default=0, ge=0, le=1e30)
    identity: Json = {}
    sizes: dict[Annotated[str, Field(pattern=r"^[a-z]+-\d+$")], Size] = {}


class State(BaseModel):
    """What the syncer stores in state.json, beside the rounds."""

    identity: Json = {}
    sizes: dict[str, int] = {}
    sessions: dict[int, str] = {}
    folder_ids: dict[int, str] = {}
    steps: int = 0  # the most steps that any island was to take
    stop: bool = False  # the user has asked to stop
    final: list[int] | None = None  # the islands that had finished when the weights became final
    left: set[int] = set()  # the islands that have left with the final weights


class Syncer:
    """The server calls `answer` on a thread for each request, and the main thread calls `work` to close rounds.

    The method `_verb` handles each verb of `Request`. It runs with the lock `_changed`, which guards all state.
    """

    def __init__(self, folder: Path, settings: IslandSettings, log: Callable[[str], None]) -> None:
        self.folder = folder
        self.settings = settings
        self.log = log
        try:
            file = folder / "state.json"
            self.state = State.model_validate_json(file.read_bytes()) if file.exists() else State()
            self._open_rounds()
        except (ValueError, KeyError, TypeError, SafetensorError) as error:
            raise UserError(f"{folder} is damaged: {describe(error).splitlines()[0]}") from None
        different = _differences(settings.agreed(), self.state.identity)
        if self._has_rounds and different:
            raise UserError(f"{folder} is of another run ({different}): choose another --folder")
        self._changed = threading.Condition()
        self._closing = ""  # the fragment whose round is being computed and stored
        self._last_heard = dict.fromkeys(self.state.sessions, time.monotonic())
        self._blocked: dict[int, tuple[int, str]] = {}  # the step and fragment whose round each island is waiting for
        self._finished: dict[int, float] = {}  # when each island said that all its steps were counted
        self._left: set[int] = set()  # like `state.left`, but only since this process started
        self._newcomers: dict[int, tuple[str, float]] = {}  # the session of each unknown run folder, and when it asked
        self._hung: dict[int, float] = {}  # the seconds that each hung island has gone without progress
        self._longest_update = 0.0  # among all islands
        # A syncer that is started again after the end stays up until some island has called, which may have more steps.
        self._has_served = False

    def _open_rounds(self) -> None:
        sizes = self.state.sizes.items()
        self.rounds = {name: Rounds(self.folder / f"{name}.safetensors", size, self.settings) for name, size in sizes}
        self.pending: dict[str, dict[int, Contribution]] = {name: {} for name in self.rounds}

    def limit(self) -> int:
        """Return the most bytes that a request may have."""
        arrays = codec.layout(self.settings.transport, max(self.state.sizes.values(), default=0)).values()
        return MAX_FIELDS_BYTES + sum(np.dtype(kind).itemsize * length for kind, length in arrays)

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
                    if request.island in self._last_heard:
                        raise Refused(f"another process has joined as island {request.island}")
                    raise Refused(f"it has no record of island {request.island}")
                self._note_alive(request)
            if request.verb == "push":
                reply = self._push(request, arrays)
            else:
                reply = getattr(self, f"_{request.verb}")(request)
        if request.verb == "pull" or reply.get("outcome") in ("counted", "refused"):
            latest, arrays = self.rounds[request.fragment].updates_since(request.round)
            return reply | latest, arrays
        return reply, {}

    def _note_alive(self, request: Request) -> None:
        """Note that the island is live, unless only its network threads still run."""
        island = request.island
        self._has_served = True
        self._longest_update = max(self._longest_update, request.longest_update)
        if request.idle > self.settings.timeout + HUNG_UPDATES * self._longest_update:
            if island not in self._hung:
                self.log(f"island {island} is hung: it has made no progress for {request.idle:.0f} s")
            self._hung[island] = request.idle
        else:
            self._hung.pop(island, None)
            self._last_heard[island] = time.monotonic()

    def _join(self, request: Request) -> Json:
        """Admit an island, and tell it which of its steps were counted. If `counted` is None, it has to ask again."""
        self._changed.wait_for(lambda: not self._closing)
        self._check_identity(request)
        state = self.state
        island = request.island
        extends_run = request.step > state.steps or (state.stop and island in state.left)
        if not self._is_known(request) and not self._admit(request, extends_run):
            return {"counted": None, "missing": sorted(state.sessions.keys() - self._newcomers.keys())}
        if extends_run:
            if state.final is not None:  # a run that had ended goes on
                state.stop = False
                state.final = None
                state.left = set()
            state.steps = max(state.steps, request.step)
            self._finished = {}

        for pending in self.pending.values():
            pending.pop(island, None)
        state.sessions[island] = request.session
        state.folder_ids[island] = request.folder_id
        self._note_alive(request)
        self._newcomers.pop(island, None)
        self._left.discard(island)
        self._blocked.pop(island, None)
        self._save()
        self.log(f"island {island} joined")
        counted = {name: rounds.counted(island) for name, rounds in self.rounds.items()}
        return self._status(request) | {"counted": counted}

    def _check_identity(self, request: Request) -> None:
        """Refuse an island whose recipe or model differs from the others'. The first island decides what they are."""
        state = self.state
        island = request.island
        if different := _differences(self.settings.agreed(), request.identity):
            raise Refused(f"island {island} has another recipe than the syncer: {different}")
        if island >= self.settings.count:
            raise Refused(f"there is no island {island} among {self.settings.count}")
        state.identity = credentials.hide(state.identity)[0]
        if (request.identity, request.sizes) == (state.identity, state.sizes):
            return
        if self._has_rounds or self._live() - {island}:
            theirs = dict.fromkeys(request.identity) | state.identity
            different = _differences(theirs, request.identity) or "the trained weights have other shapes"
            raise Refused(f"island {island} has another model or recipe than the others: {different}")
        self.state = State(identity=request.identity, sizes=request.sizes, stop=state.stop)
        self._open_rounds()

    def _is_known(self, request: Request) -> bool:
        """Return whether the stored rounds came from this island's run folder, or nothing has been stored yet."""
        state = self.state
        if not self._has_rounds and state.final is None:
            return True
        if request.island in state.folder_ids:
            return state.folder_ids[request.island] == request.folder_id
        # An older state.json has no folder ids. A new run is refused before its first step, so it has never trained.
        return request.island in state.sessions and request.has_trained

    def _admit(self, request: Request, extends_run: bool) -> bool:
        """Decide on an unknown run folder. False means that the island has to ask again.

        Its island is late, has lost its folder, or belongs to a new run. Only a new run has no known island beside it.
        """
        state = self.state
        island = request.island
        session, since = self._newcomers.get(island, ("", 0.0))
        if session != request.session:
            since = time.monotonic()
            self._newcomers[island] = request.session, since

        def is_vouched_for() -> bool:
            # Only what is heard after it asked counts, since the old run may have been killed a moment before.
            return state.final is None and any(self._last_heard[other] > since for other in self._live() - {island})

        if state.final is not None and not extends_run:
            # A syncer that has served the run stays up to give the final weights to the islands that lack them.
            if island not in self._left and self._changed.wait_for(lambda: self._has_served, POLL_SECONDS):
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
        """Take a contribution, unless it is a repeat or too stale, and then wait for its round."""
        if self._outcome(request) == "unknown":
            contribution = Contribution(request.step, request.weight, delta, time.monotonic())
            self.pending[request.fragment][request.island] = contribution
            self._changed.notify_all()
        return self._wait(request)

    def _wait(self, request: Request) -> Json:
        self._changed.wait_for(lambda: self._outcome(request) != "open", POLL_SECONDS)
        return {"outcome": self._outcome(request), **self._waiting_for(set(self.pending[request.fragment]))}

    def _outcome(self, request: Request) -> str:
        """Return what became of a contribution: "counted", "open" (pending), "refused", or "unknown" (not received)."""
        rounds = self.rounds[request.fragment]
        if request.step <= rounds.counted(request.island):
            return "counted"
        if request.island in self.pending[request.fragment]:
            return "open"
        staleness = rounds.info.round - request.round
        if self._closing == request.fragment:  # it is too late for the round that is being stored
            staleness += 1
        if self.state.final is not None or not 0 <= staleness <= MAX_STALENESS:
            return "refused"
        return "unknown"

    def _pull(self, request: Request) -> Json:
        """There is nothing to do under the lock. `answer` adds the updates."""
        return {}

    def _finish(self, request: Request) -> Json:
        self._finished.setdefault(request.island, time.monotonic())
        self._changed.notify_all()
        self._changed.wait_for(lambda: self.state.final is not None, POLL_SECONDS)
        return {"final": self.state.final, **self._waiting_for(set())}

    def _leave(self, request: Request) -> Json:
        if self.state.final is not None:
            self.state.left.add(request.island)
            self._left.add(request.island)
            self._save()
        return {}

    def _stop(self, request: Request) -> Json:
        if self.state.final is None:
            self.state.stop = True
            self._save()
        return self._status(request)

    def _status(self, request: Request) -> Json:
        return {
            "rounds": {name: rounds.info.round for name, rounds in self.rounds.items()},
            "stop": self._stopping,
            "live": sorted(self._live()),
            "finished": sorted(self._finished),
            "final": self.state.final,
            "hung": sorted(self._hung),
            "left": sorted(self._left),
        }

    def work(self) -> None:
        """Close a round if one is due, or wait a moment. A round is stored before any island can hear of it."""
        with self._changed:
            name = self._due_fragment()
            if not name:
                self._finalize_if_ready()
                self._changed.wait(0.1)
                return
            self._closing = name
            contributions = dict(self.pending[name])
        self.rounds[name].commit(contributions)
        steps = {island: contribution.step for island, contribution in contributions.items()}
        self.log(f"{name} round {self.rounds[name].info.round}: {json.dumps(steps)}")
        with self._changed:
            # Contributions that arrived during the commit stay pending, for the next round.
            self.pending[name] = {
                island: contribution
                for island, contribution in self.pending[name].items()
                if contribution is not contributions.get(island)
            }
            self._closing = ""
            self._changed.notify_all()

    @property
    def done(self) -> bool:
        """True once the weights are final, and either every island has them or none has called for a long time."""
        with self._changed:
            if self.state.final is None:
                return False
            quiet = time.monotonic() - max(self._last_heard.values(), default=0) > self.settings.timeout
            return (quiet and self._has_served) or len(self._left) == self.settings.count

    def _due_fragment(self) -> str | None:
        """Return a fragment whose round has a quorum, and has either all live islands or no grace time left."""
        needed = self.settings.needed
        live = self._live()
        for name, pending in self.pending.items():
            arrivals = {island: contribution.arrived_at for island, contribution in pending.items()}
            present = arrivals | self._finished  # an island that has finished counts towards every quorum
            if not pending or len(present) < needed:
                continue
            quorum_since = max(sorted(present.values())[needed - 1], min(arrivals.values()))
            if live <= present.keys() or time.monotonic() - quorum_since >= self.settings.grace:
                return name
        return self._deadlocked_fragment(live)

    def _deadlocked_fragment(self, live: set[int]) -> str | None:
        """Return the fragment whose round has to close without a quorum, if the islands are in a deadlock.

        Islands that are out of phase can each wait for a round that the other has yet to reach. The one that is
        furthest behind is released, until they meet. After a restart, they first have time to send everything again.
        """
        stuck = {}
        for island, (step, name) in self._blocked.items():
            contribution = self.pending.get(name, {}).get(island)
            if island not in live or not contribution or contribution.step != step:
                continue
            if time.monotonic() - contribution.arrived_at > 2 * POLL_SECONDS:
                stuck[island] = step, name
        not_training = self._finished.keys() | stuck.keys()
        if stuck and live <= not_training and len(not_training) >= self.settings.needed:
            _, name = min(stuck.values())
            return name
        return None

    def _finalize_if_ready(self) -> None:
        ready = len(self._finished) >= self.settings.needed and self._live() <= set(self._finished)
        if ready and self.state.final is None and not any(self.pending.values()):
            self.state.final = sorted(self._finished)
            self._save()
            self.log(f"the weights are final, with islands {self.state.final}")
            self._changed.notify_all()

    @property
    def _stopping(self) -> bool:
        """True if the islands should stop. Once a quorum has finished, the others have `grace` seconds to do so too."""
        times = sorted(self._finished.values())[self.settings.needed - 1 :]
        late = bool(times) and time.monotonic() - times[0] >= self.settings.grace
        return self.state.stop or self.state.final is not None or late

    @property
    def _has_rounds(self) -> bool:
        return any(rounds.info.round for rounds in self.rounds.values())

    def _live(self) -> set[int]:
        recent = {island for island, heard in self._last_heard.items() if time.monotonic() - heard < SILENT_SECONDS}
        return recent - self._hung.keys()

    def _waiting_for(self, present: set[int]) -> Json:
        """List the islands that are waited for. The silent ones are listed only if no quorum can form without them."""
        missing = set(range(self.settings.count)) - present - set(self._finished)
        silent = missing - self._live()
        no_quorum = self.settings.count - len(silent) < self.settings.needed
        hung = [[island, self._hung[island]] for island in sorted(missing & self._hung.keys())]
        return {"missing": sorted(missing), "silent": sorted(silent) if no_quorum else [], "hung": hung}

    def _save(self) -> None:
        write_file(self.folder / "state.json", self.state.model_dump_json().encode())


def _differences(wanted: Json, found: Json) -> str:
    keys = [key for key in wanted if wanted[key] != found.get(key)]
    return "; ".join(f"{key} is {found.get(key)!r}, not {wanted[key]!r}" for key in keys[:5])
