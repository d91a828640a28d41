"""The loss by itself, and its presets."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from diffot_lightning import AlignmentLoss, DiffusionCost, EuclideanCost, solvers
from diffot_lightning.replication.protocols.speed_step import simulated_batch, step, worst_error
from diffot_lightning.replication.protocols.textbook import dense_loss
from diffot_lightning.training.loss.presets import PRESETS

# Appendix D.2: η1, η2, the solver's settings, the batch size, the learning rate and the stages.
PUBLISHED = {
    "deepjdot/digits": (0.001, 0.0001, {}, 500, 2e-4, 1),
    "deepjdot/office-home": (0.01, 0.05, {}, 65, 1e-3, 1),
    "deepjdot/visda": (0.005, 0.1, {}, 72, 5e-4, 1),
    "jumbot/digits": (0.1, 0.1, {"reg": 0.1, "tau": 1}, 500, 2e-4, 1),
    "jumbot/office-home": (0.01, 0.5, {"reg": 0.01, "tau": 0.5}, 65, 1e-3, 1),
    "jumbot/visda": (0.005, 1, {"reg": 0.01, "tau": 0.3}, 72, 5e-4, 1),
    "m-pot/digits": (0.1, 0.1, {"reg": 0.1, "mass": 0.85}, 500, 4e-4, 1),
    "m-pot/office-home": (0.01, 0.5, {"reg": 0, "mass": 0.6}, 65, 1e-3, 2),
    "m-pot/visda": (0.005, 1, {"reg": 0, "mass": 0.75}, 72, 5e-4, 1),
    "diffusion-uot/digits": (1, 1, {"reg": 0.02, "tau": 1}, 500, 1e-3, 1),
    "diffusion-uot/office-home": (0.01, 2, {"reg": 0.02, "tau": 0.5}, 195, 1e-3, 1),
    "diffusion-pot/visda": (0.01, 1, {"reg": 0, "mass": 0.5}, 72, 5e-4, 2),
}


def test_the_presets_are_the_published_settings():
    assert PRESETS.keys() == PUBLISHED.keys()
    for name, preset in PRESETS.items():
        loss = AlignmentLoss.from_preset(name)
        solver = {k: v for k, v in vars(loss.solver).items() if k in ("reg", "tau", "mass")}
        training = preset.batch_size, preset.learning_rate, preset.stages
        assert (loss.feature_weight, loss.label_weight, solver, *training) == PUBLISHED[name]
        assert isinstance(loss.cost, DiffusionCost if "diffusion" in name else EuclideanCost)


UNBALANCED = [name for name, (_, _, solver, *_) in PUBLISHED.items() if "tau" in solver]


def textbook(name, *batch):
    first, second, solver, *_ = PUBLISHED[name]
    settings = {"diffusion": "diffusion" in name, "weights": (first, second), "tol": 1e-8}
    return dense_loss(*batch, **settings, **solver)


@pytest.mark.parametrize("name", UNBALANCED)
def test_float32_gradients_are_within_a_percent_of_the_textbook(name):
    batch = simulated_batch(PUBLISHED[name][3], 128, seed=0)
    expected = step(lambda *batch: textbook(name, *batch), batch)
    assert worst_error(step(AlignmentLoss.from_preset(name), batch), expected) < 0.01


@given(rows=st.integers(10, 120), width=st.integers(8, 64), seed=st.integers(0, 1000))
def test_so_are_those_of_any_batch(rows, width, seed):
    name, batch = "diffusion-uot/digits", simulated_batch(rows, width, seed)
    expected = step(lambda *batch: textbook(name, *batch), batch)
    assert worst_error(step(AlignmentLoss.from_preset(name), batch), expected) < 0.01


@pytest.mark.parametrize("name", ["deepjdot/digits", "m-pot/visda", "m-pot/digits"])
def test_the_two_terms_are_the_sums_under_the_plan(name):
    source, labels, target, logits = batch = simulated_batch(30, 16, seed=0)
    loss = AlignmentLoss.from_preset(name)
    result = loss.align(*batch)
    distances = loss.feature_weight * torch.cdist(source, target).square()
    misfit = loss.label_weight * -logits.log_softmax(1)[:, labels].T
    plan = loss.solver(distances + misfit).matrix
    torch.testing.assert_close(result.feature_term, (plan * distances).sum(), rtol=1e-3, atol=0)
    torch.testing.assert_close(result.label_term, (plan * misfit).sum(), rtol=1e-3, atol=0)
    torch.testing.assert_close(result.loss, result.feature_term + result.label_term)


@pytest.mark.parametrize("preset", [None, "diffusion-uot/digits"])
def test_autocast_and_reduced_products_do_not_change_the_plan(preset):
    batch = simulated_batch(200, 128, seed=0)

    def plan():
        loss = AlignmentLoss.from_preset(preset) if preset else AlignmentLoss()
        return loss.align(*batch).plan.matrix

    expected = plan()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            found = plan()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(found, expected)


class Reads(TorchDispatchMode):
    """Counts the operations that would make a GPU's host wait."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "local_scalar" in str(func) or str(func).startswith(
            ("aten.item", "aten.is_nonzero")
        )
        return func(*args, **(kwargs or {}))


def test_the_solver_reads_nothing_back_between_its_checks():
    counts = []
    for iterations in (5, 100):
        solver = solvers.Unbalanced(0.01, 1, tol=1e-30, max_iter=iterations)
        with Reads() as reads, pytest.warns(solvers.TransportWarning):
            assert solver(torch.rand(20, 20)).iterations == iterations
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, y, t, z: (s, y, t[:, :3], z), "width 16 and target features 3"),
        (lambda s, y, t, z: (s, y[:3], t, z), "3 labels for 30 rows"),
        (lambda s, y, t, z: (s, y + 1, t, z), "from 1 to 10, but there are 10 logits"),
        (lambda s, y, t, z: (s, y.float(), t, z), "label_loss="),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        AlignmentLoss()(*change(*simulated_batch(30, 16, seed=0)))


def test_a_batch_with_every_label_ignored_costs_nothing():
    source, labels, target, logits = simulated_batch(30, 16, seed=0)
    result = AlignmentLoss().align(source, torch.full_like(labels, -100), target, logits)
    assert (result.loss, result.plan, result.finite) == (0, None, True)
