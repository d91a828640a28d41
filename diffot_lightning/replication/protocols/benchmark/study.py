"""Running methods over tasks, resumably, and recording them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from diffot_lightning.replication import results
from diffot_lightning.replication.datasets import benchmark as data
from diffot_lightning.replication.protocols.benchmark import loop
from diffot_lightning.replication.protocols.benchmark.peers import PEERS
from diffot_lightning.replication.protocols.benchmark.tasks import Task

#: Takes the data folder, a task, a method, a seed and any further axes of the study.
Train = Callable[..., Any]


def train_peer(folder: Path, task: Task, method: str, seed: int) -> dict[str, Any]:
    """One run of one of `PEERS`, in the plain loop."""
    return loop.train(task, task.load(folder), PEERS[method](task), seed)


def run(
    name: str,
    train: Train,
    folder: Path,
    tasks: Sequence[Task],
    methods: Sequence[str],
    seeds: Sequence[int],
    record: bool,
    **axes: Sequence[Any],
) -> pd.DataFrame:
    """Run every method on every task, one seed after another."""
    named = {task.name: task for task in tasks}
    files = {path for task in tasks for path in data.files(folder, task.family)}

    def measure(seed: int, method: str, task: str, **others: Any) -> Any:
        return train(folder, named[task], method, seed, **others)

    jobs = results.grid(seed=seeds, **axes, method=methods, task=named)
    return results.run_study(name, measure, jobs, data=sorted(files), record=record)


def recorded() -> pd.DataFrame:
    """The recorded runs of the default and of its peers."""
    parts = [results.recorded(f"defaults/{part}") for part in ("default", "peers")]
    return pd.concat(parts, ignore_index=True)
