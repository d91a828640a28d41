"""Estimators in the manner of POT and scikit-learn, which move samples along a plan."""

from diffot_lightning.estimators.adapter import NotAdaptedWarning
from diffot_lightning.estimators.barycenter import BarycenterTransport
from diffot_lightning.estimators.classifier import TransportClassifier
from diffot_lightning.estimators.regressor import TransportRegressor
from diffot_lightning.estimators.transport import DiffusionTransport

__all__ = [
    "BarycenterTransport",
    "DiffusionTransport",
    "NotAdaptedWarning",
    "TransportClassifier",
    "TransportRegressor",
]
