"""A synchronous run's sampler shares the learner's tensors. What it acknowledges must be its own copies of them."""

import pytest

from atoll.core.errors import RunError
from atoll.model import network, packed
from atoll.model.native.library import KernelsUnavailable

pytestmark = pytest.mark.slow
ON_CPU = "model.device=cpu"  # only there are weights packed


@pytest.fixture
def without_kernels(monkeypatch):
    def unfit(*_):
        raise KernelsUnavailable("not in this test")

    monkeypatch.setattr(network, "Library", unfit)
    monkeypatch.setattr(packed, "SMALLEST", 1)


def test_packed_copies_that_are_renewed_pass(project, without_kernels):
    assert project.train(ON_CPU).policy_changed


def test_a_packed_copy_of_old_weights_stops_the_run(project, without_kernels, monkeypatch):
    monkeypatch.setattr(packed.PackedWeights, "clear", lambda self: None)
    with pytest.raises(RunError, match="the sampler serves weights"):
        project.train(ON_CPU)
    assert project.events("publish")[-1]["step"] == 1
