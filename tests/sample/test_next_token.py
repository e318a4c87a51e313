import torch

from atoll.sample.next_token import _inverse_cdf


def test_a_gpus_rounding_draws_no_impossible_token(monkeypatch):
    """A parallel scan rounds each prefix in its own way. Here that is exaggerated, so that many draws meet it."""
    cumsum = torch.Tensor.cumsum

    def rough_cumsum(tensor, dimension):
        return cumsum(tensor, dimension) * (1 + 0.01 * torch.arange(tensor.shape[-1]).sin())

    monkeypatch.setattr(torch.Tensor, "cumsum", rough_cumsum)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    weights = torch.zeros(1, 2000)
    allowed = [3, 40, 700, 1500]
    weights[0, allowed] = 0.25
    assert _inverse_cdf(weights, torch.linspace(0.001, 1, 1000)[None]).unique().tolist() == allowed
