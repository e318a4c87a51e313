"""`atoll gate` asks three questions: did the policy change, did the samplers serve it, and do the islands agree?

This module answers them from event logs or from LoRA adapter files. `gate_logs.py` first checks that the logs are
genuine.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, deserialize

from atoll.core.errors import UserError
from atoll.core.records import Event
from atoll.report.findings.ending import was_replayed
from atoll.store.events import has_finished, last_event

FailureKind = Literal[
    "edited", "truncated", "unchecked", "unsigned", "unchanged", "not_served", "missing", "unfinished", "diverged"
]
# For each run folder, the events that no rollback undid.
Logs = Mapping[str, Sequence[Event]]
ADAPTER = "adapter_model.safetensors"


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str


@dataclass(frozen=True)
class Proof:
    """The gate's answers. An answer is None if the evidence cannot give it."""

    source: str  # "signed event logs", "event logs" or "adapter files"
    failures: list[Failure]
    changed: bool | None = None
    served: bool | None = None
    agreed: bool | None = None
    hashes: dict[str, str] = field(default_factory=dict)  # the hash of each folder's last weights


def from_logs(logs: Logs, source: str) -> Proof:
    """Answer from event logs whose hash chains the caller has checked."""
    not_served = [failure for name, events in logs.items() for failure in _serving_failures(name, events)]
    disagreements = list(_island_failures(logs))
    changed = any(_weights_changed(events) for events in logs.values())
    unchanged = []
    if not changed:
        unchanged.append(Failure("unchanged", f"no step changed the sampler's weights: {_why_unchanged(logs)}"))

    last_published = {name: last_event(events, "publish") for name, events in logs.items()}
    has_islands = len(logs) > 1 or any(_island_settings(events) for events in logs.values())
    return Proof(
        source,
        not_served + unchanged + disagreements,
        changed=changed,
        served=not not_served,
        agreed=not disagreements if has_islands else None,
        hashes={name: event["hash"] for name, event in last_published.items() if event},
    )


def from_adapters(folders: Sequence[Path]) -> Proof:
    """Answer from LoRA adapter files, which cannot show what a sampler served.

    An adapter's B matrices start at zero, and it changes nothing until one of them has moved.
    """
    hashes = {}
    changed = False
    for folder in folders:
        try:
            tensors = dict(deserialize((folder / ADAPTER).read_bytes()))
        except (OSError, SafetensorError) as error:
            raise UserError(f"{folder / ADAPTER} cannot be read: {error}") from None
        digest = hashlib.sha256()
        for name in sorted(tensors):
            tensor = tensors[name]
            digest.update(f"{name}{tensor['shape']}{tensor['dtype']}".encode() + tensor["data"])
            starts_at_zero = "lora_B" in name or "lora_embedding_A" in name
            if starts_at_zero and tensor["data"].strip(b"\0"):
                changed = True
        hashes[str(folder)] = digest.hexdigest()[:32]

    agreed = len(set(hashes.values())) == 1
    failures = []
    if not changed:
        failures.append(Failure("unchanged", "every B matrix is zero, so the policy is the base model"))
    if not agreed:
        failures.append(Failure("diverged", f"the adapters differ: {_describe_hashes(hashes)}"))
    return Proof("adapter files", failures, changed=changed, agreed=agreed if len(hashes) > 1 else None, hashes=hashes)


def island_index(events: Sequence[Event]) -> int:
    return int(_island_settings(events).get("index", 0))


def _island_settings(events: Sequence[Event]) -> dict:
    return last_event(events, "start").get("identity", {}).get("islands", {})


def _weights_changed(events: Sequence[Event]) -> bool:
    """Return whether the last published weights differ from the first, after a step that could have moved them."""
    published = [event for event in events if event["type"] == "publish"]
    if not published or not last_event(events, "start")["identity"]["algorithm"]["lr"]:
        return False
    first, last = published[0], published[-1]
    steps = [event for event in events if event["type"] == "step"]
    updated = any(not step["skipped"] and step["step"] <= last["step"] for step in steps)
    return updated and not was_replayed(events) and first["hash"] != last["hash"]


def _why_unchanged(logs: Logs) -> str:
    if any(was_replayed(events) for events in logs.values()):
        return "the syncer had counted these steps already, so its folder is that of an earlier run"
    skip_reasons = {event["skipped"] for events in logs.values() for event in events if event["type"] == "step"}
    if not skip_reasons:
        return "there are no steps"
    if None in skip_reasons:
        return "algorithm.lr is 0, or too low to move them"
    return f"every step was skipped ({', '.join(sorted(skip_reasons))})"


def _serving_failures(name: str, events: Sequence[Event]) -> Iterator[Failure]:
    """Yield a failure if a sampler acknowledged the wrong weights, or if the final weights never reached one."""
    published = [event for event in events if event["type"] == "publish"]
    for event in published:
        if event["hash"] != event["acknowledged"]:
            mismatch = f"{event['acknowledged']} when version {event['step']} was {event['hash']}"
            yield Failure("not_served", f"{name}: a sampler served {mismatch}")
            return
    last_step = last_event(events, "step").get("step")
    if has_finished(events) and last_step and all(event["step"] != last_step for event in published):
        yield Failure("not_served", f"{name}: the weights of step {last_step} were never published")


def _island_failures(logs: Logs) -> Iterator[Failure]:
    """Every island that the syncer counted as finished must have the same weights. Others may have died for good."""
    settings = [_island_settings(events) for events in logs.values()]
    if not all(settings):
        if len(logs) > 1:
            yield Failure("diverged", "these are not all islands of one run: gate each by itself")
        return

    final_syncs = _final_syncs(logs)
    folder_of_island = {island_index(events): name for name, events in logs.items()}
    finished = {index for sync in final_syncs.values() for index in sync.get("finished", range(settings[0]["count"]))}
    for index in sorted(finished or folder_of_island):
        if index not in folder_of_island:
            yield Failure("missing", f"there is no event log of island {index}: give its run folder too")
        elif folder_of_island[index] not in final_syncs:
            yield Failure("unfinished", f"{folder_of_island[index]}: island {index} did not end with the final weights")

    for model in sorted({model for sync in final_syncs.values() for model in sync["weights"]}):
        hashes = {name: sync["weights"].get(model) for name, sync in final_syncs.items()}
        if len(set(hashes.values())) > 1:
            yield Failure("diverged", f"the final weights of the {model} differ: {_describe_hashes(hashes)}")


def _final_syncs(logs: Logs) -> dict[str, Event]:
    """Return the last `synced` event of each island that finished at the run's last round.

    An island that finished at an earlier round is one that the others went on without.
    """
    syncs = {name: last_event(events, "synced") for name, events in logs.items() if has_finished(events)}
    rounds = {name: sum(sync.get("rounds", {}).values()) for name, sync in syncs.items()}
    last_round = max(rounds.values(), default=0)
    return {name: sync for name, sync in syncs.items() if sync and rounds[name] == last_round}


def _describe_hashes(hashes: Mapping[str, str]) -> str:
    return ", ".join(f"{name} has {digest}" for name, digest in hashes.items())
