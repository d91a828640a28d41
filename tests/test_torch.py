"""The private names of torch still do what the package needs of them."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from diffot_lightning import _torch


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_checkpoints_are_noticed(reentrant):
    seen, x = [], torch.ones(1, requires_grad=True)

    def look(x):
        seen.append((_torch.in_checkpoint(), _torch.in_reentrant_checkpoint()))
        return x + 1

    look(x) if reentrant is None else checkpoint(look, x, use_reentrant=reentrant)
    assert seen == [(reentrant is not None, reentrant is True)]


def test_wrappers_add_the_levels_that_are_listed():
    network = torch.compile(checkpoint_wrapper(nn.Linear(1, 1)))
    levels = [name for name, _ in network.named_modules()][-1].split(".")
    assert len(levels) == 2
    assert set(levels) <= set(_torch.WRAPPERS)


def test_registries_hold_hooks_and_buffers_but_not_those_of_batch_norm():
    layer, norm = nn.InstanceNorm1d(1, affine=True, track_running_stats=True), nn.BatchNorm1d(1)
    assert not _torch.is_hooked(layer)
    layer.register_forward_pre_hook(print)
    assert _torch.is_hooked(layer)
    for parameters in (False, True):
        found = {
            id(v)
            for d in _torch.registries([layer, norm], parameters=parameters)
            for v in d.values()
        }
        wanted = (print, layer.running_mean, norm.running_mean, layer.weight)
        assert [id(value) in found for value in wanted] == [True, True, False, parameters]


def test_operations_on_many_tensors_and_on_their_insides():
    tensors = [torch.zeros(2), torch.zeros(3)]
    _torch.copy_each(tensors, [torch.ones(2), torch.ones(3)])
    _torch.multiply_each(tensors, torch.tensor(3.0))
    assert torch.cat(tensors).tolist() == [3] * 5
    assert _torch.total_norm([*tensors, torch.ones(4, 0)]) == pytest.approx(45**0.5)
    assert _torch.base_of(tensors[0][:1]) is tensors[0]
    twice = torch.sparse_coo_tensor([[1, 1]], [2.0, 5.0], check_invariants=True)
    assert _torch.sparse_values(twice).tolist() == [2, 5]
