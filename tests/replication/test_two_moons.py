import pandas as pd

from diffot_lightning.replication.chapters import two_moons
from diffot_lightning.replication.reports import tuning


def test_table_5_is_reproduced_and_beats_plain_transport(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))
    runs = two_moons.run("cpu", methods="ot,diffusion-ot")
    errors = two_moons.errors(runs).loc["Mean"]
    assert len(runs) == 2 * 9 * 10
    assert errors["Diffusion-OT", "ours"] <= 0.12
    assert errors["Diffusion-OT", "ours"] < errors["OT", "ours"]


def test_tuning_picks_each_methods_best_mean_and_not_its_best_seed():
    runs = pd.DataFrame(
        [("a", 1, 0, 99), ("a", 1, 1, 10), ("a", 2, 0, 60), ("a", 2, 1, 70), ("b", 1, 0, 5)],
        columns=["method", "reg", "seed", "accuracy"],
    )
    assert list(tuning.best_runs(runs)["accuracy"]) == [60, 70, 5]
    assert list(tuning.summary(runs, {"a": "A", "b": "B"}).loc["A"]) == [65, "reg = 2", 59.75]
