"""The dense operations that dominate a step, by the fastest route that torch has."""

import math
import platform

import numpy as np
import torch
from torch import Tensor

from diffot_lightning._torch import onednn_product

LOG2_E = math.log2(math.e)

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_WORTH_A_PLAN = 2**22  # multiplications; oneDNN plans each new shape before it runs it
_MOST_SCANS = 16  # beyond this many neighbours, one top-k beats a scan for each


def inner_products(x: Tensor, y: Tensor) -> Tensor:
    """``x @ y.mT`` for matrices or stacks of them, outside autograd.

    Torch's float32 product on x86 is MKL's, which leaves half of an AMD core idle. oneDNN's ships
    with torch too, and picks its instructions by what the processor can do.
    """
    work = x.shape[-2] * x.shape[-1] * y.shape[-2]
    if not (_ONEDNN and x.is_cpu and x.dtype == torch.float32 and work >= _WORTH_A_PLAN):
        return x @ y.mT
    if x.ndim == 3 and len(x) == 1:
        return inner_products(x[0], y[0])[None]
    if x.ndim == 3:
        return torch.stack([inner_products(*pair) for pair in zip(x, y, strict=True)])
    y = y if y.is_contiguous() or y.T.is_contiguous() else y.contiguous()
    return onednn_product(x.detach(), y.detach())


def exp_(values: Tensor) -> Tensor:
    """``values.exp_()``. Torch's base-2 exponential is several times as fast on the CPU."""
    return values.mul_(LOG2_E).exp2_()


def take_least_(values: Tensor, count: int) -> Tensor:
    """The columns of each row's ``count`` least values, in any order. It uses ``values`` up."""
    if not values.is_cpu or not 0 < count <= _MOST_SCANS:
        return values.topk(count, largest=False, sorted=False).indices
    # A few vectorised scans beat one scalar top-k.
    array, rows = values.numpy(), np.arange(len(values))
    found = np.empty((len(rows), count), dtype=np.int64)
    for k in range(count):
        found[:, k] = array.argmin(1)
        array[rows, found[:, k]] = np.inf
    return torch.from_numpy(found)
