import json

import pytest
import torch
from safetensors.torch import load_file

from atoll.config.models import find_model
from atoll.core.errors import UserError
from atoll.core.sampling import Request
from atoll.learn.critic import Critic
from atoll.learn.settings import CriticSettings, LearnerSettings
from atoll.model.lora import Adapter
from atoll.model.settings import LoraSettings
from atoll.model.size import count
from tests.sample.test_engine import running
from tests.support.tensors import (
    Keeper,
    actor,
    flat_logprobs,
    forest,
    gradients,
    network,
    reference,
    sample,
    shake,
    skeleton,
)

LORA = LoraSettings(rank=4)
EXPERTS = LoraSettings(rank=2, targets=["q_proj", "experts.gate_up_proj", "experts.down_proj"])
CASES = [("llama", LORA), ("qwen3_moe", LORA), ("qwen3_moe", EXPERTS), ("qwen3_5", LORA)]


def scores(model, samples):
    return [pytest.approx(flat_logprobs(model, s.ids, s.positions).tolist(), abs=1e-4) for s in samples]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "lora"), CASES)
def test_the_adapter_the_merged_model_and_the_base_are_what_transformers_opens(
    models, tmp_path, monkeypatch, arch, lora
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    learner, rows = actor(models(arch), lora=lora, lr=3e-2, recompute=True), forest()[:3]
    learner.step(forest()), learner.step(forest())
    learner.export(tmp_path / "adapter"), learner.export(tmp_path / "merged", merged=True)
    trained = learner.score(rows)
    assert learner.score_base(rows) == scores(reference(models(arch)), rows) != trained
    assert learner.score(rows) == scores(reference(tmp_path / "adapter"), rows)
    assert trained == scores(reference(tmp_path / "merged"), rows)
    assert (tmp_path / "adapter/tokenizer.json").exists()

    weights = learner.publish(1, [keeper := Keeper()])
    torch.testing.assert_close(keeper.tensors, load_file(tmp_path / "adapter/adapter_model.safetensors"))
    assert weights.adapter == json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert trained == scores(reference(find_model(str(tmp_path / "adapter")).folder), rows)


def test_the_gradient_is_that_of_pefts_own_model(models, tmp_path):
    from peft import PeftModel

    learner = shake(
        actor(models(), lora=LORA, clip=1e9, loss=lambda rows: -rows.logprobs, skips_zero_advantage_rows=False)
    )
    learner.export(tmp_path)
    model = PeftModel.from_pretrained(reference(models()), tmp_path, is_trainable=True).base_model.model
    (-torch.cat([flat_logprobs(model, s.ids, s.positions) for s in forest()]).mean()).backward()
    learner.step(forest())
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(gradients(learner), expected, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize(("arch", "lora"), CASES)
async def test_a_sampler_with_its_own_network_serves_the_adapter(models, arch, lora):
    learner = shake(actor(models(arch), lora=lora), 0.3)
    async with running(network(models(arch), lora=lora)) as engine:
        weights = learner.publish(1, [await engine.begin()])
        assert await engine.commit(weights) == weights.hash
        reply = await engine.generate(Request([5, 6, 7], 6, 0))
    row = sample([5, 6, 7, *reply.ids], range(3, 3 + len(reply.ids)))
    assert learner.score([row]) == [pytest.approx(reply.logprobs, abs=1e-4)] != learner.score_base([row])


def test_the_base_has_no_masters_and_is_not_saved(models, tmp_path):
    learner = actor(models(), "bf16", lora=LORA)
    learner.step(forest())
    learner.save(tmp_path)
    assert {weight.dtype for weight in learner.network.parameters().values()} == {torch.bfloat16}
    saved = load_file(tmp_path / "weights.safetensors")
    assert saved.keys() == learner.optimizer.masters.keys() and all(".lora_" in name for name in saved)
    size = sum(weight.numel() for weight in saved.values())
    assert count(models(), LORA) == (reference(models()).num_parameters() + size, size)

    served = actor(models(), "bf16", lora=LORA, trains=False)
    served.load(tmp_path, weights_only=True)
    assert served.publish(1).hash == learner.publish(1).hash
    assert not served.weights.masters and not any(w.requires_grad for w in served.network.parameters().values())
    for other in (None, LoraSettings(rank=8)):
        with pytest.raises(UserError, match="of another model or adapter"):
            actor(models(), lora=other).load(tmp_path)


def test_an_adapter_starts_from_the_seed_and_the_name_alone(models):
    def start(seed, **settings):
        adapter = Adapter(skeleton(models()).model, LoraSettings(**settings), seed)
        return adapter.initial_weight("model.layers.1.self_attn.v_proj.lora_A.default.weight")

    assert start(1).equal(start(1, targets=["v_proj"])) and not start(1).equal(start(2))


def test_an_unknown_target_is_refused_with_the_known_ones(models):
    with pytest.raises(UserError, match=r"ends in 'up_proj'.*experts\.gate_up_proj"):
        skeleton(models("qwen3_moe"), lora=LoraSettings(targets=["q_proj", "up_proj"]))


@pytest.mark.parametrize(("arch", "lora"), CASES)
def test_a_critic_trains_its_adapter_and_its_head(models, arch, lora):
    critic = Critic(skeleton(models(arch), lora=lora), LearnerSettings(), CriticSettings(lr=1e-2))
    before = critic.read(list(critic.shapes()))
    losses = [critic.step(forest()).loss for _ in range(3)]
    assert losses[2] < losses[0]
    assert {name.split(".")[-3] for name in before if "value_head" not in name} == {"lora_A", "lora_B"}
    assert not any(weight.equal(before[name]) for name, weight in critic.read(list(before)).items())
