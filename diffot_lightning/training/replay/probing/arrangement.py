"""Deciding, on the first step, where the domains share a call and what batch norm does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from diffot_lightning import _torch
from diffot_lightning.training.base import batches
from diffot_lightning.training.base.patching import RandomState, kept_randomness, shadowed
from diffot_lightning.training.replay.hints import path_of
from diffot_lightning.training.replay.isolation import isolated
from diffot_lightning.training.replay.norms import Norms, norms_in, split
from diffot_lightning.training.replay.passes import Passes
from diffot_lightning.training.replay.probing.evidence import Evidence
from diffot_lightning.training.replay.probing.lineage import Visit
from diffot_lightning.training.replay.stage import Stage
from diffot_lightning.training.replay.trace import Share
from diffot_lightning.training.replay.wiring import Wiring

#: How many modules are tried as the junction.
_TRIES = 3
#: Each try joins two rows to three, since no other axis is likely to have five. These are the rows
#: of the batch in three calls: the second changes one of the three, and the third one of the two.
_SHARES = Share(0, 2, 5), Share(2, 5, 5)
_TRIALS = [0, -1, 0, -1, 0], [0, -1, -1, -1, 0], [-1, -1, 0, -1, 0]


class Arrangement:
    """The calls of a followed run, up to the time ``end`` when its predictions were ready."""

    def __init__(
        self, stage: Stage, seen: Evidence, wiring: Wiring, forward: str, end: int
    ) -> None:
        self.stage, self.seen, self.wiring = stage, seen, wiring
        self.forward, self.end, self.norms = forward, end, norms_in(stage.module)
        self.early = [visit for visit in seen.lineage.visits if visit.start < end]
        self.normed = [v for v in self.early if isinstance(v.module, _torch.BatchNorm)]
        self.checkpointed = [v.module for v in self.normed if v.in_checkpoint and v.module.training]
        self.statistics: Any = self._best_statistics() if forward == "auto" else forward

    def _best_statistics(self) -> str:
        # The backward pass runs a checkpointed norm again, where nothing can tell its rows apart.
        # Over the pixels of whole images, statistics tell of the camera more than of the classes.
        if self.wiring.by_position:
            return "separate"
        return "joint" if self.checkpointed else "source"

    def passes(self, inputs_of: Callable[[nn.Module], Any]) -> Passes:
        """How to run every later step. ``inputs_of`` gives the arguments of a module's call."""
        fitting = (
            visit.module
            for visit in self._candidates()[:_TRIES]
            if self._maps_rows_to_rows(visit.module, inputs_of(visit.module))
        )
        junction = next(fitting, None)
        if junction is None and self.forward == "joint":
            raise RuntimeError(
                "forward='joint' needs one submodule that holds every batch norm, runs outside "
                "any checkpoint and does nothing but map rows to rows. Pass forward='auto'."
            )
        if junction is None and self.statistics == "joint":
            raise RuntimeError(
                f"{path_of(self.stage.module, self.checkpointed[0])!r} is a checkpointed batch "
                "norm, and the two domains cannot share a call of it here. Pass "
                "forward='separate', which gives each domain its own statistics."
            )
        layers = list(dict.fromkeys(visit.module for visit in self.normed))
        others = [norm for norm in self.norms if norm not in layers]
        apart = self.statistics == "separate" or self.checkpointed
        norms = Norms(layers, others, self.statistics, "separate" if apart else "source")
        rows = self.wiring.read(self.seen.lineage, self.seen.batch, self.seen.total, 0)
        assert rows is not None
        places = self._entries(), junction, rows.emptied(), self._matched()
        return Passes(self.stage, self.wiring, norms, *places)

    def _matched(self) -> nn.Module | None:
        """The batch norm that follows a segmenter's first layer, if one does."""
        first = next((visit for visit in self.normed if visit.given.depth == 1), None)
        if first is None or first.in_checkpoint or not self.wiring.by_position:
            return None
        return first.module

    def _entries(self) -> list[nn.Module]:
        """The layers with weights that the inputs reach first."""
        first = (v for v in self.early if not v.given.depth and not v.in_checkpoint)
        plain = (v for v in first if v in self.normed or (v.weighs and len(self._inside(v)) == 1))
        return list(dict.fromkeys(visit.module for visit in plain))

    def _inside(self, visit: Visit) -> list[Visit]:
        return [other for other in self.seen.lineage.visits if visit.holds(other)]

    def _candidates(self) -> list[Visit]:
        """The calls that look as if all batches could share them, largest first."""
        if self.stage.target_forward is not None or self.seen.lineage.differentiates:
            return []
        # Whether batches fit together may differ by rank, and these must be called alike on all.
        collective = any(
            _torch.is_sharded(v.module) or isinstance(v.module, nn.SyncBatchNorm)
            for v in self.early
        )
        needed = [visit for visit in self.early if visit.weighs][:1]
        if self.statistics == "joint":
            needed = [visit for visit in self.normed if visit.module.training] or self.normed
        elif collective or self.checkpointed:
            return []
        found = [v for v in self.early if all(map(v.holds, needed)) and self._may_share(v)]
        return sorted(found, key=lambda visit: -sum(v.weighs for v in self._inside(visit)))

    def _may_share(self, visit: Visit) -> bool:
        again = next(v for v in self.early if v.module is visit.module) is not visit
        if (
            again
            or visit.chances
            or visit.in_checkpoint
            or len(set(visit.rows)) != 1
            or not visit.rows[0]
        ):
            return False
        inside = [other.module for other in self._inside(visit)]
        # A later batch norm would let the target change the user's own loss.
        late = (v.module for v in self._inside(visit) if v.start > self.end)
        # FSDP2's own hooks read no activations.
        hooked = (_torch.is_hooked(m) and not _torch.is_sharded(m) for m in inside[1:])
        return not any(hooked) and not any(isinstance(m, _torch.BatchNorm) for m in late)

    def _maps_rows_to_rows(self, module: nn.Module, inputs: Any) -> bool:
        """Whether a module keeps two batches apart and changes nothing, going by three calls."""
        outputs = []
        with suppress(Exception), isolated(self.stage.roots) as effects, self._norms_apart():
            for rows in _TRIALS:
                args, kwargs = _rows_of(inputs, rows)
                with kept_randomness(self.stage.device), torch.no_grad():
                    state = RandomState(self.stage.device)
                    outputs.append([t for _, t in batches.tensors(module.forward(*args, **kwargs))])
                    if state.host_has_drawn():  # it may mix rows only now and then
                        return False
        if len(outputs) < len(_TRIALS) or effects.changed:
            return False
        first, second = _SHARES
        return all(
            same.shape[:1] == (first.total,)
            and _close(first.of(same), first.of(late))
            and _close(second.of(same), second.of(early))
            for same, late, early in zip(*outputs, strict=True)
        )

    @contextmanager
    def _norms_apart(self) -> Iterator[None]:
        """Keep batch norm from mixing the batches, by their places where it will go by those."""
        with ExitStack() as stack:
            if self.statistics == "joint":
                for norm in self.norms:
                    stack.enter_context(shadowed(norm, "training", False))
            else:
                stack.enter_context(split(self.norms, list(_SHARES), tracked=False))
            yield


def _rows_of(inputs: Any, rows: list[int]) -> Any:
    return batches.mapped(inputs, lambda _, tensor: tensor.detach()[rows])


def _close(first: Tensor, second: Tensor) -> bool:
    """Equal, up to the order of a GPU's sums."""
    tolerance = torch.finfo(first.dtype).eps ** 0.5 if first.is_floating_point() else 0
    return first.shape == second.shape and bool(
        torch.dist(first.float(), second.float()) <= tolerance * first.float().norm()
    )
