import pytest
import torch

from atoll.core.sampling import Request
from atoll.core.vocabulary import vocabulary_of
from atoll.sample.next_token import sample_next_tokens
from atoll.sample.sequence import Sequence
from tests.sample.test_engine import PROMPT
from tests.sample.test_paged_passes import decoder_of, start
from tests.support.paged import use_paged
from tests.support.tensors import network
from tests.support.waits import as_on_a_gpu, count_waits


@torch.no_grad()  # in inference mode, the counter would not see what an operator such as `item` is made of
def step(decoder):
    sample_next_tokens(*decoder.advance(), 0)


@pytest.mark.parametrize("arch", ["qwen3", "mistral", "qwen3_5"])
@pytest.mark.parametrize("with_prompt", [False, True])
def test_a_pass_waits_once_for_its_tokens_whatever_their_settings(models, monkeypatch, arch, with_prompt):
    use_paged(monkeypatch)
    decoder = decoder_of(network(models(arch)))
    decoder.paged.graphs.is_enabled = False  # so that the part which a graph captures is counted too
    start(decoder, count=2)
    start(decoder, count=1, length=9, temperature=0.5, top_p=0.9)
    bound = Request(PROMPT, 9, 0, grammar='start: "always"')
    assert decoder.admit(Sequence(bound, vocabulary_of(models(arch))))
    step(decoder)
    decoder.cache.grow(1000)  # the kernel is checked again after the cache grows, which waits
    step(decoder)
    if with_prompt:
        assert decoder.admit(Sequence(Request([7] * 5, 9, 0)))
    with as_on_a_gpu(), count_waits() as waits:
        step(decoder)
    assert waits.total() == 1, waits
    assert next(iter(waits)).startswith("tolist at next_token.py")
