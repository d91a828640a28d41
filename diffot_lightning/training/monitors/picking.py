"""Choosing the target rows that are most worth a label."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

from diffot_lightning._tensors import check_count
from diffot_lightning.training.monitors.clusters import clustered, narrowed
from diffot_lightning.training.monitors.predictions import Model, count_target, read

#: A larger target is stood for by this many of its rows, or by this many for each label if more.
_POOL, _POOL_A_LABEL = 10_000, 4


def rows_to_label(
    model: Model,
    target: Any,
    count: int,
    *,
    batch_size: int = 128,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    seed: int = 0,
) -> list[int]:
    """Indices of the target rows whose labels would help most as ``labelled_target``.

    The target is split into ``count`` clusters by what the model's last linear layer reads, or by
    its predictions if it has none. The most central row stands for each cluster.

    Parameters
    ----------
    model, target, batch_size, collate_fn, seed
        As in :func:`compare`. Give the adapted model, if there is one.
    count
        How many rows you will label.
    """
    check_count("count", count)
    check_count("seed", seed, least=0)
    size, rng = count_target(target), np.random.default_rng(seed)
    if count > size:
        raise ValueError(f"count is {count}, but the target has only {size} rows.")
    pool = np.sort(rng.choice(size, min(size, max(_POOL, _POOL_A_LABEL * count)), replace=False))
    readings = [one for _, (one,) in read({"model": model}, target, pool, batch_size, collate_fn)]
    found = all(reading.features is not None for reading in readings)
    points = np.concatenate([r.features if found else r.predictions for r in readings])
    if points.dtype.kind != "f":
        raise ValueError(
            "The model gives bare classes and has no linear layer, so nothing tells its rows "
            "apart. Pass a function that returns its features or its class scores."
        )
    return pool[_central_rows(points.reshape(len(pool), -1), count, rng)].tolist()


def _central_rows(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    points = narrowed(np.nan_to_num(points, neginf=points[np.isfinite(points)].min()))
    if points.shape[1] > 1:  # a feature's length mostly says how sure the model is
        points = normalize(points - points.mean(0))
    kmeans = clustered(points, count, int(rng.integers(2**31)))
    clusters = kmeans.labels_
    order = np.linalg.norm(points - kmeans.cluster_centers_[clusters], axis=1).argsort()
    central = order[np.unique(clusters[order], return_index=True)[1]]
    # Identical rows can leave fewer clusters than were asked for.
    others = rng.permutation(np.setdiff1d(order, central))
    return np.sort(np.concatenate([central, others])[:count])
