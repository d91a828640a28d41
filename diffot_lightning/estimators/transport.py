"""Move one source onto one target (Algorithms 1 and 2)."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.metrics import pairwise_distances_argmin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from diffot_lightning._labels import find_classes
from diffot_lightning._tensors import check_count, check_positive
from diffot_lightning.estimators.blocks import Block, BlockPlan, pair_up
from diffot_lightning.estimators.coupling import group_lasso_plan, make_cost, rescale
from diffot_lightning.estimators.inputs import check_labels, check_memory
from diffot_lightning.estimators.space import Space
from diffot_lightning.estimators.weights import check_weights, is_uniform
from diffot_lightning.solvers import Sinkhorn, Solver

_MOST_ENTRIES = 2**28  # that all the blocks of a plan hold together: 1 GiB
_LEAST_BLOCK = 100  # rows. A smaller block is too coarse a sample of a domain


class DiffusionTransport(BaseEstimator):
    """Move source samples into the target domain, in the manner of ``ot.da``.

    Each sample goes to the mean of the target samples that it sends mass to (Equation 14).

    Parameters
    ----------
    eps : float or (float, float, float)
        The scales of the source, cross and target kernels (ε_s, ε_c, ε_t).
    reg : float, optional
        The weight of the entropy, λ, in the units of the cost after ``normalize``. Without it
        or a ``solver``, λ is a tenth of the cost's spread, which suits data in any units.
    metric : {"auto", "sqeuclidean", "logeuclid"}
        ``"logeuclid"`` takes and returns SPD matrices. ``"auto"`` goes by the input's shape.
    solver : Solver, optional
        Any solver, in place of ``Sinkhorn(reg)``.
    cost : {"diffusion", "euclidean"}
        ``"euclidean"`` is the squared distance: the paper's "OT" baseline.
    normalize : {"auto", None, "max", "median", "spread"}
        What the cost is divided by. The spread is its standard deviation once the row and
        column means are removed. ``"auto"`` leaves it alone if ``reg`` or ``solver`` is given.
    neighbors : int
        How many nearest points a sample without a class is joined to.
    class_penalty : float
        The weight η of a group lasso that draws each target sample's mass from one class.
    block_size : int or None
        With more rows than this in either domain, both are dealt into random blocks, which are
        solved one by one in float32. They shrink to keep a plan within 1 GiB. None always solves
        one dense problem.
    random_state : int, RandomState or None
        Seeds the dealing into blocks.
    progress : bool
        Whether a fit that lasts more than a few seconds shows a progress bar.

    Attributes
    ----------
    coupling_ : ndarray or BlockPlan, shape (n, m)
        The plan. In blocks it is a SciPy ``LinearOperator`` with ``sum`` and ``toarray``.
    classes_ : ndarray or None
        The source's classes. None if its labels were absent or continuous.
    matched_ : ndarray of bool, shape (n,)
        Which source samples send mass. Any other moves as its nearest matched sample does.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from sklearn.svm import SVC
    >>> Xs, ys = make_blobs(60, centers=[(0, 0), (8, 0)], random_state=0)
    >>> Xt, yt = make_blobs(60, centers=[(5, 4), (13, 4)], random_state=1)
    >>> transport = DiffusionTransport().fit(Xs=Xs, ys=ys, Xt=Xt)
    >>> SVC().fit(transport.transform(Xs=Xs), ys).score(Xt, yt)
    1.0
    """

    def __init__(
        self,
        *,
        eps: Any = (0.2, 1.0, 0.2),
        reg: float | None = None,
        metric: str = "auto",
        solver: Solver | None = None,
        cost: str = "diffusion",
        normalize: str | None = "auto",
        neighbors: int = 3,
        class_penalty: float = 0.0,
        block_size: int | None = 2500,
        random_state: Any = 0,
        progress: bool = True,
    ) -> None:
        self.eps = eps
        self.reg = reg
        self.metric = metric
        self.solver = solver
        self.cost = cost
        self.normalize = normalize
        self.neighbors = neighbors
        self.class_penalty = class_penalty
        self.block_size = block_size
        self.random_state = random_state
        self.progress = progress

    def fit(
        self, Xs: Any = None, ys: Any = None, Xt: Any = None, sample_weight: Any = None
    ) -> Self:
        """Find the plan.

        Parameters
        ----------
        Xs, Xt : array-like, shapes (n, d) and (m, d), or (n, c, c) and (m, c, c)
            The source and the target.
        ys : array-like, shape (n,), optional
            The source's labels. Without classes, the source's walk goes to neighbours.
        sample_weight : array-like, shape (n,), optional
            Each source sample's mass, in any unit.
        """
        space, (source, target) = Space.fit({"Xs": Xs, "Xt": Xt}, self.metric)
        labels = None if ys is None else check_labels(ys, "ys", len(source)).copy()
        classes, codes = find_classes(labels, source)
        self.coupling_ = self._couple(
            source, codes, target, check_weights(sample_weight, len(source))
        )
        self.classes_ = classes
        self._space, self._source, self._target, self._labels = space, source, target, labels

        self._moved, self.matched_ = plan_means(self.coupling_, target)
        if not self.matched_.all():
            self._moved[~self.matched_] = self._follow(source[~self.matched_])
        return self

    def transform(self, Xs: Any = None) -> np.ndarray:
        """Return ``Xs``, by default the fitted source, in the target domain.

        A sample that was not fitted moves by the same step as the nearest one that was.
        """
        check_is_fitted(self)
        rows = self._source if Xs is None else self._space.to_vectors(Xs, "Xs")
        fitted = np.array_equal(rows, self._source)
        return self._space.to_samples(self._moved if fitted else self._follow(rows))

    def fit_transform(self, Xs: Any = None, ys: Any = None, Xt: Any = None) -> np.ndarray:
        """Fit, and return the source in the target domain."""
        return self.fit(Xs, ys, Xt).transform()

    def transform_labels(self, ys: Any = None) -> np.ndarray:
        """Carry the source's labels, by default the fitted ones, to the target's samples.

        Returns
        -------
        ndarray, shape (m, classes) or (m,)
            The share of each sample's mass that comes from each class, in sorted order; or the
            mean of continuous labels. A sample with no mass copies its nearest one with some.
        """
        check_is_fitted(self)
        labels = self._labels if ys is None else check_labels(ys, "ys", len(self._source))
        if labels is None:
            raise ValueError("There are no labels to carry. Pass ys here or to fit.")
        classes, codes = find_classes(labels, self._source)
        values = labels.astype(float) if classes is None else np.eye(len(classes))[codes]
        carried, reached = plan_means(self.coupling_.T, values.reshape(len(values), -1))
        if not reached.all():
            nearest = _nearest(self._target[~reached], self._target[reached])
            carried[~reached] = carried[reached][nearest]
        return carried.reshape(-1, *values.shape[1:])

    def _follow(self, rows: np.ndarray) -> np.ndarray:
        """Move each row as the nearest matched source sample moves."""
        nearest = np.flatnonzero(self.matched_)[_nearest(rows, self._source[self.matched_])]
        return rows - self._source[nearest] + self._moved[nearest]

    def _couple(
        self, source: np.ndarray, codes: Any, target: np.ndarray, weights: np.ndarray
    ) -> Any:
        solver, normalize = self._solver_and_units(codes)
        price = make_cost(self.cost, self.eps, self.neighbors)

        def solve(xs: np.ndarray, classes: Any, xt: np.ndarray, mass: np.ndarray) -> np.ndarray:
            a = None if is_uniform(mass) else mass / mass.sum()
            ys: Any = None if classes is None else torch.from_numpy(classes)
            cost = rescale(price(torch.from_numpy(xs), ys, torch.from_numpy(xt)), normalize)
            if self.class_penalty:
                return group_lasso_plan(cost, ys, solver, self.class_penalty, a).numpy()
            return (solver(cost) if a is None else solver(cost, a)).matrix.numpy()

        n, m = len(source), len(target)
        if self.block_size is not None:
            check_count("block_size", self.block_size, least=2)
        if self.block_size is None or max(n, m) <= self.block_size:
            check_memory(n, m, source.itemsize, "Set block_size=2500 to solve it in blocks.")
            return solve(source, codes, target, weights)

        strata = np.zeros(n) if codes is None else codes
        size = min(self.block_size, max(_MOST_ENTRIES // max(n, m), _LEAST_BLOCK))
        pairs = pair_up(strata, m, size, check_random_state(self.random_state))
        shape = len(pairs[0][0]), len(pairs[0][1])
        check_memory(*shape, 4, "Lower block_size, or subsample.", blocks=len(pairs))
        centre, blocks = source.mean(0), []
        for rows, columns in tqdm(pairs, "Transport", delay=2, disable=not self.progress):
            xs, xt = ((X - centre).astype(np.float32) for X in (source[rows], target[columns]))
            matrix = solve(xs, None if codes is None else codes[rows], xt, weights[rows])
            matrix *= weights[rows].mean() / weights.mean() / len(pairs)
            blocks.append(Block(rows, columns, matrix))
        return BlockPlan(blocks, (n, m))

    def _solver_and_units(self, codes: Any) -> tuple[Any, str | None]:
        if self.solver is not None and self.reg is not None:
            raise ValueError(f"Pass reg={self.reg!r} or solver={self.solver!r}, not both.")
        if self.solver is not None and not callable(self.solver):
            raise ValueError(
                f"solver is {self.solver!r}. Pass one from diffot_lightning.solvers, such as "
                "Exact() or Unbalanced(reg, tau)."
            )
        solver = self.solver or (
            Sinkhorn(0.1, tol=1e-3) if self.reg is None else Sinkhorn(self.reg)
        )
        check_positive("class_penalty", self.class_penalty, or_zero=True)
        if self.class_penalty and (codes is None or not isinstance(solver, Sinkhorn)):
            raise ValueError("class_penalty needs classes in ys, and the Sinkhorn solver.")
        if self.normalize != "auto":
            return solver, self.normalize
        return solver, "spread" if self.solver is None and self.reg is None else None


def plan_means(plan: Any, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average ``values`` with each row of ``plan`` as weights, and say which rows have any."""
    mass = plan.sum(1)
    # Below the second bound, products with the plan would lose their digits to underflow.
    matched = mass > max(1e-12 * mass.max(), 1e4 * np.finfo(mass.dtype).tiny)
    if not matched.any():
        raise ValueError("The plan moves no mass. Raise the solver's tau, or normalize the cost.")
    # In the plan's precision, so that it is not copied; about the centre, so that this is safe.
    centre = values.mean(0)
    totals = plan @ (values - centre).astype(plan.dtype, copy=False)
    return centre + totals / np.where(matched, mass, 1)[:, None], matched


def _nearest(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    centre = among.mean(0)
    return pairwise_distances_argmin(rows - centre, among - centre)
