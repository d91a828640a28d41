"""Every private or version-bound part of torch and Lightning that the callback relies on."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import torch

BatchNorm = torch.nn.modules.batchnorm._BatchNorm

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


def in_reentrant_checkpoint() -> bool:
    """Whether this runs in an autograd Function's forward, where tensors have no history."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_checkpoint() -> bool:
    """Whether activation checkpointing will run this code again during the backward pass."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return in_reentrant_checkpoint() or (hooks is not None and "checkpoint" in hooks[0].__module__)


def version(tensor: torch.Tensor) -> int:
    """A counter that rises whenever ``tensor`` is changed in place."""
    return tensor._version
