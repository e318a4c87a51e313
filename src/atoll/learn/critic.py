"""The critic's learner: the model's body under a value head."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from atoll.core.errors import RunError
from atoll.core.records import Sample
from atoll.learn.learner import Learner
from atoll.learn.settings import CriticSettings, LearnerSettings
from atoll.model.network import Network

BINS = 51
SIGMA = 0.75  # of a bin
# What transformers calls a layer's token mixer.
ATTENTION = {"self_attn", "linear_attn", "attn", "attention", "self_attention"}


class Critic(Learner):
    """Its samples' targets are returns. A token's value is read at the position before it."""

    def __init__(self, network: Network, settings: LearnerSettings, critic: CriticSettings, clip: float = 1.0) -> None:
        if critic.layers:
            network.keep_layers(critic.layers)
        self.histogram = critic.head == "hl_gauss"
        self.edges = torch.linspace(*(critic.reward_range or (0.0, 1.0)), BINS + 1, device=network.device)
        self.sees_logprobs = critic.sees_logprobs
        width = network.model.get_output_embeddings().in_features * (2 if critic.sees_logprobs else 1)
        network.model.set_output_embeddings(None)
        body = {id(parameter) for parameter in network.body.parameters()}
        names = [name for name, parameter in network.published().items() if id(parameter) in body]
        others = [name for name in names if not ATTENTION & {*name.split(".")}]
        # An adapter may be on attention alone, as in a mixture of experts.
        rates = dict.fromkeys(names if critic.train_attention or not others else others, critic.lr)
        self.head = network.model.value_head = nn.Linear(width, BINS if self.histogram else 1, device="meta")
        rates |= {"value_head.weight": critic.head_lr, "value_head.bias": critic.head_lr}
        super().__init__(network, settings, rates, clip)

    def _surprise(self, samples: list[Sample]) -> Tensor:
        # Only of earlier tokens: a baseline must not depend on the action that it is a baseline for.
        sums = [total for sample in samples for total in accumulate(sample.logprobs[:-1], initial=0.0)]
        return 1 - (self._tensor(sums, torch.float32) / 2).exp()

    def _outputs(self, hidden: Tensor, nodes: Tensor, samples: list[Sample], own: Tensor) -> Tensor:
        features = hidden.index_select(0, nodes).float()
        if self.sees_logprobs:
            features = torch.cat([features, features * self._surprise(samples)[own, None]], dim=1)
        return self.head(features)

    def _scores(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ ((self.edges[1:] + self.edges[:-1]) / 2) if self.histogram else outputs[:, 0]

    def _loss(self, outputs: Tensor, samples: list[Sample]) -> Tensor:
        returns = self._tensor([target for sample in samples for target in sample.targets], torch.float32)
        if not self.histogram:
            return (outputs[:, 0] - returns).square().sum()
        # HL-Gauss (Farebrother et al. 2024): cross-entropy against a Gaussian round the return, cut into the bins.
        if len(outside := returns[returns != returns.clamp(self.edges[0], self.edges[-1])]):
            raise RunError(f"a return of {outside[0]:g} is outside algorithm.critic.reward_range: widen it")
        mass = torch.erf((self.edges - returns[:, None]) / (2**0.5 * SIGMA * (self.edges[1] - self.edges[0]))).diff(
            dim=1
        )
        return -(mass / mass.sum(1, keepdim=True) * outputs.log_softmax(-1)).sum()
