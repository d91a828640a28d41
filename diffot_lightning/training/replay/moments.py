"""How far apart two domains are at the batch norm after a segmenter's first layer.

A model keeps one set of statistics. Closing this gap teaches its first layer to ignore a camera's
colour and contrast, so that the set serves both domains. Deeper statistics are left alone, since
they also depend on how common each class is.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from diffot_lightning._tensors import at_least_float32
from diffot_lightning.training.base.patching import around
from diffot_lightning.training.replay.junction import Junction
from diffot_lightning.training.replay.trace import Trace, plain

_POSITIONS = 2**12  # of each image, about. Their mean is off by about 2% of their deviation


class Moments:
    """One step's variance and mean of each channel that ``norm`` is given, for each batch."""

    def __init__(self, norm: nn.Module | None) -> None:
        self.norm = norm
        self._found: dict[Trace, tuple[Tensor, Tensor]] = {}

    def noting(self, own: Trace, junction: Junction | None = None) -> AbstractContextManager[None]:
        """In a run: measure its batch, and any that join it."""

        def note(norm: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            if own not in self._found and torch.is_grad_enabled():
                sample = _thinned(plain(args[0]))
                parts = junction.parted(sample) if junction and junction.shares else {own: sample}
                for trace, part in parts.items():
                    variance, mean = torch.var_mean(part, [0, *range(2, part.ndim)], correction=0)
                    self._found[trace] = variance + norm.eps, mean
            return forward(*args, **kwargs)

        return nullcontext() if self.norm is None else around(self.norm, note)

    def gap(self, source: Trace, target: Trace) -> Tensor | None:
        """The squared Wasserstein distance between two Gaussians, over the sum of their variances.

        It is the mean over the channels, and 0 if a value was not finite.
        """
        if source not in self._found or target not in self._found:
            return None
        (ours, centre), (theirs, other) = self._found[source], self._found[target]
        distances = (centre - other).square() + (ours.sqrt() - theirs.sqrt()).square()
        return (distances / (ours + theirs)).mean().nan_to_num(0, 0)


def _thinned(maps: Tensor) -> Tensor:
    """An even grid of each image's positions."""
    axes = maps.ndim - 2
    stride = math.ceil((math.prod(maps.shape[2:]) / _POSITIONS) ** (1 / max(axes, 1)))
    steps = (slice(None),) * 2 + (slice(None, None, stride),) * axes
    return at_least_float32(maps[steps])
