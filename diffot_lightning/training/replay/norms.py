"""Batch norm across two domains.

A network that normalises each domain by its own statistics in training has only one set at test
time, and then fails on one domain or the other. So both domains share statistics: those of the
joined batch where it can be joined, and the source's where it cannot.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffot_lightning._torch import BatchNorm
from diffot_lightning.training.base.patching import around, shadowed
from diffot_lightning.training.replay.junction import Junction
from diffot_lightning.training.replay.trace import Trace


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


@dataclass(frozen=True)
class Norms:
    """The batch norms that both domains pass through, and whether they share statistics."""

    layers: list[nn.Module]
    #: The module's other batch norms, which only the source may change.
    others: list[nn.Module]
    shared: bool

    @property
    def active(self) -> list[nn.Module]:
        return [norm for norm in self.layers if tracks_statistics(norm)]

    @contextmanager
    def for_source(self, junction: Junction | None) -> Iterator[None]:
        """In the source's step, where a joined call may hold other batches too."""
        with ExitStack() as stack:
            for norm in self.active if junction and not self.shared else ():
                assert junction is not None
                stack.enter_context(around(norm, partial(_each_by_itself, junction)))
            yield

    @contextmanager
    def for_target(self, source: Trace, joined: bool) -> Iterator[None]:
        """In a replay, for the norms that no joined call has taken it through."""
        with untracked(self.others), ExitStack() as stack:
            if self.shared and (active := self.active):
                stack.enter_context(_SourceStatistics(active, source, joined).applied())
            for norm in () if self.shared else self.active:
                stack.enter_context(around(norm, _by_itself))
            yield


def _each_by_itself(
    junction: Junction, norm: nn.Module, forward: Any, args: Any, kwargs: Any
) -> Any:
    if not (shares := junction.shares):
        return forward(*args, **kwargs)
    each = len(args[0]) // shares[0].total
    parts = args[0].split([each * (share.stop - share.start) for share in shares])
    return torch.cat([_by_itself(norm, forward, (part, *args[1:]), kwargs) for part in parts])


class _SourceStatistics(TorchFunctionMode):
    """Normalises the target by the source batch's statistics, and differentiates through them."""

    def __init__(self, norms: list[nn.Module], source: Trace, joined: bool) -> None:
        super().__init__()
        self.norms = norms
        self.inputs = {
            id(norm.running_mean): iter(
                [c for c in source.calls.get(norm, ()) if not (joined and c.share)]
            )
            for norm in norms
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Use the source's statistics inside, and leave the running ones alone."""
        with ExitStack() as stack:
            for norm in self.norms:
                stack.enter_context(shadowed(norm, "training", False))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = next(self.inputs.get(id(args[1]), iter(())), None) if func is F.batch_norm else None
        if call is None or (given := call.given) is None:
            return func(*args, **(kwargs or {}))
        values: Tensor = args[0]
        source = given.to(torch.promote_types(given.dtype, torch.float))
        variance, mean = torch.var_mean(source, [0, *range(2, source.ndim)], correction=0)
        scale = (variance + kwargs["eps"]).rsqrt()
        scale = scale if kwargs["weight"] is None else scale * kwargs["weight"]
        shift = -mean * scale if kwargs["bias"] is None else kwargs["bias"] - mean * scale
        shape = (-1, *[1] * (values.ndim - 2))
        return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(values.dtype)
