"""Run packs through the stages of a pipeline, with the 1F1B schedule of `torch.distributed.pipelining`.

A stage sends the next one a pack's hidden states, and gets their gradient back. Once the pipeline is full, each stage
takes turns at a forward and a backward pass, so it keeps the activations of at most as many packs as there are stages.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from atoll.learn.ranks import Ranks
from atoll.model.network import Network

# A pass takes the states from the stage before, or nothing on the first stage. On the last, it returns the loss.
Pass = Callable[..., Tensor]


def run_pipeline(network: Network, ranks: Ranks, passes: Sequence[Pass], tokens: Sequence[int]) -> None:
    """Run this stage's pass over each pack, and the backward passes too if gradients are enabled.

    `tokens` has the number of hidden states in each pack. There must be at least as many packs as stages.
    """
    stage = _Stage(network, ranks, passes, tokens)
    loss_function = (lambda loss, _: loss) if torch.is_grad_enabled() else None
    # Each loss is already divided by the tokens of the whole update, so the gradients need no scaling.
    schedule = Schedule1F1B(stage, len(passes), loss_function, scale_grads=False)
    try:
        schedule.step(target=torch.zeros(len(passes)), return_outputs=False)
    except RuntimeError as error:
        # The schedule hides what a pass raised, such as a lack of memory, behind an error of its own.
        raise error.__cause__ or error from None


class _Passes(nn.Module):
    """Runs the next pass each time it is called.

    It also hides FSDP from the schedule, which would keep a stage's weights and gradients whole until the last pack.
    """

    def __init__(self, passes: Sequence[Pass]) -> None:
        super().__init__()
        self.passes = iter(passes)

    def forward(self, *received: Tensor) -> Tensor:
        return next(self.passes)(*received)


class _Stage(PipelineStage):
    """A stage for packs of different sizes.

    `PipelineStage` makes buffers of one shape for all packs at the start. Here those are empty, and each is replaced
    just before it is filled, and dropped when its pack is done.
    """

    def __init__(self, network: Network, ranks: Ranks, passes: Sequence[Pass], tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self.no_states = torch.empty(0, network.config.hidden_size, dtype=network.hardware.dtype, device=network.device)
        example = self.no_states.clone().requires_grad_()
        group = ranks.mesh("pipeline").get_group()
        super().__init__(
            _Passes(passes), ranks.stage, ranks.pipeline_size, network.device, example, example, group=group
        )
        self._runtime_validate = False  # when debugging, torch would compare each shape with the example's

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[Any]:
        if not self.is_first:
            self.args_recv_info[fwd_chunk_id][0].buffer = self._new_buffer(fwd_chunk_id)
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[Any]:
        if self.has_backward and not self.is_last:
            self.grad_recv_info[bwd_chunk_id][0].buffer = self._new_buffer(bwd_chunk_id)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[Any]:
        """This is the schedule's last call for a pack, even when there is no backward pass."""
        operations = super().get_bwd_send_ops(bwd_chunk_id)
        for received in (*self.args_recv_info[bwd_chunk_id], *self.grad_recv_info.get(bwd_chunk_id, ())):
            received.buffer = None
        self.fwd_cache.pop(bwd_chunk_id, None)
        return operations

    def _new_buffer(self, pack: int) -> Tensor:
        return self.no_states.new_empty(self.tokens[pack], self.no_states.shape[1])
