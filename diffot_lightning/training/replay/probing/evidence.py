"""What the first run of a step showed, and the questions that discovery asks of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.base.fields import main_input
from diffot_lightning.training.replay import padding
from diffot_lightning.training.replay.hints import Hints, path_of
from diffot_lightning.training.replay.probing.lineage import Lineage, Member, Origin, Visit
from diffot_lightning.training.replay.site import Site
from diffot_lightning.training.replay.taps import Tap


def describes(value: Any, main: Any) -> bool:
    """Whether a field only says where the main input is padded."""
    if not (isinstance(value, Tensor) and isinstance(main, Tensor)):
        return False
    masks = value.shape == main.shape[:2] and padding.is_mask(value)
    return masks or (value.ndim == 1 and padding.is_lengths(value, main))


@dataclass
class Evidence:
    """A followed run: the batch as it was loaded and as the step got it, and the step's loss."""

    lineage: Lineage
    hints: Hints
    loaded: Any
    batch: Any
    total: Tensor

    @cached_property
    def scored(self) -> frozenset[Path]:
        """The loaded tensors that reach the loss other than through the network."""
        return self.lineage.origin(self.total).raw

    def main_of(self, origin: Origin) -> Path | None:
        """The main input among the loaded tensors that a value depends on."""
        read = {p: t for p, t in batches.tensors(self.loaded) if p in origin.paths}
        return main_input(read, self.scored) if len(read) != 1 else next(iter(read))

    def labels_among(self, paths: frozenset[Path], predictions: Origin) -> frozenset[Path]:
        """Those of ``paths`` that are neither the main input of the predictions nor its padding."""
        if not paths & predictions.paths:
            return paths
        main = self.main_of(predictions)
        value = batches.at(self.loaded, main or ())
        return frozenset(
            path
            for path in paths - {main}
            if path not in predictions.paths or not describes(batches.at(self.loaded, path), value)
        )

    def fields(self, paths: frozenset[Path]) -> Iterator[tuple[Path, Tensor]]:
        """The tensors of the step's batch that were made from any of the loaded ``paths``."""
        for path, tensor in batches.tensors(self.batch):
            if self.lineage.origin(tensor).paths & paths:
                yield path, tensor

    def heads(self, origin: Origin) -> list[Visit]:
        """The layers that a value comes straight from, with the likeliest head first."""
        named = set(self.hints.head.modules()) if self.hints.head else None
        visits = [v for v in origin.ends if v.call and (named is None or v.module in named)]

        def likelihood(visit: Visit) -> tuple[Any, ...]:
            given: Any = visit.call and visit.call.given
            # An adapter beside a layer has the narrower input.
            width = given.shape[self.output(visit).width_axis] if given.ndim > 1 else 0
            return bool(visit.given.paths), visit.given.learned, width, visit.start

        return sorted((v for v in visits if v.call.given is not None), key=likelihood, reverse=True)  # type: ignore[union-attr]

    def output(self, visit: Visit, member: Path | None = None, rows: int | None = None) -> Tap:
        """A tap on one of a call's outputs, read by the axis that has ``rows`` entries."""
        member = next(iter(visit.outputs)) if member is None else member
        tensor = batches.at(visit.call and visit.call.result, member)
        axis = visit.outputs[member].axis
        tap = Tap(visit.module, visit.number, member, 1 if axis is None else axis)
        if tensor.ndim < 3:
            return replace(tap, width_axis=-1)
        fitting = [a for a, size in enumerate(tensor.shape) if size == rows and a != tap.width_axis]
        if any(getattr(m, "batch_first", True) is False for m in visit.module.modules()):
            fitting.sort(key=lambda axis: axis != 1)
        return replace(tap, rows_axis=fitting[0] if fitting else int(tap.width_axis == 0))

    def named_output(self, layer: nn.Module, argument: str, used_by: Origin) -> Member:
        """The last made of a named layer's outputs that a value depends on, or else its first."""
        used = [member for member in used_by.members if member[0].module is layer]
        visits = [v for v in self.lineage.visits if v.module is layer and v.outputs]
        if not visits:
            root = self.lineage.root
            ran = list(dict.fromkeys(path_of(root, v.module) for v in self.lineage.visits))
            raise RuntimeError(
                f"{argument}={path_of(root, layer)!r} gave no tensor before training_step's "
                f"loss. The last layers to run were {ran[-8:]}."
            )
        first = min((visit for visit, _ in used), key=lambda v: v.start, default=visits[0])
        paths = [path for visit, path in used if visit is first] or [next(iter(first.outputs))]
        return first, max(paths, key=lambda path: first.outputs[path].time)

    def visit_of(self, tap: Tap) -> Visit:
        """The call that a tap reads."""
        visits = self.lineage.visits
        return next(v for v in visits if v.module is tap.layer and v.number == tap.number)

    def origin_of(self, tap: Tap) -> Origin:
        """Where a tap's tensor came from."""
        visit = self.visit_of(tap)
        return visit.given if tap.member is None else visit.outputs[tap.member]

    def read(self, tap: Tap) -> Tensor:
        """A tap's tensor, as (rows, *positions, width)."""
        return tap.read(self.lineage, self.batch)

    def has_positions(self, tap: Tap) -> bool:
        """Whether a tap's tensor has several positions in each row."""
        return math.prod(self.read(tap).shape[1:-1]) > 1

    def padded(self, site: Site, tap: Tap) -> Site:
        """The site, with whatever marks the padding of a tap's positions."""
        like, origin, lineage = self.read(tap), self.origin_of(tap), self.lineage
        earlier = [visit for visit in lineage.visits if visit.end <= self.visit_of(tap).end]
        ids = (getattr(visit.module, "padding_idx", None) for visit in earlier)
        pad_id = next((index for index in ids if isinstance(index, int)), None)
        main = batches.at(self.loaded, self.main_of(origin) or ())
        main = main if isinstance(main, Tensor) else None
        pad_id = padding.pad_token(main) if pad_id is None and main is not None else pad_id
        unread = self.scored - origin.paths

        def offered(holder: Any) -> Iterator[tuple[Path, Tensor]]:
            for path, tensor in batches.tensors(holder):
                paths = lineage.origin(tensor).paths
                read = paths <= origin.paths and not paths & unread
                if (
                    padding.is_named(path)
                    or read
                    or (main is not None and padding.pads(tensor, main))
                ):
                    yield path, tensor

        # A step that tokenises for itself has its masks only in the arguments of its layers.
        holders: list[Any] = [(None, self.batch)]
        holders += [(Tap(v.module, v.number), v.call.arguments) for v in earlier if v.call]
        for fallback in (None, pad_id):
            for by, holder in holders:
                if found := padding.find_padding(offered(holder), like, main, fallback):
                    return replace(site, padding=found, padded_by=by)
        return site
