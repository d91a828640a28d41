"""Which of two models is better on the target, from a few labels.

Two models' errors on a row differ by no more than their predictions do. So rows are drawn in
proportion to that distance, and rows on which the models agree need no label at all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffot_lightning._labels import missing
from diffot_lightning._tensors import check_choice, check_count
from diffot_lightning.training.monitors.predictions import (
    Model,
    Reading,
    count_target,
    probabilities,
    read,
)
from diffot_lightning.training.monitors.scores import target_scores

_Z = NormalDist().inv_cdf(0.975)
_SCORED_ROWS = 2048  # as many as the callback scores
_STRATA = 5  # by which model is surer; more would remove little more of the variance
_CANDIDATES = 4001  # values of the gain that are tested, which finds its bounds to 0.05%


class Gain(NamedTuple):
    """How much better the second model is, with the ends of a 95% interval."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    """Where two models differ on a target. It holds neither model, and can be pickled.

    Attributes
    ----------
    rows : list of int
        The indices into the target of the rows to label, in rising order.
    disagreement : float
        The share of the target's predictions that differ or, for regression, their mean absolute
        difference. The gain cannot be larger.
    task : str
        How the predictions were read: ``"classes"``, ``"binary"`` or ``"regression"``.
    scores : dict
        The label-free scores of ``"before"`` and ``"after"``, where they give class scores.
    """

    rows: list[int]
    disagreement: float
    task: str
    scores: dict[str, dict[str, float]]
    _size: int
    _guessed: bool
    _classes: int  # or 0 if unknown
    #: Each model's predictions for the rows, and the chance that each row had of being drawn.
    _predictions: tuple[np.ndarray, np.ndarray]
    _chances: np.ndarray

    def gain(self, labels: Any) -> Gain:
        """Estimate the gain over the whole target, from the true labels of :attr:`rows`.

        It is after's accuracy less before's, as a fraction, or the fall in mean absolute error.
        """
        labels = self._checked(labels)
        if not self.rows:
            return Gain(0.0, 0.0, 0.0)
        before, after = self._predictions
        gains = _distance(before, labels, self.task) - _distance(after, labels, self.task)
        distances, drawn = _distance(before, after, self.task), self._chances < 1
        total = np.full(3, gains[~drawn].sum())
        if drawn.any():
            whole = self.disagreement * self._size - distances[~drawn].sum()
            total += _total(gains[drawn], distances[drawn], self._chances[drawn], whole)
        return Gain(*(total / self._size).tolist())

    def _checked(self, labels: Any) -> np.ndarray:
        if isinstance(labels, list | tuple):
            labels = [item.tolist() if isinstance(item, Tensor) else item for item in labels]
        labels = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
        model = self._predictions[0]
        if labels.shape[:1] != model.shape[:1]:
            raise ValueError(
                f"labels has shape {labels.shape}. Give one for each of the {len(model)} rows, in "
                "their order."
            )
        if not len(labels):
            return labels
        if (blank := missing(labels)).any():
            raise ValueError(
                f"Row {self.rows[blank.nonzero()[0][0]]} has no label. Each needs one."
            )
        labels = np.array(labels.tolist())  # numbers that pandas held as objects
        if (labels.dtype.kind in "US") != (model.dtype.kind in "US"):
            raise ValueError(
                f"The models predict values such as {model.flat[0].item()!r}, and the labels are "
                f"such as {labels.flat[0].item()!r}. Give the labels in the models' terms."
            )
        if labels.size != model.size:
            raise ValueError(
                f"labels has shape {labels.shape}, but the predictions were read as {self.task} of "
                f"shape {model.shape}. Give class indices, or compare again with the right task=."
            )
        if labels.dtype.kind not in "US":
            self._check_numbers(labels.astype(float))
        return labels.reshape(model.shape)

    def _check_numbers(self, labels: np.ndarray) -> None:
        if self.task == "regression":
            if self._guessed and np.isin(labels, (0, 1)).all():
                raise ValueError(
                    "The labels are all 0 or 1, but the models' one output was read as regression. "
                    "Compare again with task='binary', or with task='regression' if that is right."
                )
        elif (labels % 1).any() or (
            self._classes and not np.isin(labels, range(self._classes)).all()
        ):
            wanted = f"from 0 to {self._classes - 1}" if self._classes else "whole numbers"
            raise ValueError(
                f"The labels run from {labels.min():g} to {labels.max():g}, but classes are "
                f"{wanted}. For measurements, compare again with task='regression'."
            )

    def __repr__(self) -> str:
        differ = (
            f"Read as regression, the models differ by {self.disagreement:.3g} on average"
            if self.task == "regression"
            else f"The models disagree on {self.disagreement:.1%} of their predictions"
        )
        todo = f"Label the {len(self.rows)} in .rows, and call .gain(labels)."
        lines = [
            f"{differ}, over {self._size:,} target rows. {todo if self.rows else 'The gain is 0.'}"
        ]
        if self.scores:
            lines.append(f"{'Label-free score':<18}{'before':>8}{'after':>8}")
            before, after = self.scores.values()
            lines += [f"{name:<18}{before[name]:>8.3f}{after[name]:>8.3f}" for name in before]
        return "\n".join(lines)


def compare(
    before: Model,
    after: Model,
    target: Any,
    *,
    rows: int = 50,
    task: Literal["auto", "classes", "binary", "regression"] = "auto",
    batch_size: int = 128,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    seed: int = 0,
) -> Comparison:
    """Find the few target rows whose labels settle which of two models is better.

    Parameters
    ----------
    before, after
        Modules or functions that map a batch of inputs to predictions. They run in evaluation
        mode, and are left as they were. A module is given its inputs on its own device.
    target
        A Dataset of ``x``, ``(x,)``, ``(x, y)`` or dicts. The models are given the batch of ``x``,
        or the whole dict. It must not hold rows that either model was trained on with labels.
    rows
        The most rows that you will label.
    task
        ``"classes"``: predictions are classes, or (n, classes) scores. ``"binary"``: each output
        is the logit or the probability of a yes. ``"regression"``: each is a measurement.
        ``"auto"`` reads one float a row as regression, and anything else as classes.
    batch_size, collate_fn
        As in a DataLoader.
    seed
        Decides which rows are drawn.
    """
    check_count("rows", rows)
    check_count("seed", seed, least=0)
    check_choice("task", task, ("auto", "classes", "binary", "regression"))
    return Pair(before, after, target, task, batch_size, collate_fn).comparison(rows, seed)


class Pair:
    """Two models' predictions for a whole target, from which rows can be drawn many times."""

    def __init__(
        self,
        before: Model,
        after: Model,
        target: Any,
        task: str = "auto",
        batch_size: int = 128,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        size, models = count_target(target), {"before": before, "after": after}
        scored = np.zeros(size, bool)
        scored[np.linspace(0, size - 1, min(size, _SCORED_ROWS)).astype(int)] = True
        first, second = outputs = [_Outputs(name, task) for name in models]
        for some, readings in read(models, target, np.arange(size), batch_size, collate_fn):
            for output, reading in zip(outputs, readings, strict=True):
                output.add(reading, scored[some])

        self.before, self.after = first.predictions(), second.predictions()
        kinds = _kind(first.task, self.before), _kind(second.task, self.after)
        if kinds[0] != kinds[1]:
            raise ValueError(f"before predicts {kinds[0]}, and after {kinds[1]}. Make them alike.")
        self.task, self.guessed = first.task, task == "auto"
        self.classes = max(first.classes, second.classes) if first.classes and second.classes else 0
        self.distances = _distance(self.before, self.after, self.task)
        self.lead = np.concatenate(second.sureness) - np.concatenate(first.sureness)
        scores = {output.name: output.scores() for output in outputs}
        self.scores = scores if all(scores.values()) else {}

    def comparison(self, rows: int, seed: int) -> Comparison:
        drawn, chances = _draw(self.distances, self.lead, rows, np.random.default_rng(seed))
        return Comparison(
            drawn.tolist(),
            float(self.distances.mean()),
            self.task,
            self.scores,
            _size=len(self.distances),
            _guessed=self.guessed,
            _classes=self.classes,
            _predictions=(self.before[drawn], self.after[drawn]),
            _chances=chances,
        )


def _kind(task: str, predictions: np.ndarray) -> str:
    return f"{task} of shape {predictions.shape}" + " as text" * (predictions.dtype.kind in "US")


class _Outputs:
    """What is kept of one model's outputs: a prediction a row, and a sample to score."""

    def __init__(self, name: str, task: str) -> None:
        self.name, self.task = name, task
        self.classes = 2 if task == "binary" else 0
        self.sureness: list[np.ndarray] = []
        self._predictions: list[np.ndarray] = []
        self._sample: list[tuple[Tensor, Tensor]] = []

    def add(self, reading: Reading, scored: np.ndarray) -> None:
        values = reading.predictions
        floats, single = values.dtype.kind == "f", values.size == len(values)
        if self.task == "auto":
            self.task = "regression" if floats and single else "classes"
        sureness = np.zeros(len(values))
        if (
            self.task == "classes"
            and floats
            and (values.ndim > 2 or (single and (values % 1).any()))
        ):
            raise ValueError(
                f"{self.name} gives floats of shape {values.shape}, which are not (rows, classes) "
                "scores. Return the predicted classes, or pass task='binary' or 'regression'."
            )
        if self.task == "classes" and floats and not single:
            shares, self.classes = probabilities(values), values.shape[1]
            features = values if reading.features is None else reading.features
            self._sample.append(
                (torch.as_tensor(features[scored]), shares[torch.as_tensor(scored)])
            )
            values, sureness = values.argmax(1), shares.amax(1).numpy()
        self._predictions.append(values.reshape(-1) if single else values)
        self.sureness.append(sureness)

    def predictions(self) -> np.ndarray:
        values = np.concatenate(self._predictions)
        if self.task != "binary":
            return values
        return values > (0.5 if values.min() >= 0 and values.max() <= 1 else 0)

    def scores(self) -> dict[str, float]:
        if not self._sample:
            return {}
        return target_scores(*map(torch.cat, zip(*self._sample, strict=True)))


def _distance(x: np.ndarray, y: np.ndarray, task: str) -> np.ndarray:
    """For each row, the mean absolute difference, or the share of its classes that differ."""
    apart = np.abs(x.astype(float) - y) if task == "regression" else x != y
    return apart.reshape(len(x), -1).mean(1)


def _draw(
    distances: np.ndarray, lead: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Distinct rows, with chances in proportion to ``distances`` up to 1, and those chances."""
    rows = rng.permutation(np.flatnonzero(distances))
    if len(rows) <= count:
        return np.sort(rows), np.ones(len(rows))
    chances, sure = np.zeros(len(distances)), np.zeros(len(distances), bool)
    while True:
        chances = np.where(sure, 1, distances * (count - sure.sum()) / distances[~sure].sum())
        if not (chances[~sure] >= 1).any():
            break
        sure |= chances >= 1
    # Even steps through shuffled strata give each stratum its due, and each row its chance.
    rows = rows[~sure[rows]]
    strata = np.array_split(rows[lead[rows].argsort(kind="stable")], _STRATA)
    rows = np.concatenate([rng.permutation(stratum) for stratum in strata])
    marks = rng.random() + np.arange(count - sure.sum())
    drawn = np.union1d(
        np.flatnonzero(sure), rows[chances[rows].cumsum()[:-1].searchsorted(marks, "right")]
    )
    return drawn, chances[drawn]


def _total(
    gains: np.ndarray, distances: np.ndarray, chances: np.ndarray, whole: float
) -> np.ndarray:
    """Estimate and bound the total gain of rows whose distances sum to ``whole``.

    Each row's gain over its distance lies between −1 and 1. The interval is Tango's (1998) for a
    paired difference, corrected for continuity and for the share of the rows that was drawn. It
    counts a fraction as part of a win and part of a tie, which can only overstate the variance.
    """
    shares, n = (gains / distances).clip(-1, 1), len(gains)
    wins, losses = shares.clip(0).sum(), -shares.clip(None, 0).sum()
    unlabelled = max(whole - distances.sum(), 0)
    means = (gains.sum() + unlabelled * np.linspace(-1, 1, _CANDIDATES)) / whole
    estimate = np.clip(shares.mean(), means[0], means[-1])

    # For each candidate mean, the likeliest chance of a loss is the root of a quadratic.
    linear = (2 * n - wins + losses) * means - wins - losses
    root = np.sqrt((linear**2 + 8 * n * losses * means * (1 - means)).clip(0))
    variances = ((root - linear) / (2 * n) + means * (1 - means)).clip(0)
    # Both the sample and the target move by whole rows, and a target row counts as its chance.
    allowed = _Z * np.sqrt(n * variances * (1 - chances.mean())) + 0.5 + chances.mean()
    kept = means[np.abs(wins - losses - n * means) <= allowed]
    return whole * np.array([estimate, kept.min(initial=estimate), kept.max(initial=estimate)])
