"""The documented path of the published settings."""

from diffot_lightning.training.loss.presets import PRESETS, Preset

__all__ = ["PRESETS", "Preset"]
