"""The defaults, selection and speed chapters' protocols and tables."""

from dataclasses import replace

import pandas as pd
import pytest

from diffot_lightning.replication import defaults, selection, speed
from diffot_lightning.replication.defaults_protocol import ABLATIONS, BASELINES, train
from diffot_lightning.replication.defaults_tasks import STAND_INS, TASKS
from diffot_lightning.replication.speed_step import CONTENDERS, time_steps
from diffot_lightning.replication.speed_training import time_training


@pytest.mark.parametrize("method", ["default", *BASELINES, *ABLATIONS])
def test_every_method_changes_what_source_only_learns(method, tmp_path):
    task = replace(STAND_INS["Stand-in digits"], steps=60)
    assert train(tmp_path, task, method, 0) != train(tmp_path, task, "source-only", 0)


def test_every_task_loads_and_has_the_label_shift_that_it_names(data_dir):
    classes = {}
    for name, task in TASKS.items():
        (xs, ys), (xt, yt) = task.load(data_dir)
        assert task.network(xs, ys)(xt[:2]).shape[0] == 2
        classes[name] = len(ys.unique()), len(yt.unique())
    assert classes["Amazon→a third of Webcam"] == (31, 10)
    assert classes["Two thirds of Webcam→Amazon"] == (21, 31)
    assert classes["MNIST→MNIST, three uneven classes"] == (3, 3)
    assert classes["USPS→half of MNIST"] == (10, 5)
    assert 3 * sum(task.role != "working" for task in TASKS.values()) >= len(TASKS)


def test_harm_is_a_fall_in_accuracy_or_a_rise_in_error():
    runs = pd.DataFrame(
        {"task": task, "method": method, "seed": seed, "score": score}
        for task in TASKS
        for seed in range(2)
        for method, score in (("source-only", 20), ("default", 22))
    )
    verdicts = defaults.harm_table(runs).Verdict
    assert verdicts[verdicts == "harm"].index.tolist() == ["Tilt, USPS→MNIST"]


def test_a_selector_is_judged_against_the_last_step():
    curve = [[50, 1, 3, 1], [70, 3, 2, 2], [60, 2, 1, 3]]
    table = selection.choices(pd.DataFrame([{"method": "m", "task": "t", "curve": curve}]))
    assert table.gain.tolist() == [10, -10, 0, 10]
    assert table["rank"].tolist() == pytest.approx([1, -0.5, 0.5, 1])


def test_the_benchmarks_run_every_contender_and_check_our_accuracy():
    table = pd.DataFrame(time_steps(40, 16, 1, 2, CONTENDERS, "cpu")).set_index("contender")
    assert table.index.tolist() == list(CONTENDERS)
    assert 0 < table.error["Ours"] < 0.01
    assert len(time_training(20, 1, "32-true", "cpu")) == len(speed.time_costs(40)) == 3
