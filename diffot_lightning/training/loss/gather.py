"""Joining the ranks' batches, in two collectives, so that one plan spans them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

#: By default one plan spans at most this many rows a side, and larger jobs split into groups.
MAX_PLAN_ROWS = 4096

# Groups are made collectively and are costly, so each size is made once per job.
_subgroups: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Gathered:
    """The group's rows in rank order. Only this rank's own rows carry gradient."""

    tensors: list[Tensor]
    ranks: int
    #: Whether every rank's rows were finite. If not, ``tensors`` holds this rank's alone.
    finite: bool


def gather(tensors: Sequence[Tensor], group: Any) -> Gathered:
    """Join matrices of one dtype across ``group``, as :class:`AlignmentLoss` defines it."""
    # Squares, because a distance overflows before its coordinates do.
    finite = torch.stack([torch.linalg.vector_norm(t.detach()) for t in tensors]).square().sum()
    finite = finite.isfinite()
    if group is None or not (dist.is_available() and dist.is_initialized()):
        return Gathered(list(tensors), 1, bool(finite))

    # Every rank hears every rank's sizes and health, so that all take the same branch.
    chosen = isinstance(group, dist.ProcessGroup)
    shapes = torch.tensor([size for t in tensors for size in t.shape], device=finite.device)
    headers = _all_gather(torch.cat([finite[None], shapes]), group if chosen else None).cpu()
    rows, widths = headers[:, 1::2], headers[:, 2::2]
    if (widths != widths[0]).any():
        raise ValueError(
            f"The ranks' features or predictions differ in width: {widths.unique(dim=0).tolist()}. "
            "Pool them to a fixed width, or name another module with features=."
        )
    ranks = len(headers) if chosen else _group_size(group, len(headers), int(rows.max()))
    if ranks == 1 or not headers[:, 0].all():
        return Gathered(list(tensors), ranks, bool(headers[:, 0].all()))
    if not chosen:
        first = dist.get_rank() // ranks * ranks
        group, rows = _subgroup(ranks), rows[first : first + ranks]

    lengths = rows * widths[0]
    payload = torch.cat([t.detach().flatten() for t in tensors])
    padding = int(lengths.sum(1).max()) - len(payload)
    payloads = _all_gather(torch.nn.functional.pad(payload, (0, padding)), group)
    parts = []
    for received, counts, sizes in zip(payloads, rows.tolist(), lengths.tolist(), strict=True):
        flat = received[: sum(sizes)].split(sizes)
        parts.append([f.view(n, t.shape[1]) for f, n, t in zip(flat, counts, tensors, strict=True)])
    parts[dist.get_rank(group)] = list(tensors)
    return Gathered([torch.cat(column) for column in zip(*parts, strict=True)], ranks, True)


def _all_gather(vector: Tensor, group: Any) -> Tensor:
    received = vector.new_empty(dist.get_world_size(group), len(vector))
    dist.all_gather(list(received), vector, group)
    return received


def _group_size(wanted: int | str, world: int, rows_per_rank: int) -> int:
    sizes = [size for size in range(1, world + 1) if world % size == 0]
    if wanted == "auto":
        return max(size for size in sizes if size == 1 or size * rows_per_rank <= MAX_PLAN_ROWS)
    if wanted == "all":
        return world
    if wanted not in sizes:
        raise ValueError(f"group={wanted} does not divide the {world} ranks. Use one of {sizes}.")
    return int(wanted)


def _subgroup(size: int) -> Any:
    if size == dist.get_world_size():
        return None
    made = _subgroups.setdefault(dist.group.WORLD, {})
    if size not in made:
        made[size] = dist.new_subgroups(size)[0]
    return made[size]
