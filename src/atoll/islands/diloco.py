"""An island's side of Streaming DiLoCo. Encoding and network calls run on their own threads, while training goes on."""

import json
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from safetensors.numpy import load_file, save_file

from atoll.core.errors import RunError, UserError
from atoll.core.threads import in_thread
from atoll.islands.codec import Arrays
from atoll.islands.fragments import Exchange, Fragment, split
from atoll.islands.settings import shared_secret
from atoll.islands.sync import Sync
from atoll.islands.wire import Client, Json, Message, Refused, Unreachable

T = TypeVar("T")
HEARTBEAT_SECONDS = 1.0
NOTICE_SECONDS = 30.0  # the time between two messages to the user about a wait


class GaveUp(RunError):
    """The island has waited too long for the syncer or for another island. Its own weights are still good."""


class DiLoCo(Sync):
    """The built-in `Sync`. The run sets the attributes below."""

    secret = b""  # if empty, the secret is read from the environment
    folder_id = ""  # distinguishes this run folder from that of another run with the same recipe
    folder: Path | None = None  # where its vectors are kept; by default, the folder for temporary files
    has_trained = False  # the run folder has taken a step
    longest_update = 0.0  # in seconds; the syncer learns from it how long a healthy island can go without progress

    def join(self) -> None:
        settings = self.settings
        self.client = Client(str(settings.syncer), self.secret or shared_secret())
        self._sender = {"island": settings.index, "session": secrets.token_hex(8)}
        self._closed = threading.Event()
        self._stop_requested = False
        self._has_final_weights = False
        self._blocked_on: Fragment | None = None
        self._seconds_waited = 0.0
        self._wait_notice = ""  # tells the user what the island is waiting for
        self.progressed()
        self.fragments = self._split_models()

        identity = self.identity | settings.agreed()
        for fragment in self.fragments:
            identity[f"the hash of the initial {fragment.name}"] = fragment.initial.digest()
        sizes = {fragment.name: fragment.size for fragment in self.fragments}
        reply = self._wait_for(in_thread(self._ask_to_join, identity, sizes))
        self._counted_at_join: dict[str, int] = reply["counted"]
        self._stop_requested = reply["stop"]
        self._heartbeat = in_thread(self._send_heartbeats)

    def _split_models(self) -> list[Fragment]:
        """Split each model by itself, and spread its fragments evenly over the interval."""
        interval = self.settings.interval
        fragments = []
        for name, model in self.models.items():
            parts = split(model.shapes(), interval)
            for number, shapes in enumerate(parts):
                phase = number * interval // len(parts)
                fragment = Fragment(f"{name}-{number}", model, shapes, phase, self.settings.transport, self.folder)
                fragments.append(fragment)
        return fragments

    def _ask_to_join(self, identity: Json, sizes: dict[str, int]) -> Json:
        """Ask until the syncer admits or refuses this run folder."""
        folder: Json = {"folder_id": self.folder_id, "has_trained": self.has_trained}
        while True:
            reply, _ = self._call("join", step=self.steps, identity=identity, sizes=sizes, **folder)
            if reply["counted"] is not None:
                return reply
            self._wait_notice = (
                f"The syncer has the rounds of an earlier run. Waiting for {_islands(reply['missing'])} of that run. "
                "If this is a new run, give the syncer a new --folder"
            )

    def progressed(self) -> None:
        """Note that the island is at work, and so is not hung."""
        self._last_progress = time.monotonic()

    def start(self, step: int, saved: Path | None) -> None:
        states = json.loads((saved / "fragments.json").read_bytes()) if saved else {}
        if saved:
            self._load_errors(saved)
        for fragment in self.fragments:
            state = states.get(fragment.name, {"round": 0, "sent": 0, "tokens": 0, "flight": None})
            self._wait_for(in_thread(self._pull, fragment))
            if fragment.round < state["round"]:
                raise UserError(f"the syncer has lost rounds of {fragment.name}: start it on the --folder that it had")
            self._resume(fragment, step, state, self._counted_at_join[fragment.name])
        self._exchange_due_fragments(step)
        self._seconds_waited = 0.0

    def _load_errors(self, saved: Path) -> None:
        """Restore the rounding errors. A file may have those of several fragments."""
        by_name = {fragment.name: fragment for fragment in self.fragments}
        for path in saved.glob("errors*.safetensors"):
            for name, error in load_file(path).items():
                by_name[name].unsent[:] = error
                by_name[name].has_error = True

    def _resume(self, fragment: Fragment, step: int, state: Json, counted: int) -> None:
        """Reconcile a checkpoint with the last step that the syncer has `counted`, so that no step counts twice."""
        fragment.sent_step = state["sent"]
        fragment.tokens = state["tokens"]
        exchange = Exchange(**state["flight"]) if state["flight"] else None
        if counted > fragment.sent_step:
            # The syncer is ahead of the checkpoint. The steps up to `counted` are taken again, for the optimizer and
            # the event log, and their weights are then discarded.
            fragment.restart_from(counted)
            fragment.exchange = Exchange(due=counted, round=None)
            fragment.mix(0)
        elif exchange and counted == fragment.sent_step:  # it was counted, and only has to be mixed in
            fragment.exchange = exchange
        elif fragment.round > state["round"]:  # the others have gone on, and this island's progress is from an older Θ
            fragment.restart_from(step)
            fragment.mix(0)
        elif exchange:  # it was never counted, so it has to be sent again
            fragment.restart_from(counted, tokens=fragment.tokens + exchange.tokens)

    def after_step(self, step: int, tokens: int) -> dict[str, Any]:
        self.progressed()
        for fragment in self.fragments:
            if step > fragment.sent_step:  # otherwise the step is taken again after a resume, and was counted before
                fragment.tokens += tokens
        # The last step's fragment is sent with all the others, in `finish`.
        completed = self._exchange_due_fragments(step) if step < self.steps else []
        return self._metrics(completed)

    def _exchange_due_fragments(self, step: int) -> list[Json]:
        """Send the fragments whose turn it is, and only then wait for the rounds that are due."""
        completed = []
        for fragment in self.fragments:
            latest_turn = step - (step - fragment.phase) % self.settings.interval
            if latest_turn > fragment.sent_step:
                completed += self._complete_exchanges([fragment])
                self._start_exchange(fragment, step, due=latest_turn + self.settings.delay)
        due = [fragment for fragment in self.fragments if fragment.exchange and fragment.exchange.due <= step]
        return completed + self._complete_exchanges(due)

    def should_stop(self, step: int) -> bool:
        if self._heartbeat.done():
            self._heartbeat.result()  # raises the error that ended it
        return self._stop_requested and all(step >= fragment.sent_step for fragment in self.fragments)

    def finish(self, step: int) -> dict[str, Any]:
        completed = []
        # Fragments with no exchange under way go first, since they can be sent without a wait.
        for fragment in sorted(self.fragments, key=lambda fragment: fragment.exchange is not None):
            completed += self._complete_exchanges([fragment])
            if step > fragment.sent_step:
                self._start_exchange(fragment, step, due=step)
        completed += self._complete_exchanges(self.fragments, keep_own=False)

        reply, _ = self._wait_for(in_thread(self._poll, "the last round", lambda: self._call("finish"), "final"))
        pulls = [in_thread(self._pull, fragment) for fragment in self.fragments]
        for fragment, pull in zip(self.fragments, pulls, strict=True):
            self._wait_for(pull)
            fragment.mix(0)
        self._has_final_weights = True
        rounds = {fragment.name: fragment.round for fragment in self.fragments}
        return self._metrics(completed) | {"rounds": rounds, "finished": reply["final"]}

    def _start_exchange(self, fragment: Fragment, step: int, due: int) -> None:
        fragment.measure()
        exchange = Exchange(due, fragment.round, fragment.tokens)
        fragment.exchange = exchange
        weight = fragment.tokens**2 / (step - fragment.sent_step)  # its tokens, times its tokens a step
        fragment.sent_step = step
        fragment.tokens = 0
        exchange.outcome = in_thread(self._run_exchange, fragment, exchange, weight)

    def _run_exchange(self, fragment: Fragment, exchange: Exchange, weight: float) -> str:
        """Send a contribution, and wait for its round. Return "counted" or "refused"."""
        try:
            delta = fragment.encode()
        finally:
            exchange.encoded.set()
        contribution: Json = {"fragment": fragment.name, "step": fragment.sent_step, "round": fragment.round}

        def push_or_wait() -> Message:
            if exchange.arrived:
                reply, arrays = self._call("wait", **contribution)
                if reply["outcome"] != "unknown":
                    return reply, arrays
                exchange.arrived = False  # the syncer has lost it, as by a restart
            reply, arrays = self._call("push", delta, weight=weight, **contribution)
            exchange.arrived = True
            return reply, arrays

        reply, arrays = self._poll(f"round {fragment.round + 1} of {fragment.name}", push_or_wait, "round")
        fragment.receive(reply, arrays)
        return str(reply["outcome"])

    def _complete_exchanges(self, fragments: Sequence[Fragment], keep_own: bool = True) -> list[Json]:
        """Wait for each fragment's exchange, if it has one, and mix the new Θ in. Return a record of each."""
        completed = []
        for fragment in fragments:
            exchange = fragment.exchange
            if not exchange:
                continue
            self._blocked_on = fragment
            if exchange.outcome:
                outcome = self._wait_for(exchange.outcome)
            else:  # the syncer counted it before a resume
                self._wait_for(in_thread(self._pull, fragment))
                outcome = "replayed" if exchange.round is None else "counted"
            self._blocked_on = None
            fragment.exchange = None
            if outcome == "refused":
                fragment.has_error = False
            # An island that missed a round keeps none of its own weights, which would pull Θ back to where it was.
            missed_no_round = outcome == "counted" and exchange.round == fragment.round - 1
            fragment.mix(self.settings.mix if missed_no_round and keep_own else 0)
            completed.append(
                {
                    "fragment": fragment.name,
                    "from_step": fragment.sent_step,
                    "outcome": outcome,
                    "round": fragment.round,
                }
            )
        return completed

    def _pull(self, fragment: Fragment) -> None:
        fragment.receive(*self._call("pull", fragment=fragment.name, round=fragment.round))

    def _poll(self, what: str, ask: Callable[[], Message], key: str) -> Message:
        """Ask until a reply has `key`. A slow island is waited for, but a silent or hung one only until the timeout."""
        quorum_last_possible = time.monotonic()
        while True:
            reply, arrays = ask()
            if reply.get(key) is not None:
                return reply, arrays
            hung = dict(reply["hung"])
            causes = [f"island {index} is hung, with no progress for {idle:.0f} s" for index, idle in hung.items()]
            self._wait_notice = "; ".join([f"Waiting for {_islands(reply['missing'])} in {what}", *causes])
            if not reply["silent"]:
                quorum_last_possible = time.monotonic()
            elif time.monotonic() - quorum_last_possible > self.settings.timeout:
                if dead := [index for index in reply["silent"] if index not in hung]:
                    causes.append(f"nothing was heard from {_islands(dead)} for {self.settings.timeout:g} s")
                advice = "Start what is missing again, or lower the syncer's islands.quorum"
                if hung:
                    advice += ", or raise its islands.timeout if an island is only slow"
                raise GaveUp(f"{what} has no quorum: {'; '.join(causes)}. {advice}; then the same command resumes")

    def _call(self, verb: str, arrays: Arrays | None = None, **fields: Any) -> Message:
        """Send a request to the syncer. While it cannot be reached, try again until the timeout."""
        failing_since = None
        while not self._closed.is_set():
            try:
                return self.client.call(self._request(verb, fields), arrays)
            except Unreachable as error:
                failing_since = failing_since or time.monotonic()
                self._wait_notice = f"Waiting for the syncer at {self.client.url}: {error}"
                seconds = time.monotonic() - failing_since
                if seconds > self.settings.timeout:
                    raise GaveUp(f"the syncer at {self.client.url} gave no answer for {seconds:.0f} s: {error}")  # noqa: B904
                self._closed.wait(min(2, 0.1 + seconds / 4))
        raise RunError("this island has stopped")

    def _request(self, verb: str, fields: Json) -> Json:
        """Every request says how long ago the island made progress, since a hung island's threads go on asking."""
        progress = {"idle": time.monotonic() - self._last_progress, "longest_update": self.longest_update}
        return {"verb": verb, **self._sender, **progress, **fields}

    def _send_heartbeats(self) -> None:
        """Tell the syncer that the island is alive. Once all contributions have arrived, also say what blocks it."""
        while not self._closed.wait(HEARTBEAT_SECONDS):
            blocked_on = self._blocked_on
            exchanges = [fragment.exchange for fragment in self.fragments]
            sending = any(exchange and exchange.outcome and not exchange.arrived for exchange in exchanges)
            fields = {"fragment": blocked_on.name, "step": blocked_on.sent_step} if blocked_on and not sending else {}
            with suppress(Unreachable):
                reply, _ = self.client.call(self._request("beat", fields))
                self._stop_requested = reply["stop"]

    def _wait_for(self, future: Future[T]) -> T:
        """Block the learner's thread until the future is done or the run ends, and tell the user why now and then."""
        started = last_notice = time.monotonic()
        while not wait([future], 0.1).done:
            self.check()
            self.progressed()  # waiting for the others does not count as hanging
            if self._wait_notice and time.monotonic() - last_notice > NOTICE_SECONDS:
                self.say(self._wait_notice)
                last_notice = time.monotonic()
                self._wait_notice = ""
        self._seconds_waited += time.monotonic() - started
        return future.result()

    def _metrics(self, completed: list[Json]) -> dict[str, Any]:
        """Return the fields for the event log, and start counting the waiting time anew."""
        waited = self._seconds_waited
        self._seconds_waited = 0.0
        return {"landed": completed, "waited": waited, "sent": self.client.sent, "received": self.client.received}

    def expected(self) -> set[int]:
        """Return the islands that are still at work, or have left with the final weights."""
        with suppress(Unreachable):
            status, _ = self.client.call({"verb": "status"})
            return {*status["live"], *status["left"]}
        return set()

    def save(self, folder: Path) -> None:
        states: Json = {}
        for fragment in self.fragments:
            state: Json = {
                "round": fragment.round,
                "sent": fragment.sent_step,
                "tokens": fragment.tokens,
                "flight": None,
            }
            if exchange := fragment.exchange:
                state["flight"] = {"due": exchange.due, "round": exchange.round, "tokens": exchange.tokens}
                if exchange.outcome:
                    state["round"] = exchange.round  # the next round may have arrived, but it is not mixed in yet
                    exchange.encoded.wait()  # encoding sets the error that is saved below
            states[fragment.name] = state
        folder.mkdir()
        (folder / "fragments.json").write_text(json.dumps(states))
        for fragment in self.fragments:
            if fragment.has_error:  # each has its own file, so that only one is in memory at a time
                save_file({fragment.name: fragment.unsent[:]}, folder / f"errors-{fragment.name}.safetensors")

    def close(self) -> None:
        if not hasattr(self, "_closed"):  # it never joined
            return
        self._closed.set()
        if self._has_final_weights:
            with suppress(Unreachable, Refused):
                self.client.call({"verb": "leave", **self._sender})


def _islands(indices: Sequence[int]) -> str:
    """Name these islands in a message. If there are none, it is the syncer that is waited for."""
    if not indices:
        return "the syncer"
    noun = "island" if len(indices) == 1 else "islands"
    return f"{noun} {', '.join(str(index) for index in indices)}"
