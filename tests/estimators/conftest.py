import numpy as np
import pytest


@pytest.fixture
def blobs():
    """Three classes in five dimensions, and a larger target that is shifted far away."""
    rng = np.random.default_rng(0)
    centres = 3 * rng.normal(size=(3, 5))
    ys, yt = np.arange(45) % 3, np.arange(60) % 3
    return (
        centres[ys] + rng.normal(size=(45, 5)),
        ys,
        centres[yt] + rng.normal(size=(60, 5)) + 9,
        yt,
    )


@pytest.fixture
def subject():
    """Make a subject's trials: class k has extra power in source k, which the subject mixes."""

    def make(seed, trials=40, channels=6, samples=200):
        rng = np.random.default_rng(seed)
        y = np.arange(trials) % 2
        signals = rng.normal(size=(trials, channels, samples))
        signals[np.arange(trials), y] *= 2
        mixing = np.diag(rng.uniform(0.2, 5, channels)) + 0.05 * rng.normal(size=(channels,) * 2)
        return mixing @ signals, y

    return make


@pytest.fixture
def covs():
    return lambda signals: signals @ signals.mT / signals.shape[-1]
