import functools
import json

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.algorithms.samples import to_samples
from atoll.core.errors import UserError
from atoll.core.images import images_of
from atoll.core.vision import Layout, VisionSettings
from atoll.gateway.template import BadRequest
from tests.support.chats import BASH, extends, recorded, renderer
from tests.support.seeing import noise, prompt, says, seeing

A, B, C = noise(0), noise(1), noise(2, 16, 30)
loaded = functools.cache(seeing)
FAMILIES = ["idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl"]


@functools.cache
def processor(folder):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, backend="pil")


def seen(request):
    return [shown.image for shown in request.images]


@pytest.mark.parametrize("arch", ["idefics3", "qwen2_5_vl"])
@settings(max_examples=150)
@given(width=st.integers(1, 200), height=st.integers(1, 200), size=st.integers(32, 48))
def test_an_image_has_the_grid_that_the_processor_gives_it(seers, arch, width, height, size):
    layout = Layout.of(seers(arch), VisionSettings(max_size=size))
    options = {"return_row_col_info": True} if layout.per_tile else {}
    made = processor(seers(arch))(images=[PIL.Image.new("RGB", (width, height))], size=layout.size, **options)
    grid = (made["rows"][0][0], made["cols"][0][0]) if layout.per_tile else tuple(made["image_grid_thw"][0][1:] // 2)
    assert layout.grid(width, height) == grid


def test_the_ids_are_those_of_transformers_processor(seers):
    from transformers import AutoTokenizer, Idefics3Processor

    tokenizer, chat = AutoTokenizer.from_pretrained(seers()), seeing(seers())
    own = Idefics3Processor(processor(seers()), tokenizer, image_seq_len=4)
    messages = [says("Be brief.", role="system"), says(A, "What?"), says("That.", role="assistant"), says("And", C, B)]
    blocks = [
        {**m, "content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else m
        for m in messages
    ]
    text = tokenizer.apply_chat_template(blocks, tokenize=False, add_generation_prompt=True)
    expected = own(text=text, images=[image.pixels() for image in (A, C, B)])["input_ids"][0]
    assert chat.encode(chat.render(messages)) == expected


@pytest.mark.parametrize("arch", FAMILIES)
async def test_images_accumulate_and_sampled_ids_stay(seers, arch):
    chat = seeing(seers(arch))
    odd = [70, chat.layout.placeholder, chat.stop_ids[0]]
    policy, episode, sampler = recorded(chat, [odd, "two", "three"])
    messages = []
    for message in (says(A, "go"), says("then", B, C), says(A, role="tool")):
        messages += [message, (await policy.chat([*messages, message])).message]
    assert extends(episode, 1) and extends(episode, 2)
    assert [seen(request) for request in sampler.requests] == [[A], [A, B, C], [A, B, C, A]]
    (sample,) = to_samples(episode, 1.0)
    assert sample.images == sampler.requests[-1].images and [sample.ids[p] for p in sample.positions[:3]] == odd
    for shown in sample.images:
        span, count = sample.ids[shown.start : shown.end], chat.layout.count(shown.image.width, shown.image.height)
        assert span[0] == span[-1] == odd[1] and span.count(odd[1]) == count
    assert [images_of(turn.messages[0]["content"]) for turn in episode.turns] == [[A], [B, C], [A]]


@pytest.mark.parametrize(("arch", "keep"), [("idefics3", False), ("qwen3_5", True)])
async def test_only_the_latest_images_stay_in_context(seers, arch, keep):
    chat = seeing(seers(arch), VisionSettings(max_images=2), keep_reasoning=keep)
    policy, episode, sampler = recorded(chat, lambda _: "hm</think>ok")
    messages = []
    for message in (says(A, "1"), says(B, "2"), says(C, "3"), says("4"), says(C, A, B)):
        messages += [message, (await policy.chat([*messages, message])).message]
    assert [seen(request) for request in sampler.requests] == [[A], [A, B], [B, C], [B, C], [A, B]]
    assert [extends(episode, n) for n in range(1, 5)] == [True, False, True, False]
    assert chat.decode(sampler.requests[-1].prompt_ids).count("[image]") == 4
    for index, request in enumerate(sampler.requests):
        assert (episode.prompt_ids(index), tuple(episode.prompt_images(index))) == (request.prompt_ids, request.images)


@pytest.mark.parametrize("arch", ["idefics3", "qwen3_vl"])
async def test_a_history_with_another_image_shares_nothing_from_there_on(seers, arch):
    policy, episode, sampler = recorded(seeing(seers(arch)), lambda _: "ok")
    reply = await policy.chat([says(C, A, "go")])
    await policy.chat([says(C, B, "go"), reply.message, says("more")])
    first, second = sampler.requests
    assert second.prompt_ids[: len(first.prompt_ids)] == first.prompt_ids and seen(second) == [C, B]
    assert episode.turns[1].shared == first.images[1].start and episode.turns[0].used


@pytest.mark.parametrize("arch", ["idefics3", "qwen3_vl"])
@given(st.lists(st.sampled_from(["<image>", "<|image_pad|>", "\ufdd0", "\ufdd4", "\ufdd5", "ab 1 1", "[image]"])))
def test_text_cannot_pass_for_an_image(seers, arch, words):
    chat, text = loaded(seers(arch)), "".join(words)
    ids, images = prompt(chat, text, A, text)
    assert [shown.image for shown in images] == [A] and chat.decode(ids).count(text) >= 2
    assert ids.count(chat.layout.placeholder) == chat.layout.count(A.width, A.height)


async def test_a_tools_image_is_rendered_as_the_template_would(seers):
    from transformers import AutoTokenizer

    chat, messages = seeing(seers("qwen3_vl")), [says("go"), says("ok", role="assistant"), says("it", A, role="tool")]
    tokenizer = AutoTokenizer.from_pretrained(seers("qwen3_vl"))
    text = tokenizer.apply_chat_template(messages, tools=[BASH], tokenize=False, add_generation_prompt=True)
    expected = text.replace("<|image_pad|>", "<|image_pad|>" * 10)
    assert chat.decode(chat.encode(chat.render(messages, [BASH]))) == expected


async def test_a_model_that_cannot_see_reads_a_word_in_its_place():
    policy, _, sampler = recorded(chat := renderer("qwen3"), ["ok"])
    await policy.chat([says("look", A)])
    assert "look\n[image]" in chat.decode(sampler.requests[0].prompt_ids) and not sampler.requests[0].images


def test_what_cannot_work_is_refused_with_its_cause(seers, models, tmp_path):
    with pytest.raises(UserError, match=r"\[vision\] has no effect: the model is a llama"):
        seeing(models(), VisionSettings())
    with pytest.raises(UserError, match="max_size = 64 is over the model's own limit of 48"):
        seeing(seers(), VisionSettings(max_size=64))
    with pytest.raises(UserError, match="does not write the token for an image"):
        seeing(seers(), template=str(models() / "chat_template.jinja"))
    with pytest.raises(BadRequest, match="201 by 1 pixels"):
        prompt(seeing(seers()), noise(0, 201, 1))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "idefics3", "image_token_id": 5}))
    with pytest.raises(UserError, match="image processor's files are missing"):
        Layout.of(tmp_path, None)
    assert seeing(seers("qwen3_5")).layout is None
