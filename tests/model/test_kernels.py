import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from transformers import AutoModelForCausalLM

from atoll.core.sampling import Request
from atoll.learn.pack import pack_trees
from atoll.model import branches
from atoll.model.hardware import Hardware
from atoll.model.kernels import check, make_attention
from atoll.model.network import Network
from atoll.model.settings import LoraSettings, ModelSettings
from tests.sample.test_engine import running
from tests.support.models import tiny_model
from tests.support.ranks import Case, observe
from tests.support.tensors import actor, flat_logprobs, forest, sample

CUDA = torch.cuda.is_available()
HARDWARE = Hardware("cuda", "bf16") if CUDA else Hardware("cpu", "fp32")
KERNELS = ["unfused", "flash", *["fused", "flex_attention"] * CUDA]


def tried(kernel, folder, hardware=HARDWARE):
    return check(ModelSettings(name="any", attention=kernel), folder, hardware)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("arch", "lora"), [("mistral", None), ("qwen3", LoraSettings()), ("qwen3_5", LoraSettings())])
def test_each_kernel_gives_the_same_gradient(tmp_path, monkeypatch, arch, lora, kernel):
    monkeypatch.setattr(branches, "KEYS_IN_A_CALL", 50)
    case = Case(tiny_model(tmp_path, arch, head_dim=32), lora=lora, kernel=kernel, **vars(HARDWARE))
    found, expected = (
        torch.cat([each.flatten() for each in observe(one, forest()[2:7])["gradient"].values()])
        for one in (case, case.alone)
    )
    assert (found - expected).norm() < (0.1 if CUDA else 1e-5) * expected.norm()


@pytest.mark.parametrize("arch", ["llama", "qwen3_5"])
@pytest.mark.parametrize("kernel", ["unfused", "flash"])
def test_the_chosen_kernel_is_the_only_one_that_runs(models, arch, kernel):
    learner = Case(models(arch), kernel=kernel, **vars(HARDWARE)).build()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        learner.step(forest()[:1])
    used = {event.name for event in profile.events() if "attention" in event.name and "aten::" in event.name}
    assert used and all({"unfused": "math", "flash": "flash"}[kernel] in name for name in used)


async def test_a_hybrid_still_samples_beside_a_chosen_kernel(models):
    learner = Case(models("qwen3_5"), kernel="unfused").build()
    async with running(learner.network) as engine:
        reply = await engine.generate(Request([5, 6, 7], 4, 0))
    row = sample([5, 6, 7, *reply.ids], range(3, 3 + len(reply.ids)))
    assert learner.score([row]) == [pytest.approx(reply.logprobs, abs=1e-4)]


@given(st.lists(st.lists(st.integers(0, 1), min_size=3, max_size=9), min_size=1, max_size=6), st.sampled_from([0, 3]))
def test_branches_see_their_ancestors_alone_on_any_tree_and_any_part_of_it(rows, window):
    (pack,) = pack_trees([sample(row, [len(row) - 1]) for row in rows], 1000)
    ends, positions, size = torch.tensor(pack.ends), torch.tensor(pack.positions), len(pack.ids)
    query, key, value = torch.randn(8, size, 8, generator=torch.Generator().manual_seed(0)).split([4, 2, 2])
    spans = [range(max(1, size // 3)), range(size - size // 2, size)]
    own = [*spans[0], *spans[1]]
    expected = make_attention(ends, positions, "unfused")(0, query, key, value, 0.3, window)[:, own]
    torch.testing.assert_close(
        make_attention(ends, positions, "flash", spans)(0, query[:, own], key, value, 0.3, window), expected
    )


def test_a_named_flash_kernel_gets_sequences_of_varied_length(models, monkeypatch):
    """The packages need a GPU, so this stand-in does what their documentation says."""

    def varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size):
        assert causal and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32 and window_size[1] == 0
        assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
        k = k.flip(0) if broken else k
        return branches._attend_on_cpu(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, window_size[0] + 1), None

    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_varlen_func=varlen))
    for broken in (False, True):
        result = tried("flash_attention_4", models("mistral"), Hardware("cpu", "fp32"))
        assert result.ok != broken and ("differ from the math kernel's" in result.detail) == broken


@pytest.mark.parametrize("kernel", ["auto", *KERNELS])
def test_a_kernel_is_checked_without_weights(tmp_path, kernel):
    (tiny_model(tmp_path, head_dim=64) / "model.safetensors").unlink()
    assert tried(kernel, tmp_path).ok


@pytest.mark.parametrize("kernel", ["fused", "flex_attention", "flash_attention_3"])
def test_a_kernel_that_cannot_run_names_the_setting_that_avoids_it(models, kernel):
    result = tried(kernel, models(), Hardware("cpu", "fp32"))
    assert not result.ok and result.detail.endswith('set model.attention = "auto"')


def test_a_soft_cap_is_kept_or_the_kernel_refused(tmp_path):
    folder, row = tiny_model(tmp_path, "gemma2", attn_logit_softcapping=0.01), forest()[0]
    assert "soft cap" in tried("flash", folder).detail and tried("unfused", folder).ok
    capped = flat_logprobs(
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), row.ids, row.positions
    )
    assert actor(folder).score([row]) == [pytest.approx(capped.tolist(), abs=1e-4)]


def test_a_recipe_that_needs_one_kernel_refuses_the_others():
    assert ModelSettings(name="any", attention="flash", allowed_attention=["flash"])
    with pytest.raises(ValidationError, match='this recipe needs "flash"'):
        ModelSettings(name="any", allowed_attention=["flash"])


@pytest.mark.parametrize("arch", ["llama", "qwen3_moe", "qwen3_5", "gemma2"])
def test_doctor_takes_the_models_own_layers_backward(tmp_path, monkeypatch, arch):
    kinds = {"layer_types": ["linear_attention", "full_attention"] * 2} if arch == "qwen3_5" else {}
    folder, hardware = tiny_model(tmp_path, arch, num_hidden_layers=4, **kinds), Hardware(HARDWARE.device, "bf16")
    assert tried("auto", folder, hardware).ok

    def broken(self, hidden, logits=Network.logits):
        if hidden.requires_grad:
            hidden.register_hook(lambda _: 1 / 0)
        return logits(self, hidden)

    monkeypatch.setattr(Network, "logits", broken)
    assert "ZeroDivisionError" in tried("auto", folder, hardware).detail
