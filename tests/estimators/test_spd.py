import numpy as np
from pyriemann.geometry.base import invsqrtm
from pyriemann.geometry.mean import mean_riemann
from pyriemann.geometry.tangentspace import tangent_space

from diffot_lightning.estimators.spd import LogChart, Recentring


def test_recentring_is_equation_16_then_the_tangent_space(subject, covs):
    C = covs(subject(0)[0])
    root = invsqrtm(mean_riemann(C))
    wanted = tangent_space(root @ C @ root, np.eye(6), metric="logeuclid")
    np.testing.assert_allclose(Recentring.fit(C)(C), wanted, atol=1e-5)


def test_recentring_keeps_the_distances_within_a_singular_domain(subject, covs):
    signals = subject(0, channels=4)[0]
    spread_out = np.linalg.qr(np.random.default_rng(0).normal(size=(7, 4)))[0]
    regular, singular = (Recentring.fit(C)(C) for C in map(covs, (signals, spread_out @ signals)))
    np.testing.assert_allclose(singular @ singular.T, regular @ regular.T, atol=1e-4)


def test_the_chart_is_inverted_exactly_however_ill_conditioned(subject, covs):
    C = covs(np.logspace(-4, 0, 6)[:, None] * subject(0)[0])
    chart = LogChart.fit(C)
    back = chart.to_matrices(chart.to_vectors(C))
    np.testing.assert_allclose(np.linalg.eigvalsh(back), np.linalg.eigvalsh(C), rtol=1e-4)
