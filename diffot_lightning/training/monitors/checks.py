"""Checks that run once, on the first step, and turn a silent mistake into an error."""

from torch import Tensor

from diffot_lightning.training.replay.passes import Readings
from diffot_lightning.training.replay.positions import Rows
from diffot_lightning.training.replay.probing.probe import Findings


def check_inputs_matter(found: Findings) -> None:
    """Raise unless changing the batch's main input changes what is read from the step."""
    effects = found.experiment.change(found.roles.inputs[0])
    outputs = found.experiment.before.outputs
    # A network that gives every row the same features, as a new one may, cannot show it.
    varied = any(len(output) > 1 and (output != output[:1]).any() for output in outputs)
    if not outputs or (effects is not None and not effects[0] and varied):
        raise RuntimeError(
            "The features do not change when the batch does, so the source would be aligned with "
            "itself. The step must take its inputs from somewhere else, or cache its features. "
            "Pass target_forward= a function of (module, batch) that runs the network on the batch."
        )


def check_was_read(target: Rows) -> None:
    """Raise if a replay ended before it reached the features and the predictions."""
    if not len(target.features):
        raise RuntimeError(
            "The step returned without predicting for the target's batch. Pass target_forward= a "
            "function of (module, batch) that runs the network."
        )


def check_trainable(readings: Readings) -> None:
    """Raise if the alignment has no gradient to give."""
    rows = [readings.source.rows, *readings.targets.values()]
    tensors: list[Tensor | None] = [part.features for part in rows]
    tensors += [part.predictions for part in rows[1:] if rows[0].labels is not None]
    trains = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    if len(rows[0].features) and not trains:
        raise RuntimeError(
            "Nothing trainable leads to the aligned features, so the alignment could change "
            "nothing. Name a layer after a trainable one with features=, or wait until they thaw "
            "with warmup=."
        )
