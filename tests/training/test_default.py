"""The default loss: its formula, and what it does not depend on."""

import numpy as np
import ot
import pytest
import torch
from scipy.stats import entropy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import AlignmentLoss, DiffusionOT, SquaredError, solvers
from diffot_lightning.replication.defaults_protocol import ABLATIONS, DEFAULT, SOURCE_ONLY, train
from diffot_lightning.replication.defaults_tasks import Task
from diffot_lightning.replication.digits_data import load_digits
from diffot_lightning.replication.networks import small_digit_backbone
from diffot_lightning.replication.speed_step import simulated_batch, step, worst_error
from diffot_lightning.replication.textbook import dense_diffusion
from tests.training.kit import Plain, trainer


def by_formula(source, labels, target, logits):
    weights = logits.softmax(1).mean(0)[labels] / labels.bincount()[labels]
    centred = source - weights @ source / weights.sum(), target - target.mean(0)
    xs, xt = (x.detach().double().numpy() for x in centred)
    within_source, _, within_target = dense_diffusion(xs, labels.numpy(), xt, within="cosine")
    kernel = np.exp(-ot.dist(xs, xt) / np.median(ot.dist(xs, xt)) / 0.2)
    walks = within_source, kernel / np.sqrt(np.outer(kernel.sum(1), kernel.sum(0))), within_target
    misfit = -logits.log_softmax(1)[:, labels].T
    walk = np.linalg.multi_dot(walks)
    coverage = np.exp(entropy(logits.argmax(1).bincount()) - entropy(labels.bincount()))
    spread = min(xt.var(0).sum() / xs.var(0).sum(), 1)
    absence = 1 if logits.shape[1] == 2 else np.interp(coverage, [0.6, 0.8], [1, 0]) * spread**4
    cost = -0.5 * np.log(walk * walk.sum(1, keepdims=True) ** (3 * absence - 1))
    cost += misfit.detach().numpy()
    plan = ot.sinkhorn_unbalanced(*map(ot.unif, cost.shape), cost, 0.15, 0.25, reg_type="entropy")
    plan = torch.tensor(plan / plan.sum()).float()
    random = plan.sum(1, keepdim=True) * plan.sum(0)
    wrong, distances = 1 - (-misfit.detach()).exp(), torch.cdist(source, target).square()
    trust = 1 - (plan * wrong).sum() / (random * wrong).sum()
    ratio = (plan * distances).sum() / (random * distances).sum()
    return trust * (8 * ratio + 0.5 * (plan * misfit).sum())


def batch_of(classes, rows=300, squeeze=1.0, known=10):
    """Overlapping source classes, and a target that holds the first few."""
    generator = torch.Generator().manual_seed(0)
    centres, *noise = torch.randn(3, rows, 32, generator=generator)
    labels, hidden = torch.arange(rows) % known, torch.arange(rows) % classes
    source, target = centres[labels] + 1.5 * noise[0], centres[hidden] + 1.6 * noise[1]
    logits = -torch.cdist(target, centres[:known]).square() / 16
    source, target, logits = (t.requires_grad_() for t in (source, squeeze * target, logits))
    return source, labels, target, logits


@pytest.mark.filterwarnings("ignore:.*reg_type")
@pytest.mark.parametrize(
    ("known", "classes", "rows"),
    [(10, 10, 40), (10, 10, 300), (10, 6, 300), (10, 3, 300), (2, 2, 300)],
)
def test_it_equals_its_dense_formula(known, classes, rows):
    batch = batch_of(classes, rows, known=known)
    assert worst_error(step(AlignmentLoss(), batch), step(by_formula, batch)) < 0.01


def test_missing_classes_are_kept_out_of_the_plan_unless_a_squeeze_could_explain_them():
    def change_in_their_mass(batch):
        losses = AlignmentLoss(), ABLATIONS["no test for missing classes"]()["loss"]
        plans = [loss.align(*batch).plan for loss in losses]
        tested, untested = (plan.matrix[batch[1] >= 3].sum() / plan.mass for plan in plans)
        return tested / untested

    assert change_in_their_mass(batch_of(3)) < 0.8
    assert change_in_their_mass(batch_of(3, squeeze=0.4)) == pytest.approx(1, abs=0.01)
    assert change_in_their_mass(batch_of(10)) == 1


@pytest.mark.parametrize("scale", [1e-4, 100])
def test_the_features_scale_does_not_matter(scale):
    loss, batch = AlignmentLoss(), simulated_batch(100, 32, seed=0)
    scaled = step(lambda s, y, t, z: loss(s * scale, y, t * scale, z), batch)
    assert worst_error(scaled, step(loss, batch)) < 1e-3


def test_shrinking_or_killing_the_features_gains_nothing():
    source, labels, target, logits = batch = simulated_batch(100, 32, seed=0)
    _, by_source, by_target, _ = step(AlignmentLoss(), batch)
    radial = (by_source * source).sum() + (by_target * target).sum()
    assert radial.abs() < 1e-4 * by_source.norm() * source.norm()
    alive, dead = (AlignmentLoss().align(k * source, labels, k * target, logits) for k in (1, 0))
    assert dead.feature_term > 1.5 * alive.feature_term


def test_the_batch_size_hardly_changes_its_strength():
    source, labels, target, logits = simulated_batch(2000, 32, seed=0)
    losses = [AlignmentLoss()(source[:n], labels[:n], target[:n], logits[:n]) for n in (128, 2000)]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.15)


def test_it_follows_the_unit_of_a_regressions_labels():
    source, _, target, _ = simulated_batch(100, 32, seed=0)
    loss = AlignmentLoss(label_loss=SquaredError())
    small, large = (
        loss(source, k * source[:, 0] + k, target, k * target[:, 0] + k) for k in (1, 50)
    )
    assert large.item() == pytest.approx(2500 * small.item(), rel=1e-3)


def test_it_is_faint_until_the_predictions_mean_something():
    source, labels, target, logits = simulated_batch(200, 32, seed=0)
    blank, sure = (AlignmentLoss().align(source, labels, target, k * logits) for k in (0, 5))
    assert blank.plan.mass == pytest.approx(0.001)
    assert sure.plan.mass > 0.8


@pytest.mark.parametrize(("known", "power"), [(10, 4), (5, 8), (2, 50)])
def test_it_waits_until_the_source_is_learnt_and_longer_among_few_classes(known, power):
    _, labels, _, _ = batch = batch_of(known, known=known)
    nine_tenths_sure = torch.eye(known)[labels] * np.log(9 * (known - 1))
    full, waiting = (AlignmentLoss()(*batch, source_logits=z) for z in (None, nine_tenths_sure))
    assert waiting.item() == pytest.approx(full.item() * 0.9**power, rel=1e-3)


def test_small_batches_topped_up_give_the_gradient_of_their_share_of_a_large_one():
    loss = AlignmentLoss(solver=solvers.Unbalanced(0.15, 0.25, tol=1e-6))
    batch, recent = simulated_batch(128, 32, seed=0), None
    for part in reversed(list(zip(*(tensor.split(16) for tensor in batch), strict=True))):
        result = loss.align(*part, recent=recent)
        recent = result.recent
    assert result.plan.matrix.shape == (16, 16)
    found = torch.autograd.grad(result.loss, [batch[0], batch[2], batch[3]])
    expected = step(loss, batch)[1:]
    assert worst_error([g[:16] for g in found], [8 * g[:16] for g in expected]) < 1e-3


class Digits(Plain):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3, fused=True)


def usps_to_mnist(data_dir, net, steps, batch_size, *callbacks):
    source, test = load_digits(data_dir, "usps"), load_digits(data_dir, "mnist", "test")
    batches = DataLoader(source, batch_size, shuffle=True, drop_last=True)
    trainer(*callbacks, max_steps=steps).fit(Digits(net), batches)
    images, digits = test[:2000]
    with torch.no_grad():
        return 100 * (net.eval()(images).argmax(1) == digits).float().mean()


@pytest.fixture
def mnist(data_dir):
    return TensorDataset(load_digits(data_dir, "mnist").tensors[0][:10000].clone())


def small_cnn():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 5, 2), nn.BatchNorm2d(16), nn.ReLU()]
    layers += [nn.Conv2d(16, 32, 5, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()]
    net = nn.Sequential(*layers, nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10))
    return net.to(memory_format=torch.channels_last)


def test_no_settings_take_a_small_cnn_from_usps_to_mnist(data_dir, mnist):
    assert usps_to_mnist(data_dir, small_cnn(), 900, 128, DiffusionOT(mnist)) >= 90


def test_a_target_with_three_of_the_ten_digits_gains(data_dir):
    task = Task(
        "mnist",
        "usps",
        "relu",
        "adam",
        64,
        target_rows=lambda y: torch.isin(y, torch.tensor([0, 2, 5])),
    )
    alone, adapted = (train(data_dir, task, way, 0)["score"] for way in (SOURCE_ONLY, DEFAULT))
    assert adapted > alone + 5


def test_a_short_run_of_the_digits_preset_adapts_the_recipes_network(data_dir, mnist):
    torch.manual_seed(0)
    net = nn.Sequential(small_digit_backbone(), nn.Linear(128, 10))
    callback = DiffusionOT(mnist, loss="diffusion-uot/digits", warmup=60, forward="separate")
    assert usps_to_mnist(data_dir, net, 130, 100, callback) >= 90
