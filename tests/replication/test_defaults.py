"""The default's benchmark, and the tables of the defaults, selection and speed chapters."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from diffot_lightning.replication.chapters import defaults, selection, speed
from diffot_lightning.replication.datasets import benchmark as data
from diffot_lightning.replication.protocols.benchmark import loop, ours, study
from diffot_lightning.replication.protocols.benchmark.peers import PEERS, RELEASED, SOURCE_ONLY
from diffot_lightning.replication.protocols.benchmark.tasks import (
    DESIGN,
    HALVES,
    SET_ASIDE,
    STAND_IN,
    TASKS,
)
from diffot_lightning.replication.protocols.speed_default import time_default
from diffot_lightning.replication.protocols.speed_step import CONTENDERS, time_steps
from diffot_lightning.replication.protocols.speed_training import time_training

SHORT = replace(STAND_IN, steps=40, network="deep, batch norm", shares="a third of the classes")


@pytest.fixture(autouse=True)
def _output(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))


@pytest.fixture
def outputs(monkeypatch):
    """Makes a run return its network's outputs, which tell runs apart where accuracies may tie."""
    monkeypatch.setattr(loop, "scores", lambda _, net, rows: {"": net.eval()(rows[2][0]).tolist()})


def test_the_halves_share_no_file_and_no_name():
    design, aside = (
        {name for task in HALVES[half] for name in data.FAMILIES[task.family].files}
        for half in (DESIGN, SET_ASIDE)
    )
    assert not design & aside
    assert len(TASKS) == sum(map(len, HALVES.values())) >= 60


@pytest.mark.usefixtures("outputs")
def test_every_peer_changes_what_source_only_learns(tmp_path):
    # The released default needs the repository's history, which a checkout may lack.
    found = [str(study.train_peer(tmp_path, SHORT, name, 0)) for name in PEERS if name != RELEASED]
    assert len(set(found)) == len(found)


@pytest.mark.usefixtures("outputs")
def test_every_ablation_changes_what_the_default_learns(tmp_path):
    found = [str(ours.train_ablated(tmp_path, SHORT, name, 0)) for name in ours.ABLATIONS]
    assert len(set(found)) == len(found)


def test_the_default_adapts_alike_in_the_callback_and_in_the_plain_loop(tmp_path):
    alone = study.train_peer(tmp_path, STAND_IN, SOURCE_ONLY, 0)["score"]
    plain = ours.train_ablated(tmp_path, STAND_IN, ours.IN_THE_LOOP, 0)["score"]
    assert plain > alone + 15
    assert ours.train(tmp_path, STAND_IN, 0)["score"] > alone + 15


def test_a_target_with_three_of_the_ten_digits_gains(data_dir):
    task = TASKS["digits: mnist→usps, a third of the classes"]
    assert task.load(data_dir)[2][1].unique().tolist() == [1, 4, 7]
    alone = study.train_peer(data_dir, task, SOURCE_ONLY, 0)["score"]
    assert ours.train(data_dir, task, 0)["score"] > alone + 10


def test_the_summary_pairs_seeds_and_counts_harm():
    harmed, *others = [task.name for task in HALVES[DESIGN]]
    rows = [(task, SOURCE_ONLY, 0, 50) for task in (harmed, *others)]
    rows += [(harmed, ours.DEFAULT, 0, 46), (harmed, ours.DEFAULT, 1, 99)]
    rows += [(task, ours.DEFAULT, 0, 52) for task in others]
    runs = pd.DataFrame(rows, columns=["task", "method", "seed", "score"]).assign(source=90)
    table = defaults.summary(runs, DESIGN)
    assert table.loc[ours.DEFAULT, ["Tasks harmed", "Worst task"]].tolist() == [1, -4]
    assert table["Behind ours"][SOURCE_ONLY] == pytest.approx(2 - 6 / len(HALVES[DESIGN]))


def test_a_constants_effect_is_recovered_beside_the_tasks_own():
    rng = np.random.default_rng(0)
    runs = pd.DataFrame({name: rng.choice([0.5, 1, 2], 200) for name in ours.CONSTANTS})
    runs["task"] = rng.integers(5, size=200)
    runs["score"] = 10 * runs.task - 4 * (runs.reg == 2)
    table = defaults.constant_table(runs)[["Halved", "Doubled"]]
    assert table.Doubled["reg"] == pytest.approx(-4)
    assert table.abs().sum().sum() == pytest.approx(4)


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


def test_the_defaults_payload_depends_on_neither_the_ranks_nor_the_batch():
    jobs = (2, 5), (999, 700)
    sizes = {time_default(ranks, rows, 64, 10)["MiB reduced"] for ranks, rows in jobs}
    assert len(sizes) == 1
    assert min(sizes) > 0
