"""Every private or version-bound part of Lightning that the callback relies on."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import lightning.pytorch

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    Callback = lightning.pytorch.Callback
else:
    import pytorch_lightning

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both of Lightning's packages accept."""


def to_device(trainer: Any, batch: Any) -> Any:
    """Take a batch through the casts and transfer hooks that a training batch goes through."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def logging_step(trainer: Any) -> int | None:
    """The step under which loggers file this batch, or None if ``log_every_n_steps`` skips it."""
    due = trainer._logger_connector.should_update_logs
    return trainer.fit_loop.epoch_loop._batches_that_stepped if due else None
