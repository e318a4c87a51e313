"""The presets' losses: against TRL, against their formulas, and under any packing."""

import functools
import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.algorithms.cispo import cispo
from atoll.algorithms.distill import DIVERGENCES, distilled, with_teacher
from atoll.algorithms.dpo import dpo
from atoll.algorithms.samples import to_samples
from atoll.algorithms.surrogate import clipped
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.plan import Plan
from atoll.core.records import Episode, Turn
from atoll.learn import logits as logits_module
from atoll.learn.losses import Rows
from atoll.model.hardware import Hardware
from atoll.placement.local import Placement
from atoll.run import step
from atoll.run.learners import Learners
from tests.support import tensors
from tests.support.losses import LOSSES, actor_options, dressed
from tests.support.models import tiny_model, tokenizer

TRL = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def learners(project, words):
    """With gradients left whole, and weights left as they are."""
    words = f"algorithm.lr=0 algorithm.max_grad_norm=1e9 {words}".split()
    plan = Plan.make(load(project.path, parse_overrides(words)), ())
    place = Placement(plan, None, None, plan.recipe.model, True, None)
    place.hardware = Hardware("cpu", "fp32")
    ours = Learners(plan.recipe, place)
    ours.actor.frees_gradients = False
    return ours


def train(ours, groups, version):
    return step.train(ours, step.assign_credit(ours, groups, ours.credit), version).actor


def episodes(rng, rewards):
    """Groups that each share a prompt of 6 tokens, with replies of 2 to 8."""
    groups = []
    for number, group in enumerate(rewards):
        prompt = [rng.randrange(3, 259) for _ in range(6)]
        replies = [[rng.randrange(3, 259) for _ in range(rng.randint(2, 8))] for _ in group]
        turns = [Turn(None, 0, prompt, reply, [], [], "") for reply in replies]
        groups.append([Episode(f"{number}.{n}", "", "", reward=r, turns=[turns[n]]) for n, r in enumerate(group)])
    return groups


def padded(rows, kind=torch.float32):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row, dtype=kind) for row in rows], True)


def agree(ours, loss, model, theirs):
    theirs.backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    scale = max(float(each.abs().max()) for each in expected.values())
    assert scale > 1e-3 and loss == pytest.approx(theirs.item(), rel=1e-4, abs=1e-6)
    torch.testing.assert_close(tensors.gradients(ours.actor), expected, rtol=0, atol=1e-4 * min(1, scale))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "options", "spread"),
    [
        ("algorithm.name=grpo", {"loss_type": "bnpo"}, 0.3),
        (
            "algorithm.name=grpo algorithm.kl=0.3 algorithm.entropy=0.2",
            {"loss_type": "bnpo", "beta": 0.3, "entropy_coef": 0.2, "use_bias_correction_kl": False},
            0.3,
        ),
        ("algorithm.name=dapo", {"loss_type": "bnpo", "epsilon_high": 0.28}, 0.3),
        ("algorithm.name=dr_grpo", {"loss_type": "dr_grpo"}, 0.3),
        ("algorithm.name=cispo", {"loss_type": "cispo", "epsilon_high": 5.0}, 2),
        (
            "algorithm.name=gspo",
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
            1e-3,
        ),
    ],
    ids=["grpo", "kl and entropy", "dapo", "dr_grpo", "cispo", "gspo"],
)
def test_group_losses_and_gradients_are_trls(project, models, words, options, spread):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rng, ours = random.Random(0), learners(project, f"sampling.temperature=0.7 sampling.max_tokens=9 {words}")
    groups = episodes(rng, [[1, 0, 0, 0.5], [0, 1, 1, 0.2]])
    (samples,) = step.assign_credit(ours, groups, ours.credit).mini_batches
    # As after earlier updates: `spread` puts some ratios inside the bounds, and some outside.
    samples = [
        replace(each, old=[p + rng.gauss(0, spread) for p in own], reference=[p + rng.gauss(0, 0.5) for p in own])
        for each, own in zip(samples, ours.actor.score(samples), strict=True)
    ]
    config = GRPOConfig(project.out, temperature=0.7, max_completion_length=9, **TRL, **options)
    data = Dataset.from_list([{"prompt": "unused"}])
    trainer = GRPOTrainer(str(models()), lambda **_: [], config, data, processing_class=tokenizer())
    mask = padded([[1] * len(each.positions) for each in samples], torch.long)
    batch = {
        "prompt_ids": torch.tensor([each.ids[:6] for each in samples]),
        "prompt_mask": torch.ones(len(samples), 6, dtype=torch.long),
        "completion_ids": padded([each.ids[6:] for each in samples], torch.long),
        "completion_mask": mask,
        "advantages": torch.tensor([each.targets[0] for each in samples]),
        "old_per_token_logps": padded([each.old for each in samples]),
        "ref_per_token_logps": padded([each.reference for each in samples]),
        "num_items_in_batch": mask.sum(),
    }
    agree(ours, ours.actor.step(samples).loss, trainer.model, trainer.compute_loss(trainer.model.eval(), batch))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sigmoid", "ipo"])
def test_dpo_loss_and_gradients_are_trls_from_the_same_rows(project, models, tmp_path, kind):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    from atoll.core.records import Task
    from atoll.envs.file.layouts import to_standard_row
    from atoll.envs.file.turns import to_turns
    from atoll.gateway.render import ChatSettings, Renderer

    words = "algorithm.name=dpo algorithm.group_size= agent= sampling= envs.0.kind=file envs.0.threshold="
    ours = learners(project, f"{words} algorithm.ipo={str(kind == 'ipo').lower()}")
    policy = tiny_model(tmp_path / "policy", seed=1)  # so that it differs from the reference
    ours.actor.write({name: each.data for name, each in tensors.reference(policy).named_parameters()})
    # No line break follows the stop token: TRL would train on it, and a model never samples it.
    tokens, template = tokenizer().from_pretrained(models()), tmp_path / "template"
    tokens.chat_template = tokens.chat_template.replace("<|im_end|>\n", "<|im_end|>")
    template.write_text(tokens.chat_template)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [
        {key: [{"role": roles[key], "content": text}] for key, text in zip(roles, texts, strict=True)}
        for texts in [("Sky?", "blue", "black as ink"), ("Two and two?", "it is four", "5"), ("Hi", "Hello", "Help")]
    ]
    renderer = Renderer.load(models(), ChatSettings(template=template))
    tasks = [Task("", (data := to_standard_row(row, pairs=True))["prompt"], data) for row in rows]
    groups = [
        [Episode(f"{number}.{side}", "", "", turns=turns) for side, turns in enumerate(to_turns(task, renderer))]
        for number, task in enumerate(tasks)
    ]
    config = DPOConfig(project.out, loss_type=kind, **TRL)
    reference, data = tensors.reference(models()), Dataset.from_list(rows)
    trainer = DPOTrainer(str(policy), reference, config, train_dataset=data, processing_class=tokens)
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    agree(ours, train(ours, groups, 0).loss, trainer.model, theirs)


@functools.cache
def still(folder, name):
    return tensors.actor(folder, lr=0, clip=1e9, **actor_options(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
@settings(max_examples=5)
@given(seed=st.integers(0, 999), budget=st.integers(1, 80), tree=st.booleans(), chunk=st.integers(3, 40))
def test_every_loss_is_the_same_for_any_split_and_packing(models, name, seed, budget, tree, chunk):
    learner, samples, found = still(models(), name), dressed(name, seed), []
    for each in [(4096, True, 4096), (budget, tree, chunk)]:
        with pytest.MonkeyPatch.context() as patch:
            learner.budget, learner.network.shares_prefixes = each[:2]
            patch.setattr(logits_module, "LOGIT_CHUNK", 259 * each[2])
            loss = learner.step(samples).loss
        found.append((loss, torch.cat([each.flatten() for each in tensors.gradients(learner).values()])))
    (whole, expected), (split, gradient) = found
    assert split == pytest.approx(whole, rel=1e-4, abs=1e-6)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("lora", ["", "lora.rank=4"])
def test_the_kl_penalty_is_to_the_starting_model_and_pulls_towards_it(project, models, lora):
    ours, groups = learners(project, f"algorithm.kl=2 algorithm.lr=3e-4 {lora}"), episodes(random.Random(0), [[1, 1]])
    samples, base = [row for each in groups[0] for row in to_samples(each, 0)], tensors.reference(models())
    noise = torch.Generator().manual_seed(0)
    start = ours.actor.read(list(ours.actor.shapes()))
    ours.actor.write({name: each + 0.02 * torch.randn(each.shape, generator=noise) for name, each in start.items()})
    theirs = torch.cat([tensors.flat_logprobs(base, each.ids, each.positions) for each in samples])
    apart = theirs - torch.tensor([value for row in ours.actor.score(samples) for value in row])
    losses = [train(ours, groups, version).loss for version in range(6)]
    assert losses[0] == pytest.approx(2 * (apart.exp() - apart - 1).mean().item(), rel=1e-3)
    assert losses[-1] < losses[0] / 2 and (ours.reference is None) == bool(lora)


def test_later_updates_clip_against_the_weights_before_the_first(project):
    ours = learners(project, "algorithm.lr=1e-2 algorithm.epochs=2 algorithm.mini_batches=2")
    groups, loss, seen = episodes(random.Random(0), [[1, 0], [0, 1]]), ours.actor.loss, []
    for turn in (each.turns[0] for group in groups for each in group):  # as if sampled, and not hinted
        turn.logprobs, turn.versions = [-5.5] * len(turn.completion_ids), [(0, len(turn.completion_ids))]
    before = [ours.actor.score([row for each in group for row in to_samples(each, 0)]) for group in groups]
    ours.actor.loss = lambda rows: seen.append(rows) or loss(rows)
    assert train(ours, groups, 0).updates == len(seen) == 4
    for rows, scores in zip(seen, before * 2, strict=True):
        assert sorted(rows.old_logprobs[rows.mask].tolist()) == pytest.approx(sorted(scores[0] + scores[1]), abs=1e-5)
    assert [rows.logprobs.equal(rows.old_logprobs) for rows in seen] == [True, False, False, False]


def test_a_teachers_top_tokens_are_its_likeliest_at_the_temperature(models):
    teacher, samples = tensors.actor(models(), trains=False, top_temperature=2.0), tensors.forest()[:3]
    for sample, top in zip(samples, teacher.score_top(samples, 4, 200), strict=True):
        logits = tensors.reference(models())(torch.tensor([sample.ids])).logits[0, [p - 1 for p in sample.positions]]
        expected = (logits / 2).log_softmax(-1)[:, :200].topk(4)
        assert top.ids == expected.indices.tolist()
        torch.testing.assert_close(torch.tensor(top.logprobs), expected.values)


def table(*values):
    return torch.tensor(values)[:, None]


def rows(logprobs, advantages, **more):
    old = more.pop("old", logprobs.detach())
    return Rows(logprobs, old, old, advantages, torch.ones_like(logprobs).bool(), **more)


def kl(p, q):
    return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))


@pytest.mark.parametrize("name", DIVERGENCES)
def test_each_divergence_has_its_formula_over_the_top_and_the_rest(name):
    p, q = torch.tensor([0.6, 0.3, 0.1]), torch.tensor([0.2, 0.3, 0.5])
    expected = {
        "forward_kl": kl(p, q),
        "reverse_kl": kl(q, p),
        "jensen_shannon": (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2,
        "skewed_forward_kl": kl(p, 0.1 * p + 0.9 * q),
        "skewed_reverse_kl": kl(q, 0.9 * p + 0.1 * q),
        "adaptive_kl": (kl(p, q) + kl(q, p)) / 2,  # they differ by 0.4 on the head, and by 0.4 on the tail
    }[name]
    tops = {"top_logprobs": q[None, None, :2].log(), "teacher_top_logprobs": p[None, None, :2].log()}
    found = distilled(rows(table(-3.0), table(1.0), **tops), name, temperature=2, weight=0.25)
    assert found.item() == pytest.approx(0.75 * 4 * float(expected) + 0.25 * 3, abs=1e-5)


def test_label_smoothing_mixes_in_the_opposite_label():
    pair = rows(table(-1.0, -5.0), table(1.0, -1.0), reference_logprobs=table(-2.0, -3.0), pairs=torch.zeros(2))
    expected = 0.8 * math.log(1 + math.exp(-1.5)) + 0.2 * math.log(1 + math.exp(1.5))
    assert dpo(pair, beta=0.5, smoothing=0.2).flatten().tolist() == pytest.approx([expected] * 2)


def test_a_teacher_shifts_the_advantage_and_cispo_keeps_a_clipped_tokens_gradient():
    own = table(-2.0).requires_grad_()
    taught = rows(own, table(1.0), teacher_logprobs=table(-5.0))
    loss = with_teacher(taught, functools.partial(clipped, bounds=(0.8, 1.2)), weight=0.5)
    assert torch.autograd.grad(loss, own)[0].item() == -(1 - 0.5 * 3)
    assert torch.autograd.grad(cispo(rows(own, table(1.0), old=table(-102.0)), (0, 5)), own)[0].item() == -5
