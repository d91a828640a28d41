import pandas as pd
import pytest
import torch

from diffot_lightning.replication.chapters import labelling
from diffot_lightning.replication.protocols.benchmark import few_labels
from diffot_lightning.replication.protocols.benchmark.tasks import DESIGN, HALVES, STAND_IN


def test_the_tasks_share_no_data_set_with_the_design():
    assert len(labelling.FIRSTS) > 5
    assert not {task.family for task in labelling.FIRSTS} & {task.family for task in HALVES[DESIGN]}


def test_the_mean_lead_counts_each_task_once():
    scores = [("a", 50, 60), ("a", 50, 56), ("a", 50, 58), ("b", 70, 72)]
    runs = pd.DataFrame(scores, columns=["task", "random", "chosen"]).assign(unlabelled=0)
    mean = labelling.choice_table(runs).loc["Mean"]
    assert [mean["Chosen less random"], mean["Standard error"]] == pytest.approx([5, 3])


def test_labels_are_drawn_by_class_and_leave_half_of_each_to_score():
    labels = torch.tensor([0] * 20 + [1] * 5 + [3])
    assert labels[few_labels.drawn(labels, 3, 0)].tolist() == [0, 0, 0, 1, 1]


def test_minimax_entropy_moves_the_head_and_the_features_opposite_ways():
    torch.manual_seed(0)
    rows, labels = torch.randn(8, 64, requires_grad=True), torch.arange(8)
    network = STAND_IN.build(rows, labels)
    (method := few_labels.MinimaxEntropy(STAND_IN, (rows, labels), 0)).prepare(network)
    entropy = torch.distributions.Categorical(logits=network[1](rows)).entropy().mean()
    found, plain = (
        torch.autograd.grad(loss, [rows, network[1].weight])
        for loss in (method([rows, rows], [], labels), 0.1 * entropy)
    )
    torch.testing.assert_close(found, (plain[0], -plain[1]))


def test_a_lead_counts_only_beyond_the_noise_of_its_seeds():
    theirs = {"steady": [55, 55, 56], "noisy": [70, 40, 55]}
    rows = [
        (task, seed, method, score if method == few_labels.ADDED else 50)
        for task, scores in theirs.items()
        for seed, score in enumerate(scores)
        for method in few_labels.METHODS
    ]
    runs = pd.DataFrame(rows, columns=["task", "seed", "method", "score"]).assign(labels=3)
    assert labelling.label_table(runs)["Tasks where it leads beyond noise"].tolist() == [1, 0, 0, 0]
