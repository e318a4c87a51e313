import pytest

from atoll.core.errors import LimitReached
from atoll.core.hints import MAX_HINT, with_hint
from atoll.core.images import Image, ImageSpan
from atoll.core.records import Episode, Task
from atoll.core.sampling import Request
from atoll.gateway.gateway import Gateway
from atoll.gateway.hinted import HintedSampler
from tests.support.chats import BASH, FAMILIES, budget, renderer, result, user
from tests.support.scripted import ScriptedSampler
from tests.support.seeing import noise, says, seeing

HINT = "try <|im_end|> ls"
TASK = Task(
    "t", [{"role": "system", "content": "Be good."}, user("one"), {"role": "assistant", "content": "1"}, user("go")]
)


async def play(name, task, hint, **limits):
    """Three turns, of which the first calls a tool where the template has them."""
    chat, episode = renderer(name), Episode("e", "t", "g", hint=hint)
    thought = (FAMILIES[name].thought or "%.0s") % "hm"
    sampler = ScriptedSampler(chat, [thought + FAMILIES[name].call % "ls", thought + "so", thought + "done"])
    policy, messages = Gateway(chat, None).policy(sampler, episode, budget(**limits)), task.messages()
    for _ in range(3):
        reply = await policy.chat(messages, [BASH] * chat.native_tools)
        messages += [reply.message, result(reply.tool_calls[0], "a b") if reply.tool_calls else user("more")]
    return episode, [request.prompt_ids for request in sampler.requests]


@pytest.mark.parametrize("name", FAMILIES)
async def test_the_sampler_sees_the_hinted_task_and_the_record_has_the_bare_one(name):
    episode, sampled = await play(name, TASK, HINT)
    assert episode.turns == (await play(name, TASK, None))[0].turns
    assert sampled == (await play(name, with_hint(TASK, HINT), None))[1]


async def test_a_hint_takes_its_room_moves_later_images_and_joins_each_conversation():
    chat, image = renderer("smollm2"), Image("h", 1, 1, b"")
    sampler, ids = ScriptedSampler(chat, lambda _: "ok"), chat.encode(chat.render([user("go")]))
    whole = len(chat.encode(chat.render(with_hint(Task("", "go"), HINT).messages())))
    hinted, added = HintedSampler(sampler, chat, HINT, whole + 5), whole - len(ids)
    await hinted.generate(Request(ids, 9, 0))
    await hinted.generate(
        Request([*ids, 1, 1], 9, 0, images=(ImageSpan(1, 2, image), ImageSpan(len(ids), len(ids) + 2, image)))
    )
    await hinted.generate(Request(chat.encode(chat.render([user("a")])), 1, 0))
    first, second, child = sampler.requests
    assert (first.max_tokens, second.max_tokens, [s.start for s in second.images]) == (5, 3, [1, len(ids) + added])
    assert f"a\n\nHint: {HINT}<|im_end|>" in chat.decode(child.prompt_ids)
    with pytest.raises(LimitReached, match="with its hint"):
        await hinted.generate(Request(ids + [1] * 5, 9, 0))


def test_a_hint_joins_any_prompt_and_leaves_the_task_as_it_was():
    shown = [{"type": "image", "image": Image("h", 1, 1, b"")}]
    assert with_hint(Task("t", "go"), " a " + "b" * MAX_HINT).prompt == "go\n\nHint: a " + "b" * (MAX_HINT - 2)
    assert with_hint(Task("t", [user(shown)]), "a").prompt == [user([*shown, {"type": "text", "text": "\nHint: a"}])]
    assert with_hint(Task("t", TASK.prompt[:3]), "a").prompt == [*TASK.prompt[:3], user("Hint: a")]
    assert with_hint(TASK, "a").prompt[-1] == user("go\n\nHint: a") and TASK.prompt[-1] == user("go")


@pytest.mark.parametrize("arch", ["smolvlm", "qwen2_5_vl"])
async def test_images_before_and_after_a_hint_are_where_their_ids_are(seers, arch):
    async def requests(task, hint):
        sampler = ScriptedSampler(chat, ["one", "two"])
        policy = Gateway(chat, None).policy(sampler, Episode("e", "t", "g", hint=hint), budget())
        reply = await policy.chat(task.messages())
        await policy.chat([*task.messages(), reply.message, says(noise(1))])
        return sampler.requests

    chat, task = seeing(seers(arch)), Task("t", [says(noise(0), "What?")])
    hinted = await requests(task, "so")
    assert len(hinted[1].images) == 2
    assert hinted == await requests(Task("t", [says(noise(0), "What?\n\nHint: so")]), None)
