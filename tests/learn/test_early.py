"""Passes that run before the step never change its result."""

from dataclasses import replace

import pytest
import torch

from atoll.learn.early import key_of, match
from tests.support.models import tiny_model
from tests.support.ranks import Case, observe
from tests.support.tensors import forest, sample


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(tiny_model(tmp_path_factory.mktemp("model")), device="cpu")


def weighed(samples, factor):
    return [replace(each, weight=factor * (1 + index % 3)) for index, each in enumerate(samples)]


FINAL = weighed(forest(), 2.5)
SAME = weighed(forest(), 1.0)
EARLY = {
    "a part, in two calls": ([SAME[3:5], SAME[:2]], True),
    "all": ([SAME], True),
    "another advantage": ([[SAME[0], replace(SAME[1], targets=[9.0] * len(SAME[1].targets))]], False),
    "weights that changed unequally": ([[SAME[0], replace(SAME[1], weight=7.0)]], False),
    "a sample twice": ([SAME[:1], SAME[:1]], False),
    "another step's": ([forest(1)], False),
}


@pytest.mark.parametrize("name", EARLY)
def test_the_step_is_the_same_whatever_ran_early(case, name):
    early, is_used = EARLY[name]
    torch.testing.assert_close(observe(case, FINAL, early), observe(case, FINAL), atol=1e-5, rtol=1e-4)
    learner = case.build()
    for some in early:
        learner.accumulate(some)
    assert bool(learner.step(FINAL).early_tokens) == is_used
    assert learner.step(FINAL).early_tokens == 0


def test_new_weights_discard_the_early_gradient(case):
    learner = case.build()
    learner.accumulate(FINAL)
    learner.write({name: 2 * weight for name, weight in learner.read(list(learner.shapes())).items()})
    assert learner.step(FINAL).early_tokens == 0


def test_equal_samples_are_told_apart_by_weight():
    one, other = sample([5, 6], [1]), sample([5, 7], [1])
    final = [replace(one, weight=6.0), replace(one, weight=2.0), replace(other, weight=2.0)]
    assert match([one, other], final) == ([1, 2], 2.0)


def test_the_key_has_every_field_that_the_loss_reads():
    one = sample([5, 6], [1])
    changes = {
        "ids": [5, 7],
        "positions": [0],
        "pair": 1,
        "temperature": 2.0,
        "images": ("an image",),
        "grammars": ((0, 1, "g"),),
        "top": 1,
    }
    changes |= {name: [7.0] for name in ("logprobs", "targets", "reference", "old", "teacher")}
    assert vars(one).keys() - changes.keys() == {"weight", "versions", "experts"}
    assert all(key_of(replace(one, **{name: value})) != key_of(one) for name, value in changes.items())
