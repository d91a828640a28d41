"""From tensors to an alignment, in plain torch."""

from diffot_lightning.training.loss.alignment import Alignment, AlignmentLoss

__all__ = ["Alignment", "AlignmentLoss"]
