import numpy as np
import pytest

from diffot_lightning.estimators.recipe import plan_is_trusted


@pytest.mark.parametrize("linear", [True, False])
def test_a_plan_is_not_trusted_on_a_short_target_or_one_with_other_class_shares(linear):
    rng = np.random.default_rng(0)
    centres, y = rng.normal(size=(6, 100)), np.arange(120) % 6
    source, target = centres[y] + rng.normal(size=(2, 120, 100))
    assert plan_is_trusted(source, y, target, linear)
    assert not plan_is_trusted(source, y, target[:18], linear)
    assert not plan_is_trusted(source, y, target[y < 3], linear)
