import numpy as np
import pandas as pd
import pytest
import sklearn

from diffot_lightning.replication.chapters import estimator_defaults
from diffot_lightning.replication.datasets.estimator_pairs import Pair
from diffot_lightning.replication.protocols import estimator_peers


@pytest.fixture(autouse=True)
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))


def test_the_default_beats_no_adaptation():
    table = estimator_defaults.run(methods="default,euclidean cost,no adaptation")
    assert (table["default"] > table["no adaptation"] + 15).all()
    assert (table["default"] != table["euclidean cost"]).any()


def test_the_default_beats_the_papers_tuned_figure_from_one_source(data_dir):
    table = estimator_defaults.run(data=data_dir, task="mi2-one-source", methods="default")
    assert table["default"].item() >= 71


def test_the_default_does_no_harm_when_the_target_lacks_most_classes(data_dir):
    task, methods = "office-31-ten-classes", "default,no adaptation"
    scores = estimator_defaults.run(data=data_dir, task=task, methods=methods).iloc[0]
    assert scores["default"] >= scores["no adaptation"]


def test_the_peers_and_the_default_meet_on_the_same_pairs():
    rng, y = np.random.default_rng(0), np.arange(90) % 3
    Xs, Xt = 3 * rng.normal(size=(3, 6))[y] + rng.normal(size=(2, 90, 6))
    pairs = {"a": Pair(Xs, y, Xt + 20, y)}
    rows = [row for side in ("ours", "skada") for row in estimator_peers.measure(pairs, side, "a")]
    found = {row["method"]: row["accuracy"] for row in rows}
    assert (
        found["no adaptation"]
        < 60
        < 90
        < min(found["default"], found["CORAL"], found["linear OT 1"])
    )
    assert not sklearn.get_config()["enable_metadata_routing"]


def test_the_findings_name_each_groups_lead_and_harms():
    index = pd.MultiIndex.from_product([["pacs", "gas"], ["a"]], names=["data set", "pair"])
    pairs = pd.DataFrame(50.0, index, ["no adaptation", "default", *estimator_peers.PEERS])
    pairs["default"], pairs["CORAL"] = [46, 60], [52, 53]
    fresh, _, design = estimator_peers.findings(pairs).splitlines()
    assert "-6.0 points from skada's best adapter there (CORAL)" in fresh
    assert "points on 1 of them" in fresh
    assert "+7.0 points" in design
    assert "points on 0 of them" in design
