"""The methods that the default is compared with, each with one setting for every task.

Those that train on the target use joint batch norm, as their authors' code does.
"""

import importlib
import math
import shutil
import subprocess
import sys
from functools import cache
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffot_lightning import AlignmentLoss
from diffot_lightning.replication import provenance, results
from diffot_lightning.replication.protocols.benchmark.loop import Method
from diffot_lightning.replication.protocols.benchmark.tasks import WIDTH, Task

#: The commit of version 0.2.0.
RELEASE = "87e3e9c"


class TargetStatistics(Method):
    """Train on the source, then take batch norm's statistics from the target (Li et al., 2017)."""

    def finish(self, network: nn.Module, target: Tensor) -> None:
        torch.optim.swa_utils.update_bn([target], network)


class _Scheduled(Method):
    statistics = "joint"
    steps = 0

    def progress(self) -> float:
        """Count a step, and return the share of the run that is done."""
        self.steps += 1
        return self.steps / self.task.steps


class Dann(_Scheduled):
    """A domain classifier behind a reversed gradient, on its schedule (Ganin et al., 2016)."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        torch.manual_seed(0)
        self.critic = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, features: list[Tensor], outputs: list[Tensor], labels: Tensor) -> Tensor:
        both, strength = torch.cat(features), math.tanh(5 * self.progress())
        guesses = self.critic(both.detach() - strength * (both - both.detach()))[:, 0]
        truth = (torch.arange(len(both)) < len(labels)).float()
        return F.binary_cross_entropy_with_logits(guesses, truth)


class Mcc(Method):
    """Minimum class confusion at a temperature of 2.5 (Jin et al., 2020). It needs classes."""

    statistics = "joint"

    def forward(self, features: list[Tensor], outputs: list[Tensor], labels: Tensor) -> Tensor:
        if not self.task.has_classes:
            return super().forward(features, outputs, labels)
        predicted = (outputs[1] / 2.5).softmax(1)
        weights = 1 + torch.special.entr(predicted.detach()).sum(1, keepdim=True).neg().exp()
        confusion = (weights * predicted).T @ predicted
        return 1 - (confusion.diagonal() / confusion.sum(1)).mean()


class Bnm(Method):
    """Batch nuclear-norm maximisation (Cui et al., 2020). It needs classes."""

    statistics = "joint"

    def forward(self, features: list[Tensor], outputs: list[Tensor], labels: Tensor) -> Tensor:
        if not self.task.has_classes:
            return super().forward(features, outputs, labels)
        return -torch.linalg.svdvals(outputs[1].softmax(1)).sum() / len(outputs[1])


class Jumbot(_Scheduled):
    """The preset ``jumbot/office-home``, after a sixth of the steps."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.loss = AlignmentLoss.from_preset("jumbot/office-home", label_loss=task.label_loss)

    def forward(self, features: list[Tensor], outputs: list[Tensor], labels: Tensor) -> Tensor:
        if self.progress() < 1 / 6:
            return super().forward(features, outputs, labels)
        return self.loss(features[0], labels, features[1], outputs[1])


class Aligned(Method):
    """An :class:`AlignmentLoss`, called as the callback calls it."""

    def __init__(self, task: Task, loss: Any, statistics: str) -> None:
        super().__init__(task)
        self.loss, self.statistics, self.recent = loss, statistics, None

    def forward(self, features: list[Tensor], outputs: list[Tensor], labels: Tensor) -> Tensor:
        batch = features[0], labels, features[1], outputs[1]
        alignment = self.loss.align(*batch, source_logits=outputs[0], recent=self.recent)
        self.recent = alignment.recent
        return alignment.loss


def released_default(task: Task) -> Method:
    """The default of version 0.2.0, taken from the repository's history."""
    losses, label_losses = _released()
    label_loss = getattr(label_losses, type(task.label_loss).__name__)()
    return Aligned(task, losses.AlignmentLoss(label_loss=label_loss), "joint")


@cache
def _released() -> list[ModuleType]:
    folder, package = results.output_folder() / "runs" / RELEASE, provenance.PACKAGE.name
    folder.mkdir(parents=True, exist_ok=True)
    export = ["git", "archive", "--output", str(folder / "source.tar"), RELEASE, package]
    subprocess.run(export, cwd=provenance.PACKAGE.parent, check=True)
    shutil.unpack_archive(folder / "source.tar", folder, filter="data")
    with patch.dict(sys.modules), patch.object(sys, "path", [str(folder), *sys.path]):
        for name in [name for name in sys.modules if name.startswith(package)]:
            del sys.modules[name]
        return [
            importlib.import_module(f"{package}.training.{m}") for m in ("loss", "label_losses")
        ]


SOURCE_ONLY, JUMBOT, RELEASED = "source only", "JUMBOT", "default of 0.2.0"
PEERS = {
    SOURCE_ONLY: Method,
    "target statistics": TargetStatistics,
    "DANN": Dann,
    "MCC": Mcc,
    "BNM": Bnm,
    JUMBOT: Jumbot,
    RELEASED: released_default,
}
