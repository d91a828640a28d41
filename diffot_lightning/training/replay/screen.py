"""Keeping a target's NaN and overflowing values out of the network, with no wait for the device.

One such value would reach the source's rows through batch norm, and every weight through the
backward pass. They are stopped at the first layers with weights, so that a step or a network that
fills in missing values still sees them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffot_lightning.training.base.patching import around
from diffot_lightning.training.replay.positions import Rows
from diffot_lightning.training.replay.trace import Share, plain

#: Anything larger overflows when it is squared, as it is for a variance.
_LARGEST = torch.finfo(torch.float32).max ** 0.5


class Screen:
    """One step's watch over the layers that the inputs reach first."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers
        self._spoilt: list[Tensor] = []

    @contextmanager
    def applied(self, shares: list[Share] | None = None) -> Iterator[None]:
        """Zero the bad values of a replay or, given a junction's shares, of its guests."""
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(around(layer, partial(self._zeroing, shares)))
            yield

    def marked(self, rows: Rows) -> Rows:
        """The rows, with NaN for features if any value was zeroed, so that every rank skips."""
        features = rows.features
        for spoilt in self._spoilt:
            features = features.masked_fill(spoilt, torch.nan)
        return replace(rows, features=features)

    def _zeroing(
        self, shares: list[Share] | None, layer: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        screens = args and isinstance(args[0], Tensor) and args[0].is_floating_point()
        if not screens or (shares is not None and not shares):
            return forward(*args, **kwargs)
        sound = plain(args[0].detach()).abs() < min(_LARGEST, torch.finfo(args[0].dtype).max)
        spoilt = sound.logical_not_()
        if shares:
            shares[0].of(spoilt).fill_(False)
        self._spoilt.append(spoilt.any())
        return forward(args[0].masked_fill(spoilt, 0), *args[1:], **kwargs)
