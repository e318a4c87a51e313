"""Score the held-out rows of a file: their loss, the accuracy of preferences, or the KL to a teacher."""

from statistics import fmean

import torch

from atoll.algorithms.distill import Teacher, kl, with_rest
from atoll.algorithms.samples import to_samples
from atoll.config.plan import Plan
from atoll.core.records import Episode, Sample, Task
from atoll.envs.file.turns import to_turns
from atoll.run.learners import Learners, as_run_error

ROWS_AT_ONCE = 256
TIE = 1e-4  # a margin no larger than this counts as half right

Measures = dict[str, list[float]]  # by name, a value for each token or each pair


@as_run_error()
def score_rows(learners: Learners, plan: Plan) -> dict[str, float]:
    """Return the mean of each measure over the held-out rows."""
    measures: Measures = {}
    for start in range(0, len(plan.rows), ROWS_AT_ONCE):
        for name, values in _measure(learners, plan, plan.rows[start : start + ROWS_AT_ONCE]).items():
            measures.setdefault(name, []).extend(values)
    return {name: fmean(values) for name, values in measures.items() if values}


def _measure(learners: Learners, plan: Plan, rows: list[Task]) -> Measures:
    # A row has one answer, or a chosen and a rejected one. The targets of a rejected answer's samples are −1.
    samples: list[Sample] = []
    row_of_sample: list[int] = []
    for number, row in enumerate(rows):
        for turns, sign in zip(to_turns(row, plan.renderer), (1.0, -1.0), strict=False):
            for sample in to_samples(Episode("", "", "", turns=turns), sign):
                samples.append(sample)
                row_of_sample.append(number)
    scores = learners.actor.score(samples)

    chosen = [logprobs for sample, logprobs in zip(samples, scores, strict=True) if sample.targets[0] > 0]
    measures = {"loss": [-logprob for logprobs in chosen for logprob in logprobs]}
    if plan.recipe.algorithm.paired:
        margins = [0.0] * len(rows)  # DPO's: how much more the chosen answer has gained on the reference
        log_odds = [0.0] * len(rows)  # of the chosen answer against the rejected one
        references = learners.score_reference(samples)
        for number, sample, logprobs, reference in zip(row_of_sample, samples, scores, references, strict=True):
            margins[number] += sample.targets[0] * (sum(logprobs) - sum(reference))
            log_odds[number] += sample.targets[0] * sum(logprobs)
        measures["preference_accuracy"] = [_is_right(margin) for margin in margins]
        measures["chosen_likelier"] = [_is_right(margin) for margin in log_odds]
    if learners.teacher:
        measures["kl_to_teacher"] = _kl_by_token(learners, learners.teacher, samples)
    return measures


def _is_right(margin: float) -> float:
    return float(margin > 0) if abs(margin) > TIE else 0.5


def _kl_by_token(learners: Learners, teacher: Teacher, samples: list[Sample]) -> list[float]:
    samples = teacher.with_top(samples)
    student_tops = learners.actor.score_top(samples, teacher.top_k, teacher.vocabulary)
    values: list[float] = []
    for sample, student_top in zip(samples, student_tops, strict=True):
        assert sample.top
        teacher_logprobs = with_rest(torch.tensor(sample.top.logprobs))
        student_logprobs = with_rest(torch.tensor(student_top.logprobs))
        values += kl(teacher_logprobs, student_logprobs).tolist()
    return values
