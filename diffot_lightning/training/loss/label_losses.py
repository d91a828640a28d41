"""The label term: how badly each target prediction fits each source label."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_BLOCK = 2**20  # entries that a loss with no inner product may hold at once


class LabelLoss(ABC):
    """A task's loss, between every source label and every target prediction."""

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

    def check(self, labels: Tensor, width: int) -> None:
        """Raise if the labels' values do not suit ``width`` predictions. This reads them."""
        return

    def log_probabilities(self, predictions: Tensor) -> Tensor:
        """The logs of :meth:`probabilities`, where there are any."""
        probabilities: Any = self.probabilities(predictions)
        return probabilities.clamp_min(torch.finfo(predictions.dtype).tiny).log()

    def expected(self, predictions: Tensor) -> Tensor:
        """The encoded labels that the predictions stand for."""
        return predictions

    def predicting(self, encoded: Tensor) -> Tensor:
        """The predictions that stand for these labels; the inverse of :meth:`expected`."""
        return encoded

    def paired(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        """The (n,) loss of each row's prediction against its own label."""
        return self.pairwise(encoded, predictions).diagonal()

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

    def paired(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        return torch.linalg.vecdot(*self._factors(encoded, predictions))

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
        rows = labels[:, None].flatten(1)
        return rows.sum(1) != 0 if labels.is_floating_point() else rows[:, 0] != self.ignore_index

    def distribution(self, labels: Tensor, width: int) -> Tensor:
        """Spell labels out as (n, width) distributions, with zeros for an ignored row."""
        if labels.is_floating_point() or labels.numel() != len(labels):
            return labels
        hot = labels.reshape(-1, 1) == torch.arange(width, device=labels.device)
        if 0 <= self.ignore_index < width:
            hot[:, self.ignore_index] = False
        return hot.float()

    def check(self, labels: Tensor, width: int) -> None:
        if labels.is_floating_point() or labels.numel() != len(labels):
            return
        if (((labels < 0) | (labels >= width)) & (labels != self.ignore_index)).any():
            raise ValueError(
                f"Source labels run from {int(labels.min())} to {int(labels.max())}, but there "
                f"are {width} logits. Number the classes from 0, and check head= and labels=."
            )

    def encode(self, labels: Tensor, predictions: Tensor) -> Tensor:
        width = predictions.shape[1]
        encoded = super().encode(self.distribution(labels, width), predictions)
        return (
            encoded * (1 - self.smoothing) + self.smoothing / width if self.smoothing else encoded
        )

    def probabilities(self, predictions: Tensor) -> Tensor:
        return predictions.softmax(1)

    def log_probabilities(self, predictions: Tensor) -> Tensor:
        return predictions.log_softmax(1)

    def distributions(self, encoded: Tensor) -> Tensor:
        if not 0 < self.smoothing < 1:
            return encoded
        return (encoded - self.smoothing / encoded.shape[1]).clamp_min(0) / (1 - self.smoothing)

    def _factors(self, encoded: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        return encoded, -predictions.log_softmax(-1)


@dataclass(frozen=True)
class BinaryCrossEntropy(_Factored):
    """One or several yes-or-no labels per row, averaged. Predictions are logits."""

    def probabilities(self, predictions: Tensor) -> Tensor | None:
        return self.distributions(predictions.sigmoid()) if predictions.shape[1] == 1 else None

    def log_probabilities(self, predictions: Tensor) -> Tensor:
        return F.logsigmoid(torch.cat([-predictions, predictions], 1))

    def expected(self, predictions: Tensor) -> Tensor:
        return predictions.sigmoid()

    def predicting(self, encoded: Tensor) -> Tensor:
        return encoded.logit(1e-6)

    def distributions(self, encoded: Tensor) -> Tensor | None:
        return torch.cat([1 - encoded, encoded], 1) if encoded.shape[1] == 1 else None

    def _factors(self, encoded: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        surprise = -F.logsigmoid(torch.cat([predictions, -predictions], -1))
        return torch.cat([encoded, 1 - encoded], -1), surprise / encoded.shape[-1]


@dataclass(frozen=True)
class SquaredError(_Factored):
    """Regression, by the mean squared error."""

    def paired(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        return (encoded - predictions).square().mean(1)

    def _factors(self, encoded: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        centre = encoded.detach().mean(0)  # or an offset would cancel badly
        x, y = encoded - centre, predictions - centre
        x_norm, y_norm = (rows.square().sum(1, keepdim=True) for rows in (x, y))
        left = torch.cat([-2 * x, x_norm, torch.ones_like(x_norm)], 1)
        return left, torch.cat([y, torch.ones_like(y_norm), y_norm], 1) / x.shape[1]


@dataclass(frozen=True)
class AbsoluteError(LabelLoss):
    """Regression, by ``slope`` times the mean absolute error, rounded off below ``beta``."""

    beta: float = 0.0
    slope: float = 1.0

    def paired(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        gaps = encoded - predictions
        errors = F.smooth_l1_loss(gaps, torch.zeros_like(gaps), reduction="none", beta=self.beta)
        return self.slope * errors.mean(-1)

    def pairwise(self, encoded: Tensor, predictions: Tensor) -> Tensor:
        blocks = encoded[:, None].split(max(1, _BLOCK // max(predictions.numel(), 1)))
        if len(blocks) == 1:
            return self.paired(blocks[0], predictions)
        # Each block's gaps are made again in the backward pass, and so never all held.
        again = partial(checkpoint, self.paired, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([again(block, predictions) for block in blocks])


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
