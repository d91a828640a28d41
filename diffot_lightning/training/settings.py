"""The callback's arguments, as the parts that do its work take them."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from diffot_lightning.training.loss import AlignmentLoss
from diffot_lightning.training.replay.wiring import Wiring


@dataclass(frozen=True)
class Settings:
    """What stays the same through a run. Each target has its own loss, by its name."""

    targets: dict[str, Any]
    losses: dict[str, AlignmentLoss]
    labelled_target: Any
    features: str | nn.Module | None
    head: str | nn.Module | None
    labels: Any
    forward: str
    target_forward: Callable[[Any, Any], Any] | None
    score_rows: int
    #: Whether the choice of a loss was left to the callback.
    default_loss: bool

    def losses_for(self, wiring: Wiring) -> dict[str, AlignmentLoss]:
        """The losses, less the default's feature term and round trip where positions have labels.

        Each of the two harms a segmenter, as the book's chapter on segmentation reports.
        """
        if not (self.default_loss and wiring.by_position) or wiring.task is None:
            return self.losses
        losses = {name: copy(loss) for name, loss in self.losses.items()}
        for loss in losses.values():
            loss.feature_weight, loss.recipe = 0, replace(loss.recipe, round_trip=0)
        return losses
