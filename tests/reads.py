"""Treating the CPU as a device, and counting what would make the host wait for it."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"}
SIZED = {"nonzero", "unique", "unique_consecutive", "bincount", "masked_select"}
COPIES = {"tensor", "new_tensor"}


class Waits(TorchFunctionMode):
    """Lists the reads, and the operations whose shape or values must come by way of the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else []
        masked = any(getattr(index, "dtype", None) == torch.bool for index in indices)
        if name in READS | SIZED | COPIES or masked:
            self.found.append(name)
        return func(*args, **(kwargs or {}))


@contextmanager
def as_on_a_device():
    """Take the routes that a GPU would, and yield the list of its waits."""
    with patch.object(torch.Tensor, "is_cpu", property(lambda _: False)), Waits() as waits:
        yield waits.found
