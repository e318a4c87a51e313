"""Score the held-out rows of a file: their loss, the accuracy of preferences, or the KL to a teacher."""

from collections.abc import Iterator
from statistics import fmean

import torch

from atoll.algorithms.distill import kl, with_rest
from atoll.algorithms.samples import to_samples
from atoll.config.plan import Plan
from atoll.core.records import Episode, Sample, Task
from atoll.envs.file.layouts import to_turns
from atoll.run.learners import Learners, as_run_error

ROWS = 256  # scored at once


@as_run_error()
def score_rows(learners: Learners, plan: Plan) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for start in range(0, len(plan.rows), ROWS):
        for name, value in _measure(learners, plan, plan.rows[start : start + ROWS]):
            values.setdefault(name, []).append(value)
    return {name: fmean(each) for name, each in values.items()}


def _measure(learners: Learners, plan: Plan, rows: list[Task]) -> Iterator[tuple[str, float]]:
    """`loss` is the cross-entropy of each token of the answer, or of the chosen one."""
    owners: list[int] = []
    samples: list[Sample] = []
    for number, row in enumerate(rows):
        for turns, sign in zip(to_turns(row, plan.renderer), (1.0, -1.0), strict=False):
            samples += to_samples(Episode("", "", "", turns=turns), sign)
        owners += [number] * (len(samples) - len(owners))
    scores = learners.actor.score(samples)
    for sample, logprobs in zip(samples, scores, strict=True):
        yield from (("loss", -logprob) for logprob in logprobs if sample.targets[0] > 0)
    if plan.recipe.algorithm.paired:
        margins, odds = [0.0] * len(rows), [0.0] * len(rows)
        for number, sample, own, base in zip(owners, samples, scores, learners.score_reference(samples), strict=True):
            margins[number] += sample.targets[0] * (sum(own) - sum(base))
            odds[number] += sample.targets[0] * sum(own)
        for name, differences in {"preference_accuracy": margins, "chosen_likelier": odds}.items():
            yield from ((name, float(each > 0) if abs(each) > 1e-4 else 0.5) for each in differences)
    if learners.teacher:
        taught = learners.teacher.with_top(samples)
        tops = learners.actor.score_top(taught, learners.teacher.top_k, learners.teacher.vocabulary)
        for sample, own_top in zip(taught, tops, strict=True):
            assert sample.top
            teacher, student = (with_rest(torch.tensor(top.logprobs)) for top in (sample.top, own_top))
            yield from (("kl_to_teacher", each) for each in kl(teacher, student).tolist())
