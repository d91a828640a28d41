"""K-means that stays quick on wide features and with many clusters."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning

#: Wider features are clustered on this many principal components.
_WIDTH = 128
#: More clusters start from random rows, since k-means++ passes over all rows for each of them.
_FEW = 256


def narrowed(points: np.ndarray) -> np.ndarray:
    """The points on their leading principal components, if they have many more columns."""
    if min(points.shape) <= _WIDTH:
        return points
    # Clusters need the leading subspace only roughly, so one power iteration will do.
    return PCA(_WIDTH, svd_solver="randomized", iterated_power=1, random_state=0).fit_transform(
        points
    )


def clustered(points: np.ndarray, count: int, seed: int) -> KMeans:
    """One fitted run. Identical points can leave it fewer clusters than ``count``."""
    start = "k-means++" if count <= _FEW else "random"
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(count, init=start, n_init=1, random_state=seed).fit(points)
