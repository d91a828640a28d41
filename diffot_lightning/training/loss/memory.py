"""What the default loss keeps between steps, and how a checkpoint holds it."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from diffot_lightning.training.loss.domains import Domains


@dataclass(frozen=True)
class Memory:
    """The same on every rank, of fixed shapes, and never changed in place.

    Attributes
    ----------
    targets : shape (rows, d + 1 + k)
        Recent target rows, newest first: the features, a 1, and the walked predictions. A place
        that is still empty holds zeros.
    anchors : shape (anchors, d + 1 + j)
        What stands for the source, its classes or its recent rows: the features, a weight, and a
        class's long-run count or a row's labels.
    potential : shape (anchors,)
        Where Sinkhorn's iterations had got to.
    gauges : shape (5,)
        Running averages, which `Gauges` names.
    """

    targets: Tensor
    anchors: Tensor
    potential: Tensor
    gauges: Tensor

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape) for tensor in vars(self).values()]

    def to(self, like: Tensor) -> Self:
        """The memory on the device of ``like``, and in its type."""
        return type(self)(*(tensor.to(like) for tensor in vars(self).values()))

    def unless(self, spoilt: Tensor, other: Self) -> Self:
        """This memory, or ``other`` if ``spoilt``, chosen on the device."""
        pairs = zip(vars(other).values(), vars(self).values(), strict=True)
        return type(self)(*(torch.where(spoilt, *pair) for pair in pairs))


#: Version 1 of the callback's state held plain rows. The first memory is then made from them.
Recent = Memory | Domains


def pushed(queue: Tensor, rows: Tensor, column: int) -> Tensor:
    """``queue`` with ``rows`` in front, less those that have 0 in ``column``, and cut to size."""
    both = torch.cat([rows, queue])
    order = both[:, column].argsort(descending=True, stable=True)
    return both.index_select(0, order[: len(queue)])


def stored(memory: Recent | None) -> Any:
    """The memory as plain containers and tensors, which load safely."""
    if isinstance(memory, Domains):
        return [*memory.matrices, memory.classes]
    return memory and dict(vars(memory))


def restored(state: Any) -> Recent | None:
    """The memory that :func:`stored` was given."""
    return Domains(*state) if isinstance(state, list) else state and Memory(**state)
