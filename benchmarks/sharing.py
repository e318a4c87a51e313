"""A whole step on fixed batches that share much, or nothing: sampling, the update, and the publication."""

import asyncio
import random
import sys

from tokenizers import Tokenizer

from atoll.model.settings import fetch
from benchmarks.batches import seconds, trainer
from benchmarks.common import MODEL, conclude
from benchmarks.trl_grpo import best_seconds

NEW = 24


def alternate(completions, **_):
    return [float(number % 2) for number in range(len(completions))]


def prompts(count, length):
    """As text and as ids: random words of one token each."""
    tokenizer = Tokenizer.from_file(str(fetch(MODEL) / "tokenizer.json"))
    words = [
        word for word in (tokenizer.decode([n]) for n in range(1000, 9000)) if word[1:].isalpha() and word[0] == " "
    ]
    texts = ["".join(random.Random(seed).choices(words, k=length)) for seed in range(count)]
    ids = [tokenizer.encode(text).ids for text in texts]
    assert {*map(len, ids)} == {length} and len({each[0] for each in ids}) == count
    return texts, ids


async def measure(long, short):
    async with trainer() as ours:
        return ours.actor.network.hardware.precision, [
            await seconds(lambda: ours.step([each for each in long for _ in range(8)], NEW)),
            await seconds(lambda: ours.step(short, NEW)),
        ]


def main():
    (long_texts, long), (short_texts, short) = prompts(2, 1000), prompts(16, 128)
    precision, (grouped, apart) = asyncio.run(measure(long, short))
    settings = {"max_completion_length": NEW, "generation_kwargs": {"min_new_tokens": NEW}}
    theirs = best_seconds(
        [{"prompt": text} for text in short_texts], alternate, settings, precision, [4, 16], grouped=False
    )
    print(
        f"nothing shared: {apart:.1f} s in {precision}, against TRL's {theirs:.1f} s: {theirs / apart:.1f} times",
        flush=True,
    )
    padded = best_seconds([{"prompt": text} for text in long_texts], alternate, settings, precision, [1])
    print(f"1,000-token prompts: {grouped:.1f} s, against TRL's {padded:.1f} s: {padded / grouped:.1f} times")
    conclude(
        {
            "6 times TRL on long prompts": padded / grouped >= 6,
            "no slower than TRL with nothing shared": theirs >= apart,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
