"""How often the learner would wait for a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from atoll.algorithms.grpo import Grpo
from atoll.learn import logits
from atoll.learn.actor import Actor
from atoll.learn.critic import Critic
from atoll.learn.pack import pack_trees
from atoll.learn.settings import CriticSettings, LearnerSettings
from atoll.model import attention
from atoll.model.masks import apply_masks
from atoll.model.transfers import to_device
from tests.support.gpu_kernels import use_fla, use_flex
from tests.support.losses import LOSSES, actor_options, dressed
from tests.support.mixtures import mixture, routed
from tests.support.tensors import forest, skeleton
from tests.support.waits import as_on_a_gpu, count_waits

PER_MICRO_BATCH = 2  # the loss and the scores, one straight after the other
PER_STEP = 3  # the gradient's norm


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """With many chunks and blocks, a wait in each would show."""
    use_flex(monkeypatch)
    use_fla(monkeypatch)
    monkeypatch.setattr(logits, "LOGIT_CHUNK", 259 * 8)
    monkeypatch.setattr(attention, "BLOCK", 16)


def make_actor(folder, loss="grpo", kernel="flex_attention", settings=None, **options):
    return Actor(
        skeleton(folder, kernel=kernel), settings or LearnerSettings(), lr=1e-3, **actor_options(loss), **options
    )


def waits_in(method, samples):
    method.__self__.network.model.get_input_embeddings().sparse = False  # as on a GPU
    with as_on_a_gpu(), count_waits() as waits:
        method(samples)
    return waits


@pytest.mark.parametrize(
    ("count", "action"),
    [
        (1, lambda x: x[0].item()),
        (1, lambda x: bool(x[0])),
        (1, lambda x: x.tolist()),
        (1, lambda x: x.cpu().sum().item()),
        (1, lambda x: x.to("cpu").numpy()),
        (1, lambda x: x.nonzero()),
        (1, lambda x: torch.where(x > 0)),
        (1, lambda x: x.unique()),
        (1, lambda x: x.repeat_interleave(x)),
        (1, lambda x: x[x > 0]),
        (1, lambda x: x[[0, 1]]),
        (1, lambda x: x.new_tensor([1])),
        (1, lambda x: torch.tensor([1], device=x.device)),
        (1, lambda x: torch.from_numpy(np.ones(3)).to(x.device)),
        (1, lambda x: x.copy_(torch.tensor([1, 2, 3]))),
        (2, lambda x: torch.as_tensor(np.ones(3), device=x.device).tolist()),
        (0, lambda x: x[to_device(np.arange(2), x.device)].float()),
        (0, lambda x: torch.where(x > 0, x, 0).repeat_interleave(2)),
        (0, lambda x: torch.tensor([1, 2]).unique().tolist()),
    ],
)
def test_the_counter_sees_each_kind_of_wait(count, action):
    on_device = torch.arange(3)
    with count_waits() as waits:
        action(on_device)
    assert waits.total() == count, waits


def test_the_counter_sees_the_backward_pass():
    weight = torch.ones(3, requires_grad=True)
    weight.register_hook(lambda gradient: gradient / gradient.sum().item())
    with count_waits() as waits:
        weight.sum().backward()
    assert waits.total() == 1


@pytest.mark.parametrize("loss", LOSSES)
def test_no_loss_adds_a_wait(models, loss):
    waits = waits_in(make_actor(models("qwen3"), loss).step, dressed(loss))
    assert waits.total() == PER_MICRO_BATCH + PER_STEP, waits


@pytest.mark.parametrize(
    ("arch", "kernel"),
    [*((arch, "flex_attention") for arch in ("qwen3", "qwen3_5", "qwen3_moe", "mistral")), ("mistral", "auto")],
)
def test_each_micro_batch_waits_twice(models, arch, kernel):
    settings = LearnerSettings(micro_batch_tokens=40, gradient_checkpointing=True)
    samples = forest()[:-1]
    micro_batches = len(list(pack_trees(samples, 40)))
    waits = waits_in(make_actor(models(arch), kernel=kernel, settings=settings).step, samples)
    assert micro_batches > 1
    assert waits.total() == PER_MICRO_BATCH * micro_batches + PER_STEP, waits


def test_routing_replay_waits_once_in_a_step(tmp_path):
    settings = LearnerSettings(micro_batch_tokens=40, gradient_checkpointing=True)
    samples = routed(forest()[:-1])
    micro_batches = len(list(pack_trees(samples, 40)))
    waits = waits_in(make_actor(mixture(tmp_path), settings=settings).step, samples)
    assert micro_batches > 1
    assert waits.total() == PER_MICRO_BATCH * micro_batches + PER_STEP + 1, waits


def test_scoring_waits_once(models):
    assert waits_in(make_actor(models()).score, forest()).total() == 1


def test_a_schedule_waits_once_for_all_weights(models):
    learner = make_actor(models(), schedule=Grpo(lr_warmup=3).schedule)
    learner.step(forest())
    assert waits_in(learner.step, forest()).total() == PER_MICRO_BATCH + PER_STEP + 1


def test_a_critic_waits_as_often_as_an_actor(models):
    critic = Critic(skeleton(models(), kernel="flex_attention"), LearnerSettings(), CriticSettings(sees_logprobs=True))
    assert waits_in(critic.step, forest()).total() == PER_MICRO_BATCH + PER_STEP


def test_a_loss_launches_no_more_kernels_for_more_samples(models):
    learner = make_actor(models())

    def operators(count):
        samples = [replace(row, old=row.logprobs) for row in forest() * count]
        outputs = torch.zeros(sum(len(row.positions) for row in samples), 1, requires_grad=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            learner._loss(outputs, samples).backward()
        return sum(event.name.startswith("aten::") for event in profile.events())

    assert operators(1) == operators(4)


def test_a_grammars_masks_are_unpacked_on_the_device_without_a_wait():
    masks = [bytes([0b10110001, 0b101]), None, bytes([0b10])]
    on_cpu, on_gpu = torch.zeros(2, 3, 19)
    apply_masks(on_cpu, masks)
    with as_on_a_gpu(), count_waits() as waits:
        apply_masks(on_gpu, masks)
    assert not waits and on_gpu.equal(on_cpu)
    assert (on_gpu[0] == 0).nonzero().flatten().tolist() == [0, 4, 5, 7, 8, 10]
