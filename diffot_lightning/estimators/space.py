"""The vector space in which a transport works, and the way from samples to it and back."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from diffot_lightning._tensors import check_choice
from diffot_lightning.estimators.inputs import (
    check_columns,
    check_samples,
    check_shape,
    column_names,
)
from diffot_lightning.estimators.spd import LogChart, check_covariances

METRICS = ("auto", "sqeuclidean", "logeuclid")


@dataclass(frozen=True)
class Space:
    """What every sample must look like, and for matrices the chart that flattens them."""

    shape: tuple[int, ...]
    columns: list[Any] | None
    chart: LogChart | None = None

    @classmethod
    def fit(cls, domains: dict[str, Any], metric: str) -> tuple[Self, list[np.ndarray]]:
        """Check the named ``domains`` against the first, and return each as vectors."""
        check_choice("metric", metric, METRICS)
        name, first = next(iter(domains.items()))
        shape = check_samples(first, name).shape[1:]
        fitting = "logeuclid" if len(shape) == 2 else "sqeuclidean"
        if metric not in ("auto", fitting):
            raise ValueError(
                f"metric is {metric!r}, but each sample of {name} has shape {shape}. Use "
                "'logeuclid' for SPD matrices and 'sqeuclidean' for vectors."
            )
        space = cls(shape, next(filter(None, map(column_names, domains.values())), None))
        samples = [space._check(X, name) for name, X in domains.items()]
        if fitting == "sqeuclidean":
            dtype = np.result_type(*samples)
            return space, [X.astype(dtype) for X in samples]  # a copy, which the caller may keep
        chart = LogChart.fit(np.concatenate(samples))
        return cls(shape, None, chart), [chart.to_vectors(X) for X in samples]

    def _check(self, X: Any, name: str) -> np.ndarray:
        samples = check_samples(X, name)
        check_shape(samples, name, self.shape)
        check_columns(X, name, self.columns)
        return check_covariances(samples, name) if samples.ndim == 3 else samples

    def to_vectors(self, X: Any, name: str) -> np.ndarray:
        """Check further samples and return them as vectors."""
        samples = self._check(X, name)
        return self.chart.to_vectors(samples) if self.chart else samples

    def to_samples(self, vectors: np.ndarray) -> np.ndarray:
        """Return a new array of the kind that was fitted."""
        return self.chart.to_matrices(vectors) if self.chart else vectors.copy()
