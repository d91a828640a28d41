"""Which fields of a loaded batch the network reads, and which are labels.

Lineage proves this for whatever stays a tensor. Text, and tensors that pass through NumPy or
Python, are put to the test: each is changed by itself, to see what else does.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.base.fields import (
    Roles,
    equal,
    fields,
    levelled,
    main_input,
    shape_of,
    variety,
)
from diffot_lightning.training.replay.evidence import describes

#: A change counts if it is this many times the change between two runs on the same batch, which
#: a GPU's unordered sums leave.
_ABOVE_NOISE = 10


@dataclass(frozen=True)
class Observation:
    """What one run gave: the features and the predictions, and the labels that the loss got."""

    outputs: list[Tensor]
    labels: list[Tensor]


@dataclass
class Experiment:
    """Runs of the step on one loaded batch, each with one field changed and the same draws."""

    loaded: Any
    rows: int
    observe: Callable[[Any], Observation]

    def __post_init__(self) -> None:
        self.fields = dict(fields(self.loaded, self.rows))
        self.before, again = self.observe(self.loaded), self.observe(self.loaded)
        self._noise = _gap(self.before.outputs, again.outputs)

    def change(self, path: Path) -> tuple[bool, bool] | None:
        """Whether a field moves the outputs and the labels, or None if it has only one value."""
        changed, found = levelled(self.fields[path]), None
        # Every rank makes the run, as the step may hold collectives.
        with suppress(Exception):
            found = self.observe(batches.replaced(self.loaded, {path: changed}))
        if equal(changed, self.fields[path]):
            return None
        if found is None:  # the step cannot do without its true values
            return True, False
        moved = _gap(found.outputs, self.before.outputs) > _ABOVE_NOISE * self._noise
        return moved, _gap(found.labels, self.before.labels) > 0

    def holding(self, tensors: frozenset[Path]) -> frozenset[Path]:
        """The fields that some tensors lie in."""
        return frozenset(f for f in self.fields if any(path[: len(f)] == f for path in tensors))


def find_roles(
    experiment: Experiment, read: frozenset[Path], scored: frozenset[Path], labels: frozenset[Path]
) -> Roles:
    """Sort the fields, given the tensors known to be read, to be scored and to be the labels."""
    values, rows = experiment.fields, experiment.rows
    read, scored, labels = map(experiment.holding, (read, scored, labels))
    unread = set()
    for path in (path for path in values if path not in read and shape_of(values[path])):
        if (effects := experiment.change(path)) is not None:
            read |= {path} if effects[0] else set()
            labels |= {path} if effects[1] else set()
            unread |= set() if effects[0] else {path}

    scored |= labels
    untested = [path for path in values if path not in unread | scored]
    main = main_input({path: values[path] for path in read or untested}, scored)
    if main is None:
        raise RuntimeError(
            "No field of the batch changes the features, so the target's would not either. Pass "
            "target_forward= a function of (module, batch) that runs the network on the batch."
        )

    def is_input(path: Path) -> bool:
        value = values[path]
        if path not in scored or describes(value, values[main]):
            return True
        if path in labels:
            return False
        # What is both read and scored is a second label, unless it is a graph's structure or a
        # further input to reconstruct.
        continuous = isinstance(value, Tensor) and value.is_floating_point() and variety(value) > 2
        return shape_of(value)[:1] != (rows,) or (continuous and value[0].numel() > 1)

    inputs = (main, *(path for path in values if path in read - {main} and is_input(path)))
    labels = scored - set(inputs)
    return Roles(inputs, labels, labels | {p for p in unread if shape_of(values[p])[0] == rows})


def _gap(first: list[Tensor], second: list[Tensor]) -> float:
    """The largest difference between two runs' tensors."""
    if [t.shape for t in first] != [t.shape for t in second]:
        return torch.inf
    gaps = ((a.float() - b.float()).nan_to_num().abs() for a, b in zip(first, second, strict=True))
    return max((float(gap.max()) for gap in gaps if gap.numel()), default=0.0)
