"""Transport and a classifier as one scikit-learn estimator."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.dummy import DummyClassifier
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from diffot_lightning._labels import find_classes
from diffot_lightning._tensors import check_count
from diffot_lightning.estimators import calibration
from diffot_lightning.estimators.adapter import ROUTED
from diffot_lightning.estimators.discriminant import ShrunkDiscriminant
from diffot_lightning.estimators.domains import Labelled, Target, known_rows
from diffot_lightning.estimators.frames import Map
from diffot_lightning.estimators.inputs import check_shares
from diffot_lightning.estimators.learning import Learner, Placed
from diffot_lightning.estimators.recipe import default_classifier, looks_linear
from diffot_lightning.estimators.shift import Mixture
from diffot_lightning.estimators.weights import at_most

_LINEAR_REFITS = 2
_PROBE_ROWS = 1000  # of each domain, for an estimate of accuracy
_LEAST_PROBABILITY = 1e-4  # stands for a forest's or a neighbour vote's zero, which has no log


def _classifier_has(method: str) -> Callable[[Any], bool]:
    return lambda self: self.classifier is None or hasattr(self.classifier, method)


class TransportClassifier(ClassifierMixin, Learner):
    """Train on labelled sources that have been moved onto an unlabelled target.

    It takes vectors or SPD matrices, and one source or many. Matrices are recentred in each domain
    (Equation 16), then moved and classified in the tangent space (Equation 15).

    Given both ``transport`` and ``classifier``, it runs just those two, as the paper does.
    Otherwise it follows a recipe that needs no tuning. It sets outliers aside, and asks how the
    target differs from the sources. If other class shares could explain the difference, the target
    stays where it is. If not, it is recentred, and a diffusion plan moves each source onto it.
    Covariances, and wide vectors that the source shows to be linearly separable, get a linear
    discriminant, which is refitted to its own labels on the target. Other vectors get a kernel one,
    and their plan is solved in a metric that discounts whatever varies within a class. The
    probabilities are tempered to an estimate of the target's accuracy.

    Parameters
    ----------
    transport : estimator or "passthrough", optional
        A :class:`DiffusionTransport` or one from ``ot.da``, which is fitted for each source, or a
        :class:`BarycenterTransport`. ``"passthrough"`` moves no source.
    classifier : estimator, optional
        Any scikit-learn classifier. One of pyRiemann's, such as ``MDM()``, is given matrices.
    class_shares : array-like, dict or "source", optional
        The target's class proportions, in any unit: one for each of ``classes_``, or by label. A
        class with 0, or that a dict leaves out, is absent. ``"source"`` says that they are the
        sources'. By default they are estimated.
    target_domain : id or list of ids, optional
        The target among ``sample_domain``, or among pyRiemann's encoded labels.
    use_target_labels : bool
        Whether ``y`` holds real labels on target rows, with None, NaN or −1 where there is none.
    adapt_on_predict : bool
        Whether each call of ``predict`` or ``score`` first adapts to the samples that it is given,
        as cross-validation over subjects needs. The model itself is left unchanged.
    recenter : "auto" or bool
        Whether each domain is recentred. For vectors that means standardised.
    keep_source : "auto" or bool
        Whether the classifier also trains on the sources as they were before transport.
    refits : "auto" or int
        How many times the classifier is refitted to its own labels on the target.

    Attributes
    ----------
    classes_ : ndarray
        The sources' classes.
    classifier_ : estimator
        The fitted classifier, which takes recentred samples.
    adapted_ : bool
        Whether it has been given a target.
    transports_ : list
        The fitted transports, in the order of the sources' ids. Empty if nothing was moved.
    """

    __metadata_request__predict_proba: ClassVar = ROUTED
    __metadata_request__decision_function: ClassVar = ROUTED

    def __init__(
        self,
        transport: Any = None,
        classifier: Any = None,
        *,
        class_shares: Any = None,
        target_domain: Any = None,
        use_target_labels: bool = False,
        adapt_on_predict: bool = False,
        recenter: str | bool = "auto",
        keep_source: str | bool = "auto",
        refits: str | int = "auto",
    ) -> None:
        self.transport = transport
        self.classifier = classifier
        self.class_shares = class_shares
        self.target_domain = target_domain
        self.use_target_labels = use_target_labels
        self.adapt_on_predict = adapt_on_predict
        self.recenter = recenter
        self.keep_source = keep_source
        self.refits = refits

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Predict each sample's class, independently of the others.

        Samples are taken to come from the target, unless ``sample_domain`` says otherwise. An id
        that was not fitted is a new domain, and a copy of the model adapts to its samples first.
        """
        return self._apply(lambda own, rows: own._predict(own.classifier_, rows), X, sample_domain)

    @available_if(_classifier_has("predict_proba"))
    def predict_proba(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """The probabilities, of shape (n, classes)."""
        return self._apply(TransportClassifier._probabilities, X, sample_domain)

    @available_if(_classifier_has("decision_function"))
    def decision_function(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """The classifier's scores."""
        return self._apply(TransportClassifier._decisions, X, sample_domain)

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """The accuracy of :meth:`predict`."""
        predicted = self.predict(X, sample_domain)
        return accuracy_score(self._truth(y), predicted, sample_weight=sample_weight)

    @property
    def _given(self) -> Any:
        return self.classifier

    @property
    def _shares_are_the_sources(self) -> bool:
        return isinstance(self.class_shares, str) and self.class_shares == "source"

    def _default_model(self) -> ShrunkDiscriminant:
        return default_classifier(self._linear)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.refits != "auto":
            check_count("refits", self.refits, least=0)

    def _known(
        self, X: np.ndarray, y: np.ndarray, weights: np.ndarray, source_labels: np.ndarray
    ) -> Labelled | None:
        is_class = any(label in (-1, "-1") for label in np.unique(source_labels).tolist())
        return known_rows(X, y, weights, None if is_class else -1)

    def _prepare(self, sources: dict[Any, Labelled]) -> Map:
        pooled = Labelled.join(list(sources.values()))
        check_classification_targets(pooled.y)
        self.classes_ = find_classes(pooled.y, pooled.X.reshape(len(pooled), -1))[0]
        if self.classes_ is None:
            raise ValueError(
                "y looks continuous: it has many values, and similar samples have similar ones. "
                "Use TransportRegressor or, if they are classes, pass them as text."
            )
        if self.class_shares is not None and not self._shares_are_the_sources:
            check_shares(self.class_shares, self.classes_)
        self._linear = self._by_recipe and looks_linear(max(sources.values(), key=len))
        self._source_sharpness: float | None = None
        return self.classes_.searchsorted

    def _adapt_to(self, targets: dict[Any, Target]) -> dict[Any, Map]:
        for k, target in targets.items():
            if target.known:
                index = {label: code for code, label in enumerate(self.classes_.tolist())}
                codes = [index.get(label) for label in target.known.y.tolist()]
                if None in codes:
                    raise ValueError(
                        f"The target has the label {target.known.y.tolist()[codes.index(None)]!r}, "
                        f"but the sources' classes are {self.classes_[:20].tolist()}. Mark a "
                        "sample that has none of them with None."
                    )
                known = Labelled(target.known.X, self.classes_[codes], target.known.weights)
                targets[k] = Target(target.X, known)
        return super()._adapt_to(targets)

    def _known_shares(self, mixture: Mixture) -> np.ndarray | None:
        if self._shares_are_the_sources:
            return mixture.shares
        return None if self.class_shares is None else check_shares(self.class_shares, self.classes_)

    def _guide(self, labels: np.ndarray) -> np.ndarray:
        # POT reads the label −1 as "unlabelled", so transports are given the classes' indices.
        return self._frame.strata(labels)

    def _train(self, rows: Labelled, known: Labelled | None = None) -> Any:
        if len(self.classes_) > 1 and known is None and (rows.y == rows.y[0]).all():
            return DummyClassifier().fit(rows.X, rows.y)
        return super()._train(rows, known)

    def _refine(self, model: Any, placed: Placed, sources: Labelled) -> Any:
        """Refit ``model`` to its own labels on the target."""
        refits: Any = self.refits
        if refits == "auto":
            # A kernel rule would only learn its own labels by heart. A target that stays may have
            # uneven counts by mistake, and refits would deepen that.
            refits = _LINEAR_REFITS * (self.classifier is None and self._linear and placed.moved)
        present = placed.shares[self._frame.strata(sources.y)] > 0
        guesses = np.empty(0)
        for _ in range(refits):
            earlier, guesses = guesses, self._predict(model, placed.rows)
            if np.array_equal(earlier, guesses):
                break
            rows = Labelled(placed.rows, guesses, np.ones(len(guesses)))
            if not self._leans_on(placed) or len(np.unique(guesses)) < len(self.classes_):
                rows = rows.weighted(sources.weights.sum() / len(rows))
                rows = Labelled.join([rows, sources.weighted(present)])
            if self.class_shares is not None:
                codes = self._frame.strata(rows.y)
                mass = np.bincount(codes, rows.weights, len(self.classes_))
                rows = rows.weighted(placed.shares[codes] * mass.sum() / mass[codes])
            model = self._train(rows, placed.known)
        return model

    def _serve(self, model: Any, placed: Placed | None) -> None:
        self.classifier_, self._sharpness = model, None
        if not (self._by_recipe and hasattr(model, "predict_proba")):
            return
        if self._source_sharpness is None:
            self._source_sharpness = calibration.held_out_sharpness(
                self._frame.joined(), self.classes_, self._train, self._scores
            )
        self._sharpness = self._source_sharpness
        if placed and placed.evident:
            rows = placed.rows[at_most(_PROBE_ROWS, len(placed.rows))]
            scores = self._scores(model, rows)
            accuracy = self._likely_accuracy(rows, self.classes_[scores.argmax(1)], placed.shares)
            self._sharpness = calibration.sharpness_for(scores, accuracy)

    def _likely_accuracy(self, rows: np.ndarray, guesses: np.ndarray, shares: np.ndarray) -> float:
        """How many ``guesses`` are right, by the lower of two estimates that both run high.

        One is the confidence of the sources' own model. The other is the accuracy on the sources
        of a model that learnt from the guesses alone (reverse validation).
        """
        scores = self._source_sharpness * self._scores(self._source_model, rows)
        forward = calibration.confidence(np.where(shares > 0, scores, -np.inf))
        sources = self._frame.joined()
        sources = sources[np.isin(sources.y, guesses)]
        sources = sources[at_most(_PROBE_ROWS, len(sources))]
        right = self._default_model().fit(rows, guesses).predict(sources.X) == sources.y
        codes = np.unique(sources.y, return_inverse=True)
        recalls = np.bincount(codes[1], right) / np.bincount(codes[1])
        backward = np.average(recalls, weights=[np.sum(guesses == k) for k in codes[0]])
        return calibration.hedged(min(forward, backward), len(rows), int((shares > 0).sum()))

    def _predict(self, model: Any, rows: np.ndarray) -> np.ndarray:
        return model.predict(self._inputs(rows))

    def _widen(self, model: Any, columns: np.ndarray, filler: float) -> np.ndarray:
        """Add columns for the classes that ``model`` never saw."""
        if columns.shape[1] == len(self.classes_):
            return columns
        wide = np.full((len(columns), len(self.classes_)), filler)
        wide[:, self._frame.strata(model.classes_)] = columns
        return wide

    def _scores(self, model: Any, rows: np.ndarray) -> np.ndarray:
        """Log probabilities, up to a constant in each row."""
        if isinstance(model, ShrunkDiscriminant):
            return self._widen(model, model.scores(rows), -np.inf)
        chances = model.predict_proba(self._inputs(rows))
        return self._widen(model, np.log(chances + _LEAST_PROBABILITY), -np.inf)

    def _probabilities(self, rows: np.ndarray) -> np.ndarray:
        model = self.classifier_
        if self._sharpness is None:
            return self._widen(model, model.predict_proba(self._inputs(rows)), 0.0)
        return softmax(self._sharpness * self._scores(model, rows), axis=1)

    def _decisions(self, rows: np.ndarray) -> np.ndarray:
        model = self.classifier_
        if len(model.classes_) == len(self.classes_):
            return model.decision_function(self._inputs(rows))
        lowest, scores = np.finfo(float).min, np.zeros((len(rows), 1))
        if len(model.classes_) > 1:
            scores = model.decision_function(self._inputs(rows))
            scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
        scores = self._widen(model, scores, lowest)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores
