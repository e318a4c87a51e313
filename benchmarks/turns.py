"""A whole step on episodes of eight turns, beside the same step with a prefill and a row for each turn."""

import asyncio
from functools import partial

from benchmarks.batches import sample, seconds, tokens, trainer
from benchmarks.common import conclude

EPISODES, TURNS, TURN, REPLY = 4, 8, 100, 10


async def episodes(ours, shared):
    """Unless `shared`, each turn is prefilled from its start, and trained as a row of its own."""
    histories, samples = [[] for _ in range(EPISODES)], []
    for turn in range(TURNS):
        asked = [history + tokens(10 * n + turn, TURN - REPLY) for n, history in enumerate(histories)]
        if not shared:  # another first token for each turn leaves nothing to share
            asked = [[*tokens(100 + 10 * n + turn, 1), *each[1:]] for n, each in enumerate(asked)]
        replies = await asyncio.gather(*(ours.reply(each, REPLY, n) for n, each in enumerate(asked)))
        samples += [sample(n, *pair) for n, pair in enumerate(zip(asked, replies, strict=True))]
        histories = [each.ids for each in samples[-EPISODES:]]
    await ours.learn(samples)


async def main():
    """The shared step is timed before and after the other, since a machine's speed drifts."""
    async with trainer() as ours:
        shared, apart = (partial(episodes, ours, each) for each in (True, False))
        await shared()
        before, rows, after = [await seconds(work, times=1, warm=False) for work in (shared, apart, shared)]
    ratio = 2 * rows / (before + after)
    print(
        f"{TURNS} turns of {TURN} tokens: {before:.1f} and {after:.1f} s, and {rows:.1f} s in rows: {ratio:.2f} times"
    )
    return {"3.5 times a row and a prefill for each turn": ratio >= 3.5}


if __name__ == "__main__":
    conclude(asyncio.run(main()))
