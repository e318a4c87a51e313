import math

import pytest
import torch

from atoll.algorithms.sao import dis
from atoll.algorithms.surrogate import clipped
from atoll.learn.losses import Rows


def slope(loss, logprob, sampled, advantage=1.0, old=None, **options):
    """dloss/dlp of one token."""
    own = torch.tensor([[logprob]], requires_grad=True)
    others = (torch.tensor([[value]]) for value in (logprob if old is None else old, sampled, advantage, True))
    loss(Rows(own, *others), **options).sum().backward()
    return own.grad.item()


@pytest.mark.parametrize("logprob", [-0.01, -1.0, -9.0])
def test_the_dis_weight_is_detached(logprob):
    assert slope(dis, logprob, logprob, bounds=(0.7, 6)) == -1


@pytest.mark.parametrize(("ratio", "weight"), [(0.69, 0), (0.71, 0.71), (5.9, 5.9), (6.1, 0), (math.exp(100), 0)])
@pytest.mark.parametrize("advantage", [2.0, -2.0])
def test_dis_masks_both_sides_whatever_the_sign(ratio, weight, advantage):
    got = slope(dis, -3.0, -3.0 - math.log(ratio), advantage, bounds=(0.7, 6))
    assert got == pytest.approx(-weight * advantage, abs=1e-4)


def test_the_dis_bounds_are_strict():
    assert slope(dis, -1.0, -1.0, bounds=(1, 2)) == slope(dis, -1.0, -1.0, bounds=(0.5, 1)) == 0


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected"), [(1.1, 1, -1.1), (1.3, 1, 0), (1.3, -1, 1.3), (0.7, -1, 0), (0.7, 1, -0.7)]
)
def test_clipping_stops_only_a_move_that_has_gone_far_enough(ratio, advantage, expected):
    got = slope(clipped, -2.0 + math.log(ratio), -2.0, float(advantage), old=-2.0, bounds=(0.8, 1.2))
    assert got == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("ratio", "weight"), [(0.1, 0.1), (1.5, 1.5), (50, 2)])
def test_the_sampler_is_corrected_for_apart_from_the_clip(ratio, weight):
    assert slope(clipped, -2.0, -2.0 - math.log(ratio), bounds=(0.8, 1.2)) == pytest.approx(-weight, abs=1e-5)
