"""The prefix cache of hybrid models, against transformers' own forward pass over each whole sequence."""

import asyncio
import functools
import random

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from atoll.core.sampling import Request
from atoll.model.compute import Compute
from atoll.model.settings import LoraSettings
from atoll.sample import tree
from atoll.sample.engine import Engine
from atoll.sample.hybrid import PROMPT_MARGIN, HybridDecoder
from atoll.sample.next_token import sample_next_tokens
from atoll.sample.rows import RowDecoder
from atoll.sample.sequence import Sequence
from tests.sample.test_engine import PROMPT, expected, running
from tests.support.models import ARCHITECTURES, tiny_model, tokenizer
from tests.support.runs import Project
from tests.support.tensors import actor, forest, network, reference, shake

DELTA = ARCHITECTURES["qwen3_5"][1]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "num_local_experts": 0}
FAMILIES = {
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "olmo_hybrid": DELTA,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
}


def with_long_memory(folder):
    """Slow the decay. A random model forgets within a few tokens, which would hide a wrong state."""
    model = reference(folder)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    kinds = ["linear_attention", "full_attention", "linear_attention"]
    return with_long_memory(
        tiny_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5", num_hidden_layers=3, layer_types=kinds)
    )


def stored_bytes(decoder):
    return sum(tensor.nbytes for cache in (decoder.cache, decoder.mixers.store) for tensor in cache.tensors.values())


@torch.inference_mode()
def traffic(decoder, seed, passes):
    """Admit, cancel and continue sequences at random. Their prompts repeat, cut, extend and leave earlier ones."""
    rng, seen, waiting, active, sequences = random.Random(seed), [PROMPT[:20]], [], [], []
    for _ in range(passes):
        while len(waiting) < 3:
            earlier = rng.choice(seen[-6:])
            kept = rng.choice([len(earlier), len(earlier) - 1, rng.randint(0, len(earlier))])
            prompt = earlier[: min(kept, 40)] + rng.choices([3, 4], k=rng.choice([0, 0, 1, 2, 11])) or [5]
            waiting.append(Sequence(Request(prompt, rng.randint(1, 4), rng.randrange(2))))
            seen.append(prompt)
        while waiting and (not active or rng.random() < 0.7) and decoder.admit(waiting[0]):
            active.append(waiting.pop(0))
            sequences.append(active[-1])
        sample_next_tokens(*decoder.advance(), 0)
        for sequence in [each for each in active if each.completion() or rng.random() < 0.05]:
            decoder.release(sequence)
            active.remove(sequence)
            seen.append(sequence.request.prompt_ids + sequence.ids)
    return [sequence for sequence in sequences if sequence.ids]


@torch.no_grad()
def assert_logprobs_match(folder, sequences):
    assert len(sequences) >= 8
    rows = [torch.tensor(each.request.prompt_ids + each.ids) for each in sequences]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    logprobs = reference(folder)(ids, use_cache=False).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
    for sequence, row in zip(sequences, logprobs[..., 0].tolist(), strict=True):
        start = len(sequence.request.prompt_ids) - 1
        assert sequence.logprobs == pytest.approx(row[start : start + len(sequence.ids)], abs=1e-4)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
@pytest.mark.parametrize("cache_bytes", [2**15, 2**16, 2**24])
@pytest.mark.parametrize("prefill", [5, 1024])
def test_any_traffic_gives_the_models_logprobs_within_the_caches_size(folder, monkeypatch, seed, cache_bytes, prefill):
    monkeypatch.setattr(tree, "PREFILL_TOKENS", prefill)
    decoder = HybridDecoder(network(folder), cache_bytes)
    assert_logprobs_match(folder, traffic(decoder, seed, 40))
    assert stored_bytes(decoder) <= cache_bytes


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_other_hybrids_are_served_in_the_same_way(tmp_path, monkeypatch, family):
    monkeypatch.setitem(ARCHITECTURES, family, (family, FAMILIES[family]))
    folder = with_long_memory(tiny_model(tmp_path, family))
    decoder = Engine(network(folder), Compute()).decoder
    assert isinstance(decoder, HybridDecoder)
    assert_logprobs_match(folder, traffic(decoder, 0, 20))


async def computed_for(engine, *prompts, max_tokens=1):
    """The number of tokens computed for these prompts, and their replies."""
    before = engine.decoder.computed_tokens
    replies = await asyncio.gather(*(engine.generate(Request(ids, max_tokens, n)) for n, ids in enumerate(prompts)))
    return engine.decoder.computed_tokens - before, replies


async def test_a_groups_prompt_and_earlier_turns_are_computed_once(folder):
    async with running(network(folder)) as engine:
        count, group = await computed_for(engine, *[PROMPT] * 8, max_tokens=3)
        assert count <= len(PROMPT) + 8 * 2
        next_turn = [*PROMPT, *group[0].ids, 5, 6]
        assert (await computed_for(engine, next_turn))[0] == 3
        late_rollout = PROMPT
        assert (await computed_for(engine, late_rollout))[0] == PROMPT_MARGIN
        without_reasoning = [*PROMPT[:-4], 5, 6, 7, 8]
        assert (await computed_for(engine, without_reasoning))[0] == PROMPT_MARGIN


async def test_a_system_prompt_is_kept_once_two_tasks_have_had_it(folder):
    async with running(network(folder)) as engine:
        counts = [(await computed_for(engine, PROMPT + [task] * 20))[0] for task in (3, 4, 5, 6)]
    assert counts == [60, 60, 20, 20]


async def test_requests_that_came_apart_share_one_pass(folder):
    model, widths = network(folder), []
    async with running(model) as engine:
        model.body.norm.register_forward_hook(lambda _, inputs, output: widths.append(output.shape[:2].numel()))
        long = asyncio.create_task(engine.generate(Request(PROMPT[:5], 10_000, 0)))
        while len(widths) < 2:
            await asyncio.sleep(0)
        await engine.generate(Request(PROMPT[5:], 4, 0))
        long.cancel()
    assert [width for width in widths if width > 1] == [5, 35 + 1, 2, 2, 2]


async def test_a_cache_too_small_for_one_state_serves_one_sequence_at_a_time(folder):
    requests = [Request([*PROMPT, n], 3, n) for n in range(3)]
    async with running(network(folder)) as engine:
        engine.decoder = HybridDecoder(engine.network, 1)
        replies = await asyncio.gather(*map(engine.generate, requests))
    for request, reply in zip(requests, replies, strict=True):
        assert reply.logprobs == pytest.approx(expected(reference(folder), request, reply), abs=1e-4)


@pytest.mark.parametrize("lora", [None, LoraSettings(rank=2)], ids=["full", "lora"])
async def test_the_learners_model_is_left_as_it_was_and_no_state_outlives_its_weights(folder, tmp_path, lora):
    learner, request = shake(actor(folder, lr=0.05, lora=lora)), Request(PROMPT, 4, 0)
    model = learner.network

    def patches():
        return model.config._attn_implementation, [vars(module).get("forward") for module in model.model.modules()]

    before, scores = patches(), learner.score(forest())
    async with running(model) as engine:
        assert isinstance(engine.decoder, HybridDecoder)
        await engine.generate(request)
        assert (patches(), learner.score(forest())) == (before, scores)
        learner.step(forest())
        await engine.commit(learner.publish(1, [await engine.begin()]))
        reply = await engine.generate(request)
    learner.export(tmp_path, merged=True)
    assert reply.logprobs == pytest.approx(expected(reference(tmp_path), request, reply), abs=1e-4)


def test_the_same_traffic_gives_the_same_bits(folder):
    first, second = (traffic(HybridDecoder(network(folder), 2**15), 0, 20) for _ in range(2))
    assert [each.logprobs for each in first] == [each.logprobs for each in second]


async def test_a_grammar_holds_beside_a_free_request_with_the_same_prompt(folder):
    free = Request(PROMPT, 6, 0)
    bound = Request(PROMPT, 6, 0, stop_ids=(2,), grammar='start: "yes" <[2]>')
    async with running(network(folder)) as engine:
        free_reply, bound_reply = await asyncio.gather(engine.generate(free), engine.generate(bound))
    assert tokenizer().decode(bound_reply.ids) == "yes<|im_end|>"
    assert free_reply.logprobs == pytest.approx(expected(reference(folder), free, free_reply), abs=1e-4)


async def test_bf16_is_close_to_fp32(folder):
    requests = [Request([*PROMPT, n], 4, n) for n in range(2)]
    async with running(network(folder, "bf16")) as engine:
        assert isinstance(engine.decoder, HybridDecoder)
        replies = await asyncio.gather(*map(engine.generate, requests))
    for request, reply in zip(requests, replies, strict=True):
        assert reply.logprobs == pytest.approx(expected(reference(folder), request, reply), abs=0.1)


def test_a_mixer_that_cannot_go_on_from_a_state_keeps_separate_rows(folder, monkeypatch):
    forward = Qwen3_5GatedDeltaNet.forward

    @functools.wraps(forward)
    def forgetful(self, hidden_states, cache=None, **options):
        if cache is not None and hidden_states.shape[1] > 1:
            state = cache.layers[self.layer_idx].recurrent_states[0]
            if state is not None:
                state.zero_()
        return forward(self, hidden_states, cache, **options)

    monkeypatch.setattr(Qwen3_5GatedDeltaNet, "forward", forgetful)
    assert isinstance(Engine(network(folder), Compute()).decoder, RowDecoder)


@pytest.mark.slow
def test_a_repeatable_run_ends_with_the_same_weights_when_it_is_resumed(folder, tmp_path):
    project, resumed = Project(tmp_path, folder), tmp_path / "resumed"
    project.train("repeatable=true", "steps=3")
    for steps in (1, 3):
        project.train("repeatable=true", f"steps={steps}", f"out={resumed}")
    assert project.state() == project.state(resumed)
