"""What the default loss keeps between steps, and how a checkpoint holds it."""

from typing import Any

from diffot_lightning.training.loss.domains import Domains

Memory = Domains


def stored(memory: Memory | None) -> Any:
    """The memory as plain containers and tensors, which load safely."""
    return memory and [*memory.matrices, memory.classes]


def restored(state: Any) -> Memory | None:
    """The memory that :func:`stored` was given."""
    return state and Domains(*state)
