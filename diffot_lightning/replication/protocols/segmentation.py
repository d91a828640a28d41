"""One run of a small U-Net on one dense task, through the public callback or a peer."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from diffot_lightning import DiffusionOT
from diffot_lightning.replication.datasets.segmentation import IGNORED, Images, load
from diffot_lightning.replication.protocols.machine import fit_quietly
from diffot_lightning.training.replay.norms import norms_in, untracked

SOURCE_ONLY, STATISTICS = "source only", "target batch-norm statistics"
ENTROPY, DEFAULT = "entropy minimisation", "default"
#: The methods that train. The target's statistics are taken on the source-only model.
METHODS = (SOURCE_ONLY, ENTROPY, DEFAULT)

BATCH, PATCH, LEARNING_RATE = 8, 32, 3e-3
#: Between the 0.001 of long runs on street scenes (Vu et al., 2019) and the 1 of test-time uses.
_ENTROPY_WEIGHT = 0.1
_STATISTICS_BATCHES = 50


class UNet(nn.Module):
    """Three levels, each of two convolutions with batch norm, and a 1 × 1 head."""

    def __init__(self, channels: int, classes: int, width: int = 8) -> None:
        super().__init__()
        widths = [channels, width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(_block, widths, widths[1:]))
        self.up = nn.ModuleList([_block(6 * width, 2 * width), _block(3 * width, 2 * width)])
        self.head = nn.Conv2d(2 * width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def _block(inputs: int, outputs: int) -> nn.Sequential:
    layers = (
        (nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        for width in (inputs, outputs)
    )
    return nn.Sequential(*(layer for triple in layers for layer in triple))


class Segmenter(LightningModule):
    """An ordinary module, which knows nothing of domains."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)

    def training_step(self, batch: Any) -> Tensor:
        images, classes = batch
        return F.cross_entropy(self.network(images), classes, ignore_index=IGNORED)

    def configure_optimizers(self) -> Any:
        adam = torch.optim.Adam(self.parameters(), LEARNING_RATE)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(adam, self.trainer.max_steps)
        return [adam], [{"scheduler": decay, "interval": "step"}]


class _EntropyMinimiser(Segmenter):
    """Each domain is normalised by itself, and the model keeps the target's statistics."""

    def training_step(self, batch: Any) -> Tensor:
        with untracked(norms_in(self)):
            own = super().training_step(batch[0])
        logits = self.network(batch[1][0])
        return own - _ENTROPY_WEIGHT * (logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


class Patches(Dataset[tuple[Tensor, ...]]):
    """Squares from random places, which are the same for the same seed."""

    def __init__(self, images: Images, count: int, seed: int, labelled: bool = True) -> None:
        self.maps = (images.pixels, images.classes) if labelled else (images.pixels,)
        generator, (rows, height, width) = torch.Generator().manual_seed(seed), images.classes.shape
        limits = torch.tensor([rows, height - PATCH + 1, width - PATCH + 1])
        self.corners = (torch.rand(count, 3, generator=generator) * limits).long().tolist()

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        row, top, left = self.corners[index]
        return tuple(m[row, ..., top : top + PATCH, left : left + PATCH] for m in self.maps)


def trained(folder: Path, task: str, method: str, seed: int, steps: int) -> nn.Module:
    """The network after its last step, in evaluation mode."""
    source, target = load(folder, task)
    torch.manual_seed(seed)
    classes = int(source.train.classes[source.train.classes != IGNORED].max()) + 1
    network = UNet(source.train.pixels.shape[1], classes)
    labelled = DataLoader(Patches(source.train, BATCH * steps, seed), BATCH)
    unlabelled = DataLoader(Patches(target.train, BATCH * steps, seed + 1000, False), BATCH)
    if method == ENTROPY:
        fit_quietly(_EntropyMinimiser(network), [[labelled, unlabelled]], [], max_steps=steps)
    else:
        callbacks = [DiffusionOT(unlabelled)] if method == DEFAULT else []
        fit_quietly(Segmenter(network), [labelled], callbacks, max_steps=steps)
    return network.eval()


@torch.no_grad()
def predicted(network: nn.Module, pixels: Tensor) -> Tensor:
    """Each pixel's class."""
    return torch.cat([network(part).argmax(1) for part in pixels.split(4)])


def dice(network: nn.Module, images: Images) -> float:
    """The Dice score over all images, in percent, averaged over the classes but the background."""
    scored = images.classes != IGNORED
    found, true = predicted(network, images.pixels)[scored], images.classes[scored]
    width = int(true.max()) + 1
    both, either = (
        c.bincount(minlength=width) for c in (true[found == true], torch.cat([found, true]))
    )
    return round(100 * float((2 * both[1:] / either[1:width]).mean()), 2)


def measure(folder: Path, task: str, method: str, seed: int, steps: int) -> list[dict[str, Any]]:
    """Train, and score on both domains' images that were neither trained on nor adapted to."""
    source, target = load(folder, task)
    network = trained(folder, task, method, seed, steps)

    def row(name: str) -> dict[str, Any]:
        scores = {"target": dice(network, target.test), "source": dice(network, source.test)}
        return {"model": name} | scores

    rows = [row(method)]
    if method == SOURCE_ONLY:
        patches = Patches(target.train, BATCH * _STATISTICS_BATCHES, seed, labelled=False)
        torch.optim.swa_utils.update_bn(DataLoader(patches, BATCH), network)
        rows.append(row(STATISTICS))
    return rows
