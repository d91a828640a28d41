"""The default loss: its formula, its memory, and what it does not depend on."""

import io
from copy import copy

import numpy as np
import ot
import pytest
import torch
import torch.nn.functional as F
from scipy.special import softmax
from scipy.stats import entropy
from torch.overrides import TorchFunctionMode

from diffot_lightning import (
    AbsoluteError,
    AlignmentLoss,
    BinaryCrossEntropy,
    CrossEntropy,
    DiffusionCost,
    EuclideanCost,
    SquaredError,
    solvers,
)
from diffot_lightning.replication.protocols.speed_step import step, worst_error
from diffot_lightning.solvers import streaming
from diffot_lightning.training.loss.gauges import Gauges
from diffot_lightning.training.loss.memory import restored, stored
from tests.reads import as_on_a_device


def batch_of(seed, present=10, rows=64, classes=10, squeeze=1.0, width=16):
    """Overlapping source classes, and a target that holds the first few."""
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(0)).double()
    generator = torch.Generator().manual_seed(seed + 1)
    noise = torch.randn(2, rows, width, generator=generator).double()
    labels, hidden = (
        torch.arange(rows) % classes,
        torch.randint(present, (rows,), generator=generator),
    )
    source, target = centres[labels] + 0.8 * noise[0], centres[hidden] + 0.9 * noise[1]
    own, logits = (-torch.cdist(x, centres).square() / 6 for x in (source, target))
    source, target, logits = (t.requires_grad_() for t in (source, squeeze * target, logits))
    return (source, labels, target, logits), own


def as_task(task, batch, own):
    """A classification batch, recast for another kind of label."""
    source, labels, target, logits = batch
    hot = F.one_hot(labels, logits.shape[1]).to(source)
    if task is None:
        return (source, None, target, None), None
    if isinstance(task, CrossEntropy):
        return batch, own
    if isinstance(task, BinaryCrossEntropy):
        return (source, hot, target, logits.log_softmax(1) + 1), own.log_softmax(1) + 1
    return (source, hot, target, logits.softmax(1)), own.softmax(1)


TASKS = [
    CrossEntropy(),
    CrossEntropy(0.1),
    BinaryCrossEntropy(),
    SquaredError(),
    AbsoluteError(),
    None,
]


def after(loss, steps, labelled=0, **options):
    """The last of some steps, each with the memory of the one before."""
    recent = None
    for seed in range(steps):
        batch, own = batch_of(seed, **options)
        batch, own = as_task(loss.label_loss or CrossEntropy(), batch, own)
        rows, logits = (part if part is None else part[:labelled] for part in batch[2:])
        known = (rows, logits.argmax(1), logits) if labelled else None
        result = loss.align(*batch, source_logits=own, recent=recent, known=known)
        recent = result.recent
    return result


def by_formula(batch, own, memory):
    """One step as the book states it, on dense arrays."""
    (source, labels, target, logits), recipe, d = batch, AlignmentLoss.recipe, batch[0].shape[1]
    present, gauges = memory.votes[:, 0] > 0, Gauges(*memory.gauges.tolist())
    features, votes = memory.targets[present].numpy(), memory.votes[present, 1:].numpy()
    means, counts = memory.anchors[:, :d], memory.anchors[:, d]
    shares, centre = memory.anchors[:, d + 1].numpy(), counts @ means / counts.sum()
    to_source, to_target = (torch.cdist(x, means).square() for x in (source, target))

    across = (recipe.sharpness * logits - recipe.nearness * to_target / gauges.spread).softmax(1)
    near = ot.dist((target - centre).detach().numpy(), features).argsort(1)[:, : recipe.neighbors]
    walked = recipe.stay * across.detach().numpy() + votes[near].sum(1)
    walked /= recipe.stay + recipe.neighbors

    kernel = np.log(votes) / recipe.reg
    claimed, potential = softmax(kernel, 1).mean(0), memory.potential.numpy()
    skew = entropy(claimed, shares) / np.log(len(shares)) ** 1.5
    held = 1 - 1 / (1 + (recipe.skew / skew) ** 4) / (1 + (gauges.misfit / recipe.misfit) ** 4)
    sums = softmax(kernel + potential, 1).mean(0) + 1 / len(votes)
    potential = held * recipe.firmness * (potential + np.log(shares / sums))
    plan = softmax(np.log(walked) / recipe.reg + potential, 1)
    evening = (shares / sums) ** held
    plan = torch.tensor(plan * (plan * walked).sum(1, keepdims=True) * evening / (evening @ sums))

    pairs = plan / plan.sum()
    matched = (pairs * to_target).sum() + recipe.source_weight * to_source[range(64), labels].mean()
    random = pairs.sum(1) @ to_target @ pairs.sum(0)
    random += sum((x - centre).square().sum(1).mean() for x in (source, means[labels]))
    chance = np.log(len(shares))
    mistakes = (plan * chance * (1 - logits.softmax(1) ** (1 / chance))).sum() / len(target)
    back = (logits / recipe.temperature).softmax(1)
    trips = (back / back.sum(0)).T @ back  # from each class to each, through the target's rows
    strayed = 1 - torch.tensor(shares) @ trips.diagonal()

    fit = 1 - (own.argmax(1) != labels).double().mean() / (1 - shares @ shares)
    strength = (gauges.fit + (fit - gauges.fit) / recipe.lag) ** recipe.patience
    spread = 0.9 * gauges.spread + 0.1 * (source - centre).square().sum(1).mean().item()
    variance, offset = features.var(0).sum(), features.mean(0) - claimed @ (means - centre).numpy()
    misfit = (offset @ offset + (spread**0.5 - variance**0.5) ** 2) / variance
    share = (strength / 5).expm1() / (gauges.acted + strength / 5).expm1()
    strength = strength / (1 + (gauges.misfit + share * (misfit - gauges.misfit)) / recipe.far)
    return strength * (matched / random + 0.45 * mistakes + recipe.round_trip * strayed)


@pytest.mark.parametrize(("present", "squeeze"), [(10, 1), (7, 1), (3, 1), (3, 0.4)])
def test_a_step_equals_its_dense_formula(present, squeeze):
    loss, options = AlignmentLoss(), {"present": present, "squeeze": squeeze}
    memory, (batch, own) = after(loss, 10, **options).recent, batch_of(9, **options)
    found = step(lambda *batch: loss(*batch, source_logits=own, recent=memory), batch)
    assert worst_error(found, step(lambda *batch: by_formula(batch, own, memory), batch)) < 1e-6


@pytest.mark.filterwarnings("ignore:.*reg_type")
def test_the_streaming_iterations_reach_pots_semi_relaxed_plan():
    cost, reg, tau = (
        torch.rand(40, 6, generator=torch.Generator().manual_seed(0)).double(),
        0.1,
        0.3,
    )
    weights, shares, potential = cost.new_full((40,), 1 / 40), cost[0] / cost[0].sum(), 0 * cost[0]
    for _ in range(100):
        potential, _ = streaming.advanced(
            (-cost / reg).softmax(1), weights, shares, potential, tau / (tau + reg), 0 * cost[0]
        )
    expected = ot.sinkhorn_unbalanced(weights, shares, cost, reg, (np.inf, tau), reg_type="entropy")
    torch.testing.assert_close(
        (potential - cost / reg).softmax(1) / 40, expected, atol=1e-6, rtol=0
    )


def mass_from(result, first):
    return float(result.plan.matrix[result.domains.classes >= first].sum() / result.plan.mass)


def test_missing_classes_are_left_out_unless_a_squeeze_could_explain_them():
    assert mass_from(after(AlignmentLoss(), 12, present=3), 3) < 0.05
    assert mass_from(after(AlignmentLoss(), 12, present=3, squeeze=0.4), 3) > 0.15
    assert mass_from(after(AlignmentLoss(), 4, rows=500), 3) == pytest.approx(0.7, abs=0.1)


def test_labelled_rows_make_the_predicted_shares_believed_whatever_the_squeeze():
    pushed = [
        mass_from(after(AlignmentLoss(), 12, labelled, present=3, squeeze=0.4), 3)
        for labelled in (1, 20)
    ]
    assert pushed[0] > 0.15
    assert pushed[1] < 0.05


def test_given_shares_set_the_plans_marginal():
    absent = AlignmentLoss(class_shares=[5] * 3 + [0] * 7)
    assert mass_from(after(absent, 12), 3) < 1e-6
    assert mass_from(after(AlignmentLoss(class_shares="source"), 12, present=3), 3) > 0.2


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ([1, 2], "wrong length: 2 numbers for 10 classes"),
        ([1, -1], "negative"),
        ([1, np.nan], "NaN"),
        (torch.zeros(10), "all zeros"),
        ("target", "no list of numbers"),
    ],
)
def test_bad_shares_are_named(shares, message):
    with pytest.raises(ValueError, match=message):
        after(AlignmentLoss(class_shares=shares), 1)


def test_shares_are_refused_where_they_would_be_ignored():
    with pytest.raises(ValueError, match="published loss"):
        AlignmentLoss.from_preset("jumbot/digits", class_shares="source")
    with pytest.raises(ValueError, match="one class a row"):
        after(AlignmentLoss(label_loss=SquaredError(), class_shares="source"), 1)


@pytest.mark.parametrize("task", [CrossEntropy(), SquaredError()])
def test_a_known_label_spreads_to_the_rows_around_it(task):
    loss, (batch, own) = AlignmentLoss(label_loss=task), batch_of(0)
    (source, labels, target, logits), own = as_task(task, batch, own)
    # A tight cluster that the classifier cannot place, with one row known to be of class 4.
    logits, recent, generator = 0 * logits, None, torch.Generator().manual_seed(0)
    for _ in range(7):
        target = 3 + 0.05 * torch.randn(64, 16, generator=generator).double()
        known = target[:1], labels[4:5], logits[:1]
        rows = source, labels, target, logits
        recent = loss.align(*rows, source_logits=own, recent=recent, known=known).recent
    votes = recent.votes[1 + 7 * 64 :][:64, 1:11]
    assert (votes.argmax(1) == 4).sum() > 32


@pytest.mark.parametrize("task", TASKS)
def test_the_features_scale_and_offset_do_not_matter(task):
    def outcome(scale, offset):
        loss = AlignmentLoss(label_loss=task)
        for seed in range(3):
            (source, labels, target, logits), own = as_task(task, *batch_of(seed))
            moved = source * scale + offset, labels, target * scale + offset, logits
            value = loss(*moved, source_logits=own)
        return [value.detach(), *torch.autograd.grad(value, [source, target])]

    assert worst_error(outcome(1e-4, 0.01), outcome(1, 0)) < 1e-4
    assert worst_error(outcome(100, -3000), outcome(1, 0)) < 1e-4


def test_huge_features_on_the_first_step_leave_the_memory_finite():
    (source, labels, target, logits), _ = batch_of(0)
    result = AlignmentLoss().align(1e12 * source.float(), labels, 1e12 * target, logits)
    assert all(t.isfinite().all() for t in [result.loss, *stored(result.recent).values()])


def test_a_softmax_over_one_class_is_refused():
    with pytest.raises(ValueError, match="at least two classes"):
        after(AlignmentLoss(label_loss=CrossEntropy()), 1, classes=1, present=1)


def test_the_memory_holds_the_latest_rows_once_its_ring_has_gone_round():
    loss, (source, labels, _, logits) = AlignmentLoss(), batch_of(0, rows=100)[0]
    for number in range(9):
        target = source.mean(0).expand(100, -1) + number
        memory = loss.align(source, labels, target, logits).recent
    numbers = memory.targets[memory.votes[:, 0] == 1, 0].round().long()
    assert numbers.bincount().tolist() == [0, 0, 40, *[100] * 6]


def test_it_follows_the_unit_of_a_regressions_labels():
    (source, labels, target, logits), own = as_task(SquaredError(), *batch_of(0))
    small, large = (
        AlignmentLoss(label_loss=SquaredError())(
            source, k * labels + k, target, k * logits + k, source_logits=k * own + k
        )
        for k in (1, 50)
    )
    assert large.item() == pytest.approx(2500 * small.item(), rel=1e-6)


def test_the_batch_size_hardly_changes_its_strength():
    small, large = (after(AlignmentLoss(), 8, rows=rows).loss for rows in (100, 2000))
    assert small.item() == pytest.approx(large.item(), rel=0.2)


def test_it_waits_until_the_source_is_learnt_however_flat_the_logits():
    batch, own = batch_of(0, rows=200)
    untrained, learnt, flat = (
        AlignmentLoss().align(*batch, source_logits=z).metrics["mass"]
        for z in (own.roll(1, 1), own, own / 100 - 5)
    )
    assert untrained == pytest.approx(0.001, rel=0.1)
    assert flat == learnt > 0.7


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("part", [0, 2, 3, 4])
def test_a_step_that_is_not_finite_changes_nothing(task, part):
    loss, (batch, own) = AlignmentLoss(label_loss=task), as_task(task, *batch_of(0))
    memory, spoilt = loss.align(*batch, source_logits=own).recent, [*batch, own]
    part = 0 if spoilt[part] is None else part  # with no task, there are no predictions
    spoilt[part] = spoilt[part] + torch.tensor([np.nan] + [0] * 63)[:, None]
    result = loss.align(*spoilt[:4], source_logits=spoilt[4], recent=memory)
    assert (result.loss, result.finite, result.plan) == (0, False, None)
    assert all(g.eq(0).all() for g in torch.autograd.grad(result.loss, [batch[0], batch[2]]))
    torch.testing.assert_close(stored(result.recent), stored(memory), atol=0, rtol=0)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("sizes", [[(0, 5), (5, 0), (0, 0)], [(5, 0), (0, 0), (1, 1)], [(0, 0)]])
def test_empty_and_single_rows_leave_it_able_to_go_on(task, sizes):
    loss = AlignmentLoss(label_loss=task)
    for n, m in [*sizes, (64, 64), (64, 64)]:
        (source, labels, target, logits), own = as_task(task, *batch_of(n))
        labels, own, logits = (
            t if t is None else t[:k] for t, k in ((labels, n), (own, n), (logits, m))
        )
        result = loss.align(source[:n].float(), labels, target[:m], logits, source_logits=own)
        assert result.finite
        assert all(g.isfinite().all() for g in torch.autograd.grad(result.loss, [source, target]))
        assert all(t.isfinite().all() for t in stored(result.recent).values())
    assert 0 < result.loss < 10


def test_ignored_rows_take_no_part():
    (source, labels, target, logits), own = batch_of(0)
    kept = source[:, 0] < 0.5
    ignoring, without = (
        AlignmentLoss().align(
            source[k], labels.where(kept, -100)[k], target, logits, source_logits=own[k]
        )
        for k in (slice(None), kept)
    )
    torch.testing.assert_close(ignoring.loss, without.loss)
    torch.testing.assert_close(ignoring.plan.matrix, without.plan.matrix)
    assert len(ignoring.domains.source) == kept.sum()


@pytest.mark.parametrize("task", TASKS)
def test_the_memory_is_a_value_and_survives_a_checkpoint(task):
    loss, (batch, own) = AlignmentLoss(label_loss=task), as_task(task, *batch_of(0))
    memory, file = loss.align(*batch, source_logits=own).recent, io.BytesIO()
    torch.save(stored(memory), file)
    first, second = (loss(*batch, source_logits=own, recent=memory) for _ in range(2))
    loaded = restored(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert first == second == loss(*batch, source_logits=own, recent=loaded)


def test_it_resumes_from_the_rows_that_version_1_kept():
    ((source, labels, target, logits), _), (batch, own) = batch_of(0), batch_of(1)
    old = [t.detach().float() for t in (source, target, F.one_hot(labels), logits)] + [labels]
    assert stored(restored(old)) == old
    memory = AlignmentLoss().align(*batch, source_logits=own, recent=restored(old)).recent
    centred = target.float().double() - source.float().double().mean(0)
    torch.testing.assert_close(memory.targets[1:65], centred)


def test_a_plain_call_remembers_in_training_and_a_copy_leaves_it_alone():
    loss = AlignmentLoss()
    for seed in range(3):
        batch, own = batch_of(seed)
        copy(loss)(*batch, source_logits=own)
        loss.eval()(*batch, source_logits=own)
        value = loss.train()(*batch, source_logits=own)
    assert value == after(AlignmentLoss(), 3).loss
    assert not loss.state_dict()


@pytest.mark.parametrize("task", [CrossEntropy(), SquaredError()])
@pytest.mark.parametrize(
    "parts",
    [
        {"cost": EuclideanCost()},
        {"cost": DiffusionCost()},
        {"solver": solvers.Exact()},
        {"solver": solvers.Unbalanced(0.1, 1)},
    ],
)
def test_a_given_cost_or_solver_is_used(task, parts):
    plain, given = (after(AlignmentLoss(label_loss=task, **p), 2).loss for p in ({}, parts))
    assert given != plain
    assert given.item() == pytest.approx(plain.item(), rel=1.5)


@pytest.mark.parametrize("task", TASKS)
def test_an_ordinary_step_never_waits_for_the_device(task):
    shares = range(1, 11) if isinstance(task, CrossEntropy) else None
    loss = AlignmentLoss(label_loss=task, class_shares=shares)
    batch, own = as_task(task, *batch_of(0))
    with as_on_a_device() as waits:
        for _ in range(2):
            waits.clear()
            known = batch[0][:3], None if task is None else batch[1][:3], None
            loss(*batch, source_logits=own, known=known).backward(retain_graph=True)
    assert waits == []


class Largest(TorchFunctionMode):
    entries = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.entries = max(self.entries, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("task", [SquaredError(), AbsoluteError(), BinaryCrossEntropy()])
@pytest.mark.parametrize("relative", [True, False])
def test_many_outputs_need_no_tensor_of_rows_by_rows_by_outputs(task, relative):
    features, labels = torch.rand(2, 128, 8), torch.rand(2, 128, 1024)
    with Largest() as largest:
        AlignmentLoss(label_loss=task, relative=relative)(
            features[0], labels[0], features[1], labels[1]
        )
    assert 128 * 1024 < largest.entries < 16 * 128 * 1024


def test_with_no_feature_term_the_features_get_no_gradient():
    batch, own = batch_of(0)
    value = AlignmentLoss(feature_weight=0)(*batch, source_logits=own)
    gradients = torch.autograd.grad(value, [batch[0], batch[2], batch[3]], allow_unused=True)
    assert gradients[:2] == (None, None)
    assert gradients[2].any()
