"""The default loss at the extremes: very many ranks, and very many classes."""

from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from diffot_lightning import AlignmentLoss
from diffot_lightning.replication.protocols.speed_step import busy, on_threads, step
from diffot_lightning.training.loss.gather import Pool
from diffot_lightning.training.loss.memory import stored

_SETTLING, _ROUNDS = 3, 7


def time_default(ranks: int, rows: int, width: int, classes: int) -> dict[str, Any]:
    """One rank's step on one thread, on random rows. The other ranks and the network are absent.

    The all-reduce is simulated by an addition of zeros, so its time is not measured, but its size.
    """
    payloads = [0]

    def reduce(_: Pool, payload: Tensor) -> None:
        payloads.append(payload.add_(torch.zeros_like(payload)).nbytes)

    torch.manual_seed(0)
    loss, times = AlignmentLoss(), []
    last = Pool(ranks, ranks - 1)
    simulated = patch.multiple(Pool, of=lambda _: last, reduce=reduce, check_widths=lambda *_: None)
    with on_threads(1), simulated:
        for _ in range(_SETTLING + _ROUNDS):
            source, target = torch.randn(2, rows, width).requires_grad_()
            own, logits = torch.randn(2, rows, classes).requires_grad_()
            batch, start = (source, torch.randint(classes, (rows,)), target, logits), busy("cpu")
            step(lambda *batch, own=own: loss(*batch, source_logits=own), batch)
            times.append(busy("cpu") - start)
        memory = stored(loss.align(*batch).recent)
    return {
        "ms": round(median(times[_SETTLING:]), 1),
        "MiB reduced": round(payloads[-1] / 2**20, 2),
        "MiB kept": round(sum(tensor.nbytes for tensor in memory.values()) / 2**20, 2),
    }
