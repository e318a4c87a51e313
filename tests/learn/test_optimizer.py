"""A recipe's optimizer keys give the updates of torch's own AdamW."""

import pytest
import torch

from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError
from atoll.model.hardware import Hardware
from tests.support import ranks
from tests.support.optimizers import build, updates

KEYS = "algorithm.weight_decay=0.3 algorithm.adam_betas=[0.5,0.7] algorithm.adam_epsilon=1e-3"
CRITIC = "algorithm.name=ppo algorithm.critic.lr=1e-2 algorithm.critic.head_lr=1e-2"
CRITIC_KEYS = "algorithm.critic.weight_decay=0 algorithm.critic.adam_betas=[0,0.9] algorithm.critic.adam_epsilon=1e-2"
OF_KEYS = {"weight_decay": 0.3, "betas": (0.5, 0.7), "eps": 1e-3}
CASES = {
    "defaults": ("", {"weight_decay": 0}),
    "actor": (KEYS, OF_KEYS),
    "critic like the policy": (f"{CRITIC} {KEYS}", OF_KEYS),
    "critic": (f"{CRITIC} {KEYS} {CRITIC_KEYS}", {"weight_decay": 0, "betas": (0.0, 0.9), "eps": 1e-2}),
}


def recipe(project, words):
    return load(project.path, parse_overrides(words.split()))


def replayed(found, **options):
    """Return the weights that torch's AdamW makes of the same start and gradients."""
    weights = {name: weight.clone() for name, weight in found["start"].items()}
    adam = torch.optim.AdamW(weights.values(), lr=1e-2, **options)
    for gradients in found["gradients"].values():
        for name, weight in weights.items():
            weight.grad = gradients[name]
        adam.step()
    return weights


@pytest.mark.parametrize("case", CASES)
def test_alone(project, models, case):
    words, options = CASES[case]
    found = updates(recipe(project, words), models(), Hardware("cpu", "fp32"))
    torch.testing.assert_close(found["end"], replayed(found, fused=True, **options), atol=0, rtol=0)


@pytest.mark.slow
def test_sharded(project, models, tmp_path):
    with ranks.start(tmp_path, 2) as call:
        for words, options in CASES.values():
            found = call(updates, recipe(project, words), models(), Hardware(ranks.DEVICE, "fp32"))
            torch.testing.assert_close(found["end"], replayed(found, **options), atol=1e-6, rtol=0)


def test_the_keys_outlast_loading_a_checkpoint(project, models, tmp_path):
    actor = build(recipe(project, KEYS), models(), Hardware("cpu", "fp32"))
    actor.save(tmp_path / "saved")
    actor.load(tmp_path / "saved")
    assert all(group.items() >= OF_KEYS.items() for group in actor.optimizer.adam.param_groups)


@pytest.mark.parametrize("word", ["weight_decay=-1", "adam_betas=[0.9,1]", "adam_betas=[0.9]", "adam_epsilon=0"])
def test_a_value_that_adam_cannot_use_is_refused(project, word):
    with pytest.raises(UserError, match=word.split("=")[0]):
        recipe(project, f"algorithm.{word}")
