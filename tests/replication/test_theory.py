import numpy as np
import pytest

from diffot_lightning.replication.chapters import theory


def test_the_residuals_fall_as_eps_squared_only_with_the_right_constant():
    def powers(ratio):
        wide, narrow = (list(theory.residuals(eps, ratio).values()) for eps in (0.01, 0.005))
        return np.log2(np.divide(wide, narrow))

    assert powers(-1 / 4) == pytest.approx(2, abs=0.05)
    assert powers(1 / 4) == pytest.approx(1, abs=0.05)


def test_the_walk_drifts_to_the_contour(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))
    shares = theory.run_simulation(0, 500).groupby("eps").mean().loc[theory.FIGURE_EPS]
    assert shares["towards"] > 90
    assert shares["stays"] > 85
