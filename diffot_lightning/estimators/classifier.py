"""Transport and a classifier as one scikit-learn estimator."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from tqdm import tqdm

from diffot_lightning._tensors import check_choice, check_count
from diffot_lightning.estimators.barycenter import BarycenterTransport
from diffot_lightning.estimators.inputs import (
    check_labels,
    check_length,
    check_samples,
    check_shape,
    from_torch,
)
from diffot_lightning.estimators.recipe import (
    Standardising,
    default_classifier,
    default_transport,
    looks_linear,
    only_shares_differ,
    plan_is_trusted,
)
from diffot_lightning.estimators.spd import LogChart, Recentring, check_covariances

_Map = Callable[[np.ndarray], np.ndarray]

_DEFAULT_REFITS = 2
_ROUTED: Any = {"sample_domain": True}


def _classifier_has(method: str) -> Callable[[Any], bool]:
    return lambda self: self.classifier is None or hasattr(self.classifier, method)


class TransportClassifier(ClassifierMixin, BaseEstimator):
    """Train on labelled sources that have been moved onto an unlabelled target.

    It takes vectors or SPD matrices, and one source or many. Matrices are recentred in each domain
    (Equation 16), then moved and classified in the tangent space (Equation 15).

    Given both ``transport`` and ``classifier``, it runs just those two, as the paper does.
    Otherwise it follows a recipe that needs no tuning. Each domain is recentred, and each source
    is moved by a diffusion plan. Covariances, and wide vectors that the source shows to be
    linearly separable, get a linear discriminant, which is then refitted to its own labels on the
    target. Other vectors get a kernel discriminant. The unmoved sources join the training set for
    the kernel, and whenever the target is short or seems to have other class shares. A target
    of vectors that differs from a source in those shares alone is left as it is.

    Parameters
    ----------
    transport : estimator or "passthrough", optional
        A :class:`DiffusionTransport` or one from ``ot.da``, which is fitted for each source, or a
        :class:`BarycenterTransport`. ``"passthrough"`` moves nothing.
    classifier : estimator, optional
        Any scikit-learn classifier.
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
        The fitted classifier, which takes recentred vectors.
    transports_ : list
        The fitted transports, in the order of the sources' ids. Empty if nothing was moved.

    Notes
    -----
    A balanced plan assumes that the target has the sources' classes in similar shares.
    """

    __metadata_request__fit: ClassVar = _ROUTED
    __metadata_request__predict: ClassVar = _ROUTED
    __metadata_request__predict_proba: ClassVar = _ROUTED
    __metadata_request__decision_function: ClassVar = _ROUTED
    __metadata_request__score: ClassVar = _ROUTED

    def __init__(
        self,
        transport: Any = None,
        classifier: Any = None,
        *,
        recenter: str | bool = "auto",
        keep_source: str | bool = "auto",
        refits: str | int = "auto",
    ) -> None:
        self.transport = transport
        self.classifier = classifier
        self.recenter = recenter
        self.keep_source = keep_source
        self.refits = refits

    def fit(self, X: Any, y: Any, sample_domain: Any = None) -> Self:
        """Learn from the sources, and adapt to the target if there is one.

        Parameters
        ----------
        X : array-like, shape (n, d) or (n, c, c)
            The samples of all domains.
        y : array-like, shape (n,)
            Their classes. Entries on target rows are ignored, whatever they hold.
        sample_domain : array-like of int, shape (n,), optional
            Each sample's domain: negative for the target, and otherwise a source. By default
            all samples are one source. With no target, call :meth:`adapt` later.
        """
        self._check_settings()
        samples = self._check(X, "X", reset=True)
        if y is None:
            raise ValueError(
                "TransportClassifier requires y to be passed, but the target y is None."
            )
        domains = _check_domains(sample_domain, len(samples))
        ids, sizes = np.unique(domains[domains >= 0], return_counts=True)
        if not len(ids):
            raise ValueError("sample_domain is negative throughout. Give sources positive ids.")
        # In a list, one piece of text on a target row would turn every label into text.
        y = np.array(from_torch(y), object) if isinstance(y, list) and (domains < 0).any() else y
        y = column_or_1d(check_length(y, "y", len(samples)), warn=True)
        labels = check_labels(y[domains >= 0], "y", int((domains >= 0).sum()))
        check_classification_targets(labels)
        self.classes_, source_domains = np.unique(labels), domains[domains >= 0]

        largest = ids[sizes.argmax()]
        self._linear = self._by_recipe and looks_linear(
            samples[domains == largest], labels[source_domains == largest]
        )
        self._chart = LogChart.fit(samples[domains >= 0]) if samples.ndim == 3 else None
        self._source_maps = {k: self._fit_map(samples[domains == k]) for k in ids}
        self._sources = [self._source_maps[k](samples[domains == k]) for k in ids]
        self._labels = [labels[source_domains == k] for k in ids]
        if (domains < 0).any():
            return self._adapt(samples[domains < 0], domains[domains < 0])

        # Later samples may come from any domain, so one map must serve them all.
        pooled = self._source_maps[ids[0]] if len(ids) == 1 else self._fit_map(samples)
        self._maps: dict[int, _Map] | None = None
        self._default_map: _Map | None = pooled
        self.transports_: list[Any] = []
        self.classifier_ = self._new_classifier().fit(pooled(samples), labels)
        return self

    def adapt(self, X_target: Any) -> Self:
        """Adapt to the unlabelled samples of a new subject or recording.

        This starts again from the sources, so nothing of an earlier target remains.
        """
        check_is_fitted(self)
        self._check_settings()
        samples = self._check(X_target, "X_target")
        return self._adapt(samples, np.full(len(samples), -1))

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Predict each sample's class, independently of the others.

        Samples are taken to come from the target, unless ``sample_domain`` says otherwise.
        """
        vectors = self._vectors(X, sample_domain)
        return self.classifier_.predict(vectors)

    @available_if(_classifier_has("predict_proba"))
    def predict_proba(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """The classifier's probabilities, of shape (n, classes)."""
        vectors = self._vectors(X, sample_domain)
        return self.classifier_.predict_proba(vectors)

    @available_if(_classifier_has("decision_function"))
    def decision_function(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """The classifier's scores."""
        vectors = self._vectors(X, sample_domain)
        return self.classifier_.decision_function(vectors)

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """The accuracy of :meth:`predict`."""
        predicted = self.predict(X, sample_domain)
        return accuracy_score(from_torch(y), predicted, sample_weight=sample_weight)

    @property
    def _by_recipe(self) -> bool:
        return self.transport is None or self.classifier is None

    def _check_settings(self) -> None:
        check_choice("recenter", self.recenter, ("auto", True, False))
        check_choice("keep_source", self.keep_source, ("auto", True, False))
        if self.refits != "auto":
            check_count("refits", self.refits, least=0)
        if self.transport not in (None, "passthrough") and not hasattr(self.transport, "transform"):
            raise ValueError(
                f"transport is {self.transport!r}. Pass a DiffusionTransport, a "
                "BarycenterTransport or 'passthrough'; a classifier is the second argument."
            )

    def _check(self, X: Any, name: str, *, reset: bool = False) -> np.ndarray:
        samples = check_samples(X, name)
        if reset:
            self._shape = samples.shape[1:]
        if samples.ndim == 3 or len(self._shape) == 2:
            check_shape(samples, name, self._shape)
        # For vectors, scikit-learn compares the columns' names and number in its usual words.
        validate_data(
            self, X if hasattr(X, "columns") else samples, reset=reset, skip_check_array=True
        )
        return check_covariances(samples, name) if samples.ndim == 3 else samples

    def _fit_map(self, samples: np.ndarray) -> _Map:
        """The map from one domain's samples to the vectors that are moved and classified."""
        if self._chart:
            return Recentring.fit(samples) if self.recenter else self._chart.to_vectors
        if _unless_given(self.recenter, self._by_recipe):
            return Standardising.fit(samples, each_feature=not self._linear)
        return np.asarray

    def _new_classifier(self) -> Any:
        if self.classifier is None:
            return default_classifier(self._linear)
        return clone(self.classifier)

    def _adapt(self, samples: np.ndarray, domains: np.ndarray) -> Self:
        ids, counts = np.unique(domains, return_counts=True)
        if counts.min() < max(2, len(self.classes_)):
            raise ValueError(
                f"The target has {counts.min()} sample(s) for {len(self.classes_)} classes. Adapt "
                "on a batch that holds every class; predict then takes one sample at a time."
            )
        twin = self._twin_map(samples)
        if twin is not None:
            model = self._new_classifier()
            model.fit(np.concatenate(self._sources), np.concatenate(self._labels))
            return self._serve(model, [], dict.fromkeys(ids, twin))

        maps = {k: self._fit_map(samples[domains == k]) for k in ids}
        target = np.concatenate([maps[k](samples[domains == k]) for k in ids])
        trusted = self._by_recipe and plan_is_trusted(
            np.concatenate(self._sources), np.concatenate(self._labels), target, self._linear
        )
        default = default_transport(target.shape[1], sharp=trusted and not self._linear)
        moved, transports = self._move(self.transport or default, target)

        own_linear = self.classifier is None and self._linear
        keep = _unless_given(self.keep_source, self._by_recipe and not (own_linear and trusted))
        copies = [moved, self._sources] if keep and transports else [moved]
        classifier = self._new_classifier().fit(
            np.concatenate([X for copy in copies for X in copy]),
            np.concatenate(self._labels * len(copies)),
        )
        for _ in range(_unless_given(self.refits, _DEFAULT_REFITS if own_linear else 0)):
            guesses = classifier.predict(target)
            if len(np.unique(guesses)) < len(self.classes_):
                break  # a refit would forget the class that no sample was given
            classifier = self._new_classifier().fit(target, guesses)
        return self._serve(classifier, transports, maps)

    def _twin_map(self, samples: np.ndarray) -> _Map | None:
        """The map of a source of vectors that differs from ``samples`` only in class shares."""
        if self.transport is not None or self.recenter != "auto" or self._chart:
            return None
        sources = zip(self._source_maps.values(), self._sources, self._labels, strict=True)
        return next((own for own, X, y in sources if only_shares_differ(X, y, own(samples))), None)

    def _serve(self, classifier: Any, transports: list[Any], maps: dict[int, _Map]) -> Self:
        """Make ``classifier`` the one that predicts, for the targets that have these ``maps``."""
        self.classifier_, self.transports_ = classifier, transports
        self._maps = self._source_maps | maps
        self._default_map = next(iter(maps.values())) if len(maps) == 1 else None
        return self

    def _move(self, transport: Any, target: np.ndarray) -> tuple[list[np.ndarray], list[Any]]:
        """The sources in the target domain, and the transports that took them there."""
        if transport == "passthrough":
            return self._sources, []
        template = clone(transport)
        if self._chart and getattr(template, "metric", None) == "logeuclid":
            template.set_params(metric="sqeuclidean")  # the same distance, on tangent vectors
        # POT reads the label −1 as "unlabelled", so transports are given the classes' indices.
        codes = [np.searchsorted(self.classes_, labels) for labels in self._labels]
        problems: list[Any] = list(zip(self._sources, codes, strict=True))
        if isinstance(template, BarycenterTransport):
            problems = [(self._sources, codes)]

        quiet = len(problems) == 1 or not getattr(template, "progress", True)
        moved, transports = [], []
        for X, y in tqdm(problems, "Sources", delay=2, disable=quiet):
            transports.append(clone(template).fit(Xs=X, ys=y, Xt=target))
            moved.append(transports[-1].transform(Xs=X))
        return moved, transports

    def _vectors(self, X: Any, sample_domain: Any) -> np.ndarray:
        check_is_fitted(self, "classifier_")
        samples = self._check(X, "X")
        if sample_domain is None or self._maps is None:
            if self._default_map is None:
                raise ValueError("Several targets were fitted. Pass sample_domain to say which.")
            return self._default_map(samples)

        domains = _check_domains(sample_domain, len(samples))
        vectors = np.empty((len(samples), self._sources[0].shape[1]))
        for k in np.unique(domains):
            recentre = self._maps.get(k, self._default_map if k < 0 else None)
            if recentre is None:
                raise ValueError(
                    f"Domain {k} was not fitted; the ids were {[int(k) for k in self._maps]}. "
                    "Call adapt on its samples, then predict without sample_domain."
                )
            vectors[domains == k] = recentre(samples[domains == k])
        return vectors


def _unless_given(setting: Any, default: Any) -> Any:
    return default if setting == "auto" else setting


def _check_domains(sample_domain: Any, count: int) -> np.ndarray:
    if sample_domain is None:
        return np.ones(count, np.int64)
    domains = check_length(sample_domain, "sample_domain", count)
    if domains.ndim != 1 or domains.dtype.kind not in "iuf" or (domains % 1 != 0).any():
        raise ValueError(
            f"sample_domain holds {domains.dtype} values such as {domains[0]}. Give each sample a "
            "whole number: positive for a source, negative for the target."
        )
    return domains.astype(np.int64)
