"""Covariance matrices as vectors: the log-Euclidean chart, and recentring (Equation 16).

Real covariances are often singular. A reference or ICA removes the same directions from every
trial of a recording, and a short window removes different ones from each.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

_ROUNDING = 1e-5  # more asymmetry or negativity than this, relative to a matrix's size, is real
_SINGULAR = 1e-4  # a whitened trial is singular if an eigenvalue is below this share of their mean
_RIDGE = 0.1  # and is then lifted by this share


def check_covariances(matrices: np.ndarray, name: str) -> np.ndarray:
    """Return a symmetric float64 copy of (n, c, c) positive semi-definite ``matrices``."""
    matrices = matrices.astype(np.float64)
    size = np.abs(matrices).max((1, 2))
    symmetric = (matrices + matrices.mT) / 2
    skew = np.abs(matrices - symmetric).max((1, 2))
    lowest = np.linalg.eigvalsh(symmetric)[:, 0]
    faults = {
        "is all zero. Drop flat trials": size == 0,
        "is not symmetric. Pass covariances, of shape (trials, channels, channels)": (
            skew > _ROUNDING * size
        ),
        "is indefinite: it has a negative eigenvalue, so is not positive definite. Pass the "
        "covariances themselves, not their logarithms or differences": lowest < -_ROUNDING * size,
    }
    for fault, found in faults.items():
        if found.any():
            raise ValueError(f"Matrix {found.argmax()} of {name} {fault}.")
    return symmetric


def _rounding_level(eigenvalues: np.ndarray) -> float:
    """The share of the largest eigenvalue below which another is really zero.

    Rounding scatters a zero to both sides, so the negative eigenvalues show how far it reaches.
    That holds whatever precision the matrices have passed through.
    """
    return max(1e-13, -10 * float((eigenvalues[:, 0] / eigenvalues[:, -1]).min()))


def _compose(eigenvalues: np.ndarray, eigenvectors: np.ndarray) -> np.ndarray:
    return (eigenvectors * eigenvalues[..., None, :]) @ eigenvectors.mT


def _triangle(channels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The upper triangle, with the weights that make its norm the matrix's Frobenius norm."""
    rows, columns = np.triu_indices(channels)
    return rows, columns, np.where(rows == columns, 1, math.sqrt(2))


def _flatten(matrices: np.ndarray) -> np.ndarray:
    rows, columns, weights = _triangle(matrices.shape[-1])
    return matrices[:, rows, columns] * weights


def without_power(vector: np.ndarray) -> np.ndarray:
    """A tangent vector less its multiple of the identity, which is all that units change."""
    diagonal = _flatten(np.eye(_channels(len(vector)))[None])[0]
    return vector - diagonal * (vector @ diagonal) / (diagonal @ diagonal)


def _channels(width: int) -> int:
    return math.isqrt(2 * width)


def covariances_like(X: Any, name: str, sources: np.ndarray) -> Any:
    """``X`` itself or, if it holds epochs, their covariances in the manner of the ``sources``.

    A pipeline transforms its main input alone, unless its ``transform_input`` names others, so
    MOABB's target arrives as it was recorded. Of pyRiemann's three usual estimators, the one whose
    matrices are conditioned most like the sources' is taken to have made those.
    """
    X = X.get_data() if hasattr(X, "get_data") else X
    shape = np.shape(X)
    if len(shape) != 3 or shape[1] == shape[2]:
        return X
    fix = f"Give the pipeline transform_input=[{name!r}], so that it treats them as it treats X."
    if sources.shape[1:] != (shape[1],) * 2:
        raise ValueError(f"{name} holds epochs of shape {shape}, which X does not. {fix}")
    from pyriemann.estimation import Covariances

    def condition(matrices: np.ndarray) -> float:
        eigenvalues = np.linalg.eigvalsh(matrices)
        return float(np.median(np.log(np.maximum(eigenvalues[:, 0] / eigenvalues[:, -1], 1e-13))))

    made = {kind: Covariances(kind).transform(np.asarray(X)) for kind in ("scm", "oas", "lwf")}
    wanted = condition(sources)
    kind = min(made, key=lambda kind: abs(condition(made[kind]) - wanted))
    warnings.warn(f"{name} holds epochs, so Covariances({kind!r}) was applied. {fix}", stacklevel=2)
    return made[kind]


@dataclass(frozen=True)
class LogChart:
    """Vectors whose distances and means are the log-Euclidean ones of the matrices."""

    channels: int
    level: float
    #: What stands in for an eigenvalue of zero. Being one number, it adds no distance along a
    #: direction that all the matrices lack.
    floor: float

    @classmethod
    def fit(cls, matrices: np.ndarray) -> Self:
        """Take the floor from the smallest eigenvalues that ``matrices`` really have."""
        eigenvalues = np.linalg.eigvalsh(matrices)
        level = _rounding_level(eigenvalues)
        real = np.where(eigenvalues > level * eigenvalues[:, -1:], eigenvalues, np.inf)
        return cls(matrices.shape[-1], level, float(np.median(real.min(1))))

    @classmethod
    def for_width(cls, width: int) -> Self:
        """A chart that only maps vectors of this width back to matrices."""
        return cls(_channels(width), 0.0, 0.0)

    def to_vectors(self, matrices: np.ndarray) -> np.ndarray:
        """Map (n, c, c) matrices to (n, c(c+1)/2) vectors."""
        eigenvalues, eigenvectors = np.linalg.eigh(matrices)
        real = eigenvalues > self.level * eigenvalues[:, -1:]
        return _flatten(_compose(np.log(np.where(real, eigenvalues, self.floor)), eigenvectors))

    def to_matrices(self, vectors: np.ndarray) -> np.ndarray:
        """Map vectors back to positive definite matrices."""
        rows, columns, weights = _triangle(self.channels)
        logs = np.empty((len(vectors), self.channels, self.channels))
        logs[:, rows, columns] = logs[:, columns, rows] = vectors / weights
        eigenvalues, eigenvectors = np.linalg.eigh(logs)
        matrices = _compose(np.exp(eigenvalues), eigenvectors)
        return (matrices + matrices.mT) / 2


@dataclass(frozen=True)
class Recentring:
    """Move a domain's Riemannian mean to the identity, and take the tangent vectors there.

    Recentred domains all have that mean, so Equation 15's log M is zero.
    """

    #: (c, rank): the directions that the domain spans, and their mean variances.
    basis: np.ndarray
    variances: np.ndarray
    #: (rank, rank): the inverse square root of the Riemannian mean, in that basis.
    whitener: np.ndarray

    @classmethod
    def fit(cls, matrices: np.ndarray, weights: np.ndarray | None = None) -> Self:
        """Estimate the mean of (n, c, c) ``matrices``."""
        try:
            from pyriemann.geometry.base import invsqrtm
            from pyriemann.geometry.mean import mean_riemann
        except ImportError as error:
            raise ImportError(
                "Recentring covariances needs pyRiemann: pip install 'diffot-lightning[eeg]'."
            ) from error

        eigenvalues = np.linalg.eigvalsh(matrices)
        # Dividing by each trial's power keeps one artefact from setting the scale.
        variances, basis = np.linalg.eigh((matrices / eigenvalues[:, -1:, None]).mean(0))
        spanned = variances > _rounding_level(eigenvalues) * variances[-1]
        basis, variances = basis[:, spanned], variances[spanned]
        mean = mean_riemann(_full_rank(matrices, basis, variances), tol=1e-6, sample_weight=weights)
        return cls(basis, variances, invsqrtm(mean))

    @property
    def mean(self) -> np.ndarray:
        """The Riemannian mean, among the channels."""
        root = self.basis @ np.linalg.inv(self.whitener)
        return root @ root.T

    def unit_of(self, other: Self) -> float:
        """The factor that brings this domain to the ``other``'s unit.

        It is a power of 100 where that is near, so that a real difference in power survives.
        """
        ratio = np.trace(other.mean) / np.trace(self.mean)
        decimal = 100.0 ** np.round(np.log10(ratio) / 2)
        return float(decimal if 0.5 < ratio / decimal < 2 else ratio)

    def __call__(self, matrices: np.ndarray) -> np.ndarray:
        """Map (n, c, c) matrices to (n, c(c+1)/2) vectors, each independently of the others."""
        inside = _full_rank(matrices, self.basis, self.variances)
        eigenvalues, eigenvectors = np.linalg.eigh(self.whitener @ inside @ self.whitener)
        # Back among the channels, domains that lack different directions remain comparable.
        return _flatten(_compose(np.log(eigenvalues), self.basis @ eigenvectors))


def _full_rank(matrices: np.ndarray, basis: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Restrict ``matrices`` to ``basis``, and shrink any that stay singular towards the mean."""
    inside = basis.T @ matrices @ basis
    eigenvalues = np.linalg.eigvalsh(inside / np.sqrt(np.outer(variances, variances)))
    lowest, typical = eigenvalues[:, 0], eigenvalues.mean(1)
    ridge = np.where(lowest < _SINGULAR * typical, _RIDGE * typical - lowest, 0)
    return inside + ridge[:, None, None] * np.diag(variances)
