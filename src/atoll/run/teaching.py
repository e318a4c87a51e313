"""What a teacher adds to the samples in distillation."""

from dataclasses import dataclass, replace

from atoll.core.records import Sample
from atoll.credit.samples import with_each
from atoll.learn.protocol import Acting
from atoll.run.config.supervised import Distill


@dataclass(frozen=True)
class Teaching:
    model: Acting
    algorithm: Distill
    vocabulary: int  # the student's

    @property
    def top_k(self) -> int:
        return min(self.algorithm.top_k, self.vocabulary)

    def with_targets(self, samples: list[Sample]) -> list[Sample]:
        if self.algorithm.offline:
            return self.with_top(samples)
        # The student may sample a padding id that the teacher's output layer does not reach.
        known = [replace(each, ids=[min(token, self.vocabulary - 1) for token in each.ids]) for each in samples]
        return with_each(samples, "teacher", self.model.score(known))

    def with_top(self, samples: list[Sample]) -> list[Sample]:
        return with_each(samples, "top", self.model.score_top(samples, self.top_k, self.vocabulary))
