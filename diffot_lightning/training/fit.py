"""The callback's work during one fit.

The loss is added by wrapping ``training_step``, so that it falls inside DDP's forward and
autocast, and before accumulation and loss scaling. The module is wrapped only while a step runs,
so that it can be copied, averaged or saved between steps.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from diffot_lightning.training.base import internals
from diffot_lightning.training.base.patching import shadowed
from diffot_lightning.training.first_step import FirstStep
from diffot_lightning.training.guard import Guard
from diffot_lightning.training.loss import Alignment
from diffot_lightning.training.monitors import checks
from diffot_lightning.training.monitors.report import Report
from diffot_lightning.training.monitors.sampled import log_scores
from diffot_lightning.training.progress import Progress
from diffot_lightning.training.replay.passes import Passes, Run
from diffot_lightning.training.replay.stage import Step, without_reentry
from diffot_lightning.training.settings import Settings
from diffot_lightning.training.step import Drawn, aligned_step, draw
from diffot_lightning.training.target.supply import Supply


class Dials(Protocol):
    """The settings that are read afresh at each step, so that users can schedule them."""

    weight: float
    warmup: int


class Fit:
    """Holds the trainer's patches from construction until :meth:`close`.

    It keeps each target's latest alignment in ``alignments``.
    """

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        progress: Progress,
        dials: Dials,
        alignments: dict[str, Alignment],
    ) -> None:
        self.trainer, self.settings, self.progress = trainer, settings, progress
        self.dials, self.alignments = dials, alignments
        self.module = trainer.lightning_module
        self.supply = Supply(trainer, settings.targets, settings.labelled_target)
        self.guard, self.report = Guard(), Report(trainer, settings.losses)
        self.passes: Passes | None = None
        self._first: FirstStep | None = None
        self._listening = False
        self._arguments: tuple[Any, ...] = ()  # of the latest step, after its batch
        self._weight, self._warming, self._step_before = 0.0, False, 0
        self._drawn: Drawn | None = None
        self._finite: torch.Tensor | None = None
        self._unchecked = not internals.thaws_layers(trainer)

        strategy, precision = trainer.strategy, trainer.precision_plugin
        self._patches = ExitStack()
        for owner, name, wrapper in (
            (precision, "convert_input", self._convert_input),
            (strategy, "batch_to_device", self._batch_to_device),
            (strategy, "training_step", self._strategy_step),
        ):
            patch = shadowed(owner, name, partial(wrapper, getattr(owner, name)))
            self._patches.enter_context(patch)

    def close(self) -> None:
        """Unpatch the trainer, and stop the target's workers."""
        self._stop_listening(None)
        self._patches.close()
        self.supply.rewind()

    def resume(self, progress: Progress) -> None:
        """Carry on from a checkpoint's progress."""
        self.progress = progress
        self.supply.rewind()

    def begin_batch(self) -> None:
        """Forget the last batch's draw."""
        self._step_before, self._drawn, self._finite = self.trainer.global_step, None, None

    def protect_weights(self) -> None:
        """Keep a non-finite row from the weights. A gradient scaler must see it, and does this."""
        if getattr(self.trainer.precision_plugin, "scaler", None) is None:
            self.guard.protect_weights(self.module)

    def end_batch(self) -> None:
        """Count the step, take back what a non-finite batch did, and log."""
        steps = self.trainer.global_step - self._step_before
        self.progress.steps += steps
        self.guard.end_batch(self._finite, stepped=bool(steps))
        if self._finite is not None:
            self.progress.nonfinite_steps = self.progress.nonfinite_steps + ~self._finite
            self.report.take(self.alignments, self.progress.nonfinite_steps)
        if steps:
            self.report.log()

    def end(self) -> None:
        """Say so if the loss never acted."""
        if self.dials.weight and not getattr(self.trainer, "fast_dev_run", False):
            self.report.conclude(self.dials.warmup if self._warming else 0)

    def log_scores(self) -> None:
        """Score a fixed sample of each target, as the module would predict it now."""
        if self.passes is not None and not self.trainer.sanity_checking:
            step = partial(_bound, self.module.training_step, self._arguments)
            rows, seed = self.settings.score_rows, self.progress.seed
            log_scores(self.trainer, self.passes, step, self.supply, seed, rows)

    def _convert_input(self, convert: Any, batch: Any) -> Any:
        if self.passes is None and self.trainer.training:
            self._first = FirstStep(self.trainer, self.settings, self.supply, batch)
            self._listening = True
        return convert(batch)

    def _batch_to_device(self, move: Any, *args: Any, **kwargs: Any) -> Any:
        batch = move(*args, **kwargs)
        self._stop_listening(batch)
        return batch

    def _stop_listening(self, batch: Any) -> None:
        if self._listening and self._first is not None:
            self._listening = False
            self._first.transferred(batch)

    def _strategy_step(self, run: Any, batch: Any, *arguments: Any) -> Any:
        self._arguments, self._warming = arguments, self.progress.steps < self.dials.warmup
        self._weight = 0.0 if self._warming else self.dials.weight
        if self._warming and self.passes is not None:
            return run(batch, *arguments)
        step = partial(self._module_step, self.module.training_step)
        with shadowed(self.module, "training_step", step), without_reentry():
            return run(batch, *arguments)

    def _module_step(self, own_step: Any, batch: Any, *arguments: Any) -> Any:
        step = partial(_bound, own_step, arguments)
        if self.passes is None:
            batch = self._set_up(step, batch)
        if self.passes is None or self._warming:
            return batch.output if isinstance(batch, Run) else step(batch)
        drawn, losses = self._draw(self.passes), self.settings.losses_for(self.passes.wiring)
        outcome = aligned_step(step, batch, drawn, self.passes, losses, self._weight)
        if outcome.readings is None:
            return outcome.output

        if self._unchecked and self._weight:
            self._unchecked = False
            checks.check_trainable(outcome.readings)
        self.alignments.update(outcome.alignments)
        for name, alignment in self.alignments.items():
            self.progress.of(name).memory = alignment.recent
            finite = torch.as_tensor(alignment.finite)
            self._finite = finite if self._finite is None else self._finite & finite
        if self._weight and self._finite is not None:
            self.guard.note(self._finite)
        return outcome.output

    def _draw(self, passes: Passes) -> Drawn:
        if self._drawn is None:
            self._drawn = draw(self.supply, self.progress, self.trainer.global_rank)
            self.guard.begin_batch(passes.norms.active if self._weight else [])
        return self._drawn

    def _set_up(self, step: Step, batch: Any) -> Any:
        """Probe the first batch. Return it or, if the probe made the step's real run, that."""
        first, self._first = self._first, None
        if first is None:  # an earlier run of the step skipped this batch
            return batch
        # Joint statistics need the joined call, and so does a resumed run that is to round alike.
        arranged = self.settings.forward == "joint" or self.progress.steps > 0
        run, real = first.follow(step, batch, arranged=arranged and bool(self._weight))
        if (passes := first.examine(step, run)) is not None:
            if passes.wiring.measured is not None:  # a resumed run keeps the scale that it had
                self.progress.scale = self.progress.scale or passes.wiring.measured
                passes.wiring = replace(passes.wiring, measured=self.progress.scale)
            targets, _ = first.ranks.together(partial(self._first_targets, passes))
            first.try_targets(step, passes, targets, run)
            rank_zero_info(f"DiffusionOT aligns {passes.describe()}.")
            self.passes = passes
        return run if real else batch

    def _first_targets(self, passes: Passes) -> dict[str, Any]:
        """A batch of each target. In a warm-up, their streams must not move."""
        if not self._warming:
            return self._draw(passes).guests.targets
        seed = self.progress.seed
        return {name: next(self.supply.sample(name, seed, 1)) for name in self.settings.targets}


def _bound(step: Any, arguments: tuple[Any, ...], batch: Any) -> Any:
    return step(batch, *arguments)
