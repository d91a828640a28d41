"""The label term: how badly each target prediction fits each source label."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor


class LabelLoss(ABC):
    """A task's loss, between every source label and every target prediction."""

    #: How much the default loss's label term counts for this task.
    strength: ClassVar[float] = 1.0

    def labelled(self, labels: Tensor) -> Tensor | slice:
        """Index the source rows that have a label."""
        return slice(None)

    def encode(self, labels: Tensor, predictions: Tensor) -> Tensor:
        """Return (n, k) floats in the space of the (m, k) ``predictions``."""
        width = predictions.shape[1]
        if labels.numel() != len(labels) * width:
            raise ValueError(
                f"Labels of shape {(*labels.shape,)} do not fit {width} prediction(s) per row "
                f"under {self}. Check labels= and label_loss=."
            )
        return labels.reshape(len(labels), width).to(predictions)

    def probabilities(self, predictions: Tensor) -> Tensor | None:
        """The (m, classes) predicted distributions, or None if a row has no single class."""
        return None

    def distributions(self, encoded: Tensor) -> Tensor | None:
        """The (n, classes) distributions that the labels stand for, or None likewise."""
        return None

    def unit(self, encoded: Tensor) -> float:
        """A typical size of this loss, which for regression depends on the labels' units."""
        return 1.0

    def disagreement(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        """How far apart each pair is, (n, m), on a scale that no confident mistake dominates."""
        labels, predicted = self.distributions(encoded), self.probabilities(predictions)
        if labels is None or predicted is None:
            return self.pairwise(encoded, predictions)
        return labels @ (1 - predicted).T

    def shortfall(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        """How far each row's prediction is from its own label, (n,); 0 when they are equal."""
        labels, predicted = self.distributions(encoded), self.probabilities(predictions)
        if labels is None or predicted is None:
            return self.pairwise(encoded, predictions).diagonal()
        return 1 - (labels * predicted).sum(1) / (labels * labels).sum(1)

    @abstractmethod
    def pairwise(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        """The (n, m) loss of every pair."""

    def add_pairwise(
        self, out: Tensor, weight: float, encoded: Tensor, predictions: Tensor
    ) -> None:
        """Add ``weight`` times the pairwise loss to ``out``."""
        out.add_(self.pairwise(encoded, predictions), alpha=weight)

    def transported(self, plan: Tensor, encoded: Tensor, predictions: Tensor) -> Tensor:
        """The loss summed under an (n, m) plan."""
        return (plan * self.pairwise(encoded, predictions)).sum()


class _Factored(LabelLoss):
    """A loss that is an inner product, so that autograd never holds an (n, m) matrix."""

    @abstractmethod
    def _factors(self, encoded: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]: ...

    def pairwise(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        left, right = self._factors(encoded, predictions)
        return left @ right.T

    def add_pairwise(
        self, out: Tensor, weight: float, encoded: Tensor, predictions: Tensor
    ) -> None:
        left, right = self._factors(encoded, predictions)
        out.addmm_(left, right.T, alpha=weight)

    def transported(self, plan: Tensor, encoded: Tensor, predictions: Tensor) -> Tensor:
        left, right = self._factors(encoded, predictions)
        return ((left.T @ plan).T * right).sum()


@dataclass(frozen=True)
class CrossEntropy(_Factored):
    """One class per row. Labels are indices or distributions, and predictions are logits."""

    smoothing: float = 0.0
    ignore_index: int = -100

    def labelled(self, labels: Tensor) -> Tensor | slice:
        if labels.is_floating_point():
            return labels.reshape(len(labels), -1).sum(1) != 0
        return labels.reshape(len(labels), -1)[:, 0] != self.ignore_index

    def distribution(self, labels: Tensor, width: int) -> Tensor:
        """Spell labels out as (n, width) distributions, with zeros for an ignored row."""
        if labels.is_floating_point() or labels.numel() != len(labels):
            return labels
        labels = labels.flatten()
        hot = labels[:, None] == torch.arange(width, device=labels.device)
        kept = labels != self.ignore_index
        if (kept & ~hot.any(1)).any():
            raise ValueError(
                f"Source labels run from {int(labels.min())} to {int(labels.max())}, but there "
                f"are {width} logits. Number the classes from 0, and check head= and labels=."
            )
        return (hot & kept[:, None]).float()

    def encode(self, labels: Tensor, predictions: Tensor) -> Tensor:
        width = predictions.shape[1]
        encoded = super().encode(self.distribution(labels, width), predictions)
        return encoded * (1 - self.smoothing) + self.smoothing / width

    def probabilities(self, predictions: Tensor) -> Tensor:
        return predictions.softmax(1)

    def distributions(self, encoded: Tensor) -> Tensor:
        return encoded

    def _factors(self, encoded: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        return encoded, -predictions.log_softmax(-1)


@dataclass(frozen=True)
class BinaryCrossEntropy(_Factored):
    """One or several yes-or-no labels per row, averaged. Predictions are logits."""

    def probabilities(self, predictions: Tensor) -> Tensor | None:
        return self.distributions(predictions.sigmoid())

    def distributions(self, encoded: Tensor) -> Tensor | None:
        return torch.cat([1 - encoded, encoded], 1) if encoded.shape[1] == 1 else None

    def _factors(self, encoded: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        surprise = -F.logsigmoid(torch.cat([predictions, -predictions], -1))
        return torch.cat([encoded, 1 - encoded], -1), surprise / encoded.shape[-1]


class _Regression(LabelLoss):
    """A loss on continuous labels."""

    # Matching stretches the predictions to the spread of the source's labels, where an unsure
    # model does better to stay near their mean.
    strength = 0.1

    def unit(self, encoded: Tensor) -> float:
        """The loss of predicting the mean."""
        return float(self.pairwise(encoded, encoded.mean(0, keepdim=True)).mean()) or 1.0


@dataclass(frozen=True)
class SquaredError(_Regression):
    """Regression, by the mean squared error."""

    def pairwise(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        return (encoded.unsqueeze(-2) - predictions.unsqueeze(-3)).square().mean(-1)


@dataclass(frozen=True)
class AbsoluteError(_Regression):
    """Regression, by ``slope`` times the mean absolute error, rounded off below ``beta``."""

    beta: float = 0.0
    slope: float = 1.0

    def pairwise(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        gaps = encoded.unsqueeze(-2) - predictions.unsqueeze(-3)
        errors = F.smooth_l1_loss(gaps, torch.zeros_like(gaps), reduction="none", beta=self.beta)
        return self.slope * errors.mean(-1)


def infer_label_loss(labels: Tensor, predictions: Tensor) -> LabelLoss:
    """The task that the labels leave no doubt about."""
    width = predictions.shape[1]
    if not labels.is_floating_point():
        if width > 1 and labels.numel() == len(labels):
            return CrossEntropy()
        if ((labels == 0) | (labels == 1)).all():
            return BinaryCrossEntropy()
    elif width > 1 and labels.shape[1:] == (width,) and ((labels.sum(1) - 1).abs() < 0.02).all():
        return CrossEntropy()
    raise ValueError(
        f"Labels of shape {(*labels.shape,)} and type {labels.dtype} could belong to several "
        "tasks. Name yours with AlignmentLoss(label_loss=...): CrossEntropy(), "
        "BinaryCrossEntropy(), SquaredError() or AbsoluteError(), from diffot_lightning."
    )
