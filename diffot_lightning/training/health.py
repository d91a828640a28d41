"""The documented path of :class:`AlignmentWarning`."""

from diffot_lightning.training.monitors.health import AlignmentWarning

__all__ = ["AlignmentWarning"]
