"""Two real gloo ranks against one process on the joined batch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from diffot_lightning import DiffusionOT
from tests.training.dense import DENSE, rows, segmenter, tagger_by_hand, texts, transformer
from tests.training.kit import (
    Plain,
    aligning,
    by_hand,
    by_source_statistics,
    class_term,
    descend,
    loader,
    mlp,
    trainer,
)
from tests.training.ranks import MANY, XS, XT, YS

pytestmark = pytest.mark.xdist_group("ranks")


def launch(folder, *arguments):
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", *arguments]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=400)


def resumable(steps):
    fit = trainer(aligning(loader(MANY[2], batch_size=8)), max_steps=steps)
    fit.fit(Plain(mlp()), loader(XS, YS))
    return fit


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Both ranks' results for a scenario. One launch runs them all."""
    folder = tmp_path_factory.mktemp("ranks")
    resumable(2).save_checkpoint(folder / "one_process.ckpt")
    torchrun = (
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    launch(folder, *torchrun, "-m", "tests.training.ranks")
    results = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]

    def of(scenario):
        for result in results:
            assert not isinstance(result[scenario], str), result[scenario]
        return [result[scenario] for result in results]

    return of


def assert_weights(results, net):
    for result in results:
        for name, expected in net.named_parameters():
            torch.testing.assert_close(result["state"][name], expected, atol=1e-7, rtol=0)


def one_process(net):
    return by_hand(net, XS, YS, XT)


@pytest.mark.parametrize(
    "scenario",
    ["ddp", "static_graph", "unused_parameters", "unsharded_iterable", "fabric", "fsdp2"],
)
def test_two_ranks_end_on_the_weights_of_one_process(ranks, scenario):
    assert_weights(ranks(scenario), descend(mlp(), one_process))


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_strategies_that_start_their_own_processes(strategy, tmp_path):
    launch(tmp_path, "tests.training.ranks", strategy)
    assert_weights([{"state": torch.load(tmp_path / "launched.pt")}], descend(mlp(), one_process))


def test_the_default_loss_does_not_depend_on_the_number_of_ranks(ranks):
    xs, ys, xt = MANY
    trainer(DiffusionOT(loader(xt)), max_steps=4).fit(module := Plain(mlp()), loader(xs, ys))
    assert_weights(ranks("default_loss"), module.net)


def test_batch_norm_goes_by_each_ranks_own_source_rows(ranks):
    def total(net):
        parts = [by_source_statistics(net.body, XS[r::2], XT[5 * r : 5 * r + 5]) for r in range(2)]
        source, target = map(torch.cat, zip(*parts, strict=True))
        labels = torch.cat([YS[0::2], YS[1::2]])
        own = F.cross_entropy(net.head(source), labels)
        return own + class_term(source, labels, target, net.head(target))

    assert_weights(ranks("batch_norm"), descend(mlp(norm=True), total))


def test_accumulation(ranks):
    def total(net):
        return sum(by_hand(net, XS[k : k + 6], YS[k : k + 6], XT) for k in (0, 6)) / 2

    assert_weights(ranks("accumulation"), descend(mlp(), total))


def test_uneven_batches_keep_one_exact_plan(ranks):
    def total(net):  # the user's own loss is a mean of the ranks' means
        own = sum(F.cross_entropy(net(XS[k]), YS[k]) for k in (slice(7), slice(7, None))) / 2
        return own + class_term(net.body(XS), YS, net.body(XT), net(XT))

    assert_weights(ranks("uneven"), descend(mlp(), total))


def test_shards_of_unequal_length_each_go_round(ranks):
    net = mlp()
    for step in range(7):
        target = torch.cat([XT[:2], XT[2:].split(3)[step % 3]])
        net = descend(net, lambda net, target=target: by_hand(net, XS, YS, target), 1)
    assert_weights(ranks("unequal_shards"), net)


def test_non_finite_features_on_one_rank_make_every_rank_skip_the_term(ranks):
    assert_weights(ranks("non_finite"), descend(mlp(), lambda n: F.cross_entropy(n(XS), YS)))
    assert [result["logged"]["diffot/nonfinite_steps"] for result in ranks("non_finite")] == [2, 2]


def test_past_the_limit_each_group_has_its_own_plan(ranks):
    def total(net):
        return sum(by_hand(net, XS[r::2], YS[r::2], XT[5 * r : 5 * r + 5]) for r in range(2)) / 2

    assert_weights(ranks("groups"), descend(mlp(), total))
    sizes = [ranks(name)[0]["logged"]["diffot/group_size"] for name in ("groups", "ddp")]
    assert sizes == [1, 2]


def test_label_free_scores_equal_those_of_one_process(ranks):
    fit = trainer(aligning(loader(XT)))
    fit.fit(Plain(mlp()), loader(XS, YS), loader(XS, YS))
    expected = {k: float(v) for k, v in fit.callback_metrics.items() if "target_" in k}
    assert len(expected) == 3
    assert ranks("scores") == [pytest.approx(expected, abs=1e-6)] * 2


def test_two_ranks_resume_the_checkpoint_of_one_process(ranks):
    assert_weights(ranks("resumed"), resumable(4).lightning_module.net)


def test_the_sampler_balances_the_global_batch_with_default_flags(ranks):
    (first, labels), (second, _) = ranks("balanced")
    batches = torch.cat([first, second], 1)
    assert all(labels[batch].bincount().tolist() == [2, 2, 2] for batch in batches)
    assert all(len(batch.unique()) == 6 for batch in batches)
    assert not torch.equal(batches[:8], batches[8:])


def test_a_step_adds_one_collective(ranks):
    without, with_callback = ranks("collectives")[0]
    assert with_callback - without == 1


def test_one_labelled_row_serves_every_rank(ranks):
    def total(net):
        return one_process(net) + F.cross_entropy(net(XT[:1]), YS[:1]) / 14

    assert_weights(ranks("labelled"), descend(mlp(), total))


def test_a_segmenter_with_one_image_on_each_rank(ranks):
    xs, masks, xt = DENSE

    def total(net):
        features = rows(net[:2](xs)), rows(net[:2](xt))
        alignment = class_term(features[0], masks.flatten(), features[1], rows(net(xt)))
        return F.cross_entropy(net(xs), masks) + alignment

    assert_weights(ranks("segmentation"), descend(segmenter(), total))


def test_a_token_classifier_whose_ranks_hold_texts_of_other_lengths(ranks):
    sources = [texts(3, 5 + rank, seed=rank) for rank in range(2)]
    targets = [texts(2, 6 - 2 * rank, seed=7 + rank) for rank in range(2)]
    net = transformer(transformers.BertForTokenClassification)
    assert_weights(ranks("tagging"), descend(net, lambda n: tagger_by_hand(n, sources, targets)))


def test_a_rank_that_skips_its_batch_keeps_the_others_from_waiting(ranks):
    def own(net):
        return F.cross_entropy(net(XS[::2]), YS[::2]) / 2

    net = descend(descend(mlp(), own, 1), one_process, 1)
    net = descend(
        net, lambda n: own(n) + class_term(n.body(XS[::2]), YS[::2], n.body(XT), n(XT)), 1
    )
    assert_weights(ranks("skipping"), net)


def test_a_check_that_fails_on_one_rank_fails_on_all(ranks):
    assert all("reads batch['z']" in result["error"] for result in ranks("failing_together"))
