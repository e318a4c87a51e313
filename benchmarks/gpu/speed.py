"""Time the learner and the embedded sampler, beside what the device can do. Each is first run once untimed."""

import asyncio
import platform
import time
from importlib import metadata
from itertools import pairwise
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

from atoll.core.records import Sample
from atoll.model.hardware import DTYPES
from benchmarks.gpu.bench import Row

LEARNER_TARGET = 25_000  # tokens a second
DECODING_TARGET = 0.5  # of the bandwidth
PACKAGES = ("torch", "transformers", "triton", "flash-linear-attention", "trl")
SHORT_REPLY = 8


def machine(bench):
    """Report the rate of a large matrix product, and the bytes that a copy reads and writes each second."""
    device, side = bench.scale.device, bench.scale.matrix
    name = torch.cuda.get_device_name() if device == "cuda" else "a CPU"
    versions = [f"{package} {found.version}" for package in PACKAGES for found in metadata.distributions(name=package)]
    bench.report(Row(name, f"Python {platform.python_version()}, {', '.join(dict.fromkeys(versions))}"))

    square = torch.randn(side, side, device=device, dtype=DTYPES[bench.scale.precision])
    source, target = torch.ones(2, 4 * side * side, device=device)
    rate = 2 * side**3 / _seconds(bench, lambda: square @ square, times=20)
    bandwidth = 2 * source.nbytes / _seconds(bench, lambda: target.copy_(source), times=20)
    result = f"{rate / 1e12:.3g} TFLOP/s in {bench.scale.precision}, {bandwidth / 1e12:.3g} TB/s"
    bench.report(Row("its limits", result, figures={"rate": rate, "bandwidth": bandwidth}))


def learner(bench):
    speed, result = _time_learner(bench, bench.scale.rows)
    bench.measured("the learner, nothing shared", result, f"{LEARNER_TARGET:,} tokens/s", speed >= LEARNER_TARGET)
    _, result = _time_learner(bench, bench.scale.trees)
    bench.report(Row("the learner, on trees", result))


def _time_learner(bench, batch):
    """Return the distinct tokens that a whole update takes in each second, with the optimizer, and a description."""
    actor, samples = bench.actor, _samples(bench, batch)
    bench.free_memory()

    def step():
        update = actor.step(samples)
        assert update.grad_norm and not update.skipped, f"the update was skipped: {update.skipped}"

    seconds = _seconds(bench, step, times=2 if bench.model == "dense" else 1)
    speed = batch.prompts * (batch.prompt_length + batch.replies * batch.reply_length) / seconds
    share = training_operations(actor.network, batch) / seconds / bench.figures["rate"]
    return speed, f"{speed:,.0f} tokens/s, {share:.0%} of the matrix rate, {bench.peak_memory()}"


def _samples(bench, batch):
    positions = list(range(batch.prompt_length, batch.prompt_length + batch.reply_length))
    samples = []
    for group in range(batch.prompts):
        prompt = bench.tokens(group, batch.prompt_length)
        for _ in range(batch.replies):
            reply = bench.tokens(batch.prompts + len(samples), batch.reply_length)
            advantage = len(samples) % 2 - 0.5
            samples.append(Sample(prompt + reply, positions, [], [advantage] * len(reply), []))
    return samples


def training_operations(network, batch):
    """Count only what the gradient needs: no padding, nothing computed twice, and logits only where there is loss."""
    config = network.config
    active_share = config.num_experts_per_tok / config.num_experts if hasattr(config, "num_experts_per_tok") else 1
    body = 0
    for name, weight in network.parameters().items():
        if ".layers." in name and weight.ndim > 1:
            body += weight.numel() * (active_share if ".experts." in name else 1)
    prompt, reply = batch.prompt_length, batch.reply_length
    trained = batch.replies * reply
    products = 2 * (body * (prompt + trained) + config.vocab_size * config.hidden_size * trained)
    pairs = prompt**2 / 2 + trained * (prompt + reply / 2)  # of a query and a key that it sees
    attention = 4 * _attention_layers(config) * config.num_attention_heads * config.head_dim * pairs
    passes = 2 if network.adapter else 3  # a frozen weight needs no gradient of its own
    return batch.prompts * (passes * products + 3 * attention)


def decoding_bytes(network, sequences, length):
    """Count what one pass must move: the weights, each sequence's keys and values, and its recurrent states."""
    config = network.config
    weights = sum(weight.nbytes for weight in network.parameters().values())
    if not config.tie_word_embeddings:
        weights -= network.model.get_input_embeddings().weight.nbytes  # only a few of its rows are read
    layers = _attention_layers(config)
    per_sequence = 2 * layers * config.num_key_value_heads * config.head_dim * length * network.hardware.dtype.itemsize
    if layers < config.num_hidden_layers:
        state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
        per_sequence += (config.num_hidden_layers - layers) * state * 2 * 4  # read and written, in fp32
    return weights + sequences * per_sequence


def _attention_layers(config):
    return config.num_hidden_layers - (getattr(config, "layer_types", None) or []).count("linear_attention")


async def sampler(bench):
    """A pass is timed from its start to that of the next, and only if every sequence decodes in it."""
    batch = bench.scale.decoded
    async with bench.sampling(bench.scale.cache_mb) as trainer:
        await _replies(bench, trainer, 1, seed=0)
        await trainer.engine.forget()
        prefill = await _replies(bench, trainer, 1, seed=1)
        await _replies(bench, trainer, batch.reply_length, seed=2)
        passes = _watch_passes(trainer.engine.decoder)
        await _replies(bench, trainer, batch.reply_length, seed=3)
        del trainer.engine.decoder.advance  # it refers to the decoder, and would keep the cache from being freed
    bench.report(Row("the sampler, on prompts", f"{batch.prompts * batch.prompt_length / prefill:,.0f} tokens/s"))
    seconds = median(end - start for (start, rows), (end, _) in pairwise(passes) if rows == batch.prompts)
    length = batch.prompt_length + batch.reply_length / 2
    share = decoding_bytes(bench.actor.network, batch.prompts, length) / seconds / bench.figures["bandwidth"]
    what = f"decoding {batch.prompts} sequences of {batch.prompt_length:,}"
    result = f"{batch.prompts / seconds:,.0f} tokens/s, {seconds * 1e3:.1f} ms a pass, {share:.0%} of the bandwidth"
    bench.measured(what, f"{result}, {bench.peak_memory()}", f"{DECODING_TARGET:.0%}", share >= DECODING_TARGET)


def _watch_passes(decoder):
    """Return a list that gets the start of each later pass, and the number of rows that it gave logits for."""
    passes = []
    advance = decoder.advance

    def watched():
        started = time.perf_counter()
        sequences_by_row, logits = advance()
        passes.append((started, len(sequences_by_row)))
        return sequences_by_row, logits

    decoder.advance = watched
    return passes


async def _replies(bench, trainer, count, seed):
    """Return the seconds that it takes to sample `count` tokens after each prompt."""
    batch = bench.scale.decoded
    prompts = [bench.tokens(number, batch.prompt_length) for number in range(batch.prompts)]
    started = time.perf_counter()
    await asyncio.gather(*(trainer.reply(prompt, count, 1000 * seed + n) for n, prompt in enumerate(prompts)))
    return time.perf_counter() - started


def profile_learner(bench):
    samples = _samples(bench, bench.scale.trees._replace(prompts=1))
    with _profiler(bench) as profiler:
        bench.actor.step(samples)
        bench.wait()
    _write_profile(bench, "An update on one tree", profiler)


async def profile_sampler(bench):
    profiler = _profiler(bench)
    async with bench.sampling(bench.scale.cache_mb) as trainer:
        await _replies(bench, trainer, SHORT_REPLY, seed=0)
        await trainer.engine.compute(profiler.start)  # it sees only the thread on which it starts
        await _replies(bench, trainer, SHORT_REPLY, seed=1)
        await trainer.engine.compute(profiler.stop)
    _write_profile(bench, f"{SHORT_REPLY} passes of decoding", profiler)


def _profiler(bench):
    on_gpu = [ProfilerActivity.CUDA] if bench.scale.device == "cuda" else []
    return profile(activities=[ProfilerActivity.CPU, *on_gpu])


def _write_profile(bench, title, profiler):
    averages = profiler.key_averages()
    with open(bench.out / "profile.txt", "a", encoding="utf-8") as file:
        for where in ("device", "cpu") if bench.scale.device == "cuda" else ("cpu",):
            table = averages.table(sort_by=f"self_{where}_time_total", row_limit=30, max_name_column_width=80)
            file.write(f"{title}, with {bench.shape.title}, by {where} time\n{table}\n")


def _seconds(bench, work, times):
    work()
    bench.wait()
    started = time.perf_counter()
    for _ in range(times):
        work()
    bench.wait()
    return (time.perf_counter() - started) / times
