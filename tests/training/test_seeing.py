"""Label-free scores, warnings and plots."""

import warnings
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_mutual_info_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from diffot_lightning import AlignmentLoss, DiffusionOT, plots
from diffot_lightning.replication.protocols.speed_step import simulated_batch
from diffot_lightning.training.monitors.health import AlignmentWarning, Health
from diffot_lightning.training.monitors.scores import target_scores
from tests.training.kit import Plain, aligning, assert_same, classify, domains, loader, mlp, trainer

XS, YS, XT = domains(m=40)
SOURCE, TARGET = loader(XS, YS), loader(XT, batch_size=10)


def test_scores_are_one_for_clean_clusters_and_low_for_a_collapse():
    labels = torch.arange(40) % 4
    clean = F.one_hot(labels).float()
    expected = {"nuclear_norm": 1, "class_ami": 1, "information": np.log(4)}
    assert target_scores(clean, clean) == pytest.approx(expected)
    collapsed = clean[:1].expand(40, 4)
    expected = {"nuclear_norm": 0.5, "class_ami": 0, "information": 0}
    assert target_scores(collapsed, collapsed) == pytest.approx(expected)


@pytest.mark.parametrize("validate", [True, False])
def test_scores_describe_the_model_in_evaluation_and_can_be_monitored(validate, tmp_path):
    net = mlp(norm=True)
    best = ModelCheckpoint(tmp_path, monitor="diffot/target_nuclear_norm", mode="max")
    fit = trainer(aligning(TARGET), best, max_steps=3)
    fit.fit(Plain(net), SOURCE, SOURCE if validate else None)

    probabilities = net.eval()(XT).softmax(1).detach().numpy()
    norm = np.linalg.norm(probabilities, "nuc") / np.sqrt(40 * 3)
    assert fit.callback_metrics["diffot/target_nuclear_norm"] == pytest.approx(norm)
    assert best.best_model_score >= norm - 1e-6


def test_cluster_agreement_is_the_adjusted_mutual_information():
    _, _, features, logits = (t.detach() for t in simulated_batch(200, 16, seed=0))
    clusters = KMeans(10, n_init=1, random_state=0).fit_predict(features.numpy())
    expected = adjusted_mutual_info_score(clusters, logits.argmax(1))
    assert 0 < expected < 1
    assert target_scores(features, logits.softmax(1))["class_ami"] == pytest.approx(expected)


def test_scoring_leaves_the_training_as_it_was():
    nets = []
    for rows in (0, 40):
        nets.append(torch.nn.Sequential(torch.nn.Dropout(0.2), mlp(norm=True)))
        trainer(aligning(TARGET, score_rows=rows), max_steps=3).fit(Plain(nets[-1]), SOURCE, SOURCE)
    assert_same(*nets, atol=0)


def watch(change):
    """The warnings of a healthy run whose batches then change."""
    health, loss = Health(), AlignmentLoss.from_preset("jumbot/digits")
    batch = simulated_batch(100, 16, seed=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for alignment in (loss.align(*batch), loss.align(*change(*batch))):
            for step in range(100):
                health.observe(alignment, step)
    return [str(item.message) for item in caught if item.category is AlignmentWarning]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, y, t, z: (s, y, t / 100, z), "features have collapsed"),
        (lambda s, y, t, z: (s, y, t * (torch.arange(16) < 2), z), "2 of 16 units"),
        (lambda s, y, t, z: (s, y, t, z + 20 * (torch.arange(10) == 3)), "about 1.0 class"),
        (lambda s, y, t, z: (s, y, t + 5, z), "mass is"),
    ],
)
def test_each_trouble_is_said_once(change, message):
    (said,) = watch(change)
    assert message in said


def test_a_healthy_run_says_nothing():
    assert watch(lambda *batch: batch) == []


def test_the_plots_show_the_plans_mass():
    _, labels, _, logits = batch = simulated_batch(60, 16, seed=0)
    alignment = AlignmentLoss.from_preset("jumbot/digits").align(*batch)
    expected = np.zeros((10, 10))
    np.add.at(expected, (labels[:, None], logits.argmax(1)), alignment.plan.matrix.numpy())
    expected /= expected.sum()

    names = ["$5 or $6", *"bcdefghij"]  # users' text, which is not mathematics
    ax = plots.plot_plan(alignment, names).axes[0]
    np.testing.assert_allclose(ax.images[0].get_array(), expected, atol=1e-6)
    assert not ax.get_xticklabels()[0].get_parse_math()
    (bars,) = plots.plot_mass(alignment).axes[0].collections[1].get_paths()
    for place, height in enumerate(expected.sum(1)):
        inside = bars.contains_points([(place + 0.2, height + gap) for gap in (-1e-5, 1e-5)])
        assert inside.tolist() == [True, False]
    points = plots.plot_embeddings(alignment).axes[0].collections
    assert [len(domain.get_offsets()) for domain in points] == [60, 60]


def test_plots_reach_tensorboard_on_request(tmp_path):
    logger, callbacks = TensorBoardLogger(tmp_path), (DiffusionOT(TARGET), plots.AlignmentPlots(2))
    trainer(*callbacks, logger=logger, max_steps=4).fit(Plain(mlp()), SOURCE)
    events = EventAccumulator(logger.log_dir).Reload()
    assert len(events.Tags()["images"]) == 3
    assert [image.step for image in events.Images("diffot/plan")] == [2, 4]
    with pytest.raises(ValueError, match="TensorBoardLogger"):
        trainer(*callbacks).fit(Plain(mlp()), SOURCE)


def test_validate_logs_the_scores_that_a_fit_does():
    module, fit = Plain(mlp(norm=True)), trainer(aligning(TARGET))
    fit.fit(module, SOURCE, SOURCE)
    expected = {name: float(v) for name, v in fit.callback_metrics.items() if "target_" in name}
    before = deepcopy(module)
    (found,) = trainer(aligning(TARGET)).validate(module, SOURCE, verbose=False)
    assert len(expected) == 3
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert_same(module, before, atol=0)


def test_validate_survives_a_batch_that_the_training_step_cannot_take():
    module = Plain(mlp())
    module.validation_step = lambda batch, *_: module.log("rows", float(len(batch[0])))
    with pytest.warns(UserWarning, match="no target scores"):
        assert trainer(aligning(TARGET)).validate(module, TARGET, verbose=False) == [{"rows": 10}]


@pytest.mark.parametrize(
    ("arguments", "step", "reason"),
    [
        ({"warmup": 9}, classify, "within warmup=9"),
        ({}, lambda module, batch: 0 * classify(module, batch), "a loss of zero"),
        ({}, classify, "until the model fits the source"),
    ],
)
def test_a_run_that_never_engaged_says_why(arguments, step, reason):
    with pytest.warns(AlignmentWarning, match=f"never engaged.*{reason}"):
        trainer(DiffusionOT(TARGET, **arguments)).fit(Plain(mlp(), step), SOURCE)
