"""On a device the solvers seldom wait, and find the plans that they find on the CPU."""

from copy import deepcopy
from unittest.mock import patch

import numpy as np
import ot
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diffot_lightning.replication.protocols.speed_step import simulated_batch
from diffot_lightning.solvers import Partial, Sinkhorn, TransportWarning, Unbalanced
from diffot_lightning.training.presets import PRESETS
from tests.reads import as_on_a_device

ENTROPIC = [name for name, preset in PRESETS.items() if getattr(preset.solver, "reg", 0)]


def random_cost(seed, scale):
    x, y = torch.randn(2, 30, 3, generator=torch.Generator().manual_seed(seed))
    return scale * torch.cdist(x, y[:20] + 0.5).square() / 20


@pytest.mark.filterwarnings("ignore::diffot_lightning.solvers.TransportWarning")
@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    scale=st.sampled_from([0.1, 3, 60]),
    solver=st.sampled_from(
        [Unbalanced(0.02, 1), Unbalanced(0.01, 0.3, max_iter=13), Partial(0.8, 0.1, tol=5e-3)]
    ),
    earlier=st.sampled_from([1e-3, 1, 100]),
)
def test_the_plan_is_the_cpus_whatever_was_solved_before(seed, scale, solver, earlier):
    cost, solver = random_cost(seed, scale), deepcopy(solver)
    expected = solver(cost)
    with as_on_a_device():
        solver(random_cost(0, earlier))
        plan = solver(cost)
    assert torch.equal(plan.matrix, expected.matrix)
    assert plan.unread == expected.unread


@pytest.mark.parametrize("name", ENTROPIC)
def test_a_presets_cost_and_plan_wait_at_most_twice(name):
    preset, counts = deepcopy(PRESETS[name]), []
    for seed in range(8):
        source, labels, target, _ = (t.detach() for t in simulated_batch(96, 32, seed))
        expected = preset.solver(preset.feature_weight * preset.cost(source, labels, target))
        with as_on_a_device() as waits:
            plan = preset.solver(preset.feature_weight * preset.cost(source, labels, target))
        counts.append(len(waits))
        assert (plan.matrix - expected.matrix).abs().sum() < 0.01 * expected.mass
    assert 0 < max(counts[1:]) <= 2


@pytest.mark.parametrize("solver", [Unbalanced(0.1, 1), Partial(0.5, 0.1), Sinkhorn(0.1)], ids=repr)
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_bad_cost_is_still_named(solver, bad):
    cost = random_cost(0, 1)
    cost[3, 4] = bad
    with as_on_a_device(), pytest.raises(ValueError, match="NaN"):
        solver(cost)


def test_running_out_of_iterations_is_still_said():
    with as_on_a_device(), pytest.warns(TransportWarning, match="after 133 iteration"):
        Unbalanced(0.01, 0.5, tol=1e-30, max_iter=133)(random_cost(0, 1))


def test_a_device_without_float64_finds_the_partial_plan():
    cost = random_cost(0, 1)
    with patch.object(torch.Tensor, "is_mps", property(lambda _: True)), as_on_a_device():
        plan = Partial(0.7, 0.02)(cost)
    a, b = map(ot.unif, cost.shape)
    expected = ot.partial.entropic_partial_wasserstein(a, b, cost.double().numpy(), 0.02, m=0.7)
    assert np.abs(plan.matrix.numpy() - expected).sum() < 0.007
