"""Say from a run's stored episodes, with no model, what the policy learned to do and whether it games the reward.

`samples` chooses early and late episodes, and `attempts` reduces each to what the policy did. `behaviours` finds what
rose and fell, and `gaming` makes the findings. Both test with `contrast`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from atoll.report.changes.behaviours import Changes, changes_in
from atoll.report.changes.gaming import gain_in_form, gaming
from atoll.report.changes.samples import Sample, read_samples, spans
from atoll.report.findings.history import Finding, History
from atoll.store.folder import RunFolder

__all__ = ["Changes", "Learned", "analyse", "what_changed"]


@dataclass
class Learned:
    changes: list[Changes] = field(default_factory=list)  # for each environment: held out, and then in training
    findings: list[Finding] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # the files that could not be read


def what_changed(folder: RunFolder, run: History) -> Learned:
    problems: list[str] = []
    samples = [sample for span in spans(run) for sample in read_samples(folder, run, span, problems)]
    learned = analyse(run, samples)
    learned.problems = problems
    return learned


def analyse(run: History, samples: Sequence[Sample]) -> Learned:
    learned = Learned()
    for env in dict.fromkeys(sample.env for sample in samples):
        own = [sample for sample in samples if sample.env == env]
        learned.changes += map(changes_in, own)
        # A policy that learns from a file or from a teacher has no reward to game.
        if run.method.needs_rewards:
            learned.findings += gaming(run, own)
        learned.findings += gain_in_form(run, own)
    return learned
