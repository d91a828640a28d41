"""Transport and a regressor as one scikit-learn estimator."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, gen_batches

from diffot_lightning.estimators.domains import Labelled
from diffot_lightning.estimators.frames import Map
from diffot_lightning.estimators.kernel import BATCH, KernelFeatures, weighted_variances
from diffot_lightning.estimators.learning import Learner, Placed
from diffot_lightning.estimators.overlap import Overlap
from diffot_lightning.estimators.recipe import LANDMARKS
from diffot_lightning.estimators.shift import Mixture, Moments
from diffot_lightning.estimators.verdict import Shift
from diffot_lightning.estimators.weights import at_most

_GRADES = 3  # low, middling and high labels stand in for classes when shares are estimated
_CHANGED = 0.5  # deviations of a feature's mean, or the log of a factor on its spread
_OTHER_UNITS = 10  # deviations, which no change of population gives
_PENALTIES = np.logspace(-6, 1, 15)  # relative to features whose squared length is about 1


@dataclass(frozen=True)
class Grading:
    """Sorts labels into a few grades of about equal size, by their first column."""

    edges: np.ndarray

    @classmethod
    def fit(cls, y: np.ndarray) -> Self:
        """Every grade holds some of ``y``."""
        values = y.reshape(len(y), -1)[:, 0]
        edges = np.quantile(values, np.arange(1, _GRADES) / _GRADES, method="lower")
        return cls(np.unique(edges[edges < values.max()]))

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, y.reshape(len(y), -1)[:, 0])


class KernelRidge(RegressorMixin, BaseEstimator):
    """Ridge regression on the features and their Gaussian kernel. It expects checked arrays.

    Generalised cross-validation picks the penalty. Unlike scikit-learn's ``RidgeCV``, it counts a
    weight of 2 as two rows, and holds only a batch of rows' features at a time.
    """

    def fit(self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        """Fit on (n, d) rows, their (n,) or (n, outputs) labels and their positive weights."""
        weights = np.ones(len(X)) if sample_weight is None else sample_weight
        count, weights = max(weights.sum(), len(X)), weights / weights.sum()
        self._kernel = KernelFeatures.fit(X, weights, LANDMARKS)
        self._unit = np.sqrt(weighted_variances(X, weights).sum()) or 1.0
        # In that many dimensions the kernel is nearly linear already, and far cheaper.
        self._plain = slice(None if X.shape[1] <= LANDMARKS else 0)
        centre = weights @ y
        labels = (y - centre).reshape(len(y), -1)
        mean: Any = 0
        moments: Any = 0
        products: Any = 0
        for rows in gen_batches(len(X), BATCH):
            features = np.hstack(
                [self._kernel.transform(X[rows]), X[rows, self._plain] / self._unit]
            )
            roots = np.sqrt(weights[rows])
            features *= roots[:, None]
            mean, moments = mean + roots @ features, moments + features.T @ features
            products = products + features.T @ (roots[:, None] * labels[rows])
        variances, axes = np.linalg.eigh(moments - np.outer(mean, mean))
        products = axes.T @ products

        def expected_error(penalty: float) -> float:
            gains = (variances + 2 * penalty) / (variances + penalty) ** 2
            residual = (weights @ labels**2).sum() - gains @ (products**2).sum(1)
            spent = 1 + (variances / (variances + penalty)).sum()
            return residual / max(1 - spent / count, 1e-9) ** 2

        penalty = min(_PENALTIES, key=expected_error)
        self.coef_ = (axes @ (products / (variances + penalty)[:, None])).reshape(-1, *y.shape[1:])
        self.intercept_ = centre - mean @ self.coef_
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        """The label of each row."""
        curved, straight = np.split(self.coef_, [len(self._kernel.landmarks)])
        plane = X[:, self._plain] @ straight / self._unit + self.intercept_
        return self._kernel.transform(X, then=curved) + plane


class TransportRegressor(RegressorMixin, Learner):
    """:class:`TransportClassifier` for continuous labels, with the same conventions.

    Given both ``transport`` and ``regressor``, it runs just those two. Otherwise it recentres a
    target, and moves the sources onto it, only if most of its features have shifted to where the
    sources have no samples. ``recenter=True`` says that they have.

    Parameters
    ----------
    transport : estimator or "passthrough", optional
        As in :class:`TransportClassifier`.
    regressor : estimator, optional
        Any scikit-learn regressor. One of pyRiemann's is given matrices. The default is ridge
        regression on the features and their Gaussian kernel.
    target_domain, use_target_labels, adapt_on_predict, recenter, keep_source
        As in :class:`TransportClassifier`. Only None and NaN mark a row without a label.

    Attributes
    ----------
    regressor_ : estimator
        The fitted regressor, which takes recentred samples.
    adapted_ : bool
        Whether it has been given a target.
    transports_ : list
        The fitted transports, in the order of the sources' ids. Empty if nothing was moved.
    """

    _outputs: ClassVar = True

    def __init__(
        self,
        transport: Any = None,
        regressor: Any = None,
        *,
        target_domain: Any = None,
        use_target_labels: bool = False,
        adapt_on_predict: bool = False,
        recenter: str | bool = "auto",
        keep_source: str | bool = "auto",
    ) -> None:
        self.transport = transport
        self.regressor = regressor
        self.target_domain = target_domain
        self.use_target_labels = use_target_labels
        self.adapt_on_predict = adapt_on_predict
        self.recenter = recenter
        self.keep_source = keep_source

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Predict each sample's label. Domains are as in :meth:`TransportClassifier.predict`."""
        return self._apply(
            lambda own, rows: own.regressor_.predict(own._inputs(rows)), X, sample_domain
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """The R² of :meth:`predict`."""
        truth = np.asarray(self._truth(y), float)
        return r2_score(truth, self.predict(X, sample_domain), sample_weight=sample_weight)

    @property
    def _given(self) -> Any:
        return self.regressor

    def _default_model(self) -> KernelRidge:
        return KernelRidge()

    def _check_labels(self, labels: np.ndarray, name: str) -> np.ndarray:
        return super()._check_labels(labels, name).astype(np.float64)

    def _prepare(self, sources: dict[Any, Labelled]) -> Map:
        self._linear = False
        return Grading.fit(np.concatenate([source.y for source in sources.values()]))

    def _find_shift(self, rows: np.ndarray, mixture: Mixture, given: np.ndarray | None) -> Shift:
        """Recentre vectors only if the instrument seems to have changed, and not what it measures.

        A colder season moves a few features and the labels with them, and undoing that would be
        wrong. Another instrument moves most features, to where the sources have no rows.
        """
        # Grades are no clusters, so a metric that tightens them would tell nothing.
        shift = replace(super()._find_shift(rows, mixture, given), metric=None)
        if shift.map is None or self.recenter is True or mixture.scaling != "each":
            return shift
        varied = mixture.rows.any(0)
        gaps = np.abs(rows.mean(0))[varied]
        laying = mixture.matching(Moments.of(rows), mixture.shares, fully=True)
        stretches = np.abs(np.log(laying.factor))[varied]
        changed = (gaps > _CHANGED) | (stretches > _CHANGED)
        broad = changed.mean() >= 0.5 or (gaps > _OTHER_UNITS).any()
        if broad and not Overlap(mixture, rows[at_most(mixture.probe_size, len(rows))]).is_among:
            return shift
        return Shift(mixture.shares, None)

    def _train(self, rows: Labelled, known: Labelled | None = None) -> Any:
        """Known target labels first raise or lower all the others, as far as they agree on that."""
        if known and len(known) > 1:
            errors = known.y - super()._train(rows).predict(self._inputs(known.X))
            bias, noise = errors.mean(0), errors.var(0, ddof=1) / len(known)
            lift = bias * bias**2 / (bias**2 + noise + np.finfo(float).tiny)
            rows = Labelled(rows.X, rows.y + lift, rows.weights)
        return super()._train(rows, known)

    def _serve(self, model: Any, placed: Placed | None) -> None:
        self.regressor_ = model
