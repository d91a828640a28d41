"""What a fit logs and warns of. The numbers stay on the device until a logging step reads them."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from diffot_lightning.training.base.internals import logging_step
from diffot_lightning.training.loss import Alignment, AlignmentLoss
from diffot_lightning.training.monitors.health import AlignmentWarning, Health

#: A default loss whose mass never passes this has changed the weights by next to nothing.
_ENGAGED = 0.01


def prefix(target: str) -> str:
    """What the names of a target's logs begin with."""
    return f"diffot/{target}/" if target else "diffot/"


class Report:
    """Takes in each step's alignments, by the names of their targets."""

    def __init__(self, trainer: Trainer, losses: dict[str, AlignmentLoss]) -> None:
        self.trainer, self.losses = trainer, losses
        self.health = {name: Health(name, loss.relative) for name, loss in losses.items()}
        self._latest: dict[str, Alignment] = {}
        self._values: dict[str, Tensor] = {}
        self._peaks: dict[str, Tensor] = {}

    def take(self, alignments: dict[str, Alignment], nonfinite_steps: Any) -> None:
        """Offer a step's numbers to other callbacks, without reading any."""
        values = {"diffot/nonfinite_steps": nonfinite_steps}
        for target, alignment in alignments.items():
            own = {
                "loss": alignment.loss,
                "feature_term": alignment.feature_term,
                "label_term": alignment.label_term,
                "group_size": alignment.ranks,
                **alignment.metrics,
            }
            values |= {prefix(target) + name: value for name, value in own.items()}
        self._latest = alignments
        self._values = {
            name: value if isinstance(value, Tensor) else torch.tensor(float(value))
            for name, value in values.items()
        }
        for target in alignments:
            mass = self._values[f"{prefix(target)}mass"]
            self._peaks[target] = mass.maximum(self._peaks.get(target, mass))
        # As LearningRateMonitor does it: ten calls of ``log`` would cost more than the transport.
        self.trainer.callback_metrics.update(self._values)
        self.trainer.logged_metrics.update(self._values)

    def log(self) -> None:
        """On a logging step, read the numbers for the loggers, the bar and the warnings."""
        if not self._values or (step := logging_step(self.trainer)) is None:
            return
        numbers = {name: float(value) for name, value in self._values.items()}
        for logger in self.trainer.loggers:
            logger.log_metrics(numbers | {"epoch": self.trainer.current_epoch}, step)
        masses = {name: number for name, number in numbers.items() if name.endswith("/mass")}
        self.trainer.progress_bar_metrics.update(masses)
        self._look()

    def conclude(self, unfinished_warmup: int) -> None:
        """At the end of a run, say why the loss never engaged, if it did not."""
        self._look()
        steps = self.trainer.global_step
        if not self.trainer.is_global_zero or not steps:
            return
        if unfinished_warmup:
            _warn("", f"the run ended within warmup={unfinished_warmup} steps. Lower warmup=.")
        elif not self._peaks:
            _warn("", "every step returned no loss, or a loss of zero.")
        for name, peak in self._peaks.items():
            if self.losses[name].relative and not float(peak) >= _ENGAGED:
                _warn(
                    name,
                    f"{prefix(name)}mass peaked at {float(peak):.2g}. The loss waits until the "
                    f"model fits the source, which {steps} step(s) did not bring. Train for "
                    "longer, or check that the model can learn the source by itself.",
                )

    def _look(self) -> None:
        if self.trainer.is_global_zero:
            for name, alignment in self._latest.items():
                skipped = int(self._values["diffot/nonfinite_steps"])
                self.health[name].observe(alignment, self.trainer.global_step, skipped)


def _warn(target: str, reason: str) -> None:
    which = f" on the target {target!r}" if target else ""
    message = f"DiffusionOT never engaged{which}, so the alignment did nothing: {reason}"
    warnings.warn(message, AlignmentWarning, stacklevel=3)
