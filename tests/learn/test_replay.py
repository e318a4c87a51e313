from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from atoll.core.errors import RunError
from atoll.learn.pack import pack_trees
from tests.support import ranks
from tests.support.mixtures import EXPERTS, FAMILIES, disagreement, mixture, own_experts, routed, run_by_hand
from tests.support.models import tiny_model
from tests.support.ranks import Case, observe
from tests.support.tensors import actor, forest, gradients, reference, skeleton

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return mixture(tmp_path_factory.mktemp("mixture"))


def policy_gradient(rows):
    return -rows.logprobs * rows.advantages


def partly_own(folder, samples):
    """Give every other token the model's own choice in the first layer that has a router."""
    model = reference(folder)
    for sample in samples:
        if sample.experts is not None:
            own = own_experts(model, sample.ids)
            layer = own.any((0, 2)).argmax()
            sample.experts[::2, layer] = own[::2, layer]
    return samples


def by_hand(folder, samples):
    """Return the gradient of separate rows, and the share of trained tokens' choices that the routers differ on."""
    model, differs = reference(folder), []
    tokens = sum(len(sample.positions) for sample in samples)
    for sample in samples:
        logits, own = run_by_hand(model, sample.ids[:-1], sample.experts)
        before = [position - 1 for position in sample.positions]
        logprobs = logits.log_softmax(-1)[before, [sample.ids[position] for position in sample.positions]]
        (-(logprobs * torch.tensor(sample.targets)).sum() / tokens).backward()
        if sample.experts is not None and any(sample.targets):
            differs += (own != sample.experts).any(-1)[before][:, own.any((0, 2))].flatten().tolist()
    return {name: weight.grad for name, weight in model.named_parameters()}, np.mean(differs)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {}), ("qwen3_moe", {"budget": 24, "recompute": True})]
    + [pytest.param(family, {"recompute": True}, marks=slow) for family in list(FAMILIES)[1:]],
    ids=str,
)
def test_the_gradient_is_that_of_separate_rows_with_the_given_experts(tmp_path, family, options):
    folder = mixture(tmp_path, family)
    samples = partly_own(folder, routed(forest()))
    learner = actor(folder, loss=policy_gradient, clip=1e9, **options)
    update = learner.step(samples)
    expected, share = by_hand(folder, samples)
    found = {name: gradient.to_dense() for name, gradient in gradients(learner).items()}
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
    routers = [name for name in found if name.endswith((".gate.weight", ".router.weight"))]
    assert routers and all(found[name].any() for name in routers)
    assert update.disagreement == {0: pytest.approx(share)} and 0.5 < share < 0.9


def test_the_models_own_experts_change_nothing_and_keep_prefixes_shared(folder):
    model, plain = reference(folder), forest()
    samples = [replace(sample, experts=own_experts(model, sample.ids).astype(np.uint8)) for sample in plain]
    replayed, free = actor(folder).step(samples), actor(folder).step(plain)
    assert (replayed.disagreement, free.disagreement) == ({0: 0.0}, {})
    assert replayed.computed_tokens == free.computed_tokens
    assert replayed.grad_norm == pytest.approx(free.grad_norm, rel=1e-5)


def test_disagreement_is_counted_by_the_version_that_sampled(folder):
    sample = replace(forest()[0], versions=[3, 3, 4])
    experts = own_experts(reference(folder), sample.ids)
    experts[-3, -1] = (experts[-3, -1] + 1) % EXPERTS  # the last of two routers, before the last trained token
    assert actor(folder).step([replace(sample, experts=experts)]).disagreement == {3: 0.0, 4: 0.5}


def test_samples_share_tokens_up_to_their_first_different_experts():
    (first,) = routed(forest()[:1])
    experts = first.experts.astype(np.uint16)
    assert next(pack_trees([first, replace(first, experts=experts.copy())], 999)).starts == [0, first.positions[-1]]
    experts[5, -1, -1] += 1
    assert next(pack_trees([first, replace(first, experts=experts)], 999)).starts == [0, 5]


def test_a_layer_that_a_server_left_as_zeros_routes_for_itself(folder):
    (sample,) = routed(forest()[:1])
    learner = actor(folder)
    zeros = replace(sample, experts=np.zeros_like(sample.experts))
    assert learner.score([zeros]) == learner.score([replace(sample, experts=None)]) != learner.score([sample])


def test_a_recomputed_layer_has_its_own_passs_experts_though_others_ran_since(folder):
    samples = routed(forest())[:2]

    def gradient(recompute):
        learner = actor(folder)
        with learner.network.gradient_checkpointing() if recompute else nullcontext():
            outputs = [learner._hidden(next(pack_trees([sample], 99)), [sample])[0] for sample in samples]
        for output in outputs:
            output[:, 0].sum().backward()
        return gradients(learner)

    torch.testing.assert_close(gradient(True), gradient(False))


@pytest.mark.parametrize("change", [lambda experts: experts[:, :2], lambda experts: experts + EXPERTS - 1])
def test_another_models_experts_are_refused(folder, change):
    (sample,) = routed(forest()[:1])
    with pytest.raises(RunError, match="routing_replay = false"):
        actor(folder).step([replace(sample, experts=change(sample.experts))])


def test_a_router_that_does_not_choose_with_topk_is_left_alone(tmp_path):
    assert skeleton(tiny_model(tmp_path, "phimoe", num_local_experts=4)).routers is None


def test_a_router_that_ignores_the_given_experts_fails_the_trial(folder, monkeypatch):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

    def forward(self, hidden):
        logits = hidden.flatten(0, -2) @ self.weight.T
        logits.topk(self.top_k)
        weights, chosen = logits.softmax(-1).sort(descending=True)
        return logits, weights[:, : self.top_k], chosen[:, : self.top_k]

    monkeypatch.setattr(Qwen3MoeTopKRouter, "forward", forward)
    network = skeleton(folder)
    assert network.routers is None and not any("forward" in vars(module) for module in network.model.modules())


@slow
def test_two_ranks_give_one_processs_gradient_and_disagreement(folder, tmp_path):
    samples = partly_own(folder, routed(forest())[:8])
    expected, share = observe(Case(folder), samples), disagreement(Case(folder), samples)
    with ranks.start(tmp_path, 2) as two:
        for layout in ({"micro_batch_tokens": 24}, {"tensor_parallel": 2}, {"context_parallel": 2}):
            case = Case(folder, settings=layout | {"gradient_checkpointing": True})
            torch.testing.assert_close(two(observe, case, samples), expected, atol=1e-4, rtol=1e-4)
            assert two(disagreement, case, samples) == pytest.approx(share)
