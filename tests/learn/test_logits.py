from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.learn.logits import chunk_rows, plan_chunks


@pytest.mark.parametrize(
    ("gigabytes", "vocabulary", "rows"), [(80, 151_936, 2176), (24, 248_320, 384), (2, 262_144, 128)]
)
def test_a_gpus_chunks_grow_with_its_memory(monkeypatch, gigabytes, vocabulary, rows):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 2**30))
    assert chunk_rows(torch.device("cuda"), vocabulary) == rows


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.integers(1, 2))), st.integers(1, 5))
def test_each_token_reads_one_row_with_its_node_mask_and_temperature(tokens, size):
    chunks = plan_chunks(*np.array(tokens, dtype=int).reshape(-1, 3).T, size)
    found = [
        (token, (chunk.nodes[row], chunk.masks[row], chunk.temperature))
        for chunk in chunks
        for token, row in zip(chunk.tokens, chunk.rows, strict=True)
    ]
    assert sorted(found) == list(enumerate(tokens))
    rows = [len(chunk.nodes) for chunk in chunks]
    assert max(rows) <= size and sum(rows) == len(set(tokens))
