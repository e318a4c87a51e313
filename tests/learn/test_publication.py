import os
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from atoll.model import weights
from atoll.model.weights import OnRanks, content_hash
from tests.support import ranks
from tests.support.models import tiny_model
from tests.support.tensors import actor

LAYERS = 7  # with the embeddings and the head, 8 groups


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("deep"), "qwen3_moe", num_hidden_layers=LAYERS)


class Calls:
    """A receiver that calls a function with each part."""

    as_saved = True

    def __init__(self, function):
        self.function = function

    def __call__(self, part):
        self.function(part)


def test_replicas_are_served_at_once_and_while_the_next_layer_is_gathered(deep, monkeypatch):
    """Each of these waits would never end if the work were done in series."""
    learner, gathered, turns = actor(deep), threading.Semaphore(0), threading.Barrier(2, timeout=20)
    full, seen = learner.weights.full, []

    def gather(name, master):
        if name.endswith("input_layernorm.weight"):
            gathered.release()
        return full(name, master)

    def send(part):
        if len(seen) < LAYERS:  # the first part has the embeddings, and each but the last has a layer after it
            assert gathered.acquire(timeout=20)
        seen.append(part)
        turns.wait()

    monkeypatch.setattr(learner.weights, "full", gather)
    learner.publish(0, [Calls(send), Calls(lambda _: turns.wait())])
    assert len(seen) == LAYERS + 1


def test_a_slow_receiver_holds_up_the_gathering_so_memory_is_bounded(deep, monkeypatch):
    learner, alive, counts = actor(deep), weakref.WeakValueDictionary(), []
    full = learner.weights.full

    def gather(name, master):
        tensor = full(name, master).clone()
        if name.endswith("input_layernorm.weight"):
            alive[name] = tensor
            counts.append(len(alive))
        return tensor

    monkeypatch.setattr(learner.weights, "full", gather)
    learner.publish(0, [Calls(lambda _: threading.Event().wait(0.02))])
    assert max(counts) == 2


@dataclass
class Meter:
    """A receiver that writes down how many bytes each rank gives it."""

    file: Path
    as_saved = True

    def __call__(self, part):
        with self.file.open("a") as file:
            file.write(f"{os.getpid()} {sum(tensor.nbytes for tensor in part.values())}\n")


def count_bytes(case, folder, senders):
    """Return the hash, and the bytes that each rank has sent and hashed."""
    learner, hashed, hash_tensor = case.build(), [], weights._hash_tensor
    weights._hash_tensor = lambda name, tensor: (hashed.append(tensor.nbytes), hash_tensor(name, tensor))[1]
    meters = [Meter(folder / f"meter-{index}") for index in range(len(senders))]
    published = learner.publish(1, [OnRanks(meter, (rank,)) for meter, rank in zip(meters, senders, strict=True)])
    weights._hash_tensor = hash_tensor
    lines = [line.split() for meter in meters for line in meter.file.read_text().splitlines()]
    sent = sum(int(size) for pid, size in lines if int(pid) == os.getpid())
    return published.hash, learner.ranks.all_gather(sent), learner.ranks.all_gather(sum(hashed))


def fail_on_the_second_rank(case):
    def full_disk(part):
        raise OSError("full")

    learner, error = case.build(), None
    try:
        learner.publish(1, [OnRanks(Calls(full_disk), (1,))])
    except OSError as raised:
        error = str(raised)
    return learner.ranks.all_gather(error)


@pytest.mark.slow
def test_each_rank_sends_the_model_once_and_hashes_its_share(deep, tmp_path):
    size = sum(tensor.nbytes for tensor in load_file(deep / "model.safetensors").values())
    case = ranks.Case(deep)
    with ranks.start(tmp_path, 2) as call:
        assert call(fail_on_the_second_rank, case) == [None, "full"]
        published, sent, hashed = call(count_bytes, case, tmp_path, [0, 1])
    assert published == content_hash(actor(deep).network.parameters())
    assert sent == [size, size]
    assert sum(hashed) == size and max(hashed) < 0.6 * size


def test_a_hash_does_not_depend_on_the_chunks_in_which_it_is_read(monkeypatch):
    tensors = {"weight": torch.arange(35.0).view(5, 7).T, "empty": torch.empty(0), "scalar": torch.tensor(2.0)}
    whole = content_hash(tensors)
    monkeypatch.setattr("atoll.model.weights.HASH_CHUNK", 13)
    assert content_hash(tensors) == whole
    tensors["weight"][-1, -1] = 0
    assert content_hash(tensors) != whole
