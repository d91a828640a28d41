"""Batch norm across two domains.

A network that normalises each domain by its own statistics in training has only one set at test
time, and then fails on one domain or the other. So both domains share statistics: those of the
joined batch where it can be joined, and the source's where it cannot.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffot_lightning._torch import BatchNorm
from diffot_lightning.training.base import batches
from diffot_lightning.training.base.patching import (
    RandomState,
    Stop,
    around,
    kept_randomness,
    shadowed,
)
from diffot_lightning.training.replay.lineage import Lineage, Visit
from diffot_lightning.training.replay.trace import Trace


def tracks_statistics(module: nn.Module) -> bool:
    """Whether this layer normalises by the batch now, and by running statistics later."""
    return isinstance(module, BatchNorm) and module.training and module.track_running_stats


def norm_visits(lineage: Lineage, read: list[Visit]) -> list[Visit]:
    """The batch norms that ran before the features and the predictions were ready."""
    end = max(visit.end or 0 for visit in read)
    return [v for v in lineage.visits if v.start < end and isinstance(v.module, BatchNorm)]


def find_junction(lineage: Lineage, read: list[Visit]) -> nn.Module | None:
    """The smallest module that holds every batch norm, if two batches can share a call of it.

    Joining and parting the batches at one module keeps target rows from the rest of the step.
    """
    norms = [visit for visit in norm_visits(lineage, read) if visit.module.training]
    norms = norms or norm_visits(lineage, read) or [max(read, key=lambda visit: visit.end or 0)]
    holders = [v for v in lineage.visits if _holds(v, norms[0]) and _holds(v, norms[-1])]
    junction = None
    for visit in reversed(holders):
        # A Sequential is as safe as its parts, and joining earlier spares a second replay of them.
        if junction is not None and type(visit.module) is not nn.Sequential:
            break
        if not _joinable(lineage, visit, read[0].output_shape[0]):
            break
        junction = visit.module
    return junction


def _holds(outer: Visit, inner: Visit) -> bool:
    return outer.start <= inner.start and (outer.end is None or outer.end > inner.start)


def _joinable(lineage: Lineage, visit: Visit, rows: int) -> bool:
    inside = [other for other in lineage.visits if _holds(visit, other)]
    hooked = any(other.module._forward_hooks for other in inside[1:] if not _sharded(other.module))
    return (
        visit.end is not None
        and visit.number == 0
        and not visit.in_checkpoint
        and set(visit.rows) == {rows}
        and not hooked
        and not any(other.stashes for other in inside)
    )


def _sharded(module: nn.Module) -> bool:
    return hasattr(module, "unshard")  # FSDP2's own hooks read no activations


class Junction:
    """One step's shared call of a module: first collect, then join, then resume."""

    def __init__(
        self, module: nn.Module, device: torch.device, source: Trace, target: Trace
    ) -> None:
        self.module, self.device = module, device
        self.source, self.target = source, target
        self._randomness = RandomState(device)
        self._inputs: Any = None
        self._output: Any = None
        self._called = False

    @property
    def joined(self) -> bool:
        return self._output is not None

    def collecting(self) -> Any:
        """In the target's replay: keep the module's input, and stop there."""

        def collect(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            # One bad target row would spread through the statistics to the source's loss.
            if all(tensor.isfinite().all() for _, tensor in batches.tensors((args, kwargs))):
                self._inputs = args, kwargs
            raise Stop

        return around(self.module, collect)

    def joining(self) -> Any:
        """In the source's step: run both batches, and return the source's rows."""
        return around(self.module, self._join)

    @contextmanager
    def resuming(self, norms: Sequence[nn.Module]) -> Iterator[None]:
        """In the target's second replay: return the target's rows, whose norms have now run."""
        outputs = [self._output]
        for norm in norms:
            self.source.calls[norm] = self.source.calls[norm][len(self.target.calls[norm]) :]

        def resume(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            return outputs.pop() if outputs else forward(*args, **kwargs)

        with kept_randomness(self.device), around(self.module, resume):
            # Repeat the first replay's draws, so that both see the same sample.
            self._randomness.restore()
            yield

    def _join(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        ours, theirs = dict(batches.tensors((args, kwargs))), dict(batches.tensors(self._inputs))
        first, self._called = not self._called, True
        if not first or not ours or _row_shapes(ours) != _row_shapes(theirs):
            return forward(*args, **kwargs)

        rows, extra = len(next(iter(ours.values()))), len(next(iter(theirs.values())))
        marks = {layer: len(calls) for layer, calls in self.source.calls.items()}
        args, kwargs = batches.mapped((args, kwargs), lambda p, t: torch.cat([t, theirs[p]]))
        output = forward(*args, **kwargs)
        if any(t.shape[:1] != (rows + extra,) for _, t in batches.tensors(output)):
            raise RuntimeError(
                f"{type(module).__name__} does not return a row for each row that it is given, so "
                "the two domains cannot share it. Pass forward='separate'."
            )
        self.source.hand_over(self.target, marks, rows)
        # Copies, because autograd forbids changing one view of a tensor while using another.
        self._output = batches.mapped(output, lambda _, t: t[rows:].clone())
        return batches.mapped(output, lambda _, t: t[:rows])


def _row_shapes(tensors: dict[batches.Path, Tensor]) -> dict[batches.Path, Any]:
    return {path: tensor.shape[1:] for path, tensor in tensors.items()}


class SourceStatistics(TorchFunctionMode):
    """Normalises the target by the source batch's statistics, and differentiates through them."""

    def __init__(self, norms: Sequence[nn.Module], source: Trace | None) -> None:
        super().__init__()
        self.norms = norms
        calls = source.calls if source else {}
        self.inputs = {id(norm.running_mean): iter(calls.get(norm, ())) for norm in norms}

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
        if call is None or call.given is None:
            return func(*args, **(kwargs or {}))
        values, source = args[0], call.given.to(torch.promote_types(call.given.dtype, torch.float))
        variance, mean = torch.var_mean(source, [0, *range(2, source.ndim)], correction=0)
        scale = (variance + kwargs["eps"]).rsqrt()
        scale = scale if kwargs["weight"] is None else scale * kwargs["weight"]
        shift = -mean * scale if kwargs["bias"] is None else kwargs["bias"] - mean * scale
        shape = (-1, *[1] * (values.ndim - 2))
        return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(values.dtype)
