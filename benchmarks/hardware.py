"""The learner and the sampler beside what this machine can do, and the sampler beside llama.cpp.

llama.cpp's `llama-batched-bench` must be on PATH: conda-forge has it.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from atoll.core.records import Sample
from benchmarks.batches import seconds, tokens, trainer
from benchmarks.common import conclude

SEQUENCES, PROMPT, NEW = 32, 32, 48
ROUNDS = 6
FORMS = ("F32", "F16", "Q8_0")  # of llama.cpp's weights. Its users mostly run the last two.


def fastest(work):
    taken = []
    for _ in range(20):
        started = time.perf_counter()
        work()
        taken.append(time.perf_counter() - started)
    return min(taken)


def limits(dtype):
    """Operations a second in the faster of torch's two matrix products, and bytes a second read from memory."""
    square, memory = torch.randn(2048, 2048).to(dtype), torch.ones(2**28)
    products = [lambda: square @ square]
    if torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], ""))
    return 2 * 2048**3 / min(map(fastest, products)), memory.nbytes / fastest(memory.sum)


def operations(network, contexts, scored):
    """Of a forward pass over tokens that see `contexts` keys each. Only what the result needs counts."""
    config = network.config
    body = sum(weight.numel() for weight in network.layer_list().parameters() if weight.ndim == 2)
    attention = 2 * config.num_hidden_layers * config.hidden_size * sum(contexts)
    return 2 * (body * len(contexts) + config.vocab_size * config.hidden_size * scored + attention)


def large_tree():
    """Four prompts of 500 tokens, each with eight replies of 64."""
    prompts, positions = [tokens(n, 500) for n in range(4)], [*range(500, 564)]
    rows = [prompt + tokens(10 + 8 * n + k, 64) for n, prompt in enumerate(prompts) for k in range(8)]
    return [Sample(ids, positions, [-10.0] * 64, [n % 2 - 0.5] * 64, [0] * 64) for n, ids in enumerate(rows)]


async def measure(ours):
    """The best of each over rounds that take turns, since a machine's neighbours come and go, and only slow it down.
    The time of a pass is from the difference between long and short replies."""

    async def replies(count):
        await ours.engine.forget()
        await asyncio.gather(*(ours.reply(tokens(n, PROMPT), count, n) for n in range(SEQUENCES)))

    samples, found, taken = large_tree(), [], []
    works = [lambda: replies(1), lambda: replies(1 + NEW), lambda: ours.engine.compute(ours.actor.step, samples)]
    for _ in range(ROUNDS):
        found.append(await ours.engine.compute(limits, ours.actor.network.hardware.dtype))
        taken.append([await seconds(work, times=1, warm=False) for work in works])
    short, long, step = map(min, zip(*taken, strict=True))
    return *map(max, zip(*found, strict=True)), (long - short) / NEW, step


def learning(network, taken, rate):
    work = 3 * operations(network, [*range(1, 501)] * 4 + [*range(501, 564)] * 32, 4 + 32 * 63)
    print(f"the learner: {taken:.2f} s with the optimizer, {work / taken / 1e9:.0f} GFLOP/s, {work / taken / rate:.0%}")
    return work / taken / rate


def decoding(network, taken, rate, bandwidth):
    arithmetic = operations(network, [PROMPT + NEW // 2] * SEQUENCES, SEQUENCES) / rate
    reading = sum(weight.nbytes for weight in network.parameters().values()) / bandwidth
    share = max(arithmetic, reading) / taken
    print(f"decoding: {taken * 1e3:.1f} ms a pass, {SEQUENCES / taken:.0f} tokens/s, {share:.0%} of the limit")
    print(f"  arithmetic alone takes {arithmetic * 1e3:.1f} ms, and reading the weights {reading * 1e3:.1f} ms")
    return share


def write_gguf(network, path, form):
    """For timing only: it has no tokenizer, and its rotary pairs are not put in llama.cpp's order."""
    import gguf

    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.parameters().items():
        name, weight = names.get_name(name, try_suffixes=(".weight",)), weight.detach()
        kind = gguf.GGMLQuantizationType[form if weight.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(weight.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(network, form):
    """Its best tokens a second, with the same model, threads and lengths. It only computes logits, and draws none."""
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(network, path := Path(folder, "model.gguf"), form)
        words = f"-c 8192 -npp {PROMPT} -ntg {NEW} -npl {SEQUENCES} -t {torch.get_num_threads()} --output-format jsonl"
        speeds = []
        for flash in ("on", "off") * (ROUNDS // 2):
            command = ["llama-batched-bench", "-m", path, *words.split(), "-fa", flash]
            done = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            speeds += [json.loads(line)["speed_tg"] for line in done.stdout.splitlines() if line.startswith("{")]
    return max(speeds)


async def main(precision="auto"):
    async with trainer(precision) as ours:
        rate, bandwidth, one_pass, step = await measure(ours)
    network, speed = ours.actor.network, SEQUENCES / one_pass
    print(f"this machine in {network.hardware.precision}: {rate / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s")
    decodes, learns = decoding(network, one_pass, rate, bandwidth), learning(network, step, rate)
    for form in FORMS:
        theirs = llama_cpp(network, form)
        print(f"llama.cpp in {form}: {theirs:.0f} tokens/s; atoll is {speed / theirs:.2f} times as fast", flush=True)
    return {"the learner at 60% of the rate": learns >= 0.6, "decoding at 50% of the limit": decodes >= 0.5}


if __name__ == "__main__":
    conclude(asyncio.run(main(*sys.argv[1:])))
