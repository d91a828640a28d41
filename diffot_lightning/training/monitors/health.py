"""Warnings that need no target labels: collapsed features, collapsed predictions, no mass."""

import warnings

import torch
from torch import Tensor

from diffot_lightning.training.loss import Alignment
from diffot_lightning.training.loss.domains import classes_in_use

_EVERY = 10  # steps between looks
_SETTLING = 50  # an untrained head predicts few classes, and that is no collapse
_ROWS = 256  # predictions to judge by, however small the batches


class AlignmentWarning(UserWarning):
    """The alignment looks as if it is doing harm, or nothing."""


class Health:
    """Watches a run's alignments, and warns once of each kind of trouble."""

    def __init__(self) -> None:
        self._steps = 0
        self._peak_spread = 0.0
        self._peak_units = 0
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._said: set[str] = set()

    def observe(self, alignment: Alignment) -> None:
        """Take in one step."""
        if not alignment.finite:
            self._say(
                "finite",
                "Some rank's features or predictions were not finite, so every rank skipped this "
                "step's alignment. diffot/nonfinite_steps counts such steps. A few are normal "
                "under fp16; if they persist, check the target for NaN.",
            )
        if alignment.plan is None:
            return
        self._steps += 1
        if self._steps % _EVERY != 1:
            return
        self._check_features(alignment.domains.target)
        if alignment.plan.mass < 1e-4:
            self._say(
                "mass",
                f"The plan's mass is {alignment.plan.mass:.1e}, so the alignment does almost "
                "nothing. The cost is too large for the solver's tau: lower feature_weight, or "
                "use the default loss.",
            )
        classes, probabilities = alignment.domains.classes, alignment.domains.probabilities
        if self._steps > _SETTLING and classes is not None and probabilities is not None:
            self._check_predictions(classes, probabilities.argmax(1))

    def _check_features(self, features: Tensor) -> None:
        if len(features) < 8:
            return
        variances = features.var(0)
        spread, units = float(variances.sum()), int((variances > 1e-6 * variances.max()).sum())
        self._peak_spread = max(self._peak_spread, spread)
        self._peak_units = max(self._peak_units, units)
        if spread <= 1e-3 * self._peak_spread or 5 * units < self._peak_units:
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
        source, target = (
            float(classes_in_use(torch.cat(s))) for s in zip(*self._seen, strict=True)
        )
        self._seen.clear()
        if source > 1.5 and target < max(1.1, source / 5):
            self._say(
                "predictions",
                f"The target's predictions have collapsed to about {target:.1f} class(es), against "
                f"{source:.1f} in the source. Unless it really has so few, lower weight= or raise "
                "warmup=.",
            )

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, AlignmentWarning, stacklevel=3)
