"""How the classifier and the regressor adapt: place the target, move the sources, and train."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from tqdm import tqdm

from diffot_lightning.estimators.adapter import Adapter
from diffot_lightning.estimators.barycenter import BarycenterTransport
from diffot_lightning.estimators.domains import Labelled, Target
from diffot_lightning.estimators.frames import Chain, Frame, Map, MatrixFrame, VectorFrame
from diffot_lightning.estimators.outliers import source_inliers
from diffot_lightning.estimators.recipe import default_transport
from diffot_lightning.estimators.shift import Affine, Mixture, Moments
from diffot_lightning.estimators.transport import DiffusionTransport, plan_means
from diffot_lightning.estimators.verdict import Shift, judge_covariances, judge_vectors, move
from diffot_lightning.estimators.weights import at_most, fit_weighted, is_uniform, resample

# The default plan is solved between samples of this size. More rows hardly change a class's mean.
_MOST_ROWS = 5000
_MOST_ROWS_PER_CLASS = 10
_WIDE = 512
_ENOUGH_ROWS = 20  # for a target of any number of classes
_LEAST_ROWS_PER_FEATURE = 0.25
_WORTH = 16  # labelled target rows of each class: as much as all the other rows together


@dataclass(frozen=True)
class Placed:
    """The targets among the sources."""

    maps: dict[Any, Map]
    rows: np.ndarray
    known: Labelled | None
    #: The verdict on each target, and the mean of their class shares.
    shifts: list[Shift]
    shares: np.ndarray

    @property
    def moved(self) -> bool:
        return any(shift.map is not None for shift in self.shifts)

    @property
    def evident(self) -> bool:
        return any(shift.evident for shift in self.shifts)

    @property
    def metric(self) -> np.ndarray | None:
        """The sum of the targets' metrics, if any has one."""
        metrics = [shift.metric for shift in self.shifts if shift.metric is not None]
        return np.hstack(metrics) if metrics else None


def takes_matrices(model: Any) -> bool:
    """Whether ``model`` is pyRiemann's, derives from one that is, or wraps one."""
    if isinstance(model, Pipeline):
        return takes_matrices(model[0])
    if hasattr(model, "estimator"):
        return takes_matrices(model.estimator)
    return any(kind.__module__.startswith("pyriemann.") for kind in type(model).__mro__)


class Learner(Adapter):
    """The recipe, for any labels that ``_strata`` can sort into classes."""

    _linear: bool

    @property
    def _given(self) -> Any:
        """The user's classifier or regressor, if any."""
        raise NotImplementedError

    def _default_model(self) -> Any:
        raise NotImplementedError

    def _prepare(self, sources: dict[Any, Labelled]) -> Map:
        """Set ``_linear``, and return the map from labels to the indices of their classes."""
        raise NotImplementedError

    def _serve(self, model: Any, placed: Placed | None) -> None:
        """Make ``model`` the one that predicts."""
        raise NotImplementedError

    def _known_shares(self, mixture: Mixture) -> np.ndarray | None:
        return None

    def _refine(self, model: Any, placed: Placed, sources: Labelled) -> Any:
        return model

    @property
    def _by_recipe(self) -> bool:
        return self.transport is None or self._given is None

    @property
    def _source_maps(self) -> dict[Any, Map]:
        return self._frame.maps

    def _learn(self, sources: dict[Any, Labelled], *, serve: bool) -> None:
        strata, matrices = self._prepare(sources), len(self._shape) == 2
        self._frame: Frame
        if matrices and self.recenter:
            even = self._given is None
            self._frame = MatrixFrame(sources, strata, careful=self._by_recipe, even=even)
        elif not matrices and (self._by_recipe if self.recenter == "auto" else self.recenter):
            sources = {k: s[source_inliers(s.X, strata(s.y))] for k, s in sources.items()}
            self._frame = VectorFrame(sources, strata, each_feature=not self._linear)
        else:
            self._frame = Frame(sources, strata)
        needed = self._by_recipe or serve
        self._source_model: Any = self._train(self._frame.joined()) if needed else None
        self._maps, self._default_map = {}, next(iter(self._frame.maps.values()))
        self.transports_: list[Any] = []
        self._serve(self._source_model, None)
        # Later samples may come from any domain, so one map must serve them all.
        if serve and (pooled := self._frame.pooled(sources)):
            self._default_map = pooled[0]
            self._serve(self._train(pooled[1]), None)
        if serve:
            self._maps = dict.fromkeys(sources, self._default_map)

    def _adapt_to(self, targets: dict[Any, Target]) -> dict[Any, Map]:
        mixture, sources = self._frame.mixture(), self._frame.joined()
        placed = self._place(targets, mixture)
        self.transports_ = []
        parts: list[Labelled] = []
        if self.transport != "passthrough" and (placed.moved or self.transport is not None):
            factors = placed.shares / mixture.shares
            parts, self.transports_ = self._move(placed, factors)
        elif self._given is None or self._known_shares(mixture) is not None:
            factors = placed.shares / mixture.shares
        else:  # weights may do anything to another's model, so a mere estimate sets none
            factors = np.ones(len(mixture.shares))
        keep = self.keep_source
        if keep == "auto":
            keep = self._by_recipe and not self._leans_on(placed)
        if keep or not parts:
            parts.append(sources.weighted(factors[mixture.codes]))

        unchanged = not self.transports_ and placed.known is None and np.allclose(factors, 1)
        if unchanged and self._source_model is not None:
            model = self._source_model
        else:
            model = self._train(Labelled.join(parts), placed.known)
        self._serve(self._refine(model, placed, sources), placed)
        return placed.maps

    def _leans_on(self, placed: Placed) -> bool:
        """Whether the target's rows can stand in for the sources' altogether.

        They can for recentred covariances. But moved rows lie in the span of the target's, so a
        short target would lose most of the directions that the sources know.
        """
        long = len(placed.rows) >= _LEAST_ROWS_PER_FEATURE * placed.rows.shape[1]
        own = self._given is None and self._linear and len(self._shape) == 2
        return own and long and placed.moved and np.allclose(placed.shares, self._frame.shares)

    def _place(self, targets: dict[Any, Target], mixture: Mixture) -> Placed:
        given = self._known_shares(mixture)
        classes = len(mixture.shares) if given is None else np.count_nonzero(given)
        maps, rows, known, shifts = {}, [], [], []
        for k, target in targets.items():
            if len(target.X) < max(2, min(classes, _ENOUGH_ROWS)):
                raise ValueError(
                    f"The target has {len(target.X)} sample(s) for {classes} classes. Adapt on a "
                    "larger batch; predict then takes one sample at a time."
                )
            samples = target.X[self._sample(len(target.X), len(mixture.shares))]
            view = self._frame.view(samples)
            shift = self._find_shift(view.rows, mixture, given)
            if shift.map is None:
                maps[k] = view.unmoved
                rows.append(view.unmoved(samples[view.kept]))
            else:
                maps[k] = Chain(view.map, shift.map)
                rows.append(shift.map(view.rows))
            shifts.append(shift)
            if target.known:
                known.append(
                    Labelled(maps[k](target.known.X), target.known.y, target.known.weights)
                )
        shares = np.average([shift.shares for shift in shifts], 0, list(map(len, rows)))
        return Placed(
            maps, np.concatenate(rows), Labelled.join(known) if known else None, shifts, shares
        )

    def _find_shift(self, rows: np.ndarray, mixture: Mixture, given: np.ndarray | None) -> Shift:
        shares = mixture.shares if given is None else given
        if type(self._frame) is Frame:
            return Shift(shares, Affine())
        vectors = len(self._shape) == 1
        if self._by_recipe and self.recenter is not True:
            if vectors:
                return judge_vectors(mixture, rows, given, self._classify)
            return judge_covariances(mixture, rows, given)
        if self._by_recipe and vectors:
            return move(mixture, rows, shares)
        return Shift(shares, mixture.matching(Moments.of(rows), shares, fully=True))

    def _classify(self, rows: np.ndarray) -> np.ndarray:
        """The index of the class that the sources' own model gives each row."""
        return self._frame.strata(self._source_model.predict(self._inputs(rows)))

    def _sample(self, count: int, classes: int) -> np.ndarray:
        if self.transport not in (None, "passthrough"):
            return np.arange(count)
        return at_most(max(_MOST_ROWS, _MOST_ROWS_PER_CLASS * classes), count)

    def _move(self, placed: Placed, factors: np.ndarray) -> tuple[list[Labelled], list[Any]]:
        """The sources in the target domain, and the transports that took them there."""
        strata, target = self._frame.strata, placed.rows
        matrices = len(self._shape) == 2
        template = clone(
            self.transport or default_transport(target.shape[1], self._linear, matrices)
        )
        if matrices and getattr(template, "metric", None) == "logeuclid":
            template.set_params(metric="sqeuclidean")  # the same distance, on tangent vectors
        weighs = isinstance(template, DiffusionTransport)
        sources = []
        for source in self._frame.sources.values():
            whole = source.weighted(factors[strata(source.y)])
            if not len(whole):  # it has only classes that the target lacks
                continue
            part = whole[self._sample(len(whole), len(factors))]
            part = part.weighted(whole.weights.sum() / part.weights.sum())
            if not weighs and not is_uniform(part.weights):
                mean, part = part.weights.mean(), part[resample(part.weights)]
                part = part.weighted(mean / part.weights)
            sources.append(part)

        if isinstance(template, BarycenterTransport):
            template.fit(
                Xs=[s.X for s in sources], ys=[self._guide(s.y) for s in sources], Xt=target
            )
            whole = Labelled.join(sources)
            labels = whole.y if template.classes_ is not None else template.labels_
            return [Labelled(template.transform(), labels, whole.weights)], [template]
        # A linear rule's plan is smooth, and the plain metric's main axes hold the least noise.
        metric = placed.metric if weighs and not self._linear else None
        aim = target if metric is None else target @ metric
        # The default plan is smooth and its rows are centred, so float32 serves where it pays.
        single = self.transport is None and aim.shape[1] > _WIDE
        dtype = np.float32 if single else np.result_type(aim, sources[0].X)
        moved, transports, aim = [], [], aim.astype(dtype, copy=False)
        quiet = len(sources) == 1 or not getattr(template, "progress", True)
        for source in tqdm(sources, "Sources", delay=2, disable=quiet):
            weights = {"sample_weight": source.weights} if weighs else {}
            rows = (source.X if metric is None else source.X @ metric).astype(dtype, copy=False)
            fitted = clone(template).fit(Xs=rows, ys=self._guide(source.y), Xt=aim, **weights)
            if metric is None:
                rows = fitted.transform(Xs=rows)
            else:  # the plan is the metric's, but what it averages is the rows themselves
                rows, matched = plan_means(fitted.coupling_, target)
                rows[~matched] = source.X[~matched]
            moved.append(Labelled(rows, source.y, source.weights))
            transports.append(fitted)
        return moved, transports

    def _guide(self, labels: np.ndarray) -> np.ndarray:
        """The labels that a transport is given."""
        return labels

    def _train(self, rows: Labelled, known: Labelled | None = None) -> Any:
        """A new model, fitted to ``rows`` and to the target's ``known`` rows."""
        if known:
            classes = len(np.unique(self._frame.strata(rows.y)))
            each = max(rows.weights.sum() / (_WORTH * classes), rows.weights.mean())
            total = rows.weights.sum() + rows.weights.mean() * len(known)
            rows = Labelled.join([rows, known.weighted(each / known.weights.mean())])
            rows = rows.weighted(total / rows.weights.sum())  # or they would weaken a penalty
        model = self._default_model() if self._given is None else clone(self._given)
        return fit_weighted(model, self._inputs(rows.X), rows.y, rows.weights)

    def _inputs(self, rows: np.ndarray) -> np.ndarray:
        """Vectors of the frame, as the model takes them."""
        wanted = len(self._shape) == 2 and takes_matrices(self._given)
        return self._frame.to_matrices(rows) if wanted else rows
