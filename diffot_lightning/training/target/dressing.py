"""Target batches, made to look like the training batch that they go with."""

from typing import Any

import torch
from torch import Tensor

from diffot_lightning.training.base import batches, internals
from diffot_lightning.training.replay.wiring import Wiring


class Dresser:
    """Remembers the current training batch, and dresses target batches as it."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._latest: Any = None
        #: The current training batch, as it was loaded and as the step was given it.
        self.loaded: Any = None
        self.source: Any = None

    def overhear(self, batch: Any) -> None:
        """Note a batch on its way from a loader, before any hook can change it."""
        self._latest = batches.shallow(batch)

    def pair_with(self, batch: Any) -> None:
        """Take ``batch``, which was overheard last, as the model for target batches."""
        self.loaded, self.source = self._latest, batches.shallow(batch)

    def prepare(self, drawn: Any, wiring: Wiring) -> Any:
        """Make a drawn batch fit for the step: the source's structure, hooks, and labels."""
        batch = batches.dressed(drawn, self.loaded, wiring.inputs)
        with torch.autocast(self.trainer.lightning_module.device.type, enabled=False):
            batch = internals.to_device(self.trainer, batch)
        source = dict(batches.tensors(self.source))

        def blind(path: batches.Path, tensor: Tensor) -> Tensor:
            if path not in wiring.label_paths or not tensor.ndim:
                return tensor
            return batches.resized(source[path], len(source[path]), len(tensor))

        # Whatever labels the target came with, the step never sees them.
        return batches.mapped(batch, blind)
