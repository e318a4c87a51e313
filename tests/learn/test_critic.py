import math
from dataclasses import replace

import pytest
import torch

from atoll.learn.critic import Critic
from atoll.learn.settings import CriticSettings, LearnerSettings
from tests.support.tensors import forest, gradients, reference, sample, skeleton


def critic(folder, budget=None, **settings):
    return Critic(skeleton(folder), LearnerSettings(micro_batch_tokens=budget), CriticSettings(**settings), clip=1e9)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "qwen3_5"])
@pytest.mark.parametrize("budget", [20, 1000])
def test_values_and_gradients_on_a_tree_equal_those_of_flat_rows(models, architecture, budget):
    learner, model, samples = (
        critic(models(architecture), budget, lr=0, head_lr=0),
        reference(models(architecture)),
        forest(),
    )
    with torch.no_grad():
        head = learner.head.weight.normal_(generator=torch.Generator().manual_seed(0))[0].clone()
    values = [model.base_model(torch.tensor([s.ids]))[0][0, [p - 1 for p in s.positions]] @ head for s in samples]
    targets = torch.tensor([target for each in samples for target in each.targets])
    (torch.cat(values) - targets).square().mean().backward()

    assert [pytest.approx(each.tolist(), abs=1e-4) for each in values] == learner.score(samples)
    learner.step(samples)
    trained = {name: each for name, each in gradients(learner).items() if not name.startswith("value_head")}
    assert any("mlp" in name for name in trained) and not any("_attn." in name for name in trained)
    for name, gradient in trained.items():
        torch.testing.assert_close(gradient, model.get_parameter(name).grad, atol=1e-3, rtol=1e-3)


def test_the_first_hl_gauss_loss_is_ln_51(models):
    assert critic(models(), head="hl_gauss").step([sample([3, 4, 5], [1, 2], 1.0)]).loss == pytest.approx(math.log(51))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"head": "hl_gauss", "reward_range": (-2, 4)}])
def test_it_learns_each_prompts_mean_return(models, settings):
    learner = critic(models(), lr=1e-3, head_lr=2e-2, **settings)
    samples = [sample([9, 10, 20], [2], 1.0), sample([9, 10, 21], [2], 3.0), sample([9, 11, 20], [2], -1.0)]
    for _ in range(150):
        learner.step(samples)
    assert learner.score(samples) == [pytest.approx([value], abs=0.1) for value in (2, 2, -1)]


@pytest.mark.parametrize("train_attention", [False, True])
def test_attention_is_frozen_unless_asked_for(models, train_attention):
    learner = critic(models(), lr=1e-2, train_attention=train_attention)
    before = {name: weight.clone() for name, weight in learner.network.parameters().items()}
    for _ in range(2):
        learner.step(forest())
    moved = {name for name, weight in learner.network.parameters().items() if not weight.equal(before[name])}
    assert moved == {name for name in before if train_attention or "self_attn" not in name}


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_a_shallow_critic_reads_the_first_layers(models, architecture):
    learner, model = critic(models(architecture), layers=1), reference(models(architecture)).base_model
    with torch.no_grad():
        learner.head.weight.fill_(1)
    first = model(torch.tensor([[3, 4, 5]]), output_hidden_states=True).hidden_states[1]
    assert learner.score([sample([3, 4, 5, 6], [1, 3])]) == [
        pytest.approx(model.norm(first)[0, ::2].sum(1).tolist(), abs=1e-4)
    ]
    assert not any("layers.1" in name for name in learner.optimizer.masters)


def test_a_value_may_depend_on_earlier_logprobs_and_never_on_its_own_tokens(models):
    learner = critic(models(), sees_logprobs=True)
    with torch.no_grad():
        learner.head.weight.normal_(generator=torch.Generator().manual_seed(0))
    usual = sample([3, 4, 5, 6], [1, 2, 3], logprob=-0.1)
    one, other = learner.score([usual, replace(usual, logprobs=[-0.1, -4.0, -0.1])])
    assert [a == pytest.approx(b) for a, b in zip(one, other, strict=True)] == [True, True, False]
