import math

import pytest
import torch

from atoll.algorithms.grpo import Grpo
from atoll.learn import logits
from atoll.model import attention
from tests.support.models import ARCHITECTURES
from tests.support.tensors import actor, flat_logprobs, forest, gradients, reference, sample


def flat_gradients(folder, samples, temperature):
    model = reference(folder)
    tokens = sum(len(s.positions) for s in samples)
    for s in samples:
        logprobs = flat_logprobs(model, s.ids, s.positions, temperature)
        weight = (logprobs.detach() - torch.tensor(s.logprobs)).exp().clamp(max=2)
        (-(weight * torch.tensor(s.targets) * logprobs).sum() / tokens).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("split", [False, True])
def test_the_packed_gradient_equals_the_flat_one(models, monkeypatch, arch, split):
    if split:  # micro-batches, attention blocks, logit chunks and checkpointing, all at once
        monkeypatch.setattr(attention, "BLOCK", 7)
        monkeypatch.setattr(logits, "LOGIT_CHUNK", 3 * 259)
    learner = actor(models(arch), budget=32 if split else None, recompute=split, temperature=0.7, clip=1e9)
    assert learner.shares_prefixes == (arch != "gemma2")
    learner.step(forest())
    torch.testing.assert_close(gradients(learner), flat_gradients(models(arch), forest(), 0.7), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_row_scores_the_same_alone_and_packed(models, arch):
    learner, model = actor(models(arch)), reference(models(arch))
    for row, packed in zip(forest(), learner.score(forest()), strict=True):
        assert packed == pytest.approx(learner.score([row])[0], abs=1e-4)
        assert packed == pytest.approx(flat_logprobs(model, row.ids, row.positions).tolist(), abs=1e-4)


def test_shared_tokens_are_computed_once_and_idle_rows_not_at_all(models):
    prompt = list(range(3, 103))
    rows = [sample([*prompt, 110 + i, 5], [100, 101]) for i in range(8)] + [sample([9] * 50, [49], 0.0)]
    update = actor(models()).step(rows)
    assert (update.flat_tokens, update.computed_tokens, update.tokens) == (866, 108, 17)


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_loss_is_the_mean_over_the_steps_tokens(models, budget):
    learner = actor(models(), budget=budget, loss=lambda rows: rows.advantages + 0 * rows.logprobs)
    assert learner.step([sample([3, 4], [1], 4.0), sample([5, 6, 7, 8], [1, 2, 3], 0.0)]).loss == 1


@pytest.mark.parametrize("junk", [math.nan, -math.inf, 200.0])
def test_what_a_loss_gives_on_padding_changes_nothing(models, junk):
    clean = actor(models(), loss=lambda rows: -rows.logprobs)
    dirty = actor(models(), loss=lambda rows: -rows.logprobs * torch.where(rows.mask, 1.0, junk))
    assert clean.step(forest()).loss == dirty.step(forest()).loss
    assert clean.publish(1).hash == dirty.publish(1).hash


def test_a_log_ratio_of_100_leaves_the_weights_finite(models):
    learner = actor(models())
    assert learner.step([sample([3, 4, 5], [1, 2], logprob=-105.5)]).skipped is None
    assert all(master.isfinite().all() for master in learner.optimizer.masters.values())


def test_a_step_that_is_not_finite_is_skipped_and_leaves_no_trace(models):
    learner, untouched = actor(models()), actor(models())
    assert learner.step([sample([3, 4, 5], [1, 2], math.nan)]).skipped == "not finite"
    assert learner.publish(0).hash == untouched.publish(0).hash
    learner.step(forest()), untouched.step(forest())
    assert learner.publish(1).hash == untouched.publish(1).hash


def test_a_step_with_no_gradient_moves_nothing_and_still_scores_a_row(models):
    learner = actor(models())
    learner.step(forest())
    before = learner.publish(1).hash
    update = learner.step([sample([3, 4, 5], [1, 2], 0.0)])
    assert (update.skipped, len(update.scores[0]), learner.publish(1).hash) == ("no gradient", 2, before)


def test_gradients_are_clipped(models):
    learner = actor(models(), clip=0.01)
    assert learner.step(forest()).grad_norm > 0.1
    assert torch.nn.utils.get_total_norm(gradients(learner).values()) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("kept", [0, 99])
def test_the_gradient_in_bf16_is_that_in_fp32_up_to_rounding(models, monkeypatch, kept):
    monkeypatch.setattr(attention, "BLOCK", 7)
    monkeypatch.setattr(attention, "KEPT_BLOCKS", kept)
    exact, rounded = learners = [actor(models(), precision) for precision in ("fp32", "bf16")]
    for learner in learners:
        learner.step(forest())
    for name, gradient in gradients(exact).items():
        assert (gradients(rounded)[name] - gradient).norm() < 0.05 * gradient.norm(), name


def test_a_hundred_tiny_updates_move_a_bf16_model(models):
    learner, row = actor(models(), "bf16", lr=1e-6), sample([3, 4, 5, 6], [1, 2, 3])
    weight = learner.network.parameters()["model.layers.0.mlp.up_proj.weight"]
    before = weight.detach().clone()
    for _ in range(100):
        learner.step([row])
    # Each update is far below the spacing of bf16 numbers this large, so only fp32 masters can add them up.
    large = before.abs() > 0.03
    assert weight.dtype == torch.bfloat16
    assert (weight != before)[large].float().mean() > 0.1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_saved_learner_goes_on_exactly(models, tmp_path, precision):
    first, second = actor(models(), precision), actor(models(), precision)
    first.step(forest(0))
    first.save(tmp_path)
    second.load(tmp_path)
    first.step(forest(1)), second.step(forest(1))
    torch.testing.assert_close(first.optimizer.masters, second.optimizer.masters, atol=0, rtol=0)


@pytest.mark.parametrize("arch", ["llama", "qwen3_moe", "qwen3_5"])
def test_transformers_opens_the_exported_master_weights(models, tmp_path, arch):
    learner = actor(models(arch), "bf16")
    learner.step(forest())
    learner.export(tmp_path)
    exported = {name: parameter.data for name, parameter in reference(tmp_path).named_parameters()}
    torch.testing.assert_close(exported, dict(learner.optimizer.masters), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_what_is_kept_for_the_backward_pass_grows_linearly(models, recompute):
    def kept(length):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            actor(models(), recompute=recompute).step([sample([5] * length, [length - 1])])
        return sum(storages.values())

    assert kept(2400) < 4.1 * kept(600)
    assert (kept(2400) < 3e6) == recompute


def test_the_rate_warms_up_and_then_halves(models):
    learner, rates = actor(models(), lr=4e-3, schedule=Grpo(lr_warmup=3, lr_half_life=1).schedule), []
    for _ in range(5):
        learner.step(forest())
        rates.append(learner.optimizer.adam.param_groups[0]["lr"])
    assert rates == pytest.approx([1e-3, 2e-3, 3e-3, 4e-3, 2e-3])


@pytest.mark.parametrize("prompt", [50, 95, 100, 300])
def test_a_group_shares_a_prompt_that_nearly_fills_a_micro_batch_or_overfills_it(models, prompt):
    rows = [sample([3] * prompt + [4 + n, 5, 6], range(prompt, prompt + 3)) for n in range(8)]
    assert actor(models(), budget=100).step(rows).computed_tokens == prompt + 8 * 2
