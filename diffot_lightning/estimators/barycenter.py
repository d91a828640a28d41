"""Move several sources onto one target by way of their Wasserstein barycenter."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from tqdm import trange

from diffot_lightning._labels import find_classes
from diffot_lightning._tensors import check_choice, check_count, check_positive
from diffot_lightning.estimators.coupling import make_cost, rescale
from diffot_lightning.estimators.inputs import check_labels, check_memory
from diffot_lightning.estimators.space import Space
from diffot_lightning.estimators.transport import DiffusionTransport
from diffot_lightning.solvers import Sinkhorn


class BarycenterTransport(BaseEstimator):
    """Wasserstein barycenter transport (Montesuma and Mboula, 2021), and Diffusion-WBT.

    The barycenter has one point for each source sample, with that sample's label. Each iteration
    moves every point to the mean of its projections onto the sources, which all weigh the same.
    The barycenter is then carried to the target as by :class:`DiffusionTransport`.

    Parameters
    ----------
    cost : {"diffusion", "euclidean"}
        Diffusion-WBT or WBT.
    barycenter_eps, barycenter_reg, barycenter_normalize
        Between the sources and the barycenter: the kernels' scales, the entropy's weight (ε_b in
        WBT, λ^b in Diffusion-OT) and what the cost is divided by.
    eps, reg, normalize, class_penalty
        From the barycenter to the target, as in :class:`DiffusionTransport`. WBT calls ``reg`` ε
        and ``class_penalty`` η. ``"auto"`` divides by the maximum when ``reg`` is given. The
        default scales are narrow: a wide source kernel gives all the points of a class nearly the
        same cost, so the plan no longer tells them apart.
    max_iter : int
        The most iterations, N_max.
    tol : float
        Stop once an iteration's summed squared displacement is at most this, δ.
    class_constraint : bool
        Whether a point is projected only onto samples of its own class.
    init : {"sources", "noise"}
        Start each point at its own sample or, as WBT was published, at its class's mean plus
        standard normal noise. The noise suits only features of about unit size.
    metric : {"auto", "sqeuclidean", "logeuclid"}
        ``"logeuclid"`` takes and returns SPD matrices. ``"auto"`` goes by the input's shape.
    random_state : int, RandomState or None
        Seeds the noise.
    progress : bool
        Whether a fit that lasts more than a few seconds shows a progress bar.

    Attributes
    ----------
    barycenter_ : ndarray, shape (N, d) or (N, c, c)
        One point for each sample of the stacked sources.
    labels_ : ndarray, shape (N,)
        Their labels. Continuous labels are averaged along with the points.
    coupling_ : ndarray, shape (N, m)
        The plan from the barycenter to the target.
    n_iter_ : int
        How many iterations ran.
    displacement_ : float
        The last iteration's summed squared displacement.
    """

    def __init__(
        self,
        *,
        cost: str = "diffusion",
        barycenter_eps: Any = (0.01, 0.3, 0.01),
        barycenter_reg: float = 1e-3,
        barycenter_normalize: str | None = "max",
        eps: Any = (0.01, 0.2, 0.01),
        reg: float | None = None,
        normalize: str | None = "auto",
        class_penalty: float = 0.0,
        max_iter: int = 1,
        tol: float = 1.0,
        class_constraint: bool = True,
        init: str = "sources",
        metric: str = "auto",
        random_state: Any = 0,
        progress: bool = True,
    ) -> None:
        self.cost = cost
        self.barycenter_eps = barycenter_eps
        self.barycenter_reg = barycenter_reg
        self.barycenter_normalize = barycenter_normalize
        self.eps = eps
        self.reg = reg
        self.normalize = normalize
        self.class_penalty = class_penalty
        self.max_iter = max_iter
        self.tol = tol
        self.class_constraint = class_constraint
        self.init = init
        self.metric = metric
        self.random_state = random_state
        self.progress = progress

    def fit(self, Xs: Any = None, ys: Any = None, Xt: Any = None) -> Self:
        """Find the barycenter and its plan to the target.

        Parameters
        ----------
        Xs, ys : lists
            For each source, its samples, of shape (n_k, d) or (n_k, c, c), and their labels.
        Xt : array-like, shape (m, d) or (m, c, c)
            The target.
        """
        check_count("max_iter", self.max_iter)
        check_positive("barycenter_reg", self.barycenter_reg)
        check_positive("tol", self.tol, or_zero=True)
        check_choice("init", self.init, ("sources", "noise"))
        if Xs is None or ys is None or not 0 < len(Xs) == len(ys) or np.isscalar(next(iter(ys))):
            raise ValueError(
                "Xs and ys must be lists of equal length, with one array for each source. For "
                "one source, pass Xs=[X] and ys=[y], or use DiffusionTransport."
            )
        domains = {f"Xs[{k}]": X for k, X in enumerate(Xs)} | {"Xt": Xt}
        space, (*sources, target) = Space.fit(domains, self.metric)
        sizes = [len(X) for X in sources]
        labels = np.concatenate([check_labels(y, f"ys[{k}]", sizes[k]) for k, y in enumerate(ys)])
        rival = max(*sizes, len(target))
        check_memory(sum(sizes), rival, 8, "Subsample, or use TransportClassifier's default.")

        stacked = np.concatenate(sources)
        points, self.labels_ = self._iterate(stacked, labels, sizes)
        self._last_leg = DiffusionTransport(
            cost=self.cost,
            eps=self.eps,
            reg=self.reg,
            normalize="max" if self.normalize == "auto" and self.reg else self.normalize,
            class_penalty=self.class_penalty,
            block_size=None,
        ).fit(points, self.labels_, target)
        self._space, self._stacked = space, stacked
        self.barycenter_, self.coupling_ = space.to_samples(points), self._last_leg.coupling_
        self.classes_ = self._last_leg.classes_
        return self

    def transform(self, Xs: Any = None) -> np.ndarray:
        """Return the barycenter in the target domain, to be trained on with ``labels_``.

        ``Xs`` may only be the fitted sources: the barycenter defines no map for other samples.
        """
        check_is_fitted(self)
        if Xs is not None:
            listed = isinstance(Xs, list | tuple) and np.ndim(Xs[0]) > len(self._space.shape)
            rows = [self._space.to_vectors(X, "Xs") for X in (Xs if listed else [Xs])]
            if not np.array_equal(np.concatenate(rows), self._stacked):
                raise ValueError(
                    "Xs is not the fitted sources, and a barycenter stands only for those. Fit "
                    "again, or use DiffusionTransport, which also moves unseen samples."
                )
        return self._space.to_samples(self._last_leg.transform())

    def fit_transform(self, Xs: Any = None, ys: Any = None, Xt: Any = None) -> np.ndarray:
        """Fit, and return the barycenter in the target domain."""
        return self.fit(Xs, ys, Xt).transform()

    def transform_labels(self) -> np.ndarray:
        """Carry ``labels_`` to the target, as :meth:`DiffusionTransport.transform_labels` does."""
        check_is_fitted(self)
        return self._last_leg.transform_labels()

    def _iterate(
        self, stacked: np.ndarray, labels: np.ndarray, sizes: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the barycenter's points and labels."""
        classes, indices = find_classes(labels, stacked)
        codes = None if classes is None else torch.from_numpy(indices)
        samples = torch.from_numpy(stacked)
        points = self._start(samples, codes)
        # Continuous labels ride along as further columns.
        width = samples.shape[1]
        values = samples
        if classes is None:
            values = torch.cat([samples, torch.tensor(labels).reshape(len(labels), -1)], 1)
        sources = torch.arange(len(samples)).split(sizes)
        solver = Sinkhorn(self.barycenter_reg, tol=1e-3)

        for done in trange(self.max_iter, desc="Barycenter", delay=2, disable=not self.progress):
            total, count = torch.zeros_like(values), torch.zeros_like(values[:, :1])
            for source in sources:
                own = None if codes is None else codes[source]
                cost = self._cost(samples[source], own, points, codes)
                for rows, columns in self._groups(own, codes):
                    plan = solver(cost[rows][:, columns]).matrix.T.to(values)
                    total[columns] += plan @ values[source[rows]] / plan.sum(1, keepdim=True)
                    count[columns] += 1
            means = total / count
            before, points = points, means[:, :width].to(samples)
            self.n_iter_, self.displacement_ = done + 1, float((points - before).square().sum())
            if self.displacement_ <= self.tol:
                break
        if classes is None:
            labels = means[:, width:].numpy().reshape(labels.shape)
        return points.numpy(), labels

    def _start(self, samples: Tensor, codes: Tensor | None) -> Tensor:
        if self.init == "sources":
            return samples
        if codes is None:
            raise ValueError("init='noise' starts from class means, but ys is continuous.")
        means = torch.stack([samples[codes == code].mean(0) for code in codes.unique()])
        noise = check_random_state(self.random_state).standard_normal(samples.shape)
        return means[codes] + torch.from_numpy(noise).to(samples)

    def _cost(
        self, source: Tensor, own: Tensor | None, points: Tensor, codes: Tensor | None
    ) -> Tensor:
        cost = make_cost(self.cost, self.barycenter_eps)(source, own, points, codes)
        return rescale(cost, self.barycenter_normalize)

    def _groups(self, own: Tensor | None, codes: Tensor | None) -> list[tuple[Any, Any]]:
        """The rows and columns of each problem to solve between a source and the barycenter.

        Forbidding pairs of different classes splits the problem into one for each class. Solved
        apart they are smaller, and stay feasible when the sources' class shares differ.
        """
        if own is None or codes is None or not self.class_constraint:
            return [(slice(None), slice(None))]
        return [
            (torch.where(own == code)[0], torch.where(codes == code)[0]) for code in own.unique()
        ]
