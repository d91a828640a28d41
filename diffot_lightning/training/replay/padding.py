"""Telling a sequence's real positions from its padding."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from diffot_lightning.training.base.batches import Path


@dataclass(frozen=True)
class Padding:
    """A tensor that marks padding with ``value`` or, if that is None, holds each row's length."""

    path: Path
    value: float | None

    def real(self, marks: Tensor, like: Tensor) -> Tensor:
        """Which positions of a (rows, *positions, width) tensor are real."""
        marks = marks.to(like.device)
        if self.value is None:
            return torch.arange(like.shape[1], device=like.device) < marks[:, None]
        return (marks != self.value).reshape(like.shape[:-1])


def find_padding(
    offered: Iterable[tuple[Path, Tensor]], like: Tensor, main: Tensor | None, pad_id: int | None
) -> Padding | None:
    """What marks the padding of ``like``, among tensors that go with the ``main`` input.

    A mask comes before lengths, and those before an embedding's own index for padding.
    """
    grid, offered = like.shape[:-1], sorted(offered, key=lambda pair: not is_named(pair[0]))
    for path, marks in offered:
        if marks.shape == grid and (value := _padding_value(marks, path)) is not None:
            return Padding(path, value)
    for path, marks in offered if len(grid) == 2 and main is not None else ():
        if grid[1] in main.shape[1:] and is_lengths(marks, main):  # type: ignore[union-attr, arg-type]
            return Padding(path, None)
    for path, marks in offered if pad_id is not None else ():
        if marks.shape == grid and not marks.is_floating_point() and marks.dtype != torch.bool:
            return Padding(path, pad_id)
    return None


def is_named(path: Path) -> bool:
    """Whether a field's name says that it marks padding, as ``attention_mask`` does."""
    name = str(path[-1]).lower() if path else ""
    return "mask" in name and ("att" in name or "pad" in name)


def _padding_value(marks: Tensor, path: Path) -> float | None:
    if not is_mask(marks):
        return None
    if is_named(path) and "att" in str(path[-1]).lower():
        return 0
    # No row is padding throughout, and failing such a row, padding comes last.
    whole = marks[(marks == marks[:, :1]).all(1)]
    real = round(float((whole if len(whole) else marks)[:, 0].float().mean()))
    # Whole numbers that are 0 throughout are more likely the ids of a text's segments.
    if not marks.any() and marks.dtype != torch.bool and not is_named(path):
        return None
    return 1 - real


def is_mask(marks: Tensor) -> bool:
    """Whether each row is one run of ones and one of zeros."""
    if marks.ndim != 2 or not ((marks == 0) | (marks == 1)).all():
        return False
    return bool(((marks[:, 1:] != marks[:, :-1]).sum(1) <= 1).all())


def pads(marks: Tensor, padded: Tensor) -> bool:
    """Whether ``padded`` holds one and the same value wherever a mask or some lengths say."""
    if marks.shape != padded.shape[:2] or not is_mask(marks):
        return is_lengths(marks, padded)
    tail = padded[(marks != marks[:, :1]).to(padded.device)].flatten()
    return bool((tail == tail[:1]).all()) and (len(tail) > 1 or marks.dtype == torch.bool)


def pad_token(tokens: Tensor) -> int | None:
    """The token that ends some texts, several times over, and stands nowhere else."""
    if tokens.ndim != 2 or tokens.shape[1] < 2 or tokens.is_floating_point():
        return None
    doubled = tokens[:, -1][tokens[:, -1] == tokens[:, -2]]
    if not len(doubled) or (tokens[:, 0] == doubled[0]).any():
        return None
    return int(doubled[0]) if is_mask(tokens != doubled[0]) else None


def is_lengths(marks: Tensor, padded: Tensor) -> bool:
    """Whether ``padded`` holds one and the same value past each of these lengths."""
    if marks.shape != padded.shape[:1] or marks.is_floating_point() or marks.min() < 1:
        return False
    for axis in range(1, padded.ndim):
        if marks.max() <= (size := padded.shape[axis]):
            beyond = torch.arange(size, device=padded.device) >= marks.to(padded.device)[:, None]
            tail = padded.movedim(axis, 1)[beyond].flatten()
            if (tail == tail[:1]).all():
                return True
    return False
