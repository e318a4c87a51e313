"""The critic's learner. Its model is the policy's language model, with a value head in place of the output layer."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from atoll.core.errors import RunError
from atoll.core.records import Sample
from atoll.learn.learner import Learner
from atoll.learn.settings import CriticSettings, LearnerSettings
from atoll.model.network import Network

# The `hl_gauss` head has this many bins. The standard deviation of its targets is measured in bin widths.
BINS = 51
SIGMA = 0.75
# transformers gives a layer's attention module one of these names.
ATTENTION_NAMES = {"self_attn", "linear_attn", "attn", "attention", "self_attention"}


class Critic(Learner):
    """A learner whose samples have returns as their targets. A token's value is read at the position before it."""

    def __init__(self, network: Network, settings: LearnerSettings, critic: CriticSettings, clip: float = 1.0) -> None:
        if critic.layers:
            network.keep_layers(critic.layers)
        self.has_bins = critic.head == "hl_gauss"
        low, high = critic.reward_range or (0.0, 1.0)
        self.edges = torch.linspace(low, high, BINS + 1, device=network.device)
        self.sees_logprobs = critic.sees_logprobs
        width = network.model.get_output_embeddings().in_features
        network.model.set_output_embeddings(None)
        rates = dict.fromkeys(_trained_body_weights(network, critic.train_attention), critic.lr)
        self.head = nn.Linear(2 * width if critic.sees_logprobs else width, BINS if self.has_bins else 1, device="meta")
        network.model.value_head = self.head
        rates |= {"value_head.weight": critic.head_lr, "value_head.bias": critic.head_lr}
        super().__init__(network, settings, rates, clip)

    def _outputs(self, hidden: Tensor, nodes: np.ndarray, samples: list[Sample], selected: np.ndarray) -> Tensor:
        """Return [selected, 1] values, or [selected, BINS] logits."""
        features = hidden.index_select(0, self._tensor(nodes)).float()
        if self.sees_logprobs:
            features = torch.cat([features, features * self._surprise(samples)[self._tensor(selected), None]], dim=1)
        return self.head(features)

    def _surprise(self, samples: list[Sample]) -> Tensor:
        """Return `1 − √p` for each trained token, where `p` is the sampler's probability of the tokens before it."""
        # The token itself is left out, because a baseline must not depend on the action that it is a baseline for.
        sums = [total for sample in samples for total in accumulate(sample.logprobs[:-1], initial=0.0)]
        return 1 - (self._tensor(sums, torch.float32) / 2).exp()

    def _scores(self, outputs: Tensor) -> Tensor:
        if not self.has_bins:
            return outputs[:, 0]
        centres = (self.edges[1:] + self.edges[:-1]) / 2
        return outputs.softmax(-1) @ centres

    def _loss(self, outputs: Tensor, samples: list[Sample]) -> Tensor:
        returns = self._tensor([target for sample in samples for target in sample.targets], torch.float32)
        if self.has_bins:
            return self._hl_gauss_loss(outputs, returns)
        return (outputs[:, 0] - returns).square().sum()

    def _hl_gauss_loss(self, logits: Tensor, returns: Tensor) -> Tensor:
        """HL-Gauss (Farebrother et al. 2024) is the cross-entropy with a binned Gaussian round each return."""
        outside = returns[returns != returns.clamp(self.edges[0], self.edges[-1])]
        if len(outside):
            raise RunError(f"a return of {outside[0]:g} is outside algorithm.critic.reward_range: widen it")
        bin_width = self.edges[1] - self.edges[0]
        cumulative = torch.erf((self.edges - returns[:, None]) / (2**0.5 * SIGMA * bin_width))
        mass = cumulative.diff(dim=1)  # [tokens, BINS]
        targets = mass / mass.sum(1, keepdim=True)
        return -(targets * logits.log_softmax(-1)).sum()


def _trained_body_weights(network: Network, train_attention: bool) -> list[str]:
    in_body = {id(parameter) for parameter in network.body.parameters()}
    names = [name for name, parameter in network.trainable_parameters().items() if id(parameter) in in_body]
    without_attention = [name for name in names if ATTENTION_NAMES.isdisjoint(name.split("."))]
    # An adapter may be on attention alone, as in a mixture of experts. Then attention has to train.
    return names if train_attention or not without_attention else without_attention
