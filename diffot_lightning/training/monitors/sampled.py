"""Scoring a fixed sample of each target, as the module would predict it now."""

import math
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer

from diffot_lightning._tensors import at_least_float32
from diffot_lightning.training.base.patching import kept_randomness, shadowed
from diffot_lightning.training.monitors.report import prefix
from diffot_lightning.training.monitors.scores import target_scores
from diffot_lightning.training.replay.passes import Passes
from diffot_lightning.training.replay.positions import SAMPLE
from diffot_lightning.training.replay.stage import Step
from diffot_lightning.training.target.ranks import Ranks
from diffot_lightning.training.target.supply import Supply


def log_scores(
    trainer: Trainer, passes: Passes, step: Step, supply: Supply, seed: int, rows: int
) -> None:
    """Log the label-free scores of about ``rows`` rows of each target, from all ranks."""
    module, wiring = trainer.lightning_module, passes.wiring
    if wiring.task is None or wiring.unlabelled or not rows:
        return
    # Where positions are the rows, a few batches hold enough of them.
    most = math.ceil(rows / SAMPLE / trainer.world_size) if wiring.by_position else None
    for name in supply.feeds:
        parts: list[Any] = []
        with ExitStack() as stack:
            stack.enter_context(kept_randomness(module.device))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())  # by which the wiring knows its calls
            for layer in module.modules():
                stack.enter_context(shadowed(layer, "training", False))
            for loaded in islice(supply.sample(name, seed, rows), most):
                with trainer.precision_plugin.val_step_context():
                    found: Any = passes.read_target(step, loaded)
                pair = found.features, found.predictions
                parts.append([at_least_float32(tensor.detach()).cpu() for tensor in pair])

        _, everyone = Ranks(trainer.global_rank, trainer.world_size).together(parts.copy, list)
        in_order = (part for step_parts in zip(*everyone, strict=True) for part in step_parts)
        features, predictions = map(torch.cat, zip(*in_order, strict=True))
        if len(features) and (probabilities := wiring.task.probabilities(predictions)) is not None:
            for score, value in target_scores(features, probabilities).items():
                module.log(f"{prefix(name)}target_{score}", value, batch_size=1, sync_dist=True)
