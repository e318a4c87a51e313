import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.model.weight_probe import PROBE, TINKER_LIMITS, ProbeCheck, server_limits


@given(st.integers(0, 2**32), st.floats(0, 0.1), st.lists(st.floats(0, 2), min_size=2, max_size=8))
def test_rounding_is_no_fault(seed, noise, steps):
    random, check, truth = np.random.default_rng(seed), ProbeCheck(server_limits("bf16")), np.full(32, -9.0)
    for version, step in enumerate(steps):
        truth = truth + step * random.normal(size=32)
        learner, server = (truth + noise * random.normal(size=32) for _ in range(2))
        assert check.fault(version, list(learner), list(server)) is None


def test_an_old_answer_is_caught_through_noise():
    random, check = np.random.default_rng(0), ProbeCheck(server_limits("bf16"))
    old = random.normal(size=32)
    assert check.fault(0, list(old), list(old + 0.01 * random.normal(size=32))) is None
    assert "answers like version 0" in check.fault(1, list(old + 0.15), list(old + 0.01 * random.normal(size=32)))


def test_a_noisy_sampler_is_compared_with_every_earlier_version():
    check, first = ProbeCheck(TINKER_LIMITS), np.full(32, -9.0)
    assert check.fault(0, list(first), list(first + 0.01)) is None
    assert check.fault(1, list(first - 0.01), list(first + 0.01)) is None  # the change is within the noise
    assert "answers like version 0" in check.fault(2, list(first - 0.03), list(first + 0.01))


@pytest.mark.parametrize("answer", [[], [float("nan")] * 32, [None] * 32])
def test_no_answer_is_no_proof(answer):
    assert ProbeCheck(server_limits("bf16")).fault(0, [-1.0] * 32, answer)


@torch.no_grad()
def test_two_kernels_in_bf16(engines):
    """Updates from far below bf16's last bit to far above it: none is doubted, and a deaf server is."""
    masters, noise = engines.model.state_dict(), torch.Generator().manual_seed(0)
    sides = [copy.deepcopy(engines.model).bfloat16() for _ in range(2)]
    sides[1].set_attn_implementation("eager")

    def answers():
        for side in sides:
            side.load_state_dict(masters)
            logprobs = side(torch.tensor([PROBE])).logits[0, :-1].float().log_softmax(-1)
            yield logprobs[range(32), PROBE[1:]].tolist()

    check = ProbeCheck(server_limits("bf16"))
    for version, size in enumerate([0, *np.geomspace(1e-11, 1e-5, 12)]):
        masters = {name: each + size * torch.randn(each.shape, generator=noise) for name, each in masters.items()}
        deaf, (learner, server) = copy.deepcopy(check), answers()
        assert check.fault(version, learner, server) is None
    assert learner != server
    assert "what it was before" in deaf.fault(version, learner, list(deaf._last_served))
