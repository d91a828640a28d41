"""Comparing two models from a few labels, and choosing rows to label."""

import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import compare, rows_to_label
from tests.training.kit import assert_same, domains, mlp

_, _, XT = domains(m=300)
TRUTH = mlp(seed=2)(XT).argmax(1)


def looked_up(before, after, **options):
    """Compare two tables of predictions."""
    tables = (lambda rows, table=table: table[rows.numpy()] for table in (before, after))
    return compare(*tables, range(len(before)), batch_size=len(before), **options)


def outcomes(wins, losses, ties, same):
    """Predictions for rows whose label is always 0."""
    counts = [wins, losses, ties, same]
    return np.repeat([1, 0, 1, 0], counts), np.repeat([0, 1, 2, 0], counts)


def test_with_every_disagreement_labelled_the_gain_is_exact():
    before, after = mlp(), mlp(seed=1)
    found = compare(before, after, TensorDataset(XT, -TRUTH), rows=300, batch_size=64)
    first, second = before(XT).argmax(1), after(XT).argmax(1)
    assert found.rows == (first != second).nonzero()[:, 0].tolist()
    gain = int((second == TRUTH).sum() - (first == TRUTH).sum()) / 300
    assert found.gain(TRUTH[found.rows]) == pytest.approx([gain] * 3)
    assert pickle.loads(pickle.dumps(found)).gain(list(TRUTH[found.rows])).low == pytest.approx(
        gain
    )
    assert "nuclear_norm" in str(found)


@pytest.mark.parametrize(
    "counts", [(90, 60, 50, 800), (300, 2, 0, 50), (3, 0, 200, 9), (40, 25, 0, 9)]
)
def test_the_interval_covers_the_gain_in_accuracy(counts):
    tables, truth = outcomes(*counts), (counts[0] - counts[1]) / sum(counts)
    gains = np.array([looked_up(*tables, seed=seed).gain([0] * 50) for seed in range(150)])
    assert np.mean((gains[:, 1] <= truth) & (truth <= gains[:, 2])) >= 0.92
    assert gains[:, 0].mean() == pytest.approx(truth, abs=3 * gains[:, 0].std() / 150**0.5)


def test_with_two_classes_the_interval_is_close_to_wilsons():
    found = looked_up(*outcomes(7000, 3000, 0, 0))
    wins = sum(row < 7000 for row in found.rows)
    wilson = 2 * np.array(binomtest(wins, 50).proportion_ci(method="wilson")) - 1
    assert found.gain([0] * 50)[1:] == pytest.approx(wilson, abs=0.015)


def test_the_interval_covers_the_fall_in_error_despite_a_few_huge_differences():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=600)
    before, after = labels + rng.standard_cauchy(600), labels + 2 * rng.normal(size=600)
    truth, gains = np.abs(before - labels).mean() - np.abs(after - labels).mean(), []
    for seed in range(150):
        found = looked_up(before[:, None], after[:, None], seed=seed)
        assert len(set(found.rows)) == 50
        gains.append(found.gain(labels[found.rows]))
    estimates, lows, highs = np.array(gains).T
    assert np.mean((lows <= truth) & (truth <= highs)) >= 0.92
    assert estimates.mean() == pytest.approx(truth, abs=3 * estimates.std() / 150**0.5)


def test_models_that_never_disagree_need_no_label():
    found = compare(mlp(), mlp(), XT)
    assert (found.rows, found.gain([])) == ([], (0, 0, 0))
    assert "The gain is 0" in str(found)


def test_binary_outputs_tags_and_names_are_read_as_accuracy():
    rng = np.random.default_rng(0)
    logits, others, tags = rng.normal(size=(3, 40, 4))
    found = looked_up(logits, 1 / (1 + np.exp(-others)), task="binary")
    gain = np.mean((others > 0) == (tags > 0)) - np.mean((logits > 0) == (tags > 0))
    assert found.gain(tags[found.rows] > 0).estimate == pytest.approx(gain)
    names = np.array(["cat", "dog", "NA"], object)
    found = looked_up(*(names[table] for table in outcomes(5, 2, 1, 2)))
    assert found.gain(pd.Series(["cat"] * 8)).estimate == pytest.approx(0.3)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(0.5), mlp(norm=True))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.net(x.mul_(2))


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_models_are_evaluated_and_left_as_they_were(wrap):
    model = Restless()
    model.net[1].head.eval()
    before, modes = deepcopy(model), [module.training for module in model.modules()]
    state = torch.get_rng_state()
    assert compare(wrap(model), deepcopy(model).eval(), XT).rows == []
    assert len(rows_to_label(wrap(model), XT, 5)) == 5
    assert_same(model, before, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(state, torch.get_rng_state())


def test_dicts_and_texts_reach_the_model_whole():
    def by_length(texts):
        return torch.tensor([len(text) % 2 for text in texts])

    def nothing(texts):
        return torch.zeros(len(texts), dtype=torch.long)

    texts = ["a", "bb", "ccc"]
    assert compare(by_length, nothing, texts).rows == [0, 2]
    assert compare(by_length, nothing, [(text, 1) for text in texts]).rows == [0, 2]
    first, second = (
        lambda batch, net=net: {"logits": net(batch["x"])} for net in (mlp(), mlp(seed=1))
    )
    assert (
        compare(first, second, [{"x": x} for x in XT]).rows == compare(mlp(), mlp(seed=1), XT).rows
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compare(mlp(), mlp(), DataLoader(XT)), "Pass its dataset"),
        (lambda: compare(mlp(), mlp(), []), "empty"),
        (lambda: compare(mlp(), mlp(1), XT), "Make them alike"),
        (lambda: compare(mlp(), lambda x: (x, x), XT), "after must return"),
        (lambda: compare(lambda x: x / 0 * 0, mlp(), XT), "before predicts NaN"),
        (lambda: compare(mlp(), mlp(seed=1), XT).gain([0] * 49), "each of the 50"),
        (lambda: compare(mlp(), mlp(seed=1), XT).gain([3] * 50), "from 0 to 2"),
        (lambda: compare(mlp(), mlp(seed=1), XT).gain(["cat"] * 50), "models' terms"),
        (lambda: compare(mlp(), mlp(seed=1), XT).gain([None] + [0] * 49), "has no label"),
        (lambda: compare(mlp(), mlp(seed=1), XT).gain(np.ones((50, 3))), "task="),
        (lambda: compare(mlp(1), mlp(1, seed=1), XT).gain([0, 1] * 25), "task='binary'"),
        (lambda: rows_to_label(mlp(), XT, 301), "only 300"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_rows_to_label_cover_clusters_that_the_predictions_do_not_show():
    generator = torch.Generator().manual_seed(0)
    clusters = torch.arange(6).repeat_interleave(torch.tensor([200, 100, 40, 20, 10, 10]))
    points = torch.eye(6)[clusters] + 0.02 * torch.randn(380, 6, generator=generator)
    head = nn.Linear(6, 2)
    nn.init.zeros_(head.weight)
    assert clusters[rows_to_label(head, points, 6)].tolist() == list(range(6))


def test_identical_rows_still_give_distinct_rows_to_label():
    assert len(set(rows_to_label(mlp(), XT[:1].expand(20, 5), 7))) == 7
