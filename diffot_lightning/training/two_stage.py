"""Two-stage training: one plan over k·m rows, with the activations of only m in memory.

Nguyen et al. (2022) first run all the rows without gradients to solve the plan, and then run them
again, a block at a time, to backpropagate. Activation checkpointing does just that. Used here, it
also works with any solver, and lets a row's partner stay on another rank.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from diffot_lightning._torch import BatchNorm
from diffot_lightning.training.base.patching import shadowed


def in_blocks(network: nn.Module, inputs: Tensor, blocks: int) -> Tensor:
    """``network(inputs)``, computed and later differentiated one block of rows at a time.

    Batch norm normalises each block by its own statistics.
    """
    blocks = min(blocks, len(inputs) // 2)  # batch norm needs two rows
    if blocks <= 1:
        return network(inputs)
    # A block takes a run of rows from each half of the batch. When the callback has joined the
    # target to the source, every block then holds both domains.
    runs = torch.arange(len(inputs), device=inputs.device).tensor_split(2 * blocks)
    members = [torch.cat(runs[index::blocks]) for index in range(blocks)]
    outputs = [
        checkpoint(
            network,
            inputs[rows],
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), _uncounted(network)),
        )
        for rows in members
    ]
    return torch.cat(outputs)[torch.cat(members).argsort()]


@contextmanager
def _uncounted(network: nn.Module) -> Iterator[None]:
    """Let the second pass update copies of the running statistics, so that a block counts once."""
    with ExitStack() as stack:
        for norm in network.modules():
            if isinstance(norm, BatchNorm):
                for name, buffer in list(norm.named_buffers(recurse=False)):
                    stack.enter_context(shadowed(norm, name, buffer.clone()))
        yield
