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
    targets, votes : shapes (1 + rows, d) and (1 + rows, 1 + k)
        A ring of recent target rows: their features, measured from the source's centre at the
        time, and a 1 with their walked predictions. An empty place holds zeros.
    anchors : shape (anchors, d + 1 + j)
        What stands for the source, its classes or a ring of its recent rows: the features, a
        weight, and a class's long-run count or a row's labels.
    cursors : shape (2,)
        Where the rings of the targets and of the anchors go on.
    potential : shape (anchors,)
        Where Sinkhorn's iterations had got to.
    gauges : shape (5,)
        Running averages, which `Gauges` names.
    """

    targets: Tensor
    votes: Tensor
    anchors: Tensor
    cursors: Tensor
    potential: Tensor
    gauges: Tensor

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape) for tensor in vars(self).values()]

    def to(self, like: Tensor) -> Self:
        """The memory on the device of ``like``, and in its type."""
        return type(self)(*(tensor.to(like) for tensor in vars(self).values()))


#: Version 1 of the callback's state held plain rows. The first memory is then made from them.
Recent = Memory | Domains


def seats(ring: Tensor, cursor: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """The places in ``ring`` of rows that arrive, in order, and its (1,) cursor after them.

    A row that is not ``present`` is all zeros, and goes to place 0, which therefore stays empty.
    """
    turns = torch.cat([cursor, present]).cumsum_(0).remainder_(len(ring) - 1)
    return torch.addcmul(present, present, turns[:-1]).long(), turns[-1:]


def stored(memory: Recent | None) -> Any:
    """The memory as plain containers and tensors, which load safely."""
    if isinstance(memory, Domains):
        return [*memory.matrices, memory.classes]
    return memory and dict(vars(memory))


def restored(state: Any) -> Recent | None:
    """The memory that :func:`stored` was given."""
    return Domains(*state) if isinstance(state, list) else state and Memory(**state)
