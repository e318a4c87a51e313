"""Sampling and training under a grammar, against a reference that lists every reply that the grammar allows."""

import asyncio
import json
import platform
from dataclasses import replace
from functools import partial

import pytest
import torch

from atoll.algorithms.samples import to_samples
from atoll.algorithms.sft import cross_entropy
from atoll.algorithms.surrogate import with_entropy
from atoll.core.errors import EpisodeFailure
from atoll.core.records import Episode
from atoll.core.sampling import Request, Stops
from atoll.gateway.recorder import Recorder
from atoll.gateway.render import ChatSettings, Renderer
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.turn_sampler import TurnSampler
from atoll.learn import logits as logits_module
from atoll.model.native import library
from atoll.store.episodes import json_default, restore_episode
from tests.sample.test_engine import running
from tests.support.chats import budget, user
from tests.support.models import tiny_model, tokenizer
from tests.support.tensors import actor, gradients, network, reference

TEMPERATURE = 0.7
WORDS = {"a": ["red", "rose", "rust", "blue"], "b": ["red", "green"]}


def schema(kind):
    properties = {"c": {"enum": WORDS[kind]}}
    return {"type": "object", "properties": properties, "required": ["c"], "additionalProperties": False}


def language(kind):
    """The ids of every reply that fits. Each token is one byte, so a text has one spelling."""
    texts = [f'{{"c":{space}"{word}"}}<|im_end|>' for space in ("", " ") for word in WORDS[kind]]
    return [tokenizer().encode(text) for text in texts]


def distributions(model, sample, kinds):
    """For each trained token, the log-probabilities of the tokens that could be there, and its own place among them."""
    logits = model(torch.tensor([sample.ids])).logits[0] / TEMPERATURE
    for position in sample.positions:
        allowed = list(range(logits.shape[1]))
        for start, end, grammar in sample.grammars:
            if start <= position < end:
                said = sample.ids[start:position]
                allowed = sorted({ids[len(said)] for ids in language(kinds[grammar]) if ids[: len(said)] == said})
        yield logits[position - 1, allowed].log_softmax(-1), allowed.index(sample.ids[position])


def expected(model, sample, kinds):
    return torch.stack([logprobs[own] for logprobs, own in distributions(model, sample, kinds)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its output layer is wider than its tokenizer, and of sizes that the kernels take."""
    sizes = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 128, "vocab_size": 320}
    return tiny_model(tmp_path_factory.mktemp("constrained"), **sizes)


@pytest.fixture(scope="module")
def played(folder):
    """Episodes with one prompt, whose turns are free or have either of two schemas; and the kind of each grammar."""
    chat, kinds = Renderer.load(folder, ChatSettings()), {}

    async def play(engine, seed):
        episode, recorder, messages = Episode(str(seed), "t", "g"), Recorder(chat), [user("Pick.")]
        turn_sampler = TurnSampler(chat, engine, episode, budget(seed=seed, temperature=TEMPERATURE))
        for kind in [("a", None, "a"), ("b", "a"), (None, "b")][seed % 3]:
            demand = ReplyFormat(schema=kind and schema(kind))
            reply = await recorder.chat(
                turn_sampler.sample, messages, (), "act", 40 if kind else 3, reply_format=demand
            )
            assert not kind or json.loads(reply.content)["c"] in WORDS[kind]
            messages += [reply.message, user("Again.")]
            kinds[episode.turns[-1].grammar] = kind
        return episode

    async def play_all():
        async with running(network(folder)) as engine:
            return await asyncio.gather(*(play(engine, seed) for seed in range(6)))

    return asyncio.run(play_all()), kinds


@pytest.fixture
def samples(played):
    return [sample for n, episode in enumerate(played[0]) for sample in to_samples(episode, n - 2.5)]


def test_the_sampler_gives_probabilities_among_the_allowed_tokens(folder, played, samples):
    model = reference(folder)
    for sample in samples:
        assert sample.logprobs == pytest.approx(expected(model, sample, played[1]).tolist(), abs=1e-4)


@pytest.mark.parametrize("path", ["native", "torch", "chunks", "rows", "entropy"])
def test_the_ratio_is_one_and_the_gradient_is_the_references(folder, played, samples, monkeypatch, path):
    plain_torch = path in ("torch", "rows")
    if plain_torch:
        monkeypatch.setattr(library, "BODIES", ())
    weight = 0.3 * (path == "entropy")
    loss = partial(with_entropy, loss=cross_entropy, weight=weight) if weight else cross_entropy
    learner, model = (
        actor(folder, loss=loss, temperature=TEMPERATURE, entropy=bool(weight), clip=1e9),
        reference(folder),
    )
    assert bool(learner.network.native) == (platform.machine() == "x86_64" and not plain_torch)
    if path == "chunks":
        monkeypatch.setattr(logits_module, "LOGIT_CHUNK", 320 * 7)
    if path == "rows":
        learner.network.shares_prefixes = False

    update = learner.step(samples)
    for index, sample in enumerate(samples):
        assert update.scores[index] == pytest.approx(sample.logprobs, abs=1e-4)
        for logprobs, own in distributions(model, sample, played[1]):
            each = -sample.targets[0] * logprobs[own] + weight * (logprobs.exp() * logprobs).sum()
            (each / update.tokens).backward(retain_graph=True)
    for name, gradient in gradients(learner).items():
        torch.testing.assert_close(gradient, model.get_parameter(name).grad, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("precision, native", [("fp32", True), ("fp32", False), ("bf16", True)])
def test_a_forced_token_has_no_gradient(folder, played, samples, precision, native):
    model, forced = reference(folder), []
    for sample in samples:
        only = [float(len(logprobs) == 1) for logprobs, _ in distributions(model, sample, played[1])]
        forced.append(replace(sample, targets=only))
    learner = actor(folder, precision, temperature=TEMPERATURE)
    learner.network.native = learner.network.native if native else None
    update = learner.step(forced)
    assert update.computed_tokens and update.grad_norm == 0


def test_a_teacher_is_held_to_the_same_tokens(tmp_path, played, samples):
    folder = tiny_model(tmp_path, seed=1)
    teacher, model = (
        actor(folder, trains=False, temperature=TEMPERATURE, top_temperature=TEMPERATURE),
        reference(folder),
    )
    # It has no padding ids, which a free turn may have sampled.
    samples = [replace(sample, ids=[min(id, 258) for id in sample.ids]) for sample in samples]
    for sample, scores, top in zip(samples, teacher.score(samples), teacher.score_top(samples, 1, 259), strict=True):
        assert scores == pytest.approx(expected(model, sample, played[1]).tolist(), abs=1e-4)
        best = [logprobs.max().item() for logprobs, _ in distributions(model, sample, played[1])]
        assert [each for (each,) in top.logprobs] == pytest.approx(best, abs=1e-4)


def test_an_episode_stores_each_grammar_once(played):
    episode = played[0][0]
    text = json.dumps(episode, default=partial(json_default, {}))
    assert text.count("%llguidance") == 1 and sum(bool(turn.grammar) for turn in episode.turns) == 2
    assert restore_episode(json.loads(text), "", bytes) == episode


async def test_a_stop_string_ends_the_sampling_but_not_inside_reasoning(folder):
    said = "a Stop: b</think>\nc Stop: and more"
    request = Request([5, 6], 100, 0, stop_ids=(2,), grammar=f"start: {json.dumps(said)} <[2]>")
    async with running(network(folder)) as engine:
        for reasoning, text in [("none", "a Stop:"), ("optional", "a Stop:"), ("open", "a Stop: b</think>\nc Stop:")]:
            completion = await engine.generate(replace(request, stops=Stops(("never", "Stop:"), reasoning)))
            assert (tokenizer().decode(completion.ids), completion.finish) == (text, "stop")


async def test_a_grammar_that_breaks_down_fails_only_its_own_request(folder):
    choices = " | ".join(f'x "b{n}"' for n in range(3000))
    request = Request([5, 6], 10, 0, grammar=f'start: /[a-z]/ "-" wide\nwide: {choices}\nx: "a"')
    async with running(network(folder)) as engine:
        with pytest.raises(EpisodeFailure, match="grammar could not be followed"):
            await engine.generate(request)
        assert len((await engine.generate(Request([5, 6], 3, 0))).ids) == 3
