"""What a run inherits when its model is from another run, its parent: above all, the tasks that it has seen.

Events carry the `fingerprints` of tasks. A `step` has those that it drew, and a `best` those that chose the checkpoint.
An `inherited` event passes on the parent's, so that a line of runs needs no more than its latest.
"""

from dataclasses import dataclass
from typing import Self

from atoll.report.card import hub_base
from atoll.store.names import BEST, RunWeights


@dataclass(frozen=True)
class Parent:
    run: str  # its path or URL
    step: int
    base_model: str | None  # the hub name of the model that the line of runs started from, if it has one
    fingerprints: list[str]  # of the tasks that its weights were trained on or chosen by
    complete: bool  # false if an earlier version of atoll took some of its steps, and recorded no fingerprints

    @classmethod
    def of(cls, weights: RunWeights, step: int) -> Self:
        """`step` is that of the files that were read. A run's latest checkpoint may be older than its model."""
        run = weights.run
        # Steps that were rolled back count too, since `model/` may have been saved after them.
        events = [event for event in run.log.events if event.get("step", 0) <= step]
        sources = [event for event in events if event["type"] in ("step", "inherited")]
        complete = all("fingerprints" in event and event.get("complete", True) for event in sources)
        # The last step's weights are kept whatever they score. Earlier ones may be here because they were best.
        if weights.part == BEST or step < run.step:
            sources += [event for event in events if event["type"] == "best" and event["step"] == step]
        fingerprints = sorted({fingerprint for event in sources for fingerprint in event.get("fingerprints", ())})
        return cls(run.name, step, hub_base(run.last("start") or {}), fingerprints, complete)
