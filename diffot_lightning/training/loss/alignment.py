"""The alignment loss: its arguments, its inputs and its coupling across ranks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn

from diffot_lightning._tensors import at_least_float32, check_count, check_positive, full_precision
from diffot_lightning.geometry import Cost, DiffusionCost
from diffot_lightning.solvers import Plan, Solver, Unbalanced
from diffot_lightning.training.loss.domains import Domains
from diffot_lightning.training.loss.gather import gather
from diffot_lightning.training.loss.label_losses import LabelLoss, infer_label_loss
from diffot_lightning.training.loss.presets import TRAINING_TOL, find_preset
from diffot_lightning.training.loss.published import Objective
from diffot_lightning.training.loss.relative import Relative


@dataclass(frozen=True)
class Alignment:
    """One step's alignment.

    Attributes
    ----------
    loss
        The sum of the two terms, to backpropagate.
    feature_term, label_term
        The weighted terms, detached.
    domains
        The batch that the plan couples, detached.
    ranks
        How many ranks the plan spans.
    finite
        Whether every rank's features and predictions were finite.
    recent
        The rows to offer the next step, or None if it needs none.
    metrics
        ``mass``, ``converged``, ``iterations`` and ``residual``, as numbers or 0-d tensors.
        Reading them does not build the plan.
    """

    loss: Tensor
    feature_term: Tensor
    label_term: Tensor
    domains: Domains
    ranks: int
    finite: Tensor | bool
    recent: Domains | None
    metrics: Mapping[str, Tensor | float]
    _build_plan: Callable[[], Plan | None] = field(repr=False)

    @cached_property
    def plan(self) -> Plan | None:
        """The plan between this step's rows, which is built when it is first read.

        None if the step was skipped, because no source row had a label or some rank's features
        were not finite. The loss is then 0.
        """
        return self._build_plan()

    def detach(self) -> Self:
        """The same alignment, holding on to no part of the autograd graph."""
        return replace(self, loss=self.loss.detach())


_METRICS = ("mass", "converged", "iterations", "residual")


class AlignmentLoss(nn.Module):
    """Pull each target row towards the source rows that a transport plan pairs it with.

    The loss is the squared distance between the paired features, plus the task's loss between
    their source labels and target predictions. The plan is a constant in the gradient. Add the
    result to your own loss on the source. With no arguments it needs no tuning; the published
    losses are in :meth:`from_preset`.

    Parameters
    ----------
    cost
        What chooses the plan: a :class:`DiffusionCost` or a :class:`EuclideanCost`.
    solver
        Any of :mod:`diffot_lightning.solvers`.
    label_loss
        The task's loss. By default it follows the labels, or under the callback your own loss.
    feature_weight, label_weight
        The weights of the two terms, η1 and η2.
    relative
        If true, the plan is chosen on centred features with a fixed blend of the cost and the
        label loss, and avoids classes that the target seems to lack. Its mass is how far the
        predictions bear it out, and distances are relative to those between random rows. If false,
        this is Equation 12 as published: the plan is solved on
        ``feature_weight * cost + label_weight * label_loss``, and nothing is rescaled.
    group
        Which ranks share a plan. ``"auto"`` is all of them up to 4,096 rows a side, and beyond
        that the largest equal groups within it. Otherwise ``"all"``, a number of ranks, a process
        group, or None for a plan per rank. Gradients are scaled for averaging over ranks.
    """

    def __init__(
        self,
        cost: Cost | None = None,
        solver: Solver | None = None,
        label_loss: LabelLoss | None = None,
        feature_weight: float = 8.0,
        label_weight: float = 0.5,
        *,
        relative: bool = True,
        group: Any = "auto",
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
        self.cost = cost or DiffusionCost(
            (1, 0.2, 1), within="cosine", median_rows=32, symmetric=True
        )
        self.solver = solver or Unbalanced(0.15, 0.25, tol=TRAINING_TOL)
        self.label_loss = label_loss
        self.feature_weight = feature_weight
        self.label_weight = label_weight
        self.relative = relative
        self.group = group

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
        recent: Domains | None = None,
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
            The source's predictions. With them, a relative loss waits until the source is learnt.
        task
            The label loss to use if the constructor was given none.
        recent
            The last step's ``recent``. A relative loss tops batches of under 128 rows up with it,
            so that the plan sees every class. The callback passes these three for you.
        """
        with full_precision(source_features.device):
            local = self._domains(
                source_features, source_labels, target_features, target_logits, task
            )
            shortfalls = _shortfalls(local, source_labels, source_logits if self.relative else None)
            domains, shortfall, ranks, finite = self._gather(local, shortfalls)
            fixed, zero = domains.detach(), domains.source.new_zeros(())
            if not finite or not len(domains.source) or not len(domains.target):
                nothing = zero.clone().requires_grad_()
                idle = dict.fromkeys(_METRICS, 0)
                return Alignment(
                    nothing, zero, zero, fixed, ranks, finite, recent, idle, lambda: None
                )

            objective = self._objective()
            small = min(len(domains.source), len(domains.target)) < objective.min_rows
            domains = domains.topped_up(recent if small else None, objective.min_rows)
            recent = domains.detach()
            plan = objective.plan(recent, shortfall)
            features, labels = objective.terms(plan.matrix, domains)
            loss = features + labels
            # Each rank differentiates its own rows only, and DDP then averages where it should sum.
            loss = loss.detach() + ranks * (loss - loss.detach()) if ranks > 1 else loss
            terms, own = (features.detach(), labels.detach()), partial(_own_part, plan, fixed)
            metrics = {name: getattr(plan, name) for name in _METRICS}
            recent = recent if small else None
            return Alignment(loss, *terms, fixed, ranks, True, recent, metrics, own)

    def _objective(self) -> Objective:
        kind = Relative if self.relative else Objective
        return kind(self.cost, self.solver, self.feature_weight, self.label_weight)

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
        for what, values, rows in (("labels", labels, source), ("logits", logits, target)):
            if values is not None and len(values) != len(rows):
                raise ValueError(
                    f"There are {len(values)} {what} for {len(rows)} rows of features."
                )
        if labels is None or logits is None:
            discrete = labels is not None and labels.ndim == 1 and not labels.is_floating_point()
            classes = labels if discrete else None
            return Domains(source, target, source[:, :0], target[:, :0], classes, None)

        predictions = _matrix(logits).to(source)
        task = self.label_loss or task or infer_label_loss(labels, predictions)
        kept = task.labelled(labels)
        encoded = task.encode(labels.detach(), predictions)[kept]
        distributions = task.distributions(encoded)
        classes = None if distributions is None else distributions.argmax(1)
        return Domains(source[kept], target, encoded, predictions, classes, task)

    def _gather(self, local: Domains, shortfalls: Tensor) -> tuple[Domains, float, int, bool]:
        column = local.source[:, :0] if local.classes is None else local.classes[:, None]
        gathered = gather([*local.matrices, column.to(local.source), shortfalls], self.group)
        source, target, labels, predictions, column, shortfalls = gathered.tensors
        classes = None if local.classes is None else column[:, 0].long()
        domains = Domains(source, target, labels, predictions, classes, local.task)
        shortfall = float(shortfalls.mean()) if shortfalls.numel() else 0.0
        return domains, shortfall, gathered.ranks, gathered.finite


def _shortfalls(local: Domains, labels: Tensor | None, logits: Tensor | None) -> Tensor:
    """A column of how far each labelled source row is from being learnt, or none if unknown."""
    if local.task is None or labels is None or logits is None:
        return local.source.new_zeros(len(local.source), 0)
    predictions = _matrix(logits.detach()).to(local.source)[local.task.labelled(labels)]
    return local.task.shortfall(local.labels, predictions)[:, None]


def _own_part(plan: Plan, domains: Domains) -> Plan:
    """The part of a plan between this step's rows, with the whole plan's mass."""
    part = plan.matrix[: len(domains.source), : len(domains.target)]
    if part.shape == plan.matrix.shape:
        return plan
    return replace(plan, matrix=part * (plan.mass / part.sum().clamp_min(1e-30)))


def _matrix(values: Tensor) -> Tensor:
    return at_least_float32(values.reshape(len(values), math.prod(values.shape[1:])))
