"""The callback: one added line adapts a LightningModule to an unlabelled domain."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from diffot_lightning._tensors import check_choice, check_count, check_positive
from diffot_lightning.solvers import Plan
from diffot_lightning.training.base.internals import Callback, callbacks
from diffot_lightning.training.fit import Fit
from diffot_lightning.training.loss import Alignment, AlignmentLoss
from diffot_lightning.training.loss.presets import find_preset
from diffot_lightning.training.progress import Progress
from diffot_lightning.training.settings import Settings
from diffot_lightning.training.target.loaders import check_target
from diffot_lightning.training.target.supply import by_name
from diffot_lightning.training.validation import score_targets

Target = Dataset | DataLoader | str


class DiffusionOT(Callback):
    """Adapt the module being trained to an unlabelled target domain.

    At each step the callback replays your ``training_step`` on a target batch, as far as the
    predictions, and adds an :class:`AlignmentLoss` to the loss that you return. Under DDP the
    target is sharded, and one plan spans the global batch.

    Parameters
    ----------
    target
        A DataLoader, a Dataset, or the name of a datamodule method that returns one. Its items
        are ``x``, ``(x,)``, ``(x, y)`` or a dict, and any labels are ignored. The batch size is per
        rank; a Dataset takes the source loader's. A list or a dict gives several targets, each
        with its own plan, memory and logs.
    labelled_target
        A few labelled target rows, shaped like the source's, in any of the same three forms. They
        train through your step and anchor the plan, and are the only target labels that train.
    class_shares
        The target's known class proportions, as :class:`AlignmentLoss` takes them. With several
        targets, a dict may give each its own.
    loss
        An :class:`AlignmentLoss`, or the name of a preset. The default follows the scale of your
        own loss, and a preset keeps its published weights.
    weight
        Multiplies all that the callback adds. At 0 everything is run and logged, and the run ends
        as it would without the callback.
    warmup
        How many optimiser steps to train on the source alone, counted from when the callback was
        attached. The default loss needs none: it grows with the quality of the predictions.
    features
        The path of the submodule whose output to align, averaged over any positions that are not
        padding. By default the features are the head's input, before dropout.
    head
        The path of the layer that predicts. By default, the one whose output your loss is given.
    labels
        The key or index of the source's labels in a batch, a function of the batch, or False for
        none. By default, whatever your loss is given.
    forward
        What batch norm normalises by. ``"joint"``: both domains together. ``"separate"``: each
        domain by itself, as in the published recipes. ``"auto"``: the source batch's statistics
        for both domains or, where the predictions are by position, each domain's own.
    target_forward
        A function of ``(module, batch)`` that runs the network, to replace the replay where a step
        has effects outside the module. The batch has the structure of a source batch.
    score_rows
        About how many target rows to score without labels at each validation, or 0 for none.

    Attributes
    ----------
    alignments : dict
        Each target's latest :class:`~diffot_lightning.training.loss.Alignment`, by its name.
    """

    def __init__(
        self,
        target: Target | list[Target] | dict[str, Target],
        *,
        labelled_target: Target | None = None,
        class_shares: Sequence[float] | Literal["source"] | dict[str, Any] | None = None,
        loss: AlignmentLoss | str | None = None,
        weight: float = 1.0,
        warmup: int = 0,
        features: str | nn.Module | None = None,
        head: str | nn.Module | None = None,
        labels: bool | int | str | Callable[[Any], Tensor] | None = None,
        forward: Literal["auto", "joint", "separate"] = "auto",
        target_forward: Callable[[Any, Any], Any] | None = None,
        score_rows: int = 2048,
    ) -> None:
        given = [("target", data) for data in by_name(target).values()]
        for argument, data in (*given, ("labelled_target", labelled_target)):
            if data is not None and not isinstance(data, str):
                check_target(data, argument)
        if target is None:
            raise TypeError("target= must be a DataLoader or a Dataset of unlabelled rows.")
        if labelled_target is not None and target_forward is not None:
            raise ValueError(
                "labelled_target= trains through your training_step, which target_forward= says "
                "must not run twice. Add those rows to the source instead."
            )
        check_positive("weight", weight, or_zero=True)
        check_count("warmup", warmup, least=0)
        check_count("score_rows", score_rows, least=0)
        check_choice("forward", forward, ("auto", "joint", "separate"))
        self.target = target
        self.labelled_target = labelled_target
        self.class_shares = class_shares
        self.loss = _as_loss(loss)
        self._default = self.loss if loss is None else None
        self.weight = weight
        self.warmup = warmup
        self.features = features
        self.head = head
        self.labels = labels
        self.forward = forward
        self.target_forward = target_forward
        self.score_rows = score_rows
        self.alignments: dict[str, Alignment] = {}
        self._progress: Progress | None = None
        self._fit: Fit | None = None
        self._settings()  # which checks the shares

    @property
    def alignment(self) -> Alignment | None:
        """The first target's plan, terms and features at the latest step, detached."""
        return next(iter(self.alignments.values()), None)

    @property
    def plan(self) -> Plan | None:
        """The latest step's plan."""
        return self.alignment.plan if self.alignment else None

    def __getstate__(self) -> dict[str, Any]:
        # A plan that is still to be built is a function, which spawned ranks cannot be sent.
        return vars(self) | {"alignments": {}, "_fit": None}

    def state_dict(self) -> dict[str, Any]:
        return self._progress.state_dict() if self._progress else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._progress = Progress.from_state_dict(state_dict)
        if self._fit is not None:
            self._fit.resume(self._progress)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._close()
        _check_trainer(self, trainer, pl_module)
        if self._progress is None or trainer.global_step == 0:
            self._progress = Progress(_seed(trainer))
        self.alignments = {}
        self._fit = Fit(trainer, self._settings(), self._progress, self, self.alignments)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _check_mesh(pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.supply.begin_epoch()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit is not None:
            self._fit.begin_batch()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._fit is not None:
            self._fit.protect_weights()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit is not None:
            self._fit.end_batch()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.log_scores()
        elif self.score_rows:
            seed = self._progress.seed if self._progress else _seed(trainer)
            score_targets(trainer, self._settings(), seed)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitors = (str(getattr(callback, "monitor", "")) for callback in callbacks(trainer))
        wanted = any(name.startswith("diffot/") and "/target_" in name for name in monitors)
        if self._fit is not None and wanted and not sum(trainer.num_val_batches):
            self._fit.log_scores()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.end()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close()

    def _close(self) -> None:
        if self._fit is not None:
            self._fit.close()
        self._fit = None

    def _settings(self) -> Settings:
        targets, shares = by_name(self.target), self.class_shares
        if not (isinstance(shares, Mapping) and all(isinstance(name, str) for name in shares)):
            shares = dict.fromkeys(targets, shares)
        elif unknown := shares.keys() - targets.keys():
            raise ValueError(
                f"class_shares= names {[*unknown]}, but the targets are {[*filter(None, targets)]}."
                " Give one number for each class, or a dict of such lists by target."
            )
        losses = {name: _for_target(self.loss, shares.get(name), len(targets)) for name in targets}
        hints = self.features, self.head, self.labels, self.forward, self.target_forward
        default = self.loss is self._default
        return Settings(targets, losses, self.labelled_target, *hints, self.score_rows, default)


def _as_loss(loss: AlignmentLoss | str | None) -> AlignmentLoss:
    if isinstance(loss, str):
        if (stages := find_preset(loss).stages) > 1:
            rank_zero_warn(
                f"{loss!r} was published with {stages} stages, and the callback runs it in "
                "one stage. AlignedClassifier has two-stage training."
            )
        return AlignmentLoss.from_preset(loss)
    if not isinstance(loss, AlignmentLoss | None):
        raise TypeError(f"loss= must be an AlignmentLoss or a preset's name, not {loss!r}.")
    return AlignmentLoss() if loss is None else loss


def _for_target(loss: AlignmentLoss, shares: Any, targets: int) -> AlignmentLoss:
    """The user's own loss where it can be, so that they can change its weights during a fit."""
    if shares is None and targets == 1:
        return loss
    loss = copy(loss)
    loss.solver = copy(loss.solver)  # which learns from its last problem
    if shares is not None:
        loss.class_shares = shares
    return loss


def _seed(trainer: Trainer) -> int:
    return trainer.strategy.broadcast(torch.initial_seed() % 2**32)


def _check_mesh(module: LightningModule) -> None:
    mesh = getattr(module, "device_mesh", None)
    if mesh is not None and mesh["tensor_parallel"].size() > 1:
        raise ValueError(
            "DiffusionOT gives every rank its own target rows, which tensor parallelism cannot "
            "use. Set tensor_parallel_size=1, or add AlignmentLoss(group=...) to your own loss."
        )


def _check_trainer(callback: DiffusionOT, trainer: Trainer, module: LightningModule) -> None:
    """Refuse the set-ups in which the added loss is known to be wrong."""
    if not module.automatic_optimization:
        raise ValueError(
            "DiffusionOT needs automatic_optimization=True. Under manual optimisation, add "
            "AlignmentLoss to your loss yourself."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise ValueError(
            "DiffusionOT cannot replay a training_step(dataloader_iter). Take a batch instead, or "
            "add AlignmentLoss to your loss yourself."
        )
    strategies = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if strategies & {"FSDPStrategy", "DeepSpeedStrategy"} and (
        callback.target_forward is None or callback.forward == "joint"
    ):
        raise ValueError(
            f"Stopping a replay inside a module leaves {type(trainer.strategy).__name__}'s shards "
            "gathered. Pass target_forward= a function of (module, batch) that runs the network, "
            "and leave forward= at 'auto'."
        )
