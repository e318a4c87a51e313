import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.model.weights import PROBE
from atoll.sample.external.proof import Proof


@given(st.integers(0, 2**32), st.floats(0, 0.1), st.lists(st.floats(0, 2), min_size=2, max_size=8))
def test_rounding_is_no_fault(seed, noise, steps):
    random, proof, truth = np.random.default_rng(seed), Proof("bf16"), np.full(32, -9.0)
    for step in steps:
        truth = truth + step * random.normal(size=32)
        learner, server = (truth + noise * random.normal(size=32) for _ in range(2))
        assert proof.fault(list(learner), list(server)) is None


def test_an_old_answer_is_caught_through_noise():
    random, proof = np.random.default_rng(0), Proof("bf16")
    old = random.normal(size=32)
    assert proof.fault(list(old), list(old + 0.01 * random.normal(size=32))) is None
    assert "nearer" in proof.fault(list(old + 0.15), list(old + 0.01 * random.normal(size=32)))


@pytest.mark.parametrize("answer", [[], [float("nan")] * 32, [None] * 32])
def test_no_answer_is_no_proof(answer):
    assert Proof("bf16").fault([-1.0] * 32, answer)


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

    proof = Proof("bf16")
    for size in [0, *np.geomspace(1e-11, 1e-5, 12)]:
        masters = {name: each + size * torch.randn(each.shape, generator=noise) for name, each in masters.items()}
        deaf, (learner, server) = copy.deepcopy(proof), answers()
        assert proof.fault(learner, server) is None
    assert learner != server
    assert "what it was before" in deaf.fault(learner, list(deaf._last[1]))
