"""The alignment loss: its arguments and its inputs."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from diffot_lightning._tensors import at_least_float32, check_count, check_positive, full_precision
from diffot_lightning.geometry import Cost, DiffusionCost
from diffot_lightning.solvers import Solver, Unbalanced
from diffot_lightning.training.loss.by_class import ByClass
from diffot_lightning.training.loss.by_row import ByRow
from diffot_lightning.training.loss.coupling import Coupling
from diffot_lightning.training.loss.domains import Domains
from diffot_lightning.training.loss.gather import Pool
from diffot_lightning.training.loss.label_losses import LabelLoss, infer_label_loss
from diffot_lightning.training.loss.memory import Memory, Recent
from diffot_lightning.training.loss.outcome import Alignment
from diffot_lightning.training.loss.presets import TRAINING_TOL, find_preset
from diffot_lightning.training.loss.published import Objective
from diffot_lightning.training.loss.recipe import Recipe
from diffot_lightning.training.loss.relative import FEATURE_WEIGHT, LABEL_WEIGHT, Inputs, Relative

Shares = Sequence[float] | Literal["source"] | None

_ITS_OWN: Any = object()


class AlignmentLoss(nn.Module):
    """Pull each target row towards the part of the source that a transport plan pairs it with.

    The loss is the squared distance between the paired features, plus the task's loss between
    their source labels and target predictions. The plan is a constant in the gradient. Add the
    result to your own loss on the source. With no arguments it needs no tuning; the published
    losses are in :meth:`from_preset`.

    Parameters
    ----------
    cost
        What chooses the plan: a :class:`DiffusionCost` or a :class:`EuclideanCost`. A relative
        loss needs none, and adds one that it is given to its own walk.
    solver
        Any of :mod:`diffot_lightning.solvers`. A relative loss needs none. It uses one that it is
        given in place of its own iterations and its own judgement of the class shares.
    label_loss
        The task's loss. By default it follows the labels, or under the callback your own loss.
    feature_weight, label_weight
        The weights of the two terms, η1 and η2.
    relative
        If true, the plan is between the source's classes and a memory of recent target rows.
        Distances are relative to those between random pairs, and the loss waits until the source
        is learnt. If false, this is Equation 12 as published: the plan between the two batches is
        solved on ``feature_weight * cost + label_weight * label_loss``, and nothing is rescaled.
    group
        Which ranks share a plan: ``"all"``, a number of ranks, a process group, or None for a plan
        per rank. ``"auto"`` is all of them, but splits a published loss into the largest equal
        groups of at most 4,096 rows a side. Gradients are scaled for averaging over ranks.
    class_shares
        The target's class proportions, if you know them even roughly: a number for each class, in
        any unit, with 0 for one that is absent. A dict or a Series is read by its indices.
        ``"source"`` says that they are the source's.
    """

    #: The constants of a relative loss.
    recipe = Recipe()

    def __init__(
        self,
        cost: Cost | None = None,
        solver: Solver | None = None,
        label_loss: LabelLoss | None = None,
        feature_weight: float = FEATURE_WEIGHT,
        label_weight: float = LABEL_WEIGHT,
        *,
        relative: bool = True,
        group: Any = "auto",
        class_shares: Shares = None,
    ) -> None:
        super().__init__()
        check_positive("feature_weight", feature_weight, or_zero=True)
        check_positive("label_weight", label_weight, or_zero=True)
        if not (group in (None, "auto", "all") or isinstance(group, dist.ProcessGroup)):
            check_count("group, unless 'auto', 'all', None or a process group,", group)
        if not isinstance(label_loss, LabelLoss | None):
            raise TypeError(
                f"label_loss is {label_loss!r}. Pass CrossEntropy(), BinaryCrossEntropy(), "
                "SquaredError() or AbsoluteError() from diffot_lightning, or subclass LabelLoss."
            )
        if not relative:
            cost = cost or DiffusionCost((1, 0.2, 1), 3, "cosine", median_rows=32, symmetric=True)
            solver = solver or Unbalanced(0.15, 0.25, tol=TRAINING_TOL)
        self.cost = cost
        self.solver = solver
        self.label_loss = label_loss
        self.feature_weight = feature_weight
        self.label_weight = label_weight
        self.relative = relative
        self.group = group
        self.class_shares = class_shares
        # These are replaced and never changed in place, so that shallow copies stay apart.
        self._kept: dict[tuple[int, int], Memory | None] = {}
        self._checked: dict[Any, LabelLoss] = {}

    @property
    def class_shares(self) -> Shares:
        """The target's class proportions, with sum 1, or ``"source"``, or None if unknown."""
        return self._class_shares

    @class_shares.setter
    def class_shares(self, shares: Shares) -> None:
        if shares is not None and not self.relative:
            raise ValueError(
                "A published loss takes no class_shares, because its plan is the paper's. Leave "
                "them out, or use the default loss."
            )
        self._class_shares = _checked_shares(shares)
        self._shares_there: Tensor | None = None

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        """A published loss, such as ``"diffusion-uot/digits"``, with any argument replaced."""
        return cls(**find_preset(name).settings() | overrides)

    def extra_repr(self) -> str:
        return (
            f"cost={self.cost}, solver={self.solver}, feature_weight={self.feature_weight}, "
            f"label_weight={self.label_weight}, relative={self.relative}"
        )

    def forward(
        self,
        source_features: Tensor,
        source_labels: Tensor | None,
        target_features: Tensor,
        target_logits: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """The loss alone; see :meth:`align`."""
        return self.align(
            source_features, source_labels, target_features, target_logits, **options
        ).loss

    def align(
        self,
        source_features: Tensor,
        source_labels: Tensor | None,
        target_features: Tensor,
        target_logits: Tensor | None = None,
        *,
        source_logits: Tensor | None = None,
        task: LabelLoss | None = None,
        recent: Recent | None = _ITS_OWN,
        known: tuple[Tensor, Tensor | None, Tensor | None] | None = None,
    ) -> Alignment:
        """Solve the plan and price it. In a process group, every rank must call this.

        Parameters
        ----------
        source_features, target_features : shapes (n, d) and (m, d)
            This rank's rows.
        source_labels : shape (n,) or (n, k), or None
            Class indices, distributions or regression targets.
        target_logits : shape (m, k), or None
            The target's predictions. Without them or the labels there is no label term.
        source_logits : shape (n, k), or None
            The source's predictions. They tell a relative loss when the source is learnt.
        task
            The label loss to use if the constructor was given none.
        recent
            A relative loss's memory: the last step's ``recent``, or None to start afresh. If you
            leave it out, the module keeps one itself, in training mode, outside its
            ``state_dict``. Give each target a loss of its own.
        known
            The features, labels and logits of a few labelled target rows. A relative loss spreads
            their labels to the target rows near them. Train on them with your own loss too.
        """
        with full_precision(source_features.device):
            local = self._domains(
                source_features, source_labels, target_features, target_logits, task
            )
            weights = self.feature_weight, self.label_weight
            if not self.relative:
                assert self.cost is not None
                assert self.solver is not None
                return Objective(self.cost, self.solver, *weights).align(local, self.group)

            predictions = labelled = None
            if local.task is not None and source_logits is not None:
                predictions = _matrix(source_logits.detach()).to(local.source)
                _check_rows("source logits", predictions, local.source)
            if local.task is not None and known is not None and known[1] is not None:
                labelled = self._domains(*known[:2], local.target, local.predictions, local.task)
            widths, own = (local.source.shape[1], local.labels.shape[1]), recent is _ITS_OWN
            objective = Relative(self.recipe, self._coupling, *weights, Pool.of(self.group))
            inputs = Inputs(local, predictions, labelled)
            alignment = objective.align(inputs, self._kept.get(widths) if own else recent)
            if own and self.training:
                self._kept = self._kept | {widths: alignment.recent}
            return alignment

    def _coupling(self, batch: Domains) -> Coupling:
        parts = batch, self.recipe, self.cost, self.solver
        if batch.task is not None and batch.classes is not None:
            predicted = batch.task.log_probabilities(batch.predictions)
            if predicted.shape[1] == 1:
                raise ValueError(
                    f"{batch.task} needs a logit for each of at least two classes, and there is "
                    "one. For a single yes-or-no logit, pass label_loss=BinaryCrossEntropy()."
                )
            return ByClass(*parts, predicted, self._shares_like(predicted))
        if self.class_shares is not None:
            raise ValueError(
                "class_shares needs a task with one class a row, and this one is "
                f"{batch.task or 'without labels'}. Leave it out."
            )
        return ByRow(*parts)

    def _shares_like(self, probabilities: Tensor) -> Tensor | str | None:
        shares, there = self.class_shares, self._shares_there
        if shares is None or isinstance(shares, str):
            return shares
        if len(shares) != probabilities.shape[1]:
            raise ValueError(
                f"class_shares has the wrong length: {len(shares)} numbers for "
                f"{probabilities.shape[1]} classes. Give one for each, with 0 for an absent class."
            )
        self._shares_there = (torch.tensor(shares) if there is None else there).to(probabilities)
        return self._shares_there

    def _domains(
        self,
        source: Tensor,
        labels: Tensor | None,
        target: Tensor,
        logits: Tensor | None,
        task: LabelLoss | None,
    ) -> Domains:
        source = _matrix(source)
        target = _matrix(target).to(source)
        if source.shape[1] != target.shape[1]:
            raise ValueError(
                f"Source features have width {source.shape[1]} and target features "
                f"{target.shape[1]}. Give both domains the same input shape, or align a pooled "
                "layer with features=."
            )
        _check_rows("labels", labels, source)
        _check_rows("logits", logits, target)
        if labels is None or logits is None:
            discrete = labels is not None and labels.ndim == 1 and not labels.is_floating_point()
            classes = labels if discrete else None
            nothing = source.new_zeros(len(source), 0), target.new_zeros(len(target), 0)
            return Domains(source, target, *nothing, classes, None)

        predictions = _matrix(logits).to(source)
        task = self._task(self.label_loss or task, labels, predictions)
        encoded, kept = task.encode(labels.detach(), predictions), task.labelled(labels)
        distributions = task.distributions(encoded)
        classes = None if distributions is None else distributions.argmax(1)
        labelled = kept if isinstance(kept, Tensor) else None
        return Domains(source, target, encoded, predictions, classes, task, labelled)

    def _task(self, task: LabelLoss | None, labels: Tensor, predictions: Tensor) -> LabelLoss:
        """The task, checked against the labels. On a device, only the first batch is read."""
        kind = repr(task), labels.dtype, labels.shape[1:], predictions.shape[1]
        if labels.is_cpu or kind not in self._checked:
            task = task or infer_label_loss(labels, predictions)
            task.check(labels, predictions.shape[1])
            self._checked = self._checked | {kind: task}
        return task or self._checked[kind]


def _checked_shares(shares: Any) -> Shares:
    if shares is None or (isinstance(shares, str) and shares == "source"):
        return None if shares is None else "source"
    if hasattr(shares, "items"):  # pandas' value_counts, for one, is not in the classes' order
        given = dict(shares.items())
        if given.keys() != set(range(len(given))):
            raise ValueError(
                f"class_shares has the keys {[*given][:20]}. Give every class's index, from 0, "
                "with a share of 0 for one that is absent."
            )
        shares = [given[index] for index in range(len(given))]
    values = np.asarray(shares.tolist() if isinstance(shares, Tensor) else shares)
    if values.dtype.kind not in "biuf" or values.ndim != 1:
        problem = "is no list of numbers"
    elif not np.isfinite(values).all():
        problem = "holds NaN or infinity"
    elif (values < 0).any():
        problem = "holds a negative number"
    elif not values.any():
        problem = "is all zeros"
    else:
        return tuple((values / values.sum(dtype=np.float64)).tolist())
    raise ValueError(
        f"class_shares {problem}: {shares!r}. Pass 'source', or a number for each class in their "
        "order, with 0 for one that is absent."
    )


def _check_rows(what: str, values: Tensor | None, rows: Tensor) -> None:
    if values is not None and len(values) != len(rows):
        raise ValueError(f"There are {len(values)} {what} for {len(rows)} rows of features.")


def _matrix(values: Tensor) -> Tensor:
    return at_least_float32(values.reshape(len(values), math.prod(values.shape[1:])))
