"""A task with a few labelled target rows or with known shares, and the ways to use them."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from diffot_lightning.replication.datasets.benchmark import Domain
from diffot_lightning.replication.protocols.benchmark import loop, ours
from diffot_lightning.replication.protocols.benchmark.tasks import WIDTH, Task

ADDED, ADDED_AND_ADAPTED = "added to the source", "added, with the callback"
MINIMAX, OURS = "minimax entropy", "labelled_target"
METHODS = (ADDED, ADDED_AND_ADAPTED, MINIMAX, OURS)
TRUE_SHARES, ROUGH_SHARES = "true shares", "rough shares"
#: The most that each given share is off by, as a part of itself.
SHARE_ERRORS = {TRUE_SHARES: 0.0, ROUGH_SHARES: 0.5}
#: Regression and tags get the labels of this many classes.
_AS_CLASSES = 10
_TEMPERATURE, _ENTROPY_WEIGHT = 0.05, 0.1  # as Saito et al. set them


class _CosineHead(nn.Linear):
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(F.normalize(features)) / _TEMPERATURE


class MinimaxEntropy(loop.Method):
    """The head raises the target's entropy, and the features lower it (Saito et al., 2019).

    Up to half of the labelled rows of a step are the target's. With no classes, that is all.
    """

    statistics = "joint"

    def __init__(self, task: Task, known: Domain, seed: int) -> None:
        super().__init__(task)
        self.known, self.order = known, loop.batches(len(known[0]), task.batch_size, seed)
        self.heads: list[nn.Module] = []  # a list, so that the optimiser gets the head only once

    def prepare(self, network: nn.Sequential) -> None:
        if self.task.has_classes:
            network[1] = _CosineHead(WIDTH, len(network.get_parameter("1.weight")), bias=False)
            self.heads = [network[1]]

    def labelled(self, rows: Domain) -> Domain:
        picked = next(self.order)
        x, y = (torch.cat([own, few[picked]]) for own, few in zip(rows, self.known, strict=True))
        return x, y

    def forward(self, features: list[Tensor], outputs: list[Tensor], labels: Tensor) -> Tensor:
        if not self.heads:
            return super().forward(features, outputs, labels)
        logits = self.heads[0](2 * features[1].detach() - features[1])  # reverses the gradient
        return _ENTROPY_WEIGHT * (logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def drawn(labels: Tensor, count: int, seed: int) -> Tensor:
    """Which rows get a label: ``count`` of each class at random, and never over half of one."""
    if labels.ndim == 2:
        labels, count = labels.new_zeros(len(labels)), count * _AS_CLASSES
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    chosen = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        rows = order[labels[order] == label]
        chosen[rows[: min(count, len(rows) // 2)]] = True
    return chosen


def train(folder: Path, task: Task, method: str, seed: int, labels: int) -> dict[str, Any]:
    """One run with ``labels`` labels a class, scored on the target's other rows."""
    (xs, ys), held, (xt, yt) = task.load(folder)
    chosen = drawn(yt, labels, seed)
    known, rest = (xt[chosen], yt[chosen]), (xt[~chosen], yt[~chosen])
    apart = (xs, ys), held, rest
    added = (torch.cat([xs, known[0]]), torch.cat([ys, known[1]])), held, rest
    if method == ADDED:
        return loop.train(task, added, loop.Method(task), seed)
    if method == MINIMAX:
        return loop.train(task, apart, MinimaxEntropy(task, known, seed), seed)
    if method == ADDED_AND_ADAPTED:
        return loop.scores(task, ours.fitted(task, added, seed), apart)
    network = ours.fitted(task, apart, seed, labelled_target=TensorDataset(*known))
    return loop.scores(task, network, apart)


def train_with_shares(folder: Path, task: Task, method: str, seed: int) -> dict[str, Any]:
    """One run with ``class_shares=``, as one of `SHARE_ERRORS` gives them."""
    (_, ys), _, (_, yt) = domains = task.load(folder)
    counts = yt.bincount(minlength=int(ys.max()) + 1)
    errors = torch.rand(len(counts), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    shares = (counts * (1 + SHARE_ERRORS[method] * errors)).tolist()
    return loop.scores(task, ours.fitted(task, domains, seed, class_shares=shares), domains)
