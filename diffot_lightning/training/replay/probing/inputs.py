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
from diffot_lightning.training.replay.probing.evidence import describes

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


@dataclass(frozen=True)
class Proven:
    """What lineage shows of the loaded tensors."""

    read: frozenset[Path]
    #: Taken out into Python before the features were ready, and so perhaps read.
    escaped: frozenset[Path]
    #: Those that reach the loss other than through the network.
    scored: frozenset[Path]
    #: Those that the main labels come from, and those that are some loss's labels all alone.
    labels: frozenset[Path]
    sole_labels: frozenset[Path]


def find_roles(experiment: Experiment, proven: Proven) -> Roles:
    """Sort the fields into inputs, labels and the rest."""
    values, rows = experiment.fields, experiment.rows
    read, escaped, scored, labels, sole = map(experiment.holding, vars(proven).values())
    unread, constant = set(), set()
    for path in (path for path in values if path not in read and shape_of(values[path])):
        effects = experiment.change(path)
        if effects is None:
            constant.add(path)
            effects = path in escaped - scored, False
        elif not effects[0]:
            unread.add(path)
        read |= {path} if effects[0] else set()
        labels |= {path} if effects[1] else set()
    given = experiment.before.labels
    if given and not labels and all(variety(tensor) == 1 for tensor in given):
        labels = frozenset(constant - read)  # a batch of one class cannot show which field is its

    scored |= labels
    untested = [path for path in values if path not in unread | scored]
    padding = {p for p in read if any(describes(values[p], values[q]) for q in read - {p})}
    main = main_input({p: values[p] for p in values if p in (read - padding or untested)}, scored)
    if main is None:
        raise RuntimeError(
            "No field of the batch changes the features, so the target's would not either. Pass "
            "target_forward= a function of (module, batch) that runs the network on the batch."
        )

    def is_input(path: Path) -> bool:
        value = values[path]
        if path not in scored or describes(value, values[main]):
            return True
        if labels == {path}:
            return False
        # What is both read and scored is a second label or a mask, unless it is a graph's
        # structure, a further input to reconstruct, or a measurement that the loss also uses.
        if not _is_continuous(value):
            return shape_of(value)[:1] != (rows,) and path not in labels
        return value[0].numel() > 1 or path not in sole

    inputs = (main, *(path for path in values if path in read - {main} and is_input(path)))
    labels = scored - set(inputs)
    # A measurement that no loss scores may be an input that only some steps read.
    idle = (path for path in unread if not _is_continuous(values[path]))
    return Roles(inputs, labels, labels | {p for p in idle if shape_of(values[p])[0] == rows})


def _is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and bool((value % 1).any())


def _gap(first: list[Tensor], second: list[Tensor]) -> float:
    """The largest difference between two runs' tensors."""
    if [t.shape for t in first] != [t.shape for t in second]:
        return torch.inf
    gaps = ((a.float() - b.float()).nan_to_num().abs() for a, b in zip(first, second, strict=True))
    return max((float(gap.max()) for gap in gaps if gap.numel()), default=0.0)
