"""The gateway's overhead, its capacity and its start-up.

The sampler answers at once, so the time of a call is all overhead: HTTP both ways, rendering, tokenising, the link to
the run's process, and recording.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from contextlib import asynccontextmanager

from atoll.core.environment import Session
from atoll.core.records import Episode
from atoll.core.sampling import Budget, Completion
from atoll.gateway.gateway import Gateway, GatewaySettings, address, listen
from atoll.gateway.render import ChatSettings, Renderer
from atoll.model.settings import fetch
from benchmarks.common import MODEL, conclude

CALLS = 200
ECHO = """
import socket, sys, uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse

async def app(scope, receive, send):
    await JSONResponse((await Request(scope, receive).json())["messages"][-1])(scope, receive, send)

config = uvicorn.Config(app, lifespan="off", ws="none", log_level="error", timeout_keep_alive=600)
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


class NoTask(Session):
    async def grade(self, reply, episode):
        raise NotImplementedError


class Parrot:
    """Repeats the end of the prompt's last message, so that a reply shows which request it answers."""

    def __init__(self, renderer, jitter=0.0):
        self.tail = len(renderer.encode("<|im_end|>\n<|im_start|>assistant\n"))
        self.jitter, self.start = jitter, renderer.encode("<|im_start|>")[0]

    async def generate(self, request):
        if self.jitter:
            await asyncio.sleep(random.Random(request.seed).random() * self.jitter)
        ids = request.prompt_ids[-40 - self.tail : -self.tail]
        while self.start in ids:
            ids = ids[ids.index(self.start) + 1 :]
        ids.append(request.stop_ids[0])
        return Completion(ids, [-1.0] * len(ids), [(0, len(ids))], "stop")


@asynccontextmanager
async def connect(host, port, key=""):
    """A minimal HTTP client, so that no SDK's time is counted. `post` gives the answer and its milliseconds."""
    reader, writer = await asyncio.open_connection(host, port)

    async def post(messages):
        body = json.dumps({"model": "policy", "messages": messages}).encode()
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {key}\r\n"
        start = time.perf_counter()
        writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        headers = await reader.readuntil(b"\r\n\r\n")
        data = await reader.readexactly(int(headers.split(b"content-length: ")[1].split()[0]))
        milliseconds = (time.perf_counter() - start) * 1000
        if b" 200 " not in headers[:20]:
            raise RuntimeError(data.decode())
        return json.loads(data), milliseconds

    try:
        yield post
    finally:
        writer.close()


@asynccontextmanager
async def episode(gateway, seed, jitter=0.0):
    record = Episode(str(seed), "task", "group")
    async with (
        gateway.policy(Parrot(gateway.renderer, jitter), record, Budget(seed, max_tokens=64, context=100_000)).serve(
            NoTask()
        ) as endpoint,
        connect(endpoint.host, endpoint.port, endpoint.key) as post,
    ):
        yield record, post


def observation(rng):
    """About 160 tokens that no cache has seen."""
    lines = (f"the test of module {rng.randrange(10**4)} passed in {rng.random():.2f} seconds" for _ in range(9))
    return {"role": "user", "content": "\n".join(lines)}


async def overhead(gateway, echo, tokenizer, tokens):
    """Median milliseconds to add one message to a history of `tokens`: ours, and each peer's."""
    rng, history, length = random.Random(tokens), [], 0
    times = {"gateway": [], "gateway, history never seen": [], "bare HTTP echo": [], "apply_chat_template": []}
    async with episode(gateway, tokens) as (_, post):
        while length < tokens:
            history.append(observation(rng))
            answer, _ = await post(history)
            history.append(answer["choices"][0]["message"])
            length = answer["usage"]["total_tokens"]
        for _ in range(CALLS):
            messages = [*history, observation(rng)]
            times["gateway"].append((await post(messages))[1])
            times["bare HTTP echo"].append((await echo(messages))[1])
        for _ in range(CALLS // 10):
            unseen = [{**message, "content": f"{rng.randrange(10**4)}{message['content']}"} for message in messages]
            times["gateway, history never seen"].append((await post(unseen))[1])
            start = time.perf_counter()
            tokenizer.apply_chat_template(unseen, add_generation_prompt=True)
            times["apply_chat_template"].append((time.perf_counter() - start) * 1000)
    return {name: statistics.median(values) for name, values in times.items()}


async def crowd(renderer, episodes=500, turns=4, workers=2):
    """Run `episodes` at once. Returns how many of their turns were recorded rightly, and the seconds taken."""
    all_open = asyncio.Barrier(episodes)

    async def one(gateway, number):
        history, tags = [], [f"episode {number}, turn {turn}." for turn in range(turns)]
        async with episode(gateway, number, jitter=0.05) as (record, post):
            await all_open.wait()
            for tag in tags:
                history.append({"role": "user", "content": tag})
                history.append((await post(history))[0]["choices"][0]["message"])
        return sum(
            turn.used
            and turn.text == history[2 * index + 1]["content"] == f"user\n{tags[index]}"
            and renderer.decode(record.prompt_ids(index)) == renderer.render(history[: 2 * index + 1])
            for index, turn in enumerate(record.turns)
        )

    async with Gateway(renderer, GatewaySettings(workers=workers)) as gateway:
        start = time.perf_counter()
        right = await asyncio.gather(*(one(gateway, number) for number in range(episodes)))
        return sum(right), time.perf_counter() - start


async def measure(folder):
    from transformers import AutoTokenizer

    renderer, tokenizer = Renderer.load(folder, ChatSettings()), AutoTokenizer.from_pretrained(folder)
    tokenizer.model_max_length = 10**6
    with listen("127.0.0.1", 0) as listener:
        descriptor = listener.fileno()
        peer = await asyncio.create_subprocess_exec(sys.executable, "-c", ECHO, str(descriptor), pass_fds=[descriptor])
        try:
            async with (
                connect(*address(listener)) as echo,
                Gateway(renderer, GatewaySettings(workers=1)) as gateway,
            ):
                short, long = [await overhead(gateway, echo, tokenizer, tokens) for tokens in (4000, 40_000)]
        finally:
            peer.kill()
            await peer.wait()
    print(f"{'median ms a call':30}{'4,000 tokens':>14}{'40,000 tokens':>15}{'growth':>8}")
    for name in short:
        print(f"{name:30}{short[name]:14.2f}{long[name]:15.2f}{long[name] / short[name]:7.1f}x")

    right, seconds = await crowd(renderer)
    print(f"500 episodes at once: {right} of 2000 turns recorded rightly, in {seconds:.1f} s")

    start = time.perf_counter()
    async with Gateway(renderer, GatewaySettings(workers=32)):
        ready = time.perf_counter() - start
    print(f"32 workers ready in {ready:.1f} s")
    return {
        "under 5 ms a call at 4,000 tokens": short["gateway"] < 5,
        "no growth beyond linear at 40,000": long["gateway"] <= 10 * short["gateway"],
        "nothing lost or crossed": right == 2000,
        "32 workers ready within 60 s": ready < 60,
    }


def main():
    conclude(asyncio.run(measure(fetch(MODEL))))


if __name__ == "__main__":
    main()
