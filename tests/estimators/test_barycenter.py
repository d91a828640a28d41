import numpy as np
import ot
import pytest
from sklearn.neighbors import KNeighborsClassifier

from diffot_lightning.estimators import BarycenterTransport
from diffot_lightning.geometry import diffusion_cost
from diffot_lightning.replication.datasets import wbt as wbt_data


@pytest.fixture
def domains():
    """Three sources of unequal size and a target, each with its own offset."""
    rng = np.random.default_rng(0)
    centres = 2 * rng.normal(size=(3, 6))
    ys = [np.arange(size) % 3 for size in (15, 24, 33, 30)]
    Xs = [centres[y] + 0.5 * rng.normal(size=(len(y), 6)) + rng.normal(size=6) for y in ys]
    return Xs[:3], ys[:3], Xs[3], ys[3]


def project(cost, reg, X):
    plan = ot.sinkhorn([], [], cost, reg, method="sinkhorn_log", numItermax=5000, stopThr=1e-7)
    return plan @ X / plan.sum(1, keepdims=True)


def test_wbt_equals_the_supplements_loop_through_pot(domains):
    Xs, ys, Xt, _ = domains
    X, y = np.concatenate(Xs), np.concatenate(ys)
    points = np.array([X[y == k].mean(0) for k in y]) + np.random.RandomState(3).randn(*X.shape)
    for _ in range(3):
        costs = [ot.dist(points, source) for source in Xs]
        costs = [C / C.max() + 1e3 * (y[:, None] != own) for C, own in zip(costs, ys, strict=True)]
        points = np.mean([project(C, 0.01, S) for C, S in zip(costs, Xs, strict=True)], 0)
    cost = ot.dist(points, Xt)

    transport = BarycenterTransport(
        cost="euclidean", barycenter_reg=0.01, reg=0.02, max_iter=3, tol=0, init="noise"
    ).set_params(random_state=3)
    moved = transport.fit_transform(Xs=Xs, ys=ys, Xt=Xt)
    np.testing.assert_allclose(transport.barycenter_, points, atol=5e-3)
    np.testing.assert_allclose(moved, project(cost / cost.max(), 0.02, Xt), atol=5e-3)
    np.testing.assert_array_equal(transport.labels_, y)


def test_diffusion_wbt_uses_the_labels_of_both_sides(domains):
    Xs, ys, Xt, _ = domains
    X, y, eps = np.concatenate(Xs), np.concatenate(ys), (0.5, 0.3, 1)
    costs = [diffusion_cost(S, own, X, yt=y, eps=eps).T for S, own in zip(Xs, ys, strict=True)]
    wanted = np.mean([project(C, 0.1, S) for C, S in zip(costs, Xs, strict=True)], 0)
    transport = BarycenterTransport(
        barycenter_eps=eps, barycenter_reg=0.1, barycenter_normalize=None, class_constraint=False
    )
    np.testing.assert_allclose(transport.fit(Xs, ys, Xt).barycenter_, wanted, atol=0.01)


def test_it_stops_at_the_first_small_displacement(domains):
    def fit(max_iter):
        return BarycenterTransport(cost="euclidean", max_iter=max_iter, tol=0.05).fit(*domains[:3])

    last = fit(100)
    before = fit(last.n_iter_ - 1)
    assert last.displacement_ <= 0.05 < before.displacement_
    assert last.displacement_ == pytest.approx(((last.barycenter_ - before.barycenter_) ** 2).sum())


@pytest.mark.parametrize("cost", ["diffusion", "euclidean"])
@pytest.mark.parametrize("unit", [1e-6, 1e3])
def test_the_default_works_in_any_units_when_a_source_lacks_a_class(domains, cost, unit):
    Xs, ys, Xt, yt = domains
    Xs, ys = [Xs[0][ys[0] > 0], *Xs[1:]], [ys[0][ys[0] > 0], *ys[1:]]
    Xs, Xt = [unit * X for X in Xs], unit * Xt
    transport = BarycenterTransport(cost=cost).fit(Xs, ys, Xt)
    model = KNeighborsClassifier(3).fit(transport.transform(Xs=Xs), transport.labels_)
    assert model.score(Xt, yt) > 0.95
    assert (transport.transform_labels().argmax(1) == yt).mean() > 0.9


def test_matrices_stay_matrices(subject, covs):
    (a, ya), (b, yb), (target, yt) = subject(0, 20), subject(1, 30), subject(2)
    transport = BarycenterTransport(metric="logeuclid")
    moved = transport.fit_transform([covs(a), covs(b)], [ya, yb], covs(target))
    assert moved.shape == transport.barycenter_.shape == (50, 6, 6)
    assert np.linalg.eigvalsh(moved).min() > 0
    assert (transport.transform_labels().argmax(1) == yt).mean() > 0.95


def test_continuous_labels_travel_with_the_points(domains):
    Xs, _, Xt, _ = domains
    transport = BarycenterTransport().fit(Xs, [X @ np.arange(6) for X in Xs], Xt)
    np.testing.assert_allclose(transport.labels_, transport.barycenter_ @ np.arange(6))


def test_misuse_is_named(domains):
    Xs, ys, Xt, _ = domains
    with pytest.raises(ValueError, match="one array for each source"):
        BarycenterTransport().fit(Xs[0], ys[0], Xt)
    with pytest.raises(ValueError, match=r"ys\[1\] has shape"):
        BarycenterTransport().fit(Xs, [ys[0], ys[0], ys[2]], Xt)
    with pytest.raises(ValueError, match="not the fitted sources"):
        BarycenterTransport().fit(Xs, ys, Xt).transform(Xs=Xt)
    with pytest.raises(MemoryError, match="GiB"):
        BarycenterTransport().fit([np.ones((10**6, 1))], [np.ones(10**6)], np.ones((5, 1)))


def test_the_default_scales_cost_nothing_on_the_music_genres(data_dir):
    Xs, ys, Xt, yt = wbt_data.load("music-genre", data_dir).split("f16")
    problem = [X[::4] for X in Xs], [y[::4] for y in ys], Xt[::4]

    def accuracy(**settings):
        transport = BarycenterTransport(reg=1e-3, **settings).fit(*problem)
        return np.mean(transport.classes_[transport.transform_labels().argmax(1)] == yt[::4])

    assert accuracy() > accuracy(cost="euclidean") - 0.02 > accuracy(eps=(0.3, 0.02, 0.02)) + 0.1
