"""The common space of all domains: how vectors and covariances get there, and how they return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min

from diffot_lightning.estimators.domains import Labelled
from diffot_lightning.estimators.kernel import weighted_variances
from diffot_lightning.estimators.outliers import blanks, source_inliers, target_inliers
from diffot_lightning.estimators.recipe import Standardising
from diffot_lightning.estimators.shift import Affine, Mixture, Moments
from diffot_lightning.estimators.spd import LogChart, Recentring, without_power
from diffot_lightning.estimators.weights import at_most, resample

Map = Callable[[np.ndarray], np.ndarray]

_ROUNDS = 3  # of laying each source over the mean of all, which that in turn sharpens
_PROBE_ROWS = 300


@dataclass(frozen=True)
class Chain:
    """One map after another. Unlike a closure, it can be pickled."""

    first: Map
    second: Map

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return self.second(self.first(X))


@dataclass(frozen=True)
class View:
    """A target as the sources see it."""

    #: Maps its samples to where they lie among the sources, before any shift is removed.
    map: Map
    #: Its samples under that map, without outliers.
    rows: np.ndarray
    #: Which of its samples those are.
    kept: np.ndarray | slice
    #: The map that treats it as a source's own samples are treated.
    unmoved: Map


class Frame:
    """The sources in one space. This base leaves vectors as they are, and flattens matrices.

    Parameters
    ----------
    sources : dict
        Each source's samples, by its id.
    strata : callable
        Maps labels to the indices of their classes.

    Attributes
    ----------
    maps : dict
        Each source's map from samples to vectors.
    sources : dict
        Each source under its map.
    """

    #: What a shift may do to the features' scales, as :class:`Mixture` takes it.
    scaling = "none"

    def __init__(self, sources: dict[Any, Labelled], strata: Map) -> None:
        self.strata = strata
        self.maps: dict[Any, Map] = {}
        self.sources: dict[Any, Labelled] = {}
        self._fit(sources)

    def pooled(self, sources: dict[Any, Labelled]) -> tuple[Map, Labelled] | None:
        """One map for samples of any domain, and the sources under it; None if all share one."""
        return None

    def view(self, X: np.ndarray) -> View:
        """Look at a target's samples."""
        own = next(iter(self.maps.values()))
        return View(own, own(X), slice(None), own)

    def to_matrices(self, rows: np.ndarray) -> np.ndarray:
        """The covariances that vectors of this frame stand for."""
        return LogChart.for_width(rows.shape[1]).to_matrices(rows)

    def joined(self) -> Labelled:
        """All the sources' vectors."""
        return Labelled.join(list(self.sources.values()))

    @property
    def shares(self) -> np.ndarray:
        """The sources' class shares."""
        y, weights = zip(*((s.y, s.weights) for s in self.sources.values()), strict=True)
        mass = np.bincount(self.strata(np.concatenate(y)), np.concatenate(weights))
        return mass / mass.sum()

    def mixture(self) -> Mixture:
        """The sources as a mixture of classes."""
        rows = self.joined()
        return Mixture(rows.X, self.strata(rows.y), rows.weights, self.scaling)

    def _fit(self, sources: dict[Any, Labelled]) -> None:
        X = Labelled.join(list(sources.values())).X
        shared = LogChart.fit(X).to_vectors if X.ndim == 3 else np.asarray
        for k, source in sources.items():
            self._add(k, shared, source)

    def _add(self, k: Any, own: Map, source: Labelled) -> None:
        self.maps[k], self.sources[k] = own, Labelled(own(source.X), source.y, source.weights)

    def _follow(self, k: Any, further: Map) -> None:
        earlier = self.maps[k]
        self._add(k, further, self.sources[k])
        self.maps[k] = Chain(earlier, further)

    def _lay_together(self) -> None:
        """Lay each source over the others, mixed in its own class shares."""
        for _ in range(_ROUNDS if len(self.sources) > 1 else 0):
            mixture = self.mixture()
            for k, source in self.sources.items():
                mass = np.bincount(self.strata(source.y), source.weights, len(mixture.shares))
                rows = source.X[resample(source.weights)]
                self._follow(k, mixture.matching(Moments.of(rows), mass / mass.sum(), fully=True))


class VectorFrame(Frame):
    """Vectors, standardised feature by feature or by one factor, which keeps their proportions."""

    def __init__(self, sources: dict[Any, Labelled], strata: Map, *, each_feature: bool) -> None:
        self.scaling = "each" if each_feature else "all"
        super().__init__(sources, strata)

    def pooled(self, sources: dict[Any, Labelled]) -> tuple[Map, Labelled] | None:
        if len(sources) == 1:
            return None
        rows = Labelled.join(list(sources.values()))
        return self._standard, Labelled(self._standard(rows.X), rows.y, rows.weights)

    def view(self, X: np.ndarray) -> View:
        def distance(k: Any) -> float:
            """From the target to a source, before that source was laid over the others."""
            gaps = pairwise_distances_argmin_min(probe, self._probes[k])[1]
            return float(np.median(gaps))

        # Blanks may be too many to stand out by distance. Sources that have some vouch for them.
        kept = ~blanks(X) | self._has_blanks
        kept |= kept.sum() < 2
        probe = self._standard(X[kept][at_most(_PROBE_ROWS, int(kept.sum()))])
        own = self.maps[min(self.maps, key=distance)]
        rows = own(X)
        kept[kept] = target_inliers(rows[kept], self.joined().X)
        return View(own, rows[kept], kept, own)

    def _fit(self, sources: dict[Any, Labelled]) -> None:
        rows = Labelled.join(list(sources.values()))
        self._has_blanks = bool(blanks(rows.X).any())
        self._standard = Standardising.fit(rows.X, self.scaling == "each", rows.weights)
        for k, source in sources.items():
            self._add(k, self._standard, source)
        self._probes = {k: s.X[at_most(_PROBE_ROWS, len(s))] for k, s in self.sources.items()}
        self._lay_together()


class MatrixFrame(Frame):
    """Covariances, recentred in each domain and taken to the tangent space (Equations 16, 15).

    With ``careful``, outlying trials are left out and each source's class shares are allowed for.
    With ``even``, each feature is divided by the root of its deviation. The default discriminant
    shrinks towards equal variances, and that suits tangent vectors half way.
    """

    def __init__(
        self, sources: dict[Any, Labelled], strata: Map, *, careful: bool, even: bool
    ) -> None:
        self._careful, self._even = careful, even
        super().__init__(sources, strata)

    def pooled(self, sources: dict[Any, Labelled]) -> tuple[Map, Labelled] | None:
        if len(sources) == 1:
            return None
        rows = Labelled.join([sources[k][kept] for k, kept in self._kept.items()])
        own = Chain(Recentring.fit(rows.X, rows.weights), self._evening)
        return own, Labelled(own(rows.X), rows.y, rows.weights)

    def view(self, X: np.ndarray) -> View:
        centring = Recentring.fit(X)
        rows = centring(X)
        if not self._careful:
            return View(centring, rows, slice(None), centring)
        kept = target_inliers(self._evening(rows), self.joined().X)
        if not kept.all():
            centring = Recentring.fit(X[kept])
            rows = centring(X[kept])
        # Recentring leaves every domain at the origin. How far it came is what tells its shares.
        gaps = {k: own(centring.mean[None])[0] for k, own in self._centrings.items()}
        gaps = {k: without_power(gap) for k, gap in gaps.items()}
        nearest = min(gaps, key=lambda k: float(gaps[k] @ gaps[k]))
        origins = [self.maps[k](own.mean[None])[0] for k, own in self._centrings.items()]
        offset = self._evening(np.mean(list(gaps.values()), 0)) + np.mean(origins, 0)
        placing = Affine(self._evening.factor, offset)
        unit = Affine(centring.unit_of(self._centrings[nearest]))
        return View(Chain(centring, placing), placing(rows), kept, Chain(unit, self.maps[nearest]))

    def _fit(self, sources: dict[Any, Labelled]) -> None:
        self._centrings, self._kept, self._evening = {}, {}, Affine()
        for k, source in sources.items():
            centring = Recentring.fit(source.X, source.weights)
            self._add(k, centring, source)
            kept = source_inliers(self.sources[k].X, self.strata(source.y)) | (not self._careful)
            if not kept.all():
                centring = Recentring.fit(source.X[kept], source.weights[kept])
                self._add(k, centring, source[kept])
            self._centrings[k], self._kept[k] = centring, kept
        if self._careful:
            self._lay_together()
        if self._even:
            rows = self.joined()
            variances = weighted_variances(rows.X, rows.weights)
            # A direction that the sources lack has no variance, and must not be magnified.
            floor = 1e-2 * variances.mean() or 1.0
            self._evening = Affine(np.maximum(variances, floor) ** -0.25)
            for k in sources:
                self._follow(k, self._evening)
