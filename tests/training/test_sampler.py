import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diffot_lightning import BalancedSampler


@given(sizes=st.lists(st.integers(1, 30), min_size=1, max_size=8), batch_size=st.integers(1, 20))
def test_class_counts_in_a_batch_differ_by_at_most_one(sizes, batch_size):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    sampler = BalancedSampler([f"class {label}" for label in labels], batch_size)
    rows = list(sampler)
    assert len(rows) == len(sampler) == max(1, len(labels) // batch_size) * batch_size
    for batch in labels[rows].reshape(-1, batch_size):
        assert np.ptp(np.bincount(batch, minlength=len(sizes))) <= 1


def test_epochs_differ_repeat_on_request_and_cover_balanced_data():
    sampler = BalancedSampler(np.arange(60) % 3, 6)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(0)
    assert list(sampler) == first != second
    assert sorted(first) == list(range(60))


def test_labels_must_be_one_class_a_row():
    with pytest.raises(ValueError, match="one class per row"):
        BalancedSampler(np.eye(3), 2)
