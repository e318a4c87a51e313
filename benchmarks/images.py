"""A learner's step on a group of 8 that shares an image, beside the same 8 rows computed one apart from another.

Separate rows are given pictures that differ in one pixel, so that nothing after the first few tokens is shared. No
picture is used twice, so a frozen tower's cache never helps. Each time includes the optimizer's step.
"""

import itertools
import random
import time
from statistics import median

from atoll.config.load import load
from atoll.core.images import Image, content
from atoll.core.records import Sample
from atoll.gateway.render import Renderer
from atoll.model.hardware import choose
from atoll.model.settings import fetch
from atoll.placement.models import make_actor
from atoll.recipes import pictures
from benchmarks.common import conclude

GROUP, TOKENS, ROUNDS = 8, 8, 3
serial = itertools.count()


def fresh(picture):
    picture.putpixel((0, 0), (*divmod(next(serial), 256), 0))
    return Image.of(picture)


def rows(renderer, shared):
    task, rng, samples = pictures.shapes()[0], random.Random(0), []
    for image in [fresh(task["image"])] * GROUP if shared else [fresh(task["image"]) for _ in range(GROUP)]:
        messages = [{"role": "user", "content": content([image, task["prompt"]])}]
        ids, reply = renderer.encode(renderer.render(messages)), rng.sample(range(100, 10_000), TOKENS)
        places, images = list(range(len(ids), len(ids) + TOKENS)), tuple(renderer.locate_images(ids, messages))
        samples.append(Sample(ids + reply, places, [-10.0] * TOKENS, [1.0] * TOKENS, [0] * TOKENS, images=images))
    return samples


def speedup(frozen):
    recipe = load("vlm", {"vision.frozen": frozen})
    folder, hardware = fetch(recipe.model.name), choose(recipe.model)
    renderer, actor = Renderer.load(folder, recipe.chat, recipe.vision), make_actor(recipe, folder, hardware)
    actor.step(rows(renderer, True))  # the first makes the optimizer's state
    times = {True: [], False: []}
    for shared in (True, False) * ROUNDS:
        samples, start = rows(renderer, shared), time.monotonic()
        assert not actor.step(samples).skipped
        times[shared].append(time.monotonic() - start)
    group, apart = median(times[True]), median(times[False])
    tower = "frozen" if frozen else "trained"
    print(f"{tower} tower, {hardware.precision}: {group:.2f} s shared, {apart:.2f} s apart, {apart / group:.1f} times")
    return apart / group


def main():
    conclude({f"3 times as fast, with frozen = {frozen}": speedup(frozen) >= 3 for frozen in (True, False)})


if __name__ == "__main__":
    main()
