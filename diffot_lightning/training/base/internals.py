"""Every private or version-bound part of Lightning that the callback relies on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import lightning.pytorch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger

from diffot_lightning.training.base.patching import shadowed

_NO_LOGGER = DummyLogger()

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    Callback = lightning.pytorch.Callback
else:
    import pytorch_lightning

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both of Lightning's packages accept."""


def to_device(trainer: Trainer, batch: Any) -> Any:
    """Take a batch through the casts and transfer hooks that a training batch goes through."""
    precision = trainer.precision_plugin
    batch = type(precision).convert_input(precision, batch)  # past the callback's own patch
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def users_objects(trainer: Trainer) -> list[Any]:
    """The module, and what else a step or a transfer hook has at hand to change."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    datamodule = getattr(trainer, "datamodule", None)
    return [trainer.lightning_module, datamodule, *trainer.optimizers, *schedulers]


@contextmanager
def silenced(module: Any) -> Iterator[None]:
    """Keep a LightningModule from logging and printing, by whichever way it does."""
    with ExitStack() as stack:
        for name in ("log", "log_dict", "print"):
            stack.enter_context(shadowed(module, name, _NO_LOGGER.log_metrics))
        if trainer := vars(module).get("_trainer"):
            stack.enter_context(shadowed(trainer, "_loggers", [_NO_LOGGER] * len(trainer.loggers)))
        yield


def callbacks(trainer: Trainer) -> list[Any]:
    """The trainer's callbacks."""
    return getattr(trainer, "callbacks", [])


def has_transfer_hooks(trainer: Trainer) -> bool:
    """Whether any of the user's code runs in :func:`to_device`."""
    selector = trainer._data_connector._datahook_selector
    assert selector is not None
    hooks = [getattr(selector.get_instance(name), name) for name in _TRANSFER_HOOKS]
    return not all(getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks)


def batch_start_owners(trainer: Trainer) -> list[Any]:
    """The user's own callbacks that have an ``on_train_batch_start``, and then their module."""
    packages = ("lightning", "pytorch_lightning", "diffot_lightning")
    owners = [*callbacks(trainer), trainer.lightning_module]
    return [o for o in owners if o.on_train_batch_start.__module__.split(".")[0] not in packages]


def to_step(trainer: Trainer, owners: list[Any], batch: Any) -> Any:
    """:func:`to_device`, and then the ``on_train_batch_start`` of each of ``owners``."""
    batch, module = to_device(trainer, batch), trainer.lightning_module
    index = trainer.fit_loop.epoch_loop.batch_idx
    for owner in owners:
        owner.on_train_batch_start(*(() if owner is module else (trainer, module)), batch, index)
    return batch


def thaws_layers(trainer: Trainer) -> bool:
    """Whether a callback will unfreeze layers later in the fit."""
    kinds = (kind for callback in callbacks(trainer) for kind in type(callback).__mro__)
    return any(kind.__name__ == "BaseFinetuning" for kind in kinds)


def logging_step(trainer: Trainer) -> int | None:
    """The step under which loggers file this batch, or None if ``log_every_n_steps`` skips it."""
    due = trainer._logger_connector.should_update_logs
    return trainer.fit_loop.epoch_loop._batches_that_stepped if due else None
