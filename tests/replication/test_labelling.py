import pandas as pd
import pytest

from diffot_lightning.replication.chapters import labelling
from diffot_lightning.replication.protocols.benchmark.tasks import DESIGN, HALVES


def test_the_tasks_share_no_data_set_with_the_design():
    assert len(labelling.TASKS) > 5
    assert not labelling.TASKS.keys() & {task.family for task in HALVES[DESIGN]}


def test_the_mean_lead_counts_each_task_once():
    scores = [("a", 50, 60), ("a", 50, 56), ("a", 50, 58), ("b", 70, 72)]
    runs = pd.DataFrame(scores, columns=["task", "random", "chosen"]).assign(unlabelled=0)
    mean = labelling.choice_table(runs).loc["Mean"]
    assert [mean["Chosen less random"], mean["Standard error"]] == pytest.approx([5, 3])
