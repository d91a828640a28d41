import pickle

import numpy as np
import ot
import pandas as pd
import pytest
import torch
from pyriemann.geometry.distance import pairwise_distance
from pyriemann.geometry.mean import mean_logeuclid
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from diffot_lightning.estimators import DiffusionTransport
from diffot_lightning.geometry import diffusion_cost
from diffot_lightning.solvers import Exact, Partial, Sinkhorn, Unbalanced


def sinkhorn(cost, reg):
    return ot.sinkhorn([], [], cost, reg, method="sinkhorn_log", numItermax=20000, stopThr=1e-9)


def test_it_is_the_barycentric_map_of_pots_plan_on_the_diffusion_cost(blobs):
    Xs, ys, Xt, _ = blobs
    transport = DiffusionTransport(eps=(0.5, 1, 2), reg=0.05).fit(Xs=Xs, ys=ys, Xt=Xt)
    plan = sinkhorn(diffusion_cost(Xs, ys, Xt, eps=(0.5, 1, 2)), 0.05)
    assert np.abs(transport.coupling_ - plan).sum() < 1e-3
    np.testing.assert_allclose(transport.transform(Xs=Xs), len(Xs) * plan @ Xt, atol=2e-3)


@pytest.mark.parametrize("normalize", [None, "max", "median"])
def test_the_euclidean_cost_equals_pot_on_seen_and_unseen_rows(blobs, normalize):
    Xs, ys, Xt, _ = blobs
    reg = 0.1 if normalize else 40
    ours = DiffusionTransport(cost="euclidean", reg=reg, normalize=normalize).fit(Xs, ys, Xt)
    theirs = ot.da.SinkhornTransport(reg, norm=normalize, out_of_sample_map="ferradans")
    theirs.fit(Xs=Xs, Xt=Xt)
    for rows in (Xs, Xs[:7] + 0.3):
        np.testing.assert_allclose(ours.transform(Xs=rows), theirs.transform(Xs=rows), atol=2e-3)


def test_the_class_penalty_equals_pots_group_lasso(blobs):
    Xs, ys, Xt, _ = blobs
    cost = ot.dist(Xs, Xt)
    a, b, cost = ot.unif(45), ot.unif(60), cost / cost.max()
    theirs = ot.da.sinkhorn_l1l2_gl(a, ys, b, cost, 0.05, eta=1, numItermax=100)
    ours = DiffusionTransport(cost="euclidean", reg=0.05, normalize="max", class_penalty=1)
    assert np.abs(sinkhorn(cost, 0.05) - theirs).sum() > 0.05
    assert np.abs(ours.fit(Xs, ys, Xt).coupling_ - theirs).sum() < 0.005


@pytest.mark.parametrize(
    "solver", [None, Exact(), Sinkhorn(0.02), Unbalanced(0.02, 1), Partial(0.9), Partial(0.9, 0.02)]
)
def test_every_solver_carries_the_labels_across(blobs, solver):
    Xs, ys, Xt, yt = blobs
    transport = DiffusionTransport(solver=solver).fit(Xs, np.array(["a", "b", "c"])[ys], Xt - 8)
    shares = transport.transform_labels()
    np.testing.assert_allclose(shares.sum(1), 1)
    assert list(transport.classes_) == ["a", "b", "c"]
    assert (shares.argmax(1) == yt).mean() > 0.95


def test_a_row_without_mass_follows_its_nearest_matched_row(blobs):
    Xs, ys, Xt, _ = blobs
    transport = DiffusionTransport(solver=Partial(0.4)).fit(Xs + 100, ys, Xt + 100)
    steps, matched = transport.transform() - (Xs + 100), transport.matched_
    assert 10 < (~matched).sum() < 35
    np.testing.assert_array_equal(matched, transport.coupling_.sum(1) > 1e-12)
    nearest = ot.dist(Xs[~matched], Xs[matched]).argmin(1)
    np.testing.assert_allclose(steps[~matched], steps[matched][nearest])


def test_matrices_move_to_weighted_log_euclidean_means(subject, covs):
    (source, ys), (target, _) = subject(0, 14), subject(1, 10)
    Cs, Ct = covs(source), covs(target)
    transport = DiffusionTransport(cost="euclidean", reg=2, metric="logeuclid").fit(Cs, ys, Ct)
    plan = sinkhorn(pairwise_distance(Cs, Ct, metric="logeuclid", squared=True), 2)
    wanted = [mean_logeuclid(Ct, sample_weight=row) for row in plan]
    np.testing.assert_allclose(transport.transform(Xs=Cs), wanted, rtol=1e-3, atol=1e-4)
    assert np.linalg.eigvalsh(transport.transform(Xs=covs(subject(2)[0]))).min() > 0


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_average_reference_gives_the_plan_of_the_space_that_remains(subject, covs, dtype):
    (source, ys), (target, _) = subject(0), subject(1)
    centring = np.eye(6) - 1 / 6
    basis = np.linalg.eigh(centring)[1][:, 1:].T
    singular, regular = (
        DiffusionTransport().fit(
            covs(1e-6 * P @ source).astype(dtype), ys, covs(1e-6 * P @ target).astype(dtype)
        )
        for P in (centring, basis)
    )
    assert np.abs(singular.coupling_ - regular.coupling_).sum() < 0.01
    assert np.linalg.eigvalsh(singular.transform()).min() > 0


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        pd.DataFrame,
        lambda X: X.astype(np.int16),
        lambda X: torch.tensor(X, requires_grad=True),
        lambda X: list(torch.tensor(X)),
        np.asfortranarray,
    ],
)
def test_ordinary_containers_give_the_same_result(blobs, convert):
    Xs, ys, Xt = (10 * blobs[0]).round(), blobs[1], (10 * blobs[2]).round()
    moved = DiffusionTransport().fit_transform(convert(Xs), pd.Series(ys - 1), convert(Xt))
    np.testing.assert_allclose(moved, DiffusionTransport().fit_transform(Xs, ys, Xt))


@pytest.mark.parametrize("cost", ["diffusion", "euclidean"])
def test_the_default_does_not_depend_on_units(blobs, cost):
    Xs, ys, Xt, _ = blobs
    move = DiffusionTransport(cost=cost).fit_transform
    np.testing.assert_allclose(move(Xs * 1e-6, ys, Xt * 1e-6), move(Xs, ys, Xt) * 1e-6, rtol=1e-6)


def test_continuous_labels_use_neighbours_and_are_averaged(blobs):
    Xs, _, Xt, _ = blobs
    transport = DiffusionTransport().fit(Xs, Xs[:, 0], Xt)
    assert transport.classes_ is None
    np.testing.assert_allclose(
        transport.coupling_, DiffusionTransport().fit(Xs, None, Xt).coupling_
    )
    np.testing.assert_allclose(
        transport.transform_labels(), len(Xt) * Xs[:, 0] @ transport.coupling_, atol=0.01
    )


def test_it_shares_no_memory_with_its_inputs_or_outputs(blobs):
    Xs, ys, Xt, _ = blobs
    kept = [Xs.copy(), ys.copy(), Xt.copy()]
    transport = DiffusionTransport().fit(Xs, ys, Xt)
    moved, shares = transport.transform().copy(), transport.transform_labels()
    for given, copy in zip((Xs, ys, Xt), kept, strict=True):
        np.testing.assert_array_equal(given, copy)
        given[:] = 0
    transport.transform()[:] = 0
    restored = pickle.loads(pickle.dumps(transport))
    np.testing.assert_array_equal(restored.transform(kept[0]), moved)
    np.testing.assert_array_equal(restored.transform_labels(), shares)
    with pytest.raises(NotFittedError):
        clone(transport).transform(kept[0])


def spoil(X, index, value):
    X = X.copy()
    X[index] = value
    return X


EYES = np.eye(3) * np.arange(1, 5)[:, None, None]
ROWS = np.arange(12.0).reshape(4, 3)


@pytest.mark.parametrize(
    ("Xs", "ys", "Xt", "message"),
    [
        (spoil(ROWS, 2, np.nan), None, ROWS, "Xs has NaN .* index 2"),
        (ROWS, None, ROWS[:0], "Xt is empty"),
        (ROWS, None, None, "Xt is missing"),
        (ROWS, None, ROWS[:, :2], "Xt has 2 features, but the source has 3"),
        (ROWS, [0, 1], ROWS, "ys has shape .* 4 samples"),
        (ROWS, ["a", None, "b", "b"], ROWS, "ys has NaN, infinity or None"),
        (EYES, None, EYES[:, :2, :2], "Xt has 2 channels, but the source has 3"),
        (EYES, None, spoil(EYES, (1, 0, 2), 0.5), "Matrix 1 of Xt is not symmetric"),
        (spoil(EYES, (3, 0, 0), -1), None, EYES, "Matrix 3 of Xs is indefinite"),
        (spoil(EYES, 2, 0), None, EYES, "Matrix 2 of Xs is all zero"),
        (np.ones((4, 3, 50)), None, EYES, "turn epochs into covariances"),
        (pd.DataFrame(ROWS, columns=[*"abc"]), None, pd.DataFrame(ROWS, columns=[*"acb"]), "'c'"),
    ],
)
def test_bad_data_is_named(Xs, ys, Xt, message):
    with pytest.raises(ValueError, match=message):
        DiffusionTransport().fit(Xs, ys, Xt)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "logeuclid"}, "'logeuclid' for SPD matrices"),
        ({"metric": "riemann"}, "metric must be one of"),
        ({"cost": "cosine"}, "cost must be one of"),
        ({"normalize": "mean"}, "normalize must be one of"),
        ({"reg": 0.1, "solver": Exact()}, "not both"),
        ({"solver": "exact"}, "diffot_lightning.solvers"),
        ({"class_penalty": 1}, "needs classes"),
        ({"block_size": 0}, "block_size"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        DiffusionTransport(**settings).fit(ROWS, None, ROWS)


def test_a_dense_problem_that_cannot_fit_is_refused_with_its_size():
    X = np.arange(1e6)[:, None]
    with pytest.raises(MemoryError, match=r"1,000,000 and 1,000,000 .* 29,802\.3 GiB"):
        DiffusionTransport(block_size=None).fit(X, None, X)


@pytest.mark.parametrize(("n", "m"), [(600, 600), (900, 60), (90, 630), (450, 690)])
def test_blocks_keep_the_marginals_and_the_answer(n, m):
    rng = np.random.default_rng(0)
    centres, ys, yt = 3 * rng.normal(size=(3, 8)), np.arange(n) * 3 // n, np.arange(m) % 3
    Xs, Xt = centres[ys] + rng.normal(size=(n, 8)), centres[yt] + rng.normal(size=(m, 8)) + 1
    transport = DiffusionTransport(block_size=200).fit(Xs + 1e6, ys, Xt + 1e6)
    plan, dense = transport.coupling_, transport.coupling_.toarray()
    assert max(max(block.matrix.shape) for block in plan.blocks) <= 200
    np.testing.assert_allclose(dense.sum(1), 1 / n, rtol=0.02)
    np.testing.assert_allclose(dense.sum(0), 1 / m, rtol=0.02)
    np.testing.assert_allclose(plan.sum(0), dense.sum(0), rtol=1e-4)
    np.testing.assert_allclose(plan.T @ Xs, dense.T @ Xs, atol=1e-9)
    wanted = dense @ Xt / dense.sum(1, keepdims=True)
    np.testing.assert_allclose(transport.transform() - 1e6, wanted, atol=1e-4)
    assert (transport.transform_labels().argmax(1) == yt).mean() > 0.93
    again = clone(transport).fit_transform(Xs + 1e6, ys, Xt + 1e6)
    np.testing.assert_array_equal(again, transport.transform())
