"""`doctor` refuses a division among ranks that the learner would refuse."""

from types import SimpleNamespace

import psutil
import pytest

from atoll.cli.doctor.checks import examine
from atoll.cli.doctor.layout import check_layout
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.plan import Plan
from atoll.core.errors import UserError
from atoll.model.hardware import Hardware
from tests.support.models import tiny_model


def recipe(project, folder, words):
    return load(project.path, parse_overrides([f"model.name={folder}", *words.split()]))


@pytest.mark.parametrize(
    ("arch", "words", "message"),
    [
        ("gpt2", "cluster.learner_ranks=2 learner.pipeline_parallel=2", "cannot cut GPT2LMHeadModel"),
        ("gpt2", "cluster.learner_ranks=2 learner.tensor_parallel=2", "has no plan for splitting"),
        ("gemma2", "cluster.learner_ranks=2 learner.context_parallel=2", "needs plain attention"),
    ],
)
def test_it_is_refused_even_on_a_machine_without_the_device(project, tmp_path, monkeypatch, arch, words, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        examine(recipe(project, tiny_model(tmp_path / "other", arch), f"model.device=cuda {words}"))


def test_it_is_tried_only_if_the_trial_fits_in_memory(project, models, monkeypatch):
    words = "cluster.learner_ranks=4 learner.pipeline_parallel=2 learner.expert_parallel=2 lora.rank=2"
    plan = Plan.make(recipe(project, models("qwen3_moe"), words), ("train",), weights=False)
    assert "among 4 ranks" in check_layout(plan, Hardware("cpu", "fp32")).detail
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert "not tried" in check_layout(plan, Hardware("cpu", "fp32")).detail
