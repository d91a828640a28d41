"""A batch of both domains, as the loss works on it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from diffot_lightning._torch import total_norm
from diffot_lightning.training.loss.label_losses import LabelLoss


@dataclass(frozen=True)
class Domains:
    """Rows of the source and of the target, as matrices of at least float32.

    Attributes
    ----------
    source, target : tensors, shapes (n, d) and (m, d)
        The features.
    labels, predictions : tensors, shapes (n, k) and (m, k)
        The source's encoded labels and the target's predictions. k is 0 with no label term.
    classes : tensor, shape (n,), or None
        The class of each source row, where rows have one.
    task : LabelLoss or None
        The loss between ``labels`` and ``predictions``.
    labelled : tensor, shape (n,), or None
        Which source rows have a label, unless all do. Only the loss's own copies have others.
    """

    source: Tensor
    target: Tensor
    labels: Tensor
    predictions: Tensor
    classes: Tensor | None
    task: LabelLoss | None = None
    labelled: Tensor | None = None

    @property
    def probabilities(self) -> Tensor | None:
        """The (m, classes) predicted distributions, where rows have one class."""
        return self.task.probabilities(self.predictions) if self.task else None

    @property
    def matrices(self) -> list[Tensor]:
        """The four matrices, in the order of the fields."""
        return [self.source, self.target, self.labels, self.predictions]

    def holding(self, source: Tensor, target: Tensor, labels: Tensor, predictions: Tensor) -> Self:
        """These domains with other matrices."""
        return replace(self, source=source, target=target, labels=labels, predictions=predictions)

    def detach(self) -> Self:
        """The same rows, outside autograd."""
        return self.holding(*(matrix.detach() for matrix in self.matrices))

    def without_unlabelled(self) -> Self:
        """The rows that take part. To find how many they are, the host waits for the device."""
        if (kept := self.labelled) is None:
            return self
        classes = None if self.classes is None else self.classes[kept]
        rows = self.source[kept], self.target, self.labels[kept], self.predictions
        return type(self)(*rows, classes, self.task)


def all_finite(tensors: list[Tensor]) -> Tensor:
    """Whether every entry is finite, and so small that a squared distance is too."""
    norm = total_norm(tensors)
    return norm < torch.finfo(norm.dtype).max ** 0.5
