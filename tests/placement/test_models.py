from pathlib import Path

import pytest

from atoll.core.errors import UserError


@pytest.mark.parametrize("words", [("algorithm.kl=0.01",), ("max_lag=1", "model.attention=flash")])
def test_a_run_with_lora_samples_from_the_adapter_that_it_trains(project, words):
    report = project.train(
        "steps=3", "lora.rank=4", "lora.merge=true", "model.precision=fp32", "model.device=cpu", *words
    )
    assert report.policy_changed
    assert all(step["gap"].get("0", {"max": 0})["max"] < 1e-4 for step in project.events("step"))
    assert (Path(report.model) / "adapter_model.safetensors").exists()
    assert (Path(report.model).parent / "merged/model.safetensors").exists()


def test_a_kernel_that_cannot_run_stops_a_run_before_its_first_step(project):
    with pytest.raises(UserError, match='"fused" fails on cpu'):
        project.train("model.device=cpu", "model.attention=fused")
