"""Warnings that need no target labels: collapsed features, collapsed predictions, no mass."""

import warnings

import torch
from torch import Tensor

from diffot_lightning.training.loss import Alignment

_SETTLING = 50  # steps in which an untrained head predicts few classes, and that is no collapse
_ROWS = 256  # predictions to judge by, however small the batches
_FEWEST_ROWS = 8  # for a variance to mean anything
_NO_MASS = 1e-4  # below which a published loss is lost beside the user's
_DEAD_UNIT = 1e-6  # of the liveliest unit's variance
# Far below what learning does: it shrinks the variance, and some units and classes fall idle.
_SPREAD_LEFT, _SHARE_LEFT = 1e-3, 0.2
_ONE_CLASS, _SEVERAL_CLASSES = 1.1, 1.5  # in perplexity


class AlignmentWarning(UserWarning):
    """The alignment looks as if it is doing harm, or nothing."""


class Health:
    """Watches one target's alignments, and warns once of each kind of trouble."""

    def __init__(self, target: str = "", relative: bool = False) -> None:
        self.target, self.relative = target, relative
        self._peak_spread = 0.0
        self._peak_units = 0
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._said: set[str] = set()

    def observe(self, alignment: Alignment, step: int, nonfinite_steps: int = 0) -> None:
        """Take in one step."""
        if nonfinite_steps:
            self._say(
                "finite",
                "Some rank's features or predictions were not finite, so every rank skipped that "
                "step's alignment. diffot/nonfinite_steps counts such steps. A few are normal "
                "under fp16; if they persist, check the target for NaN.",
            )
        domains = alignment.domains
        if not (alignment.finite and len(domains.source) and len(domains.target)):
            return
        self._check_features(domains.target)
        if not self.relative and (mass := float(alignment.metrics["mass"])) < _NO_MASS:
            self._say(
                "mass",
                f"The plan's mass is {mass:.1e}, so the alignment does almost nothing. The cost is "
                "too large for the solver's tau: lower feature_weight, or use the default loss.",
            )
        classes, probabilities = domains.classes, domains.probabilities
        if step > _SETTLING and classes is not None and probabilities is not None:
            self._check_predictions(classes, probabilities.argmax(1))

    def _check_features(self, features: Tensor) -> None:
        if len(features) < _FEWEST_ROWS:
            return
        variances = features.var(0)
        spread, units = (
            float(variances.sum()),
            int((variances > _DEAD_UNIT * variances.max()).sum()),
        )
        self._peak_spread = max(self._peak_spread, spread)
        self._peak_units = max(self._peak_units, units)
        if spread <= _SPREAD_LEFT * self._peak_spread or units < _SHARE_LEFT * self._peak_units:
            self._say(
                "features",
                f"The target's features have collapsed: {units} of {len(variances)} units vary, "
                f"with a variance of {spread:.2g} against {self._peak_spread:.2g} at its peak. "
                "Lower weight= or feature_weight.",
            )

    def _check_predictions(self, classes: Tensor, predicted: Tensor) -> None:
        self._seen.append((classes, predicted))
        if sum(len(predicted) for _, predicted in self._seen) < _ROWS:
            return
        source, target = (_in_use(torch.cat(s)) for s in zip(*self._seen, strict=True))
        self._seen.clear()
        if source > _SEVERAL_CLASSES and target < max(_ONE_CLASS, _SHARE_LEFT * source):
            self._say(
                "predictions",
                f"The target's predictions have collapsed to about {target:.1f} class(es), against "
                f"{source:.1f} in the source. Unless it really has so few, lower weight= or raise "
                "warmup=.",
            )

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            which = f"For the target {self.target!r}: " if self.target else ""
            warnings.warn(which + message, AlignmentWarning, stacklevel=3)


def _in_use(classes: Tensor) -> float:
    """The perplexity of class indices: how many equally common classes would be as varied."""
    shares = classes.unique(return_counts=True)[1] / len(classes)
    return float(torch.special.entr(shares).sum().exp())
