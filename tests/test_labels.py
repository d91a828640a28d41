import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

from diffot_lightning import DiffusionTransport, diffusion_cost
from diffot_lightning._labels import find_classes, missing


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_whole_number_measurements_are_no_classes_anywhere(dtype):
    X, y = load_diabetes(return_X_y=True)
    y = y.astype(dtype)
    assert DiffusionTransport().fit(X, y, X[:50]).transform_labels().shape == (50,)
    with pytest.raises(ValueError, match="continuous"):
        diffusion_cost(X, y, X[:50])


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("rows", [300, 4000, 17379])
def test_counts_that_repeat_often_are_no_classes(data_dir, dtype, rows):
    with np.load(data_dir / "shifts/bike_sharing.npz") as bikes:
        assert find_classes(bikes["y"][-rows:].astype(dtype), bikes["X"][-rows:])[0] is None


@pytest.mark.parametrize(("rows", "dtype"), [(64, int), (500, int), (500, float), (9000, float)])
def test_a_sample_of_a_thousand_classes_is_classes(rows, dtype):
    rng = np.random.default_rng(0)
    y = rng.integers(1000, size=rows)
    X = rng.normal(size=(1000, 16))[y] + rng.normal(size=(rows, 16))
    X[:, 0] += y / 100  # as when related classes have neighbouring codes
    classes, codes = find_classes(y.astype(dtype), X)
    np.testing.assert_array_equal(classes[codes], y)


def test_a_few_repeated_fractions_are_classes_and_many_are_not():
    X = np.zeros((90, 1))
    assert list(find_classes(np.tile([0.5, 1.5, 2.5], 30), X)[0]) == [0.5, 1.5, 2.5]
    assert find_classes(np.tile(np.arange(30) / 7, 3), X)[0] is None


def test_every_spelling_of_a_missing_label_is_found_and_text_stays_text():
    labels = np.array([None, np.nan, pd.NA, "None", "nan", -1], object)
    assert missing(labels).tolist() == [True] * 3 + [False] * 3
