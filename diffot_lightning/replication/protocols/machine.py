"""Where a run happens, and a Trainer for measurements that writes nothing and says nothing."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from diffot_lightning import BalancedSampler
from diffot_lightning.replication.parameters import by_profile


@contextmanager
def without_advice() -> Iterator[None]:
    """Keep Lightning's greetings and tips out of a study of a hundred fits."""
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", ".*LeafSpec")  # between Lightning and torch
            yield
    finally:
        logging.disable(disabled)


def fit_quietly(
    model: LightningModule, loaders: Sequence[Any], callbacks: Sequence[Callback], **options: Any
) -> None:
    """Fit on one device, with a training loader and perhaps a validation loader."""
    with warnings.catch_warnings(action="ignore"):
        _fit(model, loaders, callbacks, {"accelerator": "cpu", "devices": 1} | options)


def _fit(
    model: LightningModule,
    loaders: Sequence[Any],
    callbacks: Sequence[Callback],
    options: Mapping[str, Any],
) -> Trainer:
    with without_advice():
        trainer = Trainer(
            callbacks=list(callbacks),
            max_epochs=-1,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(model, *loaders)
    return trainer


@dataclass(frozen=True)
class Machine:
    """Where a run happens. The global batch stays the same on any number of devices.

    Attributes
    ----------
    devices, accelerator, precision
        As for Lightning's ``Trainer``; ``devices`` is a count.
    workers : int
        Processes that load images, for each domain on each device.
    """

    devices: int = 1
    accelerator: str = "cpu"
    precision: Any = "32-true"
    workers: int = 0

    @classmethod
    def of(cls, profile: str, devices: int, precision: str, workers: int = 0) -> Self:
        """Only the paper profile looks for GPUs.

        None defaults to bfloat16, which takes ten times as long on a processor that lacks it.
        """
        accelerator = by_profile(profile, quick="cpu", cpu="cpu", paper="auto")
        return cls(devices, accelerator, precision or "32-true", workers)

    def share(self, batch_size: int) -> int:
        """Each device's part of a global batch."""
        if batch_size % self.devices:
            fitting = [count for count in range(1, 17) if batch_size % count == 0]
            raise ValueError(
                f"A global batch of {batch_size} does not split over {self.devices} devices. Use "
                f"one of {fitting} devices, or change batch_size in `settings`."
            )
        return batch_size // self.devices

    def loaders(
        self, source: Dataset, labels: Any, target: Dataset, batch_size: int, seed: int
    ) -> tuple[DataLoader, DataLoader]:
        """This device's class-balanced source loader, and its target loader."""
        size = self.share(batch_size)
        options: dict[str, Any] = {
            "num_workers": self.workers,
            "persistent_workers": self.workers > 0,
        }
        sampler = BalancedSampler(labels, size, seed=seed)
        return (
            DataLoader(source, size, sampler=sampler, **options),
            DataLoader(target, size, shuffle=True, **options),
        )

    def fit(
        self, model: LightningModule, source: DataLoader, steps: int, callbacks: Sequence[Callback]
    ) -> None:
        """Train with a new optimiser, and leave the model on this process's device."""
        options = {
            "accelerator": self.accelerator,
            "devices": self.devices,
            "strategy": "ddp" if self.devices > 1 else "auto",
            # Batch norm then sees the global batch too. PyTorch offers this only on GPUs.
            "sync_batchnorm": self.devices > 1 and self._on_cuda,
            "precision": self.precision,
            "max_steps": steps,
        }
        trainer = _fit(model, [source], [*callbacks, _Progress()], options)
        model.to(trainer.strategy.root_device)

    def launch(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call ``function`` once for each device, as torchrun would, and return rank 0's result.

        Lightning's own launcher for notebooks forks, which fails once the kernel has used CUDA.
        """
        if self.devices == 1:
            return function(*arguments)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=self.devices,
            run_id="diffot",
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        return elastic_launch(config, function)(*arguments)[0]

    @property
    def _on_cuda(self) -> bool:
        return self.accelerator != "cpu" and torch.cuda.is_available()


class _Progress(Callback):
    """One bar for a whole fit, which appears only if the fit is long."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        hidden = not trainer.is_global_zero
        self.bar = tqdm(total=trainer.max_steps, delay=20, mininterval=10, disable=hidden)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.bar.update()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar.close()
