import copy
import math
from dataclasses import replace

import pytest
import torch

from atoll.core.errors import RunError, UserError
from atoll.placement.tinker import service
from tests.support import tensors
from tests.support.tinker import KEY


def squared(rows):
    """It has a gradient where the advantage is zero, and ties a row's tokens together."""
    return (rows.logprobs + 5 - rows.advantages).square() * rows.logprobs.sum(-1, keepdim=True).cos()


def adapter(stand_in):
    return next(iter(stand_in.learners.values()))


@pytest.mark.slow
@pytest.mark.parametrize("words", [(), ("algorithm.kl=0.5",), (f"algorithm.loss={__file__}:squared",)])
def test_the_gradient_is_the_local_learners(stand_in, hosted, models, tmp_path, words):
    actor, samples = hosted(*words), tensors.forest()
    algorithm = actor.recipe.algorithm
    actor.step(
        [replace(sample, reference=sample.logprobs) for sample in samples[:2]]
    )  # so that the adapter is not zero
    base = actor.score_base(samples)
    assert base[0] == pytest.approx(tensors.actor(models()).score(samples)[0], abs=1e-4)
    assert base[0] != pytest.approx(actor.score(samples)[0], abs=1e-2)
    samples = [replace(sample, reference=row) for sample, row in zip(samples, base, strict=True)]
    model, adam = adapter(stand_in)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path / "merged")
    options = {
        "loss": algorithm.build_loss(),
        "skips_zero_advantage_rows": algorithm.skips_zero_advantage_rows,
        "clip": 1e9,
    }
    local = tensors.actor(tmp_path / "merged", **options)

    update, expected = actor.step(samples), local.step(samples)

    assert (update.loss, update.tokens) == (pytest.approx(expected.loss, abs=1e-4), expected.tokens)
    assert update.scores.keys() == expected.scores.keys() and len(update.scores) == len(samples) - (not words)
    assert update.grad_norm == pytest.approx(torch.nn.utils.get_total_norm(stand_in.gradients[-1].values()).item())
    whole = tensors.gradients(local)
    for name, gradient in stand_in.gradients[-1].items():
        # The chain rule through W + (32 / 4) · B · A.
        layer = name.split(".lora_")[0]
        a, b = (before[f"{layer}.lora_{part}.default.weight"] for part in "AB")
        full = 8 * whole[f"{layer.removeprefix('base_model.model.')}.weight"]
        wanted = b.T @ full if ".lora_A" in name else full @ a.T
        assert (gradient - wanted).norm() < 1e-3 * wanted.norm()
    for key in ("betas", "eps", "weight_decay"):
        assert adam.param_groups[0][key] == torch.optim.AdamW([torch.zeros(1)], weight_decay=0.0).defaults[key]


def test_adams_settings_reach_the_service(stand_in, hosted):
    actor = hosted("algorithm.weight_decay=0.1", "algorithm.adam_betas=[0.8,0.9]", "algorithm.adam_epsilon=1e-15")
    actor.step(tensors.forest()[:2])
    (group,) = adapter(stand_in)[1].param_groups
    assert (group["weight_decay"], group["betas"], group["eps"]) == (0.1, (0.8, 0.9), 1e-15)


def test_clipping_and_the_schedule_reach_the_service(stand_in, hosted):
    actor = hosted("algorithm.lr_warmup=3", "algorithm.max_grad_norm=0.001")
    assert actor.step(tensors.forest()[:2]).grad_norm > 0.01
    adam = adapter(stand_in)[1]
    assert adam.param_groups[0]["lr"] == pytest.approx(1e-2 / 4)
    moments = torch.nn.utils.get_total_norm([state["exp_avg"] for state in adam.state.values()])
    assert moments.item() == pytest.approx(0.1 * 0.001, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lr", "noise", "advantage", "skipped", "changes"),
    [
        (1e-2, 0.0, 1.0, None, True),
        (0, 0.01, 1.0, None, False),
        (1e-30, 0.0, 1.0, None, False),
        (1e-2, 0.01, 0.0, "no gradient", False),
        (1e-2, 0.01, math.inf, "not finite", False),
    ],
)
def test_the_hash_changes_only_with_the_model(stand_in, hosted, lr, noise, advantage, skipped, changes):
    actor, stand_in.noise = hosted(f"algorithm.lr={lr}"), noise
    before = actor.publish(0).hash
    assert actor.step([tensors.sample(range(3, 9), [4, 5], advantage)]).skipped == skipped
    assert (actor.publish(1).hash != before) == changes
    assert len(stand_in.gradients) == (not skipped)


def test_an_update_that_ruins_the_weights_ends_the_run(stand_in, hosted):
    actor = hosted()
    actor.publish(0)
    next(each for each in adapter(stand_in)[0].parameters() if each.requires_grad).register_hook(lambda g: g * math.nan)
    with pytest.raises(RunError, match="no longer gives finite numbers"):
        actor.step(tensors.forest()[:1])


def test_a_failed_call_names_its_cause_but_not_the_key(stand_in, hosted):
    stand_in.faults["optim_step"] = ["error"]
    with pytest.raises(RunError, match=r"Tinker failed to train: .*broken for \$TINKER_API_KEY") as caught:
        hosted().step(tensors.forest()[:1])
    assert KEY not in str(caught.value)


def test_a_service_that_goes_away_ends_a_wait(stand_in, hosted, monkeypatch):
    actor = hosted()
    actor.publish(0)
    monkeypatch.setattr(service, "POLL", 0.01)
    monkeypatch.setattr(service, "OUTAGE", 0.05)
    stand_in.down = True
    with pytest.raises(RunError, match=r"status 503.*the same command resumes"):
        actor.score(tensors.forest()[:1])


def test_a_checkpoint_that_is_not_on_the_service(stand_in, hosted, tmp_path):
    actor = hosted()
    with pytest.raises(UserError, match="not trained on Tinker"):
        actor.load(tmp_path / "actor")
    actor.save(tmp_path / "actor")
    stand_in.states.clear()
    with pytest.raises(RunError, match=r"failed to load tinker://.*no such checkpoint"):
        actor.load(tmp_path / "actor")


def test_a_download_has_a_limit(hosted, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "MAX_FILE_BYTES", 5000)
    with pytest.raises(RunError, match=r"adapter_model\.safetensors is over the limit"):
        hosted().export(tmp_path)
