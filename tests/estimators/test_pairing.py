import numpy as np
import pytest
from scipy.stats import multivariate_normal

from diffot_lightning import DiffusionTransport, TransportClassifier
from diffot_lightning.estimators.overlap import Overlap
from diffot_lightning.estimators.pairing import Pairer
from diffot_lightning.estimators.shift import Mixture, Moments


def mixture_of(X, y):
    return Mixture(X, y, np.ones(len(y)), "all")


def test_classes_are_paired_through_a_nuisance_that_dwarfs_them():
    rng, y = np.random.default_rng(0), np.arange(400) % 20
    people, lights = rng.normal(size=(20, 30)), 4 * rng.normal(size=(3, 30))
    Xs, Xt = people[y] + rng.normal(size=(2, 400, 3)) @ lights + 0.3 * rng.normal(size=(2, 400, 30))
    Xt = Xt @ (np.eye(30) + 0.02 * rng.normal(size=(30, 30))) + 20
    model = TransportClassifier().fit(Xs, y).adapt(Xt)
    plan = model.transports_[0].coupling_
    plain = DiffusionTransport().fit(Xs, y, Xt).coupling_
    assert plan[y[:, None] == y].sum() > 2 * plain[y[:, None] == y].sum()
    assert model.score(Xt, y) > 0.9


def test_tightness_is_a_gaussian_mixtures_likelihood_less_akaikes_penalty(monkeypatch):
    monkeypatch.setattr("diffot_lightning.estimators.pairing._RIDGE", 1e-9)
    rng, y = np.random.default_rng(0), np.arange(300) % 3
    X = 2 * np.eye(3)[y] + rng.normal(size=(300, 3))
    pairer = Pairer(mixture_of(X, y), X, Moments.of(X))

    def by_hand(codes):
        classes = np.unique(codes)
        means = np.array([X[codes == k].mean(0) for k in classes])
        spread = np.cov((X - means[codes]).T, bias=True)
        parts = [
            np.mean(codes == k) * multivariate_normal(means[k], spread).pdf(X) for k in classes
        ]
        return np.log(sum(parts)).mean() - means.size / len(X)

    lumped = np.minimum(y, 1)
    found = pairer.tightness(y) - pairer.tightness(lumped)
    assert found == pytest.approx(by_hand(y) - by_hand(lumped), abs=1e-4)


def test_fresh_samples_of_the_sources_pass_for_them_and_blurred_ones_do_not():
    rng, y = np.random.default_rng(0), np.arange(200) % 2

    def draw(blur):
        angles = rng.uniform(0, 2 * np.pi, 200)
        rings = (1 + y)[:, None] * np.c_[np.cos(angles), np.sin(angles)]
        return rings + blur * rng.normal(size=(200, 2))

    def passes(blur):
        return Overlap(mixture_of(draw(0.02), y), draw(blur)).is_like(np.array([0.5, 0.5]))

    assert sum(passes(0.02) for _ in range(40)) >= 39
    assert not any(passes(0.1) for _ in range(10))
