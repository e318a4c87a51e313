import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.islands import codec
from atoll.islands.fragments import split


def noise(seed, blocks=3, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(blocks * codec.BLOCK) * scale).astype(np.float32)


@given(st.integers(0, 999), st.sampled_from(["fp32", "bf16", "int4"]), st.sampled_from([0, 1e-42, 1e-6, 1, 1e9]))
def test_what_is_sent_and_what_is_left_make_the_whole(seed, transport, scale):
    whole = noise(seed, scale=scale)
    message = codec.encode(left := whole.copy(), transport)
    codec.check(message, transport, whole.size)
    codec.add(sent := np.zeros_like(whole), message)
    assert np.array_equal(whole - sent, left)
    share = {"fp32": 0, "bf16": 2**-8, "int4": 1 / 13.9}[transport]
    largest = np.abs(whole).reshape(-1, codec.BLOCK).max(1, keepdims=True)
    assert (np.abs(left).reshape(-1, codec.BLOCK) <= share * largest + 1e-38).all()


def test_bf16_is_torchs_and_int4_has_one_scale_for_each_block():
    whole = noise(0, blocks=codec.CHUNK + 1)
    codec.add(sent := np.zeros_like(whole), codec.encode(whole.copy(), "bf16"))
    assert np.array_equal(sent, torch.from_numpy(whole).bfloat16().float().numpy())
    assert sum(array.nbytes for array in codec.encode(whole, "int4").values()) == 130 * (codec.CHUNK + 1)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e30])
def test_a_message_must_be_finite_and_of_its_size(bad):
    with pytest.raises(ValueError, match="not finite"):
        codec.check({"values": np.array([0] * 255 + [bad], np.float32)}, "fp32", 256)
    with pytest.raises(ValueError, match="its tensors are"):
        codec.check(codec.encode(noise(0), "int4"), "int4", 256)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 8))
def test_fragments_hold_each_tensor_once_and_are_of_like_size(sizes, count):
    shapes = {f"t{n}": (size, 2) for n, size in enumerate(sizes)}
    parts = split(shapes, count)
    assert sorted(name for part in parts for name in part) == sorted(shapes) and len(parts) == min(count, len(sizes))
    totals = [sum(shape[0] for shape in part.values()) for part in parts]
    assert max(totals) - min(totals) <= max(sizes)
    assert split(dict(reversed(shapes.items())), count) == parts
