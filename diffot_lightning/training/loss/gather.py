"""Joining the ranks: whole batches for a published loss, and a fixed pool for the default."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from diffot_lightning.training.loss.domains import all_finite

#: A published plan spans at most this many rows a side by default. Larger jobs split into groups.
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


def spans_ranks(group: Any) -> bool:
    """Whether there is a job of several processes, and ``group`` asks for more than this one."""
    return group is not None and dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class Pool:
    """The ranks that share the default loss's memory. A step costs them one all-reduce."""

    ranks: int = 1
    rank: int = 0
    group: Any = None

    @classmethod
    def of(cls, group: Any) -> "Pool":
        """The pool that :class:`AlignmentLoss`'s ``group`` names."""
        if not spans_ranks(group):
            return cls()
        if not isinstance(group, dist.ProcessGroup):
            size = _group_size("all" if group == "auto" else group, dist.get_world_size(), 0)
            if size == 1:
                return cls()
            group = _subgroup(size)
        return cls(dist.get_world_size(group), dist.get_rank(group), group)

    def join(
        self, parts: list[tuple[Tensor, int | None]], flag: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Join each part over the ranks, and say whether any rank raised its ``flag``.

        A part with no limit is added up. One with a limit is stacked in rank order: every rank has
        an equal share of the limit, and fills what it does not use with zeros. So the payload has
        the same size whatever the batches' sizes and the number of ranks.
        """
        if self.ranks == 1:
            return [part if limit is None else part[:limit] for part, limit in parts], flag
        own = [part if limit is None else self._placed(part, limit) for part, limit in parts]
        own.append(flag.to(own[0]))
        payload = torch.cat([part.detach().flatten() for part in own])
        self.reduce(payload)
        flat = payload.split([part.numel() for part in own])
        *joined, flags = (self._with_gradient(*pair) for pair in zip(flat, own, strict=True))
        return joined, flags > 0

    def _placed(self, rows: Tensor, limit: int) -> Tensor:
        start, stop = (limit * rank // self.ranks for rank in (self.rank, self.rank + 1))
        own = rows[: stop - start]
        return torch.nn.functional.pad(own, (0, 0, start, limit - start - len(own)))

    def _with_gradient(self, values: Tensor, own: Tensor) -> Tensor:
        # Each rank differentiates its own rows only, and DDP then averages where it should sum.
        total = values.view(own.shape)
        return total.add(own - own.detach(), alpha=self.ranks) if own.requires_grad else total

    def reduce(self, payload: Tensor) -> None:
        """Sum over the ranks, in place."""
        dist.all_reduce(payload, group=self.group)

    def check_widths(self, widths: list[int], device: torch.device) -> None:
        """Raise on every rank unless all have these widths. An uneven all-reduce would hang."""
        if self.ranks > 1:
            _check_widths(_all_gather(torch.tensor(widths, device=device), self.group).cpu())


def _check_widths(widths: Tensor) -> None:
    if (widths != widths[0]).any():
        raise ValueError(
            f"The ranks' features or predictions differ in width: {widths.unique(dim=0).tolist()}. "
            "Pool them to a fixed width, or name another module with features=."
        )


def gather(tensors: Sequence[Tensor], group: Any) -> Gathered:
    """Join matrices of one dtype across ``group``, as :class:`AlignmentLoss` defines it."""
    finite = all_finite(list(tensors))
    if not spans_ranks(group):
        return Gathered(list(tensors), 1, bool(finite))

    # Every rank hears every rank's sizes and health, so that all take the same branch.
    chosen = isinstance(group, dist.ProcessGroup)
    shapes = torch.tensor([size for t in tensors for size in t.shape], device=finite.device)
    headers = _all_gather(torch.cat([finite[None], shapes]), group if chosen else None).cpu()
    rows, widths = headers[:, 1::2], headers[:, 2::2]
    _check_widths(widths)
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
