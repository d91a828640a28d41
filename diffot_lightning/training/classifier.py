"""A ready LightningModule, for people who have a backbone and a head but no module yet."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

from diffot_lightning._tensors import check_count
from diffot_lightning.training.callback import DiffusionOT
from diffot_lightning.training.loss import AlignmentLoss
from diffot_lightning.training.loss.presets import find_preset
from diffot_lightning.training.two_stage import in_blocks


class AlignedClassifier(LightningModule):
    """Classify with ``head(backbone(x))``, and align the backbone's output with a target's.

    It is a plain classifier that brings its own :class:`DiffusionOT`. Source batches are
    ``(inputs, classes)``. It logs ``train_loss``, ``val_loss``, ``val_accuracy`` and their
    ``test_`` twins, and predicts class probabilities.

    Parameters
    ----------
    backbone, head
        Map inputs to (n, d) features, and those to (n, classes) logits.
    target
        As for :class:`DiffusionOT`. Without one nothing is aligned, which suits a baseline, or a
        model that is loaded to predict.
    loss
        An :class:`AlignmentLoss`, or the name of a preset.
    stages
        k, for two-stage training. Give both loaders batches of k·m rows. One plan spans them
        all, while the backbone holds the activations of m rows a domain, at the price of a second
        forward pass. By default it is the preset's own, or 1.
    weight
        Multiplies the alignment loss. By default it is 1/k for a published loss, as in the
        published two-stage objective, and 1 for a relative loss such as the default.
    optimizer
        A function of this module that returns what ``configure_optimizers`` should. By default,
        Adam at ``learning_rate``.
    learning_rate
        Of the default optimiser.
    **options
        Any other arguments of :class:`DiffusionOT`, such as ``warmup`` and ``forward``.
    """

    def __init__(
        self,
        backbone: nn.Module,
        head: nn.Module,
        target: Dataset | DataLoader | str | None = None,
        *,
        loss: AlignmentLoss | str | None = None,
        stages: int | None = None,
        weight: float | None = None,
        optimizer: Callable[[Any], Any] | None = None,
        learning_rate: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__()
        if stages is None:
            stages = find_preset(loss).stages if isinstance(loss, str) else 1
        check_count("stages", stages)
        if target is None and (loss is not None or weight is not None or options):
            raise ValueError(
                "AlignedClassifier was given alignment settings but nothing to align with. Pass "
                "target= the unlabelled data."
            )
        self.backbone, self.head = backbone, head
        self.stages, self.optimizer, self.learning_rate = stages, optimizer, learning_rate
        self._template: DiffusionOT | None = None
        if target is not None:
            loss = AlignmentLoss.from_preset(loss) if isinstance(loss, str) else loss
            if weight is None:
                published = isinstance(loss, AlignmentLoss) and not loss.relative
                weight = 1 / stages if published else 1.0
            self._template = DiffusionOT(target, loss=loss, weight=weight, head="head", **options)

    def forward(self, inputs: Tensor) -> Tensor:
        """The logits of a batch of inputs."""
        blocks = self.stages if self.training and torch.is_grad_enabled() else 1
        return self.head(in_blocks(self.backbone, inputs, blocks))

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        inputs, labels = batch
        loss = cross_entropy(self(inputs), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Sequence[Tensor], *_: int) -> None:
        self._score("val", *batch)

    def test_step(self, batch: Sequence[Tensor], *_: int) -> None:
        self._score("test", *batch)

    def predict_step(self, batch: Tensor | Sequence[Tensor], *_: int) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0]).float().softmax(1)

    def configure_optimizers(self) -> Any:
        if self.optimizer is not None:
            return self.optimizer(self)
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def configure_callbacks(self) -> list[Any]:
        if self._template is None:
            return []
        for other in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(other, DiffusionOT):
                if other.loss is not self._template.loss:
                    raise ValueError(
                        "The trainer already has a DiffusionOT, and this AlignedClassifier brings "
                        "its own. Use a new Trainer without one, or leave out target=."
                    )
                return []  # A second fit carries on with the first one's callback.
        # A copy, so that this module never holds a live fit and can be saved or averaged.
        return [copy(self._template)]

    def _score(self, stage: str, inputs: Tensor, labels: Tensor) -> None:
        logits = self(inputs)
        scores = {
            f"{stage}_loss": cross_entropy(logits, labels),
            f"{stage}_accuracy": (logits.argmax(1) == labels).float().mean(),
        }
        self.log_dict(scores, prog_bar=True, sync_dist=True, batch_size=len(labels))
