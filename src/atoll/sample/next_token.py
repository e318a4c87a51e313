"""Sample each sequence's next token from its logits, with the request's grammar, temperature, top-p and top-k."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from atoll.core.errors import RunError
from atoll.core.vocabulary import Mask
from atoll.model.masks import apply_masks
from atoll.model.transfers import to_device
from atoll.sample.sequence import Sequence

SEARCH_BLOCK = 128  # `_inverse_cdf` divides the vocabulary into blocks of this many tokens


class _Settings(NamedTuple):
    temperature: float
    top_p: float
    top_k: int


def sample_next_tokens(sequences_by_row: list[list[Sequence]], logits: Tensor, version: int) -> None:
    """Append one token to each sequence, from `logits` of [rows, vocabulary].

    Sequences that have the same row and the same settings also share one softmax. The host waits for the device
    once, when all the work is queued.
    """
    if any(sequence.request.grammar for sequences in sequences_by_row for sequence in sequences):
        sequences_by_row, logits = _apply_grammars(sequences_by_row, logits)
    by_settings: dict[_Settings, dict[int, list[Sequence]]] = {}
    for row, sequences in enumerate(sequences_by_row):
        for sequence in sequences:
            request = sequence.request
            rows = by_settings.setdefault(_Settings(request.temperature, request.top_p, request.top_k), {})
            rows.setdefault(row, []).append(sequence)
    if not by_settings:
        return
    drawn_for: list[Sequence | None] = []  # None stands for padding
    results = []
    for settings, rows in by_settings.items():
        selected = logits if len(rows) == len(logits) else _select_rows(logits, list(rows))
        width = max(len(sequences) for sequences in rows.values())
        padded = [[*sequences, *[None] * (width - len(sequences))] for sequences in rows.values()]
        results.append(_sample(selected, _uniform_draws(padded), settings))
        drawn_for += [sequence for sequences in padded for sequence in sequences]
    tokens, logprobs = torch.cat(results, dim=1).tolist()
    if not all(map(math.isfinite, logprobs)):
        raise RunError("the model's output is not finite: lower algorithm.lr, or set model.precision = 'fp32'")
    for owner, token, logprob in zip(drawn_for, tokens, logprobs, strict=True):
        if owner:
            owner.append(int(token), logprob, version)


def _sample(logits: Tensor, draws: list[list[float]], settings: _Settings) -> Tensor:
    """Return a token and its log-probability for each of `draws`, as [2, rows × draws]. fp32 holds any id exactly."""
    if settings.temperature not in (0, 1):
        logits = logits / settings.temperature
    probabilities = logits.softmax(-1)
    if settings.temperature == 0:
        tokens = probabilities.argmax(-1, keepdim=True).expand(-1, len(draws[0]))
    else:
        weights = _truncate(probabilities, settings.top_p, settings.top_k)
        tokens = _inverse_cdf(weights, to_device(draws, logits.device))
    logprobs = probabilities.gather(1, tokens).log()
    return torch.stack([tokens.float(), logprobs]).flatten(1)


def _select_rows(logits: Tensor, rows: list[int]) -> Tensor:
    return logits.index_select(0, to_device(rows, logits.device))


def _uniform_draws(padded_rows: list[list[Sequence | None]]) -> list[list[float]]:
    """Draw a number for each sequence, and give padding a 1. It is never 0, which could pick an impossible token."""
    return [[1 - sequence.random.random() if sequence else 1.0 for sequence in row] for row in padded_rows]


def _apply_grammars(sequences_by_row: list[list[Sequence]], logits: Tensor) -> tuple[list[list[Sequence]], Tensor]:
    """Return new rows with masked logits. Sequences go on sharing a row only if they also have the same mask."""
    new_rows: dict[tuple[int, Mask | None], list[Sequence]] = {}
    for row, sequences in enumerate(sequences_by_row):
        for sequence in sequences:
            new_rows.setdefault((row, sequence.mask()), []).append(sequence)
    logits = _select_rows(logits, [row for row, _ in new_rows])
    apply_masks(logits, [mask for _, mask in new_rows])
    return list(new_rows.values()), logits


def _inverse_cdf(weights: Tensor, shares: Tensor) -> Tensor:
    """For each share of a row's total weight, return the first token at which the cumulative sum reaches it.

    `weights` is [rows, vocabulary]. `shares` and the result are [rows, draws]. A cumulative sum over the vocabulary is
    slow, so we first find the right block of tokens, and then the token within that block.
    """
    rows, vocabulary = weights.shape
    padding = -vocabulary % SEARCH_BLOCK
    padded = pad(weights, (0, padding)) if padding else weights
    blocks = padded.view(rows, -1, SEARCH_BLOCK)
    bounds = pad(_running_sum(blocks.sum(-1)), (1, 0))  # [rows, blocks + 1]: the total weight before each block
    targets = shares * bounds[:, -1:]
    block = (torch.searchsorted(bounds, targets) - 1).clamp_(0, blocks.shape[1] - 1)

    low = bounds.gather(1, block)
    high = bounds.gather(1, block + 1)
    share_of_block = (targets - low) / (high - low)
    chosen = blocks[torch.arange(rows, device=weights.device)[:, None], block]  # [rows, draws, block]
    cumulative = _running_sum(chosen)
    offsets = torch.searchsorted(cumulative, share_of_block[..., None] * cumulative[..., -1:])[..., 0]
    return (block * SEARCH_BLOCK + offsets).clamp_(max=vocabulary - 1)


def _running_sum(weights: Tensor) -> Tensor:
    """Return a cumulative sum that never falls, and never rises at a weight of zero."""
    sums = weights.cumsum(-1)
    if weights.is_cpu:
        return sums
    # A GPU adds each prefix in another order, and the rounding could otherwise let a forbidden token be drawn.
    return sums.masked_fill_(weights == 0, 0).cummax(-1).values


def _truncate(probabilities: Tensor, top_p: float, top_k: int) -> Tensor:
    """Set the probabilities outside the top-k, and then outside the top-p, to zero. The rest are not normalised."""
    if top_p >= 1 and not top_k:
        return probabilities
    vocabulary = probabilities.shape[1]
    ranked, order = probabilities.topk(min(top_k or vocabulary, vocabulary))
    mass_before = ranked.cumsum(-1) - ranked
    is_outside = (mass_before >= top_p * ranked.sum(-1, keepdim=True)) & (mass_before > 0)
    return torch.zeros_like(probabilities).scatter_(1, order, ranked.masked_fill(is_outside, 0))
