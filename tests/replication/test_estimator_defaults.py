import pytest

from diffot_lightning.replication import estimator_defaults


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
