"""Batch norm across two domains.

A network that normalises each domain by its own statistics in training has only one set at test
time, and then fails on one domain or the other. By default the target is therefore normalised by
the source's statistics, which are those that the model will keep.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffot_lightning._torch import BatchNorm
from diffot_lightning.training.base.patching import around, shadowed
from diffot_lightning.training.replay.statistics import (
    normalised_by,
    normalised_by_first,
    options_of,
)
from diffot_lightning.training.replay.trace import LayerCall, Share, Trace


def tracks_statistics(module: nn.Module) -> bool:
    """Whether this layer normalises by the batch now, and by running statistics later."""
    return isinstance(module, BatchNorm) and module.training and module.track_running_stats


def norms_in(module: nn.Module) -> list[nn.Module]:
    """Every batch norm."""
    return [part for part in module.modules() if isinstance(part, BatchNorm)]


@contextmanager
def untracked(norms: Iterable[nn.Module]) -> Iterator[None]:
    """Let each norm use the batch's own statistics, and leave its running ones alone."""
    with ExitStack() as stack:
        for norm in filter(tracks_statistics, norms):
            stack.enter_context(around(norm, partial(_by_itself, tracked=False)))
        yield


def _by_itself(norm: nn.Module, forward: Any, args: Any, kwargs: Any, tracked: bool = True) -> Any:
    """One domain's call. A single value has no variance, so it takes the running statistics."""
    single = args[0].numel() == args[0].shape[1] and not isinstance(norm, nn.SyncBatchNorm)
    if tracked and not single:
        return forward(*args, **kwargs)
    with shadowed(norm, "training" if single else "track_running_stats", False):
        return forward(*args, **kwargs)


@contextmanager
def split(norms: Iterable[nn.Module], shares: list[Share], tracked: bool = True) -> Iterator[None]:
    """Let each norm take the batches of a joined call one at a time, while ``shares`` has any."""

    def each(norm: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if not shares:
            return forward(*args, **kwargs)
        parts = _parted(args[0], shares)
        return torch.cat(
            [_by_itself(norm, forward, (p, *args[1:]), kwargs, tracked) for p in parts]
        )

    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(around(norm, each))
        yield


@dataclass(frozen=True)
class Norms:
    """The batch norms that both domains pass through, and whose statistics the target takes."""

    layers: list[nn.Module]
    #: The module's other batch norms, which only the source may change.
    others: list[nn.Module]
    statistics: Literal["source", "joint", "separate"]
    #: Whose a batch takes that was not joined to the source's.
    unjoined: Literal["source", "separate"]

    @property
    def active(self) -> list[nn.Module]:
        return [norm for norm in self.layers if tracks_statistics(norm)]

    @property
    def watched(self) -> list[nn.Module]:
        """Those whose inputs a replay may need from the source's run."""
        return [] if self.unjoined == "separate" else self.active

    @contextmanager
    def for_source(self, trace: Trace, shares: list[Share]) -> Iterator[None]:
        """In the source's step, where a joined call holds other batches too."""
        # A norm with no running statistics takes each batch by itself at test time too.
        apart = [norm for norm in self.layers if not norm.track_running_stats]
        if self.statistics == "separate":
            apart += self.active
        if self.statistics == "source":
            trace.batch_norm = partial(_by_the_first_batch, shares)
        with split([] if self.statistics == "joint" else apart, shares):
            yield

    @contextmanager
    def for_target(self, source: Trace, target: Trace, joined: bool) -> Iterator[None]:
        """In a replay, for the norms that no joined call has taken it through."""
        with untracked(self.others), ExitStack() as stack:
            inputs = {}
            for norm in self.active:
                if self.unjoined == "separate":
                    stack.enter_context(around(norm, _by_itself))
                else:  # in evaluation, it leaves its statistics alone and makes no collective
                    stack.enter_context(shadowed(norm, "training", False))
                    calls = [c for c in source.calls.get(norm, ()) if not (joined and c.share)]
                    inputs[id(norm.running_mean)] = iter(calls)
            target.batch_norm = partial(_by_the_source, inputs, self.statistics == "joint")
            yield


def _by_the_first_batch(shares: list[Share], args: Any, kwargs: Any) -> Tensor:
    call = options_of(args, kwargs)
    if not shares or not call["training"] or call["running_mean"] is None:
        return F.batch_norm(*args, **kwargs)
    return normalised_by_first(len(call["input"]) * shares[0].stop // shares[0].total, call)


def _parted(joined: Tensor, shares: list[Share]) -> tuple[Tensor, ...]:
    rows = len(joined) // shares[0].total
    return joined.split([rows * (share.stop - share.start) for share in shares])


def _by_the_source(
    inputs: dict[int, Iterator[LayerCall]], joint: bool, args: Any, kwargs: Any
) -> Tensor:
    call = options_of(args, kwargs)
    theirs = next(inputs.get(id(call["running_mean"]), iter(())), None)
    if theirs is None or (given := theirs.given) is None:
        return F.batch_norm(*args, **kwargs)
    return normalised_by(given if joint else theirs.own(given), call)
