"""What the ranks settle together so that none waits for one that has given up."""

import hashlib
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that share a target."""

    rank: int = 0
    world: int = 1

    def together(
        self, attempt: Callable[[], T], tell: Callable[[T], Any] = lambda _: None
    ) -> tuple[T, list[Any]]:
        """Return ``attempt()``, and what each rank tells of it. If one rank fails, all raise."""
        if self.world == 1 or not dist.is_initialized():
            result = attempt()
            return result, [tell(result)]
        try:
            result = attempt()
            told = tell(result)
        except Exception as error:
            self._exchange(None, f"{type(error).__name__}: {error}")
            raise
        everyone = self._exchange(told, None)
        for rank, (_, failure) in enumerate(everyone):
            if failure:
                raise RuntimeError(f"DiffusionOT failed on rank {rank}. {failure}")
        return result, [told for told, _ in everyone]

    def differ(self, attempt: Callable[[], T]) -> tuple[T, bool]:
        """Return ``attempt()``, and whether it came out differently on some rank."""
        if self.world == 1:
            return attempt(), False
        result, marks = self.together(attempt, fingerprint)
        return result, len(set(marks)) > 1

    def _exchange(self, told: Any, failure: str | None) -> list[Any]:
        everyone: list[Any] = [None] * self.world
        dist.all_gather_object(everyone, (told, failure))
        return everyone


def fingerprint(value: Any) -> str:
    """A digest of the contents of a batch, whatever holds them."""
    written = io.BytesIO()
    _ByContent(written).dump(value)
    return hashlib.sha256(written.getbuffer()).hexdigest()


class _ByContent(pickle.Pickler):
    """Writes what is equal on two ranks as equal bytes. Nothing reads them back."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # whose own pickle holds its address
            rows = value.unbind() if value.is_nested else [value.to_dense()]
            flat = (row.detach().cpu().flatten().clone().view(torch.uint8) for row in rows)
            return b"".join(row.numpy().tobytes() for row in flat)
        if isinstance(value, set | frozenset):  # whose order differs between processes
            return str(sorted(map(str, value))).encode()
        if hasattr(value, "__qualname__"):  # a local class or function has no pickle
            return str(value.__qualname__).encode()
        return None

    def reducer_override(self, value: Any) -> Any:
        try:
            return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except TypeError:  # a handle, which says nothing of the rows
            return str, ()
