import numpy as np
import pytest

from diffot_lightning.replication.chapters import scale
from diffot_lightning.replication.datasets import wbt as wbt_data
from diffot_lightning.replication.protocols import wbt


@pytest.mark.parametrize("by_class", [False, True])
def test_the_timed_peers_compute_what_we_compute(by_class):
    Xs, ys, Xt, _ = wbt_data.load(wbt_data.STAND_IN, None).split("third")
    row = wbt.Row(1e-2, 3e-2, 1e-3, 3)
    ours = wbt.make_transport("wbt", row).fit_transform(Xs, ys, Xt)
    # POT's line search leaves out the entropy, and so stops a little short of the optimum.
    assert np.abs(scale.wbt_through_pot(Xs, ys, Xt, row, by_class) - ours).mean() < 0.1 * ours.std()


@pytest.mark.parametrize("estimator", scale.ESTIMATORS)
def test_the_defaults_label_a_target_that_needs_blocks(estimator):
    assert scale.measure_size(estimator, 2600)["accuracy"] > 90
