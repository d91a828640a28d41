"""From tensors to an alignment, in plain torch."""

from diffot_lightning.training.loss.alignment import AlignmentLoss
from diffot_lightning.training.loss.outcome import Alignment

__all__ = ["Alignment", "AlignmentLoss"]
