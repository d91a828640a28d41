"""The label-free scores under ``trainer.validate``, where no fit has shown the way."""

import inspect
import warnings
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from diffot_lightning.training.base import internals
from diffot_lightning.training.base.patching import kept_randomness
from diffot_lightning.training.first_step import FirstStep
from diffot_lightning.training.monitors.sampled import log_scores
from diffot_lightning.training.replay.isolation import isolated
from diffot_lightning.training.settings import Settings
from diffot_lightning.training.target.feed import Feed
from diffot_lightning.training.target.loaders import first_loader
from diffot_lightning.training.target.supply import Supply


def score_targets(trainer: Trainer, settings: Settings, seed: int) -> None:
    """Probe the module on a validation batch, and log each target's scores."""
    module, supply = trainer.lightning_module, Supply(trainer, settings.targets)
    # A step that target_forward stands in for has side effects, and must not run.
    own: Any = module.validation_step if settings.target_forward else module.training_step
    step = partial(_at_the_first_batch, own)
    failure: Any = "its step returned no loss"
    with torch.inference_mode(False), torch.enable_grad(), kept_randomness(module.device):
        loaded = next(Feed(trainer, first_loader(trainer.val_dataloaders)).sample(seed, 1))
        try:
            with isolated(internals.users_objects(trainer)):
                first = FirstStep(trainer, settings, supply, loaded)
                batch = None
                try:
                    batch = internals.to_device(trainer, loaded)
                finally:
                    first.transferred(batch)
            with trainer.precision_plugin.val_step_context():
                passes = first.examine(step, first.probe.throwaway(step, batch))
        except Exception as error:  # which should not cost the user their own validation
            passes, failure = None, error
    if passes is None:
        warnings.warn(
            f"DiffusionOT logs no target scores, as it could not run {own.__name__} on a "
            f"validation batch: {failure}",
            stacklevel=2,
        )
    else:
        log_scores(trainer, passes, step, supply, seed, settings.score_rows)


def _at_the_first_batch(step: Any, batch: Any) -> Any:
    return step(batch, *[0] * min(len(inspect.signature(step).parameters) - 1, 1))
