"""What a user brings: a module, its data and its loader. And what the callback should find."""

from collections.abc import Callable
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

ROWS, BATCH, CLASSES = 16, 8, 3


class Module(pl.LightningModule):
    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-3)


def batches(items, **options):
    return DataLoader(items, BATCH, shuffle=True, **options)


@dataclass
class Trial:
    """One user's program.

    ``item(index, shift)`` draws a row: of the source at shift 0, and of the target at 1. ``labels``
    are its keys that are not inputs. ``read(module, batch)`` gives the features, predictions and
    labels that should be aligned, a row each. The target is handed over as a list if ``bare``.
    ``source`` makes what ``fit`` is given, where that is more than a loader.
    """

    module: Callable
    item: Callable
    read: Callable
    labels: tuple = (1,)
    loader: Callable = batches
    bare: bool = False
    source: Callable | None = None
    rows: int = ROWS
    label_term: bool = True

    def items(self, shift):
        torch.manual_seed(shift)
        return [self.item(index, shift) for index in range(self.rows)]


def through(head, run, *args, **kwargs):
    """What ``head`` takes and gives in ``run(*args, **kwargs)``."""
    seen = []
    with head.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output))):
        run(*args, **kwargs)
    return seen[0]


def reads(head, inputs=0, labels=1):
    """The ``read`` of a module whose ``forward`` takes one entry of the batch."""
    return lambda module, batch: (
        *through(module.get_submodule(head), module, batch[inputs]),
        batch[labels],
    )


def pixels(maps):
    return maps.movedim(1, -1).flatten(0, -2)


def vector(index, shift):
    return torch.randn(6) + index % CLASSES + shift, index % CLASSES


def image(index, shift):
    return torch.randn(3, 16, 16) + index % CLASSES + shift, index % CLASSES


def scene(index, shift, classes=CLASSES, size=32):
    """An image of squares, 8 pixels wide, and the class of each pixel."""
    mask = torch.randint(classes, (size // 8, size // 8))
    mask = mask.repeat_interleave(8, 0).repeat_interleave(8, 1)
    return torch.randn(3, size, size) + mask + shift, mask
