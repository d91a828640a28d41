"""Source batches with the same number of rows from every class."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from diffot_lightning._tensors import check_count


class BalancedSampler(DistributedSampler[int]):
    """Balance the classes over the global batch, and give each rank its own rows of it.

    Use it as ``DataLoader(data, batch_size, sampler=BalancedSampler(labels, batch_size))``, with
    default Trainer flags. Class counts in a global batch differ by at most one. An epoch has as
    many whole batches as the data would fill, so small classes repeat and large ones are
    subsampled afresh.

    Parameters
    ----------
    labels
        The class of each row of the data set, of any type.
    batch_size
        The loader's batch size, per rank.
    seed
        The same on every rank.
    """

    # Lightning replaces any sampler that is not a DistributedSampler. That class's constructor is
    # skipped because it needs the process group, which does not exist when users build loaders.
    def __init__(self, labels: Any, batch_size: int, *, seed: int = 0) -> None:
        check_count("batch_size", batch_size)
        labels = np.asarray(labels.tolist() if isinstance(labels, torch.Tensor) else labels)
        if labels.ndim != 1 or not len(labels):
            raise ValueError(f"labels must hold one class per row, but has shape {labels.shape}.")
        codes = np.unique(labels, return_inverse=True)[1]
        self.members = np.split(codes.argsort(stable=True), np.bincount(codes).cumsum()[:-1])
        self.rows = len(labels)
        self.batch_size = batch_size
        self.seed = seed
        self.epoch = 0
        self.shuffle = True

    def __len__(self) -> int:
        return max(1, self.rows // (self.batch_size * _place()[1])) * self.batch_size

    def __iter__(self) -> Iterator[int]:
        rank, world = _place()
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1  # a plain loop never calls set_epoch
        # Going round the classes in turn balances any run of consecutive rows.
        total, classes = len(self) * world, len(self.members)
        turns = -(-total // classes)
        columns = [
            np.resize(rng.permutation(self.members[index]), turns)
            for index in rng.permutation(classes)
        ]
        batches = np.stack(columns, 1).ravel()[:total].reshape(-1, world, self.batch_size)
        return iter(batches[:, rank].ravel().tolist())


def _place() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1
