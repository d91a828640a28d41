"""Every public feature on random data of a usual and of a large size, beside a plain baseline."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import mne
import numpy as np
import torch
from lightning.pytorch import Callback
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from sklearn.svm import SVC
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import (
    AlignmentLoss,
    DiffusionOT,
    TransportClassifier,
    compare,
    eeg,
    plots,
    rows_to_label,
)
from diffot_lightning.replication.protocols.machine import fit_quietly
from diffot_lightning.replication.protocols.networks import PlainClassifier
from diffot_lightning.replication.protocols.speed_step import on_threads
from diffot_lightning.replication.protocols.speed_training import BothDomains, adam
from diffot_lightning.training.monitors.scores import target_scores

#: Ours and the baseline, in seconds.
Times = tuple[float, float]

_INPUTS, _STEPS, _SETTLING = 256, 12, 4


def _seconds(work: Callable[[], Any], rounds: int = 2) -> float:
    """The least processor time of some rounds, with that of any child process."""

    def now() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    times = []
    for _ in range(rounds):
        start = now()
        work()
        times.append(now() - start)
    return min(times)


def _classes(rows: int, width: int, classes: int) -> tuple[Tensor, Tensor]:
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(classes, (rows,))
    return torch.randn(rows, width).add_(centres[labels], alpha=0.3), labels


def _network(width: int = 128, classes: int = 10) -> nn.Sequential:
    body = nn.Sequential(nn.Linear(_INPUTS, width), nn.ReLU())
    return nn.Sequential(body, nn.Linear(width, classes))


class _Starts(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.times.append(time.process_time())


def _fit(
    adapt: bool, source: DataLoader, target: Tensor, network: nn.Sequential, steps: int
) -> list[float]:
    kind, starts = PlainClassifier if adapt else BothDomains, _Starts()
    model = kind(network[0], network[1], adam)
    model.target = target
    callbacks = [starts, *[DiffusionOT(TensorDataset(target))] * adapt]
    fit_quietly(model, [source], callbacks, max_steps=steps)
    return starts.times


def _step(rows: int, width: int, classes: int) -> Times:
    x, y = _classes(rows * _STEPS, _INPUTS, classes)
    source = DataLoader(TensorDataset(x, y), rows)
    ours, plain = (
        median(np.diff(_fit(adapt, source, x + 1, _network(width, classes), _STEPS))[_SETTLING:])
        for adapt in (True, False)
    )
    return ours, plain


def _first_step(rows: int) -> Times:
    source, target = DataLoader(TensorDataset(*_classes(640, _INPUTS, 10)), 64), _rows(rows)
    ours, plain = (partial(_fit, adapt, source, target, _network(), 1) for adapt in (True, False))
    return _seconds(ours), _seconds(plain)


def _rows(count: int) -> Tensor:
    return torch.empty(count, _INPUTS).uniform_(-1, 1)


def _import() -> Times:
    lines = "from diffot_lightning import DiffusionOT", "import lightning.pytorch"
    ours, plain = (partial(subprocess.run, [sys.executable, "-c", x], check=True) for x in lines)
    return _seconds(ours, 1), _seconds(plain, 1)


@torch.no_grad()
def _predict(models: list[nn.Sequential], target: Tensor) -> None:
    for (rows,) in DataLoader(TensorDataset(target), 128):
        for model in models:
            model(rows)


def _compare(rows: int) -> Times:
    models, target = [_network(), _network()], _rows(rows)
    ours = partial(compare, models[0], models[1], TensorDataset(target))
    return _seconds(ours, 1), _seconds(partial(_predict, models, target), 1)


def _pick(rows: int, count: int) -> Times:
    model, target = _network(), _rows(rows)
    ours = partial(rows_to_label, model, TensorDataset(target), count)
    return _seconds(ours, 1), _seconds(partial(_predict, [model], target), 1)


def _scores(width: int, classes: int) -> Times:
    network, (x, _) = (
        _network(width, classes).requires_grad_(False),
        _classes(2048, _INPUTS, classes),
    )
    ours = partial(target_scores, network[0](x), network(x).softmax(1))
    return _seconds(ours, 1), _seconds(partial(_predict, [network], x))


def _plots(rows: int, width: int, classes: int) -> Times:
    (x, y), logits = _classes(rows, width, classes), torch.randn(rows, classes)
    alignment = AlignmentLoss().align(x, y, x + 1, logits)

    def scatter(_: Any) -> Figure:
        (figure := Figure(layout="constrained")).subplots().scatter(x[:, 0], x[:, 1], c=y)
        return figure

    def draw(*makers: Callable[[Any], Figure]) -> None:
        for maker in makers:
            FigureCanvasAgg(maker(alignment)).draw()

    ours = partial(draw, plots.plot_plan, plots.plot_mass, plots.plot_embeddings)
    return _seconds(ours), _seconds(partial(draw, *[scatter] * 3))


def _classifier(rows: int) -> Times:
    (x, y), (target, _) = ([t.numpy() for t in _classes(rows, 64, 10)] for _ in range(2))
    ours = _seconds(lambda: TransportClassifier().fit(x, y).adapt(target + 1).predict(target + 1))
    return ours, _seconds(lambda: SVC().fit(x, y).predict(target + 1))


def _eeg(minutes: int) -> Times:
    info, cues = mne.create_info(32, 250, "eeg"), np.arange(2, 60 * minutes - 6, 6)
    signal = 1e-5 * np.random.default_rng(0).standard_normal((32, 250 * 60 * minutes))
    raw = mne.io.RawArray(signal, info, verbose=False)
    raw.set_annotations(mne.Annotations(cues, 0, np.resize(["left", "right"], len(cues))))

    def plain() -> Any:
        with mne.use_log_level("error"):
            trials = mne.Epochs(raw.copy().filter(8, 30), tmin=0.5, tmax=3.5, baseline=None)
            return [np.cov(trial) for trial in trials.get_data()]

    return _seconds(partial(eeg.covariances, raw, ["left", "right"])), _seconds(plain)


_BY_HAND, _PASS = "both domains by hand, with no alignment", "predicting the same rows"
#: Each feature's measurement, its baseline, and the sizes at which it is taken.
FEATURES: dict[str, tuple[Callable[..., Times], str, list[tuple[int, ...]]]] = {
    "A step: batch {:,}, width {:,}, {:,} classes": (
        _step,
        _BY_HAND,
        [(64, 128, 10), (640, 128, 10), (64, 4096, 10), (64, 128, 1000), (64, 4096, 1000)],
    ),
    "A fit of one step: {:,} target rows": (_first_step, _BY_HAND, [(1000,), (10**6,)]),
    "Importing DiffusionOT": (_import, "importing Lightning", [()]),
    "Scores of 2,048 rows: width {:,}, {:,} classes": (_scores, _PASS, [(128, 10), (4096, 1000)]),
    "Three plots: batch {:,}, width {:,}, {:,} classes": (
        _plots,
        "three scatter plots",
        [(64, 128, 10), (640, 4096, 1000)],
    ),
    "compare: {:,} rows": (_compare, _PASS, [(10**4,), (10**6,)]),
    "rows_to_label: {:,} rows, {:,} labels": (_pick, _PASS, [(10**4, 30), (10**6, 3000)]),
    "TransportClassifier: {:,} rows": (_classifier, "an SVC, unadapted", [(400,), (4000,)]),
    "eeg.covariances: {} minutes": (_eeg, "MNE and numpy.cov", [(3,), (30,)]),
}


def survey() -> list[dict[str, Any]]:
    """Time every feature on one thread."""
    table = []
    torch.manual_seed(0)
    with on_threads(1):
        for name, (measure, baseline, sizes) in FEATURES.items():
            for size in sizes:
                ours, theirs = (round(1000 * seconds, 1) for seconds in measure(*size))
                row = {"feature": name.format(*size), "ms": ours}
                table.append(row | {"baseline": baseline, "baseline ms": theirs})
    return table
