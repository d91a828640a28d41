"""What the classifier and the regressor share: inputs, domains and predictions."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from diffot_lightning._labels import missing
from diffot_lightning._tensors import check_choice
from diffot_lightning.estimators.domains import (
    TARGET,
    Labelled,
    Target,
    decode,
    known_rows,
    on_target,
    read_domains,
    read_labels,
    refuse_encoded,
    refuse_masked,
)
from diffot_lightning.estimators.frames import Map
from diffot_lightning.estimators.inputs import (
    check_columns,
    check_labels,
    check_samples,
    check_shape,
    column_names,
    from_torch,
)
from diffot_lightning.estimators.spd import check_covariances, covariances_like
from diffot_lightning.estimators.weights import check_weights, resample

ROUTED: Any = {"sample_domain": True}
_FROM_MOABB = ("subjects", "X_target_unlabeled", "X_target_labeled", "y_target_labeled")
_BATCH_NUMBERS = 2**22  # of the input, mapped and predicted at once


class NotAdaptedWarning(UserWarning):
    """A model is being evaluated on a domain that it was never shown."""


class Adapter(BaseEstimator):
    """Reads sources and targets, and sends each sample to the map of its domain.

    Subclasses learn: ``_learn`` from the sources, and ``_adapt_to`` targets.
    """

    __metadata_request__fit: ClassVar = ROUTED | dict.fromkeys(_FROM_MOABB, True)
    __metadata_request__predict: ClassVar = ROUTED
    __metadata_request__score: ClassVar = ROUTED

    transport: Any
    recenter: str | bool
    keep_source: str | bool
    target_domain: Any
    use_target_labels: bool
    adapt_on_predict: bool

    #: Whether labels may have several columns.
    _outputs: ClassVar = False
    _is_clone = False
    #: The map of each domain that was fitted, and of samples that come with no id.
    _maps: dict[Any, Map]
    _default_map: Map | None

    def __sklearn_clone__(self) -> Self:
        twin = super().__sklearn_clone__()
        # Cross-validation works on clones, and gives nobody the chance to call adapt on them.
        twin._is_clone = True
        return twin

    def fit(
        self,
        X: Any,
        y: Any,
        sample_domain: Any = None,
        sample_weight: Any = None,
        *,
        subjects: Any = None,
        X_target_unlabeled: Any = None,
        X_target_labeled: Any = None,
        y_target_labeled: Any = None,
    ) -> Self:
        """Learn from the sources, and adapt to the target if there is one.

        Parameters
        ----------
        X : array-like, shape (n, d) or (n, c, c)
            The samples of all domains.
        y : array-like, shape (n,)
            Their labels. Unless ``use_target_labels`` is set, entries on target rows are ignored,
            whatever they hold. With ``target_domain`` and no ``sample_domain``, they are
            pyRiemann's ``"domain/label"``.
        sample_domain : array-like, shape (n,), optional
            Each sample's domain, as a whole number or a name. Negative ids are the target, unless
            ``target_domain`` names it. By default all samples are one source. With no target,
            call :meth:`adapt` later.
        sample_weight : array-like, shape (n,), optional
            How much each sample counts, in its domain's mean, in the plan and in training.
        subjects : array-like, shape (n,), optional
            MOABB's name for ``sample_domain``.
        X_target_unlabeled, X_target_labeled, y_target_labeled : array-like, optional
            A target given apart from ``X``, as MOABB gives it.
        """
        self._check_settings()
        samples = self._check(X, "X", reset=True)
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        if subjects is not None and sample_domain is not None:
            raise ValueError("Pass sample_domain or subjects, not both: they mean the same.")
        labels = read_labels(y, len(samples), outputs=self._outputs)
        labels, domains = self._read_domains(
            labels, subjects if sample_domain is None else sample_domain
        )
        weights = check_weights(sample_weight, len(samples))
        aimed = on_target(domains, self.target_domain)
        if aimed.all():
            raise ValueError(
                "Every sample is the target: sample_domain is negative throughout, or "
                "target_domain names every domain. Give the sources ids of their own."
            )

        rows = ~aimed & (weights > 0)
        if not rows.any():
            raise ValueError("Every source's sample_weight is zero. Give some a positive weight.")
        apart = self._given_apart(X_target_unlabeled, X_target_labeled, y_target_labeled, samples)
        if apart and aimed.any():
            raise ValueError("The target was given both among X and apart from it. Choose one.")
        blank = missing(labels[rows]).any()
        if blank and len(np.unique(domains[rows])) > 1:
            raise ValueError(
                "y has NaN, infinity or None on a source. Label every source sample. If those rows "
                "are the target, give them a negative sample_domain, or name it in target_domain."
            )
        pooled = Labelled(samples[rows], self._check_labels(labels[rows], "y"), weights[rows])
        refuse_masked(pooled.y, domains[rows], bool(apart) or bool(aimed.any()))
        sources = {k: pooled[domains[rows] == k] for k in np.unique(domains[rows]).tolist()}

        targets = {TARGET: apart} if apart else {}
        for k in np.unique(domains[aimed & (weights > 0)]).tolist():
            own = np.flatnonzero((domains == k) & (weights > 0))
            known = None
            if self.use_target_labels:
                known = self._known(samples[own], labels[own], weights[own], pooled.y)
            targets[k] = Target(samples[own[resample(weights[own])]], known)
        self._source_labels = pooled.y
        self._learn(sources, serve=not targets)
        self.adapted_ = False
        return self._adapt(targets) if targets else self

    def adapt(self, X_target: Any, y_target: Any = None) -> Self:
        """Adapt to the samples of a new subject or recording.

        This starts again from the sources, so nothing of an earlier target remains.

        Parameters
        ----------
        X_target : array-like, shape (m, d) or (m, c, c)
            The target.
        y_target : array-like, shape (m,), optional
            Real labels for some of its samples, and None or NaN for the others. Among classes, −1
            marks a sample without a label too, unless the sources have that class.
        """
        check_is_fitted(self)
        self._check_settings()
        samples, known = self._check(X_target, "X_target"), None
        if y_target is not None:
            labels = read_labels(y_target, len(samples), outputs=self._outputs)
            known = self._known(samples, labels, np.ones(len(samples)), self._source_labels)
        return self._adapt({TARGET: Target(samples, known)})

    def _learn(self, sources: dict[Any, Labelled], *, serve: bool) -> None:
        """Learn from the sources. With ``serve``, also get ready to predict with no target."""
        raise NotImplementedError

    def _adapt_to(self, targets: dict[Any, Target]) -> dict[Any, Map]:
        """Get ready to predict these targets, and return the map of each."""
        raise NotImplementedError

    def _check_labels(self, labels: np.ndarray, name: str) -> np.ndarray:
        return check_labels(labels, name, len(labels))

    def _known(
        self, X: np.ndarray, y: np.ndarray, weights: np.ndarray, source_labels: np.ndarray
    ) -> Labelled | None:
        known = known_rows(X, y, weights, None)
        return known and Labelled(known.X, self._check_labels(known.y, "y"), known.weights)

    def _check_settings(self) -> None:
        check_choice("recenter", self.recenter, ("auto", True, False))
        check_choice("keep_source", self.keep_source, ("auto", True, False))
        check_choice("use_target_labels", self.use_target_labels, (True, False))
        check_choice("adapt_on_predict", self.adapt_on_predict, (True, False))
        transport = self.transport
        if transport not in (None, "passthrough") and (
            not hasattr(transport, "transform") or hasattr(transport, "predict")
        ):
            raise ValueError(
                f"transport is {transport!r}. Pass a DiffusionTransport, a BarycenterTransport or "
                f"'passthrough'; a {self.__sklearn_tags__().estimator_type} is the second argument."
            )

    def _check(self, X: Any, name: str, *, reset: bool = False) -> np.ndarray:
        samples, columns = check_samples(X, name), column_names(X)
        if reset:
            self._shape, self._columns = samples.shape[1:], columns
        if samples.ndim == 3 or len(self._shape) == 2:
            check_shape(samples, name, self._shape)
        # scikit-learn compares the columns in its usual words, but only if their names are text.
        named = columns and all(isinstance(column, str) for column in columns)
        if not named:
            check_columns(X, name, self._columns)
        validate_data(self, X if named else samples, reset=reset, skip_check_array=True)
        check_columns(X, name, self._columns)
        return check_covariances(samples, name) if samples.ndim == 3 else samples

    def _read_domains(self, y: np.ndarray, sample_domain: Any) -> tuple[np.ndarray, np.ndarray]:
        self._encoded = False
        if sample_domain is None and self.target_domain is not None and (decoded := decode(y)):
            self._encoded = True
            return decoded
        if sample_domain is None:
            refuse_encoded(y)
        return y, read_domains(sample_domain, len(y))

    def _given_apart(self, plain: Any, X: Any, y: Any, sources: np.ndarray) -> Target | None:
        """The target that came as MOABB's arguments."""
        if (X is None) != (y is None):
            raise ValueError("Pass X_target_labeled and y_target_labeled together.")
        given = {"X_target_unlabeled": plain, "X_target_labeled": X}
        parts = [
            self._check(covariances_like(values, name, sources), name)
            for name, values in given.items()
            if values is not None
        ]
        known = None
        if X is not None:
            labels = check_labels(y, "y_target_labeled", len(parts[-1]))
            known = Labelled(parts[-1], labels, np.ones(len(labels)))
        return Target(np.concatenate(parts), known) if parts else None

    def _adapt(self, targets: dict[Any, Target]) -> Self:
        maps = self._adapt_to(targets)
        self._maps = self._source_maps | maps
        self._default_map = next(iter(maps.values())) if len(maps) == 1 else None
        self.adapted_ = True
        return self

    @property
    def _source_maps(self) -> dict[Any, Map]:
        raise NotImplementedError

    def _truth(self, y: Any) -> Any:
        """The labels that ``score`` compares with: decoded, if ``fit`` decoded its own."""
        y = from_torch(y)
        decoded = decode(np.asarray(y)) if self._encoded else None
        return decoded[0] if decoded else y

    def _apply(
        self, output: Callable[[Self, np.ndarray], np.ndarray], X: Any, sample_domain: Any
    ) -> np.ndarray:
        """Call ``output`` on each domain's vectors, with the model that serves that domain."""
        check_is_fitted(self)
        samples = self._check(X, "X")

        def run(rows: np.ndarray, k: Any) -> np.ndarray:
            model, own = self._serving(rows, k)
            batches = gen_batches(len(rows), max(_BATCH_NUMBERS // rows[0].size, 1))
            return np.concatenate([output(model, own(rows[batch])) for batch in batches])

        if sample_domain is None:
            return run(samples, None)
        ids, codes = np.unique(read_domains(sample_domain, len(samples)), return_inverse=True)
        parts = [run(samples[codes == code], k) for code, k in enumerate(ids.tolist())]
        return np.concatenate(parts)[np.argsort(np.argsort(codes, kind="stable"))]

    def _serving(self, samples: np.ndarray, k: Any) -> tuple[Self, Map]:
        """The model and the map for samples of domain ``k``, which is None if it was not given."""
        fitted = {str(known): own for known, own in self._maps.items()}
        if k is not None and str(k) in fitted:
            return self, fitted[str(k)]
        the_target = k is None or (self.adapted_ and isinstance(k, int) and k < 0)
        if self.adapt_on_predict or not the_target:
            try:
                twin = copy.copy(self)._adapt({TARGET: Target(samples)})
            except ValueError as error:
                if the_target:
                    raise
                raise ValueError(
                    f"Domain {k} was not fitted; the ids were {list(self._maps)}. {error}"
                ) from error
            return twin, twin._maps[TARGET]
        if self._default_map is None:
            raise ValueError("Several targets were fitted. Pass sample_domain to say which.")
        if self._is_clone and not self.adapted_ and self.transport != "passthrough":
            warnings.warn(
                f"This {type(self).__name__} has seen no target, so it predicts without adapting. "
                "In cross-validation, pass adapt_on_predict=True; in MOABB, choose a cs_mode with "
                "target data. For a baseline that does not adapt, pass transport='passthrough'.",
                NotAdaptedWarning,
                stacklevel=5,
            )
        return self, self._default_map
