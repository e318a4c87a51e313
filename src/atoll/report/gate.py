"""The gate: did the policy change, did the samplers serve it, and do the islands agree?"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, deserialize

from atoll.core.errors import UserError
from atoll.core.records import Event
from atoll.report.findings import replayed

Kind = Literal[
    "edited", "truncated", "unchecked", "unsigned", "unchanged", "not_served", "missing", "unfinished", "diverged"
]
ADAPTER = "adapter_model.safetensors"


@dataclass(frozen=True)
class Failure:
    kind: Kind
    message: str


@dataclass(frozen=True)
class Proof:
    """An answer is None where the evidence cannot give it."""

    source: str  # "signed tapes", "tapes" or "adapter files"
    failures: list[Failure]
    changed: bool | None = None
    served: bool | None = None
    agreed: bool | None = None
    hashes: dict[str, str] = field(default_factory=dict)  # of the last weights, by folder


def from_tapes(tapes: Mapping[str, Sequence[Event]], source: str) -> Proof:
    """By folder, the events that no rollback undid, of tapes whose hashes have been checked."""
    ignored = [failure for name, events in tapes.items() for failure in _ignored(name, events)]
    apart = [*_apart(tapes)]
    changed = any(map(_changed, tapes.values()))
    unchanged = [] if changed else [Failure("unchanged", f"no step changed the sampler's weights: {_cause(tapes)}")]
    hashes = {name: each["hash"] for name, events in tapes.items() if (each := _last(events, "publish"))}
    agreed = not apart if len(tapes) > 1 or any(map(_islands, tapes.values())) else None
    return Proof(source, ignored + unchanged + apart, changed, not ignored, agreed, hashes)


def from_adapters(folders: Sequence[Path]) -> Proof:
    """A LoRA adapter changes nothing until one of its B matrices has left zero. Files cannot say what was served."""
    hashes, changed = {}, False
    for folder in folders:
        try:
            tensors = sorted(deserialize((folder / ADAPTER).read_bytes()), key=lambda each: each[0])
        except (OSError, SafetensorError) as error:
            raise UserError(f"{folder / ADAPTER} cannot be read: {error}") from None
        digest = hashlib.sha256()
        for name, tensor in tensors:
            digest.update(f"{name}{tensor['shape']}{tensor['dtype']}".encode() + tensor["data"])
            starts_at_zero = "lora_B" in name or "lora_embedding_A" in name
            changed |= starts_at_zero and bool(tensor["data"].strip(b"\0"))
        hashes[str(folder)] = digest.hexdigest()[:32]
    agreed = len(set(hashes.values())) == 1
    failures = [] if changed else [Failure("unchanged", "every B matrix is zero, so the policy is the base model")]
    failures += [] if agreed else [Failure("diverged", f"the adapters differ: {_told(hashes)}")]
    return Proof("adapter files", failures, changed, None, agreed if len(hashes) > 1 else None, hashes)


def _changed(events: Sequence[Event]) -> bool:
    """The last weights published differ from the first, and a step that could move them came between."""
    published = [event for event in events if event["type"] == "publish"]
    if not published or not _last(events, "start")["identity"]["algorithm"]["lr"]:
        return False
    first, last = published[0], published[-1]
    stepped = any(e["type"] == "step" and not e["skipped"] and e["step"] <= last["step"] for e in events)
    return stepped and not replayed(events) and first["hash"] != last["hash"]


def _cause(tapes: Mapping[str, Sequence[Event]]) -> str:
    skipped = {event["skipped"] for events in tapes.values() for event in events if event["type"] == "step"}
    if any(map(replayed, tapes.values())):
        return "the syncer had counted these steps already, so its folder is that of an earlier run"
    if None in skipped:
        return "algorithm.lr is 0, or too low to move them"
    return f"every step was skipped ({', '.join(sorted(skipped))})" if skipped else "there are no steps"


def _ignored(name: str, events: Sequence[Event]) -> Iterator[Failure]:
    published = [event for event in events if event["type"] == "publish"]
    if wrong := next((event for event in published if event["hash"] != event["acknowledged"]), None):
        told = f"{wrong['acknowledged']} when version {wrong['step']} was {wrong['hash']}"
        yield Failure("not_served", f"{name}: a sampler served {told}")
    elif (
        _finished(events) and (step := _last(events, "step").get("step")) and all(e["step"] != step for e in published)
    ):
        yield Failure("not_served", f"{name}: the weights of step {step} were never published")


def _apart(tapes: Mapping[str, Sequence[Event]]) -> Iterator[Failure]:
    """Those that the syncer counted as finished must show the same weights. Others may have died for good."""
    settings = [each for events in tapes.values() if (each := _islands(events))]
    ends = {name: _last(events, "synced") for name, events in tapes.items() if _finished(events)}
    latest = max((sum(end.get("rounds", {}).values()) for end in ends.values()), default=0)
    # An earlier end is of an island that the others went on without.
    ends = {name: end for name, end in ends.items() if end and sum(end.get("rounds", {}).values()) == latest}
    if len(settings) < len(tapes):
        if len(tapes) > 1:
            yield Failure("diverged", "these are not all islands of one run: gate each by itself")
        return
    folders = {island_index(events): name for name, events in tapes.items()}
    owed = {index for end in ends.values() for index in end.get("finished", range(settings[0]["count"]))}
    for index in sorted(owed or folders):
        if index not in folders:
            yield Failure("missing", f"there is no tape of island {index}: give its run folder too")
        elif folders[index] not in ends:
            yield Failure("unfinished", f"{folders[index]}: island {index} did not end with the final weights")
    for model in sorted({model for end in ends.values() for model in end["weights"]}):
        hashes = {name: end["weights"].get(model) for name, end in ends.items()}
        if len(set(hashes.values())) > 1:
            yield Failure("diverged", f"the final weights of the {model} differ: {_told(hashes)}")


def island_index(events: Sequence[Event]) -> int:
    return int(_islands(events).get("index", 0))


def _islands(events: Sequence[Event]) -> Event:
    return _last(events, "start").get("identity", {}).get("islands", {})


def _finished(events: Sequence[Event]) -> bool:
    return bool(events) and events[-1]["type"] == "stop" and events[-1]["reason"] == "finished"


def _last(events: Sequence[Event], kind: str) -> Event:
    return next((event for event in reversed(events) if event["type"] == kind), {})


def _told(hashes: Mapping[str, str]) -> str:
    return ", ".join(f"{name} has {each}" for name, each in hashes.items())
