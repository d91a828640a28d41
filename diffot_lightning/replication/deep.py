"""What the three deep chapters share: the methods, a plain module, and the machine that runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from diffot_lightning import AlignmentLoss, BalancedSampler
from diffot_lightning.geometry import EuclideanCost
from diffot_lightning.replication.parameters import by_profile, one_of
from diffot_lightning.replication.plain_trainer import without_advice
from diffot_lightning.training.loss.presets import PRESETS

#: Every method, and its name in the tables.
METHODS = {
    "source-only": "Source only",
    "deepjdot": "DeepJDOT",
    "jumbot": "JUMBOT",
    "m-pot": "m-POT",
    "diffusion": "Diffusion",
    "euclidean-control": "Control: Euclidean cost",
    "label-control": "Control: label term alone",
    "one-stage-control": "Control: one stage",
    "default": "Our default",
}
#: The settings that a rerun may change, by the part that each belongs to.
SETTINGS = {
    "recipe": ("batch_size", "learning_rate", "stages"),
    "loss": ("feature_weight", "label_weight"),
    "cost": ("eps", "neighbors", "stochastic"),
    "solver": ("reg", "tau", "mass"),
}


@dataclass(frozen=True)
class Recipe:
    """How one method is trained on one benchmark.

    Attributes
    ----------
    loss : AlignmentLoss or None
        None for ``"source-only"``, and for ``"default"``, which takes no settings.
    batch_size : int
        m, over all devices.
    stages : int
        k: one plan spans k·m rows of each domain.
    """

    loss: AlignmentLoss | None
    batch_size: int
    learning_rate: float
    stages: int

    @property
    def options(self) -> dict[str, Any]:
        """The callback's arguments. The published recipes pass each domain forward by itself."""
        return {} if self.loss is None else {"loss": self.loss, "warmup": 0, "forward": "separate"}


def recipe(method: str, benchmark: str, settings: Mapping[str, Any]) -> Recipe:
    """The published recipe of a method, with any of ``settings`` that apply to it.

    Source only, the controls and our default all start from the diffusion preset, so each differs
    from it in one respect.
    """
    for name in settings:
        one_of("setting", name, [known for names in SETTINGS.values() for known in names])
    if one_of("method", method, METHODS) in ("deepjdot", "jumbot", "m-pot"):
        name = f"{method}/{benchmark}"
    else:
        name = f"diffusion-{'pot' if benchmark == 'visda' else 'uot'}/{benchmark}"

    def given(part: str) -> dict[str, Any]:
        return {key: settings[key] for key in SETTINGS[part] if key in settings}

    def changed(part: Any, values: Mapping[str, Any]) -> Any:
        return replace(part, **{f.name: values[f.name] for f in fields(part) if f.name in values})

    preset = PRESETS[name]
    base = Recipe(None, preset.batch_size, preset.learning_rate, preset.stages)
    base = changed(base, given("recipe"))
    if method in ("source-only", "default"):
        return replace(base, stages=1)

    published = AlignmentLoss.from_preset(name)
    parts = given("loss") | {
        "cost": changed(published.cost, given("cost")),
        "solver": changed(published.solver, given("solver")),
    }
    if method in ("euclidean-control", "label-control"):
        parts["cost"] = EuclideanCost()
    if method == "label-control":
        parts["feature_weight"] = 0.0
    stages = 1 if method == "one-stage-control" else base.stages
    return replace(base, loss=AlignmentLoss.from_preset(name, **parts), stages=stages)


class PlainClassifier(LightningModule):
    """An ordinary classifier. It knows nothing of a target or of transport."""

    def __init__(
        self, backbone: nn.Module, head: nn.Module, optimizer: Callable[[Any], Any]
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.optimizer = backbone, head, optimizer

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.backbone(inputs))

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        inputs, labels = batch
        return cross_entropy(self(inputs), labels)

    def configure_optimizers(self) -> Any:
        return self.optimizer(self)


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
        """Only the paper profile looks for GPUs, and only the cpu profile defaults to bfloat16."""
        usual = by_profile(profile, quick="32-true", cpu="bf16-mixed", paper="32-true")
        return cls(devices, "auto" if profile == "paper" else "cpu", precision or usual, workers)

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
        with without_advice():
            trainer = Trainer(
                accelerator=self.accelerator,
                devices=self.devices,
                strategy="ddp" if self.devices > 1 else "auto",
                # Batch norm then sees the global batch too. PyTorch offers this only on GPUs.
                sync_batchnorm=self.devices > 1 and self._on_cuda,
                precision=self.precision,
                max_epochs=-1,
                max_steps=steps,
                callbacks=[*callbacks, _Progress()],
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            )
            trainer.fit(model, source)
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
