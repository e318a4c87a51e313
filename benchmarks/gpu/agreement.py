"""Compare the learner's gradient with a plain reference, and the sampler's log-probabilities with the learner's.

The reference is transformers' own model in fp32, with eager attention, on one row at a time. It also runs in the
precision under test, to show what rounding alone does to this model. atoll may be `MARGIN` times as far off as that.
"""

import asyncio
import re
from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from atoll.core.records import Sample
from atoll.model import fla, linear_attention
from atoll.model.settings import is_hybrid
from benchmarks.gpu.bench import Row

MARGIN = 3
# These are allowed on top, since in fp32 the two references are the same.
GRADIENT_FLOOR = {"fp32": 1e-3, "bf16": 1e-2}
GAP_FLOOR = {"fp32": 1e-4, "bf16": 2e-3}
# transformers replaces these with flash-linear-attention's and causal-conv1d's, which are what is being checked.
REPLACED_KERNELS = (*fla.WRAPPERS, "causal_conv1d_fn")


class Reference(NamedTuple):
    logprobs: list[list[float]]
    gradient: dict[str, torch.Tensor]


async def check(bench):
    actor, precision = bench.actor, bench.scale.precision
    shares = actor.shares_prefixes
    bench.report(Row("the learner computes a shared prefix once", "yes" if shares else "no", shares))
    if bench.scale.device == "cuda" and is_hybrid(bench.folder):
        # The learner falls back to transformers' kernel if the package fails to import, or fails its test.
        in_use = linear_attention.fla_kernel() is not None and actor.network.uses_fla
        bench.report(Row("flash-linear-attention is in use", "yes" if in_use else "no; log.txt says why", in_use))
    if actor.network.adapter:
        _randomise_adapter(bench)

    async with bench.sampling(bench.scale.cache_mb // 8) as trainer:  # the reference needs the memory
        samples = await _sample(bench, trainer)
        exact = _reference(bench, samples, torch.float32)
        rounded = _reference(bench, samples, actor.network.hardware.dtype)
        allowed_gap = MARGIN * _gap(rounded.logprobs, exact.logprobs) + GAP_FLOOR[precision]
        before = actor.score(samples)
        _report_gap(bench, "the learner's log-probabilities against the reference", before, exact.logprobs, allowed_gap)
        _report_gap(bench, "the sampler against the learner", _sampled(samples), before, allowed_gap)

        # Without the sampler's log-probabilities, GRPO's importance weight is exactly 1.
        await trainer.learn([replace(sample, logprobs=[], versions=[]) for sample in samples])
        _report_gradient(bench, exact.gradient, rounded.gradient)

        # The prompts are the same, so anything that the sampler kept from the old weights would show.
        moved = _gap(actor.score(samples), before)
        samples = await _sample(bench, trainer)
        what = f"the same after an update that moved them by {moved:.1e}"
        _report_gap(bench, what, _sampled(samples), actor.score(samples), allowed_gap)


def _randomise_adapter(bench):
    """Half of a new adapter is zero, so the other half would get no gradient."""
    generator = torch.Generator().manual_seed(bench.seed)
    shapes = {name: shape for name, shape in bench.actor.shapes().items() if ".lora_B." in name}
    bench.actor.write({name: 0.02 * torch.randn(shape, generator=generator) for name, shape in shapes.items()})
    bench.actor.export(bench.work / "adapter")


async def _sample(bench, trainer):
    """Return groups of replies, of unequal lengths, with advantages that do not cancel."""
    batch = bench.scale.compared
    prompts = [bench.tokens(group, batch.prompt_length + 7 * group) for group in range(batch.prompts)]
    prompts *= batch.replies
    requests = (trainer.reply(prompt, batch.reply_length + number, number) for number, prompt in enumerate(prompts))
    samples = []
    for number, (prompt, reply) in enumerate(zip(prompts, await asyncio.gather(*requests), strict=True)):
        count = len(reply.ids)
        positions = list(range(len(prompt), len(prompt) + count))
        samples.append(Sample(prompt + reply.ids, positions, reply.logprobs, [number % 3 - 0.7] * count, [0] * count))
    return samples


def _reference(bench, samples, dtype):
    """Return the log-probabilities, and the gradient of the mean of −advantage × log-probability."""
    device = bench.scale.device
    bench.free_memory()
    model = AutoModelForCausalLM.from_pretrained(
        bench.folder, dtype=dtype, device_map=device, attn_implementation="eager", experts_implementation="eager"
    )
    if bench.actor.network.adapter:
        from peft import PeftModel

        adapted = PeftModel.from_pretrained(model, bench.work / "adapter", is_trainable=True)
        model = adapted.get_base_model()
    tokens = sum(len(sample.positions) for sample in samples)
    rows = []
    with fla.unused_by(model, REPLACED_KERNELS):
        for sample in samples:
            ids = torch.tensor(sample.ids, device=device)
            count = len(sample.positions)
            logits = model(ids[None, :-1], use_cache=False, logits_to_keep=count).logits[0]
            logprobs = logits.float().log_softmax(-1).gather(1, ids[-count:, None])[:, 0]
            loss = -(logprobs * logprobs.new_tensor(sample.targets)).sum() / tokens
            loss.backward()
            rows.append(logprobs.tolist())
    gradient = {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.requires_grad}
    return Reference(rows, gradient)


def _report_gradient(bench, exact, rounded):
    """Each kind of weight is judged alone, so that a fault in a small one is not lost among the large ones."""
    state = bench.actor.optimizer.state()
    ours = {name: state[f"{name}/exp_avg"] for name in exact}
    errors = _errors_by_kind(ours, exact, bench.scale.device)
    rounding = _errors_by_kind(rounded, exact, bench.scale.device)
    allowed = {kind: MARGIN * error + GRADIENT_FLOOR[bench.scale.precision] for kind, error in rounding.items()}
    worst = max(errors, key=lambda kind: errors[kind] / allowed[kind])
    result = f"relative error {errors[worst]:.1e} in `{worst}`, where {allowed[worst]:.1e} is allowed"
    bench.report(
        Row("the gradient against the reference", result, all(errors[kind] <= allowed[kind] for kind in errors))
    )


def _errors_by_kind(found, exact, device):
    """Return the relative error of each kind of weight, over all the layers that have it."""
    errors, sizes = Counter(), Counter()
    for name in exact:
        kind = re.sub(r".*\.\d+\.", "", name)
        expected = exact[name].to(device)
        errors[kind] += float((found[name].to(device) - expected).square().sum())
        sizes[kind] += float(expected.square().sum())
    return {kind: (errors[kind] / sizes[kind]) ** 0.5 for kind in sizes}


def _sampled(samples):
    return [sample.logprobs for sample in samples]


def _gap(first, second):
    return fmean(abs(a - b) for rows in zip(first, second, strict=True) for a, b in zip(*rows, strict=True))


def _report_gap(bench, what, found, expected, allowed):
    gap = _gap(found, expected)
    bench.report(Row(what, f"mean gap {gap:.1e}, where {allowed:.1e} is allowed", gap <= allowed))
