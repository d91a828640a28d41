"""The methods of section 5.3, each a function from some sources and a target to predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from pyriemann.classification import MDM
from pyriemann.geometry.base import invsqrtm
from pyriemann.geometry.mean import mean_riemann
from pyriemann.spatialfilters import CSP
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from diffot_lightning.estimators import BarycenterTransport, DiffusionTransport, TransportClassifier
from diffot_lightning.estimators.spd import Recentring
from diffot_lightning.replication.protocols import peers

TITLES = {
    "source-only": "Source only",
    "csp-lda": "CSP-LDA",
    "ra-mdrm": "RA-MDRM",
    "ea-csp-lda": "EA-CSP-LDA",
    "coral": "CORAL",
    "sa": "SA",
    "tca": "TCA",
    "ot": "OT",
    "ot-reg": "OT-reg",
    "diffusion-ot": "Diffusion-OT",
    "wbt": "WBT",
    "diffusion-wbt": "Diffusion-WBT",
}
_SUBSPACE = 20  # the components that SA and TCA keep


@dataclass(frozen=True)
class Domain:
    """One subject's session. Its alignments are computed once, however many pairs it is in."""

    covs: np.ndarray
    y: np.ndarray

    @cached_property
    def tangent(self) -> np.ndarray:
        """Equations 16 and 15."""
        return Recentring.fit(self.covs)(self.covs)

    @cached_property
    def riemann_aligned(self) -> np.ndarray:
        """Whitened by the Riemannian mean (Zanini et al., 2017)."""
        root = invsqrtm(mean_riemann(self.covs))
        return root @ self.covs @ root

    @cached_property
    def euclid_aligned(self) -> np.ndarray:
        """Whitened by the arithmetic mean (He and Wu, 2019)."""
        root = invsqrtm(self.covs.mean(0))
        return root @ self.covs @ root


@dataclass(frozen=True)
class Settings:
    """The paper's settings for one task. ``baseline_reg`` is the λ of OT and OT-reg."""

    eps: Sequence[float]
    reg: float
    baseline_reg: float
    C: float = 1.0
    barycenter_eps: Sequence[float] = (0.01, 0.3, 0.01)


Method = Callable[[Sequence[Domain], Domain], np.ndarray]


def make_method(name: str, settings: Settings, **reading: Any) -> Method:
    """One of ``TITLES``. ``reading`` overrides settings of the barycenter."""
    csp = make_pipeline(CSP(nfilter=6), LinearDiscriminantAnalysis())
    classic = {
        "csp-lda": (csp, "covs"),
        "ea-csp-lda": (csp, "euclid_aligned"),
        "ra-mdrm": (MDM(), "riemann_aligned"),
    }
    if name in classic:
        return partial(_pooled, *classic[name])
    svm = SVC(kernel="linear", C=settings.C)
    if name in ("coral", "sa", "tca"):
        return partial(_through_skada, name, svm)

    wbt = partial(BarycenterTransport, barycenter_reg=0.02, reg=settings.reg, **reading)
    plain = partial(
        DiffusionTransport, cost="euclidean", reg=settings.baseline_reg, normalize="median"
    )
    transports = {
        "source-only": "passthrough",
        "ot": plain(),
        # At the paper's η = 10, POT's class penalties underflow and predict one class.
        "ot-reg": plain(class_penalty=10),
        "diffusion-ot": DiffusionTransport(eps=settings.eps, reg=settings.reg),
        "wbt": wbt(cost="euclidean"),
        "diffusion-wbt": wbt(eps=settings.eps, barycenter_eps=settings.barycenter_eps),
    }
    return partial(adapted, TransportClassifier(transports[name], svm), "tangent")


def _stack(sources: Sequence[Domain], view: str) -> tuple[np.ndarray, np.ndarray]:
    X = np.concatenate([getattr(source, view) for source in sources])
    return X, np.concatenate([source.y for source in sources])


def _pooled(model: Any, view: str, sources: Sequence[Domain], target: Domain) -> np.ndarray:
    return model.fit(*_stack(sources, view)).predict(getattr(target, view))


def adapted(
    model: TransportClassifier, view: str, sources: Sequence[Domain], target: Domain
) -> np.ndarray:
    """Fit ``model`` on the named attribute of all domains, and predict the target."""
    (X, y), Xt = _stack(sources, view), getattr(target, view)
    domain = np.repeat([*range(1, len(sources) + 1), -1], [len(d.y) for d in (*sources, target)])
    model.fit(np.concatenate([X, Xt]), np.r_[y, np.full(len(Xt), y[0])], domain)
    return model.predict(Xt)


def _through_skada(name: str, svm: SVC, sources: Sequence[Domain], target: Domain) -> np.ndarray:
    (X, y), Xt = _stack(sources, "tangent"), target.tangent
    skada, components = peers.skada(), min(_SUBSPACE, *X.shape, len(Xt))
    adapter = {
        "coral": skada.CORALAdapter(),
        "sa": skada.SubspaceAlignmentAdapter(components, random_state=0),
        "tca": skada.TransferComponentAnalysisAdapter("linear", components),
    }[name]
    X, Xt = peers.through(adapter, X, Xt)
    return svm.fit(X, y).predict(Xt)
