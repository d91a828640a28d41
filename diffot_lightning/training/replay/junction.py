"""One call of the network for the source's batch and the target's together.

The target's step is replayed as far as the network, and stopped. The source's step then makes the
call for all rows, and is handed its own. If the target's pass is not over by then, a second replay
is handed the rest.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.fields import equal
from diffot_lightning.training.base.patching import RandomState, Stop, around, kept_randomness
from diffot_lightning.training.replay.trace import Share, Trace, undropped


@dataclass
class Seat:
    """One batch that waits at the junction, and its rows of the joined call if it got in."""

    trace: Trace
    randomness: RandomState
    inputs: Any = None
    share: Share | None = None


class Junction:
    """One step's shared call of a module: first collect, then join, then resume."""

    def __init__(self, module: nn.Module, device: torch.device, source: Trace) -> None:
        self.module, self.device, self.source = module, device, source
        self.seats: list[Seat] = []
        #: Each batch's rows while the joined call runs, with the source's first.
        self.shares: list[Share] = []
        self._called = False
        self._outcome: Any = None

    def collecting(self, trace: Trace) -> AbstractContextManager[None]:
        """In a replay: keep the module's input, and stop there."""
        self.seats.append(seat := Seat(trace, RandomState(self.device)))

        def collect(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            seat.inputs = args, kwargs
            raise Stop

        return around(self.module, collect)

    @contextmanager
    def joining(self) -> Iterator[None]:
        """In the source's step: run all batches that fit together, and return the source's rows."""
        with around(self.module, self._join):
            yield
        if self._outcome is not None:
            own, _, _, before, after = self._outcome
            for layer, calls in self.source.calls.items():
                for number in range(before[layer], after[layer]):
                    for seat in (seat for seat in self.seats if seat.share):
                        theirs = replace(calls[number], share=seat.share)
                        seat.trace.calls.setdefault(layer, []).append(theirs)
                    calls[number].share = own

    def parted(self, joined: Tensor) -> dict[Trace, Tensor]:
        """While the joined call runs: each batch's rows of one of its tensors."""
        seated = {seat.trace: seat.share.of(joined) for seat in self.seats if seat.share}
        return {self.source: self.shares[0].of(joined)} | seated

    def seat_of(self, trace: Trace) -> Seat | None:
        """The seat of a replay's batch, if that was joined."""
        return next((seat for seat in self.seats if seat.trace is trace and seat.share), None)

    @contextmanager
    def resuming(self, seat: Seat) -> Iterator[None]:
        """In a second replay: return that batch's rows of the joined call."""
        _, output, dropout, *_ = self._outcome
        share: Any = seat.share

        def part(_: batches.Path, tensor: Tensor) -> Tensor:
            # A copy, because autograd forbids changing one view of a tensor while using another.
            rows = share.of(tensor).clone()
            if (clean := undropped(tensor, dropout)) is not tensor:
                seat.trace.dropout = share.of(clean), rows
            return rows

        waiting = [output]

        def resume(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            return batches.mapped(waiting.pop(), part) if waiting else forward(*args, **kwargs)

        with kept_randomness(self.device), around(self.module, resume):
            seat.randomness.restore()  # so that both replays draw the same sample
            yield

    def _join(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        first, self._called = not self._called, True
        seats = [seat for seat in self.seats if first and _fit(seat.inputs, (args, kwargs))]
        if not seats:
            return forward(*args, **kwargs)
        parts = [(args, kwargs), *[seat.inputs for seat in seats]]
        sizes = [next(batches.tensors(part))[1].shape[0] for part in parts]
        shares = [Share(sum(sizes[:k]), sum(sizes[: k + 1]), sum(sizes)) for k in range(len(sizes))]
        for seat, share in zip(seats, shares[1:], strict=True):
            seat.share = share

        args, kwargs = _joined(parts)
        before = {layer: len(calls) for layer, calls in self.source.calls.items()}
        self.shares.extend(shares)
        output = forward(*args, **kwargs)
        self.shares.clear()
        after = {layer: len(calls) for layer, calls in self.source.calls.items()}
        self._outcome = shares[0], output, self.source.dropout, before, after
        return batches.mapped(output, lambda _, tensor: tensor[: sizes[0]])


def _joined(parts: list[Any]) -> Any:
    found = [dict(batches.tensors(part)) for part in parts]
    return batches.mapped(parts[0], lambda path, _: torch.cat([part[path] for part in found]))


def _fit(first: Any, second: Any) -> bool:
    """Whether two calls' arguments differ only in the number and the values of their rows."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape[1:] == second.shape[1:] and first.dtype == second.dtype
    ours, theirs = batches.children(first), batches.children(second)
    if ours is None or theirs is None:
        return equal(first, second)
    return list(ours) == list(theirs) and all(_fit(ours[key], theirs[key]) for key in ours)
