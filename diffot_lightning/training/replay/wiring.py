"""Where a training step keeps its features, predictions and labels, and how to read them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from diffot_lightning.training.loss.label_losses import LabelLoss
from diffot_lightning.training.replay.hints import path_of
from diffot_lightning.training.replay.positions import Rows
from diffot_lightning.training.replay.site import Site
from diffot_lightning.training.replay.trace import Trace


@dataclass(frozen=True)
class Wiring:
    """How to read a run of the step. There is a site for each source that it predicts for."""

    sites: tuple[Site, ...]
    #: The scale of a loss whose arguments do not give it, as measured on the first step.
    measured: float | None = None
    #: Whether the labels are only there to give the scale.
    unlabelled: bool = False

    @property
    def task(self) -> LabelLoss | None:
        return self.sites[0].task

    @property
    def by_position(self) -> bool:
        """Whether the rows are positions, such as pixels or tokens."""
        return self.sites[0].sampler is not None

    @cached_property
    def watched(self) -> list[Any]:
        return [item for site in self.sites for item in site.watched]

    @cached_property
    def differentiates(self) -> bool:
        """Whether reading a run looks into its operations, which compiling would hide."""
        return any(
            any((site.as_read_at, site.selects, site.masks, site.operand, site.from_gradient))
            or (site.loss and len(site.loss.numbers) > 1)
            for site in self.sites
        )

    def complete(self, trace: Trace) -> bool:
        """Whether a run has come as far as every site."""
        return all(site.complete(trace) for site in self.sites)

    def read(self, trace: Trace, batch: Any, total: Tensor | None, seed: int) -> Rows | None:
        """The rows of the sites that ran, if any, with labels if given the step's loss."""
        total = None if self.unlabelled else total
        parts = [
            site.read(trace, batch, total, seed)
            for site in self.sites
            if site.complete(trace)
            and (total is None or site.scored(trace) or (site.field and not site.selects))
        ]
        return Rows.joined(parts) if parts else None

    def read_returned(self, trace: Trace, batch: Any, returned: Any, seed: int) -> Rows:
        """The rows of a run of ``target_forward``, which may return the predictions."""
        if (rows := self.read(trace, batch, None, seed)) is not None:
            return rows
        site = replace(self.sites[0], head=None, predictions=None, as_read_at=None)
        if not (site.complete(trace) and isinstance(returned, Tensor)):
            raise RuntimeError(
                "The target's pass never produced the predictions that the loss is given. Pass "
                "target_forward= a function of (module, batch) that returns them."
            )
        features = site.read(trace, batch, None, seed).features
        return Rows(features, returned.reshape(len(features), -1))

    def scores(self, trace: Trace) -> bool:
        """Whether a run of the step went as the first did, at any site."""
        return any(site.scored(trace) for site in self.sites)

    def describe(self, root: nn.Module) -> str:
        """What was found, in the words of the callback's arguments."""
        site = self.sites[0]
        features = f"the output of {path_of(root, site.features.layer)!r}"
        parts = ["the input of the head" if site.features.member is None else features]
        if site.sampler is not None:
            parts[0] += " at a sample of its positions"
        if site.head is not None:
            head = site.features if site.features.member is None else site.head
            parts.append(f"the head is {path_of(root, head.layer)!r}")
        if site.task is None or self.unlabelled:
            parts.append("there is no label term")
        elif self.measured is None and site.loss is not None:
            parts.append(f"the label term follows {site.loss.function.__name__}")
        else:
            parts.append(f"the loss acts as {self.measured:.3g} times {type(site.task).__name__}")
        return "; ".join(parts)

    def scale(self, trace: Trace, total: Tensor) -> Any:
        """The size of the user's loss, in units of the task's mean loss."""
        if self.measured is not None:
            return self.measured
        if self.sites[0].loss is None:  # with no task to compare it with, its value must do
            return total.detach().abs().sum()
        by_loss = {site.loss: site for site in self.sites if site.complete(trace)}
        return sum(site.scale(trace, total) for site in by_loss.values())
