import numpy as np
import pytest
from pyriemann.regression import KNearestNeighborRegressor
from sklearn.datasets import make_friedman1
from sklearn.linear_model import Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

from diffot_lightning import BarycenterTransport, DiffusionTransport, TransportRegressor


@pytest.mark.filterwarnings("ignore::diffot_lightning.estimators.NotAdaptedWarning")
@parametrize_with_checks([TransportRegressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.fixture
def friedman():
    X, y = make_friedman1(500, n_features=6, noise=0.5, random_state=0)
    return X[:250], y[:250], X[250:], y[250:]


@pytest.mark.parametrize("transport", [None, BarycenterTransport(), "passthrough"])
def test_it_repairs_another_instrument(friedman, transport):
    Xs, ys, Xt, yt = friedman
    Xt = 3 * Xt - 5
    model = TransportRegressor(transport).fit(Xs, ys)
    assert model.score(Xt, yt) < 0 < 0.8 < model.adapt(Xt).score(Xt, yt)
    X, y = np.r_[Xs, Xt], [*ys, *[None] * 250]
    named = TransportRegressor(transport, target_domain="new").fit(
        X, y, np.repeat(["old", "new"], 250)
    )
    np.testing.assert_allclose(named.predict(Xt), model.predict(Xt))


def test_it_leaves_another_population_alone(friedman):
    Xs, ys, Xt, yt = friedman
    for rows in (Xt[:, 3] > 0.5, yt > np.median(yt), slice(None)):
        model = TransportRegressor().fit(Xs, ys)
        before = model.score(Xt[rows], yt[rows])
        assert model.adapt(Xt[rows]).score(Xt[rows], yt[rows]) > before - 0.02


def test_given_both_parts_it_runs_only_those(friedman):
    Xs, ys, Xt, _ = friedman
    model = TransportRegressor(DiffusionTransport(), Ridge()).fit(Xs, ys).adapt(Xt + 1)
    by_hand = Ridge().fit(DiffusionTransport().fit_transform(Xs, ys, Xt + 1), ys)
    np.testing.assert_allclose(model.predict(Xt + 1), by_hand.predict(Xt + 1))


def test_real_target_labels_correct_what_the_features_cannot_show(friedman):
    Xs, ys, Xt, yt = friedman
    model, yt = TransportRegressor().fit(Xs, ys), yt + 8
    some = np.where(np.arange(250) < 150, yt, np.nan)
    assert model.adapt(Xt).score(Xt[150:], yt[150:]) < 0
    assert model.adapt(Xt, some).score(Xt[150:], yt[150:]) > 0.5


@pytest.mark.parametrize("regressor", [None, KNearestNeighborRegressor()])
def test_it_takes_covariances(covs, regressor):
    rng = np.random.default_rng(0)
    y, signals = rng.uniform(-1, 1, (2, 80)), rng.normal(size=(2, 80, 4, 300))
    signals[:, :, 0] *= np.exp(y)[..., None]
    signals[1] *= np.array([[5], [1], [0.2], [1]])
    model = TransportRegressor(regressor=regressor).fit(covs(signals[0]), y[0])
    assert model.adapt(covs(signals[1])).score(covs(signals[1]), y[1]) > 0.85
