"""The callback's arguments, as the parts that do its work take them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from diffot_lightning.training.loss import AlignmentLoss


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
