"""The alignment loss of Equation 12."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from diffot_lightning._kernels import inner_products
from diffot_lightning._tensors import at_least_float32, check_count, check_positive, full_precision
from diffot_lightning.geometry import Cost
from diffot_lightning.solvers import Plan, Solver
from diffot_lightning.training.gather import gather
from diffot_lightning.training.label_losses import LabelLoss, infer_label_loss
from diffot_lightning.training.presets import PRESETS, find_preset


@dataclass(frozen=True)
class Domains:
    """A batch of both domains, as matrices of at least float32.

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
    task: LabelLoss | None

    def detach(self) -> Self:
        """The same batch, outside autograd."""
        live = ("source", "target", "labels", "predictions")
        return replace(self, **{name: getattr(self, name).detach() for name in live})

    @property
    def probabilities(self) -> Tensor | None:
        """The (m, classes) predicted distributions, where rows have one class."""
        return self.task.probabilities(self.predictions) if self.task else None


@dataclass(frozen=True)
class Alignment:
    """One step's alignment.

    Attributes
    ----------
    loss
        The sum of the two terms, to backpropagate.
    feature_term, label_term
        The weighted terms, detached.
    plan
        Over the group's batch, in rank order. None if the step was skipped, because no source row
        had a label or some rank's features were not finite. The loss is then 0.
    domains
        The batch that the plan couples, detached.
    ranks
        How many ranks the plan spans.
    finite
        Whether every rank's features and predictions were finite.
    """

    loss: Tensor
    feature_term: Tensor
    label_term: Tensor
    plan: Plan | None
    domains: Domains
    ranks: int
    finite: bool


class AlignmentLoss(nn.Module):
    """Pull each target row towards the source rows that a transport plan pairs it with.

    The plan is solved on ``feature_weight * cost + label_weight * label_loss``, and is a constant
    in the gradient. The loss is the same sum under the plan, with the squared distance between
    features in place of the cost. Add it to your own loss on the source.

    Parameters
    ----------
    cost
        What chooses the plan: a :class:`DiffusionCost` or a :class:`EuclideanCost`.
    solver
        Any of :mod:`diffot_lightning.solvers`.
    label_loss
        The task's loss. By default it follows the labels, or under the callback your own loss.
    feature_weight, label_weight
        η1 and η2.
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
        feature_weight: float = 0.01,
        label_weight: float = 2.0,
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
        default = PRESETS["diffusion-uot/office-home"].settings()
        self.cost = cost or default["cost"]
        self.solver = solver or default["solver"]
        self.label_loss = label_loss
        self.feature_weight = feature_weight
        self.label_weight = label_weight
        self.group = group

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        """A published loss, such as ``"diffusion-uot/digits"``, with any argument replaced."""
        return cls(**find_preset(name).settings() | overrides)

    def extra_repr(self) -> str:
        return (
            f"cost={self.cost}, solver={self.solver}, feature_weight={self.feature_weight}, "
            f"label_weight={self.label_weight}"
        )

    def forward(
        self,
        source_features: Tensor,
        source_labels: Tensor | None,
        target_features: Tensor,
        target_logits: Tensor | None = None,
    ) -> Tensor:
        """The loss alone; see :meth:`align`."""
        return self.align(source_features, source_labels, target_features, target_logits).loss

    def align(
        self,
        source_features: Tensor,
        source_labels: Tensor | None,
        target_features: Tensor,
        target_logits: Tensor | None = None,
        *,
        task: LabelLoss | None = None,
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
        task
            The label loss to use if the constructor was given none.
        """
        with full_precision(source_features.device):
            local = self._domains(
                source_features, source_labels, target_features, target_logits, task
            )
            domains, ranks, finite = self._gather(local)
            fixed, zero = domains.detach(), domains.source.new_zeros(())
            if not finite or not len(domains.source) or not len(domains.target):
                nothing = zero.clone().requires_grad_()
                return Alignment(nothing, zero, zero, None, fixed, ranks, finite)

            plan = self.solver(self._prices(fixed))
            features = labels = zero
            if self.feature_weight:
                features = self.feature_weight * transported_distance(plan.matrix, domains)
            if self.label_weight and domains.task:
                labels = domains.task.transported(plan.matrix, fixed.labels, domains.predictions)
                labels = self.label_weight * labels
            loss = features + labels
            # Each rank differentiates its own rows only, and DDP then averages where it should sum.
            loss = loss.detach() + ranks * (loss - loss.detach()) if ranks > 1 else loss
            return Alignment(loss, features.detach(), labels.detach(), plan, fixed, ranks, True)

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

    def _gather(self, local: Domains) -> tuple[Domains, int, bool]:
        column = local.source[:, :0] if local.classes is None else local.classes[:, None]
        tensors = [local.source, local.target, local.labels, local.predictions]
        gathered = gather([*tensors, column.to(local.source)], self.group)
        source, target, labels, predictions, column = gathered.tensors
        classes = None if local.classes is None else column[:, 0].long()
        domains = Domains(source, target, labels, predictions, classes, local.task)
        return domains, gathered.ranks, gathered.finite

    def _prices(self, domains: Domains) -> Tensor:
        if self.feature_weight:
            prices = self.cost(domains.source, domains.classes, domains.target)
            prices = prices.mul_(self.feature_weight)
        else:
            prices = domains.source.new_zeros(len(domains.source), len(domains.target))
        if self.label_weight and domains.task:
            domains.task.add_pairwise(
                prices, self.label_weight, domains.labels, domains.predictions
            )
        return prices


def transported_distance(plan: Tensor, domains: Domains) -> Tensor:
    """Σ plan_ij |source_i − target_j|², expanded so that autograd holds no (n, m) matrix."""
    centre = domains.source.detach().mean(0)  # or an offset would cancel badly in the expansion
    source, target = domains.source - centre, domains.target - centre
    with torch.no_grad():
        # Half the gradient: how far each row lies from its partners, times its mass.
        pull_s = source * plan.sum(1)[:, None] - inner_products(plan, target.T)
        pull_t = target * plan.sum(0)[:, None] - inner_products(source.T, plan.T).T
    value = source.flatten() @ pull_s.flatten() + target.flatten() @ pull_t.flatten()
    return 2 * value - value.detach()


def _matrix(values: Tensor) -> Tensor:
    return at_least_float32(values.reshape(len(values), math.prod(values.shape[1:])))
