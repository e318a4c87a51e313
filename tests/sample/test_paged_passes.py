import asyncio
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from atoll.core.sampling import Request
from atoll.model.compute import Compute
from atoll.model.settings import LoraSettings
from atoll.sample import paged, slot_table, tree
from atoll.sample.engine import Engine
from atoll.sample.next_token import sample_next_tokens
from atoll.sample.sequence import Sequence
from tests.sample.test_engine import PROMPT, expected, running
from tests.sample.test_hybrid import FAMILIES, traffic, with_long_memory
from tests.support.models import tiny_model, tokenizer
from tests.support.paged import Tape, tensors_in, use_paged
from tests.support.tensors import actor, forest, network, reference, shake


def decoder_of(net):
    return Engine(net, Compute()).decoder


@torch.inference_mode()
def step(decoder, passes=1):
    for _ in range(passes):
        sample_next_tokens(*decoder.advance(), 0)


def start(decoder, count=3, length=40, **settings):
    """Admit sequences that differ only in their last token."""
    prompts = [[*(PROMPT * length)[: length - 1], 60 + number] for number in range(count)]
    sequences = [Sequence(Request(prompt, 30, seed, **settings)) for seed, prompt in enumerate(prompts)]
    assert all(map(decoder.admit, sequences))
    return sequences


def assert_transformers_agrees(folder, sequences):
    model = reference(folder)
    for sequence in sequences:
        assert sequence.logprobs == pytest.approx(expected(model, sequence.request, sequence), abs=1e-4)


@pytest.mark.parametrize("arch", ["qwen3", "mistral", "qwen3_moe", "qwen3_5"])
@pytest.mark.parametrize("prefill", [9, 1024])
def test_any_traffic_gives_the_tokens_of_the_plain_path(models, monkeypatch, caplog, arch, prefill):
    """There are twins, cancellations, evictions, prompts in pieces beside replies, and a table that has to grow."""
    monkeypatch.setattr(tree, "PREFILL_TOKENS", prefill)
    monkeypatch.setattr(slot_table, "SMALLEST_SHAPE", (1, 2))
    net = network(models(arch))
    plain = decoder_of(net)
    counts = use_paged(monkeypatch)
    fast = decoder_of(net)
    for decoder in (plain, fast):
        decoder.capacity = 150
        monkeypatch.setattr(decoder, "admit", forgetful(decoder))
    for before, after in zip(traffic(plain, 0, 25), traffic(fast, 0, 25), strict=True):
        assert after.ids == before.ids
        assert after.logprobs == pytest.approx(before.logprobs, abs=1e-5)
    assert not plain.paged and fast.paged.table.slots.any()
    assert not caplog.text
    assert counts["replays"] or prefill == 9  # then a hybrid always has some prompt left


def forgetful(decoder):
    """Return an `admit` that tries again whenever it is asked, as on a CPU, so that both paths get the same traffic."""
    admit = decoder.admit

    def try_again(sequence):
        decoder._refused = None
        return admit(sequence)

    return try_again


@pytest.mark.parametrize("arch", ["qwen3", "mistral", "qwen3_moe", "qwen3_5"])
def test_graphs_are_replayed_while_the_batch_the_cache_and_the_table_change(models, monkeypatch, caplog, arch):
    monkeypatch.setattr(slot_table, "SMALLEST_SHAPE", (4, 64))
    counts = use_paged(monkeypatch)
    decoder = decoder_of(network(models(arch)))
    sequences = start(decoder, length=4)
    step(decoder, 9)  # the cache grows
    assert counts["captures"] == 2 and counts["replays"]
    decoder.release(sequences[0])
    sequences += start(decoder, count=1, length=50)  # it takes the free row, and needs a wider table
    step(decoder, 6)
    decoder.release(sequences[1])
    step(decoder, 4)
    assert counts["captures"] == 4 and counts["replays"] >= 7 and not caplog.text
    assert_transformers_agrees(models(arch), sequences)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_other_hybrids_are_replayed_too(tmp_path, monkeypatch, caplog, family):
    folder = with_long_memory(tiny_model(tmp_path, family, **FAMILIES[family]))
    counts = use_paged(monkeypatch)
    decoder = decoder_of(network(folder))
    sequences = start(decoder)
    step(decoder, 8)
    assert counts["replays"] > 1 and "goes on without" not in caplog.text
    assert_transformers_agrees(folder, sequences)


async def test_experts_are_recorded_on_the_paged_path(models, monkeypatch):
    async def experts():
        async with running(network(models("qwen3_moe"))) as engine:
            requests = [Request(PROMPT[: 5 + seed], 12, seed, experts_from=0) for seed in range(3)]
            return [reply.experts for reply in await asyncio.gather(*map(engine.generate, requests))]

    before = await experts()
    counts = use_paged(monkeypatch)
    assert all(map(np.array_equal, before, await experts())) and counts["replays"]


@pytest.mark.parametrize("lora", [None, LoraSettings(rank=2)], ids=["full", "lora"])
@pytest.mark.parametrize("arch", ["qwen3", "qwen3_moe", "qwen3_5"])
async def test_a_graph_outlives_an_update_in_place_but_not_a_move(models, monkeypatch, tmp_path, caplog, arch, lora):
    counts = use_paged(monkeypatch)
    learner, request = shake(actor(models(arch), lr=0.05, lora=lora)), Request(PROMPT, 6, 0)
    async with running(learner.network) as engine:
        await engine.generate(request)
        learner.step(forest())
        await engine.commit(learner.publish(1, [await engine.begin()]))
        replies = [await engine.generate(request)]
        assert counts == {"captures": 1, "replays": 3 + 5}
        for weight in learner.network.model.parameters():  # as `offload` and `wake` do
            weight.data = weight.data.clone()
        replies.append(await engine.generate(request))
        assert counts["captures"] == 2 and not caplog.text
    learner.export(tmp_path, merged=True)
    for reply in replies:
        assert reply.logprobs == pytest.approx(expected(reference(tmp_path), request, reply), abs=1e-4)


async def test_a_grammar_and_each_seed_hold_in_a_replayed_batch(models, monkeypatch):
    free = [Request(PROMPT, 8, 1), Request(PROMPT, 8, 2, 0.5, top_k=9), Request(PROMPT, 8, 3, 0.0)]
    bound = Request(PROMPT, 8, 0, stop_ids=(2,), grammar='start: "always" <[2]>')
    async with running(network(models())) as engine:
        alone = [(await engine.generate(request)).ids for request in free]
    counts = use_paged(monkeypatch)
    async with running(network(models())) as engine:
        *together, constrained = await asyncio.gather(*map(engine.generate, [*free, bound]))
    assert [reply.ids for reply in together] == alone and counts["replays"]
    assert tokenizer().decode(constrained.ids) == "always<|im_end|>"


def test_every_pass_has_the_same_operators_shapes_and_buffers(models, monkeypatch):
    use_paged(monkeypatch)
    decoder = decoder_of(network(models("qwen3")))
    passes = []

    def record(size, forward, snapshot):
        with Tape() as tape:
            output = forward()
        made = {tensor.untyped_storage().data_ptr() for call in tape.calls for tensor in tensors_in(call[3])}
        read = {tensor.untyped_storage().data_ptr() for call in tape.calls for tensor in tensors_in(call[1:3])}
        shapes = [(call[0], [tensor.shape for tensor in tensors_in(call[1:])]) for call in tape.calls]
        passes.append((shapes, read - made, forward.args[0].data_ptr(), decoder.paged._current_addresses()))
        return output

    monkeypatch.setattr(decoder.paged.graphs, "run", record)
    sequences = start(decoder, count=4)
    step(decoder, 4)
    decoder.release(sequences[1])
    step(decoder, 2)
    assert len(passes) == 5
    assert passes[1] == passes[2] == passes[3] == passes[4]  # the first also checks the kernel


def host_work(decoder):
    """Return the calls, and the most new memory, of one pass."""
    calls = []
    tracemalloc.start()
    sys.setprofile(lambda frame, event, argument: calls.append(None))
    try:
        step(decoder)
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return len(calls), peak


def test_the_hosts_work_does_not_grow_with_the_context(models, monkeypatch):
    use_paged(monkeypatch)
    net = network(models())
    monkeypatch.setattr(net, "hidden", lambda ids, *_: torch.ones(len(ids), 32))
    work = []
    for length in (40, 4000):
        decoder = decoder_of(net)
        start(decoder, length=length)
        step(decoder, 8)
        work.append(host_work(decoder))
    (few_calls, little_memory), (calls, memory) = work
    assert calls <= few_calls * 1.05  # a collection of garbage may add a few
    assert memory < little_memory + 4000


def test_a_refused_prompt_is_not_matched_again_until_there_may_be_room(models, monkeypatch):
    use_paged(monkeypatch)
    decoder = decoder_of(network(models()))
    decoder.capacity = 80
    [first] = start(decoder, count=1)
    second = Sequence(Request([5] * 20, 30, 0))
    assert not decoder.admit(second)
    with monkeypatch.context() as patch:
        patch.setattr(decoder.trie, "match", None)
        assert not decoder.admit(second)
    decoder.release(first)
    assert decoder.admit(second)


def missing_kernel(*arguments):
    raise ModuleNotFoundError("No module named 'triton'")


def short_sighted_kernel(*arguments):
    return paged.gather_and_attend(*arguments[:-1], 20)


@pytest.mark.parametrize("arch", ["llama", "qwen3_5"])
@pytest.mark.parametrize(("kernel", "reason"), [(missing_kernel, "triton"), (short_sighted_kernel, "result is wrong")])
def test_a_faulty_kernel_changes_no_token(models, monkeypatch, caplog, arch, kernel, reason):
    use_paged(monkeypatch, kernel)
    decoder = decoder_of(network(models(arch)))
    sequences = start(decoder)
    step(decoder, 4)
    assert reason in caplog.text and not decoder.paged
    assert_transformers_agrees(models(arch), sequences)


@pytest.mark.parametrize("arch", ["llama", "qwen3_5"])
@pytest.mark.parametrize("reason", ["result is wrong", "needs the host", "calls index", "calls bincount"])
def test_a_model_that_cannot_be_replayed_changes_no_token(models, monkeypatch, caplog, arch, reason):
    counts = use_paged(monkeypatch)
    net = network(models(arch))
    decoder = decoder_of(net)

    def read_on_the_host(module, arguments):
        [ids] = arguments
        if reason == "needs the host":
            return ids + 0 * ids.max().item()
        if reason == "calls index":
            return ids[ids >= 0].view_as(ids)
        if reason == "calls bincount":
            return ids + 0 * ids[0].bincount().sum()
        return ids.clone() if ids.shape[1] > 4 else torch.full_like(ids, sequences[0].ids[-1])  # a graph keeps this id

    net.model.get_input_embeddings().register_forward_pre_hook(read_on_the_host)
    sequences = start(decoder, count=1)
    step(decoder, 6)
    assert reason in caplog.text and counts["replays"] == (reason == "result is wrong")
    assert_transformers_agrees(models(arch), sequences)
