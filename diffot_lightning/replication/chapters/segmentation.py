"""The chapter on dense shifts: its runs, its table, its timings and its picture."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Callback
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import DiffusionOT
from diffot_lightning.replication import results
from diffot_lightning.replication.datasets import segmentation as dense
from diffot_lightning.replication.parameters import by_profile, chosen, data_folder
from diffot_lightning.replication.protocols import segmentation as protocol
from diffot_lightning.replication.protocols.machine import fit_quietly

STUDY, COST = "segmentation/dice", "segmentation/cost"
_STEPS, _STAND_IN_STEPS = 600, 100
_MODELS = (protocol.SOURCE_ONLY, protocol.STATISTICS, protocol.ENTROPY, protocol.DEFAULT)
_PLAIN, _CALLBACK = "Plain pass over both domains", "The callback"
_SIDE, _CLASSES, _TIMED_STEPS = 512, 19, 5  # as in street scenes


def run(
    profile: str,
    data: str | Path = "",
    tasks: str | Sequence[str] = "",
    methods: str | Sequence[str] = "",
    record: bool = False,
) -> pd.DataFrame:
    """One seed of every task and method, or three under the ``paper`` profile."""
    real = by_profile(profile, quick=False, cpu=True, paper=True)
    if record and not real:
        raise ValueError("The quick profile uses stand-in data, which is never recorded.")
    folder, steps = data_folder(data), _STEPS if real else _STAND_IN_STEPS
    names = chosen("task", tasks, dense.TASKS if real else [dense.STAND_IN])
    seeds = range(by_profile(profile, quick=1, cpu=1, paper=3))
    jobs = results.grid(seed=seeds, task=names, method=chosen("method", methods, protocol.METHODS))
    return results.run_study(
        STUDY if real else "segmentation/stand-in",
        partial(protocol.measure, folder, steps=steps),
        jobs,
        settings={"steps": steps},
        data=sorted({path for name in names for path in dense.files(folder, name)}),
        record=record,
    )


def table(runs: pd.DataFrame, domain: str) -> pd.DataFrame:
    """Each model's Dice score on one domain: the mean over seeds, and their standard deviation."""

    def cell(scores: pd.Series) -> str:
        return f"{scores.mean():.1f}" + (f" ± {scores.std():.1f}" if len(scores) > 1 else "")

    cells = runs.pivot_table(domain, "model", "task", aggfunc=cell, sort=False)
    return cells.reindex([model for model in _MODELS if model in cells.index])


def run_cost(record: bool = False) -> pd.DataFrame:
    """Time and peak memory of a step on one large image of each domain."""
    return results.run_study(COST, _cost, [{"side": _SIDE, "classes": _CLASSES}], record=record)


class _BothDomains(protocol.Segmenter):
    def training_step(self, batch: Any) -> torch.Tensor:
        images, classes = batch
        logits, target = self.network(torch.cat([images, images.flip(3)])).chunk(2)
        return torch.nn.functional.cross_entropy(logits, classes) + 0 * target[..., 0, 0].sum()


class _Meter(Callback):
    """Times each step but the first, and finds the peak of the last one's allocations."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.profiler = torch.autograd.profiler.profile(profile_memory=True)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self.starts.append(time.process_time())
        if trainer.global_step == trainer.max_steps - 1:
            self.profiler.__enter__()

    def on_train_end(self, *_: Any) -> None:
        self.profiler.__exit__(None, None, None)

    def figures(self) -> dict[str, float]:
        recorded: Any = self.profiler.kineto_results
        events = (event for event in recorded.events() if event.name() == "[memory]")
        sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        seconds = torch.tensor(self.starts, dtype=torch.float64).diff()[1:].median()
        return {
            "ms": 1000 * float(seconds),
            "MiB": float(torch.tensor(sizes).cumsum(0).max()) / 2**20,
        }


def _cost(side: int, classes: int) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    images, labels = torch.rand(1, 3, side, side), torch.randint(classes, (1, side, side))
    source, rows = DataLoader(TensorDataset(images, labels)), []
    for name in (_PLAIN, _CALLBACK):
        network, meter = protocol.UNet(3, classes, width=16), _Meter()
        if name == _PLAIN:
            module, callbacks = _BothDomains(network), [meter]
        else:
            module, callbacks = protocol.Segmenter(network), [DiffusionOT(images.flip(3)), meter]  # type: ignore[assignment, list-item, arg-type]
        fit_quietly(module, [source], callbacks, max_steps=_TIMED_STEPS + 2)
        rows.append({"step": name} | meter.figures())
    return rows


def before_and_after(data: str | Path = "", task: str = "DRIVE→CHASE") -> Figure:
    """The first target image that was not adapted to, with its truth and both predictions."""
    folder = data_folder(data)
    images = dense.load(folder, task)[1].test
    pixels, scored = images.pixels[:1], images.classes[0] != dense.IGNORED
    panels = {
        "A target image": pixels[0].permute(1, 2, 0),
        "Its vessels": images.classes[0] * scored,
    }
    for title, method in (
        ("Source only", protocol.SOURCE_ONLY),
        ("With the callback", protocol.DEFAULT),
    ):
        network = protocol.trained(folder, task, method, 0, _STEPS)
        score = protocol.dice(network, dense.Images(pixels, images.classes[:1]))
        panels[f"{title}: Dice {score:.0f}"] = protocol.predicted(network, pixels)[0] * scored
    figure, axes = plt.subplots(1, len(panels), figsize=(11, 3), layout="constrained")
    for ax, (title, picture) in zip(axes, panels.items(), strict=True):
        ax.imshow(picture, cmap="gray_r")
        ax.set(title=title, xticks=[], yticks=[])
    return figure
