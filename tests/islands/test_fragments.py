"""A fragment works on pieces of vectors on disk, and must give the bits that whole vectors in memory would."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from atoll.islands import codec, fragments
from atoll.islands.fragments import Fragment
from tests.support.islands import Toy

SHAPES = {"a": (7, 100), "b": (3,), "c": (30, 9), "d": (600,)}


def flat(model, size):
    values = torch.cat([model.weights[name].flatten() for name in SHAPES]).numpy()
    return np.pad(values, (0, size - len(values)))


@pytest.mark.parametrize("transport", ["fp32", "bf16", "int4"])
def test_rounds_in_pieces_equal_those_on_whole_vectors(tmp_path, monkeypatch, transport):
    monkeypatch.setattr(codec, "CHUNK", 2)
    monkeypatch.setattr(fragments, "BATCH_VALUES", 300)
    torch.manual_seed(0)
    model = Toy(**{name: torch.randn(shape) for name, shape in SHAPES.items()})
    fragment = Fragment("actor-0", model, SHAPES, 0, transport, tmp_path)
    initial = flat(model, fragment.size)
    offset, error = np.zeros_like(initial), np.zeros_like(initial)
    assert fragment.initial.digest() == codec.digest([initial])
    for number in (1, 2, 3):
        for weight in model.weights.values():
            weight += torch.randn(weight.shape) / 100
        own = flat(model, fragment.size)
        error = initial - offset - own + error
        expected = codec.encode(error, transport)
        fragment.measure()
        message = fragment.encode()
        assert all(np.array_equal(message[name], expected[name]) for name in expected)

        codec.add(offset, message)
        update = {f"{number}/{name}": array for name, array in message.items()}
        fragment.receive({"round": number, "hash": codec.digest([offset])}, update)
        fragment.mix(0.25)
        assert np.array_equal(flat(model, fragment.size), initial - offset - (initial - offset - own) * 0.25)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("one_file", [False, True])
def test_a_checkpoint_restores_the_rounding_errors(seas, tmp_path, one_file):
    """Format 1 has them all in one file."""
    sea, saved = seas(count=1, interval=2, transport="int4"), tmp_path / "saved"
    torch.manual_seed(0)
    model = Toy(a=torch.zeros(300), b=torch.zeros(40))
    sync = sea.join(0, {"actor": model}, 9)
    sync.start(0, None)
    for step in (1, 2):
        model.write({name: torch.randn(weight.shape) for name, weight in model.weights.items()})
        sync.after_step(step, 1)
    sync.save(saved)
    errors = {fragment.name: fragment.unsent[:] for fragment in sync.fragments}
    if one_file:
        files = list(saved.glob("errors*"))
        save_file({k: v for file in files for k, v in load_file(file).items()}, saved / "errors.safetensors")
        for file in files:
            file.unlink()

    other = seas(count=1, interval=2, transport="int4").join(0, {"actor": model}, 9)
    other._load_errors(saved)
    assert len(errors) == 2 and all(error.any() for error in errors.values())
    assert all(each.has_error and np.array_equal(each.unsent[:], errors[each.name]) for each in other.fragments)
