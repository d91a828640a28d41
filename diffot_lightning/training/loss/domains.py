"""A batch of both domains, as the loss works on it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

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
    """

    source: Tensor
    target: Tensor
    labels: Tensor
    predictions: Tensor
    classes: Tensor | None
    task: LabelLoss | None = None

    @property
    def probabilities(self) -> Tensor | None:
        """The (m, classes) predicted distributions, where rows have one class."""
        return self.task.probabilities(self.predictions) if self.task else None

    @property
    def matrices(self) -> list[Tensor]:
        """The four matrices, in the order of the fields."""
        return [self.source, self.target, self.labels, self.predictions]

    def detach(self) -> Self:
        """The same rows, outside autograd."""
        live = ("source", "target", "labels", "predictions")
        return replace(self, **{name: getattr(self, name).detach() for name in live})

    def topped_up(self, older: Self | None, rows: int) -> Self:
        """These rows, then the first of ``older``, up to ``rows`` a side.

        The older rows carry no gradient, so the live ones' is scaled up to stand for them.
        """
        widths = [matrix.shape[1] for matrix in self.matrices]
        if older is None or widths != [matrix.shape[1] for matrix in older.matrices]:
            return self

        def join(new: Tensor, old: Tensor) -> Tensor:
            old = old[: max(0, rows - len(new))].to(new)
            if new.requires_grad:
                new = new + len(old) / len(new) * (new - new.detach())
            return torch.cat([new, old])

        source, target, labels, predictions = map(join, self.matrices, older.matrices)
        classes = self.classes
        if classes is not None and older.classes is not None:
            classes = join(classes, older.classes)
        return type(self)(source, target, labels, predictions, classes, self.task)


def classes_in_use(classes: Tensor) -> Tensor:
    """The perplexity of class indices: how many equally common classes would be as varied."""
    return torch.special.entr(classes.bincount() / len(classes)).sum().exp()
