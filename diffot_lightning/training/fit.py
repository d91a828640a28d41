"""The callback's work during one fit.

The loss is added by wrapping ``training_step``, so that it falls inside DDP's forward and
autocast, and before accumulation and loss scaling. The module is wrapped only while a step runs,
so that it can be copied, averaged or saved between steps.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from diffot_lightning._tensors import at_least_float32
from diffot_lightning.training.base.batches import count_rows
from diffot_lightning.training.base.internals import logging_step
from diffot_lightning.training.base.patching import kept_randomness, shadowed
from diffot_lightning.training.loss import Alignment
from diffot_lightning.training.loss.domains import Domains
from diffot_lightning.training.loss.label_losses import LabelLoss
from diffot_lightning.training.monitors.health import Health
from diffot_lightning.training.monitors.scores import target_scores
from diffot_lightning.training.progress import Progress
from diffot_lightning.training.replay.discovery import Hints, resolve
from diffot_lightning.training.replay.passes import Passes, Readings, loss_of
from diffot_lightning.training.target.dressing import Dresser
from diffot_lightning.training.target.feed import Feed

if TYPE_CHECKING:
    from diffot_lightning.training.callback import DiffusionOT


class Fit:
    """Holds the trainer's two patches from construction until :meth:`close`."""

    def __init__(self, callback: "DiffusionOT", trainer: Any, progress: Progress) -> None:
        self.callback = callback
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.progress = progress
        self.feed = Feed(trainer, callback.target)
        self.dresser = Dresser(trainer)
        self.health = Health()
        self._passes: Passes | None = None
        self._task: LabelLoss | None = None
        self._arguments: tuple[Any, ...] = ()  # of the latest step, after its batch
        self._fresh_batch = True
        self._drawn: Any = None
        self._recent: Domains | None = None
        self._step_before = 0
        self._metrics: dict[str, Tensor] = {}
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self._bad_batch = self._bad_gradients = False

        strategy, precision = trainer.strategy, trainer.precision_plugin
        self._patches = ExitStack()
        for owner, name, wrapper in (
            (strategy, "training_step", self._strategy_step),
            (precision, "convert_input", self._convert_input),
        ):
            patch = shadowed(owner, name, partial(wrapper, getattr(owner, name)))
            self._patches.enter_context(patch)

    def close(self) -> None:
        """Unpatch the trainer, and stop the target's workers."""
        self._patches.close()
        self.feed.rewind()

    def resume(self, progress: Progress) -> None:
        """Carry on from a checkpoint's progress."""
        self.progress = progress
        self.feed.rewind()

    @property
    def passes(self) -> Passes:
        # Built at the first step, because strategies replace submodules after setup.
        if self._passes is None:
            callback, module = self.callback, self.module
            mesh = getattr(module, "device_mesh", None)
            if mesh is not None and mesh["tensor_parallel"].size() > 1:
                raise ValueError(
                    "DiffusionOT gives every rank its own target rows, which tensor parallelism "
                    "cannot use. Set tensor_parallel_size=1, or add AlignmentLoss(group=...) to "
                    "your loss yourself."
                )
            features = resolve(module, callback.features, "features")
            hints = Hints(features, resolve(module, callback.head, "head"), callback.labels)
            self._passes = Passes(
                module, hints, callback.forward, callback.target_forward, callback.weight > 0
            )
        return self._passes

    def begin_batch(self) -> None:
        """A training batch may run the step many times, as under LBFGS, on one target batch."""
        self._fresh_batch = True
        self._step_before = self.trainer.global_step

    def end_batch(self) -> None:
        """Count the step, and take back what a non-finite batch did to the running statistics."""
        self.progress.steps += self.trainer.global_step - self._step_before
        if self._bad_batch:
            self.progress.nonfinite_steps += 1
            for buffer, before in self._statistics:
                buffer.copy_(before)
        if self.trainer.global_step > self._step_before:
            self._bad_gradients = False
            if self._metrics and (step := logging_step(self.trainer)) is not None:
                for logger in self.trainer.loggers:
                    logger.log_metrics({k: float(v) for k, v in self._metrics.items()}, step)
        self._bad_batch = False

    def protect_weights(self) -> None:
        """Zero the gradients that a non-finite row reached, through batch norm or all-reduce."""
        if self._bad_gradients:
            for parameter in self.module.parameters():
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad.nan_to_num_(0, 0, 0)

    def _convert_input(self, convert: Any, batch: Any) -> Any:
        self.dresser.overhear(batch)
        return convert(batch)

    def _strategy_step(self, run: Any, batch: Any, *arguments: Any) -> Any:
        warming = self.progress.steps < self.callback.warmup
        if warming and self.passes.ready:
            return run(batch, *arguments)
        if self._fresh_batch:
            self._fresh_batch, self._arguments = False, arguments
            self.dresser.pair_with(batch)
            self.feed.rows = count_rows(self.dresser.loaded)
            self._drawn, position = self.feed.draw(self.progress.seed, self.progress.position)
            if warming:
                self.feed.rewind()
            else:
                self.progress.position = position
            self._recent = self.progress.recent
            self._statistics = self.passes.running_statistics()
        step = partial(self._module_step, self.module.training_step, warming)
        with shadowed(self.module, "training_step", step):
            return run(batch, *arguments)

    def _module_step(self, own_step: Any, warming: bool, batch: Any, *arguments: Any) -> Any:
        callback, first = self.callback, not self.passes.ready
        # The first step of a warm-up rehearses the target, so that a mistake shows now.
        output, readings = self.passes.run(
            lambda batch: own_step(batch, *arguments),
            batch,
            cache(lambda: self.dresser.prepare(self._drawn, self.passes.wiring)),
            rehearse=warming or (callback.weight == 0 and callback.forward == "auto"),
        )
        if readings is None:
            return output
        alignment = self._align(readings)
        if first:
            rank_zero_info(self.passes.describe())
            if alignment.plan is not None and not alignment.loss.requires_grad:
                raise RuntimeError(
                    "Nothing trainable leads to the aligned features, so the alignment could "
                    "change nothing. Name a layer after a trainable one with features=."
                )
        if warming:
            return output

        self.progress.recent = alignment.recent
        self._report(alignment)
        if not callback.weight:
            return output
        total = loss_of(output) + callback.weight * alignment.loss  # type: ignore[operator]
        return {**output, "loss": total} if isinstance(output, Mapping) else total

    def _align(self, readings: Readings) -> Alignment:
        alignment = self.callback.loss.align(
            readings.source_features,
            readings.source_labels,
            readings.target_features,
            readings.target_logits,
            source_logits=readings.source_logits,
            task=readings.task,
            recent=self._recent,
        )
        self._task = alignment.domains.task
        if not alignment.finite:
            self._bad_batch = self._bad_gradients = True
        return alignment

    def _report(self, alignment: Alignment) -> None:
        self.callback.alignment = replace(alignment, loss=alignment.loss.detach())
        if self.trainer.is_global_zero:
            self.health.observe(alignment)
        plan = alignment.plan
        values = {
            "loss": alignment.loss.detach(),
            "feature_term": alignment.feature_term,
            "label_term": alignment.label_term,
            "mass": plan.mass if plan else 0,
            "converged": plan.converged if plan else False,
            "iterations": plan.iterations if plan else 0,
            "residual": plan.residual if plan else 0,
            "group_size": alignment.ranks,
            "nonfinite_steps": self.progress.nonfinite_steps + self._bad_batch,
        }
        # As LearningRateMonitor does it: ten calls of ``log`` would cost more than the transport.
        self._metrics = {
            f"diffot/{name}": torch.as_tensor(value, dtype=torch.float32)
            for name, value in values.items()
        }
        self.trainer.callback_metrics.update(self._metrics)
        self.trainer.logged_metrics.update(self._metrics)

    @torch.no_grad()
    def log_scores(self) -> None:
        """Score a fixed sample of the target, as the module would predict it now."""
        if self._task is None or not self.callback.score_rows:
            return
        passes, parts = self.passes, []
        with ExitStack() as stack:
            stack.enter_context(kept_randomness(self.module.device))
            for module in self.module.modules():
                stack.enter_context(shadowed(module, "training", False))
            for drawn in self.feed.sample(self.progress.seed, self.callback.score_rows):
                batch = self.dresser.prepare(drawn, passes.wiring)
                with self.trainer.precision_plugin.val_step_context():
                    outputs = passes.read_target(self._plain_step, batch)
                parts.append([at_least_float32(t).cpu() for t in outputs if t is not None])
        if self.trainer.world_size > 1:
            everyone: list[Any] = [None] * self.trainer.world_size
            dist.all_gather_object(everyone, parts)
            parts = [part for step in zip(*everyone, strict=True) for part in step]
        features, predictions = map(torch.cat, zip(*parts, strict=True))
        if (probabilities := self._task.probabilities(predictions)) is not None:
            for name, score in target_scores(features, probabilities).items():
                self.module.log(f"diffot/target_{name}", score, batch_size=1, sync_dist=True)

    def _plain_step(self, batch: Any) -> Any:
        return self.module.training_step(batch, *self._arguments)
