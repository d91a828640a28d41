import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from diffot_lightning.estimators.discriminant import ShrunkDiscriminant


@pytest.mark.parametrize(("rows", "width", "classes"), [(9000, 5, 3), (31, 80, 4), (25, 6, 2)])
def test_it_equals_scikit_learns_discriminant(rows, width, classes):
    rng = np.random.default_rng(0)
    y = np.arange(rows) % classes
    X = rng.normal(size=(classes, width))[y] + rng.normal(size=(rows, width))
    ours = ShrunkDiscriminant(0.7).fit(X, y)
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.7).fit(X, y)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-8)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-8)


def test_classes_collapsed_to_points_are_told_apart_by_the_nearest_mean():
    model = ShrunkDiscriminant().fit(np.repeat([[0.0, 1], [1, 0]], 5, 0), np.repeat([3, 4], 5))
    assert list(model.predict(np.array([[0.4, 0.6], [0.6, 0.4]]))) == [3, 4]
